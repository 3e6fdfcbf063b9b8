//! Reads the key `params` of a stage, and the files that it names.

use std::{collections::BTreeMap, fs::File, rc::Rc};

use ledger_schema::{StagePath, body::Parameter};

use super::{
    ExperimentError,
    file_text::{FileText, TomlValue, as_table},
    tried::TriedValues,
};
use crate::{
    base::{
        error::{Doing as _, Error, Result},
        os::files,
        project::Project,
    },
    formats::{
        loaded_file::LoadedFile,
        values::{self, NestedValue},
    },
    stage::values::{LONGEST_PARAMETER_FILE_BYTES, parameter, parameter_table},
};

/// The file of the keys that are listed with no file.
pub const DEFAULT_PARAMETER_FILE: &str = "params.yaml";
/// A stage may have this many parameters. Each is signed with every run.
pub const MOST_PARAMETERS: usize = 1000;

/// Reads the parameter files of one pipeline, each only once, so that all its stages get one version.
pub struct ParameterFiles<'a> {
    project: &'a Project,
    tried: &'a TriedValues,
    tables: BTreeMap<StagePath, Result<Rc<NestedValue>>>,
}

impl<'a> ParameterFiles<'a> {
    pub fn new(project: &'a Project, tried: &'a TriedValues) -> Self {
        Self { project, tried, tables: BTreeMap::new() }
    }

    pub fn table(&mut self, path: &StagePath) -> Result<Rc<NestedValue>> {
        if !self.tables.contains_key(path) {
            let table = match self.tried.files.get(path) {
                Some(edited) => parameter_table(edited),
                None => load(path, self.project).and_then(|file| parameter_table(&file)),
            };
            self.tables.insert(path.clone(), table.map(Rc::new));
        }
        self.tables[path].clone()
    }
}

/// Reads a parameter file of the project.
pub fn load(path: &StagePath, project: &Project) -> Result<LoadedFile> {
    if values::extension(path.as_str()) == "py" {
        return Err(ExperimentError::PythonParameters { file: path.clone() }.into());
    }
    let place = project.locate(path);
    let read = files::open_regular(&place)
        .and_then(|file: File| files::read_up_to(file, LONGEST_PARAMETER_FILE_BYTES));
    let bytes = read.doing("read", path.as_str()).map_err(Error::into_bad_input)?;
    Ok(LoadedFile { path: path.to_string(), bytes })
}

/// What a stage depends on in one file.
pub struct DeclaredKeys {
    pub file: StagePath,
    /// With no keys, all are meant.
    keys: Vec<String>,
}

impl DeclaredKeys {
    /// Returns a table that has only these keys.
    pub fn values(&self, files: &mut ParameterFiles<'_>) -> Result<NestedValue> {
        let table = files.table(&self.file)?;
        if self.keys.is_empty() {
            return Ok(NestedValue::clone(&table));
        }
        let mut entries = Vec::new();
        for key in &self.keys {
            let value = table.require(key).map_err(|error| Error::from(error).at(&self.file))?;
            entries.push((key.clone(), value.clone()));
        }
        Ok(NestedValue::Table(entries))
    }
}

/// Returns the leaves of a table as parameters, in the order of their keys.
pub fn signed(file: Option<&StagePath>, table: &NestedValue) -> Vec<Parameter> {
    let leaves: BTreeMap<_, _> = table.leaves("").into_iter().collect();
    leaves.into_iter().map(|(key, value)| parameter(file, key, value)).collect()
}

impl FileText<'_> {
    /// Reads the key `params`: a table of files with their keys, or a list of whole files and of keys of `params.yaml`.
    pub(super) fn declared_keys(
        &self,
        params: TomlValue<'_>,
        folder: &StagePath,
        project: &Project,
    ) -> Result<Vec<DeclaredKeys>> {
        let span = params.span();
        let mut listed: Vec<(String, Vec<String>)> = Vec::new();
        if let Some(table) = as_table(&params) {
            for (file, keys) in table {
                // In `params.yaml = […]`, TOML takes the dot for the start of another table.
                if keys.get_ref().is_table() {
                    return Err(self.error_at(&file.span(), ExperimentError::UnquotedFileName));
                }
                listed.push((file.into_inner().into_owned(), self.list(Some(keys))?));
            }
        } else {
            for item in self.list::<String>(Some(params))? {
                if ["yaml", "yml", "toml", "json"].contains(&values::extension(&item).as_str()) {
                    listed.push((item, Vec::new()));
                } else {
                    listed.push((DEFAULT_PARAMETER_FILE.to_owned(), vec![item]));
                }
            }
        }

        let mut by_file: BTreeMap<StagePath, Vec<String>> = BTreeMap::new();
        for (file, keys) in listed {
            let file = project.name(folder, &file).map_err(|error| self.error_at(&span, error))?;
            match by_file.get_mut(&file) {
                Some(known) if known.is_empty() || keys.is_empty() => known.clear(),
                Some(known) => known.extend(keys),
                None => {
                    by_file.insert(file, keys);
                }
            }
        }
        Ok(by_file.into_iter().map(|(file, keys)| DeclaredKeys { file, keys }).collect())
    }
}

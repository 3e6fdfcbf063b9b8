//! Works out what `run --set` means: an edited copy of each parameter file, and other values for axes of sweeps.

use std::{
    collections::{BTreeMap, BTreeSet},
    str::FromStr,
};

use ledger_schema::StagePath;

use super::{ExperimentError, Pipeline, parameters};
use crate::{
    base::error::{Error, Result},
    formats::values::EditedFile,
    formats::{
        loaded_file::LoadedFile,
        values::{self, NestedValue, ValueFormat},
    },
    stage::{Workspace, values::parameter_table},
    store::objects::Objects,
};

/// One `KEY=VALUE`, or `FILE:KEY=VALUE`.
#[derive(Clone)]
pub struct TriedAssignment {
    key: String,
    value: NestedValue,
}

impl FromStr for TriedAssignment {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once('=') {
            Some((key, value)) if !key.is_empty() => {
                let value = NestedValue::typed(value).map_err(|error| error.to_string())?;
                Ok(Self { key: key.to_owned(), value })
            }
            _ => Err("write KEY=VALUE, as in train.lr=0.01".to_owned()),
        }
    }
}

#[derive(Clone, Default)]
pub struct TriedValues {
    pub(super) files: BTreeMap<StagePath, LoadedFile>,
    pub(super) axes: BTreeMap<String, NestedValue>,
}

/// Returns a parameter file with another value at `key`, in the encoding that it has.
pub(super) fn edited(
    file: &LoadedFile,
    key: &str,
    value: &NestedValue,
    edited_file: EditedFile,
) -> Result<LoadedFile> {
    let text = values::with_value(&file.text()?, ValueFormat::of(&file.path), key, value, edited_file);
    Ok(file.with_text(&text.map_err(|error| Error::from(error).at(&file.path))?))
}

/// Says whether one of two dotted keys is the other, or lies in it.
fn overlap(one: &str, other: &str) -> bool {
    let holds =
        |outer: &str, inner: &str| inner.strip_prefix(outer).is_some_and(|rest| rest.starts_with('.'));
    one == other || holds(one, other) || holds(other, one)
}

impl Pipeline {
    /// Returns this pipeline as it would be with these values.
    pub fn trying(self, assignments: &[TriedAssignment]) -> Result<Self> {
        if assignments.is_empty() {
            return Ok(self);
        }
        let mut tried = TriedValues::default();
        for TriedAssignment { key, value } in assignments {
            if self.axes.iter().any(|axis| axis.name == *key) {
                tried.axes.insert(key.clone(), value.clone());
                continue;
            }
            let (path, key) = self.file_with(key).map_err(|error| error.at("--set"))?;
            let file = match tried.files.remove(&path) {
                Some(file) => file,
                None => parameters::load(&path, &self.project)?,
            };
            tried.files.insert(
                path,
                edited(&file, key, value, EditedFile::Copy).map_err(|error| error.at("--set"))?,
            );
        }
        let mut pipeline = self.reread_with(tried)?;
        pipeline.resting_stages = self.names().cloned().collect();
        Ok(pipeline)
    }

    /// Returns each file and key that some stage or axis depends on.
    fn used_keys(&self) -> BTreeSet<(&StagePath, &str)> {
        let mut used = BTreeSet::new();
        for parameter in self.steps.iter().flat_map(|step| &step.job.spec.parameters) {
            used.extend(parameter.file.as_ref().map(|file| (file, parameter.key.as_str())));
        }
        for (file, key) in self.axes.iter().filter_map(|axis| axis.source.as_ref()) {
            used.insert((file, key.as_str()));
        }
        used
    }

    /// Finds the file that a typed key is meant to change, and returns it with the key itself.
    fn file_with<'k>(&self, typed: &'k str) -> Result<(StagePath, &'k str)> {
        let used = self.used_keys();
        let folder = self.path.join("..")?;
        let (candidates, key) = match typed.split_once(':') {
            Some((file, key)) => (BTreeSet::from([self.project.name(&folder, file)?]), key),
            None => {
                let mut files: BTreeSet<_> = used.iter().map(|&(file, _)| file.clone()).collect();
                files.insert(folder.join(parameters::DEFAULT_PARAMETER_FILE)?);
                (files, typed)
            }
        };

        let mut meant = Vec::new();
        for file in candidates {
            let is_declared = used.iter().any(|&(own, declared)| *own == file && overlap(declared, key));
            if is_declared || self.reads_whole_file_with(&file, key) {
                meant.push(file);
            }
        }
        let Some(file) = meant.pop() else {
            let axes = self.axes.iter().map(|axis| axis.name.as_str());
            let known: BTreeSet<_> =
                used.iter().map(|&(_, key)| key).chain(axes).map(str::to_owned).collect();
            return Err(
                ExperimentError::UnusedKey { key: key.to_owned(), known: Vec::from_iter(known) }.into()
            );
        };
        if let Some(other) = meant.pop() {
            return Err(ExperimentError::KeyInTwoFiles { key: key.to_owned(), files: [other, file] }.into());
        }
        let mut written = self.steps.iter().flat_map(|step| step.job.written_paths());
        if written.any(|output| output.contains(&file)) {
            return Err(ExperimentError::WrittenParameters { file }.into());
        }
        Ok((file, key))
    }

    /// Says whether a file has `key`, and some stage depends on all of the file.
    fn reads_whole_file_with(&self, file: &StagePath, key: &str) -> bool {
        let mut inputs = self.steps.iter().flat_map(|step| &step.job.spec.inputs);
        if !inputs.any(|input| input.contains(file)) {
            return false;
        }
        let table = parameters::load(file, &self.project).and_then(|file| parameter_table(&file));
        table.is_ok_and(|table| table.locate(key).is_some())
    }

    /// Has the stages that run in `workspace` find the tried values in their files.
    pub fn cover_files(&self, workspace: &mut Workspace, objects: &Objects) -> Result<()> {
        for (path, file) in &self.tried.files {
            workspace.cover(path, &file.bytes, objects)?;
        }
        Ok(())
    }
}

//! Reads a stage's inputs and outputs, and how each output is to be compared.

use ledger_schema::{StagePath, body::Contract};

use crate::{
    base::{error::Result, project::Project},
    pipeline::{
        OutputDefinition, PipelineFileError, StageDefinition,
        contract::{self, Wording},
        file_text::{FileText, TomlValue, as_table, items},
    },
};

impl FileText<'_> {
    /// Reads one input: a path, or a table with a path and its own excludes, which go to `path_excludes`.
    pub(super) fn input(
        &self,
        input: TomlValue<'_>,
        path_excludes: &mut Vec<(String, String)>,
    ) -> Result<String> {
        let Some(table) = as_table(&input) else { return self.value(input) };
        let [path, exclude] = self.only_keys(table, ["path", "exclude"])?;
        self.path_with_excludes(&input, path, exclude, path_excludes)
    }

    /// Reads one output: a path, or a table with a path and its own settings. `general` and `persist` are what the
    /// stage says of all its outputs.
    pub(super) fn output(
        &self,
        output: TomlValue<'_>,
        general: &Wording,
        persist: bool,
        path_excludes: &mut Vec<(String, String)>,
    ) -> Result<OutputDefinition> {
        let Some(table) = as_table(&output) else {
            return Ok(OutputDefinition { path: self.value(output)?, wording: general.clone(), persist });
        };
        let [path, compare, volatile, unordered, members, exclude, own_persist] = self.only_keys(
            table,
            ["path", "compare", "volatile", "unordered", "members", "exclude", "persist"],
        )?;
        let mut wording = self.wording(compare, volatile)?;
        wording.unordered = self.optional(unordered)?.unwrap_or(false);
        for member in items(members) {
            wording.members.push(self.member(&member)?);
        }
        Ok(OutputDefinition {
            path: self.path_with_excludes(&output, path, exclude, path_excludes)?,
            wording: wording.under(general),
            persist: self.optional(own_persist)?.unwrap_or(persist),
        })
    }

    /// Reads one entry of `members`: a pattern, and the wording of the members that it matches.
    fn member(&self, member: &TomlValue<'_>) -> Result<(String, Wording)> {
        let no_pattern =
            || self.error_at(&member.span(), PipelineFileError::MissingKey { key: "pattern".to_owned() });
        let table = as_table(member).ok_or_else(no_pattern)?;
        let [pattern, compare, volatile, unordered] =
            self.only_keys(table, ["pattern", "compare", "volatile", "unordered"])?;
        let pattern = self.parsed(pattern.ok_or_else(no_pattern)?, contract::parse_pattern)?;
        let mut wording = self.wording(compare, volatile)?;
        wording.unordered = self.optional(unordered)?.unwrap_or(false);
        Ok((pattern, wording))
    }

    /// Reads the keys `path` and `exclude` of the table of an input or output.
    fn path_with_excludes(
        &self,
        table: &TomlValue<'_>,
        path: Option<TomlValue<'_>>,
        exclude: Option<TomlValue<'_>>,
        path_excludes: &mut Vec<(String, String)>,
    ) -> Result<String> {
        let Some(path) = self.optional::<String>(path)? else {
            return Err(
                self.error_at(&table.span(), PipelineFileError::MissingKey { key: "path".to_owned() })
            );
        };
        for pattern in self.list(exclude)? {
            path_excludes.push((path.clone(), pattern));
        }
        Ok(path)
    }

    pub(super) fn wording(
        &self,
        compare: Option<TomlValue<'_>>,
        volatile: Option<TomlValue<'_>>,
    ) -> Result<Wording> {
        let mut wording = Wording::default();
        if let Some(compare) = compare {
            wording.compare = Some(self.contract(compare)?);
        }
        for pointer in items(volatile) {
            wording.volatile.push(self.parsed(pointer, contract::parse_pointer)?);
        }
        Ok(wording)
    }

    /// Reads the key `compare`: a text as in the flag, or a table of limits.
    fn contract(&self, compare: TomlValue<'_>) -> Result<Contract> {
        let Some(table) = as_table(&compare) else { return self.parsed(compare, contract::parse_contract) };
        let mut limits = Vec::new();
        for (name, limit) in table {
            limits.push((name.into_inner(), self.scalar(limit)?));
        }
        contract::parse_limits(limits.iter().map(|(name, limit)| (name.as_ref(), limit.as_str())))
            .map_err(|error| self.error_at(&compare.span(), error))
    }

    /// Reads the key `metrics`. A file that lies in none of the stage's outputs becomes one.
    pub(super) fn metrics(
        &self,
        metrics: Option<TomlValue<'_>>,
        general: &Wording,
        definition: &mut StageDefinition,
        folder: &StagePath,
        project: &Project,
    ) -> Result<Vec<StagePath>> {
        let mut paths = Vec::new();
        for item in items(metrics) {
            let span = item.span();
            let typed: String = self.value(item)?;
            let path = project.name_output(folder, &typed).map_err(|error| self.error_at(&span, error))?;
            let holds_it = |output: &OutputDefinition| {
                project.name(folder, &output.path).is_ok_and(|output| output.contains(&path))
            };
            if !definition.outputs.iter().any(holds_it) {
                definition.outputs.push(OutputDefinition {
                    path: typed,
                    wording: general.clone(),
                    persist: false,
                });
            }
            if !paths.contains(&path) {
                paths.push(path);
            }
        }
        Ok(paths)
    }
}

//! Turns one table of a pipeline file into its stages: one, or one for each point of its sweep, with values filled in.

use std::{collections::BTreeMap, ops::Range};

use ledger_schema::{StageName, StagePath, body::Parameter};
use toml::de::DeTable;

use super::{
    ExperimentError,
    file_text::{FileText, TomlValue},
    parameters::{self, MOST_PARAMETERS, ParameterFiles},
    parse::{COMMON_KEYS, FileDefaults, ParsedStage, StageSpans},
    placeholders::{FillingMode, PlaceholderValues},
    sweep::{SweepAxis, SweepPoint},
    tried::TriedValues,
};
use crate::{
    base::{
        error::{Error, Result},
        names::POINT_MARK,
        project::Project,
    },
    formats::values::NestedValue,
};

/// What the stages of one pipeline file share while it is read.
pub struct PipelineReading<'a> {
    pub project: &'a Project,
    pub tried: &'a TriedValues,
    pub defaults: FileDefaults,
    pub files: ParameterFiles<'a>,
    /// The points of each sweep that has been read, by its name.
    pub sweeps: BTreeMap<String, Vec<SweepPoint>>,
    pub axes: Vec<SweepAxis>,
}

/// What is known of a stage before the rest of its table is read.
pub struct StageSetting {
    pub name: StageName,
    pub spans: StageSpans,
    /// The folder in which it runs.
    pub folder: StagePath,
    /// Whether it has `params` or `matrix`.
    pub is_experiment: bool,
    pub is_point: bool,
    pub parameters: Vec<Parameter>,
    pub parameter_files: Vec<StagePath>,
    /// Each parameter file that lacks something, with the error. That is no mistake if another stage writes the file.
    pub unread_files: Vec<(StagePath, Error)>,
}

impl FileText<'_> {
    pub(super) fn stages_of(
        &self,
        name: &str,
        name_span: Range<usize>,
        mut table: DeTable<'_>,
        reading: &mut PipelineReading<'_>,
    ) -> Result<Vec<ParsedStage>> {
        let spans = StageSpans::of(name_span, &table);
        let Some(matrix) = table.remove("matrix") else {
            return Ok(vec![self.stage_at(name, &spans, table, None, reading)?]);
        };
        let points = self.points(matrix, reading)?;
        let mut stages = Vec::new();
        for point in &points {
            let name = format!("{name}{POINT_MARK}{}", point.label);
            stages.push(self.stage_at(&name, &spans, table.clone(), Some(point), reading)?);
        }
        reading.sweeps.insert(name.to_owned(), points);
        Ok(stages)
    }

    fn stage_at(
        &self,
        name: &str,
        spans: &StageSpans,
        mut table: DeTable<'_>,
        point: Option<&SweepPoint>,
        reading: &mut PipelineReading<'_>,
    ) -> Result<ParsedStage> {
        let params = table.remove("params");
        let mut workdir = table.remove("workdir");
        let mut setting = StageSetting {
            name: name.parse().map_err(|error| self.error_at(&spans.name, error))?,
            spans: spans.clone(),
            folder: self.folder()?,
            is_experiment: params.is_some() || point.is_some(),
            is_point: point.is_some(),
            parameters: Vec::new(),
            parameter_files: Vec::new(),
            unread_files: Vec::new(),
        };

        // The point comes first, because it may choose the folder and the files that the other values come from.
        let mut point_values = PlaceholderValues::default();
        let mut values = PlaceholderValues::default();
        if let Some(point) = point {
            setting.parameters = parameters::signed(None, &NestedValue::Table(point.values.clone()));
            let mut named = point.values.clone();
            named.push((POINT_MARK.to_string(), NestedValue::Text(point.label.clone())));
            point_values.set_point(NestedValue::Table(named.clone()));
            values.set_point(NestedValue::Table(named));
        }
        if setting.is_experiment {
            workdir =
                workdir.map(|workdir| self.fill(workdir, &point_values, FillingMode::Text)).transpose()?;
        }
        if let Some(workdir) = workdir {
            setting.folder = self.working_folder(workdir, reading.project)?;
        }
        if let Some(params) = params {
            let params = self.fill(params, &point_values, FillingMode::Text)?;
            self.read_parameters(params, &mut setting, &mut values, reading)?;
        }
        if !setting.is_experiment {
            return self.stage(table, setting, reading);
        }

        let unread = setting.unread_files.first().map(|(_, error)| error.clone());
        let parsed = self.fill_stage(table, &values).and_then(|filled| self.stage(filled, setting, reading));
        // A value that could not be read is the likelier cause of any other error.
        parsed.map_err(|error| unread.unwrap_or(error))
    }

    fn working_folder(&self, workdir: TomlValue<'_>, project: &Project) -> Result<StagePath> {
        let span = workdir.span();
        let typed: String = self.value(workdir)?;
        match project.name(&self.folder()?, &typed) {
            Ok(folder) if folder.is_inside() => Ok(folder),
            Ok(folder) => Err(self.error_at(&span, ExperimentError::WorkdirOutside { folder })),
            Err(error) => Err(self.error_at(&span, error)),
        }
    }

    fn read_parameters(
        &self,
        params: TomlValue<'_>,
        setting: &mut StageSetting,
        values: &mut PlaceholderValues,
        reading: &mut PipelineReading<'_>,
    ) -> Result<()> {
        let span = params.span();
        for declared in self.declared_keys(params, &setting.folder, reading.project)? {
            match declared.values(&mut reading.files) {
                Ok(table) => {
                    setting.parameters.extend(parameters::signed(Some(&declared.file), &table));
                    values.add_file(table);
                }
                Err(error) => {
                    values.is_incomplete = true;
                    setting.unread_files.push((declared.file.clone(), self.error_at(&span, error)));
                }
            }
            setting.parameter_files.push(declared.file);
        }
        if setting.parameters.len() > MOST_PARAMETERS {
            return Err(self.error_at(&span, ExperimentError::TooManyParameters));
        }
        Ok(())
    }

    fn fill_stage<'v>(&self, table: DeTable<'v>, values: &'v PlaceholderValues) -> Result<DeTable<'v>> {
        let mut filled = DeTable::new();
        for (key, value) in table {
            let value = match key.get_ref().as_ref() {
                "run" => self.fill_command(value, values)?,
                "rules" => self.fill(value, values, FillingMode::Typed)?,
                common if COMMON_KEYS.contains(&common) => self.fill(value, values, FillingMode::Text)?,
                _ => self.fill(value, values, FillingMode::Typed)?,
            };
            filled.insert(key, value);
        }
        Ok(filled)
    }
}

#[cfg(test)]
mod tests {
    use crate::pipeline::Pipeline;

    fn names(text: &str) -> Vec<String> {
        Pipeline::of_text(text).unwrap().names().map(ToString::to_string).collect()
    }

    #[test]
    fn a_point_is_named_by_its_values_in_the_order_of_the_axes() {
        let sweep = "stage.a = { run = 'x', matrix = { z = [1, 2], b = [0.5, { deep = true }] } }";
        assert_eq!(names(sweep), ["a@1-0.5", "a@1-b1", "a@2-0.5", "a@2-b1"]);
        let named = "stage.a = { run = 'x', matrix.size = { small = { n = 1 }, large = { n = 2 } } }";
        assert_eq!(names(named), ["a@small", "a@large"]);
    }

    #[test]
    fn braces_mean_nothing_in_a_stage_with_no_params_or_matrix() {
        let pipeline =
            Pipeline::of_text("stage.a = { run = 'x {{a}} {{{{', in = '{{a}}', out = '{{b}}' }").unwrap();
        let spec = &pipeline.steps[0].job.spec;
        assert_eq!(spec.params["run"], "x {{a}} {{{{");
        assert_eq!((spec.inputs[0].as_str(), spec.outputs[0].path.as_str()), ("{{a}}", "{{b}}"));
    }

    #[test]
    fn a_built_in_kind_gets_values_with_their_types() {
        let text = "[stage.s]\nkind = 'split'\nmatrix.n = [3]\ndata = 'd'\ndataset = 's'\nout = '{{n}}'\nembargo = '{{n}}'";
        assert_eq!(Pipeline::of_text(text).unwrap().steps[0].job.spec.params["embargo"], 3);
    }

    #[test]
    fn a_sweep_that_makes_no_sense_is_refused() {
        let ten = "[0, 1, 2, 3, 4, 5, 6, 7, 8, 9]";
        let huge: Vec<_> = (0..30).map(|axis| format!("a{axis} = {ten}")).collect();
        for (keys, message) in [
            (format!("matrix = {{ {} }}", huge.join(", ")), "the sweep has more than 1000 points"),
            ("matrix.n = [1, '1']".to_owned(), "two points of the sweep are both called 1"),
            ("matrix.n = []".to_owned(), "the axis n needs a plain name, and a list of values"),
            ("matrix = 'b'".to_owned(), "`matrix` names no sweep above it: b"),
            ("matrix.n = [1, 2], out = 'o'".to_owned(), "the stages a@1 (line 1) and a@2 both write o"),
            (
                "matrix.n = [1], out = '{{m}}'".to_owned(),
                "{{m}} is neither an axis of the stage nor among its params",
            ),
            ("workdir = '..'".to_owned(), "the working folder .. is outside the project"),
        ] {
            let text = format!("stage.a = {{ run = 'x', {keys} }}");
            assert_eq!(Pipeline::refusal_of(&text), format!("stagelog.toml:1: {message}"));
        }
    }
}

//! Reads the stages of a pipeline file.

mod artifacts;
mod needs;

use std::{
    collections::BTreeMap,
    num::{NonZeroU32, NonZeroU64},
    ops::Range,
};

use ledger_schema::{
    StagePath,
    body::{Allocation, Requirements, Resources, Spec, StageRule, Trace},
};
use toml::{
    Spanned,
    de::{DeTable, Deserializer},
};

use super::{
    ExperimentError, PipelineFileError, StageDefinition, TableShape, command_stage,
    contract::Wording,
    expand::{PipelineReading, StageSetting},
    file_text::{FileText, TomlValue, as_table, items},
    link,
    parameters::ParameterFiles,
    sweep::SweepAxis,
    tried::TriedValues,
};
use crate::{
    base::{
        error::{Error, Result},
        project::Project,
        quantity,
        settings::Invalid,
    },
    host::environment::pins,
    kinds::{self, command},
    stage::{Job, Kind},
};

/// The keys that every kind of stage has. The rest of a stage's table is the kind's own.
#[rustfmt::skip]
pub(super) const COMMON_KEYS: [&str; 36] = [
    "kind", "in", "out", "after", "compare", "exclude", "env", "secrets", "timeout", "store",
    "image", "memory", "cpus", "gpus", "network", "require", "umask", "lock", "volatile", "deterministic", "slurm",
    "persist", "strict", "background", "trace", "track_environment", "steps", "exact",
    "params", "matrix", "metrics", "cache", "rules", "workdir", "frozen", "clear_folders",
];

pub struct ParsedPipeline {
    /// The stages, in the file's order.
    pub stages: Vec<ParsedStage>,
    pub requirements: Requirements,
    pub axes: Vec<SweepAxis>,
}

/// A stage as the file has it, before it is ordered.
pub struct ParsedStage {
    pub job: Job,
    pub after: Vec<Spanned<String>>,
    pub spans: StageSpans,
    /// The stages whose outputs are among its inputs.
    pub gathered: Vec<Spanned<String>>,
    /// Each rule, with the name of the stage or the sweep that it judges.
    pub rules: Vec<(Spanned<String>, StageRule)>,
    pub parameter_files: Vec<StagePath>,
    /// Each parameter file that lacks something, with the error.
    pub unread_files: Vec<(StagePath, Error)>,
    pub awaits_parameters: bool,
    pub is_point: bool,
    pub cores: Option<f64>,
}

/// Where in the file a stage and its keys stand.
#[derive(Clone)]
pub struct StageSpans {
    pub name: Range<usize>,
    keys: BTreeMap<String, Range<usize>>,
}

impl StageSpans {
    pub fn of(name: Range<usize>, table: &DeTable<'_>) -> Self {
        Self { name, keys: table.keys().map(|key| (key.get_ref().to_string(), key.span())).collect() }
    }

    /// Returns where a key is, or where the stage's name is if it lacks that key.
    pub fn of_key(&self, key: &str) -> &Range<usize> {
        self.keys.get(key).unwrap_or(&self.name)
    }
}

/// What the top of a file says for all its stages.
pub struct FileDefaults {
    umask: Option<u32>,
    deterministic: bool,
    strict: bool,
    tracks_environment: bool,
    slurm: Allocation,
    cache: Option<bool>,
    clears_folders: bool,
}

/// The values that one stage has for the [`COMMON_KEYS`].
struct CommonValues<'v>(BTreeMap<&'static str, TomlValue<'v>>);

impl<'v> CommonValues<'v> {
    /// Takes the common keys out of a stage's table, and so leaves only those of its kind.
    fn split_off(table: &mut DeTable<'v>) -> Self {
        // That kind had a key of this name before all stages did.
        let owns_metrics =
            table.get("kind").and_then(|kind| kind.get_ref().as_str()) == Some("bench-compare");
        let mut values = BTreeMap::new();
        for key in COMMON_KEYS.into_iter().filter(|&key| !(owns_metrics && key == "metrics")) {
            if let Some(value) = table.remove(key) {
                values.insert(key, value);
            }
        }
        Self(values)
    }

    fn take(&mut self, key: &str) -> Option<TomlValue<'v>> {
        debug_assert!(COMMON_KEYS.contains(&key), "{key} is not a common key");
        self.0.remove(key)
    }
}

impl FileText<'_> {
    pub fn parse_pipeline(&self, project: &Project, tried: &TriedValues) -> Result<ParsedPipeline> {
        let [
            stage_tables,
            require,
            umask,
            deterministic,
            strict,
            slurm,
            track_environment,
            cache,
            clear_folders,
        ] = self.only_keys(
            self.top_table()?,
            [
                "stage",
                "require",
                "umask",
                "deterministic",
                "strict",
                "slurm",
                "track_environment",
                "cache",
                "clear_folders",
            ],
        )?;
        let defaults = FileDefaults {
            deterministic: self.optional(deterministic)?.unwrap_or(false),
            strict: self.optional(strict)?.unwrap_or(false),
            tracks_environment: self.optional(track_environment)?.unwrap_or(false),
            umask: self.optional_parsed(umask, quantity::parse_umask)?,
            slurm: self.allocation(slurm, &Allocation::default())?,
            cache: self.optional(cache)?,
            clears_folders: self.optional(clear_folders)?.unwrap_or(false),
        };
        let files = ParameterFiles::new(project, tried);
        let mut reading =
            PipelineReading { project, tried, defaults, files, sweeps: BTreeMap::new(), axes: Vec::new() };

        let mut tables = Vec::new();
        if let Some(stage_tables) = stage_tables {
            tables.extend(self.table(stage_tables, TableShape::Stage)?);
        }
        tables.sort_by_key(|(name, _)| name.span().start);
        let mut stages = Vec::new();
        for (name, table) in tables {
            let table = self.table(table, TableShape::Stage)?;
            stages.extend(self.stages_of(name.get_ref(), name.span(), table, &mut reading)?);
        }
        if stages.is_empty() {
            return Err(Error::from(PipelineFileError::NoStages).at(self.path));
        }
        link::link(&mut stages, self, project)?;
        Ok(ParsedPipeline { stages, requirements: self.requirements(require, project)?, axes: reading.axes })
    }

    /// Returns the folder of the file, from which all paths in it start.
    pub(super) fn folder(&self) -> Result<StagePath> {
        Ok(self.path.join("..")?)
    }

    /// Reads a stage whose placeholders have been filled in.
    pub(super) fn stage(
        &self,
        mut table: DeTable<'_>,
        setting: StageSetting,
        reading: &PipelineReading<'_>,
    ) -> Result<ParsedStage> {
        let StageSetting { name, spans, folder, .. } = setting;
        let PipelineReading { project, defaults, .. } = reading;
        let mut common = CommonValues::split_off(&mut table);

        let kind_name = self.optional(common.take("kind"))?.unwrap_or_else(|| command::KIND.to_owned());
        let kind = self.kind(&kind_name, table, &spans)?;

        let general = self.wording(common.take("compare"), common.take("volatile"))?;
        let trace = match self.optional(common.take("trace"))? {
            Some(true) => Some(self.trace_terms(&general, &*kind, &spans)?),
            Some(false) | None => None,
        };
        let is_command = kind.declaration().command.is_some();
        let mut gathered = Vec::new();
        let mut definition = self.definition(&mut common, &general, defaults, is_command, &mut gathered)?;
        let metrics = self.metrics(common.take("metrics"), &general, &mut definition, &folder, project)?;
        // With no container to limit, a point's cores and memory say how many points may run side by side.
        let mut share = Resources::default();
        if setting.is_point && definition.image.is_none() {
            share.cpus = definition.resources.cpus.take();
            share.memory_bytes = definition.resources.memory_bytes.take();
        }
        definition
            .check(&kind_name, &kind.declaration())
            .map_err(|invalid| self.error_at(spans.of_key(invalid.key), invalid))?;
        let pinned_umask = definition.deterministic.then_some(pins::UMASK);
        let mut spec = definition
            .into_spec(&kind_name, &*kind, project, folder)
            .map_err(|error| self.error_at(&spans.name, error))?;
        spec.parameters = setting.parameters;
        spec.metrics = metrics;

        if trace.is_some() {
            // Python writes these beside its sources, and they are no inputs.
            spec.exclude.push("__pycache__".to_owned());
        }

        let mut job = Job::new(name, spec, kind);
        job.trace = trace;
        job.pipeline = Some(self.path.clone());
        job.writes = other_written_paths(&*job.kind, &job.spec, project)?;
        job.requirements = self.requirements(common.take("require"), project)?;
        let own_umask = self.optional_parsed(common.take("umask"), quantity::parse_umask)?;
        job.umask = own_umask.or(defaults.umask).or(pinned_umask);
        let mut switch = |key| self.command_switch(&mut common, key, &job, &spans);
        let tracks_environment = switch("track_environment")?.unwrap_or(defaults.tracks_environment);
        let uses_cache = switch("cache")?.or(defaults.cache).unwrap_or(setting.is_experiment);
        let clears_folders = switch("clear_folders")?.unwrap_or(defaults.clears_folders);
        job.tracks_environment = tracks_environment;
        job.uses_cache = uses_cache;
        job.clears_folders = clears_folders;
        job.is_frozen = self.optional(common.take("frozen"))?.unwrap_or(false);

        let mut default_allocation = defaults.slurm.clone();
        default_allocation.cpus = share.cpus.map(|cpus| cpus.ceil() as u32).or(default_allocation.cpus);
        default_allocation.memory_bytes = share.memory_bytes.or(default_allocation.memory_bytes);
        job.slurm = self.allocation(common.take("slurm"), &default_allocation)?;
        Ok(ParsedStage {
            job,
            after: self.list(common.take("after"))?,
            spans,
            gathered,
            rules: items(common.take("rules"))
                .into_iter()
                .map(|rule| self.rule(rule))
                .collect::<Result<_>>()?,
            parameter_files: setting.parameter_files,
            unread_files: setting.unread_files,
            awaits_parameters: false,
            is_point: setting.is_point,
            cores: share.cpus,
        })
    }

    /// Reads a switch that only a stage with a command can turn on.
    fn command_switch(
        &self,
        common: &mut CommonValues<'_>,
        key: &'static str,
        job: &Job,
        spans: &StageSpans,
    ) -> Result<Option<bool>> {
        let switch = self.optional(common.take(key))?;
        if switch == Some(true) && job.declaration().command.is_none() {
            let words = format!(
                "a stage of the kind {} runs no command of yours, so it has no `{key}`",
                job.spec.kind
            );
            return Err(self.error_at(spans.of_key(key), Invalid::new(key, words)));
        }
        Ok(switch)
    }

    /// Reads one entry of `rules`, and returns it with the name that it has as its stage.
    fn rule(&self, rule: TomlValue<'_>) -> Result<(Spanned<String>, StageRule)> {
        let span = rule.span();
        let table = self.table(rule, TableShape::Rule)?;
        let [stage, metric, min, max, replayed] =
            self.only_keys(table, ["stage", "metric", "min", "max", "replayed"])?;
        let Some(name) = self.optional::<Spanned<String>>(stage)? else {
            return Err(self.error_at(&span, PipelineFileError::MissingKey { key: "stage".to_owned() }));
        };
        let rule = StageRule::builder()
            .stage(name.get_ref().parse().map_err(|error| self.error_at(&span, error))?)
            .maybe_metric(self.optional::<String>(metric)?)
            .maybe_min(self.optional(min)?)
            .maybe_max(self.optional(max)?)
            .maybe_replayed(self.optional(replayed)?)
            .build();

        let bounds: Vec<f64> = rule.min.into_iter().chain(rule.max).collect();
        let makes_sense = match rule.metric {
            Some(_) => !bounds.is_empty() && bounds.iter().all(|bound| bound.is_finite()),
            None => bounds.is_empty() && rule.replayed,
        };
        if makes_sense { Ok((name, rule)) } else { Err(self.error_at(&span, ExperimentError::EmptyRule)) }
    }

    /// Returns how the outputs that a trace finds will be compared.
    fn trace_terms(&self, general: &Wording, kind: &dyn Kind, spans: &StageSpans) -> Result<Trace> {
        let place = spans.of_key("trace");
        if kind.declaration().command.is_none() || spans.keys.contains_key("image") {
            return Err(
                self.error_at(place, Invalid::new("trace", "only a command on the host can be traced"))
            );
        }
        command_stage::trace_terms(general).map_err(|error| self.error_at(place, error))
    }

    /// Reads and validates the keys that belong to the stage's kind.
    fn kind(&self, name: &str, own_keys: DeTable<'_>, spans: &StageSpans) -> Result<Box<dyn Kind>> {
        let settings = Deserializer::from(Spanned::new(spans.name.clone(), own_keys));
        let kind = match kinds::build(name, settings) {
            Some(Ok(kind)) => kind,
            Some(Err(error)) => return Err(self.serde_error(error, &spans.name, &COMMON_KEYS)),
            None => {
                let unknown = PipelineFileError::UnknownKind { kind: name.to_owned() };
                return Err(self.error_at(spans.of_key("kind"), unknown));
            }
        };
        kind.validate().map_err(|invalid| self.error_at(spans.of_key(invalid.key), invalid))?;
        Ok(kind)
    }

    /// Reads the common keys that go into the stage's spec. The stages that `in` names go to `gathered`.
    fn definition(
        &self,
        common: &mut CommonValues<'_>,
        general: &Wording,
        defaults: &FileDefaults,
        is_command: bool,
        gathered: &mut Vec<Spanned<String>>,
    ) -> Result<StageDefinition> {
        // The file's own switches pass over the stages that run no command, which would refuse them.
        let deterministic =
            self.optional(common.take("deterministic"))?.unwrap_or(defaults.deterministic && is_command);
        let strict = self.optional(common.take("strict"))?.unwrap_or(defaults.strict && is_command);
        let persist = self.optional(common.take("persist"))?.unwrap_or(false);

        let mut path_excludes = Vec::new();
        let mut inputs = Vec::new();
        for input in items(common.take("in")) {
            match as_table(&input) {
                Some(table) if table.contains_key("stage") => {
                    let [stage] = self.only_keys(table, ["stage"])?;
                    gathered.extend(self.optional(stage)?);
                }
                _ => inputs.push(self.input(input, &mut path_excludes)?),
            }
        }
        let mut outputs = Vec::new();
        for output in items(common.take("out")) {
            outputs.push(self.output(output, general, persist, &mut path_excludes)?);
        }
        let resources = self.resources(common)?;
        Ok(StageDefinition {
            inputs,
            outputs,
            path_excludes,
            exclude: self.list(common.take("exclude"))?,
            variables: self.variables(common.take("env"))?,
            secrets: self.list(common.take("secrets"))?,
            image: self.optional(common.take("image"))?,
            lock: self.optional(common.take("lock"))?,
            resources,
            timeout: self.optional_parsed(common.take("timeout"), quantity::parse_timeout)?,
            no_store: self.optional(common.take("store"))? == Some(false),
            deterministic,
            strict,
            background: self.optional(common.take("background"))?,
            steps: self.steps(common.take("steps"))?,
            exact: self.optional(common.take("exact"))?.unwrap_or(false),
        })
    }

    /// Reads the key `steps`: a switch, or how many steps there are to each digest.
    fn steps(&self, steps: Option<TomlValue<'_>>) -> Result<Option<NonZeroU64>> {
        let Some(steps) = steps else { return Ok(None) };
        if let Some(is_on) = steps.get_ref().as_bool() {
            return Ok(NonZeroU64::new(is_on.into()));
        }
        let span = steps.span();
        match self.value::<NonZeroU32>(steps) {
            Ok(every) => Ok(Some(every.into())),
            Err(_) => {
                let forms = "`steps` is true, false, or how many steps there are to each digest, as in 10";
                Err(self.error_at(&span, Invalid::new("steps", forms)))
            }
        }
    }

    /// Reads the key `env`: a list of names, or a table of values. Each variable is returned as `--env` takes it.
    fn variables(&self, env: Option<TomlValue<'_>>) -> Result<Vec<String>> {
        let Some(table) = env.as_ref().and_then(as_table) else { return self.list(env) };
        let mut variables = Vec::new();
        for (name, value) in table {
            variables.push(format!("{}={}", name.into_inner(), self.scalar(value)?));
        }
        Ok(variables)
    }
}

/// Returns what a stage writes besides its outputs, named as outputs are, so that the two can be compared.
fn other_written_paths(kind: &dyn Kind, spec: &Spec, project: &Project) -> Result<Vec<StagePath>> {
    let paths = kind.declaration().also_writes.paths(spec)?;
    paths.iter().map(|path| project.name(&StagePath::project(), path.as_str())).collect()
}

#[cfg(test)]
mod tests {
    use crate::pipeline::Pipeline;

    #[test]
    fn a_refusal_names_the_line_at_fault() {
        for (text, message) in [
            ("", "stagelog.toml: it has no stages"),
            ("stage = 1", "stagelog.toml:1: expected a table, found a value of the type integer"),
            ("[stage.a]\nout = 'x'", "stagelog.toml:1: the stage needs a `run` or a `kind`"),
            ("[stage.a]\nkind = 'odd'", "stagelog.toml:2: unknown kind `odd`"),
            ("[stage.a]\nrun = 'x'\nouts = 'y'", "stagelog.toml:3: unknown key `outs`"),
            (
                "[stage.a]\nrun = 'x'\nout = { compare = 'bytes' }",
                "stagelog.toml:3: the key `path` is missing",
            ),
            ("[stage.a]\nrun = 'x'\nrequire = { host = '-' }", "stagelog.toml:3: \"-\" is not a name"),
        ] {
            assert_eq!(Pipeline::refusal_of(text), message);
        }
    }

    #[test]
    fn a_stage_overrides_only_the_defaults_that_it_names() {
        let pipeline = Pipeline::of_text(
            "umask = '027'
             slurm = { cpus = 2, partition = 'long' }
             stage.a = { run = 'x', slurm = { cpus = 4 } }
             stage.b = { run = 'x', umask = '077' }",
        )
        .unwrap();
        let a = &pipeline.steps[0].job;
        let b = &pipeline.steps[1].job;
        assert_eq!(
            (a.umask, a.slurm.cpus, a.slurm.partition.as_deref()),
            (Some(0o027), Some(4), Some("long"))
        );
        assert_eq!((b.umask, b.slurm.cpus), (Some(0o077), Some(2)));
    }
}

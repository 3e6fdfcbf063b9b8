//! Reads the stages and requirements of a pipeline file.

use std::{
    collections::BTreeMap,
    num::{NonZeroU32, NonZeroU64},
    ops::Range,
};

use ledger_schema::{
    StagePath,
    body::{Allocation, Contract, Gpus, Requirements, Resources, Spec, StageRule, Trace},
};
use toml::{
    Spanned,
    de::{DeTable, Deserializer},
};

use super::{
    ExperimentError, OutputDefinition, PipelineFileError, StageDefinition, TableShape, command_stage,
    contract::{self, Wording},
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

    /// Reads the key `metrics`. A file that lies in none of the stage's outputs becomes one.
    fn metrics(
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
        let resources = Resources::builder()
            .maybe_memory_bytes(self.optional_parsed(common.take("memory"), quantity::parse_memory)?)
            .maybe_cpus(self.optional_parsed(common.take("cpus"), quantity::parse_cpus)?)
            .maybe_gpus(self.gpus(common.take("gpus"))?)
            .maybe_network(self.optional(common.take("network"))?)
            .build();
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

    fn requirements(&self, require: Option<TomlValue<'_>>, project: &Project) -> Result<Requirements> {
        let Some(require) = require else { return Ok(Requirements::default()) };
        let table = self.table(require, TableShape::Require)?;
        let [host, free_disk, gpu_model, gpu_idle] =
            self.only_keys(table, ["host", "free_disk", "gpu_model", "gpu_idle"])?;

        let mut free_bytes = BTreeMap::new();
        if let Some(sizes) = free_disk {
            for (path, size) in self.table(sizes, TableShape::FreeDisk)? {
                let name = project
                    .name(&self.folder()?, path.get_ref())
                    .map_err(|error| self.error_at(&path.span(), error))?;
                free_bytes.insert(name, self.parsed(size, quantity::parse_free_disk)?);
            }
        }
        let requirements = Requirements::builder()
            .maybe_host(self.optional_parsed(host, parse_required_name)?)
            .free_bytes(free_bytes)
            .maybe_gpu_model(self.optional_parsed(gpu_model, parse_required_name)?)
            .maybe_gpu_idle(self.optional(gpu_idle)?);
        Ok(requirements.build())
    }

    /// Reads the key `slurm`. Each resource that it leaves out is as in `default`.
    fn allocation(&self, slurm: Option<TomlValue<'_>>, default: &Allocation) -> Result<Allocation> {
        let Some(slurm) = slurm else { return Ok(default.clone()) };
        let table = self.table(slurm, TableShape::Slurm)?;
        let [cpus, memory, time, partition] =
            self.only_keys(table, ["cpus", "memory", "time", "partition"])?;
        let allocation = Allocation::builder()
            .maybe_cpus(self.optional(cpus)?.map(NonZeroU32::get).or(default.cpus))
            .maybe_memory_bytes(
                self.optional_parsed(memory, quantity::parse_memory)?.or(default.memory_bytes),
            )
            .maybe_time_ms(self.optional_parsed(time, quantity::parse_job_time)?.or(default.time_ms))
            .maybe_partition(self.optional::<String>(partition)?.or_else(|| default.partition.clone()));
        Ok(allocation.build())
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

    /// Reads the key `gpus`: a count, `all`, or a list of device numbers.
    fn gpus(&self, gpus: Option<TomlValue<'_>>) -> Result<Option<Gpus>> {
        match gpus {
            Some(numbers) if numbers.get_ref().is_array() => Ok(Some(Gpus::Numbers(self.value(numbers)?))),
            other => self.optional_parsed(other, quantity::parse_gpus),
        }
    }

    /// Reads one input: a path, or a table with a path and its own excludes, which go to `path_excludes`.
    fn input(&self, input: TomlValue<'_>, path_excludes: &mut Vec<(String, String)>) -> Result<String> {
        let Some(table) = as_table(&input) else { return self.value(input) };
        let [path, exclude] = self.only_keys(table, ["path", "exclude"])?;
        self.path_with_excludes(&input, path, exclude, path_excludes)
    }

    /// Reads one output: a path, or a table with a path and its own settings. `general` and `persist` are what the
    /// stage says of all its outputs.
    fn output(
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

    fn wording(&self, compare: Option<TomlValue<'_>>, volatile: Option<TomlValue<'_>>) -> Result<Wording> {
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

/// Reads the name of a required host or GPU model.
fn parse_required_name(text: &str) -> Result<String, PipelineFileError> {
    // Any host would pass for one whose name has no words.
    if !text.contains(char::is_alphanumeric) {
        return Err(PipelineFileError::NotAName { text: text.into() });
    }
    Ok(text.trim().to_owned())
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

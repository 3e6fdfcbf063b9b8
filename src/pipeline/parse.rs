//! Reads the stages and requirements of a pipeline file.

use std::{collections::BTreeMap, ops::Range};

use ledger_schema::{
    StageName, StagePath,
    body::{Allocation, Gpus, Requirements, Resources},
};

use toml::{
    Spanned,
    de::{DeTable, Deserializer},
};

use super::{
    StageDefinition, contract,
    contract::Wording,
    file_text::{FileText, Value, items},
};
use crate::{
    base::{
        error::{Error, Result},
        project::Project,
        quantity,
        settings::Invalid,
    },
    host::environment::pins,
    kinds,
    kinds::command,
    stage::Job,
};

/// The keys that every kind of stage has. The rest of a table is the kind's own.
#[rustfmt::skip]
pub(super) const COMMON_KEYS: [&str; 21] = [
    "kind", "in", "out", "after", "compare", "exclude", "env", "secrets", "timeout", "store",
    "image", "memory", "cpus", "gpus", "network", "require", "umask", "lock", "volatile", "deterministic", "slurm",
];
const STAGE_SHAPE: &str = "each stage is a table named [stage.NAME]";

pub struct Document {
    pub stages: Vec<Parsed>,
    pub requirements: Requirements,
}

/// What the top of a file says for all its stages.
struct Defaults {
    umask: Option<u32>,
    deterministic: bool,
    slurm: Allocation,
}

/// A stage as the file has it, before it is ordered.
pub struct Parsed {
    pub job: Job,
    pub after: Vec<Spanned<String>>,
    span: Range<usize>,
    key_spans: BTreeMap<String, Range<usize>>,
}

impl Parsed {
    /// Where a key is, or else the stage.
    pub fn span_of(&self, key: &str) -> &Range<usize> {
        self.key_spans.get(key).unwrap_or(&self.span)
    }

    pub fn span(&self) -> &Range<usize> {
        &self.span
    }
}

impl FileText<'_> {
    pub fn document(&self, project: &Project) -> Result<Document> {
        let document = DeTable::parse(self.text).map_err(|error| self.syntax_error(&error))?.into_inner();
        let [tables, require, umask, deterministic, slurm] =
            self.only(document, ["stage", "require", "umask", "deterministic", "slurm"])?;
        let defaults = Defaults {
            deterministic: self.optional(deterministic)?.unwrap_or(false),
            umask: self.checked(umask, quantity::parse_umask)?,
            slurm: self.allocation(slurm, &Allocation::default())?,
        };

        let mut stages = Vec::new();
        for (name, table) in
            tables.map(|tables| self.table(tables, STAGE_SHAPE)).transpose()?.unwrap_or_default()
        {
            let span = name.span();
            let name =
                name.get_ref().parse::<StageName>().map_err(|error| self.place(&span, error.into()))?;
            stages.push(self.stage(name, span, self.table(table, STAGE_SHAPE)?, project, &defaults)?);
        }
        if stages.is_empty() {
            return Err(Error::bad_input("it has no stages").at(self.path).old_hint(STAGE_SHAPE));
        }
        stages.sort_by_key(|stage| stage.span.start);
        Ok(Document { stages, requirements: self.requirements(require, project)? })
    }

    fn stage(
        &self,
        name: StageName,
        span: Range<usize>,
        mut table: DeTable<'_>,
        project: &Project,
        defaults: &Defaults,
    ) -> Result<Parsed> {
        let key_spans: BTreeMap<_, _> =
            table.keys().map(|key| (key.get_ref().to_string(), key.span())).collect();
        let at_key = |key: &str, error| self.place(key_spans.get(key).unwrap_or(&span), error);
        let refuse = |invalid: Invalid| at_key(invalid.key, invalid.into());
        #[rustfmt::skip]
        let [
            kind, inputs, outputs, after, compare, exclude, env, secrets, timeout, store,
            image, memory, cpus, gpus, network, require, umask, lock, volatile, deterministic, slurm,
        ] = COMMON_KEYS.map(|key| table.remove(key));

        let kind = self.optional(kind)?.unwrap_or_else(|| command::KIND.to_owned());
        let Some(stage) = kinds::build(&kind, Deserializer::from(Spanned::new(span.clone(), table))) else {
            return Err(at_key(
                "kind",
                Error::bad_input(format!("unknown kind `{kind}`")).suggest(&kind, kinds::KINDS),
            ));
        };
        let stage = stage.map_err(|error| self.setting_error(&error, &span, &COMMON_KEYS))?;
        stage.validate().map_err(refuse)?;

        let general = self.wording(compare, volatile)?;
        let deterministic = self
            .optional(deterministic)?
            .unwrap_or(defaults.deterministic && stage.declaration().command.is_some());
        let resources = Resources::builder()
            .maybe_memory_bytes(self.checked(memory, quantity::parse_memory)?)
            .maybe_cpus(self.checked(cpus, quantity::parse_cpus)?)
            .maybe_gpus(self.gpus(gpus)?)
            .maybe_network(self.optional(network)?);
        let declaration = StageDefinition {
            inputs: self.list(inputs)?,
            outputs: items(outputs).map(|output| self.output(output, &general)).collect::<Result<_>>()?,
            exclude: self.list(exclude)?,
            variables: self.variables(env)?,
            secrets: self.list(secrets)?,
            image: self.optional(image)?,
            lock: self.optional(lock)?,
            resources: resources.build(),
            timeout: self.checked(timeout, quantity::parse_timeout)?,
            no_store: self.optional(store)? == Some(false),
            deterministic,
        };
        declaration.check(&kind, &stage.declaration()).map_err(refuse)?;

        let folder = self.path.join("..")?;

        let spec = declaration
            .into_spec(&kind, &*stage, project, folder)
            .map_err(|error| self.place(&span, error))?;
        let from_project = |path: &StagePath| project.name(&StagePath::project(), path.as_str());
        let writes =
            stage.declaration().also_writes.paths(&spec)?.iter().map(from_project).collect::<Result<_>>()?;
        let job = Job {
            pipeline: Some(self.path.clone()),
            writes,
            requirements: self.requirements(require, project)?,
            umask: self
                .checked(umask, quantity::parse_umask)?
                .or(defaults.umask)
                .or(deterministic.then_some(pins::UMASK)),
            slurm: self.allocation(slurm, &defaults.slurm)?,
            ..Job::new(name, spec, stage)
        };
        Ok(Parsed { job, after: self.list(after)?, span, key_spans })
    }

    fn requirements(&self, require: Option<Value<'_>>, project: &Project) -> Result<Requirements> {
        let Some(require) = require else { return Ok(Requirements::default()) };
        let table = self.table(require, r#"write it as require = { host = "gpu-07" }"#)?;
        let [host, free_disk, gpu_model, gpu_idle] =
            self.only(table, ["host", "free_disk", "gpu_model", "gpu_idle"])?;

        let free_disk =
            free_disk.map(|sizes| self.table(sizes, r#"write it as free_disk = { "." = "50 GiB" }"#));
        let mut free_bytes = BTreeMap::new();
        for (path, size) in free_disk.transpose()?.unwrap_or_default() {
            let name = project
                .name(&self.path.join("..")?, path.get_ref())
                .map_err(|error| self.place(&path.span(), error))?;
            free_bytes
                .extend(self.checked(Some(size), quantity::parse_free_disk)?.map(|bytes| (name, bytes)));
        }
        // Any host would pass for one with no name.
        let words = |text: &str| match text.contains(char::is_alphanumeric) {
            true => Ok(text.trim().to_owned()),
            false => Err(format!("{text:?} is not a name")),
        };
        let requirements = Requirements::builder()
            .maybe_host(self.checked(host, words)?)
            .free_bytes(free_bytes)
            .maybe_gpu_model(self.checked(gpu_model, words)?)
            .maybe_gpu_idle(self.optional(gpu_idle)?);
        Ok(requirements.build())
    }

    fn allocation(&self, slurm: Option<Value<'_>>, default: &Allocation) -> Result<Allocation> {
        let Some(slurm) = slurm else { return Ok(default.clone()) };
        let table =
            self.table(slurm, r#"write it as slurm = { cpus = 8, memory = "32 GiB", time = "2h" }"#)?;
        let [cpus, memory, time, partition] = self.only(table, ["cpus", "memory", "time", "partition"])?;
        let allocation = Allocation::builder()
            .maybe_cpus(self.optional(cpus)?.map(std::num::NonZeroU32::get).or(default.cpus))
            .maybe_memory_bytes(self.checked(memory, quantity::parse_memory)?.or(default.memory_bytes))
            .maybe_time_ms(self.checked(time, quantity::parse_job_time)?.or(default.time_ms))
            .maybe_partition(self.optional::<String>(partition)?.or_else(|| default.partition.clone()));
        Ok(allocation.build())
    }

    /// A count, `all`, or a list of device numbers.
    fn gpus(&self, gpus: Option<Value<'_>>) -> Result<Option<Gpus>> {
        match gpus {
            Some(numbers) if numbers.get_ref().is_array() => Ok(Some(Gpus::Numbers(self.value(numbers)?))),
            other => self.checked(other, quantity::parse_gpus),
        }
    }

    fn output(&self, output: Value<'_>, general: &Wording) -> Result<(String, Wording)> {
        if !output.get_ref().is_table() {
            return Ok((self.value(output)?, general.clone()));
        }
        let span = output.span();
        let [path, compare, volatile] =
            self.only(self.table(output, "")?, ["path", "compare", "volatile"])?;
        let path = path.ok_or_else(|| self.place(&span, Error::bad_input("the key `path` is missing")))?;
        Ok((self.value(path)?, self.wording(compare, volatile)?.under(general)))
    }

    fn wording(&self, compare: Option<Value<'_>>, volatile: Option<Value<'_>>) -> Result<Wording> {
        let compare = match compare {
            Some(limits) if limits.get_ref().is_table() => {
                let span = limits.span();
                let limits = self
                    .table(limits, "")?
                    .into_iter()
                    .map(|(name, limit)| Ok((name.into_inner(), self.scalar(limit)?)));
                let limits = limits.collect::<Result<Vec<_>>>()?;
                let contract = contract::parse_limits(limits.iter().map(|(name, limit)| (&**name, &**limit)));
                Some(contract.map_err(|cause| self.place(&span, Error::bad_input(cause)))?)
            }
            named => self.checked(named, contract::parse_contract)?,
        };
        let volatile = items(volatile)
            .filter_map(|pointer| self.checked(Some(pointer), contract::parse_pointer).transpose());
        Ok(Wording { compare, volatile: volatile.collect::<Result<_>>()? })
    }

    /// A list of names, or a table of values.
    fn variables(&self, env: Option<Value<'_>>) -> Result<Vec<String>> {
        match env {
            Some(env) if env.get_ref().is_table() => {
                let set = |(name, value): (Spanned<_>, _)| {
                    Ok(format!("{}={}", name.into_inner(), self.scalar(value)?))
                };
                self.table(env, "")?.into_iter().map(set).collect()
            }
            names => self.list(names),
        }
    }
}

//! Reads the stages and requirements of a pipeline file.

use std::{collections::BTreeMap, ops::Range};

use ledger_schema::{
    StageName, StagePath,
    body::{Contract, Gpus, Requirements, Resources},
};
use serde::Deserialize;
use toml::{
    Spanned,
    de::{DeTable, Deserializer},
};

use super::{
    Declaration, parse_contract, quantity,
    source::{Source, Value, items},
};
use crate::{
    error::{Error, Result},
    executor::Job,
    project::Project,
    settings::Invalid,
    stages::{self, command},
};

/// The keys that every kind of stage has. The rest of a table is the kind's own.
#[rustfmt::skip]
const COMMON_KEYS: [&str; 18] = [
    "kind", "in", "out", "after", "compare", "exclude", "env", "secrets", "timeout", "store",
    "image", "memory", "cpus", "gpus", "network", "require", "umask", "lock",
];
const STAGE_SHAPE: &str = "each stage is a table named [stage.NAME]";

pub struct Document {
    pub stages: Vec<Parsed>,
    pub requirements: Requirements,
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

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct OutputTable {
    path: String,
    compare: Option<String>,
}

impl Source<'_> {
    pub fn document(&self, project: &Project) -> Result<Document> {
        let document = DeTable::parse(self.text).map_err(|error| self.syntax_error(&error))?.into_inner();
        let [tables, require, umask] = self.only(document, ["stage", "require", "umask"])?;
        let umask = self.checked(umask, quantity::parse_umask)?;

        let mut stages = Vec::new();
        for (name, table) in
            tables.map(|tables| self.table(tables, STAGE_SHAPE)).transpose()?.unwrap_or_default()
        {
            let span = name.span();
            let name =
                name.get_ref().parse::<StageName>().map_err(|error| self.place(&span, error.into()))?;
            let mut stage = self.stage(name, span, self.table(table, STAGE_SHAPE)?, project)?;
            stage.job.umask = stage.job.umask.or(umask);
            stages.push(stage);
        }
        if stages.is_empty() {
            return Err(Error::bad_input("it has no stages").at(self.path).hint(STAGE_SHAPE));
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
    ) -> Result<Parsed> {
        let key_spans: BTreeMap<_, _> =
            table.keys().map(|key| (key.get_ref().to_string(), key.span())).collect();
        let at_key = |key: &str, error| self.place(key_spans.get(key).unwrap_or(&span), error);
        let refuse = |invalid: Invalid| at_key(invalid.key, invalid.into());
        #[rustfmt::skip]
        let [
            kind, inputs, outputs, after, compare, exclude, env, secrets, timeout, store,
            image, memory, cpus, gpus, network, require, umask, lock,
        ] = COMMON_KEYS.map(|key| table.remove(key));

        let kind = self.optional(kind)?.unwrap_or_else(|| command::KIND.to_owned());
        let Some(stage) = stages::build(&kind, Deserializer::from(Spanned::new(span.clone(), table))) else {
            return Err(at_key(
                "kind",
                Error::bad_input(format!("unknown kind `{kind}`")).suggest(&kind, stages::KINDS),
            ));
        };
        let stage = stage.map_err(|error| self.setting_error(&error, &span, &COMMON_KEYS))?;
        stage.validate().map_err(refuse)?;

        let contract = self.checked(compare, parse_contract)?.unwrap_or(stage.traits().contract);
        let resources = Resources::builder()
            .maybe_memory_bytes(self.checked(memory, quantity::parse_memory)?)
            .maybe_cpus(self.checked(cpus, quantity::parse_cpus)?)
            .maybe_gpus(self.gpus(gpus)?)
            .maybe_network(self.optional(network)?);
        let declaration = Declaration {
            inputs: self.list(inputs)?,
            outputs: items(outputs).map(|output| self.output(output, contract)).collect::<Result<_>>()?,
            exclude: self.list(exclude)?,
            variables: self.variables(env)?,
            secrets: self.list(secrets)?,
            image: self.optional(image)?,
            lock: self.optional(lock)?,
            resources: resources.build(),
            timeout: self.checked(timeout, quantity::parse_timeout)?,
            no_store: self.optional(store)? == Some(false),
        };
        declaration.check(&kind, &stage.traits()).map_err(refuse)?;

        let folder = self.path.join("..")?;

        let spec = declaration
            .into_spec(&kind, &*stage, project, folder)
            .map_err(|error| self.place(&span, error))?;
        let from_project = |path: &StagePath| project.name(&StagePath::project(), path.as_str());
        let writes = stage.writes(&spec)?.iter().map(from_project).collect::<Result<_>>()?;
        let job = Job {
            pipeline: Some(self.path.clone()),
            writes,
            requirements: self.requirements(require, project)?,
            umask: self.checked(umask, quantity::parse_umask)?,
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

    /// A count, `all`, or a list of device numbers.
    fn gpus(&self, gpus: Option<Value<'_>>) -> Result<Option<Gpus>> {
        match gpus {
            Some(numbers) if numbers.get_ref().is_array() => Ok(Some(Gpus::Numbers(self.value(numbers)?))),
            other => self.checked(other, quantity::parse_gpus),
        }
    }

    fn output(&self, output: Value<'_>, default: Contract) -> Result<(String, Contract)> {
        if !output.get_ref().is_table() {
            return Ok((self.value(output)?, default));
        }
        let span = output.span();
        let OutputTable { path, compare } = self.value(output)?;
        let contract = compare.as_deref().map(parse_contract).transpose();
        Ok((path, contract.map_err(|cause| self.place(&span, Error::bad_input(cause)))?.unwrap_or(default)))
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

//! Turns what a user declares about a stage, in a file or in flags, into its spec.

use std::{collections::BTreeMap, time::Duration};

use ledger_schema::{
    StageName, StagePath,
    body::{Contract, Output, Resources, Spec},
};

use super::contract::Wording;
use crate::{
    base::{
        error::{Error, Result},
        project::Project,
        settings::Invalid,
    },
    host::environment::pins,
    stage::{Declaration, ImageUse, Kind, Outputs},
    store::objects::Selection,
};

/// Paths are as typed, in the stage's folder.
#[derive(Default)]
pub struct StageDefinition {
    pub inputs: Vec<String>,
    pub outputs: Vec<(String, Wording)>,
    pub exclude: Vec<String>,
    /// `NAME` takes the value that it has now, and `NAME=VALUE` sets one.
    pub variables: Vec<String>,
    pub secrets: Vec<String>,
    pub image: Option<String>,
    pub lock: Option<StageName>,
    pub resources: Resources,
    pub timeout: Option<Duration>,
    pub no_store: bool,
    /// Sets the [pins](pins::preset) that `variables` does not.
    pub deterministic: bool,
}

impl StageDefinition {
    /// Refuses what a kind of stage has no use for, since a setting that does nothing misleads.
    pub fn check(&self, kind: &str, traits: &Declaration) -> Result<(), Invalid> {
        let refuse_if = |is_wrong: bool, key, words: &str| {
            Invalid::unless(!is_wrong, key, format_args!("a stage of the kind {kind} {words}"))
        };
        match traits.outputs {
            Outputs::Any => {}
            Outputs::OneOrMore => refuse_if(self.outputs.is_empty(), "out", "needs an `out`")?,
            Outputs::None => refuse_if(!self.outputs.is_empty(), "out", "has no `out`")?,
            Outputs::One | Outputs::Candidate => {
                refuse_if(self.outputs.len() != 1, "out", "needs one path as `out`")?
            }
        }
        let has_behaviour =
            self.outputs.iter().any(|(_, wording)| wording.compare == Some(Contract::Behaviour));
        refuse_if(
            has_behaviour && traits.contract != Contract::Behaviour,
            "compare",
            "cannot be compared by behaviour; an engine can",
        )?;
        refuse_if(
            self.deterministic && traits.outputs != Outputs::Any,
            "deterministic",
            "runs no command of yours, so it has no `deterministic`",
        )?;
        match traits.image {
            ImageUse::None => refuse_if(self.image.is_some(), "image", "runs in no `image`")?,
            ImageUse::Optional => {}
            ImageUse::Required => refuse_if(
                self.image.is_none(),
                "image",
                "needs an `image` for trtexec and for checks that are commands",
            )?,
            ImageUse::Base => {
                refuse_if(self.image.is_none(), "image", "needs an `image`: the stage that pins its base")?
            }
        }

        let Resources { memory_bytes, cpus, gpus, network, .. } = &self.resources;
        let builds = traits.image == ImageUse::Base;
        refuse_if(
            self.timeout.is_some() && !traits.starts_programs,
            "timeout",
            "runs no command, so it has no `timeout`",
        )?;
        refuse_if(gpus.is_some() && (builds || !traits.starts_programs), "gpus", "has no `gpus`")?;
        refuse_if(
            *network && builds,
            "network",
            "never has a `network`; put what it needs into its context",
        )?;
        refuse_if(builds && !self.variables.is_empty(), "env", "has no `env`; use `args`")?;
        refuse_if(builds && !self.secrets.is_empty(), "secrets", "has no `secrets`")?;
        for (key, is_set) in
            [("memory", memory_bytes.is_some()), ("cpus", cpus.is_some()), ("network", *network)]
        {
            let elsewhere = if key == "network" { "" } else { "; for a job, put it into `slurm`" };
            Invalid::unless(
                !is_set || self.image.is_some(),
                key,
                format_args!("`{key}` applies to a container, so it needs an `image`{elsewhere}"),
            )?;
        }
        Ok(())
    }

    pub fn into_spec(
        self,
        kind: &str,
        stage: &dyn Kind,
        project: &Project,
        folder: StagePath,
    ) -> Result<Spec> {
        Selection::excluding(&self.exclude)?;
        // The stage finds its own inputs by position, so those stay as they are.
        let mut inputs = stage
            .declaration()
            .inputs
            .into_iter()
            .map(|path| project.name(&folder, path))
            .collect::<Result<Vec<_>>>()?;
        for path in &self.inputs {
            let path = project.name(&folder, path)?;
            if !inputs.contains(&path) {
                inputs.push(path);
            }
        }
        let mut outputs: Vec<Output> = Vec::new();
        for (path, wording) in &self.outputs {
            let path = project.name_output(&folder, path)?;
            if let Some(other) =
                outputs.iter().find(|other| other.path.contains(&path) || path.contains(&other.path))
            {
                return Err(Error::bad_input(format!("the outputs {} and {path} overlap", other.path))
                    .old_hint("declare each file once"));
            }
            let contract = wording
                .contract(stage.declaration().contract)
                .map_err(|cause| Error::bad_input(cause).at(&path))?;
            outputs.push(
                Output::builder().path(path).compare(contract).volatile(wording.volatile.clone()).build(),
            );
        }
        if let Some(secret) = self.secrets.iter().find(|secret| !is_variable_name(secret)) {
            let name = secret.split('=').next().unwrap_or_default();
            return Err(Error::bad_input(format!("the secret {name:?} must be just a variable's name"))
                .old_hint("export its value"));
        }
        let spec = Spec::builder()
            .kind(kind)
            .params(stage.params()?)
            .folder(folder)
            .inputs(inputs)
            .outputs(outputs)
            .variables(self.resolve_variables()?)
            .exclude(self.exclude)
            .dockerignore(stage.declaration().image == ImageUse::Base)
            .secrets(self.secrets)
            .maybe_image(self.image)
            .maybe_lock(self.lock)
            .resources(self.resources)
            .maybe_timeout_ms(self.timeout.map(|timeout| timeout.as_millis() as u64))
            .no_store(self.no_store);
        Ok(spec.build())
    }

    fn resolve_variables(&self) -> Result<BTreeMap<String, Option<String>>> {
        let resolve = |declared: &String| {
            let (name, value) = match declared.split_once('=') {
                Some((name, value)) => (name, Some(value.to_owned())),
                None => (
                    declared.as_str(),
                    std::env::var_os(declared).map(|value| value.to_string_lossy().into_owned()),
                ),
            };
            if !is_variable_name(name) {
                return Err(Error::bad_input(format!("{name:?} is not the name of a variable")));
            }
            if self.secrets.iter().any(|secret| secret == name) {
                return Err(Error::bad_input(format!("{name} is a secret, so it cannot be recorded too"))
                    .old_hint("declare it only as a secret"));
            }
            Ok((name.to_owned(), value))
        };
        let mut variables = if self.deterministic { pins::preset() } else { BTreeMap::new() };
        for declared in &self.variables {
            let (name, value) = resolve(declared)?;
            variables.insert(name, value);
        }
        Ok(variables)
    }
}

fn is_variable_name(name: &str) -> bool {
    !name.is_empty() && !name.contains(|c: char| c == '=' || c == ',' || c.is_whitespace() || c.is_control())
}

//! Turns what a user declares about a stage, in a file or in flags, into its spec.

use std::{collections::BTreeMap, num::NonZeroU64, path::Path, time::Duration};

use ledger_schema::{
    StageName, StagePath,
    body::{Background, Contract, ExactArithmetic, Output, Resources, Spec, StepWatch},
};

use super::contract::{ContractError, Wording};
use crate::{
    base::{
        error::{ErrorKind, Fact, Result},
        project::Project,
        settings::Invalid,
    },
    host::environment::pins,
    stage::{Declaration, EXACT_VERSION, ImageUse, Kind, Outputs},
    store::objects::Selection,
};

#[derive(Debug, thiserror::Error)]
pub enum StageDefinitionError {
    #[error("the outputs {first} and {second} overlap")]
    OverlappingOutputs { first: StagePath, second: StagePath },
    /// `refusal` is that of [`Wording::contract`].
    #[error("{output}: {source}")]
    BadContract { output: StagePath, source: ContractError },
    /// `name` stops before any `=`, since what follows would be the secret itself.
    #[error("the secret {name:?} must be just a variable's name")]
    BadSecretName { name: String },
    #[error("{name:?} is not the name of a variable")]
    BadVariableName { name: String },
    #[error("{name} is a secret, so it cannot be recorded too")]
    RecordedSecret { name: String },
}

impl Fact for StageDefinitionError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

/// What a user says about a stage, whatever its kind. Paths are as typed, and start from the stage's folder.
#[derive(Default)]
pub struct StageDefinition {
    pub inputs: Vec<String>,
    pub outputs: Vec<OutputDefinition>,
    pub exclude: Vec<String>,
    /// More patterns to exclude, each with the one input or output that it is for.
    pub path_excludes: Vec<(String, String)>,
    /// `NAME` takes the value that the variable has in this process, and `NAME=VALUE` sets one.
    pub variables: Vec<String>,
    pub secrets: Vec<String>,
    pub image: Option<String>,
    pub lock: Option<StageName>,
    pub resources: Resources,
    pub timeout: Option<Duration>,
    pub no_store: bool,
    /// The stage gets each of the [pins](pins::preset) that `variables` does not set.
    pub deterministic: bool,
    pub strict: bool,
    pub background: Option<Background>,
    /// If this is set, the steps of the stage's training are watched, and one in this many gets a digest.
    pub steps: Option<NonZeroU64>,
    /// The stage's PyTorch runs under the newest version of exact arithmetic.
    pub exact: bool,
}

pub struct OutputDefinition {
    pub path: String,
    pub wording: Wording,
    pub persist: bool,
}

impl StageDefinition {
    /// Refuses what the kind of this name has no use for, since a setting that does nothing misleads.
    pub(super) fn check(&self, kind: &str, declaration: &Declaration<'_>) -> Result<(), Invalid> {
        self.check_outputs(kind, declaration)?;
        if self.deterministic && declaration.outputs != Outputs::Any {
            return refuse(kind, "deterministic", "runs no command of yours, so it has no `deterministic`");
        }
        self.check_command_settings(kind, declaration)?;
        self.check_image(kind, declaration.image)?;
        self.check_program_settings(kind, declaration)?;
        self.check_container_limits()
    }

    /// Refuses the settings that only the user's own command has.
    fn check_command_settings(&self, kind: &str, declaration: &Declaration<'_>) -> Result<(), Invalid> {
        let settings = [
            ("strict", self.strict),
            ("steps", self.steps.is_some()),
            ("exact", self.exact),
            ("background", self.background.is_some()),
            ("persist", self.outputs.iter().any(|output| output.persist)),
        ];
        for (key, is_set) in settings {
            if is_set && declaration.command.is_none() {
                return refuse(kind, key, &format!("runs no command of yours, so it has no `{key}`"));
            }
        }
        Ok(())
    }

    fn check_outputs(&self, kind: &str, declaration: &Declaration<'_>) -> Result<(), Invalid> {
        let count = self.outputs.len();
        match declaration.outputs {
            Outputs::OneOrMore if count == 0 => return refuse(kind, "out", "needs an `out`"),
            Outputs::None if count != 0 => return refuse(kind, "out", "has no `out`"),
            Outputs::One | Outputs::Candidate if count != 1 => {
                return refuse(kind, "out", "needs one path as `out`");
            }
            Outputs::Any | Outputs::OneOrMore | Outputs::None | Outputs::One | Outputs::Candidate => {}
        }
        let asks_for_behaviour =
            self.outputs.iter().any(|output| output.wording.compare == Some(Contract::Behaviour));
        if asks_for_behaviour && declaration.contract != Contract::Behaviour {
            return refuse(kind, "compare", "cannot be compared by behaviour; an engine can");
        }
        Ok(())
    }

    fn check_image(&self, kind: &str, image_use: ImageUse) -> Result<(), Invalid> {
        let has_image = self.image.is_some();
        match image_use {
            ImageUse::None if has_image => refuse(kind, "image", "runs in no `image`"),
            ImageUse::Required if !has_image => {
                refuse(kind, "image", "needs an `image` for trtexec and for checks that are commands")
            }
            ImageUse::Base if !has_image => {
                refuse(kind, "image", "needs an `image`: the stage that pins its base")
            }
            ImageUse::None | ImageUse::Optional | ImageUse::Required | ImageUse::Base => Ok(()),
        }
    }

    /// Checks the settings that apply to the programs which a stage starts.
    fn check_program_settings(&self, kind: &str, declaration: &Declaration<'_>) -> Result<(), Invalid> {
        let builds_image = declaration.image == ImageUse::Base;
        if self.timeout.is_some() && !declaration.starts_programs {
            return refuse(kind, "timeout", "runs no command, so it has no `timeout`");
        }
        if self.resources.gpus.is_some() && (builds_image || !declaration.starts_programs) {
            return refuse(kind, "gpus", "has no `gpus`");
        }
        if builds_image && self.resources.network {
            return refuse(kind, "network", "never has a `network`; put what it needs into its context");
        }
        if builds_image && !self.variables.is_empty() {
            return refuse(kind, "env", "has no `env`; use `args`");
        }
        if builds_image && !self.secrets.is_empty() {
            return refuse(kind, "secrets", "has no `secrets`");
        }
        Ok(())
    }

    /// Refuses the limits of a container for a stage that has none.
    fn check_container_limits(&self) -> Result<(), Invalid> {
        const FOR_A_JOB: &str = "; for a job, put it into `slurm`";
        let needs_image = |key: &'static str, alternative: &str| {
            let message = format!("`{key}` applies to a container, so it needs an `image`{alternative}");
            Invalid::unless(self.image.is_some(), key, message)
        };
        if self.resources.memory_bytes.is_some() {
            needs_image("memory", FOR_A_JOB)?;
        }
        if self.resources.cpus.is_some() {
            needs_image("cpus", FOR_A_JOB)?;
        }
        if self.resources.network {
            needs_image("network", "")?;
        }
        Ok(())
    }

    /// Returns the spec of a stage that has this definition and the settings `kind`, and works in `folder`.
    pub(super) fn into_spec(
        self,
        kind_name: &str,
        kind: &dyn Kind,
        project: &Project,
        folder: StagePath,
    ) -> Result<Spec> {
        let declaration = kind.declaration();
        let inputs = self.recorded_inputs(&declaration, project, &folder)?;
        let outputs = self.recorded_outputs(declaration.contract, project, &folder)?;
        self.check_secret_names()?;
        let mut path_excludes: BTreeMap<StagePath, Vec<String>> = BTreeMap::new();
        for (path, pattern) in &self.path_excludes {
            path_excludes.entry(project.name(&folder, path)?).or_default().push(pattern.clone());
        }
        let watch = |every: NonZeroU64| {
            StepWatch::builder().every(every.get()).deterministic(self.deterministic).build()
        };
        let exact =
            ExactArithmetic::builder().version(EXACT_VERSION).deterministic(self.deterministic).build();
        let spec = Spec::builder()
            .maybe_exact(self.exact.then_some(exact))
            .maybe_steps(self.steps.map(watch))
            .kind(kind_name)
            .params(kind.params()?)
            .folder(folder)
            .inputs(inputs)
            .has_members(outputs.iter().any(|output| !output.members.is_empty()))
            .outputs(outputs)
            .variables(self.recorded_variables()?)
            .exclude(self.exclude)
            .dockerignore(declaration.image == ImageUse::Base)
            .secrets(self.secrets)
            .maybe_image(self.image)
            .maybe_lock(self.lock)
            .resources(self.resources)
            .maybe_timeout_ms(self.timeout.map(|timeout| timeout.as_millis() as u64))
            .path_excludes(path_excludes)
            .strict(self.strict)
            .maybe_background(self.background)
            .no_store(self.no_store)
            .build();
        // The selection is made only to refuse a bad pattern before anything runs.
        Selection::of_spec(&spec)?;
        Ok(spec)
    }

    fn recorded_inputs(
        &self,
        declaration: &Declaration<'_>,
        project: &Project,
        folder: &StagePath,
    ) -> Result<Vec<StagePath>> {
        let mut inputs = Vec::new();
        // The kind finds its own inputs by position, so those come first, and one that is repeated stays.
        for path in &declaration.inputs {
            inputs.push(project.name(folder, path)?);
        }
        for path in &self.inputs {
            let path = project.name(folder, path)?;
            if !inputs.contains(&path) {
                inputs.push(path);
            }
        }
        Ok(inputs)
    }

    fn recorded_outputs(
        &self,
        default: Contract,
        project: &Project,
        folder: &StagePath,
    ) -> Result<Vec<Output>> {
        let mut outputs: Vec<Output> = Vec::new();
        for OutputDefinition { path, wording, persist } in &self.outputs {
            let path = project.name_output(folder, path)?;
            let mut output = Output::builder().path(path.clone()).persist(*persist).build();
            wording
                .apply(default, &mut output)
                .map_err(|source| StageDefinitionError::BadContract { output: path, source })?;
            outputs.push(output);
        }
        check_apart(&outputs)?;
        Ok(outputs)
    }

    fn check_secret_names(&self) -> Result<()> {
        for secret in &self.secrets {
            if !is_variable_name(secret) {
                let name = secret.split('=').next().unwrap_or_default().to_owned();
                return Err(StageDefinitionError::BadSecretName { name }.into());
            }
        }
        Ok(())
    }

    /// Returns the value of each variable that the stage depends on, which is `None` if it is unset.
    fn recorded_variables(&self) -> Result<BTreeMap<String, Option<String>>> {
        let mut variables = if self.deterministic { pins::preset() } else { BTreeMap::new() };
        for declared in &self.variables {
            let (name, value) = name_and_value(declared);
            if !is_variable_name(&name) {
                return Err(StageDefinitionError::BadVariableName { name }.into());
            }
            if self.secrets.contains(&name) {
                return Err(StageDefinitionError::RecordedSecret { name }.into());
            }
            variables.insert(name, value);
        }
        Ok(variables)
    }
}

/// Refuses `key`. `words` say what a stage of this kind has or needs.
fn refuse(kind: &str, key: &'static str, words: &str) -> Result<(), Invalid> {
    Invalid::unless(false, key, format_args!("a stage of the kind {kind} {words}"))
}

/// Splits `NAME=VALUE`, or looks up the value of a bare `NAME` in this process.
fn name_and_value(declared: &str) -> (String, Option<String>) {
    if let Some((name, value)) = declared.split_once('=') {
        return (name.to_owned(), Some(value.to_owned()));
    }
    let value = std::env::var_os(declared).map(|value| value.to_string_lossy().into_owned());
    (declared.to_owned(), value)
}

fn is_variable_name(name: &str) -> bool {
    !name.is_empty() && !name.contains(|c: char| c == '=' || c == ',' || c.is_whitespace() || c.is_control())
}

/// Refuses outputs of which one is, or lies in, another.
fn check_apart(outputs: &[Output]) -> Result<()> {
    let mut order: Vec<usize> = (0..outputs.len()).collect();
    // In this order, what lies in a folder comes directly after it.
    order.sort_by_key(|&position| Path::new(outputs[position].path.as_str()));
    for pair in order.windows(2) {
        let outer = pair[0];
        let inner = pair[1];
        if outputs[outer].path.contains(&outputs[inner].path) {
            let first = outputs[outer.min(inner)].path.clone();
            let second = outputs[outer.max(inner)].path.clone();
            return Err(StageDefinitionError::OverlappingOutputs { first, second }.into());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pipeline::Pipeline;

    #[test]
    fn a_key_that_the_kind_has_no_use_for_is_refused() {
        let refused_key = |definition: StageDefinition| {
            let declaration = Declaration { outputs: Outputs::None, ..Declaration::default() };
            definition.check("test", &declaration).err().map(|invalid| invalid.key)
        };
        let output = OutputDefinition { path: "out".to_owned(), wording: Wording::default(), persist: false };
        let networked = Resources::builder().network(true).build();
        let plain = StageDefinition::default;

        assert_eq!(refused_key(plain()), None);
        assert_eq!(refused_key(StageDefinition { outputs: vec![output], ..plain() }), Some("out"));
        assert_eq!(refused_key(StageDefinition { image: Some("base".into()), ..plain() }), Some("image"));
        assert_eq!(refused_key(StageDefinition { timeout: Some(Duration::MAX), ..plain() }), Some("timeout"));
        assert_eq!(refused_key(StageDefinition { deterministic: true, ..plain() }), Some("deterministic"));
        assert_eq!(refused_key(StageDefinition { resources: networked, ..plain() }), Some("network"));
    }

    #[test]
    fn a_definition_that_contradicts_itself_is_refused() {
        for (keys, message) in [
            ("out = ['a', 'a/b']", "the outputs a and a/b overlap"),
            ("secrets = 'KEY=hunter2'", "the secret \"KEY\" must be just a variable's name"),
            ("secrets = 'KEY', env = 'KEY=1'", "KEY is a secret, so it cannot be recorded too"),
            ("env = 'A,B'", "\"A,B\" is not the name of a variable"),
        ] {
            let text = format!("stage.a = {{ run = 'x', {keys} }}");
            assert_eq!(Pipeline::refusal_of(&text), format!("stagelog.toml:1: {message}"));
        }
    }
}

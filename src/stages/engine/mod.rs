//! `engine`: turns an ONNX model into a checked candidate for Triton.
//!
//! Each step is durable before the next begins: the build or reuse, the contract check, the smoke run.
//! A run that is killed after the first so never builds again.

mod backend;
mod behaviour;
pub mod candidate;
mod checks;
mod probes;
mod reuse;
mod settings;
pub mod triton;
mod trtexec;

use ledger_schema::{
    Digest,
    body::{Candidate, Contract, EngineBuilt, Gpus, HardlinkReused, Recipe},
};
use stagelog_replay::history::Success;

pub use settings::Engine;

use self::{backend::Builder, candidate::Profile, checks::Checks, settings::Backend};
use super::{Invalid, Judgement, Need, Outputs, Rerun, Stage, Traits, check_pin};
use crate::{
    environment::gpu::Device,
    error::{Error, Exit, Result},
    executor::{Context, Input, Wishes, Workspace},
    onnx::{Model, Provider},
    os::files,
};

impl Stage for Engine {
    fn traits(&self) -> Traits {
        let in_image =
            self.backend == Backend::Trtexec || self.contract_check.is_some() || self.smoke_check.is_some();
        Traits {
            outputs: Outputs::Candidate,
            contract: Contract::Behaviour,
            image: if in_image { Need::Required } else { Need::Optional },
            starts_programs: true,
            gives_image: false,
        }
    }

    fn inputs(&self) -> Vec<&str> {
        [Some(&self.model), self.timing_cache.as_ref(), self.probes.as_ref()]
            .into_iter()
            .flatten()
            .map(String::as_str)
            .collect()
    }

    fn referred_inputs(&self, first: &Input<'_>) -> Result<Vec<String>> {
        let model = self.read_model(first)?;
        Ok(model.weights.iter().map(|name| self.beside_model(name)).collect())
    }

    fn validate(&self) -> Result<(), Invalid> {
        self.check_settings()
    }

    fn gpus(&self, device: Option<Device>) -> Option<Gpus> {
        (self.provider_on(device) != Provider::Cpu).then_some(Gpus::Count(1))
    }

    fn run(&self, context: &mut Context<'_>) -> Result<()> {
        let model = self.read_model(&context.input(0)?)?;
        let probes = probes::make(self, &model, context)?;
        let builder = Builder::new(self, &model, &probes, context)?;
        let recipe = builder.recipe(context)?;
        let source = reuse::find(self, &recipe, context)?;
        // Before the build, which may take hours, in case the probes do not suit the model.
        let expected = self.smoke_check.is_none().then(|| builder.reference(context)).transpose()?;

        let (path, folder) = context.output()?;
        files::create_folder(&folder)?;
        let mut reused = match &source {
            Some(source) => Some(source.link_into(&folder, path)?),
            None => builder.build(&folder, context).map(|()| None)?,
        };
        let observed = match builder.observe(&folder, context) {
            Err(error) if error.exit == Exit::Unavailable && expected.is_some() => return Err(error),
            observed => observed,
        };
        context.check_running()?;
        let mut profile = Profile::new(self, &builder, path);
        observed.iter().for_each(|observed| profile.narrow(&observed.signature));
        let files = candidate::write(&folder, &profile, &recipe)?;
        let engine = candidate::engine_hash(&files);
        reuse::note(&folder, engine, reused.as_ref(), context)?;

        let digest = context.look(path, &folder)?.expect("it was just written").artifact.digest;
        let source_path = context.input(0)?.scan.artifact.path.clone();
        let candidate = Candidate::builder()
            .path(path.clone())
            .digest(digest)
            .files(files)
            .source(source_path)
            .recipe(recipe)
            .build();
        match (&source, reused.take()) {
            (Some(source), Some(reused)) => source.report(reused, candidate, context),
            _ => {
                let built = EngineBuilt::builder()
                    .model(candidate.recipe.model)
                    .engine(engine)
                    .backend(self.backend.name());
                context.emit(built.candidate(candidate).build());
            }
        }
        context.commit()?;
        context.publish()?;
        Checks { builder: &builder, profile: &profile, path, engine, observed, expected }.run(context)
    }

    /// A stage that names no provider follows `--device`.
    fn recheck(&self, last: &Success, _: &Workspace, wishes: &Wishes) -> Result<Vec<String>> {
        let wanted = wishes.device.map(|device| self.provider_on(Some(device)));
        let other = recorded_provider(last).filter(|&built| wanted.is_some_and(|wanted| wanted != built));
        Ok(Vec::from_iter(
            other.map(|built| format!("it was built with {built}, and --device asks for another")),
        ))
    }

    fn judge(&self, rerun: Rerun<'_>) -> Result<Judgement> {
        behaviour::judge(self, rerun)
    }
}

impl Engine {
    fn read_model(&self, input: &Input<'_>) -> Result<Model> {
        check_pin(self.sha256.as_deref(), &input.scan.artifact)?;
        Model::read(&input.place).map_err(|error| error.at(&input.scan.artifact.path))
    }

    fn beside_model(&self, name: &str) -> String {
        format!("{}/../{name}", self.model)
    }

    /// The provider of this run. A replay has the recorded one, and never stands in another.
    fn provider_in(&self, context: &Context<'_>) -> Result<Provider> {
        let device = context.wishes().device;
        let recorded = context.recording().is_none().then(|| context.last_run()).transpose()?.flatten();
        let provider = recorded.as_ref().and_then(recorded_provider).unwrap_or(self.provider_on(device));
        if device.is_some_and(|device| (device == Device::Cpu) != (provider == Provider::Cpu)) {
            return Err(Error::unavailable(format!(
                "the engine is for {provider}, and --device asks for another"
            ))
            .hint("leave --device out"));
        }
        Ok(provider)
    }
}

/// The engine that a run built or reused, and its candidate.
fn recorded_candidate(run: &Success) -> Option<(Digest, Candidate)> {
    let built = run.reported(EngineBuilt::KIND).map(|built: EngineBuilt| (built.engine, built.candidate));
    let reused =
        run.reported(HardlinkReused::KIND).map(|reused: HardlinkReused| (reused.engine, reused.candidate));
    built.chain(reused).find_map(|(engine, candidate)| Some((engine, candidate?)))
}

fn recorded_provider(run: &Success) -> Option<Provider> {
    let Recipe { mut options, .. } = recorded_candidate(run)?.1.recipe;
    serde_json::from_value(options.get_mut("provider")?.take()).ok()
}

//! `engine`: turns an ONNX model into a checked candidate for Triton.
//!
//! Each step is durable before the next begins: the build or reuse, the contract check, the smoke run.
//! A run that is killed after the first so never builds again.

mod backend;
mod behaviour;
pub mod candidate;
mod checks;
mod guard;
mod probes;
mod recipe;
mod reuse;
mod settings;
pub mod triton;
pub mod trtexec;

use ledger_schema::{
    Digest,
    body::{Candidate, Contract, EngineBuilt, EngineResumed, Gpus, HardlinkReused, Recipe},
};
use stagelog_replay::history::Success;

pub use settings::Engine;

use self::{backend::Builder, candidate::Profile, checks::Checks, reuse::Source, settings::Backend};
use super::check_pin;
use crate::{
    base::{
        error::{Error, Exit, Result},
        os::files,
        settings::Invalid,
    },
    formats::onnx::Model,
    host::{
        environment::{gpu, gpu::Device},
        onnx::Provider,
    },
    stage::{
        Context, Declaration, GpuUse, ImageUse, Input, Judgement, Kind, Outputs, Recording, Rerun,
        RunOptions, Workspace,
        hooks::{Judge, Recheck, ReferredInputs},
    },
};

impl Kind for Engine {
    fn declaration(&self) -> Declaration<'_> {
        let in_image =
            self.backend == Backend::Trtexec || self.contract_check.is_some() || self.smoke_check.is_some();
        let gpu = match self.asked_provider(None, None) {
            None => GpuUse::WithDevice,
            Some(Provider::Cpu) => GpuUse::Never,
            Some(_) => GpuUse::Always,
        };
        Declaration {
            inputs: [Some(&self.model), self.timing_cache.as_ref(), self.probes.as_ref()]
                .into_iter()
                .flatten()
                .map(String::as_str)
                .collect(),
            outputs: Outputs::Candidate,
            contract: Contract::Behaviour,
            image: if in_image { ImageUse::Required } else { ImageUse::Optional },
            starts_programs: true,
            gpu,
            referred_inputs: Some(self),
            recheck: Some(self),
            judge: Some(self),
            ..Declaration::default()
        }
    }

    fn validate(&self) -> Result<(), Invalid> {
        self.check_settings()
    }

    fn run(&self, context: &mut Context<'_>) -> Result<()> {
        let model = self.read_model(&context.input(0)?)?;
        let probes = probes::make(self, &model, context)?;
        let builder = Builder::new(self, &model, &probes, context)?;
        let recipe = recipe::of(&builder, context)?;
        let source = reuse::find(self, &recipe, context)?;
        // Before the build, which may take hours, in case the probes do not suit the model.
        let expected = self.smoke_check.is_none().then(|| builder.reference(context)).transpose()?;

        let path = &context.spec().outputs[0].path;
        let mut profile = Profile::new(self, &builder, path);
        let engine = obtain(&builder, &profile, recipe.clone(), source, context)?;

        let place = context.locate(path);
        let observed = match builder.observe(&place, context) {
            // This says nothing against the engine, and no command of the user's can make up for it.
            Err(error) if error.exit == Exit::Unavailable => return Err(error),
            observed => observed,
        };
        context.check_running()?;
        if let Ok(observed) = &observed {
            profile.narrow(&observed.largest.signature);
            profile.write(&place)?;
        }
        let folder = context
            .look(path, &place)?
            .ok_or_else(|| Error::failed(format!("{path} has gone")))?
            .artifact
            .digest;
        let checks =
            Checks { builder: &builder, profile: &profile, path, engine, folder, observed, expected };
        checks.run(context)?;
        behaviour::try_recorded_engine(&checks, &recipe, context)
    }
}

impl ReferredInputs for Engine {
    fn referred_inputs(&self, first: &Input<'_>) -> Result<Vec<String>> {
        let model = self.read_model(first)?;
        Ok(model.weights.iter().map(|name| self.beside_model(name)).collect())
    }
}

impl Recheck for Engine {
    fn recheck(&self, last: &Success, _: &Workspace, run_options: &RunOptions) -> Result<Vec<String>> {
        let Some((_, Candidate { recipe, .. })) = recorded_candidate(last) else { return Ok(Vec::new()) };
        let asked = self.asked_provider(last.spec().resources.gpus.as_ref(), run_options.device);
        if asked.is_some_and(|asked| asked.name() != recipe.provider) {
            return Ok(vec![format!(
                "it was built for the provider {}, and --device asks for another",
                recipe.provider
            )]);
        }
        // A host with no GPU can look at a GPU's engine, but has no reason to replace it.
        let classes: Vec<_> = match recipe.provider == Provider::Cpu.name()
            || last.spec().resources.gpus == Some(Gpus::Count(0))
        {
            true => vec![recipe::device_class(self, None)],
            false => gpu::visible().iter().map(|gpu| recipe::device_class(self, Some(gpu))).collect(),
        };
        let is_foreign = !classes.is_empty() && !classes.contains(&recipe.device);
        Ok(Vec::from_iter(
            is_foreign.then(|| {
                format!("it was built for another device than this host has: {}", recipe.device.name)
            }),
        ))
    }
}

impl Judge for Engine {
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
        let device = context.run_options().device;
        let recorded = context.replayed().and_then(|(run, _)| {
            serde_json::from_value(recorded_candidate(run)?.1.recipe.provider.into()).ok()
        });
        let Some(provider) = recorded.or(self.asked_provider(context.spec().resources.gpus.as_ref(), device))
        else {
            // Most likely, this resumes a run that had `--device`.
            let models = context.recording().map(Recording::models).transpose()?.unwrap_or_default();
            return models
                .iter()
                .find(|model| model.candidate.recipe.provider == Provider::Cuda.name())
                .map_or(Ok(Provider::Cpu), |model| {
                    Err(Error::bad_input(format!(
                        "{} is for CUDA, and nothing says what this engine is for",
                        model.candidate.path
                    ))
                    .old_hint("pass --device cuda:N or --device cpu, or set `provider`"))
                });
        };
        if device.is_some_and(|device| (device == Device::Cpu) != (provider == Provider::Cpu)) {
            return Err(Error::unavailable(format!(
                "the engine is for {provider}, and --device asks for another"
            ))
            .old_hint("leave --device out"));
        }
        Ok(provider)
    }
}

/// Builds or links the engine, and returns its hash once it is in its place and in the ledger.
fn obtain(
    builder: &Builder<'_>,
    profile: &Profile,
    recipe: Recipe,
    source: Option<Source>,
    context: &mut Context<'_>,
) -> Result<Digest> {
    let (path, folder) = context.output()?;
    files::create_folder(&folder)?;
    let reused = match &source {
        Some(source) => Some(source.link_into(&folder, path)?),
        None => builder.build(&folder, context).map(|()| None)?,
    };
    let files = candidate::write(&folder, profile, &recipe)?;
    let engine = candidate::engine_hash(&files);
    reuse::note(&folder, engine, reused.as_ref(), context)?;
    files::sync_tree(&folder)?;

    let built = EngineBuilt::builder().model(recipe.model).engine(engine).backend(&recipe.backend);
    let model = context.input(0)?.scan.artifact.path.clone();
    let candidate = Candidate::builder().path(path.clone()).files(files).source(model).recipe(recipe).build();
    match source.zip(reused) {
        Some((source, reused)) => source.report(reused, candidate, context),
        None => context.emit(built.candidate(candidate).build()),
    }
    context.commit()?;
    context.publish().map(|()| engine)
}

/// The engine that a run built, reused or took up again, and its candidate.
fn recorded_candidate(run: &Success) -> Option<(Digest, Candidate)> {
    let built = run.reported(EngineBuilt::KIND).map(|built: EngineBuilt| (built.engine, built.candidate));
    let reused =
        run.reported(HardlinkReused::KIND).map(|reused: HardlinkReused| (reused.engine, reused.candidate));
    let resumed = run
        .reported(EngineResumed::KIND)
        .map(|resumed: EngineResumed| (resumed.engine, Some(resumed.candidate)));
    built.chain(reused).chain(resumed).find_map(|(engine, candidate)| Some((engine, candidate?)))
}

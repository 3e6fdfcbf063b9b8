//! `engine`: turns an ONNX model into a checked candidate for Triton.
//!
//! Each step is durable before the next begins: the build or reuse, the contract check, the smoke run. So a run
//! that is killed after the first step never builds again.

mod behaviour;
mod builder;
pub mod candidate;
mod checks;
mod contract;
mod error;
mod guard;
mod probes;
mod provider;
mod recipe;
mod reuse;
mod settings;
mod tf32;
mod tolerance;
pub mod triton;
pub mod trtexec;

use ledger_schema::{
    Digest,
    body::{Candidate, Contract, EngineBuilt, EngineResumed, HardlinkReused, Recipe},
};
use stagelog_replay::history::Success;

pub use error::{BuildEngineError, EngineCheckError, EngineProbeError, EngineReuseError};
pub use settings::EngineKind;

use self::{
    builder::EngineBuilder, candidate::ServingProfile, checks::CandidateChecks, probes::Probes,
    reuse::ReusableEngine, settings::EngineBackend,
};
use super::check_pin;
use crate::{
    base::{
        error::{ErrorKind, Result},
        os::files,
        settings::Invalid,
    },
    formats::onnx::OnnxModel,
    host::onnx::Provider,
    stage::{
        Context, Declaration, GpuUse, ImageUse, Input, Judgement, Kind, Outputs, Rerun, RunOptions,
        Workspace,
        hooks::{Judge, Recheck, ReferredInputs},
    },
};

impl Kind for EngineKind {
    fn declaration(&self) -> Declaration<'_> {
        let mut inputs = vec![self.model.as_str()];
        inputs.extend(self.timing_cache.as_deref());
        inputs.extend(self.probes.as_deref());

        let has_own_check = self.contract_check.is_some() || self.smoke_check.is_some();
        let needs_image = self.backend == EngineBackend::Trtexec || has_own_check;
        let gpu = match self.fixed_provider() {
            None => GpuUse::WithDevice,
            Some(Provider::Cpu) => GpuUse::Never,
            Some(Provider::Cuda | Provider::TensorRt) => GpuUse::Always,
        };
        Declaration {
            inputs,
            outputs: Outputs::Candidate,
            contract: Contract::Behaviour,
            image: if needs_image { ImageUse::Required } else { ImageUse::Optional },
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
        let probes = Probes::make(self, &model, context)?;
        let builder = EngineBuilder::new(self, &model, &probes, context)?;
        let recipe = recipe::of(&builder, context)?;
        let reusable = reuse::find(self, &recipe, context)?;
        // The build may take hours, so the model runs first, in case the probes do not suit it.
        let expected = if self.smoke_check.is_none() { Some(builder.reference(context)?) } else { None };

        let path = &context.spec().outputs[0].path;
        let mut profile = ServingProfile::new(&builder, path);
        let engine = obtain(&builder, &profile, &recipe, reusable, context)?;

        let place = context.locate(path);
        let observed = match builder.observe(&place, context) {
            // Any failure of this host says nothing against the engine, and no command of the user's can make up
            // for it. Other failures are for the checks to report.
            Err(error) if error.kind() == ErrorKind::Unavailable => return Err(error),
            observed => observed,
        };
        context.check_running()?;
        if let Ok(observed) = &observed {
            profile.narrow(&observed.largest.signature);
            profile.write(&place)?;
        }
        let Some(scan) = context.look(path, &place)? else {
            return Err(BuildEngineError::CandidateGone { candidate: path.clone() }.into());
        };

        let folder = scan.artifact.digest;
        let checks = CandidateChecks {
            builder: &builder,
            profile: &profile,
            path,
            engine,
            folder,
            observed,
            expected,
        };
        checks.run(context)?;
        behaviour::try_recorded_engine(&checks, &recipe, context)
    }
}

impl ReferredInputs for EngineKind {
    fn referred_inputs(&self, first: &Input<'_>) -> Result<Vec<String>> {
        let model = self.read_model(first)?;
        Ok(model.weights.iter().map(|name| self.beside_model(name)).collect())
    }
}

impl Recheck for EngineKind {
    fn recheck(&self, last: &Success, _: &Workspace, run_options: &RunOptions) -> Result<Vec<String>> {
        let Some(recorded) = RecordedEngine::of(last) else { return Ok(Vec::new()) };
        let recipe = &recorded.candidate.recipe;
        let gpus = last.spec().resources.gpus.as_ref();
        if let Some(asked) = self.asked_provider(gpus, run_options.device)
            && asked.name() != recipe.provider
        {
            return Ok(vec![format!(
                "it was built for the provider {}, and --device asks for another",
                recipe.provider
            )]);
        }
        if recipe::is_for_another_device(self, recipe, gpus) {
            return Ok(vec![format!(
                "it was built for another device than this host has: {}",
                recipe.device.name
            )]);
        }
        if tf32::was_left_on(recipe) {
            return Ok(vec![tf32::LEFT_ON.to_owned()]);
        }
        // On a GPU, Triton's defaults round otherwise than the checks did. On a CPU, they only optimise again.
        let runs_on_gpu =
            self.backend == EngineBackend::OnnxRuntime && recipe.provider != Provider::Cpu.name();
        if runs_on_gpu && !recorded.candidate.pins_runtime {
            return Ok(vec![
                "its config.pbtxt lets Triton use other settings than its checks had".to_owned(),
            ]);
        }
        Ok(Vec::new())
    }
}

impl Judge for EngineKind {
    fn judge(&self, rerun: Rerun<'_>) -> Result<Judgement> {
        behaviour::judge(self, rerun)
    }
}

impl EngineKind {
    fn read_model(&self, input: &Input<'_>) -> Result<OnnxModel> {
        check_pin(self.sha256.as_deref(), &input.scan.artifact)?;
        OnnxModel::read(&input.place).map_err(|error| error.at(&input.scan.artifact.path))
    }

    /// Returns the path, from the stage's folder, of a file that the model names.
    fn beside_model(&self, name: &str) -> String {
        format!("{}/../{name}", self.model)
    }
}

/// Builds or links the engine, and returns its hash once it is in the ledger and in its place.
fn obtain(
    builder: &EngineBuilder<'_>,
    profile: &ServingProfile,
    recipe: &Recipe,
    reusable: Option<ReusableEngine>,
    context: &mut Context<'_>,
) -> Result<Digest> {
    let (path, folder) = context.output()?;
    files::create_folder(&folder)?;
    let mut reused = None;
    match &reusable {
        Some(reusable) => reused = Some(reusable.link_into(&folder, path)?),
        None => builder.build(&folder, context)?,
    }
    let engine_files = candidate::describe(&folder, profile, recipe)?;
    let engine = candidate::engine_hash(&engine_files);
    reuse::write_note(&folder, engine, reused.as_ref(), context)?;
    files::sync_tree(&folder)?;

    let model = context.input(0)?.scan.artifact.path.clone();
    let candidate = Candidate::builder()
        .path(path.clone())
        .files(engine_files)
        .source(model)
        .recipe(recipe.clone())
        .pins_runtime(builder.pins_runtime)
        .build();
    if let Some(reusable) = reusable
        && let Some(reused) = reused
    {
        reusable.report(reused, candidate, context);
    } else {
        let built = EngineBuilt::builder().model(recipe.model).engine(engine).backend(&recipe.backend);
        context.emit(built.candidate(candidate).build());
    }
    // The event is durable before the folder appears, so that no run finds a folder that the ledger lacks.
    context.commit()?;
    context.publish()?;
    Ok(engine)
}

/// The engine that a run built, reused or took up again.
struct RecordedEngine {
    hash: Digest,
    candidate: Candidate,
}

impl RecordedEngine {
    fn of(run: &Success) -> Option<Self> {
        for built in run.reported::<EngineBuilt>(EngineBuilt::KIND) {
            if let Some(candidate) = built.candidate {
                return Some(Self { hash: built.engine, candidate });
            }
        }
        for reused in run.reported::<HardlinkReused>(HardlinkReused::KIND) {
            if let Some(candidate) = reused.candidate {
                return Some(Self { hash: reused.engine, candidate });
            }
        }
        let resumed: EngineResumed = run.reported(EngineResumed::KIND).next()?;
        Some(Self { hash: resumed.engine, candidate: resumed.candidate })
    }
}

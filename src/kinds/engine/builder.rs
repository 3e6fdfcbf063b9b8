//! Builds and runs engines, with either backend.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use tempfile::TempDir;

use super::{
    BuildEngineError, EngineKind, EngineProbeError, RecordedEngine,
    candidate::WEIGHTS,
    probes::{self, Probes, spell_shapes},
    settings::EngineBackend,
    tf32, trtexec,
};
use crate::{
    base::error::{ErrorKind, Result},
    formats::{onnx::OnnxModel, signature::Signature, tensors::TensorFile},
    host::{
        environment::gpu,
        onnx::{Inference, Library, OnnxSettings, Optimize, Precision, Provider},
    },
    stage::Context,
};

/// An engine stage with all that it needs of this host.
pub struct EngineBuilder<'a> {
    pub settings: &'a EngineKind,
    pub model: &'a OnnxModel,
    pub probes: &'a Probes,
    pub provider: Provider,
    /// The GPUs of the run. There are none for the CPU, and with `gpus = 0`.
    pub gpus: Vec<gpu::Visible>,
    /// The candidate tells Triton to run ONNX Runtime with the settings of the checks.
    pub pins_runtime: bool,
    /// The build and the checks get the variable that keeps TensorRT from rounding to TF32.
    pub turns_tf32_off: bool,
    /// ONNX Runtime, unless neither the build nor the smoke run needs it.
    library: Option<Library>,
    scratch: TempDir,
}

/// What one run of an engine showed.
pub struct Inferred {
    pub signature: Signature,
    pub results: TensorFile,
    /// How many of the graph's nodes each execution provider ran.
    pub providers: BTreeMap<String, u64>,
}

/// What an engine showed at both ends of the range of shapes that it must take.
pub struct Observed {
    /// The run on the whole probes.
    pub largest: Inferred,
    /// The shapes that went in and came out for the smallest probes.
    pub smallest: Signature,
}

impl<'a> EngineBuilder<'a> {
    pub fn new(
        settings: &'a EngineKind,
        model: &'a OnnxModel,
        probes: &'a Probes,
        context: &Context<'_>,
    ) -> Result<Self> {
        let provider = settings.provider_in(context)?;
        let needs_gpu = provider != Provider::Cpu;
        let gpus = context.gpus_or(if needs_gpu { 1 } else { 0 })?;

        let builds_with_library = settings.backend == EngineBackend::OnnxRuntime;
        if builds_with_library && needs_gpu && gpus.is_empty() {
            return Err(BuildEngineError::NoGpu { provider }.into());
        }
        // ONNX Runtime runs on this host, where trtexec runs in a container.
        if builds_with_library && provider == Provider::TensorRt && context.trusted_project().is_none() {
            return Err(BuildEngineError::UntrustedModel.into());
        }
        if provider == Provider::TensorRt && context.recording().is_some() {
            probes::check_spellable(model, settings.backend)?;
        }

        // The runs of an earlier release neither pinned Triton's settings nor turned TF32 off, and `pins_runtime` tells
        // them from later ones. A replay does what its run did, or it could not give the same files.
        let pins_runtime = match context.replayed().and_then(|(run, _)| RecordedEngine::of(run)) {
            Some(recorded) => recorded.candidate.pins_runtime,
            None => builds_with_library,
        };
        let turns_tf32_off =
            pins_runtime && tf32::must_be_turned_off(settings, provider, &context.spec().variables)?;

        // The built-in smoke run needs the library too, for the source model's outputs.
        let library = if builds_with_library || settings.smoke_check.is_none() {
            Some(Library::find(context.trusted_project())?)
        } else {
            None
        };

        let scratch = context.scratch()?;
        let builder =
            Self { settings, model, probes, provider, gpus, pins_runtime, turns_tf32_off, library, scratch };
        probes.largest.write(&builder.probes_file())?;
        Ok(builder)
    }

    /// Returns the file that holds the probes, for the user's own checks.
    pub fn probes_file(&self) -> PathBuf {
        self.scratch.path().join("probes.safetensors")
    }

    pub fn library(&self) -> &Library {
        self.library.as_ref().expect("it is found if the settings need it")
    }

    /// Writes the engine's own files into `folder`.
    pub fn build(&self, folder: &Path, context: &mut Context<'_>) -> Result<()> {
        match self.settings.backend {
            EngineBackend::OnnxRuntime => self.optimize(folder, context),
            EngineBackend::Trtexec => trtexec::build(self, folder, context),
        }
    }

    /// Runs the engine in `folder` on the largest probes and on the smallest.
    pub fn observe(&self, folder: &Path, context: &mut Context<'_>) -> Result<Observed> {
        let mut largest = self.infer(folder, &self.probes.largest, context)?;
        let at_largest = Signature::of(&self.probes.largest, &largest.results);
        let smallest = if self.probes.have_a_range() {
            let inferred = self
                .infer(folder, &self.probes.smallest, context)
                .map_err(|error| error.at("at its smallest shapes"))?;
            Signature::of(&self.probes.smallest, &inferred.results)
        } else {
            at_largest.clone()
        };
        // TensorRT takes only the shapes that it was built for, whatever the graph declares.
        if self.provider == Provider::TensorRt {
            largest.signature.span(&smallest, &at_largest, self.probes.is_batched);
        }
        Ok(Observed { largest, smallest })
    }

    /// Runs the engine in `folder` once.
    pub fn infer(&self, folder: &Path, inputs: &TensorFile, context: &mut Context<'_>) -> Result<Inferred> {
        match self.settings.backend {
            EngineBackend::OnnxRuntime => {
                self.run_model(self.provider, folder.join(self.settings.backend.file()), inputs, context)
            }
            EngineBackend::Trtexec => trtexec::infer(self, folder, inputs, context),
        }
    }

    /// Returns the source model's outputs for the probes, on the CPU and with nothing optimised.
    pub fn reference(&self, context: &mut Context<'_>) -> Result<TensorFile> {
        let model = self.settings.model.clone();
        let results =
            match self.run_model(Provider::Cpu, context.input(0)?.place, &self.probes.largest, context) {
                Ok(inferred) => inferred.results,
                // However the worker's run of the model failed, the model or the probes are to blame, unless the stage
                // was stopped meanwhile.
                Err(source) if source.kind() == ErrorKind::Failed && context.check_running().is_ok() => {
                    return Err(EngineProbeError::ModelFails { model, source }.into());
                }
                Err(error) => return Err(error),
            };
        for (name, tensor) in results.iter() {
            if tensor.values().any(|(value, _)| value.is_nan()) {
                return Err(EngineProbeError::ModelGivesNan { model, output: name.to_owned() }.into());
            }
        }
        // A replay signs no check. Its verdict has the same guard, where it rests on outputs.
        if context.recording().is_some() && !self.settings.tolerance().tells_from_zeros(&results) {
            return Err(EngineProbeError::OnlyZeros { model }.into());
        }
        Ok(results)
    }

    /// Has a worker optimise the model with ONNX Runtime.
    fn optimize(&self, folder: &Path, context: &mut Context<'_>) -> Result<()> {
        let task = Optimize {
            settings: self.session_settings(self.provider),
            model: context.input(0)?.place,
            engine: folder.join(self.settings.backend.file()),
            optimization: self.settings.optimization.unwrap_or_default(),
            weights: if self.model.weights.is_empty() { None } else { Some(WEIGHTS.to_owned()) },
            shapes: [
                spell_shapes(&self.probes.smallest, self.model, ""),
                spell_shapes(&self.probes.largest, self.model, ""),
            ],
        };
        context.delegate_with(&task, self.worker_variables()).map_err(|error| error.at(&self.settings.model))
    }

    /// Has a worker run an ONNX file once with ONNX Runtime.
    fn run_model(
        &self,
        provider: Provider,
        model: PathBuf,
        inputs: &TensorFile,
        context: &mut Context<'_>,
    ) -> Result<Inferred> {
        let task = Inference {
            settings: self.session_settings(provider),
            model,
            probes: self.scratch.path().join("inputs"),
            results: self.scratch.path().join("results"),
        };
        inputs.write(&task.probes)?;
        let (signature, providers) = context.delegate_with(&task, self.worker_variables())?;
        Ok(Inferred { signature, results: TensorFile::read_all(&task.results)?, providers })
    }

    fn worker_variables(&self) -> Vec<(String, String)> {
        let mut variables = self.library().variables();
        if self.turns_tf32_off {
            variables.push((tf32::VARIABLE.to_owned(), tf32::OFF.to_owned()));
        }
        variables
    }

    fn session_settings(&self, provider: Provider) -> OnnxSettings {
        OnnxSettings {
            library: self.library().path.clone(),
            provider,
            gpu: self.gpus.first().map_or(0, |gpu| gpu.number),
            precision: if provider == Provider::Cpu { Precision::Fp32 } else { self.settings.precision },
            threads: rayon::current_num_threads(),
        }
    }
}

//! Builds and runs engines, with either backend.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use tempfile::TempDir;

use super::{
    Engine,
    candidate::WEIGHTS,
    probes::{Probes, spell_shapes},
    settings::Backend,
    trtexec,
};
use crate::{
    base::error::{Error, Exit, Result},
    formats::{onnx::Model, signature::Signature, tensors::TensorFile},
    host::{
        environment::gpu,
        onnx::{Inference, Library, Optimize, Precision, Provider, Settings},
    },
    stage::Context,
};

/// An engine stage with all that it needs of this host.
pub struct Builder<'a> {
    pub engine: &'a Engine,
    pub model: &'a Model,
    pub probes: &'a Probes,
    pub provider: Provider,
    /// Empty for the CPU, and with `gpus = 0`.
    pub gpus: Vec<gpu::Visible>,
    /// Absent only if nothing needs it.
    library: Option<Library>,
    scratch: TempDir,
}

/// What one run of an engine showed.
pub struct Inferred {
    pub signature: Signature,
    pub results: TensorFile,
    pub providers: BTreeMap<String, u64>,
}

/// What an engine showed for the probes, and what it gave for the smallest ones.
pub struct Observed {
    pub largest: Inferred,
    pub smallest: Signature,
}

impl<'a> Builder<'a> {
    pub fn new(
        engine: &'a Engine,
        model: &'a Model,
        probes: &'a Probes,
        context: &Context<'_>,
    ) -> Result<Self> {
        let provider = engine.provider_in(context)?;
        let gpus = context.gpus_or(u32::from(provider != Provider::Cpu))?;
        if engine.backend == Backend::OnnxRuntime && provider != Provider::Cpu && gpus.is_empty() {
            return Err(Error::bad_input(format!("{provider} needs a GPU, and `gpus` gives it none")));
        }
        if engine.backend == Backend::OnnxRuntime
            && provider == Provider::TensorRt
            && context.trusted_project().is_none()
        {
            return Err(Error::unavailable(
                "TensorRT can run code from a model, and someone else's key signed this one",
            )
            .old_hint("pass --allow-commands to run it with your rights"));
        }
        let needs_library = engine.backend == Backend::OnnxRuntime || engine.smoke_check.is_none();
        let library = needs_library.then(|| Library::find(context.trusted_project())).transpose()?;
        let builder = Self { engine, model, probes, provider, gpus, library, scratch: context.scratch()? };
        probes.tensors.write(&builder.probes_file())?;
        Ok(builder)
    }

    pub fn probes_file(&self) -> PathBuf {
        self.scratch.path().join("probes.safetensors")
    }

    /// Writes the engine's own files into `folder`.
    pub fn build(&self, folder: &Path, context: &mut Context<'_>) -> Result<()> {
        if self.engine.backend == Backend::Trtexec {
            return trtexec::build(self, folder, context);
        }
        let task = Optimize {
            settings: self.settings(self.provider),
            model: context.input(0)?.place,
            engine: folder.join(self.engine.backend.file()),
            optimization: self.engine.optimization.unwrap_or_default(),
            weights: (!self.model.weights.is_empty()).then(|| WEIGHTS.to_owned()),
            shapes: self.probes.extremes().map(|tensors| spell_shapes(tensors, self.model, "")),
        };
        context.delegate_with(&task, self.library().variables()).map_err(|error| error.at(&self.engine.model))
    }

    /// Runs the engine in `folder` on the probes.
    pub fn observe(&self, folder: &Path, context: &mut Context<'_>) -> Result<Observed> {
        let mut largest = self.infer(folder, &self.probes.tensors, context)?;
        let at_largest = Signature::of(&self.probes.tensors, &largest.results);
        let smallest = if !self.probes.have_a_range() {
            at_largest.clone()
        } else {
            let inferred = self
                .infer(folder, &self.probes.smallest, context)
                .map_err(|error| error.at("at its smallest shapes"))?;
            Signature::of(&self.probes.smallest, &inferred.results)
        };
        // TensorRT takes only the shapes that it was built for, whatever the graph declares.
        if self.provider == Provider::TensorRt {
            largest.signature.span(&smallest, &at_largest, self.probes.is_batched);
        }
        Ok(Observed { largest, smallest })
    }

    pub fn infer(&self, folder: &Path, probes: &TensorFile, context: &mut Context<'_>) -> Result<Inferred> {
        match self.engine.backend {
            Backend::OnnxRuntime => {
                self.run_model(self.provider, folder.join(self.engine.backend.file()), probes, context)
            }
            Backend::Trtexec => trtexec::infer(self, folder, probes, context),
        }
    }

    /// The source model's outputs for the probes: on the CPU, with nothing optimised.
    pub fn reference(&self, context: &mut Context<'_>) -> Result<TensorFile> {
        const HINT: &str =
            "if the model is sound, give it inputs that it takes, with `shapes`, `ranges` or `probes`";
        let results =
            match self.run_model(Provider::Cpu, context.input(0)?.place, &self.probes.tensors, context) {
                Err(error) if error.exit == Exit::Failed && context.check_running().is_ok() => {
                    return Err(error.at(&self.engine.model).into_bad_input().old_hint(HINT));
                }
                inferred => inferred?.results,
            };
        if let Some((name, _)) =
            results.iter().find(|(_, tensor)| tensor.values().any(|(value, _)| value.is_nan()))
        {
            return Err(Error::bad_input(format!(
                "{} itself gives NaN in {name} for the probes",
                self.engine.model
            ))
            .old_hint(HINT));
        }
        Ok(results)
    }

    fn run_model(
        &self,
        provider: Provider,
        model: PathBuf,
        probes: &TensorFile,
        context: &mut Context<'_>,
    ) -> Result<Inferred> {
        let [inputs, results] = ["inputs", "results"].map(|name| self.scratch.path().join(name));
        probes.write(&inputs)?;
        let task = Inference { settings: self.settings(provider), model, probes: inputs, results };
        let (signature, providers) = context.delegate_with(&task, self.library().variables())?;
        Ok(Inferred { signature, results: TensorFile::read_all(&task.results)?, providers })
    }

    fn settings(&self, provider: Provider) -> Settings {
        Settings {
            library: self.library().path.clone(),
            provider,
            gpu: self.gpus.first().map_or(0, |gpu| gpu.number),
            precision: if provider == Provider::Cpu { Precision::Fp32 } else { self.engine.precision },
            threads: rayon::current_num_threads(),
        }
    }

    pub fn library(&self) -> &Library {
        self.library.as_ref().expect("it is found if the settings need it")
    }
}

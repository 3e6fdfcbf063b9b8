//! Builds and runs engines, with either backend.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use ledger_schema::body::Recipe;
use serde_json::json;
use tempfile::TempDir;

use super::{Engine, candidate::WEIGHTS, probes::Probes, settings::Backend, trtexec};
use crate::{
    data::{
        signature::{ANY, Port, Signature},
        tensors::TensorFile,
    },
    environment::{self, gpu},
    error::{Error, Exit, Result},
    executor::Context,
    onnx::{Inference, Library, Model, Optimization, Optimize, Precision, Provider, Settings},
    stages::parse_pin,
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

/// What a loaded engine showed.
pub struct Observed {
    pub signature: Signature,
    pub results: TensorFile,
    pub providers: BTreeMap<String, u64>,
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
        let needs_library = engine.backend == Backend::OnnxRuntime || engine.smoke_check.is_none();
        let library = needs_library.then(|| Library::find(context.trusted_project())).transpose()?;
        let builder = Self { engine, model, probes, provider, gpus, library, scratch: context.scratch()? };
        probes.tensors.write(&builder.probes_file())?;
        Ok(builder)
    }

    pub fn probes_file(&self) -> PathBuf {
        self.scratch.path().join("probes.safetensors")
    }

    pub fn recipe(&self, context: &Context<'_>) -> Result<Recipe> {
        let Self { engine, provider, .. } = self;
        let digest = |path: &str| Ok::<_, Error>(context.input_at(path)?.scan.artifact.digest);
        let weights =
            self.model.weights.iter().map(|name| Ok((name.clone(), digest(&engine.beside_model(name))?)));
        let shapes: BTreeMap<_, _> =
            self.probes.tensors.iter().map(|(name, tensor)| (name, tensor.shape())).collect();
        let mut options = json!({
            "backend": engine.backend,
            "provider": provider,
            "precision": engine.precision,
            "batched": self.probes.is_batched,
            "shapes": shapes,
        });
        if let Some(pin) = parse_pin(engine.reuse_from.as_ref().map(|adoption| adoption.sha256.as_str()))? {
            options["adopted"] = json!(pin);
        }
        let (toolchain, image) = match engine.backend {
            Backend::OnnxRuntime => {
                options["optimization"] = json!(engine.optimization.unwrap_or_default());
                (self.library().identity()?, None)
            }
            Backend::Trtexec => {
                options["args"] = json!(engine.args);
                options["timing_cache"] = json!(engine.timing_cache.as_deref().map(digest).transpose()?);
                (trtexec::program(engine).to_owned(), Some(context.image()?.id))
            }
        };
        let recipe = Recipe::builder().model(digest(&engine.model)?).weights(weights.collect::<Result<_>>()?);
        Ok(recipe
            .options(options)
            .toolchain(toolchain)
            .maybe_image(image)
            .device(self.device_class())
            .build())
    }

    fn device_class(&self) -> String {
        let cpu = environment::cpu();
        match self.gpus.first().map(|gpu| gpu.card).filter(|_| self.provider != Provider::Cpu) {
            Some(card) => {
                let capability = card.compute_capability.as_deref().unwrap_or("unknown");
                format!(
                    "{}, compute capability {capability}{}",
                    card.name,
                    if card.mig == Some(true) { ", MIG" } else { "" }
                )
            }
            None if self.engine.optimization == Some(Optimization::All) => {
                format!("{} with {}", cpu.architecture, cpu.features.join(" "))
            }
            None => cpu.architecture,
        }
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
            shapes: self.probes.profile(self.model, ""),
        };
        context.delegate_with(&task, self.library().variables()).map_err(|error| error.at(&self.engine.model))
    }

    /// Runs the engine in `folder` on the probes.
    pub fn observe(&self, folder: &Path, context: &mut Context<'_>) -> Result<Observed> {
        let mut observed = match self.engine.backend {
            Backend::OnnxRuntime => {
                self.infer(self.provider, folder.join(self.engine.backend.file()), context)?
            }
            Backend::Trtexec => trtexec::observe(self, folder, context)?,
        };
        // TensorRT takes only the shapes that it was built for, whatever the graph declares.
        if self.provider == Provider::TensorRt {
            let port = |name: &str, tensor| {
                let mut port = Port::of(name, tensor);
                port.dims.iter_mut().take(self.probes.is_batched.into()).for_each(|batch| *batch = ANY);
                port
            };
            for input in &mut observed.signature.inputs {
                if let Ok(probe) = self.probes.tensors.get(&input.name) {
                    input.dims = port(&input.name, probe).dims;
                }
            }
            observed.signature.outputs =
                observed.results.iter().map(|(name, tensor)| port(name, tensor)).collect();
        }
        Ok(observed)
    }

    /// The source model's outputs for the probes: on the CPU, with nothing optimised.
    pub fn reference(&self, context: &mut Context<'_>) -> Result<TensorFile> {
        let observed = self.infer(Provider::Cpu, context.input(0)?.place, context);
        observed.map(|observed| observed.results).map_err(|error| match error.exit {
            Exit::Failed if context.check_running().is_ok() => {
                error.at(&self.engine.model).into_bad_input().hint("if the model is sound, give it inputs that it takes, with `shapes`, `ranges` or `probes`")
            }
            _ => error,
        })
    }

    fn infer(&self, provider: Provider, model: PathBuf, context: &mut Context<'_>) -> Result<Observed> {
        let results = self.scratch.path().join("results.safetensors");
        let task =
            Inference { settings: self.settings(provider), model, probes: self.probes_file(), results };
        let (signature, providers) = context.delegate_with(&task, self.library().variables())?;
        Ok(Observed { signature, results: TensorFile::read_all(&task.results)?, providers })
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

    fn library(&self) -> &Library {
        self.library.as_ref().expect("it is found if the settings need it")
    }
}

//! What workers do with ONNX Runtime.

use std::{collections::BTreeMap, fmt::Display, fs, path::PathBuf};

use ort::{
    ep,
    session::{Session, builder::GraphOptimizationLevel},
};
use serde::{Deserialize, Serialize};

use super::{OnnxRuntimeError, OnnxSettings, Optimization, Precision, Provider, values};
use crate::{
    base::error::{Doing as _, Result},
    formats::{signature::Signature, tensors::TensorFile},
    host::runners::worker::{Task, WorkerStreams},
};

/// The task of loading the library, only to see that it works.
#[derive(Serialize, Deserialize)]
pub struct Load {
    pub library: PathBuf,
}

impl Task for Load {
    const NAME: &str = "load";
    type Answer = ();

    fn perform(self, _: WorkerStreams<'_>) -> Result<()> {
        let settings = OnnxSettings {
            library: self.library,
            provider: Provider::Cpu,
            gpu: 0,
            precision: Precision::Fp32,
            threads: 1,
        };
        settings.plain_session()?;
        Ok(())
    }
}

/// The task of writing an optimised ONNX file. With TensorRT, that file holds the compiled engine in one node.
#[derive(Serialize, Deserialize)]
pub struct Optimize {
    pub settings: OnnxSettings,
    pub model: PathBuf,
    /// The file to write.
    pub engine: PathBuf,
    pub optimization: Optimization,
    /// The name of a file beside the engine, for weights that may not fit into it.
    pub weights: Option<String>,
    /// The smallest and the largest input shapes, as TensorRT spells them. They are empty if no shape varies.
    pub shapes: [String; 2],
}

impl Task for Optimize {
    const NAME: &str = "optimize";
    type Answer = ();

    fn perform(self, _: WorkerStreams<'_>) -> Result<()> {
        let level = match self.optimization {
            Optimization::None => GraphOptimizationLevel::Disable,
            Optimization::Basic => GraphOptimizationLevel::Level1,
            Optimization::Extended => GraphOptimizationLevel::Level2,
            Optimization::All => GraphOptimizationLevel::All,
        };
        let mut builder = self.settings.session(level, |tensorrt| self.saving_engine(tensorrt))?;
        if self.settings.provider == Provider::TensorRt {
            // The runtime saves a compiled graph in its own way, and only if TensorRT takes all of it.
            builder =
                builder.with_config_entry("session.disable_cpu_ep_fallback", "1").map_err(option_refused)?;
        } else {
            builder = builder.with_optimized_model_path(&self.engine).map_err(option_refused)?;
            if let Some(name) = &self.weights {
                let key = "session.optimized_model_external_initializers_file_name";
                builder = builder.with_config_entry(key, name).map_err(option_refused)?;
            }
        }
        // Loading the model is what writes the engine.
        builder
            .commit_from_file(&self.model)
            .map_err(|error| OnnxRuntimeError::CannotLoad { cause: error.to_string() })?;
        Ok(())
    }
}

impl Optimize {
    /// Has TensorRT compile for the given shapes, and save the result inside the engine's file.
    fn saving_engine(&self, tensorrt: ep::TensorRT) -> ep::TensorRT {
        let tensorrt = tensorrt
            .with_dump_ep_context_model(true)
            .with_ep_context_embed_mode(1)
            .with_ep_context_file_path(self.engine.display());
        let [smallest, largest] = &self.shapes;
        if largest.is_empty() {
            return tensorrt;
        }
        tensorrt
            .with_profile_min_shapes(smallest)
            .with_profile_opt_shapes(largest)
            .with_profile_max_shapes(largest)
    }
}

/// The task of running a model, exactly as it is saved, on the tensors of one file.
#[derive(Serialize, Deserialize)]
pub struct Inference {
    pub settings: OnnxSettings,
    pub model: PathBuf,
    /// The file of input tensors.
    pub probes: PathBuf,
    /// The file to which the output tensors are written.
    pub results: PathBuf,
}

/// How many nodes of a model each provider ran, by the runtime's name for the provider.
type NodesByProvider = BTreeMap<String, u64>;

impl Task for Inference {
    const NAME: &str = "infer";
    /// What the loaded model declares, and where it ran.
    type Answer = (Signature, NodesByProvider);

    fn perform(self, _: WorkerStreams<'_>) -> Result<Self::Answer> {
        let builder = self.settings.plain_session()?;
        let mut builder =
            builder.with_profiling(self.results.with_extension("profile")).map_err(option_refused)?;
        let mut session = builder.commit_from_file(&self.model).map_err(cannot_run)?;
        let signature = Signature {
            inputs: values::ports(session.inputs())?,
            outputs: values::ports(session.outputs())?,
        };
        self.run_probes(&mut session)?;

        let profile = session.end_profiling().map_err(cannot_run)?;
        let nodes = count_nodes(&profile)?;
        let provider = self.settings.provider;
        if provider != Provider::Cpu && !nodes.contains_key(&provider.to_string()) {
            return Err(OnnxRuntimeError::FellBack { provider }.into());
        }
        Ok((signature, nodes))
    }
}

impl Inference {
    fn run_probes(&self, session: &mut Session) -> Result<()> {
        let probes = TensorFile::read_all(&self.probes)?;
        let mut inputs = Vec::new();
        for (name, tensor) in probes.iter() {
            inputs.push((name, values::to_runtime(tensor, session).map_err(cannot_run)?));
        }
        let mut results = TensorFile::default();
        for (name, value) in session.run(inputs).map_err(cannot_run)? {
            results.insert(name, values::from_runtime(name, value)?);
        }
        results.write(&self.results)?;
        Ok(())
    }
}

/// Reads the profile that the runtime has written to the file at `path`.
fn count_nodes(path: &str) -> Result<NodesByProvider> {
    let text = fs::read(path).doing("read", path)?;
    let events: Vec<serde_json::Value> = serde_json::from_slice(&text).doing("read", path)?;
    let mut nodes = NodesByProvider::new();
    for event in &events {
        if let Some(provider) = event["args"]["provider"].as_str() {
            *nodes.entry(provider.to_owned()).or_default() += 1;
        }
    }
    Ok(nodes)
}

fn option_refused(error: impl Display) -> OnnxRuntimeError {
    OnnxRuntimeError::OptionRefused { cause: error.to_string() }
}

fn cannot_run(error: ort::Error) -> OnnxRuntimeError {
    OnnxRuntimeError::CannotRun { cause: error.to_string() }
}

//! What workers do with ONNX Runtime.
//!
//! Invariant: a provider that is asked for is the one that runs. Registering it must succeed, and the
//! runtime's own profile must show it at work, because it can fall back to the CPU without a word.

use std::{collections::BTreeMap, fmt, fs, path::PathBuf};

use ort::{
    ep::{self, cuda::ConvAlgorithmSearch},
    logging::LogLevel,
    session::{
        Session,
        builder::{GraphOptimizationLevel, SessionBuilder},
    },
    value::{DynTensor, DynValue, Outlet, TensorElementType},
};
use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use super::library::GET_RUNTIME;
use crate::{
    base::error::{Doing as _, Error, Result},
    formats::{
        onnx::DTYPES,
        signature::{Port, Signature},
        tensors::{Tensor, TensorFile},
    },
    host::runners::worker::Task,
};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Provider {
    Cpu,
    Cuda,
    TensorRt,
}

impl Provider {
    /// As settings and recipes spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
            Self::TensorRt => "tensorrt",
        }
    }
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cpu => "CPUExecutionProvider",
            Self::Cuda => "CUDAExecutionProvider",
            Self::TensorRt => "TensorrtExecutionProvider",
        })
    }
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Optimization {
    None,
    Basic,
    #[default]
    Extended,
    /// Also lays tensors out for this very processor. The bytes may then differ from build to build.
    All,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    #[default]
    Fp32,
    Tf32,
    Fp16,
    Bf16,
    Int8,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Settings {
    pub library: PathBuf,
    pub provider: Provider,
    pub gpu: u32,
    pub precision: Precision,
    pub threads: usize,
}

/// Writes an optimised ONNX file. With TensorRT, that holds the compiled engine in one node.
#[derive(Serialize, Deserialize)]
pub struct Optimize {
    pub settings: Settings,
    pub model: PathBuf,
    pub engine: PathBuf,
    pub optimization: Optimization,
    /// The name of a file beside the engine, for weights that may not fit into it.
    pub weights: Option<String>,
    /// The smallest and the largest input shapes, as TensorRT spells them.
    pub shapes: [String; 2],
}

/// Runs a model, exactly as it is saved, on the tensors of one file, and writes the outputs to another.
#[derive(Serialize, Deserialize)]
pub struct Inference {
    pub settings: Settings,
    pub model: PathBuf,
    pub probes: PathBuf,
    pub results: PathBuf,
}

/// What a loaded model declares, and how many of its nodes each provider ran.
pub type Signatures = (Signature, BTreeMap<String, u64>);

/// Only loads the library, to see that it works.
#[derive(Serialize, Deserialize)]
pub struct Load {
    pub library: PathBuf,
}

impl Task for Load {
    const NAME: &str = "load";
    type Answer = ();

    fn perform(self) -> Result<()> {
        let settings = Settings {
            library: self.library,
            provider: Provider::Cpu,
            gpu: 0,
            precision: Precision::Fp32,
            threads: 1,
        };
        settings.builder(GraphOptimizationLevel::Disable, |tensorrt| tensorrt).map(drop)
    }
}

impl Task for Optimize {
    const NAME: &str = "optimize";
    type Answer = ();

    fn perform(self) -> Result<()> {
        let Self { settings, engine, shapes: [least, most], .. } = &self;
        let level = match self.optimization {
            Optimization::None => GraphOptimizationLevel::Disable,
            Optimization::Basic => GraphOptimizationLevel::Level1,
            Optimization::Extended => GraphOptimizationLevel::Level2,
            Optimization::All => GraphOptimizationLevel::All,
        };
        let mut builder = settings.builder(level, |tensorrt| {
            let saved = tensorrt
                .with_dump_ep_context_model(true)
                .with_ep_context_embed_mode(1)
                .with_ep_context_file_path(engine.display());
            match most.is_empty() {
                true => saved,
                false => saved
                    .with_profile_min_shapes(least)
                    .with_profile_opt_shapes(most)
                    .with_profile_max_shapes(most),
            }
        })?;
        // The runtime saves a compiled graph in its own way, and only if TensorRT takes all of it.
        if settings.provider == Provider::TensorRt {
            builder = builder
                .with_config_entry("session.disable_cpu_ep_fallback", "1")
                .map_err(Error::unavailable)?;
        } else {
            builder = builder.with_optimized_model_path(engine).map_err(Error::unavailable)?;
            if let Some(name) = &self.weights {
                let key = "session.optimized_model_external_initializers_file_name";
                builder = builder.with_config_entry(key, name).map_err(Error::unavailable)?;
            }
        }
        builder.commit_from_file(&self.model).map(drop).map_err(|error| {
            Error::bad_input(format!("ONNX Runtime cannot load it: {error}"))
                .old_hint("check it with `onnx.checker`, or use a later runtime")
        })
    }
}

impl Task for Inference {
    const NAME: &str = "infer";
    type Answer = Signatures;

    fn perform(self) -> Result<Signatures> {
        let failed = |error: ort::Error| {
            Error::failed(format!("ONNX Runtime cannot run it: {}", error.to_string().trim()))
        };
        let builder = self.settings.builder(GraphOptimizationLevel::Disable, |tensorrt| tensorrt)?;
        let mut builder =
            builder.with_profiling(self.results.with_extension("profile")).map_err(Error::unavailable)?;
        let mut session = builder.commit_from_file(&self.model).map_err(failed)?;
        let ports = |outlets: &[Outlet]| outlets.iter().map(port).collect::<Result<Vec<_>>>();
        let signature = Signature { inputs: ports(session.inputs())?, outputs: ports(session.outputs())? };

        let probes = TensorFile::read_all(&self.probes)?;
        let inputs = probes.iter().map(|(name, tensor)| Ok((name, to_runtime(tensor, &session)?)));
        let inputs = inputs.collect::<ort::Result<Vec<_>>>().map_err(failed)?;
        let mut results = TensorFile::default();
        for (name, value) in session.run(inputs).map_err(failed)? {
            results.insert(name, from_runtime(name, value)?);
        }
        results.write(&self.results)?;

        let providers = providers(&session.end_profiling().map_err(failed)?)?;
        let wanted = self.settings.provider.to_string();
        if self.settings.provider != Provider::Cpu && !providers.contains_key(&wanted) {
            return Err(Error::unavailable(format!("{wanted} ran no node of the model: the runtime fell back to another"))
                .old_hint("its log above says why; CUDA, cuDNN and TensorRT must have the versions that it was built for"));
        }
        Ok((signature, providers))
    }
}

impl Settings {
    fn builder(
        &self,
        level: GraphOptimizationLevel,
        tune: impl FnOnce(ep::TensorRT) -> ep::TensorRT,
    ) -> Result<SessionBuilder> {
        let unusable = |error: &dyn fmt::Display| {
            Error::unavailable(format!("ONNX Runtime is not usable: {error}")).old_hint(GET_RUNTIME)
        };
        let environment =
            ort::init_from(&self.library).map_err(|error| unusable(&error))?.with_telemetry(false).build();
        let environment = environment.map_err(|error| unusable(&error))?;
        environment.set_log_level(LogLevel::Error);

        let gpu = self.gpu.cast_signed();
        // By default, CUDA rounds to TF32 and picks convolutions by timing them.
        let cuda = ep::CUDA::default()
            .with_device_id(gpu)
            .with_tf32(self.precision == Precision::Tf32)
            .with_conv_algorithm_search(ConvAlgorithmSearch::Heuristic);
        let tensorrt =
            ep::TensorRT::default().with_device_id(gpu).with_fp16(self.precision == Precision::Fp16);
        let tensorrt = match self.precision {
            Precision::Bf16 => tensorrt.with_bf16(true),
            Precision::Int8 => tensorrt.with_int8(true),
            _ => tensorrt,
        };
        let providers = match self.provider {
            Provider::Cpu => Vec::new(),
            Provider::Cuda => vec![cuda.build().error_on_failure()],
            Provider::TensorRt => vec![tune(tensorrt).build().error_on_failure()],
        };
        let builder = Session::builder(&environment).map_err(|error| unusable(&error))?;
        let builder = builder.with_optimization_level(level).map_err(|error| unusable(&error))?;
        let builder = builder.with_intra_threads(self.threads);
        builder.map_err(|error| unusable(&error))?.with_execution_providers(providers).map_err(|error| {
            Error::unavailable(format!("this ONNX Runtime cannot use {}: {}", self.provider, error.to_string().trim()))
                .old_hint("install onnxruntime-gpu in place of onnxruntime, with the CUDA, cuDNN and TensorRT that it needs")
        })
    }
}

/// In the order of [`DTYPES`].
const ELEMENTS: [TensorElementType; 13] = {
    use TensorElementType::*;
    [Float32, Uint8, Int8, Uint16, Int16, Int32, Int64, Bool, Float16, Float64, Uint32, Uint64, Bfloat16]
};

fn dtype(name: &str, element: Option<TensorElementType>) -> Result<Dtype> {
    let position = ELEMENTS.iter().position(|&known| Some(known) == element);
    position
        .map(|position| DTYPES[position].1)
        .ok_or_else(|| Error::failed(format!("{name} is not a tensor of numbers")))
}

fn port(outlet: &Outlet) -> Result<Port> {
    let dims = outlet.dtype().tensor_shape().map(|shape| shape.to_vec()).unwrap_or_default();
    Ok(Port {
        name: outlet.name().to_owned(),
        dtype: dtype(outlet.name(), outlet.dtype().tensor_type())?,
        dims,
    })
}

#[expect(unsafe_code, reason = "ort has safe access only for element types that are known when compiling")]
fn to_runtime(tensor: &Tensor, session: &Session) -> ort::Result<DynTensor> {
    let position = DTYPES.iter().position(|(_, dtype)| *dtype == tensor.dtype());
    let element = ELEMENTS[position.ok_or_else(|| ort::Error::new("a probe has a type that ONNX lacks"))?];
    let mut value = DynTensor::new(session.allocator(), element, tensor.shape().to_vec())?;
    if !tensor.bytes().is_empty() {
        // SAFETY: the new tensor is in host memory, and has this one's type and shape, so its length.
        unsafe { value.data_ptr_mut().cast::<u8>().copy_from(tensor.bytes().as_ptr(), tensor.bytes().len()) };
    }
    Ok(value)
}

#[expect(unsafe_code, reason = "ort has safe access only for element types that are known when compiling")]
fn from_runtime(name: &str, value: DynValue) -> Result<Tensor> {
    let dtype = dtype(name, value.dtype().tensor_type())?;
    let value: DynTensor = value.downcast().map_err(Error::failed)?;
    let shape: Vec<_> = value.shape().iter().map(|&length| length as usize).collect();
    let bytes = match shape.iter().product::<usize>() * dtype.bitsize() / 8 {
        0 => &[],
        // SAFETY: `run` gives its outputs in host memory, densely, and `value` outlives the slice.
        length => unsafe { std::slice::from_raw_parts(value.data_ptr().cast::<u8>(), length) },
    };
    Tensor::from_bytes(dtype, &shape, bytes.to_vec())
}

fn providers(profile: &str) -> Result<BTreeMap<String, u64>> {
    let events: Vec<serde_json::Value> =
        serde_json::from_slice(&fs::read(profile).doing("read", profile)?).doing("read", profile)?;
    let mut counts = BTreeMap::new();
    for provider in events.iter().filter_map(|event| event["args"]["provider"].as_str()) {
        *counts.entry(provider.to_owned()).or_default() += 1;
    }
    Ok(counts)
}

//! The choices that decide how ONNX Runtime builds and runs a model.

use std::{fmt, path::PathBuf};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Provider {
    Cpu,
    Cuda,
    TensorRt,
}

impl Provider {
    /// Returns the name that settings and recipes use. `Display` gives the runtime's own name.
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

/// What every session of the runtime needs to know.
#[derive(Clone, Serialize, Deserialize)]
pub struct OnnxSettings {
    /// The runtime's shared library.
    pub library: PathBuf,
    pub provider: Provider,
    /// The N of `cuda:N`. The CPU's provider ignores it.
    pub gpu: u32,
    pub precision: Precision,
    pub threads: usize,
}

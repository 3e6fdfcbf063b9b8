//! The keys of an `engine` stage.

use std::{collections::BTreeMap, num::NonZeroU32};

use ledger_schema::body::Gpus;
use serde::{Deserialize, Serialize};

use super::{checks::Tolerance, triton};
use crate::{
    base::settings::Invalid,
    host::{
        environment::gpu::Device,
        onnx::{Optimization, Precision, Provider},
    },
    kinds::parse_pin,
    stage::command_line::CommandLine,
};

/// Builds an inference engine from an ONNX model, checks it, and reuses it where it can.
#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Engine {
    /// The ONNX file.
    pub(super) model: String,
    /// A pin for the ONNX file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) sha256: Option<String>,
    /// What builds the engine.
    #[serde(default)]
    pub(super) backend: Backend,
    /// Where ONNX Runtime runs it.
    #[serde(skip_serializing_if = "Option::is_none")]
    provider: Option<Provider>,
    /// How far ONNX Runtime rewrites the graph.
    #[serde(alias = "optimisation", skip_serializing_if = "Option::is_none")]
    pub(super) optimization: Option<Optimization>,
    /// What the build may round to.
    #[serde(default)]
    pub(super) precision: Precision,
    /// A file that pins TensorRT's choices.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) timing_cache: Option<String>,
    /// The program's name in the image.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) trtexec: Option<String>,
    /// More flags for trtexec.
    #[serde(
        default,
        deserialize_with = "crate::base::settings::one_or_more",
        skip_serializing_if = "Vec::is_empty"
    )]
    #[schemars(with = "crate::base::settings::Texts")]
    pub(super) args: Vec<String>,

    /// The largest batch, at which it is checked.
    #[serde(default = "one")]
    pub(super) batch: NonZeroU32,
    /// False keeps Triton from batching a model whose first axes are not all the batch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) batching: Option<bool>,
    /// The shape of each input, as in { image = [3, 224, 224] }.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) shapes: BTreeMap<String, Vec<usize>>,
    /// The smallest shapes that it must take.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) min_shapes: BTreeMap<String, Vec<usize>>,
    /// How many copies Triton runs.
    #[serde(default = "one")]
    pub(super) instances: NonZeroU32,
    /// The model's name for Triton. By default, that of `out`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) name: Option<String>,

    /// A safetensors file with inputs for the checks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) probes: Option<String>,
    /// For the inputs that `probes` lacks.
    #[serde(default)]
    pub(super) seed: u32,
    /// The lowest and highest seeded value of each input.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) ranges: BTreeMap<String, [f64; 2]>,
    /// The relative tolerance of the contract check.
    #[serde(skip_serializing_if = "Option::is_none")]
    rtol: Option<f64>,
    /// The absolute tolerance of the contract check.
    #[serde(skip_serializing_if = "Option::is_none")]
    atol: Option<f64>,
    /// A command to run in the image instead of the contract check.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) contract_check: Option<CommandLine>,
    /// A command to run in the image instead of the smoke run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) smoke_check: Option<CommandLine>,

    /// An engine that was built elsewhere, with its digest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) reuse_from: Option<Adoption>,
}

fn one() -> NonZeroU32 {
    NonZeroU32::MIN
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    #[default]
    OnnxRuntime,
    Trtexec,
}

impl Backend {
    pub fn name(self) -> &'static str {
        match self {
            Self::OnnxRuntime => "onnxruntime",
            Self::Trtexec => "trtexec",
        }
    }

    /// The name that Triton looks for.
    pub fn file(self) -> &'static str {
        match self {
            Self::OnnxRuntime => "model.onnx",
            Self::Trtexec => "model.plan",
        }
    }
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields, expecting = r#"{ path = "…", sha256 = "…" }"#)]
pub struct Adoption {
    pub path: String,
    pub sha256: String,
}

impl Engine {
    /// The provider that the settings, a request for GPUs or `--device` ask for.
    pub(super) fn asked_provider(&self, gpus: Option<&Gpus>, device: Option<Device>) -> Option<Provider> {
        let by_backend = (self.backend == Backend::Trtexec).then_some(Provider::TensorRt);
        let by_gpus = gpus.map(|gpus| if *gpus == Gpus::Count(0) { Provider::Cpu } else { Provider::Cuda });
        let by_device =
            device.map(|device| if device == Device::Cpu { Provider::Cpu } else { Provider::Cuda });
        by_backend.or(self.provider).or(by_gpus).or(by_device)
    }

    pub(super) fn tolerance(&self) -> Tolerance {
        let (rtol, atol) = match self.precision {
            Precision::Fp32 => (1e-3, 1e-4),
            Precision::Tf32 | Precision::Fp16 => (1e-2, 1e-2),
            Precision::Bf16 | Precision::Int8 => (5e-2, 5e-2),
        };
        Tolerance { rtol: self.rtol.unwrap_or(rtol), atol: self.atol.unwrap_or(atol) }
    }

    pub(super) fn check_settings(&self) -> Result<(), Invalid> {
        parse_pin(self.sha256.as_deref())
            .map_err(|error| Invalid { key: "sha256", message: error.message })?;
        let pin = self.reuse_from.as_ref().map(|adoption| adoption.sha256.as_str());
        parse_pin(pin).map_err(|error| Invalid { key: "reuse_from", message: error.message })?;
        self.name.as_deref().map_or(Ok(()), triton::check_name)?;

        let provider = self.asked_provider(None, None).unwrap_or(Provider::Cpu);
        let others = match self.backend {
            Backend::Trtexec => {
                vec![("provider", self.provider.is_some()), ("optimization", self.optimization.is_some())]
            }
            Backend::OnnxRuntime => vec![
                ("timing_cache", self.timing_cache.is_some()),
                ("trtexec", self.trtexec.is_some()),
                ("args", !self.args.is_empty()),
            ],
        };
        for (key, is_set) in others {
            Invalid::unless(
                !is_set,
                key,
                format_args!("the backend {} has no `{key}`", self.backend.name()),
            )?;
        }
        let has_precision = match self.precision {
            Precision::Fp32 => true,
            Precision::Tf32 => provider != Provider::Cpu,
            _ => provider == Provider::TensorRt,
        };
        Invalid::unless(
            has_precision,
            "precision",
            format_args!(
                "{provider} cannot convert a model to this precision, as TensorRT can; a model that has it already needs no `precision`"
            ),
        )?;
        for (key, limit) in [("rtol", self.rtol), ("atol", self.atol)] {
            Invalid::unless(
                limit.is_none_or(|limit| limit.is_finite() && limit >= 0.0),
                key,
                format_args!("`{key}` must be 0 or more"),
            )?;
        }
        let is_range = |[low, high]: &[f64; 2]| low.is_finite() && high.is_finite() && low <= high;
        Invalid::unless(
            self.ranges.values().all(is_range),
            "ranges",
            "each of `ranges` must be [lowest, highest]",
        )?;
        for (key, check) in [("contract_check", &self.contract_check), ("smoke_check", &self.smoke_check)] {
            Invalid::unless(!check.as_ref().is_some_and(CommandLine::is_empty), key, "the command is empty")?;
        }
        Ok(())
    }
}

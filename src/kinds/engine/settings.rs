//! The keys of an `engine` stage, and the checks that they make sense together.

use std::{collections::BTreeMap, num::NonZeroU32};

use serde::{Deserialize, Serialize};

use super::{tolerance::ProbeTolerance, triton};
use crate::{
    base::settings::Invalid,
    host::onnx::{Optimization, Precision, Provider},
    kinds::{check_pin_spelling, invalid},
    stage::command_line::CommandLine,
};

/// Builds an inference engine from an ONNX model, checks it, and reuses it where it can.
#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Engine")]
pub struct EngineKind {
    /// The ONNX file.
    pub(super) model: String,
    /// A pin for the ONNX file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) sha256: Option<String>,
    /// What builds the engine.
    #[serde(default)]
    pub(super) backend: EngineBackend,
    /// Where ONNX Runtime runs it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) provider: Option<Provider>,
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
#[schemars(rename = "Backend")]
pub enum EngineBackend {
    #[default]
    OnnxRuntime,
    Trtexec,
}

impl EngineBackend {
    pub fn name(self) -> &'static str {
        match self {
            Self::OnnxRuntime => "onnxruntime",
            Self::Trtexec => "trtexec",
        }
    }

    /// Returns the name under which Triton looks for the engine's main file.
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

impl EngineKind {
    /// Returns the user's tolerance, or else one that suits the precision.
    pub(super) fn tolerance(&self) -> ProbeTolerance {
        let default = match self.precision {
            Precision::Fp32 => ProbeTolerance { rtol: 1e-3, atol: 1e-4 },
            Precision::Tf32 | Precision::Fp16 => ProbeTolerance { rtol: 1e-2, atol: 1e-2 },
            Precision::Bf16 | Precision::Int8 => ProbeTolerance { rtol: 5e-2, atol: 5e-2 },
        };
        ProbeTolerance { rtol: self.rtol.unwrap_or(default.rtol), atol: self.atol.unwrap_or(default.atol) }
    }

    pub(super) fn check_settings(&self) -> Result<(), Invalid> {
        check_pin_spelling("sha256", self.sha256.as_deref())?;
        if let Some(adoption) = &self.reuse_from {
            check_pin_spelling("reuse_from", Some(&adoption.sha256))?;
        }
        if let Some(name) = &self.name {
            triton::check_name(name)?;
        }
        self.check_keys_suit_backend()?;
        self.check_precision()?;

        for (key, limit) in [("rtol", self.rtol), ("atol", self.atol)] {
            if limit.is_some_and(|limit| !limit.is_finite() || limit < 0.0) {
                return Err(invalid(key, format!("`{key}` must be 0 or more")));
            }
        }
        for [low, high] in self.ranges.values() {
            if !low.is_finite() || !high.is_finite() || low > high {
                return Err(invalid("ranges", "each of `ranges` must be [lowest, highest]"));
            }
        }
        for (key, command) in [("contract_check", &self.contract_check), ("smoke_check", &self.smoke_check)] {
            if command.as_ref().is_some_and(CommandLine::is_empty) {
                return Err(invalid(key, "the command is empty"));
            }
        }
        Ok(())
    }

    fn check_keys_suit_backend(&self) -> Result<(), Invalid> {
        let foreign_key = match self.backend {
            EngineBackend::Trtexec if self.provider.is_some() => "provider",
            EngineBackend::Trtexec if self.optimization.is_some() => "optimization",
            EngineBackend::OnnxRuntime if self.timing_cache.is_some() => "timing_cache",
            EngineBackend::OnnxRuntime if self.trtexec.is_some() => "trtexec",
            EngineBackend::OnnxRuntime if !self.args.is_empty() => "args",
            _ => return Ok(()),
        };
        Err(invalid(foreign_key, format!("the backend {} has no `{foreign_key}`", self.backend.name())))
    }

    fn check_precision(&self) -> Result<(), Invalid> {
        let provider = self.fixed_provider().unwrap_or(Provider::Cpu);
        let can_convert = match self.precision {
            Precision::Fp32 => true,
            Precision::Tf32 => provider != Provider::Cpu,
            Precision::Fp16 | Precision::Bf16 | Precision::Int8 => provider == Provider::TensorRt,
        };
        if !can_convert {
            let message = format!(
                "{provider} cannot convert a model to this precision, as TensorRT can; a model that has it already needs no `precision`"
            );
            return Err(invalid("precision", message));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl EngineKind {
        /// Returns the settings that have a model and these lines of TOML.
        pub(in crate::kinds::engine) fn with(lines: &str) -> Self {
            toml::from_str(&format!("model = 'm.onnx'\n{lines}")).unwrap()
        }
    }

    fn refused_key(lines: &str) -> Option<&'static str> {
        EngineKind::with(lines).check_settings().err().map(|invalid| invalid.key)
    }

    #[test]
    fn a_key_of_the_other_backend_is_refused() {
        assert_eq!(refused_key("args = '--best'"), Some("args"));
        assert_eq!(refused_key("backend = 'trtexec'\nargs = '--best'"), None);
        assert_eq!(refused_key("backend = 'trtexec'\nprovider = 'cuda'"), Some("provider"));
    }

    #[test]
    fn only_tensorrt_converts_to_half_precision() {
        assert_eq!(refused_key("precision = 'fp16'\nprovider = 'cuda'"), Some("precision"));
        assert_eq!(refused_key("precision = 'fp16'\nprovider = 'tensorrt'"), None);
    }

    #[test]
    fn limits_are_finite_and_in_order() {
        assert_eq!(refused_key("rtol = nan"), Some("rtol"));
        assert_eq!(refused_key("atol = -1"), Some("atol"));
        assert_eq!(refused_key("ranges = { x = [1, 0] }"), Some("ranges"));
    }
}

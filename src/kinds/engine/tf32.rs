//! Keeps ONNX Runtime's TensorRT provider from rounding an `fp32` engine to TF32.
//!
//! That provider has no option for it. TensorRT heeds only a variable, which must have the same value when an engine
//! is built and whenever it is run.

use std::collections::BTreeMap;

use ledger_schema::body::Recipe;

use super::{BuildEngineError, EngineKind, settings::EngineBackend};
use crate::host::onnx::{Precision, Provider};

pub const VARIABLE: &str = "NVIDIA_TF32_OVERRIDE";
pub const OFF: &str = "0";
/// What there is to say of an engine for which [`was_left_on`] holds.
pub const LEFT_ON: &str = "its engine was built with TF32 allowed, although its precision is fp32";

/// Says whether stagelog must set the variable. `declared` are the stage's own variables, which may have done so.
pub fn must_be_turned_off(
    settings: &EngineKind,
    provider: Provider,
    declared: &BTreeMap<String, Option<String>>,
) -> Result<bool, BuildEngineError> {
    let is_fp32_on_provider = settings.backend == EngineBackend::OnnxRuntime
        && provider == Provider::TensorRt
        && settings.precision == Precision::Fp32;
    if !is_fp32_on_provider {
        return Ok(false);
    }
    match declared.get(VARIABLE) {
        None => Ok(true),
        Some(Some(value)) if value == OFF => Ok(false),
        Some(_) => Err(BuildEngineError::EnvAllowsTf32),
    }
}

/// Says whether a recorded engine claims `fp32`, and was built with nothing to turn TF32 off.
pub fn was_left_on(recipe: &Recipe) -> bool {
    let options = &recipe.options;
    let is_fp32_on_provider = recipe.backend == EngineBackend::OnnxRuntime.name()
        && recipe.provider == Provider::TensorRt.name()
        && options["precision"] == "fp32";
    let was_turned_off = options["no_tf32"] == true || options["variables"][VARIABLE] == OFF;
    is_fp32_on_provider && !was_turned_off
}

#[cfg(test)]
mod tests {
    use ledger_schema::{Digest, body::DeviceClass};
    use serde_json::{Value, json};

    use super::*;

    fn recipe(provider: &str, options: Value) -> Recipe {
        let recipe = Recipe::builder().model(Digest::of("model")).backend("onnxruntime").provider(provider);
        recipe.options(options).device(DeviceClass::builder().name("card").build()).build()
    }

    #[test]
    fn only_an_fp32_engine_of_tensorrt_with_nothing_against_tf32_is_wrong() {
        assert!(was_left_on(&recipe("tensorrt", json!({"precision": "fp32"}))));
        assert!(!was_left_on(&recipe("cuda", json!({"precision": "fp32"}))));
        for options in [
            json!({"precision": "tf32"}),
            json!({"precision": "fp32", "no_tf32": true}),
            json!({"precision": "fp32", "variables": {"NVIDIA_TF32_OVERRIDE": "0"}}),
        ] {
            assert!(!was_left_on(&recipe("tensorrt", options)));
        }
    }
}

//! All that decides what engine a build gives. Whatever is missing here would be reused wrongly.

use std::collections::BTreeMap;

use ledger_schema::{
    Digest,
    body::{DeviceClass, Gpus, Recipe},
};
use serde::Serialize;

use super::{EngineKind, builder::EngineBuilder, settings::EngineBackend, trtexec};
use crate::{
    base::error::Result,
    formats::tensors::TensorFile,
    host::{
        environment::{
            self,
            gpu::{self, Visible},
        },
        onnx::{Optimization, Precision, Provider},
    },
    kinds::parse_pin,
    stage::{Context, Kind as _},
};

/// The `options` of a recipe. They are compared with recorded ones, so their JSON can never change.
#[derive(Serialize)]
struct RecipeOptions<'a> {
    precision: Precision,
    /// stagelog has turned TF32 off. This sets the recipe apart from that of an engine which was built without that.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    no_tf32: bool,
    batched: bool,
    min_shapes: BTreeMap<&'a str, &'a [usize]>,
    shapes: BTreeMap<&'a str, &'a [usize]>,
    /// The pin of the engine that `reuse_from` adopts.
    #[serde(skip_serializing_if = "Option::is_none")]
    adopted: Option<Digest>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    variables: BTreeMap<String, Option<String>>,
    #[serde(flatten)]
    backend: BackendOptions,
}

#[derive(Serialize)]
#[serde(untagged)]
enum BackendOptions {
    OnnxRuntime {
        optimization: Optimization,
    },
    Trtexec {
        command: Vec<String>,
        /// With no cache, this is null and not absent.
        timing_cache: Option<Digest>,
        /// The digests of the files that the stage's `in` declares, if the command may read them.
        #[serde(skip_serializing_if = "Option::is_none")]
        inputs: Option<Vec<Digest>>,
    },
}

/// Returns the recipe of the engine that `builder` would build.
pub fn of(builder: &EngineBuilder<'_>, context: &Context<'_>) -> Result<Recipe> {
    let EngineBuilder { settings, provider, .. } = *builder;
    let options = serde_json::to_value(options(builder, context)?).expect("the options are plain JSON");

    // What builds the engine is a library on this host for one backend, and an image for the other.
    let mut toolchain = BTreeMap::new();
    let mut image = None;
    match settings.backend {
        EngineBackend::OnnxRuntime => toolchain = builder.library().toolchain(provider)?,
        EngineBackend::Trtexec => image = Some(context.image()?.id),
    }

    let model = digest_of_input(&settings.model, context)?;
    let mut weights = BTreeMap::new();
    for name in &builder.model.weights {
        weights.insert(name.clone(), digest_of_input(&settings.beside_model(name), context)?);
    }
    let gpu = if provider == Provider::Cpu { None } else { builder.gpus.first() };
    let device = match gpu {
        Some(gpu) => gpu_class(gpu),
        None => cpu_class(settings),
    };

    let recipe = Recipe::builder()
        .model(model)
        .weights(weights)
        .backend(settings.backend.name())
        .provider(provider.name())
        .options(options)
        .toolchain(toolchain)
        .maybe_image(image)
        .device(device);
    Ok(recipe.build())
}

/// Says whether this host would build the engine for another class of device than `recipe` has.
pub fn is_for_another_device(settings: &EngineKind, recipe: &Recipe, asked_gpus: Option<&Gpus>) -> bool {
    if recipe.provider == Provider::Cpu.name() || asked_gpus == Some(&Gpus::Count(0)) {
        return cpu_class(settings) != recipe.device;
    }
    let classes: Vec<DeviceClass> = gpu::visible().iter().map(gpu_class).collect();
    // A host with no GPU can look at a GPU's engine, but has no reason to replace it.
    !classes.is_empty() && !classes.contains(&recipe.device)
}

fn options<'a>(builder: &EngineBuilder<'a>, context: &Context<'_>) -> Result<RecipeOptions<'a>> {
    let EngineBuilder { settings, probes, .. } = *builder;
    let adopted = match &settings.reuse_from {
        Some(adoption) => Some(parse_pin(&adoption.sha256)?),
        None => None,
    };
    let backend = match settings.backend {
        EngineBackend::OnnxRuntime => {
            BackendOptions::OnnxRuntime { optimization: settings.optimization.unwrap_or_default() }
        }
        EngineBackend::Trtexec => trtexec_options(settings, context)?,
    };
    Ok(RecipeOptions {
        precision: settings.precision,
        no_tf32: builder.turns_tf32_off,
        batched: probes.is_batched,
        min_shapes: shapes_of(&probes.smallest),
        shapes: shapes_of(&probes.largest),
        adopted,
        variables: context.spec().variables.clone(),
        backend,
    })
}

fn trtexec_options(settings: &EngineKind, context: &Context<'_>) -> Result<BackendOptions> {
    let mut command = vec![trtexec::program(settings).to_owned()];
    command.extend_from_slice(&settings.args);
    let timing_cache = match &settings.timing_cache {
        Some(path) => Some(digest_of_input(path, context)?),
        None => None,
    };

    // A flag or a wrapper may name a plugin or a calibration table. With neither, other inputs are for the checks.
    let mut inputs = None;
    if settings.trtexec.is_some() || !settings.args.is_empty() {
        let mut digests = Vec::new();
        for position in settings.declaration().inputs.len()..context.spec().inputs.len() {
            digests.push(context.input(position)?.scan.artifact.digest);
        }
        inputs = Some(digests);
    }
    Ok(BackendOptions::Trtexec { command, timing_cache, inputs })
}

fn shapes_of(tensors: &TensorFile) -> BTreeMap<&str, &[usize]> {
    tensors.iter().map(|(name, tensor)| (name, tensor.shape())).collect()
}

fn digest_of_input(path: &str, context: &Context<'_>) -> Result<Digest> {
    Ok(context.input_at(path)?.scan.artifact.digest)
}

fn cpu_class(settings: &EngineKind) -> DeviceClass {
    let cpu = environment::cpu();
    // Only the highest optimisation fits the graph to the processor's instructions.
    let features = if settings.optimization == Some(Optimization::All) { Some(cpu.features) } else { None };
    DeviceClass::builder().name(cpu.architecture).maybe_features(features).build()
}

fn gpu_class(gpu: &Visible) -> DeviceClass {
    DeviceClass::builder()
        .name(&gpu.card.name)
        .maybe_compute_capability(gpu.card.compute_capability.clone())
        .maybe_mig_instance(gpu.mig_instance())
        .build()
}

#[cfg(test)]
mod tests {
    use ledger_schema::canonical;

    use super::*;

    fn fewest_options(backend: BackendOptions) -> RecipeOptions<'static> {
        RecipeOptions {
            precision: Precision::Fp32,
            no_tf32: false,
            batched: true,
            min_shapes: BTreeMap::from([("x", [1, 3].as_slice())]),
            shapes: BTreeMap::from([("x", [8, 3].as_slice())]),
            adopted: None,
            variables: BTreeMap::new(),
            backend,
        }
    }

    #[test]
    fn the_bytes_of_options_with_nothing_optional_never_change() {
        let onnx = fewest_options(BackendOptions::OnnxRuntime { optimization: Optimization::Extended });
        assert_eq!(
            canonical::to_string(&onnx),
            r#"{"batched":true,"min_shapes":{"x":[1,3]},"optimization":"extended","precision":"fp32","shapes":{"x":[8,3]}}"#
        );
        let command = vec!["trtexec".to_owned()];
        let trtexec = fewest_options(BackendOptions::Trtexec { command, timing_cache: None, inputs: None });
        assert_eq!(
            canonical::to_string(&trtexec),
            r#"{"batched":true,"command":["trtexec"],"min_shapes":{"x":[1,3]},"precision":"fp32","shapes":{"x":[8,3]},"timing_cache":null}"#
        );
    }

    #[test]
    fn the_bytes_of_options_with_everything_optional_never_change() {
        let digest = Digest::of("file");
        let command = vec!["wrapper".to_owned()];
        let mut options = fewest_options(BackendOptions::Trtexec {
            command,
            timing_cache: Some(digest),
            inputs: Some(Vec::new()),
        });
        options.adopted = Some(digest);
        options.no_tf32 = true;
        options.variables = BTreeMap::from([("UNSET".to_owned(), None)]);
        let promised = serde_json::json!({
            "precision": "fp32", "batched": true, "min_shapes": { "x": [1, 3] }, "shapes": { "x": [8, 3] },
            "no_tf32": true, "adopted": digest, "variables": { "UNSET": null },
            "command": ["wrapper"], "timing_cache": digest, "inputs": [],
        });
        assert_eq!(canonical::to_string(&options), canonical::to_string(&promised));
    }
}

//! All that decides what engine a build gives. Whatever is missing here would be reused wrongly.

use std::collections::BTreeMap;

use ledger_schema::body::{DeviceClass, Recipe};
use serde_json::json;

use super::{Engine, backend::Builder, settings::Backend, trtexec};
use crate::{
    base::error::{Error, Result},
    host::{
        environment,
        environment::gpu::Visible,
        onnx::{Optimization, Provider},
    },
    kinds::parse_pin,
    stage::{Context, Kind as _},
};

pub fn of(builder: &Builder<'_>, context: &Context<'_>) -> Result<Recipe> {
    let Builder { engine, provider, probes, .. } = *builder;
    let digest = |path: &str| Ok::<_, Error>(context.input_at(path)?.scan.artifact.digest);
    let [least, most] = probes
        .extremes()
        .map(|tensors| BTreeMap::from_iter(tensors.iter().map(|(name, tensor)| (name, tensor.shape()))));
    let mut options = json!({ "precision": engine.precision, "batched": probes.is_batched, "min_shapes": least, "shapes": most });
    if let Some(pin) = parse_pin(engine.reuse_from.as_ref().map(|adoption| adoption.sha256.as_str()))? {
        options["adopted"] = json!(pin);
    }
    if !context.spec().variables.is_empty() {
        options["variables"] = json!(context.spec().variables);
    }

    let (toolchain, image) = match engine.backend {
        Backend::OnnxRuntime => {
            options["optimization"] = json!(engine.optimization.unwrap_or_default());
            (builder.library().toolchain(provider)?, None)
        }
        Backend::Trtexec => {
            options["command"] =
                json!([&[trtexec::program(engine).to_owned()], engine.args.as_slice()].concat());
            options["timing_cache"] = json!(engine.timing_cache.as_deref().map(digest).transpose()?);
            // A flag may name a plugin or a calibration table. With none, other inputs are for the checks.
            if engine.trtexec.is_some() || !engine.args.is_empty() {
                let others = (engine.declaration().inputs.len()..context.spec().inputs.len())
                    .map(|position| Ok(context.input(position)?.scan.artifact.digest));
                options["inputs"] = json!(others.collect::<Result<Vec<_>>>()?);
            }
            (BTreeMap::new(), Some(context.image()?.id))
        }
    };
    let weights =
        builder.model.weights.iter().map(|name| Ok((name.clone(), digest(&engine.beside_model(name))?)));
    let recipe = Recipe::builder()
        .model(digest(&engine.model)?)
        .weights(weights.collect::<Result<_>>()?)
        .backend(engine.backend.name())
        .provider(provider.name())
        .options(options)
        .toolchain(toolchain)
        .maybe_image(image)
        .device(device_class(engine, builder.gpus.first().filter(|_| provider != Provider::Cpu)));
    Ok(recipe.build())
}

/// That of a GPU, or with none, of this host's CPU.
pub fn device_class(engine: &Engine, gpu: Option<&Visible>) -> DeviceClass {
    let Some(gpu) = gpu else {
        let cpu = environment::cpu();
        let features = (engine.optimization == Some(Optimization::All)).then_some(cpu.features);
        return DeviceClass::builder().name(cpu.architecture).maybe_features(features).build();
    };
    let class = DeviceClass::builder()
        .name(&gpu.card.name)
        .maybe_compute_capability(gpu.card.compute_capability.clone());
    class.maybe_mig_instance(gpu.mig_instance()).build()
}

//! Finds out which optional parts this host has, by trying each of them.

use std::path::Path;

use super::{
    arithmetic::{Backend, Calculator},
    docker,
    environment::gpu::{self, GpuError},
    onnx::{Library, Load},
    runners::worker,
    slurm,
};
use crate::base::error::Result;

/// Something that only some stages need.
pub struct OptionalPart {
    pub name: &'static str,
    /// The version or the path of the part, or else why it cannot be used.
    pub found: Result<String>,
}

/// Tries every optional part. ONNX Runtime may be installed in the project at `root`.
pub fn optional_parts(root: &Path) -> Vec<OptionalPart> {
    vec![
        OptionalPart { name: "Docker", found: docker_engine() },
        OptionalPart { name: "ONNX Runtime", found: onnx_runtime(root) },
        OptionalPart { name: "libtorch", found: libtorch() },
        OptionalPart { name: "GPU", found: gpus() },
        OptionalPart { name: "Slurm", found: slurm::version() },
    ]
}

fn docker_engine() -> Result<String> {
    let engine = docker::Engine::connect()?;
    Ok(format!("engine {}", engine.version))
}

fn onnx_runtime(root: &Path) -> Result<String> {
    let library = Library::find(Some(root))?;
    // A file with the right name may still fail to load, or crash the process that loads it.
    worker::ask(&Load { library: library.path.clone() }, library.variables())?;
    Ok(library.path.display().to_string())
}

fn libtorch() -> Result<String> {
    let calculator = Calculator::start(Some(Backend::Torch), None)?;
    Ok(calculator.description().library.clone().unwrap_or_default())
}

fn gpus() -> Result<String> {
    let cards = gpu::cards().map_err(|cause| GpuError::CannotList { cause })?;
    if cards.is_empty() {
        return Err(GpuError::NoCards.into());
    }
    Ok(gpu::summary(cards))
}

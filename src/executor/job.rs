//! A stage that is ready to run, and what the user asks of this run of it.

use ledger_schema::{
    StageName, StagePath,
    body::{Gpus, Requirements, Spec},
};

use crate::{
    environment::gpu::{self, Device},
    stages::Stage,
};

pub struct Job {
    pub name: StageName,
    pub spec: Spec,
    pub stage: Box<dyn Stage>,
    pub pipeline: Option<StagePath>,
    /// Inputs that the user did not declare, and that may well be places to write to.
    pub guessed_folders: Vec<StagePath>,
    /// What it writes besides its outputs. See [`Stage::writes`].
    pub writes: Vec<StagePath>,
    pub requirements: Requirements,
    pub umask: Option<u32>,
}

/// Flags that steer a run, and are no part of a stage's identity.
#[derive(Clone, Default)]
pub struct Wishes {
    pub device: Option<Device>,
    /// The stages to run even if they are up to date, and without reusing anything.
    pub forced: Vec<StageName>,
    /// Move a partial candidate, or another's installed version, out of the way.
    pub set_aside: bool,
    /// Pin what a tag that has moved is now.
    pub follow_tags: bool,
}

impl Job {
    pub fn new(name: StageName, spec: Spec, stage: Box<dyn Stage>) -> Self {
        let (pipeline, guessed_folders, writes, requirements, umask) = Default::default();
        Self { name, spec, stage, pipeline, guessed_folders, writes, requirements, umask }
    }

    /// All that it writes.
    pub fn places(&self) -> impl Iterator<Item = &StagePath> {
        self.spec.outputs.iter().map(|output| &output.path).chain(&self.writes)
    }

    /// The device numbers of the GPUs that it uses, or requires something of.
    pub fn gpus(&self, device: Option<Device>) -> Vec<u32> {
        let is_required = self.requirements.gpu_idle || self.requirements.gpu_model.is_some();
        let request = self.spec.resources.gpus.clone().or_else(|| self.stage.gpus(device));
        let request =
            request.filter(|request| *request != Gpus::Count(0)).or(is_required.then_some(Gpus::Count(1)));
        request.map(|request| gpu::numbers(&request, device)).unwrap_or_default()
    }
}

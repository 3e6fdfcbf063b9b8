//! A stage that is ready to run, and what the user asks of this run of it.

use std::collections::BTreeSet;

use ledger_schema::{
    StageName, StagePath,
    body::{Allocation, Gpus, Requirements, Spec, Trace},
};

use super::Workspace;
use crate::{
    base::error::Result,
    host::{
        arithmetic::Backend,
        environment::{gpu, gpu::Device},
    },
    stage::Stage,
    store::objects::Pattern,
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
    /// Find what the command reads and writes.
    pub trace: Option<Trace>,
    pub slurm: Allocation,
}

/// Flags that steer a run, and are no part of a stage's identity.
#[derive(Clone, Default)]
pub struct Wishes {
    pub device: Option<Device>,
    pub backend: Option<Backend>,
    /// The stages to run even if they are up to date, and without reusing anything.
    pub forced: Vec<StageName>,
    /// Move a partial candidate, or another's installed version, out of the way.
    pub set_aside: bool,
    /// Pin what a tag that has moved is now.
    pub follow_tags: bool,
    /// Lock a protocol anew that has changed since its lock.
    pub relock: bool,
    /// In a replay, download a source again.
    pub refetch: bool,
}

impl Job {
    pub fn new(name: StageName, spec: Spec, stage: Box<dyn Stage>) -> Self {
        let (pipeline, guessed_folders, writes, requirements, umask, trace, slurm) = Default::default();
        Self { name, spec, stage, pipeline, guessed_folders, writes, requirements, umask, trace, slurm }
    }

    /// All that it writes.
    pub fn places(&self) -> impl Iterator<Item = &StagePath> {
        self.spec.outputs.iter().map(|output| &output.path).chain(&self.writes)
    }

    /// The inputs that its spec does not list: what its patterns match, and what its search finds.
    pub fn find_inputs(&self, workspace: &Workspace, may_wait: bool) -> Result<BTreeSet<StagePath>> {
        let mut paths = self.matches(&self.stage.patterns(), workspace)?;
        if let Some(folder) = self.stage.searches() {
            let folder = workspace.name(&self.spec.folder.join(folder)?);
            let place = workspace.locate(&folder);
            for found in self.stage.search(&place, &self.spec, may_wait)? {
                paths.insert(
                    folder.join(&found.strip_prefix(&place).expect("it lies below").to_string_lossy())?,
                );
            }
        }
        Ok(paths)
    }

    /// The files that some of its patterns match. Each must match one, and none matches what it writes itself.
    pub fn matches(
        &self,
        patterns: &[impl AsRef<str>],
        workspace: &Workspace,
    ) -> Result<BTreeSet<StagePath>> {
        let own = self.stage.writes(&self.spec)?.into_iter().map(|path| workspace.locate(&path));
        let (selection, folder) = (workspace.input_selection(&self.spec)?.skipping(own), &self.spec.folder);
        let mut paths = BTreeSet::new();
        for pattern in patterns {
            for path in Pattern::new(pattern.as_ref())?.require(&workspace.locate(folder), &selection)? {
                paths.insert(folder.join(&path)?);
            }
        }
        Ok(paths)
    }

    /// The device numbers of the GPUs that it uses, or requires something of.
    pub fn gpus(&self, device: Option<Device>) -> Vec<u32> {
        self.gpu_request(device).map(|request| gpu::numbers(&request, device)).unwrap_or_default()
    }

    pub fn gpu_request(&self, device: Option<Device>) -> Option<Gpus> {
        let is_required = self.requirements.gpu_idle || self.requirements.gpu_model.is_some();
        let computes = self.stage.traits().computes && matches!(device, Some(Device::Cuda(_)));
        let request = self.spec.resources.gpus.clone().or_else(|| self.stage.gpus(device));
        request
            .filter(|request| *request != Gpus::Count(0))
            .or((is_required || computes).then_some(Gpus::Count(1)))
    }
}

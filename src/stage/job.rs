//! A stage that is ready to run, and what the user asks of this run of it.

use std::collections::BTreeSet;

use ledger_schema::{
    StageName, StagePath,
    body::{Allocation, Gpus, Requirements, Spec, Trace},
};

use super::{Declaration, GpuUse, InputSearch, Workspace};
use crate::{
    base::error::Result,
    host::{
        arithmetic::Backend,
        environment::{gpu, gpu::Device},
    },
    stage::Kind,
    store::objects::Pattern,
};

pub struct Job {
    pub name: StageName,
    pub spec: Spec,
    /// The kind that `spec` names, with the settings of this stage.
    pub kind: Box<dyn Kind>,
    pub pipeline: Option<StagePath>,
    /// Inputs that the user did not declare, and that may well be places to write to.
    pub guessed_folders: Vec<StagePath>,
    /// What it writes besides its outputs. See [`Declaration::also_writes`].
    pub writes: Vec<StagePath>,
    pub requirements: Requirements,
    pub umask: Option<u32>,
    /// Find what the command reads and writes.
    pub trace: Option<Trace>,
    pub slurm: Allocation,
}

/// Flags that steer a run, and are no part of a stage's identity.
#[derive(Clone, Default)]
pub struct RunOptions {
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
    pub fn new(name: StageName, spec: Spec, kind: Box<dyn Kind>) -> Self {
        let (pipeline, guessed_folders, writes, requirements, umask, trace, slurm) = Default::default();
        Self { name, spec, kind, pipeline, guessed_folders, writes, requirements, umask, trace, slurm }
    }

    /// What the stage reads, writes and needs.
    pub fn declaration(&self) -> Declaration<'_> {
        self.kind.declaration()
    }

    /// Whether the kind needs a GPU of its own accord, when the user asks for `device`.
    pub fn needs_gpu(&self, device: Option<Device>) -> bool {
        match self.declaration().gpu {
            GpuUse::Never => false,
            GpuUse::WithDevice => matches!(device, Some(Device::Cuda(_))),
            GpuUse::Always => true,
        }
    }

    /// All that it writes.
    pub fn places(&self) -> impl Iterator<Item = &StagePath> {
        self.spec.outputs.iter().map(|output| &output.path).chain(&self.writes)
    }

    /// The inputs that its spec does not list: what its patterns match, and what its search finds.
    pub fn find_inputs(&self, workspace: &Workspace, may_wait: bool) -> Result<BTreeSet<StagePath>> {
        let mut paths = self.matches(&self.declaration().patterns, workspace)?;
        if let Some(InputSearch { folder, finder }) = self.declaration().search {
            let folder = workspace.name(&self.spec.folder.join(folder)?);
            let place = workspace.locate(&folder);
            for found in finder.find_inputs(&place, &self.spec, may_wait)? {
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
        let own =
            self.declaration().also_writes.paths(&self.spec)?.into_iter().map(|path| workspace.locate(&path));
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
        let computes = self.declaration().computes && matches!(device, Some(Device::Cuda(_)));
        let request = self.spec.resources.gpus.clone().or(self.needs_gpu(device).then_some(Gpus::Count(1)));
        request
            .filter(|request| *request != Gpus::Count(0))
            .or((is_required || computes).then_some(Gpus::Count(1)))
    }
}

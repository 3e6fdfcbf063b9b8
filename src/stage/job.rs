//! A stage that is ready to run, and what the user asks of this run of it.

use std::collections::{BTreeMap, BTreeSet};

use ledger_schema::{
    StageName, StagePath,
    body::{Allocation, ExactRun, Gpus, Requirements, ReusedRun, Spec, Trace},
};
use stagelog_replay::history::Success;

use super::{Declaration, GpuUse, InputSearch, Kind, Workspace};
use crate::{
    base::error::Result,
    host::{
        arithmetic::Backend,
        environment::gpu::{self, Device},
    },
    store::objects::Pattern,
};

/// A stage that is ready to run. Only its spec decides whether it is up to date.
pub struct Job {
    pub name: StageName,
    pub spec: Spec,
    /// The kind that `spec` names, with the settings of this stage.
    pub kind: Box<dyn Kind>,
    /// The pipeline file that declares the stage. A command that is recorded by itself has none.
    pub pipeline: Option<StagePath>,
    /// Input folders that the user did not declare, and that may well be places to write to.
    pub guessed_folders: Vec<StagePath>,
    /// What the stage writes besides its outputs. See [`Declaration::also_writes`].
    pub writes: Vec<StagePath>,
    /// What the host must have for the stage to start.
    pub requirements: Requirements,
    /// The umask under which the stage writes, in place of the user's.
    pub umask: Option<u32>,
    /// If this is set, a trace finds what the command reads and writes.
    pub trace: Option<Trace>,
    /// Whether other programs or Python packages than those of its last run make the stage stale.
    pub tracks_environment: bool,
    /// What the stage asks of Slurm, if it runs there.
    pub slurm: Allocation,
    /// In a replay, where the exact arithmetic of the recorded run computed.
    pub recorded_exact: Option<ExactRun>,
    /// Whether the stage takes the outputs of an earlier run of the same work, if there is one.
    pub uses_cache: bool,
    /// Whether an output folder is set aside whole, even where no earlier run shows that the command makes it.
    pub clears_folders: bool,
    /// A frozen stage keeps its outputs although it is stale.
    pub is_frozen: bool,
}

/// Flags that steer a run, and are no part of a stage's identity.
#[derive(Clone, Default)]
pub struct RunOptions {
    pub device: Option<Device>,
    pub backend: Option<Backend>,
    /// The stages to run even if they are up to date, and without reusing anything.
    pub forced: Vec<StageName>,
    /// A partial candidate, or a version that someone else installed, may be moved out of the way.
    pub set_aside: bool,
    /// An image whose tag has moved is pinned anew.
    pub follow_tags: bool,
    /// A protocol that has changed since its lock is locked anew.
    pub relock: bool,
    /// A replay downloads a source again.
    pub refetch: bool,
    /// Each of these stages must reuse that run, and may not run its command.
    pub origins: BTreeMap<StageName, ReusedRun>,
}

impl Job {
    /// Returns the spec with what a trace added to it in `last_run`, so that the two can be compared.
    pub fn spec_as_traced(&self, last_run: &Success) -> Spec {
        let mut spec = self.spec.clone();
        let recorded = last_run.spec();
        if let Some(terms) = &self.trace
            && let Some(recorded_terms) = &last_run.started.trace
        {
            if recorded.inputs.starts_with(&spec.inputs) {
                spec.inputs.clone_from(&recorded.inputs);
            }
            let has_same_terms =
                terms.compare == recorded_terms.compare && terms.volatile == recorded_terms.volatile;
            if spec.outputs.is_empty() && has_same_terms {
                spec.outputs.clone_from(&recorded.outputs);
            }
        }
        spec
    }

    pub fn new(name: StageName, spec: Spec, kind: Box<dyn Kind>) -> Self {
        Self {
            name,
            spec,
            kind,
            pipeline: None,
            guessed_folders: Vec::new(),
            writes: Vec::new(),
            requirements: Requirements::default(),
            umask: None,
            trace: None,
            tracks_environment: false,
            slurm: Allocation::default(),
            recorded_exact: None,
            uses_cache: false,
            clears_folders: false,
            is_frozen: false,
        }
    }

    /// Returns what the stage reads, writes and needs.
    pub fn declaration(&self) -> Declaration<'_> {
        self.kind.declaration()
    }

    /// Returns all paths that the stage writes: its outputs, and then the others.
    pub fn written_paths(&self) -> impl Iterator<Item = &StagePath> {
        self.spec.outputs.iter().map(|output| &output.path).chain(&self.writes)
    }

    /// Returns the inputs that the spec does not list: its parameter files, what its own and its kind's patterns
    /// match, and what its kind's search finds.
    pub fn find_inputs(&self, workspace: &Workspace, may_wait: bool) -> Result<BTreeSet<StagePath>> {
        let declaration = self.declaration();
        let mut paths = self.matches(&declaration.patterns, workspace)?;
        paths.extend(self.spec.parameter_files().into_iter().cloned());
        for pattern in &self.spec.patterns {
            paths.extend(self.matches_of(pattern, workspace)?);
        }
        if let Some(InputSearch { folder, finder }) = declaration.search {
            let folder = workspace.name(&self.spec.folder.join(folder)?);
            let place = workspace.locate(&folder);
            for found in finder.find_inputs(&place, &self.spec, may_wait)? {
                let below = found.strip_prefix(&place).expect("it lies below");
                paths.insert(folder.join(&below.to_string_lossy())?);
            }
        }
        Ok(paths)
    }

    /// Returns the files that `patterns` match. Each pattern must match one, and none matches what the stage
    /// writes itself.
    pub fn matches(
        &self,
        patterns: &[impl AsRef<str>],
        workspace: &Workspace,
    ) -> Result<BTreeSet<StagePath>> {
        let also_written = self.declaration().also_writes.paths(&self.spec)?;
        let selection = workspace.input_selection(&self.spec)?;
        let selection = selection.skipping(also_written.iter().map(|path| workspace.locate(path)));
        let folder = &self.spec.folder;
        let mut paths = BTreeSet::new();
        for pattern in patterns {
            let pattern = Pattern::new(pattern.as_ref())?;
            for path in pattern.require(&workspace.locate(folder), &selection)? {
                paths.insert(folder.join(&path)?);
            }
        }
        Ok(paths)
    }

    /// Says whether the kind needs a GPU of its own accord, when the user asks for `device`.
    pub fn needs_gpu(&self, device: Option<Device>) -> bool {
        match self.declaration().gpu {
            GpuUse::Never => false,
            GpuUse::WithDevice => is_gpu(device),
            GpuUse::Always => true,
        }
    }

    /// Returns the GPUs that the stage uses, or requires something of.
    pub fn gpu_request(&self, device: Option<Device>) -> Option<Gpus> {
        match self.exact_gpus(device) {
            // A stage that is placed on the CPU needs no GPU, and so requires nothing of one either.
            Some(Gpus::Count(0)) => return None,
            Some(gpus) => return Some(gpus),
            None => {}
        }
        match &self.spec.resources.gpus {
            // `gpus = 0` overrides the kind's need, but neither a requirement nor the arithmetic's device.
            Some(Gpus::Count(0)) => {}
            Some(asked) => return Some(asked.clone()),
            None if self.needs_gpu(device) => return Some(Gpus::Count(1)),
            None => {}
        }
        let is_required = self.requirements.gpu_idle || self.requirements.gpu_model.is_some();
        let computes_on_gpu = self.declaration().computes && is_gpu(device);
        (is_required || computes_on_gpu || self.repeats_on_gpu(device)).then_some(Gpus::Count(1))
    }

    /// Returns the device numbers of the GPUs in [`Self::gpu_request`].
    pub fn gpus(&self, device: Option<Device>) -> Vec<u32> {
        match self.gpu_request(device) {
            Some(request) => gpu::numbers(&request, device),
            None => Vec::new(),
        }
    }
}

fn is_gpu(device: Option<Device>) -> bool {
    matches!(device, Some(Device::Cuda(_)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stage::testing::{job, spec};

    #[test]
    fn a_gpu_is_requested_only_if_it_is_asked_for_or_required() {
        let mut job = job(spec(&[], &[]));
        assert_eq!(job.gpu_request(Some(Device::Cuda(0))), None);

        job.spec.resources.gpus = Some(Gpus::Count(2));
        assert_eq!(job.gpu_request(None), Some(Gpus::Count(2)));

        job.spec.resources.gpus = Some(Gpus::Count(0));
        assert_eq!(job.gpu_request(None), None);

        job.requirements.gpu_idle = true;
        assert_eq!(job.gpu_request(None), Some(Gpus::Count(1)));
    }
}

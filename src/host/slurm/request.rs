//! What a batch asks of Slurm.

use std::num::NonZeroUsize;

use ledger_schema::body::Gpus;

use crate::{
    host::environment::{gpu, gpu::Device},
    stage::Job,
};

/// What a job gets beyond its stage's `timeout`, to hash and store its files.
const SPARE_MS: u64 = 10 * 60_000;
/// What it gets beyond its container's `memory`, for stagelog itself.
const SPARE_BYTES: u64 = 256 << 20;

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Request {
    options: Vec<String>,
    /// The jobs that must succeed first, and those that must only end.
    pub after_success: Vec<u64>,
    pub after_end: Vec<u64>,
}

impl Request {
    /// The resources of one stage.
    pub fn of(job: &Job, device: Option<Device>) -> Self {
        let (asked, limits) = (&job.slurm, &job.spec.resources);
        let cpus = asked.cpus.or(limits.cpus.map(|cpus| cpus.ceil() as u32));
        let memory =
            asked.memory_bytes.or(limits.memory_bytes.map(|bytes| bytes.saturating_add(SPARE_BYTES)));
        let time = asked.time_ms.or(job.spec.timeout_ms.map(|ms| ms.saturating_add(SPARE_MS)));
        let request = job.gpu_request(device);
        // A job's GPUs are numbered from 0, so it needs all up to the last that it names.
        let gpus = request.as_ref().and_then(|request| match request {
            Gpus::All => Some(1),
            some => gpu::numbers(some, device).into_iter().max().map(|last| last.saturating_add(1)),
        });
        let options = [
            cpus.map(|cpus| format!("--cpus-per-task={cpus}")),
            memory.map(|bytes| format!("--mem={}M", bytes.div_ceil(1 << 20))),
            time.map(|ms| format!("--time={}", ms.div_ceil(60_000))),
            asked.partition.as_ref().map(|name| format!("--partition={name}")),
            gpus.map(|gpus| format!("--gres=gpu:{gpus}")),
            (request == Some(Gpus::All)).then(|| "--exclusive".to_owned()),
        ];
        Self { options: options.into_iter().flatten().collect(), ..Self::default() }
    }

    pub fn array_of(mut self, tasks: usize, at_once: Option<NonZeroUsize>) -> Self {
        let limit = at_once.map(|tasks| format!("%{tasks}")).unwrap_or_default();
        self.options.push(format!("--array=0-{}{limit}", tasks - 1));
        self
    }

    pub fn profiled(mut self, is_profiled: bool) -> Self {
        self.options.extend(is_profiled.then(|| "--profile=task".to_owned()));
        self
    }

    pub(super) fn options(&self) -> Vec<String> {
        let conditions = [("afterok", &self.after_success), ("afterany", &self.after_end)];
        let conditions: Vec<_> = conditions
            .iter()
            .flat_map(|(how, jobs)| jobs.iter().map(move |job| format!("{how}:{job}")))
            .collect();
        let waits = (!conditions.is_empty()).then(|| {
            [format!("--dependency={}", conditions.join(",")), "--kill-on-invalid-dep=yes".to_owned()]
        });
        self.options.iter().cloned().chain(waits.into_iter().flatten()).collect()
    }
}

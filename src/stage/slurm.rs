//! The resources that a stage asks of Slurm.

use ledger_schema::body::Gpus;

use super::Job;
use crate::host::{
    environment::gpu::{self, Device},
    slurm::Request,
};

/// What a job gets beyond its stage's `timeout`, to hash and store its files.
const SPARE_MS: u64 = 10 * 60_000;
/// What it gets beyond its container's `memory`, for stagelog itself.
const SPARE_BYTES: u64 = 256 << 20;

impl Job {
    /// The resources of one stage.
    pub fn slurm_request(&self, device: Option<Device>) -> Request {
        let (asked, limits) = (&self.slurm, &self.spec.resources);
        let cpus = asked.cpus.or(limits.cpus.map(|cpus| cpus.ceil() as u32));
        let memory =
            asked.memory_bytes.or(limits.memory_bytes.map(|bytes| bytes.saturating_add(SPARE_BYTES)));
        let time = asked.time_ms.or(self.spec.timeout_ms.map(|ms| ms.saturating_add(SPARE_MS)));
        let request = self.gpu_request(device);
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
        Request::with_options(options.into_iter().flatten().collect())
    }
}

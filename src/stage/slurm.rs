//! Works out the resources that a stage asks of Slurm.

use ledger_schema::body::Gpus;

use super::Job;
use crate::host::{
    environment::gpu::{self, Device},
    slurm::SlurmRequest,
};

/// The time that a job gets beyond its stage's `timeout`, to hash and store its files.
const SPARE_MS: u64 = 10 * MINUTE_MS;
/// The memory that a job gets beyond its container's `memory`, for stagelog itself.
const SPARE_BYTES: u64 = 256 * MIB;

const MINUTE_MS: u64 = 60_000;
const MIB: u64 = 1 << 20;

impl Job {
    /// Returns the request for this stage's job.
    pub fn slurm_request(&self, device: Option<Device>) -> SlurmRequest {
        SlurmRequest::with_options(self.sbatch_options(device))
    }

    /// Each resource is what the key `slurm` asks for, or else follows from the stage's own limits.
    fn sbatch_options(&self, device: Option<Device>) -> Vec<String> {
        let asked = &self.slurm;
        let limits = &self.spec.resources;
        let mut options = Vec::new();

        let container_cpus = limits.cpus.map(|cpus| cpus.ceil() as u32);
        if let Some(cpus) = asked.cpus.or(container_cpus) {
            options.push(format!("--cpus-per-task={cpus}"));
        }
        let container_bytes = limits.memory_bytes.map(|bytes| bytes.saturating_add(SPARE_BYTES));
        if let Some(bytes) = asked.memory_bytes.or(container_bytes) {
            options.push(format!("--mem={}M", bytes.div_ceil(MIB)));
        }
        let timeout_ms = self.spec.timeout_ms.map(|ms| ms.saturating_add(SPARE_MS));
        if let Some(ms) = asked.time_ms.or(timeout_ms) {
            options.push(format!("--time={}", ms.div_ceil(MINUTE_MS)));
        }
        if let Some(name) = &asked.partition {
            options.push(format!("--partition={name}"));
        }
        match self.gpu_request(device) {
            None => {}
            // How many GPUs a node has is not known here, so the job takes a whole node that has one.
            Some(Gpus::All) => options.extend(["--gres=gpu:1".to_owned(), "--exclusive".to_owned()]),
            Some(request) => {
                // A job's GPUs are numbered from 0, so it needs all up to the last that it names.
                if let Some(last) = gpu::numbers(&request, device).into_iter().max() {
                    options.push(format!("--gres=gpu:{}", last.saturating_add(1)));
                }
            }
        }
        options
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stage::testing::{job, spec};

    #[test]
    fn limits_get_a_margin_and_requests_do_not() {
        let mut job = job(spec(&[], &[]));
        assert!(job.sbatch_options(None).is_empty());

        job.spec.resources.cpus = Some(1.5);
        job.spec.resources.memory_bytes = Some(1024 * MIB);
        job.spec.timeout_ms = Some(1);
        assert_eq!(job.sbatch_options(None), ["--cpus-per-task=2", "--mem=1280M", "--time=11"]);

        job.slurm.cpus = Some(8);
        job.slurm.memory_bytes = Some(MIB);
        job.slurm.time_ms = Some(MINUTE_MS);
        assert_eq!(job.sbatch_options(None), ["--cpus-per-task=8", "--mem=1M", "--time=1"]);
    }

    #[test]
    fn a_job_gets_every_gpu_up_to_the_last_that_it_names() {
        let mut job = job(spec(&[], &[]));
        job.spec.resources.gpus = Some(Gpus::Numbers(vec![2]));
        assert_eq!(job.sbatch_options(None), ["--gres=gpu:3"]);
        job.spec.resources.gpus = Some(Gpus::All);
        assert_eq!(job.sbatch_options(None), ["--gres=gpu:1", "--exclusive"]);
    }
}

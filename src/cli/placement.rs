//! The options of `run` and `replay` that say where stages do their work.

use std::path::Path;

use crate::{
    base::error::{ErrorKind, Fact, Hint, Result},
    host::{
        arithmetic::{self, Backend},
        environment::gpu,
        slurm::Cluster,
    },
    stage::RunOptions,
};

#[derive(clap::Args)]
pub struct DeviceArgs {
    /// Where built-in and exact stages compute [default: the CPU, unless a stage says otherwise]
    #[arg(long, value_name = "cpu|cuda:N")]
    device: Option<gpu::Device>,
    /// What computes features; both give the same bits [default: torch on a GPU, and otherwise native]
    #[arg(long)]
    backend: Option<Backend>,
}

impl DeviceArgs {
    /// Returns the options for work on this host. It fails if the host lacks the GPU or the backend that is asked
    /// for, since neither is ever replaced by another.
    pub fn run_options(&self) -> Result<RunOptions> {
        if self.backend == Some(Backend::Torch) {
            arithmetic::find_worker()?;
        }
        if let Some(gpu::Device::Cuda(number)) = self.device {
            gpu::find(number)?;
        }
        Ok(self.unchecked())
    }

    /// Returns the options for work on other hosts, which may have what this one lacks.
    pub fn unchecked(&self) -> RunOptions {
        RunOptions { device: self.device, backend: self.backend, ..RunOptions::default() }
    }
}

#[derive(clap::Args)]
pub struct Slurm {
    /// With --on slurm, an option for every job, such as --sbatch=--account=lab. It overrides the stages' own
    #[arg(long, value_name = "OPTION", allow_hyphen_values = true, value_parser = parse_sbatch)]
    sbatch: Vec<String>,
}

fn parse_sbatch(option: &str) -> Result<String, &'static str> {
    if option.starts_with("--cluster=") || option.starts_with("--clusters") {
        return Err("only the settings of this host's cluster are read; log in to the other one");
    }
    // sbatch would take any other word for the script.
    if !option.starts_with("--") {
        return Err("write one long option, as in --sbatch=--qos=long");
    }
    Ok(option.to_owned())
}

#[derive(Debug, thiserror::Error)]
#[error("--sbatch needs --on slurm")]
struct SbatchWithoutSlurm;

impl Fact for SbatchWithoutSlurm {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

impl Hint for SbatchWithoutSlurm {
    fn hint(&self) -> Option<String> {
        None
    }
}

impl Slurm {
    /// Refuses `--sbatch` unless the work goes to Slurm, and returns `on_slurm` as it was given.
    pub fn check(&self, on_slurm: bool) -> Result<bool> {
        if !on_slurm && !self.sbatch.is_empty() {
            return Err(SbatchWithoutSlurm.into());
        }
        Ok(on_slurm)
    }

    /// Connects to this host's cluster, for jobs that work in `project`.
    pub fn connect(&self, project: &Path) -> Result<Cluster> {
        Cluster::connect(project, &self.sbatch)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_long_option_for_this_cluster_is_passed_to_sbatch() {
        assert_eq!(parse_sbatch("--cluster-constraint=fast").as_deref(), Ok("--cluster-constraint=fast"));
        for option in ["job.sh", "-pgpu", "--cluster=other", "--clusters=a,b"] {
            assert!(parse_sbatch(option).is_err(), "{option}");
        }
    }
}

//! The options of `run` and `replay` that say where stages do their work.

use std::path::Path;

use crate::{
    base::error::{Error, Result},
    host::{arithmetic, arithmetic::Backend, environment::gpu, slurm::Cluster},
    stage::RunOptions,
};

#[derive(clap::Args)]
pub struct Device {
    /// Where built-in stages compute [default: the CPU, unless a stage says otherwise]
    #[arg(long, value_name = "cpu|cuda:N")]
    device: Option<gpu::Device>,
    /// What computes features; both give the same bits [default: torch on a GPU, and otherwise native]
    #[arg(long)]
    backend: Option<Backend>,
}

impl Device {
    /// A GPU or a backend that is asked for is never replaced by another.
    pub fn run_options(&self) -> Result<RunOptions> {
        if self.backend == Some(Backend::Torch) {
            arithmetic::find_worker()?;
        }
        if let Some(gpu::Device::Cuda(number)) = self.device {
            gpu::find(number)?;
        }
        Ok(self.unchecked())
    }

    /// For work on other hosts.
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

/// sbatch would take any other word for the script.
fn parse_sbatch(option: &str) -> Result<String, &'static str> {
    if option.starts_with("--cluster=") || option.starts_with("--clusters") {
        return Err("jobs are watched only on this host's cluster; log in to the other one");
    }
    option
        .starts_with("--")
        .then(|| option.to_owned())
        .ok_or("write one long option, as in --sbatch=--qos=long")
}

impl Slurm {
    /// Passes on `is_used`.
    pub fn check(&self, is_used: bool) -> Result<bool> {
        (is_used || self.sbatch.is_empty())
            .then_some(is_used)
            .ok_or_else(|| Error::bad_input("--sbatch needs --on slurm"))
    }

    pub fn connect(&self, project: &Path) -> Result<Cluster> {
        Cluster::connect(project, &self.sbatch)
    }
}

//! Reads what a stage needs of the place where it runs: of its host, of its container and of Slurm.

use std::{collections::BTreeMap, num::NonZeroU32};

use ledger_schema::body::{Allocation, Gpus, Requirements, Resources};

use super::CommonValues;
use crate::{
    base::{error::Result, project::Project, quantity},
    pipeline::{
        PipelineFileError, TableShape,
        file_text::{FileText, TomlValue},
    },
};

impl FileText<'_> {
    /// Reads the key `require`.
    pub(super) fn requirements(
        &self,
        require: Option<TomlValue<'_>>,
        project: &Project,
    ) -> Result<Requirements> {
        let Some(require) = require else { return Ok(Requirements::default()) };
        let table = self.table(require, TableShape::Require)?;
        let [host, free_disk, gpu_model, gpu_idle] =
            self.only_keys(table, ["host", "free_disk", "gpu_model", "gpu_idle"])?;

        let mut free_bytes = BTreeMap::new();
        if let Some(sizes) = free_disk {
            for (path, size) in self.table(sizes, TableShape::FreeDisk)? {
                let name = project
                    .name(&self.folder()?, path.get_ref())
                    .map_err(|error| self.error_at(&path.span(), error))?;
                free_bytes.insert(name, self.parsed(size, quantity::parse_free_disk)?);
            }
        }
        let requirements = Requirements::builder()
            .maybe_host(self.optional_parsed(host, parse_required_name)?)
            .free_bytes(free_bytes)
            .maybe_gpu_model(self.optional_parsed(gpu_model, parse_required_name)?)
            .maybe_gpu_idle(self.optional(gpu_idle)?);
        Ok(requirements.build())
    }

    /// Reads the key `slurm`. Each resource that it leaves out is as in `default`.
    pub(super) fn allocation(
        &self,
        slurm: Option<TomlValue<'_>>,
        default: &Allocation,
    ) -> Result<Allocation> {
        let Some(slurm) = slurm else { return Ok(default.clone()) };
        let table = self.table(slurm, TableShape::Slurm)?;
        let [cpus, memory, time, partition] =
            self.only_keys(table, ["cpus", "memory", "time", "partition"])?;
        let allocation = Allocation::builder()
            .maybe_cpus(self.optional(cpus)?.map(NonZeroU32::get).or(default.cpus))
            .maybe_memory_bytes(
                self.optional_parsed(memory, quantity::parse_memory)?.or(default.memory_bytes),
            )
            .maybe_time_ms(self.optional_parsed(time, quantity::parse_job_time)?.or(default.time_ms))
            .maybe_partition(self.optional::<String>(partition)?.or_else(|| default.partition.clone()));
        Ok(allocation.build())
    }

    /// Reads the keys that limit a container.
    pub(super) fn resources(&self, common: &mut CommonValues<'_>) -> Result<Resources> {
        let resources = Resources::builder()
            .maybe_memory_bytes(self.optional_parsed(common.take("memory"), quantity::parse_memory)?)
            .maybe_cpus(self.optional_parsed(common.take("cpus"), quantity::parse_cpus)?)
            .maybe_gpus(self.gpus(common.take("gpus"))?)
            .maybe_network(self.optional(common.take("network"))?)
            .build();
        Ok(resources)
    }

    /// Reads the key `gpus`: a count, `all`, or a list of device numbers.
    fn gpus(&self, gpus: Option<TomlValue<'_>>) -> Result<Option<Gpus>> {
        match gpus {
            Some(numbers) if numbers.get_ref().is_array() => Ok(Some(Gpus::Numbers(self.value(numbers)?))),
            other => self.optional_parsed(other, quantity::parse_gpus),
        }
    }
}

/// Reads the name of a required host or GPU model.
fn parse_required_name(text: &str) -> Result<String, PipelineFileError> {
    // Any host would pass for one whose name has no words.
    if !text.contains(char::is_alphanumeric) {
        return Err(PipelineFileError::NotAName { text: text.into() });
    }
    Ok(text.trim().to_owned())
}

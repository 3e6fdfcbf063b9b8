//! The side of a Slurm task: it reads its order from the submission's folder, and leaves its answer there.

use std::path::Path;

use serde::{Serialize, de::DeserializeOwned};

use super::{SlurmError, folder};
use crate::base::{
    error::{Error, Result},
    os::{
        self,
        files::{self, Durability},
        signals,
    },
};

/// Tells a process that it is a task of a submission.
pub struct Ticket<'a> {
    pub folder: &'a Path,
    /// The task's index in its array, or 0 for a lone job.
    pub task: usize,
}

impl<'a> Ticket<'a> {
    pub fn of(folder: &'a Path) -> Self {
        let task = os::variable("SLURM_ARRAY_TASK_ID").and_then(|task| task.parse().ok());
        Self { folder, task: task.unwrap_or(0) }
    }

    /// Carries out the order, and leaves the answer, unless the job is being killed.
    pub fn serve<O: DeserializeOwned, T: Serialize>(&self, work: impl FnOnce(O) -> Result<T>) -> Result<T> {
        signals::watch()?;
        // An order that cannot be read is an answer too.
        let answer = folder::read_json(&self.folder.join(folder::ORDER)).and_then(work);
        // In a job that is being killed, the work may have failed only because its command died first.
        signals::check()?;
        let relayed = answer.as_ref().map_err(Error::relayed);
        let text = serde_json::to_vec(&relayed).map_err(SlurmError::UnwritableAnswer)?;
        files::replace(&folder::answer_file(self.folder, self.task), &text, Durability::Synced)?;
        answer
    }
}

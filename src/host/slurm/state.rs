//! What has become of a job.

use ledger_schema::body::Cause;
use serde::{Deserialize, Serialize};

use crate::base::error::Error;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Pending,
    Running,
    /// By itself, with any exit code.
    Ended,
    Cut(JobFailure),
    /// Slurm no longer knows it.
    Forgotten,
}

/// Why a job gave no answer. None of these says anything about its stage's outputs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum JobFailure {
    NodeLost,
    TimedOut,
    Cancelled,
    Preempted,
    OutOfMemory,
    NoAnswer,
}

/// A job, for `--json`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Report {
    pub id: String,
    pub job_failure: Option<JobFailure>,
}

impl State {
    pub(super) fn named(word: &str) -> Self {
        match word {
            "PENDING" => Self::Pending,
            "COMPLETED" | "FAILED" => Self::Ended,
            "NODE_FAIL" | "BOOT_FAIL" => Self::Cut(JobFailure::NodeLost),
            "TIMEOUT" | "DEADLINE" => Self::Cut(JobFailure::TimedOut),
            "CANCELLED" | "REVOKED" => Self::Cut(JobFailure::Cancelled),
            "PREEMPTED" => Self::Cut(JobFailure::Preempted),
            "OUT_OF_MEMORY" => Self::Cut(JobFailure::OutOfMemory),
            _ => Self::Running,
        }
    }

    pub fn is_over(self) -> bool {
        !matches!(self, Self::Pending | Self::Running)
    }
}

impl JobFailure {
    pub fn error(self, job: &str) -> Error {
        let (what, cure) = match self {
            Self::NodeLost => ("lost its node", "try again"),
            Self::TimedOut => {
                ("reached its time limit", "raise `time` in the stage's `slurm`, or pass --sbatch=--time=…")
            }
            Self::Cancelled => ("was cancelled", "try again"),
            Self::Preempted => ("was preempted", "try again, perhaps in another partition"),
            Self::OutOfMemory => {
                ("ran out of memory", "raise `memory` in the stage's `slurm`, or pass --sbatch=--mem=…")
            }
            Self::NoAnswer => {
                ("gave no answer", "its nodes must share the project's folder, and this stagelog")
            }
        };
        Error::unavailable(format!("Slurm job {job} {what}")).old_hint(cure)
    }

    pub fn cause(self) -> Cause {
        match self {
            Self::TimedOut => Cause::TimedOut,
            Self::Cancelled | Self::Preempted => Cause::Interrupted,
            Self::NodeLost | Self::OutOfMemory | Self::NoAnswer => Cause::Unavailable,
        }
    }
}

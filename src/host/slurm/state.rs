//! What has become of a job.

use std::fmt;

use ledger_schema::body::Cause;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SlurmJobState {
    Pending,
    Running,
    /// The job has ended by itself, with any exit code.
    Ended,
    /// Slurm has ended the job.
    CutShort(JobFailure),
    /// Slurm has no record of the job any more.
    Forgotten,
}

impl SlurmJobState {
    /// Reads a state as `squeue` and `sacct` print it.
    pub(super) fn named(word: &str) -> Self {
        match word {
            "PENDING" => Self::Pending,
            "COMPLETED" | "FAILED" => Self::Ended,
            "NODE_FAIL" | "BOOT_FAIL" => Self::CutShort(JobFailure::NodeLost),
            "TIMEOUT" | "DEADLINE" => Self::CutShort(JobFailure::TimedOut),
            "CANCELLED" => Self::CutShort(JobFailure::Cancelled),
            "PREEMPTED" => Self::CutShort(JobFailure::Preempted),
            "OUT_OF_MEMORY" => Self::CutShort(JobFailure::OutOfMemory),
            // Slurm has many states on the way, such as COMPLETING and SUSPENDED. All of them are waited out, and so
            // is REVOKED, which means that another cluster of a federation has taken the job.
            _ => Self::Running,
        }
    }

    pub fn is_over(self) -> bool {
        !matches!(self, Self::Pending | Self::Running)
    }
}

/// Why a job gave no answer. None of these says anything about its stage's outputs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum JobFailure {
    NodeLost,
    TimedOut,
    Cancelled,
    Preempted,
    OutOfMemory,
    NoAnswer,
}

impl JobFailure {
    /// Returns the cause that the ledger records for a stage whose job failed in this way.
    pub fn cause(self) -> Cause {
        match self {
            Self::TimedOut => Cause::TimedOut,
            Self::Cancelled | Self::Preempted => Cause::Interrupted,
            Self::NodeLost | Self::OutOfMemory | Self::NoAnswer => Cause::Unavailable,
        }
    }
}

/// Completes a sentence that starts with the job.
impl fmt::Display for JobFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NodeLost => "lost its node",
            Self::TimedOut => "reached its time limit",
            Self::Cancelled => "was cancelled",
            Self::Preempted => "was preempted",
            Self::OutOfMemory => "ran out of memory",
            Self::NoAnswer => "gave no answer",
        })
    }
}

/// A Slurm job that is over.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct SlurmJobReport {
    /// The job's id. That of a task in an array is `JOB_TASK`.
    pub id: String,
    /// Why the job gave no answer, or null if it gave one.
    #[serde(rename = "mishap")]
    pub job_failure: Option<JobFailure>,
}

//! What can go wrong with Slurm and its jobs.

use super::JobFailure;
use crate::base::error::{Error, ErrorKind, Fact};

#[derive(Debug, thiserror::Error)]
pub enum SlurmError {
    #[error("{program} is not on the PATH")]
    NotInstalled { program: String },
    /// `complaint` is the last error that the program printed.
    #[error("{program} failed: {complaint}")]
    CommandFailed { program: String, complaint: String },
    /// The controller could not be asked. `is_configured` says whether the user's variables name a cluster.
    #[error("{source}")]
    NoController { source: Error, is_configured: bool },
    #[error("{source}")]
    NotSubmitted { source: Error },
    #[error("sbatch gave no job's id: {}", printed.trim())]
    NoJobId { printed: String },
    #[error("another stagelog is watching these jobs")]
    AlreadyWatched,
    /// A signal has stopped the wait, and the jobs have not been cancelled.
    #[error("{source}")]
    LeftRunning { source: Error },
    #[error("Slurm job {job} {failure}")]
    JobFailed { job: String, failure: JobFailure },
    #[error("{0}")]
    UnwritableAnswer(serde_json::Error),
}

impl Fact for SlurmError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::NotInstalled { .. }
            | Self::CommandFailed { .. }
            | Self::NoJobId { .. }
            | Self::AlreadyWatched
            | Self::JobFailed { .. } => ErrorKind::Unavailable,
            Self::UnwritableAnswer(_) => ErrorKind::Failed,
            Self::NoController { source, .. }
            | Self::NotSubmitted { source }
            | Self::LeftRunning { source } => source.kind(),
        }
    }
}

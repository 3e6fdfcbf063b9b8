//! What can be wrong with the way in which `stagelog replay` was called.

use crate::{
    base::error::{Error, ErrorKind, Fact, Hint},
    cli::pasted,
};

#[derive(Debug, thiserror::Error)]
pub enum ReplayUsageError {
    #[error("--chain hands files on within one host, so it cannot go with --on slurm")]
    ChainOnSlurm,
    /// `--verdicts` needs a key, and none could be loaded.
    #[error("{source}")]
    KeyNeeded { source: Error },
    /// The user's own ledger could not be opened, and the one stage that they named may be another ledger.
    #[error("{source}")]
    FromForgotten { place: String, source: Error },
    #[error("you have no key")]
    NoKey,
    #[error("no stage to replay was recorded with its steps")]
    NothingWatched,
}

impl Fact for ReplayUsageError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::ChainOnSlurm | Self::NothingWatched => ErrorKind::BadInput,
            Self::KeyNeeded { source } | Self::FromForgotten { source, .. } => source.kind(),
            Self::NoKey => ErrorKind::Unavailable,
        }
    }
}

impl Hint for ReplayUsageError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::KeyNeeded { .. } => Some("`stagelog key new` makes one".into()),
            Self::FromForgotten { place, .. } => {
                Some(format!("for someone else's, write --from {}", pasted::word(place)))
            }
            Self::NothingWatched => Some("replay it whole, or record it with --steps".into()),
            Self::ChainOnSlurm | Self::NoKey => None,
        }
    }
}

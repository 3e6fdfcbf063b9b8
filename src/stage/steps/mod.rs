//! Watches the steps of a training, through a hook in its Python processes.
//!
//! The hook is the package in `python/stagelog`, which `package` embeds. It reports through a `channel`. `signer` signs
//! what it reports while the stage runs, in the form of `chunk`, and `resume` finds what a killed run has kept. A
//! replay has its own reader of the same channel, in `rerun::steps`.
//!
//! The same hook puts a command under exact arithmetic, and `exact_reports` reads what it says of that.

mod channel;
mod chunk;
mod exact_reports;
mod notes;
mod package;
mod resume;
mod signer;
mod unhooked;
mod watch;

use std::path::PathBuf;

pub use self::{
    channel::{Channel, HookOrder, HookReport, StateFiles},
    chunk::{SeenStep, StepNames, read_chunk},
    exact_reports::ExactReports,
};
pub(super) use self::{
    resume::Resumption,
    watch::{RunWatch, WatchSummary},
};
use crate::base::error::{ErrorKind, Fact};

#[derive(Debug, thiserror::Error)]
pub enum StepError {
    #[error("the step hook has left something unreadable in {}: {why}", file.display())]
    BadReport { file: PathBuf, why: String },
    #[error("the recorded steps cannot be read: {source}")]
    BadChunk { source: serde_json::Error },
    /// Exact arithmetic has refused something. The hook's message names it, and the program's line.
    #[error("{message}")]
    NotExact { message: String },
    /// This is only a warning.
    #[error("nothing computed under exact arithmetic, so its result may depend on the hardware")]
    NothingExact,
}

impl Fact for StepError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::BadReport { .. } | Self::BadChunk { .. } => ErrorKind::Unavailable,
            Self::NotExact { .. } => ErrorKind::Failed,
            Self::NothingExact => ErrorKind::BadInput,
        }
    }
}

//! Watches the steps of a training, through a hook in its Python processes.
//!
//! The hook is the package in `python/stagelog`, which `package` embeds. It reports through a `channel`. `signer` signs
//! what it reports while the stage runs, in the form of `chunk`, and `resume` finds what a killed run has kept. A
//! replay has its own reader of the same channel, in `rerun::steps`.

mod channel;
mod chunk;
mod notes;
mod package;
mod resume;
mod signer;
mod watch;

use std::path::PathBuf;

pub use self::{
    channel::{Channel, HookOrder, HookReport, StateFiles},
    chunk::{SeenStep, StepNames, read_chunk},
};
pub(super) use self::{resume::Resumption, watch::RunWatch};
use crate::base::error::{ErrorKind, Fact};

#[derive(Debug, thiserror::Error)]
pub enum StepError {
    #[error("the step hook has left something unreadable in {}: {why}", file.display())]
    BadReport { file: PathBuf, why: String },
    #[error("the recorded steps cannot be read: {source}")]
    BadChunk { source: serde_json::Error },
}

impl Fact for StepError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Unavailable
    }
}

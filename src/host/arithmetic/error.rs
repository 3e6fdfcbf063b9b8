//! What can go wrong with the torch worker.

use super::torch::PROGRAM;
use crate::{
    base::error::{ErrorKind, Fact},
    host::environment::gpu::Device,
};

#[derive(Debug, thiserror::Error)]
pub enum TorchWorkerError {
    #[error("the torch worker, {PROGRAM}, is not installed")]
    NotInstalled,
    #[error("the torch worker cannot compute on {device}: {last_words}")]
    CannotCompute { device: Device, last_words: String },
    #[error("the torch worker ended: {last_words}")]
    Ended { last_words: String },
    #[error("the torch worker gave a malformed answer")]
    MalformedAnswer,
}

impl Fact for TorchWorkerError {
    fn kind(&self) -> ErrorKind {
        match self {
            // A crash, or a card with no memory left, says nothing against the stage.
            Self::NotInstalled | Self::CannotCompute { .. } | Self::Ended { .. } => ErrorKind::Unavailable,
            Self::MalformedAnswer => ErrorKind::Failed,
        }
    }
}

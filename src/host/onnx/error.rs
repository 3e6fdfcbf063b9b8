//! What can go wrong with ONNX Runtime.
//!
//! Each `cause` is in the runtime's own words. `ort` has an error type for each of its steps, and some of them hold
//! on to the half-built session, so they are not kept.

use super::Provider;
use crate::base::error::{ErrorKind, Fact};

#[derive(Debug, thiserror::Error)]
pub enum OnnxRuntimeError {
    #[error("ONNX Runtime is not installed")]
    NotInstalled,
    #[error("ORT_DYLIB_PATH is {path}, and there is no ONNX Runtime there")]
    NotAtNamedPath { path: String },
    #[error("ONNX Runtime is not usable: {cause}")]
    Unusable { cause: String },
    #[error("{cause}")]
    OptionRefused { cause: String },
    #[error("this ONNX Runtime cannot use {provider}: {}", cause.trim())]
    NoProvider { provider: Provider, cause: String },
    #[error("{provider} ran no node of the model: the runtime fell back to another")]
    FellBack { provider: Provider },
    #[error("ONNX Runtime cannot load it: {cause}")]
    CannotLoad { cause: String },
    #[error("ONNX Runtime cannot run it: {}", cause.trim())]
    CannotRun { cause: String },
    #[error("{name} is not a tensor of numbers")]
    NotNumbers { name: String },
    #[error("{cause}")]
    UnreadableOutput { cause: String },
}

impl Fact for OnnxRuntimeError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::NotInstalled
            | Self::NotAtNamedPath { .. }
            | Self::Unusable { .. }
            | Self::OptionRefused { .. }
            | Self::NoProvider { .. }
            | Self::FellBack { .. } => ErrorKind::Unavailable,
            Self::CannotLoad { .. } => ErrorKind::BadInput,
            Self::CannotRun { .. } | Self::NotNumbers { .. } | Self::UnreadableOutput { .. } => {
                ErrorKind::Failed
            }
        }
    }
}

//! What can keep a Python environment from being found, read or built.

use std::path::PathBuf;

use crate::base::{
    error::{ErrorKind, Fact},
    text::some_of,
};

#[derive(Debug, thiserror::Error)]
pub enum PythonError {
    #[error("{} is neither a Python nor a folder with one in its bin", .path.display())]
    NotAPython { path: PathBuf },
    #[error("{} is not a folder", .path.display())]
    NoWheelFolder { path: PathBuf },
    #[error("the lock of the Python environment cannot be read: {why}")]
    BadLock { why: String },
    #[error("the record has no lock of a Python environment")]
    NoLock,
    #[error("the recorded environment has no conda packages")]
    NotConda,
    #[error("there is no folder in which to keep a built environment")]
    NoCacheFolder,
    #[error("{program} is not on PATH")]
    NoInstaller { program: &'static str },
    #[error("Python {version} cannot be had: {why}")]
    NoInterpreter { version: String, why: String },
    #[error("the conda packages cannot be had: {why}")]
    CondaFailed { why: String },
    #[error("the recorded environment cannot be built again: {}", some_of(.faults, 20))]
    NotAsLocked { faults: Vec<String>, built: PathBuf },
}

impl Fact for PythonError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::NotAPython { .. } | Self::NoWheelFolder { .. } => ErrorKind::BadInput,
            Self::BadLock { .. }
            | Self::NoLock
            | Self::NotConda
            | Self::NoCacheFolder
            | Self::NoInstaller { .. }
            | Self::NoInterpreter { .. }
            | Self::CondaFailed { .. }
            | Self::NotAsLocked { .. } => ErrorKind::Unavailable,
        }
    }
}

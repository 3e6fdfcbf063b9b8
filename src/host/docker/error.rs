//! What can go wrong with the Docker engine, its containers and its builds.

use std::io;

use bollard::errors::Error as BollardError;
use ledger_schema::body::OciDigest;

use crate::base::error::{Error, ErrorKind, Fact};

#[derive(Debug, thiserror::Error)]
pub enum DockerError {
    #[error("{0}")]
    NoRuntime(io::Error),
    #[error("{0}")]
    NoParentDeathSignal(rustix::io::Errno),
    #[error("cannot reach the Docker engine: {}", innermost_cause(cause))]
    Unreachable { cause: BollardError },
    #[error("Docker has no context named {context}")]
    NoContext { context: String },
    #[error("the engine of Docker's context {context} is not at a socket of this host")]
    RemoteContext { context: String },
    #[error("the Docker engine refused: {}", innermost_cause(cause))]
    Refused { cause: BollardError },
    #[error("{name:?} is not the name of an image")]
    BadImageName { name: String },
    #[error("the Docker engine has no image {reference}")]
    NoImage { reference: String },
    #[error("the Docker engine has no image {id}, to which {reference} is pinned")]
    NoPinnedImage { id: OciDigest, reference: String },

    #[error("this Docker engine cannot limit memory")]
    CannotLimitMemory,
    /// A container that asked for GPUs could not be run. The likeliest reason is that the engine cannot give any.
    #[error("{source}")]
    WithGpus { source: Error },
    #[error("the container was stopped")]
    ContainerStopped,
    #[error("the Docker engine gave no exit code")]
    NoExitCode,

    /// The engine could not parse the Dockerfile.
    #[error("{}", engine_said.trim())]
    DockerfileRejected { engine_said: String },
    #[error("the build failed: {engine_said}")]
    BuildFailed { engine_said: String },
    #[error("the build was stopped")]
    BuildStopped,
    #[error("the build gave no image")]
    BuildGaveNoImage,
}

impl Fact for DockerError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::NoRuntime(_)
            | Self::NoParentDeathSignal(_)
            | Self::Unreachable { .. }
            | Self::NoContext { .. }
            | Self::RemoteContext { .. }
            | Self::Refused { .. }
            | Self::NoImage { .. }
            | Self::NoPinnedImage { .. }
            | Self::CannotLimitMemory
            | Self::NoExitCode => ErrorKind::Unavailable,
            Self::BadImageName { .. } | Self::DockerfileRejected { .. } => ErrorKind::BadInput,
            Self::ContainerStopped
            | Self::BuildFailed { .. }
            | Self::BuildStopped
            | Self::BuildGaveNoImage => ErrorKind::Failed,
            Self::WithGpus { source } => source.kind(),
        }
    }
}

/// Turns the failure of a call to the engine into an error.
pub(super) fn refused(cause: BollardError) -> Error {
    DockerError::Refused { cause }.into()
}

/// Returns the engine's own words, or else those of the operating system. bollard's wrappers add nothing to them.
fn innermost_cause(error: &BollardError) -> String {
    if let BollardError::DockerResponseServerError { message, .. } = error {
        return message.trim().to_owned();
    }
    let mut innermost: &dyn std::error::Error = error;
    while let Some(source) = innermost.source() {
        innermost = source;
    }
    innermost.to_string()
}

//! What can go wrong in an `image-build` stage, before Docker is asked to build and after it has.

use crate::base::error::{ErrorKind, Fact};

#[derive(Debug, thiserror::Error)]
pub enum ImageBuildError {
    #[error("the context {context} is not a folder")]
    ContextNotAFolder { context: String },
    #[error("{context} has no regular file named Dockerfile")]
    NoDockerfile { context: String },
    #[error("{base} has `ONBUILD` instructions, which could fetch something")]
    BaseHasTriggers { base: String },
    #[error("the image's files were not recorded")]
    NoFileList,
    #[error("{source}")]
    MalformedFileList { source: serde_json::Error },
}

impl Fact for ImageBuildError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::ContextNotAFolder { .. } | Self::NoDockerfile { .. } | Self::BaseHasTriggers { .. } => {
                ErrorKind::BadInput
            }
            Self::NoFileList => ErrorKind::Unavailable,
            Self::MalformedFileList { .. } => ErrorKind::Damaged,
        }
    }
}

//! Hints for the kinds that pin and build container images.

use crate::{
    base::error::Hint,
    kinds::{ImageBuildError, ImagePinError},
};

impl Hint for ImagePinError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::Replaced { reference, .. } => {
                Some(format!("load that image again, or pin what {reference} is now with --follow-tags"))
            }
            Self::WrongPlatform { wanted, .. } => Some(format!("use `docker pull --platform {wanted}`")),
        }
    }
}

impl Hint for ImageBuildError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::NoDockerfile { .. } => "name it with `dockerfile`",
            Self::BaseHasTriggers { .. } => "build on another base",
            Self::ContextNotAFolder { .. } | Self::NoFileList | Self::MalformedFileList { .. } => {
                return None;
            }
        };
        Some(hint.into())
    }
}

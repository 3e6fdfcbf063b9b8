//! What can go wrong in a download.

use std::io;

use reqwest::StatusCode;

use crate::{
    base::error::{ErrorKind, Fact},
    host::http::PassingFailure,
};

#[derive(Debug, thiserror::Error)]
pub enum DownloadError {
    /// The text is left out, in case it holds a password.
    #[error("that is not a URL that starts with https:// or http://")]
    BadUrl,
    #[error("a URL is recorded, so it must hold no user, password or token; use a command with `secrets`")]
    SecretInUrl,
    #[error("{0}")]
    NoRuntime(io::Error),
    /// The server's certificate or one of its redirects was not accepted.
    #[error("{cause}")]
    Untrusted { cause: PassingFailure },
    #[error("the server answered {status}")]
    Refused { status: StatusCode },
    #[error("{cause}, {failures} times")]
    GaveUp { cause: PassingFailure, failures: u32 },
}

impl Fact for DownloadError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::BadUrl | Self::SecretInUrl => ErrorKind::BadInput,
            Self::NoRuntime(_) | Self::Untrusted { .. } | Self::Refused { .. } | Self::GaveUp { .. } => {
                ErrorKind::Unavailable
            }
        }
    }
}

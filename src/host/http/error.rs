//! What can go wrong in reaching a server: any server, `stagelog serve`, or a web server that has an export.

use ledger_schema::Digest;
use reqwest::{StatusCode, Url};

use super::PassingFailure;
use crate::base::error::{ErrorKind, Fact};

/// No request could be made.
#[derive(Debug, thiserror::Error)]
pub enum HttpError {
    #[error("{place} looks like a server's address")]
    NoScheme { place: String },
    /// The text is left out, in case it holds a password.
    #[error("that is not a URL that starts with https:// or http://, with no query or password")]
    BadPrefix,
    #[error("this host has no certificates to trust")]
    NoCertificates,
    #[error("{0}")]
    NoClient(reqwest::Error),
}

impl Fact for HttpError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::NoScheme { .. } | Self::BadPrefix => ErrorKind::BadInput,
            Self::NoCertificates | Self::NoClient(_) => ErrorKind::Unavailable,
        }
    }
}

/// A client of `stagelog serve` could not do its work.
#[derive(Debug, thiserror::Error)]
pub enum RemoteError {
    #[error("STAGELOG_TOKEN has a space or a character that is not ASCII")]
    BadToken,
    #[error("there is no home folder for a mirror")]
    NoHome,
    #[error("{url} is no stagelog server")]
    NotStagelog { url: Url },
    #[error("cannot reach {url}: {cause}")]
    Unreachable { url: Url, cause: PassingFailure, reason: UnreachableReason },
    /// The server refused a request, and gave no reason that could be read.
    #[error("the server: it answered {status}")]
    Unexplained { status: StatusCode, kind: ErrorKind },
    #[error("the server's answer is no receipt")]
    NoReceipt,
    #[error("a file of {size_bytes} bytes is more than the server's --largest-object")]
    ObjectTooLarge { size_bytes: u64 },
    #[error("the server takes no objects")]
    TakesNoObjects,
    #[error("the server's object {digest} is damaged")]
    DamagedObject { digest: Digest },
}

/// The likeliest reason why a server has never answered.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum UnreachableReason {
    /// The server's certificate was not accepted.
    Certificate,
    /// The answer was not HTTP, as when a server speaks TLS to a client that does not.
    NotHttp,
    Unknown,
}

impl Fact for RemoteError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::BadToken | Self::NoHome | Self::NotStagelog { .. } | Self::ObjectTooLarge { .. } => {
                ErrorKind::BadInput
            }
            Self::Unreachable { .. } | Self::TakesNoObjects => ErrorKind::Unavailable,
            Self::NoReceipt | Self::DamagedObject { .. } => ErrorKind::Damaged,
            Self::Unexplained { kind, .. } => *kind,
        }
    }
}

/// A file of an export could not be fetched from a web server.
#[derive(Debug, thiserror::Error)]
pub enum WebError {
    #[error("cannot fetch {url}: the server answered {status}")]
    Refused { url: Url, status: StatusCode },
    #[error("cannot fetch {url}: {cause}")]
    GaveUp { url: Url, cause: PassingFailure },
}

impl Fact for WebError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Unavailable
    }
}

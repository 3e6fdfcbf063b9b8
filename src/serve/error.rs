//! Why a server or a witness could not start, or could not go on.

use std::{io, path::PathBuf};

use ledger_schema::NoteError;
use tokio::task::JoinError;
use tokio_rustls::rustls;

use super::endpoint::SHORTEST_TOKEN_BYTES;
use crate::base::error::{Error, ErrorKind, Fact};

#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    #[error("{} must hold one word of at least {SHORTEST_TOKEN_BYTES} ASCII characters", file.display())]
    WeakToken { file: PathBuf },
    #[error("{} holds no certificate in PEM", file.display())]
    NoCertificate { file: PathBuf },
    #[error("{} holds no private key in PEM", file.display())]
    NoTlsKey { file: PathBuf },
    #[error("the certificate and its key do not serve: {source}")]
    UnusableCertificate { source: rustls::Error },
    #[error("{address} is not an address with a port")]
    BadAddress { address: String },
    #[error("beyond loopback, it needs a token")]
    ExposedWithoutToken,
    #[error("beyond loopback, it needs TLS")]
    ExposedWithoutTls,
    #[error("cannot listen on {address}: {source}")]
    CannotListen { address: String, source: io::Error },
    /// The runtime could not be set up, or its listener has failed.
    #[error("{source}")]
    CannotServe { source: io::Error },
    /// The server could not sign the ledger's checkpoint, most likely because its key has lost the role log.
    #[error("{source}")]
    CannotSign { source: Error },
    /// The thread that worked on a request has panicked.
    #[error("{source}")]
    Panicked { source: JoinError },
    #[error("another witness is using {}", folder.display())]
    WitnessStateInUse { folder: PathBuf },
    #[error("{}: {source}", file.display())]
    DamagedWitnessState { file: PathBuf, source: NoteError },
    #[error("{source}")]
    CannotCosign { source: NoteError },
}

impl Fact for ServeError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::WeakToken { .. }
            | Self::NoCertificate { .. }
            | Self::NoTlsKey { .. }
            | Self::UnusableCertificate { .. }
            | Self::BadAddress { .. }
            | Self::ExposedWithoutToken
            | Self::ExposedWithoutTls
            | Self::CannotCosign { .. } => ErrorKind::BadInput,
            Self::CannotListen { .. } | Self::CannotServe { .. } | Self::WitnessStateInUse { .. } => {
                ErrorKind::Unavailable
            }
            Self::CannotSign { source } => source.kind(),
            Self::Panicked { .. } => ErrorKind::Failed,
            Self::DamagedWitnessState { .. } => ErrorKind::Damaged,
        }
    }
}

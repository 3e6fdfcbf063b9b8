//! Why a witness did not cosign.

use std::{io, path::PathBuf};

use ledger_schema::NoteError;
use reqwest::StatusCode;

use crate::base::error::{ErrorKind, Fact};

/// In these messages, "it" is the witness, whose name is put before them.
#[derive(Debug, thiserror::Error)]
pub enum CosignError {
    #[error("{cause}")]
    Unreachable { cause: String },
    #[error("{source}")]
    UnreadableAnswer { source: io::Error },
    #[error("it answered {status}")]
    UnexpectedStatus { status: StatusCode },
    #[error("{url} does not know this log")]
    UnknownLog { url: String },
    #[error("it does not know the key that signed the checkpoint, which is that of whoever appended last")]
    UnknownLogKey,
    #[error(
        "it calls the checkpoint malformed, which has had a line `keys` since this ledger's keys changed"
    )]
    RefusesKeysLine,
    #[error("it keeps cosigning other checkpoints")]
    TooManyAttempts,
    #[error("it has just cosigned a later checkpoint of this ledger")]
    Overtaken,
    #[error("its answer is no cosignature: {source}")]
    BadCosignature { source: NoteError },
    /// The folder `evidence` holds the checkpoints that conflict.
    #[error("it refuses: this ledger is a fork or a rollback of the log that it has cosigned")]
    Fork { evidence: PathBuf },
}

impl Fact for CosignError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::BadCosignature { .. } | Self::Fork { .. } => ErrorKind::Damaged,
            Self::Unreachable { .. }
            | Self::UnreadableAnswer { .. }
            | Self::UnexpectedStatus { .. }
            | Self::UnknownLog { .. }
            | Self::UnknownLogKey
            | Self::RefusesKeysLine
            | Self::TooManyAttempts
            | Self::Overtaken => ErrorKind::Unavailable,
        }
    }
}

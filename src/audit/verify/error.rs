//! What an audit can find wrong, other than damage to the log itself.

use ledger_schema::{Digest, NoteError, VerifierKey};

use crate::base::{
    error::{Error, ErrorKind, Fact},
    text::{count, some_of},
};

#[derive(Debug, thiserror::Error)]
pub enum VerifyError {
    /// `is_member` says whether the ledger admitted the trusted key later on.
    #[error("event 0 is signed by {founder}, which is not the key you trust")]
    UntrustedFounder { founder: Box<VerifierKey>, is_member: bool },
    /// The events are not those of their own checkpoint, so they are no evidence for or against an earlier one.
    #[error("these events cannot be held against your checkpoint")]
    Incomparable,
    #[error("your checkpoint is not one of this ledger: {cause}")]
    ForeignCheckpoint { cause: NoteError },
    #[error("the ledger was rolled back: it had {}, and has {has}", count(*had, "event"))]
    RolledBack { had: u64, has: u64 },
    #[error("the ledger has forked: its first {} are not those of your checkpoint", count(*size, "event"))]
    Forked { size: u64 },
    #[error("the cosignature of {witness} is forged")]
    ForgedCosignature { witness: String },
    #[error("{cosigned} of your witnesses cosigned the checkpoint, and {quorum} must")]
    NoQuorum { cosigned: usize, quorum: usize },
    /// An object is missing or damaged. `users` are the stages, or else the events, that refer to it. `paths` are
    /// those of the inputs and outputs that are or hold it, and a log has none.
    #[error("{source}; it is needed by {}{}", some_of(users, 10), recorded_at(paths))]
    ObjectNeeded { source: Error, users: Vec<String>, paths: Vec<String> },
    #[error("the manifest {digest:.12} could be read only at the second try, so its folder was not checked")]
    UnsteadyManifest { digest: Digest },
    /// A problem that the ledger's owner could repair, and the auditor cannot.
    #[error("{source}")]
    NotOursToRepair { source: Error },
    #[error("a ledger's folder has no tiles")]
    NoTiles,
}

fn recorded_at(paths: &[String]) -> String {
    if paths.is_empty() { String::new() } else { format!(" (recorded at {})", some_of(paths, 3)) }
}

impl Fact for VerifyError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::UntrustedFounder { .. }
            | Self::Incomparable
            | Self::ForeignCheckpoint { .. }
            | Self::RolledBack { .. }
            | Self::Forked { .. }
            | Self::ForgedCosignature { .. }
            | Self::NoQuorum { .. } => ErrorKind::Damaged,
            Self::ObjectNeeded { source, .. } | Self::NotOursToRepair { source } => source.kind(),
            Self::UnsteadyManifest { .. } => ErrorKind::Unavailable,
            Self::NoTiles => ErrorKind::BadInput,
        }
    }
}

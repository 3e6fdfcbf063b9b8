//! What can go wrong with a ledger, other than [damage to its log](super::damage).

use std::path::PathBuf;

use ledger_schema::{DraftError, KeyId, LedgerId, NoteError, body::Role};

use super::damage::EventFault;
use crate::base::error::{Error, ErrorKind, Fact};

/// A ledger cannot be found, made, locked or written.
#[derive(Debug, thiserror::Error)]
pub enum LedgerError {
    #[error("there is no ledger at {}", folder.display())]
    Missing { folder: PathBuf },
    #[error("the ledger at {} cannot be written", folder.display())]
    ReadOnly { folder: PathBuf },
    #[error("{place} is an export, which can only be read")]
    IsExport { place: String },
    #[error("that cannot be done through a server")]
    NotThroughServer,
    #[error("{} holds other files than a ledger", folder.display())]
    FolderInUse { folder: PathBuf },
    #[error("the key would lie inside the ledger, which is meant to be shared")]
    KeyInside,
    /// The file system refused the lock itself.
    #[error("{source}")]
    CannotLock { source: Error },
    #[error("a server or gc is at work on this ledger")]
    Reserved,
    /// The text or the origin of a checkpoint does not fit a signed note.
    #[error("{cause}")]
    UnsignableCheckpoint { cause: NoteError },
}

impl Fact for LedgerError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Missing { .. }
            | Self::IsExport { .. }
            | Self::NotThroughServer
            | Self::FolderInUse { .. }
            | Self::KeyInside
            | Self::UnsignableCheckpoint { .. } => ErrorKind::BadInput,
            Self::ReadOnly { .. } | Self::Reserved => ErrorKind::Unavailable,
            Self::CannotLock { source } => source.kind(),
        }
    }
}

/// Events did not get into the log.
#[derive(Debug, thiserror::Error)]
pub enum LedgerAppendError {
    #[error("{cause}")]
    BadDraft { cause: DraftError },
    /// A new event breaks the rules. The log itself is sound.
    #[error("nothing was appended: {source}")]
    Refused { source: Error },
    /// The events that a dead writer left cannot be put under a checkpoint.
    #[error("an interrupted append may have changed the keys: {source}")]
    UnsignedRecovery { source: Error },
}

impl Fact for LedgerAppendError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::BadDraft { .. } => ErrorKind::BadInput,
            Self::Refused { source } | Self::UnsignedRecovery { source } => source.kind(),
        }
    }
}

/// A key may not do what it was given for.
#[derive(Debug, thiserror::Error)]
pub enum SignerError {
    #[error("this ledger has not admitted the key at {}", path.display())]
    NotAdmitted { path: PathBuf },
    #[error("the key at {} was rotated by event {event}", path.display())]
    Rotated { path: PathBuf, event: u64 },
    #[error("the key at {} was revoked by event {event}", path.display())]
    Revoked { path: PathBuf, event: u64 },
    #[error("the key at {} lacks the role {role}", path.display())]
    LacksRole { path: PathBuf, role: Role },
    #[error("no key that was given has the role log, which it takes to sign the checkpoint")]
    NoLogKey,
}

impl Fact for SignerError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Damaged
    }
}

/// An entry that was signed elsewhere is turned away for its signature.
#[derive(Debug, thiserror::Error)]
pub enum AdmissionError {
    #[error("an entry does not match the signature of {signer}")]
    BadSignature { signer: String },
    #[error("an entry is signed by {key:.16}, which this ledger has not admitted")]
    UnknownSigner { key: KeyId },
}

impl Fact for AdmissionError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Damaged
    }
}

/// The index or the sled log has failed. Both can be made again from the journal.
#[derive(Debug, thiserror::Error)]
pub enum IndexError {
    #[error("cannot write {}", folder.display())]
    SledLogNotFed { folder: PathBuf },
    #[error("cannot read the new {}", folder.display())]
    UnreadableAfterRebuild { folder: PathBuf },
    #[error("the journal no longer has event {index} as it was indexed")]
    LostEvent { index: u64 },
    #[error("the index has lost a search term")]
    LostTerm,
    #[error("the index has lost a Merkle node")]
    LostNode,
}

impl Fact for IndexError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::SledLogNotFed { .. } | Self::UnreadableAfterRebuild { .. } => ErrorKind::Unavailable,
            Self::LostEvent { .. } | Self::LostTerm | Self::LostNode => ErrorKind::Damaged,
        }
    }
}

/// A filter names something that the ledger does not have.
#[derive(Debug, thiserror::Error)]
pub enum EventFilterError {
    #[error("the ledger has no run {start:?}")]
    NoRun { start: String },
    #[error("{runs} runs start with {start:?}")]
    AmbiguousRun { start: String, runs: usize },
    #[error("the ledger has no stage {typed:?}")]
    NoStage { typed: String, known: Vec<String> },
    #[error("the ledger has no event of the kind {typed:?}")]
    NoKind { typed: String, known: Vec<String> },
}

impl Fact for EventFilterError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

/// A server's log cannot be copied into its mirror.
#[derive(Debug, thiserror::Error)]
pub enum ServedLogError {
    #[error("the server acknowledged an event as {index}, and its log has another there")]
    FalseReceipt { index: u64 },
    #[error(
        "the server's log does not extend the one that this host last saw (it had {had} events, and has {has})"
    )]
    Forked { had: u64, has: u64, evidence: PathBuf, mirror: PathBuf },
    #[error("the server's log: {source}")]
    Unusable { source: Error },
    #[error("the server's events {first} to {last} are not those that this host had from it")]
    ChangedEvents { first: u64, last: u64 },
    #[error("{} has only the recent events, and this needs older ones", journal.display())]
    Dropped { journal: PathBuf },
    #[error("{} is damaged", path.display())]
    GarbledNote { path: PathBuf },
    #[error("STAGELOG_MIRROR is {typed:?}")]
    UnknownExtent { typed: String },
}

impl Fact for ServedLogError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::FalseReceipt { .. } | Self::Forked { .. } | Self::ChangedEvents { .. } => {
                ErrorKind::Damaged
            }
            Self::Dropped { .. } | Self::GarbledNote { .. } => ErrorKind::Unavailable,
            Self::UnknownExtent { .. } => ErrorKind::BadInput,
            Self::Unusable { source } => source.kind(),
        }
    }
}

/// A spool cannot be used or delivered.
#[derive(Debug, thiserror::Error)]
pub enum SpoolError {
    #[error("there is no spool at {}", folder.display())]
    Missing { folder: PathBuf },
    #[error("{} holds other files than a spool", folder.display())]
    FolderInUse { folder: PathBuf },
    /// This host has no copy of the log for the spool to build on.
    #[error("{source}")]
    NoLog { source: Error },
    #[error("{} is for another ledger, {ledger}", folder.display())]
    OtherLedger { folder: PathBuf, ledger: LedgerId },
    /// `number` counts the events that the ledger lacks, from 1. They have no index yet.
    #[error("its new event {number} {fault}")]
    BadEvent { number: usize, fault: EventFault },
    /// An event of the spool could not be judged, for a reason that lies outside it.
    #[error("{source}")]
    Unjudged { source: Error },
    #[error("the ledger refuses the spool {}: {source}", folder.display())]
    CannotExtend { folder: PathBuf, source: Error },
    #[error("the ledger refuses {}: {source}", folder.display())]
    CannotPush { folder: PathBuf, source: Error },
    #[error("the ledger refuses nothing of {}", folder.display())]
    NothingToAdopt { folder: PathBuf },
}

impl Fact for SpoolError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Missing { .. }
            | Self::FolderInUse { .. }
            | Self::OtherLedger { .. }
            | Self::NothingToAdopt { .. } => ErrorKind::BadInput,
            Self::BadEvent { fault, .. } => fault.kind(),
            Self::NoLog { source }
            | Self::Unjudged { source }
            | Self::CannotExtend { source, .. }
            | Self::CannotPush { source, .. } => source.kind(),
        }
    }
}

/// A ledger's objects cannot be found in a bucket, or moved to one.
#[derive(Debug, thiserror::Error)]
pub enum ObjectHomeError {
    #[error("{} does not say where the objects are", path.display())]
    Garbled { path: PathBuf },
    #[error("a stage is running, and would store its files only here")]
    StageRunning,
    #[error("the objects are in another place than {url}")]
    Elsewhere { url: String },
    #[error("{url} holds files that are not this ledger's")]
    BucketInUse { url: String },
}

impl Fact for ObjectHomeError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Garbled { .. } => ErrorKind::Damaged,
            Self::StageRunning => ErrorKind::Unavailable,
            Self::Elsewhere { .. } | Self::BucketInUse { .. } => ErrorKind::BadInput,
        }
    }
}

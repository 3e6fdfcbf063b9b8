//! What can go wrong when a hand-off is frozen, and when it is received.

use std::{io, path::PathBuf};

use indicatif::HumanBytes;
use ledger_schema::{Digest, EntryError, KeyId, body::BodyError, canonical::CanonicalError};
use serde_json::Value;

use super::{archive::MOST_BYTES, manifest::FORMAT};
use crate::base::error::{Error, ErrorKind, Fact};

/// The settings, the plan or the files of a `handoff` stage make no hand-off.
#[derive(Debug, thiserror::Error)]
pub enum FreezeError {
    /// The plan is not JSON that every reader would take in the same way.
    #[error("{source}")]
    AmbiguousPlan { source: CanonicalError },
    #[error("{source}")]
    MalformedPlan { source: serde_json::Error },
    #[error("the plan lists the folder {path}")]
    PlannedFolder { path: String },
    #[error("{path} has {found} bytes, but the plan says {planned}")]
    SizeNotAsPlanned { path: String, found: u64, planned: u64 },
    #[error("{path} has the SHA-256 {found}, but the plan says {planned}")]
    DigestNotAsPlanned { path: String, found: Digest, planned: Digest },
    #[error("the signature {name} is not a SHA-256 of 64 hex digits")]
    MalformedDigest { name: String },
    /// The plan and the stage give two values, here as canonical JSON, for one setting or signature.
    #[error("it has {planned} as {name}, but the stage has {own}")]
    Contradiction { name: String, planned: String, own: String },
    #[error("the manifest needs the name `{key}`, so no setting can have it")]
    ReservedSetting { key: &'static str },
    #[error("`{key}` is {value}, which is not a whole number from 0")]
    NotACount { key: &'static str, value: Value },
    #[error("`rebuild` runs {program}, but code is unpacked with mode 644")]
    RebuildRunsCode { program: String },
    #[error("the code is over {}", HumanBytes(MOST_BYTES))]
    CodeTooLarge,
    #[error("{path}: {source}")]
    Unpackable { path: String, source: io::Error },
}

impl Fact for FreezeError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::SizeNotAsPlanned { .. } | Self::DigestNotAsPlanned { .. } => ErrorKind::Failed,
            Self::AmbiguousPlan { .. }
            | Self::MalformedPlan { .. }
            | Self::PlannedFolder { .. }
            | Self::MalformedDigest { .. }
            | Self::Contradiction { .. }
            | Self::ReservedSetting { .. }
            | Self::NotACount { .. }
            | Self::RebuildRunsCode { .. }
            | Self::CodeTooLarge
            | Self::Unpackable { .. } => ErrorKind::BadInput,
        }
    }
}

/// A manifest cannot be read, or cannot hold something.
#[derive(Debug, thiserror::Error)]
pub enum HandoffManifestError {
    #[error("{source}")]
    Unreadable { source: Error },
    #[error("{source}")]
    Malformed { source: serde_json::Error },
    #[error("it has the format {found}, and this build reads {FORMAT}")]
    UnknownFormat { found: Value },
    #[error("{path:?} cannot be handed off")]
    ForbiddenPath { path: String },
    #[error("its rebuild command is empty")]
    EmptyRebuildCommand,
}

impl Fact for HandoffManifestError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::UnknownFormat { .. } => ErrorKind::Unavailable,
            Self::Unreadable { .. }
            | Self::Malformed { .. }
            | Self::ForbiddenPath { .. }
            | Self::EmptyRebuildCommand => ErrorKind::BadInput,
        }
    }
}

/// No trusted key has signed a manifest.
#[derive(Debug, thiserror::Error)]
pub enum HandoffSignatureError {
    #[error("the manifest has no signature at {}", signature.display())]
    Absent { signature: PathBuf },
    #[error("it is not the signature of a hand-off: {source}")]
    NotAnEntry { source: EntryError },
    #[error("it is signed by key {key:.16}, which is not one that you trust")]
    UntrustedKey { key: KeyId },
    #[error("it is not the signature of a hand-off: it does not match its key")]
    Forged,
    #[error("it is not the signature of a hand-off: {source}")]
    MalformedBody { source: BodyError },
    #[error("it is not the signature of a hand-off: it is another event")]
    OtherEvent,
    #[error("{} is not the manifest that {} signs", manifest.display(), signature.display())]
    OtherManifest { manifest: PathBuf, signature: PathBuf },
}

impl Fact for HandoffSignatureError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Damaged
    }
}

/// Why a hand-off with a good signature did not pass on the far side.
#[derive(Debug, thiserror::Error)]
pub enum HandoffRefusal {
    #[error("the rebuild command failed")]
    RebuildFailed,
    #[error("files must be rebuilt by {}, which someone else's key signed", Value::from(argv.clone()))]
    RebuildNotAllowed { argv: Vec<String> },
    #[error("the files here are not those that were handed off")]
    FilesDiffer { difference: HandoffDifference },
}

impl Fact for HandoffRefusal {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::RebuildFailed | Self::FilesDiffer { .. } => ErrorKind::Failed,
            Self::RebuildNotAllowed { .. } => ErrorKind::Unavailable,
        }
    }
}

/// Which files differ from the manifest. Where several do, this names those that must be mended first.
#[derive(Debug, PartialEq)]
pub enum HandoffDifference {
    /// A file in the hand-off's own folder is missing or changed.
    OwnFolder { folder: PathBuf },
    /// There are files that the manifest does not list.
    Extra,
    /// Another file stands where a file of the code belongs.
    Code,
    /// Only files that the far side is to make again are missing or changed.
    ToRebuild { has_command: bool },
    /// Some other file, as a rule of the payload, is missing or changed.
    Payload,
}

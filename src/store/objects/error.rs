//! What can go wrong with an object, and with choosing the files that become objects.

use std::path::PathBuf;

use ledger_schema::{Digest, manifest::ManifestError};

use crate::base::error::{ErrorKind, Fact};

/// An object could not be stored, found or read.
#[derive(Debug, thiserror::Error)]
pub enum ObjectError {
    #[error("object {digest} is not in the store")]
    Missing { digest: Digest },
    /// `gc` dropped the object, and `obituary` says when and why.
    #[error("object {digest} {obituary}")]
    Dropped { digest: Digest, obituary: String },
    #[error("object {digest} does not match its digest")]
    Damaged { digest: Digest },
    #[error("object {digest} is packed, and the folder `pieces` lacks a part of it")]
    PieceMissing { digest: Digest },
    #[error("object {digest} in {bucket} does not match its digest")]
    DamagedInBucket { digest: Digest, bucket: String },
    #[error("object {digest}: {source}")]
    BadManifest { digest: Digest, source: ManifestError },
    #[error("{source}")]
    NewerManifest { source: ManifestError },
    #[error("object {digest} was packed by a later release")]
    NewerPacking { digest: Digest },
    #[error("{} changed while it was being stored", path.display())]
    ChangedWhileStored { path: PathBuf },
    #[error("{} has changed since it was hashed", path.display())]
    ChangedSinceHashed { path: PathBuf },
    #[error("{} is a pipe, socket or device, which cannot be recorded", path.display())]
    SpecialFile { path: PathBuf },
    #[error("{matches} digests start with {prefix}")]
    AmbiguousPrefix { prefix: String, matches: usize },
    #[error("there is no file {prefix}, and {place} has no digest that starts so")]
    UnknownPrefix { prefix: String, place: String },
}

impl Fact for ObjectError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Missing { .. }
            | Self::Dropped { .. }
            | Self::NewerManifest { .. }
            | Self::NewerPacking { .. }
            | Self::ChangedSinceHashed { .. } => ErrorKind::Unavailable,
            Self::ChangedWhileStored { .. } => ErrorKind::Failed,
            Self::SpecialFile { .. } | Self::AmbiguousPrefix { .. } | Self::UnknownPrefix { .. } => {
                ErrorKind::BadInput
            }
            Self::Damaged { .. }
            | Self::PieceMissing { .. }
            | Self::DamagedInBucket { .. }
            | Self::BadManifest { .. } => ErrorKind::Damaged,
        }
    }
}

/// The patterns that choose or exclude files are wrong, or do not choose what they should.
#[derive(Debug, thiserror::Error)]
pub enum FilePatternError {
    #[error("the pattern {pattern:?} must lead down from the pipeline's folder; link other folders into it")]
    LeadsOutside { pattern: String },
    #[error("the pattern {pattern:?} is malformed: {}", source.kind())]
    Malformed { pattern: String, source: globset::Error },
    /// Each pattern to exclude is well formed, but they cannot be compiled together.
    #[error("{source}")]
    UnusableExclusions { source: globset::Error },
    #[error("no file matches {pattern}")]
    NoMatch { pattern: String },
    #[error("the name of {} is not UTF-8", path.display())]
    NameNotUtf8 { path: PathBuf },
    #[error("{source}")]
    MalformedDockerIgnore { source: globset::Error },
    #[error("{} is not a regular file", path.display())]
    IrregularDockerIgnore { path: PathBuf },
}

impl Fact for FilePatternError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

/// A secret is not available, or was about to enter the ledger.
#[derive(Debug, thiserror::Error)]
pub enum SecretError {
    #[error("the secret {name} is not set")]
    NotSet { name: String },
    /// The values of the secrets are too large to search files for.
    #[error("{source}")]
    Unsearchable { source: aho_corasick::BuildError },
    #[error("{} is your signing key, which must not enter the ledger", path.display())]
    IsSigningKey { path: PathBuf },
    #[error("{} holds the secret {name}, which must not enter the ledger", path.display())]
    FoundInFile { path: PathBuf, name: String },
}

impl Fact for SecretError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::NotSet { .. } => ErrorKind::Unavailable,
            Self::Unsearchable { .. } | Self::IsSigningKey { .. } | Self::FoundInFile { .. } => {
                ErrorKind::BadInput
            }
        }
    }
}

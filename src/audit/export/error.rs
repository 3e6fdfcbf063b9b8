//! What can go wrong in reading an export, and in writing one.

use std::{io, path::PathBuf};

use ledger_schema::{Digest, NoteError, tiles::Tile};
use zip::result::ZipError;

use crate::base::error::{Error, ErrorKind, Fact};

/// An export could not be opened or imported, or did not pass its audit.
#[derive(Debug, thiserror::Error)]
pub enum ExportReadError {
    #[error("there is no export at {place}: it has no checkpoint")]
    NoExport { place: String },
    #[error("{place} is not a packed export: {source}")]
    NotAZip { place: String, source: ZipError },
    /// A folder has the tiles of an export, and lacks its checkpoint.
    #[error("the checkpoint is missing")]
    MissingCheckpoint,
    #[error("{path} cannot be read: {source}")]
    UnreadableFile { path: String, source: io::Error },
    #[error("{tile} is missing")]
    MissingTile { tile: Tile },
    #[error("{bundle} is not a whole bundle")]
    MalformedBundle { bundle: Tile },
    #[error("{tile} is not a whole tile")]
    MalformedTile { tile: Tile },
    #[error("{tile} does not hold the hashes of the entries")]
    TileContradictsEntries { tile: Tile },
    #[error("the tiles do not match the checkpoint")]
    TilesContradictCheckpoint,
    #[error("event {index} is not the one that the checkpoint signs")]
    EventNotCovered { index: u64 },
    #[error("the new events are not those that the checkpoint signs")]
    NewEventsNotCovered,
    #[error("your checkpoint: {source}")]
    BadKeptCheckpoint { source: NoteError },
    #[error("the log does not extend your checkpoint")]
    KeptCheckpointNotExtended,
    #[error("there is a ledger at {} already", folder.display())]
    LedgerInTheWay { folder: PathBuf },
}

impl Fact for ExportReadError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::NoExport { .. } | Self::NotAZip { .. } | Self::LedgerInTheWay { .. } => ErrorKind::BadInput,
            Self::MissingCheckpoint
            | Self::UnreadableFile { .. }
            | Self::MissingTile { .. }
            | Self::MalformedBundle { .. }
            | Self::MalformedTile { .. }
            | Self::TileContradictsEntries { .. }
            | Self::TilesContradictCheckpoint
            | Self::EventNotCovered { .. }
            | Self::NewEventsNotCovered
            | Self::BadKeptCheckpoint { .. }
            | Self::KeptCheckpointNotExtended => ErrorKind::Damaged,
        }
    }
}

/// An export must not be written to the place that the user named, or must not be written at all.
#[derive(Debug, thiserror::Error)]
pub enum ExportWriteError {
    #[error("{} names an archive, and only .zip is packed", to.display())]
    UnsupportedArchive { to: PathBuf },
    #[error("{} is a URL, and only those of s3:// can be written", to.display())]
    UnsupportedUrl { to: PathBuf },
    #[error("{} is a project", to.display())]
    IsProject { to: PathBuf },
    #[error("{} is there, and is no export", to.display())]
    Occupied { to: PathBuf },
    /// The zip file that would be replaced cannot be read as an export.
    #[error("{source}")]
    OccupiedZip { source: Error },
    #[error("{bucket} holds the objects of a ledger")]
    LedgersOwnBucket { bucket: String },
    #[error("{place}/checkpoint is not a checkpoint: {source}")]
    BadOldCheckpoint { place: String, source: NoteError },
    #[error("{} holds a log that this ledger does not extend", to.display())]
    OtherLog { to: PathBuf },
    #[error("a stage has stored the private key of {member}")]
    StoredPrivateKey { member: String, object: Digest },
}

impl Fact for ExportWriteError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::OtherLog { .. } => ErrorKind::Damaged,
            Self::UnsupportedArchive { .. }
            | Self::UnsupportedUrl { .. }
            | Self::IsProject { .. }
            | Self::Occupied { .. }
            | Self::OccupiedZip { .. }
            | Self::LedgersOwnBucket { .. }
            | Self::BadOldCheckpoint { .. }
            | Self::StoredPrivateKey { .. } => ErrorKind::BadInput,
        }
    }
}

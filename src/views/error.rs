//! What can be wrong with a request to be shown something.

use std::{io, path::PathBuf};

use ledger_schema::{RunId, StagePath};

use crate::base::error::{Error, ErrorKind, Fact};

/// A field `known` has the names that the user may have meant.
#[derive(Debug, thiserror::Error)]
pub enum ViewError {
    #[error("there is no event {index}")]
    NoSuchEvent { index: u64, last: u64 },
    #[error("the ledger has no stage {name:?}")]
    NoSuchStage { name: String, known: Vec<String> },
    #[error("none of those runs has a metric or a parameter {name:?}")]
    NoSuchValue { name: String, known: Vec<String> },
    #[error("that run has no stage {name:?}")]
    StageNotInRun { name: String },
    #[error("there are no logs there")]
    NoLogs,
    #[error("no successful run read or wrote {typed}")]
    NeverRecorded { typed: String, path: StagePath, known: Vec<String> },
    #[error("no stage {name:?} has succeeded")]
    NeverSucceeded { name: String, known: Vec<String> },
    #[error("no stage {name:?} succeeded in the run {run:.8}")]
    NoSuccessInRun { name: String, run: RunId, known: Vec<String> },
    #[error("the key at {} does not count in this ledger", path.display())]
    KeyIsNoMember { path: PathBuf },
    #[error("the stage {name} made no file or image to attest")]
    NothingToAttest { name: String },
    #[error("no stage succeeded in the run {run:.8}")]
    RunWithoutSuccess { run: RunId },
    #[error("cannot read {typed}: {source}")]
    UnreadableOperand { typed: String, source: io::Error },
    #[error("{typed} is a device or a socket")]
    SpecialOperand { typed: String },
    #[error("there is no file or folder {typed}")]
    NoSuchOperand { typed: String },
    /// No stored object has the digest that the user began to type, but a run has such an id.
    #[error("{source}")]
    OperandIsRun { source: Error },
    /// The digest that the user began to type was recorded, and `gc` has dropped its object.
    #[error("{source}")]
    OperandWasDropped { source: Error },
}

impl Fact for ViewError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::NoSuchEvent { .. }
            | Self::NoSuchStage { .. }
            | Self::NoSuchValue { .. }
            | Self::StageNotInRun { .. }
            | Self::NoLogs
            | Self::NeverRecorded { .. }
            | Self::NeverSucceeded { .. }
            | Self::NoSuccessInRun { .. }
            | Self::NothingToAttest { .. }
            | Self::RunWithoutSuccess { .. }
            | Self::UnreadableOperand { .. }
            | Self::SpecialOperand { .. }
            | Self::NoSuchOperand { .. }
            | Self::OperandWasDropped { .. } => ErrorKind::BadInput,
            Self::KeyIsNoMember { .. } => ErrorKind::Damaged,
            Self::OperandIsRun { source } => source.kind(),
        }
    }
}

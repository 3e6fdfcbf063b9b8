//! Why a proof about a file could not be made, or did not hold.

use std::path::PathBuf;

use ledger_schema::{StagePath, merkle::ProofError};

use crate::base::error::{Error, ErrorKind, Fact};

#[derive(Debug, thiserror::Error)]
pub enum FileProofError {
    #[error("there is no file {}", path.display())]
    NoSuchFile { path: PathBuf },
    #[error("no stage has written a file with the bytes of {name}")]
    NeverWritten { name: StagePath },
    #[error("{} is not a whole proof", proof_file.display())]
    Malformed { proof_file: PathBuf },
    /// The proof can be read, and one of its checks failed.
    #[error("{}: {source}", proof_file.display())]
    Refuted { proof_file: PathBuf, source: Error },
    /// The proof holds, but not for this file.
    #[error("{} is not the file that the proof is about", path.display())]
    AboutAnotherFile { path: PathBuf },
    #[error("it lacks event {index}")]
    MissingEvent { index: u64 },
    #[error("event {index} is not under the checkpoint: {source}")]
    EventNotCovered { index: u64, source: ProofError },
    #[error("its events are not the start and the finish of one run")]
    NotOneRun,
}

impl Fact for FileProofError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::NoSuchFile { .. } => ErrorKind::BadInput,
            Self::NeverWritten { .. } => ErrorKind::Failed,
            Self::Refuted { source, .. } => source.kind(),
            Self::Malformed { .. }
            | Self::AboutAnotherFile { .. }
            | Self::MissingEvent { .. }
            | Self::EventNotCovered { .. }
            | Self::NotOneRun => ErrorKind::Damaged,
        }
    }
}

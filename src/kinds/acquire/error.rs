//! What can go wrong in an `acquire` stage.

use ledger_schema::StagePath;

use crate::base::error::{Error, ErrorKind, Fact};

#[derive(Debug, thiserror::Error)]
pub enum AcquireError {
    #[error("{path} is the data set itself, so it cannot be a link to it")]
    LinkToItself { path: StagePath },
    #[error("the download of {path} has vanished")]
    DownloadVanished { path: StagePath },
    /// A replay needs the download, and the recorded run kept it out of the store.
    #[error("no copy was stored")]
    NotStored,
    /// A replay needs the download, and the store cannot give it.
    #[error("{source}")]
    StoredCopyUnusable { source: Error },
}

impl Fact for AcquireError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::LinkToItself { .. } => ErrorKind::BadInput,
            Self::DownloadVanished { .. } => ErrorKind::Failed,
            Self::NotStored => ErrorKind::Unavailable,
            Self::StoredCopyUnusable { source } => source.kind(),
        }
    }
}

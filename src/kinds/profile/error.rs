//! What can go wrong in the work that a stage or a user asks of a profile, apart from the profile itself.

use std::path::PathBuf;

use crate::base::{
    error::{Error, ErrorKind, Fact},
    settings::Invalid,
};

#[derive(Debug, thiserror::Error)]
pub enum ProfileWorkError {
    #[error("no series has the item {item}")]
    ItemInNoSeries { item: String, known: Vec<String> },
    #[error("the recorded run attached nothing")]
    NothingWasAttached,

    #[error("a merge needs its job")]
    MergeWithoutJob,
    #[error("this host has no acct_gather.conf to say where profiles are")]
    NoProfileFolder,
    #[error("name the job with -j, or the file with -i")]
    NoInputName,
    #[error("name the job with -j, or the file with -o")]
    NoOutputName,
    #[error("{source}")]
    CannotLoadMerged { source: Error },
    #[error("name a series with -s")]
    NoSeriesName { known: Vec<String> },
    #[error("{} is a profile, and an extract would overwrite it", path.display())]
    OutputIsProfile { path: PathBuf },
    #[error("{source}")]
    AuditLacksFiles { source: Invalid },
}

impl Fact for ProfileWorkError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::NothingWasAttached => ErrorKind::Failed,
            Self::CannotLoadMerged { source } => source.kind(),
            Self::ItemInNoSeries { .. }
            | Self::MergeWithoutJob
            | Self::NoProfileFolder
            | Self::NoInputName
            | Self::NoOutputName
            | Self::NoSeriesName { .. }
            | Self::OutputIsProfile { .. }
            | Self::AuditLacksFiles { .. } => ErrorKind::BadInput,
        }
    }
}

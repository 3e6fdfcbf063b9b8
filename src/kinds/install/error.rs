//! What can go wrong in an `install` stage.

use std::path::PathBuf;

use ledger_schema::StagePath;

use crate::base::{
    error::{Error, ErrorKind, Fact},
    text::some_of,
};

#[derive(Debug, thiserror::Error)]
pub enum InstallError {
    #[error("{candidate}: {source}")]
    UnreadableProfile { candidate: StagePath, source: Error },
    #[error("{candidate}: it has no {name}")]
    LacksEngineFile { candidate: StagePath, name: &'static str },
    #[error("{candidate} is no candidate that was checked as it is now")]
    NeverChecked { candidate: StagePath },
    #[error("{candidate} has not passed a contract check")]
    ContractNotPassed { candidate: StagePath },
    #[error("{candidate} has not passed a smoke run")]
    SmokeNotPassed { candidate: StagePath },
    #[error("{name} changed while it was being installed")]
    ChangedMeanwhile { name: String },
    #[error("`config` cannot set `optimization`, which holds the settings that the engine was checked with")]
    OverridesChecked,
    #[error("{} holds what stagelog did not install: {}", place.display(), some_of(names, 5))]
    ForeignVersion { place: PathBuf, names: Vec<String> },
}

impl Fact for InstallError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::UnreadableProfile { source, .. } => source.kind(),
            Self::LacksEngineFile { .. } | Self::OverridesChecked | Self::ForeignVersion { .. } => {
                ErrorKind::BadInput
            }
            Self::NeverChecked { .. }
            | Self::ContractNotPassed { .. }
            | Self::SmokeNotPassed { .. }
            | Self::ChangedMeanwhile { .. } => ErrorKind::Failed,
        }
    }
}

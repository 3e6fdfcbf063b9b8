//! What can go wrong in reading, merging and querying a profile.

use std::path::PathBuf;

use ledger_schema::StageName;

use super::hdf5::Hdf5Flaw;
use crate::base::error::{ErrorKind, Fact};

#[derive(Debug, thiserror::Error)]
pub enum ProfileError {
    #[error("{path} is not a readable profile: {source}")]
    Unreadable { path: String, source: Hdf5Flaw },
    #[error("{path} is no merged profile")]
    NotMerged { path: String },
    #[error("the profile cannot be written: {source}")]
    Unwritable { source: Hdf5Flaw },
    #[error("{} is one of the files to merge", path.display())]
    OutputIsInput { path: PathBuf },
    #[error("{} does not read back as the merge, so the nodes' files stay", path.display())]
    DoesNotReadBack { path: PathBuf },

    #[error("the profile has no step {step}")]
    NoSuchStep { step: String, known: Vec<String> },
    #[error("the profile has no samples of the series {series}")]
    NoSuchSeries { series: String, known: Vec<String> },
    #[error("the profile has no samples of the node {node}")]
    NoSuchNode { node: String, known: Vec<String> },
    #[error("the profile has no samples of the task {task}")]
    NoSuchTask { task: String, known: Vec<String> },
    #[error("the series {series} has no item {item}")]
    NoSuchItem { series: String, item: String, known: Vec<String> },

    #[error("the stage {stage} has no run in Slurm job {job}")]
    NoRunInJob { stage: StageName, job: u64 },
    #[error("the latest run of {stage} was not under Slurm")]
    NotUnderSlurm { stage: StageName },
}

impl Fact for ProfileError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Unwritable { .. } | Self::DoesNotReadBack { .. } => ErrorKind::Failed,
            Self::Unreadable { .. }
            | Self::NotMerged { .. }
            | Self::OutputIsInput { .. }
            | Self::NoSuchStep { .. }
            | Self::NoSuchSeries { .. }
            | Self::NoSuchNode { .. }
            | Self::NoSuchTask { .. }
            | Self::NoSuchItem { .. }
            | Self::NoRunInJob { .. }
            | Self::NotUnderSlurm { .. } => ErrorKind::BadInput,
        }
    }
}

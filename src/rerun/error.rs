//! What can keep a stage from being replayed, or its verdict from being signed.

use std::path::PathBuf;

use ledger_schema::{DraftError, StageName, StagePath};
use stagelog_replay::{compare::Change, steps::NoSteps};

use super::decide::{lack::LackingPackage, trust::ForeignRisk};
use crate::{
    base::{
        error::{Error, ErrorKind, Fact},
        text::some_of,
    },
    host::environment::gpu::Device,
};

/// Most of these messages are signed into the ledger, as the reason for a `not-replayable` verdict. In those, "it"
/// is the stage.
#[derive(Debug, thiserror::Error)]
pub enum RerunError {
    #[error("the latest run of {stage} is only in the spool")]
    OnlyInSpool { stage: StageName },
    #[error("there is no GPU here, and it needs one")]
    NeedsGpu,
    #[error("it was recorded on {gpu}, and there is no GPU here")]
    RecordedOnGpu { gpu: String },
    #[error("its rerun did not compute on {device}")]
    NotOnDevice { device: Device },
    /// The recorded run had no refusal, so this one may well be due to another torch or device.
    #[error("in its rerun, {refusal}")]
    RefusedInRerun { refusal: String },
    #[error("this host cannot seal a command: {cause}")]
    CannotSeal { cause: Error },
    #[error("it cannot pass as sealed, because {why}")]
    NotSealed { why: String },
    #[error("it has no outputs to compare")]
    NoOutputs,
    #[error("it cannot be spot-checked, because {why}")]
    NoStepsToCheck { why: NoSteps },
    #[error("it cannot be spot-checked, because it kept no states")]
    NoKeptStates,
    #[error("{stage} has only the steps 0..{count}")]
    NoSuchSteps { stage: StageName, count: u64 },
    #[error("it was recorded without an image")]
    NoImage,
    #[error("{risk} was signed by someone else's key")]
    Untrusted { risk: ForeignRisk },
    #[error("{path} lies behind a link in a recorded folder")]
    BehindLink { path: StagePath },
    #[error("no copy was stored, and {change}")]
    NoCopy { change: Change },
    #[error("the recorded inputs cannot be had: {change}")]
    InputsChanged { change: Change },
    #[error("an editable install or a link leads to {target}, which is not a recorded input as it stands")]
    CannotHide { target: StagePath },
    #[error("an editable install or a link leads to {target}, which holds the replay's own folder")]
    WouldHideMirror { target: StagePath },
    #[error("the input {input} names {}, which cannot be mapped to the recorded copy here", some_of(.paths, 3))]
    InputNamesLivePaths { input: StagePath, paths: Vec<String> },
    #[error("the program {path} is not on this machine")]
    ProgramMissing { path: String },
    #[error("it imports the package {package}, which is not on this machine")]
    PackageMissing { package: LackingPackage },
    #[error(
        "it imports {module}, which is neither in the project nor installed; the record lists no packages"
    )]
    ModuleMissing { module: String },
    #[error("it imports {module}, which its image {image} has and this machine has not")]
    ModuleOfImageMissing { module: String, image: String },
    #[error("its Python environment {} is gone, and no other is active or in the project{}", .recorded.display(), missing(.packages))]
    NoPython { recorded: PathBuf, packages: Vec<String> },
    #[error("{failure}, and the project's {folder} is not here")]
    ToolchainMissing { failure: Error, folder: StagePath },
    /// ONNX Runtime is absent, and the record was made with this version.
    #[error("{source}")]
    RuntimeMissing { source: Error, version: String, is_for_gpu: bool },
    #[error("{path} cannot be compared with the record: {source}")]
    Incomparable { path: StagePath, source: Error },
    #[error("{0}")]
    ThreadPool(rayon::ThreadPoolBuildError),
    #[error("{0}")]
    Unsignable(DraftError),
}

fn missing(packages: &[String]) -> String {
    if packages.is_empty() { String::new() } else { format!("; missing: {}", some_of(packages, 20)) }
}

impl Fact for RerunError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::OnlyInSpool { .. }
            | Self::NeedsGpu
            | Self::RecordedOnGpu { .. }
            | Self::NotOnDevice { .. }
            | Self::RefusedInRerun { .. }
            | Self::CannotSeal { .. }
            | Self::NotSealed { .. }
            | Self::NoOutputs
            | Self::NoImage
            | Self::NoStepsToCheck { .. }
            | Self::NoKeptStates
            | Self::Untrusted { .. }
            | Self::BehindLink { .. }
            | Self::NoCopy { .. }
            | Self::InputsChanged { .. }
            | Self::CannotHide { .. }
            | Self::WouldHideMirror { .. }
            | Self::InputNamesLivePaths { .. }
            | Self::ProgramMissing { .. }
            | Self::PackageMissing { .. }
            | Self::ModuleMissing { .. }
            | Self::ModuleOfImageMissing { .. }
            | Self::NoPython { .. }
            | Self::ToolchainMissing { .. }
            | Self::RuntimeMissing { .. }
            | Self::Incomparable { .. }
            | Self::ThreadPool(_) => ErrorKind::Unavailable,
            Self::NoSuchSteps { .. } => ErrorKind::BadInput,
            Self::Unsignable(_) => ErrorKind::Failed,
        }
    }
}

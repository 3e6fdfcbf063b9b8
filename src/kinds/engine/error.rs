//! What can go wrong in an `engine` stage, by the step in which it goes wrong.

use ledger_schema::{Digest, StagePath, body::Check};

use super::{
    candidate::{PROFILE, WEIGHTS},
    guard::{FolderFindings, SharedDamage},
};
use crate::{
    base::error::{Error, ErrorKind, Fact},
    host::onnx::Provider,
};

/// The settings do not give inputs that the model takes. A field with a port holds its type and shape.
#[derive(Debug, thiserror::Error)]
pub enum EngineProbeError {
    #[error("the model has no input {name}")]
    NoSuchInput { name: String, known: Vec<String> },
    #[error("the model's input {input} is fixed at {port}, so it cannot take a batch of {batch}")]
    FixedBatch { input: String, port: String, batch: usize },
    #[error("the input {input} is given as {given_port}, but the model takes {port} at batch {batch}")]
    WrongShape { input: String, given_port: String, port: String, batch: usize },
    #[error("the input {input} cannot range from {smallest:?} to {largest:?}, as {port}")]
    WrongSmallestShape { input: String, smallest: Vec<usize>, largest: Vec<usize>, port: String },
    #[error("the input {input} would have the shape {shape:?}, and must have from 1 to 2^29 values")]
    ValueCount { input: String, shape: Vec<usize> },
    #[error("the range of {input} holds no integer")]
    NoInteger { input: String },
    #[error("{model}: {source}")]
    ModelFails { model: String, source: Error },
    #[error("{model} itself gives NaN in {output} for the probes")]
    ModelGivesNan { model: String, output: String },
    #[error(
        "for the probes, {model} gives nothing that the tolerance can tell from zeros, so a smoke run would check nothing"
    )]
    OnlyZeros { model: String },
}

impl Fact for EngineProbeError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

/// The engine cannot be built or loaded.
#[derive(Debug, thiserror::Error)]
pub enum BuildEngineError {
    #[error("{candidate} is for CUDA, and nothing says what this engine is for")]
    ProviderUnclear { candidate: StagePath },
    #[error("the engine is for {provider}, and --device asks for another")]
    OtherDevice { provider: Provider },
    #[error("{provider} needs a GPU, and `gpus` gives it none")]
    NoGpu { provider: Provider },
    #[error("TensorRT can run code from a model, and someone else's key signed this one")]
    UntrustedModel,
    #[error("trtexec wrote no plan")]
    NoPlan,
    #[error("trtexec dumped no output of the plan")]
    NoOutputs,
    #[error("TensorRT {major} has no {flag}: it builds a plan with the types that the model has")]
    StronglyTyped { major: u32, flag: &'static str },
    #[error("TensorRT cannot be told of the input {name}, because its name has the character {character}")]
    UnspellableInput { name: String, character: char },
    #[error("`env` lets TensorRT round to TF32, and the precision is fp32")]
    EnvAllowsTf32,
    #[error("the build changed its timing cache or missed in it, so {cache} does not pin its tactics")]
    TimingCacheChanged { cache: StagePath },
    #[error("trtexec binds {name} as {dtype} {dims}, which cannot be checked")]
    UnknownBinding { name: String, dtype: String, dims: String },
    #[error("{candidate} has gone")]
    CandidateGone { candidate: StagePath },
    #[error("{PROFILE}: {source}")]
    MalformedProfile { source: serde_json::Error },
}

impl Fact for BuildEngineError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::ProviderUnclear { .. }
            | Self::NoGpu { .. }
            | Self::StronglyTyped { .. }
            | Self::UnspellableInput { .. }
            | Self::EnvAllowsTf32
            | Self::MalformedProfile { .. } => ErrorKind::BadInput,
            Self::OtherDevice { .. } | Self::UntrustedModel => ErrorKind::Unavailable,
            Self::NoPlan
            | Self::NoOutputs
            | Self::TimingCacheChanged { .. }
            | Self::UnknownBinding { .. }
            | Self::CandidateGone { .. } => ErrorKind::Failed,
        }
    }
}

/// An engine or a folder that is already there can be neither used nor replaced.
#[derive(Debug, thiserror::Error)]
pub enum EngineReuseError {
    #[error("{candidate} is partial or has changed, and is neither trusted nor overwritten: {findings}")]
    UnknownFolder { candidate: StagePath, findings: Box<FolderFindings> },
    #[error("{from} cannot be reused: {damage}")]
    Edited { from: StagePath, damage: SharedDamage },
    #[error("{from} changed while it was being reused")]
    ChangedMeanwhile { from: String },
    #[error("there is no engine at {from}")]
    NothingToAdopt { from: StagePath },
    #[error("{from} keeps weights in {name}, where an engine has only {WEIGHTS}")]
    WeightsElsewhere { from: StagePath, name: String },
    #[error("{from} has the engine hash {found}, but is pinned to {pin}")]
    NotThePinnedEngine { from: StagePath, found: Digest, pin: Digest, has_weights: bool },
}

impl Fact for EngineReuseError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Edited { .. } | Self::ChangedMeanwhile { .. } => ErrorKind::Failed,
            Self::UnknownFolder { .. }
            | Self::NothingToAdopt { .. }
            | Self::WeightsElsewhere { .. }
            | Self::NotThePinnedEngine { .. } => ErrorKind::BadInput,
        }
    }
}

/// An engine does not pass a check, or a replay's comparison with the recorded engine.
#[derive(Debug, thiserror::Error)]
pub enum EngineCheckError {
    /// The `problems` are those that the check's event records.
    #[error("{candidate} failed its {check}: {}", problems.join("; "))]
    Failed {
        candidate: StagePath,
        check: Check,
        problems: Vec<String>,
        is_users_command: bool,
        is_batched: bool,
    },
    #[error("the recorded candidate holds a link")]
    RecordedHoldsLink,
    #[error("the rebuilt engine does not behave as the recorded one: {}", problems.join("; "))]
    BehavesOtherwise { problems: Vec<String> },
    #[error("the bytes differ, and the recorded engine gave no outputs to compare, or only zeros")]
    NothingToCompare,
}

impl Fact for EngineCheckError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Failed { .. } | Self::RecordedHoldsLink | Self::BehavesOtherwise { .. } => {
                ErrorKind::Failed
            }
            Self::NothingToCompare => ErrorKind::Unavailable,
        }
    }
}

//! What can be wrong with a pipeline file, and what can keep a pipeline from running.

use ledger_schema::{StageName, StagePath};

use crate::base::error::{ErrorKind, Fact};

/// The text of a pipeline file cannot be understood. The file and the line are put before the message.
#[derive(Debug, thiserror::Error)]
pub enum PipelineFileError {
    /// The file is not TOML. `line` is the line at fault, or of a long one, the part around the mistake.
    #[error("{}", source.message())]
    Syntax { source: Box<toml::de::Error>, line: String },
    #[error("it has no stages")]
    NoStages,
    #[error("expected a table, found a value of the type {found}")]
    NotATable { found: &'static str, expected: TableShape },
    #[error("unknown key `{key}`")]
    UnknownKey { key: String, known: Vec<String> },
    #[error("the key `{key}` is missing")]
    MissingKey { key: String },
    #[error("the stage needs a `run` or a `kind`")]
    NoRunOrKind,
    #[error("unknown kind `{kind}`")]
    UnknownKind { kind: String },
    /// A value has a type that its key does not take.
    #[error("{}", in_users_words(source.message()))]
    WrongType { source: Box<toml::de::Error> },
    #[error("{text:?} is not a name")]
    NotAName { text: String },
}

/// The tables that a pipeline file must have in some places.
#[derive(Clone, Copy, Debug)]
pub enum TableShape {
    Stage,
    Require,
    FreeDisk,
    Slurm,
}

impl Fact for PipelineFileError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

/// Replaces the names of Rust's number types in a message of serde's.
fn in_users_words(message: &str) -> String {
    message
        .replace("a nonzero u32", "a whole number from 1")
        .replace("a nonzero u64", "a whole number from 1")
        .replace("expected u32", "expected a whole number from 0")
        .replace("expected usize", "expected a whole number from 0")
        .replace("expected f64", "expected a number")
}

/// The stages of a pipeline file cannot be put into an order.
#[derive(Debug, thiserror::Error)]
pub enum StageOrderingError {
    #[error("the stages {first} (line {first_line}) and {second} both write {path}")]
    SharedOutput { first: StageName, first_line: usize, second: StageName, path: StagePath },
    #[error("`after` names no stage: {name}")]
    UnknownAfter { name: String, known: Vec<String> },
    #[error("`lock` must name a stage of the kind lock, and {name} is none")]
    NotALock { name: StageName },
    /// `known` has the stages that do give an image.
    #[error("`image` must name a stage that pins or builds an image, and {name} is none")]
    NotAnImage { name: String, known: Vec<String> },
    /// Each of `stages` needs the next, and the last is the first again.
    #[error("the stages form a cycle: {}", stages.join(" needs "))]
    Cycle { stages: Vec<String> },
}

impl Fact for StageOrderingError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

/// A pipeline, or one of its stages, cannot be run as asked.
#[derive(Debug, thiserror::Error)]
pub enum PipelineRunError {
    #[error("{file} has no stage {name:?}")]
    UnknownStage { file: StagePath, name: String, known: Vec<String> },
    #[error("{other_file} has a stage {name} too, and a ledger knows stages by name alone")]
    NameTaken { other_file: StagePath, name: StageName },
    #[error("it has changed in {file} since its job was submitted")]
    ChangedSinceSubmitted { file: StagePath },
    #[error("Slurm job {job_id} is still at work on an earlier form of it, or on earlier inputs")]
    EarlierJobAtWork { job_id: u64 },
}

impl Fact for PipelineRunError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::UnknownStage { .. } | Self::NameTaken { .. } | Self::ChangedSinceSubmitted { .. } => {
                ErrorKind::BadInput
            }
            Self::EarlierJobAtWork { .. } => ErrorKind::Unavailable,
        }
    }
}

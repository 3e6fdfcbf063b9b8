//! What can be wrong with a pipeline file, and what can keep a pipeline from running.

use ledger_schema::{StageName, StagePath};

use super::{parameters::MOST_PARAMETERS, sweep::MOST_POINTS};
use crate::base::error::{ErrorKind, Fact};

/// The text of a pipeline file cannot be understood. The file and the line are put before the message.
#[derive(Debug, thiserror::Error)]
pub enum PipelineFileError {
    /// The file is not TOML. `line` is the line at fault, or of a long one, the part around the mistake.
    #[error("{}", source.message())]
    Syntax { source: Box<toml::de::Error>, line: String },
    #[error("it has more than a million commas, dots, quotes, brackets and lines")]
    TooManyValues,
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
    Rule,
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

/// Something is wrong with a stage's parameters, its sweep or its rules, or with a value that is tried.
#[derive(Debug, thiserror::Error)]
pub enum ExperimentError {
    #[error("{{{{{name}}}}} is neither an axis of the stage nor among its params")]
    UnknownPlaceholder { name: String, known: Vec<String> },
    #[error("the stage has {{{{{name}}}}} from two files")]
    AmbiguousPlaceholder { name: String },
    #[error("{{{{{name}}}}} is a table or a list, or has a NUL, and so cannot stand there")]
    NoWord { name: String },
    #[error("{{{{{name}}}}} has characters that cannot be kept as text in that part of the script")]
    UnsafePlace { name: String },
    #[error("the name of a file has a dot, and no quotes")]
    UnquotedFileName,
    #[error("{file} is a program, and parameters are read only from YAML, TOML and JSON")]
    PythonParameters { file: StagePath },
    #[error("the stage has more than {MOST_PARAMETERS} parameters")]
    TooManyParameters,
    #[error("`matrix` needs axes, or the name of another sweep")]
    NoAxes,
    #[error("the axis {name} needs a plain name, and a list of values")]
    BadAxis { name: String },
    #[error("`matrix` names no sweep above it: {name}")]
    UnknownSweep { name: String, known: Vec<String> },
    #[error("the sweep has more than {MOST_POINTS} points")]
    TooManyPoints,
    #[error("two points of the sweep are both called {label}")]
    RepeatedPoint { label: String },
    #[error("the working folder {folder} is outside the project")]
    WorkdirOutside { folder: StagePath },
    #[error("a rule needs a `metric` with a finite `min` or `max`, or `replayed = true`")]
    EmptyRule,
    #[error("no stage depends on {key}")]
    UnusedKey { key: String, known: Vec<String> },
    #[error("both {} and {} have {key}", files[0], files[1])]
    KeyInTwoFiles { key: String, files: [StagePath; 2] },
    #[error("a stage writes {file}")]
    WrittenParameters { file: StagePath },
}

impl Fact for ExperimentError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

/// The stages of a pipeline file cannot be put into an order.
#[derive(Debug, thiserror::Error)]
pub enum StageOrderingError {
    #[error("the stages {first} (line {first_line}) and {second} both write {path}")]
    SharedOutput { first: StageName, first_line: usize, second: StageName, path: StagePath },
    #[error("`{key}` names no stage: {name}")]
    UnknownName { key: &'static str, name: String, known: Vec<String> },
    #[error("there are two stages {name}")]
    RepeatedName { name: StageName },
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
    #[error("its paths have changed with the parameters that an earlier stage has just written")]
    PathsChanged,
    #[error("its rule is about {stage}, which is frozen, and whose last run is not of the present files")]
    StaleJudge { stage: StageName },
    #[error("it is frozen, and its output {path} is missing")]
    FrozenWithoutOutput { stage: StageName, path: StagePath },
}

impl Fact for PipelineRunError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::UnknownStage { .. } | Self::NameTaken { .. } | Self::ChangedSinceSubmitted { .. } => {
                ErrorKind::BadInput
            }
            Self::EarlierJobAtWork { .. } | Self::PathsChanged | Self::FrozenWithoutOutput { .. } => {
                ErrorKind::Unavailable
            }
            Self::StaleJudge { .. } => ErrorKind::Failed,
        }
    }
}

//! What can go wrong in reading benchmark results, and in comparing them.

use ledger_schema::body::Comparison;

use super::wording::{describe, percent};
use crate::base::{
    error::{ErrorKind, Fact},
    text::some_of,
};

/// Why result files cannot be read into measurements. Where a message says "it", the caller puts the file or the
/// row before it.
#[derive(Debug, thiserror::Error)]
pub enum BenchReadError {
    #[error("the folder {path} has no JSON or CSV file")]
    NoResultFiles { path: String },
    #[error("it is not valid JSON: {source}")]
    InvalidJson { source: serde_json::Error },
    #[error("it starts with a comment, which JSON does not allow")]
    JsonComment,
    #[error("it has no rows")]
    NoRows,
    #[error("it has no `rows`, and is in no other format that is known")]
    UnknownFormat,
    #[error("{path} is from {format}, but {first_path} is from {first_format}")]
    MixedFormats { path: String, format: &'static str, first_path: String, first_format: &'static str },
    #[error("the key {key} is a duplicate of {earlier_place}")]
    DuplicateKey { key: String, earlier_place: String, is_custom_format: bool },
    #[error("it has no metric {metric}")]
    NoSuchMetric { metric: String, known: Vec<String> },

    #[error("it has no {field}")]
    NoSuchField { field: String, known: Vec<String> },
    #[error("{field} is not a number")]
    NotANumber { field: String },
    #[error("{field} is {number}, which is not an integer")]
    NotAnInteger { field: String, number: f64 },
    #[error("{field} is neither text nor a number")]
    NotText { field: String },
    #[error("{field} is {value}, which is not finite and positive")]
    NotPositive { field: String, value: f64 },

    #[error("the benchmark failed: its {field} is {}", console::truncate_str(json, 200, "…"))]
    ReportsFailure { field: String, json: String },
    #[error("the benchmark {name} was skipped: {reason}")]
    Skipped { name: String, reason: String },
    #[error("the benchmark failed: a run has the exit code {code}")]
    RunFailed { code: f64 },
    #[error("the benchmark failed: {completed} of {sent} requests completed")]
    RequestsFailed { completed: f64, sent: f64 },

    #[error("it is a duplicate of {earlier_place}")]
    CriterionFileTwice { earlier_place: String },
    #[error("it holds a name, and no measurement")]
    CriterionNameAlone,
    #[error("its `times` and `iters` differ in length")]
    CriterionSamplesUneven,
    #[error("it holds the change between two runs, and no run")]
    CriterionChange,

    #[error("{path} has no column {field}")]
    NoValueColumn { path: String, field: String },
    #[error("the last row, {key}, sums up the others and is no result")]
    SummaryRow { key: String },
    #[error("its rows may be {one} or {other}")]
    AmbiguousRows { one: String, other: String },
    #[error("{field} is a list of samples, so its row is not one")]
    RowHasSamples { field: String },
}

impl Fact for BenchReadError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

/// Why two runs cannot be compared, or why their comparison does not pass.
#[derive(Debug, thiserror::Error)]
pub enum BenchJudgeError {
    #[error("the first side is from {first}, but the second from {second}")]
    DifferentFormats { first: &'static str, second: &'static str },
    #[error(
        "the two sides measure different things. Only on the first: {}. Only on the second: {}",
        listed_or_none(only_first),
        listed_or_none(only_second)
    )]
    DifferentMeasurements { only_first: Vec<String>, only_second: Vec<String> },
    #[error("a regression needs to know whether more {metric} is better")]
    NoDirection { metric: String },
    #[error("too noisy to judge at {}: {}", percent(*threshold), first_few(pairs))]
    TooNoisy { threshold: f64, pairs: Vec<Comparison> },
    #[error("past the limit of {}: {}", percent(*threshold), first_few(pairs))]
    PastLimit { threshold: f64, pairs: Vec<Comparison> },
}

impl Fact for BenchJudgeError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::DifferentFormats { .. } | Self::DifferentMeasurements { .. } | Self::NoDirection { .. } => {
                ErrorKind::BadInput
            }
            // Noise is a fault of the machine that measured, and says nothing about what it measured.
            Self::TooNoisy { .. } => ErrorKind::Unavailable,
            Self::PastLimit { .. } => ErrorKind::Failed,
        }
    }
}

fn listed_or_none(names: &[String]) -> String {
    if names.is_empty() { "none".to_owned() } else { some_of(names, 100) }
}

fn first_few(pairs: &[Comparison]) -> String {
    let described: Vec<String> = pairs.iter().map(describe).collect();
    some_of(&described, 3)
}

//! Why extracts cannot be audited, or why they do not pass.

use crate::base::{
    error::{ErrorKind, Fact},
    text::count,
};

#[derive(Debug, thiserror::Error)]
pub enum ExtractAuditError {
    #[error("{path} has no header with a column Step")]
    NoHeader { path: String },
    #[error("{path} has no rows")]
    NoRows { path: String },
    #[error("{path} holds totals, not a time series")]
    TotalsForSeries { path: String },
    #[error("{path} has no column {column} where an item extract has it")]
    NotAnItemExtract { path: String, column: &'static str },
    #[error("{path} has no column {item}")]
    ItemNotInSeries { path: String, item: String, known: Vec<String> },
    #[error("the audit found {}; the first is at {first}", count(*problems, "problem"))]
    ProblemsFound { problems: usize, first: String },
}

impl Fact for ExtractAuditError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::NoHeader { .. }
            | Self::NoRows { .. }
            | Self::TotalsForSeries { .. }
            | Self::NotAnItemExtract { .. }
            | Self::ItemNotInSeries { .. } => ErrorKind::BadInput,
            Self::ProblemsFound { .. } => ErrorKind::Failed,
        }
    }
}

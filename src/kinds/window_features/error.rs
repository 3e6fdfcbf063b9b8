//! What can be wrong with the tables of a `window-features` stage. Each message follows a table's name, or its line.

use crate::base::{
    error::{ErrorKind, Fact},
    text::{count, some_of},
};

#[derive(Debug, thiserror::Error)]
pub enum WindowError {
    #[error("the row has {}, but `factors` and `keep` need {needed}", count(*found, "column"))]
    TooFewLabels { found: usize, needed: usize },
    #[error(
        "{factor} is {value} in column {column}, which is not one of its levels ({})",
        some_of(levels, 20)
    )]
    UnknownLevel { factor: String, value: f64, column: usize, levels: Vec<f64> },
    #[error("{name} is {value} in column {column}, which is not an integer below 2^53")]
    NotAnInteger { name: String, value: f64, column: usize },
    #[error("the row has {}, but {seconds} s at {rate} Hz make {expected}", count(*found, "column"))]
    WrongSampleCount { found: usize, expected: usize, seconds: f64, rate: f64 },
    #[error("it has {}, but {labels} has {expected}", count(*found, "row"))]
    WrongRowCount { found: usize, expected: usize, labels: String },
    #[error("the sum of a window of row {row} is too large for a double")]
    SumTooLarge { row: usize },
}

impl Fact for WindowError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

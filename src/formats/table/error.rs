//! What can be wrong with a table of numbers.

use std::io;

use crate::base::{
    error::{ErrorKind, Fact},
    text::count,
};

#[derive(Debug, thiserror::Error)]
pub enum NumberTableError {
    #[error("it cannot be read: {cause}")]
    Unreadable { cause: io::Error },
    #[error("it cannot be read: the line is longer than 64 MiB")]
    LongLine,
    #[error("it has no rows of numbers")]
    NoRows,
    #[error("the row has {}, but line {first_line} has {first_columns}", count(*columns, "column"))]
    Ragged { columns: usize, first_line: u64, first_columns: usize },
    #[error("the header has {name} in column {found}, but the stage takes column {expected} for it")]
    MisplacedColumn { name: String, found: usize, expected: usize },
    #[error("column {column} is empty")]
    EmptyCell { column: usize },
    #[error("column {column} holds {text:?}, which is not a finite number")]
    NotFinite {
        column: usize,
        /// The start of the cell.
        text: String,
        /// Whether the cell starts as a gzip file does.
        is_gzip: bool,
    },
}

impl Fact for NumberTableError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

//! What can go wrong in a `split` stage. Each message follows the name of the file that it is about.

use std::fmt;

use serde_json::Value;

use super::{records::MOST_COMBINATIONS, rule::SplitPart};
use crate::base::{
    error::{ErrorKind, Fact},
    text::{count, some_of},
};

/// The data cannot be split.
#[derive(Debug, thiserror::Error)]
pub enum SplitError {
    #[error("it does not say how many levels its factors have")]
    LevelsUnknown,
    #[error("the levels {levels:?} must make from 1 to {MOST_COMBINATIONS} combinations")]
    CombinationCount { levels: Vec<usize> },
    #[error("h and groups must have the shapes [rows, {factors}] and [rows], not {h:?} and {groups:?}")]
    WrongShapes { factors: usize, h: Vec<usize>, groups: Vec<usize> },
    #[error("row {row} of h is {combination:?}, outside the levels {levels:?}")]
    OutsideLevels { row: usize, combination: Vec<i64>, levels: Vec<usize> },
    #[error("it has a tensor `masks`, and a .pt file needs that name")]
    MasksNameTaken,
}

impl Fact for SplitError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

/// Masks that were made elsewhere cannot be read, or are not the rule's.
#[derive(Debug, thiserror::Error)]
pub enum MaskError {
    #[error("{source}")]
    NotJson { source: serde_json::Error },
    #[error("it has no list `{part}`")]
    NoList { part: SplitPart },
    #[error("a mask needs one boolean for each of the {rows} rows, and this has {}", count(*items, "item"))]
    NotOneFlagEach { rows: usize, items: usize },
    #[error("{item} is not the number of one of the {rows} rows, counted from 0")]
    NotARow { item: Value, rows: usize },
    #[error("{}", faults.iter().map(MaskFault::to_string).collect::<Vec<_>>().join("; "))]
    Faulty { faults: Vec<MaskFault> },
}

impl Fact for MaskError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::NotJson { .. }
            | Self::NoList { .. }
            | Self::NotOneFlagEach { .. }
            | Self::NotARow { .. } => ErrorKind::BadInput,
            Self::Faulty { .. } => ErrorKind::Failed,
        }
    }
}

/// One way in which given masks break the rule.
#[derive(Debug)]
pub enum MaskFault {
    /// Source rows lie too near to a group that is held out. The other fields describe the first of them.
    Leak { leaking_rows: usize, row: usize, group: i64, held_group: i64 },
    /// A mask disagrees with the rule about these rows.
    Differs { part: SplitPart, rows: Vec<usize> },
}

impl fmt::Display for MaskFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Leak { leaking_rows, row, group, held_group } => write!(
                f,
                "a leak across the embargo in {} (row {row} is in group {group}, and group {held_group} is held out)",
                count(*leaking_rows, "source row")
            ),
            Self::Differs { part, rows } => {
                write!(
                    f,
                    "{part} differs from the rule in {} ({})",
                    count(rows.len(), "row"),
                    some_of(rows, 5)
                )
            }
        }
    }
}

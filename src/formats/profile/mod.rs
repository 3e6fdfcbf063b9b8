//! Reads, merges and extracts the HDF5 profiles that Slurm gathers of a job. It does what sh5util does, with no
//! Slurm and no libhdf5.
//!
//! A profile has steps, a step has nodes, a node has series such as `Tasks` or `Energy`, and a series has one
//! table of samples, or one for each task.
//!
//! Invariant: where sh5util is right, the text is its own, byte for byte. So floats are added in the order of
//! their rows, as it adds them, and not exactly. That order is fixed, so the result is the same everywhere.

pub mod audit;
mod error;
pub mod extract;
mod flaws;
mod hdf5;
mod item_extract;
pub mod merge;
pub mod nodes;
mod number;
mod query;
mod steps;
pub mod summary;
#[cfg(test)]
mod testing;

use std::collections::BTreeMap;

#[cfg(any(test, feature = "fuzz"))]
pub use self::hdf5::read_node;
use self::number::ProfileNumber;
pub use self::{
    error::ProfileError,
    hdf5::read_merged,
    query::{Query, SeriesSelection},
    steps::{JobSteps, JobStepsError},
};

/// This series has a table for each task, with its use of the processor, the memory and the disks.
const TASKS: &str = "Tasks";
/// This column is the first of every table.
const ELAPSED: &str = "ElapsedTime";

/// All that was sampled of one job.
#[derive(Default, PartialEq)]
pub struct JobProfile {
    /// The nodes, by step and then by name. Names are ordered as text, as sh5util lists them.
    steps: BTreeMap<String, BTreeMap<String, NodeProfile>>,
}

impl JobProfile {
    fn node(&self, step: &str, name: &str) -> Option<&NodeProfile> {
        self.steps.get(step)?.get(name)
    }

    fn insert(&mut self, step: String, name: String, node: NodeProfile) {
        self.steps.entry(step).or_default().insert(name, node);
    }
}

/// All that was sampled of one step on one node.
#[derive(PartialEq)]
pub struct NodeProfile {
    attributes: BTreeMap<String, hdf5_pure::AttrValue>,
    /// The tables, by series and then by task. A series of the whole node has one table, with no task.
    series: BTreeMap<String, BTreeMap<Option<String>, SampleTable>>,
}

/// A table with one row for each time at which Slurm took a sample.
#[derive(PartialEq)]
struct SampleTable {
    columns: Vec<SampleColumn>,
    /// The bits of each cell, row by row. As bits, even a NaN is copied exactly, and equals itself.
    cells: Vec<u64>,
}

#[derive(PartialEq)]
struct SampleColumn {
    name: String,
    /// Whether the cells are float64. Otherwise they are uint64.
    is_float: bool,
}

impl SampleTable {
    fn rows(&self) -> usize {
        self.cells.len() / self.columns.len()
    }

    /// Returns the position of the column with this name.
    fn find(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.name == name)
    }

    fn cell(&self, row: usize, column: usize) -> ProfileNumber {
        let bits = self.cells[row * self.columns.len() + column];
        if self.columns[column].is_float {
            ProfileNumber::Float(f64::from_bits(bits))
        } else {
            ProfileNumber::Integer(bits.into())
        }
    }

    /// Returns the time of a row, in seconds from the start of its step.
    fn elapsed(&self, row: usize) -> ProfileNumber {
        self.cell(row, 0)
    }

    /// Returns the values of a column, or none if the table has no such column.
    fn values(&self, name: &str) -> impl Iterator<Item = ProfileNumber> {
        self.find(name).into_iter().flat_map(|column| self.values_at(column))
    }

    fn values_at(&self, column: usize) -> impl Iterator<Item = ProfileNumber> {
        (0..self.rows()).map(move |row| self.cell(row, column))
    }
}

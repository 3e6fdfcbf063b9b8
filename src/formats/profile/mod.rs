//! The HDF5 profiles that Slurm gathers of a job: what sh5util does, with no Slurm and no libhdf5.
//!
//! Invariant: where sh5util is right, the text is its own, byte for byte. So floats are added in the order of
//! their rows, as it adds them, and not exactly. That order is fixed, so the result is the same everywhere.

pub mod audit;
pub mod extract;
mod hdf5;
pub mod merge;
pub mod nodes;
mod number;
mod query;
pub mod summary;

use std::collections::BTreeMap;

#[cfg(any(test, feature = "fuzz"))]
pub use self::hdf5::read_node;
use self::number::Number;
pub use self::{
    hdf5::read_merged,
    query::{JobSteps, Query},
};

const TASKS: &str = "Tasks";
/// The first column of every table.
const ELAPSED: &str = "ElapsedTime";

/// The nodes of each step. Names are ordered as text, as sh5util lists them.
#[derive(Default, PartialEq)]
pub struct Profile(BTreeMap<String, BTreeMap<String, Node>>);

#[derive(PartialEq)]
pub struct Node {
    attributes: BTreeMap<String, hdf5_pure::AttrValue>,
    /// By series, and then by task. A series of the whole node has one table, with no task.
    series: BTreeMap<String, BTreeMap<Option<String>, Table>>,
}

#[derive(PartialEq)]
struct Table {
    columns: Vec<Column>,
    /// The bits of each cell, row by row.
    cells: Vec<u64>,
}

#[derive(PartialEq)]
struct Column {
    name: String,
    is_float: bool,
}

impl Table {
    fn rows(&self) -> usize {
        self.cells.len() / self.columns.len()
    }

    fn find(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.name == name)
    }

    fn cell(&self, row: usize, column: usize) -> Number {
        let bits = self.cells[row * self.columns.len() + column];
        if self.columns[column].is_float {
            Number::Float(f64::from_bits(bits))
        } else {
            Number::Integer(bits.into())
        }
    }

    /// Nothing, if it has no such column.
    fn values(&self, name: &str) -> impl Iterator<Item = Number> {
        self.find(name)
            .into_iter()
            .flat_map(move |column| (0..self.rows()).map(move |row| self.cell(row, column)))
    }
}

//! Tables whose cells have types, as those of Parquet, Arrow, SQLite and spreadsheets do.
//!
//! Invariant: a table is read a batch of rows at a time, and where the batches end is no content. Only an
//! `unordered` table is held in memory whole.

mod arrow_cells;
mod cell;
mod compare;

use std::{borrow::Cow, sync::Arc};

use arrow_array::{ArrayRef, cast::AsArray as _};
use ledger_schema::{Digest, Hasher};
use rayon::prelude::*;

pub use self::{arrow_cells::type_name as arrow_type_name, cell::TypedCell};
use super::{Terms, pointer};
use crate::{
    base::{os::signals, text::count},
    formats::{
        blob::Blob,
        fault::{ReadLimit, ReadResult},
    },
};

/// A file that holds one table has it under this name, which reports leave out.
pub const ONLY_TABLE: &str = "table";
/// Rows are sorted in memory, of which they may take about this much.
const LARGEST_SORTED_BYTES: usize = 512 << 20;
/// A reader that makes its own batches ends each after about this much memory.
const BATCH_BYTES: usize = 1 << 20;
/// The encoded cells of a column are hashed in pieces of about this size.
const HASHED_BYTES: usize = 64 << 10;

pub type BatchReceiver<'a> = dyn FnMut(RowBatch) -> ReadResult<()> + 'a;
/// Gives all rows of a table to a receiver, in order. It may be called any number of times.
type BatchSource = dyn Fn(&mut BatchReceiver<'_>) -> ReadResult<()> + Send + Sync;

#[derive(Clone)]
pub struct TypedTable {
    pub columns: Vec<TypedColumn>,
    /// The number that reports give the first row. In a sheet with a header it is 2.
    pub first_row: u64,
    /// The file whose allowance pays for the cells. A few bytes can stand for any number of them.
    pub file: Blob,
    pub source: Arc<BatchSource>,
}

#[derive(Clone, PartialEq)]
pub struct TypedColumn {
    pub name: String,
    /// The name of its type, which goes into content digests.
    pub type_name: String,
}

pub struct RowBatch {
    pub rows: usize,
    pub columns: Vec<ColumnValues>,
}

/// The cells of one column in one batch.
pub enum ColumnValues {
    Arrow(ArrayRef),
    /// A dictionary whose values have an order, as pandas' ordered categories do. Each cell has its rank too.
    Ranked(ArrayRef),
    Cells(Vec<TypedCell>),
    /// Every cell counts as null.
    Volatile,
}

impl ColumnValues {
    fn cell(&self, row: usize, file: &Blob) -> ReadResult<Cow<'_, TypedCell>> {
        match self {
            Self::Arrow(array) => Ok(Cow::Owned(arrow_cells::cell(array, row, file)?)),
            Self::Ranked(array) => {
                let rank = arrow_cells::cell(array.as_any_dictionary().keys(), row, file)?;
                let rank = TypedCell::Spelled(format!("rank {rank}"));
                Ok(Cow::Owned(TypedCell::Parts(vec![arrow_cells::cell(array, row, file)?, rank])))
            }
            Self::Cells(cells) => Ok(Cow::Borrowed(&cells[row])),
            Self::Volatile => Ok(Cow::Owned(TypedCell::Null)),
        }
    }
}

impl RowBatch {
    fn row(&self, row: usize, file: &Blob) -> ReadResult<Vec<TypedCell>> {
        let mut cells = Vec::with_capacity(self.columns.len());
        for column in &self.columns {
            cells.push(column.cell(row, file)?.into_owned());
        }
        Ok(cells)
    }
}

/// Gathers single rows into batches.
pub struct RowBatcher<'a, 'b> {
    receiver: &'a mut BatchReceiver<'b>,
    columns: Vec<Vec<TypedCell>>,
    rows: usize,
    bytes: usize,
}

impl<'a, 'b> RowBatcher<'a, 'b> {
    pub fn new(width: usize, receiver: &'a mut BatchReceiver<'b>) -> Self {
        Self { receiver, columns: vec![Vec::new(); width], rows: 0, bytes: 0 }
    }

    /// Adds a row, which must have a cell for each column.
    pub fn push(&mut self, row: Vec<TypedCell>) -> ReadResult<()> {
        for (column, cell) in self.columns.iter_mut().zip(row) {
            self.bytes += cell.memory_bytes();
            column.push(cell);
        }
        self.rows += 1;
        if self.bytes >= BATCH_BYTES { self.flush() } else { Ok(()) }
    }

    /// Passes on the rows that have been gathered. It must be called after the last row.
    pub fn flush(&mut self) -> ReadResult<()> {
        let columns = self.columns.iter_mut().map(|cells| ColumnValues::Cells(std::mem::take(cells)));
        let batch = RowBatch { rows: std::mem::take(&mut self.rows), columns: columns.collect() };
        self.bytes = 0;
        (self.receiver)(batch)
    }
}

impl TypedTable {
    pub fn brief(&self) -> String {
        format!("a table of {}", count(self.columns.len(), "column"))
    }

    /// Whether `terms` leave some column to compare.
    pub fn has_values(&self, terms: Terms<'_>) -> bool {
        self.columns.iter().any(|column| !pointer::names_column(terms, &column.name))
    }

    /// Gives the rows to `receiver` as `terms` have them: without volatile cells, and sorted if their order is free.
    fn read(&self, terms: Terms<'_>, receiver: &mut BatchReceiver<'_>) -> ReadResult<()> {
        if !terms.unordered {
            return self.read_in_file_order(terms, receiver);
        }
        let mut rows = Vec::new();
        let mut room_bytes = LARGEST_SORTED_BYTES;
        self.read_in_file_order(terms, &mut |batch| {
            for row in 0..batch.rows {
                let cells = batch.row(row, &self.file)?;
                let bytes = size_of_val(&cells) + cells.iter().map(TypedCell::memory_bytes).sum::<usize>();
                room_bytes = room_bytes.checked_sub(bytes).ok_or(ReadLimit::UnorderedRows)?;
                rows.push(cells);
            }
            Ok(())
        })?;
        rows.par_sort_unstable_by(|a, b| cell::compare_rows(a, b));

        let mut batcher = RowBatcher::new(self.columns.len(), receiver);
        for row in rows {
            batcher.push(row)?;
        }
        batcher.flush()
    }

    fn read_in_file_order(&self, terms: Terms<'_>, receiver: &mut BatchReceiver<'_>) -> ReadResult<()> {
        let are_volatile: Vec<_> =
            self.columns.iter().map(|column| pointer::names_column(terms, &column.name)).collect();
        (self.source)(&mut |mut batch| {
            signals::check()?;
            self.file.charge((batch.rows as u64).saturating_mul(batch.columns.len().max(1) as u64))?;
            for (values, &is_volatile) in batch.columns.iter_mut().zip(&are_volatile) {
                if is_volatile {
                    *values = ColumnValues::Volatile;
                }
            }
            receiver(batch)
        })
    }

    /// Returns the number of rows, and a digest of the cells of each column.
    pub fn column_digests(&self, terms: Terms<'_>) -> ReadResult<(u64, Vec<Digest>)> {
        let mut rows = 0;
        let mut hashers: Vec<_> = self.columns.iter().map(|_| Hasher::default()).collect();
        self.read(terms, &mut |batch| {
            rows += batch.rows as u64;
            let columns = hashers.par_iter_mut().zip(&batch.columns);
            columns.try_for_each(|(hasher, values)| self.hash_cells(values, batch.rows, hasher))
        })?;
        Ok((rows, hashers.into_iter().map(Hasher::finish).collect()))
    }

    fn hash_cells(&self, values: &ColumnValues, rows: usize, hasher: &mut Hasher) -> ReadResult<()> {
        let mut encoded = Vec::new();
        for row in 0..rows {
            values.cell(row, &self.file)?.encode(&mut encoded);
            if encoded.len() >= HASHED_BYTES {
                hasher.update(&encoded);
                encoded.clear();
            }
        }
        hasher.update(&encoded);
        Ok(())
    }
}

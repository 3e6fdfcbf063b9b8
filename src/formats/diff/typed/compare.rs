//! Compares two typed tables by column and row. Each is decoded on a thread of its own.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::mpsc,
    thread,
};

use ledger_schema::body::{DifferenceKind, Tolerance};

use super::{ColumnValues, RowBatch, TypedCell, TypedColumn, TypedTable, arrow_cells};
use crate::{
    base::text::count,
    formats::{
        diff::{
            Terms,
            changes::{Bag, share},
            harmless,
            numbers::Tally,
            place::DiffPlace,
            walk::Walk,
            weak::ExactValue,
        },
        fault::{Malformed, ReadResult},
    },
};

/// This many rows are compared at once. Only if they differ are their cells looked at.
const COMPARED_ROWS: usize = 8192;
/// Past this many cells in rows that differ, a table is too large to sort, so another order of rows is not sought.
const MOST_REORDERED_CELLS: u64 = 16_000_000;

/// A column that both tables have, by its position in each.
#[derive(Clone, Copy)]
struct ColumnPair {
    left: usize,
    right: usize,
}

/// Takes the rows of a table from the thread that decodes it.
struct RowCursor<'a> {
    table: &'a TypedTable,
    batches: mpsc::Receiver<ReadResult<RowBatch>>,
    batch: RowBatch,
    /// The first row of `batch` that has not been compared.
    start: usize,
    passed_rows: u64,
}

impl<'a> RowCursor<'a> {
    fn spawn(scope: &'a thread::Scope<'a, '_>, table: &'a TypedTable, terms: Terms<'a>) -> Self {
        let (sender, batches) = mpsc::sync_channel(1);
        scope.spawn(move || {
            // A send fails only if the comparison has ended, and then any fault stops the reading.
            let mut send = |batch| sender.send(Ok(batch)).map_err(|_| Malformed::CutShort.into());
            if let Err(fault) = table.read(terms, &mut send) {
                let _ = sender.send(Err(fault));
            }
        });
        Self { table, batches, batch: RowBatch { rows: 0, columns: Vec::new() }, start: 0, passed_rows: 0 }
    }

    /// Returns how many rows are at hand, which is 0 only at the end of the table.
    fn ready_rows(&mut self) -> ReadResult<usize> {
        while self.start == self.batch.rows {
            let Ok(batch) = self.batches.recv() else { return Ok(0) };
            self.batch = batch?;
            self.start = 0;
        }
        Ok(self.batch.rows - self.start)
    }

    fn pass(&mut self, rows: usize) {
        self.start += rows;
        self.passed_rows += rows as u64;
    }

    /// Passes all rows that are left, and returns how many the table has.
    fn finish(mut self) -> ReadResult<u64> {
        loop {
            match self.ready_rows()? {
                0 => return Ok(self.passed_rows),
                rows => self.pass(rows),
            }
        }
    }
}

/// The cells of one column that differ in one way.
struct ChangedCells {
    count: u64,
    tally: Tally,
    first_row: u64,
    first_values: [String; 2],
    exact: Option<ExactValue>,
}

#[derive(Default)]
struct TypedChanges {
    /// The changes by the column's position on the left, and by whether they are in numbers, which a tolerance may
    /// cover.
    cells: BTreeMap<(usize, bool), ChangedCells>,
    /// Whether each column has been seen to hold something other than times, changed or not.
    has_results: Vec<bool>,
    /// The rows that differ. Those that are equal would add the same to both bags.
    left_rows: Bag,
    right_rows: Bag,
    is_too_large_to_sort: bool,
}

impl TypedChanges {
    /// Compares the next `rows` rows of two tables.
    fn compare_rows(
        &mut self,
        [left, right]: [&RowCursor<'_>; 2],
        rows: usize,
        pairs: &[ColumnPair],
        tolerance: Option<Tolerance>,
    ) -> ReadResult<()> {
        let mut has_changed = vec![false; rows];
        for pair in pairs {
            let a = &left.batch.columns[pair.left];
            let b = &right.batch.columns[pair.right];
            if let (ColumnValues::Arrow(a), ColumnValues::Arrow(b)) = (a, b)
                && arrow_cells::are_surely_equal(&a.slice(left.start, rows), &b.slice(right.start, rows))
            {
                continue;
            }
            for (offset, has_changed) in has_changed.iter_mut().enumerate() {
                let left_cell = a.cell(left.start + offset, &left.table.file)?;
                let right_cell = b.cell(right.start + offset, &right.table.file)?;
                if !self.has_results[pair.left] && !are_times(&left_cell, &right_cell) {
                    self.has_results[pair.left] = true;
                }
                if left_cell != right_cell {
                    *has_changed = true;
                    let row = left.table.first_row + left.passed_rows + offset as u64;
                    self.add_cell(left.table, pair.left, row, [&left_cell, &right_cell], tolerance);
                }
            }
        }

        for offset in (0..rows).filter(|&offset| has_changed[offset]) {
            self.is_too_large_to_sort |= self.left_rows.count * pairs.len() as u64 > MOST_REORDERED_CELLS;
            if self.is_too_large_to_sort {
                break;
            }
            self.left_rows.add(left.batch.row(left.start + offset, &left.table.file)?);
            self.right_rows.add(right.batch.row(right.start + offset, &right.table.file)?);
        }
        Ok(())
    }

    fn add_cell(
        &mut self,
        table: &TypedTable,
        column: usize,
        row: u64,
        [a, b]: [&TypedCell; 2],
        tolerance: Option<Tolerance>,
    ) {
        let mut tally = Tally::default();
        let are_numbers = a.tally_numbers(b, tolerance, &mut tally);
        let changes = self.cells.entry((column, are_numbers)).or_insert_with(|| ChangedCells {
            count: 0,
            tally: Tally::default(),
            first_row: row,
            first_values: [a.to_string(), b.to_string()],
            exact: match (a.number(), b.number()) {
                (Some(a), Some(b)) => ExactValue::of(&table.columns[column].name, a, b),
                _ => None,
            },
        });
        changes.count += 1;
        if are_numbers {
            changes.tally.add(&tally);
        }
    }

    /// Returns the first row that differs, if the tables have the same rows in another order. An order that the
    /// tolerance covers does not count.
    fn first_out_of_order(&self) -> Option<u64> {
        let is_beyond_tolerance =
            self.cells.iter().any(|(&(_, are_numbers), changes)| !are_numbers || changes.tally.beyond > 0);
        // If only one column has changed, its values may as well be other results.
        let changed_columns: BTreeSet<_> = self.cells.keys().map(|&(column, _)| column).collect();
        if changed_columns.len() < 2 {
            return None;
        }
        if self.is_too_large_to_sort || self.left_rows != self.right_rows || !is_beyond_tolerance {
            return None;
        }
        self.cells.values().map(|changes| changes.first_row).min()
    }
}

fn are_times(a: &TypedCell, b: &TypedCell) -> bool {
    match (a, b) {
        (TypedCell::Null, TypedCell::Null) => true,
        (TypedCell::Text(a), TypedCell::Text(b)) => harmless::are_times(a.as_bytes(), b.as_bytes()),
        _ => harmless::are_times(a.to_string().as_bytes(), b.to_string().as_bytes()),
    }
}

impl Walk<'_> {
    pub fn typed_tables(&mut self, place: &DiffPlace, a: &TypedTable, b: &TypedTable) -> ReadResult<()> {
        let place = &DiffPlace { is_json: false, ..place.clone() };
        let found_before = self.found.count();
        let pairs = self.pair_columns(place, a, b);
        let have_same_columns = self.found.count() == found_before;

        let terms = self.terms;
        let mut changes = TypedChanges { has_results: vec![false; a.columns.len()], ..Default::default() };
        let [left_rows, right_rows] = thread::scope(|scope| -> ReadResult<_> {
            let mut left = RowCursor::spawn(scope, a, terms);
            let mut right = RowCursor::spawn(scope, b, terms);
            loop {
                let rows = left.ready_rows()?.min(right.ready_rows()?).min(COMPARED_ROWS);
                if rows == 0 {
                    return Ok([left.finish()?, right.finish()?]);
                }
                changes.compare_rows([&left, &right], rows, &pairs, terms.tolerance())?;
                left.pass(rows);
                right.pass(rows);
            }
        })?;

        if have_same_columns
            && left_rows == right_rows
            && let Some(row) = changes.first_out_of_order()
        {
            let at_row = within(place, format!("row {row}"));
            self.found.add(place, at_row.difference(DifferenceKind::Order, "the same rows in another order"));
            self.found.reordered_tables += 1;
            return Ok(());
        }
        let shared_rows = left_rows.min(right_rows);
        self.report_typed_cells(place, a, &changes, shared_rows);
        if left_rows != right_rows {
            let (kind, verb) = match left_rows < right_rows {
                true => (DifferenceKind::Added, "added"),
                false => (DifferenceKind::Removed, "removed"),
            };
            let summary = format!("{verb}: {}", count(left_rows.abs_diff(right_rows), "row"));
            let at_row = within(place, format!("row {}", a.first_row + shared_rows));
            self.found.add(place, at_row.difference(kind, summary));
        }
        Ok(())
    }

    /// Reports how the columns differ in their names, types and order. Returns those whose cells can be compared.
    fn pair_columns(&mut self, place: &DiffPlace, a: &TypedTable, b: &TypedTable) -> Vec<ColumnPair> {
        let found_before = self.found.count();
        if a.first_row != b.first_row {
            self.found.add(place, place.difference(DifferenceKind::Type, "only one has a header"));
        }
        // Columns that share a name are paired in their order.
        let mut unpaired: HashMap<&str, Vec<usize>> = HashMap::new();
        for (position, column) in b.columns.iter().enumerate().rev() {
            unpaired.entry(&column.name).or_default().push(position);
        }
        let mut pairs = Vec::new();
        for (left, column) in a.columns.iter().enumerate() {
            let here = at_column(place, column);
            match unpaired.get_mut(column.name.as_str()).and_then(Vec::pop) {
                None => self.found.add(place, here.difference(DifferenceKind::Removed, "removed")),
                Some(right) if b.columns[right].type_name == column.type_name => {
                    pairs.push(ColumnPair { left, right });
                }
                Some(right) => {
                    let other = &b.columns[right].type_name;
                    self.found.add(place, here.change(DifferenceKind::Type, "", &column.type_name, other));
                }
            }
        }
        let mut added: Vec<_> = unpaired.into_values().flatten().collect();
        added.sort_unstable();
        for right in added {
            let here = at_column(place, &b.columns[right]);
            self.found.add(place, here.difference(DifferenceKind::Added, "added"));
        }
        if self.found.count() == found_before && a.columns != b.columns {
            self.found
                .add(place, place.difference(DifferenceKind::Order, "the same columns in another order"));
        }
        pairs
    }

    fn report_typed_cells(
        &mut self,
        place: &DiffPlace,
        table: &TypedTable,
        changes: &TypedChanges,
        rows: u64,
    ) {
        for (&(position, are_numbers), cells) in &changes.cells {
            let column = &table.columns[position];
            let lead = format!("{}, first in row {}: ", share(cells.count, rows, "cell"), cells.first_row);
            let [a, b] = &cells.first_values;
            let difference = at_column(place, column).change(DifferenceKind::Column, &lead, a, b);

            // A column is offered as volatile only if that would hide nothing but times.
            let names_only_it = table.columns.iter().filter(|other| other.name == column.name).count() == 1;
            let is_harmless = names_only_it && column.type_name != "date" && !changes.has_results[position];
            let for_advice = if is_harmless { place.harmless_column(&column.name) } else { place.clone() };
            if !are_numbers {
                self.found.add(&for_advice, difference);
                continue;
            }
            let exact = cells.exact.or(cells.tally.has_integers.then_some(ExactValue::Integer));
            if let Some(sort) = exact {
                self.found.note_exact(sort, &difference);
            }
            // The tally has counted the numbers in the cells that differ. Each other cell counts as one.
            let mut tally = cells.tally;
            tally.distance.total += rows - cells.count;
            self.found.add_numbers(&for_advice, difference, &tally);
        }
    }
}

fn at_column(table: &DiffPlace, column: &TypedColumn) -> DiffPlace {
    within(table, format!("column {}", column.name))
}

/// Returns the place of a part of a table. A file with several tables gives each a place of its own.
fn within(table: &DiffPlace, part: String) -> DiffPlace {
    match table.inner.trim_start_matches('/') {
        "" | super::ONLY_TABLE => table.at(part),
        name => table.at(format_args!("{name}, {part}")),
    }
}

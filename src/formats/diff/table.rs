//! Compares two CSV files by row and column.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use csv::ByteRecord;
use ledger_schema::body::{DifferenceKind, Tolerance};

use super::{
    changes::{Bag, ChangedText, Changes, share},
    harmless,
    numbers::ParsedNumber,
    place::DiffPlace,
    readers::csv::{CsvRows, CsvTable},
    text::lines,
    walk::Walk,
    weak::ExactValue,
};
use crate::formats::{
    blob,
    fault::{ReadLimit, ReadResult},
};

/// Stands in a report for a cell that a short row lacks.
const NO_CELL: &[u8] = b"(no cell)";

/// Each column that differs takes some hundred bytes of memory.
const MOST_COLUMNS: usize = 250_000;

/// In this many rows, the cells that are equal are looked at too.
const SAMPLED_ROWS: u64 = 100;

/// What is found by comparing each row with the row of the same number.
#[derive(Default)]
struct TableChanges {
    /// The names of the first table's columns. It is empty if that table has no header.
    names: Vec<String>,
    /// Where the second table has each column of the first. It is `None` if columns go by position.
    partners: Option<Vec<Option<usize>>>,
    cells: BTreeMap<CellGroup, Changes>,
    /// The rows that only the longer table has.
    surplus: Changes,
    left_rows: Bag,
    right_rows: Bag,
    has_volatile_columns: bool,
    /// The columns that have been seen to hold something other than times.
    result_columns: BTreeSet<usize>,
}

/// The changed cells of a column are reported in two groups, since a tolerance may cover only numbers.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct CellGroup {
    column: usize,
    are_numbers: bool,
}

impl TableChanges {
    fn compare_rows(
        &mut self,
        row: u64,
        left: &ByteRecord,
        right: &ByteRecord,
        tolerance: Option<Tolerance>,
    ) {
        let columns = match &self.partners {
            Some(partners) => partners.len(),
            None => left.len().max(right.len()),
        };
        for column in 0..columns {
            let Some(partner) = self.partner_of(column) else { continue };
            let a = left.get(column);
            let b = right.get(partner);
            if a == b {
                // A column that has results beside its times is not offered as volatile.
                let cell = a.unwrap_or_default();
                if (2..SAMPLED_ROWS).contains(&row) && !cell.is_empty() && !harmless::are_times(cell, cell) {
                    self.result_columns.insert(column);
                }
                continue;
            }
            if !self.result_columns.contains(&column)
                && (row == 1 || !harmless::are_times(a.unwrap_or(NO_CELL), b.unwrap_or(NO_CELL)))
            {
                self.result_columns.insert(column);
            }
            let numbers = a.and_then(number_in).zip(b.and_then(number_in));
            let changes = self.cells.entry(CellGroup { column, are_numbers: numbers.is_some() }).or_default();
            changes.add(row, a.unwrap_or(NO_CELL), b.unwrap_or(NO_CELL));
            let Some((left_number, right_number)) = numbers else { continue };
            changes.tally.numbers(left_number, right_number, tolerance);
            let name = self.names.get(column).map_or("", String::as_str);
            if tolerance.is_some()
                && changes.first_exact.is_none()
                && a.map(<[u8]>::trim_ascii) != b.map(<[u8]>::trim_ascii)
                && let Some(sort) = ExactValue::of(name, left_number, right_number)
            {
                let cell = ChangedText::new(row, a.unwrap_or(NO_CELL), b.unwrap_or(NO_CELL));
                changes.first_exact = Some((sort, cell));
            }
        }
    }

    fn partner_of(&self, column: usize) -> Option<usize> {
        match &self.partners {
            Some(partners) => partners[column],
            None => Some(column),
        }
    }

    /// Returns the first cell that differs, if the tables have the same rows in another order. An order that the
    /// tolerance covers does not count.
    fn first_out_of_order(&self) -> Option<&ChangedText> {
        let is_beyond_tolerance =
            self.cells.iter().any(|(group, changes)| !group.are_numbers || changes.tally.beyond > 0);
        if self.left_rows != self.right_rows || !is_beyond_tolerance {
            return None;
        }
        self.cells.values().filter_map(|changes| changes.first.as_ref()).min()
    }

    /// Returns the name of a column, or else its number from 1.
    fn column_name(&self, column: usize) -> String {
        match self.names.get(column) {
            Some(name) if !name.is_empty() => name.clone(),
            _ => (column + 1).to_string(),
        }
    }

    /// Returns the place of a column as a pointer, if it could be made volatile and so hide nothing but times.
    fn place_for_advice(&self, table: &DiffPlace, column: usize) -> DiffPlace {
        let Some(name) = self.names.get(column) else { return table.clone() };
        let names_only_it = self.names.iter().filter(|other| *other == name).count() == 1;
        if !names_only_it || self.result_columns.contains(&column) {
            return table.clone();
        }
        table.harmless_column(name)
    }

    /// Returns how many rows both tables have, not counting a header.
    fn shared_rows(&self) -> u64 {
        let header_rows = if self.names.is_empty() { 0 } else { 1 };
        self.left_rows.count.min(self.right_rows.count).saturating_sub(header_rows)
    }
}

impl Walk<'_> {
    pub fn tables(&mut self, place: &DiffPlace, a: &CsvTable, b: &CsvTable) -> ReadResult<()> {
        let found_before = self.found.count();
        let mut left = CsvRows::of(a, self.terms);
        let mut right = CsvRows::of(b, self.terms);
        let changes = self.read_tables(place, &mut left, &mut right)?;
        if let Some(first) = changes.first_out_of_order() {
            let lead = "the same rows in another order, first ";
            self.found.add(place, first.as_change(&at_row(place, first.line), DifferenceKind::Order, lead));
            // The first row keeps its place under any contract.
            self.found.reordered_tables += usize::from(first.line > 1);
            return Ok(());
        }

        self.report_cells(place, &changes);
        if let Some(first) = &changes.surplus.first {
            let place = at_row(place, first.line);
            self.found.add(
                &place,
                first.as_surplus(&place, changes.left_rows.count, changes.right_rows.count, "row"),
            );
        }
        if self.found.count() == found_before && blob::first_difference(&a.blob, &b.blob)?.is_some() {
            let summary = if left.separator != right.separator {
                "the separator only"
            } else if lines::encoding(&a.blob)? != lines::encoding(&b.blob)? {
                "encoding only"
            } else if lines::are_same(&a.blob, &b.blob)? {
                "line endings only"
            } else if self.terms.unordered {
                "the order of rows, volatile columns or quoting only"
            } else if changes.has_volatile_columns {
                "volatile columns, quoting or blank lines only"
            } else {
                "quoting or blank lines only"
            };
            self.found.add(place, place.difference(DifferenceKind::Packaging, summary));
        }
        Ok(())
    }

    /// Reads both tables to their ends. Only columns that were added, removed or moved are reported at once.
    fn read_tables(
        &mut self,
        place: &DiffPlace,
        left: &mut CsvRows<'_>,
        right: &mut CsvRows<'_>,
    ) -> ReadResult<TableChanges> {
        let mut changes = TableChanges::default();
        for row in 1.. {
            let left_has_row = left.advance()?;
            let right_has_row = right.advance()?;
            if !left_has_row && !right_has_row {
                break;
            }
            if left.row.len().max(right.row.len()) > MOST_COLUMNS {
                return Err(ReadLimit::RowCells { most: MOST_COLUMNS }.into());
            }
            if left_has_row {
                changes.left_rows.add(left.cells());
            }
            if right_has_row {
                changes.right_rows.add(right.cells());
            }
            if left_has_row != right_has_row {
                changes.surplus.add(row, &left.text(), &right.text());
                continue;
            }
            if row == 1 {
                changes.has_volatile_columns = !left.find_volatile_columns().is_empty();
            }
            let is_header = row == 1 && left.row.iter().any(|cell| number_in(cell).is_none());
            if is_header {
                changes.names =
                    left.row.iter().map(|name| String::from_utf8_lossy(name).into_owned()).collect();
                changes.partners = self.match_columns(place, &left.row, &right.row);
            }
            changes.compare_rows(row, &left.row, &right.row, self.terms.tolerance());
        }
        Ok(changes)
    }

    fn report_cells(&mut self, place: &DiffPlace, table: &TableChanges) {
        for (group, changes) in &table.cells {
            let first = changes.first.as_ref().expect("a cell differs");
            // A header's cell may differ too, and is not among the shared rows.
            let total = table.shared_rows().max(changes.count);
            let lead = format!("{}, first in row {}: ", share(changes.count, total, "cell"), first.line);
            let column = place.at(format_args!("column {}", table.column_name(group.column)));
            let difference = first.as_change(&column, DifferenceKind::Column, &lead);
            if let Some((sort, cell)) = &changes.first_exact {
                let lead = format!("in row {}, ", cell.line);
                self.found.note_exact(*sort, &cell.as_change(&column, DifferenceKind::Column, &lead));
            }
            let place = &table.place_for_advice(place, group.column);
            if group.are_numbers {
                let mut tally = changes.tally;
                tally.distance.total = total;
                self.found.add_numbers(place, difference, &tally);
            } else {
                self.found.add(place, difference);
            }
        }
    }

    /// Reports how two headers differ, and returns where `b` has each column of `a`. Returns `None`, and reports
    /// nothing, if the columns are to be compared by position.
    fn match_columns(
        &mut self,
        place: &DiffPlace,
        a: &ByteRecord,
        b: &ByteRecord,
    ) -> Option<Vec<Option<usize>>> {
        let in_left = columns_by_name(a);
        let in_right = columns_by_name(b);
        let partners: Vec<_> = a.iter().map(|name| in_right.get(name).copied()).collect();
        let has_moved =
            partners.iter().enumerate().any(|(column, partner)| partner.is_some_and(|at| at != column));
        // Columns that were only renamed, or that may be a first row of data, go by position.
        if a.len() == b.len() && !has_moved {
            return None;
        }
        // Names that are repeated cannot tell columns apart.
        if in_left.len() != a.len() || in_right.len() != b.len() {
            return None;
        }

        let found_before = self.found.count();
        let at_column = |name: &[u8]| place.at(format_args!("column {}", String::from_utf8_lossy(name)));
        for name in a.iter().filter(|name| !in_right.contains_key(name)) {
            self.found.add(place, at_column(name).difference(DifferenceKind::Removed, "removed"));
        }
        for name in b.iter().filter(|name| !in_left.contains_key(name)) {
            self.found.add(place, at_column(name).difference(DifferenceKind::Added, "added"));
        }
        if self.found.count() == found_before {
            self.found
                .add(place, place.difference(DifferenceKind::Order, "the same columns in another order"));
        }
        Some(partners)
    }
}

fn at_row(place: &DiffPlace, row: u64) -> DiffPlace {
    place.at(format_args!("row {row}"))
}

fn number_in(cell: &[u8]) -> Option<ParsedNumber> {
    ParsedNumber::parse(cell.trim_ascii())
}

fn columns_by_name(header: &ByteRecord) -> HashMap<&[u8], usize> {
    header.iter().enumerate().map(|(column, name)| (name, column)).collect()
}

#[cfg(test)]
mod tests {
    use crate::formats::diff::summaries;

    #[test]
    fn columns_are_matched_by_name() {
        assert_eq!(summaries("t.csv", "a,b\n1,2\n", "b,a\n2,1\n"), ["|the same columns in another order"]);
        assert_eq!(
            summaries("t.csv", "a,b,c\n1,2,x\n", "a,c\n1,y\n"),
            ["column b|removed", r#"column c|1 of 1 cell differs, first in row 2: "x" → "y""#]
        );
    }

    #[test]
    fn extra_rows_and_mere_packaging_are_named() {
        assert_eq!(summaries("t.csv", "a,b\n", "a,b\n1,2\n"), [r#"row 2|added: 1 row, first "1,2""#]);
        assert_eq!(summaries("t.csv", "a,b\n", "a;b\n"), ["|the separator only"]);
        assert_eq!(summaries("t.csv", "a,b\n", "\"a\",b\n"), ["|quoting or blank lines only"]);
    }
}

//! Writes the CSV files of sh5util's `-E`: the samples of a series, and their totals.

use std::fmt::{Display, Write as _};

use ledger_schema::{Digest, body::ProfileExtracted};
use rayon::prelude::*;

use super::{
    ELAPSED, SampleTable,
    number::{STATISTIC_PREFIXES, SampleTotals},
    query::{LocatedTable, SeriesSelection},
};

/// How much detail an extract of a series has.
#[derive(Clone, Copy)]
pub enum ExtractLevel {
    /// The extract has one row for each table.
    Totals,
    /// The extract has one row for each sample.
    TimeSeries,
}

impl ExtractLevel {
    /// Returns sh5util's name for the level.
    pub fn name(self) -> &'static str {
        match self {
            Self::Totals => "Node:Totals",
            Self::TimeSeries => "Node:TimeSeries",
        }
    }
}

/// A CSV file that was made from a profile.
pub struct ProfileExtract {
    /// The name of the level, or of the item.
    pub(super) name: String,
    pub csv: String,
    /// The extract of an item has a line here for each step, which says when the item peaked.
    pub peaks: Vec<String>,
}

/// Adds a comma and a cell to a row. No cell needs quotes, because only plain names are read.
pub(super) fn push_cell(csv: &mut String, cell: impl Display) {
    // Writing to a string does not fail.
    let _ = write!(csv, ",{cell}");
}

impl SeriesSelection<'_> {
    /// Extracts every sample of every table.
    pub fn time_series(&self) -> ProfileExtract {
        let columns = self.columns();
        self.extract(ExtractLevel::TimeSeries, &columns, |table, label| sample_rows(table, label, &columns))
    }

    /// Extracts the statistics of each table's columns, after the time of its last sample.
    pub fn totals(&self) -> ProfileExtract {
        // The first column is the time, which has no statistics.
        let columns = &self.columns()[1..];
        let mut header = vec![ELAPSED.to_owned()];
        for name in columns {
            for prefix in STATISTIC_PREFIXES {
                header.push(format!("{prefix}{name}"));
            }
        }
        self.extract(ExtractLevel::Totals, &header, |table, label| totals_row(table, label, columns))
    }

    /// Writes the header and then the rows of each table. `rows_of` is given a table, and the cells that name it.
    fn extract(
        &self,
        level: ExtractLevel,
        header: &[impl Display],
        rows_of: impl Fn(&SampleTable, &str) -> String + Sync,
    ) -> ProfileExtract {
        let has_tasks = self.tables.iter().any(|located| located.task.is_some());
        let mut csv = String::from(if has_tasks { "Step,Node,Series" } else { "Step,Node" });
        for name in header {
            push_cell(&mut csv, name);
        }
        csv.push('\n');
        // The tables are written in parallel, and joined in their order.
        csv.par_extend(
            self.tables.par_iter().map(|located| rows_of(located.table, &label(located, has_tasks))),
        );
        ProfileExtract { name: level.name().to_owned(), csv, peaks: Vec::new() }
    }

    /// Builds the event that says that `extract` was made from this selection, of the file `merged`.
    pub fn event(&self, merged: Digest, extract: &ProfileExtract) -> ProfileExtracted {
        let mut steps: Vec<String> = self.tables.iter().map(|located| located.step.to_owned()).collect();
        steps.dedup();
        ProfileExtracted::builder()
            .merged(merged)
            .series(self.series)
            .extract(&extract.name)
            .steps(steps)
            .sha256(Digest::of(&extract.csv))
            .build()
    }
}

/// Returns the cells with which each row of a table starts.
fn label(located: &LocatedTable<'_>, has_tasks: bool) -> String {
    let mut label = format!("{},{}", located.step, located.node);
    if has_tasks {
        push_cell(&mut label, located.task.unwrap_or_default());
    }
    label
}

fn sample_rows(table: &SampleTable, label: &str, columns: &[&str]) -> String {
    let positions: Vec<usize> = columns.iter().filter_map(|name| table.find(name)).collect();
    let mut csv = String::new();
    for row in 0..table.rows() {
        csv.push_str(label);
        for &column in &positions {
            push_cell(&mut csv, table.cell(row, column));
        }
        csv.push('\n');
    }
    csv
}

fn totals_row(table: &SampleTable, label: &str, columns: &[&str]) -> String {
    let mut csv = label.to_owned();
    push_cell(&mut csv, table.elapsed(table.rows() - 1));
    for name in columns {
        let totals =
            SampleTotals::of(table.values(name)).expect("a selected table has rows, and this column");
        for value in totals.statistics() {
            push_cell(&mut csv, value);
        }
    }
    csv.push('\n');
    csv
}

#[cfg(test)]
mod tests {
    use crate::formats::profile::testing::{all_tasks, two_nodes};

    #[test]
    fn a_time_series_has_a_row_for_each_sample() {
        let csv = all_tasks(&two_nodes()).time_series().csv;
        assert_eq!(csv, "Step,Node,Series,ElapsedTime,RSS\n0,a,0,0,1\n0,a,0,10,4\n0,b,0,0,2\n");
    }

    #[test]
    fn totals_have_a_row_for_each_table() {
        let csv = all_tasks(&two_nodes()).totals().csv;
        let expected = [
            "Step,Node,Series,ElapsedTime,Min_RSS,Max_RSS,Sum_RSS,Avg_RSS",
            "0,a,0,10,1,4,5,2.500000",
            "0,b,0,0,2,2,2,2.000000",
        ];
        assert_eq!(csv.lines().collect::<Vec<_>>(), expected);
    }
}

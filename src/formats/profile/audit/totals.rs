//! Audits an extract of totals against its time series.
//!
//! A *sheet* is a CSV file as it was read. A *table* is a part of a profile: the samples of one step, node and task.
//! The sheet of totals has one row for each table.

use std::collections::BTreeSet;

use super::{
    findings::{ExpectedCell, ExtractFindings},
    series::{AuditedSeries, NamingColumns, SeriesSample},
};
use crate::{
    base::error::Result,
    formats::{
        profile::{
            ELAPSED,
            number::{STATISTIC_PREFIXES, SampleTotals},
        },
        sheet::{Sheet, SheetRow},
    },
};

/// Says where the totals have the statistics of one column of the time series.
struct StatisticColumns {
    /// The position of the column in the time series.
    series_column: usize,
    /// The position in the totals of each statistic that they have, in the order of [`STATISTIC_PREFIXES`].
    positions: [Option<usize>; 4],
}

/// Computes each table's totals again from its samples, and notes every cell of `sheet` that differs.
pub fn audit(sheet: &Sheet, series: &AuditedSeries, findings: &mut ExtractFindings) -> Result<()> {
    let naming = NamingColumns::of(sheet)?;
    let elapsed_column = sheet.column(ELAPSED)?;
    let layout = find_statistics(sheet, series, findings);
    for column in naming.value_columns(sheet) {
        if column == elapsed_column {
            continue;
        }
        let is_statistic = layout.iter().any(|statistics| statistics.positions.contains(&Some(column)));
        findings.check(is_statistic, || {
            format!("{}: {} is of no column of {}", sheet.path, sheet.header[column], series.path)
        });
    }

    let mut seen = BTreeSet::new();
    for row in &sheet.rows {
        sheet.check_width(row)?;
        let name = naming.table_of(row);
        let samples = series.tables.get(&name);
        let is_new = seen.insert(name.clone());
        findings
            .check(samples.is_some(), || format!("{}: {name} is not in {}", sheet.place(row), series.path));
        findings.check(is_new, || format!("{}: {name} has totals twice", sheet.place(row)));
        let Some(samples) = samples else { continue };

        // The time of a table's totals is that of its last sample.
        let last_time = samples[samples.len() - 1][series.elapsed];
        let from_one_sample = ExpectedCell::from_series(last_time, 1);
        findings.check_cell(sheet, row, elapsed_column, from_one_sample)?;
        for statistics in &layout {
            check_statistics(sheet, row, statistics, samples, findings)?;
        }
    }

    for name in series.tables.keys() {
        findings.check(seen.contains(name), || format!("{}: {name} has no totals", sheet.path));
    }
    Ok(())
}

/// Finds the statistics of each column of the time series but the time. Each that the totals lack is a problem.
fn find_statistics(
    sheet: &Sheet,
    series: &AuditedSeries,
    findings: &mut ExtractFindings,
) -> Vec<StatisticColumns> {
    let mut layout = Vec::new();
    for (series_column, name) in series.columns.iter().enumerate() {
        if series_column == series.elapsed {
            continue;
        }
        let mut positions = [None; 4];
        for (position, prefix) in positions.iter_mut().zip(STATISTIC_PREFIXES) {
            *position = sheet.find(&format!("{prefix}{name}"));
            findings.check(position.is_some(), || format!("{}: it has no column {prefix}{name}", sheet.path));
        }
        layout.push(StatisticColumns { series_column, positions });
    }
    layout
}

fn check_statistics(
    sheet: &Sheet,
    row: &SheetRow,
    statistics: &StatisticColumns,
    samples: &[SeriesSample],
    findings: &mut ExtractFindings,
) -> Result<()> {
    let values = samples.iter().map(|sample| sample[statistics.series_column]);
    let totals = SampleTotals::of(values).expect("a table has a row");
    for (position, expected) in statistics.positions.into_iter().zip(totals.statistics()) {
        if let Some(column) = position {
            findings.check_cell(sheet, row, column, ExpectedCell::from_series(expected, samples.len()))?;
        }
    }
    Ok(())
}

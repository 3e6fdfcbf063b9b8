//! Audits an item extract: each row against its own cells, and against a time series if there is one.
//!
//! Row n of a step combines sample n of each of the step's tables. A table that has such a sample is called live
//! in that row.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    ExtractAuditError,
    cells::{agree, read_number},
    findings::{ExpectedCell, ExtractFindings},
    series::{AuditedSeries, SampleTableName, SeriesSample},
};
use crate::{
    base::error::Result,
    formats::{
        profile::{
            item_extract::{ITEM_COLUMNS, ItemSlot},
            number::{ProfileNumber, SampleTotals},
        },
        sheet::{Sheet, SheetRow},
    },
};

// These are the positions of the columns in `ITEM_COLUMNS`. The cells of the tables follow them.
const STEP: usize = 0;
const TIME: usize = 1;
const MIN_NODE: usize = 2;
const MIN_VALUE: usize = 3;
const MAX_NODE: usize = 4;
const MAX_VALUE: usize = 5;
const SUM: usize = 6;
const AVERAGE: usize = 7;
const LIVE_TABLES: usize = 8;
const FIRST_CELL: usize = ITEM_COLUMNS.len();

/// These columns have the statistics, in the order of [`SampleTotals::statistics`].
const STATISTICS: [usize; 4] = [MIN_VALUE, MAX_VALUE, SUM, AVERAGE];

/// Audits the extract in `sheet`. With a `series`, its rows and tables are counted too. With the name of the
/// `item` as well, each value is held against the series.
pub fn audit(
    sheet: &Sheet,
    series: Option<&AuditedSeries>,
    item: Option<&str>,
    findings: &mut ExtractFindings,
) -> Result<()> {
    check_header(sheet)?;
    let Some(series) = series else {
        for row in &sheet.rows {
            audit_against_own_cells(sheet, row, None, findings)?;
        }
        return Ok(());
    };

    let item_column = match item {
        Some(item) => Some(series.find_item(item)?),
        None => None,
    };
    let all_slots: BTreeSet<ItemSlot<'_>> = series.tables.keys().map(SampleTableName::slot).collect();
    let audit = ItemAudit { sheet, series, item_column, all_slots: all_slots.into_iter().collect() };

    let mut rows_by_step = BTreeMap::<&str, Vec<&SheetRow>>::new();
    for row in &sheet.rows {
        rows_by_step.entry(row.cell(STEP)).or_default().push(row);
    }
    // A step that only the time series has is audited too, so that its absence is found.
    for name in series.tables.keys() {
        rows_by_step.entry(&name.step).or_default();
    }
    for (step, rows) in rows_by_step {
        audit.step(step, &rows, findings)?;
    }
    Ok(())
}

fn check_header(sheet: &Sheet) -> Result<()> {
    for (position, column) in ITEM_COLUMNS.into_iter().enumerate() {
        // sh5util misspells the time, and a tool that spells it rightly is welcome.
        if position != TIME && sheet.find(column) != Some(position) {
            return Err(ExtractAuditError::NotAnItemExtract { path: sheet.path.clone(), column }.into());
        }
    }
    Ok(())
}

/// An item extract, and the time series that it is held against.
struct ItemAudit<'a> {
    sheet: &'a Sheet,
    series: &'a AuditedSeries,
    /// The position of the item among the columns of the time series, if the user named it.
    item_column: Option<usize>,
    /// The slots of the tables of all steps, in order.
    all_slots: Vec<ItemSlot<'a>>,
}

/// One table of the step that is being audited.
struct StepTable<'a> {
    slot: ItemSlot<'a>,
    samples: &'a [SeriesSample],
}

impl ItemAudit<'_> {
    fn step(&self, step: &str, rows: &[&SheetRow], findings: &mut ExtractFindings) -> Result<()> {
        let mut tables = Vec::new();
        for (name, samples) in &self.series.tables {
            if name.step == step {
                tables.push(StepTable { slot: name.slot(), samples });
            }
        }
        let longest = tables.iter().map(|table| table.samples.len()).max().unwrap_or(0);
        findings.check(rows.len() == longest, || {
            format!(
                "{}: step {step} has {} rows, but {longest} in the longest table of {}",
                self.sheet.path,
                rows.len(),
                self.series.path
            )
        });
        for (number, row) in rows.iter().enumerate() {
            audit_against_own_cells(self.sheet, row, Some(tables.len()), findings)?;
            self.row(row, number, &tables, findings)?;
        }
        Ok(())
    }

    /// Holds the row `number` of a step against the samples of that step's `tables`.
    fn row(
        &self,
        row: &SheetRow,
        number: usize,
        tables: &[StepTable<'_>],
        findings: &mut ExtractFindings,
    ) -> Result<()> {
        let live: Vec<&StepTable<'_>> = tables.iter().filter(|table| number < table.samples.len()).collect();
        let live_count = ProfileNumber::Integer(live.len() as u128);
        findings.check_cell(self.sheet, row, LIVE_TABLES, ExpectedCell::from_series(live_count, 0))?;

        let Some(item_column) = self.item_column else { return Ok(()) };
        let Some(last) = live.last() else { return Ok(()) };
        let time = last.samples[number][self.series.elapsed];
        findings.check_cell(self.sheet, row, TIME, ExpectedCell::from_series(time, 0))?;

        let values = live.iter().map(|table| (table.slot, table.samples[number][item_column])).collect();
        // sh5util has a cell for each table of the step, and stagelog one for each table of any step.
        let step_slots: Vec<ItemSlot<'_>> = tables.iter().map(|table| table.slot).collect();
        let has_step_slots = row.cells().len() == FIRST_CELL + step_slots.len();
        let slots = if has_step_slots { &step_slots } else { &self.all_slots };
        audit_against_values(self.sheet, row, slots, &values, findings)
    }
}

/// Holds a row against the `values` of its live tables. `slots` says whose value each of its cells is.
fn audit_against_values(
    sheet: &Sheet,
    row: &SheetRow,
    slots: &[ItemSlot<'_>],
    values: &BTreeMap<ItemSlot<'_>, ProfileNumber>,
    findings: &mut ExtractFindings,
) -> Result<()> {
    let totals = SampleTotals::of(values.values().copied()).expect("a table is live");
    for (column, expected) in STATISTICS.into_iter().zip(totals.statistics()) {
        findings.check_cell(sheet, row, column, ExpectedCell::from_series(expected, totals.count))?;
    }

    // Several tables may share an extreme value, and the row may name any of them.
    for (column, extreme) in [(MIN_NODE, totals.min), (MAX_NODE, totals.max)] {
        let label = row.cell(column);
        let has_extreme = values.get(&slot_named(label)).is_some_and(|&value| agree(value, extreme.value, 1));
        findings.check(has_extreme, || {
            format!(
                "{}: {} is {label}, which does not have that value",
                sheet.place(row),
                sheet.header[column]
            )
        });
    }

    for (position, slot) in slots.iter().enumerate() {
        if let Some(&value) = values.get(slot) {
            findings.check_cell(sheet, row, FIRST_CELL + position, ExpectedCell::from_series(value, 1))?;
        }
    }
    Ok(())
}

/// Reads a cell of `MinNode` or `MaxNode`, which is `TASK NODE` or a node alone.
fn slot_named(label: &str) -> ItemSlot<'_> {
    match label.split_once(' ') {
        Some((task, node)) => ItemSlot { node, task: Some(task) },
        None => ItemSlot { node: label, task: None },
    }
}

/// Holds a row's statistics against its own cells. `step_tables` is the number of its step's tables, if a time
/// series gave that. The header cannot give it, because sh5util's may have too few columns or too many.
fn audit_against_own_cells(
    sheet: &Sheet,
    row: &SheetRow,
    step_tables: Option<usize>,
    findings: &mut ExtractFindings,
) -> Result<()> {
    let mut cells = Vec::new();
    for column in FIRST_CELL..row.cells().len() {
        if !row.cell(column).is_empty() {
            cells.push(read_number(sheet, row, column)?);
        }
    }

    let stated = read_number(sheet, row, LIVE_TABLES)?;
    let most_live = match step_tables {
        Some(tables) => tables.min(cells.len()),
        None => cells.len(),
    };
    // The count is sought by comparing, since it may be written as a float.
    let live = (1..=most_live).find(|&live| stated == ProfileNumber::Integer(live as u128));
    findings.check(live.is_some(), || {
        format!(
            "{}: NumNodes is {stated}, which is not from 1 to the step's {most_live} tables",
            sheet.place(row)
        )
    });
    let Some(live) = live else { return Ok(()) };

    // A table that has ended shows 0, and counts for nothing.
    let values = without_zeros(&cells, cells.len() - live);
    findings.check(values.len() == live, || {
        format!("{}: NumNodes is {live}, but {} tables have a value", sheet.place(row), values.len())
    });
    let totals = SampleTotals::of(values).expect("a table is live");
    for (column, expected) in STATISTICS.into_iter().zip(totals.statistics()) {
        findings.check_cell(sheet, row, column, ExpectedCell::from_own_row(expected, live))?;
    }
    Ok(())
}

/// Returns the cells without their first `most` zeros.
fn without_zeros(cells: &[ProfileNumber], most: usize) -> Vec<ProfileNumber> {
    let mut kept = Vec::with_capacity(cells.len());
    let mut dropped = 0;
    for &cell in cells {
        if dropped < most && cell.is_zero() {
            dropped += 1;
        } else {
            kept.push(cell);
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::loaded_file::LoadedFile;

    fn problems_of(row: &str) -> Vec<String> {
        let csv = format!("{}\n{row}\n", ITEM_COLUMNS.join(","));
        let sheet =
            Sheet::read(&LoadedFile { path: "item".into(), bytes: csv.into() }, "Step").unwrap().unwrap();
        let mut findings = ExtractFindings::default();
        audit(&sheet, None, None, &mut findings).unwrap();
        findings.problems
    }

    #[test]
    fn a_zero_is_a_value_only_if_the_count_of_live_tables_says_so() {
        assert!(problems_of("0,0,a,0,b,4,4,2.0,2,0,4").is_empty());
        assert!(problems_of("0,0,b,4,b,4,4,4.0,1,0,4").is_empty());
        assert_eq!(
            problems_of("0,0,a,2,b,4,6,3.0,1,2,4"),
            ["item:2: NumNodes is 1, but 2 tables have a value"]
        );
    }
}

//! Audits an item extract: each row against its own cells, and against a time series if there is one.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Findings, SOURCE, agree, number,
    series::{TableName, TimeSeries},
};
use crate::{
    base::error::{Error, Result},
    formats::{
        profile::{
            extract::ITEM_COLUMNS,
            number::{Number, Totals},
        },
        sheet::{Row, Sheet},
    },
};

const TIME: usize = 1;
/// The least, the greatest, the sum and the average.
const STATISTICS: [usize; 4] = [3, 5, 6, 7];
const TABLES: usize = 8;

pub fn audit(
    sheet: &Sheet,
    series: Option<&TimeSeries>,
    data: Option<&str>,
    findings: &mut Findings,
) -> Result<()> {
    // A tool that spells the time rightly is welcome.
    if let Some((_, name)) =
        ITEM_COLUMNS.iter().enumerate().find(|&(at, name)| at != TIME && sheet.find(name) != Some(at))
    {
        return Err(Error::bad_input(format!(
            "{} has no column {name} where an item extract has it",
            sheet.path
        ))
        .old_hint("give a file that -I wrote"));
    }
    let mut steps = BTreeMap::<_, Vec<_>>::new();
    sheet.rows.iter().for_each(|row| steps.entry(row.cell(0)).or_default().push(row));
    let Some(series) = series else {
        return sheet.rows.iter().try_for_each(|row| audit_row(sheet, row, None, findings));
    };

    let find = |data: &str| {
        let absent = || {
            Error::bad_input(format!("{} has no column {data}", series.path)).suggest(data, &series.columns)
        };
        series.columns.iter().position(|name| name.eq_ignore_ascii_case(data)).ok_or_else(absent)
    };
    let column = data.map(find).transpose()?;
    let all_slots = Vec::from_iter(BTreeSet::from_iter(series.tables.keys().map(slot)));
    for name in series.tables.keys() {
        steps.entry(&name.step).or_default();
    }
    for (step, rows) in steps {
        let tables: Vec<_> = series.tables.iter().filter(|(name, _)| name.step == step).collect();
        let longest = tables.iter().map(|(_, samples)| samples.len()).max().unwrap_or(0);
        findings.require(rows.len() == longest, || {
            format!(
                "{}: step {step} has {} rows, but {longest} in the longest table of {}",
                sheet.path,
                rows.len(),
                series.path
            )
        });
        for (at, row) in rows.into_iter().enumerate() {
            audit_row(sheet, row, Some(tables.len()), findings)?;
            let live: Vec<_> =
                tables.iter().filter_map(|(name, samples)| Some((*name, samples.get(at)?))).collect();
            findings.compare(sheet, row, TABLES, (Number::Integer(live.len() as u128), 0), SOURCE)?;
            let (Some(column), Some((_, last))) = (column, live.last()) else { continue };
            findings.compare(sheet, row, TIME, (last[series.elapsed], 0), SOURCE)?;
            // sh5util has a cell for each table of the step, and stagelog one for each of any step.
            let own: Vec<_> = tables.iter().map(|(name, _)| slot(name)).collect();
            let slots = if row.cells().len() == ITEM_COLUMNS.len() + own.len() { &own } else { &all_slots };
            let values = live.iter().map(|(name, sample)| (slot(name), sample[column])).collect();
            audit_values(sheet, row, slots, &values, findings)?;
        }
    }
    Ok(())
}

/// A table's node and task.
type Slot<'a> = (&'a str, Option<&'a str>);

fn slot(name: &TableName) -> Slot<'_> {
    (&name.node, name.task.as_deref())
}

/// Holds a row against the values of the tables that reach it. `slots` are those of its cells.
fn audit_values(
    sheet: &Sheet,
    row: &Row,
    slots: &[Slot<'_>],
    values: &BTreeMap<Slot<'_>, Number>,
    findings: &mut Findings,
) -> Result<()> {
    let totals = Totals::of(values.values().copied()).expect("a table is live");
    for (place, expected) in STATISTICS.into_iter().zip(totals.statistics()) {
        findings.compare(sheet, row, place, (expected, totals.count), SOURCE)?;
    }
    for (place, (_, extreme)) in [(STATISTICS[0] - 1, totals.min), (STATISTICS[1] - 1, totals.max)] {
        let label = row.cell(place);
        let named = label.split_once(' ').map_or((label, None), |(task, node)| (node, Some(task)));
        let has_it = values.get(&named).is_some_and(|&value| agree(value, extreme, 1));
        findings.require(has_it, || {
            format!(
                "{}: {} is {label}, which does not have that value",
                sheet.place(row),
                sheet.header[place]
            )
        });
    }
    for (slot, place) in slots.iter().zip(ITEM_COLUMNS.len()..) {
        if let Some(&value) = values.get(slot) {
            findings.compare(sheet, row, place, (value, 1), SOURCE)?;
        }
    }
    Ok(())
}

/// With no count of the step's `tables`, the row's cells give it. sh5util's header may have too few or too many.
fn audit_row(sheet: &Sheet, row: &Row, tables: Option<usize>, findings: &mut Findings) -> Result<()> {
    let cells = (ITEM_COLUMNS.len()..row.cells().len()).filter(|&column| !row.cell(column).is_empty());
    let mut values = cells.map(|column| number(sheet, row, column)).collect::<Result<Vec<_>>>()?;
    let (stated, tables) = (number(sheet, row, TABLES)?, tables.unwrap_or(values.len()));
    let live = (1..=tables.min(values.len())).find(|&live| stated == Number::Integer(live as u128));
    findings.require(live.is_some(), || {
        format!(
            "{}: NumNodes is {stated}, which is not from 1 to the step's {} tables",
            sheet.place(row),
            tables.min(values.len())
        )
    });
    let Some(live) = live else { return Ok(()) };

    // A table that has ended shows 0, and counts for nothing.
    let mut ended = values.len() - live;
    values.retain(|&value| {
        let is_ended = ended > 0 && value == value.zero();
        ended -= usize::from(is_ended);
        !is_ended
    });
    findings.require(ended == 0, || {
        format!("{}: NumNodes is {live}, but {} tables have a value", sheet.place(row), values.len())
    });
    let totals = Totals::of(values).expect("a table is live");
    STATISTICS.into_iter().zip(totals.statistics()).try_for_each(|(place, expected)| {
        findings.compare(sheet, row, place, (expected, live), "its cells give")
    })
}

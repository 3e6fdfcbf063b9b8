//! Audits an item extract: each row against its own cells, and against a time series if there is one.

use std::collections::BTreeMap;

use super::{Findings, number, series::TimeSeries};
use crate::{
    data::sheet::{Row, Sheet},
    error::{Error, Result},
    profile::{
        extract::ITEM_COLUMNS,
        number::{Number, Totals},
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
        .hint("give a file that -I wrote"));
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
    for name in series.tables.keys() {
        steps.entry(&name.step).or_default();
    }
    for (step, rows) in steps {
        let tables: Vec<_> =
            series.tables.iter().filter(|(name, _)| name.step == step).map(|(_, samples)| samples).collect();
        let longest = tables.iter().map(|samples| samples.len()).max().unwrap_or(0);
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
            let live: Vec<_> = tables.iter().filter_map(|samples| samples.get(at)).collect();
            let source = "the time series gives";
            findings.compare(sheet, row, TABLES, (Number::Integer(live.len() as u128), 0), source)?;
            let Some(totals) = column.and_then(|column| Totals::of(live.iter().map(|sample| sample[column])))
            else {
                continue;
            };
            findings.compare(sheet, row, TIME, (live[live.len() - 1][series.elapsed], 0), source)?;
            for (place, expected) in STATISTICS.into_iter().zip(totals.statistics()) {
                findings.compare(sheet, row, place, (expected, totals.count), source)?;
            }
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

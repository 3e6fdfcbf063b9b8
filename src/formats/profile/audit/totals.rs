//! Audits totals against their time series.

use std::collections::BTreeSet;

use super::{
    Findings, SOURCE,
    series::{Naming, TimeSeries},
};
use crate::{
    base::error::Result,
    formats::{
        profile::{
            ELAPSED,
            number::{STATISTICS, Totals},
        },
        sheet::Sheet,
    },
};

pub fn audit(sheet: &Sheet, series: &TimeSeries, findings: &mut Findings) -> Result<()> {
    let (naming, elapsed) = (Naming::of(sheet)?, sheet.column(ELAPSED)?);
    // For each column of the time series, where its statistics are.
    let mut layout = Vec::new();
    for (column, name) in series.columns.iter().enumerate().filter(|&(column, _)| column != series.elapsed) {
        layout.push((
            column,
            STATISTICS.map(|statistic| {
                let found = sheet.find(&format!("{statistic}{name}"));
                findings.require(found.is_some(), || {
                    format!("{}: it has no column {statistic}{name}", sheet.path)
                });
                found
            }),
        ));
    }
    for column in naming.others(sheet).into_iter().filter(|&column| column != elapsed) {
        let is_known = layout.iter().any(|(_, places)| places.contains(&Some(column)));
        findings.require(is_known, || {
            format!("{}: {} is of no column of {}", sheet.path, sheet.header[column], series.path)
        });
    }

    let mut seen = BTreeSet::new();
    for row in &sheet.rows {
        sheet.check_width(row)?;
        let name = naming.name(row);
        let samples = series.tables.get(&name);
        findings
            .require(samples.is_some(), || format!("{}: {name} is not in {}", sheet.place(row), series.path));
        findings
            .require(seen.insert(name.clone()), || format!("{}: {name} has totals twice", sheet.place(row)));
        let Some(samples) = samples else { continue };
        findings.compare(sheet, row, elapsed, (samples[samples.len() - 1][series.elapsed], 1), SOURCE)?;
        for (column, places) in &layout {
            let totals = Totals::of(samples.iter().map(|sample| sample[*column])).expect("a table has a row");
            for (place, expected) in places.iter().zip(totals.statistics()) {
                place.map_or(Ok(()), |place| {
                    findings.compare(sheet, row, place, (expected, samples.len()), SOURCE)
                })?;
            }
        }
    }
    for name in series.tables.keys() {
        findings.require(seen.contains(name), || format!("{}: {name} has no totals", sheet.path));
    }
    Ok(())
}

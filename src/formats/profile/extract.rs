//! The CSV files that sh5util's `-E` and `-I` write.

use std::{collections::BTreeSet, fmt::Write as _};

use ledger_schema::{Digest, body::ProfileExtracted};
use rayon::prelude::*;

use super::{
    ELAPSED,
    number::{Number, STATISTICS, Totals},
    query::{Located, Selection},
};
use crate::base::error::{Error, Result};

pub const TIME_SERIES: &str = "Node:TimeSeries";
pub const TOTALS: &str = "Node:Totals";
/// The misspelling is Slurm's, and its readers expect it.
pub(super) const ITEM_COLUMNS: [&str; 9] =
    ["Step", "ElaspedTime", "MinNode", "MinValue", "MaxNode", "MaxValue", "Sum", "Avg", "NumNodes"];

pub struct Extract {
    /// The level, or the item.
    what: String,
    pub csv: String,
    /// For an item, a line about each step.
    pub peaks: Vec<String>,
}

/// Adds a cell to a row. Writing to a string does not fail.
fn push(row: &mut String, cell: impl std::fmt::Display) {
    let _ = write!(row, ",{cell}");
}

impl Selection<'_> {
    /// The columns that every table has.
    pub fn columns(&self) -> Vec<&str> {
        let names = self.tables[0].table.columns.iter().map(|column| column.name.as_str());
        names.filter(|name| self.tables.iter().all(|located| located.table.find(name).is_some())).collect()
    }

    pub fn time_series(&self) -> Extract {
        let columns = self.columns();
        self.extract(TIME_SERIES, columns.iter().map(|&name| name.to_owned()), |located, start, csv| {
            let positions: Vec<_> = columns.iter().filter_map(|name| located.table.find(name)).collect();
            for row in 0..located.table.rows() {
                *csv += start;
                positions.iter().for_each(|&column| push(csv, located.table.cell(row, column)));
                csv.push('\n');
            }
        })
    }

    pub fn totals(&self) -> Extract {
        let columns = &self.columns()[1..];
        let header = columns.iter().flat_map(|name| STATISTICS.map(|statistic| format!("{statistic}{name}")));
        self.extract(
            TOTALS,
            [ELAPSED.to_owned()].into_iter().chain(header),
            |Located { table, .. }, start, csv| {
                *csv += start;
                push(csv, table.cell(table.rows() - 1, 0));
                let totals = columns.iter().filter_map(|name| Totals::of(table.values(name)));
                totals.flat_map(|totals| totals.statistics()).for_each(|value| push(csv, value));
                csv.push('\n');
            },
        )
    }

    /// `rows` is given a table, the cells that name it, and the text to add to.
    fn extract(
        &self,
        level: &str,
        header: impl Iterator<Item = String>,
        rows: impl Fn(&Located<'_>, &str, &mut String) + Sync,
    ) -> Extract {
        let has_tasks = self.tables.iter().any(|located| located.task.is_some());
        let mut csv = if has_tasks { "Step,Node,Series" } else { "Step,Node" }.to_owned();
        header.for_each(|name| push(&mut csv, name));
        csv.push('\n');
        csv.par_extend(self.tables.par_iter().map(|located| {
            let (mut start, mut text) = (format!("{},{}", located.step, located.node), String::new());
            has_tasks.then(|| push(&mut start, located.task.unwrap_or_default()));
            rows(located, &start, &mut text);
            text
        }));
        Extract { what: level.to_owned(), csv, peaks: Vec::new() }
    }

    /// The name of a column, which may be given in any case.
    pub fn find_item(&self, asked: &str) -> Result<&str> {
        let columns = self.columns();
        let found = columns.iter().find(|name| name.eq_ignore_ascii_case(asked)).copied();
        found.ok_or_else(|| {
            Error::bad_input(format!("the series {} has no item {asked}", self.series))
                .suggest(asked, columns)
        })
    }

    /// Row n of a step combines row n of each of its tables that has one, whatever their times.
    pub fn item(&self, asked: &str) -> Result<Extract> {
        let item = self.find_item(asked)?;
        // Every step has the same columns, so that they can have one header.
        let slots = Vec::from_iter(BTreeSet::from_iter(
            self.tables.iter().map(|located| (located.node, located.task)),
        ));
        let shares_node = slots.windows(2).any(|pair| pair[0].0 == pair[1].0);
        let mut csv = ITEM_COLUMNS.join(",");
        for &(node, task) in &slots {
            match task {
                Some(_) if !shares_node => push(&mut csv, node),
                _ => push(&mut csv, format_args!("{} {node}", task.unwrap_or(self.series))),
            }
        }
        csv.push('\n');

        let mut peaks = Vec::new();
        for tables in self.tables.chunk_by(|a, b| a.step == b.step) {
            let (step, mut peak) = (tables[0].step, None::<(Totals, Number)>);
            let place = |located: &Located<'_>| {
                slots.binary_search(&(located.node, located.task)).expect("each has a slot")
            };
            let mut live: Vec<_> = tables
                .iter()
                .map(|located| (located, located.table.find(item).expect("all have it"), place(located)))
                .collect();
            for row in 0.. {
                live.retain(|(located, ..)| row < located.table.rows());
                let values: Vec<_> =
                    live.iter().map(|(located, column, _)| located.table.cell(row, *column)).collect();
                let Some(totals) = Totals::of(values.iter().copied()) else { break };
                let time = live[live.len() - 1].0.table.cell(row, 0);
                let [min, max] =
                    [totals.min, totals.max].map(|(at, value)| format!("{},{value}", live[at].0.label()));
                let _ = write!(
                    csv,
                    "{step},{time},{min},{max},{},{},{}",
                    totals.sum,
                    totals.average(),
                    totals.count
                );
                let mut cells = vec![totals.sum.zero(); slots.len()];
                live.iter().zip(values).for_each(|((.., slot), value)| cells[*slot] = value);
                cells.into_iter().for_each(|cell| push(&mut csv, cell));
                csv.push('\n');
                if peak.as_ref().is_none_or(|(peak, _)| totals.sum > peak.sum) {
                    peak = Some((totals, time));
                }
            }
            peaks.extend(peak.map(|(totals, time)| peak_line(step, asked, &totals, time)));
        }
        Ok(Extract { what: item.to_owned(), csv, peaks })
    }

    pub fn event(&self, merged: Digest, extract: &Extract) -> ProfileExtracted {
        let mut steps: Vec<_> = self.tables.iter().map(|located| located.step.to_owned()).collect();
        steps.dedup();
        ProfileExtracted::builder()
            .merged(merged)
            .series(self.series)
            .extract(&extract.what)
            .steps(steps)
            .sha256(Digest::of(&extract.csv))
            .build()
    }
}

impl Located<'_> {
    fn label(&self) -> String {
        self.task.map_or_else(|| self.node.to_owned(), |task| format!("{task} {}", self.node))
    }
}

fn peak_line(step: &str, item: &str, peak: &Totals, time: Number) -> String {
    // What is never above 0 has no peak, and sh5util gives that the time 0.
    let (sum, time) = (peak.sum, if peak.sum == peak.sum.zero() { time.zero() } else { time });
    format!(
        "    Step {step} Maximum accumulated {item} Value ({sum}) occurred at Time={time}, Ave Node {}",
        peak.average()
    )
}

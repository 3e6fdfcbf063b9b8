//! Writes the CSV file of sh5util's `-I`: one item of a series, such as `RSS`, across the nodes.
//!
//! Row n of a step combines row n of each of its tables that has one, whatever their times. It starts with their
//! statistics, and then has a cell for each table.

use std::collections::BTreeSet;

use super::{
    ProfileError,
    extract::{ProfileExtract, push_cell},
    number::{ProfileNumber, SampleTotals},
    query::{LocatedTable, SeriesSelection},
};
use crate::base::error::Result;

/// These columns start each row. The misspelling is Slurm's, and its readers expect it.
pub(super) const ITEM_COLUMNS: [&str; 9] =
    ["Step", "ElaspedTime", "MinNode", "MinValue", "MaxNode", "MaxValue", "Sum", "Avg", "NumNodes"];

/// Says whose values a column of an item extract holds. The columns are in the order of this type.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ItemSlot<'a> {
    pub node: &'a str,
    pub task: Option<&'a str>,
}

/// A table that gives values to the rows of an item extract.
struct ItemTable<'a> {
    located: &'a LocatedTable<'a>,
    /// The position of the item among the table's columns.
    column: usize,
    /// The position of the table's slot among those of the extract.
    slot: usize,
}

/// The row of a step in which the sum of the item is greatest.
struct ItemPeak {
    totals: SampleTotals,
    time: ProfileNumber,
}

impl SeriesSelection<'_> {
    /// Extracts the item `asked`, whose case does not matter.
    pub fn item(&self, asked: &str) -> Result<ProfileExtract> {
        let Some(item) = self.find_item(asked) else {
            let known = self.columns().into_iter().map(str::to_owned).collect();
            return Err(ProfileError::NoSuchItem {
                series: self.series.to_owned(),
                item: asked.to_owned(),
                known,
            }
            .into());
        };
        // Every step has the slots of all steps, so that they can share one header.
        let slots: BTreeSet<ItemSlot<'_>> = self.tables.iter().map(LocatedTable::slot).collect();
        let slots: Vec<ItemSlot<'_>> = slots.into_iter().collect();

        let mut csv = header(self.series, &slots);
        let mut peaks = Vec::new();
        for tables in self.tables.chunk_by(|a, b| a.step == b.step) {
            if let Some(peak) = write_step(&mut csv, tables, item, &slots) {
                peaks.push(peak.line(tables[0].step, asked));
            }
        }
        Ok(ProfileExtract { name: item.to_owned(), csv, peaks })
    }
}

fn header(series: &str, slots: &[ItemSlot<'_>]) -> String {
    let some_node_has_several = slots.windows(2).any(|pair| pair[0].node == pair[1].node);
    let mut csv = ITEM_COLUMNS.join(",");
    for &ItemSlot { node, task } in slots {
        match task {
            Some(task) if some_node_has_several => push_cell(&mut csv, format_args!("{task} {node}")),
            // The node alone names its one task, as in sh5util's header.
            Some(_) => push_cell(&mut csv, node),
            None => push_cell(&mut csv, format_args!("{series} {node}")),
        }
    }
    csv.push('\n');
    csv
}

/// Writes the rows of one step's tables, and returns the first of those rows that has the greatest sum.
fn write_step(
    csv: &mut String,
    tables: &[LocatedTable<'_>],
    item: &str,
    slots: &[ItemSlot<'_>],
) -> Option<ItemPeak> {
    let mut live = Vec::new();
    for located in tables {
        live.push(ItemTable {
            located,
            column: located.table.find(item).expect("all have it"),
            slot: slots.binary_search(&located.slot()).expect("each has a slot"),
        });
    }

    let mut peak: Option<ItemPeak> = None;
    for row in 0.. {
        live.retain(|table| row < table.located.table.rows());
        let Some(last) = live.last() else { break };
        // As in sh5util, the row has the time of the last table that reaches it.
        let time = last.located.table.elapsed(row);
        let totals = write_row(csv, &live, row, time, slots.len());
        if peak.as_ref().is_none_or(|peak| totals.sum > peak.totals.sum) {
            peak = Some(ItemPeak { totals, time });
        }
    }
    peak
}

/// Writes one row, from the tables that reach it, of which there must be one. Returns the row's statistics.
fn write_row(
    csv: &mut String,
    live: &[ItemTable<'_>],
    row: usize,
    time: ProfileNumber,
    slots: usize,
) -> SampleTotals {
    let values: Vec<ProfileNumber> =
        live.iter().map(|table| table.located.table.cell(row, table.column)).collect();
    let totals = SampleTotals::of(values.iter().copied()).expect("a table is live");

    csv.push_str(live[0].located.step);
    push_cell(csv, time);
    for extreme in [totals.min, totals.max] {
        push_cell(csv, live[extreme.position].located.label());
        push_cell(csv, extreme.value);
    }
    push_cell(csv, totals.sum);
    push_cell(csv, totals.average());
    push_cell(csv, totals.count);

    // A table that has ended, or is of another step, shows 0.
    let mut cells = vec![totals.sum.zero(); slots];
    for (table, value) in live.iter().zip(values) {
        cells[table.slot] = value;
    }
    for cell in cells {
        push_cell(csv, cell);
    }
    csv.push('\n');
    totals
}

impl<'a> LocatedTable<'a> {
    fn slot(&self) -> ItemSlot<'a> {
        ItemSlot { node: self.node, task: self.task }
    }

    /// Names the table as the columns `MinNode` and `MaxNode` do.
    fn label(&self) -> String {
        match self.task {
            Some(task) => format!("{task} {}", self.node),
            None => self.node.to_owned(),
        }
    }
}

impl ItemPeak {
    /// Returns the line that sh5util prints about the peak.
    fn line(&self, step: &str, item: &str) -> String {
        let sum = self.totals.sum;
        let average = self.totals.average();
        // What is never above 0 has no peak, and sh5util gives that the time 0.
        let time = if sum.is_zero() { self.time.zero() } else { self.time };
        format!(
            "    Step {step} Maximum accumulated {item} Value ({sum}) occurred at Time={time}, Ave Node {average}"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::profile::testing::{all_tasks, two_nodes};

    #[test]
    fn a_table_that_has_ended_shows_zero_and_counts_for_nothing() {
        let extract = all_tasks(&two_nodes()).item("rss").unwrap();
        let expected = [
            "Step,ElaspedTime,MinNode,MinValue,MaxNode,MaxValue,Sum,Avg,NumNodes,a,b",
            "0,0,0 a,1,0 b,2,3,1.500000,2,1,2",
            "0,10,0 a,4,0 a,4,4,4.000000,1,4,0",
        ];
        assert_eq!(extract.csv.lines().collect::<Vec<_>>(), expected);
        assert_eq!(
            extract.peaks,
            ["    Step 0 Maximum accumulated rss Value (4) occurred at Time=10, Ave Node 4.000000"]
        );
    }

    #[test]
    fn an_item_must_be_a_column() {
        let error = all_tasks(&two_nodes()).item("Power").err().unwrap();
        assert!(matches!(error.fact(), Some(ProfileError::NoSuchItem { .. })));
    }
}

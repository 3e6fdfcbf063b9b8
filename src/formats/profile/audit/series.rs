//! Reads a time series back from its CSV, so that the other extracts can be held against it.

use std::{collections::BTreeMap, fmt};

use super::{ExtractAuditError, cells::read_number};
use crate::{
    base::error::Result,
    formats::{
        profile::{ELAPSED, item_extract::ItemSlot, number::ProfileNumber},
        sheet::{Sheet, SheetRow},
    },
};

/// Names a table of samples. Names are ordered as sh5util lists the tables.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct SampleTableName {
    pub step: String,
    pub node: String,
    pub task: Option<String>,
}

impl SampleTableName {
    /// Says which column of an item extract has the table's values.
    pub(super) fn slot(&self) -> ItemSlot<'_> {
        ItemSlot { node: &self.node, task: self.task.as_deref() }
    }
}

impl fmt::Display for SampleTableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "step {}, node {}", self.step, self.node)?;
        if let Some(task) = &self.task {
            write!(f, ", series {task}")?;
        }
        Ok(())
    }
}

/// The positions of the columns of an extract that say which table a row is of.
pub struct NamingColumns {
    step: usize,
    node: usize,
    /// sh5util calls the column of the task `Series`. An extract of a series of whole nodes has none.
    task: Option<usize>,
}

impl NamingColumns {
    pub fn of(sheet: &Sheet) -> Result<Self> {
        Ok(Self { step: sheet.column("Step")?, node: sheet.column("Node")?, task: sheet.find("Series") })
    }

    pub fn table_of(&self, row: &SheetRow) -> SampleTableName {
        SampleTableName {
            step: row.cell(self.step).to_owned(),
            node: row.cell(self.node).to_owned(),
            task: self.task.map(|column| row.cell(column).to_owned()),
        }
    }

    /// Returns the positions of all other columns, which hold numbers.
    pub fn value_columns(&self, sheet: &Sheet) -> Vec<usize> {
        let is_naming = |column| column == self.step || column == self.node || Some(column) == self.task;
        (0..sheet.header.len()).filter(|&column| !is_naming(column)).collect()
    }
}

/// One row of a time series, with a value for each of [`AuditedSeries::columns`].
pub type SeriesSample = Vec<ProfileNumber>;

/// A time series, which an audit takes to be right.
pub struct AuditedSeries {
    pub path: String,
    /// The names of the columns that hold numbers.
    pub columns: Vec<String>,
    /// The position of the elapsed time among `columns`.
    pub elapsed: usize,
    /// The samples of each table, of which there is at least one.
    pub tables: BTreeMap<SampleTableName, Vec<SeriesSample>>,
}

impl AuditedSeries {
    pub fn read(sheet: &Sheet) -> Result<Self> {
        if sheet.find("Min_EpochTime").is_some() {
            return Err(ExtractAuditError::TotalsForSeries { path: sheet.path.clone() }.into());
        }
        let naming = NamingColumns::of(sheet)?;
        let value_columns = naming.value_columns(sheet);
        let elapsed_column = sheet.column(ELAPSED)?;

        let mut tables = BTreeMap::<SampleTableName, Vec<SeriesSample>>::new();
        for row in &sheet.rows {
            sheet.check_width(row)?;
            let mut sample = Vec::with_capacity(value_columns.len());
            for &column in &value_columns {
                sample.push(read_number(sheet, row, column)?);
            }
            tables.entry(naming.table_of(row)).or_default().push(sample);
        }
        Ok(Self {
            path: sheet.path.clone(),
            columns: value_columns.iter().map(|&column| sheet.header[column].clone()).collect(),
            elapsed: value_columns.iter().filter(|&&column| column < elapsed_column).count(),
            tables,
        })
    }

    /// Returns the position of an item among the columns. Its case does not matter.
    pub fn find_item(&self, item: &str) -> Result<usize> {
        if let Some(position) = self.columns.iter().position(|name| name.eq_ignore_ascii_case(item)) {
            return Ok(position);
        }
        let known = self.columns.clone();
        Err(ExtractAuditError::ItemNotInSeries { path: self.path.clone(), item: item.to_owned(), known }
            .into())
    }
}

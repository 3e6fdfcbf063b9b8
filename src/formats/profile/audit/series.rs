//! A time series, read back from its CSV.

use std::{collections::BTreeMap, fmt};

use super::number;
use crate::{
    base::error::{Error, Result},
    formats::{
        profile::{ELAPSED, number::Number},
        sheet::{Row, Sheet},
    },
};

/// Names a table. They are ordered as sh5util lists them.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct TableName {
    pub step: String,
    pub node: String,
    pub task: Option<String>,
}

/// The columns that name a table.
pub struct Naming {
    step: usize,
    node: usize,
    task: Option<usize>,
}

impl Naming {
    pub fn of(sheet: &Sheet) -> Result<Self> {
        Ok(Self { step: sheet.column("Step")?, node: sheet.column("Node")?, task: sheet.find("Series") })
    }

    pub fn name(&self, row: &Row) -> TableName {
        let cell = |column| row.cell(column).to_owned();
        TableName { step: cell(self.step), node: cell(self.node), task: self.task.map(cell) }
    }

    /// The positions of all other columns.
    pub fn others(&self, sheet: &Sheet) -> Vec<usize> {
        (0..sheet.header.len())
            .filter(|&column| ![Some(self.step), Some(self.node), self.task].contains(&Some(column)))
            .collect()
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "step {}, node {}", self.step, self.node)?;
        self.task.iter().try_for_each(|task| write!(f, ", series {task}"))
    }
}

pub struct TimeSeries {
    pub path: String,
    pub columns: Vec<String>,
    /// The position of the elapsed time among the columns.
    pub elapsed: usize,
    /// The rows of each.
    pub tables: BTreeMap<TableName, Vec<Vec<Number>>>,
}

impl TimeSeries {
    pub fn read(sheet: &Sheet) -> Result<Self> {
        if sheet.find("Min_EpochTime").is_some() {
            return Err(Error::bad_input(format!("{} holds totals, not a time series", sheet.path))
                .old_hint("swap the files"));
        }
        let (naming, mut tables) = (Naming::of(sheet)?, BTreeMap::<_, Vec<_>>::new());
        let (positions, elapsed) = (naming.others(sheet), sheet.column(ELAPSED)?);
        for row in &sheet.rows {
            sheet.check_width(row)?;
            let values = positions.iter().map(|&column| number(sheet, row, column)).collect::<Result<_>>()?;
            tables.entry(naming.name(row)).or_default().push(values);
        }
        let columns = positions.iter().map(|&column| sheet.header[column].clone()).collect();
        Ok(Self {
            path: sheet.path.clone(),
            columns,
            elapsed: positions.partition_point(|&column| column < elapsed),
            tables,
        })
    }
}

//! Sums up a log with a row for each step: the last value of each column is a metric, and all of them are a curve.

use std::collections::BTreeMap;

use super::{MOST_METRICS, MetricCurve, MetricsFile, MetricsFileError};
use crate::formats::values::{self, NestedValue};

/// The first of these columns that a log has is the horizontal axis of its curves.
pub const AXES: [&str; 6] = ["step", "global_step", "iteration", "iter", "round", "epoch"];

#[derive(Default)]
pub struct MetricRows {
    columns: BTreeMap<String, MetricColumn>,
    count: u32,
}

struct MetricColumn {
    last: NestedValue,
    /// Each number, with the position of its row.
    numbers: Vec<(u32, f64)>,
}

impl MetricRows {
    /// Takes the cells of the next row. A row need not have every column.
    pub fn add<'a>(
        &mut self,
        cells: impl Iterator<Item = (&'a str, &'a NestedValue)>,
    ) -> Result<(), MetricsFileError> {
        for (name, value) in cells.filter(|(_, value)| value.is_scalar()) {
            if !self.columns.contains_key(name) {
                self.columns
                    .insert(name.to_owned(), MetricColumn { last: NestedValue::Null, numbers: Vec::new() });
            }
            if self.columns.len() > MOST_METRICS {
                return Err(MetricsFileError::TooMany);
            }
            let column = self.columns.get_mut(name).expect("it was just added");
            column.numbers.extend(value.as_number().map(|number| (self.count, number)));
            column.last = value.clone();
        }
        self.count += 1;
        Ok(())
    }

    /// Adds the metrics and the curves to `found`, under names that start with `key`.
    pub fn finish(self, key: &str, found: &mut MetricsFile) -> Result<(), MetricsFileError> {
        let is_complete = |name: &&str| {
            self.columns.get(*name).is_some_and(|column| column.numbers.len() == self.count as usize)
        };
        let axis = AXES.into_iter().find(is_complete);
        for (name, column) in &self.columns {
            let full_name = values::dotted(key, name);
            found.add_value(full_name.clone(), &column.last)?;
            if column.numbers.len() < 2 || AXES.contains(&name.as_str()) {
                continue;
            }
            let mut points = Vec::new();
            for &(row, number) in &column.numbers {
                let position = match axis {
                    Some(axis) => self.columns[axis].numbers[row as usize].1,
                    None => f64::from(row + 1),
                };
                points.push((position, number));
            }
            found.curves.push(MetricCurve {
                name: full_name,
                axis: axis.unwrap_or("row").to_owned(),
                points,
            });
        }
        Ok(())
    }
}

//! Reads the table that has a row of labels for each cycle.

use super::{WindowError, WindowFactor, WindowFeatures};
use crate::{
    base::error::Result,
    formats::table::{NumberRow, TableUse},
    kinds::data_set::DataSet,
};

/// From this number on, a double cannot tell one integer from the next.
const LARGEST_INTEGER: f64 = (1_u64 << 53) as f64;

/// The columns that the table of labels gives.
pub struct CycleLabels {
    pub rows: usize,
    /// The level index of each factor, row by row.
    pub levels: Vec<i64>,
    /// One whole column for each entry of `keep`.
    pub kept: Vec<Vec<i64>>,
}

impl CycleLabels {
    pub fn read(settings: &WindowFeatures, data_set: &DataSet, is_replay: bool) -> Result<Self> {
        let mut needed_columns = settings.factors.len();
        for column in settings.keep.values() {
            needed_columns = needed_columns.max(column.saturating_add(1));
        }

        let names: Vec<_> = settings.factors.iter().map(|factor| factor.name.as_str()).enumerate().collect();
        let columns: Vec<_> = (0..settings.factors.len()).chain(settings.keep.values().copied()).collect();
        let usage = TableUse { names: &names, columns: Some(&columns), is_replay };

        let mut labels = Self { rows: 0, levels: Vec::new(), kept: vec![Vec::new(); settings.keep.len()] };
        labels.rows = data_set.table(&settings.labels, usage, |row| {
            if row.len() < needed_columns {
                return Err(WindowError::TooFewLabels { found: row.len(), needed: needed_columns }.into());
            }
            for (column, factor) in settings.factors.iter().enumerate() {
                labels.levels.push(level_in(row, column, factor)?);
            }
            for ((name, &column), kept) in settings.keep.iter().zip(&mut labels.kept) {
                kept.push(integer_in(row, column, name)?);
            }
            Ok(())
        })?;
        Ok(labels)
    }
}

fn level_in(row: &NumberRow, column: usize, factor: &WindowFactor) -> Result<i64, WindowError> {
    let value = row[column];
    match factor.levels.iter().position(|&level| level == value) {
        Some(index) => Ok(index as i64),
        None => Err(WindowError::UnknownLevel {
            factor: factor.name.clone(),
            value,
            column,
            levels: factor.levels.clone(),
        }),
    }
}

fn integer_in(row: &NumberRow, column: usize, name: &str) -> Result<i64, WindowError> {
    let value = row[column];
    if value.fract() != 0.0 || value.abs() >= LARGEST_INTEGER {
        return Err(WindowError::NotAnInteger { name: name.to_owned(), value, column });
    }
    Ok(value as i64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kept_value_must_be_an_exact_integer() {
        let row = [-3.0, 0.5, LARGEST_INTEGER];
        assert_eq!(integer_in(&row, 0, "stable").unwrap(), -3);
        assert!(integer_in(&row, 1, "stable").is_err());
        assert!(integer_in(&row, 2, "stable").is_err());
    }

    #[test]
    fn levels_are_numbered_in_the_order_of_the_settings() {
        let factor = WindowFactor { name: "valve".to_owned(), levels: vec![100.0, 73.0] };
        assert_eq!(level_in(&[73.0], 0, &factor).unwrap(), 1);
        assert!(level_in(&[74.0], 0, &factor).is_err());
    }
}

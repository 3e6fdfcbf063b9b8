//! Reads the numbers in the cells of an extract, and says when two of them agree.

use crate::{
    base::error::Result,
    formats::{
        profile::number::ProfileNumber,
        sheet::{self, Sheet, SheetRow},
    },
};

/// Names a column for a message. A row of sh5util's may be longer than its header.
pub fn column_name(sheet: &Sheet, column: usize) -> &str {
    sheet.header.get(column).map_or("a cell", String::as_str)
}

/// Reads a cell. What is written as an integer is read as one, so that it stays exact however large it is.
pub fn read_number(sheet: &Sheet, row: &SheetRow, column: usize) -> Result<ProfileNumber> {
    let text = row.cell(column);
    if let Ok(integer) = text.parse() {
        return Ok(ProfileNumber::Integer(integer));
    }
    match sheet::number(column_name(sheet, column), text) {
        Ok(float) => Ok(ProfileNumber::Float(float)),
        Err(error) => Err(error.at(sheet.place(row))),
    }
}

/// Whether a cell has the value that was computed for it from so many `samples`. Integers must be equal.
pub fn agree(found: ProfileNumber, expected: ProfileNumber, samples: usize) -> bool {
    let ProfileNumber::Float(expected) = expected else { return found == expected };
    let found = found.to_f64();
    if found == expected || (found.is_nan() && expected.is_nan()) {
        return true;
    }
    // Each sample was rounded to six decimals when it was written, and a large sum loses digits of its own.
    let from_decimals = f64::max(1e-5, samples as f64 * 1e-6);
    let from_size = 1e-12 * found.abs().max(expected.abs());
    let tolerance = from_size.max(from_decimals);
    tolerance.is_finite() && (found - expected).abs() <= tolerance
}

#[cfg(test)]
mod tests {
    use super::{ProfileNumber::*, *};

    #[test]
    fn integers_must_be_equal_however_large() {
        assert!(!agree(Integer(1 << 60), Integer((1 << 60) + 1), 1000));
    }

    #[test]
    fn floats_may_differ_by_the_rounding_of_their_samples() {
        assert!(!agree(Float(1.0), Float(1.0005), 10));
        assert!(agree(Float(1.0), Float(1.0005), 1000));
        assert!(agree(Float(f64::NAN), Float(f64::NAN), 1));
        assert!(!agree(Float(1.0), Float(f64::INFINITY), 1));
    }
}

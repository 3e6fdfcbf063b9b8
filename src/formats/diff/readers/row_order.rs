//! Puts the rows of a table into one order, for a contract under which their order does not matter.
//!
//! Invariant: the order depends only on which rows there are. So two tables with the same rows have one content digest.

use std::cmp::Ordering;

use csv::ByteRecord;

use crate::formats::diff::numbers::ParsedNumber;

/// Orders two rows first by their cells that are no floats, and then by their floats. Rounding moves only floats, so
/// two tables that are within a tolerance are mostly put into the same order.
pub fn compare(a: &ByteRecord, b: &ByteRecord) -> Ordering {
    let by_exact_cells = a.iter().map(exact_part).cmp(b.iter().map(exact_part));
    if by_exact_cells.is_ne() {
        return by_exact_cells;
    }
    for (left, right) in a.iter().zip(b) {
        if let (Some(left), Some(right)) = (float_in(left), float_in(right))
            && left.total_cmp(&right).is_ne()
        {
            return left.total_cmp(&right);
        }
    }
    a.iter().cmp(b.iter())
}

fn exact_part(cell: &[u8]) -> Option<&[u8]> {
    if float_in(cell).is_some() { None } else { Some(cell) }
}

fn float_in(cell: &[u8]) -> Option<f64> {
    match ParsedNumber::parse(cell.trim_ascii())? {
        ParsedNumber::Float(value) => Some(value),
        ParsedNumber::Integer(_) => None,
    }
}

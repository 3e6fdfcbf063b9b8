//! One cell of a typed table: how it is hashed, ordered, shown, and compared under a tolerance.

use std::{cmp::Ordering, fmt};

use half::f16;
use ledger_schema::body::Tolerance;

use crate::formats::diff::numbers::{self, ParsedNumber, Tally};

/// Two cells are equal exactly when they are the same content.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum TypedCell {
    Null,
    Integer(i128),
    Float(CellFloat),
    /// A date or a time, in nanoseconds since 1970.
    Time(i128),
    Text(String),
    Bytes(Vec<u8>),
    /// A value that is equal or not, and is shown as it is spelled: a truth value, a decimal, a formula.
    Spelled(String),
    /// The items of a list, or the fields of a record.
    Parts(Vec<TypedCell>),
}

/// The bits of a float that has `width` of them. Every NaN has the same bits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CellFloat {
    bits: u64,
    width: u8,
}

impl CellFloat {
    fn value(self) -> f64 {
        match self.width {
            16 => f16::from_bits(self.bits as u16).into(),
            32 => f32::from_bits(self.bits as u32).into(),
            _ => f64::from_bits(self.bits),
        }
    }
}

impl TypedCell {
    pub fn float(bits: u64, width: u8) -> Self {
        let mut float = CellFloat { bits, width };
        if float.value().is_nan() {
            float.bits = u64::MAX >> (64 - width);
        }
        Self::Float(float)
    }

    pub fn double(value: f64) -> Self {
        Self::float(value.to_bits(), 64)
    }

    pub fn memory_bytes(&self) -> usize {
        let held = match self {
            Self::Null | Self::Integer(_) | Self::Float(_) | Self::Time(_) => 0,
            Self::Text(text) | Self::Spelled(text) => text.len(),
            Self::Bytes(bytes) => bytes.len(),
            Self::Parts(parts) => parts.iter().map(Self::memory_bytes).sum(),
        };
        size_of::<Self>() + held
    }

    /// Appends the bytes that stand for the cell in a content digest: a tag, and then parts of known length.
    pub(super) fn encode(&self, encoded: &mut Vec<u8>) {
        let mut put = |tag: u8, number: u64, rest: &[u8]| {
            encoded.push(tag);
            encoded.extend_from_slice(&number.to_le_bytes());
            encoded.extend_from_slice(rest);
        };
        match self {
            Self::Null => encoded.push(b'0'),
            Self::Integer(value) => match i64::try_from(*value) {
                Ok(short) => put(b'i', short.cast_unsigned(), &[]),
                Err(_) => put(b'I', 16, &value.to_le_bytes()),
            },
            Self::Float(float) => put(float.width, float.bits, &[]),
            Self::Time(nanoseconds) => put(b'd', 16, &nanoseconds.to_le_bytes()),
            Self::Text(text) => put(b't', text.len() as u64, text.as_bytes()),
            Self::Bytes(bytes) => put(b'b', bytes.len() as u64, bytes),
            Self::Spelled(text) => put(b's', text.len() as u64, text.as_bytes()),
            Self::Parts(parts) => {
                put(b'p', parts.len() as u64, &[]);
                for part in parts {
                    part.encode(encoded);
                }
            }
        }
    }

    pub(super) fn number(&self) -> Option<ParsedNumber> {
        match self {
            Self::Integer(value) => Some(ParsedNumber::Integer(*value)),
            Self::Float(float) => Some(ParsedNumber::Float(float.value())),
            _ => None,
        }
    }

    /// Tallies the numbers that differ between two cells. Returns false if anything else differs.
    pub(super) fn tally_numbers(
        &self,
        other: &Self,
        tolerance: Option<Tolerance>,
        tally: &mut Tally,
    ) -> bool {
        match (self, other) {
            (Self::Parts(a), Self::Parts(b)) if a.len() == b.len() => {
                return a.iter().zip(b).all(|(a, b)| a.tally_numbers(b, tolerance, tally));
            }
            _ if self == other => {}
            (Self::Float(a), Self::Float(b)) if a.width == b.width => {
                tally.floats(a.value(), b.value(), numbers::steps(a.bits, b.bits, a.width.into()), tolerance);
            }
            _ => match (self.number(), other.number()) {
                (Some(a), Some(b)) => tally.numbers(a, b, tolerance),
                _ => return false,
            },
        }
        tally.distance.total += 1;
        true
    }

    fn has_floats(&self) -> bool {
        match self {
            Self::Float(_) => true,
            Self::Parts(parts) => parts.iter().any(Self::has_floats),
            _ => false,
        }
    }
}

/// Orders two rows first by their cells that have no floats. Rounding moves only floats, so two tables that are within
/// a tolerance are mostly put into the same order.
pub fn compare_rows(a: &[TypedCell], b: &[TypedCell]) -> Ordering {
    fn exact_part(cell: &TypedCell) -> Option<&TypedCell> {
        if cell.has_floats() { None } else { Some(cell) }
    }

    let by_exact_cells = a.iter().map(exact_part).cmp(b.iter().map(exact_part));
    by_exact_cells.then_with(|| a.cmp(b))
}

impl fmt::Display for TypedCell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => f.write_str("null"),
            Self::Integer(value) => value.fmt(f),
            Self::Float(float) if float.width == 64 => write!(f, "{:?}", float.value()),
            Self::Float(float) => write!(f, "{:?}", float.value() as f32),
            Self::Time(nanoseconds) => {
                // `humantime` spells only the years from 1970 to 9999.
                match u64::try_from(*nanoseconds) {
                    Ok(since) => {
                        let time = std::time::UNIX_EPOCH + std::time::Duration::from_nanos(since);
                        humantime::format_rfc3339(time).fmt(f)
                    }
                    Err(_) => write!(f, "{nanoseconds} ns from 1970"),
                }
            }
            Self::Text(text) => write!(f, "{text:?}"),
            Self::Bytes(bytes) => write!(f, "b\"{}\"", bytes.escape_ascii()),
            Self::Spelled(text) => f.write_str(text),
            Self::Parts(parts) => {
                let shown: Vec<_> = parts.iter().map(ToString::to_string).collect();
                write!(f, "[{}]", shown.join(", "))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unlike_cells_have_unlike_encodings_and_all_nans_have_one() {
        let text = |text: &str| TypedCell::Text(text.to_owned());
        let cells = [
            TypedCell::Null,
            TypedCell::Integer(0),
            TypedCell::Integer(1 << 64),
            TypedCell::Time(0),
            TypedCell::double(0.0),
            TypedCell::double(-0.0),
            TypedCell::double(f64::NAN),
            TypedCell::float(0, 32),
            text(""),
            TypedCell::Bytes(Vec::new()),
            TypedCell::Spelled(String::new()),
            TypedCell::Parts(vec![text("ab"), text("")]),
            TypedCell::Parts(vec![text("a"), text("b")]),
        ];
        let mut encodings = std::collections::BTreeSet::new();
        for cell in &cells {
            let mut encoded = Vec::new();
            cell.encode(&mut encoded);
            assert!(encodings.insert(encoded), "{cell}");
        }
        assert!(TypedCell::double(f64::NAN) == TypedCell::double(-f64::NAN));
    }
}

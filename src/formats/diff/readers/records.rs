//! Reads NumPy's records and `longdouble` without the padding in them, which holds whatever lay in memory.

use std::{
    io::{self, BufReader, Read},
    ops::Range,
};

use super::npy::NumpyLayout;
use crate::formats::{
    blob::Blob,
    diff::{
        document::{self, ContentFields, ContentNode},
        lazy_blob::LazyBlob,
    },
    fault::{Malformed, ReadResult, ensure},
};

const LONG_DOUBLE: &str = "<f16";
/// An x86 keeps a `longdouble` in the first ten of sixteen bytes.
const X87_BYTES: u64 = 10;

/// The type of an array's elements.
pub struct NumpyType {
    /// It is spelled as in an `.npy` file, such as `<f4`. That of a record is `|V` and its size.
    pub descr: String,
    /// The fields of a record. Any other type has none.
    pub fields: Vec<RecordField>,
}

pub struct RecordField {
    pub name: String,
    pub descr: String,
    /// The shape of the array that the field has in each record. It is empty for a single value.
    pub shape: Vec<u64>,
    pub offset_bytes: u64,
}

/// Returns the size of one element of a type that is no record, such as 20 for `<U5`.
pub fn item_bytes(descr: &str) -> Option<u64> {
    let (letter, rest) = descr.get(1..)?.split_at_checked(1)?;
    // A date has its unit in brackets.
    let count: u64 = rest.split('[').next()?.parse().ok()?;
    match letter {
        "O" => None,
        "U" => count.checked_mul(4),
        _ => Some(count),
    }
}

/// Returns how many bytes an array of this type and shape has.
pub fn array_bytes(descr: &str, shape: &[u64]) -> Option<u64> {
    shape.iter().try_fold(item_bytes(descr)?, |bytes, &length| bytes.checked_mul(length))
}

impl NumpyType {
    /// Reads the type in the header of an `.npy` file, such as `[('a', '<f4'), ('', '|V4'), ('b', '<i8', (2,))]`.
    /// Returns `None` for records that are nested, or whose names have titles or escapes.
    pub fn parse(descr: &str) -> Option<Self> {
        let Some(mut rest) = descr.strip_prefix('[') else {
            return Some(Self { descr: descr.to_owned(), fields: Vec::new() });
        };
        let mut fields = Vec::new();
        let mut offset_bytes = 0_u64;
        while rest != "]" {
            let (name, after_name) = rest.trim_start_matches(", ").strip_prefix("('")?.split_once("', '")?;
            let (descr, after_descr) = after_name.split_once('\'')?;
            let (lengths, after_field) = match after_descr.strip_prefix(", (") {
                Some(with_shape) => with_shape.split_once("))")?,
                None => ("", after_descr.strip_prefix(')')?),
            };
            rest = after_field;
            if name.contains(['\'', '\\']) {
                return None;
            }
            let lengths = lengths.split(',').map(str::trim).filter(|length| !length.is_empty());
            let shape: Vec<u64> = lengths.map(|length| length.parse().ok()).collect::<Option<_>>()?;
            let field = RecordField { name: name.to_owned(), descr: descr.to_owned(), shape, offset_bytes };
            offset_bytes = offset_bytes.checked_add(array_bytes(descr, &field.shape)?)?;
            let is_padding = name.is_empty() && descr.starts_with("|V");
            if !is_padding {
                fields.push(field);
            }
        }
        Some(Self { descr: format!("|V{offset_bytes}"), fields })
    }

    /// Describes the array that must be all of `data`: as a tensor, or as one tensor for each field of its records.
    pub fn array(&self, shape: &[u64], is_fortran: bool, data: &Blob) -> ReadResult<ContentNode> {
        ensure(array_bytes(&self.descr, shape) == Some(data.len()), Malformed::NumpyLength)?;
        if self.fields.is_empty() {
            return tensor(
                NumpyLayout { descr: self.descr.clone(), is_fortran, shape: shape.to_vec() },
                data,
            );
        }
        let record_bytes = item_bytes(&self.descr).ok_or(Malformed::UnknownArraySize)?;
        let mut tensors = ContentFields::new();
        for field in &self.fields {
            // The axes of such a field would run against those of the array.
            ensure(!is_fortran || field.shape.is_empty(), Malformed::UnusableTensor)?;
            let length = array_bytes(&field.descr, &field.shape).ok_or(Malformed::UnknownArraySize)?;
            let part = field.offset_bytes..field.offset_bytes.saturating_add(length);
            let layout =
                NumpyLayout { descr: field.descr.clone(), is_fortran, shape: [shape, &field.shape].concat() };
            let node = tensor(layout, &part_of_each(data, record_bytes, part)?)?;
            document::insert(&mut tensors, field.name.clone(), node);
        }
        // Code may take the fields by their position, so their order is content.
        let names = self.fields.iter().map(|field| ContentNode::text(&field.name)).collect();
        document::insert(&mut tensors, "<fields>".to_owned(), ContentNode::List(names));
        Ok(ContentNode::Map(tensors))
    }
}

fn tensor(mut layout: NumpyLayout, data: &Blob) -> ReadResult<ContentNode> {
    if layout.descr == LONG_DOUBLE && is_from_x86(data)? {
        "longdouble".clone_into(&mut layout.descr);
        let values = part_of_each(data, 16, 0..X87_BYTES)?;
        return Ok(layout.into_tensor(X87_BYTES, LazyBlob::Slice(values), 0)?.into());
    }
    let element_bytes = item_bytes(&layout.descr).ok_or(Malformed::UnknownArraySize)?;
    Ok(layout.into_tensor(element_bytes, LazyBlob::Slice(data.clone()), 0)?.into())
}

/// Says whether an array of `longdouble` has an x86's ten bytes and padding. An ARM uses all sixteen bytes, and the
/// file does not say which it has. So the array must make sense for an x86 and not for an ARM. In doubt, every byte
/// is content.
fn is_from_x86(data: &Blob) -> ReadResult<bool> {
    // Both have 15 bits of exponent. These are a little more than the range of a double.
    let is_usual = |exponent: u128| (exponent & 0x7fff).abs_diff(0x3fff) <= 1100;
    let is_special = |exponent: u128| exponent & 0x7fff == 0x7fff;

    data.charge(data.len())?;
    let mut reader = data.reader();
    let mut has_x86_number = false;
    let mut is_odd_for_arm = false;
    for _ in 0..data.len() / 16 {
        let mut bytes = [0; 16];
        reader.read_exact(&mut bytes)?;
        let bits = u128::from_le_bytes(bytes);
        let is_x86_zero = bits << 49 == 0;
        let has_integer_bit = bits >> 63 & 1 == 1;
        let is_x86_number = has_integer_bit && (is_usual(bits >> 64) || is_special(bits >> 64));
        if !is_x86_zero && !is_x86_number {
            return Ok(false);
        }
        has_x86_number |= is_x86_number;
        is_odd_for_arm |= bits << 1 != 0 && !is_usual(bits >> 112) && !is_special(bits >> 112);
    }
    Ok(has_x86_number && is_odd_for_arm)
}

/// Copies the same part out of each record of `data`.
pub fn part_of_each(data: &Blob, record_bytes: u64, part: Range<u64>) -> ReadResult<Blob> {
    ensure(part.start < part.end && part.end <= record_bytes, Malformed::UnusableTensor)?;
    data.charge(data.len())?;
    let mut records = data.reader();
    records.seek_relative(part.start.cast_signed())?;
    let part_bytes = part.end - part.start;
    data.unpack(RecordParts {
        records,
        part_bytes,
        gap_bytes: record_bytes - part_bytes,
        left_bytes: part_bytes,
    })
}

/// Reads a part, skips a gap, and so on to the end.
struct RecordParts {
    records: BufReader<Blob>,
    part_bytes: u64,
    gap_bytes: u64,
    /// How much of the present part has not been read.
    left_bytes: u64,
}

impl Read for RecordParts {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.left_bytes == 0 {
            self.records.seek_relative(self.gap_bytes.cast_signed())?;
            self.left_bytes = self.part_bytes;
        }
        let read = self.records.by_ref().take(self.left_bytes).read(buffer)?;
        self.left_bytes -= read as u64;
        Ok(read)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_of_an_arms_longdouble_is_content() {
        let is_x86 = |bits: u128| is_from_x86(&Blob::of(bits.to_le_bytes())).unwrap();
        let x86_one = 0x3fff_8000_0000_0000_0000;
        assert!(is_x86(x86_one) && is_x86(0xaaaa_aaaa_aaaa << 80 | x86_one));
        // These are an ARM's 1, a huge power of two, and a number whose last digits happen to be an x86's 1.
        assert!(!is_x86(0x3fff << 112) && !is_x86(0x7000 << 112) && !is_x86(0x3fff << 112 | x86_one));
    }
}

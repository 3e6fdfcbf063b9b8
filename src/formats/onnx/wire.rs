//! Walks protocol buffers without loading them: a field of bytes is a range of the file.

use std::{
    collections::VecDeque,
    io::{self, BufRead as _, BufReader, Read, Seek as _},
};

use crate::formats::{
    blob::Blob,
    fault::{Malformed, ReadResult, ensure},
};

// The wire types, which are the low three bits of a field's key.
const VARINT: u64 = 0;
const FIXED_64: u64 = 1;
const LENGTH_DELIMITED: u64 = 2;
const FIXED_32: u64 = 5;

const LARGEST_FIELD_NUMBER: u64 = (1 << 29) - 1;
const LONGEST_NAME_BYTES: u64 = 4096;
/// The buffer is small because most of what follows a key is skipped, or read by another reader.
const BUFFER_BYTES: u64 = 256;

pub struct WireField {
    pub number: u64,
    pub value: WireValue,
}

pub enum WireValue {
    Varint(u64),
    /// The bits of a field of 32 or 64 bits, such as a float.
    Fixed(u64),
    /// Text, bytes, packed numbers, or another message.
    Bytes(Blob),
}

impl WireField {
    /// Returns the value of a field that must be a varint.
    pub fn varint(&self) -> ReadResult<u64> {
        match self.value {
            WireValue::Varint(number) => Ok(number),
            WireValue::Fixed(_) | WireValue::Bytes(_) => Err(Malformed::NotProtobuf.into()),
        }
    }

    /// Returns the value of a field that must be text, bytes or a message.
    pub fn bytes(&self) -> ReadResult<&Blob> {
        match &self.value {
            WireValue::Bytes(bytes) => Ok(bytes),
            WireValue::Varint(_) | WireValue::Fixed(_) => Err(Malformed::NotProtobuf.into()),
        }
    }
}

/// Returns the fields of a message in the order in which they lie, whatever their numbers.
pub fn fields(message: &Blob) -> impl Iterator<Item = ReadResult<WireField>> + use<> {
    let mut reader = BufReader::with_capacity(message.len().min(BUFFER_BYTES) as usize, message.rewound());
    std::iter::from_fn(move || next_field(&mut reader).transpose())
}

/// Is like [`fields`], but refuses a number that no field may have, as a runtime would. A run of zeros has such
/// numbers. The comparison must go on accepting them, since its content digests never change.
pub fn valid_fields(message: &Blob) -> impl Iterator<Item = ReadResult<WireField>> + use<> {
    fields(message).map(|field| {
        let field = field?;
        ensure((1..=LARGEST_FIELD_NUMBER).contains(&field.number), Malformed::NotProtobuf)?;
        Ok(field)
    })
}

fn next_field(reader: &mut BufReader<Blob>) -> ReadResult<Option<WireField>> {
    if reader.fill_buf()?.is_empty() {
        return Ok(None);
    }
    let key = read_varint(reader)?;
    let value = match key & 7 {
        VARINT => WireValue::Varint(read_varint(reader)?),
        FIXED_64 => WireValue::Fixed(read_fixed(reader, 8)?),
        FIXED_32 => WireValue::Fixed(read_fixed(reader, 4)?),
        LENGTH_DELIMITED => {
            let length = read_varint(reader)?;
            let start = reader.stream_position()?;
            let bytes = reader.get_ref().slice(start, length)?;
            reader.seek_relative(length.cast_signed())?;
            WireValue::Bytes(bytes)
        }
        _ => return Err(Malformed::NotProtobuf.into()),
    };
    Ok(Some(WireField { number: key >> 3, value }))
}

fn read_fixed(reader: &mut impl Read, length: usize) -> io::Result<u64> {
    let mut bytes = [0; 8];
    reader.read_exact(&mut bytes[..length])?;
    Ok(u64::from_le_bytes(bytes))
}

/// Reads a number that has seven bits in each byte, the lowest first. The top bit says that more follow.
fn read_varint(reader: &mut impl Read) -> ReadResult<u64> {
    let mut number = 0;
    for shift in (0..64).step_by(7) {
        let mut byte = [0];
        reader.read_exact(&mut byte)?;
        number |= u64::from(byte[0] & 0x7f) << shift;
        if byte[0] < 0x80 {
            return Ok(number);
        }
    }
    Err(Malformed::LongVarint.into())
}

/// Reads a field's bytes as text of any length.
pub fn text(bytes: &Blob) -> ReadResult<String> {
    String::from_utf8(bytes.head(bytes.len())?).map_err(|_| Malformed::NameNotUtf8.into())
}

/// Returns the first text in the field `number` of a message, which must be short enough for a name. An absent
/// field is empty text.
pub fn name_in(message: &Blob, number: u64) -> ReadResult<String> {
    for field in fields(message) {
        let field = field?;
        if field.number == number
            && let WireValue::Bytes(bytes) = field.value
        {
            ensure(bytes.len() <= LONGEST_NAME_BYTES, Malformed::LongName)?;
            return text(&bytes);
        }
    }
    Ok(String::new())
}

/// Returns the numbers of a packed field.
pub fn varints(packed: &Blob) -> impl Iterator<Item = ReadResult<u64>> + use<> {
    let mut reader = packed.reader();
    std::iter::from_fn(move || match reader.fill_buf() {
        Ok([]) => None,
        // A read that has failed here is tried again, and reported, by `read_varint`.
        Ok(_) | Err(_) => Some(read_varint(&mut reader)),
    })
}

/// Reads the numbers of a packed field as little-endian elements of `element_bytes` each.
pub fn unpacked(packed: &Blob, element_bytes: usize) -> impl Read + use<> {
    UnpackedVarints { numbers: varints(packed), element_bytes, ready: VecDeque::new() }
}

struct UnpackedVarints<I> {
    numbers: I,
    element_bytes: usize,
    /// Bytes that are decoded, and have not been read yet.
    ready: VecDeque<u8>,
}

impl<I: Iterator<Item = ReadResult<u64>>> Read for UnpackedVarints<I> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        const NUMBERS_AT_ONCE: usize = 4096;

        if self.ready.is_empty() {
            for number in self.numbers.by_ref().take(NUMBERS_AT_ONCE) {
                self.ready.extend(&number?.to_le_bytes()[..self.element_bytes]);
            }
        }
        self.ready.read(buffer)
    }
}

/// Encodes fields, from which tests make models.
#[cfg(test)]
pub mod encode {
    fn varint(mut number: u64) -> Vec<u8> {
        let mut bytes = Vec::new();
        while number >= 0x80 {
            bytes.push(number as u8 | 0x80);
            number >>= 7;
        }
        bytes.push(number as u8);
        bytes
    }

    pub fn integer(number: u64, value: u64) -> Vec<u8> {
        [varint(number << 3 | super::VARINT), varint(value)].concat()
    }

    pub fn bytes(number: u64, value: impl AsRef<[u8]>) -> Vec<u8> {
        let value = value.as_ref();
        [varint(number << 3 | super::LENGTH_DELIMITED), varint(value.len() as u64), value.to_vec()].concat()
    }

    pub fn message(number: u64, fields: &[Vec<u8>]) -> Vec<u8> {
        bytes(number, fields.concat())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_is_found_beyond_one_that_is_longer_than_the_buffer() {
        let message = [encode::integer(1, 300), encode::bytes(2, [7; 1000]), encode::bytes(3, "w")];
        let message = Blob::of(message.concat());
        assert_eq!(fields(&message).next().unwrap().unwrap().varint().unwrap(), 300);
        assert_eq!(name_in(&message, 3).unwrap(), "w");
        assert_eq!(name_in(&message, 4).unwrap(), "");
    }

    #[test]
    fn cut_fields_unknown_wire_types_and_endless_numbers_are_refused() {
        for bytes in [&b"\x12\x05ab"[..], b"\x08", b"\x0f", &[0x80; 11]] {
            assert!(fields(&Blob::of(bytes)).next().unwrap().is_err(), "{bytes:?}");
        }
    }

    #[test]
    fn zeros_are_a_field_but_not_a_valid_one() {
        let zeros = Blob::of([0, 0]);
        assert!(fields(&zeros).next().unwrap().is_ok());
        assert!(valid_fields(&zeros).next().unwrap().is_err());
    }

    #[test]
    fn packed_numbers_become_elements_of_one_size() {
        let mut bytes = Vec::new();
        unpacked(&Blob::of([1, 0xac, 2]), 2).read_to_end(&mut bytes).unwrap();
        assert_eq!(bytes, [1, 0, 0x2c, 1]);
    }
}

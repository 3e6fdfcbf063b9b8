//! Walks protocol buffers without loading them: a field of bytes is a range of the file.

use std::io::{BufRead as _, BufReader, Read, Seek as _};

use crate::formats::diff::{
    blob::Blob,
    fault::{Fault, Reading},
};

pub enum Value {
    /// A varint, or the bits of a fixed field.
    Bits(u64),
    Bytes(Blob),
}

/// Each field's number and value, as they lie.
pub fn fields(message: &Blob) -> impl Iterator<Item = Reading<(u64, Value)>> {
    let mut reader = BufReader::with_capacity(message.len().min(256) as usize, message.clone());
    let mut next = move || {
        if reader.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let key = varint(&mut reader)?;
        let value = match key & 7 {
            0 => Value::Bits(varint(&mut reader)?),
            wire @ (1 | 5) => {
                let mut bits = [0; 8];
                reader.read_exact(&mut bits[..if wire == 1 { 8 } else { 4 }])?;
                Value::Bits(u64::from_le_bytes(bits))
            }
            2 => {
                let length = varint(&mut reader)?;
                let bytes = message.slice(reader.stream_position()?, length)?;
                reader.seek_relative(length.cast_signed())?;
                Value::Bytes(bytes)
            }
            _ => return Err(Fault::malformed("it is no protocol buffer")),
        };
        Ok(Some((key >> 3, value)))
    };
    std::iter::from_fn(move || next().transpose())
}

/// The numbers of a packed field.
pub fn varints(packed: &Blob) -> impl Iterator<Item = Reading<u64>> + use<> {
    let mut reader = packed.reader();
    std::iter::from_fn(move || match reader.fill_buf() {
        Ok([]) => None,
        _ => Some(varint(&mut reader)),
    })
}

/// The numbers of a packed field, each cut to `size` bytes.
pub fn unpacked(packed: &Blob, size: usize) -> impl Read + use<> {
    struct Unpacked<I>(I, usize, std::collections::VecDeque<u8>);

    impl<I: Iterator<Item = Reading<u64>>> Read for Unpacked<I> {
        fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
            let Self(numbers, size, ready) = self;
            for number in numbers.take(if ready.is_empty() { 4096 } else { 0 }) {
                ready.extend(&number?.to_le_bytes()[..*size]);
            }
            ready.read(buffer)
        }
    }
    Unpacked(varints(packed), size, Default::default())
}

fn varint(reader: &mut impl Read) -> Reading<u64> {
    let mut number = 0;
    for shift in (0..64).step_by(7) {
        let mut byte = [0];
        reader.read_exact(&mut byte)?;
        number |= u64::from(byte[0] & 0x7f) << shift;
        if byte[0] < 0x80 {
            return Ok(number);
        }
    }
    Err(Fault::malformed("a number is too long"))
}

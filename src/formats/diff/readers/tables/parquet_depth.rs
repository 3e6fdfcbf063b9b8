//! Finds how deep the columns of a Parquet file are nested, before the crate reads them. It would follow any depth
//! until the stack overflows.
//!
//! The footer is a structure in Thrift's compact protocol. Its second field lists the schema's elements, each before
//! its children, and the fifth field of an element says how many children it has.

use crate::formats::{
    blob::Blob,
    diff::{document::DEEPEST_VALUE, readers::binary::BinaryReader},
    fault::{Malformed, ReadResult, ensure},
};

// These are the types of Thrift that come before and in a schema.
const TRUE: u64 = 1;
const FALSE: u64 = 2;
const BYTE: u64 = 3;
const I16: u64 = 4;
const I32: u64 = 5;
const I64: u64 = 6;
const BINARY: u64 = 8;
const LIST: u64 = 9;
const STRUCT: u64 = 12;

const SCHEMA_FIELD: u64 = 2;
const CHILDREN_FIELD: u64 = 5;
const UNREADABLE: Malformed = Malformed::Unsupported("a footer that cannot be read");

pub fn check(blob: &Blob) -> ReadResult<()> {
    // The file ends with the length of its footer, and `PAR1`.
    let end = blob.len().checked_sub(8).ok_or(Malformed::CutShort)?;
    let mut tail = BinaryReader::new(&blob.slice(end, 8)?, false);
    let length = tail.unsigned(4)?;
    ensure(tail.bytes(4)? == super::parquet::MAGIC, Malformed::Unsupported("no mark at its end"))?;
    let start = end.checked_sub(length).ok_or(Malformed::CutShort)?;
    let mut footer = ThriftReader(BinaryReader::new(&blob.slice(start, length)?, false));

    let mut number = 0;
    loop {
        let field_type = footer.next_field(&mut number)?.ok_or(UNREADABLE)?;
        if (number, field_type) == (SCHEMA_FIELD, LIST) {
            return footer.check_schema();
        }
        footer.value(field_type, 0)?;
    }
}

struct ThriftReader(BinaryReader);

impl ThriftReader {
    fn check_schema(&mut self) -> ReadResult<()> {
        let elements = match self.0.unsigned(1)? >> 4 {
            15 => self.varint()?,
            few => few,
        };
        // For each group above the present element, this has how many of its children are still to come.
        let mut awaited: Vec<u64> = Vec::new();
        for _ in 0..elements {
            while awaited.last() == Some(&0) {
                awaited.pop();
            }
            if let Some(siblings) = awaited.last_mut() {
                *siblings -= 1;
            }
            let mut children = 0;
            let mut number = 0;
            while let Some(field_type) = self.next_field(&mut number)? {
                let value = self.value(field_type, 0)?;
                if number == CHILDREN_FIELD {
                    children = value;
                }
            }
            awaited.push(children);
            ensure(awaited.len() <= DEEPEST_VALUE, Malformed::TooDeep)?;
        }
        Ok(())
    }

    fn varint(&mut self) -> ReadResult<u64> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.0.unsigned(1)?;
            number |= (byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(number);
            }
        }
        Err(Malformed::LongVarint.into())
    }

    /// Moves `number` on to that of the next field, and returns its type. Returns `None` at the end of a structure.
    fn next_field(&mut self, number: &mut u64) -> ReadResult<Option<u64>> {
        let byte = self.0.unsigned(1)?;
        if byte == 0 {
            return Ok(None);
        }
        *number = match byte >> 4 {
            0 => self.value(I16, 0)?,
            step => number.saturating_add(step),
        };
        Ok(Some(byte & 0x0f))
    }

    /// Passes a value. Returns its size if it is an integer, and otherwise 0.
    fn value(&mut self, value_type: u64, depth: usize) -> ReadResult<u64> {
        ensure(depth <= DEEPEST_VALUE, Malformed::TooDeep)?;
        match value_type {
            TRUE | FALSE => {}
            BYTE => return self.0.unsigned(1),
            // The lowest bit is the sign.
            I16 | I32 | I64 => return Ok(self.varint()? >> 1),
            BINARY => {
                let length = self.varint()?;
                self.0.bytes(length)?;
            }
            STRUCT => {
                while let Some(field_type) = self.next_field(&mut 0)? {
                    self.value(field_type, depth + 1)?;
                }
            }
            _ => return Err(UNREADABLE.into()),
        }
        Ok(0)
    }
}

//! Reads the values of a binary format in turn, and builds a tree of limited size from them.

use std::io::{BufRead as _, BufReader, Read as _};

use crate::formats::{
    blob::Blob,
    diff::{
        document::{ContentNode, TreeRoom},
        element::ElementType,
        numbers::ParsedNumber,
        tensor::TensorView,
    },
    fault::{Malformed, ReadResult, ensure},
};

pub struct BinaryReader {
    reader: BufReader<Blob>,
    is_big_endian: bool,
    pub position: u64,
    pub room: TreeRoom,
}

impl BinaryReader {
    pub fn new(blob: &Blob, is_big_endian: bool) -> Self {
        Self { reader: blob.reader(), is_big_endian, position: 0, room: TreeRoom::default() }
    }

    pub fn peek(&mut self) -> ReadResult<u8> {
        Ok(*self.reader.fill_buf()?.first().ok_or(Malformed::CutShort)?)
    }

    /// Passes over `length` bytes, and returns them where they lie in the file.
    fn skip(&mut self, length: u64) -> ReadResult<Blob> {
        let skipped = self.reader.get_ref().slice(self.position, length)?;
        self.reader.seek_relative(length.cast_signed())?;
        self.position += length;
        Ok(skipped)
    }

    fn fill(&mut self, buffer: &mut [u8]) -> ReadResult<()> {
        self.position += buffer.len() as u64;
        ensure(self.position <= self.reader.get_ref().len(), Malformed::CutShort)?;
        Ok(self.reader.read_exact(buffer)?)
    }

    /// Reads an unsigned integer of up to eight bytes.
    pub fn unsigned(&mut self, size: usize) -> ReadResult<u64> {
        let mut bytes = [0; 8];
        self.fill(&mut bytes[..size])?;
        if self.is_big_endian {
            bytes[..size].reverse();
        }
        Ok(u64::from_le_bytes(bytes))
    }

    pub fn signed(&mut self, size: usize) -> ReadResult<i64> {
        // Shifting up and back down extends the sign.
        let unused = 64 - 8 * size;
        Ok((self.unsigned(size)? << unused).cast_signed() >> unused)
    }

    pub fn bytes(&mut self, length: u64) -> ReadResult<Vec<u8>> {
        ensure(length <= self.reader.get_ref().len(), Malformed::CutShort)?;
        self.room.spend(length as usize)?;
        let mut bytes = vec![0; length as usize];
        self.fill(&mut bytes)?;
        Ok(bytes)
    }

    pub fn name(&mut self, length: u64) -> ReadResult<String> {
        Ok(String::from_utf8(self.bytes(length)?).map_err(|_| Malformed::NameNotUtf8)?)
    }

    /// Reads a string. One that is not UTF-8, as a token of a vocabulary may be, is bytes.
    pub fn text(&mut self, length: u64) -> ReadResult<ContentNode> {
        let bytes = self.bytes(length)?;
        match str::from_utf8(&bytes) {
            Ok(text) => Ok(ContentNode::text(text)),
            Err(_) => Ok(ContentNode::bytes(&bytes)),
        }
    }

    /// Reads one number of the type that tensors call `type_name`.
    pub fn number(&mut self, type_name: &str) -> ReadResult<ContentNode> {
        let size = element_type(type_name)?.size;
        let number = match type_name {
            "f64" => ParsedNumber::Float(f64::from_bits(self.unsigned(size)?)),
            _ if type_name.starts_with('i') => ParsedNumber::Integer(self.signed(size)?.into()),
            _ if type_name.starts_with('u') => ParsedNumber::Integer(self.unsigned(size)?.into()),
            // As a tensor with no axes, a short float keeps the steps of its own type.
            _ => return self.tensor(type_name, Vec::new()),
        };
        Ok(ContentNode::Number(number))
    }

    pub fn tensor(&mut self, type_name: &str, shape: Vec<u64>) -> ReadResult<ContentNode> {
        let element_type = element_type(type_name)?;
        let length = shape.iter().fold(element_type.size as u64, |bytes, &axis| bytes.saturating_mul(axis));
        self.room.spend_on_tensor()?;
        let mut tensor = TensorView::filling(element_type, shape, self.skip(length)?)?;
        tensor.big_endian = self.is_big_endian;
        Ok(tensor.into())
    }
}

fn element_type(name: &str) -> ReadResult<ElementType> {
    Ok(ElementType::named(name).ok_or(Malformed::UnusableTensor)?)
}

//! The bytes from which pickles are read, one after another.

use std::io::{BufRead as _, BufReader, Read as _};

use ledger_schema::ContentVersion;

use crate::formats::{
    blob::Blob,
    fault::{Malformed, ReadResult, ensure},
};

/// This much of a file's pickles may be read into memory. What is left where it lies does not count.
const MOST_READ_BYTES: u64 = 64 << 20;

pub struct PickleSource {
    blob: Blob,
    reader: BufReader<Blob>,
    position: u64,
    /// How many more bytes may be read into memory.
    room_bytes: u64,
    pub(super) version: ContentVersion,
}

impl PickleSource {
    pub fn of(blob: &Blob, version: ContentVersion) -> Self {
        Self { blob: blob.clone(), reader: blob.reader(), position: 0, room_bytes: MOST_READ_BYTES, version }
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    fn readable_bytes(&self) -> u64 {
        self.room_bytes.min(self.blob.len() - self.position)
    }

    /// Counts `length` bytes as read, if there are so many. The caller must then read them.
    fn claim(&mut self, length: u64) -> ReadResult<()> {
        ensure(length <= self.readable_bytes(), Malformed::PickleCutShort)?;
        self.position += length;
        self.room_bytes -= length;
        Ok(())
    }

    pub(super) fn take(&mut self, length: u64) -> ReadResult<Vec<u8>> {
        self.claim(length)?;
        let mut bytes = vec![0; length as usize];
        self.reader.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    /// Takes a little-endian number of up to eight bytes.
    pub(super) fn take_unsigned(&mut self, length: u64) -> ReadResult<u64> {
        self.claim(length)?;
        let mut bytes = [0; 8];
        self.reader.read_exact(&mut bytes[..length as usize])?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// Takes a count that has `count_bytes` itself, and then that many bytes.
    pub(super) fn take_counted(&mut self, count_bytes: u64) -> ReadResult<Vec<u8>> {
        let count = self.take_unsigned(count_bytes)?;
        self.take(count)
    }

    /// Takes a line, and returns it without its newline.
    pub(super) fn take_line(&mut self) -> ReadResult<Vec<u8>> {
        let mut line = Vec::new();
        let most_bytes = self.readable_bytes();
        let length = self.reader.by_ref().take(most_bytes).read_until(b'\n', &mut line)?;
        if line.pop() != Some(b'\n') {
            // The older form of PyTorch's files is read on after a fault, from where that was met.
            self.reader.seek_relative(-(length as i64))?;
            return Err(Malformed::BrokenPickle.into());
        }
        self.claim(length as u64)?;
        Ok(line)
    }

    /// Passes over `length` bytes, and returns where they lie.
    pub(super) fn leave(&mut self, length: u64) -> ReadResult<Blob> {
        let bytes = self.blob.slice(self.position, length)?;
        self.reader.seek_relative(length.cast_signed())?;
        self.position += length;
        Ok(bytes)
    }
}

//! The bytes of one block of a sorted file. A search reads them where they lie, and so allocates nothing.
//!
//! A block has its records, then the position at which each of them ends, and then their count. A record has the
//! length of its key, the key, a byte for its sort, and then its value or a place. Numbers are little-endian.

use serde::{Deserialize, Serialize};

const NUMBER_BYTES: usize = size_of::<u32>();
const REMOVED: u8 = 0;
const INLINE: u8 = 1;
const ELSEWHERE: u8 = 2;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct BlockPlace {
    pub offset: u64,
    /// This counts the checksum too.
    pub length: u64,
}

/// What a record says of its key.
#[derive(Clone, Copy)]
pub enum RecordContent<'a> {
    Removed,
    Inline(&'a [u8]),
    /// In a leaf, this is the place of a long value. In a branch, it is that of the block below.
    Elsewhere(BlockPlace),
}

#[derive(Clone, Copy)]
pub struct SortedRecord<'a> {
    pub key: &'a [u8],
    pub content: RecordContent<'a>,
}

impl<'a> SortedRecord<'a> {
    fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (key_length, rest) = bytes.split_first_chunk()?;
        let (key, rest) = rest.split_at_checked(u32::from_le_bytes(*key_length) as usize)?;
        let content = match rest.split_first()? {
            (&REMOVED, _) => RecordContent::Removed,
            (&INLINE, value) => RecordContent::Inline(value),
            (&ELSEWHERE, place) => RecordContent::Elsewhere(BlockPlace {
                offset: u64::from_le_bytes(*place.first_chunk()?),
                length: u64::from_le_bytes(*place.last_chunk()?),
            }),
            _ => return None,
        };
        Some(Self { key, content })
    }
}

/// A block that has been read. Each of its records is known to parse.
pub struct SortedBlock {
    bytes: Vec<u8>,
    count: usize,
    /// Where the list of the records' ends starts.
    ends_at: usize,
}

impl SortedBlock {
    /// Returns `None` if the bytes are no block.
    pub fn parse(bytes: Vec<u8>) -> Option<Self> {
        let (rest, count) = bytes.split_last_chunk()?;
        let count = u32::from_le_bytes(*count) as usize;
        let ends_at = rest.len().checked_sub(count * NUMBER_BYTES)?;
        let block = Self { bytes, count, ends_at };
        let is_sound = (0..count).all(|position| block.record(position).is_some());
        if is_sound { Some(block) } else { None }
    }

    /// Returns `None` past the last record.
    pub fn record(&self, position: usize) -> Option<SortedRecord<'_>> {
        if position >= self.count {
            return None;
        }
        let start = if position == 0 { 0 } else { self.end_of(position - 1)? };
        SortedRecord::parse(self.bytes.get(start..self.end_of(position)?)?)
    }

    fn end_of(&self, position: usize) -> Option<usize> {
        let end = self.bytes[self.ends_at + position * NUMBER_BYTES..].first_chunk()?;
        Some(u32::from_le_bytes(*end) as usize)
    }

    /// Returns the position of the first key that is not below `from`.
    pub fn position_of(&self, from: &[u8]) -> usize {
        let mut low = 0;
        let mut high = self.count;
        while low < high {
            let middle = low.midpoint(high);
            if self.record(middle).is_some_and(|record| record.key < from) {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        low
    }
}

/// A block that is being written.
#[derive(Default)]
pub struct UnfinishedBlock {
    bytes: Vec<u8>,
    ends: Vec<u32>,
    pub last_key: Vec<u8>,
}

impl UnfinishedBlock {
    pub fn add(&mut self, SortedRecord { key, content }: SortedRecord<'_>) {
        self.bytes.extend((key.len() as u32).to_le_bytes());
        self.bytes.extend(key);
        match content {
            RecordContent::Removed => self.bytes.push(REMOVED),
            RecordContent::Inline(value) => {
                self.bytes.push(INLINE);
                self.bytes.extend(value);
            }
            RecordContent::Elsewhere(place) => {
                self.bytes.push(ELSEWHERE);
                self.bytes.extend(place.offset.to_le_bytes());
                self.bytes.extend(place.length.to_le_bytes());
            }
        }
        self.ends.push(self.bytes.len() as u32);
        key.clone_into(&mut self.last_key);
    }

    pub fn record_count(&self) -> usize {
        self.ends.len()
    }

    pub fn record_bytes(&self) -> usize {
        self.bytes.len()
    }

    /// Returns the bytes of the block, and leaves it with no records.
    pub fn finish(&mut self) -> Vec<u8> {
        let mut bytes = std::mem::take(&mut self.bytes);
        let count = self.ends.len() as u32;
        for end in self.ends.drain(..) {
            bytes.extend(end.to_le_bytes());
        }
        bytes.extend(count.to_le_bytes());
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_that_are_no_block_are_refused_whatever_their_checksum() {
        let mut block = UnfinishedBlock::default();
        block.add(SortedRecord { key: b"a", content: RecordContent::Inline(b"1") });
        block.add(SortedRecord { key: b"c", content: RecordContent::Removed });
        let sound = block.finish();
        let parsed = SortedBlock::parse(sound.clone()).unwrap();
        assert_eq!([b"a", b"b", b"d"].map(|key| parsed.position_of(key)), [0, 1, 2]);

        // These bytes belong to a key's length, a record's sort, a record's end, and the count.
        for at in [0, 5, 13, sound.len() - 1] {
            let mut bytes = sound.clone();
            bytes[at] = 0xff;
            assert!(SortedBlock::parse(bytes).is_none(), "byte {at}");
        }
        assert!(SortedBlock::parse(vec![0; 3]).is_none());
    }
}

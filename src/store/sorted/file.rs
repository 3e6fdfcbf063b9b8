//! One file of a sorted map, which is written once and never changed.
//!
//! It is a tree of blocks, each of which is followed by its CRC-32. A leaf holds keys and their values. A branch
//! holds the last key of each block below it, and that block's place. A long value is a block of its own, so that a
//! search for its neighbours does not read it.

use std::{
    collections::HashMap,
    fs::File,
    io::{BufWriter, Write as _},
    os::unix::fs::FileExt as _,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use serde::{Deserialize, Serialize};

use super::{
    GarbledSortedFile,
    block::{BlockPlace, RecordContent, SortedBlock, SortedRecord, UnfinishedBlock},
};
use crate::{
    base::{
        error::{Doing as _, Error, Result},
        os::files,
    },
    store::checksummed::crc,
};

/// A block ends with the record that brings it to this length.
const BLOCK_BYTES: usize = 4096;
const LONGEST_INLINE_VALUE_BYTES: usize = 1024;
/// So many blocks of one file are kept in memory.
const MOST_CACHED_BLOCKS: usize = 512;
const CHECKSUM_BYTES: usize = 4;

/// Where the tree of a file starts. That block is the last of the file.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct SortedRoot {
    place: BlockPlace,
    /// How many branches lie on the way to a leaf.
    pub branches: usize,
}

impl SortedRoot {
    pub fn file_bytes(&self) -> u64 {
        self.place.offset + self.place.length
    }
}

pub struct SortedFile {
    pub path: PathBuf,
    pub root: SortedRoot,
    /// The file stays open, so that it can still be read once a writer has merged it away.
    pub file: File,
    /// The blocks that were read lately, by their offsets.
    cache: Mutex<HashMap<u64, Arc<SortedBlock>>>,
}

impl SortedFile {
    pub fn open(path: PathBuf, root: SortedRoot) -> Result<Self> {
        let file = files::open_regular(&path).doing("read", &path)?;
        let opened = Self { path, root, file, cache: Mutex::default() };
        if opened.file.metadata().doing("read", &opened.path)?.len() != root.file_bytes() {
            return Err(opened.garbled());
        }
        Ok(opened)
    }

    /// Returns a cursor at the first key that is not below `from`.
    pub fn seek(&self, from: &[u8]) -> Result<SortedCursor<'_>> {
        let mut cursor = SortedCursor { file: self, path: Vec::with_capacity(self.root.branches + 1) };
        cursor.descend(self.root.place, from)?;
        Ok(cursor)
    }

    fn block(&self, place: BlockPlace) -> Result<Arc<SortedBlock>> {
        let mut cache = self.cache.lock().unwrap();
        if let Some(block) = cache.get(&place.offset) {
            return Ok(Arc::clone(block));
        }
        let block = Arc::new(SortedBlock::parse(self.read(place)?).ok_or_else(|| self.garbled())?);
        if cache.len() >= MOST_CACHED_BLOCKS {
            cache.clear();
        }
        cache.insert(place.offset, Arc::clone(&block));
        Ok(block)
    }

    /// Returns the bytes of a block, once they are checked.
    fn read(&self, place: BlockPlace) -> Result<Vec<u8>> {
        if place.length > self.root.file_bytes() {
            return Err(self.garbled());
        }
        let mut bytes = vec![0; place.length as usize];
        self.file.read_exact_at(&mut bytes, place.offset).doing("read", &self.path)?;
        match bytes.split_last_chunk::<CHECKSUM_BYTES>() {
            // The offset is part of the checksum, so that neither zeros nor a misplaced block pass.
            Some((content, checksum)) if *checksum == checksum_of(content, place.offset) => {}
            _ => return Err(self.garbled()),
        }
        bytes.truncate(bytes.len() - CHECKSUM_BYTES);
        Ok(bytes)
    }

    fn garbled(&self) -> Error {
        GarbledSortedFile { path: self.path.clone() }.into()
    }
}

fn checksum_of(content: &[u8], offset: u64) -> [u8; CHECKSUM_BYTES] {
    (crc(content) ^ crc(&offset.to_le_bytes())).to_le_bytes()
}

/// A position among the keys of a file.
pub struct SortedCursor<'a> {
    file: &'a SortedFile,
    /// Each block from the root down to a leaf, with a position in it. It is empty past the last key.
    path: Vec<(Arc<SortedBlock>, usize)>,
}

impl SortedCursor<'_> {
    /// Goes down from the block at `place` to the first key that is not below `from`.
    fn descend(&mut self, mut place: BlockPlace, from: &[u8]) -> Result<()> {
        loop {
            let block = self.file.block(place)?;
            let position = block.position_of(from);
            if block.record(position).is_none() {
                self.path.clear();
                return Ok(());
            }
            self.path.push((block, position));
            if self.is_in_leaf() {
                return Ok(());
            }
            place = self.block_below()?;
        }
    }

    fn is_in_leaf(&self) -> bool {
        self.path.len() > self.file.root.branches
    }

    /// Returns the place that the present record of a branch leads to.
    fn block_below(&self) -> Result<BlockPlace> {
        match self.record().map(|record| record.content) {
            Some(RecordContent::Elsewhere(place)) => Ok(place),
            _ => Err(self.file.garbled()),
        }
    }

    fn record(&self) -> Option<SortedRecord<'_>> {
        let (block, position) = self.path.last()?;
        block.record(*position)
    }

    /// Returns `None` past the last key.
    pub fn key(&self) -> Option<&[u8]> {
        Some(self.record()?.key)
    }

    /// Returns `None` if this file says that the key was removed.
    pub fn value(&self) -> Result<Option<Vec<u8>>> {
        match self.record().map(|record| record.content) {
            Some(RecordContent::Elsewhere(place)) => self.file.read(place).map(Some),
            Some(RecordContent::Inline(value)) => Ok(Some(value.to_vec())),
            Some(RecordContent::Removed) | None => Ok(None),
        }
    }

    pub fn advance(&mut self) -> Result<()> {
        while let Some((block, position)) = self.path.last_mut() {
            *position += 1;
            if block.record(*position).is_none() {
                self.path.pop();
                continue;
            }
            if !self.is_in_leaf() {
                self.descend(self.block_below()?, &[])?;
            }
            break;
        }
        Ok(())
    }
}

/// Writes a file. Its keys must come in order.
pub struct SortedFileWriter<'a> {
    path: &'a Path,
    file: BufWriter<File>,
    written_bytes: u64,
    /// The unfinished block of each level, the leaf first.
    levels: Vec<UnfinishedBlock>,
}

impl<'a> SortedFileWriter<'a> {
    pub fn create(path: &'a Path) -> Result<Self> {
        let file = BufWriter::with_capacity(1 << 16, File::create_new(path).doing("write", path)?);
        Ok(Self { path, file, written_bytes: 0, levels: vec![Default::default()] })
    }

    /// Adds a key with its value, or with no value to say that it was removed.
    pub fn add(&mut self, key: &[u8], value: Option<Vec<u8>>) -> Result<()> {
        let content = match &value {
            None => RecordContent::Removed,
            Some(short) if short.len() <= LONGEST_INLINE_VALUE_BYTES => RecordContent::Inline(short),
            Some(long) => RecordContent::Elsewhere(self.write_block(long)?),
        };
        self.add_to_level(0, SortedRecord { key, content })
    }

    pub fn finish(mut self) -> Result<SortedRoot> {
        let mut level = 0;
        while level + 1 < self.levels.len() {
            self.end_block(level)?;
            level += 1;
        }
        let root = self.levels[level].finish();
        let place = self.write_block(&root)?;
        self.file.flush().doing("write", self.path)?;
        Ok(SortedRoot { place, branches: level })
    }

    fn add_to_level(&mut self, level: usize, record: SortedRecord<'_>) -> Result<()> {
        if level == self.levels.len() {
            self.levels.push(Default::default());
        }
        let block = &mut self.levels[level];
        block.add(record);
        // With blocks of one long key each, the levels would never end.
        if block.record_bytes() >= BLOCK_BYTES && block.record_count() > 1 {
            self.end_block(level)?;
        }
        Ok(())
    }

    /// Writes the unfinished block of a level, unless it is empty, and notes it in the level above.
    fn end_block(&mut self, level: usize) -> Result<()> {
        let mut block = std::mem::take(&mut self.levels[level]);
        if block.record_count() == 0 {
            return Ok(());
        }
        let content = RecordContent::Elsewhere(self.write_block(&block.finish())?);
        self.add_to_level(level + 1, SortedRecord { key: &block.last_key, content })
    }

    fn write_block(&mut self, content: &[u8]) -> Result<BlockPlace> {
        let offset = self.written_bytes;
        self.file.write_all(content).doing("write", self.path)?;
        self.file.write_all(&checksum_of(content, offset)).doing("write", self.path)?;
        let length = (content.len() + CHECKSUM_BYTES) as u64;
        self.written_bytes += length;
        Ok(BlockPlace { offset, length })
    }
}

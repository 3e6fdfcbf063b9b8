//! The bytes of a file, or of a member inside one, read in pieces.
//!
//! Invariant: opening a file costs a bounded multiple of its size. All that is unpacked from it, at any
//! depth, draws on one allowance.

use std::{
    fs::File,
    io::{self, BufReader, Read, Seek, SeekFrom},
    os::unix::fs::FileExt as _,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use ledger_schema::Digest;
use rayon::prelude::*;

use super::fault::{Malformed, ReadFault, ReadLimit, ReadResult, ensure};
use crate::base::{
    error::{Doing as _, Result},
    hashing,
    os::{Buffer, signals},
};

/// A file may cause this many times its size in work. Deflate packs at most 1,032 to 1, so any one layer fits.
const EXPANSION: u64 = 1100;
/// Every file may cause this much work, however small it is.
const FREE_EXPANSION_BYTES: u64 = 256 << 20;
const DEEPEST_ARCHIVE: u8 = 8;
/// This much or more is unpacked into a temporary file.
const IN_MEMORY_BYTES: u64 = 1 << 20;
const READER_BUFFER_BYTES: u64 = 64 << 10;
/// Large blobs are compared and hashed in pieces of this size.
pub const CHUNK_BYTES: usize = 256 << 10;

enum BlobBacking {
    File(File),
    Memory(Vec<u8>),
}

/// A range of bytes. As a reader, each clone has a position of its own.
#[derive(Clone)]
pub struct Blob {
    backing: Arc<BlobBacking>,
    start: u64,
    length: u64,
    position: u64,
    /// How many bytes of work are left. All blobs that come from one file share it.
    allowance: Arc<AtomicU64>,
    /// How many archives lie around these bytes.
    depth: u8,
}

impl Blob {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).doing("read", path)?;
        let length = file.metadata().doing("read", path)?.len();
        Ok(Self::of_file(file, length))
    }

    pub fn of_file(file: File, length: u64) -> Self {
        Self::whole(BlobBacking::File(file), length)
    }

    #[cfg(any(test, feature = "fuzz"))]
    pub fn of(bytes: impl Into<Vec<u8>>) -> Self {
        let bytes = bytes.into();
        let length = bytes.len() as u64;
        Self::whole(BlobBacking::Memory(bytes), length)
    }

    fn whole(backing: BlobBacking, length: u64) -> Self {
        let allowance = length.saturating_mul(EXPANSION).saturating_add(FREE_EXPANSION_BYTES);
        Self {
            backing: Arc::new(backing),
            start: 0,
            length,
            position: 0,
            allowance: Arc::new(AtomicU64::new(allowance)),
            depth: 0,
        }
    }

    pub fn len(&self) -> u64 {
        self.length
    }

    pub fn slice(&self, start: u64, length: u64) -> ReadResult<Self> {
        ensure(self.has_range(start, length), Malformed::CutShort)?;
        Ok(Self { start: self.start + start, length, ..self.rewound() })
    }

    fn has_range(&self, start: u64, length: u64) -> bool {
        start.checked_add(length).is_some_and(|end| end <= self.length)
    }

    /// Returns the same bytes, as a reader that is at their start.
    pub fn rewound(&self) -> Self {
        Self { position: 0, ..self.clone() }
    }

    /// Returns the same bytes as those of an archive that is being opened, so that its members lie one deeper.
    pub fn entered(&self) -> ReadResult<Self> {
        if self.depth == DEEPEST_ARCHIVE {
            return Err(ReadLimit::ArchiveDepth { most: DEEPEST_ARCHIVE }.into());
        }
        Ok(Self { depth: self.depth + 1, ..self.rewound() })
    }

    /// Fills `buffer`. Every read comes through here, so this is where a signal stops the work.
    pub fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        signals::check().map_err(ReadFault::Stop)?;
        if !self.has_range(offset, buffer.len() as u64) {
            return Err(ReadFault::from(Malformed::CutShort).into());
        }
        let start = self.start + offset;
        match &*self.backing {
            BlobBacking::File(file) => file.read_exact_at(buffer, start),
            BlobBacking::Memory(bytes) => (&bytes[start as usize..]).read_exact(buffer),
        }
    }

    /// Returns the first `most` bytes, or all if there are fewer.
    pub fn head(&self, most: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.length.min(most) as usize];
        self.read_at(0, &mut bytes)?;
        Ok(bytes)
    }

    pub fn reader(&self) -> BufReader<Self> {
        BufReader::with_capacity(self.length.min(READER_BUFFER_BYTES) as usize, self.rewound())
    }

    pub fn digest(&self) -> io::Result<Digest> {
        Ok(hashing::hash_stream(self.rewound())?.digest)
    }

    /// Takes from the allowance, for work that the file's own length does not pay for.
    pub fn charge(&self, bytes: u64) -> ReadResult<()> {
        let subtract = |left: u64| left.checked_sub(bytes);
        match self.allowance.fetch_update(Ordering::Relaxed, Ordering::Relaxed, subtract) {
            Ok(_) => Ok(()),
            Err(_) => Err(ReadLimit::Expansion { most: EXPANSION }.into()),
        }
    }

    /// Keeps all that `from` unpacks from this blob, so that it can be read in any order.
    pub fn unpack(&self, mut from: impl Read) -> ReadResult<Self> {
        let mut chunk = Vec::new();
        self.unpack_chunk(&mut from, &mut chunk)?;
        let first_bytes = chunk.len() as u64;
        if first_bytes < IN_MEMORY_BYTES {
            return Ok(self.with_backing(BlobBacking::Memory(chunk), first_bytes));
        }

        let file = tempfile::tempfile()?;
        let mut length = 0;
        while !chunk.is_empty() {
            // Zeros are left as a hole, which takes no room. They are most of a decompression bomb.
            if chunk.iter().any(|&byte| byte != 0) {
                file.write_all_at(&chunk, length).doing("write in", std::env::temp_dir())?;
            }
            length += chunk.len() as u64;
            self.unpack_chunk(&mut from, &mut chunk)?;
        }
        file.set_len(length)?;
        Ok(self.with_backing(BlobBacking::File(file), length))
    }

    /// Is like [`unpack`](Self::unpack), for a decoder that gives one piece for each call, and `None` at its end.
    pub fn unpack_pieces(&self, next_piece: impl FnMut() -> ReadResult<Option<Vec<u8>>>) -> ReadResult<Self> {
        self.unpack(PieceReader { next_piece: Some(next_piece), piece: io::Cursor::default() })
    }

    fn unpack_chunk(&self, from: &mut impl Read, chunk: &mut Vec<u8>) -> ReadResult<()> {
        chunk.clear();
        from.take(IN_MEMORY_BYTES).read_to_end(chunk)?;
        self.charge(chunk.len() as u64)
    }

    /// Returns other bytes that share this blob's allowance and depth.
    fn with_backing(&self, backing: BlobBacking, length: u64) -> Self {
        Self { backing: Arc::new(backing), start: 0, length, ..self.rewound() }
    }
}

struct PieceReader<F> {
    /// This is `None` after the last piece.
    next_piece: Option<F>,
    piece: io::Cursor<Vec<u8>>,
}

impl<F: FnMut() -> ReadResult<Option<Vec<u8>>>> Read for PieceReader<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.piece.position() == self.piece.get_ref().len() as u64 {
            let Some(next_piece) = &mut self.next_piece else { return Ok(0) };
            match next_piece()? {
                Some(piece) => self.piece = io::Cursor::new(piece),
                None => self.next_piece = None,
            }
        }
        self.piece.read(buffer)
    }
}

impl Read for Blob {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // A seek may have gone past the end.
        let offset = self.position.min(self.length);
        let length = (self.length - offset).min(buffer.len() as u64);
        self.read_at(offset, &mut buffer[..length as usize])?;
        self.position += length;
        Ok(length as usize)
    }
}

impl Seek for Blob {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::End(offset) => self.length.checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

/// Returns the offset at which two blobs first differ. The end of the shorter one counts as a difference.
pub fn first_difference(a: &Blob, b: &Blob) -> io::Result<Option<u64>> {
    let common = a.len().min(b.len());
    let buffer_bytes = CHUNK_BYTES.min(common as usize);
    let new_buffers = || [Buffer::new(buffer_bytes), Buffer::new(buffer_bytes)];
    let compare_chunk = |[left, right]: &mut [Buffer; 2], number: usize| {
        let offset = (number * CHUNK_BYTES) as u64;
        let length = CHUNK_BYTES.min((common - offset) as usize);
        first_difference_at(a, b, offset, &mut left[..length], &mut right[..length])
    };
    let chunks = common.div_ceil(CHUNK_BYTES as u64) as usize;
    let found = (0..chunks)
        .into_par_iter()
        .with_min_len(16)
        .map_init(new_buffers, compare_chunk)
        // The chunks are handed out in growing blocks, so that an early difference stops the other cores soon.
        .by_exponential_blocks()
        .find_map_first(io::Result::transpose);
    match found {
        Some(offset) => Ok(Some(offset?)),
        None if a.len() == b.len() => Ok(None),
        None => Ok(Some(common)),
    }
}

/// Looks for a difference in as many bytes from `offset` as the buffers `left` and `right` hold.
fn first_difference_at(
    a: &Blob,
    b: &Blob,
    offset: u64,
    left: &mut [u8],
    right: &mut [u8],
) -> io::Result<Option<u64>> {
    a.read_at(offset, left)?;
    b.read_at(offset, right)?;
    if left == right {
        return Ok(None);
    }
    let equal_bytes = left.iter().zip(right.iter()).take_while(|(a, b)| a == b).count();
    Ok(Some(offset + equal_bytes as u64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_difference_is_found_in_a_later_chunk_or_at_the_shorter_end() {
        let mut bytes = vec![1; CHUNK_BYTES + 10];
        let a = Blob::of(bytes.clone());
        bytes[CHUNK_BYTES + 3] = 2;
        assert_eq!(first_difference(&a, &Blob::of(bytes)).unwrap(), Some(CHUNK_BYTES as u64 + 3));
        assert_eq!(first_difference(&a, &a.slice(0, 5).unwrap()).unwrap(), Some(5));
        assert_eq!(first_difference(&a, &a).unwrap(), None);
    }

    #[test]
    fn what_is_unpacked_into_a_file_keeps_its_zeros() {
        let mut bytes = vec![0; 2 * IN_MEMORY_BYTES as usize + 5];
        bytes[IN_MEMORY_BYTES as usize] = 7;
        let unpacked = Blob::of("").unpack(bytes.as_slice()).unwrap();
        assert!(unpacked.head(u64::MAX).unwrap() == bytes);
    }

    #[test]
    fn slices_share_one_allowance_and_stay_inside_their_blob() {
        let blob = Blob::of("abc");
        assert!(blob.slice(2, 2).is_err());
        blob.slice(0, 1).unwrap().charge(FREE_EXPANSION_BYTES).unwrap();
        assert!(matches!(blob.charge(FREE_EXPANSION_BYTES), Err(ReadFault::Stop(_))));
    }
}

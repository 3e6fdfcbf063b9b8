//! The bytes of a file or of a member inside one, read in pieces.
//!
//! Invariant: opening a file costs a bounded multiple of its size. All that is unpacked from it, at any
//! depth, draws on one allowance.

use std::{
    fs::File,
    io::{self, BufReader, Read, Seek, SeekFrom},
    os::unix::fs::FileExt as _,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use flate2::{CrcReader, read::DeflateDecoder};
use ledger_schema::{Digest, ObjectRef};
use rayon::prelude::*;

use super::{
    StoredFiles,
    fault::{Fault, Reading, ensure},
};
use crate::base::{
    error::{Doing as _, Result},
    hashing,
    os::{Buffer, signals},
};

/// Deflate packs at most 1,032 to 1, so any one layer of it fits.
const EXPANSION: u64 = 1100;
const FREE_EXPANSION_BYTES: u64 = 256 << 20;
const DEEPEST: u8 = 8;
/// More than this is unpacked into a temporary file.
const IN_MEMORY_BYTES: u64 = 1 << 20;
pub const CHUNK_BYTES: usize = 256 << 10;

enum Backing {
    File(File),
    Memory(Vec<u8>),
}

/// A range of bytes. As a reader, it has a position of its own.
#[derive(Clone)]
pub struct Blob {
    backing: Arc<Backing>,
    start: u64,
    length: u64,
    position: u64,
    allowance: Arc<AtomicU64>,
    depth: u8,
}

impl Blob {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).doing("read", path)?;
        let length = file.metadata().doing("read", path)?.len();
        Ok(Self::of_file(file, length))
    }

    pub fn of_file(file: File, length: u64) -> Self {
        Self::whole(Backing::File(file), length)
    }

    #[cfg(any(test, feature = "fuzz"))]
    pub fn of(bytes: impl Into<Vec<u8>>) -> Self {
        let bytes = bytes.into();
        let length = bytes.len() as u64;
        Self::whole(Backing::Memory(bytes), length)
    }

    fn whole(backing: Backing, length: u64) -> Self {
        let allowance = length.saturating_mul(EXPANSION).saturating_add(FREE_EXPANSION_BYTES);
        Self {
            backing: backing.into(),
            start: 0,
            length,
            position: 0,
            allowance: Arc::new(allowance.into()),
            depth: 0,
        }
    }

    pub fn len(&self) -> u64 {
        self.length
    }

    pub fn slice(&self, start: u64, length: u64) -> Reading<Self> {
        ensure(start.checked_add(length).is_some_and(|end| end <= self.length), "it is cut short")?;
        Ok(Self { start: self.start + start, length, position: 0, ..self.clone() })
    }

    /// The same bytes, as those of an archive that is being opened.
    pub fn entered(&self) -> Reading<Self> {
        if self.depth == DEEPEST {
            return Err(Fault::past_limit(format_args!("its archives are nested more than {DEEPEST} deep")));
        }
        Ok(Self { depth: self.depth + 1, position: 0, ..self.clone() })
    }

    pub fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        signals::check().map_err(Fault::Stop)?;
        if offset.checked_add(buffer.len() as u64).is_none_or(|end| end > self.length) {
            return Err(io::Error::other("it is cut short"));
        }
        match &*self.backing {
            Backing::File(file) => file.read_exact_at(buffer, self.start + offset),
            Backing::Memory(bytes) => (&bytes[(self.start + offset) as usize..]).read_exact(buffer),
        }
    }

    /// The first bytes, or all if there are fewer.
    pub fn head(&self, most: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.length.min(most) as usize];
        self.read_at(0, &mut bytes).map(|()| bytes)
    }

    pub fn reader(&self) -> BufReader<Self> {
        BufReader::with_capacity(self.length.min(1 << 16) as usize, Self { position: 0, ..self.clone() })
    }

    pub fn digest(&self) -> io::Result<Digest> {
        Ok(hashing::hash_stream(Self { position: 0, ..self.clone() })?.digest)
    }

    /// Counts work that the file's own length does not pay for.
    pub fn charge(&self, bytes: u64) -> Reading<()> {
        let charged =
            self.allowance.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(bytes));
        charged.map(drop).map_err(|_| {
            Fault::past_limit(format_args!("it expands to more than {EXPANSION} times its size"))
        })
    }

    /// Keeps what is unpacked from this blob, so that it can be read in any order.
    pub fn unpack(&self, mut from: impl Read) -> Reading<Self> {
        let (mut chunk, mut file, mut length) = (Vec::new(), None::<File>, 0);
        loop {
            let read = from.by_ref().take(IN_MEMORY_BYTES).read_to_end(&mut chunk)? as u64;
            self.charge(read)?;
            let backing = match file {
                None if read < IN_MEMORY_BYTES => Backing::Memory(chunk),
                Some(file) if read == 0 => file.set_len(length).map(|()| Backing::File(file))?,
                _ => {
                    let spill = file.map_or_else(tempfile::tempfile, Ok)?;
                    // A hole takes no room, which is most of a bomb.
                    if chunk.iter().any(|&byte| byte != 0) {
                        spill.write_all_at(&chunk, length).doing("write in", std::env::temp_dir())?;
                    }
                    (file, length) = (Some(spill), length + read);
                    chunk.clear();
                    continue;
                }
            };
            return Ok(Self {
                backing: backing.into(),
                start: 0,
                length: length + read,
                position: 0,
                ..self.clone()
            });
        }
    }
}

impl Read for Blob {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.length.saturating_sub(self.position).min(buffer.len() as u64);
        self.read_at(self.position.min(self.length), &mut buffer[..length as usize])?;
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

/// Bytes that are not opened until they are needed.
#[derive(Clone)]
pub enum LazyBlob {
    Path(PathBuf),
    Object(Arc<dyn StoredFiles>, ObjectRef),
    Slice(Blob),
    Deflated { packed: Blob, length: u64, crc: u32 },
}

impl LazyBlob {
    pub fn open(&self) -> Reading<Blob> {
        Ok(match self {
            Self::Path(path) => Blob::open(path)?,
            Self::Object(objects, object) => Blob::open(&objects.checked_path(object)?)?,
            // Many members may share one range.
            Self::Slice(blob) => blob.charge(blob.len()).map(|()| blob.clone())?,
            Self::Deflated { packed, length, crc } => {
                packed.charge(packed.len())?;
                let mut inflated = CrcReader::new(DeflateDecoder::new(packed.reader()));
                let blob = packed.unpack(&mut inflated)?;
                ensure(
                    (blob.len(), inflated.crc().sum()) == (*length, *crc),
                    "a member does not match its checksum",
                )?;
                blob
            }
        })
    }

    /// The first bytes, without unpacking the rest.
    pub fn head(&self, most: u64) -> Reading<Vec<u8>> {
        let mut bytes = Vec::new();
        match self {
            Self::Deflated { packed, .. } => {
                DeflateDecoder::new(packed.reader()).take(most).read_to_end(&mut bytes)?;
            }
            Self::Slice(blob) => bytes = blob.head(most)?,
            _ => bytes = self.open()?.head(most)?,
        }
        Ok(bytes)
    }

    pub fn len(&self) -> Reading<u64> {
        Ok(match self {
            Self::Path(path) => path.metadata().doing("read", path)?.len(),
            Self::Object(_, object) => object.size,
            Self::Slice(blob) => blob.len(),
            Self::Deflated { length, .. } => *length,
        })
    }
}

/// Where two blobs first differ. The end of the shorter one counts.
pub fn first_difference(a: &Blob, b: &Blob) -> io::Result<Option<u64>> {
    let common = a.len().min(b.len());
    let buffers = || [(); 2].map(|()| Buffer::new(CHUNK_BYTES.min(common as usize)));
    let compare = |chunks: &mut [Buffer; 2], number: usize| {
        let offset = (number * CHUNK_BYTES) as u64;
        let [left, right] =
            chunks.each_mut().map(|chunk| &mut chunk[..CHUNK_BYTES.min((common - offset) as usize)]);
        a.read_at(offset, left).and_then(|()| b.read_at(offset, right))?;
        Ok((left != right)
            .then(|| offset + left.iter().zip(right).take_while(|(a, b)| a == b).count() as u64))
    };
    // In growing blocks, so that an early difference stops the other cores soon.
    let chunks = (0..common.div_ceil(CHUNK_BYTES as u64) as usize).into_par_iter().with_min_len(16);
    let found =
        chunks.map_init(buffers, compare).by_exponential_blocks().find_map_first(io::Result::transpose);
    Ok(found.transpose()?.or((a.len() != b.len()).then_some(common)))
}

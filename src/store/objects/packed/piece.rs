//! One piece of a packed object.
//!
//! The numbers of a tensor differ little in their high bytes, and little from one checkpoint to the next. So a piece
//! may be stored as its XOR with a **base**, and with the first bytes of all its numbers before their second bytes,
//! and so on. Those are its **planes**. zstd then compresses the result.

use std::{io::Read as _, path::PathBuf};

use ledger_schema::Digest;

use crate::{
    base::{
        error::{Doing as _, Result},
        os::{files, files::Durability},
    },
    store::objects::name,
};

pub const LONGEST_PIECE_BYTES: u32 = 4 << 20;
/// To read a piece takes at most this many bases.
pub const MOST_BASES: usize = 7;
const LONGEST_FILE_BYTES: u64 = 2 * LONGEST_PIECE_BYTES as u64;
/// The lengths that a number may have. With 1, the bytes stay in their order.
const NUMBER_BYTES: [usize; 4] = [1, 2, 4, 8];
/// The best way to store a piece is chosen by trying each on this much of it.
const SAMPLE_BYTES: usize = 32 << 10;
const ZSTD_LEVEL: i32 = 1;

/// The folder of pieces.
pub struct Pieces {
    pub folder: PathBuf,
}

/// What stands before the compressed bytes in a piece's file.
struct PieceHeader {
    number_bytes: usize,
    base: Option<Digest>,
}

impl PieceHeader {
    const LONGEST_BYTES: u64 = 34;

    /// Returns the header at the start of a file, and the rest.
    fn split(file: &[u8]) -> Option<(Self, &[u8])> {
        let (&[number_bytes, has_base], rest) = file.split_first_chunk()?;
        let number_bytes = usize::from(number_bytes);
        if !NUMBER_BYTES.contains(&number_bytes) {
            return None;
        }
        match (has_base, rest.split_first_chunk()) {
            (0, _) => Some((Self { number_bytes, base: None }, rest)),
            (1, Some((base, rest))) => Some((Self { number_bytes, base: Some(Digest::from(*base)) }, rest)),
            _ => None,
        }
    }

    fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![self.number_bytes as u8, u8::from(self.base.is_some())];
        bytes.extend(self.base.iter().flat_map(Digest::as_bytes));
        bytes
    }
}

impl Pieces {
    pub fn path(&self, digest: &Digest) -> PathBuf {
        self.folder.join(name(digest))
    }

    /// Returns up to `most_bytes` from the start of a piece's file, or `None` if there is none.
    fn start_of_file(&self, digest: &Digest, most_bytes: u64) -> Result<Option<Vec<u8>>> {
        let path = self.path(digest);
        let Some(file) = files::if_present(files::open_regular(&path)).doing("read", &path)? else {
            return Ok(None);
        };
        let mut bytes = Vec::new();
        file.take(most_bytes).read_to_end(&mut bytes).doing("read", &path)?;
        Ok(Some(bytes))
    }

    /// Returns the piece that this one is stored against, if any.
    pub fn base_of(&self, digest: &Digest) -> Result<Option<Digest>> {
        let start = self.start_of_file(digest, PieceHeader::LONGEST_BYTES)?.unwrap_or_default();
        Ok(PieceHeader::split(&start).and_then(|(header, _)| header.base))
    }

    /// Returns a piece's base, that one's base, and so on. A damaged chain is cut off at one more than a sound one has.
    pub fn bases_of(&self, digest: &Digest) -> Result<Vec<Digest>> {
        let mut bases = Vec::new();
        while bases.len() <= MOST_BASES
            && let Some(base) = self.base_of(bases.last().unwrap_or(digest))?
        {
            bases.push(base);
        }
        Ok(bases)
    }

    /// Returns the plain bytes of a piece, or `None` if it or one of its bases is missing or malformed.
    pub fn read(&self, digest: &Digest, size: u32) -> Result<Option<Vec<u8>>> {
        match self.read_once(digest, size)? {
            Some(bytes) => Ok(Some(bytes)),
            // `gc` may just have freed the piece from its base, and removed that.
            None => self.read_once(digest, size),
        }
    }

    fn read_once(&self, digest: &Digest, size: u32) -> Result<Option<Vec<u8>>> {
        if size > LONGEST_PIECE_BYTES {
            return Ok(None);
        }
        let mut plain = vec![0; size as usize];
        let mut next = *digest;
        for _ in 0..=MOST_BASES {
            let Some(file) = self.start_of_file(&next, LONGEST_FILE_BYTES)? else { break };
            let Some((header, compressed)) = PieceHeader::split(&file) else { break };
            match zstd::bulk::decompress(compressed, plain.len()) {
                Ok(planes) if planes.len() == plain.len() => {
                    xor_planes_into(&mut plain, &planes, header.number_bytes)
                }
                Ok(_) | Err(_) => break,
            }
            match header.base {
                Some(base) => next = base,
                None => return Ok(Some(plain)),
            }
        }
        Ok(None)
    }

    /// Like [`Self::read`], but also returns `None` for bytes that have another digest.
    pub fn read_sound(&self, digest: &Digest, size: u32) -> Result<Option<Vec<u8>>> {
        Ok(self.read(digest, size)?.filter(|bytes| Digest::of(bytes) == *digest))
    }

    /// Stores a piece in whichever way is shortest: alone, or against `base`, which has its digest and its bytes.
    pub fn write(
        &self,
        digest: &Digest,
        plain: &[u8],
        base: Option<(Digest, Vec<u8>)>,
        durability: Durability,
    ) -> Result<()> {
        let (mut number_bytes, length_alone) = best_planes(plain);
        let mut difference = None;
        if let Some((base, mut bytes)) = base {
            xor_planes_into(&mut bytes, plain, 1);
            let (number_bytes_of_difference, length) = best_planes(&bytes);
            if length < length_alone {
                number_bytes = number_bytes_of_difference;
                difference = Some((base, bytes));
            }
        }
        let (base, stored) = match &difference {
            Some((base, bytes)) => (Some(*base), bytes.as_slice()),
            None => (None, plain),
        };
        let mut file = PieceHeader { number_bytes, base }.to_bytes();
        file.extend(compress(stored, number_bytes));

        let path = self.path(digest);
        files::create_folder(files::parent(&path))?;
        files::replace(&path, &file, durability)
    }
}

/// Returns the length of number under which a sample from the middle of `bytes` compresses best, and to how much.
fn best_planes(bytes: &[u8]) -> (usize, usize) {
    let start = bytes.len().saturating_sub(SAMPLE_BYTES) / 2 / 8 * 8;
    let sample = &bytes[start..bytes.len().min(start + SAMPLE_BYTES)];
    let lengths = NUMBER_BYTES.map(|number_bytes| (number_bytes, compress(sample, number_bytes).len()));
    lengths.into_iter().min_by_key(|&(_, length)| length).expect("there are several")
}

fn compress(bytes: &[u8], number_bytes: usize) -> Vec<u8> {
    let numbers = bytes.chunks_exact(number_bytes);
    let mut planes = Vec::with_capacity(bytes.len());
    for position in 0..number_bytes {
        planes.extend(numbers.clone().map(|number| number[position]));
    }
    planes.extend(numbers.remainder());
    zstd::bulk::compress(&planes, ZSTD_LEVEL).expect("memory does not fail")
}

/// Puts the bytes of `planes` back in their order, and XORs them into `plain`, which is as long.
fn xor_planes_into(plain: &mut [u8], planes: &[u8], number_bytes: usize) {
    match number_bytes {
        2 => xor_planes_of::<2>(plain, planes),
        4 => xor_planes_of::<4>(plain, planes),
        8 => xor_planes_of::<8>(plain, planes),
        _ => xor_planes_of::<1>(plain, planes),
    }
}

/// With the length of a number known, the compiler can work on many at once.
fn xor_planes_of<const NUMBER_BYTES: usize>(plain: &mut [u8], planes: &[u8]) {
    let (numbers, rest) = plain.as_chunks_mut::<NUMBER_BYTES>();
    let count = numbers.len();
    let each_plane: [&[u8]; NUMBER_BYTES] =
        std::array::from_fn(|position| &planes[position * count..][..count]);
    for (index, number) in numbers.iter_mut().enumerate() {
        for (byte, plane) in number.iter_mut().zip(each_plane) {
            *byte ^= plane[index];
        }
    }
    for (byte, other) in rest.iter_mut().zip(&planes[count * NUMBER_BYTES..]) {
        *byte ^= other;
    }
}

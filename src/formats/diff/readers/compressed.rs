//! Opens a compressed file as the file inside it. All that the compression adds is packaging.
//!
//! Invariant: every stream of a file is read, and a file with other bytes after them is refused. Otherwise those bytes
//! could change unseen.

use std::io::{BufRead, BufReader, Read};

use bzip2::bufread::MultiBzDecoder;
use flate2::bufread::{MultiGzDecoder, ZlibDecoder};
use lz4_flex::frame::FrameDecoder;
use lzma_rust2::{LzmaReader, XzReader};

use super::{SniffedFile, folder};
use crate::formats::{
    blob::Blob,
    diff::document::ContentDocument,
    fault::{Malformed, ReadResult, ensure},
};

/// A file says how much memory its decoder needs. `xz -9` needs 65 MiB.
const MOST_DECODER_KIB: u32 = 256 << 10;

pub const GZIP_MAGIC: &[u8] = b"\x1f\x8b\x08";
pub const XZ_MAGIC: &[u8] = b"\xfd7zXZ\0";
/// The format from before xz has no mark, but every writer starts it with the same settings.
pub const LZMA_START: &[u8] = b"\x5d\0\0";
pub const LZ4_MAGIC: &[u8] = b"\x04\x22\x4d\x18";

/// `pzstd` starts with a frame that decoders skip.
pub fn may_start_zstd(file: SniffedFile<'_>) -> bool {
    matches!(file.head, [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50, 0x2a, 0x4d, 0x18, ..])
}

/// After the size of its blocks comes the mark of a block, or that of the end.
pub fn may_start_bzip2(file: SniffedFile<'_>) -> bool {
    matches!(
        file.head,
        [b'B', b'Z', b'h', b'1'..=b'9', 0x31, 0x41, ..] | [b'B', b'Z', b'h', b'1'..=b'9', 0x17, 0x72, ..]
    )
}

pub fn may_start_zlib(file: SniffedFile<'_>) -> bool {
    matches!(file.head, [0x78, 0x01 | 0x5e | 0x9c | 0xda, ..])
}

pub fn open_gzip(file: SniffedFile<'_>) -> ReadResult<ContentDocument> {
    let blob = file.blob.entered()?;
    let mut decoder = MultiGzDecoder::new(blob.reader());
    let header = decoder.header().cloned().unwrap_or_default();
    let mut document = open_inner(file, &blob.unpack(&mut decoder)?, "gzip")?;
    let stored_name = String::from_utf8_lossy(header.filename().unwrap_or_default());
    document.packaging.note("gzip time", "", folder::spell_time(header.mtime().into()));
    document.packaging.note("gzip name", "", format_args!("{stored_name:?}"));
    document.packaging.note("gzip system", "", header.operating_system());
    Ok(document)
}

pub fn open_zstd(file: SniffedFile<'_>) -> ReadResult<ContentDocument> {
    open_with(file, "zstd", |packed| Ok(Box::new(zstd::Decoder::with_buffer(packed)?)))
}

pub fn open_xz(file: SniffedFile<'_>) -> ReadResult<ContentDocument> {
    open_with(file, "xz", |packed| Ok(Box::new(XzReader::new_mem_limit(packed, true, MOST_DECODER_KIB))))
}

pub fn open_lzma(file: SniffedFile<'_>) -> ReadResult<ContentDocument> {
    let blob = file.blob.entered()?;
    let mut decoder = LzmaReader::new_mem_limit(blob.reader(), MOST_DECODER_KIB, None)?;
    let inner = blob.unpack(&mut decoder)?;
    // This decoder reads past the end of its stream.
    let (mut packed, read_ahead) = decoder.into_parts();
    ensure(read_ahead.is_empty() && packed.fill_buf()?.is_empty(), Malformed::TrailingBytes)?;
    open_inner(file, &inner, "LZMA")
}

pub fn open_bzip2(file: SniffedFile<'_>) -> ReadResult<ContentDocument> {
    open_with(file, "bzip2", |packed| Ok(Box::new(MultiBzDecoder::new(packed))))
}

pub fn open_zlib(file: SniffedFile<'_>) -> ReadResult<ContentDocument> {
    open_with(file, "zlib", |packed| Ok(Box::new(ZlibDecoder::new(packed))))
}

pub fn open_lz4(file: SniffedFile<'_>) -> ReadResult<ContentDocument> {
    open_with(file, "LZ4", |packed| Ok(Box::new(FrameDecoder::new(packed))))
}

type MakeDecoder = for<'a> fn(&'a mut BufReader<Blob>) -> ReadResult<Box<dyn Read + 'a>>;

fn open_with(
    file: SniffedFile<'_>,
    compression: &'static str,
    decoder: MakeDecoder,
) -> ReadResult<ContentDocument> {
    let blob = file.blob.entered()?;
    let mut packed = blob.reader();
    let inner = blob.unpack(decoder(&mut packed)?)?;
    ensure(packed.fill_buf()?.is_empty(), Malformed::TrailingBytes)?;
    open_inner(file, &inner, compression)
}

fn open_inner(file: SniffedFile<'_>, inner: &Blob, compression: &'static str) -> ReadResult<ContentDocument> {
    let mut document = super::open(inner, file.name, file.terms)?;
    document.packaging.compression = Some(compression);
    Ok(document)
}

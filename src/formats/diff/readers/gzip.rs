//! Opens a gzip file as the file inside it. All that gzip adds is packaging.

use flate2::bufread::MultiGzDecoder;

use super::folder;
use crate::formats::{
    blob::Blob,
    diff::{Terms, document::ContentDocument, packaging::GZIP_TIME},
    fault::ReadResult,
};

pub fn may_start(head: &[u8]) -> bool {
    head.starts_with(b"\x1f\x8b\x08")
}

pub fn open(blob: &Blob, name: &str, terms: Terms<'_>) -> ReadResult<ContentDocument> {
    let blob = blob.entered()?;
    let mut decoder = MultiGzDecoder::new(blob.reader());
    let header = decoder.header().cloned().unwrap_or_default();
    let inner = blob.unpack(&mut decoder)?;

    let mut document = super::open(&inner, name, terms)?;
    let stored_name = String::from_utf8_lossy(header.filename().unwrap_or_default());
    document.packaging.note(GZIP_TIME, "", folder::spell_time(header.mtime().into()));
    document.packaging.note("gzip name", "", format_args!("{stored_name:?}"));
    document.packaging.note("gzip system", "", header.operating_system());
    Ok(document)
}

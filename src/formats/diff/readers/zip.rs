//! Opens zip files, among which are workbooks and the files of NumPy, PyTorch and Keras. Names, bytes, links and the
//! executable bit are content. The rest is packaging.

use std::{io::Read, ops::Range};

use zip::{
    CompressionMethod, ZipArchive,
    read::{ArchiveOffset, Config, ZipFile},
};

use super::{
    folder::{self, MemberList},
    models::{keras, pt2},
    npy,
    tables::xlsx,
    torch,
};
use crate::formats::{
    blob::Blob,
    diff::{Terms, document::ContentDocument, lazy_blob::LazyBlob, version::V2},
    fault::{Malformed, ReadResult, ensure},
};

const MEMBER_MAGIC: &[u8] = b"PK\x03\x04";
const END_RECORD_MAGIC: &[u8] = b"PK\x05\x06";
/// The length of the record that ends a zip, without the comment.
const END_RECORD_BYTES: u64 = 22;
/// The length of the two records that zip64 puts before that one.
const ZIP64_RECORDS_BYTES: u64 = 76;
/// A record of up to this length may follow a member's data, and the directory does not list it.
const DESCRIPTOR_BYTES: u64 = 24;

pub fn may_start(head: &[u8]) -> bool {
    head.starts_with(MEMBER_MAGIC) || head.starts_with(END_RECORD_MAGIC)
}

pub fn open(blob: &Blob, terms: Terms<'_>) -> ReadResult<ContentDocument> {
    let version = terms.version;
    let blob = blob.entered()?;
    // Left to find the start itself, the zip crate misplaces it if the first entry of the directory is as long as
    // the records of zip64. In a PyTorch file, that is so if the name has 21 characters.
    let archive_offset = if version >= V2 { ArchiveOffset::Known(0) } else { ArchiveOffset::Detect };
    let mut archive = ZipArchive::with_config(Config { archive_offset }, blob.reader())?;
    ensure(!archive.has_duplicate_names(), Malformed::RepeatedMember)?;

    let mut members = MemberList::default();
    members.packaging.note(
        "zip comment",
        "",
        format_args!("{:?}", String::from_utf8_lossy(archive.comment())),
    );
    let mut listed = Vec::new();
    let mut last_header = None;
    for position in 0..archive.len() {
        let entry = archive.by_index_raw(position)?;
        let start = entry.data_start().ok_or(Malformed::MemberWithoutData)?;
        let packed = blob.slice(start, entry.compressed_size())?;
        listed.push(entry.header_start()..start + packed.len());
        last_header = last_header.max(Some(entry.central_header_start()));
        add_member(&entry, packed, &mut members)?;
    }
    listed.push(archive.central_directory_start()..blob.len());
    check_all_is_listed(&blob, listed, archive.comment())?;
    if version >= V2 {
        let directory_end = match last_header {
            Some(start) => header_end(&blob, start)?,
            None => archive.central_directory_start(),
        };
        // If two zips are laid out alike, the end record of the second leads to the directory of the first.
        let rest_bytes = blob.len().saturating_sub(directory_end + archive.comment().len() as u64);
        let is_last = rest_bytes == END_RECORD_BYTES || rest_bytes == END_RECORD_BYTES + ZIP64_RECORDS_BYTES;
        ensure(is_last, Malformed::UnlistedBytes)?;
    }

    if let Some(top) = torch::top_folder(&members) {
        torch::open(&top, members, version)
    } else if npy::is_npz(&members) {
        npy::open_npz(members, version)
    } else if version < V2 {
        members.finish("zip")
    } else if let Some(top) = pt2::top_folder(&members) {
        pt2::open(&top, members, terms)
    } else if xlsx::is_workbook(&members) {
        xlsx::open(&blob, members, terms)
    } else if keras::is_model(&members) {
        keras::open(members)
    } else {
        members.finish("zip")
    }
}

/// Returns where the entry of the directory that starts at `start` ends.
fn header_end(blob: &Blob, start: u64) -> ReadResult<u64> {
    // Its fixed part has 46 bytes, and among them the lengths of its name, its extra field and its comment.
    let mut lengths = [[0; 2]; 3];
    blob.read_at(start + 28, lengths.as_flattened_mut())?;
    Ok(start + 46 + lengths.iter().map(|&length| u64::from(u16::from_le_bytes(length))).sum::<u64>())
}

/// Adds an entry whose bytes, as the zip stores them, are `packed`.
fn add_member(entry: &ZipFile<'_, impl Read>, packed: Blob, members: &mut MemberList) -> ReadResult<()> {
    ensure(!entry.encrypted(), Malformed::Encrypted)?;
    let source = match entry.compression() {
        CompressionMethod::Stored => LazyBlob::Slice(packed),
        CompressionMethod::Deflated => {
            LazyBlob::Deflated { packed, length: entry.size(), crc: entry.crc32() }
        }
        method => return Err(Malformed::UnknownCompression { method }.into()),
    };
    let name = folder::member_name(entry.name_raw());
    let mode = entry.unix_mode().unwrap_or(0);
    members.packaging.note("time", &name, entry.last_modified().unwrap_or_default());
    members.packaging.note("mode", &name, folder::spell_mode(mode));
    members.packaging.note("compression", &name, entry.compression());

    // An entry that has too many bytes for a folder or a link is a file, so that its bytes count.
    let node = if entry.is_dir() && entry.size() == 0 {
        folder::empty_folder()
    } else if entry.is_symlink() && entry.size() <= libc::PATH_MAX as u64 {
        folder::link(&source.head(entry.size())?)
    } else {
        folder::file(source, mode)
    };
    members.add(name, node)
}

/// Refuses a zip that has bytes outside the ranges that its directory lists, as when two were written into one file.
fn check_all_is_listed(blob: &Blob, mut listed: Vec<Range<u64>>, comment: &[u8]) -> ReadResult<()> {
    listed.sort_unstable_by_key(|range| (range.start, range.end));
    ensure(listed[0].start == 0, Malformed::UnlistedBytes)?;
    for pair in listed.windows(2) {
        let gap_bytes = pair[1].start.saturating_sub(pair[0].end);
        ensure(gap_bytes <= DESCRIPTOR_BYTES, Malformed::UnlistedBytes)?;
    }
    let end_record = blob.len().saturating_sub(END_RECORD_BYTES + comment.len() as u64);
    ensure(blob.slice(end_record, 4)?.head(4)? == END_RECORD_MAGIC, Malformed::TrailingBytes)
}

#[cfg(test)]
mod tests {
    use std::io::{Cursor, Write as _};

    use ledger_schema::body::{Contract, Verdict};
    use zip::{ZipWriter, write::SimpleFileOptions};

    use super::*;
    use crate::formats::diff::compare_bytes;

    fn archive(method: CompressionMethod) -> Vec<u8> {
        let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
        zip.start_file("a", SimpleFileOptions::default().compression_method(method)).unwrap();
        zip.write_all(b"hello").unwrap();
        zip.finish().unwrap().into_inner()
    }

    #[test]
    fn compression_is_packaging() {
        let found =
            compare_bytes("z", archive(CompressionMethod::Stored), archive(CompressionMethod::Deflated));
        assert_eq!(found.verdict, Verdict::SameContent);
    }

    #[test]
    fn two_zips_in_one_file_are_refused() {
        assert!(
            open(&Blob::of(archive(CompressionMethod::Stored).repeat(2)), Terms::new(Contract::Content))
                .is_err()
        );
    }
}

//! Opens tar files. Names, bytes, links and the executable bit are content. The rest is packaging.

use std::{
    cell::Cell,
    io::{self, BufRead as _, Read, Seek, SeekFrom},
};

use tar::{Archive, Entry, EntryType, Header};

use super::folder::{self, MemberList};
use crate::formats::{
    blob::Blob,
    diff::{
        document::{ContentDocument, ContentNode},
        lazy_blob::LazyBlob,
        packaging::Packaging,
    },
    fault::{Malformed, ReadFault, ReadResult, ensure},
};

/// The name, the link and the attributes of one member may take this much.
const LONGEST_HEADERS_BYTES: u64 = 1 << 20;
const BLOCK_BYTES: u64 = 512;

pub fn may_start(head: &[u8]) -> bool {
    head.get(257..262) == Some(b"ustar")
}

pub fn open(blob: &Blob) -> ReadResult<ContentDocument> {
    let blob = blob.entered()?;
    let room_bytes = Cell::new(LONGEST_HEADERS_BYTES);
    let mut archive = Archive::new(HeaderLimiter { blob: blob.clone(), room_bytes: &room_bytes });
    let mut members = MemberList::default();
    let mut end = 0;
    for entry in archive.entries_with_seek()? {
        let mut entry = entry?;
        let name = folder::member_name(&entry.path_bytes());
        let is_sparse = entry.header().entry_type() == EntryType::GNUSparse;
        if is_sparse {
            // The data of a sparse member is read through the tar crate, and must not count as headers.
            room_bytes.set(u64::MAX);
        }
        let node = content_of(&mut entry, &blob, &members)?;
        let stored_bytes = if is_sparse { entry.header().entry_size()? } else { entry.size() };
        end = entry.raw_file_position().saturating_add(stored_bytes);

        note_header(entry.header(), &name, &mut members.packaging);
        note_attributes(&mut entry, &name, &mut members.packaging)?;
        if let Some(node) = node {
            members.add(name, node)?;
        }
        room_bytes.set(LONGEST_HEADERS_BYTES);
    }
    check_only_padding_follows(&blob, end)?;
    members.finish("tar")
}

/// Returns what an entry of the archive `blob` holds, or `None` if it is no member.
fn content_of(
    entry: &mut Entry<'_, impl Read>,
    blob: &Blob,
    earlier: &MemberList,
) -> ReadResult<Option<ContentNode>> {
    let mode = entry.header().mode().unwrap_or(0);
    let target = entry.link_name_bytes().unwrap_or_default().into_owned();
    let node = match entry.header().entry_type() {
        EntryType::XGlobalHeader => return Ok(None),
        EntryType::Directory => folder::empty_folder(),
        EntryType::Symlink => folder::link(&target),
        // Which of two names is the hard link depends on their order, so it counts as the file itself.
        EntryType::Link => {
            let linked = earlier.nodes.get(&folder::member_name(&target));
            linked.ok_or(Malformed::DanglingHardLink)?.clone()
        }
        EntryType::Regular | EntryType::Continuous => {
            let data = blob.slice(entry.raw_file_position(), entry.size())?;
            folder::file(LazyBlob::Slice(data), mode)
        }
        EntryType::GNUSparse => folder::file(LazyBlob::Slice(blob.unpack(entry)?), mode),
        _ => special_file(entry.header()),
    };
    Ok(Some(node))
}

fn special_file(header: &Header) -> ContentNode {
    let kind = header.entry_type().as_byte().escape_ascii();
    let major = header.device_major().ok().flatten().unwrap_or(0);
    let minor = header.device_minor().ok().flatten().unwrap_or(0);
    ContentNode::Atom(format!("a special file of type {kind}, {major}:{minor}"))
}

fn note_header(header: &Header, name: &str, packaging: &mut Packaging) {
    let user = header.username().ok().flatten().unwrap_or_default();
    let group = header.groupname().ok().flatten().unwrap_or_default();
    let uid = header.uid().unwrap_or(0);
    let gid = header.gid().unwrap_or(0);
    packaging.note("time", name, folder::spell_time(header.mtime().unwrap_or(0)));
    packaging.note("mode", name, folder::spell_mode(header.mode().unwrap_or(0)));
    packaging.note("owner", name, format_args!("{user}({uid}):{group}({gid})"));
}

/// Notes the PAX attributes of a member.
fn note_attributes(
    entry: &mut Entry<'_, impl Read>,
    name: &str,
    packaging: &mut Packaging,
) -> ReadResult<()> {
    let mut others = Vec::new();
    for attribute in entry.pax_extensions()?.into_iter().flatten() {
        let attribute = attribute?;
        let value = String::from_utf8_lossy(attribute.value_bytes());
        match attribute.key().unwrap_or_default() {
            // The tar crate has applied these, and they are content.
            "path" | "linkpath" | "size" => {}
            "mtime" => packaging.note("time", name, value),
            "atime" => packaging.note("access time", name, value),
            "ctime" => packaging.note("change time", name, value),
            // In this form of sparse member, the attributes hold the map of the holes, and so decide the content.
            key if key.starts_with("GNU.sparse") => return Err(Malformed::PosixSparseMember.into()),
            key => others.push(format!("{key}={value}")),
        }
    }
    packaging.note("attributes", name, format_args!("{others:?}"));
    Ok(())
}

/// Refuses anything but zeros after the last member, which ends at `end`. `tar -i` would unpack whatever follows.
fn check_only_padding_follows(blob: &Blob, end: u64) -> ReadResult<()> {
    let end = end.next_multiple_of(BLOCK_BYTES).min(blob.len());
    let mut rest = blob.slice(end, blob.len() - end)?.reader();
    loop {
        let padding = rest.fill_buf()?;
        if padding.is_empty() {
            return Ok(());
        }
        ensure(padding.iter().all(|&byte| byte == 0), Malformed::TrailingBytes)?;
        let checked = padding.len();
        rest.consume(checked);
    }
}

/// Limits what the tar crate reads for one member. It keeps a long name and attributes in memory, whatever their
/// length.
struct HeaderLimiter<'a> {
    blob: Blob,
    room_bytes: &'a Cell<u64>,
}

impl Read for HeaderLimiter<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.blob.read(buffer)?;
        let Some(left) = self.room_bytes.get().checked_sub(read as u64) else {
            return Err(ReadFault::from(Malformed::LongMemberHeaders).into());
        };
        self.room_bytes.set(left);
        Ok(read)
    }
}

impl Seek for HeaderLimiter<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.blob.seek(to)
    }
}

#[cfg(test)]
mod tests {
    use ledger_schema::body::Verdict;

    use super::*;
    use crate::formats::diff::compare_bytes;

    fn archive(mode: u32, time: u64) -> Vec<u8> {
        let mut header = Header::new_gnu();
        header.set_size(2);
        header.set_mode(mode);
        header.set_mtime(time);
        let mut builder = tar::Builder::new(Vec::new());
        builder.append_data(&mut header, "a", &b"hi"[..]).unwrap();
        builder.into_inner().unwrap()
    }

    #[test]
    fn of_the_header_only_the_executable_bit_is_content() {
        assert_eq!(compare_bytes("t", archive(0o644, 1), archive(0o600, 2)).verdict, Verdict::SameContent);
        assert_eq!(compare_bytes("t", archive(0o644, 1), archive(0o744, 1)).verdict, Verdict::Diverged);
    }

    #[test]
    fn a_second_archive_after_the_end_is_refused() {
        let joined = Blob::of(archive(0o644, 1).repeat(2));
        assert!(matches!(open(&joined), Err(ReadFault::Malformed(Malformed::TrailingBytes))));
    }
}

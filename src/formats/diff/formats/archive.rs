//! gzip, tar and zip. Names, bytes, links and the executable bit are content. The rest is packaging.

use std::{
    io::{self, BufRead as _, Read, Seek, SeekFrom},
    time::{Duration, UNIX_EPOCH},
};

use flate2::bufread::MultiGzDecoder;
use tar::EntryType;
use zip::{CompressionMethod, ZipArchive, result::ZipError};

use super::{
    folder::{self, Members},
    npy, torch,
};
use crate::formats::diff::{
    blob::{Blob, LazyBlob},
    document::{Document, Member, Node, Packaging},
    fault::{Fault, OrMalformed as _, Reading, ensure},
};

/// For the name, the link and the attributes of one member.
const LONGEST_HEADERS_BYTES: u64 = 1 << 20;
const TAR_BLOCK: u64 = 512;

pub fn gzip(blob: &Blob, name: &str, volatile: &[String]) -> Reading<Document> {
    let blob = blob.entered()?;
    let mut decoder = MultiGzDecoder::new(blob.reader());
    let header = decoder.header().cloned().unwrap_or_default();
    let mut document = super::open(&blob.unpack(&mut decoder)?, name, volatile)?;
    let packaging = &mut document.packaging;
    packaging.note("gzip time", "", time(header.mtime().into()));
    packaging.note(
        "gzip name",
        "",
        format_args!("{:?}", String::from_utf8_lossy(header.filename().unwrap_or_default())),
    );
    packaging.note("gzip system", "", header.operating_system());
    Ok(document)
}

pub fn tar(blob: &Blob) -> Reading<Document> {
    let (blob, mut members, mut end) = (blob.entered()?, Members::default(), 0);
    let room = std::cell::Cell::new(LONGEST_HEADERS_BYTES);
    let mut archive = tar::Archive::new(Rationed { blob: blob.clone(), room: &room });
    for entry in archive.entries_with_seek()? {
        let mut entry = entry?;
        let (name, header) = (folder::member_name(&entry.path_bytes()), entry.header().clone());
        let (start, mode) = (entry.raw_file_position(), header.mode().unwrap_or(0));
        let target = entry.link_name_bytes().unwrap_or_default().into_owned();
        let file =
            |data| Node::from(Member { executable: mode & 0o100 != 0, ..Member::new(LazyBlob::Slice(data)) });
        end = start.saturating_add(entry.size());
        let node = match header.entry_type() {
            EntryType::Directory => Some(folder::folder()),
            EntryType::Symlink => Some(folder::link(&target)),
            // Which of two names is the link depends on their order.
            EntryType::Link => Some(
                members
                    .nodes
                    .get(&folder::member_name(&target))
                    .cloned()
                    .or_malformed("a hard link leads nowhere")?,
            ),
            EntryType::Regular | EntryType::Continuous => Some(file(blob.slice(start, entry.size())?)),
            EntryType::GNUSparse => {
                room.set(u64::MAX);
                let data = blob.unpack(&mut entry)?;
                end = start.saturating_add(header.entry_size()?);
                Some(file(data))
            }
            EntryType::XGlobalHeader => None,
            other => {
                let [major, minor] = [header.device_major(), header.device_minor()]
                    .map(|number| number.ok().flatten().unwrap_or(0));
                Some(Node::Atom(format!(
                    "a special file of type {}, {major}:{minor}",
                    other.as_byte().escape_ascii()
                )))
            }
        };
        let packaging = &mut members.packaging;
        let [user, group] =
            [header.username(), header.groupname()].map(|name| name.ok().flatten().unwrap_or_default());
        packaging.note("time", &name, time(header.mtime().unwrap_or(0)));
        packaging.note("mode", &name, format_args!("{:o}", mode & 0o7777));
        packaging.note(
            "owner",
            &name,
            format_args!("{user}({}):{group}({})", header.uid().unwrap_or(0), header.gid().unwrap_or(0)),
        );
        note_attributes(&mut entry, &name, packaging)?;
        node.map_or(Ok(()), |node| members.add(name, node))?;
        room.set(LONGEST_HEADERS_BYTES);
    }
    // `tar -i` would unpack whatever follows.
    let end = end.next_multiple_of(TAR_BLOCK).min(blob.len());
    let mut rest = blob.slice(end, blob.len() - end)?.reader();
    while let padding @ [_, ..] = rest.fill_buf()? {
        ensure(padding.iter().all(|&byte| byte == 0), "other bytes follow its end")?;
        rest.consume(rest.buffer().len());
    }
    members.finish("tar")
}

fn note_attributes(
    entry: &mut tar::Entry<'_, impl Read>,
    name: &str,
    packaging: &mut Packaging,
) -> Reading<()> {
    let mut others = Vec::new();
    for attribute in entry.pax_extensions()?.into_iter().flatten() {
        let attribute = attribute?;
        let value = String::from_utf8_lossy(attribute.value_bytes());
        match attribute.key().unwrap_or_default() {
            "path" | "linkpath" | "size" => {}
            "mtime" => packaging.note("time", name, value),
            "atime" => packaging.note("access time", name, value),
            "ctime" => packaging.note("change time", name, value),
            key => {
                // There, the map of the holes decides the content.
                ensure(!key.starts_with("GNU.sparse"), "it has a sparse member in the POSIX form")?;
                others.push(format!("{key}={value}"));
            }
        }
    }
    packaging.note("attributes", name, format_args!("{others:?}"));
    Ok(())
}

/// The tar crate keeps a member's long name and attributes in memory, whatever their length.
struct Rationed<'a> {
    blob: Blob,
    room: &'a std::cell::Cell<u64>,
}

impl Read for Rationed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.blob.read(buffer)?;
        let left =
            self.room.get().checked_sub(read as u64).or_malformed("a member has over 1 MiB of headers")?;
        self.room.set(left);
        Ok(read)
    }
}

impl Seek for Rationed<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.blob.seek(to)
    }
}

/// Also a `.npz` or a PyTorch file, which are zips.
pub fn zip(blob: &Blob) -> Reading<Document> {
    let (blob, mut members) = (blob.entered()?, Members::default());
    let mut archive = ZipArchive::new(blob.reader())?;
    ensure(!archive.has_duplicate_names(), "two members have one name")?;
    members.packaging.note(
        "zip comment",
        "",
        format_args!("{:?}", String::from_utf8_lossy(archive.comment())),
    );
    let mut ranges = vec![(archive.central_directory_start(), blob.len())];
    for position in 0..archive.len() {
        let entry = archive.by_index_raw(position)?;
        let start = entry.data_start().or_malformed("a member has no data")?;
        let packed = blob.slice(start, entry.compressed_size())?;
        ranges.push((entry.header_start(), start + packed.len()));
        let source = match entry.compression() {
            _ if entry.encrypted() => return Err(Fault::malformed("it is encrypted")),
            CompressionMethod::Stored => LazyBlob::Slice(packed),
            CompressionMethod::Deflated => {
                LazyBlob::Deflated { packed, length: entry.size(), crc: entry.crc32() }
            }
            other => return Err(Fault::malformed(format_args!("it is compressed with {other}"))),
        };
        let (name, mode) = (folder::member_name(entry.name_raw()), entry.unix_mode().unwrap_or(0));
        let packaging = &mut members.packaging;
        packaging.note("time", &name, entry.last_modified().unwrap_or_default());
        packaging.note("mode", &name, format_args!("{:o}", mode & 0o7777));
        packaging.note("compression", &name, entry.compression());
        let node = match source {
            _ if entry.is_dir() && entry.size() == 0 => folder::folder(),
            _ if entry.is_symlink() && entry.size() <= libc::PATH_MAX as u64 => {
                folder::link(&source.head(entry.size())?)
            }
            _ => Member { executable: mode & 0o100 != 0, ..Member::new(source) }.into(),
        };
        members.add(name, node)?;
    }
    check_filled(&blob, ranges, archive.comment())?;
    if let Some(top) = torch::top_folder(&members) {
        return torch::open(&top, members);
    }
    if npy::is_npz(&members) { npy::npz(members) } else { members.finish("zip") }
}

/// A zip's directory need not list all that the file holds, as when two were written into one.
fn check_filled(blob: &Blob, mut ranges: Vec<(u64, u64)>, comment: &[u8]) -> Reading<()> {
    const END_RECORD_BYTES: u64 = 22;
    const DESCRIPTOR_BYTES: u64 = 24;

    ranges.sort_unstable();
    let mut gaps = ranges.windows(2).map(|pair| pair[1].0.saturating_sub(pair[0].1));
    ensure(
        ranges[0].0 == 0 && gaps.all(|gap| gap <= DESCRIPTOR_BYTES),
        "it has bytes that it does not list",
    )?;
    let end_record = blob.len().saturating_sub(END_RECORD_BYTES + comment.len() as u64);
    ensure(blob.slice(end_record, 4)?.head(4)? == b"PK\x05\x06", "other bytes follow its end")
}

impl From<ZipError> for Fault {
    fn from(error: ZipError) -> Self {
        match error {
            ZipError::Io(error) => error.into(),
            other => Self::malformed(other),
        }
    }
}

fn time(seconds: u64) -> String {
    const YEAR_10000: u64 = 253_402_300_800;
    match seconds {
        ..YEAR_10000 => {
            humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(seconds)).to_string()
        }
        _ => seconds.to_string(),
    }
}

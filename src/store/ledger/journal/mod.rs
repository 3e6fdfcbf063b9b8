//! The journal: every entry as a line of text, in files that only grow. Each file is called a segment.

mod dropped;
mod lines;

use std::{
    fs::{self, File},
    io::{self, BufWriter, Seek as _, SeekFrom, Write as _},
    path::{Path, PathBuf},
    sync::Arc,
};

use ledger_schema::{Digest, Entry, Hasher};
use serde::{Deserialize, Serialize};

use self::dropped::DroppedSegment;
pub use self::lines::{JournalLines, Line, LinePlace};
use super::Remote;
use crate::base::{
    error::{Doing as _, Result},
    os,
    os::{files, files::Stamp},
};

/// A segment this long takes no more. Full segments never change, which suits backups.
const SEGMENT_BYTES: u64 = 64 << 20;

#[derive(Clone)]
pub struct Journal {
    folder: PathBuf,
    /// The server from which a mirror fetches the segments that it has [dropped].
    server: Option<Arc<Remote>>,
}

/// A byte position in the journal. The default lies before every segment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JournalOffset {
    segment: String,
    bytes: u64,
}

impl JournalOffset {
    /// Returns the position that lies `bytes` earlier in the same segment.
    pub(super) fn back(&self, bytes: u64) -> Self {
        Self { segment: self.segment.clone(), bytes: self.bytes - bytes }
    }

    /// Returns where this position's segment starts, and the index of the first entry there as its name gives it.
    pub(super) fn start_of_segment(&self) -> Option<(Self, u64)> {
        Some((self.back(self.bytes), first_index_of(&self.segment)?))
    }

    /// Returns where a reading from this offset starts in `segment`, which must not be an earlier one.
    fn start_in(&self, segment: &JournalSegment) -> u64 {
        if segment.name == self.segment { self.bytes } else { 0 }
    }
}

/// Digests of the names, inodes, sizes and times of a journal's segments.
pub(super) struct JournalStamps {
    pub all: Digest,
    /// This covers only the segments that no append changes any more.
    pub full: Digest,
}

/// One file of the journal, as it was when the folder was listed.
struct JournalSegment {
    name: String,
    /// The length of a dropped segment is not known. It has `u64::MAX`, so that it is read to its end.
    length: u64,
    stamp: Stamp,
    is_dropped: bool,
}

impl Journal {
    pub fn at(folder: PathBuf) -> Self {
        Self { folder, server: None }
    }

    pub(super) fn mirroring(self, server: Option<Arc<Remote>>) -> Self {
        Self { server, ..self }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Lists the segments in log order. A journal whose folder is missing has none.
    fn segments(&self) -> Result<Vec<JournalSegment>> {
        let listing = files::if_present(fs::read_dir(&self.folder)).doing("read", &self.folder)?;
        let Some(listing) = listing else { return Ok(Vec::new()) };
        let mut segments = Vec::new();
        for entry in listing {
            let entry = entry.doing("read", &self.folder)?;
            let Ok(name) = entry.file_name().into_string() else { continue };
            let is_dropped = name.ends_with(dropped::SUFFIX);
            let name = name.trim_end_matches(dropped::SUFFIX).to_owned();
            if is_file_of_entries(&name) {
                let metadata = match fs::metadata(entry.path()) {
                    // A reader that has no lock may meet a segment just as it is dropped.
                    Err(_)
                        if !files::occupied(&entry.path()) && DroppedSegment::stands_for(&entry.path())? =>
                    {
                        return self.segments();
                    }
                    found => found.doing("read", entry.path())?,
                };
                let length = if is_dropped { u64::MAX } else { metadata.len() };
                segments.push(JournalSegment { name, length, stamp: Stamp::of(&metadata), is_dropped });
            }
        }
        segments.sort_by(|a, b| (&a.name, a.is_dropped).cmp(&(&b.name, b.is_dropped)));
        // A crash can leave a segment beside its note. It is listed as a segment, so that it is dropped again.
        segments.dedup_by(|later, earlier| later.name == earlier.name);
        Ok(segments)
    }

    /// Returns how the segments look without reading them. `end` says which of them are full.
    pub(super) fn stamps(&self, end: &JournalOffset) -> Result<JournalStamps> {
        let mut all = Hasher::default();
        let mut full = Hasher::default();
        for segment in self.segments()? {
            let look = [segment.name.as_bytes(), &segment.stamp.to_bytes()].concat();
            all.update(&look);
            if segment.name < end.segment {
                full.update(&look);
            }
        }
        Ok(JournalStamps { all: all.finish(), full: full.finish() })
    }

    /// Lists the segments after that of `offset`, and that one too unless it ends exactly there.
    fn segments_past(&self, offset: &JournalOffset) -> Result<Vec<JournalSegment>> {
        let mut segments = self.segments()?;
        segments.retain(|segment| {
            segment.name > offset.segment
                || (segment.name == offset.segment && segment.length != offset.bytes)
        });
        Ok(segments)
    }

    /// Returns the lines that are there at this moment. What is appended later is not read.
    pub fn lines(&self) -> Result<JournalLines> {
        self.lines_from(&JournalOffset::default())
    }

    /// Returns the lines past `start`. Their numbers count from there.
    pub fn lines_from(&self, start: &JournalOffset) -> Result<JournalLines> {
        Ok(JournalLines::of(self.clone(), start.clone(), self.segments_past(start)?))
    }

    /// Durably writes `entries`, the first of which has the index `first`, at the journal's `end`. Returns the new
    /// end.
    pub(super) fn append(
        &self,
        end: &JournalOffset,
        first: u64,
        entries: &[&Entry],
    ) -> Result<JournalOffset> {
        let starts_segment = end.bytes >= SEGMENT_BYTES;
        let start = if starts_segment {
            JournalOffset { segment: segment_name(first), bytes: 0 }
        } else {
            end.clone()
        };
        let path = self.folder.join(&start.segment);
        let pieces: Vec<&str> = entries.iter().flat_map(|entry| [entry.line(), "\n"]).collect();
        let text = pieces.concat();

        let mut file =
            File::options().append(true).create(starts_segment).open(&path).doing("write", &path)?;
        if let Err(error) = file.write_all(text.as_bytes()).and_then(|()| file.sync_data()) {
            // After a failed sync, pages can look written and not be. Recovery must not sign them.
            let _ = file.set_len(start.bytes);
            return Err(error).doing("write", &path);
        }
        if start.bytes == 0 {
            // A new segment is durable only once its name is.
            files::sync(&self.folder)?;
        }
        Ok(JournalOffset { segment: start.segment, bytes: start.bytes + text.len() as u64 })
    }

    /// Durably fills a journal that has no other segment than its first.
    pub fn write_new(&self, lines: impl IntoIterator<Item = Result<Vec<u8>>>) -> Result<()> {
        self.write_new_and(lines, |_| Ok(()))
    }

    /// Does what [`Self::write_new`] does, and gives `when_full` the name of each segment but the last.
    pub(super) fn write_new_and(
        &self,
        lines: impl IntoIterator<Item = Result<Vec<u8>>>,
        when_full: impl Fn(&str) -> Result<()>,
    ) -> Result<()> {
        let mut lines = lines.into_iter().peekable();
        let mut index = 0;
        loop {
            let name = segment_name(index);
            let path = self.folder.join(&name);
            let mut file = BufWriter::new(File::create(&path).doing("write", &path)?);
            let mut length = 0;
            while length < SEGMENT_BYTES
                && let Some(line) = lines.next()
            {
                let line = line?;
                file.write_all(&line).doing("write", &path)?;
                file.write_all(b"\n").doing("write", &path)?;
                length += line.len() as u64 + 1;
                index += 1;
            }
            file.flush().doing("write", &path)?;
            file.get_ref().sync_all().doing("write", &path)?;
            if lines.peek().is_none() {
                return files::sync(&self.folder);
            }
            when_full(&name)?;
        }
    }

    /// Makes all from `start` on durable, and the list of segments too.
    pub(super) fn sync_from(&self, start: &JournalOffset) -> Result<()> {
        for segment in self.segments()? {
            if segment.name >= start.segment {
                files::sync(&self.folder.join(segment.name))?;
            }
        }
        files::sync(&self.folder)
    }

    /// Moves all bytes past `end` into a new file in `shelf`, and returns that file if there were any.
    pub(super) fn cut(&self, end: &JournalOffset, shelf: &Path) -> Result<Option<PathBuf>> {
        let segments = self.segments_past(end)?;
        if segments.is_empty() {
            return Ok(None);
        }
        // The copy is durable before anything is removed, so that no crash loses the bytes.
        let kept = self.copy_to_shelf(&segments, end, shelf)?;
        // The last segment goes first, so that a crash leaves no gap in the journal.
        for segment in segments.iter().rev() {
            let path = self.folder.join(&segment.name);
            if segment.name == end.segment {
                let file = File::options().write(true).open(&path).doing("cut", &path)?;
                file.set_len(end.bytes).doing("cut", &path)?;
            } else {
                fs::remove_file(&path).doing("cut", &path)?;
            }
        }
        self.sync_from(end)?;
        Ok(Some(kept))
    }

    /// Durably copies what `segments` hold past `start` into one new file in `shelf`, and returns that file.
    fn copy_to_shelf(
        &self,
        segments: &[JournalSegment],
        start: &JournalOffset,
        shelf: &Path,
    ) -> Result<PathBuf> {
        files::create_folder(shelf)?;
        let kept = shelf.join(format!("torn.{}", os::now()).replace(':', ""));
        let mut copy = File::create_new(&kept).doing("write", &kept)?;
        for segment in segments {
            let path = self.folder.join(&segment.name);
            let mut file = File::open(&path).doing("read", &path)?;
            file.seek(SeekFrom::Start(start.start_in(segment))).doing("write", &kept)?;
            io::copy(&mut file, &mut copy).doing("write", &kept)?;
        }
        files::sync(&kept)?;
        files::sync_upward(shelf)?;
        Ok(kept)
    }
}

/// Returns whether a file of a journal or a spool holds entries. A copy by way of macOS grows a `._NAME` beside
/// each file, and that holds none.
pub(super) fn is_file_of_entries(name: &str) -> bool {
    name.ends_with(".jsonl") && !name.starts_with('.')
}

/// Names a segment after the index of its first entry, so that the names sort in log order.
fn segment_name(first: u64) -> String {
    format!("{first:016}.jsonl")
}

fn first_index_of(segment_name: &str) -> Option<u64> {
    segment_name.strip_suffix(".jsonl")?.parse().ok()
}

#[cfg(test)]
mod tests {
    use ledger_schema::MAX_ENTRY_BYTES;

    use super::*;

    fn journal_of(folder: &Path, segments: &[(&str, &str)]) -> Journal {
        for (name, text) in segments {
            fs::write(folder.join(name), text).unwrap();
        }
        Journal::at(folder.to_owned())
    }

    fn lines(journal: &Journal) -> Vec<Line> {
        journal.lines().unwrap().map(Result::unwrap).collect()
    }

    #[test]
    fn segments_are_read_in_order_and_unfinished_writes_are_torn() {
        let folder = tempfile::tempdir().unwrap();
        let segments = [("1.jsonl", "c\0\nd"), ("0.jsonl", "a\nb\n"), ("._0.jsonl", "x\n"), ("notes", "y\n")];
        let lines = lines(&journal_of(folder.path(), &segments));
        assert_eq!(lines.iter().map(|line| line.bytes[0]).collect::<Vec<_>>(), b"abcd");
        assert_eq!(lines.iter().map(Line::is_torn).collect::<Vec<_>>(), [false, false, true, true]);
        assert_eq!(lines[3].place.to_string(), "journal/1.jsonl:2");
    }

    #[test]
    fn an_overlong_line_is_shortened_and_the_next_is_found() {
        let folder = tempfile::tempdir().unwrap();
        let text = format!("{}\nb\n", "a".repeat(2 * MAX_ENTRY_BYTES));
        let lines = lines(&journal_of(folder.path(), &[("0.jsonl", &text)]));
        assert_eq!(lines[0].bytes.len(), MAX_ENTRY_BYTES + 1);
        assert_eq!(lines[1].bytes, b"b");
    }

    #[test]
    fn a_cut_keeps_every_byte_that_it_removes() {
        let folder = tempfile::tempdir().unwrap();
        let journal = journal_of(folder.path(), &[("0.jsonl", "a\nb\n"), ("1.jsonl", "c")]);
        let end = lines(&journal)[0].end();
        let shelf = folder.path().join("aside");

        let kept = journal.cut(&end, &shelf).unwrap().unwrap();
        assert_eq!(fs::read_to_string(kept).unwrap(), "b\nc");
        assert_eq!(lines(&journal).len(), 1);
        assert_eq!(journal.cut(&end, &shelf).unwrap(), None);
    }
}

//! The journal: every entry as a line of text, in files that only grow. Each file is called a segment.

use std::{
    fmt,
    fs::{self, File},
    io::{self, BufRead as _, BufReader, BufWriter, Read as _, Seek as _, SeekFrom, Take, Write as _},
    path::{Path, PathBuf},
    sync::Arc,
};

use ledger_schema::{Digest, Entry, Hasher, MAX_ENTRY_BYTES};
use serde::{Deserialize, Serialize};

use super::{Remote, dropped, dropped::DroppedSegment, error::ServedLogError};
use crate::base::{
    error::{Doing as _, Result},
    os,
    os::{files, files::Stamp},
};

/// A segment this long takes no more. Full segments never change, which suits backups.
const SEGMENT_BYTES: u64 = 64 << 20;
/// What stands before a segment's name when a place in it is shown to people.
const PLACE_PREFIX: &str = "journal/";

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

/// A line of a segment, or an entry of an export's bundle, for people to look up.
#[derive(Clone, Debug)]
pub struct LinePlace {
    file: Arc<str>,
    /// The first line is 1.
    line: u64,
}

impl fmt::Display for LinePlace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

/// One line of a log, which is yet to be parsed.
pub struct Line {
    /// The line without its newline. One that is too long for an entry is cut just past that length.
    pub bytes: Vec<u8>,
    pub place: LinePlace,
    has_newline: bool,
    /// Where the next line starts in the same segment.
    end_bytes: u64,
}

impl Line {
    /// Wraps an entry that is not from a journal. `line` counts from 1.
    pub fn whole(bytes: Vec<u8>, file: Arc<str>, line: u64) -> Self {
        Self { bytes, place: LinePlace { file, line }, has_newline: true, end_bytes: 0 }
    }

    /// Returns whether this is what an unfinished write leaves: part of a line, or blocks of zeros.
    pub fn is_torn(&self) -> bool {
        !self.has_newline || memchr::memchr(0, &self.bytes).is_some()
    }

    /// Returns where the next line starts. This line must be from a journal.
    pub(super) fn end(&self) -> JournalOffset {
        JournalOffset { segment: self.place.file[PLACE_PREFIX.len()..].to_owned(), bytes: self.end_bytes }
    }

    /// Returns where this line starts, if it is a whole line of a journal.
    pub fn start(&self) -> Option<JournalOffset> {
        let segment = self.place.file.strip_prefix(PLACE_PREFIX)?.to_owned();
        Some(JournalOffset { segment, bytes: self.end_bytes.checked_sub(self.bytes.len() as u64 + 1)? })
    }

    pub(super) fn is_in_segment_of(&self, other: &Self) -> bool {
        self.place.file == other.place.file
    }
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

    /// Returns the line of event 0, for which no server is asked.
    pub(super) fn first_line(&self) -> Result<Option<Line>> {
        let mut lines = self.lines()?;
        if let Some(first) = lines.segments.as_slice().first()
            && first.is_dropped
        {
            let note = DroppedSegment::read(&self.folder.join(&first.name))?;
            return Ok(Some(Line::whole(
                note.first_line.into(),
                format!("{PLACE_PREFIX}{}", first.name).into(),
                1,
            )));
        }
        lines.next().transpose()
    }

    /// Refuses a journal that has dropped any segment.
    pub(super) fn check_is_whole(&self) -> Result<()> {
        if self.segments()?.iter().any(|segment| segment.is_dropped) {
            return Err(ServedLogError::Dropped { journal: self.folder.clone() }.into());
        }
        Ok(())
    }

    /// Returns the lines that follow the last dropped segment, with the index of the first of them.
    pub(super) fn kept_lines(&self) -> Result<(u64, JournalLines)> {
        let segments = self.segments()?;
        let Some(last_dropped) = segments.iter().rposition(|segment| segment.is_dropped) else {
            return Ok((0, self.lines()?));
        };
        let first_kept =
            segments.get(last_dropped + 1).map(|segment| segment.name.clone()).unwrap_or_default();
        let first = first_index_of(&first_kept).unwrap_or(0);
        Ok((first, self.lines_from(&JournalOffset { segment: first_kept, bytes: 0 })?))
    }

    /// Returns the names of the segments before that of `end` that have not been dropped.
    pub(super) fn full_segments(&self, end: &JournalOffset) -> Result<Vec<String>> {
        let mut segments = self.segments()?;
        segments.retain(|segment| segment.name < end.segment && !segment.is_dropped);
        Ok(segments.into_iter().map(|segment| segment.name).collect())
    }

    /// Drops a full segment of a mirror.
    pub(super) fn drop_segment(&self, name: &str) -> Result<()> {
        // The server could not be asked for a segment that stagelog has not named.
        let Some(first) = first_index_of(name) else { return Ok(()) };
        DroppedSegment::replace(&self.folder.join(name), first)
    }

    /// Returns the server to ask for the line at `offset`, if that lies in a dropped segment.
    pub(super) fn server_for(&self, offset: &JournalOffset) -> Result<Option<&Remote>> {
        match &self.server {
            Some(server) if DroppedSegment::stands_for(&self.folder.join(&offset.segment))? => {
                Ok(Some(server))
            }
            Some(_) | None => Ok(None),
        }
    }

    /// Opens a segment. One that was dropped, even since it was listed, is fetched.
    fn open_segment(&self, name: &str) -> Result<File> {
        let path = self.folder.join(name);
        match files::open_regular(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && DroppedSegment::stands_for(&path)? => {}
            opened => return opened.doing("read", &self.folder),
        }
        match &self.server {
            Some(server) => DroppedSegment::read(&path)?.fetch(server),
            None => Err(ServedLogError::Dropped { journal: self.folder.clone() }.into()),
        }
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
        Ok(JournalLines {
            journal: self.clone(),
            start: start.clone(),
            segments: self.segments_past(start)?.into_iter(),
            reader: None,
        })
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

/// Reads the lines of one segment after another.
pub struct JournalLines {
    journal: Journal,
    start: JournalOffset,
    /// The segments that have not been opened yet.
    segments: std::vec::IntoIter<JournalSegment>,
    reader: Option<SegmentReader>,
}

impl JournalLines {
    fn next_line(&mut self) -> Result<Option<Line>> {
        let folder = &self.journal.folder;
        loop {
            if let Some(reader) = &mut self.reader
                && let Some(line) = reader.next_line().doing("read", folder)?
            {
                return Ok(Some(line));
            }
            // A fetched segment leaves `TMPDIR` before the next one comes.
            self.reader = None;
            let Some(segment) = self.segments.next() else { return Ok(None) };
            let file = self.journal.open_segment(&segment.name)?;
            let reader = SegmentReader::of(file, &segment, self.start.start_in(&segment));
            self.reader = Some(reader.doing("read", folder)?);
        }
    }
}

impl Iterator for JournalLines {
    type Item = Result<Line>;

    fn next(&mut self) -> Option<Result<Line>> {
        self.next_line().transpose()
    }
}

struct SegmentReader {
    file: BufReader<Take<File>>,
    /// The place of the line that was read last.
    place: LinePlace,
    offset_bytes: u64,
}

impl SegmentReader {
    fn of(mut file: File, segment: &JournalSegment, start_bytes: u64) -> io::Result<Self> {
        file.seek(SeekFrom::Start(start_bytes))?;
        // Only the length that was listed is read, because another process may be appending.
        let listed_part = file.take(segment.length.saturating_sub(start_bytes));
        Ok(Self {
            file: BufReader::with_capacity(1 << 16, listed_part),
            place: LinePlace { file: format!("{PLACE_PREFIX}{}", segment.name).into(), line: 0 },
            offset_bytes: start_bytes,
        })
    }

    fn next_line(&mut self) -> io::Result<Option<Line>> {
        let mut bytes = Vec::new();
        let mut length = self.file.by_ref().take(MAX_ENTRY_BYTES as u64 + 1).read_until(b'\n', &mut bytes)?;
        if length == 0 {
            return Ok(None);
        }
        let mut has_newline = bytes.pop_if(|last| *last == b'\n').is_some();
        if bytes.len() > MAX_ENTRY_BYTES {
            // The rest of an overlong line is skipped, so that no file can fill the memory.
            length += self.file.skip_until(b'\n')?;
            has_newline = true;
        }
        self.offset_bytes += length as u64;
        self.place.line += 1;
        Ok(Some(Line { bytes, place: self.place.clone(), has_newline, end_bytes: self.offset_bytes }))
    }
}

#[cfg(test)]
mod tests {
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

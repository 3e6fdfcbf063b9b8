//! Reads the lines of a journal.

use std::{
    fmt,
    fs::File,
    io::{self, BufRead as _, BufReader, Read as _, Seek as _, SeekFrom, Take},
    sync::Arc,
};

use ledger_schema::MAX_ENTRY_BYTES;

use super::{Journal, JournalOffset, JournalSegment};
use crate::base::error::{Doing as _, Result};

/// What stands before a segment's name when a place in it is shown to people.
pub(super) const PLACE_PREFIX: &str = "journal/";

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
    pub(in crate::store::ledger) fn end(&self) -> JournalOffset {
        JournalOffset { segment: self.place.file[PLACE_PREFIX.len()..].to_owned(), bytes: self.end_bytes }
    }

    /// Returns where this line starts, if it is a whole line of a journal.
    pub fn start(&self) -> Option<JournalOffset> {
        let segment = self.place.file.strip_prefix(PLACE_PREFIX)?.to_owned();
        Some(JournalOffset { segment, bytes: self.end_bytes.checked_sub(self.bytes.len() as u64 + 1)? })
    }

    pub(in crate::store::ledger) fn is_in_segment_of(&self, other: &Self) -> bool {
        self.place.file == other.place.file
    }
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
    pub(super) fn of(journal: Journal, start: JournalOffset, segments: Vec<JournalSegment>) -> Self {
        Self { journal, start, segments: segments.into_iter(), reader: None }
    }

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

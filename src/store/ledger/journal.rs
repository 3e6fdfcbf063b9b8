//! The journal: every entry as a line of text, in files that only grow.

use std::{
    fmt,
    fs::{self, File},
    io::{self, BufRead as _, BufReader, BufWriter, Read as _, Seek as _, SeekFrom, Take, Write as _},
    path::{Path, PathBuf},
    sync::Arc,
};

use ledger_schema::{Entry, MAX_ENTRY_BYTES};
use serde::{Deserialize, Serialize};

use crate::base::{
    error::{Doing as _, Result},
    os::files,
};

/// A file this long takes no more. Full files never change, which suits backups.
const SEGMENT_BYTES: u64 = 64 << 20;

pub struct Journal {
    folder: PathBuf,
}

/// A byte position in the journal.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Offset {
    segment: String,
    bytes: u64,
}

/// A line of a journal file, or an entry of a bundle, for people to look up.
#[derive(Clone, Debug)]
pub struct Place {
    file: Arc<str>,
    line: u64,
}

/// What a place in the journal starts with.
const FOLDER: &str = "journal/";

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

pub struct Line {
    /// Without the newline. A line that is too long for an entry is cut just past that length.
    pub bytes: Vec<u8>,
    pub place: Place,
    has_newline: bool,
    end_bytes: u64,
}

impl Line {
    /// An entry that is not from a journal. `line` counts from 1.
    pub fn whole(bytes: Vec<u8>, file: Arc<str>, line: u64) -> Self {
        Self { bytes, place: Place { file, line }, has_newline: true, end_bytes: 0 }
    }

    /// Whether this is what an unfinished write leaves: part of a line, or blocks of zeros.
    pub fn is_torn(&self) -> bool {
        !self.has_newline || memchr::memchr(0, &self.bytes).is_some()
    }

    /// Where the next line starts.
    pub fn end(&self) -> Offset {
        Offset { segment: self.place.file[FOLDER.len()..].to_owned(), bytes: self.end_bytes }
    }
}

impl Journal {
    pub fn at(folder: PathBuf) -> Self {
        Self { folder }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The end of each file, in log order.
    fn segments(&self) -> Result<Vec<Offset>> {
        let mut segments = Vec::new();
        for entry in
            files::if_present(fs::read_dir(&self.folder)).doing("read", &self.folder)?.into_iter().flatten()
        {
            let entry = entry.doing("read", &self.folder)?;
            let name = entry.file_name().into_string().ok();
            // Copies by way of macOS grow a `._NAME` beside each file.
            if let Some(segment) = name.filter(|name| name.ends_with(".jsonl") && !name.starts_with('.')) {
                segments.push(Offset {
                    segment,
                    bytes: fs::metadata(entry.path()).doing("read", entry.path())?.len(),
                });
            }
        }
        segments.sort_by(|a, b| a.segment.cmp(&b.segment));
        Ok(segments)
    }

    /// The lines that are there now. What is appended later is not read.
    pub fn lines(&self) -> Result<Lines> {
        self.lines_from(&Offset::default())
    }

    /// The lines past `start`. Their numbers count from there.
    pub fn lines_from(&self, start: &Offset) -> Result<Lines> {
        let mut segments = self.segments()?;
        segments.retain(|end| end.segment >= start.segment && end != start);
        Ok(Lines {
            folder: self.folder.clone(),
            start: start.clone(),
            segments: segments.into_iter(),
            open: None,
        })
    }

    /// Durably writes `entries`, the first of which has the index `first`, at the journal's `end`.
    /// Returns the new end.
    pub fn append(&self, end: &Offset, first: u64, entries: &[&Entry]) -> Result<Offset> {
        let rolls = end.bytes >= SEGMENT_BYTES;
        let start = if rolls { Offset { segment: segment_name(first), bytes: 0 } } else { end.clone() };
        let path = self.folder.join(&start.segment);
        let text = Vec::from_iter(entries.iter().flat_map(|entry| [entry.line(), "\n"])).concat();

        let mut file = File::options().append(true).create(rolls).open(&path).doing("write", &path)?;
        if let Err(error) = file.write_all(text.as_bytes()).and_then(|()| file.sync_data()) {
            // After a failed sync, pages can look written and not be. Recovery must not sign them.
            let _ = file.set_len(start.bytes);
            return Err(error).doing("write", &path);
        }
        if start.bytes == 0 || rolls {
            files::sync(&self.folder)?;
        }
        Ok(Offset { bytes: start.bytes + text.len() as u64, ..start })
    }

    /// Durably fills a journal that has no other files than its first.
    pub fn write_new(&self, lines: impl IntoIterator<Item = Result<Vec<u8>>>) -> Result<()> {
        let path = self.folder.join(segment_name(0));
        let mut file = BufWriter::new(File::create(&path).doing("write", &path)?);
        for line in lines {
            file.write_all(&line?).and_then(|()| file.write_all(b"\n")).doing("write", &path)?;
        }
        file.flush().and_then(|()| file.get_ref().sync_all()).doing("write", &path)?;
        files::sync(&self.folder)
    }

    /// Makes all from `start` on durable.
    pub fn sync_from(&self, start: &Offset) -> Result<()> {
        let segments = self.segments()?.into_iter().filter(|end| end.segment >= start.segment);
        segments
            .map(|end| self.folder.join(end.segment))
            .chain([self.folder.clone()])
            .try_for_each(|path| files::sync(&path))
    }

    /// Moves all bytes past `end` into a new file in `shelf`, and returns that if there were any.
    pub fn cut(&self, end: &Offset, shelf: &Path) -> Result<Option<PathBuf>> {
        let mut beyond = self.segments()?;
        beyond.retain(|other| other.segment >= end.segment && other != end);
        if beyond.is_empty() {
            return Ok(None);
        }
        files::create_folder(shelf)?;
        let kept = shelf.join(format!("torn.{}", crate::base::os::now()).replace(':', ""));
        let mut copy = File::create_new(&kept).doing("write", &kept)?;
        let start_in = |other: &Offset| if other.segment == end.segment { end.bytes } else { 0 };
        for other in &beyond {
            let path = self.folder.join(&other.segment);
            let mut file = File::open(&path).doing("read", &path)?;
            file.seek(SeekFrom::Start(start_in(other)))
                .and_then(|_| io::copy(&mut file, &mut copy))
                .doing("write", &kept)?;
        }
        files::sync(&kept)?;
        files::sync_upward(shelf)?;
        for other in beyond.iter().rev() {
            let path = self.folder.join(&other.segment);
            let truncate = |length| File::options().write(true).open(&path)?.set_len(length);
            if other.segment == end.segment { truncate(end.bytes) } else { fs::remove_file(&path) }
                .doing("cut", &path)?;
        }
        self.sync_from(end)?;
        Ok(Some(kept))
    }
}

/// Names sort as the indices of their first entries do.
fn segment_name(first: u64) -> String {
    format!("{first:016}.jsonl")
}

pub struct Lines {
    folder: PathBuf,
    start: Offset,
    segments: std::vec::IntoIter<Offset>,
    open: Option<Reader>,
}

struct Reader {
    file: BufReader<Take<File>>,
    place: Place,
    bytes: u64,
}

impl Lines {
    fn advance(&mut self) -> io::Result<Option<Line>> {
        loop {
            if let Some(line) = self.open.as_mut().map(Reader::line).transpose()?.flatten() {
                return Ok(Some(line));
            }
            let Some(end) = self.segments.next() else { return Ok(None) };
            let bytes = if end.segment == self.start.segment { self.start.bytes } else { 0 };
            let mut file = files::open_regular(&self.folder.join(&end.segment))?;
            file.seek(SeekFrom::Start(bytes))?;
            let file = BufReader::with_capacity(1 << 16, file.take(end.bytes.saturating_sub(bytes)));
            self.open = Some(Reader {
                file,
                place: Place { file: format!("{FOLDER}{}", end.segment).into(), line: 0 },
                bytes,
            });
        }
    }
}

impl Reader {
    fn line(&mut self) -> io::Result<Option<Line>> {
        let mut bytes = Vec::new();
        let mut length = self.file.by_ref().take(MAX_ENTRY_BYTES as u64 + 1).read_until(b'\n', &mut bytes)?;
        let mut has_newline = bytes.pop_if(|last| *last == b'\n').is_some();
        if bytes.len() > MAX_ENTRY_BYTES {
            length += self.file.skip_until(b'\n')?;
            has_newline = true;
        }
        self.bytes += length as u64;
        self.place.line += 1;
        Ok((length > 0).then(|| Line {
            bytes,
            place: self.place.clone(),
            has_newline,
            end_bytes: self.bytes,
        }))
    }
}

impl Iterator for Lines {
    type Item = Result<Line>;

    fn next(&mut self) -> Option<Result<Line>> {
        self.advance().doing("read", &self.folder).transpose()
    }
}

//! The segments that a mirror has dropped to save room, and fetches from its server when they are read.
//!
//! Invariant: a dropped segment is given out only if it has the digest that it had when it was dropped.

use std::{
    fs::{self, File},
    io::{self, BufRead as _, BufReader, Seek as _, Write as _},
    path::{Path, PathBuf},
};

use ledger_schema::{Digest, Hasher};
use serde::{Deserialize, Serialize};

use super::{Journal, JournalLines, JournalOffset, Line, first_index_of, lines::PLACE_PREFIX};
use crate::{
    base::{
        error::{Doing as _, Result},
        os::files::{self, Durability},
    },
    store::{
        checksummed,
        ledger::{Remote, error::ServedLogError},
    },
};

/// The note that stands for a segment has the segment's name, with this after it.
pub const SUFFIX: &str = ".dropped";

/// The note that stands for a dropped segment.
#[derive(Serialize, Deserialize)]
pub struct DroppedSegment {
    /// The index of its first entry.
    first: u64,
    entries: u64,
    sha256: Digest,
    /// Every command needs event 0, so a segment's first line is kept.
    first_line: String,
}

fn note_of(segment: &Path) -> PathBuf {
    let mut name = segment.as_os_str().to_owned();
    name.push(SUFFIX);
    name.into()
}

impl DroppedSegment {
    /// Replaces a full segment, whose first entry has the index `first`, by a note.
    fn replace(segment: &Path, first: u64) -> Result<()> {
        let mut hasher = Hasher::default();
        let mut entries = 0;
        let mut first_line = None;
        for line in BufReader::new(File::open(segment).doing("read", segment)?).lines() {
            let line = line.doing("read", segment)?;
            hasher.update(line.as_bytes());
            hasher.update(b"\n");
            entries += 1;
            first_line.get_or_insert(line);
        }
        let note =
            Self { first, entries, sha256: hasher.finish(), first_line: first_line.unwrap_or_default() };
        // The note is durable first, so that neither a crash nor a reader finds a gap in the journal.
        checksummed::write(&note_of(segment), &note, Durability::Synced)?;
        fs::remove_file(segment).doing("remove", segment)
    }

    /// Returns whether a note stands for the segment at this path.
    pub fn stands_for(segment: &Path) -> Result<bool> {
        let note = note_of(segment);
        Ok(files::if_present(fs::metadata(&note)).doing("read", &note)?.is_some())
    }

    fn read(segment: &Path) -> Result<Self> {
        let path = note_of(segment);
        checksummed::read(&path).ok_or_else(|| ServedLogError::GarbledNote { path }.into())
    }

    /// Downloads the segment into a temporary file.
    fn fetch(&self, server: &Remote) -> Result<File> {
        let folder = std::env::temp_dir();
        let mut file = tempfile::tempfile_in(&folder).doing("write in", &folder)?;
        let mut hasher = Hasher::default();
        let end = self.first + self.entries;
        let mut next = self.first;
        while next < end {
            let lines = server.lines(next, end)?;
            next += lines.len() as u64;
            let mut page = lines.join(&b'\n');
            page.push(b'\n');
            hasher.update(&page);
            file.write_all(&page).doing("write in", &folder)?;
        }
        if hasher.finish() != self.sha256 {
            return Err(ServedLogError::ChangedEvents { first: self.first, last: end - 1 }.into());
        }
        file.rewind().doing("read", &folder)?;
        Ok(file)
    }
}

impl Journal {
    /// Returns the line of event 0, for which no server is asked.
    pub(in crate::store::ledger) fn first_line(&self) -> Result<Option<Line>> {
        let segments = self.segments()?;
        if let Some(first) = segments.first()
            && first.is_dropped
        {
            let note = DroppedSegment::read(&self.folder.join(&first.name))?;
            return Ok(Some(Line::whole(
                note.first_line.into(),
                format!("{PLACE_PREFIX}{}", first.name).into(),
                1,
            )));
        }
        JournalLines::of(self.clone(), JournalOffset::default(), segments).next().transpose()
    }

    /// Refuses a journal that has dropped any segment.
    pub(in crate::store::ledger) fn check_is_whole(&self) -> Result<()> {
        if self.segments()?.iter().any(|segment| segment.is_dropped) {
            return Err(ServedLogError::Dropped { journal: self.folder.clone() }.into());
        }
        Ok(())
    }

    /// Returns the lines that follow the last dropped segment, with the index of the first of them.
    pub(in crate::store::ledger) fn kept_lines(&self) -> Result<(u64, JournalLines)> {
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
    pub(in crate::store::ledger) fn full_segments(&self, end: &JournalOffset) -> Result<Vec<String>> {
        let mut segments = self.segments()?;
        segments.retain(|segment| segment.name < end.segment && !segment.is_dropped);
        Ok(segments.into_iter().map(|segment| segment.name).collect())
    }

    /// Drops a full segment of a mirror.
    pub(in crate::store::ledger) fn drop_segment(&self, name: &str) -> Result<()> {
        // The server could not be asked for a segment that stagelog has not named.
        let Some(first) = first_index_of(name) else { return Ok(()) };
        DroppedSegment::replace(&self.folder.join(name), first)
    }

    /// Returns the server to ask for the line at `offset`, if that lies in a dropped segment.
    pub(in crate::store::ledger) fn server_for(&self, offset: &JournalOffset) -> Result<Option<&Remote>> {
        match &self.server {
            Some(server) if DroppedSegment::stands_for(&self.folder.join(&offset.segment))? => {
                Ok(Some(server))
            }
            Some(_) | None => Ok(None),
        }
    }

    /// Opens a segment. One that was dropped, even since it was listed, is fetched.
    pub(super) fn open_segment(&self, name: &str) -> Result<File> {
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
}

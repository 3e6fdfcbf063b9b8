//! The segments that a mirror has dropped to save room, and fetches from its server when they are read.
//!
//! Invariant: a dropped segment is given out only if it has the digest that it had when it was dropped.

use std::{
    fs::{self, File},
    io::{BufRead as _, BufReader, Seek as _, Write as _},
    path::{Path, PathBuf},
};

use ledger_schema::{Digest, Hasher};
use serde::{Deserialize, Serialize};

use super::{Remote, error::ServedLogError};
use crate::{
    base::{
        error::{Doing as _, Result},
        os::files::{self, Durability},
    },
    store::checksummed,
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
    pub first_line: String,
}

fn note_of(segment: &Path) -> PathBuf {
    let mut name = segment.as_os_str().to_owned();
    name.push(SUFFIX);
    name.into()
}

impl DroppedSegment {
    /// Replaces a full segment, whose first entry has the index `first`, by a note.
    pub fn replace(segment: &Path, first: u64) -> Result<()> {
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

    pub fn read(segment: &Path) -> Result<Self> {
        let path = note_of(segment);
        checksummed::read(&path).ok_or_else(|| ServedLogError::GarbledNote { path }.into())
    }

    /// Downloads the segment into a temporary file.
    pub fn fetch(&self, server: &Remote) -> Result<File> {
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

//! Copies entries from the journal into sled.
//!
//! The file `fed` says how far that has come. It is written after sled has synced, so a feeding that is cut off is
//! simply done again.

use std::{io::Write, path::Path, time::Duration};

use ledger_schema::merkle::{Frontier, LeafHash, NodeHash, TreeHead};
use serde::{Deserialize, Serialize};

use super::{child::SledChild, database};
use crate::{
    base::{
        error::{Doing as _, Result},
        os::{files, files::Durability},
    },
    store::{
        checksummed,
        ledger::{Ledger, damage, journal::JournalOffset},
    },
};

const FED: &str = "fed";
/// sled keeps what it is given in memory, whatever its cache's size, so it is closed after this much.
const MOST_WRITTEN_BYTES: usize = 96 << 20;
/// The child shows progress after each so many lines.
const PROGRESS_LINES: u64 = 4096;
/// A child that shows none for this long has hung. A busy disk may take many seconds for one sync.
const PATIENCE: Duration = Duration::from_secs(60);

/// The events that sled has.
#[derive(Default, Serialize, Deserialize)]
pub struct FedEvents {
    pub size: u64,
    peaks: Vec<NodeHash>,
    pub journal_end: JournalOffset,
}

impl FedEvents {
    pub fn read(folder: &Path) -> Self {
        checksummed::read(&folder.join(FED)).unwrap_or_default()
    }
}

/// A child that is feeding sled. It only reads what a checkpoint covers, so its parent may go on appending.
pub struct Feeder {
    /// How many events sled will have.
    pub size: u64,
    /// A unit test cannot start its program again, so there the work is done at once, with no child.
    child: Option<SledChild>,
}

impl Feeder {
    pub fn start(ledger: &Path, folder: &Path, head: TreeHead) -> Result<Self> {
        files::create_folder(folder)?;
        if cfg!(test) {
            feed(ledger, folder, head, std::io::sink())?;
            return Ok(Self { size: head.size, child: None });
        }
        let progress = tempfile::tempfile_in(files::parent(folder)).doing("write", folder)?;
        let size = head.size.to_string();
        let root = head.root.to_string();
        let arguments = ["feed-log".as_ref(), ledger.as_ref(), folder.as_ref(), size.as_ref(), root.as_ref()];
        Ok(Self { size: head.size, child: Some(SledChild::start(&arguments, progress)?) })
    }

    /// Says whether sled has been fed, and does not wait.
    pub fn has_succeeded(&mut self) -> bool {
        self.child.as_mut().is_none_or(SledChild::has_succeeded)
    }

    /// Returns false if the feeding has failed.
    pub fn wait(self) -> bool {
        self.child.is_none_or(|mut child| child.wait(PATIENCE))
    }
}

/// Does the child's work: gives the sled in `folder` all events up to `head` that it lacks.
pub fn feed(ledger: &Path, folder: &Path, head: TreeHead, mut progress: impl Write) -> Result<()> {
    let ledger = Ledger::open(ledger)?;
    let before = FedEvents::read(folder);
    let new_lines = || -> Result<_> {
        Ok((before.size..head.size).zip(ledger.journal().lines_from(&before.journal_end)?))
    };
    let mut show_progress = |index: u64| {
        if index.is_multiple_of(PROGRESS_LINES) {
            // A parent that cannot be told only loses its patience.
            let _ = progress.write_all(b"\n");
        }
    };

    // The waiting file may have the only sound copy of a line, so a damaged one must not take its place.
    let mut frontier = Frontier::from_peaks(before.size, before.peaks.clone()).unwrap_or_default();
    let mut last_line = None;
    for (index, line) in new_lines()? {
        let line = line?;
        frontier.push(LeafHash::of(&line.bytes), |_, _| {});
        last_line = Some(line);
        show_progress(index);
    }
    if frontier.head() != head {
        return Err(damage::mismatch(frontier.size(), head));
    }
    let Some(last_line) = last_line else { return Ok(()) };

    let mut sled = database::open(folder).doing("open", folder)?;
    let mut written_bytes = 0;
    for (index, line) in new_lines()? {
        if written_bytes > MOST_WRITTEN_BYTES {
            database::close(sled).doing("write", folder)?;
            sled = database::open(folder).doing("open", folder)?;
            written_bytes = 0;
        }
        for record in database::records_of(index, line?.bytes, ledger.objects())? {
            written_bytes += record.value.len();
            sled.insert(record.key, record.value).doing("write", folder)?;
        }
        show_progress(index);
    }
    database::close(sled).doing("write", folder)?;

    let fed = FedEvents { size: head.size, peaks: frontier.peaks().to_vec(), journal_end: last_line.end() };
    checksummed::write(&folder.join(FED), &fed, Durability::Synced)
}

//! A ledger on disk: the journal, the checkpoint, the index that commands query, and the sled log.
//!
//! The journal holds every entry, and the checkpoint signs them. The index is a cache of both, and the sled log is a
//! second copy of the entries. [`backend`] says how a read-only, an exported, a served and a spooled ledger differ
//! from a plain one.
//!
//! Invariant: an event is acknowledged only once it would survive a power cut. The order is objects, journal,
//! checkpoint. The index and the sled log follow, and can always be rebuilt from those.
//!
//! Invariant: nothing writes the journal or the checkpoint, or the ledger's index, without the lock. The lock is never
//! held while a stage runs or results are printed.

mod admit;
mod backend;
mod catch_up;
pub mod checkpoint;
mod commit;
mod create;
pub mod damage;
pub mod error;
mod event;
mod home;
mod index;
pub mod inventory;
pub mod journal;
pub mod keyring;
mod lock;
mod locked;
mod mirror;
mod obituaries;
mod old_lines;
mod optional_writer;
mod push;
mod query;
mod rebuild;
mod recover;
mod remote;
mod reservations;
pub mod seal;
pub mod sled_log;
mod spool;
#[cfg(test)]
pub mod testing;
pub mod window;
mod writer;

use std::{
    path::{Path, PathBuf},
    sync::Mutex,
};

use stagelog_replay::rules::Rules;

pub use admit::{Checked, Receipt};
pub use backend::ExportView;
pub use checkpoint::{LONGEST_NOTE_BYTES, SignedCheckpoint, invalid as invalid_checkpoint, keep_evidence};
pub use create::check_key_place;
pub use event::{detached_bytes, founded_by, read};
pub use home::BUCKET_OWNER;
pub use inventory::{Inventory, Retention};
pub use journal::Line;
pub use keyring::Keyring;
pub use lock::lock;
pub use locked::Locked;
pub use optional_writer::OptionalWriter;
pub use push::Pushed;
pub use query::Filter;
pub use remote::{PAGE_ENTRIES, Refusal, Remote};
pub use reservations::{Reservation, StageUse};
pub use spool::Spool;
pub use writer::Writer;

use self::{
    backend::LedgerBackend, damage::LogDamage, error::LedgerError, index::EventIndex, journal::Journal,
};
use crate::{
    base::{
        error::{Doing as _, Result},
        os::files::OWN_PREFIX,
    },
    store::objects::Objects,
};

/// The folder of the journal, in a ledger's folder.
const JOURNAL: &str = "journal";
/// The folder of the index, in a ledger's [cache folder](Ledger::cache).
const INDEX: &str = "index";
/// The folder of the sled log, in a ledger's folder.
pub const SLED_LOG: &str = "log";

/// An open ledger. To open one takes no lock and checks nothing: [`Ledger::locked`] does both.
pub struct Ledger {
    folder: PathBuf,
    objects: Objects,
    backend: LedgerBackend,
    /// The index as this process last left it, which spares the next hold of the lock from catching up again.
    kept_index: Mutex<Option<EventIndex>>,
}

impl Ledger {
    fn of(folder: PathBuf, objects: Objects, backend: LedgerBackend) -> Self {
        Self { folder, objects, backend, kept_index: Mutex::default() }
    }

    /// Returns whether a ledger is in `folder`, whole or not.
    pub fn exists(folder: &Path) -> bool {
        let has = |name| folder.join(name).exists();
        if has(JOURNAL) {
            return true;
        }
        // A ledger that has lost its journal is there to be repaired. One whose founding was cut short is not.
        (has(checkpoint::FILE) || has(SLED_LOG)) && !has(create::UNFINISHED_JOURNAL)
    }

    /// Returns the folder that a user means by `path`: the path itself, or the ledger of a project there.
    pub fn named(path: &Path) -> PathBuf {
        let inner = path.join(OWN_PREFIX);
        if !Self::exists(path) && inner.is_dir() { inner } else { path.to_owned() }
    }

    /// Returns the nearest `.stagelog` in `folder` or above it.
    pub fn nearest(folder: &Path) -> Option<PathBuf> {
        folder.ancestors().map(|above| above.join(OWN_PREFIX)).find(|ledger| ledger.is_dir())
    }

    /// Returns where the ledger is, or would be made, if the user names none.
    pub fn default_folder(working_folder: &Path, pipeline_folder: &Path) -> PathBuf {
        if let Some(found) = Self::nearest(working_folder).or_else(|| Self::nearest(pipeline_folder)) {
            return found;
        }
        // A new ledger must lie above the pipeline, because the folder that holds it is the project.
        if pipeline_folder.starts_with(working_folder) {
            working_folder.join(OWN_PREFIX)
        } else {
            pipeline_folder.join(OWN_PREFIX)
        }
    }

    /// Opens the ledger in `folder`. One that this user cannot write can still be read.
    pub fn open(folder: &Path) -> Result<Self> {
        if !Self::exists(folder) {
            return Err(LedgerError::Missing { folder: folder.to_owned() }.into());
        }
        let folder = std::path::absolute(folder).doing("find", folder)?;
        let backend = LedgerBackend::local(&folder)?;
        let objects = home::open_objects(&folder, &folder)?;
        Ok(Self::of(folder, objects, backend))
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn objects(&self) -> &Objects {
        &self.objects
    }

    /// Returns the rules that event 0 sets up.
    pub fn rules(&self) -> Result<Rules> {
        match self.journal().first_line()? {
            Some(first) => founded_by(&first, &self.objects),
            None => Err(LogDamage::EmptyJournal.into()),
        }
    }

    /// Returns the lines that the journal has at this moment.
    pub fn lines(&self) -> Result<impl Iterator<Item = Result<Line>> + use<>> {
        self.journal().lines()
    }

    pub fn journal(&self) -> Journal {
        Journal::at(self.folder.join(JOURNAL)).mirroring(self.server().cloned())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_ledger_that_lost_its_journal_exists_and_an_unfinished_one_does_not() {
        let folder = tempfile::tempdir().unwrap();
        assert!(!Ledger::exists(folder.path()));
        fs::write(folder.path().join("checkpoint"), "").unwrap();
        assert!(Ledger::exists(folder.path()));
        fs::create_dir(folder.path().join("journal.new")).unwrap();
        assert!(!Ledger::exists(folder.path()));
    }
}

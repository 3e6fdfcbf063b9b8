//! A ledger on disk: the journal, the checkpoint, and the sled log that commands query.
//!
//! Invariant: an event is acknowledged only once it would survive a power cut. The order is
//! objects, journal, checkpoint; sled follows, and can always be rebuilt from those.
//!
//! Invariant: nothing touches the journal, the checkpoint or sled without the lock, and the lock is
//! never held while a stage runs or output is printed.

mod admit;
pub mod checkpoint;
mod claims;
mod collect;
mod create;
pub mod damage;
mod database;
mod front;
mod guard;
mod home;
mod index;
pub mod inventory;
pub mod journal;
pub mod keyring;
mod locked;
mod mirror;
pub mod probe;
mod push;
mod query;
mod remote;
pub mod seal;
mod spool;
pub mod window;
mod writer;

use std::{
    fs::{File, TryLockError},
    path::{Path, PathBuf},
    sync::{Arc, mpsc},
    time::Duration,
};

use ledger_schema::Entry;
use stagelog_replay::{Logged, rules::Rules};
use tempfile::TempDir;

pub use admit::{Checked, Receipt};
pub use checkpoint::{LONGEST_NOTE_BYTES, SignedCheckpoint, invalid as invalid_checkpoint, keep_evidence};
pub use claims::Reservation;
pub use collect::Collection;
pub use create::check_key_place;
pub use home::BUCKET_OWNER;
pub use inventory::{Inventory, Retention};
pub use journal::Line;
pub use keyring::Keyring;
pub use locked::Locked;
pub use probe::{Dump, dump};
pub use push::Pushed;
pub use query::Filter;
pub use remote::{PAGE_ENTRIES, Refusal, Remote};
pub use spool::Spool;
pub use writer::Writer;

use self::journal::Journal;
use crate::{
    base::{
        error::{Doing as _, Error, Exit, Result},
        notice,
        os::{files, files::OWN_PREFIX},
    },
    store::objects::Objects,
};

pub const REPAIR: &str = "`stagelog repair` restores each copy from the other, and keeps the damaged bytes";

/// No command of ours writes a longer one.
const LONGEST_BODY_BYTES: u64 = 256 << 20;

pub struct Ledger {
    folder: PathBuf,
    objects: Objects,
    /// Where events go instead of the journal.
    spooled: Option<spool::View>,
    /// For a ledger that we cannot or must not write: where its journal is indexed instead.
    stand_in: Option<TempDir>,
    /// The server, if this is a mirror.
    remote: Option<Arc<Remote>>,
}

impl Ledger {
    /// Whether a ledger is in `folder`, whole or not.
    pub fn exists(folder: &Path) -> bool {
        let has = |name| folder.join(name).exists();
        has("journal") || ((has("checkpoint") || has("log")) && !has(create::UNFINISHED))
    }

    /// The folder that a user means by `path`: the path itself, or the ledger of a project there.
    pub fn named(path: &Path) -> PathBuf {
        let inner = path.join(OWN_PREFIX);
        if !Self::exists(path) && inner.is_dir() { inner } else { path.to_owned() }
    }

    /// The nearest `.stagelog` in `folder` or above it.
    pub fn nearest(folder: &Path) -> Option<PathBuf> {
        folder.ancestors().map(|above| above.join(OWN_PREFIX)).find(|ledger| ledger.is_dir())
    }

    pub fn open(folder: &Path) -> Result<Self> {
        if !Self::exists(folder) {
            return Err(Error::bad_input(format!("there is no ledger at {}", folder.display())).old_hint(
                "`stagelog init` makes one, and so do `run` and `record`; --ledger names one elsewhere",
            ));
        }
        let folder = std::path::absolute(folder).doing("find", folder)?;
        let writable = rustix::fs::access(&folder, rustix::fs::Access::WRITE_OK).is_ok();
        let stand_in = (!writable).then(|| files::temporary_in(&std::env::temp_dir())).transpose()?;
        let objects = home::objects_of(&folder, &folder)?;
        Ok(Self { objects, folder, spooled: None, stand_in, remote: None })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn objects(&self) -> &Objects {
        &self.objects
    }

    pub fn is_writable(&self) -> bool {
        self.stand_in.is_none()
    }

    pub fn check_writable(&self) -> Result<()> {
        if self.is_writable() || self.spooled.is_some() {
            return Ok(());
        }
        Err(Error::unavailable(format!("the ledger at {} cannot be written", self.folder.display()))
            .old_hint("check its owner and mode, or name another with --ledger"))
    }

    /// Where bytes go that are in the way, but must not be lost.
    pub fn shelf(&self) -> PathBuf {
        self.own_folder().join("aside")
    }

    /// The folder that this process writes in: its spool, or else the ledger's.
    pub fn own_folder(&self) -> &Path {
        self.spooled.as_ref().map_or(&self.folder, |view| view.spool.folder())
    }

    /// The rules that event 0 sets up.
    pub fn rules(&self) -> Result<Rules> {
        let first = self.journal().lines()?.next().transpose()?;
        let first =
            first.ok_or_else(|| Error::damaged("the journal is missing or empty").old_hint(REPAIR))?;
        founded_by(&first, &self.objects)
    }

    /// The lines that the journal has now.
    pub fn lines(&self) -> Result<impl Iterator<Item = Result<Line>> + use<>> {
        self.journal().lines()
    }

    pub fn journal(&self) -> Journal {
        Journal::at(self.folder.join("journal"))
    }

    /// The folder that holds the sled log, its seal and the lock.
    pub fn cache(&self) -> &Path {
        self.stand_in.as_ref().map_or(&self.folder, TempDir::path)
    }
}

/// The rules that a log's first line sets up.
pub fn founded_by(first: &Line, objects: &Objects) -> Result<Rules> {
    let rules = read(0, &first.bytes, objects)
        .and_then(|first| Rules::founded_by(&first).map_err(|violation| damage::broken_rule(0, violation)));
    rules.map_err(|error| error.at(&first.place))
}

/// Reads the line that stands at `index`. Its signature is not checked.
pub fn read(index: u64, line: &[u8], objects: &Objects) -> Result<Logged> {
    resolve(index, Entry::parse(line).map_err(|error| damage::unreadable(index, &error))?, objects)
}

/// The length that an entry gives for its detached body, or 0.
pub fn detached_bytes(entry: &Entry) -> u64 {
    entry.event().detached_body().and_then(Result::ok).map_or(0, |body| body.size)
}

fn resolve(index: u64, entry: Entry, objects: &Objects) -> Result<Logged> {
    let mut failure = None;
    let fetch = |body: &ledger_schema::ObjectRef| {
        let read = objects.is_present(Some(body).filter(|body| body.size <= LONGEST_BODY_BYTES)?);
        let read = read.and_then(|is_present| is_present.then(|| objects.read(body)).transpose());
        read.map_err(|error| failure = Some(error)).ok()?
    };
    let logged = Logged::read(index, entry, fetch).map_err(|violation| damage::broken_rule(index, violation));
    // A disk or a network that fails is no damage.
    failure.filter(|error| error.exit == Exit::Unavailable).map_or(logged, Err)
}

/// Waits for the lock of the ledger in `folder`. The kernel frees it when its holder ends, however
/// that happens, so there is no stale lock to clean up.
pub fn lock(folder: &Path) -> Result<File> {
    let path = folder.join("lock");
    let file = File::options().append(true).create(true).open(&path).doing("open", &path)?;
    let locked = match file.try_lock() {
        Ok(()) => Ok(()),
        Err(TryLockError::Error(error)) => Err(error),
        Err(TryLockError::WouldBlock) => {
            let (_done, waiting) = mpsc::channel::<()>();
            std::thread::spawn(move || {
                if waiting.recv_timeout(Duration::from_secs(5)) == Err(mpsc::RecvTimeoutError::Timeout) {
                    notice::note("waiting for another stagelog to finish with the ledger");
                }
            });
            let _until_we_have_it = claims::announce_wait(folder);
            file.lock()
        }
    };
    let no_locks = "nothing is appended without it; keep the ledger on a file system that has locks, or sign into a --spool";
    locked.doing("take the lock", &path).map_err(|error| error.old_hint(no_locks))?;
    Ok(file)
}

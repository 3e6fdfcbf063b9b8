//! The five ways in which a process can have a ledger, and all that depends on which it is.
//!
//! | Backend | New events go to | The index is in | The checkpoint is signed by |
//! |---|---|---|---|
//! | writable | the journal, and the sled log | the ledger's folder | this process |
//! | read-only | nowhere | a temporary folder | nobody |
//! | exported | nowhere | a temporary folder, with a copy of the log | nobody |
//! | served | the server, and come back into the journal of the mirror | the mirror's folder | the server |
//! | spooled | the spool | the ledger's folder, or else the spool | whoever takes the spool later |
//!
//! Invariant: only this file matches on the backend of a ledger, so a new one is a compile error at each decision.

use std::{
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use ledger_schema::{Draft, Entry, ObjectRef, PrivateKey, StageName};
use stagelog_replay::Logged;
use tempfile::TempDir;

use super::{
    JOURNAL, Ledger, Locked, Remote, Writer, error::LedgerError, journal::Journal, obituaries,
    push::PushTarget, spool::SpoolView,
};
use crate::{
    base::{error::Result, os::files},
    store::objects::{Batch, Objects},
};

pub(super) enum LedgerBackend {
    /// A folder that this process may write.
    Writable,
    /// A folder that this process cannot write, or must not because it is someone else's.
    ReadOnly { cache: TempDir },
    /// A temporary copy of the log of an export, whose objects stay in that export.
    Exported(ExportView),
    /// A mirror: this host's copy of the ledger of a server.
    Served(Arc<Remote>),
    /// A ledger that is only read, with a spool for all that is new.
    Spooled { view: Box<SpoolView>, cache: TempDir },
}

/// What a ledger knows of the export that it was opened from.
pub struct ExportView {
    /// The export's place, as the user named it.
    pub place: String,
    /// The folder for what is set aside. It lies outside the export, and outlasts this process.
    pub shelf: PathBuf,
    /// The temporary folder that holds the copy of the log, and its index.
    pub cache: TempDir,
}

use LedgerBackend::{Exported, ReadOnly, Served, Spooled, Writable};

impl LedgerBackend {
    /// Returns the backend for a ledger in `folder`, according to this user's right to write there.
    pub fn local(folder: &Path) -> Result<Self> {
        if rustix::fs::access(folder, rustix::fs::Access::WRITE_OK).is_ok() {
            Ok(Writable)
        } else {
            Ok(ReadOnly { cache: temporary_cache()? })
        }
    }
}

/// Makes a folder in which to index a ledger whose own folder is not written.
pub(super) fn temporary_cache() -> Result<TempDir> {
    files::temporary_in(&std::env::temp_dir())
}

impl Ledger {
    /// Opens the copy of an export's log that lies in `folder`, with the export's `objects`.
    pub fn of_export(folder: PathBuf, objects: Objects, view: ExportView) -> Self {
        let objects = objects.with_obituaries(obituaries::in_journal(Journal::at(folder.join(JOURNAL))));
        Self::of(folder, objects, Exported(view))
    }

    /// Returns whether the ledger was opened from an export.
    pub fn is_export(&self) -> bool {
        match self.backend {
            Exported(_) => true,
            Writable | ReadOnly { .. } | Served(_) | Spooled { .. } => false,
        }
    }

    /// Returns whether this process may write in the ledger's own folder.
    pub fn is_writable(&self) -> bool {
        match self.backend {
            Writable | Served(_) => true,
            ReadOnly { .. } | Exported(_) | Spooled { .. } => false,
        }
    }

    /// Returns whether this process keeps the second copy of the log. For a mirror, the server is that copy.
    pub fn keeps_sled_log(&self) -> bool {
        match self.backend {
            Writable => true,
            ReadOnly { .. } | Exported(_) | Served(_) | Spooled { .. } => false,
        }
    }

    /// Refuses a ledger that has no place for new events.
    pub fn check_writable(&self) -> Result<()> {
        match &self.backend {
            Writable | Served(_) | Spooled { .. } => Ok(()),
            Exported(view) => Err(LedgerError::IsExport { place: view.place.clone() }.into()),
            ReadOnly { .. } => Err(LedgerError::ReadOnly { folder: self.folder.clone() }.into()),
        }
    }

    pub fn is_mirror(&self) -> bool {
        self.server().is_some()
    }

    /// Returns the server that this ledger is a mirror of.
    pub(super) fn server(&self) -> Option<&Arc<Remote>> {
        match &self.backend {
            Served(remote) => Some(remote),
            Writable | ReadOnly { .. } | Exported(_) | Spooled { .. } => None,
        }
    }

    /// Refuses a mirror and an export, for work that can be done only in the ledger's own folder.
    pub fn check_local(&self) -> Result<()> {
        match &self.backend {
            Served(_) => Err(LedgerError::NotThroughServer.into()),
            Exported(view) => Err(LedgerError::IsExport { place: view.place.clone() }.into()),
            Writable | ReadOnly { .. } | Spooled { .. } => Ok(()),
        }
    }

    /// Returns whether new events go to a server or a spool, and so need no checkpoint from this process.
    pub fn is_indirect(&self) -> bool {
        match self.backend {
            Served(_) | Spooled { .. } => true,
            Writable | ReadOnly { .. } | Exported(_) => false,
        }
    }

    /// Returns the folder that holds the index, its seal and the lock.
    pub fn cache(&self) -> &Path {
        match &self.backend {
            Writable | Served(_) => &self.folder,
            ReadOnly { cache } | Spooled { cache, .. } => cache.path(),
            Exported(view) => view.cache.path(),
        }
    }

    /// Returns where bytes go that are in the way, but must not be lost.
    pub fn shelf(&self) -> PathBuf {
        match &self.backend {
            Exported(view) => view.shelf.clone(),
            Writable | ReadOnly { .. } | Served(_) | Spooled { .. } => self.own_folder().join("aside"),
        }
    }

    /// Returns the folder that this process writes in: its spool, or else the ledger's.
    pub fn own_folder(&self) -> &Path {
        match &self.backend {
            Spooled { view, .. } => view.folder(),
            Writable | ReadOnly { .. } | Exported(_) | Served(_) => &self.folder,
        }
    }

    /// Returns the folder that holds the file of reservations.
    pub(super) fn reservations_folder(&self) -> &Path {
        match &self.backend {
            // A spool is for places where the ledger's file system may have no locks.
            Spooled { cache, .. } => cache.path(),
            Writable | ReadOnly { .. } | Exported(_) | Served(_) => &self.folder,
        }
    }

    /// Waits for the lock, and holds it while `work` runs.
    pub fn locked<T>(&self, work: impl FnOnce(&mut Locked<'_>) -> Result<T>) -> Result<T> {
        match &self.backend {
            Spooled { view, .. } => view.locked(self, work),
            Writable | ReadOnly { .. } | Exported(_) | Served(_) => self.with_file_lock(work),
        }
    }

    /// Takes what others have appended through the server, if there is one.
    pub fn catch_up(&self) -> Result<()> {
        match &self.backend {
            Served(remote) => self.locked(|locked| locked.follow(remote)),
            Writable | ReadOnly { .. } | Exported(_) | Spooled { .. } => Ok(()),
        }
    }

    /// Returns the stages whose latest success is in the spool alone.
    pub fn unpushed_stages(&self) -> Result<Vec<StageName>> {
        match self.backend {
            Spooled { .. } => self.locked(|locked| locked.stages_past_checkpoint()),
            Writable | ReadOnly { .. } | Exported(_) | Served(_) => Ok(Vec::new()),
        }
    }

    /// Returns what takes the events of a pushed spool. A server needs no key of ours, so it needs no `writer`.
    pub(super) fn push_target<'a>(
        &'a self,
        writer: impl FnOnce() -> Result<Writer<'a>>,
    ) -> Result<PushTarget<'a>> {
        match &self.backend {
            Served(remote) => Ok(PushTarget::Server(remote)),
            Writable | ReadOnly { .. } | Exported(_) | Spooled { .. } => {
                Ok(PushTarget::Local(Box::new(writer()?)))
            }
        }
    }

    /// Copies an object from the store of `spool` to where this ledger keeps its objects, and returns whether it
    /// was new there. A local copy is durable only once `batch` is committed.
    pub(super) fn take_object(
        &self,
        object: &ObjectRef,
        spool: &Objects,
        spool_folder: &Path,
        batch: &Batch<'_>,
    ) -> Result<bool> {
        let in_spool = |error: crate::base::error::Error| error.at(spool_folder.display());
        match &self.backend {
            Served(remote) => {
                if remote.has(object)? {
                    return Ok(false);
                }
                // To open an object rehashes it, so a damaged one is never uploaded.
                spool.open(object).map_err(in_spool)?;
                remote.upload(object, &spool.path(&object.digest)).map_err(in_spool)?;
                Ok(true)
            }
            Writable | ReadOnly { .. } | Exported(_) | Spooled { .. } => {
                let is_new = !self.objects.has(object);
                batch.put_from(spool, object).map_err(in_spool)?;
                Ok(is_new)
            }
        }
    }
}

impl Locked<'_> {
    /// Brings the log to where the next event can follow it. A local ledger finishes the work of a writer that
    /// died, and a mirror follows its server.
    pub fn recover(&mut self, keys: &[&PrivateKey]) -> Result<()> {
        match &self.ledger.backend {
            Writable | ReadOnly { .. } | Exported(_) => self.recover_journal(keys),
            Served(remote) => self.follow(remote),
            // Each file of a spool appears whole, so nothing is ever half-done.
            Spooled { .. } => Ok(()),
        }
    }

    /// Makes events durable that the index has accepted, and then commits them to it.
    pub(super) fn persist(&mut self, events: &[Logged], keys: &[&PrivateKey]) -> Result<()> {
        match &self.ledger.backend {
            Spooled { view, .. } => view.persist(self, events),
            // A ledger that cannot be written gives no `Writer`, and a mirror's writers go through its server.
            Writable | ReadOnly { .. } | Exported(_) | Served(_) => self.persist_in_journal(events, keys),
        }
    }
}

impl Writer<'_> {
    /// Appends entries that were signed elsewhere, all or none. Those that the log has are passed over.
    pub fn deliver(&self, entries: Vec<Entry>) -> Result<Range<u64>> {
        match &self.ledger().backend {
            Served(remote) => self.ledger().send(remote, &entries),
            Writable | ReadOnly { .. } | Exported(_) | Spooled { .. } => self.deliver_here(entries),
        }
    }

    /// Signs and appends the groups of drafts that `groups` gives when it is shown the log.
    pub(super) fn sign_and_append<G>(
        &self,
        groups: impl FnOnce(&Locked<'_>) -> Result<G>,
    ) -> Result<Range<u64>>
    where
        G: IntoIterator<Item = Result<Vec<Draft>>>,
    {
        match &self.ledger().backend {
            Served(remote) => self.append_through_server(remote, groups),
            Writable | ReadOnly { .. } | Exported(_) | Spooled { .. } => self.append_here(groups),
        }
    }
}

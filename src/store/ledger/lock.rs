//! The lock of a ledger, and what is done each time that it is taken and let go.

use std::{
    fs::{File, TryLockError},
    io,
    path::Path,
    sync::mpsc::{self, RecvTimeoutError},
    time::Duration,
};

use ledger_schema::{Digest, merkle::TreeHead};

use super::{
    INDEX, Ledger, Locked, SignedCheckpoint,
    damage::{self, LogDamage},
    error::{LedgerError, SledError},
    index::EventIndex,
    journal::JournalOffset,
    reservations,
    seal::Seal,
};
use crate::base::{
    error::{Doing as _, Result},
    notice,
};

/// A longer wait for the lock is announced.
const SILENT_WAIT: Duration = Duration::from_secs(5);

/// Waits for the lock of the ledger in `folder`, which is held until the file is closed. The kernel frees it when
/// its holder ends, however that happens, so there is no stale lock to clean up.
pub fn lock(folder: &Path) -> Result<File> {
    let path = folder.join("lock");
    let file = File::options().append(true).create(true).open(&path).doing("open", &path)?;
    let locked = match file.try_lock() {
        Ok(()) => Ok(()),
        Err(TryLockError::Error(error)) => Err(error),
        Err(TryLockError::WouldBlock) => wait_for(&file, folder),
    };
    locked.doing("take the lock", &path).map_err(|source| LedgerError::CannotLock { source })?;
    Ok(file)
}

fn wait_for(file: &File, folder: &Path) -> io::Result<()> {
    // The sender is dropped when this function returns, which ends the thread in silence.
    let (_sender, receiver) = mpsc::channel::<()>();
    std::thread::spawn(move || {
        if receiver.recv_timeout(SILENT_WAIT) == Err(RecvTimeoutError::Timeout) {
            notice::note("waiting for another stagelog to finish with the ledger");
        }
    });
    let _announcement = reservations::announce_wait(folder);
    file.lock()
}

/// An index that was opened under an intact seal, with what that seal says of it.
struct SealedIndex {
    index: EventIndex,
    journal_end: JournalOffset,
    sled_metadata: Digest,
}

impl Ledger {
    /// Takes the lock, opens the index, runs `work`, and seals the index again before the lock is let go.
    pub(super) fn with_file_lock<T>(&self, work: impl FnOnce(&mut Locked<'_>) -> Result<T>) -> Result<T> {
        let lock = lock(self.cache())?;
        let rules = self.rules()?;
        let checkpoint = SignedCheckpoint::read(&self.folder)?;

        let seal = Seal::read(self.cache());
        let sealed = match self.open_under(seal.as_ref(), checkpoint.head) {
            Some(sealed) => sealed,
            None => {
                // A checkpoint and a journal that were rolled back together agree with each other. The seal is
                // what knows better, and the rebuild would replace it.
                if let Some(seal) = seal
                    && seal.head != checkpoint.head
                {
                    self.check_journal_holds(seal.head)?;
                }
                self.rebuild(&rules, &checkpoint, &lock)?;
                let new_seal = Seal::read(self.cache());
                self.open_under(new_seal.as_ref(), checkpoint.head)
                    .ok_or_else(|| SledError::UnreadableAfterRebuild { folder: self.cache().join(INDEX) })?
            }
        };
        checkpoint.check(&rules, &sealed.index)?;

        let mut locked = Locked::new(self, rules, sealed.index, checkpoint.head);
        locked.journal_end = sealed.journal_end;
        let result = work(&mut locked);
        // What `work` appended is durable without the seal, so its result stands.
        if let Err(error) = self.close_and_seal(locked, sealed.sled_metadata) {
            notice::warn(format_args!("{error}; the next command will rebuild the sled log"));
        }
        result
    }

    /// Opens the index, if `seal` shows that it is as stagelog left it and that it holds the log of `head`.
    fn open_under(&self, seal: Option<&Seal>, head: TreeHead) -> Option<SealedIndex> {
        let seal = seal?;
        let sled_metadata = seal.expected_metadata(self.cache(), self.journal().folder())?;
        if seal.head != head {
            return None;
        }
        let index = EventIndex::open(&self.cache().join(INDEX), sled_metadata)?;
        if index.head() != head {
            return None;
        }
        Some(SealedIndex { index, journal_end: seal.end.clone(), sled_metadata })
    }

    /// Refuses a journal that lacks events which this folder is known to have held.
    fn check_journal_holds(&self, known: TreeHead) -> Result<()> {
        let lines = self.journal().lines()?.map(|line| Ok(line?.bytes));
        if damage::head_of(lines, known.size)? != known {
            return Err(LogDamage::RolledBack { known_size: known.size }.into());
        }
        Ok(())
    }

    /// Closes the index, and leaves a seal that tells the next command whether to believe it.
    fn close_and_seal(&self, locked: Locked<'_>, old_sled_metadata: Digest) -> Result<()> {
        let changes = match locked.index.close() {
            Ok(changes) if locked.is_consistent => changes,
            // sled has failed, or a write stopped half-way. The next command starts from the journal.
            Ok(_) | Err(_) => {
                Seal::invalidate(self.cache());
                return Ok(());
            }
        };
        if !changes.sled && !changes.write_back && !locked.journal_was_cut {
            // No file has changed, so the old seal is still intact.
            return Ok(());
        }
        // If sled was not opened, its metadata was not checked. To hash it again would approve any rot in it.
        let sled_metadata = if changes.sled { None } else { Some(old_sled_metadata) };
        Seal::write(self.cache(), self.journal().folder(), locked.head, locked.journal_end, sled_metadata)
    }
}

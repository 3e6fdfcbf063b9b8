//! The lock of a ledger, and what is done each time that it is taken and let go.

use std::{
    fs::{File, TryLockError},
    io,
    path::Path,
    sync::mpsc::{self, RecvTimeoutError},
    time::Duration,
};

use ledger_schema::merkle::{Frontier, LeafHash, Nodes as _, TreeHead};
use stagelog_replay::rules::Rules;

use super::{
    INDEX, Ledger, Locked, SLED_LOG, SignedCheckpoint,
    damage::{self, LogDamage},
    error::{IndexError, LedgerError},
    index::EventIndex,
    journal::JournalOffset,
    reservations,
    seal::{Seal, SealState},
    sled_log::SledLog,
};
use crate::{
    base::{
        error::{Doing as _, Result},
        notice,
    },
    store::sorted::SortedMap,
};

/// A longer wait for the lock is announced.
const SILENT_WAIT: Duration = Duration::from_secs(5);
/// How much of the journal each command may have to fold, because the saved index lacks it. That is about ten
/// `record`s, and less than any detached body.
const MOST_UNSAVED_BYTES_AT_REST: usize = 32 << 10;
/// How much the command after a kill may have to fold.
const MOST_UNSAVED_BYTES_AT_WORK: usize = 32 << 20;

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

/// An index that is at the head of the checkpoint, and of which the journal is known to hold every event.
struct OpenedIndex {
    index: EventIndex,
    /// The seal, if nothing has happened to the ledger since it was written.
    intact_seal: Option<Seal>,
}

impl Ledger {
    /// Takes the lock, opens the index, runs `work`, and seals the ledger again before the lock is let go.
    pub(super) fn with_file_lock<T>(&self, work: impl FnOnce(&mut Locked<'_>) -> Result<T>) -> Result<T> {
        let lock = lock(self.cache())?;
        let rules = self.rules()?;
        let checkpoint = SignedCheckpoint::read(&self.folder)?;

        let OpenedIndex { index, intact_seal } = match self.open_index(&rules, &checkpoint) {
            Some(opened) => opened,
            // The rebuild reads the whole journal, and so can say what is wrong, if anything is.
            None => {
                // A checkpoint and a journal that were rolled back together agree with each other. The seal is
                // what knows better, and the rebuild would replace it.
                if let Some(seal) = Seal::read(self.cache())
                    && seal.head != checkpoint.head
                {
                    self.check_journal_holds(seal.head)?;
                }
                self.rebuild(&rules, &checkpoint, &lock)?;
                self.open_index(&rules, &checkpoint)
                    .ok_or_else(|| IndexError::UnreadableAfterRebuild { folder: self.cache().join(INDEX) })?
            }
        };

        let mut locked = Locked::new(self, rules, index, checkpoint.head);
        if self.keeps_sled_log() {
            let folder = self.folder.join(SLED_LOG);
            locked.sled_log = Some(match &intact_seal {
                Some(seal) => SledLog::sealed(self, &folder, seal),
                None => SledLog::resume(self, &folder),
            });
        }
        let result = work(&mut locked);
        // What `work` appended is durable without the seal, so its result stands.
        if let Err(error) = self.close_and_seal(locked, intact_seal) {
            SortedMap::discard(&self.cache().join(INDEX));
            notice::warn(format_args!("{error}; the next command will rebuild the index and the sled log"));
        }
        result
    }

    /// Opens the saved index and brings it up to date. Returns `None` if anything is in doubt.
    fn open_index(&self, rules: &Rules, checkpoint: &SignedCheckpoint) -> Option<OpenedIndex> {
        let kept = self.kept_index.lock().unwrap().take();
        let mut index = match kept {
            Some(index) if index.is_current() => index,
            Some(_) | None => EventIndex::open(&self.cache().join(INDEX), self.journal())?,
        };
        self.catch_up_index(&mut index, rules, checkpoint).ok()?;

        let Some(seal) = Seal::read(self.cache()) else {
            return self.with_journal_checked(index, JournalOffset::default(), 0);
        };
        let is_at_seal = seal.head == checkpoint.head;
        if !is_at_seal && (seal.head.size > index.size() || index.head_at(seal.head.size).ok()? != seal.head)
        {
            return None;
        }
        match seal.state(self).ok()? {
            SealState::Intact if is_at_seal => Some(OpenedIndex { index, intact_seal: Some(seal) }),
            SealState::Intact | SealState::OpenEndChanged => {
                let (start, first) = seal.end.start_of_segment()?;
                self.with_journal_checked(index, start, first)
            }
            SealState::Unknown => self.with_journal_checked(index, JournalOffset::default(), 0),
            SealState::SledLogTouched => None,
        }
    }

    /// Returns the index if the journal has its events from `start` on, where that with the index `first` lies. To
    /// hash the lines is many times quicker than to fold them.
    fn with_journal_checked(
        &self,
        index: EventIndex,
        start: JournalOffset,
        first: u64,
    ) -> Option<OpenedIndex> {
        let count = index.size().checked_sub(first)?;
        let mut frontier = Frontier::load(&index, first).ok()?;
        let mut last_line = None;
        for line in self.journal().lines_from(&start).ok()?.take(count as usize) {
            let line = line.ok().filter(|line| !line.is_torn())?;
            frontier.push(LeafHash::of(&line.bytes), |_, _| {});
            last_line = Some(line);
        }
        // The same lines in other segments would not be where the index looks for them.
        if frontier.head() != index.head() || index.journal_end() != Some(&last_line?.end()) {
            return None;
        }
        Some(OpenedIndex { index, intact_seal: None })
    }

    /// Refuses a journal that lacks events which this folder is known to have held.
    fn check_journal_holds(&self, known: TreeHead) -> Result<()> {
        let lines = self.journal().lines()?.map(|line| Ok(line?.bytes));
        if damage::head_of(lines, known.size)? != known {
            return Err(LogDamage::RolledBack { known_size: known.size }.into());
        }
        Ok(())
    }

    /// Brings the sled log up to date, saves the index if that is due, and leaves a seal for the next command.
    fn close_and_seal(&self, mut locked: Locked<'_>, intact_seal: Option<Seal>) -> Result<()> {
        if locked.has_failed() {
            SortedMap::discard(&self.cache().join(INDEX));
            return Ok(());
        }
        if !locked.is_consistent {
            // A write has stopped half-way. The old seal stays, and tells the next command so.
            return Ok(());
        }
        locked.index.rewind();
        if locked.index.unsaved_bytes() > MOST_UNSAVED_BYTES_AT_REST {
            locked.index.save(self.index_durability())?;
        }
        let is_as_sealed = intact_seal.is_some_and(|seal| seal.head == locked.head) && !locked.needs_new_seal;
        if !is_as_sealed {
            if let Some(sled_log) = locked.sled_log.take() {
                sled_log.catch_up(self, &locked.index)?;
            }
            Seal::write(self, locked.head, &locked.journal_end)?;
        }
        *self.kept_index.lock().unwrap() = Some(locked.index);
        Ok(())
    }
}

impl Locked<'_> {
    /// Keeps the index and the sled log from falling far behind a server or a long append, which may be killed. The
    /// checkpoint must cover all that is committed.
    ///
    /// The events are durable by then, so a failure here is not theirs. It is met again when the lock is let go.
    pub(super) fn save_during_long_hold(&mut self) {
        if self.index.unsaved_bytes() > MOST_UNSAVED_BYTES_AT_WORK {
            let _ = self.index.save(self.ledger.index_durability());
        }
        if let Some(sled_log) = &mut self.sled_log {
            let _ = sled_log.feed_meanwhile(self.head);
        }
    }
}

#[cfg(test)]
mod tests;

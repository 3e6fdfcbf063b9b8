//! The sled log: a second, compressed copy of the entries and their detached bodies, from which `repair` restores
//! the journal. No query reads it.
//!
//! To open sled costs more as it grows, so new entries wait in a file beside it until there are enough of them.
//!
//! Invariant: only a child process opens sled. sled can crash or hang on damaged files, keeps in memory all that it
//! is given, and runs the program `sync`, which waits for every disk of the host. A child has a deadline, and finds
//! no such program.
//!
//! Invariant: sled and the waiting file take only lines that hash to a checkpoint.

mod child;
mod database;
mod feed;
mod probe;
#[cfg(test)]
mod tests;
mod waiting;

use std::path::{Path, PathBuf};

use ledger_schema::merkle::TreeHead;

use self::feed::{FedEvents, Feeder};
pub use self::{
    feed::feed,
    probe::{Dump, Probe, write_dump},
};
use super::{Ledger, error::IndexError, index::EventIndex, seal::Seal};
use crate::base::error::Result;

/// How much may wait for sled when the lock is let go.
const MOST_WAITING_BYTES: u64 = 1 << 20;
/// While the lock is held, sled is fed once it lacks this many events, and a 32nd of all.
const FEWEST_EVENTS_FED_MEANWHILE: u64 = 32_768;

/// A sled log, for as long as the ledger's lock is held.
pub struct SledLog {
    ledger_folder: PathBuf,
    folder: PathBuf,
    /// How many events sled and the waiting file have between them.
    size: u64,
    /// Whether the waiting file is known to follow on from sled, and so can be added to. If not, it is replaced.
    can_append: bool,
    feeder: Option<Feeder>,
}

impl SledLog {
    /// Opens the sled log in `folder`, which is as it was sealed.
    pub(super) fn sealed(ledger: &Ledger, folder: &Path, seal: &Seal) -> Self {
        Self {
            ledger_folder: ledger.folder().to_owned(),
            folder: folder.to_owned(),
            size: seal.head.size,
            can_append: true,
            feeder: None,
        }
    }

    /// Takes up the sled log in `folder` from what sled was last fed. The folder may be absent.
    pub(super) fn resume(ledger: &Ledger, folder: &Path) -> Self {
        let fed = FedEvents::read(folder);
        Self {
            ledger_folder: ledger.folder().to_owned(),
            folder: folder.to_owned(),
            size: fed.size,
            can_append: false,
            feeder: None,
        }
    }

    /// Starts to feed sled up to `head` if it lacks much, and does not wait for that.
    pub(super) fn feed_meanwhile(&mut self, head: TreeHead) -> Result<()> {
        let fed_size = self.feeder.as_ref().map_or(self.size, |feeder| feeder.size);
        let lacks_much =
            head.size.saturating_sub(fed_size) >= FEWEST_EVENTS_FED_MEANWHILE.max(head.size / 32);
        if lacks_much && self.feeder.as_mut().is_none_or(Feeder::has_succeeded) {
            self.feeder = Some(Feeder::start(&self.ledger_folder, &self.folder, head)?);
        }
        Ok(())
    }

    /// Copies all events of `index` that are not here yet. A checkpoint must cover them.
    pub(super) fn catch_up(mut self, ledger: &Ledger, index: &EventIndex) -> Result<()> {
        let head = index.head();
        self.await_feeder()?;
        let waiting_bytes = if self.can_append { waiting::length(&self.folder) } else { 0 };
        let mut records = Vec::new();
        for position in self.size..head.size {
            for record in database::records_of(position, index.line(position)?, ledger.objects())? {
                waiting::encode(&record, &mut records);
            }
            if waiting_bytes + records.len() as u64 > MOST_WAITING_BYTES {
                self.feeder = Some(Feeder::start(&self.ledger_folder, &self.folder, head)?);
                self.await_feeder()?;
                return waiting::replace(&self.folder, &[]);
            }
        }
        if self.can_append {
            waiting::append(&self.folder, &records)
        } else {
            waiting::replace(&self.folder, &records)
        }
    }

    fn await_feeder(&mut self) -> Result<()> {
        let Some(feeder) = self.feeder.take() else { return Ok(()) };
        if !feeder.wait() {
            return Err(IndexError::SledLogNotFed { folder: self.folder.clone() }.into());
        }
        let fed = FedEvents::read(&self.folder);
        self.size = fed.size;
        self.can_append = false;
        Ok(())
    }
}

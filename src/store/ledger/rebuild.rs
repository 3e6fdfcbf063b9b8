//! Makes a new index and a new sled log from the journal.

use std::{
    fs::{self, File},
    path::Path,
};

use stagelog_replay::rules::Rules;

use super::{INDEX, Ledger, SLED_LOG, SignedCheckpoint, index::EventIndex, seal::Seal, sled_log::SledLog};
use crate::{
    base::{
        error::{Doing as _, Result},
        notice,
        os::{files, files::Durability},
    },
    store::sorted::SortedMap,
};

/// A rebuild of more events than this is announced.
const QUICK_REBUILD_EVENTS: u64 = 16_384;

impl Ledger {
    /// Replaces the index and the sled log by new ones, and seals them. The caller holds the lock.
    pub fn rebuild(&self, rules: &Rules, checkpoint: &SignedCheckpoint, _lock: &File) -> Result<()> {
        let head = checkpoint.head;
        // A saved index says that the sled log is this folder's own, so it is the first to go and the last to come.
        let index_folder = self.cache().join(INDEX);
        SortedMap::discard(&index_folder);

        let new_folder = self.cache().join("log.new");
        let mut sled_log = None;
        if self.keeps_sled_log() {
            files::if_present(fs::remove_dir_all(&new_folder)).doing("remove", &new_folder)?;
            sled_log.insert(SledLog::resume(self, &new_folder)).feed_meanwhile(head)?;
        }
        let mut index = self.index_into(&index_folder, rules, checkpoint)?;

        // The old sled log goes only after the journal has proved whole. Until then it may be the only good copy.
        if let Some(sled_log) = sled_log {
            sled_log.catch_up(self, &index)?;
        }
        let folder = self.cache().join(SLED_LOG);
        files::if_present(fs::remove_dir_all(&folder)).doing("replace", &folder)?;
        if self.keeps_sled_log() {
            fs::rename(&new_folder, &folder).doing("replace", &folder)?;
        }

        index.save(self.index_durability())?;
        Seal::write(self, head, index.journal_end().expect("no event is spooled"))
    }

    /// An index in a temporary folder need not outlast a power cut.
    pub(super) fn index_durability(&self) -> Durability {
        if self.is_writable() { Durability::Synced } else { Durability::Cached }
    }

    /// Folds the events that `checkpoint` covers into a new index for `folder`, and checks them against it.
    pub(super) fn index_into(
        &self,
        folder: &Path,
        rules: &Rules,
        checkpoint: &SignedCheckpoint,
    ) -> Result<EventIndex> {
        if checkpoint.head.size > QUICK_REBUILD_EVENTS {
            notice::note(format_args!("indexing {} events from the journal", checkpoint.head.size));
        }
        let mut index = EventIndex::new(folder, self.journal());
        self.catch_up_index(&mut index, rules, checkpoint)?;
        Ok(index)
    }
}

//! The seal: a note of how the journal and the sled log looked when stagelog last let go of them.
//!
//! While it is intact, the journal need not be read to know that the index is of it. The seal is a cache, and guards
//! against accidents. No signature depends on it.

use std::path::Path;

use ledger_schema::{Digest, Hasher, merkle::TreeHead};
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use super::{Ledger, SLED_LOG, journal::JournalOffset};
use crate::{
    base::{
        error::Result,
        os::files::{Durability, Stamp},
    },
    store::checksummed,
};

const FILE: &str = "seal";

/// Each digest is of the names, inodes, sizes and times of some files. A seal of an earlier release has only the
/// first, and is read for its head.
#[derive(Serialize, Deserialize)]
pub struct Seal {
    /// The head of the log.
    pub head: TreeHead,
    /// Where its events end in the journal.
    pub(super) end: JournalOffset,
    #[serde(rename = "files")]
    journal: Digest,
    /// This covers the segments of the journal before that of `end`.
    full_segments: Option<Digest>,
    /// This is absent if the sled log was not kept.
    sled_log: Option<Digest>,
}

/// What has happened to a ledger's files since they were sealed.
#[derive(Debug, PartialEq)]
pub(super) enum SealState {
    Intact,
    /// The journal has changed only where an append would change it. A writer may have been killed.
    OpenEndChanged,
    /// Nothing is known of the journal.
    Unknown,
    /// Something other than stagelog has been at the sled log.
    SledLogTouched,
}

impl Seal {
    /// Reads the seal in `cache`. Returns `None` if it is missing or garbled.
    pub fn read(cache: &Path) -> Option<Self> {
        checksummed::read(&cache.join(FILE))
    }

    /// Seals the files as they are.
    ///
    /// The seal is not synced, because no event depends on it. A lost one costs a reading of the journal, and this
    /// folder's memory of its newest head, by which it would notice a rollback.
    pub(super) fn write(ledger: &Ledger, head: TreeHead, end: &JournalOffset) -> Result<()> {
        let stamps = ledger.journal().stamps(end)?;
        let sled_log = if ledger.keeps_sled_log() { Some(sled_log_stamps(ledger)) } else { None };
        let seal =
            Self { head, end: end.clone(), journal: stamps.all, full_segments: Some(stamps.full), sled_log };
        checksummed::write(&ledger.cache().join(FILE), &seal, Durability::Cached)
    }

    pub(super) fn state(&self, ledger: &Ledger) -> Result<SealState> {
        let stamps = ledger.journal().stamps(&self.end)?;
        if self.full_segments != Some(stamps.full) || (ledger.keeps_sled_log() && self.sled_log.is_none()) {
            return Ok(SealState::Unknown);
        }
        // A writer that was killed may have been at the sled log too, so its stamps then say nothing.
        if self.journal != stamps.all {
            return Ok(SealState::OpenEndChanged);
        }
        if ledger.keeps_sled_log() && self.sled_log != Some(sled_log_stamps(ledger)) {
            return Ok(SealState::SledLogTouched);
        }
        Ok(SealState::Intact)
    }
}

/// This looks no deeper than the folder's own entries, because sled has some eighty files. `verify` reads those.
fn sled_log_stamps(ledger: &Ledger) -> Digest {
    let mut hasher = Hasher::default();
    let entries = WalkDir::new(ledger.folder().join(SLED_LOG)).min_depth(1).max_depth(1).sort_by_file_name();
    for entry in entries.into_iter().flatten() {
        hasher.update(entry.file_name().as_encoded_bytes());
        if let Ok(metadata) = entry.metadata() {
            hasher.update(&Stamp::of(&metadata).to_bytes());
        }
    }
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::store::ledger::{
        damage::LogDamage,
        testing::{self, TestLedger},
    };

    #[test]
    fn it_tells_an_interrupted_append_from_a_touched_sled_log() {
        let test = TestLedger::with_events(2);
        let state = || Seal::read(test.ledger.cache()).unwrap().state(&test.ledger).unwrap();
        assert_eq!(state(), SealState::Intact);
        fs::write(test.ledger.folder().join("log/stray"), "").unwrap();
        assert_eq!(state(), SealState::SledLogTouched);
        test.add_to_journal("{");
        assert_eq!(state(), SealState::OpenEndChanged);
    }

    #[test]
    fn it_stops_a_rollback_of_journal_and_checkpoint_together() {
        let test = TestLedger::with_events(2);
        let old_lines = test.lines();
        test.append(testing::drafts(1));
        test.rewrite_and_sign(&old_lines);

        let error = test.ledger.locked(|_| Ok(())).unwrap_err();
        assert!(matches!(error.fact(), Some(LogDamage::RolledBack { known_size: 3 })));
    }
}

//! The seal: a note of how the journal and the index looked when stagelog last closed them.
//!
//! sled can panic, hang or lose events in silence when its files are damaged. So the index is opened only under an
//! intact seal. After a crash, a copy or an edit, it is rebuilt from the journal instead. The seal is a cache, and
//! guards against accidents. No signature depends on it.

use std::path::Path;

use ledger_schema::{Digest, Hasher, merkle::TreeHead};
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use super::{INDEX, database, journal::JournalOffset};
use crate::base::{
    error::Result,
    os::{
        files,
        files::{Durability, Stamp},
    },
};

const FILE: &str = "seal";
const LONGEST_FILE_BYTES: u64 = 1 << 16;
/// This number must rise whenever the keys of the index, or the version of sled, change. That breaks every seal.
const LAYOUT: u32 = 3;

/// The file holds this as a line of JSON, and then the SHA-256 of that line.
#[derive(Serialize, Deserialize)]
pub struct Seal {
    /// The head of the events that the index holds.
    pub head: TreeHead,
    /// Where those events end in the journal.
    pub(super) end: JournalOffset,
    /// A digest of the name, inode, size and times of every file of the index and the journal.
    #[serde(rename = "files")]
    stamps: Digest,
    /// The digest of sled's metadata, which is checked before sled is opened. An invalidated seal has none.
    #[serde(default)]
    metadata: Option<Digest>,
}

impl Seal {
    /// Reads the seal in `cache`. Returns `None` if it is missing or garbled.
    pub fn read(cache: &Path) -> Option<Self> {
        let file = files::open_regular(&cache.join(FILE)).ok()?;
        let bytes = files::read_up_to(file, LONGEST_FILE_BYTES).ok()?;
        let (json, checksum) = str::from_utf8(&bytes).ok()?.trim_end().split_once('\n')?;
        if checksum.parse() != Ok(Digest::of(json)) {
            return None;
        }
        serde_json::from_str(json).ok()
    }

    /// Seals the files as they are. `metadata` is that of the last seal, if sled has not been open since.
    pub(super) fn write(
        cache: &Path,
        journal: &Path,
        head: TreeHead,
        end: JournalOffset,
        metadata: Option<Digest>,
    ) -> Result<()> {
        let metadata = metadata.or_else(|| database::metadata(&cache.join(INDEX)));
        Self { head, end, stamps: fingerprint(cache, journal), metadata }.save(cache)
    }

    /// Has the next command rebuild the index. The head stays, so that a rollback is still noticed.
    pub(super) fn invalidate(cache: &Path) {
        if let Some(seal) = Self::read(cache) {
            // The command has an error of its own to report already.
            let _ = Self { metadata: None, ..seal }.save(cache);
        }
    }

    /// The file is not synced, because no event depends on it. A lost seal costs a rebuild of the index, and this
    /// folder's memory of its newest head, by which it would notice a rollback.
    fn save(&self, cache: &Path) -> Result<()> {
        let json = serde_json::to_string(self).expect("a seal is JSON");
        let text = format!("{json}\n{}\n", Digest::of(&json));
        files::replace(&cache.join(FILE), text.as_bytes(), Durability::Cached)
    }

    /// Returns the expected digest of sled's metadata, or `None` if this seal was invalidated or any file of the
    /// index or the journal has changed since it was written.
    pub(super) fn expected_metadata(&self, cache: &Path, journal: &Path) -> Option<Digest> {
        let metadata = self.metadata?;
        if self.stamps == fingerprint(cache, journal) { Some(metadata) } else { None }
    }
}

fn fingerprint(cache: &Path, journal: &Path) -> Digest {
    let mut hasher = Hasher::default();
    hasher.update(format!("{LAYOUT} {}", stagelog_replay::history::STATE_VERSION).as_bytes());
    for folder in [&cache.join(INDEX), journal] {
        for entry in WalkDir::new(folder).sort_by_file_name().into_iter().flatten() {
            let stamp = match entry.metadata() {
                Ok(metadata) if !metadata.is_dir() => Some(Stamp::of(&metadata)),
                Ok(_) | Err(_) => None,
            };
            hasher.update(format!("{:?} {stamp:?}", entry.file_name()).as_bytes());
        }
    }
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use std::{fs, path::PathBuf};

    use ledger_schema::merkle::LeafHash;

    use super::*;
    use crate::store::ledger::{
        Filter, Ledger,
        damage::LogDamage,
        testing::{self, TestLedger},
    };

    fn listed(ledger: &Ledger) -> Result<Vec<LeafHash>> {
        let mut leaves = Vec::new();
        ledger.find(&Filter { kind: Some("x.counted"), ..Filter::default() }, |page| {
            leaves.extend(page.iter().map(|logged| logged.entry().leaf()));
        })?;
        Ok(leaves)
    }

    fn files_with_bytes(folder: &Path) -> Vec<PathBuf> {
        let entries = WalkDir::new(folder).sort_by_file_name().into_iter().flatten();
        let files = entries.filter(|file| file.metadata().is_ok_and(|file| file.is_file() && file.len() > 0));
        files.map(|file| file.into_path()).collect()
    }

    /// No test of the command can do this: each write changes a file's stamp.
    #[test]
    fn bytes_that_rot_in_silence_give_an_error_or_the_right_answer_and_then_the_right_one() {
        let test = TestLedger::with_events(601);
        let cache = test.ledger.cache();
        let expected = listed(&test.ledger).unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        let mut refusals = 0;
        for _ in 0..30 {
            let path = random.choice(files_with_bytes(&cache.join(INDEX))).unwrap();
            let mut bytes = fs::read(&path).unwrap();
            let at = random.usize(..bytes.len());
            bytes[at] ^= 1 << random.u8(..8);
            fs::write(&path, bytes).unwrap();
            let stamps = fingerprint(cache, &cache.join("journal"));
            Seal { stamps, ..Seal::read(cache).unwrap() }.save(cache).unwrap();

            let mut answer = listed(&test.ledger);
            if answer.is_err() {
                refusals += 1;
                answer = listed(&test.ledger);
            }
            assert!(answer.unwrap() == expected, "byte {at} of {}", path.display());
        }
        assert!(refusals > 0, "no damage was met");
    }

    #[test]
    fn even_an_invalidated_seal_stops_a_rollback_of_journal_and_checkpoint_together() {
        let test = TestLedger::with_events(2);
        let old_lines = test.lines();
        test.append(testing::drafts(1));
        Seal::invalidate(test.ledger.cache());
        test.rewrite_and_sign(&old_lines);

        let error = test.ledger.locked(|_| Ok(())).unwrap_err();
        assert!(matches!(error.fact(), Some(LogDamage::RolledBack { known_size: 3 })));
    }
}

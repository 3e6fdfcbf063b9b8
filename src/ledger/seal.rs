//! The seal: a note of how the journal and sled looked when stagelog last closed them.
//!
//! sled can panic, hang or lose events in silence when its files are damaged. So it is opened only
//! under an intact seal. After a crash, a copy or an edit, it is rebuilt from the journal instead.
//! The seal is a cache, and guards against accidents. `verify` does not rely on it.

use std::{fs, path::Path};

use ledger_schema::{Digest, Hasher, merkle::TreeHead};
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use super::journal::Offset;
use crate::{
    error::Result,
    os::files::{self, Durability, Stamp},
};

/// Rises whenever the keys in sled, or the version of sled, change.
const LAYOUT: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Seal {
    /// What sled holds.
    pub head: TreeHead,
    /// Where those events end in the journal.
    pub end: Offset,
    files: Digest,
}

impl Seal {
    /// The seal in `cache`, unless it is missing or garbled.
    pub fn read(cache: &Path) -> Option<Self> {
        let text = fs::read_to_string(cache.join("seal")).ok()?;
        let (json, checksum) = text.trim_end().split_once('\n')?;
        (checksum.parse() == Ok(Digest::of(json))).then(|| serde_json::from_str(json).ok())?
    }

    pub fn write(cache: &Path, journal: &Path, head: TreeHead, end: Offset) -> Result<()> {
        let json = serde_json::to_string(&Self { head, end, files: fingerprint(cache, journal) })
            .expect("a seal is JSON");
        files::replace(
            &cache.join("seal"),
            format!("{json}\n{}\n", Digest::of(&json)).as_bytes(),
            Durability::Cached,
        )
    }

    pub fn is_intact(&self, cache: &Path, journal: &Path) -> bool {
        self.files == fingerprint(cache, journal)
    }
}

fn fingerprint(cache: &Path, journal: &Path) -> Digest {
    let mut hasher = Hasher::default();
    hasher.update(format!("{LAYOUT} {}", stagelog_replay::history::STATE_VERSION).as_bytes());
    for folder in [&cache.join("log"), journal] {
        for entry in WalkDir::new(folder).sort_by_file_name().into_iter().flatten() {
            let stamp = entry.metadata().ok().filter(|metadata| !metadata.is_dir()).as_ref().map(Stamp::of);
            hasher.update(format!("{:?} {stamp:?}", entry.file_name()).as_bytes());
        }
    }
    hasher.finish()
}

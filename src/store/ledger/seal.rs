//! The seal: a note of how the journal and sled looked when stagelog last closed them.
//!
//! sled can panic, hang or lose events in silence when its files are damaged. So it is opened only
//! under an intact seal. After a crash, a copy or an edit, it is rebuilt from the journal instead.
//! The seal is a cache, and guards against accidents. `verify` does not rely on it.

use std::path::Path;

use ledger_schema::{Digest, Hasher, merkle::TreeHead};
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use super::{database, journal::Offset};
use crate::base::{
    error::Result,
    os::{
        files,
        files::{Durability, Stamp},
    },
};

/// Rises whenever the keys in sled, or the version of sled, change.
const LAYOUT: u32 = 3;

#[derive(Serialize, Deserialize)]
pub struct Seal {
    /// What sled holds.
    pub head: TreeHead,
    /// Where those events end in the journal.
    pub end: Offset,
    #[serde(rename = "files")]
    stamps: Digest,
    /// Of sled's own, which is checked before it is opened.
    #[serde(default)]
    metadata: Option<Digest>,
}

impl Seal {
    /// The seal in `cache`, unless it is missing or garbled.
    pub fn read(cache: &Path) -> Option<Self> {
        let text = files::read_up_to(files::open_regular(&cache.join("seal")).ok()?, 1 << 16).ok()?;
        let text = str::from_utf8(&text).ok()?;
        let (json, checksum) = text.trim_end().split_once('\n')?;
        (checksum.parse() == Ok(Digest::of(json))).then(|| serde_json::from_str(json).ok())?
    }

    /// `metadata` is that of the last seal, if sled has not been open since.
    pub fn write(
        cache: &Path,
        journal: &Path,
        head: TreeHead,
        end: Offset,
        metadata: Option<Digest>,
    ) -> Result<()> {
        let metadata = metadata.or_else(|| database::metadata(&cache.join("log")));
        Self { head, end, stamps: fingerprint(cache, journal), metadata }.save(cache)
    }

    /// Has the next command rebuild sled. What the folder is known to have held stays known.
    pub fn spoil(cache: &Path) {
        Self::read(cache).map(|seal| Self { metadata: None, ..seal }.save(cache));
    }

    fn save(&self, cache: &Path) -> Result<()> {
        let json = serde_json::to_string(self).expect("a seal is JSON");
        files::replace(
            &cache.join("seal"),
            format!("{json}\n{}\n", Digest::of(&json)).as_bytes(),
            Durability::Cached,
        )
    }

    /// What sled's metadata must be, if no file has been touched.
    pub fn intact(&self, cache: &Path, journal: &Path) -> Option<Digest> {
        self.metadata.filter(|_| self.stamps == fingerprint(cache, journal))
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

#[cfg(test)]
mod tests {
    use std::fs;

    use ledger_schema::{Draft, body::Role};

    use super::*;
    use crate::store::{
        keys,
        ledger::{Filter, Ledger, Writer},
    };

    /// No test of the command can do this: each write changes a file's stamp.
    #[test]
    fn bytes_that_rot_in_silence_give_an_error_or_the_right_answer_and_then_the_right_one() {
        let folder = tempfile::tempdir().unwrap();
        let (cache, key) = (folder.path().join("ledger"), folder.path().join("key"));
        Ledger::create(&cache, &key, None).unwrap();
        let ledger = Ledger::open(&cache).unwrap();
        let drafts = (0..600).map(|number| Draft::asserted("x.counted", &number.to_string()).unwrap());
        Writer::new(&ledger, keys::require(&key).unwrap(), Vec::new(), Role::ALL)
            .unwrap()
            .append(drafts.collect())
            .unwrap();
        let listed = || {
            let mut lines = Vec::new();
            let keep = |page: Vec<stagelog_replay::Logged>| {
                lines.extend(page.iter().map(|logged| logged.entry().leaf()))
            };
            ledger.find(&Filter { kind: Some("x.counted"), ..Filter::default() }, keep).map(|()| lines)
        };

        let (expected, mut random, mut refusals) = (listed().unwrap(), fastrand::Rng::with_seed(1), 0);
        for _ in 0..30 {
            let files = WalkDir::new(cache.join("log")).sort_by_file_name().into_iter().flatten();
            let files: Vec<_> = files
                .filter(|file| file.metadata().is_ok_and(|file| file.is_file() && file.len() > 0))
                .collect();
            let path = random.choice(&files).unwrap().path();
            let mut bytes = fs::read(path).unwrap();
            let at = random.usize(..bytes.len());
            bytes[at] ^= 1 << random.u8(..8);
            fs::write(path, bytes).unwrap();
            Seal { stamps: fingerprint(&cache, &cache.join("journal")), ..Seal::read(&cache).unwrap() }
                .save(&cache)
                .unwrap();

            let answer = listed().inspect_err(|_| refusals += 1).or_else(|_| listed());
            assert!(answer.unwrap() == expected, "byte {at} of {}", path.display());
        }
        assert!(refusals > 0, "no damage was met");
    }
}

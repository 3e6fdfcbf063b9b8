//! The write-back cache of the index: the writes that sled has yet to get, and a copy of the state that most
//! commands read. It is kept in the file `front`, in sled's folder.
//!
//! To open, sled rewrites a table of all its leaves, and has the system sync every disk. With this one small file,
//! a `record` or a `status` does without sled, however long the log is.
//!
//! Invariant: the file and its sled folder hold the whole index between them. Both can be rebuilt from the journal.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use ledger_schema::{
    Digest,
    merkle::{Frontier, NodeHash},
};
use prost::Message as _;

use crate::base::{
    error::Result,
    os::{files, files::Durability},
};

const FILE: &str = "front";
const LONGEST_FILE_BYTES: u64 = 64 << 20;
/// The first byte of every key of the folded state. The second byte names the key's table.
pub const STATE: u8 = b's';
/// A table of the state with more keys or bytes than this is left to sled.
const MOST_TABLE_KEYS: usize = 512;
const MOST_TABLE_BYTES: usize = 1 << 20;

/// What the cache knows of one key.
#[derive(Clone, Debug, PartialEq)]
pub enum CachedValue {
    /// sled has this same value.
    Saved(Vec<u8>),
    /// This value replaces sled's.
    Set(Vec<u8>),
    /// This value counts only if sled has none.
    SetFirst(Vec<u8>),
    /// sled's value, if it has one, is to be removed.
    Removed,
}

impl CachedValue {
    pub fn bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Saved(bytes) | Self::Set(bytes) | Self::SetFirst(bytes) => Some(bytes),
            Self::Removed => None,
        }
    }

    pub fn length(&self) -> usize {
        self.bytes().map_or(0, <[u8]>::len)
    }
}

#[derive(Default)]
pub struct WriteBackCache {
    /// The Merkle frontier of all events in this cache and in sled.
    pub frontier: Frontier,
    pub values: BTreeMap<Vec<u8>, CachedValue>,
    /// The tables of the state of which sled has keys that are not here.
    large_tables: BTreeSet<u8>,
    /// Roughly how much sled has yet to get.
    pub unsaved_bytes: usize,
}

#[derive(Default)]
struct StateTableSize {
    keys: usize,
    bytes: usize,
}

impl WriteBackCache {
    /// Returns whether all keys that start with `prefix` are here, so that sled need not be asked.
    pub fn has_all(&self, prefix: &[u8]) -> bool {
        matches!(prefix, [STATE, table, ..] if !self.large_tables.contains(table))
    }

    /// Adds the writes of some events, after which the log has `frontier`.
    pub fn extend(&mut self, writes: BTreeMap<Vec<u8>, CachedValue>, frontier: Frontier) {
        for (key, value) in writes {
            self.unsaved_bytes += key.len() + value.length();
            self.values.insert(key, value);
        }
        self.frontier = frontier;
    }

    /// Takes out the writes that sled has yet to get. Only a copy of the small tables of the state stays.
    pub fn drain(&mut self) -> Vec<(Vec<u8>, CachedValue)> {
        self.note_large_tables();
        let mut unsaved = Vec::with_capacity(self.values.len());
        for (key, value) in std::mem::take(&mut self.values) {
            if self.has_all(&key)
                && let Some(bytes) = value.bytes()
            {
                self.values.insert(key.clone(), CachedValue::Saved(bytes.to_vec()));
            }
            if !matches!(value, CachedValue::Saved(_)) {
                unsaved.push((key, value));
            }
        }
        self.unsaved_bytes = 0;
        unsaved
    }

    /// Marks the tables that have outgrown this cache. A mark stays until the index is rebuilt.
    fn note_large_tables(&mut self) {
        let mut sizes = BTreeMap::<u8, StateTableSize>::new();
        for (key, value) in self.values.range(vec![STATE]..vec![STATE + 1]) {
            let Some(bytes) = value.bytes() else { continue };
            let size = sizes.entry(key[1]).or_default();
            size.keys += 1;
            size.bytes += bytes.len();
        }
        for (table, size) in sizes {
            if size.keys > MOST_TABLE_KEYS || size.bytes > MOST_TABLE_BYTES {
                self.large_tables.insert(table);
            }
        }
    }

    /// Reads the cache in a sled folder. Returns `None` if it is missing or garbled.
    pub fn read(folder: &Path) -> Option<Self> {
        let file = files::open_regular(&folder.join(FILE)).ok()?;
        let bytes = files::read_up_to(file, LONGEST_FILE_BYTES).ok()?;
        let (encoded, checksum) = bytes.split_last_chunk()?;
        if Digest::of(encoded).as_bytes() != checksum {
            return None;
        }
        let stored = WriteBackFile::decode(encoded).ok()?;
        let (peaks, _) = stored.peaks.as_chunks();
        let peaks = peaks.iter().copied().map(NodeHash::from).collect();
        Some(Self {
            frontier: Frontier::from_peaks(stored.size, peaks)?,
            values: stored.records.into_iter().map(WriteBackRecord::into_pair).collect::<Option<_>>()?,
            large_tables: stored.large_tables.into_iter().collect(),
            unsaved_bytes: stored.unsaved_bytes as usize,
        })
    }

    /// Replaces the file in one step. It is not synced: after a power cut, its checksum or the seal shows a loss.
    pub fn write(self, folder: &Path) -> Result<()> {
        let stored = WriteBackFile {
            size: self.frontier.size(),
            peaks: self.frontier.peaks().iter().flat_map(NodeHash::as_bytes).copied().collect(),
            large_tables: self.large_tables.into_iter().collect(),
            unsaved_bytes: self.unsaved_bytes as u64,
            records: self.values.into_iter().map(|(key, value)| WriteBackRecord::new(key, value)).collect(),
        };
        let mut bytes = stored.encode_to_vec();
        let checksum = Digest::of(&bytes);
        bytes.extend(checksum.as_bytes());
        files::replace(&folder.join(FILE), &bytes, Durability::Cached)
    }
}

/// The file is this protobuf message, followed by its SHA-256.
#[derive(prost::Message)]
struct WriteBackFile {
    #[prost(uint64, tag = "1")]
    size: u64,
    #[prost(bytes, tag = "2")]
    peaks: Vec<u8>,
    #[prost(bytes, tag = "3")]
    large_tables: Vec<u8>,
    #[prost(uint64, tag = "4")]
    unsaved_bytes: u64,
    #[prost(message, repeated, tag = "5")]
    records: Vec<WriteBackRecord>,
}

#[derive(prost::Message)]
struct WriteBackRecord {
    #[prost(bytes, tag = "1")]
    key: Vec<u8>,
    /// Which variant of [`CachedValue`] this is.
    #[prost(uint32, tag = "2")]
    variant: u32,
    #[prost(bytes, tag = "3")]
    bytes: Vec<u8>,
}

impl WriteBackRecord {
    fn new(key: Vec<u8>, value: CachedValue) -> Self {
        match value {
            CachedValue::Saved(bytes) => Self { key, variant: 0, bytes },
            CachedValue::Set(bytes) => Self { key, variant: 1, bytes },
            CachedValue::SetFirst(bytes) => Self { key, variant: 2, bytes },
            CachedValue::Removed => Self { key, variant: 3, bytes: Vec::new() },
        }
    }

    fn into_pair(self) -> Option<(Vec<u8>, CachedValue)> {
        let value = match self.variant {
            0 => CachedValue::Saved(self.bytes),
            1 => CachedValue::Set(self.bytes),
            2 => CachedValue::SetFirst(self.bytes),
            3 => CachedValue::Removed,
            _ => return None,
        };
        Some((self.key, value))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn cache() -> WriteBackCache {
        let writes = [
            (b"e0".to_vec(), CachedValue::Set(b"line".to_vec())),
            (b"sAkept".to_vec(), CachedValue::SetFirst(b"state".to_vec())),
            (b"sAgone".to_vec(), CachedValue::Removed),
        ];
        let mut cache = WriteBackCache::default();
        cache.extend(writes.into(), Frontier::default());
        cache
    }

    #[test]
    fn sled_gets_each_write_once_and_only_the_state_stays() {
        let mut cache = cache();
        assert_eq!(cache.drain().len(), 3);
        assert_eq!(cache.values, [(b"sAkept".to_vec(), CachedValue::Saved(b"state".to_vec()))].into());
        assert!(cache.drain().is_empty());
    }

    #[test]
    fn the_file_is_read_back_unless_a_bit_has_changed() {
        let folder = tempfile::tempdir().unwrap();
        cache().write(folder.path()).unwrap();
        assert_eq!(WriteBackCache::read(folder.path()).unwrap().values, cache().values);

        let mut bytes = fs::read(folder.path().join(FILE)).unwrap();
        bytes[8] ^= 1;
        fs::write(folder.path().join(FILE), bytes).unwrap();
        assert!(WriteBackCache::read(folder.path()).is_none());
    }
}

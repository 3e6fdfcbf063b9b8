//! The front of the sled log: the writes that sled has yet to get, and a copy of the state that most commands read.
//!
//! To open, sled rewrites a table of all its leaves, and has the system sync every disk. The front is one small file,
//! with which a `record` or a `status` does without it, however long the log.
//!
//! Invariant: a front and its sled folder hold the whole log between them. It is a cache, like that folder.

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
/// The first byte of the keys of the state. Their second names their table.
pub const STATE: u8 = b's';
/// A table with more is left to sled.
const MOST_TABLE_KEYS: usize = 512;
const MOST_TABLE_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq)]
pub enum Slot {
    /// As in sled.
    Saved(Vec<u8>),
    Set(Vec<u8>),
    /// Set, unless sled has a value.
    SetFirst(Vec<u8>),
    Removed,
}

impl Slot {
    pub fn value(&self) -> Option<&[u8]> {
        match self {
            Self::Saved(value) | Self::Set(value) | Self::SetFirst(value) => Some(value),
            Self::Removed => None,
        }
    }
}

#[derive(Default)]
pub struct Front {
    pub frontier: Frontier,
    pub slots: BTreeMap<Vec<u8>, Slot>,
    /// The tables of which sled has keys that are not here.
    large_tables: BTreeSet<u8>,
    /// Roughly how much sled has yet to get.
    pub unsaved_bytes: usize,
}

impl Front {
    /// Whether all keys that start with `prefix` are here.
    pub fn has_all(&self, prefix: &[u8]) -> bool {
        matches!(prefix, [STATE, table, ..] if !self.large_tables.contains(table))
    }

    pub fn extend(&mut self, writes: BTreeMap<Vec<u8>, Slot>, frontier: Frontier) {
        for (key, slot) in writes {
            self.unsaved_bytes += key.len() + slot.value().map_or(0, <[u8]>::len);
            self.slots.insert(key, slot);
        }
        self.frontier = frontier;
    }

    /// Takes out what sled has yet to get. Of that, only the small tables stay.
    pub fn drain(&mut self) -> Vec<(Vec<u8>, Slot)> {
        let mut tables = BTreeMap::<u8, (usize, usize)>::new();
        for (key, value) in self
            .slots
            .range(vec![STATE]..vec![STATE + 1])
            .filter_map(|(key, slot)| Some((key, slot.value()?)))
        {
            let (keys, bytes) = tables.entry(key[1]).or_default();
            (*keys, *bytes) = (*keys + 1, *bytes + value.len());
        }
        tables.retain(|_, &mut (keys, bytes)| keys > MOST_TABLE_KEYS || bytes > MOST_TABLE_BYTES);
        self.large_tables.extend(tables.into_keys());

        let mut unsaved = Vec::from_iter(std::mem::take(&mut self.slots));
        let kept = unsaved.iter().filter(|(key, _)| self.has_all(key));
        self.slots =
            kept.filter_map(|(key, slot)| Some((key.clone(), Slot::Saved(slot.value()?.to_vec())))).collect();
        unsaved.retain(|(_, slot)| !matches!(slot, Slot::Saved(_)));
        self.unsaved_bytes = 0;
        unsaved
    }

    /// The front in a sled folder, unless it is missing or garbled.
    pub fn read(folder: &Path) -> Option<Self> {
        let bytes = files::read_up_to(files::open_regular(&folder.join(FILE)).ok()?, 64 << 20).ok()?;
        let (encoded, _) =
            bytes.split_last_chunk().filter(|(encoded, sum)| Digest::of(encoded).as_bytes() == *sum)?;
        let Stored { size, peaks, large_tables, unsaved_bytes, slots } = Stored::decode(encoded).ok()?;
        let slot = |StoredSlot { key, sort, value }| {
            Some((
                key,
                [Slot::Saved, Slot::Set, Slot::SetFirst, |_| Slot::Removed].get(sort as usize)?(value),
            ))
        };
        Some(Self {
            frontier: Frontier::from_peaks(
                size,
                peaks.as_chunks().0.iter().copied().map(NodeHash::from).collect(),
            )?,
            slots: slots.into_iter().map(slot).collect::<Option<_>>()?,
            large_tables: large_tables.into_iter().collect(),
            unsaved_bytes: unsaved_bytes as usize,
        })
    }

    pub fn write(self, folder: &Path) -> Result<()> {
        let slot = |(key, slot)| match slot {
            Slot::Saved(value) => StoredSlot { key, sort: 0, value },
            Slot::Set(value) => StoredSlot { key, sort: 1, value },
            Slot::SetFirst(value) => StoredSlot { key, sort: 2, value },
            Slot::Removed => StoredSlot { key, sort: 3, value: Vec::new() },
        };
        let stored = Stored {
            size: self.frontier.size(),
            peaks: self.frontier.peaks().iter().flat_map(NodeHash::as_bytes).copied().collect(),
            large_tables: self.large_tables.into_iter().collect(),
            unsaved_bytes: self.unsaved_bytes as u64,
            slots: self.slots.into_iter().map(slot).collect(),
        };
        let mut bytes = stored.encode_to_vec();
        bytes.extend(*Digest::of(&bytes).as_bytes());
        files::replace(&folder.join(FILE), &bytes, Durability::Cached)
    }
}

#[derive(prost::Message)]
struct Stored {
    #[prost(uint64, tag = "1")]
    size: u64,
    #[prost(bytes, tag = "2")]
    peaks: Vec<u8>,
    #[prost(bytes, tag = "3")]
    large_tables: Vec<u8>,
    #[prost(uint64, tag = "4")]
    unsaved_bytes: u64,
    #[prost(message, repeated, tag = "5")]
    slots: Vec<StoredSlot>,
}

#[derive(prost::Message)]
struct StoredSlot {
    #[prost(bytes, tag = "1")]
    key: Vec<u8>,
    #[prost(uint32, tag = "2")]
    sort: u32,
    #[prost(bytes, tag = "3")]
    value: Vec<u8>,
}

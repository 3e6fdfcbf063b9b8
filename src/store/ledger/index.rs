//! The index, which users know as the sled log: entries by number, Merkle nodes, search terms and folded state.
//!
//! | Key | Value |
//! |---|---|
//! | `e` index | the entry's line |
//! | `b` index | its body, if that is detached |
//! | `n` level, index | a Merkle node, from [`LOWEST_STORED_LEVEL`] up |
//! | `t` field, text, NUL, block | nothing: an event in that block has the term |
//! | `s` key | the state of the rules and projections |

use std::{collections::BTreeMap, path::Path};

use ledger_schema::{
    Digest, Event,
    merkle::{Frontier, LeafHash, NodeHash, Nodes, Position, TreeHead},
};
use stagelog_replay::{Logged, Store, StoreError, history, rules::Rules};

use super::{
    damage,
    database::SledDatabase,
    error::SledError,
    query::SearchTerm,
    write_back::{CachedValue, STATE, WriteBackCache},
};
use crate::base::error::{Error, Result};

// The first byte of each sort of key.
const ENTRY: u8 = b'e';
const BODY: u8 = b'b';
const NODE: u8 = b'n';
const TERM: u8 = b't';

/// Lower nodes are rehashed from at most 15 entries, which saves seven keys in eight.
const LOWEST_STORED_LEVEL: u32 = 4;
/// A term names blocks of this many events, not single events, so that a bulk append writes few keys.
pub const BLOCK_EVENTS: u64 = 256;
/// How much may wait for sled while the index is open.
const MOST_UNSAVED_BYTES_IN_MEMORY: usize = 8 << 20;
/// How much may wait for sled in the file of the write-back cache, which every command reads.
const MOST_UNSAVED_BYTES_IN_FILE: usize = 256 << 10;

/// The index has three layers. The first that has a key decides its value.
pub struct EventIndex {
    /// The first layer: the writes that wait for the journal to hold their events.
    pending: BTreeMap<Vec<u8>, CachedValue>,
    /// The second layer: the committed writes that wait for sled.
    write_back: WriteBackCache,
    /// The third layer.
    sled: SledDatabase,
    /// The Merkle frontier of all events, including the pending ones.
    frontier: Frontier,
    /// Whether the write-back cache differs from its file.
    is_dirty: bool,
    /// The terms of the last event, and its block. The next event mostly repeats them, and then writes none.
    last_terms: Vec<SearchTerm>,
    last_block: u64,
}

/// Which files of an index have changed while it was open.
#[derive(Clone, Copy)]
pub struct IndexChanges {
    pub sled: bool,
    pub write_back: bool,
}

/// The text of a search term, and a block in which some event has it.
pub struct TermInBlock {
    pub text: String,
    pub block: u64,
}

impl EventIndex {
    /// Starts an empty index, in a folder that does not exist yet.
    pub fn new(path: &Path) -> Self {
        Self::of(WriteBackCache::default(), SledDatabase::at(path, None))
    }

    /// Opens a sealed index, unless its write-back cache is missing or garbled. `sled_metadata` is from the seal.
    pub fn open(path: &Path, sled_metadata: Digest) -> Option<Self> {
        Some(Self::of(WriteBackCache::read(path)?, SledDatabase::at(path, Some(sled_metadata))))
    }

    /// Opens a copy that may be damaged. Only its lines and bodies can be read.
    pub fn salvage(path: &Path) -> Self {
        Self::of(WriteBackCache::read(path).unwrap_or_default(), SledDatabase::at(path, None))
    }

    fn of(write_back: WriteBackCache, sled: SledDatabase) -> Self {
        Self {
            pending: BTreeMap::new(),
            frontier: write_back.frontier.clone(),
            write_back,
            sled,
            is_dirty: false,
            last_terms: Vec::new(),
            last_block: 0,
        }
    }

    pub fn size(&self) -> u64 {
        self.frontier.size()
    }

    pub fn head(&self) -> TreeHead {
        self.frontier.head()
    }

    /// Checks the next event against the rules, and adds it to the pending writes. Its signature is the caller's
    /// to check. After an error, the pending writes must be rewound.
    pub fn accept(&mut self, rules: &Rules, logged: &Logged) -> Result<()> {
        let index = self.size();
        let event = logged.event();
        // The rules ask whether the log once had the head that the event names. They borrow the index meanwhile,
        // so the answer is looked up first.
        let true_head = match event.seen {
            Some(seen) if seen.size == index => Some(self.head()),
            Some(seen) if seen.size < index => Some(self.head_at(seen.size)?),
            Some(_) | None => None,
        };
        rules
            .check(self, logged, |seen| true_head == Some(*seen))
            .map_err(|violation| damage::broken_rule(index, violation))?;
        history::fold(self, logged)?;

        self.pending.insert(numbered_key(ENTRY, index), CachedValue::Set(logged.entry().line().into()));
        if event.detached {
            self.pending.insert(numbered_key(BODY, index), CachedValue::Set(logged.body_json().into()));
        }
        self.add_terms(event, index / BLOCK_EVENTS);
        self.frontier.push(logged.entry().leaf(), |position, node| {
            if position.level >= LOWEST_STORED_LEVEL {
                self.pending.insert(node_key(position), CachedValue::Set(node.as_bytes().into()));
            }
        });
        Ok(())
    }

    fn add_terms(&mut self, event: &Event, block: u64) {
        let terms: Vec<_> = SearchTerm::all_of(event).collect();
        for term in &terms {
            let is_written = block == self.last_block && self.last_terms.contains(term);
            if !is_written {
                self.pending.insert(term_key(term, block), CachedValue::Set(Vec::new()));
            }
        }
        self.last_terms = terms;
        self.last_block = block;
    }

    /// Drops the pending writes.
    pub fn rewind(&mut self) {
        self.pending.clear();
        // The keys of the last terms may have been among the pending writes.
        self.last_terms.clear();
        self.frontier = self.write_back.frontier.clone();
    }

    /// Keeps the pending writes.
    pub fn commit(&mut self) -> Result<()> {
        self.is_dirty |= !self.pending.is_empty();
        self.write_back.extend(std::mem::take(&mut self.pending), self.frontier.clone());
        if self.write_back.unsaved_bytes > MOST_UNSAVED_BYTES_IN_MEMORY {
            self.save()?;
        }
        Ok(())
    }

    /// Hands sled all that is committed.
    pub fn save(&mut self) -> Result<()> {
        self.is_dirty = true;
        self.sled.save(self.write_back.drain())
    }

    /// Puts all that is committed on disk. Fails if sled has failed at any time, and so must be rebuilt.
    pub fn close(mut self) -> Result<IndexChanges> {
        if self.write_back.unsaved_bytes > MOST_UNSAVED_BYTES_IN_FILE {
            self.save()?;
        }
        // sled closes first, so that the cache's file never lacks a write that sled has failed to keep.
        let sled_was_opened = self.sled.close()?;
        if self.is_dirty {
            self.write_back.write(self.sled.path())?;
        }
        Ok(IndexChanges { sled: sled_was_opened, write_back: self.is_dirty })
    }

    /// Returns whether sled has failed, and so must be rebuilt before it is believed again.
    pub fn has_failed(&self) -> bool {
        self.sled.has_failed()
    }

    /// Returns the line of the entry at `index`, which must be in the log.
    pub fn line(&self, index: u64) -> Result<Vec<u8>> {
        let line = self.value(&numbered_key(ENTRY, index))?;
        line.ok_or_else(|| self.sled.abandon(SledError::LostEvent { index }))
    }

    /// Shows `visit` the lines in order, up to the first that is missing.
    pub fn lines(&self, mut visit: impl FnMut(&[u8])) -> Result<()> {
        let mut next = 0;
        let mut visit_if_next = |key: &[u8], line: &[u8]| {
            if key != numbered_key(ENTRY, next) {
                return false;
            }
            visit(line);
            next += 1;
            true
        };
        self.sled.scan(&[ENTRY], &mut visit_if_next)?;
        // After a crash, the cache may repeat lines that sled has, so one that is not next does not end the search.
        for (key, value) in self.above_sled(&[ENTRY]) {
            visit_if_next(key, value.bytes().unwrap_or_default());
        }
        Ok(())
    }

    /// Shows `visit` the second copy of each detached body.
    pub fn bodies(&self, mut visit: impl FnMut(&[u8])) -> Result<()> {
        for (_, value) in self.above_sled(&[BODY]) {
            if let Some(body) = value.bytes() {
                visit(body);
            }
        }
        self.sled.scan(&[BODY], |_, body| {
            visit(body);
            true
        })
    }

    /// Returns each term that starts as `start` does, once for each block that has it.
    pub fn terms(&self, start: &SearchTerm) -> Result<Vec<TermInBlock>> {
        let mut terms = Vec::new();
        for key in self.values(&term_prefix(start))?.into_keys() {
            let Some(([TERM, _field, text @ .., 0], block)) = key.split_last_chunk() else {
                return Err(self.sled.abandon(SledError::LostTerm));
            };
            let text = String::from_utf8_lossy(text).into_owned();
            terms.push(TermInBlock { text, block: u64::from_be_bytes(*block) });
        }
        Ok(terms)
    }

    /// Looks a key up in the two layers above sled.
    fn cached(&self, key: &[u8]) -> Option<&CachedValue> {
        self.pending.get(key).or_else(|| self.write_back.values.get(key))
    }

    fn value(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        match self.cached(key) {
            Some(CachedValue::Saved(bytes) | CachedValue::Set(bytes)) => Ok(Some(bytes.clone())),
            Some(CachedValue::SetFirst(bytes)) => Ok(self.sled.get(key)?.or_else(|| Some(bytes.clone()))),
            Some(CachedValue::Removed) => Ok(None),
            None if self.write_back.has_all(key) => Ok(None),
            None => self.sled.get(key),
        }
    }

    /// Returns each key that starts with `prefix`, with its value.
    fn values(&self, prefix: &[u8]) -> Result<BTreeMap<Vec<u8>, Vec<u8>>> {
        let mut found = BTreeMap::new();
        if !self.write_back.has_all(prefix) {
            // A sound sled never gives a key twice. If this one does, the scan ends, or it might never.
            self.sled.scan(prefix, |key, value| found.insert(key.to_vec(), value.to_vec()).is_none())?;
        }
        for (key, value) in self.above_sled(prefix) {
            match value {
                CachedValue::SetFirst(_) if found.contains_key(key) => {}
                CachedValue::Saved(bytes) | CachedValue::Set(bytes) | CachedValue::SetFirst(bytes) => {
                    found.insert(key.clone(), bytes.clone());
                }
                CachedValue::Removed => {
                    found.remove(key);
                }
            }
        }
        Ok(found)
    }

    /// Returns what the two layers above sled have under `prefix`, the older layer first.
    fn above_sled<'a>(&'a self, prefix: &'a [u8]) -> impl Iterator<Item = (&'a Vec<u8>, &'a CachedValue)> {
        let under_prefix = move |layer: &'a BTreeMap<Vec<u8>, CachedValue>| {
            layer.range(prefix.to_vec()..).take_while(move |(key, _)| key.starts_with(prefix))
        };
        under_prefix(&self.write_back.values).chain(under_prefix(&self.pending))
    }
}

/// Numbers are big-endian, so that keys sort as their numbers do.
fn numbered_key(sort: u8, number: u64) -> Vec<u8> {
    [[sort].as_slice(), &number.to_be_bytes()].concat()
}

fn node_key(position: Position) -> Vec<u8> {
    [[NODE, position.level as u8].as_slice(), &position.index.to_be_bytes()].concat()
}

fn term_prefix(term: &SearchTerm) -> Vec<u8> {
    [&[TERM, term.field as u8], term.text.as_bytes()].concat()
}

fn term_key(term: &SearchTerm, block: u64) -> Vec<u8> {
    [term_prefix(term).as_slice(), &[0], &block.to_be_bytes()].concat()
}

fn state_key(key: &[u8]) -> Vec<u8> {
    [&[STATE], key].concat()
}

impl Nodes for EventIndex {
    type Error = Error;

    fn node(&self, position: Position) -> Result<NodeHash> {
        let Position { level, index } = position;
        if level == 0 {
            return Ok(LeafHash::of(&self.line(index)?).into());
        }
        if level < LOWEST_STORED_LEVEL {
            let left = self.node(Position { level: level - 1, index: 2 * index })?;
            let right = self.node(Position { level: level - 1, index: 2 * index + 1 })?;
            return Ok(NodeHash::parent(left, right));
        }
        let stored = self.value(&node_key(position))?.unwrap_or_default();
        match <[u8; 32]>::try_from(stored) {
            Ok(hash) => Ok(NodeHash::from(hash)),
            Err(_) => Err(self.sled.abandon(SledError::LostNode)),
        }
    }
}

impl Store for EventIndex {
    fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>, StoreError> {
        self.value(&state_key(key)).map_err(StoreError::new)
    }

    fn scan(&self, prefix: &[u8]) -> Result<Vec<Vec<u8>>, StoreError> {
        Ok(self.values(&state_key(prefix)).map_err(StoreError::new)?.into_values().collect())
    }

    fn set(&mut self, key: Vec<u8>, value: Option<Vec<u8>>) {
        self.pending.insert(state_key(&key), value.map_or(CachedValue::Removed, CachedValue::Set));
    }

    fn set_first(&mut self, key: Vec<u8>, value: Vec<u8>) -> Result<(), StoreError> {
        let key = state_key(&key);
        let write = match self.cached(&key) {
            Some(CachedValue::Removed) => CachedValue::Set(value),
            Some(_) => return Ok(()),
            None if self.write_back.has_all(&key) => CachedValue::Set(value),
            // Only sled knows whether the key has a value. The question is put off, so that sled stays closed.
            None => CachedValue::SetFirst(value),
        };
        self.pending.insert(key, write);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use stagelog_replay::MemoryStore;

    use super::*;
    use crate::store::ledger::database;

    /// One table outgrows the write-back cache, and the other does not.
    #[test]
    fn the_three_layers_answer_as_one_map_does() {
        let folder = tempfile::tempdir().unwrap();
        let mut index = EventIndex::new(folder.path());
        let mut map = MemoryStore::default();
        let mut random = fastrand::Rng::with_seed(1);
        for step in 0..12_000_u32 {
            let table = random.u8(..2);
            let key = [[table].as_slice(), &random.u16(..[20, 2000][table as usize]).to_be_bytes()].concat();
            let value = step.to_be_bytes().to_vec();
            match random.u32(..1000) {
                0..400 => {
                    index.set(key.clone(), Some(value.clone()));
                    map.set(key, Some(value));
                }
                400..700 => {
                    index.set_first(key.clone(), value.clone()).unwrap();
                    map.set_first(key, value).unwrap();
                }
                700..800 => {
                    index.set(key.clone(), None);
                    map.set(key, None);
                }
                800..980 => assert_eq!(index.get(&key).unwrap(), map.get(&key).unwrap(), "step {step}"),
                980..990 => {
                    assert_eq!(index.scan(&key[..2]).unwrap(), map.scan(&key[..2]).unwrap(), "step {step}")
                }
                990..997 => index.commit().unwrap(),
                997..999 => index.commit().and_then(|()| index.save()).unwrap(),
                _ => {
                    index.commit().and_then(|()| index.close()).unwrap();
                    index =
                        EventIndex::open(folder.path(), database::metadata(folder.path()).unwrap()).unwrap();
                }
            }
        }
        assert!(index.write_back.has_all(&[STATE, 0]) && !index.write_back.has_all(&[STATE, 1]));
    }
}

//! The sled log: entries by index, Merkle nodes, search terms and cached projections.
//!
//! | Key | Value |
//! |---|---|
//! | `e` index | the entry's line |
//! | `b` index | its body, if that is detached |
//! | `n` level, index | a Merkle node, from [`LOWEST_STORED_LEVEL`] up |
//! | `t` term, NUL, block | nothing: an event in that block has the term |
//! | `s` key | the state of the rules and projections |

use std::{collections::BTreeMap, path::Path};

use ledger_schema::{
    Digest,
    merkle::{Frontier, LeafHash, NodeHash, Nodes, Position, TreeHead},
};
use stagelog_replay::{Logged, Store, StoreError, history, rules::Rules};

use super::{
    damage,
    database::Database,
    front::{Front, STATE, Slot},
    query::Term,
};
use crate::base::error::{Error, Result};

/// Lower nodes are rehashed from at most 15 entries, which saves seven keys in eight.
const LOWEST_STORED_LEVEL: u32 = 4;
/// A term names blocks of events, not events, so that a bulk append writes few keys.
pub const BLOCK: u64 = 256;
/// How much may wait for sled: in memory, and in the file that every command reads.
const MOST_UNSAVED_BYTES: usize = 8 << 20;
const MOST_FRONT_BYTES: usize = 256 << 10;

/// Three layers, of which the first that has a key counts.
pub struct Index {
    /// The writes that wait for the journal to hold their events.
    pending: BTreeMap<Vec<u8>, Slot>,
    front: Front,
    sled: Database,
    /// Of the pending events too.
    frontier: Frontier,
    has_changed: bool,
    /// The last event's terms, which the next mostly repeats, and their block.
    last_terms: (u64, Vec<Term>),
}

impl Index {
    /// For a folder that does not exist yet.
    pub fn new(path: &Path) -> Self {
        Self::of(Front::default(), Database::at(path, None))
    }

    /// `metadata` is from the folder's seal.
    pub fn open(path: &Path, metadata: Digest) -> Option<Self> {
        Some(Self::of(Front::read(path)?, Database::at(path, Some(metadata))))
    }

    /// For a copy that may be damaged. Only its lines and bodies can be read.
    pub fn salvage(path: &Path) -> Self {
        Self::of(Front::read(path).unwrap_or_default(), Database::at(path, None))
    }

    fn of(front: Front, sled: Database) -> Self {
        let (pending, has_changed, last_terms) = Default::default();
        Self { frontier: front.frontier.clone(), front, sled, pending, has_changed, last_terms }
    }

    pub fn size(&self) -> u64 {
        self.frontier.size()
    }

    pub fn head(&self) -> TreeHead {
        self.frontier.head()
    }

    /// Checks the next event against the rules, and adds it to the pending writes. Its signature is
    /// the caller's to check. After an error, the pending writes must be rewound.
    pub fn accept(&mut self, rules: &Rules, logged: &Logged) -> Result<()> {
        let (index, event) = (self.size(), logged.event());
        let seen = event.seen.filter(|seen| seen.size <= index);
        let had = seen
            .map(|seen| if seen.size == index { Ok(self.head()) } else { self.head_at(seen.size) })
            .transpose()?;
        rules
            .check(self, logged, |head| had == Some(*head))
            .map_err(|violation| damage::broken_rule(index, violation))?;
        history::fold(self, logged)?;

        self.pending.insert(numbered(b'e', index), Slot::Set(logged.entry().line().into()));
        if event.detached {
            self.pending.insert(numbered(b'b', index), Slot::Set(logged.body_json().into()));
        }
        let terms = (index / BLOCK, Vec::from_iter(Term::all_of(event)));
        for term in
            terms.1.iter().filter(|term| terms.0 != self.last_terms.0 || !self.last_terms.1.contains(term))
        {
            self.pending.insert([term_key(term), numbered(0, terms.0)].concat(), Slot::Set(Vec::new()));
        }
        self.last_terms = terms;
        self.frontier.push(logged.entry().leaf(), |position, node| {
            if position.level >= LOWEST_STORED_LEVEL {
                self.pending.insert(node_key(position), Slot::Set(node.as_bytes().into()));
            }
        });
        Ok(())
    }

    /// Drops the pending writes.
    pub fn rewind(&mut self) {
        (self.pending, self.last_terms) = Default::default();
        self.frontier = self.front.frontier.clone();
    }

    /// Keeps the pending writes.
    pub fn commit(&mut self) -> Result<()> {
        self.has_changed |= !self.pending.is_empty();
        self.front.extend(std::mem::take(&mut self.pending), self.frontier.clone());
        if self.front.unsaved_bytes > MOST_UNSAVED_BYTES { self.save() } else { Ok(()) }
    }

    /// Hands sled all that is committed.
    pub fn save(&mut self) -> Result<()> {
        self.has_changed = true;
        self.sled.save(self.front.drain())
    }

    /// Says whether any file has changed. Fails if sled has failed at any time, and so must be rebuilt.
    pub fn close(mut self) -> Result<Changed> {
        (self.front.unsaved_bytes > MOST_FRONT_BYTES).then(|| self.save()).transpose()?;
        let (sled, front) = (self.sled.close()?, self.has_changed);
        front.then(|| self.front.write(self.sled.path())).transpose().map(|_| Changed { sled, front })
    }

    /// Whether sled has failed, and so must be rebuilt before it is believed again.
    pub fn has_failed(&self) -> bool {
        self.sled.has_failed()
    }

    /// The line of the entry at `index`, which must be in the log.
    pub fn line(&self, index: u64) -> Result<Vec<u8>> {
        self.value(&numbered(b'e', index))?.ok_or_else(|| self.sled.lost(format!("event {index}")))
    }

    /// Shows `visit` the lines, up to the first that is missing.
    pub fn lines(&self, mut visit: impl FnMut(&[u8])) -> Result<()> {
        let mut next = 0;
        let mut take = |key: &[u8], line: &[u8]| {
            let is_next = key == numbered(b'e', next);
            is_next.then(|| visit(line));
            next += u64::from(is_next);
            is_next
        };
        self.sled.scan(b"e", &mut take)?;
        self.unsaved(b"e").for_each(|(key, slot)| _ = take(key, slot.value().unwrap_or_default()));
        Ok(())
    }

    /// The second copy of each detached body.
    pub fn bodies(&self, mut visit: impl FnMut(&[u8])) -> Result<()> {
        self.unsaved(b"b").filter_map(|(_, slot)| slot.value()).for_each(&mut visit);
        self.sled.scan(b"b", |_, body| {
            visit(body);
            true
        })
    }

    /// Each term that starts as `start` does, with each block that has it.
    pub fn terms(&self, start: &Term) -> Result<Vec<(String, u64)>> {
        let term = |key: Vec<u8>| match key.split_last_chunk() {
            Some(([b't', _, text @ .., 0], block)) => {
                Ok((String::from_utf8_lossy(text).into_owned(), u64::from_be_bytes(*block)))
            }
            _ => Err(self.sled.lost("a search term")),
        };
        self.values(&term_key(start))?.into_keys().map(term).collect()
    }

    fn slot(&self, key: &[u8]) -> Option<&Slot> {
        self.pending.get(key).or_else(|| self.front.slots.get(key))
    }

    fn value(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        match self.slot(key) {
            Some(Slot::SetFirst(value)) => Ok(self.sled.get(key)?.or_else(|| Some(value.clone()))),
            Some(slot) => Ok(slot.value().map(<[u8]>::to_vec)),
            None if self.front.has_all(key) => Ok(None),
            None => self.sled.get(key),
        }
    }

    fn values(&self, prefix: &[u8]) -> Result<BTreeMap<Vec<u8>, Vec<u8>>> {
        let mut found = BTreeMap::new();
        if !self.front.has_all(prefix) {
            self.sled.scan(prefix, |key, value| found.insert(key.to_vec(), value.to_vec()).is_none())?;
        }
        for (key, slot) in self.unsaved(prefix) {
            match slot {
                Slot::SetFirst(_) if found.contains_key(key) => None,
                Slot::Saved(value) | Slot::Set(value) | Slot::SetFirst(value) => {
                    found.insert(key.clone(), value.clone())
                }
                Slot::Removed => found.remove(key),
            };
        }
        Ok(found)
    }

    /// The slots of the upper layers, the lower first.
    fn unsaved<'a>(&'a self, prefix: &'a [u8]) -> impl Iterator<Item = (&'a Vec<u8>, &'a Slot)> {
        let layers = [&self.front.slots, &self.pending].into_iter();
        layers.flat_map(move |layer| {
            layer.range(prefix.to_vec()..).take_while(move |(key, _)| key.starts_with(prefix))
        })
    }
}

#[derive(Clone, Copy)]
pub struct Changed {
    pub sled: bool,
    pub front: bool,
}

fn numbered(first: u8, number: u64) -> Vec<u8> {
    [[first].as_slice(), &number.to_be_bytes()].concat()
}

fn node_key(position: Position) -> Vec<u8> {
    [[b'n', position.level as u8].as_slice(), &position.index.to_be_bytes()].concat()
}

fn term_key(term: &Term) -> Vec<u8> {
    [&[b't', term.field as u8], term.text.as_bytes()].concat()
}

fn state_key(key: &[u8]) -> Vec<u8> {
    [&[STATE], key].concat()
}

impl Nodes for Index {
    type Error = Error;

    fn node(&self, position @ Position { level, index }: Position) -> Result<NodeHash> {
        let child = |index| self.node(Position { level: level - 1, index });
        match level {
            0 => Ok(LeafHash::of(&self.line(index)?).into()),
            1..LOWEST_STORED_LEVEL => Ok(NodeHash::parent(child(2 * index)?, child(2 * index + 1)?)),
            _ => {
                let stored = self.value(&node_key(position))?;
                let stored = stored.and_then(|bytes| <[u8; 32]>::try_from(bytes).ok());
                stored.map(NodeHash::from).ok_or_else(|| self.sled.lost("a Merkle node"))
            }
        }
    }
}

impl Store for Index {
    fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>, StoreError> {
        self.value(&state_key(key)).map_err(StoreError::new)
    }

    fn scan(&self, prefix: &[u8]) -> Result<Vec<Vec<u8>>, StoreError> {
        Ok(self.values(&state_key(prefix)).map_err(StoreError::new)?.into_values().collect())
    }

    fn set(&mut self, key: Vec<u8>, value: Option<Vec<u8>>) {
        self.pending.insert(state_key(&key), value.map_or(Slot::Removed, Slot::Set));
    }

    fn set_first(&mut self, key: Vec<u8>, value: Vec<u8>) -> Result<(), StoreError> {
        let key = state_key(&key);
        let slot = match self.slot(&key) {
            Some(Slot::Removed) => Slot::Set(value),
            Some(_) => return Ok(()),
            None if self.front.has_all(&key) => Slot::Set(value),
            None => Slot::SetFirst(value),
        };
        self.pending.insert(key, slot);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use stagelog_replay::MemoryStore;

    use super::*;
    use crate::store::ledger::database;

    /// One table outgrows the front, and the other does not.
    #[test]
    fn the_three_layers_answer_as_one_map_does() {
        let folder = tempfile::tempdir().unwrap();
        let (mut index, mut map) = (Index::new(folder.path()), MemoryStore::default());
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
                    index.set_first(key.clone(), value.clone()).and(map.set_first(key, value)).unwrap()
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
                    index = Index::open(folder.path(), database::metadata(folder.path()).unwrap()).unwrap();
                }
            }
        }
        assert!(index.front.has_all(&[STATE, 0]) && !index.front.has_all(&[STATE, 1]));
    }
}

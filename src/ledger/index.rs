//! The sled log: entries by index, Merkle nodes, search terms and cached projections.
//!
//! | Key | Value |
//! |---|---|
//! | `e` index | the entry's line |
//! | `b` index | its body, if that is detached |
//! | `n` level, index | a Merkle node, from [`LOWEST_STORED_LEVEL`] up |
//! | `t` term, NUL, block | nothing: an event in that block has the term |
//! | `s` key | the state of the rules and projections |

use std::{
    cell::Cell,
    collections::BTreeMap,
    io,
    ops::Range,
    path::{Path, PathBuf},
    time::Duration,
};

use ledger_schema::merkle::{Frontier, LeafHash, NodeHash, Nodes, Position, TreeHead};
use stagelog_replay::{Logged, Store, StoreError, history, rules::Rules};

use super::{guard, query::Term, verify};
use crate::error::{Doing as _, Error, Result};

/// Entries in a sled leaf, which is read and written whole.
const FANOUT: usize = 128;
/// Lower nodes are rehashed from at most 15 entries, which saves seven keys in eight.
const LOWEST_STORED_LEVEL: u32 = 4;
/// A term names blocks of events, not events, so that a bulk append writes few keys.
pub const BLOCK: u64 = 256;

const AGAIN: &str = "try again: the next command rebuilds the sled log from the journal";

/// sled, and the writes that wait for the journal to hold their events.
pub struct Index {
    path: PathBuf,
    /// Absent once it is closed.
    db: Option<sled::Db<FANOUT>>,
    pending: BTreeMap<Vec<u8>, Option<Vec<u8>>>,
    frontier: Frontier,
    failed: Cell<bool>,
}

impl Index {
    /// Opens a folder that holds `size` events. sled may panic or hang on one that it did not
    /// itself close, so this is only for new, sealed or expendable ones.
    pub fn open(path: &Path, size: u64) -> Result<Self> {
        let config = sled::Config::new()
            .path(path)
            .flush_every_ms(None)
            .cache_capacity_bytes(32 << 20)
            .zstd_compression_level(1);
        let open = |config: sled::Config| guard::apart(move || config.open());
        let mut opened = open(config.clone());
        // A child that is being started holds a copy of sled's lock until it execs.
        for _ in 0..400 {
            if !opened.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
                break;
            }
            std::thread::sleep(Duration::from_millis(5));
            opened = open(config.clone());
        }
        let db = Some(opened.doing("open", path)?);
        let mut index = Self {
            path: path.to_owned(),
            db,
            pending: BTreeMap::new(),
            frontier: Frontier::default(),
            failed: Cell::new(false),
        };
        index.rewind(size)?;
        Ok(index)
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
        let index = self.size();
        let seen = logged.event().seen.filter(|seen| seen.size <= index);
        let had = seen
            .map(|seen| if seen.size == index { Ok(self.head()) } else { self.head_at(seen.size) })
            .transpose()?;
        rules
            .check(self, logged, |head| had == Some(*head))
            .map_err(|violation| verify::broken_rule(index, violation))?;
        history::fold(self, logged)?;

        self.pending.insert(entry_key(index), Some(logged.entry().line().into()));
        if logged.event().detached {
            self.pending
                .insert([b"b".as_slice(), &index.to_be_bytes()].concat(), Some(logged.body_json().into()));
        }
        for term in Term::all_of(logged.event()) {
            self.pending.insert(
                [term_key(&term), vec![0], (index / BLOCK).to_be_bytes().into()].concat(),
                Some(Vec::new()),
            );
        }
        self.frontier.push(logged.entry().leaf(), |position, node| {
            if position.level >= LOWEST_STORED_LEVEL {
                self.pending.insert(node_key(position), Some(node.as_bytes().into()));
            }
        });
        Ok(())
    }

    /// Drops the pending writes. `size` is the number of events before them.
    pub fn rewind(&mut self, size: u64) -> Result<()> {
        self.pending.clear();
        self.frontier = Frontier::load(self, size)?;
        Ok(())
    }

    /// Hands the pending writes to sled.
    pub fn apply(&mut self) -> Result<()> {
        let mut batch = sled::Batch::default();
        for (key, value) in std::mem::take(&mut self.pending) {
            match value {
                Some(value) => batch.insert(key, value),
                None => batch.remove(key),
            }
        }
        self.guarded("write", |db| db.apply_batch(batch))
    }

    /// Applies the pending writes, and has sled put them on disk.
    pub fn flush(&mut self) -> Result<()> {
        self.apply()?;
        self.guarded("write", |db| db.flush().map(drop))
    }

    /// The line of the entry at `index`, which must be in the log.
    pub fn line(&self, index: u64) -> Result<Vec<u8>> {
        self.value(&entry_key(index))?.ok_or_else(|| self.lost(format!("event {index}")))
    }

    /// The lines that sled has for a range of indices.
    pub fn lines(&self, indices: Range<u64>) -> impl Iterator<Item = Result<Vec<u8>>> {
        let found = self.db().range(entry_key(indices.start)..entry_key(indices.end));
        found.map(|found| Ok(found.doing("read", &self.path)?.1.to_vec()))
    }

    /// The second copy of each detached body.
    pub fn bodies(&self) -> impl Iterator<Item = Result<Vec<u8>>> {
        self.db().scan_prefix(b"b").map(|found| Ok(found.doing("read", &self.path)?.1.to_vec()))
    }

    /// Each term that starts as `start` does, with each block that has it.
    pub fn terms(&self, start: &Term) -> Result<Vec<(String, u64)>> {
        let term = |(key, _): (Vec<u8>, _)| match key.split_last_chunk() {
            Some(([b't', _, text @ .., 0], block)) => {
                Ok((String::from_utf8_lossy(text).into_owned(), u64::from_be_bytes(*block)))
            }
            _ => Err(self.lost("a search term")),
        };
        self.stored(&term_key(start))?.into_iter().map(term).collect()
    }

    fn value(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        match self.pending.get(key) {
            Some(value) => Ok(value.clone()),
            None => self.guarded("read", |db| Ok(db.get(key)?.map(|value| value.to_vec()))),
        }
    }

    fn stored(&self, prefix: &[u8]) -> Result<BTreeMap<Vec<u8>, Option<Vec<u8>>>> {
        let copy =
            |(key, value): (sled::InlineArray, sled::InlineArray)| (key.to_vec(), Some(value.to_vec()));
        self.guarded("read", |db| db.scan_prefix(prefix).map(|found| found.map(copy)).collect())
    }

    /// Whether sled has failed, and so must be rebuilt before it is believed again.
    pub fn has_failed(&self) -> bool {
        self.failed.get()
    }

    /// Fails if sled has failed at any time, and so must be rebuilt.
    pub fn close(mut self) -> Result<()> {
        self.let_go();
        let failure = || Error::unavailable(format!("cannot write {}", self.path.display())).hint(AGAIN);
        if self.has_failed() { Err(failure()) } else { Ok(()) }
    }

    /// One that has failed would hang as it is dropped.
    fn let_go(&mut self) {
        let Some(db) = self.db.take() else { return };
        if self.has_failed() {
            return std::mem::forget(db);
        }
        let close = move || {
            drop(db);
            Ok(())
        };
        self.failed.set(guard::apart(close).is_err());
    }

    fn db(&self) -> &sled::Db<FANOUT> {
        self.db.as_ref().expect("it is open")
    }

    fn guarded<T>(&self, verb: &str, call: impl FnOnce(&sled::Db<FANOUT>) -> io::Result<T>) -> Result<T> {
        let result = if self.has_failed() { Err(guard::failure()) } else { guard::call(|| call(self.db())) };
        self.failed.update(|failed| failed || result.is_err());
        result
            .doing(verb, &self.path)
            .map_err(|error| Error { hint: error.hint.or(Some(AGAIN.into())), ..error })
    }

    fn lost(&self, what: impl std::fmt::Display) -> Error {
        self.failed.set(true);
        Error::damaged(format!("the sled log has lost {what}")).hint(AGAIN)
    }
}

impl Drop for Index {
    fn drop(&mut self) {
        self.let_go();
    }
}

fn entry_key(index: u64) -> Vec<u8> {
    [b"e".as_slice(), &index.to_be_bytes()].concat()
}

fn node_key(position: Position) -> Vec<u8> {
    [[b'n', position.level as u8].as_slice(), &position.index.to_be_bytes()].concat()
}

fn term_key(term: &Term) -> Vec<u8> {
    [&[b't', term.field as u8], term.text.as_bytes()].concat()
}

fn state_key(key: &[u8]) -> Vec<u8> {
    [b"s", key].concat()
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
                stored.map(NodeHash::from).ok_or_else(|| self.lost("a Merkle node"))
            }
        }
    }
}

impl Store for Index {
    fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>, StoreError> {
        self.value(&state_key(key)).map_err(StoreError::new)
    }

    fn scan(&self, prefix: &[u8]) -> Result<Vec<Vec<u8>>, StoreError> {
        let prefix = state_key(prefix);
        let mut found = self.stored(&prefix).map_err(StoreError::new)?;
        let pending = self.pending.range(prefix.clone()..).take_while(|(key, _)| key.starts_with(&prefix));
        found.extend(pending.map(|(key, value)| (key.clone(), value.clone())));
        Ok(found.into_values().flatten().collect())
    }

    fn set(&mut self, key: Vec<u8>, value: Option<Vec<u8>>) {
        self.pending.insert(state_key(&key), value);
    }
}

//! The index: where each entry lies in the journal, Merkle nodes, search terms and folded state, in a sorted map.
//!
//! | Key | Value |
//! |---|---|
//! | `o` block | where the block's first entry starts in the journal |
//! | `n` level, index | a Merkle node, from that of a whole block up |
//! | `t` field, text, NUL, block | nothing: an event in that block has the term |
//! | `s` key | the state of the rules and projections |
//!
//! The index is saved only now and then. Whoever opens it folds the rest of the journal in memory, so a crash costs
//! no more than that.
//!
//! Invariant: what is saved holds only events that a checkpoint covers.

use std::{cell::RefCell, collections::BTreeSet, ops::Range, path::Path};

use ledger_schema::{
    Event,
    merkle::{Frontier, LeafHash, NodeHash, Nodes, Position, TreeHead},
};
use serde::{Deserialize, Serialize};
use stagelog_replay::{Logged, Store, StoreError, history, rules::Rules};

use super::{
    damage,
    error::IndexError,
    journal::{Journal, JournalOffset},
    old_lines::OldLines,
    query::SearchTerm,
};
use crate::{
    base::{
        error::{Error, Result},
        os::files::Durability,
    },
    store::sorted::SortedMap,
};

/// This number must rise whenever the keys of the index, or the form of a sorted file, change.
const LAYOUT: u32 = 5;

// The first byte of each sort of key.
const OFFSET: u8 = b'o';
const NODE: u8 = b'n';
const TERM: u8 = b't';

/// The level of the Merkle node that covers one block. Lower nodes are rehashed from the block's entries.
const BLOCK_LEVEL: u32 = 4;
/// Entries are found and read in blocks of this many, so that a bulk append writes few keys.
pub const BLOCK_EVENTS: u64 = 1 << BLOCK_LEVEL;
/// How much of the latest entries is kept in memory.
const MOST_RECENT_BYTES: usize = 16 << 20;

/// What a saved index has been folded from.
#[derive(Serialize, Deserialize)]
struct IndexHeader {
    /// The layout, and the version of the folded state.
    versions: (u32, u32),
    size: u64,
    peaks: Vec<NodeHash>,
    journal_end: JournalOffset,
}

pub struct EventIndex {
    map: SortedMap,
    /// The Merkle frontier of all events, including the pending ones.
    frontier: Frontier,
    /// That of the committed events.
    committed: Frontier,
    /// That of the events whose lines are read from the journal.
    journaled: Frontier,
    /// The lines of all later events.
    recent_lines: Vec<Vec<u8>>,
    recent_bytes: usize,
    old_lines: RefCell<OldLines>,
    /// Where the committed events end in the journal. It is `None` once any of them lies in a spool instead.
    journal_end: Option<JournalOffset>,
    /// The length of the entries and detached bodies that the next process would have to fold again.
    unsaved_bytes: usize,
    /// The terms of the last event, and its block. The next event mostly repeats them, and then writes none.
    last_terms: Vec<SearchTerm>,
    last_block: u64,
}

impl EventIndex {
    /// Starts an empty index, which will replace any that `folder` has.
    pub fn new(folder: &Path, journal: Journal) -> Self {
        Self::of(SortedMap::empty(folder), Frontier::default(), JournalOffset::default(), journal)
    }

    /// Opens the index that was last saved in `folder`, if it is of this release and was made there.
    pub fn open(folder: &Path, journal: Journal) -> Option<Self> {
        let (map, header) = SortedMap::open::<IndexHeader>(folder)?;
        if header.versions != (LAYOUT, history::STATE_VERSION) || !map.was_made_here() {
            return None;
        }
        Some(Self::of(map, Frontier::from_peaks(header.size, header.peaks)?, header.journal_end, journal))
    }

    fn of(map: SortedMap, frontier: Frontier, journal_end: JournalOffset, journal: Journal) -> Self {
        Self {
            map,
            committed: frontier.clone(),
            journaled: frontier.clone(),
            frontier,
            recent_lines: Vec::new(),
            recent_bytes: 0,
            old_lines: RefCell::new(OldLines::of(journal)),
            journal_end: Some(journal_end),
            unsaved_bytes: 0,
            last_terms: Vec::new(),
            last_block: 0,
        }
    }

    /// Says whether no other process has saved or touched the index since this one opened or saved it.
    pub fn is_current(&self) -> bool {
        self.map.is_current() && self.map.was_made_here()
    }

    /// Has all that is written from here on go to another folder.
    pub fn continue_in(&mut self, folder: &Path) {
        self.map.continue_in(folder);
    }

    pub fn size(&self) -> u64 {
        self.frontier.size()
    }

    pub fn head(&self) -> TreeHead {
        self.frontier.head()
    }

    pub fn journal_end(&self) -> Option<&JournalOffset> {
        self.journal_end.as_ref()
    }

    pub fn unsaved_bytes(&self) -> usize {
        self.unsaved_bytes
    }

    /// Returns whether the index has failed, and so must be rebuilt before it is believed again.
    pub fn has_failed(&self) -> bool {
        self.map.failure().is_some()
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
        if let Err(violation) = rules.check(&mut self.map, logged, |seen| true_head == Some(*seen)) {
            // A failure of the index is no fault of the event.
            return Err(self.map.failure().cloned().unwrap_or_else(|| damage::broken_rule(index, violation)));
        }
        history::fold(&mut self.map, logged)?;

        let line = logged.entry().line();
        self.recent_lines.push(line.into());
        self.recent_bytes += line.len();
        self.unsaved_bytes += line.len() + if event.detached { logged.body_json().len() } else { 0 };
        self.add_terms(event, index / BLOCK_EVENTS);
        self.frontier.push(logged.entry().leaf(), |position, node| {
            if position.level >= BLOCK_LEVEL {
                self.map.write(node_key(position), Some(node.as_bytes().into()));
            }
        });
        Ok(())
    }

    fn add_terms(&mut self, event: &Event, block: u64) {
        let terms: Vec<_> = SearchTerm::all_of(event).collect();
        for term in &terms {
            let is_written = block == self.last_block && self.last_terms.contains(term);
            if !is_written {
                let key = [exact_term_prefix(term).as_slice(), &block.to_be_bytes()].concat();
                self.map.write(key, Some(Vec::new()));
            }
        }
        self.last_terms = terms;
        self.last_block = block;
    }

    /// Drops the pending writes.
    pub fn rewind(&mut self) {
        self.map.rewind();
        // The keys of the last terms may have been among the pending writes.
        self.last_terms.clear();
        self.recent_lines.truncate((self.committed.size() - self.journaled.size()) as usize);
        self.frontier = self.committed.clone();
    }

    /// Keeps the pending writes. The lines of their events lie in one segment of the journal, and end at `end`.
    pub fn commit(&mut self, end: &JournalOffset) -> Result<()> {
        let mut bytes_to_end = 0;
        for index in (self.committed.size()..self.size()).rev() {
            bytes_to_end += self.recent_lines[(index - self.journaled.size()) as usize].len() as u64 + 1;
            if index % BLOCK_EVENTS == 0 {
                let start = serde_json::to_vec(&end.back(bytes_to_end)).expect("an offset is JSON");
                self.map.write(offset_key(index / BLOCK_EVENTS), Some(start));
            }
        }
        self.committed = self.frontier.clone();
        self.journal_end = Some(end.clone());

        if self.recent_bytes > MOST_RECENT_BYTES {
            self.journaled = self.frontier.clone();
            self.recent_lines.clear();
            self.recent_bytes = 0;
            self.old_lines.get_mut().forget();
        }
        self.map.commit_and_spill_if_full()
    }

    /// Keeps the pending writes, whose events lie in a spool. If there are any, the index can no longer be saved.
    pub fn commit_spooled(&mut self) {
        if self.size() > self.committed.size() {
            self.journal_end = None;
        }
        self.map.commit();
        self.committed = self.frontier.clone();
    }

    /// Puts all that is committed on disk. A checkpoint must cover it.
    pub fn save(&mut self, durability: Durability) -> Result<()> {
        let header = IndexHeader {
            versions: (LAYOUT, history::STATE_VERSION),
            size: self.committed.size(),
            peaks: self.committed.peaks().to_vec(),
            journal_end: self.journal_end.clone().expect("an index with spooled events is never saved"),
        };
        self.map.save(&header, durability)?;
        self.unsaved_bytes = 0;
        Ok(())
    }

    /// Returns the line of the entry at `index`, which must be in the log.
    pub fn line(&self, index: u64) -> Result<Vec<u8>> {
        let lost = || self.map.fail(IndexError::LostEvent { index }.into());
        if let Some(position) = index.checked_sub(self.journaled.size()) {
            return self.recent_lines.get(position as usize).cloned().ok_or_else(lost);
        }
        let block = index / BLOCK_EVENTS;
        let mut old_lines = self.old_lines.borrow_mut();
        if !old_lines.has_block(block) {
            let start = self.map.value(&offset_key(block))?.unwrap_or_default();
            let start = serde_json::from_slice(&start).map_err(|_| lost())?;
            let count = BLOCK_EVENTS.min(self.journaled.size() - block * BLOCK_EVENTS);
            let peaks = if count == BLOCK_EVENTS {
                vec![self.node(Position { level: BLOCK_LEVEL, index: block })?]
            } else {
                // The smallest peaks of a tree are those of its unfinished block.
                let all = self.journaled.peaks();
                all[all.len() - count.count_ones() as usize..].to_vec()
            };
            if !old_lines.read_block(block, &start, count, &peaks)? {
                return Err(lost());
            }
        }
        Ok(old_lines.line((index % BLOCK_EVENTS) as usize).to_vec())
    }

    /// Returns the blocks in the range `within` that have an event with this very term, in order.
    pub fn blocks_with(&self, term: &SearchTerm, within: Range<u64>) -> Result<Vec<u64>> {
        let mut blocks = Vec::new();
        self.map.walk(&exact_term_prefix(term), &within.start.to_be_bytes(), |key, _| {
            let block = key.last_chunk().map_or(u64::MAX, |block| u64::from_be_bytes(*block));
            if block < within.end {
                blocks.push(block);
            }
            block < within.end
        })?;
        Ok(blocks)
    }

    pub fn has_term(&self, term: &SearchTerm) -> Result<bool> {
        let mut is_found = false;
        self.map.walk(&exact_term_prefix(term), &[], |_, _| {
            is_found = true;
            false
        })?;
        Ok(is_found)
    }

    /// Returns the texts of all terms that start as `start` does.
    pub fn texts_starting(&self, start: &SearchTerm) -> Result<BTreeSet<String>> {
        let mut texts = BTreeSet::new();
        let mut is_sound = true;
        self.map.walk(&term_prefix(start), &[], |key, _| {
            match key.split_last_chunk::<8>() {
                Some(([TERM, _field, text @ .., 0], _block)) => {
                    texts.insert(String::from_utf8_lossy(text).into_owned());
                }
                _ => is_sound = false,
            }
            is_sound
        })?;
        if is_sound { Ok(texts) } else { Err(self.map.fail(IndexError::LostTerm.into())) }
    }
}

/// Numbers are big-endian, so that keys sort as their numbers do.
fn offset_key(block: u64) -> Vec<u8> {
    [[OFFSET].as_slice(), &block.to_be_bytes()].concat()
}

fn node_key(position: Position) -> Vec<u8> {
    [[NODE, position.level as u8].as_slice(), &position.index.to_be_bytes()].concat()
}

fn term_prefix(term: &SearchTerm) -> Vec<u8> {
    [&[TERM, term.field as u8], term.text.as_bytes()].concat()
}

/// A NUL ends the text. With it, no longer text matches.
fn exact_term_prefix(term: &SearchTerm) -> Vec<u8> {
    [term_prefix(term).as_slice(), &[0]].concat()
}

impl Nodes for EventIndex {
    type Error = Error;

    fn node(&self, position: Position) -> Result<NodeHash> {
        let Position { level, index } = position;
        if level == 0 {
            return Ok(LeafHash::of(&self.line(index)?).into());
        }
        if level < BLOCK_LEVEL {
            let left = self.node(Position { level: level - 1, index: 2 * index })?;
            let right = self.node(Position { level: level - 1, index: 2 * index + 1 })?;
            return Ok(NodeHash::parent(left, right));
        }
        let stored = self.map.value(&node_key(position))?.unwrap_or_default();
        match <[u8; 32]>::try_from(stored) {
            Ok(hash) => Ok(NodeHash::from(hash)),
            Err(_) => Err(self.map.fail(IndexError::LostNode.into())),
        }
    }
}

impl Store for EventIndex {
    fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>, StoreError> {
        self.map.get(key)
    }

    fn scan(&self, prefix: &[u8]) -> Result<Vec<Vec<u8>>, StoreError> {
        self.map.scan(prefix)
    }

    fn set(&mut self, key: Vec<u8>, value: Option<Vec<u8>>) {
        self.map.set(key, value);
    }
}

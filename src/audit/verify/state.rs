//! All that an audit has worked out from the events so far: the state of the rules, and the Merkle tree.
//!
//! It lies in a sorted map, so an audit needs little memory however long the log is. An auditor can keep it, and the
//! next audit then goes on from there.
//!
//! | Key | Value |
//! |---|---|
//! | `l` block | the leaves of that block |
//! | `n` level, index | a Merkle node, from that of a whole block up |
//! | `s` key | the state of the rules |
//!
//! Invariant: a kept state is of just the events that its checkpoint covers, and is saved only if they all passed.

use std::{cell::RefCell, os::unix::fs::MetadataExt as _, path::Path};

use ledger_schema::{
    PublicKey,
    merkle::{Frontier, LeafHash, NodeHash, Nodes, Position, TreeHead},
};
use serde::{Deserialize, Serialize};
use stagelog_replay::{Logged, history, protocol::Review, rules::Rules};

use crate::{
    base::{
        error::{Error, Result},
        os::files::Durability,
    },
    store::{
        ledger::{self, Line, damage, journal::JournalOffset},
        objects::Objects,
        sorted::{ScratchFolder, SortedMap},
    },
};

/// This number must rise whenever the keys of the state, the form of a sorted file or a [`Review`] change.
const LAYOUT: u32 = 2;

const LEAVES: u8 = b'l';
const NODE: u8 = b'n';
const BLOCK_LEVEL: u32 = 4;
const BLOCK_LEAVES: u64 = 1 << BLOCK_LEVEL;

/// What a kept state has been worked out from.
#[derive(Serialize, Deserialize)]
struct AuditStateHeader<R> {
    versions: (String, u32, u32),
    covered: CoveredEvents,
    review: R,
}

/// The events that the checkpoint covers.
#[derive(Clone, Serialize, Deserialize)]
struct CoveredEvents {
    founding_line: String,
    size: u64,
    peaks: Vec<NodeHash>,
    last_line_start: Option<JournalOffset>,
}

/// Another release may have more rules, so it does not go on from this one's state.
fn versions() -> (String, u32, u32) {
    (env!("CARGO_PKG_VERSION").to_owned(), LAYOUT, history::STATE_VERSION)
}

pub struct AuditState {
    map: SortedMap,
    /// This comes after the map, so that it is removed after the map's files.
    _scratch: Option<ScratchFolder>,
    frontier: Frontier,
    /// The leaves of the last block, which may be unfinished.
    last_leaves: Vec<u8>,
    founding_line: String,
    will_be_saved: bool,
    /// This is set once a state that will be saved has reached the checkpoint. What the lines past the checkpoint
    /// write stays pending, and is taken back before the state is saved.
    covered: Option<CoveredEvents>,
    /// Where the last line of a state that was kept starts, if that was read from a journal.
    pub last_line_start: Option<JournalOffset>,
}

impl AuditState {
    /// Starts an audit at event 0.
    pub fn fresh() -> Self {
        let mut state = Self::of(SortedMap::empty(Path::new("")), Frontier::default());
        state.work_in_scratch();
        state
    }

    fn of(map: SortedMap, frontier: Frontier) -> Self {
        Self {
            map,
            _scratch: None,
            frontier,
            last_leaves: Vec::new(),
            founding_line: String::new(),
            will_be_saved: false,
            covered: None,
            last_line_start: None,
        }
    }

    fn work_in_scratch(&mut self) {
        let scratch = ScratchFolder::with_random_name();
        self.map.continue_in(scratch.path());
        self._scratch = Some(scratch);
    }

    /// Opens the state in `folder`, if this user and release saved it there after an audit that ended at `head`. The
    /// folder is only read.
    pub fn open(folder: &Path, head: TreeHead) -> Option<(Self, Review)> {
        let (map, header) = SortedMap::open::<AuditStateHeader<Review>>(folder)?;
        let CoveredEvents { founding_line, size, peaks, last_line_start } = header.covered;
        let frontier = Frontier::from_peaks(size, peaks)?;
        // Whoever could plant a state could make any key count, so one that came with someone's files is not believed.
        let is_own =
            map.was_made_here() && folder.metadata().ok()?.uid() == rustix::process::geteuid().as_raw();
        if !is_own || header.versions != versions() || frontier.head() != head {
            return None;
        }
        let last_leaves = map.value(&leaves_key(size / BLOCK_LEAVES)).ok()?.unwrap_or_default();
        let mut state = Self { last_leaves, founding_line, last_line_start, ..Self::of(map, frontier) };
        state.work_in_scratch();
        Some((state, header.review))
    }

    /// Prepares to [save](Self::save) the state in `folder`, which no other audit may be using.
    pub fn keep_in(&mut self, folder: &Path) {
        self.map.continue_in(folder);
        self.will_be_saved = true;
    }

    /// Saves the state as it was at the checkpoint. The audit must have passed.
    pub fn save(&mut self, review: &Review) -> Result<()> {
        let Some(covered) = self.covered.clone() else { return Ok(()) };
        self.map.rewind();
        self.map.save(&AuditStateHeader { versions: versions(), covered, review }, Durability::Synced)
    }

    pub fn size(&self) -> u64 {
        self.frontier.size()
    }

    /// Returns the rules that event 0 sets up. `first_line` is that event, unless the state has it already.
    pub(super) fn rules(&mut self, first_line: Option<&Line>, objects: &Objects) -> Result<Rules> {
        if self.size() > 0 {
            let line = Line::whole(self.founding_line.clone().into(), "the kept state".into(), 1);
            return ledger::founded_by(&line, objects);
        }
        let first_line = first_line.ok_or(damage::LogDamage::EmptyJournal)?;
        self.founding_line = String::from_utf8_lossy(&first_line.bytes).into_owned();
        ledger::founded_by(first_line, objects)
    }

    pub(super) fn rule_state(&self) -> &SortedMap {
        &self.map
    }

    /// Holds the next event against the rules. The inner result is the key that must have signed it, or its fault.
    /// The outer error is this host's.
    pub(super) fn check(&mut self, rules: &Rules, logged: &Logged) -> Result<Result<PublicKey>> {
        let was_seen = match &logged.event().seen {
            Some(seen) => self.extends(seen)?,
            None => false,
        };
        let checked = rules.check(&mut self.map, logged, |_| was_seen);
        if let Some(failure) = self.map.failure() {
            return Err(failure.clone());
        }
        Ok(checked.map_err(|violation| damage::broken_rule(logged.index(), violation)))
    }

    /// Adds the next leaf to the tree.
    pub(in crate::audit) fn add_leaf(&mut self, leaf: LeafHash) {
        let block = self.size() / BLOCK_LEAVES;
        self.last_leaves.extend(leaf.as_bytes());
        self.frontier.push(leaf, |position, node| {
            if position.level >= BLOCK_LEVEL {
                self.map.write(node_key(position), Some(node.as_bytes().into()));
            }
        });
        if self.size().is_multiple_of(BLOCK_LEAVES) {
            self.map.write(leaves_key(block), Some(std::mem::take(&mut self.last_leaves)));
        }
    }

    /// Adds the next line, whose leaf this is. The checkpoint covers `signed_size` lines.
    pub(super) fn push(&mut self, leaf: LeafHash, line: &Line, signed_size: u64) {
        self.add_leaf(leaf);
        if self.will_be_saved && self.size() == signed_size {
            self.map.write(leaves_key(self.size() / BLOCK_LEAVES), Some(self.last_leaves.clone()));
            self.map.commit();
            self.covered = Some(CoveredEvents {
                founding_line: self.founding_line.clone(),
                size: signed_size,
                peaks: self.frontier.peaks().to_vec(),
                last_line_start: line.start(),
            });
        }
    }

    /// Notes that the checkpoint covers no more than a kept state had.
    pub(super) fn note_nothing_is_new(&mut self) {
        self.covered = Some(CoveredEvents {
            founding_line: self.founding_line.clone(),
            size: self.size(),
            peaks: self.frontier.peaks().to_vec(),
            last_line_start: self.last_line_start.clone(),
        });
    }

    /// Frees memory, if the state takes much.
    pub(in crate::audit) fn settle(&mut self) -> Result<()> {
        if self.covered.is_none() {
            self.map.commit();
        }
        if self.map.is_full() {
            self.map.spill()?;
        }
        Ok(())
    }

    /// Says whether the log once had this head.
    pub fn extends(&self, head: &TreeHead) -> Result<bool> {
        if head.size >= self.size() {
            return Ok(*head == self.frontier.head());
        }
        Ok(self.tree().head_at(head.size)? == *head)
    }

    pub fn tree(&self) -> AuditedTree<'_> {
        AuditedTree { state: self, last_read: RefCell::default() }
    }
}

fn leaves_key(block: u64) -> Vec<u8> {
    [[LEAVES].as_slice(), &block.to_be_bytes()].concat()
}

fn node_key(position: Position) -> Vec<u8> {
    [[NODE, position.level as u8].as_slice(), &position.index.to_be_bytes()].concat()
}

/// The Merkle tree of all lines that an audit has read.
pub struct AuditedTree<'a> {
    state: &'a AuditState,
    /// The number and the leaves of the block that was last asked for.
    last_read: RefCell<Option<(u64, Vec<u8>)>>,
}

impl AuditedTree<'_> {
    fn leaf(&self, index: u64) -> Result<Option<NodeHash>> {
        let block = index / BLOCK_LEAVES;
        let leaf_in = |leaves: &[u8]| {
            let leaf = leaves.as_chunks::<32>().0.get((index % BLOCK_LEAVES) as usize)?;
            Some(NodeHash::from(*leaf))
        };
        if block == self.state.size() / BLOCK_LEAVES {
            return Ok(leaf_in(&self.state.last_leaves));
        }
        let mut last_read = self.last_read.borrow_mut();
        if last_read.as_ref().is_none_or(|(number, _)| *number != block) {
            *last_read = Some((block, self.state.map.value(&leaves_key(block))?.unwrap_or_default()));
        }
        Ok(last_read.as_ref().and_then(|(_, leaves)| leaf_in(leaves)))
    }
}

impl Nodes for AuditedTree<'_> {
    type Error = Error;

    fn node(&self, position: Position) -> Result<NodeHash> {
        let Position { level, index } = position;
        let node = if level == 0 {
            self.leaf(index)?
        } else if level < BLOCK_LEVEL {
            let child = |index| self.node(Position { level: level - 1, index });
            Some(NodeHash::parent(child(2 * index)?, child(2 * index + 1)?))
        } else {
            let stored = self.state.map.value(&node_key(position))?.unwrap_or_default();
            <[u8; 32]>::try_from(stored).ok().map(NodeHash::from)
        };
        node.ok_or_else(|| self.state.map.garbled())
    }
}

//! Growing a tree, and reading roots from its stored nodes.

use std::{convert::Infallible, ops::Range};

use super::{LeafHash, NodeHash, TreeHead};

/// Names the complete subtree over the leaves `index << level .. (index + 1) << level`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    /// 0 for leaves.
    pub level: u32,
    /// Counted from the left, within the level.
    pub index: u64,
}

/// Somewhere to look up the complete subtrees of a tree. They never change as it grows.
pub trait Nodes {
    /// What a look-up can fail with.
    type Error;

    /// The hash of a complete subtree that lies within the tree.
    fn node(&self, position: Position) -> Result<NodeHash, Self::Error>;

    /// The head that the tree had at `size`, which must not exceed its present size.
    fn head_at(&self, size: u64) -> Result<TreeHead, Self::Error> {
        Ok(TreeHead { size, root: subtree(self, 0..size)? })
    }
}

/// The root over `leaves`, which must be a subtree of some tree that starts at leaf 0.
pub(super) fn subtree<N: Nodes + ?Sized>(nodes: &N, leaves: Range<u64>) -> Result<NodeHash, N::Error> {
    Ok(join(&peaks(nodes, leaves)?))
}

/// The fewest complete subtrees that cover `leaves`, from the left.
fn peaks<N: Nodes + ?Sized>(nodes: &N, mut leaves: Range<u64>) -> Result<Vec<NodeHash>, N::Error> {
    let mut peaks = Vec::new();
    while !leaves.is_empty() {
        let level = (leaves.end - leaves.start).ilog2();
        peaks.push(nodes.node(Position { level, index: leaves.start >> level })?);
        leaves.start += 1 << level;
    }
    Ok(peaks)
}

/// Returns the root over these peaks. RFC 6962 joins them from the right.
fn join(peaks: &[NodeHash]) -> NodeHash {
    let joined = peaks.iter().copied().rev().reduce(|right, left| NodeHash::parent(left, right));
    joined.unwrap_or_else(NodeHash::empty)
}

/// The right edge of a tree: all that is needed to extend it, in logarithmic space.
#[derive(Clone, Debug, Default)]
pub struct Frontier {
    size: u64,
    peaks: Vec<NodeHash>,
}

impl Frontier {
    /// Reads the edge that a stored tree had at `size`.
    pub fn load<N: Nodes>(nodes: &N, size: u64) -> Result<Self, N::Error> {
        Ok(Self { size, peaks: peaks(nodes, 0..size)? })
    }

    /// Takes up an edge from its [`peaks`](Self::peaks). `None` if a tree of `size` has another number of them.
    pub fn from_peaks(size: u64, peaks: Vec<NodeHash>) -> Option<Self> {
        // A tree has one peak for each bit that is set in its size.
        if peaks.len() == size.count_ones() as usize { Some(Self { size, peaks }) } else { None }
    }

    /// The roots of the fewest complete subtrees that cover all leaves, from the left.
    pub fn peaks(&self) -> &[NodeHash] {
        &self.peaks
    }

    /// Adds a leaf, and tells `completed` of each subtree that it completes, itself first.
    pub fn push(&mut self, leaf: LeafHash, mut completed: impl FnMut(Position, NodeHash)) {
        let mut node = NodeHash::from(leaf);
        completed(Position { level: 0, index: self.size }, node);
        // Like a carry in binary addition, the new leaf merges with one peak for each trailing one of the size.
        for level in 1..=self.size.trailing_ones() {
            node = NodeHash::parent(self.peaks.pop().expect("a peak for each set bit"), node);
            completed(Position { level, index: self.size >> level }, node);
        }
        self.peaks.push(node);
        self.size += 1;
    }

    /// The number of leaves.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The present size and root.
    pub fn head(&self) -> TreeHead {
        TreeHead { size: self.size, root: join(&self.peaks) }
    }
}

/// A whole tree in memory, at 36 bytes a leaf.
#[derive(Clone, Debug, Default)]
pub struct Tree {
    frontier: Frontier,
    levels: Vec<Vec<NodeHash>>,
}

/// To save memory, a [`Tree`] does not keep the nodes of these levels. It hashes them again when they are asked for,
/// which is rare.
const UNKEPT_LEVELS: Range<u32> = 1..4;

impl Tree {
    /// Adds a leaf.
    pub fn push(&mut self, leaf: LeafHash) {
        self.frontier.push(leaf, |Position { level, .. }, node| {
            // Levels are completed from the bottom, so a new one is always the next.
            if self.levels.len() == level as usize {
                self.levels.push(Vec::new());
            }
            if !UNKEPT_LEVELS.contains(&level) {
                self.levels[level as usize].push(node);
            }
        });
    }

    /// The number of leaves.
    pub fn size(&self) -> u64 {
        self.frontier.size
    }

    /// The present size and root.
    pub fn head(&self) -> TreeHead {
        self.frontier.head()
    }

    /// Whether the tree once had this head, so that it extends the log that the head describes.
    pub fn extends(&self, head: &TreeHead) -> bool {
        head.size <= self.size() && self.head_at(head.size) == Ok(*head)
    }

    /// Whether `leaf` stands at `index`.
    pub fn has_leaf(&self, index: u64, leaf: LeafHash) -> bool {
        index < self.size() && self.node(Position { level: 0, index }) == Ok(leaf.into())
    }
}

impl Nodes for Tree {
    type Error = Infallible;

    fn node(&self, Position { level, index }: Position) -> Result<NodeHash, Infallible> {
        if UNKEPT_LEVELS.contains(&level) {
            let child = |index| self.node(Position { level: level - 1, index });
            return Ok(NodeHash::parent(child(2 * index)?, child(2 * index + 1)?));
        }
        Ok(self.levels[level as usize][index as usize])
    }
}

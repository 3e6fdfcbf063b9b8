//! The Merkle tree over a log's entries (RFC 6962, section 2.1).

mod proof;
mod tree;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use proof::{ProofError, prove_consistency, prove_inclusion, verify_consistency, verify_inclusion};
pub use tree::{Frontier, Nodes, Position, Tree};

use crate::digest::{hex_bytes, sha256};

hex_bytes!(
    /// The hash of one entry, as a leaf.
    LeafHash, 32, 64
);
hex_bytes!(
    /// The hash of a whole tree or of a subtree.
    NodeHash, 32, 64
);

impl LeafHash {
    /// Hashes an entry's line, without its newline.
    pub fn of(entry: &[u8]) -> Self {
        // The tag stops an entry from posing as an interior node.
        Self(sha256(&[&[0x00], entry]))
    }
}

impl NodeHash {
    /// The root of the tree with no leaves.
    fn empty() -> Self {
        Self(sha256(&[]))
    }

    /// The parent of two subtrees.
    pub fn parent(left: Self, right: Self) -> Self {
        Self(sha256(&[&[0x01], &left.0, &right.0]))
    }
}

/// A leaf is the tree of size one.
impl From<LeafHash> for NodeHash {
    fn from(leaf: LeafHash) -> Self {
        Self(leaf.0)
    }
}

/// Commits to the first events of a log, and to their order.
// The fields stand in canonical order, as an `Event`'s do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct TreeHead {
    /// The root of the Merkle tree over their entries.
    pub root: NodeHash,
    /// How many events.
    pub size: u64,
}

//! Inclusion and consistency proofs (RFC 6962, sections 2.1.1 and 2.1.2).
//!
//! Both kinds are the siblings met on the way down from the root, listed from the bottom. So one
//! walk, [`descend`], gives the prover the subtrees to hash and the verifier the side of each.

use std::ops::Range;

use super::{LeafHash, NodeHash, Nodes, TreeHead, tree::subtree};

/// A proof that does not prove its claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ProofError {
    /// The index or the older size lies outside the tree.
    #[error("the proof is about a position outside the tree")]
    OutOfRange,
    /// It has too few hashes, or too many.
    #[error("the proof has the wrong number of hashes")]
    WrongLength,
    /// It leads to another root.
    #[error("the proof leads to another root")]
    WrongRoot,
}

/// A way down from the root of a tree. Each subtree is named by the range of its leaves.
struct Descent {
    /// The subtree at which the way ends.
    end: Range<u64>,
    /// The subtrees that branch off on the way, lowest first.
    siblings: Vec<Range<u64>>,
}

/// Walks from the root of a tree of `size` leaves toward `leaf`, until `has_arrived` accepts a subtree.
fn descend(size: u64, leaf: u64, has_arrived: impl Fn(&Range<u64>) -> bool) -> Descent {
    let mut here = 0..size;
    let mut siblings = Vec::new();
    while !has_arrived(&here) {
        // The left child has the largest power of two of leaves that still leaves one for the right child.
        let middle = here.start + (1 << (here.end - here.start - 1).ilog2());
        if leaf < middle {
            siblings.push(middle..here.end);
            here.end = middle;
        } else {
            siblings.push(here.start..middle);
            here.start = middle;
        }
    }
    siblings.reverse();
    Descent { end: here, siblings }
}

/// Returns the subtrees that branch off on the way to a leaf, lowest first.
fn path_to_leaf(index: u64, size: u64) -> Vec<Range<u64>> {
    descend(size, index, |here| here.end - here.start == 1).siblings
}

/// The way down to the largest subtree that ends where the old tree does.
fn path_to_edge(old: u64, new: u64) -> Descent {
    descend(new, old - 1, |here| here.end == old)
}

/// Proves that leaf `index` is in the tree of `size` leaves.
///
/// # Panics
/// Unless `index < size`.
pub fn prove_inclusion<N: Nodes>(nodes: &N, index: u64, size: u64) -> Result<Vec<NodeHash>, N::Error> {
    assert!(index < size, "leaf {index} is not in a tree of {size}");
    path_to_leaf(index, size).into_iter().map(|sibling| subtree(nodes, sibling)).collect()
}

/// Checks that `leaf` stands at `index` in the tree with the given head.
pub fn verify_inclusion(
    leaf: LeafHash,
    index: u64,
    head: &TreeHead,
    proof: &[NodeHash],
) -> Result<(), ProofError> {
    if index >= head.size {
        return Err(ProofError::OutOfRange);
    }
    let siblings = path_to_leaf(index, head.size);
    if siblings.len() != proof.len() {
        return Err(ProofError::WrongLength);
    }
    let mut root = NodeHash::from(leaf);
    for (sibling, &hash) in siblings.iter().zip(proof) {
        let is_on_the_right = sibling.start > index;
        root = if is_on_the_right { NodeHash::parent(root, hash) } else { NodeHash::parent(hash, root) };
    }
    if root == head.root { Ok(()) } else { Err(ProofError::WrongRoot) }
}

/// Proves that the tree of `new` leaves extends the tree of `old` leaves.
///
/// # Panics
/// Unless `0 < old <= new`.
pub fn prove_consistency<N: Nodes>(nodes: &N, old: u64, new: u64) -> Result<Vec<NodeHash>, N::Error> {
    assert!(0 < old && old <= new, "a tree of {new} does not extend one of {old}");
    let Descent { end: edge, siblings } = path_to_edge(old, new);
    let mut proof = Vec::new();
    // An edge that starts at 0 is the old tree itself, whose root the verifier has already.
    if edge.start > 0 {
        proof.push(subtree(nodes, edge)?);
    }
    for sibling in siblings {
        proof.push(subtree(nodes, sibling)?);
    }
    Ok(proof)
}

/// Checks that the tree with head `new` extends the one with head `old`.
///
/// Every tree extends the empty one, so a proof from size 0 shows nothing, and is refused.
pub fn verify_consistency(old: &TreeHead, new: &TreeHead, proof: &[NodeHash]) -> Result<(), ProofError> {
    if old.size == 0 || old.size > new.size {
        return Err(ProofError::OutOfRange);
    }
    let Descent { end: edge, siblings } = path_to_edge(old.size, new.size);
    // The proof starts with the edge's hash, unless the edge is the whole old tree.
    let (&start, proof) = match edge.start {
        0 => (&old.root, proof),
        _ => proof.split_first().ok_or(ProofError::WrongLength)?,
    };
    if siblings.len() != proof.len() {
        return Err(ProofError::WrongLength);
    }

    // Both roots are computed from the edge. A sibling on its left belongs to both trees, and one on its right
    // only to the new tree.
    let mut old_root = start;
    let mut new_root = start;
    for (sibling, &hash) in siblings.iter().zip(proof) {
        if sibling.start < old.size {
            old_root = NodeHash::parent(hash, old_root);
            new_root = NodeHash::parent(hash, new_root);
        } else {
            new_root = NodeHash::parent(new_root, hash);
        }
    }
    if old_root == old.root && new_root == new.root { Ok(()) } else { Err(ProofError::WrongRoot) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::merkle::{Frontier, Tree};

    const LARGEST: u64 = 34;

    fn leaf(index: u64) -> LeafHash {
        LeafHash::of(&index.to_be_bytes())
    }

    fn tree() -> Tree {
        let mut tree = Tree::default();
        for index in 0..LARGEST {
            tree.push(leaf(index));
        }
        tree
    }

    /// The proof with each hash damaged in turn, then with one too few and one too many.
    fn damaged(proof: &[NodeHash]) -> Vec<Vec<NodeHash>> {
        let other = NodeHash::from([0xee; 32]);
        let swapped = (0..proof.len()).map(|at| [&proof[..at], &[other], &proof[at + 1..]].concat());
        let shorter = proof.split_last().map(|(_, rest)| rest.to_vec());
        swapped.chain(shorter).chain([[proof, &[other]].concat()]).collect()
    }

    #[test]
    fn every_leaf_of_every_small_tree_is_proved_and_no_damaged_proof_is() {
        let tree = tree();
        for size in 1..=LARGEST {
            let Ok(head) = tree.head_at(size);
            for index in 0..size {
                let Ok(proof) = prove_inclusion(&tree, index, size);
                assert_eq!(verify_inclusion(leaf(index), index, &head, &proof), Ok(()));
                assert!(verify_inclusion(leaf(index + 1), index, &head, &proof).is_err());
                assert!(verify_inclusion(leaf(index), index + 1, &head, &proof).is_err());
                for proof in damaged(&proof) {
                    assert!(verify_inclusion(leaf(index), index, &head, &proof).is_err());
                }
            }
        }
    }

    #[test]
    fn every_prefix_of_every_small_tree_is_proved_and_no_damaged_proof_is() {
        let tree = tree();
        for new in 1..=LARGEST {
            for old in 1..=new {
                let Ok(proof) = prove_consistency(&tree, old, new);
                let Ok(old) = tree.head_at(old);
                let Ok(new) = tree.head_at(new);
                assert_eq!(verify_consistency(&old, &new, &proof), Ok(()));
                let fork = TreeHead { root: [0xee; 32].into(), ..old };
                assert!(verify_consistency(&fork, &new, &proof).is_err());
                for proof in damaged(&proof) {
                    assert!(verify_consistency(&old, &new, &proof).is_err());
                }
            }
        }
    }

    #[test]
    fn a_loaded_frontier_grows_into_the_same_tree() {
        let tree = tree();
        for size in 0..=LARGEST {
            let Ok(mut frontier) = Frontier::load(&tree, size);
            for index in size..LARGEST {
                frontier.push(leaf(index), |_, _| {});
            }
            assert_eq!(frontier.head(), tree.head());
        }
    }

    #[test]
    fn a_proof_from_the_empty_tree_or_a_larger_one_is_refused() {
        let tree = tree();
        let Ok(new) = tree.head_at(4);
        for size in [0, 5] {
            let Ok(old) = tree.head_at(size);
            assert_eq!(verify_consistency(&old, &new, &[]), Err(ProofError::OutOfRange));
        }
    }
}

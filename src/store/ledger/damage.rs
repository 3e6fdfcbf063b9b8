//! The ways in which a log can be wrong, as errors.

use ledger_schema::{
    EntryError,
    merkle::{Frontier, LeafHash, TreeHead},
};
use stagelog_replay::rules::Violation;

use super::REPAIR;
use crate::base::{
    error::{Error, Result},
    text::count,
};

const UPGRADE: &str = "upgrade stagelog";

pub fn forged(index: u64) -> Error {
    Error::damaged(format!("event {index} does not match its signature")).old_hint(REPAIR)
}

pub fn unreadable(index: u64, error: &EntryError) -> Error {
    let message = format!("event {index} cannot be read: {error}");
    match error {
        EntryError::Version(2..) => Error::unavailable(message).old_hint(UPGRADE),
        _ => Error::damaged(message).old_hint(REPAIR),
    }
}

pub fn broken_rule(index: u64, violation: Violation) -> Error {
    let message = format!("event {index} {violation}");
    match violation {
        Violation::UnknownCritical(_) => Error::unavailable(message).old_hint(UPGRADE),
        Violation::BadBody(error) if error.may_be_newer() => Error::unavailable(message).old_hint(UPGRADE),
        _ => Error::damaged(message).old_hint(REPAIR),
    }
}

/// The error for a journal that agrees with its checkpoint, but not with what this folder once held.
pub fn lost(known: TreeHead) -> Error {
    Error::damaged(format!("the journal no longer holds the {} events that this ledger had", known.size))
        .old_hint(format!("`stagelog verify` names the place; {REPAIR}"))
}

/// The error for a journal of `size` whole lines that does not give the checkpoint's `head`.
pub fn mismatch(size: u64, head: TreeHead) -> Error {
    Error::damaged(if size < head.size {
        format!(
            "the journal ends before event {size}, but the checkpoint signs {}",
            count(head.size, "event")
        )
    } else {
        format!("the journal's first {} are not those that the checkpoint signs", count(head.size, "event"))
    })
    .old_hint(REPAIR)
}

/// Passes on lines from an untrusted place. The last is an error unless all give `head`.
pub fn giving(
    head: TreeHead,
    lines: impl Iterator<Item = Result<Vec<u8>>>,
) -> impl Iterator<Item = Result<Vec<u8>>> {
    let mut frontier = Frontier::default();
    lines.map(move |line| {
        frontier.push(LeafHash::of(line.as_ref().map_err(Error::clone)?), |_, _| {});
        if frontier.size() == head.size && frontier.head() != head {
            Err(mismatch(head.size, head))
        } else {
            line
        }
    })
}

/// The head of the tree over the first `most` lines.
pub fn head_of(lines: impl Iterator<Item = Result<Vec<u8>>>, most: u64) -> Result<TreeHead> {
    let mut frontier = Frontier::default();
    for (_, line) in (0..most).zip(lines) {
        frontier.push(LeafHash::of(&line?), |_, _| {});
    }
    Ok(frontier.head())
}

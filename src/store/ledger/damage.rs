//! The ways in which a log can be wrong, and the checks of bare lines against a tree head.

use std::sync::Arc;

use ledger_schema::{
    EntryError, NoteError,
    merkle::{Frontier, LeafHash, TreeHead},
};
use stagelog_replay::rules::Violation;

use crate::base::{
    error::{Error, ErrorKind, Fact, Result},
    text::count,
};

/// Something is wrong with the events of a log or with its checkpoint, or this release is too old to tell.
#[derive(Debug, thiserror::Error)]
pub enum LogDamage {
    #[error("event {index} {fault}")]
    BadEvent { index: u64, fault: EventFault },
    #[error("event {index} is named as a key event, and is none")]
    NotAKeyEvent { index: u64 },
    #[error("the journal is missing or empty")]
    EmptyJournal,
    #[error("the journal ends before event {size}, but the checkpoint signs {}", count(*signed_size, "event"))]
    Truncated { size: u64, signed_size: u64 },
    #[error("the journal's first {} are not those that the checkpoint signs", count(*signed_size, "event"))]
    OtherEvents { signed_size: u64 },
    /// The journal agrees with its checkpoint, but not with what this folder once held.
    #[error("the journal no longer holds the {known_size} events that this ledger had")]
    RolledBack { known_size: u64 },
    #[error("the checkpoint is missing")]
    MissingCheckpoint,
    #[error("the checkpoint is not valid: {cause}")]
    InvalidCheckpoint { cause: NoteError },
}

/// What is wrong with one event. Each message follows words that name the event.
#[derive(Clone, Debug, thiserror::Error)]
pub enum EventFault {
    #[error("does not match its signature")]
    Forged,
    #[error("is cut short or overwritten")]
    Torn,
    #[error("cannot be read: {cause}")]
    Unreadable { cause: String, is_newer_format: bool },
    #[error("{violation}")]
    BrokenRule { violation: Arc<Violation> },
    #[error("differs between the journal and the sled log")]
    CopiesDiffer,
    #[error("is in the sled log, but not in the journal")]
    OnlyInSledLog,
}

impl EventFault {
    /// Returns whether a later release may have written the event. If so, this one cannot judge it.
    pub fn may_be_newer(&self) -> bool {
        match self {
            Self::Unreadable { is_newer_format, .. } => *is_newer_format,
            Self::BrokenRule { violation } => match &**violation {
                Violation::UnknownCritical(_) => true,
                Violation::BadBody(error) => error.may_be_newer(),
                _ => false,
            },
            Self::Forged | Self::Torn | Self::CopiesDiffer | Self::OnlyInSledLog => false,
        }
    }

    pub fn kind(&self) -> ErrorKind {
        if self.may_be_newer() { ErrorKind::Unavailable } else { ErrorKind::Damaged }
    }

    /// Returns this fault as the error of the event at `index`.
    pub fn of_event(self, index: u64) -> Error {
        LogDamage::BadEvent { index, fault: self }.into()
    }
}

impl LogDamage {
    /// Returns whether the ledger's owner may undo this damage from the other copy of the log.
    pub fn is_repairable(&self) -> bool {
        match self {
            Self::BadEvent { fault, .. } => !fault.may_be_newer(),
            Self::NotAKeyEvent { .. } => false,
            Self::EmptyJournal
            | Self::Truncated { .. }
            | Self::OtherEvents { .. }
            | Self::RolledBack { .. }
            | Self::MissingCheckpoint
            | Self::InvalidCheckpoint { .. } => true,
        }
    }
}

impl Fact for LogDamage {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::BadEvent { fault, .. } => fault.kind(),
            Self::NotAKeyEvent { .. }
            | Self::EmptyJournal
            | Self::Truncated { .. }
            | Self::OtherEvents { .. }
            | Self::RolledBack { .. }
            | Self::MissingCheckpoint
            | Self::InvalidCheckpoint { .. } => ErrorKind::Damaged,
        }
    }
}

/// Returns whether `error` is damage to a log that only its owner could repair. Someone who holds a copy, an
/// export or a proof cannot.
pub fn is_repairable(error: &Error) -> bool {
    error.fact::<LogDamage>().is_some_and(LogDamage::is_repairable)
}

pub fn forged(index: u64) -> Error {
    EventFault::Forged.of_event(index)
}

pub fn unreadable(index: u64, error: &EntryError) -> Error {
    let is_newer_format = matches!(error, EntryError::Version(2..));
    EventFault::Unreadable { cause: error.to_string(), is_newer_format }.of_event(index)
}

pub fn broken_rule(index: u64, violation: Violation) -> Error {
    EventFault::BrokenRule { violation: Arc::new(violation) }.of_event(index)
}

/// Returns the error for a journal of `size` whole lines that does not give the checkpoint's `head`.
pub fn mismatch(size: u64, head: TreeHead) -> Error {
    if size < head.size {
        LogDamage::Truncated { size, signed_size: head.size }.into()
    } else {
        LogDamage::OtherEvents { signed_size: head.size }.into()
    }
}

/// Passes on lines from an untrusted place. The last that `head` covers becomes an error, unless they give `head`.
pub fn giving(
    head: TreeHead,
    lines: impl Iterator<Item = Result<Vec<u8>>>,
) -> impl Iterator<Item = Result<Vec<u8>>> {
    let mut frontier = Frontier::default();
    lines.map(move |line| {
        let line = line?;
        frontier.push(LeafHash::of(&line), |_, _| {});
        if frontier.size() == head.size && frontier.head() != head {
            return Err(mismatch(head.size, head));
        }
        Ok(line)
    })
}

/// Returns the head of the tree over the first `most` lines, or over all if there are fewer.
pub fn head_of(lines: impl Iterator<Item = Result<Vec<u8>>>, most: u64) -> Result<TreeHead> {
    let mut frontier = Frontier::default();
    for (_, line) in (0..most).zip(lines) {
        frontier.push(LeafHash::of(&line?), |_, _| {});
    }
    Ok(frontier.head())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(texts: &[&str]) -> impl Iterator<Item = Result<Vec<u8>>> {
        texts.iter().map(|text| Ok(text.as_bytes().to_vec()))
    }

    #[test]
    fn lines_that_do_not_give_the_head_end_in_an_error() {
        let head = head_of(lines(&["a", "b", "c"]), 2).unwrap();
        assert!(giving(head, lines(&["a", "b"])).all(|line| line.is_ok()));
        let passed: Vec<_> = giving(head, lines(&["x", "b"])).map(|line| line.is_ok()).collect();
        assert_eq!(passed, [true, false]);
    }

    #[test]
    fn an_event_of_a_later_release_is_not_damage() {
        let newer = unreadable(3, &EntryError::Version(2));
        assert_eq!(newer.kind(), ErrorKind::Unavailable);
        assert!(!is_repairable(&newer));
        assert_eq!(broken_rule(3, Violation::UnknownCritical("k".into())).kind(), ErrorKind::Unavailable);
        assert_eq!(unreadable(3, &EntryError::Version(0)).kind(), ErrorKind::Damaged);
        assert!(is_repairable(&forged(3).at("a file")));
    }
}

//! The audit of a log. It runs nothing, trusts no cache of the ledger's, and says what it left unchecked.
//!
//! [`Audit::read`] does what is the same for a ledger's folder and for an export. `folder` adds what only a folder
//! has, and `review` chooses the audit that `stagelog verify` was asked for.

pub mod anchors;
mod entries;
pub mod error;
mod folder;
pub mod objects;
pub mod review;
mod state;
#[cfg(test)]
mod tests;

use ledger_schema::{Checkpoint, PublicKey};
use stagelog_replay::{Logged, rules::Rules};

use self::error::VerifyError;
pub use self::{anchors::Witnesses, state::AuditState};
use crate::{
    base::{
        error::{Error, ErrorKind, Result},
        text::count,
    },
    store::{
        ledger::{Keyring, Line, SignedCheckpoint, damage, journal::LinePlace},
        objects::Objects,
    },
};

/// Where the lines that an audit reads come from.
#[derive(Clone, Copy)]
pub enum LineSource {
    /// The journal in a ledger's folder.
    Journal,
    /// The bundles of an export, which has no journal.
    Export,
}

impl LineSource {
    fn name(self) -> &'static str {
        match self {
            Self::Journal => "the journal",
            Self::Export => "the entries",
        }
    }
}

/// A log that is to be audited.
pub struct LogUnderAudit<'a, L> {
    pub source: LineSource,
    /// The lines that the audit's state does not have yet.
    pub lines: L,
    pub checkpoint: Result<SignedCheckpoint>,
    pub objects: &'a Objects,
}

/// What to check beyond the events and the checkpoint.
#[derive(Clone, Default)]
pub struct Checks {
    /// The key that must have founded the ledger.
    pub trust: Option<PublicKey>,
    /// An earlier checkpoint that the log must extend.
    pub since: Option<SignedCheckpoint>,
    /// Whether the auditor keeps this audit's checkpoint for the next one, and so need not be told to.
    pub keeps_checkpoint: bool,
    pub witnesses: Witnesses,
    /// Whether to rehash every object that an event refers to.
    pub objects: bool,
    /// Whether to hold the sled log against the journal, or an export's tiles against its entries.
    pub second_copy: bool,
    /// Whether to hold the journal against the size and root that this folder last noted, which is far quicker.
    pub seal: bool,
}

/// What an audit has found. The log has passed if there are no problems.
#[derive(Default)]
pub struct Audit {
    /// The ledger's keys. They are absent if event 0 is too damaged to give any.
    pub keyring: Option<Keyring>,
    /// The log's checkpoint, unless it is missing or is known to be invalid.
    pub checkpoint: Option<SignedCheckpoint>,
    /// The number of events that the checkpoint covers, or without one, that the journal has.
    pub events: u64,
    /// Once the audit is finished, the first bad event comes first.
    pub problems: Vec<Problem>,
    /// Whether the log has validly signed what contradicts the auditor's checkpoint.
    pub conflicts: bool,
    /// What was checked, in words for the user.
    pub checked: Vec<String>,
    /// What was not checked, in words for the user.
    pub unchecked: Vec<String>,
}

pub struct Problem {
    /// The event at fault, if it is one.
    pub index: Option<u64>,
    pub error: Error,
}

impl Problem {
    /// Returns the problem of the event at `index`, with the place of its line before the message.
    pub fn at(index: u64, place: &LinePlace, error: Error) -> Self {
        Self { index: Some(index), error: error.at(place) }
    }
}

impl Audit {
    /// Returns the kind of the gravest problem, or `None` if the log has passed.
    pub fn worst(&self) -> Option<ErrorKind> {
        self.problems.iter().map(|problem| problem.error.kind()).max()
    }

    /// Returns the rules of a ledger that passed, or else the first of its gravest problems.
    pub fn passed(self) -> Result<Rules> {
        let (keyring, _) = self.into_parts()?;
        Ok(keyring.rules)
    }

    /// Like [`Self::passed`], but returns the keys and the checkpoint.
    pub fn into_parts(self) -> Result<(Keyring, SignedCheckpoint)> {
        let worst = self.worst();
        match self.problems.into_iter().find(|problem| Some(problem.error.kind()) == worst) {
            Some(problem) => Err(problem.error),
            None => Ok(self.keyring.zip(self.checkpoint).expect("a log without them has a problem")),
        }
    }

    pub fn problem(&mut self, index: Option<u64>, error: Error) {
        self.problems.push(Problem { index, error });
    }

    /// Marks the problems that a repair could mend as someone else's, because the auditor cannot repair their log.
    pub fn disown(&mut self) {
        for problem in &mut self.problems {
            if damage::is_repairable(&problem.error) || objects::is_repairable(&problem.error) {
                problem.error = VerifyError::NotOursToRepair { source: problem.error.clone() }.into();
            }
        }
    }

    /// Checks each line, and all of them against the checkpoint and the auditor's anchors. It shows `visit` each
    /// event that the checkpoint covers.
    ///
    /// Returns false if event 0 founds no ledger. It fails only if this host does, or `visit`: all that is wrong with
    /// the log becomes a problem.
    pub fn read(
        &mut self,
        log: LogUnderAudit<'_, impl Iterator<Item = Result<Line>>>,
        state: &mut AuditState,
        checks: &Checks,
        visit: impl FnMut(&Logged) -> Result<()>,
    ) -> Result<bool> {
        let LogUnderAudit { source, lines, checkpoint, objects } = log;
        let mut lines = lines.peekable();
        let first_line = lines.peek().map(|line| line.as_ref().map_err(Error::clone)).transpose()?;
        let rules = match state.rules(first_line, objects) {
            Ok(rules) => rules,
            Err(error) => {
                self.problem(Some(0), error);
                return Ok(false);
            }
        };

        // The events come before the checkpoint's signature, because they say which keys may have made it.
        let signed_size = checkpoint.as_ref().map_or(0, |checkpoint| checkpoint.head.size);
        let old_size = state.size();
        if old_size > 0 && old_size == signed_size {
            state.note_nothing_is_new();
        }
        let entries = entries::check(objects, &rules, state, lines, signed_size, visit)?;
        let keyring = Keyring { store: rules.keys_in(state.rule_state())?, rules };
        let first_bad_event = entries.problem.as_ref().and_then(|problem| problem.index);
        let checkpoint =
            checkpoint.and_then(|checkpoint| check_signer(checkpoint, &keyring, first_bad_event));
        self.problems.extend(entries.problem);

        self.events = match &checkpoint {
            Ok(checkpoint) => checkpoint.head.size.min(state.size()),
            Err(_) => state.size(),
        };
        let events = count(self.events.saturating_sub(old_size), "event");
        self.checked.push(match old_size {
            0 => format!("the hash, signature and chain of {events}"),
            _ => {
                format!("the hash, signature and chain of the {events} since your checkpoint, and all rules")
            }
        });
        self.hold_against_checkpoint(source, state, checkpoint)?;
        if state.size() > self.events || entries.ends_torn {
            self.unchecked.push(
                "the end of the journal, past the checkpoint: an append is under way, or was interrupted"
                    .into(),
            );
        }
        anchors::check(self, &keyring, checks, |head| state.extends(head))?;
        self.keyring = Some(keyring);
        Ok(true)
    }

    /// Notes whether the lines are those that the checkpoint signs.
    fn hold_against_checkpoint(
        &mut self,
        source: LineSource,
        state: &AuditState,
        checkpoint: Result<SignedCheckpoint>,
    ) -> Result<()> {
        let checkpoint = match checkpoint {
            Ok(checkpoint) => checkpoint,
            Err(error) => {
                self.problem(None, error);
                return Ok(());
            }
        };
        let head = checkpoint.head;
        self.checkpoint = Some(checkpoint);
        if state.extends(&head)? {
            self.checked.push(format!("{}, against the signed checkpoint", source.name()));
        } else {
            // A short journal is at fault where it ends. A root alone does not tell which event was changed.
            let first_missing = if state.size() < head.size { Some(state.size()) } else { None };
            self.problem(first_missing, damage::mismatch(state.size(), head));
        }
        Ok(())
    }

    /// Puts the problems in the order of their events, with those of the whole log last.
    pub fn finish(mut self) -> Self {
        self.problems.sort_by_key(|problem| problem.index.unwrap_or(u64::MAX));
        self
    }
}

/// Refuses a checkpoint that no log key has signed, unless a bad event has hidden which keys count.
fn check_signer(
    checkpoint: SignedCheckpoint,
    keyring: &Keyring,
    first_bad_event: Option<u64>,
) -> Result<SignedCheckpoint> {
    let Err(error) = checkpoint.check(&keyring.rules, &keyring.store) else { return Ok(checkpoint) };
    // Nothing is folded from a bad event on. If the checkpoint rests on a key event there, its failure is only an
    // echo of that event, which fails the audit by itself.
    let last_key_event = Checkpoint::claimed_key_event(&checkpoint.note);
    let rests_on_unread_keys =
        last_key_event < checkpoint.head.size && first_bad_event.is_some_and(|bad| bad <= last_key_event);
    if rests_on_unread_keys { Ok(checkpoint) } else { Err(error) }
}

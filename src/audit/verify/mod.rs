//! The audit of a log. It runs nothing, trusts no cache, and says what it left unchecked.

pub mod anchors;
pub mod entries;
mod folder;
pub mod objects;

use ledger_schema::{PublicKey, merkle::Tree};
use stagelog_replay::{Logged, rules::Rules};

pub use self::anchors::Witnesses;
use crate::{
    base::{
        error::{Error, Exit, Result},
        text::count,
    },
    store::{
        ledger,
        ledger::{Keyring, Line, REPAIR, SignedCheckpoint, damage::mismatch, journal::Place},
        objects::Objects,
    },
};

/// What to check beyond the events and the checkpoint.
#[derive(Clone, Default)]
pub struct Checks {
    /// The key that must have founded the ledger.
    pub trust: Option<PublicKey>,
    /// An earlier checkpoint that the log must extend.
    pub since: Option<SignedCheckpoint>,
    pub witnesses: Witnesses,
    /// Rehash every object that an event refers to.
    pub objects: bool,
    /// Hold the sled log against the journal, or an export's tiles against its entries.
    pub second_copy: bool,
    /// Hold the journal against the size and root that this folder last noted, which is far quicker.
    pub seal: bool,
}

#[derive(Default)]
pub struct Audit {
    /// Absent if event 0 is too damaged to give any keys.
    pub keyring: Option<Keyring>,
    /// The checkpoint, if it is valid.
    pub checkpoint: Option<SignedCheckpoint>,
    /// The events that the checkpoint covers, or without one, those in the journal.
    pub events: u64,
    /// The first bad event comes first.
    pub problems: Vec<Problem>,
    /// The log has validly signed what contradicts the auditor's checkpoint.
    pub conflicts: bool,
    pub checked: Vec<String>,
    pub unchecked: Vec<String>,
}

pub struct Problem {
    pub index: Option<u64>,
    pub error: Error,
}

impl Problem {
    pub fn at(index: u64, place: &Place, error: Error) -> Self {
        Self { index: Some(index), error: error.at(place) }
    }
}

impl Audit {
    pub fn exit(&self) -> Exit {
        self.problems.iter().map(|problem| problem.error.exit).max().unwrap_or(Exit::Success)
    }

    /// The rules of a ledger that passed, or else its gravest problem.
    pub fn passed(self) -> Result<Rules> {
        self.into_parts().map(|(keyring, _)| keyring.rules)
    }

    /// Like [`Self::passed`], with the keys and the checkpoint.
    pub fn into_parts(self) -> Result<(Keyring, SignedCheckpoint)> {
        let exit = self.exit();
        match self.problems.into_iter().find(|problem| problem.error.exit == exit) {
            Some(problem) => Err(problem.error),
            None => Ok(self.keyring.zip(self.checkpoint).expect("a log without them has a problem")),
        }
    }

    pub fn problem(&mut self, index: Option<u64>, error: Error) {
        self.problems.push(Problem { index, error });
    }

    /// Someone else's log is not ours to repair.
    pub fn disown(&mut self) {
        for Problem { error, .. } in &mut self.problems {
            if error.hint.as_ref().is_some_and(|hint| hint.contains("stagelog repair")) {
                let is_absent = error.exit == Exit::Unavailable;
                let cure = if is_absent {
                    "ask its owner for an export that has its objects"
                } else {
                    "keep this copy as evidence, and ask its owner for a sound one"
                };
                error.hint = Some(cure.to_owned());
            }
        }
    }

    /// Checks each line, and all against the checkpoint and the auditor's anchors. Gives the tree of the lines.
    pub fn read(
        &mut self,
        lines: impl Iterator<Item = Result<Line>>,
        claim: Result<SignedCheckpoint>,
        objects: &Objects,
        checks: &Checks,
        visit: impl FnMut(&Logged) -> Result<()>,
    ) -> Result<Option<Tree>> {
        let mut lines = lines.peekable();
        let rules = match lines.peek() {
            Some(first) => ledger::founded_by(first.as_ref().map_err(Error::clone)?, objects),
            None => Err(Error::damaged("the journal is missing or empty").old_hint(REPAIR)),
        };
        let Ok(rules) = rules.map_err(|error| self.problem(Some(0), error)) else { return Ok(None) };
        let mut keyring = Keyring { rules, store: Default::default() };
        let entries::Read { tree, problem, torn } =
            entries::check(objects, &mut keyring, lines, claim.as_ref().ok().map(|claim| claim.head), visit)?;
        // Past a bad event, nothing says which keys count.
        let is_unread = |claim: &SignedCheckpoint| {
            let last = ledger_schema::Checkpoint::claimed_key_event(&claim.note);
            last < claim.head.size
                && problem.as_ref().and_then(|problem| problem.index).is_some_and(|index| index <= last)
        };
        let claim = claim.and_then(|claim| match claim.check(&keyring.rules, &keyring.store) {
            Err(error) if !is_unread(&claim) => Err(error),
            _ => Ok(claim),
        });
        self.problems.extend(problem);
        self.events = claim.as_ref().map_or(tree.size(), |claim| claim.head.size.min(tree.size()));
        self.checked.push(format!("the hash, signature and chain of {}", count(self.events, "event")));

        match &claim {
            Ok(SignedCheckpoint { head, .. }) if tree.extends(head) => {
                self.checked.push("the journal, against the signed checkpoint".into())
            }
            Ok(SignedCheckpoint { head, .. }) => {
                self.problem((tree.size() < head.size).then(|| tree.size()), mismatch(tree.size(), *head))
            }
            Err(error) => self.problem(None, error.clone()),
        }
        if tree.size() > self.events || torn {
            self.unchecked.push(
                "the end of the journal, past the checkpoint: an append is under way, or was interrupted"
                    .into(),
            );
        }
        self.checkpoint = claim.ok();
        anchors::check(self, &keyring, checks, |head| Ok(tree.extends(head)))?;
        self.keyring = Some(keyring);
        Ok(Some(tree))
    }

    pub fn finish(mut self) -> Self {
        self.problems.sort_by_key(|problem| problem.index.unwrap_or(u64::MAX));
        self
    }
}

//! The audit of a ledger. It runs nothing, trusts no cache, and says what it left unchecked.

mod entries;
pub(super) mod objects;

use ledger_schema::{
    Checkpoint, EntryError, Note, PublicKey,
    merkle::{LeafHash, Tree, TreeHead},
};
use stagelog_replay::{
    Logged,
    rules::{Rules, Violation},
};

use super::{Dump, Ledger, REPAIR, inventory::Inventory, journal::Place, probe::Probe, seal::Seal};
use crate::{
    error::{Error, Exit, Result},
    terminal::count,
};

/// What to check beyond the journal and the checkpoint.
#[derive(Default)]
pub struct Checks {
    /// The key that must have founded the ledger.
    pub trust: Option<PublicKey>,
    /// An earlier checkpoint that the log must extend.
    pub since: Option<Note>,
    /// Rehash every object that an event refers to.
    pub objects: bool,
    /// Hold the sled log against the journal.
    pub second_copy: bool,
    /// Hold the journal against the size and root that this folder last noted, which is far quicker.
    pub seal: bool,
}

#[derive(Default)]
pub struct Audit {
    /// Absent if event 0 is too damaged to give any.
    pub rules: Option<Rules>,
    /// What the checkpoint signs, if it is valid.
    pub head: Option<TreeHead>,
    /// The events that the checkpoint covers, or without one, those in the journal.
    pub events: u64,
    /// The first bad event comes first.
    pub problems: Vec<Problem>,
    pub checked: Vec<String>,
    pub unchecked: Vec<String>,
}

pub struct Problem {
    pub index: Option<u64>,
    pub error: Error,
}

impl Problem {
    fn at(index: u64, place: &Place, error: Error) -> Self {
        Self { index: Some(index), error: error.at(place) }
    }
}

impl Audit {
    pub fn exit(&self) -> Exit {
        self.problems.iter().map(|problem| problem.error.exit).max().unwrap_or(Exit::Success)
    }

    /// The rules of a ledger that passed, or else its gravest problem.
    pub fn passed(self) -> Result<Rules> {
        let exit = self.exit();
        match self.problems.into_iter().find(|problem| problem.error.exit == exit) {
            Some(problem) => Err(problem.error),
            None => Ok(self.rules.expect("a ledger without rules has a problem")),
        }
    }

    fn problem(&mut self, index: Option<u64>, error: Error) {
        self.problems.push(Problem { index, error });
    }
}

impl Ledger {
    /// Audits the ledger, and shows `visit` each event that the checkpoint covers. What it gathers
    /// may be believed only if the audit passes.
    pub fn verify(&self, checks: &Checks, mut visit: impl FnMut(&Logged) -> Result<()>) -> Result<Audit> {
        let mut audit = Audit::default();
        let sled = self.folder.join("log");
        let compares = checks.second_copy && self.is_writable();
        // What `gc` drops meanwhile would look lost. Someone else's folder is not written to, even for a lock.
        let _store = (compares && checks.objects).then(|| self.objects.share()).transpose()?;
        // Even with no lock, the journal holds all that the checkpoint covers if that is read first.
        let lock = compares.then(|| super::lock(&self.folder)).transpose()?;
        let sealed = checks.seal.then(|| Seal::read(&self.folder)).flatten();
        let rules = self.rules();
        let checkpoint = rules.as_ref().ok().map(|rules| self.checkpoint_under(rules));
        let lines = self.journal().lines()?;
        let probe = (compares && sled.is_dir()).then(|| Probe::start(&sled, Dump::Leaves));
        drop(lock);

        let (rules, checkpoint) = match rules {
            Ok(rules) => (rules, checkpoint.expect("it is read when there are rules")),
            Err(error) => {
                audit.problem(Some(0), error);
                return Ok(audit);
            }
        };
        audit.head = checkpoint.as_ref().ok().map(|(_, head)| *head);
        let mut inventory = Inventory::default();
        let read = entries::check(self, &rules, lines, audit.head, |logged| {
            if checks.objects {
                inventory.note(logged);
            }
            visit(logged)
        })?;
        let tree = read.tree;
        audit.events = audit.head.map_or(tree.size(), |head| head.size.min(tree.size()));
        audit.problems.extend(read.problem);
        audit.checked.push(format!("the hash, signature and chain of {}", count(audit.events, "event")));

        let second_copy = probe.map(|probe| compare_copies(probe?, &tree));
        match second_copy {
            Some(Ok(Copy::Differs(problem))) => audit.problems.push(problem),
            Some(Ok(Copy::Agrees(size))) if size >= audit.events => {
                audit.checked.push("the sled log, against the journal".into())
            }
            Some(Ok(Copy::Agrees(size))) => audit
                .unchecked
                .push(format!("the sled log past its {}: it has yet to catch up", count(size, "event"))),
            Some(Ok(Copy::Unreadable)) => audit
                .unchecked
                .push("the sled log, which is unreadable; `stagelog repair` rebuilds it".into()),
            Some(Err(error)) => audit.unchecked.push(format!("the sled log: {error}")),
            None if compares => {
                audit.unchecked.push("the sled log: there is none yet, so only the journal was read".into())
            }
            None => audit.unchecked.push(
                "the sled log: this ledger is foreign or read-only, so only the journal was read".into(),
            ),
        }
        match checkpoint {
            Ok((_, head)) if tree.extends(&head) => {
                audit.checked.push("the journal, against the signed checkpoint".into())
            }
            Ok((_, head)) => {
                audit.problem((tree.size() < head.size).then(|| tree.size()), mismatch(tree.size(), head))
            }
            Err(error) => audit.problem(None, error),
        }
        if let Some(seal) = sealed.filter(|seal| audit.problems.is_empty() && !tree.extends(&seal.head)) {
            audit.problem(None, lost(seal.head));
        }
        if tree.size() > audit.events || read.torn {
            audit.unchecked.push(
                "the end of the journal, past the checkpoint: an append is under way, or was interrupted"
                    .into(),
            );
        }
        check_trust(&mut audit, &rules, checks.trust);
        check_since(&mut audit, &rules, checks.since.as_ref(), &tree);
        if checks.objects {
            objects::survey(&inventory, &self.objects).report(&mut audit);
        } else {
            audit.unchecked.push("the stored objects; pass --objects to rehash them".into());
        }
        audit.problems.sort_by_key(|problem| problem.index.unwrap_or(u64::MAX));
        audit.rules = Some(rules);
        Ok(audit)
    }
}

enum Copy {
    /// It holds this many events, and the journal starts with them.
    Agrees(u64),
    Differs(Problem),
    Unreadable,
}

fn compare_copies(mut probe: Probe, journal: &Tree) -> Result<Copy> {
    if !probe.wait() {
        return Ok(Copy::Unreadable);
    }
    let mut size = 0;
    for line in probe.lines()? {
        let leaf: LeafHash = String::from_utf8_lossy(&line?).parse()?;
        if !journal.has_leaf(size, leaf) {
            let how = if size < journal.size() {
                "differs between the journal and the sled log"
            } else {
                "is in the sled log, but not in the journal"
            };
            let error = Error::damaged(format!("event {size} {how}")).hint(REPAIR);
            return Ok(Copy::Differs(Problem { index: Some(size), error }));
        }
        size += 1;
    }
    Ok(Copy::Agrees(size))
}

fn check_trust(audit: &mut Audit, rules: &Rules, trust: Option<PublicKey>) {
    match trust {
        Some(key) if key == rules.founder().key() => {
            audit.checked.push("the founder's key, against the one you trust".into())
        }
        Some(_) => {
            let error = Error::damaged(format!(
                "event 0 is signed by {}, which is not the key you trust",
                rules.founder()
            ));
            audit.problem(
                Some(0),
                error.hint("confirm the key with its owner; if yours is right, this is not their ledger"),
            );
        }
        None => audit
            .unchecked
            .push("who signed: the ledger was only checked against itself; pass --trust KEY".into()),
    }
}

fn check_since(audit: &mut Audit, rules: &Rules, since: Option<&Note>, tree: &Tree) {
    const EVIDENCE: &str = "keep both checkpoints as evidence";
    match since.map(|note| Checkpoint::open(note, rules.founder())) {
        Some(Ok(Checkpoint { head, .. })) if head.size > audit.events => {
            let message = format!("the ledger was rolled back: it had {}, and has {}", count(head.size, "event"), audit.events);
            audit.problem(Some(audit.events), Error::damaged(message).hint(EVIDENCE));
        }
        Some(Ok(Checkpoint { head, .. })) if tree.extends(&head) => {
            audit.checked.push(format!("that the log extends your checkpoint of {}", count(head.size, "event")));
        }
        Some(Ok(Checkpoint { head, .. })) => {
            let message = format!("the ledger has forked: its first {} are not those of your checkpoint", count(head.size, "event"));
            audit.problem(None, Error::damaged(message).hint(EVIDENCE));
        }
        Some(Err(error)) => {
            let error = Error::damaged(format!("your checkpoint is not one of this ledger: {error}"));
            audit.problem(None, error.hint("check that it is the right file; if so, the ledger was replaced"));
        }
        None => audit.unchecked.push(
            "a rollback of the whole ledger to an earlier state; keep what `stagelog checkpoint` prints, and pass it as --since".into(),
        ),
    }
}

const UPGRADE: &str = "upgrade stagelog";

pub(super) fn unreadable(index: u64, error: &EntryError) -> Error {
    let message = format!("event {index} cannot be read: {error}");
    match error {
        EntryError::Version(2..) => Error::unavailable(message).hint(UPGRADE),
        _ => Error::damaged(message).hint(REPAIR),
    }
}

pub(super) fn broken_rule(index: u64, violation: Violation) -> Error {
    let message = format!("event {index} {violation}");
    match violation {
        Violation::UnknownCritical(_) => Error::unavailable(message).hint(UPGRADE),
        Violation::BadBody(error) if error.may_be_newer() => Error::unavailable(message).hint(UPGRADE),
        _ => Error::damaged(message).hint(REPAIR),
    }
}

/// The error for a journal that agrees with its checkpoint, but not with what this folder once held.
pub(super) fn lost(known: TreeHead) -> Error {
    Error::damaged(format!("the journal no longer holds the {} events that this ledger had", known.size))
        .hint(format!("`stagelog verify` names the place; {REPAIR}"))
}

/// The error for a journal of `size` whole lines that does not give the checkpoint's `head`.
pub(super) fn mismatch(size: u64, head: TreeHead) -> Error {
    Error::damaged(if size < head.size {
        format!(
            "the journal ends before event {size}, but the checkpoint signs {}",
            count(head.size, "event")
        )
    } else {
        format!("the journal's first {} are not those that the checkpoint signs", count(head.size, "event"))
    })
    .hint(REPAIR)
}

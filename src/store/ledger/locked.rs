//! The ledger while this process has the lock, and what can be read from it then.
//!
//! `commit` appends to it, `recover` finishes the work of a dead writer, and `admit` takes in the entries of others.

use std::collections::BTreeSet;

use ledger_schema::{
    KeyId, StageName, StagePath,
    body::PipelineDeclared,
    merkle::{Nodes, TreeHead},
};
use stagelog_replay::{
    Logged,
    history::{self, Stage},
    rules::{Member, Rules},
};

use super::{Ledger, SignedCheckpoint, event, index::EventIndex, journal::JournalOffset, sled_log::SledLog};
use crate::base::{
    error::{Error, Result},
    names,
};

/// A ledger whose index has been checked against its checkpoint, and that no other process can change.
pub struct Locked<'a> {
    pub(super) ledger: &'a Ledger,
    pub(super) rules: Rules,
    pub(super) index: EventIndex,
    /// The head of all durable events. During an append, the index is ahead of it.
    pub(super) head: TreeHead,
    /// The head that the checkpoint signs. It is the same as `head`, unless there is a spool.
    pub(super) signed_head: TreeHead,
    /// Where the last accepted event ends in the journal. A spooled ledger does not use it.
    pub(super) journal_end: JournalOffset,
    /// Whether the journal, the checkpoint and the index agree. It is false during a write, and stays so if that
    /// fails half-way. The next command then takes up the index as it was last saved.
    pub(super) is_consistent: bool,
    /// Whether the journal's files have changed though its events have not, as when a torn end was set aside.
    pub(super) needs_new_seal: bool,
    /// The second copy of the log, if this process keeps it.
    pub(super) sled_log: Option<SledLog>,
}

impl<'a> Locked<'a> {
    pub(super) fn new(ledger: &'a Ledger, rules: Rules, index: EventIndex, signed_head: TreeHead) -> Self {
        Self {
            ledger,
            rules,
            head: index.head(),
            journal_end: index.journal_end().cloned().unwrap_or_default(),
            index,
            signed_head,
            sled_log: None,
            is_consistent: true,
            needs_new_seal: false,
        }
    }

    /// Returns the number of events.
    pub fn size(&self) -> u64 {
        self.head.size
    }

    /// Returns the size and root of all events.
    pub fn head(&self) -> TreeHead {
        self.head
    }

    /// Returns the number of events whose indices are final. Those of a spool follow them.
    pub fn signed_size(&self) -> u64 {
        self.signed_head.size
    }

    pub fn rules(&self) -> &Rules {
        &self.rules
    }

    /// Returns the event at `index`, which must be below [`Self::size`].
    pub fn event(&self, index: u64) -> Result<Logged> {
        event::read(index, &self.index.line(index)?, &self.ledger.objects)
    }

    /// Returns the line of the event at `index`, which must be below [`Self::size`].
    pub fn line(&self, index: u64) -> Result<Vec<u8>> {
        self.index.line(index)
    }

    /// Returns whether the index has failed. If so, the lock must be let go, so that it is rebuilt.
    pub fn has_failed(&self) -> bool {
        self.index.has_failed()
    }

    pub fn checkpoint(&self) -> Result<SignedCheckpoint> {
        SignedCheckpoint::read(&self.ledger.folder)
    }

    /// Returns the nodes of the Merkle tree, of which proofs are made.
    pub fn tree(&self) -> &impl Nodes<Error = Error> {
        &self.index
    }

    pub fn member(&self, key: KeyId) -> Result<Option<Member>> {
        Ok(self.rules.member(&self.index, key)?)
    }

    pub fn members(&self) -> Result<Vec<Member>> {
        Ok(self.rules.members(&self.index)?)
    }

    pub fn key_events(&self) -> Result<Vec<u64>> {
        Ok(self.rules.key_events(&self.index)?)
    }

    /// Returns the state that the rules and the projections have folded from the events.
    pub fn state(&self) -> &impl stagelog_replay::Store {
        &self.index
    }

    pub fn stage(&self, name: &StageName) -> Result<Option<Stage>> {
        Ok(history::stage(&self.index, name)?)
    }

    pub fn stages(&self) -> Result<Vec<Stage>> {
        Ok(history::stages(&self.index)?)
    }

    /// Returns those of the named stages that the ledger knows, in the order in which they last ran.
    pub fn stages_named<'n>(&self, names: impl IntoIterator<Item = &'n StageName>) -> Result<Vec<Stage>> {
        let mut stages = Vec::new();
        for name in BTreeSet::from_iter(names) {
            stages.extend(self.stage(name)?);
        }
        stages.sort_by_key(|stage| stage.attempt.index);
        Ok(stages)
    }

    /// Returns the stages that are named as points of `sweep`, retired or not.
    pub fn points_of(&self, sweep: &str) -> Result<Vec<Stage>> {
        Ok(history::stages_starting(&self.index, &format!("{sweep}{}", names::POINT_MARK))?)
    }

    /// Returns the stage that is named `typed`, and the points of the sweep that is.
    pub fn stages_meant_by(&self, typed: &str) -> Result<Vec<Stage>> {
        let mut stages = self.points_of(typed)?;
        if let Ok(name) = typed.parse() {
            stages.extend(self.stage(&name)?);
        }
        Ok(stages)
    }

    /// Returns the names of the stages whose latest success has an output at, inside or around any of `paths`.
    pub fn writers_around<'p>(
        &self,
        paths: impl IntoIterator<Item = &'p StagePath>,
    ) -> Result<BTreeSet<StageName>> {
        let mut names = BTreeSet::new();
        for path in paths {
            names.extend(history::writers_around(&self.index, path)?);
        }
        Ok(names)
    }

    pub fn pipelines(&self) -> Result<Vec<PipelineDeclared>> {
        Ok(history::pipelines(&self.index)?)
    }

    /// Returns the stages whose latest success no checkpoint covers yet.
    pub(super) fn stages_past_checkpoint(&self) -> Result<Vec<StageName>> {
        let mut names = BTreeSet::new();
        for index in self.signed_size()..self.size() {
            names.extend(self.event(index)?.event().stage.clone());
        }
        let successes = self.stages_named(&names)?.into_iter().filter_map(|stage| stage.success);
        Ok(successes.filter(|run| run.index >= self.signed_size()).map(|run| run.name).collect())
    }

    /// Returns whether the event's signature holds under the strict rule, which every entry from elsewhere must pass.
    pub(super) fn is_strictly_signed(&self, logged: &Logged) -> Result<bool> {
        let signer = self.member(logged.event().keyid)?;
        Ok(signer.is_some_and(|signer| logged.entry().is_strictly_signed_by(&signer.key)))
    }
}

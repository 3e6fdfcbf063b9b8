//! The ledger while this process has the lock, and what can be read from it then.
//!
//! `commit` appends to it, `recover` finishes the work of a dead writer, and `admit` takes in the entries of others.

use ledger_schema::{
    KeyId, StageName,
    body::PipelineDeclared,
    merkle::{Nodes, TreeHead},
};
use stagelog_replay::{
    Logged,
    history::{self, Stage},
    rules::{Member, Rules},
};

use super::{Ledger, SignedCheckpoint, event, index::EventIndex, journal::JournalOffset};
use crate::base::error::{Error, Result};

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
    /// fails half-way. The next command then starts from the journal.
    pub(super) is_consistent: bool,
    /// Whether bytes past the journal's end were set aside, which calls for a new seal.
    pub(super) journal_was_cut: bool,
}

impl<'a> Locked<'a> {
    pub(super) fn new(ledger: &'a Ledger, rules: Rules, index: EventIndex, signed_head: TreeHead) -> Self {
        Self {
            ledger,
            rules,
            head: index.head(),
            index,
            signed_head,
            journal_end: JournalOffset::default(),
            is_consistent: true,
            journal_was_cut: false,
        }
    }

    /// Returns the number of events.
    pub fn size(&self) -> u64 {
        self.head.size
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

    /// Returns whether sled has failed. If so, the lock must be let go, so that the index is rebuilt.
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

    pub fn pipelines(&self) -> Result<Vec<PipelineDeclared>> {
        Ok(history::pipelines(&self.index)?)
    }

    /// Returns the stages whose latest success no checkpoint covers yet.
    pub(super) fn stages_past_checkpoint(&self) -> Result<Vec<StageName>> {
        let successes = self.stages()?.into_iter().filter_map(|stage| stage.success);
        Ok(successes.filter(|run| run.index >= self.signed_size()).map(|run| run.name).collect())
    }

    /// Returns whether the event's signature holds under the strict rule, which every entry from elsewhere must pass.
    pub(super) fn is_strictly_signed(&self, logged: &Logged) -> Result<bool> {
        let signer = self.member(logged.event().keyid)?;
        Ok(signer.is_some_and(|signer| logged.entry().is_strictly_signed_by(&signer.key)))
    }
}

//! Appends signed entries to a locked ledger.
//!
//! Invariant: all that can refuse an append comes before its first write. Then the journal is synced, then the
//! checkpoint, and the index commits last. A crash between the first two leaves lines past the checkpoint, which
//! `recover` deals with.

use ledger_schema::{Entry, Note, PrivateKey};
use stagelog_replay::Logged;

use super::{Locked, SignedCheckpoint, checkpoint, error::LedgerAppendError, event, keyring};
use crate::base::error::{Error, Result};

/// What became of entries that were offered to a ledger which is still fit for use.
pub(super) enum OfferOutcome {
    Appended,
    /// None of them was appended.
    Refused(Error),
}

impl Locked<'_> {
    /// Appends entries whose signatures are known to hold. When it returns, they are durable.
    pub(super) fn append(&mut self, entries: Vec<Entry>, keys: &[&PrivateKey]) -> Result<()> {
        if entries.is_empty() {
            return Ok(());
        }
        let mut events = Vec::with_capacity(entries.len());
        for (index, entry) in (self.size()..).zip(entries) {
            events.push(event::resolve(index, entry, &self.ledger.objects)?);
        }
        for logged in &events {
            if let Err(error) = self.index.accept(&self.rules, logged) {
                // A failure of the index is no verdict on the event.
                if self.has_failed() {
                    return Err(error);
                }
                return Err(LedgerAppendError::Refused { source: error }.into());
            }
        }
        self.persist(&events, keys)
    }

    /// Like [`Self::append`], but after a refusal more can be appended. After an error, nothing can.
    pub(super) fn offer(&mut self, entries: Vec<Entry>, keys: &[&PrivateKey]) -> Result<OfferOutcome> {
        let Err(error) = self.append(entries, keys) else { return Ok(OfferOutcome::Appended) };
        if !self.is_consistent || self.has_failed() {
            return Err(error);
        }
        // Nothing was written, so only the index's pending writes are to be undone.
        self.index.rewind();
        Ok(OfferOutcome::Refused(error))
    }

    /// Writes events that the index has accepted to the journal, and puts them under a new checkpoint.
    pub(super) fn persist_in_journal(&mut self, events: &[Logged], keys: &[&PrivateKey]) -> Result<()> {
        // The checkpoint is signed first, so that a missing key leaves no lines behind.
        let note = self.sign_head(keys)?;
        self.write_to_journal(self.size(), events)?;
        self.publish(&note)
    }

    /// Durably adds events to the journal, the first of which has the index `first`. The ledger is inconsistent
    /// from here until [`Self::publish`] succeeds.
    pub(super) fn write_to_journal(&mut self, first: u64, events: &[Logged]) -> Result<()> {
        let entries: Vec<&Entry> = events.iter().map(Logged::entry).collect();
        self.is_consistent = false;
        self.journal_end = self.ledger.journal().append(&self.journal_end, first, &entries)?;
        Ok(())
    }

    /// Signs a checkpoint of all that the index has accepted. It is not written.
    pub fn sign_head(&self, keys: &[&PrivateKey]) -> Result<Note> {
        let head = self.index.head();
        let signers = keyring::log_keys(&self.rules, &self.index, keys, self.head.size, head.size)?;
        let last_key_event = self.key_events()?.pop().unwrap_or(0);
        checkpoint::sign(self.rules.founder().name(), head, last_key_event, signers)
    }

    /// Durably writes the checkpoint of all that the index has accepted. The journal must hold all of that already.
    pub(super) fn publish(&mut self, note: &Note) -> Result<()> {
        checkpoint::write(&self.ledger.folder, note)?;
        // The events are in the log from here on, even if the index fails to keep them.
        self.head = self.index.head();
        self.signed_head = self.head;
        self.index.commit(&self.journal_end)?;
        self.is_consistent = true;
        self.save_during_long_hold();
        Ok(())
    }

    /// Replaces the checkpoint by one with the same text and more signatures. Returns false, and writes nothing, if
    /// the log has grown since.
    pub fn keep_cosigned(&self, cosigned: &SignedCheckpoint) -> Result<bool> {
        if cosigned.head != self.head {
            return Ok(false);
        }
        checkpoint::write(&self.ledger.folder, &cosigned.note)?;
        Ok(true)
    }
}

//! Finishes the work of a writer that died after it wrote to the journal and before it wrote the checkpoint.
//!
//! Invariant: a line past the checkpoint is signed into the log only if it is whole, durable, strictly signed and
//! within the rules. All else there is set aside, and never deleted.

use ledger_schema::PrivateKey;

use super::{Line, Locked, error::LedgerAppendError, event};
use crate::base::{
    error::{ErrorKind, Result},
    notice, text,
};

impl Locked<'_> {
    /// Signs the whole, valid entries that lie past the checkpoint, and sets the rest aside.
    pub(super) fn recover_journal(&mut self, keys: &[&PrivateKey]) -> Result<()> {
        let journal = self.ledger.journal();
        let mut unsigned_lines = journal.lines_from(&self.journal_end)?.peekable();
        if unsigned_lines.peek().is_some() {
            // The writer may have died before its sync, and a checkpoint must not cover what a power cut can take.
            journal.sync_from(&self.journal_end)?;
        }
        for line in unsigned_lines {
            let line = line?;
            if !self.accept_unsigned(&line)? {
                break;
            }
            // Each event is committed alone, so that a refusal drops the writes of that one only.
            self.is_consistent = false;
            self.journal_end = line.end();
            self.index.commit(&self.journal_end)?;
        }

        if let Some(kept) = journal.cut(&self.journal_end, &self.ledger.shelf())? {
            self.needs_new_seal = true;
            notice::warn(format_args!("the journal ended in an unfinished write, now at {}", kept.display()));
        }

        let recovered = self.index.size() - self.size();
        if recovered > 0 {
            let note =
                self.sign_head(keys).map_err(|source| LedgerAppendError::UnsignedRecovery { source })?;
            self.publish(&note)?;
            notice::note(format_args!(
                "recovered {} from an interrupted append",
                text::count(recovered, "event")
            ));
        }
        Ok(())
    }

    /// Has the index accept a line from past the checkpoint. Returns false if the line is no valid next event.
    ///
    /// Any error of the kind `Unavailable` is returned instead. It means that a later release wrote the line, or
    /// that this host cannot read it now, and neither is a reason to cut it off.
    fn accept_unsigned(&mut self, line: &Line) -> Result<bool> {
        let logged = match event::read(self.index.size(), &line.bytes, &self.ledger.objects) {
            Ok(logged) => logged,
            Err(error) if error.kind() == ErrorKind::Unavailable => return Err(error),
            Err(_) => return Ok(false),
        };
        if line.is_torn() || !self.is_strictly_signed(&logged)? {
            return Ok(false);
        }
        match self.index.accept(&self.rules, &logged) {
            Ok(()) => Ok(true),
            Err(error) if self.has_failed() || error.kind() == ErrorKind::Unavailable => Err(error),
            Err(_) => {
                self.index.rewind();
                Ok(false)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use crate::store::ledger::testing::{self, TestLedger};

    #[test]
    fn whole_lines_past_the_checkpoint_are_signed_and_a_torn_one_is_set_aside() {
        let test = TestLedger::with_events(2);
        let left = test.sign(&test.founder, testing::drafts(3));
        // The last line lacks only its newline.
        test.add_to_journal(&format!("{}\n{}\n{}", left[0].line(), left[1].line(), left[2].line()));

        assert_eq!(test.append(Vec::new()), 4..4);
        assert_eq!(test.checkpoint().head.size, 4);
        assert_eq!(test.lines().len(), 4);
        let kept = fs::read_dir(test.ledger.shelf()).unwrap().next().unwrap().unwrap().path();
        assert_eq!(fs::read_to_string(kept).unwrap(), left[2].line());
    }

    #[test]
    fn nothing_is_recovered_from_a_forged_or_misplaced_line_on() {
        let test = TestLedger::with_events(2);
        let left = test.sign(&test.founder, testing::drafts(2));
        test.add_to_journal(&format!("{}\n", testing::tampered(&left[0]).line()));
        assert_eq!(test.append(Vec::new()), 2..2);

        test.add_to_journal(&format!("{}\n{}\n", left[1].line(), left[0].line()));
        assert_eq!(test.append(Vec::new()), 2..2);
        assert_eq!(test.lines().len(), 2);
    }
}

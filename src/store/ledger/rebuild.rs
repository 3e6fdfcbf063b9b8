//! Makes a new index from the journal.

use std::{
    fs::{self, File},
    path::Path,
};

use rayon::prelude::*;
use stagelog_replay::{Logged, rules::Rules};

use super::{
    INDEX, Ledger, Line, SignedCheckpoint, damage, event, index::EventIndex, journal::JournalOffset,
    seal::Seal, window,
};
use crate::base::{
    error::{Doing as _, Result},
    notice,
    os::files,
};

/// A rebuild of more events than this is announced.
const QUICK_REBUILD_EVENTS: u64 = 16_384;

/// An index of just the events that a checkpoint covers.
pub(super) struct FreshIndex {
    pub index: EventIndex,
    /// Where those events end in the journal.
    pub journal_end: JournalOffset,
}

impl Ledger {
    /// Replaces the index by a new one that is made from the journal, and seals it. The caller holds the lock.
    pub fn rebuild(&self, rules: &Rules, checkpoint: &SignedCheckpoint, _lock: &File) -> Result<()> {
        let new_folder = self.cache().join("log.new");
        let FreshIndex { mut index, journal_end } = self.index_into(&new_folder, rules, checkpoint)?;
        index.save()?;
        index.close()?;

        // The old index goes only after the journal has proved whole. Until then it may be the only good copy.
        let folder = self.cache().join(INDEX);
        files::if_present(fs::remove_dir_all(&folder)).doing("replace", &folder)?;
        fs::rename(&new_folder, &folder).doing("replace", &folder)?;
        Seal::write(self.cache(), self.journal().folder(), checkpoint.head, journal_end, None)
    }

    /// Folds the events that `checkpoint` covers into a new index in `folder`, and checks them against it.
    pub(super) fn index_into(
        &self,
        folder: &Path,
        rules: &Rules,
        checkpoint: &SignedCheckpoint,
    ) -> Result<FreshIndex> {
        let head = checkpoint.head;
        if head.size > QUICK_REBUILD_EVENTS {
            notice::note(format_args!("indexing {} events from the journal", head.size));
        }
        files::if_present(fs::remove_dir_all(folder)).doing("remove", folder)?;
        let mut index = EventIndex::new(folder);
        let mut journal_end = JournalOffset::default();

        // A torn line ends the reading, and is reported below as a journal that is too short.
        let covered = self.journal().lines()?.take(head.size as usize);
        let mut lines = covered.take_while(|line| !line.as_ref().is_ok_and(Line::is_torn));
        loop {
            let window = window::next_window(&mut lines)?;
            let Some(last) = window.last() else { break };
            self.index_window(&mut index, rules, &window)?;
            journal_end = last.end();
            index.commit()?;
        }
        if index.head() != head {
            return Err(damage::mismatch(index.size(), head));
        }
        checkpoint.check(rules, &index)?;
        Ok(FreshIndex { index, journal_end })
    }

    /// Parses the lines on all cores, and then has the index accept them in order.
    fn index_window(&self, index: &mut EventIndex, rules: &Rules, window: &[Line]) -> Result<()> {
        let first = index.size();
        let events: Vec<Result<Logged>> = window
            .par_iter()
            .enumerate()
            .map(|(offset, line)| event::read(first + offset as u64, &line.bytes, &self.objects))
            .collect();
        for (line, logged) in window.iter().zip(events) {
            let accepted = logged.and_then(|logged| accept_covered(rules, index, &logged));
            accepted.map_err(|error| error.at(&line.place))?;
        }
        Ok(())
    }
}

/// Has the index accept an event that a checkpoint covers. The checkpoint vouches for every signature, except those
/// of the critical events, because they decide who may sign the checkpoint.
pub(super) fn accept_covered(rules: &Rules, index: &mut EventIndex, logged: &Logged) -> Result<()> {
    if logged.event().critical {
        let signer = rules.member(index, logged.event().keyid)?;
        if !signer.is_some_and(|signer| logged.entry().is_signed_by(&signer.key)) {
            return Err(damage::forged(logged.index()));
        }
    }
    index.accept(rules, logged)
}

//! Folds the part of the journal that an index does not have yet.

use rayon::prelude::*;
use stagelog_replay::{Logged, rules::Rules};

use super::{Ledger, Line, SignedCheckpoint, damage, event, index::EventIndex, window};
use crate::base::error::Result;

/// Fewer lines than this are parsed before other threads could be started.
const FEWEST_LINES_FOR_ALL_CORES: usize = 64;

impl Ledger {
    /// Brings an index to the head of `checkpoint`, and checks the two against each other. After an error, the index
    /// must be dropped.
    pub(super) fn catch_up_index(
        &self,
        index: &mut EventIndex,
        rules: &Rules,
        checkpoint: &SignedCheckpoint,
    ) -> Result<()> {
        let head = checkpoint.head;
        if index.size() < head.size {
            let start = index.journal_end().expect("an index with spooled events does not catch up");
            let covered = self.journal().lines_from(start)?.take((head.size - index.size()) as usize);
            // A torn line ends the reading, and is reported below as a journal that is too short.
            let mut lines = covered.take_while(|line| !line.as_ref().is_ok_and(Line::is_torn));
            loop {
                let window = window::next_window(&mut lines)?;
                if window.is_empty() {
                    break;
                }
                for of_one_segment in window.chunk_by(Line::is_in_segment_of) {
                    self.index_lines(index, rules, of_one_segment)?;
                }
            }
        }
        if index.head() != head {
            return Err(damage::mismatch(index.size(), head));
        }
        checkpoint.check(rules, index)?;
        Ok(())
    }

    /// Parses some lines of one segment, and then has the index accept them in order and keep them.
    fn index_lines(&self, index: &mut EventIndex, rules: &Rules, lines: &[Line]) -> Result<()> {
        let first = index.size();
        let objects = &self.objects;
        let parse = |(offset, line): (usize, &Line)| event::read(first + offset as u64, &line.bytes, objects);
        let events: Vec<Result<Logged>> = if lines.len() < FEWEST_LINES_FOR_ALL_CORES {
            lines.iter().enumerate().map(parse).collect()
        } else {
            lines.par_iter().enumerate().map(parse).collect()
        };
        for (line, logged) in lines.iter().zip(events) {
            let accepted = logged.and_then(|logged| accept_covered(rules, index, &logged));
            accepted.map_err(|error| error.at(&line.place))?;
        }
        index.commit(&lines.last().expect("a chunk has lines").end())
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

//! Reads indexed entries from the journal, a block at a time.
//!
//! Invariant: no line is given out unless its block has the Merkle hashes that it was indexed with.

use ledger_schema::merkle::{Frontier, LeafHash, NodeHash};

use super::journal::{Journal, JournalLines, JournalOffset};
use crate::base::error::Result;

pub struct OldLines {
    journal: Journal,
    last_read: Option<JournalBlock>,
}

struct JournalBlock {
    number: u64,
    lines: Vec<Vec<u8>>,
    /// The lines that follow, for a reader who goes on to the next block.
    rest: JournalLines,
}

impl OldLines {
    pub fn of(journal: Journal) -> Self {
        Self { journal, last_read: None }
    }

    /// Drops what was read. That is due when more of the journal is to be read than it had then.
    pub fn forget(&mut self) {
        self.last_read = None;
    }

    pub fn has_block(&self, number: u64) -> bool {
        self.last_read.as_ref().is_some_and(|block| block.number == number)
    }

    /// Reads the `count` lines of a block, which begins at `start`. Returns false unless they hash to `peaks`.
    pub fn read_block(
        &mut self,
        number: u64,
        start: &JournalOffset,
        count: u64,
        peaks: &[NodeHash],
    ) -> Result<bool> {
        let mut rest = match self.last_read.take() {
            Some(before) if before.number + 1 == number => before.rest,
            Some(_) | None => self.journal.lines_from(start)?,
        };
        let mut lines = Vec::new();
        let mut tree = Frontier::default();
        for line in rest.by_ref().take(count as usize) {
            let line = line?.bytes;
            tree.push(LeafHash::of(&line), |_, _| {});
            lines.push(line);
        }
        if tree.size() != count || tree.peaks() != peaks {
            return Ok(false);
        }
        self.last_read = Some(JournalBlock { number, lines, rest });
        Ok(true)
    }

    /// Returns a line of the block that was read last.
    pub fn line(&self, position: usize) -> &[u8] {
        &self.last_read.as_ref().expect("a block was read").lines[position]
    }
}

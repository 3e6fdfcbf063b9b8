//! Reads indexed entries from the journal, a block at a time.
//!
//! Invariant: no line is given out unless its block has the Merkle hashes that it was indexed with.

use std::collections::VecDeque;

use ledger_schema::merkle::{Frontier, LeafHash, NodeHash};

use super::{
    Remote,
    error::ServedLogError,
    index::BLOCK_EVENTS,
    journal::{Journal, JournalLines, JournalOffset},
};
use crate::base::error::Result;

pub struct OldLines {
    journal: Journal,
    last_read: Option<JournalBlock>,
}

struct JournalBlock {
    number: u64,
    lines: Vec<Vec<u8>>,
    /// The lines that follow, for a reader who goes on to the next block.
    rest: LaterLines,
}

enum LaterLines {
    Journal(JournalLines),
    /// A mirror has dropped their segment, and has fetched these from its server.
    Fetched {
        lines: VecDeque<Vec<u8>>,
        blocks_in_a_row: u64,
    },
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
        let rest = match self.last_read.take() {
            Some(before) if before.number + 1 == number => Some(before.rest),
            Some(_) | None => None,
        };
        let server = self.journal.server_for(start)?;
        let block = match server {
            Some(server) => fetch_block(server, number, count, rest)?,
            None => self.read_from_journal(number, start, count, rest)?,
        };

        let mut tree = Frontier::default();
        for line in &block.lines {
            tree.push(LeafHash::of(line), |_, _| {});
        }
        if tree.size() == count && tree.peaks() == peaks {
            self.last_read = Some(block);
            return Ok(true);
        }
        if server.is_some() {
            let first = number * BLOCK_EVENTS;
            return Err(ServedLogError::ChangedEvents { first, last: first + count - 1 }.into());
        }
        Ok(false)
    }

    /// `rest` has the lines after the block before this one, if that was the last to be read.
    fn read_from_journal(
        &self,
        number: u64,
        start: &JournalOffset,
        count: u64,
        rest: Option<LaterLines>,
    ) -> Result<JournalBlock> {
        let mut rest = match rest {
            Some(LaterLines::Journal(rest)) => rest,
            Some(LaterLines::Fetched { .. }) | None => self.journal.lines_from(start)?,
        };
        let mut lines = Vec::new();
        for line in rest.by_ref().take(count as usize) {
            lines.push(line?.bytes);
        }
        Ok(JournalBlock { number, lines, rest: LaterLines::Journal(rest) })
    }

    /// Returns a line of the block that was read last.
    pub fn line(&self, position: usize) -> &[u8] {
        &self.last_read.as_ref().expect("a block was read").lines[position]
    }
}

/// Fetches a block from a mirror's server. A reader gets as many blocks at once as it has read in a row, up to a page.
fn fetch_block(server: &Remote, number: u64, count: u64, rest: Option<LaterLines>) -> Result<JournalBlock> {
    let mut fetched = VecDeque::new();
    let mut in_a_row = 1;
    if let Some(LaterLines::Fetched { lines, blocks_in_a_row }) = rest {
        fetched = lines;
        in_a_row += blocks_in_a_row;
    }
    let first = number * BLOCK_EVENTS;
    let end = first + in_a_row * BLOCK_EVENTS;
    while (fetched.len() as u64) < count {
        fetched.extend(server.lines(first + fetched.len() as u64, end)?);
    }
    let lines = fetched.drain(..count as usize).collect();
    Ok(JournalBlock {
        number,
        lines,
        rest: LaterLines::Fetched { lines: fetched, blocks_in_a_row: in_a_row },
    })
}

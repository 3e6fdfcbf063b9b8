//! The two copies of a log that a repair has to work with. Either may be damaged, so both are read as bare lines.

use std::{collections::HashMap, path::Path};

use ledger_schema::{Entry, merkle::TreeHead};

use crate::{
    base::error::Result,
    store::ledger::{
        Keyring, Ledger, SignedCheckpoint,
        damage::{self, LogDamage},
        journal::Journal,
        sled_log::{Dump, Probe},
    },
};

type BareLines = Box<dyn Iterator<Item = Result<Vec<u8>>>>;

/// One version of the log's lines.
#[derive(Clone, Copy)]
pub enum LogCopy {
    Journal,
    SledLog,
    /// The lines of the sled log, which may lag, and then whatever the journal has after them.
    Merged,
}

pub struct LogCopies {
    /// The journal is read afresh each time, so it shows a restored one.
    journal: Journal,
    /// The child that has dumped the sled log. There is none if the sled log is missing or unreadable.
    sled_dump: Option<Probe>,
    sled_size: usize,
}

impl LogCopies {
    /// Has a child dump the sled log in `sled_folder`. The caller holds the ledger's lock.
    pub fn read(ledger: &Ledger, sled_folder: &Path) -> Result<Self> {
        let mut copies = Self { journal: ledger.journal(), sled_dump: None, sled_size: 0 };
        if sled_folder.is_dir() {
            let mut probe = Probe::start(sled_folder, Dump::Entries)?;
            if probe.wait() {
                copies.sled_size = probe.lines()?.count();
                copies.sled_dump = Some(probe);
            }
        }
        Ok(copies)
    }

    pub fn is_sled_log_readable(&self) -> bool {
        self.sled_dump.is_some()
    }

    pub fn is_sled_log_empty(&self) -> bool {
        self.sled_size == 0
    }

    /// Returns the head of all lines of the sled log.
    pub fn sled_log_head(&self) -> Result<TreeHead> {
        damage::head_of(self.lines(LogCopy::SledLog)?, u64::MAX)
    }

    /// Returns the lines of a copy. A torn line of the journal comes as an empty one, which no entry is.
    pub fn lines(&self, copy: LogCopy) -> Result<BareLines> {
        match copy {
            LogCopy::Journal => Ok(Box::new(self.journal.lines()?.map(|line| {
                let line = line?;
                Ok(if line.is_torn() { Vec::new() } else { line.bytes })
            }))),
            LogCopy::SledLog => match &self.sled_dump {
                Some(probe) => Ok(Box::new(probe.lines()?)),
                None => Ok(Box::new(std::iter::empty())),
            },
            LogCopy::Merged => {
                let sled_log = self.lines(LogCopy::SledLog)?;
                let rest = self.lines(LogCopy::Journal)?.skip(self.sled_size);
                Ok(Box::new(sled_log.chain(rest)))
            }
        }
    }

    /// Returns whether the log of a copy has had each of `heads`.
    pub fn holds(&self, copy: LogCopy, heads: &[TreeHead]) -> Result<bool> {
        for head in heads {
            if damage::head_of(self.lines(copy)?, head.size)? != *head {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Returns whether the key events of a copy make `checkpoint` valid. Its other events may be damaged.
    pub fn validates(&self, copy: LogCopy, checkpoint: &SignedCheckpoint) -> Result<bool> {
        // Every key event is critical, and few others are, so only these are parsed and kept.
        let mut critical = HashMap::new();
        for (index, line) in (0..checkpoint.head.size).zip(self.lines(copy)?) {
            let line = line?;
            if memchr::memmem::find(&line, br#""critical":true"#).is_some()
                && let Ok(entry) = Entry::parse(&line)
            {
                critical.insert(index, entry);
            }
        }
        let key_event =
            |index| critical.remove(&index).ok_or_else(|| LogDamage::NotAKeyEvent { index }.into());
        Ok(Keyring::of(checkpoint, key_event).is_ok())
    }
}

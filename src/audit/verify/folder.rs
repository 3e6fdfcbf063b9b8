//! The audit of a ledger's folder, which has two copies of the log: the journal, and the index.

use ledger_schema::merkle::{LeafHash, Tree};
use stagelog_replay::Logged;

use super::{Audit, Checks, LineSource, objects};
use crate::{
    base::{error::Result, text::count},
    store::{
        ledger,
        ledger::{
            Dump, Inventory, Ledger, SignedCheckpoint,
            damage::{EventFault, LogDamage},
            journal::JournalLines,
            probe::Probe,
            seal::Seal,
        },
    },
};

/// The parts of a ledger's folder, as they were at one moment.
struct FolderState {
    seal: Option<Seal>,
    checkpoint: Result<SignedCheckpoint>,
    lines: JournalLines,
    index: IndexToCompare,
}

enum IndexToCompare {
    /// The comparison was not asked for, or the folder cannot be locked for it.
    Skipped,
    Missing,
    /// A child is hashing the lines of a copy, unless it could not be started.
    Probed(Result<Probe>),
}

impl Ledger {
    /// Audits the ledger, and shows `visit` each event that the checkpoint covers. What it gathers may be believed
    /// only if the audit passes.
    pub fn verify(&self, checks: &Checks, mut visit: impl FnMut(&Logged) -> Result<()>) -> Result<Audit> {
        // Someone else's folder is not written to, even for a lock.
        let takes_locks = checks.second_copy && self.is_writable();
        // What `gc` drops meanwhile would look lost.
        let _store_lock = if takes_locks && checks.objects { Some(self.objects().share()?) } else { None };
        let state = self.state_for_audit(checks, takes_locks)?;

        let mut audit = Audit::default();
        let mut inventory = Inventory::default();
        let tree = audit.read(
            LineSource::Journal,
            state.lines,
            state.checkpoint,
            self.objects(),
            checks,
            |logged| {
                if checks.objects {
                    inventory.note(logged);
                }
                visit(logged)
            },
        )?;
        let Some(tree) = tree else { return Ok(audit) };

        audit.check_index(state.index, &tree);
        // A journal and a checkpoint that were rolled back together pass all else. A damaged journal differs from
        // the seal too, but that would only repeat its problem.
        if let Some(seal) = state.seal
            && audit.problems.is_empty()
            && !tree.extends(&seal.head)
        {
            audit.problem(None, LogDamage::RolledBack { known_size: seal.head.size }.into());
        }
        let survey = if checks.objects { Some(objects::survey(&inventory, self.objects())) } else { None };
        objects::report(survey, &mut audit);
        Ok(audit.finish())
    }

    /// Returns the objects that the events refer to, if the ledger passes an audit.
    pub(in crate::audit) fn audited_inventory(&self, checks: &Checks) -> Result<Inventory> {
        let mut inventory = Inventory::default();
        let audit = self.verify(checks, |logged| {
            inventory.note(logged);
            Ok(())
        })?;
        audit.passed()?;
        Ok(inventory)
    }

    /// The index can be copied only under the lock, which is let go before the long work starts.
    fn state_for_audit(&self, checks: &Checks, takes_lock: bool) -> Result<FolderState> {
        let _lock = if takes_lock { Some(ledger::lock(self.folder())?) } else { None };
        // A writer goes from the journal to the checkpoint to the seal, and these are read the other way round. So
        // even with no lock, the journal holds all that the other two cover.
        let seal = if checks.seal { Seal::read(self.folder()) } else { None };
        let checkpoint = SignedCheckpoint::read(self.folder());
        let lines = self.journal().lines()?;

        let index_folder = self.folder().join(ledger::INDEX);
        let index = if !takes_lock {
            IndexToCompare::Skipped
        } else if index_folder.is_dir() {
            IndexToCompare::Probed(Probe::start(&index_folder, Dump::Leaves))
        } else {
            IndexToCompare::Missing
        };
        Ok(FolderState { seal, checkpoint, lines, index })
    }
}

impl Audit {
    /// Holds the index against the journal. The index is only a cache, so one that cannot be read is no problem.
    fn check_index(&mut self, index: IndexToCompare, journal: &Tree) {
        match index {
            IndexToCompare::Skipped => self.leave_index_unchecked(
                "the sled log: this ledger is foreign or read-only, so only the journal was read".into(),
            ),
            IndexToCompare::Missing => {
                self.leave_index_unchecked(
                    "the sled log: there is none yet, so only the journal was read".into(),
                );
            }
            IndexToCompare::Probed(probe) => {
                if let Err(error) = probe.and_then(|probe| self.compare_probed(probe, journal)) {
                    self.leave_index_unchecked(format!("the sled log: {error}"));
                }
            }
        }
    }

    fn compare_probed(&mut self, mut probe: Probe, journal: &Tree) -> Result<()> {
        if !probe.wait() {
            self.leave_index_unchecked(
                "the sled log, which is unreadable; `stagelog repair` rebuilds it".into(),
            );
            return Ok(());
        }
        self.compare_leaves(probe.lines()?, journal)
    }

    /// Holds the index's leaf hashes, each a line of text, against the journal's. It stops at the first difference.
    pub(super) fn compare_leaves(
        &mut self,
        leaves: impl Iterator<Item = Result<Vec<u8>>>,
        journal: &Tree,
    ) -> Result<()> {
        let mut index = 0;
        for leaf in leaves {
            let leaf: LeafHash = String::from_utf8_lossy(&leaf?).parse()?;
            if !journal.has_leaf(index, leaf) {
                let fault =
                    if index < journal.size() { EventFault::CopiesDiffer } else { EventFault::OnlyInIndex };
                self.problem(Some(index), fault.of_event(index));
                return Ok(());
            }
            index += 1;
        }
        if index < self.events {
            self.leave_index_unchecked(format!(
                "the sled log past its {}: it has yet to catch up",
                count(index, "event")
            ));
        } else {
            // This follows the line about the events themselves.
            self.checked.insert(1, "the sled log, against the journal".into());
        }
        Ok(())
    }

    /// The index comes first in the list of what was not checked.
    fn leave_index_unchecked(&mut self, reason: String) {
        self.unchecked.insert(0, reason);
    }
}

//! The audit of a ledger's folder, which has two copies of the log: the journal, and the sled log.

use ledger_schema::merkle::{LeafHash, Nodes, Position};
use stagelog_replay::Logged;

use super::{Audit, AuditState, Checks, LineSource, LogUnderAudit, objects};
use crate::{
    base::{
        error::{Error, Result},
        text::count,
    },
    store::{
        ledger,
        ledger::{
            Inventory, Ledger, Line, SignedCheckpoint,
            damage::{EventFault, LogDamage},
            journal::JournalLines,
            seal::Seal,
            sled_log::{Dump, Probe},
        },
    },
};

/// The parts of a ledger's folder, as they were at one moment.
struct FolderState {
    seal: Option<Seal>,
    checkpoint: Result<SignedCheckpoint>,
    /// The lines that the audit has yet to read.
    lines: JournalLines,
    sled_log: SledLogToCompare,
}

enum SledLogToCompare {
    /// The comparison was not asked for, or the folder cannot be locked for it.
    Skipped,
    /// The audit reads only new events, and this would take as long as to read them all.
    TooLong,
    /// The ledger is a mirror.
    WithServer,
    Missing,
    /// A child is hashing the lines of a copy, unless it could not be started.
    Probed(Result<Probe>),
}

impl Ledger {
    /// Audits the ledger, and shows `visit` each event that the checkpoint covers. What it gathers may be believed
    /// only if the audit passes.
    pub fn verify(&self, checks: &Checks, visit: impl FnMut(&Logged) -> Result<()>) -> Result<Audit> {
        self.verify_from(&mut AuditState::fresh(), checks, visit)
    }

    /// Like [`Self::verify`], for the events that `state` does not have yet.
    pub(in crate::audit) fn verify_from(
        &self,
        state: &mut AuditState,
        checks: &Checks,
        mut visit: impl FnMut(&Logged) -> Result<()>,
    ) -> Result<Audit> {
        // Someone else's folder is not written to, even for a lock.
        let takes_locks = checks.second_copy && self.is_writable();
        // What `gc` drops meanwhile would look lost.
        let _store_lock = if takes_locks && checks.objects { Some(self.objects().share()?) } else { None };
        let FolderState { seal, checkpoint, lines, sled_log } =
            self.state_for_audit(state, checks, takes_locks)?;

        let mut audit = Audit::default();
        let mut inventory = Inventory::default();
        let log = LogUnderAudit { source: LineSource::Journal, lines, checkpoint, objects: self.objects() };
        let is_founded = audit.read(log, state, checks, |logged| {
            if checks.objects {
                inventory.note(logged)?;
            }
            visit(logged)
        })?;
        if !is_founded {
            return Ok(audit);
        }

        audit.check_sled_log(sled_log, state);
        // A journal and a checkpoint that were rolled back together pass all else. A damaged journal differs from
        // the seal too, but that would only repeat its problem.
        if let Some(seal) = seal
            && audit.problems.is_empty()
            && !state.extends(&seal.head)?
        {
            audit.problem(None, LogDamage::RolledBack { known_size: seal.head.size }.into());
        }
        let survey = if checks.objects { Some(objects::survey(&inventory, self.objects())?) } else { None };
        objects::report(survey, &mut audit);
        Ok(audit.finish())
    }

    /// Returns the objects that the events refer to, if the ledger passes an audit.
    pub fn audited_inventory(&self, checks: &Checks) -> Result<Inventory> {
        let mut inventory = Inventory::default();
        let audit = self.verify(checks, |logged| inventory.note(logged))?;
        audit.passed()?;
        Ok(inventory)
    }

    /// The sled log can be copied only under the lock, which is let go before the long work starts.
    fn state_for_audit(&self, state: &AuditState, checks: &Checks, takes_lock: bool) -> Result<FolderState> {
        let _lock = if takes_lock { Some(ledger::lock(self.folder())?) } else { None };
        // A writer goes from the journal to the checkpoint to the seal, and these are read the other way round. So
        // even with no lock, the journal holds all that the other two cover.
        let seal = if checks.seal { Seal::read(self.folder()) } else { None };
        let checkpoint = SignedCheckpoint::read(self.folder());
        let lines = self.lines_after(state)?;

        let sled_folder = self.folder().join(ledger::SLED_LOG);
        let sled_log = if !takes_lock {
            SledLogToCompare::Skipped
        } else if state.size() > 0 {
            SledLogToCompare::TooLong
        } else if self.is_mirror() {
            SledLogToCompare::WithServer
        } else if sled_folder.is_dir() {
            SledLogToCompare::Probed(Probe::start(&sled_folder, Dump::Leaves))
        } else {
            SledLogToCompare::Missing
        };
        Ok(FolderState { seal, checkpoint, lines, sled_log })
    }

    /// Returns the lines that follow those of `state`. It fails if the journal does not have the last of those.
    fn lines_after(&self, state: &AuditState) -> Result<JournalLines> {
        let Some(last) = state.size().checked_sub(1) else { return self.journal().lines() };
        let last_leaf = state.tree().node(Position { level: 0, index: last })?;
        let is_last = |line: Line| !line.is_torn() && last_leaf == LeafHash::of(&line.bytes).into();
        if let Some(start) = &state.last_line_start {
            let mut lines = self.journal().lines_from(start)?;
            if lines.next().transpose()?.is_some_and(is_last) {
                return Ok(lines);
            }
        }
        // The state was made from an export, or the journal has other segments now.
        let mut lines = self.journal().lines()?;
        if lines.nth(last as usize).transpose()?.is_some_and(is_last) {
            return Ok(lines);
        }
        Err(LogDamage::OtherEvents { signed_size: state.size() }.into())
    }
}

impl Audit {
    /// Holds the sled log against the journal. It can be made again, so one that cannot be read is no problem.
    fn check_sled_log(&mut self, sled_log: SledLogToCompare, journal: &AuditState) {
        match sled_log {
            SledLogToCompare::Skipped => self.leave_sled_log_unchecked(
                "the sled log: this ledger is foreign or read-only, so only the journal was read".into(),
            ),
            SledLogToCompare::TooLong => self.leave_sled_log_unchecked("the sled log; pass --full".into()),
            SledLogToCompare::WithServer => {
                self.leave_sled_log_unchecked(
                    "the sled log: the server keeps it, so only the journal was read".into(),
                );
            }
            SledLogToCompare::Missing => {
                self.leave_sled_log_unchecked(
                    "the sled log: there is none yet, so only the journal was read".into(),
                );
            }
            SledLogToCompare::Probed(probe) => {
                if let Err(error) = probe.and_then(|probe| self.compare_probed(probe, journal)) {
                    self.leave_sled_log_unchecked(format!("the sled log: {error}"));
                }
            }
        }
    }

    fn compare_probed(&mut self, mut probe: Probe, journal: &AuditState) -> Result<()> {
        if !probe.wait() {
            self.leave_sled_log_unchecked(
                "the sled log, which is unreadable; `stagelog repair` rebuilds it".into(),
            );
            return Ok(());
        }
        self.compare_leaves(probe.lines()?, &journal.tree(), journal.size())
    }

    /// Holds the sled log's leaf hashes, each a line of text, against the journal's. It stops at the first difference.
    pub(super) fn compare_leaves(
        &mut self,
        leaves: impl Iterator<Item = Result<Vec<u8>>>,
        journal: &impl Nodes<Error = Error>,
        journal_size: u64,
    ) -> Result<()> {
        let mut index = 0;
        for leaf in leaves {
            let leaf: LeafHash = String::from_utf8_lossy(&leaf?).parse()?;
            if index >= journal_size || journal.node(Position { level: 0, index })? != leaf.into() {
                let fault =
                    if index < journal_size { EventFault::CopiesDiffer } else { EventFault::OnlyInSledLog };
                self.problem(Some(index), fault.of_event(index));
                return Ok(());
            }
            index += 1;
        }
        if index < self.events {
            self.leave_sled_log_unchecked(format!(
                "the sled log past its {}: it has yet to catch up",
                count(index, "event")
            ));
        } else {
            // This follows the line about the events themselves.
            self.checked.insert(1, "the sled log, against the journal".into());
        }
        Ok(())
    }

    /// The sled log comes first in the list of what was not checked.
    fn leave_sled_log_unchecked(&mut self, reason: String) {
        self.unchecked.insert(0, reason);
    }
}

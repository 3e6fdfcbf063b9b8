//! The audit of a whole export.

use ledger_schema::{Checkpoint, VerifierKey, merkle::LeafHash};
use stagelog_replay::Logged;

use super::{Export, ExportReadError, tiles::Tiles};
use crate::{
    audit::verify::{Audit, AuditState, Checks, LineSource, LogUnderAudit, anchors, objects},
    base::{
        error::{ErrorKind, Result},
        text::count,
    },
    store::{
        ledger,
        ledger::{Inventory, damage},
    },
};

impl Export {
    /// Audits the export, and shows `visit` each event. What that gathers may be believed only if the audit passes.
    pub fn verify(&self, checks: &Checks, visit: impl FnMut(&Logged) -> Result<()>) -> Result<Audit> {
        self.verify_from(&mut AuditState::fresh(), checks, visit)
    }

    /// Like [`Self::verify`], for the events that `state` does not have yet.
    pub(in crate::audit) fn verify_from(
        &self,
        state: &mut AuditState,
        checks: &Checks,
        visit: impl FnMut(&Logged) -> Result<()>,
    ) -> Result<Audit> {
        run_audit(|audit| self.audit_events(audit, state, checks, visit))
    }

    /// Audits any tiled log, whatever its entries mean. `key` must have signed its checkpoints.
    pub fn verify_tiles(&self, key: &VerifierKey, checks: &Checks) -> Result<Audit> {
        run_audit(|audit| self.audit_tiles(audit, key, checks))
    }

    fn audit_events(
        &self,
        audit: &mut Audit,
        state: &mut AuditState,
        checks: &Checks,
        mut visit: impl FnMut(&Logged) -> Result<()>,
    ) -> Result<()> {
        let checkpoint = self.checkpoint()?;
        let tiles = Tiles::of(&self.site, checkpoint.head);

        // The signer of the checkpoint is checked before all entries are read, since a stranger's checkpoint could
        // claim a size that keeps us reading without end.
        let keyring = tiles.keyring(&checkpoint)?;
        if let Some(trusted) = checks.trust
            && let Err(error) = anchors::check_trust(&keyring, trusted)
        {
            audit.keyring = Some(keyring);
            audit.problem(Some(0), error);
            return Ok(());
        }

        let mut inventory = Inventory::default();
        let old_size = state.size();
        let lines = tiles.lines(old_size.min(checkpoint.head.size));
        let log = LogUnderAudit {
            source: LineSource::Export,
            lines,
            checkpoint: Ok(checkpoint),
            objects: &self.objects,
        };
        audit.read(log, state, checks, |logged| {
            if checks.objects {
                inventory.note(logged)?;
            }
            visit(logged)
        })?;
        if !audit.problems.is_empty() {
            return Ok(());
        }

        if checks.second_copy {
            tiles.check_against(old_size, state)?;
            let which = if old_size == 0 { "the tiles" } else { "the new tiles" };
            audit.checked.push(format!("{which} of hashes, against the entries"));
        }
        self.audit_objects(audit, checks, &inventory)
    }

    fn audit_objects(&self, audit: &mut Audit, checks: &Checks, inventory: &Inventory) -> Result<()> {
        if !checks.objects {
            objects::report(None, audit);
            return Ok(());
        }
        objects::report(Some(objects::survey_of_export(inventory, &self.objects)?), audit);
        Ok(())
    }

    fn audit_tiles(&self, audit: &mut Audit, key: &VerifierKey, checks: &Checks) -> Result<()> {
        let checkpoint = self.checkpoint()?;
        let head = Checkpoint::open(&checkpoint.note, key).map_err(ledger::invalid_checkpoint)?.head;
        let tiles = Tiles::of(&self.site, head);

        let mut state = AuditState::fresh();
        for line in tiles.lines(0) {
            state.add_leaf(LeafHash::of(&line?.bytes));
            state.settle()?;
        }
        if state.size() != head.size || !state.extends(&head)? {
            return Err(damage::mismatch(state.size(), head));
        }
        tiles.check_against(0, &state)?;
        audit.events = head.size;
        let events = count(head.size, "event");
        audit.checked.push(format!("the checkpoint's signature, and the entries and tiles of {events}"));

        if let Some(kept) = &checks.since {
            let opened = Checkpoint::open(&kept.note, key);
            let old = opened.map_err(|source| ExportReadError::BadKeptCheckpoint { source })?.head;
            if state.extends(&old)? && tiles.extends(&old)? {
                let old_events = count(old.size, "event");
                audit.checked.push(format!("that the log extends your checkpoint of {old_events}"));
            } else {
                audit.conflicts = true;
                audit.problem(None, ExportReadError::KeptCheckpointNotExtended.into());
            }
        }
        if let Some(cosignatures) = checks.witnesses.check(&checkpoint.note)? {
            audit.checked.push(cosignatures);
        }
        audit.unchecked.push("what the entries say, and who signed them".into());
        audit.checkpoint = Some(checkpoint);
        Ok(())
    }
}

/// Has `work` fill in a new audit, and completes that.
pub(super) fn run_audit(work: impl FnOnce(&mut Audit) -> Result<()>) -> Result<Audit> {
    let mut audit = Audit::default();
    match work(&mut audit) {
        Ok(()) => {}
        // Damage of any sort is a finding about the export, even if it ends the audit early.
        Err(error) if error.kind() == ErrorKind::Damaged => audit.problem(None, error),
        // Any other error says nothing about the export, so there is no audit to report.
        Err(error) => return Err(error),
    }
    audit.disown();
    Ok(audit.finish())
}

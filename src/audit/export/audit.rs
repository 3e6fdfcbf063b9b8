//! The audit of a whole export.

use ledger_schema::{
    Checkpoint, VerifierKey,
    merkle::{LeafHash, Tree},
};
use stagelog_replay::Logged;

use super::{Export, tiles::Tiles};
use crate::{
    audit::{
        verify,
        verify::{Audit, Checks, objects},
    },
    base::{
        error::{Error, Exit, Result},
        text::count,
    },
    store::{
        ledger,
        ledger::{Inventory, damage},
    },
};

impl Export {
    /// Like [`crate::store::ledger::Ledger::verify`].
    pub fn verify(&self, checks: &Checks, mut visit: impl FnMut(&Logged) -> Result<()>) -> Result<Audit> {
        audited(|audit| {
            let (claim, mut inventory) = (self.claim()?, Inventory::default());
            let tiles = Tiles::of(&self.site, claim.head);
            // Until it is known who signed the checkpoint, its size could lead on without end.
            let keyring = tiles.keyring(&claim)?;
            if let Some(Err(error)) = checks.trust.map(|key| verify::anchors::check_trust(&keyring, key)) {
                audit.keyring = Some(keyring);
                audit.problem(Some(0), error);
                return Ok(());
            }
            let tree = audit.read(tiles.lines(0), Ok(claim), &self.objects, checks, |logged| {
                checks.objects.then(|| inventory.note(logged));
                visit(logged)
            })?;
            let Some(tree) = tree.filter(|_| audit.problems.is_empty()) else { return Ok(()) };
            audit.checked.iter_mut().for_each(|what| *what = what.replace("the journal", "the entries"));
            if checks.second_copy {
                tiles.check_against(&tree)?;
                audit.checked.push("the tiles of hashes, against the entries".into());
            }
            let mut survey = checks.objects.then(|| objects::survey(&inventory, &self.objects));
            let needed: std::collections::HashSet<_> =
                inventory.kept(1, None)?.map(|mention| mention.index).collect();
            survey
                .iter_mut()
                .for_each(|survey| survey.excuse_absence(|mention| needed.contains(&mention.index)));
            objects::report(survey, audit);
            Ok(())
        })
    }

    /// Checks any tiled log, whatever its entries mean. `key` must have signed its checkpoints.
    pub fn verify_tiles(&self, key: &VerifierKey, checks: &Checks) -> Result<Audit> {
        audited(|audit| {
            let claim = self.claim()?;
            let head = Checkpoint::open(&claim.note, key).map_err(ledger::invalid_checkpoint)?.head;
            let (tiles, mut tree) = (Tiles::of(&self.site, head), Tree::default());
            tiles.lines(0).try_for_each(|line| line.map(|line| tree.push(LeafHash::of(&line.bytes))))?;
            if tree.head() != head {
                return Err(damage::mismatch(tree.size(), head));
            }
            tiles.check_against(&tree)?;
            audit.events = head.size;
            audit.checked.push(format!(
                "the checkpoint's signature, and the entries and tiles of {}",
                count(head.size, "event")
            ));
            if let Some(kept) = &checks.since {
                let old = Checkpoint::open(&kept.note, key)
                    .map_err(|error| Error::damaged(error).at("your checkpoint"))?
                    .head;
                audit.conflicts = !(tree.extends(&old) && tiles.extends(&old)?);
                match audit.conflicts {
                    true => audit.problem(None, Error::damaged("the log does not extend your checkpoint")),
                    false => audit.checked.push(format!(
                        "that the log extends your checkpoint of {}",
                        count(old.size, "event")
                    )),
                }
            }
            audit.checked.extend(checks.witnesses.check(&claim.note)?);
            audit.unchecked.push("what the entries say, and who signed them".into());
            audit.checkpoint = Some(claim);
            Ok(())
        })
    }
}

/// Damage that ends an audit early is one of its problems too.
pub(super) fn audited(work: impl FnOnce(&mut Audit) -> Result<()>) -> Result<Audit> {
    let mut audit = Audit::default();
    match work(&mut audit) {
        Err(error) if error.exit == Exit::Damaged => audit.problem(None, error),
        worked => worked?,
    }
    audit.disown();
    Ok(audit.finish())
}

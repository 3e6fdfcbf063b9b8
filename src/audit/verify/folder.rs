//! The audit of a ledger's folder, which has two copies of the log.

use ledger_schema::merkle::{LeafHash, Tree};
use stagelog_replay::Logged;

use super::{Audit, Checks, objects};
use crate::{
    base::{
        error::{Error, Result},
        text::count,
    },
    store::{
        ledger,
        ledger::{Dump, Inventory, Ledger, REPAIR, SignedCheckpoint, probe::Probe, seal::Seal},
    },
};

impl Ledger {
    /// Audits the ledger, and shows `visit` each event that the checkpoint covers. What it gathers
    /// may be believed only if the audit passes.
    pub fn verify(&self, checks: &Checks, mut visit: impl FnMut(&Logged) -> Result<()>) -> Result<Audit> {
        let (sled, compares) = (self.folder().join("log"), checks.second_copy && self.is_writable());
        // What `gc` drops meanwhile would look lost. Someone else's folder is not written to, even for a lock.
        let _store = (compares && checks.objects).then(|| self.objects().share()).transpose()?;
        // Even with no lock, the journal holds all that the checkpoint covers if that is read first.
        let lock = compares.then(|| ledger::lock(self.folder())).transpose()?;
        let sealed = checks.seal.then(|| Seal::read(self.folder())).flatten();
        let (claim, lines) = (SignedCheckpoint::read(self.folder()), self.lines()?);
        let probe = (compares && sled.is_dir()).then(|| Probe::start(&sled, Dump::Leaves));
        drop(lock);

        let (mut audit, mut inventory) = (Audit::default(), Inventory::default());
        let tree = audit.read(lines, claim, self.objects(), checks, |logged| {
            checks.objects.then(|| inventory.note(logged));
            visit(logged)
        })?;
        let Some(tree) = tree else { return Ok(audit) };

        let unchecked = match probe.map(|probe| compare_copies(probe?, &tree, &mut audit)) {
            Some(compared) => compared.unwrap_or_else(|error| Some(format!("the sled log: {error}"))),
            None if compares => Some("the sled log: there is none yet, so only the journal was read".into()),
            None => {
                Some("the sled log: this ledger is foreign or read-only, so only the journal was read".into())
            }
        };
        audit.unchecked.splice(..0, unchecked);
        if let Some(seal) = sealed.filter(|seal| audit.problems.is_empty() && !tree.extends(&seal.head)) {
            audit.problem(None, ledger::damage::lost(seal.head));
        }
        objects::report(checks.objects.then(|| objects::survey(&inventory, self.objects())), &mut audit);
        Ok(audit.finish())
    }
}

/// Returns what could not be compared.
fn compare_copies(mut probe: Probe, journal: &Tree, audit: &mut Audit) -> Result<Option<String>> {
    if !probe.wait() {
        return Ok(Some("the sled log, which is unreadable; `stagelog repair` rebuilds it".into()));
    }
    let mut size = 0;
    for line in probe.lines()? {
        let leaf: LeafHash = String::from_utf8_lossy(&line?).parse()?;
        if !journal.has_leaf(size, leaf) {
            let how = match size < journal.size() {
                true => "differs between the journal and the sled log",
                false => "is in the sled log, but not in the journal",
            };
            audit.problem(Some(size), Error::damaged(format!("event {size} {how}")).old_hint(REPAIR));
            return Ok(None);
        }
        size += 1;
    }
    if size < audit.events {
        return Ok(Some(format!("the sled log past its {}: it has yet to catch up", count(size, "event"))));
    }
    audit.checked.insert(1, "the sled log, against the journal".into());
    Ok(None)
}

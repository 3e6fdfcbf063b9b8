//! Finds the runs behind one output without reading the whole log, for `why`.
//!
//! The folder `lineage` of a ledger says which runs wrote and read which digests. It is brought up to date when it
//! is asked, so that a recording never pays for it. Each event has its signature checked as it goes in.
//!
//! Invariant: the runs that are picked give the subject the same ancestry as all runs would. A run too many changes
//! nothing, since the lineage of the picked runs is then worked out by the code that works on all.

mod fold;
mod keys;
mod pick;

use ledger_schema::{Digest, StagePath};
use stagelog_replay::{
    MemoryStore, history,
    lineage::{Lineage, Successes},
};

use self::{fold::LineageIndex, pick::RunPicker};
use crate::{base::error::Result, store::ledger::Ledger};

/// Returns the lineage of the last run that wrote `path`, with this `digest` if one is given, and of all that it was
/// made from. Returns `None` if there is no such run, or if only the whole log can tell.
pub fn of_output(ledger: &Ledger, path: &StagePath, digest: Option<Digest>) -> Result<Option<Lineage>> {
    if !ledger.is_writable() {
        return Ok(None);
    }
    let index = LineageIndex::up_to_date(ledger)?;
    let Some(events) = RunPicker::new(&index, ledger).behind(path, digest)? else { return Ok(None) };

    let mut store = MemoryStore::default();
    let mut successes = Successes::default();
    for logged in &events {
        history::fold(&mut store, logged)?;
        successes.note(&store, logged)?;
    }
    let lineage = successes.link(|tree| ledger.objects().manifest(tree).ok());
    Ok(if lineage.unread_folders() == 0 { Some(lineage) } else { None })
}

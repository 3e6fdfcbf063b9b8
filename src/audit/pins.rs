//! Pins runs, so that `gc` keeps their files however old they are.

use std::collections::{BTreeMap, BTreeSet};

use ledger_schema::{
    Body, Draft, RunId, StageName,
    body::{RunPinned, RunUnpinned},
};

use super::{audited, verify::Checks};
use crate::{
    base::{
        error::{ErrorKind, Fact, Result},
        notice, text,
    },
    store::ledger::{Inventory, Ledger, Writer},
};

#[derive(Debug, thiserror::Error)]
pub enum RunPinError {
    #[error("the run {run:.8} is not pinned")]
    NotPinned { run: RunId },
    #[error("the run {run:.8} stored no files")]
    NothingStored { run: RunId },
}

impl Fact for RunPinError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

/// The pinned runs, each with its stages that have files in the store.
pub type PinnedRuns = BTreeMap<RunId, BTreeSet<StageName>>;

impl Ledger {
    /// Returns the latest successful run of the stage with this name, or else the run whose id starts so.
    pub fn run_named(&self, name: &str) -> Result<RunId> {
        let stages = self.locked(|locked| locked.stages())?;
        let is_stage = stages.iter().any(|stage| stage.name.as_str() == name);
        if !is_stage && name.chars().all(|letter| letter.is_ascii_hexdigit()) {
            return self.locked(|locked| locked.run(name));
        }
        Ok(audited::successes(stages, &[name.to_owned()])?[0].run)
    }

    pub fn pinned_runs(&self) -> Result<PinnedRuns> {
        Ok(pinned_runs_of(&self.audited_inventory(&Checks::default())?))
    }

    /// Signs that `gc` must keep the files of a run. A run that is pinned already stays so. Returns all
    /// pinned runs.
    pub fn pin(&self, run: RunId, writer: &Writer<'_>) -> Result<PinnedRuns> {
        // No `gc` can drop a file between the look at the store and the event.
        let _no_gc = self.objects().share()?;
        let mut inventory = self.audited_inventory(&Checks::default())?;
        if !inventory.mentions.iter().any(|mention| mention.run == run && mention.whole) {
            return Err(RunPinError::NothingStored { run }.into());
        }
        self.warn_of_absent_files(run, &inventory);
        if inventory.pinned.insert(run) {
            sign(RunPinned::builder().run(run).build().into(), writer)?;
        }
        Ok(pinned_runs_of(&inventory))
    }

    /// Returns the runs that stay pinned.
    pub fn unpin(&self, run: RunId, writer: &Writer<'_>) -> Result<PinnedRuns> {
        let mut inventory = self.audited_inventory(&Checks::default())?;
        if !inventory.pinned.remove(&run) {
            return Err(RunPinError::NotPinned { run }.into());
        }
        sign(RunUnpinned::builder().run(run).build().into(), writer)?;
        Ok(pinned_runs_of(&inventory))
    }

    fn warn_of_absent_files(&self, run: RunId, inventory: &Inventory) {
        let mut absent = BTreeSet::new();
        for mention in inventory.mentions.iter().filter(|mention| mention.run == run) {
            if let Some(path) = &mention.path
                && !self.objects().has_whole(&mention.object)
            {
                absent.insert(path);
            }
        }
        if !absent.is_empty() {
            let absent = text::some_of(&Vec::from_iter(absent), 5);
            notice::warn(format_args!("the pin cannot keep what the store does not have: {absent}"));
        }
    }
}

fn pinned_runs_of(inventory: &Inventory) -> PinnedRuns {
    let mut pinned = PinnedRuns::new();
    for mention in inventory.pinned_mentions() {
        pinned.entry(mention.run).or_default().extend(mention.stage.clone());
    }
    pinned
}

fn sign(body: Body, writer: &Writer<'_>) -> Result<()> {
    writer.append(vec![Draft::witnessed(&body)])?;
    Ok(())
}

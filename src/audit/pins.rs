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
    store::ledger::{Inventory, Ledger, Writer, inventory::Mention},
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
        pinned_runs_of(&self.audited_inventory(&Checks::default())?)
    }

    /// Signs that `gc` must keep the files of a run. A run that is pinned already stays so. Returns all
    /// pinned runs.
    pub fn pin(&self, run: RunId, writer: &Writer<'_>) -> Result<PinnedRuns> {
        // No `gc` can drop a file between the look at the store and the event.
        let _no_gc = self.objects().share()?;
        let mut inventory = self.audited_inventory(&Checks::default())?;
        let mut mentions_of_run = Vec::new();
        for mention in inventory.mentions() {
            let mention = mention?;
            if mention.run == run {
                mentions_of_run.push(mention);
            }
        }
        if !mentions_of_run.iter().any(|mention| mention.whole) {
            return Err(RunPinError::NothingStored { run }.into());
        }
        self.warn_of_absent_files(&mentions_of_run);
        if inventory.pinned.insert(run) {
            sign(RunPinned::builder().run(run).build().into(), writer)?;
        }
        pinned_runs_of(&inventory)
    }

    /// Returns the runs that stay pinned.
    pub fn unpin(&self, run: RunId, writer: &Writer<'_>) -> Result<PinnedRuns> {
        let mut inventory = self.audited_inventory(&Checks::default())?;
        if !inventory.pinned.remove(&run) {
            return Err(RunPinError::NotPinned { run }.into());
        }
        sign(RunUnpinned::builder().run(run).build().into(), writer)?;
        pinned_runs_of(&inventory)
    }

    fn warn_of_absent_files(&self, mentions: &[Mention]) {
        let mut absent = BTreeSet::new();
        for mention in mentions {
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

fn pinned_runs_of(inventory: &Inventory) -> Result<PinnedRuns> {
    let mut pinned = PinnedRuns::new();
    for mention in inventory.mentions() {
        let mention = mention?;
        if inventory.pinned.contains(&mention.run) {
            pinned.entry(mention.run).or_default().extend(mention.stage);
        }
    }
    Ok(pinned)
}

fn sign(body: Body, writer: &Writer<'_>) -> Result<()> {
    writer.append(vec![Draft::witnessed(&body)])?;
    Ok(())
}

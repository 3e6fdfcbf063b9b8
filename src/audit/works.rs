//! Takes a run and all reuses of it for one piece of work, which has one signer and one list of replays.

use std::collections::{HashMap, hash_map::Entry};

use ledger_schema::{KeyId, RunId, StageName};
use stagelog_replay::{history::Success, lineage::Lineage, reproductions::Reproduction};

use super::ancestry::RunArchive;
use crate::base::error::Result;

/// The work of each step of a lineage.
#[derive(Default)]
pub struct WorkIndex {
    /// The index of the run that did the work of each success, by the index of that success.
    originals: HashMap<u64, u64>,
    /// Each piece of work, by the index of the run that did it.
    works: HashMap<u64, PieceOfWork>,
}

/// The run that did a piece of work.
pub struct OriginalRun {
    /// The index of its `stage.finished`.
    pub index: u64,
    pub run: RunId,
    pub name: StageName,
    pub signer: KeyId,
}

pub struct PieceOfWork {
    pub original: OriginalRun,
    pub replays: Vec<Reproduction>,
}

impl PieceOfWork {
    /// Returns the work of `success`, which is one of the `runs`.
    pub fn of(success: &Success, runs: &RunArchive) -> Result<Self> {
        let work = runs.work_of(success.index)?;
        let original = if work == success.index {
            OriginalRun::of(success)
        } else {
            OriginalRun::of(&runs.step(work)?.run)
        };
        Ok(Self { original, replays: runs.replays_of_work(work)? })
    }
}

impl OriginalRun {
    fn of(success: &Success) -> Self {
        Self { index: success.index, run: success.run, name: success.name.clone(), signer: success.signer }
    }
}

impl WorkIndex {
    /// `lineage` holds some of the `runs`.
    pub fn new(lineage: &Lineage, runs: &RunArchive) -> Result<Self> {
        let mut index = Self::default();
        for step in lineage.steps() {
            let original = runs.work_of(step.run.index)?;
            index.originals.insert(step.run.index, original);
            if let Entry::Vacant(entry) = index.works.entry(original) {
                entry.insert(PieceOfWork::of(&step.run, runs)?);
            }
        }
        Ok(index)
    }

    /// Returns the run that did the work of `run`, which must be one of the lineage.
    pub fn original(&self, run: &Success) -> &OriginalRun {
        &self.work_of(run).original
    }

    pub fn replays(&self, run: &Success) -> &[Reproduction] {
        &self.work_of(run).replays
    }

    fn work_of(&self, run: &Success) -> &PieceOfWork {
        &self.works[&self.originals[&run.index]]
    }
}

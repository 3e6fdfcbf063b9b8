//! Picks some runs of an archive, and reads them into memory as a lineage.

use std::collections::{BTreeMap, BTreeSet};

use ledger_schema::{Digest, StageName};
use stagelog_replay::lineage::{Lineage, Step, Successes};

use super::{
    RunArchive,
    parents::{ParentSearch, Parents},
};
use crate::base::error::Result;

pub struct RunSelection<'a> {
    runs: &'a RunArchive,
    search: ParentSearch<'a>,
    picked: BTreeMap<u64, Step>,
    /// The steps whose ancestors have all been picked.
    traced: BTreeSet<u64>,
}

impl<'a> RunSelection<'a> {
    pub fn of(runs: &'a RunArchive) -> Result<Self> {
        Ok(Self { runs, search: runs.parent_search()?, picked: BTreeMap::new(), traced: BTreeSet::new() })
    }

    /// Picks one step, but not its parents. So the lineage must not be asked where the inputs of this step came from.
    pub fn add(&mut self, step: u64) -> Result<()> {
        if !self.picked.contains_key(&step) {
            self.picked.insert(step, self.runs.step(step)?);
        }
        Ok(())
    }

    /// Picks a step and those that it read from, and returns the latter.
    pub fn add_with_parents(&mut self, step: u64) -> Result<BTreeSet<u64>> {
        self.add(step)?;
        let Step { run, began, .. } = &self.picked[&step];
        let parents = self.search.of_step(run, *began)?;
        self.add_all(&parents)?;
        Ok(parents.writers)
    }

    /// Picks a step, and all that it read from, directly or through others.
    pub fn add_with_ancestors(&mut self, step: u64) -> Result<()> {
        let mut waiting = vec![step];
        while let Some(step) = waiting.pop() {
            if self.traced.insert(step) {
                waiting.extend(self.add_with_parents(step)?);
            }
        }
        Ok(())
    }

    /// Picks the steps that tell where a file came from, and returns the one that wrote it.
    pub fn add_origin_of(&mut self, path: &str, digest: Digest) -> Result<Option<u64>> {
        let parents = self.search.of_file(path, digest, u64::MAX)?;
        self.add_all(&parents)?;
        Ok(parents.writers.first().copied())
    }

    fn add_all(&mut self, parents: &Parents) -> Result<()> {
        for &step in parents.writers.iter().chain(&parents.first_readers) {
            self.add(step)?;
        }
        Ok(())
    }

    /// Returns the names of the stages of the steps that have been picked so far.
    pub fn stage_names(&self) -> BTreeSet<StageName> {
        self.picked.values().map(|step| step.run.name.clone()).collect()
    }

    /// Returns the lineage of the picked steps. It also has those that tell whether a picked one is its stage's
    /// latest, and whether what it installed has been replaced.
    pub fn into_lineage(mut self) -> Result<Lineage> {
        for name in self.stage_names() {
            if let Some(latest) = self.runs.last_of_stage(&name, u64::MAX)? {
                self.add(latest)?;
            }
        }
        let first_installer = self.picked.values().find(|step| step.installs().next().is_some());
        if let Some(first) = first_installer.map(|step| step.run.index) {
            let mut before = u64::MAX;
            while let Some(installer) = self.runs.last_installer(before)?
                && installer > first
            {
                self.add(installer)?;
                before = installer;
            }
        }
        let successes = Successes::from_iter(self.picked.into_values());
        Ok(successes.link(|tree| self.runs.objects().manifest(tree).ok()))
    }
}

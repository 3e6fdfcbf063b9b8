//! Answers questions about one output from the lineage index, without reading the whole log.

use std::collections::{BTreeMap, BTreeSet};

use ledger_schema::{Digest, StagePath};
use stagelog_replay::{
    Logged, MemoryStore,
    history::{self, Success},
    lineage::{Lineage, Successes},
};

use super::{folders::FolderLister, index::LineageIndex, parents::ParentSearch};
use crate::{
    base::error::Result,
    store::{ledger::Ledger, objects::DigestPrefix},
};

/// Returns the lineage of the last run that wrote `path`, with this `digest` if one is given, and of all that it was
/// made from. Returns `None` if there is no such run, or if only the whole log can tell.
pub fn of_output(ledger: &Ledger, path: &StagePath, digest: Option<Digest>) -> Result<Option<Lineage>> {
    if !ledger.is_writable() {
        return Ok(None);
    }
    let folders = FolderLister::of(ledger.objects());
    let index = LineageIndex::up_to_date(ledger, &folders)?;
    let maker = match digest {
        Some(digest) if index.links.is_of_image_or_install(digest)? => None,
        Some(digest) => index.links.last_writer_at(path.as_str(), digest, u64::MAX)?,
        None => index.last_with_output_at(path)?,
    };
    let Some(maker) = maker else { return Ok(None) };

    let mut picker = RunPicker { index: &index, ledger, events: BTreeMap::new() };
    picker.pick_with_ancestors(maker, &folders)?;
    folders.check_all_were_read()?;

    let mut store = MemoryStore::default();
    let mut successes = Successes::default();
    for logged in picker.events.values() {
        history::fold(&mut store, logged)?;
        successes.note(&store, logged)?;
    }
    let lineage = successes.link(|tree| ledger.objects().manifest(tree).ok());
    Ok(if lineage.unread_folders() == 0 { Some(lineage) } else { None })
}

/// Returns runs that have a digest with this start: the last that wrote each such digest, and the first that read it at
/// each path. Returns `None` if only the whole log can tell.
pub fn runs_with(ledger: &Ledger, prefix: &DigestPrefix) -> Result<Option<Vec<Success>>> {
    if !ledger.is_writable() {
        return Ok(None);
    }
    let folders = FolderLister::of(ledger.objects());
    let index = LineageIndex::up_to_date(ledger, &folders)?;
    let mut runs = Vec::new();
    for step in index.links.steps_with(prefix)? {
        let (run, _) = RunPicker { index: &index, ledger, events: BTreeMap::new() }.load(step)?;
        runs.push(run);
    }
    Ok(Some(runs))
}

struct RunPicker<'a> {
    index: &'a LineageIndex,
    ledger: &'a Ledger,
    /// The events of the picked runs, by their indices.
    events: BTreeMap<u64, Logged>,
}

impl RunPicker<'_> {
    fn pick_with_ancestors(&mut self, maker: u64, folders: &FolderLister) -> Result<()> {
        let mut search = ParentSearch::new(&self.index.links, folders);
        let mut to_follow = BTreeSet::from([maker]);
        // These steps only bear on what is said of others, as a stage's latest success does.
        let mut bystanders = BTreeSet::new();
        // Each step reads only from earlier ones, so going from the last to the first visits none twice.
        while let Some(step) = to_follow.pop_last() {
            let (run, began) = self.load(step)?;
            let parents = search.of_step(&run, began)?;
            to_follow.extend(parents.writers);
            bystanders.extend(parents.first_readers);
            bystanders.extend(self.index.latest_of_stage(&run.name)?);
        }
        for step in bystanders {
            if !self.events.contains_key(&step) {
                self.load(step)?;
            }
        }
        Ok(())
    }

    /// Picks the events of a step, and returns its record and where it began.
    fn load(&mut self, step: u64) -> Result<(Success, u64)> {
        let indexed = self.index.step(step)?;
        let indices = indexed.began..step + 1;
        let mut store = MemoryStore::default();
        for logged in self.ledger.locked(|locked| locked.events_of(indexed.run, &indexed.stage, indices))? {
            history::fold(&mut store, &logged)?;
            self.events.insert(logged.index(), logged);
        }
        match history::stage(&store, &indexed.stage)?.and_then(|stage| stage.success) {
            Some(success) => Ok((success, indexed.began)),
            None => Err(self.index.links.map.garbled()),
        }
    }
}

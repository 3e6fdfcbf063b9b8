//! Keeps every successful run of an audited log, and each replay of one, in temporary files.

use std::{cell::OnceCell, collections::BTreeSet};

use ledger_schema::{Artifact, Digest, RunId, StageName, StagePath};
use serde::{Deserialize, Serialize};
use stagelog_replay::{
    Logged, MemoryStore,
    history::{self, Success},
    lineage::{Step, StepFold},
    reproductions::Reproduction,
};

use super::{
    folders::FolderLister,
    keys::{self, id_of, key, last_step_under, latest_first, mark},
    links::RunLinks,
    parents::ParentSearch,
};
use crate::{
    base::{error::Result, notice, text},
    store::{
        objects::Objects,
        sorted::{ScratchFolder, SortedMap},
        temporary_list::{ItemOffset, TemporaryList},
    },
};

/// What the catalogue says of a step.
#[derive(Serialize, Deserialize)]
struct ArchivedStep {
    offset: ItemOffset,
    /// The step that did the work, which is this one unless it is a reuse.
    work: u64,
}

/// A fold over the events of an audit, which ends in a [`RunArchive`].
pub struct RunCollector {
    history: MemoryStore,
    fold: StepFold,
    steps: TemporaryList<Step>,
    replays: TemporaryList<Reproduction>,
    catalogue: SortedMap,
    /// This comes after the map, so that it is removed after the map's files.
    _scratch: ScratchFolder,
}

impl Default for RunCollector {
    fn default() -> Self {
        let scratch = ScratchFolder::with_random_name();
        Self {
            history: MemoryStore::default(),
            fold: StepFold::default(),
            steps: TemporaryList::default(),
            replays: TemporaryList::default(),
            catalogue: SortedMap::empty(scratch.path()),
            _scratch: scratch,
        }
    }
}

impl RunCollector {
    /// Takes the next event.
    pub fn note(&mut self, logged: &Logged) -> Result<()> {
        history::fold(&mut self.history, logged)?;
        if let Some(step) = self.fold.note(&self.history, logged)? {
            self.add_step(&step)?;
        }
        // A ledger may also hold its owner's verdicts on other ledgers.
        if let Some(replay) = Reproduction::of(logged)
            && replay.replayed.of.ledger == logged.event().ledger
        {
            self.add_replay(&replay)?;
        }
        Ok(())
    }

    pub(super) fn add_step(&mut self, step: &Step) -> Result<()> {
        let run = &step.run;
        let work = self.note_work(run)?;
        let offset = self.steps.push(step)?;
        let step_part = latest_first(run.index);
        self.catalogue.write_json(key(keys::STEP, &[&step_part]), &ArchivedStep { offset, work });
        mark(&mut self.catalogue, keys::OF_STAGE, &[&id_of(run.name.as_str()), &step_part]);
        if step.installs().next().is_some() {
            mark(&mut self.catalogue, keys::INSTALLER, &[&step_part]);
        }
        self.catalogue.commit_and_spill_if_full()
    }

    /// Returns the step that did the work of a new one.
    ///
    /// Any operator can sign under the id of someone else's run. So a step is its own work unless it says that it is a
    /// reuse. That means the latest step with the run and stage that it names, which is the one that the rules have
    /// held it against.
    fn note_work(&mut self, run: &Success) -> Result<u64> {
        let work_key =
            |id: RunId, stage: &StageName| key(keys::WORK, &[id.as_bytes(), &id_of(stage.as_str())]);
        let Some(origin) = &run.finished.reused else {
            self.catalogue.write_json(work_key(run.run, &run.name), &run.index);
            return Ok(run.index);
        };
        let work = self.catalogue.read_json(&work_key(origin.run, &origin.stage))?;
        // Only a log that fails its audit has a reuse of nothing.
        Ok(work.unwrap_or(run.index))
    }

    /// Adds a replay, unless the event that it names is no earlier success.
    fn add_replay(&mut self, replay: &Reproduction) -> Result<()> {
        let Some(ArchivedStep { work, .. }) = self.look_up(replay.replayed.of.index)? else { return Ok(()) };
        let offset = self.replays.push(replay)?;
        let replay_key = key(keys::REPLAY, &[&work.to_be_bytes(), &replay.index.to_be_bytes()]);
        self.catalogue.write_json(replay_key, &offset);
        self.catalogue.commit_and_spill_if_full()
    }

    fn look_up(&self, step: u64) -> Result<Option<ArchivedStep>> {
        self.catalogue.read_json(&key(keys::STEP, &[&latest_first(step)]))
    }

    fn archived(&self, step: u64) -> Result<ArchivedStep> {
        self.look_up(step)?.ok_or_else(|| self.catalogue.garbled())
    }

    /// Ends the fold. `objects` has the manifests of the folders that the runs name.
    pub fn finish(self, objects: &Objects) -> RunArchive {
        RunArchive {
            collected: self,
            folders: FolderLister::of(objects),
            links: OnceCell::new(),
            links_folder: ScratchFolder::with_random_name(),
        }
    }
}

/// The successful runs of a log. Each is a step, and is known by the index of its `stage.finished`.
pub struct RunArchive {
    collected: RunCollector,
    folders: FolderLister,
    /// These are made when they are first needed, since many questions need none.
    links: OnceCell<RunLinks>,
    links_folder: ScratchFolder,
}

impl RunArchive {
    /// Returns the state that [`history::fold`] has made of the events.
    pub fn history(&self) -> &MemoryStore {
        &self.collected.history
    }

    pub fn objects(&self) -> &Objects {
        self.folders.objects()
    }

    /// Reads all steps, in the order in which they finished.
    pub fn steps(&self) -> impl DoubleEndedIterator<Item = Result<Step>> {
        self.collected.steps.iter()
    }

    pub fn step(&self, index: u64) -> Result<Step> {
        self.collected.steps.get(self.collected.archived(index)?.offset)
    }

    /// Returns the last step of a stage before the event `before`.
    pub fn last_of_stage(&self, name: &StageName, before: u64) -> Result<Option<u64>> {
        last_step_under(&self.collected.catalogue, &key(keys::OF_STAGE, &[&id_of(name.as_str())]), before)
    }

    /// Returns the last step of a stage that `is_wanted` picks.
    pub fn find_last_of_stage(
        &self,
        name: &StageName,
        mut is_wanted: impl FnMut(&Step) -> Result<bool>,
    ) -> Result<Option<Step>> {
        let mut before = u64::MAX;
        while let Some(index) = self.last_of_stage(name, before)? {
            let step = self.step(index)?;
            if is_wanted(&step)? {
                return Ok(Some(step));
            }
            before = index;
        }
        Ok(None)
    }

    /// Returns the last step before the event `before` that installed something.
    pub(super) fn last_installer(&self, before: u64) -> Result<Option<u64>> {
        last_step_under(&self.collected.catalogue, &[keys::INSTALLER], before)
    }

    /// Returns the step that did the work of `step`. That is the step itself, unless it is a reuse.
    pub fn work_of(&self, step: u64) -> Result<u64> {
        Ok(self.collected.archived(step)?.work)
    }

    /// Returns the replays of the step `work` and of all its reuses, the oldest first.
    pub fn replays_of_work(&self, work: u64) -> Result<Vec<Reproduction>> {
        let catalogue = &self.collected.catalogue;
        let mut replays = Vec::new();
        for value in catalogue.values(&key(keys::REPLAY, &[&work.to_be_bytes()]))? {
            let offset = serde_json::from_slice(&value).map_err(|_| catalogue.garbled())?;
            replays.push(self.collected.replays.get(offset)?);
        }
        Ok(replays)
    }

    /// Returns the path and digest of an artifact, and then those of each file in it.
    pub fn parts(&self, artifact: &Artifact) -> impl Iterator<Item = (String, Digest)> + use<> {
        self.folders.parts(artifact)
    }

    /// Returns a folder without whose manifest nobody can say what a step rests on. The step has read that folder, or
    /// it was written earlier, and any input may be a copy of one of its files.
    pub fn unlisted_folder_behind(&self, step: &Step) -> Result<Option<StagePath>> {
        for input in step.run.ingredients() {
            // Only this shows whether the manifest can be read.
            self.folders.files_in(input);
            if self.folders.has_failed_to_list(input) {
                return Ok(Some(input.path.clone()));
            }
        }
        let has_inputs = step.run.ingredients().next().is_some();
        match &self.links()?.first_unlisted_output {
            Some((written, folder)) if has_inputs && *written < step.began => Ok(Some(folder.clone())),
            Some(_) | None => Ok(None),
        }
    }

    /// Shows `visit` some steps and all that they read from, directly or through others. Each is shown once, and the
    /// last comes first.
    pub fn visit_with_ancestors(
        &self,
        mut steps: BTreeSet<u64>,
        mut visit: impl FnMut(Step) -> Result<()>,
    ) -> Result<()> {
        let mut search = self.parent_search()?;
        // Each step reads only from earlier ones, so going from the last to the first visits none twice.
        while let Some(index) = steps.pop_last() {
            let step = self.step(index)?;
            steps.extend(search.of_step(&step.run, step.began)?.writers);
            visit(step)?;
        }
        Ok(())
    }

    /// Starts a search for the steps that others read from.
    pub fn parent_search(&self) -> Result<ParentSearch<'_>> {
        Ok(ParentSearch::new(self.links()?, &self.folders))
    }

    /// Returns the links between all steps. The first call makes them, and warns of folders that it cannot list.
    pub fn links(&self) -> Result<&RunLinks> {
        if let Some(links) = self.links.get() {
            return Ok(links);
        }
        let mut links = RunLinks::in_map(SortedMap::empty(self.links_folder.path()));
        for step in self.steps() {
            let step = step?;
            links.add(&step.run, step.began, &self.folders)?;
            links.map.commit_and_spill_if_full()?;
        }
        if self.folders.unread_folders() > 0 {
            notice::warn(format_args!(
                "the store has no sound manifest of {}, so the files in those are not followed",
                text::count(self.folders.unread_folders(), "folder")
            ));
        }
        Ok(self.links.get_or_init(|| links))
    }
}

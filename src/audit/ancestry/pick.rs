//! Picks the runs that the ancestry of one output depends on. It asks of the index what
//! [`Lineage::descent`](stagelog_replay::lineage::Lineage::descent) asks of all runs.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use ledger_schema::{Artifact, Digest, StagePath};
use stagelog_replay::{Logged, MemoryStore, history, history::Success};

use super::{
    fold::LineageIndex,
    keys::{self, FirstReader, ID_BYTES, IndexedStep, id_of, key, latest_first},
};
use crate::{base::error::Result, store::ledger::Ledger};

pub struct RunPicker<'a> {
    index: &'a LineageIndex,
    ledger: &'a Ledger,
    /// The steps whose own inputs are still to be followed.
    to_follow: BTreeSet<u64>,
    /// The steps that only bear on what is said of others, as a stage's latest success does.
    bystanders: BTreeSet<u64>,
    /// The last writer of each placement before each index, since the files of a folder all ask the same.
    last_writers: HashMap<([u8; ID_BYTES], u64), Option<u64>>,
}

impl<'a> RunPicker<'a> {
    pub fn new(index: &'a LineageIndex, ledger: &'a Ledger) -> Self {
        Self {
            index,
            ledger,
            to_follow: BTreeSet::new(),
            bystanders: BTreeSet::new(),
            last_writers: HashMap::new(),
        }
    }

    /// Returns the events of the picked runs, in the order of the log.
    pub fn behind(mut self, path: &StagePath, digest: Option<Digest>) -> Result<Option<Vec<Logged>>> {
        let maker = match digest {
            Some(digest)
                if self.index.map.value(&key(keys::IMAGE_OR_INSTALL, &[digest.as_bytes()]))?.is_some() =>
            {
                None
            }
            Some(digest) => self.last_writer_of(&[digest.as_bytes(), &id_of(path.as_str())], u64::MAX)?,
            None => self.last_step_under(&key(keys::OUTPUT_AT, &[&id_of(path.as_str())]), u64::MAX)?,
        };
        let Some(maker) = maker else { return Ok(None) };

        let mut events = BTreeMap::new();
        self.to_follow.insert(maker);
        // Each step reads only from earlier ones, so going from the last to the first visits none twice.
        while let Some(step) = self.to_follow.pop_last() {
            let (run, began) = self.load(step, &mut events)?;
            for input in run.ingredients() {
                self.follow_input(input, began)?;
            }
            if let Some(image) = &run.started.image {
                let maker = self.last_step_under(&key(keys::IMAGE, &[image.id.0.as_bytes()]), began)?;
                self.to_follow.extend(maker);
            }
            let latest = history::stage(&self.index.map, &run.name)?.and_then(|stage| stage.success);
            self.bystanders.extend(latest.map(|latest| latest.index));
        }
        for &step in &self.bystanders {
            if !events.contains_key(&step) {
                self.load(step, &mut events)?;
            }
        }
        Ok(Some(events.into_values().collect()))
    }

    /// Adds the events of a step to `events`, and returns its record and where it began.
    fn load(&self, step: u64, events: &mut BTreeMap<u64, Logged>) -> Result<(Success, u64)> {
        let garbled = || self.index.map.garbled();
        let indexed = self.index.read(&key(keys::STEP, &[&latest_first(step)]))?;
        let IndexedStep { run, stage, began } = indexed.ok_or_else(garbled)?;
        let mut store = MemoryStore::default();
        for logged in self.ledger.locked(|locked| locked.events_of(run, &stage, began..step + 1))? {
            history::fold(&mut store, &logged)?;
            events.insert(logged.index(), logged);
        }
        let success = history::stage(&store, &stage)?.and_then(|stage| stage.success);
        Ok((success.ok_or_else(garbled)?, began))
    }

    fn follow_input(&mut self, input: &Artifact, began: u64) -> Result<()> {
        if self.follow_file(input.path.as_str(), input.digest, began)? {
            return Ok(());
        }
        let mut files = keys::files_in(input, self.ledger.objects())?;
        // In the order of their keys, the look-ups read each block of the index once.
        files.sort_by_key(|(_, digest)| *digest);
        for (path, digest) in files {
            self.follow_file(&path, digest, began)?;
        }
        Ok(())
    }

    /// Picks the step that a file came from, among those that had finished before the event `before`. Returns false
    /// if there is none.
    fn follow_file(&mut self, path: &str, digest: Digest, before: u64) -> Result<bool> {
        let at_path = [&digest.as_bytes()[..], &id_of(path)];
        let mut writer = self.last_writer_of(&at_path, before)?;

        // The file may be a copy of an output, unless it was read before that was written.
        if writer.is_none()
            && digest != Digest::of("")
            && self.last_writer_of(&[digest.as_bytes()], before)?.is_some()
        {
            let first_reader: Option<FirstReader> = self.index.read(&key(keys::FIRST_READ, &at_path))?;
            self.bystanders.extend(first_reader.map(|reader| reader.step));
            let first_read = first_reader.map_or(before, |reader| reader.began.min(before));
            writer = self.last_writer_of(&[digest.as_bytes()], first_read)?;
        }
        self.to_follow.extend(writer);
        Ok(writer.is_some())
    }

    /// Returns the last step before the event `before` with an output that is or holds a file. `file` is its digest,
    /// and then the id of its path if that matters.
    fn last_writer_of(&mut self, file: &[&[u8]], before: u64) -> Result<Option<u64>> {
        let mut placements = BTreeSet::<[u8; ID_BYTES]>::new();
        self.index.map.walk(&key(keys::PART, file), &[], |key, _| {
            placements.extend(key.last_chunk());
            true
        })?;
        let mut last = None;
        for placed in placements {
            let writer = match self.last_writers.get(&(placed, before)) {
                Some(&known) => known,
                None => self.last_step_under(&key(keys::WRITTEN, &[&placed]), before)?,
            };
            self.last_writers.insert((placed, before), writer);
            last = last.max(writer);
        }
        Ok(last)
    }

    /// Returns the last step before the event `before`, among the keys that end in one after `prefix`.
    fn last_step_under(&self, prefix: &[u8], before: u64) -> Result<Option<u64>> {
        let mut last = None;
        self.index.map.walk(prefix, &latest_first(before.saturating_sub(1)), |key, _| {
            last = key.last_chunk().map(|step| !u64::from_be_bytes(*step));
            false
        })?;
        Ok(last)
    }
}

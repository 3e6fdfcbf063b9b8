//! The lineage index, in the folder `lineage` of a ledger. It is brought up to date when it is asked, so that a
//! recording never pays for it. Each event has its signature checked as it goes in.

use std::{collections::HashMap, fs::File, ops::Range, path::PathBuf};

use ledger_schema::{
    Body, PublicKey, RunId, StageName, StagePath,
    merkle::{Nodes as _, TreeHead},
};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use stagelog_replay::{Logged, history, history::Success};

use super::{
    folders::FolderLister,
    keys::{self, id_of, key, last_step_under, latest_first, mark},
    links::RunLinks,
};
use crate::{
    base::{
        error::Result,
        notice,
        os::{files, files::Durability},
    },
    store::{
        ledger::{self, Ledger, Locked, damage, window},
        sorted::SortedMap,
    },
};

const FOLDER: &str = "lineage";
/// This number must rise whenever the keys, or the form of a sorted file, change.
const LAYOUT: u32 = 3;
/// So many events are read under one hold of the ledger's lock.
const PAGE_EVENTS: u64 = 2048;
/// To fold fewer events than this again is quicker than to save them, unless they have a folder.
const FEWEST_SAVED_EVENTS: u64 = 32;
/// To fold more than this is announced.
const QUICK_FOLD_EVENTS: u64 = 16_384;

#[derive(Serialize, Deserialize)]
struct LineageHeader {
    versions: (u32, u32),
    head: TreeHead,
}

#[derive(Serialize, Deserialize)]
pub struct IndexedStep {
    pub run: RunId,
    pub stage: StageName,
    pub began: u64,
}

pub struct LineageIndex {
    /// Their map also holds the index's own keys.
    pub links: RunLinks,
    folder: PathBuf,
    /// This comes last, so that it is let go after the map has removed what it did not save.
    _lock: File,
}

impl Drop for LineageIndex {
    fn drop(&mut self) {
        if self.links.map.failure().is_some() {
            SortedMap::discard(&self.folder);
        }
    }
}

impl LineageIndex {
    /// Waits until no other process is using the index, opens it, and folds the events that it lacks. It fails if
    /// the store lacks the manifest of any folder.
    pub fn up_to_date(ledger: &Ledger, folders: &FolderLister) -> Result<Self> {
        let folder = ledger.folder().join(FOLDER);
        files::create_folder(&folder)?;
        let lock = ledger::lock(&folder)?;

        let mut saved = SortedMap::open::<LineageHeader>(&folder);
        saved.take_if(|(map, header)| {
            header.versions != (LAYOUT, history::STATE_VERSION) || !map.was_made_here()
        });
        let head = ledger.locked(|locked| {
            // The index may be of a log that has since been restored from a backup, and has gone on otherwise.
            if let Some((_, LineageHeader { head, .. })) = &saved
                && (head.size > locked.size() || locked.tree().head_at(head.size)? != *head)
            {
                saved = None;
            }
            Ok(locked.head())
        })?;
        let (map, old_size) = match saved {
            Some((map, header)) => (map, header.head.size),
            None => (SortedMap::empty(&folder), 0),
        };
        let mut index = Self { links: RunLinks::in_map(map), folder, _lock: lock };

        if head.size - old_size > QUICK_FOLD_EVENTS {
            notice::note(format_args!("following the lineage through {} new events", head.size - old_size));
        }
        for first in (old_size..head.size).step_by(PAGE_EVENTS as usize) {
            for logged in signed_events(ledger, first..head.size.min(first + PAGE_EVENTS))? {
                index.fold(&logged, folders)?;
                folders.check_all_were_read()?;
                index.links.map.commit_and_spill_if_full()?;
            }
        }
        if index.links.has_new_folder || head.size - old_size >= FEWEST_SAVED_EVENTS {
            let versions = (LAYOUT, history::STATE_VERSION);
            let header = LineageHeader { versions, head };
            index.links.map.save(&header, Durability::Synced)?;
        }
        Ok(index)
    }

    pub fn step(&self, step: u64) -> Result<IndexedStep> {
        let map = &self.links.map;
        map.read_json(&key(keys::STEP, &[&latest_first(step)]))?.ok_or_else(|| map.garbled())
    }

    pub fn last_with_output_at(&self, path: &StagePath) -> Result<Option<u64>> {
        last_step_under(&self.links.map, &key(keys::OUTPUT_AT, &[&id_of(path.as_str())]), u64::MAX)
    }

    pub fn latest_of_stage(&self, name: &StageName) -> Result<Option<u64>> {
        let latest = history::stage(&self.links.map, name)?.and_then(|stage| stage.success);
        Ok(latest.map(|run| run.index))
    }

    fn fold(&mut self, logged: &Logged, folders: &FolderLister) -> Result<()> {
        let map = &mut self.links.map;
        history::fold(map, logged)?;
        let event = logged.event();
        let Some(stage) = &event.stage else { return Ok(()) };
        let began_key = key(keys::BEGAN, &[event.run.as_bytes(), stage.as_str().as_bytes()]);
        match logged.witnessed() {
            // A traced stage signs a second start after its work. It began at the first.
            Some(Body::StageStarted(_)) if map.value(&began_key)?.is_none() => {
                map.write_json(began_key, &logged.index());
            }
            Some(Body::StageFinished(_)) => {
                let began = map.read_json(&began_key)?.unwrap_or(logged.index());
                map.write(began_key, None);
                if let Some(run) = history::stage(map, stage)?.and_then(|stage| stage.success)
                    && run.index == logged.index()
                {
                    self.add_step(&run, began, folders)?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn add_step(&mut self, run: &Success, began: u64, folders: &FolderLister) -> Result<()> {
        let map = &mut self.links.map;
        let step = latest_first(run.index);
        map.write_json(
            key(keys::STEP, &[&step]),
            &IndexedStep { run: run.run, stage: run.name.clone(), began },
        );
        for output in &run.finished.outputs {
            mark(map, keys::OUTPUT_AT, &[&id_of(output.path.as_str()), &step]);
        }
        self.links.add(run, began, folders)
    }
}

/// Returns the events with these indices, if their signatures hold. The ledger's index has checked the rules.
fn signed_events(ledger: &Ledger, indices: Range<u64>) -> Result<Vec<Logged>> {
    let first = indices.start;
    let read_lines =
        |locked: &mut Locked<'_>| -> Result<Vec<_>> { indices.map(|index| locked.line(index)).collect() };
    let lines = ledger.locked(read_lines)?;
    let parse =
        |(offset, line): (usize, &Vec<u8>)| ledger::read(first + offset as u64, line, ledger.objects());
    let events: Vec<Logged> = lines.par_iter().enumerate().map(parse).collect::<Result<_>>()?;

    let members = ledger.locked(|locked| locked.members())?;
    let keys: HashMap<_, PublicKey> = members.iter().map(|member| (member.key.id(), member.key)).collect();
    let mut signed = Vec::with_capacity(events.len());
    for logged in &events {
        let key = keys.get(&logged.event().keyid).ok_or_else(|| damage::forged(logged.index()))?;
        signed.push((logged.entry(), *key));
    }
    match window::find_forgery(&signed) {
        Some(offset) => Err(damage::forged(first + offset as u64)),
        None => Ok(events),
    }
}

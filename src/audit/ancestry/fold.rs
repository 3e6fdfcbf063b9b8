//! Brings the lineage index up to date with the log.

use std::{collections::HashMap, fs::File, ops::Range, path::PathBuf};

use ledger_schema::{
    Artifact, Body, Digest, PublicKey,
    body::EngineInstalled,
    merkle::{Nodes as _, TreeHead},
};
use rayon::prelude::*;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use stagelog_replay::{Logged, history, history::Success};

use super::keys::{self, FirstReader, IndexedStep, id_of, key, latest_first, placement};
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
const LAYOUT: u32 = 2;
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

pub struct LineageIndex {
    pub map: SortedMap,
    has_new_folder: bool,
    folder: PathBuf,
    /// This comes last, so that it is let go after the map has removed what it did not save.
    _lock: File,
}

impl Drop for LineageIndex {
    fn drop(&mut self) {
        if self.map.failure().is_some() {
            SortedMap::discard(&self.folder);
        }
    }
}

impl LineageIndex {
    /// Waits until no other process is using the index, opens it, and folds the events that it lacks. It fails if
    /// the store lacks the manifest of any folder.
    pub fn up_to_date(ledger: &Ledger) -> Result<Self> {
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
        let mut index = Self { map, has_new_folder: false, folder, _lock: lock };

        if head.size - old_size > QUICK_FOLD_EVENTS {
            notice::note(format_args!("following the lineage through {} new events", head.size - old_size));
        }
        for first in (old_size..head.size).step_by(PAGE_EVENTS as usize) {
            for logged in signed_events(ledger, first..head.size.min(first + PAGE_EVENTS))? {
                index.fold(&logged, ledger)?;
                index.settle()?;
            }
        }
        if index.has_new_folder || head.size - old_size >= FEWEST_SAVED_EVENTS {
            let versions = (LAYOUT, history::STATE_VERSION);
            let header = LineageHeader { versions, head };
            index.map.save(&header, Durability::Synced)?;
        }
        Ok(index)
    }

    pub fn read<T: DeserializeOwned>(&self, key: &[u8]) -> Result<Option<T>> {
        let Some(bytes) = self.map.value(key)? else { return Ok(None) };
        serde_json::from_slice(&bytes).map_err(|_| self.map.garbled())
    }

    fn write(&mut self, key: Vec<u8>, value: &impl Serialize) {
        self.map.write(key, Some(serde_json::to_vec(value).expect("it is plain JSON")));
    }

    fn mark(&mut self, sort: u8, parts: &[&[u8]]) {
        self.map.write(key(sort, parts), Some(Vec::new()));
    }

    /// Frees memory, if the index takes much.
    fn settle(&mut self) -> Result<()> {
        self.map.commit();
        if self.map.is_full() { self.map.spill() } else { Ok(()) }
    }

    fn fold(&mut self, logged: &Logged, ledger: &Ledger) -> Result<()> {
        history::fold(&mut self.map, logged)?;
        let event = logged.event();
        let Some(stage) = &event.stage else { return Ok(()) };
        let began_key = key(keys::BEGAN, &[event.run.as_bytes(), stage.as_str().as_bytes()]);
        match logged.witnessed() {
            // A traced stage signs a second start after its work. It began at the first.
            Some(Body::StageStarted(_)) if self.map.value(&began_key)?.is_none() => {
                self.write(began_key, &logged.index());
            }
            Some(Body::StageFinished(_)) => {
                let began = self.read(&began_key)?.unwrap_or(logged.index());
                self.map.write(began_key, None);
                if let Some(run) = history::stage(&self.map, stage)?.and_then(|stage| stage.success)
                    && run.index == logged.index()
                {
                    self.add_step(&run, began, ledger)?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn add_step(&mut self, run: &Success, began: u64, ledger: &Ledger) -> Result<()> {
        let step = latest_first(run.index);
        self.write(key(keys::STEP, &[&step]), &IndexedStep { run: run.run, stage: run.name.clone(), began });

        for output in &run.finished.outputs {
            let placed = placement(output);
            let own_part = [&output.digest.as_bytes()[..], &id_of(output.path.as_str()), &placed];
            if self.map.value(&key(keys::PART, &own_part))?.is_none() {
                for (path, digest) in self.parts_of(output, ledger)? {
                    self.mark(keys::PART, &[digest.as_bytes(), &id_of(&path), &placed]);
                }
            }
            self.mark(keys::WRITTEN, &[&placed, &step]);
            self.mark(keys::OUTPUT_AT, &[&id_of(output.path.as_str()), &step]);
        }

        let reader = FirstReader { began, step: run.index };
        for input in run.ingredients() {
            if self.note_reader(key(keys::FIRST_INPUT, &[&placement(input)]), reader)? {
                let mut parts = self.parts_of(input, ledger)?;
                // In the order of their keys, the look-ups read each block of the index once.
                parts.sort_by_key(|(_, digest)| *digest);
                for (path, digest) in parts {
                    self.note_reader(key(keys::FIRST_READ, &[digest.as_bytes(), &id_of(&path)]), reader)?;
                }
            }
        }

        if let Some(image) = run.image() {
            self.mark(keys::IMAGE, &[image.id.0.as_bytes(), &step]);
        }
        let images = run.image().into_iter().chain(run.started.image.clone()).map(|image| image.id.0);
        let installs = run.reported::<EngineInstalled>(EngineInstalled::KIND);
        let installed = installs.flat_map(|install| install.files.into_values().chain([install.engine]));
        for digest in images.chain(installed) {
            self.mark(keys::IMAGE_OR_INSTALL, &[digest.as_bytes()]);
        }
        Ok(())
    }

    /// Keeps `reader` at `key` unless an earlier one is there, and says whether it did.
    fn note_reader(&mut self, key: Vec<u8>, reader: FirstReader) -> Result<bool> {
        let is_first = self.read::<FirstReader>(&key)?.is_none_or(|known| reader < known);
        if is_first {
            self.write(key, &reader);
        }
        Ok(is_first)
    }

    /// Returns the path and digest of an artifact, and those of each file in it.
    fn parts_of(&mut self, artifact: &Artifact, ledger: &Ledger) -> Result<Vec<(String, Digest)>> {
        let mut parts = keys::files_in(artifact, ledger.objects())?;
        self.has_new_folder |= !parts.is_empty();
        parts.push((artifact.path.to_string(), artifact.digest));
        Ok(parts)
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

//! Notes in a sorted map which step wrote and read which digest, and looks that up.

use std::collections::BTreeSet;

use ledger_schema::{Artifact, Digest, ObjectType, body::EngineInstalled};
use serde::{Deserialize, Serialize};
use stagelog_replay::history::Success;

use super::{
    folders::FolderLister,
    keys::{self, ShortId, id_of, key, last_step_under, latest_first, mark, placement},
};
use crate::{base::error::Result, store::sorted::SortedMap};

/// The files of a folder with more than this are noted once, however many steps write that folder. Those of a smaller
/// one are noted for each step, which makes them quicker to look up when the folder has had many versions.
pub const MOST_FILES_OF_SMALL_FOLDER: usize = 256;

/// The earlier of two is the one that began first.
#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
pub struct FirstReader {
    pub began: u64,
    pub step: u64,
}

pub struct RunLinks {
    pub map: SortedMap,
    /// Whether the files of any folder were noted since the map was opened.
    pub has_new_folder: bool,
}

impl RunLinks {
    pub fn in_map(map: SortedMap) -> Self {
        Self { map, has_new_folder: false }
    }

    /// Notes a step, whose `stage.started` has the index `began`.
    pub fn add(&mut self, run: &Success, began: u64, folders: &FolderLister) -> Result<()> {
        for output in &run.finished.outputs {
            self.add_output(output, run.index, folders)?;
        }
        for input in run.ingredients() {
            self.add_input(input, FirstReader { began, step: run.index }, folders)?;
        }

        if let Some(image) = run.image() {
            mark(&mut self.map, keys::IMAGE, &[image.id.0.as_bytes(), &latest_first(run.index)]);
        }
        let images = run.image().into_iter().chain(run.started.image.clone()).map(|image| image.id.0);
        let installs = run.reported::<EngineInstalled>(EngineInstalled::KIND);
        let installed = installs.flat_map(|install| install.files.into_values().chain([install.engine]));
        for digest in images.chain(installed) {
            mark(&mut self.map, keys::IMAGE_OR_INSTALL, &[digest.as_bytes()]);
        }
        Ok(())
    }

    fn add_output(&mut self, output: &Artifact, step: u64, folders: &FolderLister) -> Result<()> {
        self.note_writer(output.path.as_str(), output.digest, step);
        if output.r#type != ObjectType::Tree {
            return Ok(());
        }
        let placed = placement(output);
        let is_known_large_folder = self.last_writer_of_large_folder(placed, u64::MAX)?.is_some();
        if !is_known_large_folder {
            let files = folders.files_in(output);
            self.has_new_folder = true;
            if files.len() <= MOST_FILES_OF_SMALL_FOLDER {
                for (path, digest) in files.iter() {
                    self.note_writer(path, *digest, step);
                }
                return Ok(());
            }
            for (path, digest) in files.iter() {
                mark(&mut self.map, keys::IN_LARGE_FOLDER, &[digest.as_bytes(), &id_of(path), &placed]);
            }
        }
        mark(&mut self.map, keys::LARGE_FOLDER_WRITTEN, &[&placed, &latest_first(step)]);
        Ok(())
    }

    fn note_writer(&mut self, path: &str, digest: Digest, step: u64) {
        let step = latest_first(step);
        mark(&mut self.map, keys::WRITTEN_AT, &[digest.as_bytes(), &id_of(path), &step]);
        mark(&mut self.map, keys::WRITTEN_ANYWHERE, &[digest.as_bytes(), &step]);
    }

    fn add_input(&mut self, input: &Artifact, reader: FirstReader, folders: &FolderLister) -> Result<()> {
        if input.r#type == ObjectType::Tree {
            let is_first = self.note_reader(key(keys::FIRST_INPUT, &[&placement(input)]), reader)?;
            if !is_first {
                return Ok(());
            }
            self.has_new_folder = true;
        }
        let mut parts = Vec::from_iter(folders.parts(input));
        // In the order of their keys, the look-ups read each block of the map once.
        parts.sort_by_key(|(_, digest)| *digest);
        for (path, digest) in parts {
            self.note_reader(key(keys::FIRST_READ, &[digest.as_bytes(), &id_of(&path)]), reader)?;
        }
        Ok(())
    }

    /// Keeps `reader` at `key` unless an earlier one is there, and says whether it did.
    fn note_reader(&mut self, key: Vec<u8>, reader: FirstReader) -> Result<bool> {
        let is_first = self.map.read_json::<FirstReader>(&key)?.is_none_or(|known| reader < known);
        if is_first {
            self.map.write_json(key, &reader);
        }
        Ok(is_first)
    }

    /// Returns the last step before the event `before` with an output that is or holds this file at this path.
    pub fn last_writer_at(&self, path: &str, digest: Digest, before: u64) -> Result<Option<u64>> {
        self.last_writer(keys::WRITTEN_AT, &[digest.as_bytes(), &id_of(path)], before)
    }

    /// Does what [`Self::last_writer_at`] does, for any path.
    pub fn last_writer_anywhere(&self, digest: Digest, before: u64) -> Result<Option<u64>> {
        self.last_writer(keys::WRITTEN_ANYWHERE, &[digest.as_bytes()], before)
    }

    /// `file` is how the keys of the sort `sort` begin for a file, and those of the large folders too.
    fn last_writer(&self, sort: u8, file: &[&[u8]], before: u64) -> Result<Option<u64>> {
        let mut large_folders = BTreeSet::<ShortId>::new();
        self.map.walk(&key(keys::IN_LARGE_FOLDER, file), &[], |key, _| {
            large_folders.extend(key.last_chunk());
            true
        })?;
        let mut last = last_step_under(&self.map, &key(sort, file), before)?;
        for placed in large_folders {
            last = last.max(self.last_writer_of_large_folder(placed, before)?);
        }
        Ok(last)
    }

    fn last_writer_of_large_folder(&self, placed: ShortId, before: u64) -> Result<Option<u64>> {
        last_step_under(&self.map, &key(keys::LARGE_FOLDER_WRITTEN, &[&placed]), before)
    }

    pub fn first_reader(&self, path: &str, digest: Digest) -> Result<Option<FirstReader>> {
        self.map.read_json(&key(keys::FIRST_READ, &[digest.as_bytes(), &id_of(path)]))
    }

    /// Returns the last step before the event `before` that resolved or built the image with this id.
    pub fn last_maker_of_image(&self, id: Digest, before: u64) -> Result<Option<u64>> {
        last_step_under(&self.map, &key(keys::IMAGE, &[id.as_bytes()]), before)
    }

    pub fn is_of_image_or_install(&self, digest: Digest) -> Result<bool> {
        Ok(self.map.value(&key(keys::IMAGE_OR_INSTALL, &[digest.as_bytes()]))?.is_some())
    }
}

//! Notes in a sorted map which step wrote and read which digest, and looks that up.

use std::collections::BTreeSet;

use ledger_schema::{Artifact, Digest, ObjectType, StagePath, body::EngineInstalled};
use serde::{Deserialize, Serialize};
use stagelog_replay::history::Success;

use super::{
    folders::FolderLister,
    keys::{self, id_of, key, last_step_under, latest_first, mark, placement},
    large_folders,
};
use crate::{
    base::error::Result,
    store::{objects::DigestPrefix, sorted::SortedMap},
};

/// The files of a folder with no more than this are noted for each step that writes it. Those are then quick to look
/// up even if thousands of folders at other paths have the same bytes.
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
    /// The first step that wrote a folder which could not be listed, with that folder's path.
    pub first_unlisted_output: Option<(u64, StagePath)>,
}

impl RunLinks {
    pub fn in_map(map: SortedMap) -> Self {
        Self { map, has_new_folder: false, first_unlisted_output: None }
    }

    /// Notes a step, whose `stage.started` has the index `began`.
    pub fn add(&mut self, run: &Success, began: u64, folders: &FolderLister) -> Result<()> {
        for output in &run.finished.outputs {
            self.add_output(output, run.index, folders)?;
            if folders.has_failed_to_list(output) {
                self.first_unlisted_output.get_or_insert((run.index, output.path.clone()));
            }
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
        let latest = large_folders::latest_version(&self.map, output)?;
        let is_known_large_folder = latest.as_ref().is_some_and(|latest| latest.manifest == output.object());
        self.has_new_folder |= !is_known_large_folder;
        if is_known_large_folder || folders.files_in(output).len() > MOST_FILES_OF_SMALL_FOLDER {
            large_folders::add_version(&mut self.map, output, step, latest, folders);
        } else {
            for (path, digest) in folders.files_in(output).iter() {
                self.note_writer(path, *digest, step);
            }
        }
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
        let prefix = key(keys::WRITTEN_AT, &[digest.as_bytes(), &id_of(path)]);
        let of_large_folder = large_folders::last_writer_at(&self.map, path, digest, before)?;
        Ok(last_step_under(&self.map, &prefix, before)?.max(of_large_folder))
    }

    /// Does what [`Self::last_writer_at`] does, for any path.
    pub fn last_writer_anywhere(&self, digest: Digest, before: u64) -> Result<Option<u64>> {
        let prefix = key(keys::WRITTEN_ANYWHERE, &[digest.as_bytes()]);
        let of_large_folder = large_folders::last_writer_anywhere(&self.map, digest, before)?;
        Ok(last_step_under(&self.map, &prefix, before)?.max(of_large_folder))
    }

    /// Returns the last step that wrote each digest with this start, and the first that read it at each path.
    pub fn steps_with(&self, prefix: &DigestPrefix) -> Result<BTreeSet<u64>> {
        let mut steps = BTreeSet::new();
        for sort in [keys::WRITTEN_ANYWHERE, keys::CHANGED_ANYWHERE] {
            for digest in self.digests_under(sort, prefix)? {
                steps.extend(self.last_writer_anywhere(digest, u64::MAX)?);
            }
        }
        for digest in self.digests_under(keys::FIRST_READ, prefix)? {
            for value in self.map.values(&key(keys::FIRST_READ, &[digest.as_bytes()]))? {
                let reader: FirstReader = serde_json::from_slice(&value).map_err(|_| self.map.garbled())?;
                steps.insert(reader.step);
            }
        }
        Ok(steps)
    }

    /// Returns the digests with this start, from the keys of a `sort` that begin with a digest.
    fn digests_under(&self, sort: u8, prefix: &DigestPrefix) -> Result<Vec<Digest>> {
        let mut digests = Vec::new();
        let mut from = prefix.lowest_digest().as_bytes().to_vec();
        loop {
            let mut next = None;
            self.map.walk(&[sort], &from, |key, _| {
                next = key[1..].first_chunk::<32>().copied().map(Digest::from);
                false
            })?;
            let Some(digest) = next.filter(|digest| prefix.starts(digest)) else { return Ok(digests) };
            digests.push(digest);
            // This is longer than the rest of any key, so it lies past all keys of that digest.
            from = [digest.as_bytes().as_slice(), &[u8::MAX; 64]].concat();
        }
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

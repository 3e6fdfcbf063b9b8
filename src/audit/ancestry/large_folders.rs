//! Notes the files of large folders by what changed from one version to the next. So a folder costs little to note
//! again, and a file is as quick to look up after a thousand versions as after one.
//!
//! A folder's **place** is the path at which it was written.

use std::collections::BTreeSet;

use ledger_schema::{Artifact, Digest, ObjectRef};
use serde::{Deserialize, Serialize};

use super::{
    folders::FolderLister,
    keys::{self, ShortId, id_of, key, last_step_under, latest_first},
};
use crate::{base::error::Result, store::sorted::SortedMap};

/// What a step did to one file, by writing another version of its folder.
#[derive(Serialize, Deserialize)]
enum FileChange {
    Added,
    Removed { last_writer: u64 },
}

/// The latest version of a large folder at one place.
pub struct FolderVersion {
    step: u64,
    pub manifest: ObjectRef,
}

pub fn latest_version(map: &SortedMap, output: &Artifact) -> Result<Option<FolderVersion>> {
    let place = id_of(output.path.as_str());
    let Some(step) = last_writer_of_place(map, place, u64::MAX)? else { return Ok(None) };
    let manifest = map.read_json(&key(keys::LARGE_FOLDER_WRITTEN, &[&place, &latest_first(step)]))?;
    Ok(Some(FolderVersion { step, manifest: manifest.ok_or_else(|| map.garbled())? }))
}

/// Notes that `step` wrote the large folder `output`, of which `before` was the latest version until then.
pub fn add_version(
    map: &mut SortedMap,
    output: &Artifact,
    step: u64,
    before: Option<FolderVersion>,
    folders: &FolderLister,
) {
    let place = id_of(output.path.as_str());
    let step_part = latest_first(step);
    map.write_json(key(keys::LARGE_FOLDER_WRITTEN, &[&place, &step_part]), &output.object());

    let old_prefixes = match &before {
        Some(before) if before.manifest == output.object() => return,
        Some(before) => key_prefixes(&Artifact::new(output.path.clone(), before.manifest), folders),
        None => BTreeSet::new(),
    };
    let new_prefixes = key_prefixes(output, folders);
    for added in new_prefixes.difference(&old_prefixes) {
        map.write_json([added.as_slice(), &place, &step_part].concat(), &FileChange::Added);
    }
    if let Some(before) = before {
        let change = FileChange::Removed { last_writer: before.step };
        for removed in old_prefixes.difference(&new_prefixes) {
            map.write_json([removed.as_slice(), &place, &step_part].concat(), &change);
        }
    }
}

/// Returns how the keys begin that stand for the files of a folder.
fn key_prefixes(folder: &Artifact, folders: &FolderLister) -> BTreeSet<Vec<u8>> {
    let mut prefixes = BTreeSet::new();
    for (path, digest) in folders.files_in(folder).iter() {
        prefixes.insert(prefix_at(path, *digest));
        prefixes.insert(prefix_anywhere(*digest));
    }
    prefixes
}

fn prefix_at(path: &str, digest: Digest) -> Vec<u8> {
    key(keys::CHANGED_AT, &[digest.as_bytes(), &id_of(path)])
}

fn prefix_anywhere(digest: Digest) -> Vec<u8> {
    key(keys::CHANGED_ANYWHERE, &[digest.as_bytes()])
}

/// Returns the last step before the event `before` that wrote a large folder with this file at this path.
pub fn last_writer_at(map: &SortedMap, path: &str, digest: Digest, before: u64) -> Result<Option<u64>> {
    last_writer(map, &prefix_at(path, digest), before)
}

/// Does what [`last_writer_at`] does, for any path.
pub fn last_writer_anywhere(map: &SortedMap, digest: Digest, before: u64) -> Result<Option<u64>> {
    last_writer(map, &prefix_anywhere(digest), before)
}

fn last_writer(map: &SortedMap, prefix: &[u8], before: u64) -> Result<Option<u64>> {
    let mut last = None;
    let mut from = Vec::new();
    while let Some(place) = next_place(map, prefix, &from)? {
        let changes = [prefix, &place].concat();
        if let Some(step) = last_step_under(map, &changes, before)? {
            let writer = match map.read_json(&[changes.as_slice(), &latest_first(step)].concat())? {
                // The file has been in every version since.
                Some(FileChange::Added) => last_writer_of_place(map, place, before)?,
                Some(FileChange::Removed { last_writer }) => Some(last_writer),
                None => return Err(map.garbled()),
            };
            last = last.max(writer);
        }
        // No step is event 0, so this lies past all the changes at that place.
        from = [&place[..], &latest_first(0)].concat();
    }
    Ok(last)
}

/// Returns the place in the first key that goes on with at least `from` after `prefix`.
fn next_place(map: &SortedMap, prefix: &[u8], from: &[u8]) -> Result<Option<ShortId>> {
    let mut place = None;
    map.walk(prefix, from, |key, _| {
        place = key[prefix.len()..].first_chunk().copied();
        false
    })?;
    Ok(place)
}

fn last_writer_of_place(map: &SortedMap, place: ShortId, before: u64) -> Result<Option<u64>> {
    last_step_under(map, &key(keys::LARGE_FOLDER_WRITTEN, &[&place]), before)
}

//! The keys of the maps of this module. A **step** is one success of a stage, and is known by the index of its
//! `stage.finished`. A **placement** is a path together with a digest. The **work** of a step is the step that it
//! reuses, or else itself.
//!
//! The links between runs:
//!
//! | Key | Value |
//! |---|---|
//! | `f` digest, path, step | nothing: the step had that output, or that file in a small folder |
//! | `d` digest, step | nothing: the same, at any path |
//! | `w` place, step | the manifest of the large folder that the step wrote at that place |
//! | `p` digest, path, place, step | whether that step added this file to the large folder there, or removed it |
//! | `q` digest, place, step | the same, for these bytes at any path in the folder |
//! | `i` placement | the first step that had that folder as an input |
//! | `r` digest, path | the first step that read this file, by itself or in a folder |
//! | `m` digest, step | nothing: the step gave that image |
//! | `x` digest | nothing: it is that of an image, or of something installed |
//!
//! The lineage index of a ledger has these too:
//!
//! | Key | Value |
//! |---|---|
//! | `b` run, stage | where that running stage began |
//! | `e` step | its run, its stage and where it began |
//! | `o` path, step | nothing: the step had an output there |
//! | `s` key | the history of the stages |
//!
//! The catalogue of an archive:
//!
//! | Key | Value |
//! |---|---|
//! | `e` step | where it is in the archive, and its work |
//! | `n` stage, step | nothing: the step is of that stage |
//! | `k` run, stage | the latest step with that run and stage that is no reuse |
//! | `v` work, index of a replay | where that replay is in the archive |
//! | `l` step | nothing: the step installed something |
//!
//! A step at the end of a key has its bits inverted, so that the latest comes first.

use ledger_schema::{Artifact, Digest};

use crate::{base::error::Result, store::sorted::SortedMap};

pub const WRITTEN_AT: u8 = b'f';
pub const WRITTEN_ANYWHERE: u8 = b'd';
pub const CHANGED_AT: u8 = b'p';
pub const CHANGED_ANYWHERE: u8 = b'q';
pub const LARGE_FOLDER_WRITTEN: u8 = b'w';
pub const FIRST_INPUT: u8 = b'i';
pub const FIRST_READ: u8 = b'r';
pub const IMAGE: u8 = b'm';
pub const IMAGE_OR_INSTALL: u8 = b'x';

pub const BEGAN: u8 = b'b';
pub const STEP: u8 = b'e';
pub const OUTPUT_AT: u8 = b'o';

pub const OF_STAGE: u8 = b'n';
pub const WORK: u8 = b'k';
pub const REPLAY: u8 = b'v';
pub const INSTALLER: u8 = b'l';

/// A path, a name or a placement stands in a key as this much of a SHA-256.
pub type ShortId = [u8; 20];

pub fn key(sort: u8, parts: &[&[u8]]) -> Vec<u8> {
    [&[sort][..], &parts.concat()].concat()
}

pub fn latest_first(step: u64) -> [u8; 8] {
    (!step).to_be_bytes()
}

pub fn id_of(text: &str) -> ShortId {
    *Digest::of(text).as_bytes().first_chunk().expect("a digest is longer")
}

pub fn placement(artifact: &Artifact) -> ShortId {
    id_of(&format!("{} {}", artifact.digest, artifact.path))
}

/// Writes a key that has no value.
pub fn mark(map: &mut SortedMap, sort: u8, parts: &[&[u8]]) {
    map.write(key(sort, parts), Some(Vec::new()));
}

/// Returns the last step before the event `before`, among the keys that end in one after `prefix`.
pub fn last_step_under(map: &SortedMap, prefix: &[u8], before: u64) -> Result<Option<u64>> {
    let mut last = None;
    map.walk(prefix, &latest_first(before.saturating_sub(1)), |key, _| {
        last = key.last_chunk().map(|step| !u64::from_be_bytes(*step));
        false
    })?;
    Ok(last)
}

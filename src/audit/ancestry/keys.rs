//! The keys of the lineage index. A **step** is one success of a stage, and is known by the index of its
//! `stage.finished`. A **placement** is a path together with a digest.
//!
//! | Key | Value |
//! |---|---|
//! | `b` run, stage | where that running stage began |
//! | `e` step | its run, its stage and where it began |
//! | `w` placement, step | nothing: the step had that output |
//! | `o` path, step | nothing: the step had an output there |
//! | `p` digest, path, placement | nothing: that output is, or holds, this file |
//! | `i` placement | the first step that had that input |
//! | `r` digest, path | the first step that read this file, by itself or in a folder |
//! | `m` digest, step | nothing: the step gave that image |
//! | `x` digest | nothing: it is that of an image, or of something installed |
//! | `s` key | the history of the stages |
//!
//! A step in a key has its bits inverted, so that the latest comes first.

use ledger_schema::{Artifact, Digest, ObjectType, RunId, StageName, StagePath, manifest::Node};
use serde::{Deserialize, Serialize};

use crate::{base::error::Result, store::objects::Objects};

pub const BEGAN: u8 = b'b';
pub const STEP: u8 = b'e';
pub const WRITTEN: u8 = b'w';
pub const OUTPUT_AT: u8 = b'o';
pub const PART: u8 = b'p';
pub const FIRST_INPUT: u8 = b'i';
pub const FIRST_READ: u8 = b'r';
pub const IMAGE: u8 = b'm';
pub const IMAGE_OR_INSTALL: u8 = b'x';

/// A path or a placement stands in a key as this much of a SHA-256.
pub const ID_BYTES: usize = 20;

#[derive(Serialize, Deserialize)]
pub struct IndexedStep {
    pub run: RunId,
    pub stage: StageName,
    pub began: u64,
}

/// The earlier of two is the one that began first.
#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
pub struct FirstReader {
    pub began: u64,
    pub step: u64,
}

pub fn key(sort: u8, parts: &[&[u8]]) -> Vec<u8> {
    [&[sort][..], &parts.concat()].concat()
}

pub fn latest_first(step: u64) -> [u8; 8] {
    (!step).to_be_bytes()
}

pub fn id_of(text: &str) -> [u8; ID_BYTES] {
    *Digest::of(text).as_bytes().first_chunk().expect("a digest is longer")
}

pub fn placement(artifact: &Artifact) -> [u8; ID_BYTES] {
    id_of(&format!("{} {}", artifact.digest, artifact.path))
}

/// Returns the path and digest of each file in a folder, as a lineage spells them. A file has none.
pub fn files_in(artifact: &Artifact, objects: &Objects) -> Result<Vec<(String, Digest)>> {
    let mut files = Vec::new();
    if artifact.r#type != ObjectType::Tree {
        return Ok(files);
    }
    let folder =
        if artifact.path == StagePath::project() { String::new() } else { format!("{}/", artifact.path) };
    for (name, node) in objects.manifest(&artifact.object())? {
        if let Node::File { digest, .. } = node {
            files.push((format!("{folder}{name}"), digest));
        }
    }
    Ok(files)
}

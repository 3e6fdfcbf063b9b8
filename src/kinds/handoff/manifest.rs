//! `manifest.json`.
//!
//! Invariant: no path of a manifest that was read can lead out of the folder that it is received into, or into
//! a ledger or git's own files.

use std::collections::BTreeMap;

use ledger_schema::{Digest, ObjectRef, ObjectType, StagePath, canonical};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{
    base::{
        error::{Error, Result},
        os::files::OWN_PREFIX,
    },
    formats::layout,
};

pub const FORMAT: &str = "stagelog-handoff-v1";

/// The keys that no setting can have.
pub const OWN_KEYS: [&str; 8] = [
    "format",
    "code_archive",
    "code_files",
    "payload_files",
    "rebuild_maps",
    "rebuild_command",
    "signatures",
    "training_plan",
];

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub format: String,
    pub code_archive: Part,
    pub code_files: BTreeMap<String, Digest>,
    pub payload_files: Vec<Listed>,
    pub rebuild_maps: Vec<Listed>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rebuild_command: Option<Vec<String>>,
    pub signatures: BTreeMap<String, Digest>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub training_plan: Option<Part>,
    #[serde(flatten)]
    pub settings: Map<String, Value>,
}

/// A file beside the manifest.
#[derive(Serialize, Deserialize)]
pub struct Part {
    pub name: String,
    pub bytes: u64,
    pub sha256: Digest,
}

impl Part {
    pub fn of(name: &str, bytes: &[u8]) -> Self {
        let ObjectRef { digest, size, .. } = ObjectRef::of(ObjectType::File, bytes);
        Self { name: name.to_owned(), bytes: size, sha256: digest }
    }
}

/// A file of data.
#[derive(Serialize, Deserialize)]
pub struct Listed {
    pub path: String,
    pub bytes: u64,
    pub sha256: Digest,
}

impl Manifest {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let value: Value = serde_json::from_slice(bytes).map_err(Error::bad_input)?;
        if value["format"] != FORMAT {
            return Err(Error::unavailable(format!(
                "it has the format {}, and this build reads {FORMAT}",
                value["format"]
            ))
            .old_hint("upgrade stagelog"));
        }
        let manifest = Self::deserialize(value).map_err(Error::bad_input)?;
        manifest
            .paths()
            .chain(manifest.parts().map(|part| &part.name))
            .try_for_each(|path| check_path(path))?;
        if manifest.rebuild_command.as_ref().is_some_and(Vec::is_empty) {
            return Err(Error::bad_input("its rebuild command is empty"));
        }
        Ok(manifest)
    }

    /// Sorted keys, two spaces a level, and strings and numbers as RFC 8785 spells them.
    pub fn to_text(&self) -> String {
        layout::indented(&serde_json::to_value(self).expect("a manifest is JSON"), &canonical::to_string)
    }

    pub fn parts(&self) -> impl Iterator<Item = &Part> {
        [&self.code_archive].into_iter().chain(&self.training_plan)
    }

    /// Of the code, the payload and the files to rebuild.
    pub fn paths(&self) -> impl Iterator<Item = &String> {
        self.code_files
            .keys()
            .chain(self.payload_files.iter().chain(&self.rebuild_maps).map(|file| &file.path))
    }
}

pub fn check_path(path: &str) -> Result<()> {
    let is_below = path.parse().is_ok_and(|path: StagePath| StagePath::project().path_to(&path).is_some());
    if is_below && !path.split('/').any(|name| name == OWN_PREFIX || name.eq_ignore_ascii_case(".git")) {
        return Ok(());
    }
    Err(Error::bad_input(format!("{path:?} cannot be handed off")).old_hint(format!(
        "a path must lead down from the pipeline's folder, and not into .git or {OWN_PREFIX}"
    )))
}

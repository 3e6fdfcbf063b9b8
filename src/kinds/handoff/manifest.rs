//! Reads and writes a hand-off's `manifest.json`.
//!
//! Invariant: no path of a manifest that was read can lead out of the folder that it is received into, or into
//! a ledger or git's own files.

use std::collections::BTreeMap;

use ledger_schema::{Digest, ObjectRef, ObjectType, StagePath, canonical};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::HandoffManifestError;
use crate::{
    base::{error::Result, os::files::OWN_PREFIX},
    formats::layout,
};

pub const FORMAT: &str = "stagelog-handoff-v1";

/// The manifest's own keys. Settings stand beside them, so no setting can have one of these names.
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

/// All that a hand-off consists of. Its paths lead from the folder that it is received into.
#[derive(Serialize, Deserialize)]
pub struct HandoffManifest {
    pub format: String,
    pub code_archive: EnclosedFile,
    pub code_files: BTreeMap<String, Digest>,
    pub payload_files: Vec<ListedFile>,
    pub rebuild_maps: Vec<ListedFile>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rebuild_command: Option<Vec<String>>,
    pub signatures: BTreeMap<String, Digest>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub training_plan: Option<EnclosedFile>,
    #[serde(flatten)]
    pub settings: Map<String, Value>,
}

/// A file beside the manifest, in the hand-off's own folder.
#[derive(Serialize, Deserialize)]
#[serde(expecting = "struct Part")]
pub struct EnclosedFile {
    pub name: String,
    pub bytes: u64,
    pub sha256: Digest,
}

impl EnclosedFile {
    pub fn of(name: &str, bytes: &[u8]) -> Self {
        let ObjectRef { digest, size, .. } = ObjectRef::of(ObjectType::File, bytes);
        Self { name: name.to_owned(), bytes: size, sha256: digest }
    }
}

/// A file of data, which the manifest lists and the hand-off does not carry.
#[derive(Serialize, Deserialize)]
#[serde(expecting = "struct Listed")]
pub struct ListedFile {
    pub path: String,
    pub bytes: u64,
    pub sha256: Digest,
}

impl HandoffManifest {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let malformed = |source| HandoffManifestError::Malformed { source };
        // The format is checked first, because a later one may have other fields.
        let value: Value = serde_json::from_slice(bytes).map_err(malformed)?;
        if value["format"] != FORMAT {
            return Err(HandoffManifestError::UnknownFormat { found: value["format"].clone() }.into());
        }
        let manifest = Self::deserialize(value).map_err(malformed)?;
        for path in manifest.paths() {
            check_path(path)?;
        }
        for file in manifest.enclosed_files() {
            check_path(&file.name)?;
        }
        if manifest.rebuild_command.as_ref().is_some_and(Vec::is_empty) {
            return Err(HandoffManifestError::EmptyRebuildCommand.into());
        }
        Ok(manifest)
    }

    /// Returns the file's text. It has sorted keys, two spaces a level, and strings and numbers as RFC 8785 spells them.
    pub fn to_text(&self) -> String {
        let value = serde_json::to_value(self).expect("a manifest is JSON");
        layout::indented(&value, &canonical::to_string)
    }

    /// Returns the archive of the code, and the plan if there is one.
    pub fn enclosed_files(&self) -> impl Iterator<Item = &EnclosedFile> {
        [&self.code_archive].into_iter().chain(&self.training_plan)
    }

    /// Returns the paths of the code, the payload and the files to rebuild.
    pub fn paths(&self) -> impl Iterator<Item = &String> {
        let data_files = self.payload_files.iter().chain(&self.rebuild_maps);
        self.code_files.keys().chain(data_files.map(|file| &file.path))
    }
}

/// Refuses a path that does not lead down, or that leads into a ledger or git's own files.
pub fn check_path(path: &str) -> Result<()> {
    let leads_down = match path.parse::<StagePath>() {
        Ok(parsed) => StagePath::project().path_to(&parsed).is_some(),
        Err(_) => false,
    };
    let is_protected = path.split('/').any(|name| name == OWN_PREFIX || name.eq_ignore_ascii_case(".git"));
    if !leads_down || is_protected {
        return Err(HandoffManifestError::ForbiddenPath { path: path.to_owned() }.into());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_must_lead_down_and_not_into_git_or_a_ledger() {
        assert!(check_path("src/.gitignore").is_ok());
        for path in ["../train.py", "/train.py", "src/.GIT/config", &format!("{OWN_PREFIX}/journal")] {
            assert!(check_path(path).is_err(), "{path}");
        }
    }

    #[test]
    fn a_later_format_is_told_from_a_malformed_manifest() {
        let later = HandoffManifest::parse(br#"{"format":"stagelog-handoff-v2"}"#).err().unwrap();
        assert!(matches!(later.fact(), Some(HandoffManifestError::UnknownFormat { .. })));
        let partial = HandoffManifest::parse(br#"{"format":"stagelog-handoff-v1"}"#).err().unwrap();
        assert!(matches!(partial.fact(), Some(HandoffManifestError::Malformed { .. })));
    }
}

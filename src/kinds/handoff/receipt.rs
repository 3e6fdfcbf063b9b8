//! What the far side of a hand-off has found, and whether that passes.

use std::{collections::BTreeSet, path::Path};

use ledger_schema::body::{Evidence, Rebuild};

use super::{HandoffDifference, HandoffRefusal, manifest::HandoffManifest};

#[derive(Default)]
pub struct HandoffReceipt {
    pub missing: BTreeSet<String>,
    pub extra: BTreeSet<String>,
    pub changed: BTreeSet<String>,
    /// What became of the rebuild command, if the hand-off has one.
    pub rebuild: Option<Rebuild>,
    /// The logs and the costs of the rebuild command, if it was tried.
    pub evidence: Option<Evidence>,
}

impl HandoffReceipt {
    /// Says whether no file is missing or changed.
    pub fn is_whole(&self) -> bool {
        self.missing.is_empty() && self.changed.is_empty()
    }

    /// Says whether all is whole, with no extra file unless those are allowed.
    pub fn is_sound(&self, allow_extra: bool) -> bool {
        self.is_whole() && (allow_extra || self.extra.is_empty())
    }

    /// Returns why the hand-off in `folder` does not pass, or `None` if it does.
    pub fn refusal(
        &self,
        manifest: &HandoffManifest,
        folder: &Path,
        allow_extra: bool,
    ) -> Option<HandoffRefusal> {
        if self.rebuild == Some(Rebuild::Failed) {
            return Some(HandoffRefusal::RebuildFailed);
        }
        // A command that was not allowed is not needed if its files are already here.
        if self.is_sound(allow_extra) {
            return None;
        }
        if self.rebuild == Some(Rebuild::NotAllowed) {
            let argv = manifest.rebuild_command.clone().unwrap_or_default();
            return Some(HandoffRefusal::RebuildNotAllowed { argv });
        }
        Some(HandoffRefusal::FilesDiffer { difference: self.difference(manifest, folder, allow_extra) })
    }

    fn difference(&self, manifest: &HandoffManifest, folder: &Path, allow_extra: bool) -> HandoffDifference {
        let is_enclosed =
            |path: &String| manifest.enclosed_files().any(|file| folder.join(&file.name) == Path::new(path));
        let is_to_rebuild = |path: &String| manifest.rebuild_maps.iter().any(|file| file.path == *path);
        let is_code = |path: &String| manifest.code_files.contains_key(path);
        let lacks_only_rebuilt_files = self.missing_or_changed().all(is_to_rebuild);

        if self.missing_or_changed().any(is_enclosed) {
            HandoffDifference::OwnFolder { folder: folder.to_owned() }
        } else if lacks_only_rebuilt_files && !allow_extra && !self.extra.is_empty() {
            // The extra files have kept the rebuild command from running, so they come first.
            HandoffDifference::Extra
        } else if self.changed.iter().any(is_code) {
            HandoffDifference::Code
        } else if lacks_only_rebuilt_files {
            HandoffDifference::ToRebuild { has_command: self.rebuild.is_some() }
        } else {
            HandoffDifference::Payload
        }
    }

    fn missing_or_changed(&self) -> impl Iterator<Item = &String> {
        self.missing.iter().chain(&self.changed)
    }
}

#[cfg(test)]
mod tests {
    use ledger_schema::Digest;

    use super::*;

    fn manifest() -> HandoffManifest {
        let digest = Digest::of("");
        let manifest = serde_json::json!({
            "format": "stagelog-handoff-v1",
            "code_archive": { "name": "code.tar.gz", "bytes": 0, "sha256": digest },
            "code_files": { "train.py": digest },
            "payload_files": [{ "path": "data", "bytes": 0, "sha256": digest }],
            "rebuild_maps": [{ "path": "map", "bytes": 0, "sha256": digest }],
            "signatures": {},
        });
        serde_json::from_value(manifest).unwrap()
    }

    fn receipt(changed: &[&str], extra: &[&str]) -> HandoffReceipt {
        let set = |paths: &[&str]| paths.iter().map(|&path| path.to_owned()).collect();
        HandoffReceipt { changed: set(changed), extra: set(extra), ..HandoffReceipt::default() }
    }

    #[test]
    fn the_difference_to_mend_first_is_named() {
        let first = |changed, extra| receipt(changed, extra).difference(&manifest(), Path::new("h"), false);
        assert_eq!(
            first(&["train.py", "h/code.tar.gz"], &[]),
            HandoffDifference::OwnFolder { folder: "h".into() }
        );
        assert_eq!(first(&["train.py", "data"], &["stray"]), HandoffDifference::Code);
        assert_eq!(first(&["data", "map"], &["stray"]), HandoffDifference::Payload);
        assert_eq!(first(&["map"], &["stray"]), HandoffDifference::Extra);
        assert_eq!(first(&["map"], &[]), HandoffDifference::ToRebuild { has_command: false });
    }

    #[test]
    fn extra_files_may_be_allowed_but_a_failed_rebuild_never_passes() {
        let mut receipt = receipt(&[], &["stray"]);
        assert!(receipt.refusal(&manifest(), Path::new("h"), false).is_some());
        assert!(receipt.refusal(&manifest(), Path::new("h"), true).is_none());
        receipt.rebuild = Some(Rebuild::Failed);
        assert!(matches!(
            receipt.refusal(&manifest(), Path::new("h"), true),
            Some(HandoffRefusal::RebuildFailed)
        ));
    }
}

//! Finds out what a user means by a path or a digest.

use std::{collections::BTreeSet, path::Path};

use ledger_schema::{Digest, StagePath, body::EngineInstalled};
use stagelog_replay::lineage::{Lineage, Step};

use crate::{
    base::{error::Result, hashing, notice},
    store::objects::DigestPrefix,
    views::ViewError,
};

/// One version of a file, a folder, an image or an installed model.
pub struct LineageSubject {
    pub path: String,
    pub digest: Digest,
    /// Whether the ledger knows these bytes under this very path.
    pub is_recorded: bool,
}

/// Returns everything that a successful run read, wrote, ran in or installed, the oldest first.
fn all_recorded(lineage: &Lineage) -> impl Iterator<Item = LineageSubject> {
    lineage.steps().iter().flat_map(|step| recorded_by(step, lineage))
}

fn recorded_by(step: &Step, lineage: &Lineage) -> Vec<LineageSubject> {
    let run = &step.run;
    let mut recorded = Vec::new();
    let mut add = |path, digest| recorded.push(LineageSubject { path, digest, is_recorded: true });
    for artifact in run.started.inputs.iter().chain(&run.finished.outputs) {
        for (path, digest) in lineage.parts(artifact) {
            add(path, digest);
        }
    }
    for image in [run.started.image.clone(), run.image()].into_iter().flatten() {
        add(image.reference, image.id.0);
    }
    for (folder, install) in step.installs() {
        for (name, &digest) in &install.files {
            add(format!("{folder}/{name}"), digest);
        }
        add(folder, install.engine);
    }
    recorded
}

impl LineageSubject {
    /// Finds what the user means by `typed`. Taken as a path, that is recorded as `name` and lies at `place`.
    ///
    /// A file that is there counts as the version that it is, whatever has been recorded under its path since.
    pub fn find(lineage: &Lineage, typed: &str, name: &StagePath, place: &Path) -> Result<Self> {
        let versions =
            || all_recorded(lineage).filter(|known| known.path == name.as_str() || known.path == typed);
        let is_live_file = place.is_file();
        if is_live_file {
            let digest = hashing::hash_file(place)?.digest;
            if let Some(version) = versions().filter(|version| version.digest == digest).last() {
                return Ok(version);
            }
            if !is_of_empty_file(digest)
                && let Some(original) = all_recorded(lineage).filter(|known| known.digest == digest).last()
            {
                notice::note(format_args!("{typed} has the bytes that were recorded as {}", original.path));
                return Ok(Self { path: name.to_string(), digest, is_recorded: false });
            }
        }
        if let Some(latest) = versions().last() {
            if is_live_file {
                notice::warn(format_args!(
                    "{typed} has changed since it was recorded; this is about its last recorded version"
                ));
            }
            return Ok(latest);
        }
        if let Some(prefix) = DigestPrefix::parse(typed) {
            return Self::by_digest(lineage, &prefix);
        }
        let paths: BTreeSet<_> = all_recorded(lineage).map(|known| known.path).collect();
        let known = paths.into_iter().collect();
        Err(ViewError::NeverRecorded { typed: typed.to_owned(), path: name.clone(), known }.into())
    }

    /// Finds the one digest that starts with `prefix`, under the first path that it had.
    fn by_digest(lineage: &Lineage, prefix: &DigestPrefix) -> Result<Self> {
        let matching: Vec<_> = all_recorded(lineage).filter(|known| prefix.starts(&known.digest)).collect();
        let digest = prefix.choose(matching.iter().map(|known| known.digest).collect(), "the ledger")?;
        Ok(Self { path: matching[0].path.clone(), digest, is_recorded: true })
    }

    /// Returns the other digests that the subject's path has had.
    pub fn other_versions(&self, lineage: &Lineage) -> BTreeSet<Digest> {
        all_recorded(lineage)
            .filter(|known| known.path == self.path && known.digest != self.digest)
            .map(|known| known.digest)
            .collect()
    }

    /// Says whether a file is the subject. The same bytes under another name count, unless there are none.
    pub(super) fn matches(&self, path: &str, digest: Digest) -> bool {
        digest == self.digest && (path == self.path || !is_of_empty_file(digest))
    }

    /// Says whether the subject is the model that was installed in `folder`, or one of its files.
    pub(super) fn is_in_install(&self, folder: &str, install: &EngineInstalled) -> bool {
        if self.path == folder {
            return install.engine == self.digest;
        }
        let Some(name) = self.path.strip_prefix(&format!("{folder}/")) else { return false };
        install.files.get(name) == Some(&self.digest)
    }
}

/// Two empty files have the same digest without having anything to do with each other.
fn is_of_empty_file(digest: Digest) -> bool {
    digest == Digest::of("")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn subject(content: &str) -> LineageSubject {
        LineageSubject { path: "data.csv".into(), digest: Digest::of(content), is_recorded: true }
    }

    #[test]
    fn a_copy_is_the_subject_but_another_version_is_not() {
        assert!(subject("1").matches("copy.csv", Digest::of("1")));
        assert!(!subject("1").matches("data.csv", Digest::of("2")));
    }

    #[test]
    fn an_empty_file_is_only_itself() {
        assert!(subject("").matches("data.csv", Digest::of("")));
        assert!(!subject("").matches("__init__.py", Digest::of("")));
    }
}

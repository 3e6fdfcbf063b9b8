//! Finds out what a user means by a path or a digest.
//!
//! Invariant: a path means the version that is there. If the answer is about another, the user is told.

use std::{collections::BTreeSet, path::Path};

use ledger_schema::{Artifact, Digest, ObjectType, StagePath, body::EngineInstalled};
use stagelog_replay::lineage::{Lineage, Step};

use crate::{
    base::{error::Result, hashing, notice, os::files},
    store::objects::{DigestPrefix, Objects, Scanner, Selection},
    views::{
        ViewError,
        present::{Presence, PresentFiles},
    },
};

/// One version of a file, a folder, an image or an installed model.
pub struct LineageSubject {
    pub path: String,
    pub digest: Digest,
    /// Whether the ledger knows these bytes under this very path.
    pub is_recorded: bool,
    /// Whether this version was found at the path that the user named.
    pub is_there: bool,
    /// The step that wrote it, if the files around it tell which of several did.
    pub(super) writer: Option<usize>,
}

/// Returns everything that a successful run read, wrote, ran in or installed, the oldest first.
fn all_recorded(lineage: &Lineage) -> impl Iterator<Item = LineageSubject> {
    lineage.steps().iter().flat_map(|step| recorded_by(step, lineage))
}

fn recorded_by(step: &Step, lineage: &Lineage) -> Vec<LineageSubject> {
    let run = &step.run;
    let mut recorded = Vec::new();
    let mut add = |path, digest| recorded.push(LineageSubject::recorded(path, digest));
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

/// Looks for what a user means among the recorded runs and the files of their project.
pub struct SubjectSearch<'a> {
    pub lineage: &'a Lineage,
    pub objects: &'a Objects,
    pub present: &'a PresentFiles<'a>,
}

impl SubjectSearch<'_> {
    /// Finds what the user means by `typed`. Taken as a path, that is recorded as `name`.
    pub fn find(&self, typed: &str, name: &StagePath) -> Result<LineageSubject> {
        let place = self.present.workspace().locate(name);
        let is_occupied = files::occupied(&place);
        if is_occupied && let Some(mut subject) = self.version_there(typed, name, &place)? {
            subject.writer = self.writer_there(&subject)?;
            return Ok(subject);
        }

        let versions =
            all_recorded(self.lineage).filter(|known| known.path == name.as_str() || known.path == typed);
        if let Some(latest) = versions.last() {
            if self.is_image(&latest) {
                return Ok(latest);
            }
            let what = if is_occupied { "has changed since it was recorded" } else { "is not there" };
            notice::warn(format_args!("{typed} {what}; this is about its last recorded version"));
            return Ok(latest);
        }
        if let Some(folder) = self.folder_around(name)? {
            notice::note(format_args!(
                "{typed} was recorded as a part of {folder}; this is about that folder"
            ));
            return self.find(folder.as_str(), &folder);
        }
        if let Some(prefix) = DigestPrefix::parse(typed) {
            return LineageSubject::by_digest(self.lineage, &prefix);
        }
        let paths: BTreeSet<_> = all_recorded(self.lineage).map(|known| known.path).collect();
        let known = paths.into_iter().collect();
        Err(ViewError::NeverRecorded { typed: typed.to_owned(), path: name.clone(), known }.into())
    }

    /// Returns the recorded version that stands at `place`, under that path or as a copy of another.
    fn version_there(&self, typed: &str, name: &StagePath, place: &Path) -> Result<Option<LineageSubject>> {
        let there =
            |digest| LineageSubject { is_there: true, ..LineageSubject::recorded(name.to_string(), digest) };
        let digest = if place.is_file() {
            hashing::hash_file(place)?.digest
        } else if let Some(digest) = self.recorded_folder_there(name)? {
            return Ok(Some(there(digest)));
        } else if let Some(digest) = digest_of_unknown_folder(name, place) {
            digest
        } else {
            return Ok(None);
        };

        let mut original = None;
        for known in all_recorded(self.lineage).filter(|known| known.digest == digest) {
            if known.path == name.as_str() {
                return Ok(Some(there(digest)));
            }
            original = Some(known);
        }
        // A link in a recorded folder was made by the run that made that folder, whatever it leads to.
        let is_recorded_link = place.is_symlink() && self.folder_around(name)?.is_some();
        if is_of_empty_file(digest) || files::is_empty_folder(place) || is_recorded_link {
            return Ok(None);
        }
        let Some(original) = original else { return Ok(None) };
        notice::note(format_args!("{typed} has the bytes that were recorded as {}", original.path));
        Ok(Some(LineageSubject { is_recorded: false, ..there(digest) }))
    }

    /// Returns the digest of the folder or the installed model that was recorded at `name`, and is there.
    fn recorded_folder_there(&self, name: &StagePath) -> Result<Option<Digest>> {
        let steps = || self.lineage.steps().iter().rev();
        let outputs =
            steps().flat_map(|step| step.run.finished.outputs.iter().map(move |output| (step, output)));
        let inputs = steps().flat_map(|step| step.run.started.inputs.iter().map(move |input| (step, input)));
        // A reader may leave out other files than the writer did. The writer's version is the one with a past.
        for (step, artifact) in outputs.chain(inputs) {
            if artifact.path == *name && self.present.presence(&step.run, artifact)? == Presence::Same {
                return Ok(Some(artifact.digest));
            }
        }
        for step in steps() {
            let Some((_, install)) = step.installs().find(|(folder, _)| folder == name.as_str()) else {
                continue;
            };
            let products = self.present.products(step)?;
            if products.changed.is_empty() && products.absent.is_empty() {
                return Ok(Some(install.engine));
            }
        }
        Ok(None)
    }

    /// Chooses among the runs of a stage that wrote the same bytes to the subject's path. A file may be the same in
    /// two versions of its folder, and then belongs to the run whose other files are there too.
    fn writer_there(&self, subject: &LineageSubject) -> Result<Option<usize>> {
        let steps = self.lineage.steps();
        let writers = self.lineage.writers_at(&subject.path, subject.digest);
        let [.., _, latest] = writers[..] else { return Ok(None) };

        let mut with_same_output = None;
        for writer in writers.iter().rev() {
            let step = &steps[writer.step];
            let output = &step.run.finished.outputs[writer.output];
            if step.run.name != steps[latest.step].run.name || !self.is_exactly_there(step, output)? {
                continue;
            }
            if self.present.products(step)?.changed.is_empty() {
                return Ok(Some(writer.step));
            }
            with_same_output.get_or_insert(writer.step);
        }
        Ok(with_same_output)
    }

    fn is_exactly_there(&self, step: &Step, output: &Artifact) -> Result<bool> {
        Ok(self.present.presence(&step.run, output)? == Presence::Same
            && !self.present.links_elsewhere(output))
    }

    /// Returns the recorded folder that lists `name`. Its links and subfolders have no digests of their own.
    fn folder_around(&self, name: &StagePath) -> Result<Option<StagePath>> {
        let mut seen = BTreeSet::new();
        for step in self.lineage.steps().iter().rev() {
            for artifact in step.run.finished.outputs.iter().chain(&step.run.started.inputs) {
                let Some(inner) = artifact.path.path_to(name) else { continue };
                if artifact.r#type != ObjectType::Tree
                    || !seen.insert(artifact.digest)
                    || !self.objects.is_present(&artifact.object())?
                {
                    continue;
                }
                if self.objects.manifest(&artifact.object())?.contains_key(&inner.as_bytes().into()) {
                    return Ok(Some(artifact.path.clone()));
                }
            }
        }
        Ok(None)
    }

    fn is_image(&self, subject: &LineageSubject) -> bool {
        let images =
            self.lineage.steps().iter().flat_map(|step| [step.run.started.image.clone(), step.run.image()]);
        images.flatten().any(|image| image.id.0 == subject.digest)
    }
}

/// Hashes a folder that may be a copy of a recorded one. One that cannot be hashed is no such copy.
fn digest_of_unknown_folder(name: &StagePath, place: &Path) -> Option<Digest> {
    let scan = Scanner::new(&Selection::default()).scan(name, place).ok()??;
    Some(scan.artifact.digest)
}

impl LineageSubject {
    fn recorded(path: String, digest: Digest) -> Self {
        Self { path, digest, is_recorded: true, is_there: false, writer: None }
    }

    /// Finds the one digest that starts with `prefix`, under the first path that it had.
    fn by_digest(lineage: &Lineage, prefix: &DigestPrefix) -> Result<Self> {
        let matching: Vec<_> = all_recorded(lineage).filter(|known| prefix.starts(&known.digest)).collect();
        let digest = prefix.choose(matching.iter().map(|known| known.digest).collect(), "the ledger")?;
        Ok(Self::recorded(matching[0].path.clone(), digest))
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
        LineageSubject::recorded("data.csv".into(), Digest::of(content))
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

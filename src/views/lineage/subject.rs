//! Finds out what a user means by a path or a digest.
//!
//! Invariant: a path means the version that is there. If the answer is about another, the user is told.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use ledger_schema::{Artifact, Digest, ObjectType, StagePath, body::EngineInstalled};
use stagelog_replay::{history::Success, lineage::Step};

use crate::{
    audit::ancestry::RunArchive,
    base::{error::Result, hashing, notice, os::files},
    store::objects::{DigestPrefix, Scanner, Selection},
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
    /// The index of the step that wrote it, if the files around it tell which of several did.
    pub(super) writer: Option<u64>,
}

/// Shows `visit` everything that a successful run read, wrote, ran in or installed, the oldest first.
fn for_each_recorded(runs: &RunArchive, mut visit: impl FnMut(LineageSubject)) -> Result<()> {
    for step in runs.steps() {
        for_each_recorded_by(&step?, runs, &mut visit);
    }
    Ok(())
}

fn for_each_recorded_by(step: &Step, runs: &RunArchive, mut visit: impl FnMut(LineageSubject)) {
    let run = &step.run;
    let mut add = |path, digest| visit(LineageSubject::recorded(path, digest));
    for artifact in run.started.inputs.iter().chain(&run.finished.outputs) {
        for (path, digest) in runs.parts(artifact) {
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
}

/// Looks for what a user means among the recorded runs and the files of their project.
pub struct SubjectSearch<'a> {
    pub runs: &'a RunArchive,
    pub present: &'a PresentFiles<'a>,
}

impl SubjectSearch<'_> {
    /// Finds what the user means by `typed`. Taken as a path, that is recorded as `name`.
    pub fn find(&self, typed: &str, name: &StagePath) -> Result<LineageSubject> {
        let place = self.present.workspace().locate(name);
        let is_occupied = files::occupied(&place);
        if is_occupied && let Some(mut subject) = self.version_there(typed, name, &place)? {
            subject.writer = self.writer_there(name, subject.digest)?;
            return Ok(subject);
        }

        let mut latest = None;
        for_each_recorded(self.runs, |known| {
            if known.path == name.as_str() || known.path == typed {
                latest = Some(known);
            }
        })?;
        if let Some(latest) = latest {
            if self.is_image(&latest)? {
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
            return LineageSubject::by_digest(self.runs, &prefix);
        }
        let mut paths = BTreeSet::new();
        for_each_recorded(self.runs, |known| {
            paths.insert(known.path);
        })?;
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

        let mut is_recorded_there = false;
        let mut original = None;
        for_each_recorded(self.runs, |known| {
            if known.digest == digest {
                is_recorded_there |= known.path == name.as_str();
                original = Some(known);
            }
        })?;
        if is_recorded_there {
            return Ok(Some(there(digest)));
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
        // A reader may leave out other files than the writer did. The writer's version is the one with a past.
        if let Some(digest) = self.latest_there(name, |run| &run.finished.outputs)? {
            return Ok(Some(digest));
        }
        if let Some(digest) = self.latest_there(name, |run| &run.started.inputs)? {
            return Ok(Some(digest));
        }
        for step in self.runs.steps().rev() {
            let step = step?;
            let Some((_, install)) = step.installs().find(|(folder, _)| folder == name.as_str()) else {
                continue;
            };
            let products = self.present.products(&step)?;
            if products.changed.is_empty() && products.absent.is_empty() {
                return Ok(Some(install.engine));
            }
        }
        Ok(None)
    }

    /// Returns the digest of the latest artifact that was recorded at `name` and is there, among the `artifacts` of
    /// each run.
    fn latest_there(
        &self,
        name: &StagePath,
        artifacts: fn(&Success) -> &[Artifact],
    ) -> Result<Option<Digest>> {
        for step in self.runs.steps().rev() {
            let run = step?.run;
            for artifact in artifacts(&run) {
                if artifact.path == *name && self.present.presence(&run, artifact)? == Presence::Same {
                    return Ok(Some(artifact.digest));
                }
            }
        }
        Ok(None)
    }

    /// Chooses among the runs of a stage that wrote the bytes with this digest to `name`. A file may be the same in
    /// two versions of its folder, and then belongs to the run whose other files are there too.
    fn writer_there(&self, name: &StagePath, digest: Digest) -> Result<Option<u64>> {
        let links = self.runs.links()?;
        let writer_before = |before| links.last_writer_at(name.as_str(), digest, before);
        let Some(latest) = writer_before(u64::MAX)? else { return Ok(None) };
        if writer_before(latest)?.is_none() {
            return Ok(None);
        }
        let stage = self.runs.step(latest)?.run.name;

        let mut with_same_output = None;
        let mut before = u64::MAX;
        while let Some(writer) = writer_before(before)? {
            before = writer;
            let step = self.runs.step(writer)?;
            let outputs = &step.run.finished.outputs;
            let Some(output) = outputs.iter().find(|output| output.path.contains(name)) else { continue };
            if step.run.name != stage || !self.is_exactly_there(&step, output)? {
                continue;
            }
            if self.present.products(&step)?.changed.is_empty() {
                return Ok(Some(writer));
            }
            with_same_output.get_or_insert(writer);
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
        let objects = self.runs.objects();
        for step in self.runs.steps().rev() {
            let run = step?.run;
            for artifact in run.finished.outputs.iter().chain(&run.started.inputs) {
                let Some(inner) = artifact.path.path_to(name) else { continue };
                if artifact.r#type != ObjectType::Tree
                    || !seen.insert(artifact.digest)
                    || !objects.is_present(&artifact.object())?
                {
                    continue;
                }
                if objects.manifest(&artifact.object())?.contains_key(&inner.as_bytes().into()) {
                    return Ok(Some(artifact.path.clone()));
                }
            }
        }
        Ok(None)
    }

    fn is_image(&self, subject: &LineageSubject) -> Result<bool> {
        if !self.runs.links()?.is_of_image_or_install(subject.digest)? {
            return Ok(false);
        }
        for step in self.runs.steps() {
            if subject.is_image_of(&step?) {
                return Ok(true);
            }
        }
        Ok(false)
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
    fn by_digest(runs: &RunArchive, prefix: &DigestPrefix) -> Result<Self> {
        let mut first_paths = BTreeMap::new();
        for_each_recorded(runs, |known| {
            if prefix.starts(&known.digest) {
                first_paths.entry(known.digest).or_insert(known.path);
            }
        })?;
        let digest = prefix.choose(first_paths.keys().copied().collect(), "the ledger")?;
        Ok(Self::recorded(first_paths[&digest].clone(), digest))
    }

    /// Returns the other digests that the subject's path has had.
    pub fn other_versions(&self, runs: &RunArchive) -> Result<BTreeSet<Digest>> {
        let mut digests = BTreeSet::new();
        for_each_recorded(runs, |known| {
            if known.path == self.path && known.digest != self.digest {
                digests.insert(known.digest);
            }
        })?;
        Ok(digests)
    }

    /// Says whether the subject is the image that a step ran in, resolved or built.
    pub(super) fn is_image_of(&self, step: &Step) -> bool {
        let images = [step.run.started.image.clone(), step.run.image()];
        images.into_iter().flatten().any(|image| image.id.0 == self.digest)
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

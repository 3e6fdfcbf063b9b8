//! Keeps what lay at a stage's outputs out of the way while the stage runs.
//!
//! Invariant: nothing is deleted but what has another copy, in the store or in the stage's new outputs. And nothing
//! is deleted before those new outputs are recorded.

use std::{
    fs,
    path::{Path, PathBuf},
};

use ledger_schema::{
    Artifact, ObjectRef, StagePath,
    manifest::{Manifest, Node},
};
use stagelog_replay::history::Success;

use super::plan::{MovedPart, OutputPlan};
use crate::{
    base::{
        error::Result,
        notice,
        os::files::{self, FolderListing, os_path},
        text,
    },
    stage::{Execution, Outputs, StageOutputError},
    store::{
        objects::{Scan, is_in_python_cache},
        shelf::Shelf,
    },
};

/// What was moved away. When this is dropped, it returns to the places that the stage has not written.
pub struct Displaced {
    shelf: Shelf,
    outputs: Vec<DisplacedOutput>,
}

struct DisplacedOutput {
    /// The output's path, for the user.
    name: StagePath,
    /// Where it belongs.
    place: PathBuf,
    /// Where it is meanwhile.
    kept_at: PathBuf,
    /// This is set if the folder at `place` has stayed.
    entries: Option<MovedEntries>,
    /// The user's link that led to `place`, if there was one.
    link: Option<PathBuf>,
    /// The digest of all that stood at `place`, if that could be hashed.
    whole: Option<ObjectRef>,
    copies: OtherCopies,
}

struct MovedEntries {
    /// Their paths from the folder.
    parts: Vec<PathBuf>,
    /// What was left in the folder.
    left: FolderListing,
}

/// Where else the bytes are that were moved.
enum OtherCopies {
    /// The store has them all.
    All,
    /// It is the last run's output, which was recorded without a copy. The new output may have the same bytes.
    OnlyIfRepeated(ObjectRef),
    /// It is the last run's output with more in it. The store has these files of it.
    OfFiles(Vec<PathBuf>),
    None,
}

impl Displaced {
    pub fn onto(shelf: Shelf) -> Self {
        Self { shelf, outputs: Vec::new() }
    }

    /// Moves each output of a built-in stage that is exactly what its last run wrote. Such a stage reads nothing
    /// that lies at its output, and sets anything else aside when it replaces it.
    pub fn take_last_outputs(&mut self, execution: &Execution<'_>, last_run: Option<&Success>) -> Result<()> {
        let job = execution.job;
        let Some(last_run) = last_run else { return Ok(()) };
        // A stage with a candidate decides itself whether to keep the one that is there.
        if job.declaration().outputs == Outputs::Candidate {
            return Ok(());
        }
        for recorded in &last_run.finished.outputs {
            let place = execution.workspace.locate(&recorded.path);
            let is_still_declared = job.spec.outputs.iter().any(|output| output.path == recorded.path);
            // A link says where the user wants the output, so it stays.
            if !is_still_declared || place.is_symlink() {
                continue;
            }
            let present = Scan::of_everything(&recorded.path, &place)?;
            if present.is_some_and(|present| present.artifact.is_same_as(recorded)) {
                let copies = copies_of_recorded(recorded, execution);
                let kept_at = self.shelf.take(&place)?;
                let name = recorded.path.clone();
                self.outputs.push(DisplacedOutput {
                    name,
                    place,
                    kept_at,
                    entries: None,
                    link: None,
                    whole: None,
                    copies,
                });
            }
        }
        Ok(())
    }

    /// Moves what the plan says, and tells the user if that may be theirs.
    pub fn carry_out(
        &mut self,
        plan: &OutputPlan<'_>,
        execution: &Execution<'_>,
        last_run: Option<&Success>,
    ) -> Result<()> {
        let place = &plan.place;
        let parts = match &plan.moved {
            MovedPart::Nothing => return Ok(()),
            MovedPart::Entries(parts) if parts.is_empty() => return Ok(()),
            MovedPart::Entries(parts) => Some(parts),
            MovedPart::Whole => None,
        };
        let recorded =
            last_run.and_then(|run| run.finished.outputs.iter().find(|output| output.path == *plan.path));
        // The stage's excludes do not apply, since an excluded file is in no store.
        let present =
            if place.is_symlink() { None } else { Scan::of_everything(plan.path, place).ok().flatten() };
        let whole = present.as_ref().map(|present| present.artifact.object());
        let copies = other_copies(place, present, recorded, execution);

        let (kept_at, entries) = match parts {
            Some(parts) => (
                self.shelf.take_parts(place, parts)?,
                Some(MovedEntries { parts: parts.clone(), left: FolderListing::of(place) }),
            ),
            None => (self.shelf.take(place)?, None),
        };
        let name = plan.path.clone();
        let kept = execution.workspace.spell(&kept_at);
        match (&copies, parts) {
            (OtherCopies::All | OtherCopies::OnlyIfRepeated(_), _) => {}
            (OtherCopies::None, Some(parts)) => {
                let parts: Vec<_> = parts.iter().map(|part| part.display()).collect();
                let parts = text::some_of(&parts, 3);
                notice::note(format_args!("what stood in {name} is now in {kept}: {parts}"));
            }
            _ => notice::note(format_args!("what stood at {name} is now at {kept}")),
        }
        let is_behind_link = files::real_place(&plan.declared_place) != *place;
        let link = is_behind_link.then(|| plan.declared_place.clone());
        self.outputs.push(DisplacedOutput {
            name,
            place: place.clone(),
            kept_at,
            entries,
            link,
            whole,
            copies,
        });
        Ok(())
    }

    /// Returns what the command names and did not find, because it was set aside and is not the last run's output.
    pub fn users_files_named_by(&self, execution: &Execution<'_>) -> Vec<String> {
        let Some(command) = execution.job.declaration().command else { return Vec::new() };
        let mut named = Vec::new();
        for word in command.words() {
            let Ok(path) = execution.job.spec.folder.join(&word) else { continue };
            let place = files::real_place(&execution.workspace.locate(&path));
            let was_set_aside = |output: &DisplacedOutput| {
                let Ok(inside) = place.strip_prefix(&output.place) else { return false };
                let kept: PathBuf = output.kept_at.join(inside).components().collect();
                matches!(output.copies, OtherCopies::None) && kept.is_file()
            };
            if !files::occupied(&place) && self.outputs.iter().any(was_set_aside) {
                named.push(path.to_string());
            }
        }
        named
    }

    /// Fails if a folder was emptied of files that were not the last run's, and the command has put nothing there.
    /// That is far more likely a mistake in the output's name than an empty result.
    pub fn check_refilled(&self) -> Result<()> {
        for output in &self.outputs {
            if let Some(MovedEntries { left, .. }) = &output.entries
                && matches!(output.copies, OtherCopies::None)
                && FolderListing::of(&output.place) == *left
            {
                return Err(StageOutputError::Unwritten { path: output.name.clone() }.into());
            }
        }
        Ok(())
    }

    /// Deletes what has another copy, in the store or among the `new_outputs`. The rest stays on the shelf.
    pub fn discard_spares(mut self, new_outputs: &[Scan]) {
        for output in self.outputs.drain(..) {
            // The command has replaced the link instead of writing through it, so its target was never an output.
            let was_bypassed =
                output.link.as_ref().is_some_and(|link| files::behind_link(link) != output.place);
            if was_bypassed {
                if output.put_back() {
                    self.shelf.forget(&output.kept_at);
                }
                continue;
            }
            let is_repeated = |old: &ObjectRef| new_outputs.iter().any(|new| new.artifact.object() == *old);
            match &output.copies {
                OtherCopies::All => self.shelf.discard(&output.kept_at),
                OtherCopies::OnlyIfRepeated(old) if is_repeated(old) => self.shelf.discard(&output.kept_at),
                OtherCopies::OnlyIfRepeated(_) => notice::note(format_args!(
                    "the earlier {}, of which the store has no copy, is at {}",
                    output.name,
                    output.kept_at.display()
                )),
                // A fresh clone has the outputs that were committed, and a ledger that knows nothing of them.
                OtherCopies::None if output.whole.as_ref().is_some_and(is_repeated) => {
                    self.shelf.discard(&output.kept_at);
                    notice::note(format_args!(
                        "the new {} has the same bytes, so the old one is removed",
                        output.name
                    ));
                }
                OtherCopies::OfFiles(stored) => {
                    for file in stored {
                        files::remove(&output.kept_at.join(file));
                    }
                }
                OtherCopies::None => {}
            }
        }
    }
}

/// Finds out where else the bytes at `place` are. `present` is their scan, and `recorded` is what the last run wrote
/// there.
fn other_copies(
    place: &Path,
    present: Option<Scan>,
    recorded: Option<&Artifact>,
    execution: &Execution<'_>,
) -> OtherCopies {
    if let Some(text) = files::link_text(place) {
        let is_recorded = recorded.is_some_and(|recorded| recorded.link.as_ref() == Some(&text));
        return if is_recorded { OtherCopies::All } else { OtherCopies::None };
    }
    // What cannot be hashed has no copy.
    let Some(present) = present else { return OtherCopies::None };
    let objects = execution.objects;
    if holds_nothing(&present) || objects.has_sound_copy(&present.artifact.object()) {
        return OtherCopies::All;
    }
    let Some(recorded) = recorded else { return OtherCopies::None };
    if Scan::changes_besides_caches(recorded, Some(&present), objects).is_empty() {
        return copies_of_recorded(recorded, execution);
    }

    // Part of a checkpoint is of no use, so single files go only if they make up all of the recorded folder.
    if let Some(present) = &present.manifest
        && let Ok(Scan { manifest: Some(stored), .. }) = objects.describe(recorded)
        && stored.iter().all(|(name, node)| present.get(name) == Some(node))
        && objects.has_sound_copy(&recorded.object())
    {
        return OtherCopies::OfFiles(files_of(&stored));
    }
    OtherCopies::None
}

fn copies_of_recorded(recorded: &Artifact, execution: &Execution<'_>) -> OtherCopies {
    let object = recorded.object();
    if execution.objects.has_sound_copy(&object) {
        OtherCopies::All
    } else {
        OtherCopies::OnlyIfRepeated(object)
    }
}

/// Says whether a scan found only an empty file, or only folders and Python's caches.
fn holds_nothing(scan: &Scan) -> bool {
    match &scan.manifest {
        Some(manifest) => {
            manifest.iter().all(|(name, node)| *node == Node::Folder || is_in_python_cache(os_path(name)))
        }
        None => scan.artifact.size == 0,
    }
}

fn files_of(manifest: &Manifest) -> Vec<PathBuf> {
    let files = manifest.iter().filter(|(_, node)| **node != Node::Folder);
    files.map(|(name, _)| os_path(name).to_owned()).collect()
}

impl Drop for Displaced {
    fn drop(&mut self) {
        for output in &self.outputs {
            output.settle_after_failure(&self.shelf);
        }
    }
}

impl DisplacedOutput {
    fn settle_after_failure(&self, shelf: &Shelf) {
        let has_returned = self.put_back();
        match (&self.copies, has_returned) {
            (OtherCopies::All | OtherCopies::OnlyIfRepeated(_), true) => shelf.forget(&self.kept_at),
            (OtherCopies::OfFiles(_) | OtherCopies::None, true) => {
                shelf.forget(&self.kept_at);
                notice::note(format_args!("{} is back as it was", self.name));
            }
            // `stagelog restore` can bring it back from the store.
            (OtherCopies::All, false) => shelf.discard(&self.kept_at),
            (OtherCopies::OnlyIfRepeated(_), false) => {
                notice::note(format_args!("the last good {} is at {}", self.name, self.kept_at.display()));
            }
            // The user was told where it is.
            (OtherCopies::OfFiles(_) | OtherCopies::None, false) => {}
        }
    }

    /// Moves it all back, and says whether that was possible. What the failed run wrote is never overwritten or
    /// mixed with older files, since it may be a checkpoint.
    fn put_back(&self) -> bool {
        let Some(MovedEntries { parts, left }) = &self.entries else {
            // An empty folder that the run has made is no obstacle. `remove_dir` removes nothing else.
            let _ = fs::remove_dir(&self.place);
            return !files::occupied(&self.place) && files::move_to(&self.kept_at, &self.place).is_ok();
        };
        if !self.place.is_dir() || !FolderListing::of(&self.place).has_only_names_of(left) {
            return false;
        }
        for part in parts {
            if files::move_to(&self.kept_at.join(part), &self.place.join(part)).is_err() {
                return false;
            }
        }
        remove_empty_folders(&self.kept_at);
        true
    }
}

fn remove_empty_folders(top: &Path) {
    for entry in walkdir::WalkDir::new(top).contents_first(true).into_iter().flatten() {
        // This fails for anything but an empty folder.
        let _ = fs::remove_dir(entry.path());
    }
}

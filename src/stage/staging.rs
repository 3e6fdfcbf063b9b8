//! Gives a stage places to write its outputs, and moves them into the project once they are complete.
//!
//! Invariant: a built-in stage never destroys the only copy of something that stands at its output. That is
//! set aside instead.

use std::{
    fs, mem,
    path::{Path, PathBuf},
};

use ledger_schema::{ObjectRef, StagePath};
use tempfile::TempDir;

use super::{Context, StageOutputError};
use crate::{
    base::{
        error::{Doing as _, Result},
        notice,
        os::{self, files},
    },
    host::docker,
    store::objects::Scan,
};

/// An output that is being written in a temporary folder, from which one rename can put it in its place.
pub(super) struct StagedOutput<'a> {
    path: &'a StagePath,
    /// The folder that holds the new output. It is deleted, with all in it, when this value is dropped.
    folder: TempDir,
}

impl Drop for StagedOutput<'_> {
    /// A temporary folder would not remove the read-only folders in it by itself.
    fn drop(&mut self) {
        files::remove(self.folder.path());
    }
}

impl StagedOutput<'_> {
    fn new_output(&self) -> PathBuf {
        self.folder.path().join("output")
    }

    fn replaced_output(&self) -> PathBuf {
        self.folder.path().join("old")
    }
}

impl<'a> Context<'a> {
    /// Returns the recorded path of the stage's one output, and the place at which to make it, as a file or a
    /// folder. It moves to its own place only if the stage succeeds or calls [`Self::publish`], so that a
    /// failure leaves nothing partial. Call this once.
    pub fn output(&mut self) -> Result<(&'a StagePath, PathBuf)> {
        let [output] = self.spec().outputs.as_slice() else {
            return Err(StageOutputError::NotExactlyOne.into());
        };
        Ok((&output.path, self.stage_output(&output.path)?))
    }

    /// Returns the place at which to make the output `path`, as [`Self::output`] does, for a stage that has
    /// several. Call this once for each of the spec's outputs.
    pub fn stage_output(&mut self, path: &'a StagePath) -> Result<PathBuf> {
        let folder = files::staging_for(&self.destination(path), Some(self.scratch()?))?;
        let staged = StagedOutput { path, folder };
        let place = staged.new_output();
        self.staged.push(staged);
        Ok(place)
    }

    /// Returns where an output ends up. If the user has put a link there, the output goes to the link's target.
    pub(super) fn destination(&self, path: &StagePath) -> PathBuf {
        let place = self.locate(path);
        // In a replay a link could lead to a live file, and a kind that makes links replaces its own.
        let follows_link = self.execution.is_recorded() && !self.execution.job.declaration().makes_links;
        if follows_link && let Ok(target) = place.read_link() {
            // The target need not exist yet.
            return place.canonicalize().unwrap_or_else(|_| files::parent(&place).join(target));
        }
        place
    }

    /// Moves the outputs that were written so far to their places. The executor does this when the stage
    /// succeeds, so a kind calls it only to have them there sooner, or although it is about to fail.
    pub fn publish(&mut self) -> Result<()> {
        for staged in mem::take(&mut self.staged) {
            let new = staged.new_output();
            let place = self.destination(staged.path);
            self.apply_umask(&new)?;
            self.vacate(&place, &staged)?;
            files::move_to(&new, &place).doing("write", &place)?;
        }
        Ok(())
    }

    /// Gives a new output the modes that the stage's umask asks for.
    fn apply_umask(&self, new: &Path) -> Result<()> {
        let job = self.execution.job;
        if job.declaration().command.is_some() {
            // A command's output is staged only if a container wrote it, under the container's umask.
            files::rebase_modes(new, docker::UMASK, job.umask.unwrap_or_else(os::umask))?;
        } else if let Some(umask) = job.umask {
            files::set_modes(new, umask)?;
        }
        Ok(())
    }

    /// Makes room at `place` for a staged output.
    fn vacate(&self, place: &Path, staged: &StagedOutput<'_>) -> Result<()> {
        // Removing a link loses no data: what it leads to stays.
        if place.is_symlink() {
            return fs::remove_file(place).doing("remove", place);
        }
        if !files::occupied(place) {
            return Ok(());
        }
        // A file that a command was allowed to start from is replaced, as it would be on the host.
        let is_command = self.execution.job.declaration().command.is_some();
        if is_command && place.is_file() && !staged.new_output().is_dir() {
            return Ok(());
        }
        if self.is_expendable(place, staged)? {
            // It is deleted with the staging folder. Deleting it here could leave half a folder at `place`.
            files::move_to(place, &staged.replaced_output()).doing("move", place)
        } else {
            // Anything else may be the user's only copy.
            self.set_aside(place)
        }
    }

    /// Says whether all that is at `place` is also in the store, or in the new output.
    fn is_expendable(&self, place: &Path, staged: &StagedOutput<'_>) -> Result<bool> {
        let old = hash_whole(staged.path, place)?;
        if files::is_empty_folder(place) {
            return Ok(true);
        }
        if old.is_some_and(|old| self.execution.objects.has_sound_copy(&old)) {
            return Ok(true);
        }
        Ok(old.is_some() && old == hash_whole(staged.path, &staged.new_output())?)
    }

    /// Moves a file or folder of the user's to the ledger's `aside` folder, and tells the user where it went.
    pub fn set_aside(&self, place: &Path) -> Result<()> {
        self.execution.workspace.shelf().take_and_warn(place)
    }

    /// Copies a file that is about to be replaced to the ledger's `aside` folder, and tells the user where. The
    /// file itself stays, so a program that reads it never finds it missing.
    pub fn keep_copy(&self, file: &Path) -> Result<()> {
        let scratch = self.scratch()?;
        let copy = scratch.path().join("copy");
        fs::copy(file, &copy).doing("copy", file)?;
        let kept = self.execution.workspace.shelf().take_copy(&copy, file)?;
        notice::warn(format_args!("what stood at {} is now at {}", file.display(), kept.display()));
        Ok(())
    }
}

/// Hashes all that is at `place`. The stage's `exclude` does not apply, since an excluded file is in no store.
fn hash_whole(path: &StagePath, place: &Path) -> Result<Option<ObjectRef>> {
    let scan = Scan::of_everything(path, place)?;
    Ok(scan.map(|scan| scan.artifact.object()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        host::runners::{Echo, Launch},
        stage::{
            Execution, Purpose, RunOptions, RunSetup,
            testing::{TestProject, job, spec, success},
        },
        store::objects::Secrets,
    };

    /// Stages the text `new` as the output `out`, and then lets `finish` act on the context.
    fn with_staged_output(project: &TestProject, finish: impl FnOnce(&mut Context<'_>)) {
        let job = job(spec(&[], &["out"]));
        let run = success(job.spec.clone(), Vec::new(), &[]);
        let setup = RunSetup {
            purpose: Purpose::Replay(&run, &project.objects),
            run_options: &RunOptions::default(),
            image: None,
            trusted_project: None,
        };
        let execution =
            Execution::prepare(&job, &project.workspace, &project.objects, Secrets::default(), setup)
                .unwrap();
        let launch = Launch::default();
        let mut context = Context::new(&execution, &launch, Echo::Lines(&|_| {}));
        let (_, place) = context.output().unwrap();
        fs::write(place, "new").unwrap();
        finish(&mut context);
    }

    #[test]
    fn the_only_copy_of_a_file_is_set_aside() {
        let project = TestProject::new();
        project.write("out", "the user's");
        with_staged_output(&project, |context| context.publish().unwrap());
        assert_eq!(project.read("out"), "new");
        assert_eq!(project.shelved(), ["the user's"]);
    }

    #[test]
    fn a_file_that_is_stored_or_the_same_is_replaced() {
        for old in ["stored", "new"] {
            let project = TestProject::new();
            project.store("stored");
            project.write("out", old);
            with_staged_output(&project, |context| context.publish().unwrap());
            assert_eq!(project.read("out"), "new");
            assert!(project.shelved().is_empty());
        }
    }

    #[test]
    fn an_unpublished_output_leaves_nothing_behind() {
        let project = TestProject::new();
        project.write("out", "old");
        with_staged_output(&project, |_| {});
        assert_eq!(project.read("out"), "old");
        assert_eq!(fs::read_dir(project.workspace.root()).unwrap().count(), 1);
    }
}

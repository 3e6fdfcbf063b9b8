//! Keeps the last run's outputs out of the way while their stage runs again.
//!
//! Invariant: the only copy of an output is never deleted before its successor is recorded.

use std::{
    fs,
    path::{Path, PathBuf},
};

use ledger_schema::{Artifact, body::Spec};
use stagelog_replay::history::Success;

use super::Workspace;
use crate::{
    base::{error::Result, notice, os::files},
    store::objects::Objects,
};

/// Outputs that were moved away. When this is dropped, they return to the places that nothing else has taken.
#[derive(Default)]
pub struct Displaced(Vec<DisplacedOutput>);

struct DisplacedOutput {
    /// Where the output belongs.
    place: PathBuf,
    /// Where it is meanwhile.
    shelved: PathBuf,
    /// The store has all of it too.
    is_stored: bool,
}

impl Displaced {
    /// Moves the outputs of `last` to the shelf: a replay starts with no outputs, so a rerun should too. Only
    /// what the last run wrote, and is still exactly so, is moved. Anything else may be the user's, or a
    /// checkpoint to resume from.
    pub fn take(
        &mut self,
        spec: &Spec,
        last: &Success,
        workspace: &Workspace,
        objects: &Objects,
    ) -> Result<()> {
        // Without `exclude`, a folder that also holds excluded files counts as changed, and so stays.
        let mut unfiltered = spec.clone();
        unfiltered.exclude.clear();

        for recorded in &last.finished.outputs {
            let is_still_declared = spec.outputs.iter().any(|output| output.path == recorded.path);
            if !is_still_declared || has_leftovers(recorded, last) {
                continue;
            }
            let place = workspace.locate(&recorded.path);
            // A link says where the user wants the output, so it stays.
            if !place.is_symlink() && workspace.changes(&unfiltered, recorded, objects)?.is_empty() {
                // The shelf is not a temporary folder, so the output is found there if this process is killed.
                let shelved = files::set_aside(&place, workspace.shelf())?;
                let is_stored = objects.has_whole(&recorded.object());
                self.0.push(DisplacedOutput { place: place.clone(), shelved, is_stored });
            }
            // The last run found a folder there when it started, and the command may rely on that.
            if last.started.folders.contains(&recorded.path) && !files::occupied(&place) {
                files::create_folder(&place)?;
            }
        }
        Ok(())
    }

    /// Deletes the old outputs. Call this only once their successors are recorded.
    pub fn discard(mut self) {
        for output in self.0.drain(..) {
            files::remove(&output.shelved);
        }
    }
}

/// Says whether an output folder holds files that were there before `last` ran, and so may be the user's.
fn has_leftovers(recorded: &Artifact, last: &Success) -> bool {
    last.finished.leftovers.iter().any(|leftover| Path::new(leftover).starts_with(recorded.path.as_str()))
}

impl Drop for Displaced {
    fn drop(&mut self) {
        for output in &self.0 {
            output.put_back();
        }
    }
}

impl DisplacedOutput {
    fn put_back(&self) {
        // An empty folder, as `take` makes one, is no obstacle. `remove_dir` removes nothing else.
        let _ = fs::remove_dir(&self.place);
        // What the failed run wrote is never overwritten, since it may be a checkpoint.
        if !files::occupied(&self.place) && fs::rename(&self.shelved, &self.place).is_ok() {
            return;
        }
        if self.is_stored {
            // `stagelog restore` can bring it back from the store.
            files::remove(&self.shelved);
        } else {
            // This is the only copy, so it stays on the shelf.
            notice::note(format_args!(
                "the last good {} is at {}",
                self.place.display(),
                self.shelved.display()
            ));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stage::testing::{TestProject, spec, success};

    /// Writes `out`, and returns a run that recorded it.
    fn last_run(project: &TestProject) -> Success {
        project.write("out", "good");
        success(spec(&[], &["out"]), vec![project.artifact("out")], &[])
    }

    fn displace(project: &TestProject, last: &Success) -> Displaced {
        let mut displaced = Displaced::default();
        displaced.take(last.spec(), last, &project.workspace, &project.objects).unwrap();
        displaced
    }

    #[test]
    fn an_output_returns_if_the_rerun_writes_none() {
        let project = TestProject::new();
        let displaced = displace(&project, &last_run(&project));
        assert!(!project.place("out").exists());
        drop(displaced);
        assert_eq!(project.read("out"), "good");
    }

    #[test]
    fn an_edited_output_is_not_moved() {
        let project = TestProject::new();
        let last = last_run(&project);
        project.write("out", "edited");
        displace(&project, &last).discard();
        assert_eq!(project.read("out"), "edited");
    }

    #[test]
    fn the_only_copy_outlasts_a_failed_rerun() {
        let project = TestProject::new();
        let displaced = displace(&project, &last_run(&project));
        project.write("out", "partial");
        drop(displaced);
        assert_eq!(project.read("out"), "partial");
        assert_eq!(project.shelved(), ["good"]);
    }

    #[test]
    fn a_stored_output_is_not_kept_twice() {
        let project = TestProject::new();
        project.store("good");
        let displaced = displace(&project, &last_run(&project));
        project.write("out", "partial");
        drop(displaced);
        assert!(project.shelved().is_empty());
    }

    #[test]
    fn a_folder_with_leftovers_is_not_moved() {
        let project = TestProject::new();
        project.write("out/notes", "the user's");
        let mut last = success(spec(&[], &["out"]), vec![project.artifact("out")], &[]);
        last.finished.leftovers.push("out/notes".to_owned());
        displace(&project, &last).discard();
        assert_eq!(project.read("out/notes"), "the user's");
    }
}

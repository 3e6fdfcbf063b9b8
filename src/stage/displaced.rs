//! The last run's outputs, while their stage runs again.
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

/// When dropped, they return to the places that nothing else has taken.
#[derive(Default)]
pub struct Displaced(Vec<Moved>);

struct Moved {
    from: PathBuf,
    to: PathBuf,
    is_stored: bool,
}

impl Displaced {
    /// A replay starts with no outputs, so a rerun should too. Only what the last run wrote, and is
    /// still exactly so, is moved: anything else may be the user's, or a checkpoint to resume from.
    pub fn take(
        &mut self,
        spec: &Spec,
        last: &Success,
        workspace: &Workspace,
        objects: &Objects,
    ) -> Result<()> {
        // With no patterns, so that a folder which also holds excluded files does not match.
        let mut whole = spec.clone();
        whole.exclude.clear();
        let is_ours = |recorded: &&Artifact| {
            spec.outputs.iter().any(|output| output.path == recorded.path)
                && !last
                    .finished
                    .leftovers
                    .iter()
                    .any(|old| Path::new(old).starts_with(recorded.path.as_str()))
        };
        for recorded in last.finished.outputs.iter().filter(is_ours) {
            let from = workspace.locate(&recorded.path);
            if !from.is_symlink() && workspace.changes(&whole, recorded, objects)?.is_empty() {
                // If this process is killed, they are found there.
                let to = files::set_aside(&from, workspace.shelf())?;
                self.0.push(Moved {
                    from: from.clone(),
                    to,
                    is_stored: objects.has_whole(&recorded.object()),
                });
            }
            if last.started.folders.contains(&recorded.path) && !files::occupied(&from) {
                files::create_folder(&from)?;
            }
        }
        Ok(())
    }

    pub fn discard(mut self) {
        self.0.drain(..).for_each(|moved| files::remove(&moved.to));
    }
}

impl Drop for Displaced {
    fn drop(&mut self) {
        for Moved { from, to, is_stored } in &self.0 {
            // Succeeds only for an empty folder.
            let _ = fs::remove_dir(from);
            match !files::occupied(from) && fs::rename(to, from).is_ok() {
                true => {}
                false if *is_stored => files::remove(to),
                false => {
                    notice::note(format_args!("the last good {} is at {}", from.display(), to.display()))
                }
            }
        }
    }
}

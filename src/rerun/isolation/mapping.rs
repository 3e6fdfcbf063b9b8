//! Leads each live path that a command may reach into the mirror, by a mount or by rewriting the command.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use ledger_schema::{Artifact, StagePath};

use super::Exposure;
use crate::{
    base::{
        error::{Doing as _, Result},
        os::files,
    },
    host::runners::{Launch, namespace::Mount},
    rerun::RerunError,
};

/// Adds mounts and rewrites to a launch. Mounts are made in the order in which they are added.
pub struct PathMapper<'a> {
    pub exposure: &'a Exposure<'a>,
    pub launch: &'a mut Launch,
    /// Whether this host allows a mount namespace.
    pub can_mount: bool,
}

impl PathMapper<'_> {
    pub fn map_all(mut self) -> Result<()> {
        self.add_toolchains()?;
        let intact_inputs = self.map_inputs();
        self.hide_indirect_targets(&intact_inputs)?;
        self.map_linked_outputs();
        self.map_projects();
        Ok(())
    }

    /// Makes the project's folders of interpreters appear in the mirror. They are no inputs, so it has no copy.
    fn add_toolchains(&mut self) -> Result<()> {
        let mirror = self.exposure.mirror;
        for (folder, source) in self.exposure.toolchains() {
            let target = mirror.place(&folder)?;
            if files::occupied(&target) {
                continue;
            }
            if self.can_mount {
                files::create_folder(&target)?;
                self.launch.mounts.push(Mount { source, target, read_only: true });
            } else {
                files::create_folder(files::parent(&target))?;
                symlink(source, &target).doing("link", &target)?;
            }
        }
        Ok(())
    }

    /// Maps the inputs that lie outside the project. Returns the live paths that show what was recorded, because
    /// they are unchanged or because the recorded copy is mounted there.
    fn map_inputs(&mut self) -> Vec<StagePath> {
        let Exposure { run, mirror, .. } = *self.exposure;
        let mut inputs: Vec<_> = run.started.inputs.iter().collect();
        inputs.sort_by_key(|input| &input.path);

        let mut intact = Vec::new();
        for input in inputs {
            // The mount over the whole project takes care of the inputs in it.
            if self.can_mount && input.path.is_inside() {
                continue;
            }
            let live = mirror.live().locate(&input.path);
            let copy = mirror.workspace().locate(&input.path);
            let can_cover = self.can_mount
                && live.exists()
                && live.is_dir() == copy.is_dir()
                && !self.holds_mirror(&live);
            if can_cover {
                // For data that was not stored, the "copy" is a link to the live data, which must not be written.
                let read_only = copy.is_symlink();
                self.launch.mounts.push(Mount { source: copy, target: live, read_only });
                intact.push(mirror.live().absolute(&input.path));
            } else if self.is_unchanged(input) {
                intact.push(mirror.live().absolute(&input.path));
            } else if input.path.as_str().starts_with('/') {
                self.rewrite(Path::new(input.path.as_str()), &copy);
            }
        }
        intact
    }

    fn is_unchanged(&self, input: &Artifact) -> bool {
        let Exposure { run, mirror, objects, .. } = *self.exposure;
        mirror.live().changes(run.spec(), input, objects).is_ok_and(|changes| changes.is_empty())
    }

    /// Covers what links and editable installs lead to, unless it lies in one of the `intact_inputs`.
    fn hide_indirect_targets(&mut self, intact_inputs: &[StagePath]) -> Result<()> {
        let exposure = self.exposure;
        for target in &exposure.indirect_targets {
            if intact_inputs.iter().any(|input| input.contains(target)) {
                continue;
            }
            if !self.can_mount {
                return Err(RerunError::CannotHide { target: target.clone() }.into());
            }
            // The mount over the whole project takes care of the targets in it.
            if !exposure.is_in_project(target) {
                self.cover(target)?;
            }
        }
        Ok(())
    }

    /// Mounts the mirror's version of a live path over it. That has only the recorded inputs and interpreters.
    fn cover(&mut self, live_path: &StagePath) -> Result<()> {
        let exposure = self.exposure;
        let source = exposure.mirror.place(live_path)?;
        let target = PathBuf::from(live_path.as_str());
        if self.holds_mirror(&target) {
            return Err(RerunError::WouldHideMirror { target: live_path.clone() }.into());
        }
        // A folder can be covered only by a folder, and a file only by a file.
        files::create_folder(if target.is_dir() { &source } else { files::parent(&source) })?;
        if !files::occupied(&source) {
            fs::write(&source, "").doing("write", &source)?;
        }

        for folder in &exposure.interpreter_folders {
            let is_below_target = folder.starts_with(&target) && *folder != target;
            let is_in_project = exposure.projects.iter().any(|project| folder.starts_with(project.as_str()));
            if is_below_target && !is_in_project {
                let in_mirror = exposure.mirror.place(&live_path.join(&folder.to_string_lossy())?)?;
                files::create_folder(&in_mirror)?;
                self.launch.mounts.push(Mount { source: folder.clone(), target: in_mirror, read_only: true });
            }
        }
        self.launch.mounts.push(Mount { source, target, read_only: false });
        Ok(())
    }

    /// Protects the places outside the project where outputs really are. An output may lie behind a link in the
    /// project, and the command may know where that leads.
    fn map_linked_outputs(&mut self) {
        let Exposure { run, mirror, .. } = *self.exposure;
        let live_root = mirror.live().root();
        for output in &run.spec().outputs {
            let place = mirror.live().locate(&output.path);
            let Some(link) = files::link_at_or_above(live_root, &place) else { continue };
            let Ok(target) = link.canonicalize() else { continue };
            if target.starts_with(live_root) {
                continue;
            }
            let link_in_project = link.strip_prefix(live_root).expect("the link lies below the root");
            let copy = mirror.workspace().root().join(link_in_project);

            if !self.can_mount || self.holds_mirror(&target) {
                // No mount is possible, or one would hide the mirror. The command is told the copy's path instead.
                self.rewrite(&target, &copy);
            } else if copy.is_dir() && !self.holds_input_or_interpreter(&target) {
                // The copy covers the real place, which holds nothing that the command needs.
                self.launch.mounts.push(Mount { source: copy, target, read_only: false });
            } else {
                // The place cannot be covered, so it is at least kept from being written.
                self.launch.mounts.push(Mount { source: target.clone(), target, read_only: true });
            }
        }
    }

    fn holds_input_or_interpreter(&self, folder: &Path) -> bool {
        let Exposure { run, mirror, .. } = *self.exposure;
        let mut outside_inputs = run.started.inputs.iter().filter(|input| !input.path.is_inside());
        outside_inputs.any(|input| mirror.live().locate(&input.path).starts_with(folder))
            || self.exposure.interpreter_folders.iter().any(|interpreters| interpreters.starts_with(folder))
    }

    /// Leads both the recorded and the present path of the project to the mirror's version of it.
    fn map_projects(&mut self) {
        let exposure = self.exposure;
        let mirrored = exposure.mirror.workspace().root();
        // If one path lies in the other, the inner one comes first, while it can still be found.
        for project in exposure.projects.iter().rev() {
            let project = Path::new(project.as_str());
            if self.can_mount && project.is_dir() && !self.holds_mirror(project) {
                let mount =
                    Mount { source: mirrored.to_owned(), target: project.to_owned(), read_only: false };
                self.launch.mounts.push(mount);
            } else {
                self.rewrite(project, mirrored);
            }
        }
    }

    /// Says whether a mount over `live_path` would hide the mirror itself.
    fn holds_mirror(&self, live_path: &Path) -> bool {
        self.exposure.mirror.scratch().starts_with(live_path)
    }

    fn rewrite(&mut self, from: &Path, to: &Path) {
        self.launch.rewrites.push((from.to_string_lossy().into_owned(), to.to_string_lossy().into_owned()));
    }
}

//! The mirror: the fresh folder in which one rerun takes place.

use std::{
    fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use ledger_schema::{Artifact, StagePath, body::KeptBecause};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps};
use stagelog_replay::history::Success;
use tempfile::TempDir;

use super::{RerunError, trial::PlacedScan};
use crate::{
    base::{
        error::{Doing as _, Result},
        os::files,
    },
    stage::Workspace,
    store::{objects, objects::Objects},
};

/// The name of the new root in a mirror's scratch folder.
const ROOT: &str = "root";

/// The times that the files in a mirror are given.
#[derive(Clone, Copy)]
pub struct InputTimes {
    /// The time of the first file, in seconds since 1970.
    pub first_s: i64,
    /// Each further file, in the order of their paths, is this much newer than the one before.
    pub step_s: i64,
}

/// Holds the stage's recorded inputs, each at its recorded absolute path below a new root.
pub struct Mirror<'a> {
    run: &'a Success,
    live: &'a Workspace,
    /// This folder holds the new root and the rerun's temporary files.
    scratch: TempDir,
    workspace: Workspace,
}

impl<'a> Mirror<'a> {
    /// The name of a mirror in its work folder, unless an experiment wants another.
    pub const USUAL_NAME: &'static str = "here";

    /// Makes the folder that holds all the mirrors of one stage.
    pub fn work_folder(run: &Success, live: &Workspace) -> Result<TempDir> {
        let recorded_project = recorded_project(run)?;
        let temporary = std::env::temp_dir();
        for candidate in [temporary.as_path(), Path::new("/tmp"), Path::new("/var/tmp")] {
            let Ok(folder) = candidate.canonicalize() else { continue };
            // A folder inside the project would be hidden when a mount covers the project.
            if !folder.starts_with(live.root()) && !folder.starts_with(recorded_project.as_str()) {
                return files::temporary_in(&folder);
            }
        }
        files::temporary_in(&temporary)
    }

    /// Makes an empty mirror. Mirrors with one `name` in one work folder have the same path, so each must be
    /// dropped before the next is made.
    pub fn new(run: &'a Success, live: &'a Workspace, work_folder: &Path, name: &str) -> Result<Self> {
        let scratch = tempfile::Builder::new()
            .prefix(name)
            .rand_bytes(0)
            .tempdir_in(work_folder)
            .doing("write in", work_folder)?;
        let root = scratch.path().join(ROOT);
        let workspace = Workspace::mirror(&root, recorded_project(run)?, scratch.path().join("aside"));
        Ok(Self { run, live, scratch, workspace })
    }

    pub fn workspace(&self) -> &Workspace {
        &self.workspace
    }

    pub fn live(&self) -> &'a Workspace {
        self.live
    }

    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    /// Returns where `path` is in the mirror, unless a link in a recorded folder would lead out of the mirror.
    pub fn place(&self, path: &StagePath) -> Result<PathBuf> {
        let place = self.workspace.locate(path);
        if files::link_above(self.scratch(), &place).is_some() {
            return Err(RerunError::BehindLink { path: path.clone() }.into());
        }
        Ok(place)
    }

    /// Like [`Self::place`], but `path` itself may not be a link either.
    fn place_that_is_no_link(&self, path: &StagePath) -> Result<PathBuf> {
        let place = self.place(path)?;
        if place.is_symlink() {
            return Err(RerunError::BehindLink { path: path.clone() }.into());
        }
        Ok(place)
    }

    /// Puts the recorded inputs and folders in place. `hidden` are live paths that the rerun will not see.
    pub fn fill(&self, objects: &Objects, hidden: &[StagePath]) -> Result<()> {
        let spec = self.run.spec();
        let mut inputs: Vec<_> = self.run.started.inputs.iter().collect();
        for kept in self.run.started.started_from.iter().filter(|kept| kept.reason.counts_as_input()) {
            // The stage has written over that output, so with no copy it is gone. Most stages never read it.
            let is_lost = spec.no_store && kept.reason == KeptBecause::OtherStage;
            if !is_lost {
                inputs.push(&kept.artifact);
            }
        }
        // In this order, a folder comes before the inputs that lie in it.
        inputs.sort_by_key(|input| self.workspace.absolute(&input.path));
        for input in inputs {
            self.add_input(input, objects, hidden)?;
        }
        for folder in self.run.started.folders.iter().chain([&spec.folder]) {
            files::create_folder(&self.place_that_is_no_link(folder)?)?;
        }
        // An output behind a link could be written to a live file.
        for output in &spec.outputs {
            self.place_that_is_no_link(&output.path)?;
        }
        Ok(())
    }

    fn add_input(&self, input: &Artifact, objects: &Objects, hidden: &[StagePath]) -> Result<()> {
        // An earlier folder may have brought the input along. All inputs are rehashed before the stage starts.
        if self.workspace.locate(&input.path).exists() {
            return Ok(());
        }
        let place = self.place(&input.path)?;
        files::create_folder(files::parent(&place))?;
        // An earlier folder may have a dangling link where this input belongs.
        if place.is_symlink() {
            fs::remove_file(&place).doing("remove", &place)?;
        }
        let spec = self.run.spec();
        if !spec.no_store || spec.parameter_files().contains(&input.path) {
            objects
                .check_out(input, &place)
                .map_err(|error| error.at(format_args!("input {}", input.path)))?;
            return Ok(());
        }

        check_live(self.run, input, self.live, objects)?;
        let live_copy = self.live.locate(&input.path);
        if self.will_be_hidden(&input.path, hidden) {
            objects::copy_scanned(&objects.describe(input)?, &live_copy, &place)
        } else {
            // Data that was too large to store is too large to copy.
            symlink(live_copy, &place).doing("link", &place)
        }
    }

    /// Says whether any of the live `path` lies in the project or in one of the `hidden` paths.
    fn will_be_hidden(&self, path: &StagePath, hidden: &[StagePath]) -> bool {
        let absolute = self.workspace.absolute(path);
        let overlaps = |other: &StagePath| other.contains(&absolute) || absolute.contains(other);
        overlaps(&self.workspace.absolute(&StagePath::project())) || hidden.iter().any(overlaps)
    }

    /// Puts a file or folder in place, over any recorded one.
    pub fn supply(&self, supply: &PlacedScan) -> Result<()> {
        let place = self.place(supply.path())?;
        files::remove(&place);
        files::create_folder(files::parent(&place))?;
        objects::copy_scanned(&supply.scan, &supply.place, &place)
    }

    /// Sets the times of all that has been put in place. A link gets its own time, and its target is left alone.
    pub fn set_times(&self, times: InputTimes) -> Result<()> {
        let root = self.scratch().join(ROOT);
        let mut seconds = times.first_s;
        for entry in walkdir::WalkDir::new(&root).sort_by_file_name() {
            let entry = entry.map_err(io::Error::from).doing("read", &root)?;
            let time = Timespec { tv_sec: seconds, tv_nsec: 0 };
            let both = Timestamps { last_access: time, last_modification: time };
            rustix::fs::utimensat(CWD, entry.path(), &both, AtFlags::SYMLINK_NOFOLLOW)
                .doing("set the time of", entry.path())?;
            seconds += times.step_s;
        }
        Ok(())
    }
}

impl Drop for Mirror<'_> {
    /// A temporary folder would not remove the read-only folders that a stage or an overlay leaves.
    fn drop(&mut self) {
        files::remove(self.scratch());
    }
}

/// Returns the absolute path that the project had when the run was recorded.
fn recorded_project(run: &Success) -> Result<StagePath> {
    Ok(StagePath::project().join("/")?.join(&run.started.environment.project)?)
}

/// Checks that a file or folder which was recorded without a copy is still at its path.
pub fn check_live(run: &Success, recorded: &Artifact, live: &Workspace, objects: &Objects) -> Result<()> {
    let changes = live.changes(run.spec(), recorded, objects)?;
    match changes.into_iter().next() {
        Some(change) => Err(RerunError::NoCopy { change }.into()),
        None => Ok(()),
    }
}

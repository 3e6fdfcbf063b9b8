//! The fresh folder of one rerun.

use std::path::{Path, PathBuf};

use ledger_schema::{Artifact, StagePath};
use stagelog_replay::history::Success;
use tempfile::TempDir;

use super::trial::Kept;
use crate::{
    base::{
        error::{Doing as _, Error, Result},
        os::files,
    },
    stage::Workspace,
    store::{objects, objects::Objects},
};

/// Holds the stage's recorded inputs, each at its recorded absolute path below a new root.
pub struct Mirror<'a> {
    run: &'a Success,
    live: &'a Workspace,
    scratch: TempDir,
    workspace: Workspace,
}

impl<'a> Mirror<'a> {
    /// A folder for all the reruns of one stage.
    pub fn yard(run: &Success, live: &Workspace) -> Result<TempDir> {
        let project = recorded_project(run)?;
        // Inside the project, it would be hidden when the project is covered.
        let is_apart =
            |folder: &PathBuf| !folder.starts_with(live.root()) && !folder.starts_with(project.as_str());
        let temporary = std::env::temp_dir();
        let places = [temporary.as_path(), Path::new("/tmp"), Path::new("/var/tmp")]
            .into_iter()
            .filter_map(|place| place.canonicalize().ok());
        files::temporary_in(&places.into_iter().find(is_apart).unwrap_or(temporary.clone()))
    }

    /// Mirrors of one `name` in one yard have the same path, and so come one after the other.
    pub fn new(run: &'a Success, live: &'a Workspace, yard: &Path, name: &str) -> Result<Self> {
        let scratch =
            tempfile::Builder::new().prefix(name).rand_bytes(0).tempdir_in(yard).doing("write in", yard)?;
        let workspace = Workspace::mirror(
            &scratch.path().join("root"),
            recorded_project(run)?,
            scratch.path().join("aside"),
        );
        Ok(Self { run, live, scratch, workspace })
    }

    /// Puts a file or folder in place, over any recorded one.
    pub fn supply(&self, Kept { scan, place: from }: &Kept) -> Result<()> {
        let place = self.place(&scan.artifact.path)?;
        files::remove(&place);
        files::create_folder(files::parent(&place))?;
        objects::copy_scanned(scan, from, &place)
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

    /// Where `path` is in the mirror, unless a link in a recorded folder would lead out of it.
    pub fn place(&self, path: &StagePath) -> Result<PathBuf> {
        let place = self.workspace.locate(path);
        match files::link_above(self.scratch(), &place) {
            Some(_) => Err(Error::unavailable(format!("{path} lies behind a link in a recorded folder"))
                .old_hint("declare the link's target instead")),
            None => Ok(place),
        }
    }

    /// Puts the inputs in place. `covered` are live paths that the rerun will not be able to see.
    pub fn fill(&self, objects: &Objects, covered: &[StagePath]) -> Result<()> {
        let spec = self.run.spec();
        let mut inputs: Vec<_> = self.run.started.inputs.iter().collect();
        inputs.sort_by_key(|input| self.workspace.absolute(&input.path));
        for input in inputs {
            // An earlier folder may have brought it along. All is rehashed before the stage starts.
            let place = self.workspace.locate(&input.path);
            if place.exists() {
                continue;
            }
            files::create_folder(files::parent(&self.place(&input.path)?))?;
            if place.is_symlink() {
                std::fs::remove_file(&place).doing("remove", &place)?;
            }
            if !spec.no_store {
                objects
                    .check_out(input, &place)
                    .map_err(|error| error.at(format_args!("input {}", input.path)))?;
                continue;
            }
            check_live(self.run, input, self.live, objects)?;
            let absolute = self.workspace.absolute(&input.path);
            let overlaps = |other: &StagePath| other.contains(&absolute) || absolute.contains(other);
            if overlaps(&self.workspace.absolute(&StagePath::project())) || covered.iter().any(overlaps) {
                objects::copy_scanned(&objects.describe(input)?, &self.live.locate(&input.path), &place)?;
            } else {
                // Data that was too large to store is too large to copy.
                std::os::unix::fs::symlink(self.live.locate(&input.path), &place).doing("link", &place)?;
            }
        }
        for folder in self.run.started.folders.iter().chain([&spec.folder]) {
            files::create_folder(files::parent(&self.place(&folder.join("any")?)?))?;
        }
        spec.outputs.iter().try_for_each(|output| self.place(&output.path.join("any")?).map(drop))
    }
}

fn recorded_project(run: &Success) -> Result<StagePath> {
    Ok(StagePath::project().join("/")?.join(&run.started.environment.project)?)
}

impl Drop for Mirror<'_> {
    /// A stage may leave read-only folders, which would stop the clean-up.
    fn drop(&mut self) {
        use std::os::unix::fs::PermissionsExt as _;
        for entry in walkdir::WalkDir::new(self.scratch())
            .into_iter()
            .flatten()
            .filter(|entry| entry.file_type().is_dir())
        {
            let _ = std::fs::set_permissions(entry.path(), std::fs::Permissions::from_mode(0o700));
        }
    }
}

/// Checks that what was recorded without a copy is still at its path.
pub fn check_live(run: &Success, recorded: &Artifact, live: &Workspace, objects: &Objects) -> Result<()> {
    live.changes(run.spec(), recorded, objects)?.first().map_or(Ok(()), |change| {
        Err(Error::unavailable(format!("no copy was stored, and {change}"))
            .old_hint("put the recorded data back, or record the stage again"))
    })
}

//! Runs a stage's commands in its image.
//!
//! The container sees an empty project at the project's own path, with the declared inputs in it
//! read-only, and whatever stands at its outputs. It can reach no other file of the host.

use std::{
    fs,
    path::{Path, PathBuf},
};

use ledger_schema::StagePath;

use super::{
    Context, Input, StageInputError, StageOutputError, StageProgramError,
    programs::{EXIT_CANNOT_RUN, EXIT_NOT_FOUND, exited_with},
};
use crate::{
    base::{
        error::{Doing as _, Result},
        os::files::{self, Stamp},
    },
    host::{
        docker,
        environment::gpu::Visible,
        runners::{ChannelPlace, namespace::Mount},
    },
};

/// The name, in a scratch folder, of the folder that the container sees as the project.
const PROJECT: &str = "project";
/// Where a container sees the channel of a stage whose steps are watched.
const CHANNEL: &str = "/.stagelog-channel";

/// A command for [`Context::run_in_image`].
pub struct InImage<'a> {
    pub argv: Vec<String>,
    /// The working folder in the container. The default is the stage's folder.
    pub folder: Option<&'a str>,
    /// What the container sees besides the stage's inputs.
    pub mounts: Vec<Mount>,
    /// Variables to set besides the stage's, each as `NAME=VALUE`.
    pub variables: Vec<String>,
    pub gpus: &'a [Visible],
}

/// An output that the container is to write into its scratch project.
struct AwaitedOutput<'a> {
    path: &'a StagePath,
    /// Where it is in the scratch project.
    place: PathBuf,
    /// The metadata of the file that stood there when the container started.
    stamp_before: Option<Stamp>,
}

impl Context<'_> {
    /// Returns the absolute path at which a container sees the recorded path `path`.
    pub fn inside(&self, path: &StagePath) -> String {
        self.execution.workspace.absolute(path).to_string()
    }

    /// Runs a command for a built-in stage in the stage's image, with the stage's inputs at their own paths.
    /// What it writes in the project is thrown away, so give it a writable mount for its results. Anything but
    /// a clean exit is an error.
    pub fn run_in_image(&mut self, command: InImage<'_>) -> Result<()> {
        let scratch = self.scratch()?;
        let mounts = self.lay_out_project(scratch.path())?;
        self.run_container(command, scratch.path(), mounts)
    }

    /// Runs a stage's own command in its image, and stages the outputs.
    pub(super) fn run_contained(
        &mut self,
        argv: &[String],
        more_mounts: Vec<Mount>,
        gpus: &[Visible],
    ) -> Result<()> {
        let scratch = self.scratch()?;
        let project = scratch.path().join(PROJECT);
        let mut mounts = self.lay_out_project(scratch.path())?;
        let mut awaited = Vec::new();
        for output in &self.spec().outputs {
            let live = self.destination(&output.path);
            if files::has_entries(&live) {
                // A folder may hold anything of the user's, such as checkpoints, so it is written in place.
                mounts.push(Mount {
                    source: live,
                    target: self.inside(&output.path).into(),
                    read_only: false,
                });
            } else {
                awaited.push(AwaitedOutput::prepare(&output.path, &live, &project)?);
            }
        }

        let command =
            InImage { argv: argv.to_vec(), folder: None, mounts: more_mounts, variables: Vec::new(), gpus };
        self.run_container(command, scratch.path(), mounts)?;

        // All outputs are checked before any is moved.
        for output in &awaited {
            output.check_written(&project)?;
        }
        for output in awaited {
            let staged = self.stage_output(output.path)?;
            self.move_out(&output.place, &staged)?;
        }
        Ok(())
    }

    fn run_container(&mut self, command: InImage<'_>, scratch: &Path, mut mounts: Vec<Mount>) -> Result<()> {
        let spec = self.spec();
        let project = scratch.join(PROJECT);
        let root_inside = PathBuf::from(self.inside(&StagePath::project()));
        mounts.extend(command.mounts);
        for mount in &mounts {
            make_mount_point(mount, &project, &root_inside)?;
        }
        mounts.push(Mount { source: project, target: root_inside, read_only: false });
        let mut channel = None;
        if let Some(outside) = &self.launch.channel
            && outside.has_hook
        {
            mounts.push(Mount { source: outside.folder.clone(), target: CHANNEL.into(), read_only: false });
            channel = Some(ChannelPlace { folder: CHANNEL.into(), has_hook: true });
        }

        let mut variables = Vec::new();
        for (name, value) in &spec.variables {
            if let Some(value) = value {
                variables.push(format!("{name}={value}"));
            }
        }
        variables.extend(command.variables);
        let folder = match command.folder {
            Some(folder) => folder.to_owned(),
            None => self.inside(&spec.folder),
        };

        let exited = self.delegate(&docker::Run {
            image: self.image()?.clone(),
            argv: command.argv,
            folder,
            mounts,
            variables,
            secrets: spec.secrets.clone(),
            resources: spec.resources.clone(),
            gpus: command.gpus.iter().map(Visible::lasting_id).collect(),
            channel,
        })?;
        self.add_usage(exited.usage);
        let Err(error) = self.check_exit(exited_with(exited.code)) else { return Ok(()) };
        if exited.out_of_memory {
            return Err(StageProgramError::OutOfMemory.into());
        }
        if matches!(exited.code, EXIT_CANNOT_RUN | EXIT_NOT_FOUND) {
            return Err(StageProgramError::CannotStartInImage { source: error }.into());
        }
        Err(error)
    }

    /// Makes the container's project in `scratch`, and returns the mounts that bring the inputs into it.
    fn lay_out_project(&self, scratch: &Path) -> Result<Vec<Mount>> {
        let spec = self.spec();
        let project = scratch.join(PROJECT);
        files::create_folder(&project)?;

        // In this order, a folder comes before the inputs that lie in it.
        let mut inputs: Vec<_> = self.all_inputs().collect();
        inputs.sort_by_key(|input| self.inside(&input.scan.artifact.path));

        let mut mounts: Vec<Mount> = Vec::new();
        for (number, input) in inputs.iter().enumerate() {
            let path = &input.scan.artifact.path;
            // An input that lies in an output is edited in place, and comes with that output.
            if spec.outputs.iter().any(|output| output.path.contains(path)) {
                continue;
            }
            // An input folder that holds an output is copied, since nothing could be written in a read-only mount.
            if spec.outputs.iter().any(|output| path.contains(&output.path)) {
                let place = make_room(&project, path)?;
                if place == project || !files::occupied(&place) {
                    self.copy(input, &place)?;
                }
                continue;
            }
            // An input in a mounted folder is there already. A link is not, since its target may lie elsewhere.
            let target = PathBuf::from(self.inside(path));
            let is_in_mounted_folder = mounts.iter().any(|outer| target.starts_with(&outer.target));
            if is_in_mounted_folder && !input.place.is_symlink() {
                continue;
            }
            let mut source = input.place.canonicalize().doing("find", &input.place)?;
            // What is excluded from a folder is no input. In someone else's record it could be anything of the
            // user's, so the container gets a copy without it.
            if has_more_than_was_hashed(input) {
                source = scratch.join(number.to_string());
                self.copy(input, &source)?;
            }
            mounts.push(Mount { source, target, read_only: true });
        }

        // A file that is covered may lie in a mounted folder.
        for cover in &self.execution.workspace.covers {
            let target = PathBuf::from(self.inside(&cover.path));
            let has_own_mount = mounts.iter().any(|mount| mount.target == target);
            if !has_own_mount && mounts.iter().any(|outer| target.starts_with(&outer.target)) {
                mounts.push(Mount { source: cover.copy.clone(), target, read_only: true });
            }
        }

        for folder in self.execution.output_folders().iter().chain([&spec.folder]) {
            make_folder(&project, folder)?;
        }
        Ok(mounts)
    }
}

impl<'a> AwaitedOutput<'a> {
    /// Copies the file at `live`, if there is one, into the scratch project. The command so finds what it would
    /// find on the host, and the user's file is untouched if it fails.
    fn prepare(path: &'a StagePath, live: &Path, project: &Path) -> Result<Self> {
        let place = project.join(path.as_str());
        if live.is_file() && !files::occupied(&place) && files::link_above(project, &place).is_none() {
            reflink_copy::reflink_or_copy(live, &place).doing("copy", live)?;
        }
        let stamp_before = match place.symlink_metadata() {
            Ok(metadata) if metadata.is_file() => Some(Stamp::of(&metadata)),
            _ => None,
        };
        // Within one tick of the file system's clock, a rewrite could pass for no write at all.
        if let Some(stamp) = stamp_before {
            std::thread::sleep(stamp.settles_in());
        }
        Ok(Self { path, place, stamp_before })
    }

    fn check_written(&self, project: &Path) -> Result<()> {
        // Outside the container, a link would lead to a file of the host's.
        if files::link_at_or_above(project, &self.place).is_some() {
            return Err(StageOutputError::LinkFromContainer { path: self.path.clone() }.into());
        }
        match self.place.metadata() {
            Ok(metadata) if Some(Stamp::of(&metadata)) != self.stamp_before => Ok(()),
            _ => Err(StageOutputError::Unwritten { path: self.path.clone() }.into()),
        }
    }
}

/// Makes the empty file or folder on which a mount in the project will lie. The engine would make it as root.
fn make_mount_point(mount: &Mount, project: &Path, root_inside: &Path) -> Result<()> {
    let Ok(below_root) = mount.target.strip_prefix(root_inside) else { return Ok(()) };
    let point = project.join(below_root);
    // Through a link, the mount point would be made among the host's files.
    if files::link_at_or_above(project, &point).is_some() || point.exists() {
        return Ok(());
    }
    if mount.source.is_dir() {
        return files::create_folder(&point);
    }
    files::create_folder(files::parent(&point))?;
    fs::write(&point, "").doing("write", &point)
}

/// Makes the folders above `path` in the scratch project, and returns its place there.
fn make_room(project: &Path, path: &StagePath) -> Result<PathBuf> {
    let place = project.join(path.as_str());
    // Through a link in a copied input, the folders would be made among the host's files.
    if files::link_above(project, &place).is_some() {
        return Err(StageInputError::BehindLink { path: path.clone() }.into());
    }
    files::create_folder(files::parent(&place))?;
    Ok(place)
}

/// Makes the folder `path` in the scratch project.
fn make_folder(project: &Path, path: &StagePath) -> Result<()> {
    let place = project.join(path.as_str());
    if files::link_at_or_above(project, &place).is_some() {
        return Err(StageInputError::BehindLink { path: path.clone() }.into());
    }
    files::create_folder(&place)
}

/// Says whether an input is a folder that holds entries which its manifest does not list.
fn has_more_than_was_hashed(input: &Input<'_>) -> bool {
    let Some(hashed) = &input.scan.manifest else { return false };
    let mut entries = walkdir::WalkDir::new(&input.place).min_depth(1).into_iter();
    entries.nth(hashed.len()).is_some()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;
    use crate::stage::testing::path;

    #[test]
    fn no_room_is_made_through_a_link() {
        let project = tempfile::tempdir().unwrap();
        let outside = tempfile::tempdir().unwrap();
        symlink(outside.path(), project.path().join("link")).unwrap();

        let error = make_room(project.path(), &path("link/a/b")).unwrap_err();
        assert!(matches!(error.fact(), Some(StageInputError::BehindLink { .. })));
        assert!(files::is_empty_folder(outside.path()));

        make_room(project.path(), &path("plain/a/b")).unwrap();
        assert!(project.path().join("plain/a").is_dir());
    }

    #[test]
    fn an_output_must_be_written_anew_and_be_no_link() {
        let project = tempfile::tempdir().unwrap();
        let live = tempfile::NamedTempFile::new().unwrap();
        let name = path("out");
        let output = AwaitedOutput::prepare(&name, live.path(), project.path()).unwrap();
        let error = output.check_written(project.path()).unwrap_err();
        assert!(matches!(error.fact(), Some(StageOutputError::Unwritten { .. })));

        fs::write(&output.place, "new").unwrap();
        assert!(output.check_written(project.path()).is_ok());

        fs::remove_file(&output.place).unwrap();
        symlink(live.path(), &output.place).unwrap();
        let error = output.check_written(project.path()).unwrap_err();
        assert!(matches!(error.fact(), Some(StageOutputError::LinkFromContainer { .. })));
    }
}

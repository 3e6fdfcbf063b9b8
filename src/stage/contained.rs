//! Runs a stage's commands in its image.
//!
//! The container sees an empty project at the project's own path, with the declared inputs in it
//! read-only, and whatever stands at its outputs. It can reach no other file of the host.

use std::{
    fs::{self, Metadata},
    os::unix::process::ExitStatusExt as _,
    path::{Path, PathBuf},
    process::ExitStatus,
};

use ledger_schema::StagePath;

use super::{Context, Input, outputs};
use crate::{
    base::{
        error::{Doing as _, Error, Result},
        os::{files, files::Stamp},
    },
    host::{docker, environment::gpu::Visible, runners::namespace::Mount},
};

/// The container's project, in a scratch folder.
const PROJECT: &str = "project";

pub struct InImage<'a> {
    pub argv: Vec<String>,
    /// By default, the stage's.
    pub folder: Option<&'a str>,
    /// Besides the inputs.
    pub mounts: Vec<Mount>,
    /// Each is `NAME=VALUE`, besides the stage's.
    pub variables: Vec<String>,
    pub gpus: &'a [Visible],
}

impl Context<'_> {
    /// Where a container has `path`.
    pub fn inside(&self, path: &StagePath) -> String {
        self.execution.workspace.absolute(path).to_string()
    }

    /// Runs a command for a built-in stage. What it writes in the project is thrown away.
    pub fn run_in_image(&mut self, command: InImage<'_>) -> Result<()> {
        let scratch = self.scratch()?;
        let mounts = self.lay_out(scratch.path())?;
        self.contain(command, scratch.path(), mounts)
    }

    /// Runs a stage's own command, and takes its outputs.
    pub(super) fn run_contained(&mut self, argv: &[String], gpus: &[Visible]) -> Result<()> {
        let scratch = self.scratch()?;
        let (project, mut mounts) = (scratch.path().join(PROJECT), self.lay_out(scratch.path())?);
        let mut awaited = Vec::new();
        for path in self.spec().outputs.iter().map(|output| &output.path) {
            let (live, inner) = (self.destination(path), project.join(path.as_str()));
            // It may hold anything of the user's, such as checkpoints, so it is written in place.
            if files::has_entries(&live) {
                mounts.push(Mount { source: live, target: self.inside(path).into(), read_only: false });
                continue;
            }
            if live.is_file() && !files::occupied(&inner) && files::link_above(&project, &inner).is_none() {
                reflink_copy::reflink_or_copy(&live, &inner).doing("copy", &live)?;
            }
            let old = inner.symlink_metadata().ok().filter(Metadata::is_file).as_ref().map(Stamp::of);
            std::thread::sleep(old.map(|old| old.settles_in()).unwrap_or_default());
            awaited.push((path, inner, old));
        }
        let command =
            InImage { argv: argv.to_vec(), folder: None, mounts: Vec::new(), variables: Vec::new(), gpus };
        self.contain(command, scratch.path(), mounts)?;

        for (path, inner, old) in &awaited {
            // On this side, a link would lead to a file of the host's.
            if files::link_above(&project, &inner.join("any")).is_some() {
                return Err(Error::failed(format!("the container left a link at or above {path}"))
                    .old_hint("write the file itself"));
            }
            if inner.metadata().ok().is_none_or(|new| Some(Stamp::of(&new)) == *old) {
                return Err(outputs::unwritten(path));
            }
        }
        for (path, inner, _) in awaited {
            let staged = self.stage_output(path)?;
            self.move_out(&inner, &staged)?;
        }
        Ok(())
    }

    fn contain(&mut self, command: InImage<'_>, scratch: &Path, mut mounts: Vec<Mount>) -> Result<()> {
        let (spec, project) = (self.spec(), scratch.join(PROJECT));
        let root = PathBuf::from(self.inside(&StagePath::project()));

        mounts.extend(command.mounts);
        // The engine would make these as root.
        for Mount { source, target, .. } in &mounts {
            let Ok(point) = target.strip_prefix(&root).map(|below| project.join(below)) else {
                continue;
            };
            if files::link_above(&project, &point.join("any")).is_none() && !point.exists() {
                files::create_folder(if source.is_dir() { &point } else { files::parent(&point) })?;
                (!source.is_dir()).then(|| fs::write(&point, "")).transpose().doing("write", &point)?;
            }
        }
        mounts.push(Mount { source: project, target: root, read_only: false });

        let declared =
            spec.variables.iter().filter_map(|(name, value)| Some(format!("{name}={}", value.as_ref()?)));
        let exited = self.delegate(&docker::Run {
            image: self.image()?.clone(),
            argv: command.argv,
            folder: command.folder.map_or_else(|| self.inside(&spec.folder), str::to_owned),
            mounts,
            variables: declared.chain(command.variables).collect(),
            secrets: spec.secrets.clone(),
            resources: spec.resources.clone(),
            gpus: command.gpus.iter().map(Visible::lasting_id).collect(),
        })?;
        self.account(exited.usage);
        self.judge_exit(ExitStatus::from_raw(i32::from(exited.code) << 8)).map_err(|error| {
            match exited.code {
                _ if exited.out_of_memory => {
                    Error::failed("the container ran out of memory").old_hint("raise `memory`")
                }
                126 | 127 => error.old_hint("check that the image has its program"),
                _ => error,
            }
        })
    }

    /// Makes the stage's folders in `scratch`, and says how its inputs get there.
    fn lay_out(&self, scratch: &Path) -> Result<Vec<Mount>> {
        let (spec, project, mut mounts) = (self.spec(), scratch.join(PROJECT), Vec::<Mount>::new());
        let mut inputs = (0..self.execution.inputs.len())
            .map(|position| self.input(position))
            .collect::<Result<Vec<_>>>()?;
        inputs.sort_by_key(|input| self.inside(&input.scan.artifact.path));
        let make_room = |path: &StagePath| {
            let place = project.join(path.as_str());
            match files::link_above(&project, &place) {
                Some(_) => Err(Error::bad_input(format!("{path} lies behind a link in an input folder"))),
                None => files::create_folder(files::parent(&place)).map(|()| place),
            }
        };
        files::create_folder(&project)?;

        for (number, input) in inputs.iter().enumerate() {
            let path = &input.scan.artifact.path;
            let target = PathBuf::from(self.inside(path));
            if spec.outputs.iter().any(|output| output.path.contains(path)) {
                // It is edited in place, and comes with its output.
            } else if spec.outputs.iter().any(|output| path.contains(&output.path)) {
                // Nothing could be written in it if it were read-only.
                let place = make_room(path)?;
                (place == project || !files::occupied(&place))
                    .then(|| self.copy(input, &place))
                    .transpose()?;
            } else if input.place.is_symlink()
                || !mounts.iter().any(|outer| target.starts_with(&outer.target))
            {
                let mut source = input.place.canonicalize().doing("find", &input.place)?;
                if has_more_than_was_hashed(input) {
                    source = scratch.join(number.to_string());
                    self.copy(input, &source)?;
                }
                mounts.push(Mount { source, target, read_only: true });
            }
        }
        for folder in self.execution.folders().iter().chain([&spec.folder]) {
            make_room(&folder.join("any")?)?;
        }
        Ok(mounts)
    }
}

/// What is excluded from a folder is no input. In someone else's record, it could be anything of the user's.
fn has_more_than_was_hashed(input: &Input<'_>) -> bool {
    let entries = walkdir::WalkDir::new(&input.place).min_depth(1);
    input.scan.manifest.as_ref().is_some_and(|hashed| entries.into_iter().nth(hashed.len()).is_some())
}

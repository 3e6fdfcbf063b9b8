//! Runs a stage's commands in its image.
//!
//! The container sees an empty project at the project's own path, with the declared inputs in it
//! read-only. It can reach no other file of the host, and its outputs come out only if it succeeds.

use std::{
    fs,
    os::unix::process::ExitStatusExt as _,
    path::{Path, PathBuf},
    process::ExitStatus,
};

use ledger_schema::StagePath;
use tempfile::TempDir;

use super::Context;
use crate::{
    docker,
    environment::gpu::Visible,
    error::{Doing as _, Error, Result},
    os::files,
    runners::namespace::Mount,
};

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
        self.contain(command).map(drop)
    }

    /// Runs a stage's own command, and takes its outputs.
    pub(super) fn run_contained(&mut self, argv: &[String], gpus: &[Visible]) -> Result<()> {
        let project = self.contain(InImage {
            argv: argv.to_vec(),
            folder: None,
            mounts: Vec::new(),
            variables: Vec::new(),
            gpus,
        })?;
        for path in self.spec().outputs.iter().map(|output| &output.path) {
            let written = project.path().join(path.as_str());
            // On this side, a link would lead to a file of the host's.
            if files::link_above(project.path(), &written.join("any")).is_some() {
                return Err(Error::failed(format!("the container left a link at or above {path}"))
                    .hint("write the file itself"));
            }
            if !written.exists() {
                return Err(
                    Error::failed(format!("the stage did not write {path}")).hint("check the output's name")
                );
            }
        }
        for path in self.spec().outputs.iter().map(|output| &output.path) {
            let staged = self.stage_output(path)?;
            self.move_out(&project.path().join(path.as_str()), &staged)?;
        }
        Ok(())
    }

    /// Returns the container's project folder.
    fn contain(&mut self, command: InImage<'_>) -> Result<TempDir> {
        let (spec, project) = (self.spec(), self.scratch()?);
        let root = PathBuf::from(self.inside(&StagePath::project()));
        let mut mounts = self.lay_out(project.path())?;
        mounts.extend(command.mounts);
        // The engine would make these as root.
        for Mount { source, target, .. } in &mounts {
            let Ok(point) = target.strip_prefix(&root).map(|below| project.path().join(below)) else {
                continue;
            };
            if files::link_above(project.path(), &point.join("any")).is_none() && !point.exists() {
                files::create_folder(if source.is_dir() { &point } else { files::parent(&point) })?;
                (!source.is_dir()).then(|| fs::write(&point, "")).transpose().doing("write", &point)?;
            }
        }
        mounts.push(Mount { source: project.path().to_owned(), target: root, read_only: false });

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
            gpus: command.gpus.iter().map(|gpu| gpu.id.clone()).collect(),
        })?;
        self.account(exited.usage);
        self.judge_exit(ExitStatus::from_raw(i32::from(exited.code) << 8)).map_err(|error| {
            match exited.code {
                _ if exited.out_of_memory => {
                    Error::failed("the container ran out of memory").hint("raise `memory`")
                }
                126 | 127 => error.hint("check that the image has its program"),
                _ => error,
            }
        })?;
        Ok(project)
    }

    /// Makes the stage's folders in `project`, and says how its inputs get there.
    fn lay_out(&self, project: &Path) -> Result<Vec<Mount>> {
        let (spec, mut mounts) = (self.spec(), Vec::<Mount>::new());
        let mut inputs = (0..self.execution.inputs.len())
            .map(|position| self.input(position))
            .collect::<Result<Vec<_>>>()?;
        inputs.sort_by_key(|input| self.inside(&input.scan.artifact.path));
        let make_room = |path: &StagePath| {
            let place = project.join(path.as_str());
            match files::link_above(project, &place) {
                Some(_) => Err(Error::bad_input(format!("{path} lies behind a link in an input folder"))),
                None => files::create_folder(files::parent(&place)).map(|()| place),
            }
        };
        for input in inputs {
            let (path, target) =
                (&input.scan.artifact.path, PathBuf::from(self.inside(&input.scan.artifact.path)));
            // Nothing can be written in a read-only folder, so one that shares room with an output is copied.
            if spec.outputs.iter().any(|output| output.path.contains(path) || path.contains(&output.path)) {
                let place = make_room(path)?;
                (place == project.join(".") || !files::occupied(&place))
                    .then(|| self.copy(&input, &place))
                    .transpose()?;
            } else if input.place.is_symlink()
                || !mounts.iter().any(|outer| target.starts_with(&outer.target))
            {
                mounts.push(Mount {
                    source: input.place.canonicalize().doing("find", &input.place)?,
                    target,
                    read_only: true,
                });
            }
        }
        for folder in self.execution.folders().iter().chain([&spec.folder]) {
            make_room(&folder.join("any")?)?;
        }
        Ok(mounts)
    }
}

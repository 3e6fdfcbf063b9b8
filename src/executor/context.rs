//! All that a stage may touch while it runs. It never sees the ledger.

use std::{
    fs,
    os::unix::process::ExitStatusExt as _,
    path::{Path, PathBuf},
    process::ExitStatus,
    time::Duration,
};

use ledger_schema::{Body, StagePath, body::Cause};
use tempfile::TempDir;

use super::{Execution, Failure};
use crate::{
    error::{Doing as _, Error, Result},
    objects::{Scan, Scanner, Selection},
    os::{files, process::Reaped, signals},
    runners::{
        Echo, Launch, Logs,
        local::{self, Ending, Invocation},
    },
    terminal,
};

pub struct Context<'a> {
    execution: &'a Execution<'a>,
    launch: &'a Launch,
    echo: Echo<'a>,
    /// Outputs that are written, and wait for the stage to succeed.
    staged: Vec<(TempDir, &'a StagePath)>,
    timed_out: bool,
    /// What a shell would report for the command, if it failed.
    status: Option<ExitStatus>,
    pub(super) ended: Option<Reaped>,
    pub(super) logs: Logs,
    pub(super) reports: Vec<Body>,
}

/// A declared input.
pub struct Input<'a> {
    pub place: PathBuf,
    pub scan: &'a Scan,
}

impl<'a> Context<'a> {
    pub(super) fn new(execution: &'a Execution<'a>, launch: &'a Launch, echo: Echo<'a>) -> Self {
        let (staged, reports, logs) = Default::default();
        Self { execution, launch, echo, staged, timed_out: false, status: None, ended: None, logs, reports }
    }

    /// The input that stands at `position` in [`crate::stages::Stage::inputs`].
    pub fn input(&self, position: usize) -> Result<Input<'a>> {
        let scan =
            self.execution.inputs.get(position).ok_or_else(|| Error::bad_input("the spec lacks an input"))?;
        Ok(Input { place: self.execution.workspace.locate(&scan.artifact.path), scan })
    }

    /// Copies an input, as it was hashed, to a new place.
    pub fn copy(&self, input: &Input<'_>, to: &Path) -> Result<()> {
        crate::objects::copy_scanned(input.scan, &input.place, to)
    }

    /// The name of the stage's one output, and a place to write it. It moves to its own place only
    /// if the stage succeeds, so that a failure leaves nothing partial.
    pub fn output(&mut self) -> Result<(&'a StagePath, PathBuf)> {
        let [output] = self.execution.job.spec.outputs.as_slice() else {
            return Err(Error::bad_input("this kind of stage has exactly one output"));
        };
        let staging = files::temporary_in(files::parent(&self.execution.workspace.locate(&output.path)))?;
        let place = staging.path().join("output");
        self.staged.push((staging, &output.path));
        Ok((&output.path, place))
    }

    /// Adds an event to the stage's record.
    pub fn emit(&mut self, body: impl Into<Body>) {
        self.reports.push(body.into());
    }

    /// Runs a command in the stage's folder. Anything but a clean exit is an error.
    pub fn run(&mut self, argv: &[String]) -> Result<()> {
        let Execution { job, workspace, objects, secrets, .. } = self.execution;
        let masked;
        let echo = match self.echo {
            Echo::Lines(show) => {
                masked = move |line: &str| show(&secrets.masked(line));
                Echo::Lines(&masked)
            }
            streams => streams,
        };
        let timeout = job.spec.timeout_ms.map(Duration::from_millis);
        let folder = &workspace.locate(&job.spec.folder);
        let invocation = Invocation {
            argv,
            folder,
            variables: &job.spec.variables,
            timeout,
            launch: self.launch,
            echo,
            scratch: objects.scratch(),
        };
        let status = match local::run(&invocation, &mut self.logs)? {
            Ending::Ended(reaped) => self.ended.insert(reaped).status,
            Ending::TimedOut(reaped) => {
                (self.ended, self.timed_out) = (Some(reaped), true);
                let limit = terminal::duration(job.spec.timeout_ms.unwrap_or_default());
                return Err(Error::failed(format!("the command ran past its timeout of {limit}")));
            }
            Ending::Unstarted(error) => {
                let code = if error.kind() == std::io::ErrorKind::NotFound { 127 } else { 126 };
                self.status = Some(ExitStatus::from_raw(code << 8));
                return Err(Error::unavailable(format!("cannot run {}: {error}", argv[0])).hint(
                    match argv[0].contains(' ') {
                        true => "to use a shell's syntax, wrap the command in sh -c '…'",
                        false => "check its name, its mode and PATH",
                    },
                ));
            }
        };
        self.status = Some(status).filter(|status| !status.success());
        match (status.code(), status.signal()) {
            (Some(0), _) => Ok(()),
            (Some(code), _) => Err(Error::failed(format!("the command exited with code {code}"))),
            (None, signal) => Err(Error::failed(format!(
                "the command was ended by {}",
                signals::name(signal.unwrap_or_default())
            ))),
        }
    }

    /// Moves the staged outputs to their places.
    pub(super) fn publish(&mut self) -> Result<()> {
        let workspace = self.execution.workspace;
        for (staging, path) in self.staged.drain(..) {
            let (new, place) = (staging.path().join("output"), workspace.locate(path));
            // A file replaces a file, as a command's would. A folder may hold anything of the user's.
            if place.is_dir() || (new.is_dir() && files::occupied(&place)) {
                let selection = Selection::default();
                let content = |place| {
                    Ok::<_, Error>(
                        Scanner::new(&selection).scan(path, place)?.map(|scan| scan.artifact.object()),
                    )
                };
                if content(&place)? == content(&new)? {
                    fs::rename(&place, staging.path().join("old")).doing("move", &place)?;
                } else {
                    let shelved = files::set_aside(&place, workspace.shelf())?;
                    terminal::warn(format_args!("what stood at {path} is now at {}", shelved.display()));
                }
            }
            fs::rename(&new, &place).doing("write", &place)?;
        }
        Ok(())
    }

    pub(super) fn failure(&self, error: Error) -> Failure {
        let mut failure = Failure { status: self.status, ..error.into() };
        failure.error.message = self.execution.secrets.masked(&failure.error.message);
        if self.timed_out {
            failure.cause = Cause::TimedOut;
        }
        failure
    }
}

//! All that a stage may touch while it runs. It never sees the ledger.
//!
//! This file has its inputs, outputs and events. `programs.rs` and `contained.rs` start programs for it.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::ExitStatus,
    time::Instant,
};

use ledger_schema::{
    Artifact, Body, Digest, ObjectRef, ObjectType, StageName, StagePath,
    body::{Cause, ImageResolved, Spec},
};
use stagelog_replay::history::Success;
use tempfile::TempDir;

use super::{Execution, Failure, Purpose, Recording, RunOptions};
use crate::{
    base::{
        error::{Doing as _, Error, Result},
        notice,
        os::{files, files::OWN_PREFIX},
    },
    host::{
        arithmetic::Calculator,
        docker,
        runners::{Echo, Launch, Logs, Usage},
    },
    store::{
        objects,
        objects::{Objects, Scan, Scanner, Selection},
    },
};

pub struct Context<'a> {
    pub(super) execution: &'a Execution<'a>,
    pub(super) launch: &'a Launch,
    pub(super) echo: Echo<'a>,
    pub(super) began: Instant,
    /// Outputs that are written, and wait to be moved to their places.
    staged: Vec<(TempDir, &'a StagePath)>,
    pub(super) timed_out: bool,
    /// What a shell would report for the command, if it failed.
    pub(super) status: Option<ExitStatus>,
    /// Absent until it starts a program.
    pub(super) usage: Option<Usage>,
    pub(super) logs: Logs,
    /// Those that are not in the ledger yet.
    pub(super) reports: Vec<Body>,
    pub(super) reused: bool,
}

/// An input, as it was hashed.
pub struct Input<'a> {
    pub place: PathBuf,
    pub scan: &'a Scan,
}

impl<'a> Context<'a> {
    pub(super) fn new(execution: &'a Execution<'a>, launch: &'a Launch, echo: Echo<'a>) -> Self {
        let (staged, reports, logs, status, usage, timed_out, reused) = Default::default();
        Self {
            execution,
            launch,
            echo,
            began: Instant::now(),
            staged,
            timed_out,
            status,
            usage,
            logs,
            reports,
            reused,
        }
    }

    pub fn spec(&self) -> &'a Spec {
        &self.execution.job.spec
    }

    pub fn stage(&self) -> &'a StageName {
        &self.execution.job.name
    }

    pub fn run_options(&self) -> &'a RunOptions {
        self.execution.setup.run_options
    }

    pub fn is_forced(&self) -> bool {
        self.run_options().forced.contains(&self.execution.job.name)
    }

    /// What the stage may ask of the history. A replay has none, and so reuses nothing.
    pub fn recording(&self) -> Option<&'a Recording<'a>> {
        match self.execution.setup.purpose {
            Purpose::Record(recording) => Some(recording),
            Purpose::Replay(..) => None,
        }
    }

    /// The run that is being replayed, and the store that holds its files.
    pub fn replayed(&self) -> Option<(&'a Success, &'a Objects)> {
        match self.execution.setup.purpose {
            Purpose::Record(_) => None,
            Purpose::Replay(run, objects) => Some((run, objects)),
        }
    }

    /// The stage's last successful run, or the run that is being replayed.
    pub fn last_run(&self) -> Result<Option<Success>> {
        self.recording().map_or_else(|| Ok(self.replayed().map(|(run, _)| run.clone())), Recording::last_run)
    }

    /// The user's own project, whose libraries may be loaded. A stranger's is not.
    pub fn trusted_project(&self) -> Option<&'a Path> {
        self.execution.setup.trusted_project
    }

    pub fn image(&self) -> Result<&'a ImageResolved> {
        self.execution
            .setup
            .image
            .ok_or_else(|| Error::unavailable("it needs its image").old_hint("leave out `--on local`"))
    }

    /// How a path in the settings is recorded.
    pub fn name(&self, path: &str) -> Result<StagePath> {
        Ok(self.execution.workspace.name(&self.spec().folder.join(path)?))
    }

    pub fn locate(&self, path: &StagePath) -> PathBuf {
        self.execution.workspace.locate(path)
    }

    /// The input that stands at `position` in [`super::Declaration::inputs`].
    pub fn input(&self, position: usize) -> Result<Input<'a>> {
        self.execution.input(position)
    }

    /// The input at a path in the settings.
    pub fn input_at(&self, path: &str) -> Result<Input<'a>> {
        let place = self.locate(&self.name(path)?).canonicalize().ok();
        let is_meant = |input: &Scan| self.locate(&input.artifact.path).canonicalize().ok() == place;
        self.input(self.execution.inputs.iter().position(is_meant).unwrap_or(usize::MAX))
    }

    /// The inputs that follow those of the spec.
    pub fn found_inputs(&self) -> Vec<Input<'a>> {
        (self.spec().inputs.len()..).map_while(|position| self.input(position).ok()).collect()
    }

    /// The inputs that some of the stage's patterns match.
    pub fn matches(&self, patterns: &[String]) -> Result<Vec<Input<'a>>> {
        let Execution { job, workspace, inputs, .. } = self.execution;
        let positions: BTreeMap<_, _> = inputs.iter().map(|input| &input.artifact.path).zip(0..).collect();
        let input = |path: &StagePath| {
            let position = positions
                .get(path)
                .ok_or_else(|| Error::failed(format!("{path} appeared while the stage ran")));
            self.input(*position?)
        };
        job.matches(patterns, workspace)?.iter().map(input).collect()
    }

    /// For a stage that [computes](crate::stage::Declaration::computes).
    pub fn calculator(&self) -> &'a Calculator {
        self.execution.calculator.as_ref().expect("the stage says that it computes")
    }

    /// Copies an input, as it was hashed, to a new place.
    pub fn copy(&self, input: &Input<'_>, to: &Path) -> Result<()> {
        objects::copy_scanned(input.scan, &input.place, to)
    }

    /// Hashes what is at `place`, as it would be hashed as the output `path`.
    pub fn look(&self, path: &StagePath, place: &Path) -> Result<Option<Scan>> {
        Scanner::new(&self.execution.workspace.output_selection(self.spec())?).scan(path, place)
    }

    pub fn changes(&self, recorded: &Artifact, now: &Scan) -> Vec<String> {
        Scan::changes(recorded, Some(now), self.execution.objects).iter().map(ToString::to_string).collect()
    }

    /// A folder for large temporary files.
    pub fn scratch(&self) -> Result<TempDir> {
        self.execution.objects.temporary()
    }

    /// A folder for work that a later run may take up. The stage removes it when it is done.
    pub fn lasting_scratch(&self, subject: &str) -> PathBuf {
        self.execution.objects.scratch().join(format!("resume-{:.32}", Digest::of(subject)))
    }

    /// Moves a file or folder out of a scratch folder, which may be on another file system.
    pub fn move_out(&self, from: &Path, to: &Path) -> Result<()> {
        if fs::rename(from, to).is_ok() {
            return Ok(());
        }
        let scan = Scanner::new(&Selection::default()).scan(&StagePath::project(), from)?;
        scan.map_or(Ok(()), |scan| objects::copy_scanned(&scan, from, to))
    }

    /// The name of the stage's one output, and a place to write it. It moves to its own place only
    /// if the stage succeeds or publishes it, so that a failure leaves nothing partial.
    pub fn output(&mut self) -> Result<(&'a StagePath, PathBuf)> {
        match self.spec().outputs.as_slice() {
            [output] => Ok((&output.path, self.stage_output(&output.path)?)),
            _ => Err(Error::bad_input("this kind of stage has exactly one output")),
        }
    }

    /// Like [`Self::output`], for one of several.
    pub fn stage_output(&mut self, path: &'a StagePath) -> Result<PathBuf> {
        // Only one process has an output at a time, so a folder of this name is that of a killed run.
        let name = format!("{OWN_PREFIX}-{:.12}", Digest::of(path.as_str()));
        let folder = files::parent(&self.destination(path)).to_owned();
        files::create_folder(&folder)?;
        files::remove(&folder.join(&name));
        let staging = tempfile::Builder::new()
            .prefix(&name)
            .rand_bytes(0)
            .tempdir_in(&folder)
            .doing("write in", &folder)?;
        let place = staging.path().join("output");
        self.staged.push((staging, path));
        Ok(place)
    }

    /// Where an output is written. One that is a link of the user's stands for its target.
    pub(super) fn destination(&self, path: &StagePath) -> PathBuf {
        let place = self.locate(path);
        let target = place
            .read_link()
            .ok()
            .filter(|_| self.recording().is_some() && !self.execution.job.declaration().makes_links);
        target
            .map(|target| place.canonicalize().unwrap_or(files::parent(&place).join(target)))
            .unwrap_or(place)
    }

    /// Moves the staged outputs to their places.
    pub fn publish(&mut self) -> Result<()> {
        for (staging, path) in std::mem::take(&mut self.staged) {
            let (new, place) = (staging.path().join("output"), self.destination(path));
            match (self.execution.job.declaration().command, self.execution.job.umask) {
                (Some(_), umask) => {
                    files::rebase_modes(&new, docker::UMASK, umask.unwrap_or_else(crate::base::os::umask))?
                }
                (None, Some(umask)) => files::set_modes(&new, umask)?,
                (None, None) => {}
            }
            // A command's file replaces a file, as it would on the host. Anything else there may be the user's.
            let is_replaced =
                self.execution.job.declaration().command.is_some() && place.is_file() && !new.is_dir();
            if place.is_symlink() {
                fs::remove_file(&place).doing("remove", &place)?;
            } else if files::occupied(&place) && !is_replaced {
                if self.is_expendable(path, &place, &new)? {
                    fs::rename(&place, staging.path().join("old")).doing("move", &place)?;
                } else {
                    self.set_aside(&place)?;
                }
            }
            fs::rename(&new, &place).doing("write", &place)?;
        }
        Ok(())
    }

    /// Whether all that is at `place` is also at `new`, or in the store.
    fn is_expendable(&self, path: &StagePath, place: &Path, new: &Path) -> Result<bool> {
        let content = |place| {
            Ok::<_, Error>(
                Scanner::new(&Selection::default()).scan(path, place)?.map(|scan| scan.artifact.object()),
            )
        };
        let old = content(place)?;
        Ok(files::is_empty_folder(place)
            || old.is_some_and(|old| self.execution.objects.has_whole(&old))
            || old == content(new)?)
    }

    /// Moves something of the user's out of the way, and says where it went.
    pub fn set_aside(&self, place: &Path) -> Result<()> {
        files::shelve(place, self.execution.workspace.shelf())
    }

    /// Keeps a copy of a file that is about to be replaced, and says where.
    pub fn keep_copy(&self, file: &Path) -> Result<()> {
        let scratch = self.scratch()?;
        let copy = scratch.path().join(file.file_name().unwrap_or_default());
        fs::copy(file, &copy).doing("copy", file)?;
        let kept = files::set_aside(&copy, self.execution.workspace.shelf())?;
        notice::warn(format_args!("what stood at {} is now at {}", file.display(), kept.display()));
        Ok(())
    }

    /// Stores evidence that an event will refer to.
    pub fn store(&self, bytes: &[u8]) -> Result<ObjectRef> {
        let batch = self.execution.objects.batch();
        let object = batch.put_bytes(ObjectType::File, bytes)?;
        batch.commit().map(|()| object)
    }

    /// Stores several files of evidence, and waits for the disk only once.
    pub fn store_all<'b>(&self, files: impl IntoIterator<Item = &'b [u8]>) -> Result<()> {
        self.execution.objects.store_all(files)
    }

    /// Adds an event to the stage's record.
    pub fn emit(&mut self, body: impl Into<Body>) {
        let body = body.into();
        self.reused |= matches!(body, Body::HardlinkReused(_) | Body::EngineResumed(_));
        self.reports.push(body);
    }

    /// Makes the events so far durable, so that they outlast a kill.
    pub fn commit(&mut self) -> Result<()> {
        self.recording().map_or(Ok(()), |recording| recording.append(std::mem::take(&mut self.reports)))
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

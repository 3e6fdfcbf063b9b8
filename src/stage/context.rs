//! All that a stage may touch while it runs. It never sees the ledger.
//!
//! This file has the stage's settings, inputs, scratch folders and events. `staging.rs` has its outputs, and
//! `programs.rs` and `contained.rs` start programs for it.

use std::{
    collections::BTreeMap,
    mem,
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

use super::{
    Execution, Failure, MaskedError, Purpose, Recording, RunOptions, StageInputError, staging::StagedOutput,
};
use crate::{
    base::{
        error::{Error, Result},
        os::files,
    },
    host::{
        arithmetic::Calculator,
        runners::{Echo, Launch, Logs, Usage},
    },
    store::objects::{self, Objects, Scan, Scanner, Selection},
};

/// What [`Kind::run`](super::Kind::run) works through. The same code runs in a recording and in a replay, so a
/// kind must reach its files only by the places that the context gives.
///
/// A simple kind reads [`Self::input`], writes to the place that [`Self::output`] gives, and reports what it
/// found with [`Self::emit`].
pub struct Context<'a> {
    pub(super) execution: &'a Execution<'a>,
    pub(super) launch: &'a Launch,
    pub(super) echo: Echo<'a>,
    pub(super) began: Instant,
    /// The outputs that wait to be moved to their places.
    pub(super) staged: Vec<StagedOutput<'a>>,
    pub(super) timed_out: bool,
    /// What a shell would report for the command, if it failed.
    pub(super) failed_status: Option<ExitStatus>,
    /// What the stage's programs have used. It is `None` until the stage starts one.
    pub(super) usage: Option<Usage>,
    pub(super) logs: Logs,
    /// The emitted events that are not in the ledger yet.
    pub(super) reports: Vec<Body>,
    pub(super) reused: bool,
    /// What went wrong without failing the stage, with secrets masked.
    pub(super) warnings: Vec<String>,
}

/// An input, as it was hashed.
pub struct Input<'a> {
    /// Where the input can be read on this host.
    pub place: PathBuf,
    /// Its recorded path, its digest, and for a folder the list of its files.
    pub scan: &'a Scan,
}

impl<'a> Context<'a> {
    pub(super) fn new(execution: &'a Execution<'a>, launch: &'a Launch, echo: Echo<'a>) -> Self {
        Self {
            execution,
            launch,
            echo,
            began: Instant::now(),
            staged: Vec::new(),
            timed_out: false,
            failed_status: None,
            usage: None,
            logs: Logs::default(),
            reports: Vec::new(),
            reused: false,
            warnings: Vec::new(),
        }
    }

    /// Returns the stage's spec, which has the keys that all kinds share, such as its outputs and variables.
    pub fn spec(&self) -> &'a Spec {
        &self.execution.job.spec
    }

    /// Returns the stage's name.
    pub fn stage(&self) -> &'a StageName {
        &self.execution.job.name
    }

    /// Returns the flags that the user gave for this run, such as `--device`.
    pub fn run_options(&self) -> &'a RunOptions {
        self.execution.setup.run_options
    }

    /// Says whether the user forced this stage. It must then do its work, and reuse no earlier result.
    pub fn is_forced(&self) -> bool {
        self.run_options().forced.contains(self.stage())
    }

    /// Returns the way to ask about the ledger's history. A replay gets `None`, and so reuses nothing.
    pub fn recording(&self) -> Option<&'a Recording<'a>> {
        match self.execution.setup.purpose {
            Purpose::Record(recording) => Some(recording),
            Purpose::Replay(..) => None,
        }
    }

    /// Returns the run that is being replayed and the store that holds its files, or `None` in a recording.
    pub fn replayed(&self) -> Option<(&'a Success, &'a Objects)> {
        match self.execution.setup.purpose {
            Purpose::Record(_) => None,
            Purpose::Replay(run, objects) => Some((run, objects)),
        }
    }

    /// Returns the stage's last successful run if it has one, or in a replay the run that is being replayed.
    pub fn last_run(&self) -> Result<Option<Success>> {
        match self.execution.setup.purpose {
            Purpose::Record(recording) => recording.last_run_of(self.stage()),
            Purpose::Replay(run, _) => Ok(Some(run.clone())),
        }
    }

    /// Returns the user's own project, from which libraries may be loaded. It is `None` in a replay of a run
    /// that the user does not trust.
    pub fn trusted_project(&self) -> Option<&'a Path> {
        self.execution.setup.trusted_project
    }

    /// Returns the image that the key `image` names. It fails if this run has none, as in `replay --on local`.
    pub fn image(&self) -> Result<&'a ImageResolved> {
        Ok(self.execution.setup.image.ok_or(StageInputError::NoImage)?)
    }

    /// Turns a path in the settings, which starts from the stage's folder, into the path that is recorded.
    pub fn name(&self, path: &str) -> Result<StagePath> {
        Ok(self.execution.workspace.name(&self.spec().folder.join(path)?))
    }

    /// Returns where a recorded path is on this host: in the project, or in a replay's copy of it.
    pub fn locate(&self, path: &StagePath) -> PathBuf {
        self.execution.workspace.locate(path)
    }

    /// Returns the input that stands at `position` in [`super::Declaration::inputs`], counted from 0.
    pub fn input(&self, position: usize) -> Result<Input<'a>> {
        let scan = self.execution.inputs.get(position).ok_or(StageInputError::NotInSpec)?;
        Ok(self.execution.located(scan))
    }

    /// Returns the input that a path in the settings names. It fails if that is none of the stage's inputs.
    pub fn input_at(&self, path: &str) -> Result<Input<'a>> {
        // Real paths are compared, since one file may have several names.
        let wanted = self.locate(&self.name(path)?).canonicalize().ok();
        for input in self.all_inputs() {
            if input.place.canonicalize().ok() == wanted {
                return Ok(input);
            }
        }
        Err(StageInputError::NotInSpec.into())
    }

    /// Returns the inputs that the spec does not list: first those of [`super::Declaration::referred_inputs`],
    /// and then, sorted by path, those that the declaration's patterns and search found.
    pub fn found_inputs(&self) -> Vec<Input<'a>> {
        let spec = self.spec();
        let found = self.all_inputs().skip(spec.inputs.len());
        found.filter(|input| !spec.reads_only_keys_of(&input.scan.artifact.path)).collect()
    }

    pub(super) fn all_inputs(&self) -> impl Iterator<Item = Input<'a>> + use<'a> {
        let execution = self.execution;
        execution.inputs.iter().map(|scan| execution.located(scan))
    }

    /// Returns the inputs that `patterns` match, sorted by path. Each pattern must be one of
    /// [`super::Declaration::patterns`], so that its files were hashed before the stage began.
    pub fn matches(&self, patterns: &[String]) -> Result<Vec<Input<'a>>> {
        let execution = self.execution;
        let hashed: BTreeMap<_, _> =
            execution.inputs.iter().map(|scan| (&scan.artifact.path, scan)).collect();
        let mut inputs = Vec::new();
        for path in execution.job.matches(patterns, execution.workspace)? {
            let Some(&scan) = hashed.get(&path) else {
                return Err(StageInputError::Appeared { path }.into());
            };
            inputs.push(execution.located(scan));
        }
        Ok(inputs)
    }

    /// Returns the built-in arithmetic, on the backend and device of this run.
    ///
    /// # Panics
    ///
    /// Panics unless the kind sets [`super::Declaration::computes`].
    pub fn calculator(&self) -> &'a Calculator {
        self.execution.calculator.as_ref().expect("the stage says that it computes")
    }

    /// Copies an input to the new place `to`. Of a folder, only the files that were hashed are copied.
    pub fn copy(&self, input: &Input<'_>, to: &Path) -> Result<()> {
        objects::copy_scanned(input.scan, &input.place, to)
    }

    /// Hashes what is at `place` as if it were the output `path`, and stores nothing. Returns `None` if nothing
    /// is there.
    pub fn look(&self, path: &StagePath, place: &Path) -> Result<Option<Scan>> {
        let selection = self.execution.workspace.output_selection(self.spec())?;
        Scanner::new(&selection).scan(path, place)
    }

    /// Says in words how `now` differs from a recorded file or folder. The list is empty if they are the same.
    pub fn changes(&self, recorded: &Artifact, now: &Scan) -> Vec<String> {
        let changes = Scan::changes(recorded, Some(now), self.execution.objects);
        changes.iter().map(ToString::to_string).collect()
    }

    /// Makes an empty folder for large temporary files, beside the store. It is removed when it is dropped.
    pub fn scratch(&self) -> Result<TempDir> {
        self.execution.objects.temporary()
    }

    /// Names a folder for work that a later run may take up, such as a partial download. The same `subject`
    /// gives the same folder. The stage makes it, and removes it when it is done.
    pub fn lasting_scratch(&self, subject: &str) -> PathBuf {
        self.execution.objects.scratch().join(format!("resume-{:.32}", Digest::of(subject)))
    }

    /// Moves a file or folder out of a scratch folder to the new place `to`. If the two are on different file
    /// systems it is copied, and the original goes when the scratch folder does.
    pub fn move_out(&self, from: &Path, to: &Path) -> Result<()> {
        if files::move_to(from, to).is_ok() {
            return Ok(());
        }
        match Scanner::new(&Selection::default()).scan(&StagePath::project(), from)? {
            Some(scan) => objects::copy_scanned(&scan, from, to),
            None => Ok(()),
        }
    }

    /// Puts a file of evidence into the store, and returns the reference by which an event names it.
    pub fn store(&self, bytes: &[u8]) -> Result<ObjectRef> {
        let batch = self.execution.objects.batch();
        let object = batch.put_bytes(ObjectType::File, bytes)?;
        batch.commit()?;
        Ok(object)
    }

    /// Puts several files of evidence into the store, and waits for the disk only once.
    pub fn store_all<'b>(&self, files: impl IntoIterator<Item = &'b [u8]>) -> Result<()> {
        self.execution.objects.store_all(files)
    }

    /// Adds an event to the stage's record. It is appended when the stage ends, even if the stage fails, or
    /// earlier by [`Self::commit`]. A replay appends none, and compares them with the recorded ones.
    pub fn emit(&mut self, body: impl Into<Body>) {
        let body = body.into();
        if matches!(body, Body::HardlinkReused(_) | Body::EngineResumed(_)) {
            self.reused = true;
        }
        self.reports.push(body);
    }

    /// Appends the events emitted so far, so that they outlast a kill. In a replay, it does nothing.
    pub fn commit(&mut self) -> Result<()> {
        match self.recording() {
            Some(recording) => recording.append(mem::take(&mut self.reports)),
            None => Ok(()),
        }
    }

    /// Turns the error that ended the stage into its failure.
    pub(super) fn failure(&self, error: Error) -> Failure {
        let failure = Failure::from(error);
        Failure {
            // The error's text will be signed into the ledger, and may quote anything that the stage saw.
            error: MaskedError::new(failure.error, &self.execution.secrets).into(),
            cause: if self.timed_out { Cause::TimedOut } else { failure.cause },
            status: self.failed_status,
        }
    }
}

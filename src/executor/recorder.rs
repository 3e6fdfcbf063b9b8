//! Runs a stage in the user's project, and writes down what happened.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::{fs::FileTypeExt as _, process::ExitStatusExt as _},
    path::PathBuf,
};

use ledger_schema::{
    Body, Draft, StagePath,
    body::{Evidence, StageFailed, StageFinished, StageStarted},
};
use stagelog_replay::history::Success;
use tempfile::TempDir;

use super::{Execution, Failure, Job, Outcome, Purpose, Workspace};
use crate::{
    error::Result,
    ledger::{Claims, Writer},
    objects::Secrets,
    os::files,
    runners::{Echo, Launch},
};

pub struct Recorder<'a> {
    pub writer: &'a Writer<'a>,
    pub workspace: &'a Workspace,
}

/// How a pipeline's stage starts: with folders for its outputs, and without its last outputs.
pub struct Rerun<'a> {
    pub last: Option<&'a Success>,
}

impl Recorder<'_> {
    /// Waits until the job's outputs are this process's alone.
    pub fn claim(&self, job: &Job) -> Result<Claims> {
        self.writer.ledger().claim(self.writer.run(), job.spec.outputs.iter().map(|output| &output.path))
    }

    /// Runs the job. The outer error means that the ledger could not take its record.
    pub fn record(
        &self,
        job: &Job,
        _: &Claims,
        rerun: Option<Rerun<'_>>,
        echo: Echo<'_>,
    ) -> Result<Result<Evidence, Box<Failure>>> {
        let mut moved = MovedOutputs::default();
        let prepare = || {
            rerun.map_or(Ok(()), |rerun| self.clear_the_way(job, rerun.last, &mut moved))?;
            let secrets = Secrets::from_environment(&job.spec.secrets, Some(&self.writer.key().path))?;
            Execution::prepare(job, self.workspace, self.writer.ledger().objects(), secrets, Purpose::Record)
        };
        let execution = match prepare() {
            Ok(execution) => execution,
            Err(error) => return self.fail(job, error.into(), Vec::new(), None),
        };

        let launch = Launch::default();
        let mut environment = execution.environment(&launch);
        environment.piped_stdin = matches!(echo, Echo::Streams) && stdin_has_data();
        let started = StageStarted::builder()
            .spec(job.spec.clone())
            .inputs(execution.inputs().iter().map(|input| input.artifact.clone()).collect())
            .folders(self.standing_folders(job))
            .environment(environment)
            .maybe_pipeline(job.pipeline.clone());
        self.append(job, vec![started.build().into()])?;

        let Outcome { result, mut reports, evidence } = execution.run(&launch, echo);
        let products = match result {
            Ok(products) => products,
            Err(failure) => return self.fail(job, failure, reports, Some(evidence)),
        };
        moved.discard();
        let outputs = products.outputs.into_iter().map(|output| output.artifact).collect();
        reports.push(
            StageFinished::builder()
                .outputs(outputs)
                .leftovers(products.leftovers)
                .evidence(evidence.clone())
                .build()
                .into(),
        );
        self.append(job, reports)?;
        Ok(Ok(evidence))
    }

    fn fail(
        &self,
        job: &Job,
        failure: Failure,
        mut reports: Vec<Body>,
        evidence: Option<Evidence>,
    ) -> Result<Result<Evidence, Box<Failure>>> {
        let failed = StageFailed::builder()
            .cause(failure.cause)
            .message(&failure.error.message)
            .maybe_exit_code(failure.status.and_then(|status| status.code()))
            .maybe_signal(failure.status.and_then(|status| status.signal()))
            .maybe_evidence(evidence);
        reports.push(failed.build().into());
        self.append(job, reports)?;
        Ok(Err(failure.into()))
    }

    fn append(&self, job: &Job, bodies: Vec<Body>) -> Result<()> {
        self.writer
            .append(bodies.iter().map(|body| Draft::witnessed(body).about(job.name.clone())).collect())
            .map(drop)
    }

    /// A replay starts with no outputs, so a rerun should too. Only what is exactly as the last run
    /// left it is moved: anything else may be the user's, or a checkpoint to resume from.
    fn clear_the_way(&self, job: &Job, last: Option<&Success>, moved: &mut MovedOutputs) -> Result<()> {
        let objects = self.writer.ledger().objects();
        for output in &job.spec.outputs {
            let place = self.workspace.locate(&output.path);
            files::create_folder(files::parent(&place))?;
            let Some(last) = last else { continue };
            let recorded = last.finished.outputs.iter().find(|recorded| recorded.path == output.path);
            // With no patterns, so that a folder which also holds excluded files does not match.
            let mut whole = job.spec.clone();
            whole.exclude.clear();
            if let Some(recorded) = recorded.filter(|_| !place.is_symlink())
                && self.workspace.changes(&whole, recorded, objects)?.is_empty()
            {
                let holder = files::temporary_in(objects.scratch())?;
                // Across file systems it stays, and the stage must overwrite it.
                if fs::rename(&place, holder.path().join("output")).is_ok() {
                    moved.0.push((holder, place.clone()));
                }
            }
            if last.started.folders.contains(&output.path) && !files::occupied(&place) {
                files::create_folder(&place)?;
            }
        }
        Ok(())
    }

    /// For each output, the deepest folder on its path that exists.
    fn standing_folders(&self, job: &Job) -> Vec<StagePath> {
        let deepest = |output: &ledger_schema::body::Output| {
            let above = std::iter::successors(Some(output.path.clone()), |path| path.join("..").ok());
            above
                .take_while(|path| *path != StagePath::project())
                .find(|path| self.workspace.locate(path).is_dir())
        };
        job.spec.outputs.iter().filter_map(deepest).collect::<BTreeSet<_>>().into_iter().collect()
    }
}

/// The last run's outputs, while the stage runs again. They return if nothing took their place.
#[derive(Default)]
struct MovedOutputs(Vec<(TempDir, PathBuf)>);

impl MovedOutputs {
    fn discard(mut self) {
        self.0.clear();
    }
}

impl Drop for MovedOutputs {
    fn drop(&mut self) {
        for (holder, place) in &self.0 {
            // Succeeds only for an empty folder.
            let _ = fs::remove_dir(place);
            if !files::occupied(place) {
                let _ = fs::rename(holder.path().join("output"), place);
            }
        }
    }
}

fn stdin_has_data() -> bool {
    let stdin = fs::metadata("/proc/self/fd/0").map(|metadata| metadata.file_type());
    stdin.is_ok_and(|kind| kind.is_file() || kind.is_fifo())
}

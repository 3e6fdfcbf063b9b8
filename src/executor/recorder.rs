//! Runs a stage in the user's project, and writes down what happened.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::{fs::FileTypeExt as _, process::ExitStatusExt as _},
};

use ledger_schema::{
    Body, Draft, StagePath,
    body::{Evidence, StageFailed, StageFinished, StageStarted},
};
use stagelog_replay::history::Success;

use super::{Execution, Failure, Job, Outcome, Purpose, Workspace, displaced::Displaced};
use crate::{
    error::Result,
    ledger::{Claims, Writer},
    objects::Secrets,
    os::files,
    runners::{Echo, Launch},
    terminal,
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
        let mut displaced = Displaced::default();
        let prepare = || {
            rerun.map_or(Ok(()), |rerun| self.clear_the_way(job, rerun.last, &mut displaced))?;
            let secrets = Secrets::from_environment(&job.spec.secrets, Some(&self.writer.key().path))?;
            Execution::prepare(job, self.workspace, self.writer.ledger().objects(), secrets, Purpose::Record)
        };
        let execution = match prepare() {
            Ok(execution) => execution,
            Err(error) => return self.fail(job, error.into(), Vec::new(), None),
        };

        if let loose @ [_, ..] = execution.loose_links().as_slice() {
            let (name, loose) = (&job.name, terminal::some_of(loose, 3));
            terminal::warn(format_args!(
                "{name} has links to what is not its input, and so is not recorded: {loose}"
            ));
        }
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
        displaced.discard();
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

    fn clear_the_way(&self, job: &Job, last: Option<&Success>, displaced: &mut Displaced) -> Result<()> {
        for output in &job.spec.outputs {
            files::create_folder(files::parent(&self.workspace.locate(&output.path)))?;
        }
        last.map_or(Ok(()), |last| {
            displaced.take(&job.spec, last, self.workspace, self.writer.ledger().objects())
        })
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

fn stdin_has_data() -> bool {
    let stdin = fs::metadata("/proc/self/fd/0").map(|metadata| metadata.file_type());
    stdin.is_ok_and(|kind| kind.is_file() || kind.is_fifo())
}

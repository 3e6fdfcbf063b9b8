//! Runs a stage in the user's project, and writes down what happened.

use std::{
    fs,
    os::unix::{fs::FileTypeExt as _, process::ExitStatusExt as _},
};

use ledger_schema::{
    Body, StagePath,
    body::{Evidence, ImageResolved, SourceAcquired, StageFailed, StageFinished, StageStarted},
};

use stagelog_replay::{history::Success, protocol};

use super::{
    Execution, Failure, Job, Outcome, Products, Purpose, ReadSpec, Recording, RunOptions, RunSetup,
    Workspace, displaced::Displaced, locks::Guard, preflight,
};
use crate::{
    base::{
        error::{Doing as _, Error, Result},
        hashing, notice,
        os::files,
        text,
    },
    host::{
        docker,
        runners::{Echo, Launch, trace},
    },
    stage::Outputs,
    store::{
        ledger::{Ledger, Reservation, Writer},
        objects::Secrets,
    },
};

pub struct Recorder<'a> {
    pub writer: &'a Writer<'a>,
    pub workspace: &'a Workspace,
    pub run_options: &'a RunOptions,
    pub read_spec: ReadSpec,
}

/// A run whose record is durable.
pub enum Recorded {
    Ran(Evidence),
    Reused(Evidence),
    Failed(Box<Failure>),
}

impl Recorder<'_> {
    /// Waits until what the job writes is this process's alone.
    pub fn claim(&self, job: &Job) -> Result<Reservation> {
        self.writer.ledger().claim(self.writer.run(), job.places())
    }

    /// Runs the job. An error means that the ledger could not take its record.
    pub fn record(&self, job: &Job, _: &Reservation, echo: Echo<'_>) -> Result<Recorded> {
        let recording = Recording { writer: self.writer, stage: &job.name };
        let mut displaced = Displaced::default();
        self.withdraw_verdict(job)?;
        let (locks, last) = recording.circumstances()?;
        let guard =
            Guard { job, recording: &recording, workspace: self.workspace, locks, read_spec: self.read_spec };
        let checked = guard.admit(self.run_options.relock).and_then(|()| self.check_host(job, &recording));
        let image = match checked.and_then(|()| self.image(job)) {
            Ok(image) => image,
            Err(error) => return fail(&recording, error.into(), Vec::new(), None),
        };
        let mut prepare = || {
            if job.pipeline.is_some() {
                self.clear_the_way(job, &recording, last.as_ref(), &mut displaced)?;
            }
            let secrets = Secrets::from_environment(&job.spec.secrets, Some(&self.writer.key().path))?;
            let setup = RunSetup {
                purpose: Purpose::Record(&recording),
                run_options: self.run_options,
                image: image.as_ref(),
                trusted_project: Some(self.workspace.root()),
            };
            Execution::prepare(job, self.workspace, self.writer.ledger().objects(), secrets, setup)
        };
        let execution = match prepare() {
            Ok(execution) => execution,
            Err(error) => return fail(&recording, error.into(), Vec::new(), None),
        };
        if let loose @ [_, ..] = execution.loose_links().as_slice() {
            let (name, loose) = (&job.name, text::some_of(loose, 3));
            notice::warn(format_args!(
                "{name} has links to what is not its input, and so is not recorded: {loose}"
            ));
        }

        let scratch = job.trace.as_ref().map(|_| self.writer.ledger().objects().temporary()).transpose()?;
        let trace = scratch.as_ref().map(|scratch| trace::Plan {
            roots: vec![self.workspace.root().into()],
            folder: scratch.path().into(),
        });
        let launch = Launch { umask: job.umask, trace, ..Launch::default() };
        let mut environment = execution.environment(&launch);
        environment.piped_stdin = matches!(echo, Echo::Streams) && image.is_none() && stdin_has_data();
        let started = StageStarted::builder()
            .spec(job.spec.clone())
            .inputs(execution.inputs().iter().map(|input| input.artifact.clone()).collect())
            .maybe_image(image.clone())
            .requirements(job.requirements.clone())
            .folders(execution.folders())
            .environment(environment)
            .maybe_pipeline(job.pipeline.clone())
            .pinned_umask(job.umask.is_some())
            .maybe_trace(job.trace.clone())
            .slurm(job.slurm.clone())
            .build();
        guard.watch(execution.inputs())?;
        if job.spec.lock.is_some() || protocol::downloads(&job.spec) {
            // The lock may be younger than this process's chain.
            self.writer.end_chain();
        }
        recording.announce(&started, last.as_ref())?;

        let Outcome { result, mut reports, evidence, reused } = execution.run(&launch, echo);
        let complete = |mut products: Products| {
            if let Some((terms, plan)) = job.trace.as_ref().zip(launch.trace.as_ref()) {
                let found = execution.complete(started, terms, &plan.read()?)?;
                guard.watch(&found.inputs)?;
                recording.announce(&found.started, last.as_ref().filter(|_| job.spec.outputs.is_empty()))?;
                products.outputs.extend(found.outputs);
            }
            Ok::<_, Error>(products)
        };
        let products = match result.and_then(|products| Ok(complete(products)?)) {
            Ok(products) => products,
            Err(failure) => return fail(&recording, failure, reports, Some(evidence)),
        };
        let outputs = products.outputs.into_iter().map(|output| output.artifact).collect();
        let finished = StageFinished::builder().outputs(outputs).leftovers(products.leftovers);
        reports.push(finished.evidence(evidence.clone()).build().into());
        recording.append(reports)?;
        displaced.discard();
        Ok(if reused { Recorded::Reused(evidence) } else { Recorded::Ran(evidence) })
    }

    /// An earlier PASS must not be taken for that of a run which fails, or is blocked.
    pub fn withdraw_verdict(&self, job: &Job) -> Result<()> {
        if !job.declaration().gives_verdict {
            return Ok(());
        }
        let places = job
            .spec
            .outputs
            .iter()
            .filter_map(|output| self.workspace.locate(&output.path).canonicalize().ok());
        for place in places.filter(|place| place.is_file()) {
            if self.writer.ledger().objects().has(&hashing::hash_file(&place)?) {
                fs::remove_file(&place).doing("remove", &place)?;
            } else {
                files::shelve(&place, self.workspace.shelf())?;
            }
        }
        Ok(())
    }

    fn check_host(&self, job: &Job, recording: &Recording<'_>) -> Result<()> {
        let Some(checked) = preflight::read(&job.requirements, &job.gpus(self.run_options.device), |path| {
            self.workspace.locate(path)
        }) else {
            return Ok(());
        };
        recording.append(vec![checked.clone().into()])?;
        preflight::judge(&checked)
    }

    /// A command that is recorded by itself may also name a reference, which is resolved now.
    fn image(&self, job: &Job) -> Result<Option<ImageResolved>> {
        let Some(name) = &job.spec.image else { return Ok(None) };
        match pinned_image(name, self.writer.ledger())? {
            None if job.pipeline.is_none() => docker::Engine::connect()?.require(name).map(Some),
            None => Err(Error::unavailable(format!("the stage {name} has given no image"))),
            image => Ok(image),
        }
    }

    /// A pipeline's stage starts with folders for its outputs, and without its last outputs.
    fn clear_the_way(
        &self,
        job: &Job,
        recording: &Recording<'_>,
        last: Option<&Success>,
        displaced: &mut Displaced,
    ) -> Result<()> {
        for output in &job.spec.outputs {
            let place = self.workspace.locate(&output.path);
            // Writing through it would change the data set that it was made to spare.
            if place.is_symlink()
                && !job.declaration().makes_links
                && is_linked_source(&output.path, recording)?
            {
                fs::remove_file(&place).doing("remove", &place)?;
            }
            let folder = files::parent(&place);
            job.umask.map_or_else(
                || files::create_folder(folder),
                |umask| files::create_folder_under(folder, umask),
            )?;
        }
        let last = last.filter(|_| job.declaration().outputs != Outputs::Candidate);
        last.map_or(Ok(()), |last| {
            displaced.take(&job.spec, last, self.workspace, self.writer.ledger().objects())
        })
    }
}

fn is_linked_source(path: &StagePath, recording: &Recording<'_>) -> Result<bool> {
    let mut sources =
        recording.last_runs()?.filter_map(|run| run.reported::<SourceAcquired>(SourceAcquired::KIND).next());
    Ok(sources.any(|source| source.linked && source.path == path.as_str()))
}

/// The image that the stage of this name last resolved or built.
pub fn pinned_image(stage: &str, ledger: &Ledger) -> Result<Option<ImageResolved>> {
    let Ok(name) = stage.parse() else { return Ok(None) };
    Ok(ledger.locked(|locked| locked.stage(&name))?.and_then(|stage| stage.success?.image()))
}

fn fail(
    recording: &Recording<'_>,
    failure: Failure,
    mut reports: Vec<Body>,
    evidence: Option<Evidence>,
) -> Result<Recorded> {
    let failed = StageFailed::builder()
        .cause(failure.cause)
        .message(&failure.error.message)
        .maybe_exit_code(failure.status.and_then(|status| status.code()))
        .maybe_signal(failure.status.and_then(|status| status.signal()))
        .maybe_evidence(evidence);
    reports.push(failed.build().into());
    recording.append(reports)?;
    Ok(Recorded::Failed(failure.into()))
}

fn stdin_has_data() -> bool {
    let stdin = fs::metadata("/proc/self/fd/0").map(|metadata| metadata.file_type());
    stdin.is_ok_and(|kind| kind.is_file() || kind.is_fifo())
}

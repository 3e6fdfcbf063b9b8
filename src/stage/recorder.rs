//! Runs a stage in the user's project, and writes down what happened.

use std::{
    fs,
    os::unix::{fs::FileTypeExt as _, process::ExitStatusExt as _},
    path::{Path, PathBuf},
};

use ledger_schema::{
    Body, RunId, StagePath,
    body::{
        Evidence, ImageResolved, KeptBecause, KeptOutput, SourceAcquired, StageFailed, StageFinished,
        StageStarted,
    },
};
use stagelog_replay::{history::Success, protocol};
use tempfile::TempDir;

use super::{
    Execution, Failure, Job, MaskedError, Products, Purpose, ReadSpec, Recording, RunCacheError, RunOptions,
    RunSetup, StageInputError, Workspace,
    locks::ProtocolGuard,
    preflight,
    recording::StartingPoint,
    reuse::CachedRun,
    rules,
    start::Start,
    steps::{Resumption, RunWatch, WatchSummary},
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
    store::{
        ledger::{Ledger, Reservation, StageUse, Writer},
        objects::{Objects, Secrets},
    },
};

/// Runs stages in the user's project, and appends their records.
#[derive(Clone, Copy)]
pub struct Recorder<'a> {
    pub writer: &'a Writer<'a>,
    pub workspace: &'a Workspace,
    pub run_options: &'a RunOptions,
    pub read_spec: ReadSpec,
}

/// A run whose record is durable.
pub enum RecordedRun {
    Ran(Evidence),
    Reused(Evidence),
    Failed(Box<Failure>),
}

/// What the checks before a stage have found.
struct StageAdmission {
    /// The image that the stage will run in.
    image: Option<ImageResolved>,
    /// The run that meets each of its rules.
    judged: Vec<RunId>,
}

/// All that a run has once its outputs are cleared.
struct RunBeginning<'a> {
    start: Start,
    judged: Vec<RunId>,
    guard: &'a ProtocolGuard<'a>,
    last_run: Option<&'a Success>,
}

impl Recorder<'_> {
    /// Waits until the job's name and what it writes are this process's alone, and nobody writes what it reads.
    pub fn reserve(&self, job: &Job) -> Result<Reservation> {
        // A folder that was only guessed to be an input may be where the runs of a sweep write, side by side.
        let inputs = job.spec.inputs.iter().filter(|input| !job.guessed_folders.contains(input));
        let inputs = inputs.chain(job.spec.parameter_files());
        let usage = StageUse {
            name: &job.name,
            outputs: job.written_paths().collect(),
            written: job.written_paths().flat_map(|path| self.names_of(path)).collect(),
            read: inputs.flat_map(|path| self.names_of(path)).collect(),
            is_fed_by_pipe: job.pipeline.is_none() && stdin_is_pipe(),
        };
        self.writer.ledger().reserve(self.writer.run(), &usage)
    }

    /// Returns where a path is, and where the links on it lead.
    fn names_of(&self, path: &StagePath) -> [PathBuf; 2] {
        let place = files::real_place(&self.workspace.locate(path));
        [place.canonicalize().unwrap_or_else(|_| place.clone()), place]
    }

    /// Runs the job, for which the caller holds the result of [`Self::reserve`]. A stage's failure is recorded,
    /// and returned as [`RecordedRun::Failed`]. An error means that the ledger could not take the record.
    pub fn record(&self, job: &Job, reservation: &Reservation, echo: Echo<'_>) -> Result<RecordedRun> {
        self.withdraw_verdict(job)?;
        let recording = Recording { writer: self.writer, stage: &job.name, reservation };
        let StartingPoint { locks, last_run } = recording.starting_point()?;
        let guard = ProtocolGuard {
            job,
            recording: &recording,
            workspace: self.workspace,
            locks,
            read_spec: self.read_spec,
        };
        let refuse = |error| record_failure(&recording, masked_failure(error, job), Vec::new(), None);

        let StageAdmission { image, judged } = match self.admit(job, &guard, &recording) {
            Ok(admission) => admission,
            Err(error) => return refuse(error),
        };
        let mut execution = match self.prepare(job, &recording, image.as_ref()) {
            Ok(execution) => execution,
            Err(error) => return refuse(error),
        };
        warn_of_loose_links(&execution);
        let cached = CachedRun::find(&execution, &recording)?;
        let resumption = match cached {
            Some(_) => None,
            None => Resumption::find(&execution, &recording, last_run.as_ref())?,
        };
        let starts_from_store = cached.is_some() || resumption.is_some();
        let start = match Start::prepare(&mut execution, &recording, last_run.as_ref(), starts_from_store) {
            Ok(start) => start,
            Err(error) => return refuse(error),
        };

        let beginning = RunBeginning { start, judged, guard: &guard, last_run: last_run.as_ref() };
        match (cached, self.run_options.origins.get(&job.name)) {
            // What stays at an output would be part of the stage's result, and was not part of the earlier run's.
            (Some(cached), _) if beginning.start.kept.is_empty() => {
                self.reuse(&execution, beginning, &cached)
            }
            (_, Some(origin)) => Err(RunCacheError::NotReusable { origin: origin.clone() }.into()),
            (_, None) => self.execute(&execution, beginning, resumption.as_ref(), echo),
        }
    }

    /// Takes away the output of a stage that gives a verdict. An earlier pass must not be taken for that of a
    /// run which fails, or is blocked.
    pub fn withdraw_verdict(&self, job: &Job) -> Result<()> {
        if !job.declaration().gives_verdict {
            return Ok(());
        }
        for output in &job.spec.outputs {
            // If the output is a link of the user's, the link stays and its target goes.
            let Ok(place) = self.workspace.locate(&output.path).canonicalize() else { continue };
            if !place.is_file() {
                continue;
            }
            if self.objects().check(&hashing::hash_file(&place)?).is_ok() {
                // The store has a sound copy of these bytes, so nothing is lost.
                fs::remove_file(&place).doing("remove", &place)?;
            } else {
                // The user may have written or edited this file.
                self.workspace.shelf().take_and_warn(&place)?;
            }
        }
        Ok(())
    }

    fn objects(&self) -> &Objects {
        self.writer.ledger().objects()
    }

    /// Makes the checks that come before any output is moved.
    fn admit(
        &self,
        job: &Job,
        guard: &ProtocolGuard<'_>,
        recording: &Recording<'_>,
    ) -> Result<StageAdmission> {
        job.check_outputs_are_no_patterns(self.workspace)?;
        guard.admit(self.run_options.relock)?;
        let judged = rules::judge(job, recording, self.workspace)?;
        self.check_host(job, recording)?;
        if job.trace.is_some() {
            trace::check_allowed()?;
        }
        Ok(StageAdmission { image: self.image(job)?, judged })
    }

    /// Records how the host measures up to the stage's requirements, and fails if it falls short.
    fn check_host(&self, job: &Job, recording: &Recording<'_>) -> Result<()> {
        let gpus = job.gpus(self.run_options.device);
        let checked = preflight::read(&job.requirements, &gpus, |path| self.workspace.locate(path));
        let Some(checked) = checked else { return Ok(()) };
        recording.append(vec![checked.clone().into()])?;
        preflight::judge(&checked)
    }

    fn image(&self, job: &Job) -> Result<Option<ImageResolved>> {
        let Some(name) = &job.spec.image else { return Ok(None) };
        if let Some(image) = pinned_image(name, self.writer.ledger())? {
            return Ok(Some(image));
        }
        if job.pipeline.is_some() {
            return Err(StageInputError::ImageNotGiven { stage: name.clone() }.into());
        }
        // A command that is recorded by itself may also name a reference that the Docker engine has.
        Ok(Some(docker::Engine::connect()?.require(name)?))
    }

    /// Makes the folders above the outputs, and hashes and stores the inputs.
    fn prepare<'e>(
        &'e self,
        job: &'e Job,
        recording: &'e Recording<'e>,
        image: Option<&'e ImageResolved>,
    ) -> Result<Execution<'e>> {
        // A command that is recorded by itself finds the folders that the user has made, as it would without us.
        if job.pipeline.is_some() {
            self.make_output_folders(job, recording)?;
        }
        let secrets = Secrets::from_environment(&job.spec.secrets, Some(&self.writer.key().path))?;
        let setup = RunSetup {
            purpose: Purpose::Record(recording),
            run_options: self.run_options,
            image,
            trusted_project: Some(self.workspace.root()),
        };
        Execution::prepare(job, self.workspace, self.objects(), secrets, setup)
    }

    /// Makes the folder of each output, and removes a link that `acquire` left at an output.
    fn make_output_folders(&self, job: &Job, recording: &Recording<'_>) -> Result<()> {
        for output in &job.spec.outputs {
            let place = self.workspace.locate(&output.path);
            // Writing through such a link would change the data set that it leads to. Any other link is the
            // user's, and stays.
            if place.is_symlink()
                && !job.declaration().makes_links
                && is_linked_source(&output.path, recording)?
            {
                fs::remove_file(&place).doing("remove", &place)?;
            }
            let folder = files::parent(&place);
            match job.umask {
                Some(umask) => files::create_folder_under(folder, umask)?,
                None => files::create_folder(folder)?,
            }
        }
        Ok(())
    }

    /// Appends the start of the run, runs the stage, and appends its end.
    fn execute(
        &self,
        execution: &Execution<'_>,
        beginning: RunBeginning<'_>,
        resumption: Option<&Resumption>,
        echo: Echo<'_>,
    ) -> Result<RecordedRun> {
        let RunBeginning { start, judged, guard, last_run } = beginning;
        let job = execution.job;
        let recording = guard.recording;
        let mut watch = match RunWatch::open(execution, recording, resumption) {
            Ok(watch) => watch,
            Err(error) => return record_failure(recording, masked_failure(error, job), Vec::new(), None),
        };
        let trace_folder = if job.trace.is_some() { Some(self.objects().temporary()?) } else { None };
        let mut launch = self.launch(job, trace_folder.as_ref());
        launch.channel = watch.as_ref().map(RunWatch::place);
        if let Err(error) = self.workspace.add_covers(job, &mut launch) {
            return record_failure(recording, masked_failure(error, job), Vec::new(), None);
        }

        let mut started = started_event(execution, &launch, echo, judged);
        execution.lock_python(&mut started.environment)?;
        started.started_from.clone_from(&start.kept);
        guard.report_changes_in(execution.inputs())?;
        if job.spec.lock.is_some() || !job.spec.rules.is_empty() || protocol::downloads(&job.spec) {
            // The lock, or the run that a rule judges, may be younger than this process's chain.
            self.writer.end_chain();
        }
        let inherited = match &mut watch {
            Some(watch) => watch.begin(&started),
            None => Vec::new(),
        };
        recording.announce(&started, last_run, inherited)?;

        let run = || execution.run(&launch, echo);
        let (mut outcome, watched) = match watch {
            Some(watch) => watch.during(run),
            None => (run(), Ok(WatchSummary::default())),
        };
        let mut summary = WatchSummary::default();
        match watched {
            Ok(watched) => summary = watched,
            // A record that lacks some of the steps would fail every replay, and so would one with a refusal.
            Err(error) => outcome.result = Err(masked_failure(error, job)),
        }
        let mut reports = outcome.reports;
        let evidence = outcome.evidence;
        let result = outcome.result.and_then(|mut products| {
            start.check_written()?;
            products.warnings.extend(start.warnings());
            products.warnings.extend(summary.warnings);
            add_traced_files(execution, guard, &launch, started, last_run, &mut products)
                .map_err(|error| masked_failure(error, job))?;
            Ok(products)
        });
        let products = match result {
            Ok(products) => products,
            Err(failure) => {
                return record_failure(recording, start.fail(execution, failure), reports, Some(evidence));
            }
        };
        warn_of_leftovers(&products.leftovers, &start.kept);

        let finished = StageFinished::builder()
            .outputs(products.outputs.iter().map(|output| output.artifact.clone()).collect())
            .leftovers(products.leftovers)
            .made_links(products.made_links)
            .followed_links(products.followed_links)
            .warnings(products.warnings)
            .maybe_exact(summary.exact)
            .metrics(products.metrics)
            .evidence(evidence.clone())
            .build();
        reports.push(finished.into());
        recording.append(reports)?;
        start.succeed(&products.outputs);
        Ok(if outcome.reused { RecordedRun::Reused(evidence) } else { RecordedRun::Ran(evidence) })
    }

    /// Appends the start of the run, puts the outputs of `cached` in place, and appends that they came from there.
    fn reuse(
        &self,
        execution: &Execution<'_>,
        beginning: RunBeginning<'_>,
        cached: &CachedRun,
    ) -> Result<RecordedRun> {
        let RunBeginning { start, judged, guard, last_run } = beginning;
        let recording = guard.recording;
        let mut started = started_event(execution, &Launch::default(), Echo::Lines(&|_| {}), judged);
        cached.lend_surroundings(&mut started);
        guard.report_changes_in(execution.inputs())?;
        // A new chain names the latest checkpoint, and so signs that the origin's key was not revoked by then.
        self.writer.end_chain();
        recording.announce(&started, last_run, cached.steps())?;

        let (products, finished) = match cached.place(execution) {
            Ok(placed) => placed,
            Err(failure) => {
                return record_failure(recording, start.fail(execution, failure), Vec::new(), None);
            }
        };
        let evidence = finished.evidence.clone();
        recording.append(vec![finished.into()])?;
        start.succeed(&products.outputs);
        Ok(RecordedRun::Reused(evidence))
    }

    /// Says how to start the job's command. It is traced if there is a folder for the trace.
    fn launch(&self, job: &Job, trace_folder: Option<&TempDir>) -> Launch {
        let trace = trace_folder.map(|folder| trace::Plan {
            roots: vec![self.workspace.root().into()],
            folder: folder.path().into(),
        });
        Launch { umask: job.umask, trace, ..Launch::default() }
    }
}

/// Returns the image that the stage of this name last resolved or built.
pub fn pinned_image(stage: &str, ledger: &Ledger) -> Result<Option<ImageResolved>> {
    let Ok(name) = stage.parse() else { return Ok(None) };
    let stage = ledger.locked(|locked| locked.stage(&name))?;
    let last_run = stage.and_then(|stage| stage.success);
    Ok(last_run.and_then(|run| run.image()))
}

/// Says whether the last run of any stage acquired a source by putting a link at `path`.
fn is_linked_source(path: &StagePath, recording: &Recording<'_>) -> Result<bool> {
    for run in recording.last_runs()? {
        let source = run.reported::<SourceAcquired>(SourceAcquired::KIND).next();
        if source.is_some_and(|source| source.linked && source.path == path.as_str()) {
            return Ok(true);
        }
    }
    Ok(false)
}

fn warn_of_loose_links(execution: &Execution<'_>) {
    let links = execution.loose_links();
    if !links.is_empty() {
        notice::warn(format_args!(
            "{} has links to what is not its input, and so is not recorded: {}",
            execution.job.name,
            text::some_of(&links, 3)
        ));
    }
}

/// Warns of the old files that count as output, except where the stage was meant to build on them.
fn warn_of_leftovers(leftovers: &[String], kept: &[KeptOutput]) {
    let is_expected = |leftover: &&String| {
        kept.iter().any(|kept| {
            matches!(kept.reason, KeptBecause::Persist | KeptBecause::Unfinished)
                && Path::new(leftover).starts_with(kept.artifact.path.as_str())
        })
    };
    let unexpected: Vec<_> = leftovers.iter().filter(|leftover| !is_expected(leftover)).collect();
    if !unexpected.is_empty() {
        let some = text::some_of(&unexpected, 5);
        notice::warn(format_args!("these count as output, but are from before: {some}"));
    }
}

/// Makes a failure of an error from before or after the stage's own work. Its text will be signed, and may quote a
/// path or a value that holds a secret.
fn masked_failure(error: Error, job: &Job) -> Failure {
    let failure = Failure::from(error);
    // A secret that is not set may be the very error, and must not keep the others from being masked.
    let mut names = job.spec.secrets.clone();
    names.retain(|name| std::env::var_os(name).is_some_and(|value| !value.is_empty()));
    let error = match Secrets::from_environment(&names, None) {
        Ok(secrets) => MaskedError::new(failure.error, &secrets).into(),
        Err(unsearchable) => unsearchable,
    };
    Failure { error, ..failure }
}

fn started_event(
    execution: &Execution<'_>,
    launch: &Launch,
    echo: Echo<'_>,
    judged: Vec<RunId>,
) -> StageStarted {
    let job = execution.job;
    let image = execution.setup.image;
    let mut environment = execution.environment(launch);
    let inherits_stdin = matches!(echo, Echo::Streams(_)) && image.is_none();
    environment.piped_stdin = inherits_stdin && stdin_has_data();
    StageStarted::builder()
        .spec(job.spec.clone())
        .inputs(execution.inputs().iter().map(|input| input.artifact.clone()).collect())
        .maybe_image(image.cloned())
        .requirements(job.requirements.clone())
        .folders(execution.output_folders())
        .environment(environment)
        .maybe_pipeline(job.pipeline.clone())
        .pinned_umask(job.umask.is_some())
        .maybe_trace(job.trace.clone())
        .slurm(job.slurm.clone())
        .judged(judged)
        .build()
}

fn stdin_is_pipe() -> bool {
    fs::metadata("/proc/self/fd/0").is_ok_and(|stdin| stdin.file_type().is_fifo())
}

fn stdin_has_data() -> bool {
    let Ok(stdin) = fs::metadata("/proc/self/fd/0") else { return false };
    stdin.is_file() || stdin.file_type().is_fifo()
}

/// If the command was traced, appends its start again with all that it used, and adds the outputs that were
/// found to `products`.
fn add_traced_files(
    execution: &Execution<'_>,
    guard: &ProtocolGuard<'_>,
    launch: &Launch,
    started: StageStarted,
    last_run: Option<&Success>,
    products: &mut Products,
) -> Result<()> {
    let job = execution.job;
    let Some(terms) = &job.trace else { return Ok(()) };
    let Some(plan) = &launch.trace else { return Ok(()) };
    let found = execution.complete_from_trace(started, terms, &plan.read()?)?;
    guard.report_changes_in(&found.inputs)?;
    // The contracts of declared outputs were compared with the last run's at the first start.
    let compared_run = if job.spec.outputs.is_empty() { last_run } else { None };
    // A start begins a run's reports anew, so its steps must follow it once more.
    guard.recording.announce(&found.started, compared_run, guard.recording.own_steps(&job.spec)?)?;
    products.outputs.extend(found.outputs);
    Ok(())
}

/// Appends what the stage reported, and then its failure.
fn record_failure(
    recording: &Recording<'_>,
    failure: Failure,
    mut reports: Vec<Body>,
    evidence: Option<Evidence>,
) -> Result<RecordedRun> {
    let failed = StageFailed::builder()
        .cause(failure.cause)
        .message(failure.error.to_string())
        .maybe_exit_code(failure.status.and_then(|status| status.code()))
        .maybe_signal(failure.status.and_then(|status| status.signal()))
        .maybe_evidence(evidence)
        .build();
    reports.push(failed.into());
    recording.append(reports)?;
    Ok(RecordedRun::Failed(Box::new(failure)))
}

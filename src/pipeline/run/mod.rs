//! What all runs of a pipeline share, whether on this host or on Slurm: declaring the pipeline, checking the
//! host, and bringing one stage up to date. `schedule.rs` and `cluster.rs` decide when each stage starts.

mod declare;
mod outcome;
mod warnings;

use std::{collections::BTreeSet, num::NonZeroUsize, sync::OnceLock};

use ledger_schema::{Draft, StageName, body::Gpus};
use stagelog_replay::history::Stage;

pub use self::outcome::{RunSummary, StageOutcome, StageSummary};
use super::{Inspector, MixedVersions, Pipeline, PipelineRunError, StageOrder, cluster, mixed, schedule};
use crate::{
    base::{
        error::{Error, Result},
        notice,
        os::signals,
    },
    host::{environment::gpu, runners::Echo, slurm::Cluster},
    kinds,
    stage::{Job, RecordedRun, Recorder, RunOptions, Workspace, preflight},
    store::ledger::Writer,
};

/// Hears how a run is going. Any thread may call it.
pub trait Observer: Sync {
    /// Calls `work`, which runs one stage, and gives it somewhere to send the lines that the stage prints.
    fn watch(&self, job: &Job, work: &mut dyn FnMut(Echo<'_>) -> StageOutcome) -> StageOutcome;

    /// Hears that a stage has ended, or will not run.
    fn ended(&self, name: &StageName, outcome: &StageOutcome);
}

/// Returns a recorder that knows all kinds of stage.
pub fn recorder<'a>(
    writer: &'a Writer<'a>,
    workspace: &'a Workspace,
    run_options: &'a RunOptions,
) -> Recorder<'a> {
    Recorder { writer, workspace, run_options, read_spec: kinds::recorded }
}

/// One `stagelog run`.
pub struct PipelineRun<'a> {
    pub pipeline: &'a Pipeline,
    pub recorder: Recorder<'a>,
    pub observer: &'a dyn Observer,
}

impl PipelineRun<'_> {
    /// Brings the steps that [`Pipeline::select`] gave up to date, on `cluster` or else on this host. A failure
    /// stops only what needs it. Without `at_once`, a cluster runs any number of stages at a time, and this host
    /// one, or as many points of sweeps as it has room for.
    pub fn run(
        &self,
        selected: &[usize],
        cluster: Option<&Cluster>,
        at_once: Option<NonZeroUsize>,
    ) -> Result<RunSummary> {
        let history = self.declare()?;
        self.warn_of_former_points()?;
        let mut summary = match cluster {
            Some(cluster) => cluster::run(self, cluster, selected, at_once)?,
            None => schedule::run(self, &history, selected, at_once),
        };
        // The stages have ended, and their outcomes must be reported even if the ledger cannot be read now.
        match self.mixed_versions(&summary.stages) {
            Ok(mixed) => summary.mixed = mixed,
            Err(error) => {
                notice::warn(format_args!("not checked whether the stages read the same files: {error}"))
            }
        }
        Ok(summary)
    }

    fn mixed_versions(&self, stages: &[StageSummary]) -> Result<Vec<MixedVersions>> {
        let has_run =
            |stage: &StageSummary| matches!(stage.outcome, StageOutcome::Ran(_) | StageOutcome::Reused(_));
        if stages.len() < 2 || !stages.iter().any(has_run) {
            return Ok(Vec::new());
        }
        // A frozen stage is meant to keep what it made of an older version.
        let is_current =
            |outcome: &StageOutcome| outcome.succeeded() && !matches!(outcome, StageOutcome::Frozen);
        let succeeded: BTreeSet<_> =
            stages.iter().filter(|stage| is_current(&stage.outcome)).map(|stage| &stage.name).collect();
        let ledger = self.recorder.writer.ledger();
        let history = ledger.locked(|locked| locked.stages_named(succeeded))?;
        let runs: Vec<_> = history.into_iter().filter_map(|stage| stage.success).collect();
        Ok(mixed::find(&runs, ledger.objects()))
    }

    /// Runs the stage of a Slurm job, unless it is up to date. The stages that it needs have succeeded.
    pub fn run_order(&self, order: &StageOrder) -> Result<StageOutcome> {
        // The job has the resources and the dependencies of the stage as it was submitted.
        let Some(step) = self.pipeline.steps.iter().find(|step| order.is_for(step)) else {
            return Err(PipelineRunError::ChangedSinceSubmitted { file: self.pipeline.path.clone() }.into());
        };
        if let Some(unread) = &step.unread_parameters {
            return Err(unread.clone());
        }
        let job = &step.job;
        let known = self.latest_history(&job.name)?;
        let host = HostCheck::default();
        let host_is_fit = || host.passes(|| self.check_host(job.gpus(self.recorder.run_options.device)));
        let outcome = self.bring_up_to_date(job, known.as_ref(), host_is_fit)?;
        match host.into_error() {
            Some(unmet) => Err(unmet),
            None => Ok(outcome),
        }
    }

    pub(super) fn job(&self, step: usize) -> &Job {
        &self.pipeline.steps[step].job
    }

    pub(super) fn latest_history(&self, stage: &StageName) -> Result<Option<Stage>> {
        self.recorder.writer.ledger().locked(|locked| locked.stage(stage))
    }

    pub(super) fn inspector(&self) -> Inspector<'_> {
        let Recorder { writer, workspace, run_options, .. } = self.recorder;
        Inspector { workspace, ledger: writer.ledger(), run_options }
    }

    /// Records how the host measures up to the pipeline's requirements, and fails if it falls short. `gpus` are
    /// those that the stages use.
    pub(super) fn check_host(&self, mut gpus: Vec<u32>) -> Result<()> {
        // If no stage uses a GPU, a requirement about one applies to the default device.
        if gpus.is_empty() {
            gpus = gpu::numbers(&Gpus::Count(1), self.recorder.run_options.device);
        }
        gpus.sort_unstable();
        gpus.dedup();
        let checked =
            preflight::read(&self.pipeline.requirements, &gpus, |path| self.recorder.workspace.locate(path));
        let Some(checked) = checked else { return Ok(()) };
        self.recorder.writer.append(vec![Draft::witnessed(&checked.clone().into())])?;
        preflight::judge(&checked).map_err(|error| error.at(&self.pipeline.path))
    }

    /// Returns why a step must not start: one of its needs `has_failed`, or this process was asked to stop.
    pub(super) fn obstacle(&self, step: usize, has_failed: impl Fn(usize) -> bool) -> Option<String> {
        if let Some(reason) = self.failed_need(step, has_failed) {
            return Some(reason);
        }
        signals::check().err().map(|interruption| interruption.to_string())
    }

    /// If one of a step's needs `has_failed`, returns that as the reason why the step is blocked.
    pub(super) fn failed_need(&self, step: usize, has_failed: impl Fn(usize) -> bool) -> Option<String> {
        let need = self.pipeline.steps[step].needs.iter().copied().find(|&need| has_failed(need))?;
        Some(format!("it needs {}", self.job(need).name))
    }

    /// Returns the outcome of a stage that is not tried. Its earlier verdict is taken away, since that would
    /// pass for one about this run.
    pub(super) fn block(&self, job: &Job, reason: String) -> StageOutcome {
        match self.recorder.withdraw_verdict(job) {
            Ok(()) => StageOutcome::Blocked(reason),
            Err(error) => StageOutcome::Failed(error),
        }
    }

    /// Does what [`Self::bring_up_to_date`] does, with the parameters that the step's needs have written.
    pub(super) fn bring_step_up_to_date(
        &self,
        step: usize,
        known: Option<&Stage>,
        host_is_fit: impl Fn() -> bool,
    ) -> Result<StageOutcome> {
        let planned = self.job(step);
        if !self.pipeline.steps[step].awaits_parameters {
            return self.bring_up_to_date(planned, known, host_is_fit);
        }
        let reread = self.pipeline.reread()?;
        let Some(step) = reread.steps.iter().find(|step| step.job.name == planned.name) else {
            return Err(PipelineRunError::PathsChanged.into());
        };
        if let Some(unread) = &step.unread_parameters {
            return Err(unread.clone());
        }
        // The order of the stages was worked out from the paths that it had before.
        if !step.job.written_paths().eq(planned.written_paths()) {
            return Err(PipelineRunError::PathsChanged.into());
        }
        self.bring_up_to_date(&step.job, known, host_is_fit)
    }

    /// Returns the outcome of a frozen stage that is left as it is, or `None` if the stage is to be treated as any
    /// other.
    pub(super) fn leave_if_frozen(&self, job: &Job, known: Option<&Stage>) -> Result<Option<StageOutcome>> {
        if !self.pipeline.is_held(job, known) || self.recorder.run_options.forced.contains(&job.name) {
            return Ok(None);
        }
        match self.pipeline.missing_output(job) {
            Some(path) => {
                Err(PipelineRunError::FrozenWithoutOutput { stage: job.name.clone(), path: path.clone() }
                    .into())
            }
            None => Ok(Some(StageOutcome::Frozen)),
        }
    }

    /// Runs a stage unless it is up to date. `known` is its history as of the start of this run.
    fn bring_up_to_date(
        &self,
        job: &Job,
        known: Option<&Stage>,
        host_is_fit: impl Fn() -> bool,
    ) -> Result<StageOutcome> {
        if let Some(outcome) = self.leave_if_frozen(job, known)? {
            return Ok(outcome);
        }
        // The reservation comes first, so that no other process writes the outputs while they are checked.
        let reservation = self.recorder.reserve(job)?;
        let inspector = self.inspector();
        self.note_hidden_inputs(job);
        if let Some(stage) = self.stale_frozen_judge(job)? {
            return Ok(StageOutcome::Failed(PipelineRunError::StaleJudge { stage }.into()));
        }
        if inspector.is_fresh(job, known) {
            warnings::repeat_warnings(known);
            return Ok(StageOutcome::UpToDate);
        }
        // Another process may have run the stage since this one started.
        let latest = self.latest_history(&job.name)?;
        let was_run_meanwhile =
            latest.as_ref().map(|stage| &stage.attempt) != known.map(|stage| &stage.attempt);
        if was_run_meanwhile && inspector.is_fresh(job, latest.as_ref()) {
            return Ok(StageOutcome::UpToDate);
        }
        if !host_is_fit() {
            return Ok(StageOutcome::Blocked(
                "the host does not meet the pipeline's requirements".to_owned(),
            ));
        }

        self.warn_of_undeclared_inputs(job);
        Ok(self.observer.watch(job, &mut |echo| match self.recorder.record(job, &reservation, echo) {
            Ok(RecordedRun::Ran(evidence)) => StageOutcome::Ran(evidence),
            Ok(RecordedRun::Reused(evidence)) => StageOutcome::Reused(evidence),
            Ok(RecordedRun::Failed(failure)) => StageOutcome::Failed(failure.error),
            Err(error) => StageOutcome::Failed(error),
        }))
    }

    /// Returns a stage that a rule of `job` is about, if that stage is frozen and no longer of the present files.
    fn stale_frozen_judge(&self, job: &Job) -> Result<Option<StageName>> {
        for rule in &job.spec.rules {
            if let Some(judge) = self.pipeline.job_named(&rule.stage).filter(|judge| judge.is_frozen)
                && !self.inspector().is_as_recorded(judge, self.latest_history(&judge.name)?.as_ref())
            {
                return Ok(Some(judge.name.clone()));
            }
        }
        Ok(None)
    }
}

/// The check of the pipeline's requirements. It is made at most once, and only if a stage has to run.
#[derive(Default)]
pub(super) struct HostCheck(OnceLock<Result<()>>);

impl HostCheck {
    /// Says whether the host is fit. Only the first caller's `check` is made, and other threads wait for it.
    pub fn passes(&self, check: impl FnOnce() -> Result<()>) -> bool {
        self.0.get_or_init(check).is_ok()
    }

    /// Returns why the host is unfit, if it was checked and is.
    pub fn into_error(self) -> Option<Error> {
        self.0.into_inner()?.err()
    }
}

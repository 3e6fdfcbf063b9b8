//! What all runs of a pipeline share, whether on this host or on Slurm: declaring the pipeline, checking the
//! host, and bringing one stage up to date. `schedule.rs` and `cluster.rs` decide when each stage starts.

use std::{collections::BTreeSet, num::NonZeroUsize, sync::OnceLock};

use ledger_schema::{
    Draft, StageName, StagePath,
    body::{Evidence, Gpus, PipelineDeclared},
};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use stagelog_replay::history::Stage;

use super::{
    Inspector, MixedVersions, Pipeline, PipelineRunError, StageOrder, cluster, mixed, remarks, schedule,
};
use crate::{
    base::{
        error::{Error, Relayed, Result},
        notice,
        os::{self, signals},
        text,
    },
    host::{
        environment::gpu,
        runners::Echo,
        slurm::{self, Cluster},
    },
    kinds,
    stage::{Job, RecordedRun, Recorder, RunOptions, StageInputError, Workspace, preflight},
    store::{ledger::Writer, objects::Secrets},
};

/// How one stage of a run ended. A Slurm job sends this to the command that submitted it.
#[derive(Serialize, Deserialize)]
pub enum StageOutcome {
    Ran(Evidence),
    Reused(Evidence),
    UpToDate,
    /// The stage is frozen, so its outputs stand whether or not it is up to date.
    Frozen,
    Failed(#[serde(serialize_with = "send_error", deserialize_with = "receive_error")] Error),
    /// The stage was not tried, for this reason.
    Blocked(String),
}

fn send_error<S: Serializer>(error: &Error, serializer: S) -> Result<S::Ok, S::Error> {
    error.relayed().serialize(serializer)
}

fn receive_error<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Error, D::Error> {
    Ok(Relayed::deserialize(deserializer)?.into())
}

impl StageOutcome {
    /// Returns the word for this outcome in reports.
    pub fn word(&self) -> &'static str {
        match self {
            Self::Ran(_) => "ran",
            Self::Reused(_) => "reused",
            Self::UpToDate => "up-to-date",
            Self::Frozen => "frozen",
            Self::Failed(_) => "failed",
            Self::Blocked(_) => "blocked",
        }
    }

    pub fn succeeded(&self) -> bool {
        matches!(self, Self::Ran(_) | Self::Reused(_) | Self::UpToDate | Self::Frozen)
    }

    /// Returns why the stage did not succeed.
    pub fn reason(&self) -> Option<String> {
        match self {
            Self::Failed(error) => Some(error.to_string()),
            Self::Blocked(reason) => Some(reason.clone()),
            Self::Ran(_) | Self::Reused(_) | Self::UpToDate | Self::Frozen => None,
        }
    }
}

/// How a run of a pipeline ended.
pub struct RunSummary {
    /// The selected stages, in the pipeline's order.
    pub stages: Vec<StageSummary>,
    /// Why the host does not meet the pipeline's requirements.
    pub unmet: Option<Error>,
    /// The files that were changed between two of the stages.
    pub mixed: Vec<MixedVersions>,
}

pub struct StageSummary {
    pub name: StageName,
    pub outcome: StageOutcome,
    /// The stage's job, if it went to Slurm.
    pub slurm_job: Option<slurm::SlurmJobReport>,
}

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

fn sweep_of(point: &StageName) -> Option<&str> {
    Some(point.as_str().split_once('@')?.0)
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

    /// Tells the ledger which stages this file has, if that is news. Returns the history of those stages.
    fn declare(&self) -> Result<Vec<Stage>> {
        let path = &self.pipeline.path;
        self.check_names_hold_no_secret()?;
        let mut names: Vec<_> = self.pipeline.names().chain(&self.pipeline.resting_stages).cloned().collect();
        names.sort();
        names.dedup();
        let declared = PipelineDeclared::builder().path(path.clone()).stages(names).build();
        let writer = self.recorder.writer;
        let (pipelines, history) = writer
            .ledger()
            .locked(|locked| Ok((locked.pipelines()?, locked.stages_named(&declared.stages)?)))?;

        let mut is_news = !pipelines.contains(&declared);
        for stage in &history {
            if stage.retired {
                is_news = true;
            } else if let Some(other_file) = &stage.pipeline
                && other_file != path
            {
                self.check_takeover(&stage.name, other_file)?;
                is_news = true;
            }
        }
        if is_news {
            writer.append(vec![Draft::witnessed(&declared.into())])?;
        }
        Ok(history)
    }

    /// The name of a point has its values in it, and is signed before its spec is looked at.
    fn check_names_hold_no_secret(&self) -> Result<()> {
        for job in self.pipeline.steps.iter().filter(|step| step.is_point).map(|step| &step.job) {
            let mut names = job.spec.secrets.clone();
            names.retain(|name| os::variable(name).is_some());
            if let Ok(Some(name)) =
                Secrets::from_environment(&names, None)?.find_in(job.name.as_str().as_bytes())
            {
                return Err(StageInputError::SecretInSpec { name: name.to_owned() }.into());
            }
        }
        Ok(())
    }

    /// Checks that this pipeline may take the name of a stage that the ledger knows from another file.
    fn check_takeover(&self, name: &StageName, other_file: &StagePath) -> Result<()> {
        // A file that is gone was moved or renamed, and has no claim.
        if !self.recorder.workspace.locate(other_file).exists() {
            return Ok(());
        }
        let path = &self.pipeline.path;
        let clash = PipelineRunError::NameTaken { other_file: other_file.clone(), name: name.clone() };
        // Files in one folder are variants of one pipeline.
        if other_file.join("..") != path.join("..") {
            return Err(Error::from(clash).at(path));
        }
        notice::warn(format_args!("{clash}; that of {path} now stands for it"));
        Ok(())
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
            repeat_warnings(known);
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

    /// Warns of what points have left behind that their sweep no longer has. A command that reads their folder would
    /// take those files for results of the present values.
    fn warn_of_former_points(&self) -> Result<()> {
        let points = self.pipeline.steps.iter().filter(|step| step.is_point);
        let sweeps: BTreeSet<_> = points.filter_map(|step| sweep_of(&step.job.name)).collect();
        let mut history = Vec::new();
        for sweep in sweeps {
            history.extend(self.recorder.writer.ledger().locked(|locked| locked.points_of(sweep))?);
        }
        if history.is_empty() {
            return Ok(());
        }
        let present: BTreeSet<_> = self.pipeline.names().chain(&self.pipeline.resting_stages).collect();
        let written: BTreeSet<_> =
            self.pipeline.steps.iter().flat_map(|step| step.job.written_paths()).collect();
        let mut left = BTreeSet::new();
        for run in history.iter().filter_map(|stage| stage.success.as_ref()) {
            if !present.contains(&run.name) {
                let paths = run.finished.outputs.iter().map(|output| &output.path);
                left.extend(
                    paths.filter(|path| {
                        !written.contains(path) && self.recorder.workspace.locate(path).exists()
                    }),
                );
            }
        }
        if !left.is_empty() {
            notice::warn(format_args!(
                "points that their sweep no longer has have left {}; remove those if a stage reads their folder",
                text::some_of(&Vec::from_iter(left), 5)
            ));
        }
        Ok(())
    }

    fn note_hidden_inputs(&self, job: &Job) {
        let hidden = remarks::inputs_hidden_by_general_excludes(&job.spec, self.recorder.workspace);
        if !hidden.is_empty() {
            let hidden = text::some_of(&hidden, 5);
            notice::note(format_args!(
                "{}: not checked, because `exclude` hides it in an input: {hidden}",
                job.name
            ));
        }
    }

    /// Warns if a stage's command names files of the project that the stage does not declare.
    fn warn_of_undeclared_inputs(&self, job: &Job) {
        let Some(command) = job.declaration().command else { return };
        // A trace finds and records those files.
        if job.trace.is_some() {
            return;
        }
        // This is only a warning, so an error is left for the stage itself to fail on.
        let Ok(mut named) = command.undeclared_paths(&job.spec, &self.pipeline.project) else { return };
        // A folder that holds an output is likely to be named as a place to write to.
        named.retain(|folder| !job.spec.outputs.iter().any(|output| folder.contains(&output.path)));
        if !named.is_empty() {
            notice::warn(format_args!(
                "{} names {}, which is not in its `in`; a replay will not have it",
                job.name,
                text::some_of(&named, 5)
            ));
        }
    }
}

/// A stage that is skipped keeps the outputs of its last run, so what went wrong in that run still matters.
fn repeat_warnings(stage: Option<&Stage>) {
    let Some(last_run) = stage.and_then(|stage| stage.success.as_ref()) else { return };
    for warning in &last_run.finished.warnings {
        notice::warn(format_args!("stage {}: when it last ran, {warning}", last_run.name));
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::error::ErrorKind;

    #[test]
    fn a_failure_reaches_the_submitter_with_its_kind_and_hint() {
        let error = Error::from(PipelineRunError::EarlierJobAtWork { job_id: 7 });
        let sent = serde_json::to_value(StageOutcome::Failed(error.clone())).unwrap();
        assert_eq!(sent["Failed"]["exit"], "Unavailable");

        let Ok(StageOutcome::Failed(received)) = serde_json::from_value(sent) else {
            panic!("it is no failure")
        };
        assert_eq!(received.kind(), ErrorKind::Unavailable);
        assert_eq!(received.to_string(), error.to_string());
        assert_eq!(received.relayed().hint.unwrap(), "wait for that, or run `scancel 7`");
    }
}

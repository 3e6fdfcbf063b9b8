//! Runs a pipeline on Slurm: a job for each stage that may have to run, which waits for those that it needs.
//!
//! The jobs append to the ledger themselves, so the pipeline goes on when the command that submitted it is gone.

use std::{
    collections::{BTreeMap, BTreeSet},
    num::NonZeroUsize,
    time::Duration,
};

use ledger_schema::{
    Draft, RunId, StageName,
    body::{Spec, StageFailed},
};
use serde::{Deserialize, Serialize};
use stagelog_replay::history::State;

use super::{PipelineRun, PipelineRunError, PipelineStep, RunSummary, StageOutcome, StageSummary};
use crate::{
    base::{
        error::Result,
        notice::{self, Activity},
        os,
    },
    formats::profile::{JobSteps, merge::Merge, nodes::Search, summary::Subject},
    host::slurm::{Cluster, JobFailure, SlurmRequest, Submission, Watch},
};

/// A stage's submission is no job array, so this is the number of its only task.
const ONLY_TASK: usize = 0;

/// What a Slurm job is to do.
#[derive(Serialize, Deserialize)]
pub struct StageOrder {
    /// The run of the command that submitted the job. The job's events belong to it.
    pub run: RunId,
    stage: StageName,
    spec: Spec,
}

impl StageOrder {
    /// Says whether `step` is the stage as it was submitted.
    pub(super) fn is_for(&self, step: &PipelineStep) -> bool {
        let job = &step.job;
        // Such a stage's spec was not known yet.
        if step.awaits_parameters {
            return self.stage == job.name;
        }
        // A variable may have another value on a node, so only the names of the variables are compared.
        let has_same_variables = self.spec.variables.keys().eq(job.spec.variables.keys());
        let mut spec = self.spec.clone();
        spec.variables.clone_from(&job.spec.variables);
        self.stage == job.name && spec == job.spec && has_same_variables
    }
}

/// Submits the `selected` steps, and waits for them. With `at_once`, each job also waits for the one that many
/// before it.
pub fn run(
    run: &PipelineRun<'_>,
    cluster: &Cluster,
    selected: &[usize],
    at_once: Option<NonZeroUsize>,
) -> Result<RunSummary> {
    let mut dispatch = SlurmDispatch {
        run,
        cluster,
        at_once,
        active: BTreeMap::new(),
        newly_submitted: BTreeSet::new(),
        ended: BTreeMap::new(),
    };
    for &step in selected {
        dispatch.start(step);
    }
    let mut watch = Watch::default();
    while !dispatch.active.is_empty() {
        watch.next(dispatch.active.values_mut().map(|job| &mut job.submission))?;
        for step in Vec::from_iter(dispatch.active.keys().copied()) {
            dispatch.follow(step)?;
        }
    }
    // Each job checks its own node, so this host has no requirements to meet.
    Ok(RunSummary { stages: dispatch.ended.into_values().collect(), unmet: None, mixed: Vec::new() })
}

/// The state of one `run --on slurm`. Steps are known by their positions in the pipeline.
struct SlurmDispatch<'a> {
    run: &'a PipelineRun<'a>,
    cluster: &'a Cluster,
    at_once: Option<NonZeroUsize>,
    /// The jobs whose ends have not been collected.
    active: BTreeMap<usize, ActiveSlurmJob>,
    /// The steps whose jobs this command has submitted, as opposed to picked up from an earlier one.
    newly_submitted: BTreeSet<usize>,
    ended: BTreeMap<usize, StageSummary>,
}

struct ActiveSlurmJob {
    submission: Submission,
    activity: Activity,
}

enum StepStart {
    Submitted(Submission),
    /// The step needs no job.
    Settled(StageOutcome),
}

impl SlurmDispatch<'_> {
    /// Gives a step a job, or ends it at once.
    fn start(&mut self, step: usize) {
        let name = self.run.job(step).name.clone();
        let outcome = match self.submit_if_needed(step) {
            Ok(StepStart::Submitted(submission)) => {
                self.active.insert(step, ActiveSlurmJob { submission, activity: Activity::start(&name) });
                return;
            }
            Ok(StepStart::Settled(outcome)) => outcome,
            Err(error) => StageOutcome::Failed(error),
        };
        self.end(step, StageSummary { name, outcome, slurm_job: None });
    }

    fn submit_if_needed(&mut self, step: usize) -> Result<StepStart> {
        let run = self.run;
        let job = run.job(step);
        let writer = run.recorder.writer;
        // A command that is started again finds the stage's job by this text.
        let subject = format!("run {} {}", writer.ledger().folder().display(), job.name);
        if let Some(submission) = self.pick_up(step, &subject)? {
            return Ok(StepStart::Submitted(submission));
        }
        if let Some(reason) = run.obstacle(step, |need| self.has_failed(need)) {
            return Ok(StepStart::Settled(StageOutcome::Blocked(reason)));
        }

        let known = run.latest_history(&job.name)?;
        if let Some(outcome) = run.leave_if_frozen(job, known.as_ref())? {
            return Ok(StepStart::Settled(outcome));
        }
        let request = self.request(step);
        // While a need has a job, the stage's inputs may yet change, so only its own job can tell if it is fresh.
        if request.after_success.is_empty() && run.inspector().is_fresh(job, known.as_ref()) {
            return Ok(StepStart::Settled(StageOutcome::UpToDate));
        }
        let order = StageOrder { run: writer.run(), stage: job.name.clone(), spec: job.spec.clone() };
        let submission = self.cluster.submit(&subject, job.name.as_str(), &order, &request)?;
        notice::note(format_args!("submitted {} as job {}", job.name, submission.id));
        self.newly_submitted.insert(step);
        Ok(StepStart::Submitted(submission))
    }

    /// Returns the job that an earlier command submitted for this step, if it is still at work. It fails if that
    /// job will not give what this run asks for.
    fn pick_up(&self, step: usize, subject: &str) -> Result<Option<Submission>> {
        let Some(submission) = self.cluster.resume(subject)? else { return Ok(None) };
        if submission.state(ONLY_TASK).is_over() {
            // The ledger hears how the old job ended, and the stage is then judged afresh.
            self.collect(submission)?;
            return Ok(None);
        }
        let job = self.run.job(step);
        let has_same_spec = submission.order::<StageOrder>()?.spec == job.spec;
        // The job would not wait for one that was submitted after it.
        let has_newer_need = self.needs(step).iter().any(|need| self.newly_submitted.contains(need));
        if !has_same_spec || has_newer_need {
            return Err(PipelineRunError::EarlierJobAtWork { job_id: submission.id }.into());
        }
        notice::note(format_args!(
            "picked up job {} of {}, with the options that it has",
            submission.id, job.name
        ));
        Ok(Some(submission))
    }

    /// Returns the resources of a step's job, and the jobs that it waits for.
    fn request(&self, step: usize) -> SlurmRequest {
        let device = self.run.recorder.run_options.device;
        let mut request = self.run.job(step).slurm_request(device).profiled(self.cluster.profiles.is_some());
        let active_needs = self.needs(step).iter().filter_map(|need| self.active.get(need));
        request.after_success = active_needs.map(|job| job.submission.id).collect();

        let mut ahead = Vec::new();
        for (&other, job) in &self.active {
            if self.run.pipeline.waits_for_lock(step, other) {
                ahead.push(job);
            }
        }
        if let Some(at_once) = self.at_once {
            ahead.extend(self.active.values().nth_back(at_once.get() - 1));
        }
        request.after_end = ahead.iter().map(|job| job.submission.id).collect();
        request
    }

    /// Shows the news of a step's job, and ends the step if the job is over.
    fn follow(&mut self, step: usize) -> Result<()> {
        // A step ends only after its needs, so that it is known whether one of them has failed.
        let needs_have_ended = self.needs(step).iter().all(|need| !self.active.contains_key(need));
        let job = self.active.get_mut(&step).expect("it is listed");
        job.activity.say(&job.submission.progress(ONLY_TASK));
        relay_new_lines(&mut job.submission);
        if !needs_have_ended || !job.submission.state(ONLY_TASK).is_over() {
            return Ok(());
        }

        let ActiveSlurmJob { submission, activity } = self.active.remove(&step).expect("it is listed");
        drop(activity);
        let mut summary = self.collect(submission)?;
        // Slurm cancels a job whose need has failed. That stage is blocked, and has not failed itself.
        let job_failure = summary.slurm_job.as_ref().and_then(|report| report.job_failure);
        if job_failure == Some(JobFailure::Cancelled)
            && let Some(reason) = self.run.failed_need(step, |need| self.has_failed(need))
        {
            summary.outcome = StageOutcome::Blocked(reason);
        }
        self.end(step, summary);
        Ok(())
    }

    fn end(&mut self, step: usize, mut summary: StageSummary) {
        if let StageOutcome::Blocked(reason) = summary.outcome {
            summary.outcome = self.run.block(self.run.job(step), reason);
        }
        self.run.observer.ended(&summary.name, &summary.outcome);
        self.ended.insert(step, summary);
    }

    fn needs(&self, step: usize) -> &[usize] {
        &self.run.pipeline.steps[step].needs
    }

    fn has_failed(&self, step: usize) -> bool {
        self.ended.get(&step).is_some_and(|summary| !summary.outcome.succeeded())
    }

    /// Takes the answer of a job that is over, and tells the ledger what the job could not say itself.
    fn collect(&self, mut submission: Submission) -> Result<StageSummary> {
        let StageOrder { run, stage, .. } = submission.order()?;
        let (report, answer) = submission.answer::<StageOutcome>(ONLY_TASK);
        relay_new_lines(&mut submission);

        let writer = self.run.recorder.writer;
        writer.ledger().catch_up()?;
        // If the stage's latest attempt is of another run, this job never started it, and there is nothing to add.
        if let Some(history) = self.run.latest_history(&stage)?
            && history.attempt.run == run
        {
            // A job that Slurm cut short may not have had the time to record its own end.
            if let Some(job_failure) = report.job_failure
                && let Err(error) = &answer
                && history.attempt.state == State::Started
            {
                let failed =
                    StageFailed::builder().cause(job_failure.cause()).message(error.to_string()).build();
                writer.append(vec![Draft::witnessed(&failed.into()).about(stage.clone())])?;
            }
            let subject = Subject { stage: stage.clone(), run, job: submission.id, step: None };
            if let Err(error) = self.attach_profile(subject) {
                notice::warn(format_args!("{stage} gets no profile: {error}"));
            }
        }
        submission.discard();
        Ok(StageSummary {
            name: stage,
            outcome: answer.unwrap_or_else(StageOutcome::Failed),
            slurm_job: Some(report),
        })
    }

    /// Merges the profile files that Slurm wrote for a job, if it writes any, and attaches the result to the stage.
    fn attach_profile(&self, subject: Subject) -> Result<()> {
        let Some(folder) = &self.cluster.profiles else { return Ok(()) };
        let steps = JobSteps { job: Some(subject.job), steps: Default::default() };
        let user = os::user_name();
        let search =
            Search { folder, user: user.as_deref(), steps: &steps, nodes: None, wait: Duration::ZERO };
        let merge = Merge::of(&search.run()?, |place| place.display().to_string())?;
        let attached = subject.attach(&merge.profile, &merge.bytes, &steps)?;

        let writer = self.run.recorder.writer;
        writer.ledger().objects().store_all([merge.bytes.as_slice()])?;
        writer.append(vec![Draft::witnessed(&attached.into())])?;
        Ok(())
    }
}

fn relay_new_lines(submission: &mut Submission) {
    for line in submission.new_lines(ONLY_TASK) {
        notice::relay(&line);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pipeline::Pipeline;

    fn job(keys: &str) -> PipelineStep {
        Pipeline::of_text(&format!("stage.a = {{ {keys} }}")).unwrap().steps.remove(0)
    }

    #[test]
    fn only_the_values_of_variables_may_differ_from_an_order() {
        let submitted = job("run = 'x', env = 'A=1'").job;
        let order =
            StageOrder { run: "0".repeat(32).parse().unwrap(), stage: submitted.name, spec: submitted.spec };
        assert!(order.is_for(&job("run = 'x', env = 'A=2'")));
        assert!(!order.is_for(&job("run = 'x', env = 'B=1'")));
        assert!(!order.is_for(&job("run = 'y', env = 'A=1'")));
    }
}

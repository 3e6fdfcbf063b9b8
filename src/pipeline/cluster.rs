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
use stagelog_replay::history::State as Progress;

use super::{Ended, Inspector, Observer, Outcome, Pipeline};
use crate::{
    base::{
        error::{Error, Result},
        notice,
        notice::Activity,
        os,
    },
    formats::profile::{JobSteps, merge::Merge, nodes::Search, summary::Subject},
    host::slurm::{Cluster, JobFailure, Report, Submission, Watch},
    stage::{Job, Recorder},
};

/// What a job is to do.
#[derive(Serialize, Deserialize)]
pub struct Order {
    pub run: RunId,
    stage: StageName,
    spec: Spec,
}

impl Order {
    /// A variable may have another value on a node.
    pub(super) fn is_for(&self, job: &Job) -> bool {
        let mut spec = self.spec.clone();
        spec.variables.clone_from(&job.spec.variables);
        self.stage == job.name && spec == job.spec && self.spec.variables.keys().eq(spec.variables.keys())
    }
}

/// One `run --on slurm`.
pub struct Dispatch<'a, O> {
    pub pipeline: &'a Pipeline,
    pub cluster: &'a Cluster,
    pub recorder: &'a Recorder<'a>,
    pub observer: &'a O,
}

enum Begun {
    Job(Submission),
    /// It needs no job.
    Settled(Outcome),
}

/// By the positions of their steps.
#[derive(Default)]
struct Board {
    submitted: BTreeMap<usize, (Submission, Activity)>,
    /// Those that this command has submitted, and not picked up.
    new: BTreeSet<usize>,
    outcomes: BTreeMap<usize, Outcome>,
    jobs: BTreeMap<StageName, Report>,
}

impl<O: Observer> Dispatch<'_, O> {
    /// With `at_once`, each job also waits for the one that many before it.
    pub fn run(&self, selected: &[usize], at_once: Option<NonZeroUsize>) -> Result<Ended> {
        self.pipeline.declare(self.recorder)?;
        let mut board = Board::default();
        for &step in selected {
            match self.begin(step, &mut board, at_once) {
                Ok(Begun::Job(batch)) => {
                    drop(board.submitted.insert(step, (batch, Activity::start(&self.job(step).name))))
                }
                Ok(Begun::Settled(outcome)) => self.end(step, outcome, &mut board),
                Err(error) => self.end(step, Outcome::Failed(error), &mut board),
            }
        }
        let mut watch = Watch::default();
        while !board.submitted.is_empty() {
            watch.next(board.submitted.values_mut().map(|(batch, _)| batch))?;
            for step in Vec::from_iter(board.submitted.keys().copied()) {
                let is_next =
                    self.pipeline.steps[step].needs.iter().all(|need| board.outcomes.contains_key(need));
                let (batch, activity) = board.submitted.get_mut(&step).expect("it is listed");
                activity.say(&batch.progress(0));
                batch.new_lines(0).iter().for_each(|line| notice::relay(line));
                if is_next && batch.state(0).is_over() {
                    let (batch, _) = board.submitted.remove(&step).expect("it is listed");
                    let (report, outcome) = self.collect(batch)?;
                    // Slurm cancels a job whose need has failed.
                    let obstacle = self
                        .obstacle(step, &board)
                        .filter(|_| report.job_failure == Some(JobFailure::Cancelled));
                    board.jobs.insert(self.job(step).name.clone(), report);
                    self.end(step, obstacle.unwrap_or(outcome), &mut board);
                }
            }
        }
        Ok(Ended { outcomes: board.outcomes.into_values().collect(), unmet: None, jobs: board.jobs })
    }

    fn job(&self, step: usize) -> &Job {
        &self.pipeline.steps[step].job
    }

    fn end(&self, step: usize, outcome: Outcome, board: &mut Board) {
        let outcome = match outcome {
            Outcome::Blocked(_) => {
                self.recorder.withdraw_verdict(self.job(step)).map_or_else(Outcome::Failed, |()| outcome)
            }
            outcome => outcome,
        };
        self.observer.ended(&self.job(step).name, &outcome);
        board.outcomes.insert(step, outcome);
    }

    fn obstacle(&self, step: usize, board: &Board) -> Option<Outcome> {
        let has_failed = |need: &&usize| board.outcomes.get(need).is_some_and(|outcome| !outcome.succeeded());
        let failed = self.pipeline.steps[step].needs.iter().find(has_failed);
        failed.map(|&need| Outcome::Blocked(format!("it needs {}", self.job(need).name)))
    }

    fn begin(&self, step: usize, board: &mut Board, at_once: Option<NonZeroUsize>) -> Result<Begun> {
        let (job, Recorder { writer, workspace, run_options, .. }) = (self.job(step), self.recorder);
        let subject = format!("run {} {}", writer.ledger().folder().display(), job.name);
        match self.cluster.resume(&subject)? {
            Some(batch) if batch.state(0).is_over() => drop(self.collect(batch)?),
            // It would not wait for a job that was submitted after it.
            Some(batch)
                if batch.order::<Order>()?.spec == job.spec
                    && !self.pipeline.steps[step].needs.iter().any(|need| board.new.contains(need)) =>
            {
                notice::note(format_args!(
                    "picked up job {} of {}, with the options that it has",
                    batch.id, job.name
                ));
                return Ok(Begun::Job(batch));
            }
            Some(Submission { id, .. }) => {
                return Err(Error::unavailable(format!(
                    "Slurm job {id} is still at work on an earlier form of it, or on earlier inputs"
                ))
                .old_hint(format!("wait for that, or run `scancel {id}`")));
            }
            None => {}
        }
        if let Some(blocked) = self
            .obstacle(step, board)
            .or(os::signals::check().err().map(|stop| Outcome::Blocked(stop.message)))
        {
            return Ok(Begun::Settled(blocked));
        }

        let id = |other: &usize| Some(board.submitted.get(other)?.0.id);
        let mut request = job.slurm_request(run_options.device).profiled(self.cluster.profiles.is_some());
        request.after_success = self.pipeline.steps[step].needs.iter().filter_map(id).collect();
        let ahead = at_once.and_then(|jobs| board.submitted.keys().nth_back(jobs.get() - 1));
        let locks = board.submitted.keys().filter(|&&other| self.pipeline.locks_before(other, step));
        request.after_end = locks.chain(ahead).filter_map(id).collect();

        let known = writer.ledger().locked(|locked| locked.stage(&job.name))?;
        let inspector = Inspector { workspace, ledger: writer.ledger(), run_options };
        if request.after_success.is_empty() && inspector.is_fresh(job, known.as_ref()) {
            return Ok(Begun::Settled(Outcome::UpToDate));
        }
        let order = Order { run: writer.run(), stage: job.name.clone(), spec: job.spec.clone() };
        let batch = self.cluster.submit(&subject, job.name.as_str(), &order, &request)?;
        notice::note(format_args!("submitted {} as job {}", job.name, batch.id));
        board.new.insert(step);
        Ok(Begun::Job(batch))
    }

    /// Tells the ledger what a job that is over could not say itself.
    fn collect(&self, mut batch: Submission) -> Result<(Report, Outcome)> {
        let (Order { run, stage, .. }, writer) = (batch.order()?, self.recorder.writer);
        let (report, answer) = batch.answer::<Outcome>(0);
        batch.new_lines(0).iter().for_each(|line| notice::relay(line));
        writer.ledger().catch_up()?;
        let attempt = writer.ledger().locked(|locked| locked.stage(&stage))?.map(|stage| stage.attempt);
        if let Some(attempt) = attempt.filter(|attempt| attempt.run == run) {
            if let (Some(job_failure), Err(error), false) =
                (report.job_failure, &answer, attempt.state == Progress::Finished)
            {
                let failed =
                    StageFailed::builder().cause(job_failure.cause()).message(&error.message).build();
                writer.append(vec![Draft::witnessed(&failed.into()).about(stage.clone())])?;
            }
            if let Err(error) =
                self.attach_profile(Subject { stage: stage.clone(), run, job: batch.id, step: None })
            {
                notice::warn(format_args!("{stage} gets no profile: {error}"));
            }
        }
        batch.discard();
        Ok((report, answer.unwrap_or_else(Outcome::Failed)))
    }

    fn attach_profile(&self, subject: Subject) -> Result<()> {
        let Some(folder) = &self.cluster.profiles else { return Ok(()) };
        let (steps, user) = (JobSteps { job: Some(subject.job), steps: Default::default() }, os::user_name());
        let search =
            Search { folder, user: user.as_deref(), steps: &steps, nodes: None, wait: Duration::ZERO };
        let merge = Merge::of(&search.run()?, |place| place.display().to_string())?;
        let attached = subject.attach(&merge.profile, &merge.bytes, &steps)?;
        self.recorder.writer.ledger().objects().store_all([merge.bytes.as_slice()])?;
        self.recorder.writer.append(vec![Draft::witnessed(&attached.into())]).map(drop)
    }
}

//! Runs the stages of a pipeline on this host, each as soon as all that it waits for has ended.

use std::{
    collections::BTreeMap,
    num::NonZeroUsize,
    panic::{self, AssertUnwindSafe},
    sync::mpsc,
    thread,
};

use stagelog_replay::history::Stage;

use super::{Pipeline, PipelineRun, RunSummary, StageOutcome, StageSummary, run::HostCheck};
use crate::stage::RunOptions;

/// Runs the `selected` steps, each in a thread of its own, and at most `at_once` at a time.
pub fn run(
    run: &PipelineRun<'_>,
    history: &[Stage],
    selected: &[usize],
    at_once: NonZeroUsize,
) -> RunSummary {
    let mut schedule = LocalSchedule::new(run.pipeline, selected, run.recorder.run_options);
    let all_gpus = schedule.gpus.concat();
    let host = HostCheck::default();
    let attempt = |step: usize, obstacle: Option<String>| {
        let job = run.job(step);
        if let Some(reason) = obstacle {
            return run.block(job, reason);
        }
        let known = history.iter().find(|stage| stage.name == job.name);
        let host_is_fit = || host.passes(|| run.check_host(all_gpus.clone()));
        run.bring_up_to_date(job, known, host_is_fit).unwrap_or_else(StageOutcome::Failed)
    };

    let (sender, receiver) = mpsc::channel();
    thread::scope(|scope| {
        let mut running = 0;
        while running > 0 || !schedule.waiting.is_empty() {
            if running < at_once.get()
                && let Some(step) = schedule.take_ready()
            {
                let obstacle = run.obstacle(step, |need| !schedule.has_succeeded(need));
                let sender = sender.clone();
                let attempt = &attempt;
                scope.spawn(move || {
                    // A panic is sent on, or this loop would wait for the step for ever.
                    let ended = panic::catch_unwind(AssertUnwindSafe(|| attempt(step, obstacle)));
                    let _ = sender.send((step, ended));
                });
                running += 1;
            } else {
                let (step, ended) = receiver.recv().expect("a step is running");
                let outcome = ended.unwrap_or_else(|panic| panic::resume_unwind(panic));
                run.observer.ended(&run.job(step).name, &outcome);
                schedule.outcomes.insert(step, outcome);
                running -= 1;
            }
        }
    });

    let summary =
        |(step, outcome)| StageSummary { name: run.job(step).name.clone(), outcome, slurm_job: None };
    RunSummary {
        stages: schedule.outcomes.into_iter().map(summary).collect(),
        unmet: host.into_error(),
        mixed: Vec::new(),
    }
}

/// Knows which steps have yet to start and which have ended, and so which may start next.
struct LocalSchedule<'a> {
    pipeline: &'a Pipeline,
    selected: &'a [usize],
    /// The device numbers of the GPUs that each step uses.
    gpus: Vec<Vec<u32>>,
    /// The steps that have not started, in the pipeline's order.
    waiting: Vec<usize>,
    outcomes: BTreeMap<usize, StageOutcome>,
}

impl<'a> LocalSchedule<'a> {
    fn new(pipeline: &'a Pipeline, selected: &'a [usize], run_options: &RunOptions) -> Self {
        let gpus = pipeline.steps.iter().map(|step| step.job.gpus(run_options.device)).collect();
        Self { pipeline, selected, gpus, waiting: selected.to_vec(), outcomes: BTreeMap::new() }
    }

    /// Takes the first waiting step that may start.
    fn take_ready(&mut self) -> Option<usize> {
        let position = self.waiting.iter().position(|&step| self.is_ready(step))?;
        Some(self.waiting.remove(position))
    }

    fn is_ready(&self, step: usize) -> bool {
        let has_ended = |other: &usize| self.outcomes.contains_key(other);
        let mut ahead = self.selected.iter().filter(|&&other| self.queues_behind(step, other));
        self.pipeline.steps[step].needs.iter().all(has_ended) && ahead.all(has_ended)
    }

    /// Says whether `step` must wait for the end of `other`, although it does not need it to succeed.
    fn queues_behind(&self, step: usize, other: usize) -> bool {
        // Stages take turns on a GPU, in the pipeline's order.
        let waits_for_gpu = other < step && self.gpus[other].iter().any(|gpu| self.gpus[step].contains(gpu));
        waits_for_gpu || self.pipeline.waits_for_lock(step, other)
    }

    fn has_succeeded(&self, step: usize) -> bool {
        self.outcomes.get(&step).is_some_and(StageOutcome::succeeded)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_waits_for_its_needs_and_for_its_gpu() {
        let pipeline = Pipeline::of_text(
            "stage.first = { run = 'x', gpus = [0] }
             stage.same-gpu = { run = 'x', gpus = [0] }
             stage.other-gpu = { run = 'x', gpus = [1] }
             stage.follower = { run = 'x', after = 'other-gpu' }",
        )
        .unwrap();
        let mut schedule = LocalSchedule::new(&pipeline, &[0, 1, 2, 3], &RunOptions::default());
        assert_eq!(schedule.take_ready(), Some(0));
        assert_eq!(schedule.take_ready(), Some(2));
        assert_eq!(schedule.take_ready(), None);

        schedule.outcomes.insert(0, StageOutcome::Blocked(String::new()));
        assert_eq!(schedule.take_ready(), Some(1));
        assert_eq!(schedule.take_ready(), None);

        schedule.outcomes.insert(2, StageOutcome::UpToDate);
        assert_eq!(schedule.take_ready(), Some(3));
    }
}

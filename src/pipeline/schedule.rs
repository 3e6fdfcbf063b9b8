//! Runs the stages of a pipeline on this host, each as soon as all that it waits for has ended and there is room for
//! it.

use std::{
    collections::BTreeMap,
    num::NonZeroUsize,
    panic::{self, AssertUnwindSafe},
    sync::mpsc,
    thread,
};

use stagelog_replay::history::Stage;

use super::{
    Pipeline, PipelineRun, RunSummary, StageOutcome, StageSummary,
    room::{HostRoom, StepDemand},
    run::HostCheck,
};
use crate::{
    host::environment::gpu::Device,
    stage::{Recorder, RunOptions},
};

/// Runs the `selected` steps, each in a thread of its own, and at most `at_once` at a time.
pub fn run(
    run: &PipelineRun<'_>,
    history: &[Stage],
    selected: &[usize],
    at_once: Option<NonZeroUsize>,
) -> RunSummary {
    let run_options = run.recorder.run_options;
    let all_gpus: Vec<u32> =
        run.pipeline.steps.iter().flat_map(|step| step.job.gpus(run_options.device)).collect();
    let demands: Vec<_> = run.pipeline.steps.iter().map(|step| StepDemand::of(step, run_options)).collect();
    let room = HostRoom::of_this_host(at_once, &demands);
    let mut schedule = LocalSchedule::new(run.pipeline, selected, demands, room);
    let history: BTreeMap<_, _> = history.iter().map(|stage| (&stage.name, stage)).collect();
    let host = HostCheck::default();
    let attempt = |step: usize, device: Option<Device>, obstacle: Option<String>| {
        let job = run.job(step);
        if let Some(reason) = obstacle {
            return run.block(job, reason);
        }
        let placed = RunOptions { device: device.or(run_options.device), ..run_options.clone() };
        let run = PipelineRun { recorder: Recorder { run_options: &placed, ..run.recorder }, ..*run };
        let host_is_fit = || host.passes(|| run.check_host(all_gpus.clone()));
        run.bring_step_up_to_date(step, history.get(&job.name).copied(), host_is_fit)
            .unwrap_or_else(StageOutcome::Failed)
    };

    let (sender, receiver) = mpsc::channel();
    thread::scope(|scope| {
        while schedule.outcomes.len() < selected.len() {
            if let Some((step, device)) = schedule.take_ready() {
                let obstacle = run.obstacle(step, |need| schedule.has_failed(need));
                let sender = sender.clone();
                let attempt = &attempt;
                scope.spawn(move || {
                    // A panic is sent on, or this loop would wait for the step for ever.
                    let ended = panic::catch_unwind(AssertUnwindSafe(|| attempt(step, device, obstacle)));
                    let _ = sender.send((step, ended));
                });
            } else {
                let (step, ended) = receiver.recv().expect("a step is running");
                let outcome = ended.unwrap_or_else(|panic| panic::resume_unwind(panic));
                run.observer.ended(&run.job(step).name, &outcome);
                schedule.end(step, outcome);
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
struct LocalSchedule {
    /// What each step of the pipeline needs of the host.
    demands: Vec<StepDemand>,
    room: HostRoom,
    /// The steps that have not started, each with the selected steps that must end first.
    waiting: BTreeMap<usize, Vec<usize>>,
    outcomes: BTreeMap<usize, StageOutcome>,
}

impl LocalSchedule {
    fn new(pipeline: &Pipeline, selected: &[usize], demands: Vec<StepDemand>, room: HostRoom) -> Self {
        let mut waiting = BTreeMap::new();
        for &step in selected {
            // What a frozen stage needs may not be selected.
            let mut ahead = pipeline.steps[step].needs.clone();
            ahead.retain(|need| selected.binary_search(need).is_ok());
            for &other in selected.iter().take_while(|&&other| other < step) {
                // Stages take turns on a GPU, in the pipeline's order.
                if demands[step].shares_gpu_with(&demands[other]) || pipeline.waits_for_lock(step, other) {
                    ahead.push(other);
                }
            }
            waiting.insert(step, ahead);
        }
        Self { demands, room, waiting, outcomes: BTreeMap::new() }
    }

    /// Takes the first waiting step that may start. It comes with the first of its GPUs, if those were chosen for it.
    fn take_ready(&mut self) -> Option<(usize, Option<Device>)> {
        let is_ready = |step: usize, ahead: &[usize]| {
            self.room.has_room_for(&self.demands[step])
                && ahead.iter().all(|other| self.outcomes.contains_key(other))
        };
        let (&step, _) = self.waiting.iter().find(|(step, ahead)| is_ready(**step, ahead))?;
        self.waiting.remove(&step);
        Some((step, self.room.take(step, &self.demands[step])))
    }

    fn end(&mut self, step: usize, outcome: StageOutcome) {
        self.room.give_back(step);
        self.outcomes.insert(step, outcome);
    }

    fn has_failed(&self, step: usize) -> bool {
        self.outcomes.get(&step).is_some_and(|outcome| !outcome.succeeded())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Schedules a pipeline on a host with 4 cores, 8 GiB and 3 cards.
    fn schedule_of(text: &str, at_once: usize) -> LocalSchedule {
        let pipeline = Pipeline::of_text(text).unwrap();
        let demands =
            pipeline.steps.iter().map(|step| StepDemand::of(step, &RunOptions::default())).collect();
        let room = HostRoom::new(NonZeroUsize::new(at_once), 4.0, 8 << 30, 3);
        LocalSchedule::new(&pipeline, &pipeline.select(&[]).unwrap(), demands, room)
    }

    fn started(schedule: &mut LocalSchedule) -> Vec<usize> {
        std::iter::from_fn(|| schedule.take_ready()).map(|(step, _)| step).collect()
    }

    #[test]
    fn a_step_waits_for_its_needs_and_for_its_gpu() {
        let mut schedule = schedule_of(
            "stage.first = { run = 'x', gpus = [0] }
             stage.same-gpu = { run = 'x', gpus = [0] }
             stage.other-gpu = { run = 'x', gpus = [1] }
             stage.follower = { run = 'x', after = 'other-gpu' }",
            9,
        );
        assert_eq!(started(&mut schedule), [0, 2]);
        schedule.end(0, StageOutcome::Blocked(String::new()));
        assert_eq!(started(&mut schedule), [1]);
        schedule.end(2, StageOutcome::UpToDate);
        assert_eq!(started(&mut schedule), [3]);
    }

    #[test]
    fn points_run_side_by_side_within_what_they_declare() {
        for (keys, at_once, expected) in [
            ("", 0, 1),
            ("", 6, 6),
            ("cpus = 1", 0, 4),
            ("cpus = 1", 6, 4),
            ("cpus = 1", 2, 2),
            ("cpus = 1.5", 0, 2),
            ("cpus = 9", 0, 1),
            ("slurm.cpus = 2", 0, 2),
            ("cpus = 1, memory = '3 GiB'", 0, 2),
            ("memory = '1 GiB'", 0, 4),
            ("gpus = 1", 0, 3),
            ("gpus = 2", 6, 1),
        ] {
            let text = format!("stage.a = {{ run = 'x', matrix.n = [1, 2, 3, 4, 5, 6, 7], {keys} }}");
            assert_eq!(
                started(&mut schedule_of(&text, at_once)).len(),
                expected,
                "{keys} with --jobs {at_once}"
            );
        }
        assert_eq!(started(&mut schedule_of("stage.a.run = 'x'\nstage.b.run = 'x'", 0)), [0]);
    }

    #[test]
    fn a_point_gets_a_card_that_no_other_stage_has() {
        let text =
            "stage.a = { run = 'x', gpus = [1] }\nstage.b = { run = 'x', gpus = 1, matrix.n = [1, 2, 3] }";
        let mut schedule = schedule_of(text, 9);
        assert_eq!(schedule.take_ready(), Some((0, None)));
        assert_eq!(schedule.take_ready(), Some((1, Some(Device::Cuda(0)))));
        assert_eq!(schedule.take_ready(), Some((2, Some(Device::Cuda(2)))));
        assert_eq!(schedule.take_ready(), None);
        schedule.end(2, StageOutcome::UpToDate);
        assert_eq!(schedule.take_ready(), Some((3, Some(Device::Cuda(2)))));
    }
}

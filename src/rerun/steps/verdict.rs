//! Says what the steps of a rerun mean for its stage.

use ledger_schema::body::{StepsChecked, Verdict};
use stagelog_replay::{history::Success, steps::RecordedSteps};

use super::{
    RunPart, StepFindings, StepTask,
    follow::{DifferenceSort, StepDifference, steps_decide},
};
use crate::{
    base::text,
    rerun::{Replayer, replayed::RerunFindings},
    store::objects::Secrets,
};

/// A verdict names no more tensors than this.
const MOST_NAMES: usize = 20;

impl Replayer<'_> {
    /// Chooses what the replay's own rerun does about steps. `is_fed` says that it has other inputs than the record.
    pub(in crate::rerun) fn step_task(&self, run: &Success, part: Option<RunPart>, is_fed: bool) -> StepTask {
        if let Some(part) = part {
            return StepTask::Part(part);
        }
        if is_fed || !matches!(RecordedSteps::of(run), Some(Ok(_))) {
            return StepTask::Unwatched;
        }
        // A chain and the experiments of `--vary` need the outputs.
        let needs_outputs = self.to_end || self.chain.is_some() || self.vary.is_some();
        StepTask::Whole { stops: steps_decide(run) && !needs_outputs }
    }
}

impl RerunFindings {
    /// Adds what was `seen` of the steps to a verdict that so far rests on the outputs alone.
    pub(in crate::rerun) fn weigh_steps(
        &mut self,
        run: &Success,
        task: StepTask,
        seen: &StepFindings,
        secrets: &Secrets,
    ) {
        let recorded = match RecordedSteps::of(run) {
            None => return,
            Some(Ok(recorded)) => recorded,
            Some(Err(why)) => return self.leave_steps_unchecked(run, 0, why),
        };
        if task == StepTask::Unwatched {
            return self.leave_steps_unchecked(run, recorded.count(), "it was fed other inputs");
        }
        let is_whole = matches!(task, StepTask::Whole { .. });
        if seen.is_unordered && is_whole && !seen.was_stopped {
            let why = "several processes of the rerun took steps at the same time";
            return self.leave_steps_unchecked(run, recorded.count(), why);
        }

        let mut steps = summary(&recorded, task, seen);
        for name in &mut steps.tensors {
            *name = secrets.masked(name);
        }
        if let Some(operator) = &mut steps.operator {
            for text in operator.module.iter_mut().chain(&mut operator.line) {
                *text = secrets.masked(text);
            }
        }
        self.explanation.clues.extend(seen.other_facts.iter().cloned());

        match &seen.difference {
            Some(difference) if !is_whole || steps_decide(run) => {
                self.verdict = Verdict::Diverged;
                self.add_reason(in_words(difference, task));
            }
            Some(difference) => self.explanation.untested.push(format!(
                "the steps of {} part from the record at step {}, and only its outputs' tolerance was checked after that",
                run.name, difference.step
            )),
            None if is_whole && seen.is_complete && run.spec().outputs.is_empty() && self.reason.is_none() => {
                // With no outputs, the steps are all that the stage has promised.
                self.verdict = Verdict::Identical;
            }
            None if !is_whole && seen.is_complete && self.verdict != Verdict::Diverged => self.pass_as_part(task),
            None => {}
        }
        if seen.difference.is_none()
            && let Some(difference) = &seen.generator_difference
        {
            self.explanation.untested.push(format!(
                "in {}, {} differed from step {} on, although no weight did",
                run.name,
                text::some_of(&difference.names, 3),
                difference.step
            ));
        }
        self.steps = Some(steps);
    }

    fn leave_steps_unchecked(&mut self, run: &Success, recorded: u64, why: impl ToString) {
        self.steps = Some(StepsChecked::builder().recorded(recorded).checked(0).build());
        self.explanation.untested.push(format!(
            "the steps of {} were not checked: {}",
            run.name,
            why.to_string()
        ));
    }

    /// Gives a part of a spot check its passing verdict. Outputs that follow from a kept state have not been made
    /// from the inputs, and so are never called identical.
    fn pass_as_part(&mut self, task: StepTask) {
        if task == StepTask::Part(RunPart::Ends) {
            if self.outputs.iter().any(|output| !output.verdict.passes()) {
                return;
            }
            for output in self.outputs.iter_mut().filter(|output| output.verdict != Verdict::Observed) {
                output.verdict = Verdict::SpotChecked;
            }
        }
        self.verdict = Verdict::SpotChecked;
    }
}

fn summary(recorded: &RecordedSteps, task: StepTask, seen: &StepFindings) -> StepsChecked {
    let compared_until = match &seen.difference {
        Some(difference) => difference.step + 1,
        None if seen.is_complete && !matches!(task, StepTask::Part(RunPart::Span(_))) => recorded.count(),
        None => seen.matched_until,
    };
    let compared_until = compared_until.min(recorded.count());
    let checked = match task {
        StepTask::Part(RunPart::Span(span)) => compared_until.saturating_sub(span.from),
        // Only the steps before and after the loop count here. All others belong to a span.
        StepTask::Part(RunPart::Ends) => {
            let states = recorded.common_states();
            let before = states.first().map_or(0, |state| state.step).min(compared_until);
            before + compared_until.saturating_sub(states.last().map_or(0, |state| state.step))
        }
        _ => compared_until,
    };

    let mut steps = StepsChecked::builder().recorded(recorded.count()).checked(checked).build();
    let first =
        [&seen.difference, &seen.generator_difference].into_iter().flatten().min_by_key(|one| one.step);
    if let Some(difference) = first {
        steps.first_diverging = Some(difference.step);
        steps.tensors = difference.names.iter().take(MOST_NAMES).cloned().collect();
        if recorded.ranks().len() > 1 {
            steps.rank = Some(difference.rank);
        }
    }
    steps.operator.clone_from(&seen.operator);
    steps
}

fn in_words(difference: &StepDifference, task: StepTask) -> String {
    let step = difference.step;
    match difference.sort {
        DifferenceSort::Digest | DifferenceSort::Generators => {
            format!("its state after step {step} is not the recorded one")
        }
        DifferenceSort::Absent { in_rerun: true } => format!("the rerun did not take step {step}"),
        DifferenceSort::Absent { in_rerun: false } => {
            format!("the rerun took a step {step}, which the record lacks")
        }
        DifferenceSort::FirstState => "its first kept state does not follow from the inputs".to_owned(),
        DifferenceSort::KeptState if task == StepTask::Part(RunPart::Ends) => {
            "its last step does not end in the last kept state".to_owned()
        }
        DifferenceSort::KeptState => {
            format!("it does not end in the state that was kept before step {}", step + 1)
        }
    }
}

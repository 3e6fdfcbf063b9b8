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

        match task {
            StepTask::Part(part) => self.weigh_part(run, &recorded, part, seen),
            _ => self.weigh_whole(run, recorded.count(), seen),
        }
        self.steps = Some(steps);
    }

    fn weigh_whole(&mut self, run: &Success, count: u64, seen: &StepFindings) {
        let name = &run.name;
        if let Some(difference) = &seen.difference {
            if steps_decide(run) {
                self.verdict = Verdict::Diverged;
                self.add_reason(in_words(difference));
            } else {
                self.explanation.untested.push(format!(
                    "the steps of {name} part from the record at step {}, and only its outputs' tolerance was checked after that",
                    difference.step
                ));
            }
            return;
        }
        if let Some(difference) = &seen.generator_difference {
            let generators = text::some_of(&difference.names, 3);
            let step = difference.step;
            self.explanation.untested.push(format!(
                "in {name}, {generators} differed from step {step} on, although no weight did"
            ));
        }
        // With no outputs, the steps are all that the stage has promised.
        if run.spec().outputs.is_empty() && seen.is_complete && self.reason.is_none() {
            if seen.matched_until == count {
                self.verdict = Verdict::Identical;
            } else {
                self.add_reason("it has no outputs, and its last steps have no digest".to_owned());
            }
        }
    }

    fn weigh_part(&mut self, run: &Success, recorded: &RecordedSteps, part: RunPart, seen: &StepFindings) {
        if let Some(difference) = &seen.difference {
            self.verdict = Verdict::Diverged;
            let last_state = recorded.common_states().last().map(|state| state.step);
            let is_last_state =
                difference.sort == DifferenceSort::KeptState && Some(difference.step + 1) == last_state;
            if part == RunPart::Ends && is_last_state {
                self.add_reason("its last step does not end in the last kept state".to_owned());
            } else {
                self.add_reason(in_words(difference));
            }
            return;
        }
        if !seen.is_complete || self.verdict == Verdict::Diverged {
            return;
        }
        self.verdict = if part == RunPart::Ends { self.weigh_end(run) } else { Verdict::SpotChecked };
    }

    /// Returns the verdict on outputs that were made from the last kept state. They were not made from the inputs, and
    /// so are never called identical.
    fn weigh_end(&mut self, run: &Success) -> Verdict {
        let name = &run.name;
        let mut verdict = Verdict::SpotChecked;
        let mut tolerated = Vec::new();
        for output in self.outputs.iter_mut().filter(|output| output.verdict != Verdict::Observed) {
            if output.verdict == Verdict::WithinTolerance {
                output.verdict = Verdict::Diverged;
                tolerated.push(output.path.clone());
            }
            output.verdict = output.verdict.max(Verdict::SpotChecked);
            verdict = verdict.max(output.verdict);
        }
        if !tolerated.is_empty() {
            let paths = text::some_of(&tolerated, 5);
            self.add_reason(format!("{paths} follows from the last kept state only within a tolerance, which a spot check never allows"));
        }
        if self.outputs.iter().all(|output| output.verdict == Verdict::Observed) {
            self.explanation.untested.push(format!(
                "{name} has no output to compare, so what it made of its last state was not checked"
            ));
        }
        if run.spec().outputs.iter().any(|output| output.sets_values_aside()) {
            self.explanation.untested.push(format!("the volatile values that {name} wrote during its steps were taken from the record, and not checked"));
        }
        verdict
    }

    fn leave_steps_unchecked(&mut self, run: &Success, recorded: u64, why: impl ToString) {
        self.steps = Some(StepsChecked::builder().recorded(recorded).checked(0).build());
        self.explanation.untested.push(format!(
            "the steps of {} were not checked: {}",
            run.name,
            why.to_string()
        ));
    }
}

fn summary(recorded: &RecordedSteps, task: StepTask, seen: &StepFindings) -> StepsChecked {
    let compared_until = match &seen.difference {
        Some(difference) => difference.step + 1,
        None => seen.matched_until,
    };
    let compared_until = compared_until.min(recorded.count());
    let checked = match task {
        // A rerun may start before its span. Those steps belong to the span before it, and are not counted twice.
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

fn in_words(difference: &StepDifference) -> String {
    let step = difference.step;
    match difference.sort {
        DifferenceSort::Digest | DifferenceSort::Generators => {
            format!("its state after step {step} is not the recorded one")
        }
        DifferenceSort::MissingFromRerun => format!("the rerun did not take step {step}"),
        DifferenceSort::MissingFromRecord => {
            format!("the rerun took a step {step}, which the record lacks")
        }
        DifferenceSort::FirstState => "its first kept state does not follow from the inputs".to_owned(),
        DifferenceSort::KeptState => {
            format!("it does not end in the state that was kept before step {}", step + 1)
        }
    }
}

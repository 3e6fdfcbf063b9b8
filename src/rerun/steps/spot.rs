//! Chooses the parts of a run that a spot check reruns, and adds up their results.
//!
//! Invariant: a spot check passes only if both ends and every chosen span have passed, and its verdict is then
//! `spot-checked` and nothing stronger.

use std::ops::Range;

use ledger_schema::body::{OutputVerdict, SpanChecked, SpanSample, StepsChecked, Verdict};
use stagelog_replay::{
    history::Success,
    steps::{self, RecordedSteps, StepSpan},
};

use super::{RunPart, StepTask};
use crate::{
    base::{error::Result, text},
    rerun::{Replayed, RerunError},
};

const INCOMPLETE_STATE: &str =
    "if a whole replay passes, the loop hands on something that its `state` does not name";
/// A whole replay tells nothing here, because an incomplete state has changed the recorded run itself.
const INCOMPLETE_RESUMPTION: &str =
    "the run resumed from a kept state, and so lost whatever its `state` does not name";

/// Which spans of each watched run are to be rerun.
pub enum SpotCheck {
    /// The spans that have any of these steps.
    Steps(Range<u64>),
    Sample {
        count: usize,
        seed: String,
        seed_was_given: bool,
    },
}

/// The spot check of one run.
pub struct SpotPlan {
    spans: Vec<StepSpan>,
    sample: Option<SpanSample>,
}

impl SpotCheck {
    /// Returns `None` for a run whose steps were not watched, which is replayed whole. `is_auditor` says that the
    /// user did not sign the run.
    pub fn plan(&self, run: &Success, is_auditor: bool) -> Result<Option<SpotPlan>> {
        let Some(recorded) = RecordedSteps::of(run) else { return Ok(None) };
        // For a run with no kept states, the check of its ends says why it cannot be done.
        let recorded = recorded.unwrap_or_default();
        let all = recorded.spans();
        let plan = match self {
            Self::Steps(range) => {
                if !all.is_empty() && range.end > recorded.count() {
                    return Err(
                        RerunError::NoSuchSteps { stage: run.name.clone(), count: recorded.count() }.into()
                    );
                }
                let spans = all.into_iter().filter(|span| span.from < range.end && span.to > range.start);
                SpotPlan { spans: spans.collect(), sample: None }
            }
            Self::Sample { count, seed, seed_was_given } => {
                let sample = SpanSample::builder()
                    .seed(seed)
                    .seed_was_given(*seed_was_given)
                    .of(all.len() as u64)
                    .by_auditor(is_auditor);
                SpotPlan { spans: steps::draw(&all, *count, seed), sample: Some(sample.build()) }
            }
        };
        Ok(Some(plan))
    }
}

impl SpotPlan {
    pub fn parts(&self) -> impl Iterator<Item = RunPart> {
        [RunPart::Ends].into_iter().chain(self.spans.iter().copied().map(RunPart::Span))
    }

    /// Takes one result for each of [`Self::parts`], and returns that of the whole check.
    pub fn add_up(self, run: &Success, results: &mut impl Iterator<Item = Replayed>) -> Replayed {
        let mut whole = results.next().expect("each part has a result");
        let Some(Ok(recorded)) = RecordedSteps::of(run) else { return whole };
        let mut steps = whole.event.steps.take().unwrap_or_default();
        steps.recorded = recorded.count();
        steps.ends = Some(whole.event.verdict);
        let mut reasons = Vec::from_iter(whole.event.reason.take());
        if whole.event.verdict == Verdict::Diverged && reasons.is_empty() {
            reasons.push("its outputs do not follow from its last kept state".to_owned());
        }

        let resumptions = self.untested_at_resumptions(run, &recorded);
        for span in self.spans {
            let mut part = results.next().expect("each part has a result");
            let verdict = part.event.verdict;
            steps.spans.push(SpanChecked::builder().from(span.from).to(span.to).verdict(verdict).build());
            add_steps(&mut steps, part.event.steps.take().unwrap_or_default());
            // Spans that cannot be replayed most often have one reason.
            if let Some(reason) = part.event.reason.take()
                && !(verdict == Verdict::NotReplayable
                    && reasons.iter().any(|other| other.ends_with(&reason)))
            {
                reasons.push(format!("{}: {reason}", in_words(span, &recorded)));
            }
            absorb(&mut whole, part);
        }

        match whole.event.verdict {
            Verdict::Diverged if recorded.resumptions().is_empty() => {
                whole.explanation.clues.push(INCOMPLETE_STATE.to_owned())
            }
            Verdict::Diverged => whole.explanation.clues.push(INCOMPLETE_RESUMPTION.to_owned()),
            Verdict::SpotChecked if steps.checked < steps.recorded => {
                whole.explanation.untested.push(format!(
                    "{} of the {} steps of {} were not checked",
                    steps.recorded - steps.checked,
                    steps.recorded,
                    run.name
                ))
            }
            _ => {}
        }
        if whole.event.verdict == Verdict::SpotChecked {
            whole.explanation.untested.extend(resumptions);
        } else {
            withdraw_passes(&mut whole.event.outputs);
        }
        steps.sample = self.sample;
        whole.event.steps = Some(steps);
        whole.event.reason = if reasons.is_empty() { None } else { Some(reasons.join("; ")) };
        whole
    }

    /// Says what a pass of this plan leaves unknown about a run that resumed.
    fn untested_at_resumptions(&self, run: &Success, recorded: &RecordedSteps) -> Option<String> {
        let resumptions = recorded.resumptions();
        if resumptions.is_empty() {
            return None;
        }
        let start_of_ends = StepTask::Part(RunPart::Ends).start(recorded);
        let mut uncrossed = Vec::new();
        for &step in &resumptions {
            let is_in_span =
                self.spans.iter().any(|span| recorded.start_to_check(span.from) < step && step < span.to);
            if !is_in_span && start_of_ends.is_none_or(|start| step <= start) {
                uncrossed.push(step);
            }
        }
        let name = &run.name;
        if !uncrossed.is_empty() {
            let steps = text::some_of(&uncrossed, 5);
            return Some(format!("{name} resumed at step {steps}, and the span from there was not checked"));
        }
        let steps = text::some_of(&Vec::from_iter(resumptions), 5);
        Some(format!(
            "{name} resumed at step {steps} and holds across that, but only a whole replay shows a gap in its `state` \
             that takes more than a span to matter"
        ))
    }
}

/// Names a span, and the earlier step from which it was rerun if there is one.
fn in_words(span: StepSpan, recorded: &RecordedSteps) -> String {
    let StepSpan { from, to } = span;
    let start = recorded.start_to_check(from);
    if start == from {
        return format!("steps {from}..{to}");
    }
    format!("steps {from}..{to}, rerun from step {start} because the run resumed at {from}")
}

/// The outputs were made from the last kept state. Unless the whole check has passed, nothing vouches for that state,
/// so they count as not judged.
fn withdraw_passes(outputs: &mut [OutputVerdict]) {
    for output in outputs {
        if output.verdict.passes() && output.verdict != Verdict::Observed {
            output.verdict = Verdict::NotReplayable;
        }
    }
}

/// Counts the steps of one more part, and keeps the earliest difference.
fn add_steps(whole: &mut StepsChecked, part: StepsChecked) {
    whole.checked += part.checked;
    let Some(step) = part.first_diverging else { return };
    // At the same step, a span knows more than the check of the start.
    if whole.first_diverging.is_none_or(|earliest| step <= earliest) {
        whole.first_diverging = Some(step);
        whole.rank = part.rank;
        whole.tensors = part.tensors;
        whole.operator = part.operator;
    }
}

/// Adds all but the steps and the reason of one more part to the result of the whole check.
fn absorb(whole: &mut Replayed, part: Replayed) {
    whole.found_damage |= part.found_damage;
    whole.lacks_gpu &= part.lacks_gpu;
    // A check has computed exactly only if each of its parts has, so a part that has not is the one to show.
    if let Some(exact) = part.event.exact
        && (whole.event.exact.is_none() || exact.replayed.is_none())
    {
        whole.event.exact = Some(exact);
    }
    if part.event.verdict > whole.event.verdict {
        whole.event.verdict = part.event.verdict;
        whole.event.evidence = part.event.evidence;
        whole.explanation.last_lines = part.explanation.last_lines;
        whole.explanation.contrasts = part.explanation.contrasts;
        whole.explanation.obstacle = part.explanation.obstacle;
    }
    for clue in part.explanation.clues {
        if !whole.explanation.clues.contains(&clue) {
            whole.explanation.clues.push(clue);
        }
    }
    if let Some(borrowing) = part.explanation.borrowing {
        let all = whole.explanation.borrowing.get_or_insert_default();
        all.add(borrowing);
        whole.event.sealed = all.is_sealed();
        whole.event.borrowed.clone_from(&all.borrowed);
    }
}

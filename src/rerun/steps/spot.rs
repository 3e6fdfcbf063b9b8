//! Chooses the parts of a run that a spot check reruns, and adds up their results.
//!
//! Invariant: a spot check passes only if both ends and every chosen span have passed, and its verdict is then
//! `spot-checked` and nothing stronger.

use std::ops::Range;

use ledger_schema::body::{SpanChecked, SpanSample, StepsChecked, Verdict};
use stagelog_replay::{
    history::Success,
    steps::{self, RecordedSteps, StepSpan},
};

use super::RunPart;
use crate::{
    base::error::Result,
    rerun::{Replayed, RerunError},
};

const INCOMPLETE_STATE: &str =
    "if a whole replay passes, the loop hands on something that its `state` does not name";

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
                reasons.push(format!("steps {}..{}: {reason}", span.from, span.to));
            }
            absorb(&mut whole, part);
        }

        match whole.event.verdict {
            Verdict::Diverged => whole.explanation.clues.push(INCOMPLETE_STATE.to_owned()),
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
        if whole.event.verdict == Verdict::SpotChecked
            && let Some(step) = resumed_at(&recorded)
        {
            whole.explanation.untested.push(format!(
                "{} resumed at step {step}, and only a whole replay shows that an unbroken run gives the same",
                run.name
            ));
        }
        steps.sample = self.sample;
        whole.event.steps = Some(steps);
        whole.event.reason = if reasons.is_empty() { None } else { Some(reasons.join("; ")) };
        whole
    }
}

/// Returns the step at which a run last resumed. If the state lacked something there, the span from it lacks that too,
/// and passes.
fn resumed_at(recorded: &RecordedSteps) -> Option<u64> {
    let events = recorded.ranks().flat_map(|rank| recorded.events(rank));
    events.filter(|event| event.inherited_from.is_some()).map(|event| event.end).max()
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

//! What a run has signed of its steps, and how spot checks of them add up.
//!
//! Invariant: the spans and the two ends of a run leave no gap. Whatever its signer has labelled or left out, each kept
//! state that a check starts from is one that another check must arrive at.

use std::collections::{BTreeMap, BTreeSet};

use ledger_schema::{
    Digest, KeyId,
    body::{KeptBecause, KeptState, StatePlace, StepsChecked, StepsRecorded, Verdict},
};
use serde::{Deserialize, Serialize};

use crate::history::Success;

/// The steps from one kept state to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct StepSpan {
    /// Its first step.
    pub from: u64,
    /// The step after its last.
    pub to: u64,
}

impl StepSpan {
    /// Returns how many steps it has.
    pub fn steps(self) -> u64 {
        self.to.saturating_sub(self.from)
    }
}

/// Why the steps of a watched run cannot be held against those of a rerun.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NoSteps {
    /// The hook saw no optimizer and no loop.
    #[error("no step was seen when it ran")]
    NoneSeen,
    /// Chance decided which process's steps came first.
    #[error("several of its processes took steps at the same time, and were no ranks of one training")]
    Unordered,
    /// Its first step need not have been the training's first.
    #[error("it started from files that an unfinished run had left, so its step 0 may not be a rerun's")]
    ResumedByItself,
}

/// The `steps.recorded` events of one run, by rank.
#[derive(Clone, Debug, Default)]
pub struct RecordedSteps {
    ranks: BTreeMap<u32, Vec<StepsRecorded>>,
    /// The states of each rank, by the step that starts from them.
    states: BTreeMap<u32, BTreeMap<u64, KeptState>>,
}

impl RecordedSteps {
    /// Gathers events, which must be in the order of the log.
    pub fn gather(events: impl IntoIterator<Item = StepsRecorded>) -> Self {
        let mut steps = Self::default();
        for event in events {
            let states = steps.states.entry(event.rank).or_default();
            states.extend(event.states.iter().map(|state| (state.step, state.clone())));
            steps.ranks.entry(event.rank).or_default().push(event);
        }
        steps
    }

    /// Returns the steps of a run, or `None` if they were not watched.
    pub fn of(run: &Success) -> Option<Result<Self, NoSteps>> {
        run.spec().steps.as_ref()?;
        let steps = Self::gather(run.reported(StepsRecorded::KIND));
        let mut kept_outputs = run.started.started_from.iter();
        Some(if steps.is_unordered() {
            Err(NoSteps::Unordered)
        } else if steps.count() == 0 {
            Err(NoSteps::NoneSeen)
        } else if kept_outputs.any(|kept| kept.reason == KeptBecause::Unfinished) {
            Err(NoSteps::ResumedByItself)
        } else {
            Ok(steps)
        })
    }

    /// Says whether several processes of one rank took steps at the same time.
    pub fn is_unordered(&self) -> bool {
        self.ranks.values().flatten().any(|event| event.unordered)
    }

    /// Returns the ranks that took steps.
    pub fn ranks(&self) -> impl ExactSizeIterator<Item = u32> {
        self.ranks.keys().copied()
    }

    /// Returns the events of one rank.
    pub fn events(&self, rank: u32) -> &[StepsRecorded] {
        self.ranks.get(&rank).map_or(&[], Vec::as_slice)
    }

    /// Returns how many steps one rank took.
    pub fn count_of(&self, rank: u32) -> u64 {
        self.events(rank).iter().map(|event| event.end).max().unwrap_or(0)
    }

    /// Returns how many steps the run took. Ranks take their steps together.
    pub fn count(&self) -> u64 {
        self.ranks().map(|rank| self.count_of(rank)).max().unwrap_or(0)
    }

    /// Returns the state that a rank kept before `step`.
    pub fn state(&self, rank: u32, step: u64) -> Option<&KeptState> {
        self.states.get(&rank)?.get(&step)
    }

    /// Returns the states that all ranks kept, as the first rank has them, in the order of their steps.
    pub fn common_states(&self) -> Vec<&KeptState> {
        let Some(of_first_rank) = self.states.values().next() else { return Vec::new() };
        let is_common =
            |state: &&KeptState| self.states.values().all(|states| states.contains_key(&state.step));
        of_first_rank.values().filter(is_common).collect()
    }

    /// Returns the steps of the states from which a loop can go on, in their order.
    pub fn starting_steps(&self) -> Vec<u64> {
        let states = self.common_states().into_iter();
        states.filter(|state| state.place != StatePlace::AfterLoop).map(|state| state.step).collect()
    }

    /// Returns the steps at which the run, or an unfinished one before it, resumed from a kept state.
    pub fn resumptions(&self) -> BTreeSet<u64> {
        let mut steps = BTreeSet::new();
        for events in self.ranks.values() {
            for (earlier, later) in events.iter().zip(events.iter().skip(1)) {
                // A job that Slurm has requeued inherits from its own run. There, only the facts that each new process
                // reports tell where one attempt ends and the next begins.
                let is_of_next_attempt =
                    later.inherited_from != earlier.inherited_from || !later.facts.is_empty();
                if earlier.inherited_from.is_some() && is_of_next_attempt {
                    steps.insert(earlier.end);
                }
            }
        }
        // No run resumes from its first state, since that would save no work.
        let starts = self.starting_steps();
        steps.retain(|step| starts.contains(step) && starts.first() != Some(step));
        steps
    }

    /// Returns the step of the state from which to rerun, in order to check what follows the state before `step`.
    ///
    /// That is `step` itself, unless the run resumed there. The resumed run lost whatever the state lacks, and a rerun
    /// from the same state would lose the same and agree with it. So that rerun starts one state earlier.
    pub fn start_to_check(&self, step: u64) -> u64 {
        if !self.resumptions().contains(&step) {
            return step;
        }
        self.starting_steps().into_iter().rfind(|&start| start < step).unwrap_or(step)
    }

    /// Returns the spans, in their order. They reach from the first common state to the last.
    pub fn spans(&self) -> Vec<StepSpan> {
        let states = self.common_states();
        let mut spans = Vec::new();
        let Some(first) = states.first() else { return spans };
        let mut from = first.step;
        for (position, state) in states.iter().enumerate().skip(1) {
            let is_last = position + 1 == states.len();
            if state.place != StatePlace::BeforeLastStep || is_last {
                spans.push(StepSpan { from, to: state.step });
                from = state.step;
            }
        }
        spans
    }
}

/// Draws `count` of the spans, and returns them in their order. Each span is as likely as any other to whoever does
/// not know the seed.
pub fn draw(spans: &[StepSpan], count: usize, seed: &str) -> Vec<StepSpan> {
    let mut drawn = spans.to_vec();
    drawn.sort_by_cached_key(|span| Digest::of(format!("{seed} {}", span.from)));
    drawn.truncate(count);
    drawn.sort();
    drawn
}

/// What all spot checks of one run have found together.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SpotChecks {
    /// The spans that someone has seen pass, and nobody fail.
    pub passed: BTreeSet<StepSpan>,
    /// Those of them that someone other than the run's signer has seen pass.
    pub passed_by_others: BTreeSet<StepSpan>,
    /// Someone has seen the run's start and end pass.
    pub has_passed_ends: bool,
    /// The spans that someone has seen fail.
    pub failed: BTreeSet<StepSpan>,
    /// Someone has seen the run's start or end fail.
    pub has_failed_end: bool,
    /// The keys that signed those checks.
    pub signers: BTreeSet<KeyId>,
}

impl SpotChecks {
    /// Adds a replay of `run`. A span that the run does not have counts for nothing.
    pub fn add(&mut self, run: &Success, signer: KeyId, checked: &StepsChecked) {
        let Some(Ok(steps)) = RecordedSteps::of(run) else { return };
        let spans = steps.spans();
        if checked.ends.is_none() {
            // A whole replay is no spot check, but the span in which it has parted from the record has failed.
            if let Some(step) = checked.first_diverging
                && let Some(span) = spans.iter().find(|span| (span.from..span.to).contains(&step))
            {
                self.fail(*span);
            }
            return;
        }
        self.signers.insert(signer);
        self.has_failed_end |= checked.ends == Some(Verdict::Diverged);
        self.has_passed_ends |= checked.ends == Some(Verdict::SpotChecked);
        for result in &checked.spans {
            let span = StepSpan { from: result.from, to: result.to };
            if spans.binary_search(&span).is_err() {
                continue;
            }
            if result.verdict == Verdict::Diverged {
                self.fail(span);
            } else if result.verdict == Verdict::SpotChecked && !self.failed.contains(&span) {
                self.passed.insert(span);
                if signer != run.signer {
                    self.passed_by_others.insert(span);
                }
            }
        }
    }

    fn fail(&mut self, span: StepSpan) {
        self.passed.remove(&span);
        self.passed_by_others.remove(&span);
        self.failed.insert(span);
    }

    /// Returns how many steps the spans that passed have.
    pub fn passed_steps(&self) -> u64 {
        self.passed.iter().map(|span| span.steps()).sum()
    }
}

#[cfg(test)]
mod tests {
    use ledger_schema::{
        ObjectRef, ObjectType,
        body::{
            SpanChecked,
            StatePlace::{AfterLoop, BeforeLastStep, Boundary},
            StepWatch,
        },
    };

    use super::*;
    use crate::testing::{Log, finished, started};

    fn event(rank: u32, states: &[(u64, StatePlace)]) -> StepsRecorded {
        let values = ObjectRef::of(ObjectType::File, b"");
        let state = |&(step, place)| KeptState::builder().step(step).place(place).values(values).build();
        StepsRecorded::builder()
            .rank(rank)
            .first(0)
            .end(30)
            .states(states.iter().map(state).collect())
            .build()
    }

    fn span(from: u64, to: u64) -> StepSpan {
        StepSpan { from, to }
    }

    #[test]
    fn the_state_before_the_last_step_lies_inside_the_last_span() {
        let states = [(0, Boundary), (20, Boundary), (29, BeforeLastStep), (30, AfterLoop)];
        let steps = RecordedSteps::gather([event(0, &states)]);
        assert_eq!(steps.spans(), [span(0, 20), span(20, 30)]);
        assert_eq!(steps.starting_steps(), [0, 20, 29]);
    }

    #[test]
    fn no_labelling_leaves_a_state_that_no_span_arrives_at() {
        let places = [Boundary, BeforeLastStep, AfterLoop];
        for labelling in 0..81 {
            let states: Vec<_> =
                (0..4).map(|n| (n * 10, places[labelling / 3_usize.pow(n as u32) % 3])).collect();
            let spans = RecordedSteps::gather([event(0, &states)]).spans();
            assert_eq!((spans[0].from, spans[spans.len() - 1].to), (0, 30));
            assert!(spans.windows(2).all(|pair| pair[0].to == pair[1].from));
        }
    }

    #[test]
    fn only_a_state_that_all_ranks_kept_divides_spans() {
        let all = [(0, Boundary), (10, Boundary), (20, Boundary)];
        let steps = RecordedSteps::gather([event(0, &all), event(1, &[all[0], all[2]])]);
        assert_eq!(steps.spans(), [span(0, 20)]);
    }

    #[test]
    fn a_check_of_any_resumption_starts_one_state_earlier() {
        // Each event has ten steps. It names the run that took them, and says whether a new process began with them.
        let series = |attempts: [(Option<u8>, bool); 4]| {
            let mut events = vec![StepsRecorded::builder().first(0).end(0).build()];
            events[0].states = event(0, &[(0, Boundary)]).states;
            events[0].inherited_from = attempts[0].0.map(|run| [run; 16].into());
            for (first, (run, is_new_process)) in (0..).step_by(10).zip(attempts) {
                let mut event = event(0, &[(first + 10, Boundary)]);
                event.first = first;
                event.end = first + 10;
                event.inherited_from = run.map(|run| [run; 16].into());
                if is_new_process {
                    event.facts.insert("python".into(), "3".into());
                }
                events.push(event);
            }
            let steps = RecordedSteps::gather(events);
            [0, 10, 20, 30].map(|step| steps.start_to_check(step))
        };
        let unbroken = [(None, true), (None, false), (None, true), (None, false)];
        assert_eq!(series(unbroken), [0, 10, 20, 30]);
        let killed_twice = [(Some(1), true), (Some(2), false), (Some(2), false), (None, false)];
        assert_eq!(series(killed_twice), [0, 0, 20, 20]);
        let requeued_twice = [(Some(1), true), (Some(1), false), (Some(1), true), (None, true)];
        assert_eq!(series(requeued_twice), [0, 10, 10, 20]);
    }

    #[test]
    fn each_span_is_drawn_about_as_often_as_any_other() {
        let spans: Vec<_> = (0..10).map(|n| span(n, n + 1)).collect();
        let mut times = [0; 10];
        for seed in 0..2000 {
            for drawn in draw(&spans, 2, &seed.to_string()) {
                times[drawn.from as usize] += 1;
            }
        }
        assert!(times.iter().all(|times| (340..460).contains(times)), "{times:?}");
        assert_eq!(draw(&spans, 11, ""), spans);
    }

    #[test]
    fn spans_add_up_once_each_and_a_failure_outweighs_any_pass() {
        let mut watched = started(&[], &[]);
        watched.spec.steps = Some(StepWatch::builder().every(1).build());
        let mut log = Log::new();
        log.witness("a", watched).witness("a", event(0, &[(0, Boundary), (10, Boundary), (30, AfterLoop)]));
        let run = log.witness("a", finished(&[])).stages().remove(0).success.unwrap();

        let mut checks = SpotChecks::default();
        let mut add = |from, to, verdict| {
            let spans = vec![SpanChecked::builder().from(from).to(to).verdict(verdict).build()];
            let checked = StepsChecked::builder().recorded(30).checked(0).spans(spans);
            checks.add(&run, run.signer, &checked.ends(Verdict::SpotChecked).build());
            checks.passed_steps()
        };
        assert_eq!(add(0, 30, Verdict::SpotChecked), 0);
        assert_eq!(add(0, 10, Verdict::NotReplayable), 0);
        assert_eq!(add(0, 10, Verdict::SpotChecked), 10);
        assert_eq!(add(0, 10, Verdict::SpotChecked), 10);
        assert_eq!(add(10, 30, Verdict::SpotChecked), 30);
        assert_eq!(add(0, 10, Verdict::Diverged), 20);
        assert_eq!(add(0, 10, Verdict::SpotChecked), 20);
    }
}

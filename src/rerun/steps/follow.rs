//! Follows a rerun, and compares each of its steps and kept states with the record as it comes.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use ledger_schema::{
    ObjectRef,
    body::{Contract, PartingOperator, StatePlace},
};
use stagelog_replay::{history::Success, steps::RecordedSteps};

use super::{RunPart, StepTask, parting_operator, states};
use crate::{
    base::error::{Error, Result},
    stage::steps::{Channel, HookReport, SeenStep, StateFiles, read_chunk},
    store::objects::Objects,
};

/// Where a rerun left the record.
#[derive(Clone)]
pub struct StepDifference {
    pub step: u64,
    pub rank: u32,
    /// What differs, by name.
    pub names: Vec<String>,
    pub sort: DifferenceSort,
}

#[derive(Clone, Copy, PartialEq)]
pub enum DifferenceSort {
    /// The digest after the step differs.
    Digest,
    /// Only the state of a global generator differs, which may never reach a result.
    Generators,
    MissingFromRerun,
    MissingFromRecord,
    /// The state in which the loop begins is not the first kept one.
    FirstState,
    /// The steps agree, and the state that was kept after them does not.
    KeptState,
}

/// What was seen of a rerun's steps.
#[derive(Default)]
pub struct StepFindings {
    /// The first difference that is more than a generator's.
    pub difference: Option<StepDifference>,
    /// The first step at which only generators differed, if that came before any other difference.
    pub generator_difference: Option<StepDifference>,
    /// The step after the last one that matched in all ranks.
    pub matched_until: u64,
    /// The rerun has done all that its task asks, and was not cut short before.
    pub is_complete: bool,
    /// The rerun was ended on purpose, so its failure or its outputs say nothing.
    pub was_stopped: bool,
    pub is_unordered: bool,
    pub operator: Option<PartingOperator>,
    /// Each fact about a process that is not the recorded one, in words.
    pub other_facts: Vec<String>,
    /// For a probe: the steps and the list of operators of each rank.
    pub probed: BTreeMap<u32, (Vec<SeenStep>, Vec<u8>)>,
}

pub struct StepFollower<'a> {
    run: &'a Success,
    recorded: &'a RecordedSteps,
    objects: &'a Objects,
    task: StepTask,
    /// The step of the first kept state.
    first_state: u64,
    /// The step of the state that the rerun goes on from.
    start: u64,
    ranks: BTreeMap<u32, RankProgress>,
    has_told_to_stop: bool,
    /// The record or the channel could not be read, so nothing is known.
    error: Option<Error>,
}

#[derive(Default)]
struct RankProgress {
    /// The recorded steps that the rerun has yet to take: first those in memory, and then those of the chunks.
    expected: VecDeque<SeenStep>,
    chunks: VecDeque<ObjectRef>,
    matched_until: u64,
    /// The steps of the kept states that the rerun has arrived at.
    matched_states: BTreeSet<u64>,
    difference: Option<StepDifference>,
    generator_difference: Option<StepDifference>,
    facts: Option<BTreeMap<String, String>>,
    operators: Vec<u8>,
    probed: Vec<SeenStep>,
}

impl<'a> StepFollower<'a> {
    pub fn new(run: &'a Success, recorded: &'a RecordedSteps, task: StepTask, objects: &'a Objects) -> Self {
        let mut follower = Self {
            run,
            recorded,
            objects,
            task,
            first_state: recorded.common_states().first().map_or(0, |state| state.step),
            start: task.start(recorded).unwrap_or(0),
            ranks: BTreeMap::new(),
            has_told_to_stop: false,
            error: None,
        };
        for rank in recorded.ranks() {
            let mut progress = RankProgress::default();
            for event in recorded.events(rank) {
                if follower.covers_any(event.first, event.end) {
                    progress.chunks.extend(event.digests);
                }
            }
            follower.ranks.insert(rank, progress);
        }
        follower
    }

    /// Says whether the task compares any of the steps from `first` up to `end`.
    fn covers_any(&self, first: u64, end: u64) -> bool {
        match self.task {
            StepTask::Whole { .. } => true,
            StepTask::Part(RunPart::Ends) => first < self.first_state || end > self.start,
            StepTask::Part(RunPart::Span(span)) => first < span.to && end > self.start,
            StepTask::Unwatched | StepTask::Probe { .. } => false,
        }
    }

    fn covers(&self, step: u64) -> bool {
        self.covers_any(step, step.saturating_add(1))
    }

    /// Says whether a rank has nothing more to show. A script may start another training after a span has ended.
    fn is_done(&self, progress: &RankProgress) -> bool {
        match self.task {
            StepTask::Part(RunPart::Span(span)) if progress.matched_states.contains(&span.to) => true,
            _ => progress.difference.is_some(),
        }
    }

    /// Compares what is new in the channel, and stops a rerun that has nothing more to show.
    pub fn look(&mut self, channel: &mut Channel) {
        if self.error.is_none() {
            self.error = self.take_reports(channel).err();
        }
        let has_differed = self.ranks.values().any(|rank| rank.difference.is_some());
        let stops = !matches!(self.task, StepTask::Whole { stops: false }) && !channel.is_unordered();
        let are_all_done = !self.ranks.is_empty() && self.ranks.values().all(|rank| self.is_done(rank));
        if self.error.is_some() || ((has_differed || are_all_done) && stops) {
            channel.tell_to_stop();
            self.has_told_to_stop = true;
        }
    }

    fn take_reports(&mut self, channel: &mut Channel) -> Result<()> {
        for rank in channel.ranks() {
            let mut progress = self.ranks.remove(&rank).unwrap_or_default();
            for report in channel.new_reports(rank)? {
                match report {
                    HookReport::Facts(facts) => {
                        progress.facts.get_or_insert(facts);
                    }
                    HookReport::Operators(list) => progress.operators = list,
                    HookReport::Step(step) if matches!(self.task, StepTask::Probe { .. }) => {
                        progress.probed.push(step)
                    }
                    HookReport::Step(_) | HookReport::Kept { .. } if self.is_done(&progress) => {}
                    HookReport::Step(step) => self.compare_step(rank, &mut progress, &step)?,
                    HookReport::Kept { step, place, files } => {
                        self.compare_state(rank, &mut progress, step, place, &files)?
                    }
                }
            }
            self.ranks.insert(rank, progress);
        }
        Ok(())
    }

    /// Returns the next recorded step that the task covers.
    fn next_expected(&self, progress: &mut RankProgress) -> Result<Option<SeenStep>> {
        while progress.expected.is_empty()
            && let Some(chunk) = progress.chunks.pop_front()
        {
            progress.expected = read_chunk(&chunk, self.objects)?.into();
            progress.expected.retain(|step| self.covers(step.number()));
        }
        Ok(progress.expected.pop_front())
    }

    fn compare_step(&self, rank: u32, progress: &mut RankProgress, seen: &SeenStep) -> Result<()> {
        let number = seen.number();
        let differs = |step, sort, names| Some(StepDifference { step, rank, names, sort });
        if let StepTask::Part(RunPart::Span(span)) = self.task
            && number >= span.to
        {
            // The rerun has gone past the place where the record has a state, and has kept none.
            progress.difference = differs(span.to - 1, DifferenceSort::KeptState, Vec::new());
            return Ok(());
        }
        if !self.covers(number) {
            return Ok(());
        }
        match self.next_expected(progress)? {
            Some(expected) if expected.number() < number => {
                progress.difference =
                    differs(expected.number(), DifferenceSort::MissingFromRerun, Vec::new());
            }
            Some(expected) if expected.number() == number => {
                let has_same_weights = expected.digests.state == seen.digests.state;
                if expected.is_same_as(seen) {
                    progress.matched_until = number + 1;
                } else if has_same_weights && matches!(self.task, StepTask::Whole { .. }) {
                    progress.matched_until = number + 1;
                    if progress.generator_difference.is_none() {
                        progress.generator_difference =
                            differs(number, DifferenceSort::Generators, expected.differences(seen));
                    }
                } else {
                    progress.difference = differs(number, DifferenceSort::Digest, expected.differences(seen));
                }
            }
            _ => progress.difference = differs(number, DifferenceSort::MissingFromRecord, Vec::new()),
        }
        Ok(())
    }

    fn compare_state(
        &self,
        rank: u32,
        progress: &mut RankProgress,
        step: u64,
        place: StatePlace,
        files: &StateFiles,
    ) -> Result<()> {
        let StepTask::Part(part) = self.task else { return Ok(()) };
        let is_first = part == RunPart::Ends && progress.matched_states.is_empty();
        if is_first && step != self.first_state {
            let step = step.min(self.first_state);
            progress.difference =
                Some(StepDifference { step, rank, names: Vec::new(), sort: DifferenceSort::FirstState });
            return Ok(());
        }
        // The recorded run may have failed to store a state. Its span is then longer.
        let Some(recorded) = self.recorded.state(rank, step) else { return Ok(()) };
        let mut names = states::differences(recorded, files, self.run, self.objects)?;
        if recorded.place != place {
            names.push("its place in the loop".to_owned());
        }
        if names.is_empty() {
            progress.matched_states.insert(step);
            progress.matched_until = progress.matched_until.max(step);
        } else if is_first {
            progress.difference =
                Some(StepDifference { step, rank, names, sort: DifferenceSort::FirstState });
        } else {
            let step = step.saturating_sub(1);
            progress.difference = Some(StepDifference { step, rank, names, sort: DifferenceSort::KeptState });
        }
        Ok(())
    }

    /// Returns the steps of the kept states at which the rerun must have arrived.
    fn required_states(&self) -> Vec<u64> {
        let StepTask::Part(part) = self.task else { return Vec::new() };
        let is_required = |&step: &u64| match part {
            RunPart::Ends => step == self.first_state || step > self.start,
            RunPart::Span(span) => self.start < step && step <= span.to,
        };
        self.recorded.common_states().iter().map(|state| state.step).filter(is_required).collect()
    }

    /// Returns the first thing that the record has, and that a rank has not done.
    fn first_omission(
        &self,
        rank: u32,
        progress: &mut RankProgress,
        channel: &Channel,
    ) -> Result<Option<StepDifference>> {
        let omitted = |step, sort| Ok(Some(StepDifference { step, rank, names: Vec::new(), sort }));
        let unmatched =
            self.required_states().into_iter().find(|step| !progress.matched_states.contains(step));
        if unmatched == Some(self.first_state) {
            return omitted(self.first_state, DifferenceSort::FirstState);
        }
        if let Some(expected) = self.next_expected(progress)? {
            return omitted(expected.number(), DifferenceSort::MissingFromRerun);
        }
        if let Some(step) = unmatched {
            return omitted(step - 1, DifferenceSort::KeptState);
        }
        // The last steps need not have digests.
        let recorded = self.recorded.count_of(rank);
        let taken = channel.count(rank).unwrap_or(0).max(progress.matched_until);
        if !matches!(self.task, StepTask::Part(RunPart::Span(_))) && taken != recorded {
            let sort = if taken < recorded {
                DifferenceSort::MissingFromRerun
            } else {
                DifferenceSort::MissingFromRecord
            };
            return omitted(taken.min(recorded), sort);
        }
        Ok(None)
    }

    /// Takes the last reports of a command that has ended, and sums up.
    pub fn finish(mut self, channel: &mut Channel, has_succeeded: bool) -> Result<StepFindings> {
        if let Some(error) = self.error.take() {
            return Err(error);
        }
        self.take_reports(channel)?;
        let mut ranks = std::mem::take(&mut self.ranks);
        let mut findings = StepFindings { is_unordered: channel.is_unordered(), ..StepFindings::default() };
        if matches!(self.task, StepTask::Probe { .. }) {
            findings.was_stopped = true;
            findings.probed = ranks
                .into_iter()
                .map(|(rank, progress)| (rank, (progress.probed, progress.operators)))
                .collect();
            return Ok(findings);
        }

        findings.is_complete = true;
        for (&rank, progress) in &mut ranks {
            if progress.difference.is_some() {
                findings.is_complete = false;
            } else if let Some(omission) = self.first_omission(rank, progress, channel)? {
                findings.is_complete = false;
                // A rerun that has failed is reported for that.
                if has_succeeded {
                    progress.difference = Some(omission);
                }
            }
        }
        let is_span = matches!(self.task, StepTask::Part(RunPart::Span(_)));
        findings.matched_until = ranks.values().map(|progress| progress.matched_until).min().unwrap_or(0);
        findings.difference = earliest(ranks.values().map(|progress| &progress.difference));
        findings.generator_difference =
            earliest(ranks.values().map(|progress| &progress.generator_difference));
        let has_differed = findings.difference.is_some();
        // A script may go on after the training that was stopped in it. For a span, nothing of that counts.
        findings.was_stopped = if is_span {
            findings.is_complete || has_differed
        } else {
            has_differed && self.has_told_to_stop && !has_succeeded
        };

        if let Some(difference) = &findings.difference {
            findings.other_facts = self.other_facts(difference.rank, &ranks[&difference.rank]);
            if difference.step == 0 && difference.sort == DifferenceSort::Digest {
                findings.operator = self.parting_in_first_step(&ranks);
            }
        }
        Ok(findings)
    }

    fn other_facts(&self, rank: u32, progress: &RankProgress) -> Vec<String> {
        let recorded =
            self.recorded.events(rank).iter().map(|event| &event.facts).find(|facts| !facts.is_empty());
        let mut others = Vec::new();
        for (name, was) in recorded.into_iter().flatten() {
            if let Some(is) = progress.facts.as_ref().and_then(|facts| facts.get(name))
                && is != was
            {
                others.push(format!("{name}: recorded {was}, replayed {is}"));
            }
        }
        others
    }

    fn parting_in_first_step(&self, ranks: &BTreeMap<u32, RankProgress>) -> Option<PartingOperator> {
        let mut found = Vec::new();
        for (&rank, progress) in ranks {
            // The list only explains, so its loss is no reason to withhold a verdict.
            if let Some(list) = self.recorded.events(rank).iter().find_map(|event| event.operators)
                && let Ok(recorded) = self.objects.read(&list)
            {
                found.extend(parting_operator(0, &recorded, &progress.operators));
            }
        }
        // A rank whose operator had other inputs may only have been sent those by another rank.
        found.into_iter().min_by_key(|operator| !operator.inputs_equal)
    }
}

fn earliest<'d>(differences: impl Iterator<Item = &'d Option<StepDifference>>) -> Option<StepDifference> {
    differences.flatten().min_by_key(|difference| difference.step).cloned()
}

/// Says whether a difference in a run's steps is one in its result. An output with a tolerance expects some.
pub(super) fn steps_decide(run: &Success) -> bool {
    !run.spec().outputs.iter().any(|output| matches!(output.compare, Contract::Tolerance(_)))
}

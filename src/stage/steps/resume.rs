//! Finds the latest state that an unfinished run has kept, so that the next run can go on from there.
//!
//! Invariant: a run resumes only what the same key began, with the same spec, image and inputs. It signs the steps
//! that it inherits once more, so its own events are the whole record of the training.

use std::{collections::BTreeMap, fmt::Display};

use ledger_schema::{
    Body, Digest, ObjectType, RunId,
    body::{Cause, StageStarted, StepsRecorded},
};
use stagelog_replay::{history::Success, steps::RecordedSteps};

use super::{SeenStep, chunk, read_chunk};
use crate::{
    base::{error::Result, notice, text},
    host::environment,
    stage::{Execution, Recording},
    store::{ledger::Filter, objects::Objects},
};

/// An unfinished run that has kept states.
pub struct Resumption {
    run: RunId,
    /// How that run started.
    started: StageStarted,
    pub(super) steps: RecordedSteps,
    /// The step before which its latest state was kept.
    pub(super) step: u64,
}

impl Resumption {
    pub fn find(
        execution: &Execution<'_>,
        recording: &Recording<'_>,
        last_run: Option<&Success>,
    ) -> Result<Option<Self>> {
        if !may_resume(execution) {
            return Ok(None);
        }
        let Some(run) = latest_run_with_steps(recording, last_run)? else { return Ok(None) };
        let Some((started, events)) = steps_to_continue(run, execution, recording)? else { return Ok(None) };
        let attachments: Vec<_> =
            events.iter().flat_map(|event| Body::from(event.clone()).attachments()).collect();
        // `gc` drops the files of a run that did not succeed.
        if !attachments.iter().all(|object| execution.objects.has_whole(object)) {
            return Ok(None);
        }
        let steps = RecordedSteps::gather(events);
        match steps.starting_steps().last() {
            Some(&step) if !steps.is_unordered() => Ok(Some(Self { run, started, steps, step })),
            _ => Ok(None),
        }
    }

    /// Says whether the run came past its first state. Otherwise there is nothing to skip.
    pub(super) fn saves_work(&self) -> bool {
        self.steps.starting_steps().len() > 1
    }

    /// Returns a warning if the run that `started` so goes on in another environment. No single host may then give all
    /// of its steps.
    pub(super) fn warning(&self, started: &StageStarted) -> Option<String> {
        let mut contrasts =
            environment::contrasts((&self.started.environment, None), (&started.environment, None));
        if started.spec.exact.is_some() {
            contrasts.retain(|contrast| !contrast.is_of_hardware());
        }
        if contrasts.is_empty() {
            return None;
        }
        Some(format!(
            "it resumed at step {} in another environment ({})",
            self.step,
            text::some_of(&contrasts, 3)
        ))
    }

    /// Splits the run's record at the state to start from. Returns the events before it, which the next run inherits,
    /// and the steps after it, which the next run takes again.
    pub(super) fn split(&self, objects: &Objects) -> Result<(Vec<StepsRecorded>, RetakenSteps)> {
        let mut inherited = Vec::new();
        let mut retaken = RetakenSteps { resumed_at: self.step, ..RetakenSteps::default() };
        for rank in self.steps.ranks() {
            for event in self.steps.events(rank) {
                // Only a chunk that reaches past the state has to be read.
                let mut earlier_steps = None;
                if event.end > self.step
                    && let Some(digests) = &event.digests
                {
                    let steps = read_chunk(digests, objects)?.into_iter();
                    let (earlier, later): (Vec<_>, Vec<_>) =
                        steps.partition(|step| step.number() < self.step);
                    for step in later {
                        retaken.states.insert((rank, step.number()), step.digests.state);
                    }
                    earlier_steps = Some(earlier);
                }
                if event.first <= self.step {
                    inherited.push(self.inherit(event, earlier_steps.as_deref(), objects)?);
                }
            }
        }
        Ok((inherited, retaken))
    }

    /// Returns an event as the next run signs it. `remaining` are its steps, if some of them have been cut off.
    fn inherit(
        &self,
        event: &StepsRecorded,
        remaining: Option<&[SeenStep]>,
        objects: &Objects,
    ) -> Result<StepsRecorded> {
        let mut event = event.clone();
        event.inherited_from.get_or_insert(self.run);
        event.states.retain(|state| state.step <= self.step);
        event.end = event.end.min(self.step);
        if let Some(steps) = remaining {
            let batch = objects.batch();
            event.digests = Some(batch.put_bytes(ObjectType::File, chunk::encode(steps).as_bytes())?);
            batch.commit()?;
        }
        Ok(event)
    }
}

/// Holds a resumed run against the steps that the unfinished run took after its latest state. They differ if the loop
/// hands on something that the state lacks. So the user hears of that at once, and not only from an audit.
#[derive(Default)]
pub(super) struct RetakenSteps {
    resumed_at: u64,
    /// The digest of the state after each of those steps, by rank and step.
    states: BTreeMap<(u32, u64), Digest>,
    /// This tells of the first step that came out otherwise.
    pub warning: Option<String>,
}

impl RetakenSteps {
    pub fn compare(&mut self, rank: u32, step: &SeenStep, stage: &impl Display) {
        let Some(earlier) = self.states.get(&(rank, step.number())) else { return };
        if *earlier == step.digests.state || self.warning.is_some() {
            return;
        }
        let warning = format!(
            "it resumed at step {}, and its step {} differs from that of the unfinished run, so the loop's `state` \
             lacks something or the training is not deterministic",
            self.resumed_at,
            step.number()
        );
        notice::warn(format_args!("stage {stage}: {warning}"));
        self.warning = Some(warning);
    }
}

fn may_resume(execution: &Execution<'_>) -> bool {
    let job = execution.job;
    let is_forced = execution.setup.run_options.forced.contains(&job.name);
    // What a traced run read is known only at its end, and what persists is not what the first run started from.
    let has_known_start = job.trace.is_none() && !job.spec.outputs.iter().any(|output| output.persist);
    job.spec.steps.is_some() && !is_forced && has_known_start
}

/// Returns the latest run of the stage that signed steps, unless the stage has succeeded since.
fn latest_run_with_steps(recording: &Recording<'_>, last_run: Option<&Success>) -> Result<Option<RunId>> {
    let ledger = recording.writer.ledger();
    if ledger.locked(|locked| locked.stage(recording.stage))?.is_none() {
        return Ok(None);
    }
    let filter = Filter { stage: Some(recording.stage.as_str()), kind: Some(StepsRecorded::KIND), run: None };
    let mut latest = None;
    ledger.find(&filter, |page| {
        for logged in page {
            if logged.witnessed().is_some() && last_run.is_none_or(|run| run.index < logged.index()) {
                latest = Some(logged.event().run);
            }
        }
    })?;
    Ok(latest)
}

/// Returns the start and the steps of `run`, if it did the same work as `execution` and was cut short.
fn steps_to_continue(
    run: RunId,
    execution: &Execution<'_>,
    recording: &Recording<'_>,
) -> Result<Option<(StageStarted, Vec<StepsRecorded>)>> {
    let own_key = recording.writer.key().private.public().id();
    let filter = Filter { stage: Some(recording.stage.as_str()), kind: None, run: Some(&run.to_string()) };
    let mut latest_start = None;
    let mut can_continue = false;
    let mut events = Vec::new();
    recording.writer.ledger().find(&filter, |page| {
        for logged in page.iter().filter(|logged| logged.event().keyid == own_key) {
            match logged.witnessed() {
                // A job that Slurm has requeued starts again within the same run, and inherits what it needs.
                Some(Body::StageStarted(started)) => {
                    can_continue = is_same_work(started, execution);
                    latest_start = Some(StageStarted::clone(started));
                    events.clear();
                }
                Some(Body::StepsRecorded(steps)) => events.push(StepsRecorded::clone(steps)),
                // If the command ran to its end and the stage was refused, its states are no work to build on.
                Some(Body::StageFailed(failed)) if failed.evidence.is_some() => {
                    let has_died = failed.exit_code.is_some() || failed.signal.is_some();
                    can_continue &= has_died || failed.cause != Cause::Failed;
                }
                _ => {}
            }
        }
    })?;
    match latest_start {
        Some(started) if can_continue => Ok(Some((started, events))),
        _ => Ok(None),
    }
}

fn is_same_work(started: &StageStarted, execution: &Execution<'_>) -> bool {
    let inputs = execution.inputs().iter().map(|input| &input.artifact);
    let image = execution.setup.image.map(|image| &image.id);
    started.spec == execution.job.spec
        && started.inputs.iter().eq(inputs)
        && started.image.as_ref().map(|image| &image.id) == image
        && started.started_from.iter().all(|kept| kept.reason.counts_as_input())
}

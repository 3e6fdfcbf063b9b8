//! Stores what the hook reports of a recorded run, and gathers it into `steps.recorded` events.

use std::collections::BTreeMap;

use ledger_schema::{
    ObjectRef, ObjectType, StagePath,
    body::{KeptState, StatePlace, StepsRecorded},
};

use super::{Channel, HookReport, SeenStep, StateFiles, chunk, resume::RetakenSteps};
use crate::{
    base::{error::Result, notice, os::signals},
    stage::{Execution, MaskedError},
    store::objects::Selection,
};

/// A chunk is read into memory whole, so it is cut at about this size.
const LARGEST_CHUNK_BYTES: usize = 32 << 20;
/// A step takes about this much of a chunk, besides its tags.
const STEP_BYTES: usize = 200;

pub(super) struct StepSigner<'a> {
    execution: &'a Execution<'a>,
    /// The steps before this one are inherited. The command may take some again on its way to the kept state.
    resumed_at: u64,
    ranks: BTreeMap<u32, OpenChunk>,
    /// The events whose objects are stored, and that are not in the ledger yet.
    pub ready: Vec<StepsRecorded>,
    pub retaken: RetakenSteps,
    is_unordered: bool,
    /// For each rank that has reported a state, whether its first was stored. No later one is of use without that.
    has_first_state: BTreeMap<u32, bool>,
}

/// What a rank has reported since its last event.
struct OpenChunk {
    event: StepsRecorded,
    steps: Vec<SeenStep>,
    bytes: usize,
    /// The least number that the rank's next step may have.
    next_step: u64,
}

impl OpenChunk {
    fn starting_at(rank: u32, first: u64) -> Self {
        let event = StepsRecorded::builder().rank(rank).first(first).end(first).build();
        Self { event, steps: Vec::new(), bytes: 0, next_step: first }
    }

    fn is_empty(&self) -> bool {
        self.event == Self::starting_at(self.event.rank, self.event.first).event
    }
}

impl<'a> StepSigner<'a> {
    pub fn new(execution: &'a Execution<'a>, resumed_at: u64) -> Self {
        Self {
            execution,
            resumed_at,
            ranks: BTreeMap::new(),
            ready: Vec::new(),
            retaken: RetakenSteps::default(),
            is_unordered: false,
            has_first_state: BTreeMap::new(),
        }
    }

    pub fn has_seen_steps(&self) -> bool {
        self.ranks.values().any(|chunk| chunk.event.end > 0)
    }

    pub fn is_unordered(&self) -> bool {
        self.is_unordered
    }

    /// Takes the channel's new reports. States are stored at once, so that they do not pile up in the channel.
    pub fn take_reports(&mut self, channel: &mut Channel) -> Result<()> {
        self.is_unordered |= channel.is_unordered();
        for rank in channel.ranks() {
            for report in channel.new_reports(rank)? {
                self.take(rank, report)?;
            }
        }
        Ok(())
    }

    fn open_chunk(&mut self, rank: u32) -> &mut OpenChunk {
        self.ranks.entry(rank).or_insert_with(|| OpenChunk::starting_at(rank, self.resumed_at))
    }

    fn take(&mut self, rank: u32, report: HookReport) -> Result<()> {
        let secrets = &self.execution.secrets;
        match report {
            HookReport::Facts(facts) => {
                let masked = facts.iter().map(|(name, value)| (secrets.masked(name), secrets.masked(value)));
                let masked = masked.collect();
                // Each process has facts of its own.
                if !self.open_chunk(rank).event.facts.is_empty() {
                    self.close_chunk(rank)?;
                }
                self.open_chunk(rank).event.facts = masked;
            }
            HookReport::Operators(list) => {
                self.open_chunk(rank).event.operators = Some(self.store(&String::from_utf8_lossy(&list))?);
            }
            HookReport::Step(step) if step.number() < self.resumed_at => {}
            HookReport::Step(step) => self.take_step(rank, step)?,
            HookReport::Kept { step, place, files } => self.take_state(rank, step, place, &files),
        }
        Ok(())
    }

    fn take_state(&mut self, rank: u32, step: u64, place: StatePlace, files: &StateFiles) {
        if self.has_first_state.get(&rank) == Some(&false) {
            return;
        }
        let stored = self.store_state(step, place, files);
        self.has_first_state.entry(rank).or_insert(stored.is_ok() || self.resumed_at > 0);
        match stored {
            Ok(state) => {
                let event = &mut self.open_chunk(rank).event;
                event.end = event.end.max(step);
                event.states.push(state);
            }
            // Nothing can be hashed once this process is asked to stop.
            Err(_) if signals::stopped_by().is_some() => {}
            // Without this state, a span is longer. That is not worth the loss of the run.
            Err(error) => {
                let error = MaskedError::new(error, &self.execution.secrets);
                let later = if self.has_first_state[&rank] { "" } else { ", and so no later one will be" };
                notice::warn(format_args!("the state before step {step} was not kept{later}: {error}"));
            }
        }
    }

    fn take_step(&mut self, rank: u32, step: SeenStep) -> Result<()> {
        self.retaken.compare(rank, &step, &self.execution.job.name);
        let chunk = self.open_chunk(rank);
        // A process that was killed has not told the next one how far it came.
        if step.number() < chunk.next_step {
            self.is_unordered = true;
            return Ok(());
        }
        chunk.next_step = step.number().saturating_add(1);
        chunk.event.end = chunk.event.end.max(chunk.next_step);
        chunk.bytes += STEP_BYTES + step.digests.tags.len();
        chunk.steps.push(step);
        if chunk.bytes >= LARGEST_CHUNK_BYTES {
            self.close_chunk(rank)?;
        }
        Ok(())
    }

    fn store_state(&self, step: u64, place: StatePlace, files: &StateFiles) -> Result<KeptState> {
        let execution = self.execution;
        let spec = &execution.job.spec;
        let selection = Selection::of_spec(spec)?;
        let batch = execution.objects.batch();
        let scanner = execution.scanner(&selection, &batch);

        let values = files.values()?;
        let Some(values) = scanner.scan(&StagePath::project(), &values)? else {
            return Err(super::StepError::BadReport { file: values, why: "it is gone".into() }.into());
        };
        let mut state = KeptState::builder().step(step).place(place).values(values.artifact.object()).build();
        for (position, output) in spec.outputs.iter().enumerate() {
            if let Some(scan) = scanner.scan(&output.path, &files.output(position)?)? {
                state.outputs.push(scan.artifact);
            }
        }
        batch.commit()?;
        Ok(state)
    }

    fn store(&self, text: &str) -> Result<ObjectRef> {
        let batch = self.execution.objects.batch();
        let object = batch.put_bytes(ObjectType::File, self.execution.secrets.masked(text).as_bytes())?;
        batch.commit()?;
        Ok(object)
    }

    /// Notes the last steps of each rank, which may have no digest. Call this once the command has ended.
    pub fn take_counts(&mut self, channel: &Channel) {
        for rank in channel.ranks() {
            if let Some(count) = channel.count(rank) {
                let event = &mut self.open_chunk(rank).event;
                event.end = event.end.max(count);
            }
        }
    }

    /// Makes an event of all that each rank has reported since its last one.
    pub fn close_chunks(&mut self) -> Result<()> {
        for rank in self.ranks.keys().copied().collect::<Vec<_>>() {
            self.close_chunk(rank)?;
        }
        Ok(())
    }

    fn close_chunk(&mut self, rank: u32) -> Result<()> {
        let chunk = &self.ranks[&rank];
        if chunk.is_empty() && !self.is_unordered {
            return Ok(());
        }
        let mut event = chunk.event.clone();
        event.unordered = self.is_unordered;
        if !chunk.steps.is_empty() {
            event.digests = Some(self.store(&chunk::encode(&chunk.steps))?);
        }
        self.ranks.insert(rank, OpenChunk::starting_at(rank, event.end));
        self.ready.push(event);
        Ok(())
    }
}

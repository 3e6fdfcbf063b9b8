//! What a trial does about a watched stage's steps.

use ledger_schema::body::Contract;
use serde::{Deserialize, Serialize};
use stagelog_replay::{
    history::Success,
    steps::{RecordedSteps, StepSpan},
};

use crate::{
    base::{error::Result, os::files},
    rerun::{RerunError, mirror::Mirror},
    stage::steps::{Channel, HookOrder},
    store::objects::Objects,
};

/// One rerun of a spot check. If the run resumed at the state from which a part would start, the rerun starts one
/// state earlier, and must match the record from there on.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum RunPart {
    /// It goes from the inputs to the first kept state, and then from the loop's last step to the outputs.
    Ends,
    Span(StepSpan),
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum StepTask {
    /// No digest is taken. The stage is still seeded if its spec says so.
    #[default]
    Unwatched,
    /// Each step is compared. If `stops` is set, the rerun ends at the first that differs.
    Whole {
        stops: bool,
    },
    Part(RunPart),
    /// The rerun starts from the nearest kept state, lists the operators of this step, and ends after it. Its steps
    /// are held against another such rerun, and not against the record.
    Probe {
        step: u64,
    },
}

impl StepTask {
    /// Returns the step of the kept state that the rerun goes on from.
    pub(super) fn start(self, recorded: &RecordedSteps) -> Option<u64> {
        match self {
            Self::Unwatched | Self::Whole { .. } => None,
            Self::Part(RunPart::Ends) => Some(recorded.start_to_check(recorded.starting_steps().pop()?)),
            Self::Part(RunPart::Span(span)) => Some(recorded.start_to_check(span.from)),
            Self::Probe { step } => recorded.starting_steps().into_iter().rfind(|&start| start <= step),
        }
    }

    /// Opens the channel of a rerun in its mirror. A stage that has no `order` for the hook gets one that only swallows
    /// its notes.
    pub fn open_channel(
        self,
        run: &Success,
        recorded: &RecordedSteps,
        order: Option<HookOrder>,
        mirror: &Mirror<'_>,
        objects: &Objects,
    ) -> Result<Channel> {
        let spec = run.spec();
        let folder = mirror.scratch().join("channel");
        files::create_folder(&folder)?;
        let Some(mut order) = order else { return Channel::open(&folder, None) };
        order.start_at = self.start(recorded);
        order.keeps_states = order.start_at.is_some();
        match self {
            Self::Unwatched => order.takes_digests = false,
            Self::Whole { .. } => {}
            Self::Part(RunPart::Ends) if order.start_at.is_none() => {
                return Err(RerunError::NoKeptStates.into());
            }
            Self::Part(RunPart::Ends) => order.keeps_first_state = true,
            Self::Part(RunPart::Span(span)) => order.stop_at_state = Some(span.to),
            Self::Probe { step } => {
                order.every = 1;
                order.operators_of = Some(step);
                order.stop_after = Some(step);
            }
        }
        // To list operators takes time, and is of no use if their step is skipped.
        if let (Some(start), Some(listed)) = (order.start_at, order.operators_of)
            && listed < start
        {
            order.operators_of = None;
        }

        let channel = Channel::open(&folder, Some(&order))?;
        if let Some(step) = order.start_at {
            for rank in recorded.ranks() {
                let state = recorded.state(rank, step).ok_or(RerunError::NoKeptStates)?;
                // No span checks an observed output, so none may start from one.
                channel.supply_start(
                    rank,
                    state,
                    &spec.outputs,
                    |output| output.compare != Contract::Observed,
                    objects,
                )?;
            }
        }
        Ok(channel)
    }
}

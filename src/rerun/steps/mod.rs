//! Holds the steps of a rerun against the recorded ones.
//!
//! `task` says which steps a trial takes, and `follow` compares them as they come. `states` compares whole kept
//! states, and `operators` finds where in a step two runs part. `verdict` says what all that means for the stage, and
//! `spot` chooses the spans of a spot check and adds up their results.
//!
//! Invariant: no tolerance applies to a step, a kept state or the end of a spot check. Only the packaging and the
//! volatile values of an output may differ, and only if its contract says so.

mod follow;
mod operators;
mod spot;
mod states;
mod task;
mod verdict;

pub use self::{
    follow::{StepFindings, StepFollower},
    operators::parting_operator,
    spot::SpotCheck,
    task::{RunPart, StepTask},
};

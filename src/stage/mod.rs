//! Runs one stage. `run`, `record` and `replay` all come through here, so a replay does exactly what the
//! recording did.
//!
//! A [`Job`] is a stage that is ready to run. An [`Execution`] hashes its inputs, lets its [`Kind`] work through a
//! [`Context`], and checks and stores its outputs. A [`Recorder`] does that in the user's project, and writes
//! each step into the ledger.

pub mod command_line;
mod contained;
mod context;
mod covers;
mod declaration;
mod doubts;
mod drift;
mod environment;
mod error;
mod exact;
mod execution;
pub mod hooks;
mod inputs;
mod job;
mod judgement;
mod kind;
mod locks;
pub mod logs;
mod outcome;
mod outputs;
pub mod outside;
mod patterns;
pub mod preflight;
mod programs;
mod python_lock;
mod recorder;
mod recording;
pub mod restore;
mod reuse;
mod rules;
mod shell_watch;
pub mod sides;
mod slurm;
mod staging;
mod start;
pub mod steps;
#[cfg(test)]
pub mod testing;
mod traced;
pub mod values;
mod workspace;

pub use contained::InImage;
pub use context::{Context, Input};
pub use covers::CoverError;
pub use declaration::{AlsoWrites, Declaration, GpuUse, ImageUse, InputSearch, Outputs};
pub use doubts::signed_doubts;
pub use drift::EnvironmentDrift;
pub use error::{
    FailedFromState, HiddenFailure, MaskedError, ParamsError, ProtocolLockError, StageInputError,
    StageOutputError, StageProgramError, StepsUnseen,
};
pub use exact::{EXACT_VERSION, ExactPlacement};
pub use execution::{Execution, Purpose, RunSetup};
pub use job::{Job, RunOptions};
pub use judgement::{Judgement, Rerun};
pub use kind::{COMMAND, Kind, LOCK, ReadSpec};
pub use outcome::{Failure, Outcome, Products};
pub use patterns::InputPattern;
pub use python_lock::{CommandPython, command_variables, recorded_lock};
pub use recorder::{RecordedRun, Recorder, pinned_image};
pub use recording::Recording;
pub use reuse::RunCacheError;
pub use rules::BrokenStageRule;
pub use traced::is_private;
pub use workspace::Workspace;

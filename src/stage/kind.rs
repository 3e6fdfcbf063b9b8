//! What a kind of stage gives to the executor.

use std::path::{Path, PathBuf};

use ledger_schema::{
    StageName, StagePath,
    body::{Gpus, Spec},
    canonical,
};
use serde::Serialize;
use serde_json::{Map, Value};
use stagelog_replay::history::Success;

use super::{Context, Input, Judgement, Rerun, Traits, Wishes, Workspace, command_line::Run};
use crate::{
    base::{
        error::{Error, Result},
        settings::Invalid,
    },
    host::environment::gpu::Device,
};

/// The name of the kind that locks a protocol. The executor guards such stages itself.
pub const LOCK: &str = "lock";

/// Gives the stage that a recorded spec describes. The list of kinds lies above this layer.
pub type ReadSpec = fn(&Spec) -> Result<Box<dyn Stage>>;

/// A kind of stage, with its settings.
pub trait Stage: Params + Send + Sync {
    /// Does the work. Inputs, outputs and events all go through `context`.
    fn run(&self, context: &mut Context<'_>) -> Result<()>;

    fn traits(&self) -> Traits {
        Traits::default()
    }

    /// The paths in the settings that are read. They come first among the spec's inputs.
    fn inputs(&self) -> Vec<&str> {
        Vec::new()
    }

    /// More files that are read, because the first input names them.
    fn referred_inputs(&self, _first: &Input<'_>) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Patterns for more files that are read. They are written as in a shell.
    fn patterns(&self) -> Vec<&str> {
        Vec::new()
    }

    /// A folder of which it reads only the files that [`Self::search`] finds. It may lie outside the project.
    fn searches(&self) -> Option<&str> {
        None
    }

    /// `folder` is where that is on this host.
    fn search(&self, _folder: &Path, _spec: &Spec, _may_wait: bool) -> Result<Vec<PathBuf>> {
        Ok(Vec::new())
    }

    /// A stage that it is about, and so runs after.
    fn follows(&self) -> Option<&StageName> {
        None
    }

    /// Places that it changes, and that are not outputs: its events describe them, and they may lie outside
    /// the project.
    fn writes(&self, _spec: &Spec) -> Result<Vec<StagePath>> {
        Ok(Vec::new())
    }

    /// The GPUs that it needs, unless its spec asks for others.
    fn gpus(&self, _device: Option<Device>) -> Option<Gpus> {
        None
    }

    /// Reasons to run it again that its spec, inputs and outputs do not show.
    fn recheck(&self, _last: &Success, _live: &Workspace, _wishes: &Wishes) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Says whether a replay gave what was recorded.
    fn judge(&self, rerun: Rerun<'_>) -> Result<Judgement> {
        Ok(rerun.exactly())
    }

    /// Checks what the types of the settings cannot.
    fn validate(&self) -> Result<(), Invalid> {
        Ok(())
    }

    /// The user's own command, for a stage that runs one.
    fn command(&self) -> Option<&Run> {
        None
    }
}

/// The settings, as a spec records them.
pub trait Params {
    fn params(&self) -> Result<Map<String, Value>>;
}

impl<T: Serialize> Params for T {
    fn params(&self) -> Result<Map<String, Value>> {
        // By way of canonical text, so that they equal what is read back from the log.
        let text = canonical::respell(&serde_json::to_string(self).map_err(Error::bad_input)?);
        serde_json::from_str(&text.map_err(Error::bad_input)?).map_err(Error::bad_input)
    }
}

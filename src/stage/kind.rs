//! What a kind of stage gives to the executor: a declaration, and a function that does the work.

use ledger_schema::{body::Spec, canonical};
use serde::Serialize;
use serde_json::{Map, Value};

use super::{Context, Declaration, ParamsError};
use crate::base::{error::Result, settings::Invalid};

/// The name of the kind that runs the user's own command.
pub const COMMAND: &str = "command";

/// The name of the kind that locks a protocol. The executor guards such stages itself.
pub const LOCK: &str = "lock";

/// Gives the kind, with its settings, that a recorded spec describes. The executor is handed this function
/// because the list of kinds lies in the layer above it.
pub type ReadSpec = fn(&Spec) -> Result<Box<dyn Kind>>;

/// A kind of stage. The type that implements this trait holds the settings of one stage of that kind.
pub trait Kind: Params + Send + Sync {
    /// Says what the stage reads, writes and needs.
    fn declaration(&self) -> Declaration<'_>;

    /// Does the work. Inputs, outputs and events all go through `context`.
    fn run(&self, context: &mut Context<'_>) -> Result<()>;

    /// Refuses settings that have the right types and still make no sense, such as an empty list.
    fn validate(&self) -> Result<(), Invalid> {
        Ok(())
    }
}

/// The settings, as a spec records them.
pub trait Params {
    fn params(&self) -> Result<Map<String, Value>>;
}

impl<T: Serialize> Params for T {
    fn params(&self) -> Result<Map<String, Value>> {
        // The settings pass through canonical text, so that they equal what is read back from the log.
        let text = serde_json::to_string(self).map_err(ParamsError::NotJson)?;
        let canonical_text = canonical::respell(&text).map_err(ParamsError::NotCanonical)?;
        Ok(serde_json::from_str(&canonical_text).map_err(ParamsError::NotJson)?)
    }
}

use serde_json::json;

use super::{CommonOptions, terminal};
use crate::{
    base::error::{Exit, Result},
    store::ledger::SignedCheckpoint,
};

/// Print the latest signed checkpoint
///
/// Keep it somewhere else. With it, `verify --since` catches a rollback or a fork.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog checkpoint > today.checkpoint")]
pub struct CheckpointArgs;

impl CheckpointArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let ledger = common.open()?;
        // Under the lock, the journal is known to agree with it.
        let (origin, SignedCheckpoint { note, head }) =
            ledger.locked(|locked| Ok((locked.rules().founder().name().to_owned(), locked.checkpoint()?)))?;
        if common.json {
            terminal::json(
                &json!({ "origin": origin, "size": head.size, "root": head.root, "note": note.to_string() }),
            );
        } else {
            terminal::raw(note.to_string().as_bytes());
        }
        Ok(Exit::Success)
    }
}

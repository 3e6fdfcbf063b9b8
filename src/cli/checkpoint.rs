//! `stagelog checkpoint`: prints the ledger's latest checkpoint.

use ledger_schema::merkle::NodeHash;
use schemars::JsonSchema;
use serde::Serialize;

use super::{CommonOptions, exit::Exit, terminal};
use crate::base::error::Result;

/// Print the latest signed checkpoint
///
/// Keep it somewhere else. With it, `verify --since` catches a rollback or a fork.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog checkpoint > today.checkpoint")]
pub struct CheckpointArgs;

/// What `stagelog checkpoint --json` prints.
#[derive(Serialize, JsonSchema)]
pub struct CheckpointOutput {
    /// The signed checkpoint, as the command prints it without `--json`.
    note: String,
    /// The name of the log.
    origin: String,
    /// The root of the Merkle tree over the events.
    root: NodeHash,
    /// The number of events that the checkpoint covers.
    size: u64,
}

impl CheckpointArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        // Under the lock, the journal is known to agree with the checkpoint.
        let output = common.open()?.locked(|locked| {
            let checkpoint = locked.checkpoint()?;
            Ok(CheckpointOutput {
                note: checkpoint.note.to_string(),
                origin: locked.rules().founder().name().to_owned(),
                root: checkpoint.head.root,
                size: checkpoint.head.size,
            })
        })?;
        if common.json {
            terminal::json(&output);
        } else {
            terminal::raw(output.note.as_bytes());
        }
        Ok(Exit::Success)
    }
}

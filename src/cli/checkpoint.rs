use serde_json::json;

use super::{Setting, terminal};
use crate::{
    base::error::{Exit, Result},
    store::ledger::Claim,
};

/// Print the latest signed checkpoint
///
/// Keep it somewhere else. With it, `verify --since` catches a rollback or a fork.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog checkpoint > today.checkpoint")]
pub struct Checkpoint;

impl Checkpoint {
    pub fn execute(self, setting: &Setting) -> Result<Exit> {
        let ledger = setting.open()?;
        // Under the lock, the journal is known to agree with it.
        let (origin, Claim { note, head }) =
            ledger.locked(|locked| Ok((locked.rules().founder().name().to_owned(), locked.checkpoint()?)))?;
        if setting.json {
            terminal::json(
                &json!({ "origin": origin, "size": head.size, "root": head.root, "note": note.to_string() }),
            );
        } else {
            terminal::raw(note.to_string().as_bytes());
        }
        Ok(Exit::Success)
    }
}

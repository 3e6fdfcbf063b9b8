//! `stagelog repair`: restores each copy of the log from the other, and objects from the project.

use ledger_schema::body::Role;
use schemars::JsonSchema;
use serde::Serialize;

use super::{CommonOptions, common, exit::Exit, terminal};
use crate::{
    audit::repair::RepairAction,
    base::{
        error::{Error, Result},
        notice,
    },
    store::{keys, keys::Key},
};

/// Restore the journal, the sled log or the checkpoint from the others
///
/// It keeps only what can be proved whole, and puts what it replaces into the ledger's `aside` folder.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog verify --objects || stagelog repair --objects")]
pub struct RepairArgs {
    /// Also put lost and damaged objects back, from files of the project that still have their digests
    #[arg(long)]
    objects: bool,
}

/// What `stagelog repair` has done, and what it could not.
#[derive(Serialize, JsonSchema)]
pub struct RepairOutput {
    /// A sentence for each thing that was done, in order.
    done: Vec<String>,
    /// A message for each object that `--objects` could not put back.
    left: Vec<String>,
}

impl RepairArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let mut done = Vec::new();
        let left = match self.mend(common, &mut done) {
            Ok(left) => left,
            Err(error) => {
                // What was changed before the error stays changed.
                for action in &done {
                    notice::note(action);
                }
                return Err(error);
            }
        };

        if common.json {
            terminal::json(&RepairOutput {
                done: done.iter().map(ToString::to_string).collect(),
                left: left.iter().map(ToString::to_string).collect(),
            });
        } else {
            for action in &done {
                terminal::line(action);
            }
        }
        let mut exit = Exit::Success;
        for error in &left {
            notice::error(error);
            exit = exit.max(error.kind().into());
        }
        Ok(exit)
    }

    /// Adds each step of the repair to `done`. Returns an error for each object that could not be put back.
    fn mend(&self, common: &CommonOptions, done: &mut Vec<RepairAction>) -> Result<Vec<Error>> {
        let ledger = common.open()?;
        ledger.check_writable()?;
        ledger.repair(|| checkpoint_keys(common), done)?;
        // It takes a key to sign what lies past the checkpoint. A user with none leaves that to the next writer.
        if let Ok(writer) = common.writer_as(&ledger, Role::ALL) {
            writer.recover()?;
        }
        if !self.objects {
            return Ok(Vec::new());
        }
        let project = common::project(common::pipeline_file(None)?.as_deref(), ledger.folder())?;
        ledger.repair_objects(&project, done)
    }
}

/// Loads the keys that might sign a new checkpoint. The user's own need not exist, because a log key is enough.
fn checkpoint_keys(common: &CommonOptions) -> Result<Vec<Key>> {
    let own = keys::load(&common.key_path()?)?;
    Ok(own.into_iter().chain(common.log_keys()?).collect())
}

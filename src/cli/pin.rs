//! `stagelog pin`, which keeps the files of a run from `gc`.

use std::collections::BTreeSet;

use ledger_schema::{RunId, StageName};
use schemars::JsonSchema;
use serde::Serialize;

use super::{CommonOptions, exit::Exit, terminal};
use crate::base::{error::Result, notice, text};

/// Keep the files of a run from `gc`, and list the runs that are pinned
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  stagelog pin train\n  stagelog pin --remove 51d0c2e7")]
pub struct PinArgs {
    /// The start of a run's id, or a stage, which stands for its latest successful run
    #[arg(value_name = "RUN|STAGE")]
    run: Option<String>,
    /// Let `gc` drop the run's files again
    #[arg(long, requires = "run")]
    remove: bool,
}

/// What `stagelog pin --json` prints.
#[derive(Serialize, JsonSchema)]
pub struct PinOutput {
    /// All runs that are pinned now.
    pinned: Vec<PinnedRunOutput>,
}

/// A run whose files `gc` keeps.
#[derive(Serialize, JsonSchema)]
struct PinnedRunOutput {
    /// The run's id.
    run: RunId,
    /// The stages of the run.
    stages: BTreeSet<StageName>,
}

impl PinArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let ledger = common.open()?;
        let pinned = match &self.run {
            Some(name) => {
                let writer = common.writer(&ledger)?;
                let run = ledger.run_named(name)?;
                if self.remove { ledger.unpin(run, &writer)? } else { ledger.pin(run, &writer)? }
            }
            None => ledger.pinned_runs()?,
        };
        if common.json {
            let pinned = pinned.into_iter().map(|(run, stages)| PinnedRunOutput { run, stages }).collect();
            terminal::json(&PinOutput { pinned });
        } else if pinned.is_empty() {
            notice::note("no run is pinned");
        } else {
            for (run, stages) in pinned {
                terminal::line(format_args!(
                    "pinned {run:.8}: {}",
                    text::some_of(&Vec::from_iter(stages), 10)
                ));
            }
        }
        Ok(Exit::Success)
    }
}

//! `stagelog init`: makes a ledger, and on request the files to start a pipeline from.

use ledger_schema::LedgerId;
use schemars::JsonSchema;
use serde::Serialize;

use super::{CommonOptions, exit::Exit, terminal};
use crate::{
    base::{error::Result, notice},
    pipeline,
    store::ledger::Ledger,
};

/// Make a ledger in this folder, and a key if you have none
///
/// Prints the key that auditors pass to `verify --trust`. A ledger that is there is left as it is.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  stagelog init --starter && stagelog run\n  stagelog init --origin lab.example/pumps"
)]
pub struct InitArgs {
    /// The name in the ledger's checkpoints [default: stagelog/ID]
    #[arg(long, value_name = "NAME")]
    origin: Option<String>,
    /// Also write a stagelog.toml to start from, and its JSON Schema for editors
    #[arg(long)]
    starter: bool,
}

/// What `stagelog init --json` prints.
#[derive(Serialize, JsonSchema)]
pub struct InitOutput {
    /// Whether the ledger was made just now. It is false if it was there already.
    created: bool,
    /// The founder's verifier key, which auditors pass to `verify --trust`.
    key: String,
    /// The id of the ledger.
    ledger: LedgerId,
    /// The folder of the ledger.
    path: String,
}

impl InitArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let folder = common.new_ledger()?;
        let created = Ledger::create(&folder, &common.key_path()?, self.origin.as_deref())?;
        let ledger = Ledger::open(&folder)?;
        let rules = ledger.locked(|locked| Ok(locked.rules().clone()))?;
        if !created {
            notice::note(format_args!("there is a ledger at {} already", folder.display()));
        }
        if self.starter {
            pipeline::write_starter()?;
        }

        if common.json {
            terminal::json(&InitOutput {
                created,
                key: rules.founder().to_string(),
                ledger: rules.ledger(),
                path: ledger.folder().to_string_lossy().into_owned(),
            });
        } else {
            terminal::line(rules.founder());
        }
        Ok(Exit::Success)
    }
}

//! `stagelog init`: makes a ledger, and on request the files to start a pipeline from.

use std::path::PathBuf;

use ledger_schema::LedgerId;
use schemars::JsonSchema;
use serde::Serialize;

use super::{CommonOptions, exit::Exit, terminal};
use crate::{
    base::{error::Result, notice},
    pipeline::{self, DvcImport},
    store::ledger::Ledger,
};

/// Make a ledger in this folder, and a key if you have none
///
/// Prints the key that auditors pass to `verify --trust`. A ledger that is there is left as it is.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  stagelog init --starter && stagelog run\n  stagelog init --from-dvc\n  stagelog init --origin lab.example/pumps"
)]
pub struct InitArgs {
    /// The name in the ledger's checkpoints [default: stagelog/ID]
    #[arg(long, value_name = "NAME")]
    origin: Option<String>,
    /// Also write a stagelog.toml to start from, and its JSON Schema for editors
    #[arg(long)]
    starter: bool,
    /// Also write a stagelog.toml with the stages of DVC's pipeline, and name what it cannot carry
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "dvc.yaml", conflicts_with = "starter")]
    from_dvc: Option<PathBuf>,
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
    /// What DVC does, and the new pipeline file does not. It is absent without `--from-dvc`.
    #[serde(skip_serializing_if = "Option::is_none")]
    not_carried: Option<Vec<String>>,
    /// The folder of the ledger.
    path: String,
}

impl InitArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let folder = common.new_ledger()?;
        let import = self.from_dvc.as_deref().map(DvcImport::of).transpose()?;
        let created = Ledger::create(&folder, &common.key_path()?, self.origin.as_deref())?;
        let ledger = Ledger::open(&folder)?;
        let rules = ledger.locked(|locked| Ok(locked.rules().clone()))?;
        if !created {
            notice::note(format_args!("there is a ledger at {} already", folder.display()));
        }
        if self.starter {
            pipeline::write_starter()?;
        }
        if let Some(import) = &import {
            import.save()?;
            notice::note(format_args!("wrote {}", pipeline::FILE_NAME));
            for thing in &import.not_carried {
                notice::warn(format_args!("not carried: {thing}"));
            }
        }

        if common.json {
            terminal::json(&InitOutput {
                created,
                key: rules.founder().to_string(),
                ledger: rules.ledger(),
                not_carried: import.map(|import| import.not_carried),
                path: ledger.folder().to_string_lossy().into_owned(),
            });
        } else {
            terminal::line(rules.founder());
        }
        Ok(Exit::Success)
    }
}

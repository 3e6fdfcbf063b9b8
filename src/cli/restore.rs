//! `stagelog restore`, which brings recorded outputs back from the store.

use ledger_schema::{StageName, StagePath};
use schemars::JsonSchema;
use serde::Serialize;

use super::{CommonOptions, common, exit::Exit, status::WIDTH, terminal};
use crate::{
    base::{error::Result, notice},
    stage::{
        restore,
        restore::{Restoration, RestoreRequest, Restored},
    },
    views::tone::Tone,
};

/// Bring recorded outputs back from the store
///
/// Whatever stands in an output's way is kept in the ledger's `aside` folder.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog restore model.pt")]
pub struct RestoreArgs {
    /// Stages, or paths of outputs [default: all]
    #[arg(value_name = "STAGE|PATH")]
    subjects: Vec<String>,
    /// Take the outputs of the run whose id starts so, instead of the latest
    #[arg(long, value_name = "ID")]
    run: Option<String>,
}

/// What `stagelog restore --json` prints.
#[derive(Serialize, JsonSchema)]
pub struct RestoreOutput {
    /// The outputs that were asked for.
    outputs: Vec<RestoredPathOutput>,
}

/// What became of one output.
#[derive(Serialize, JsonSchema)]
struct RestoredPathOutput {
    /// One of `restored`, `up-to-date` and `failed`.
    outcome: &'static str,
    /// The output's path, from the project's folder.
    path: StagePath,
    /// The stage that wrote it.
    stage: StageName,
}

impl RestoreArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let ledger = common.open()?;
        let project = common::project(common::pipeline_file(None)?.as_deref(), ledger.folder())?;
        let request = RestoreRequest { subjects: &self.subjects, run: self.run.as_deref() };
        let restorations =
            restore::restore(&ledger, &project, &request, |restoration| show(restoration, common.json))?;

        if common.json {
            terminal::json(&RestoreOutput {
                outputs: restorations.iter().map(RestoredPathOutput::of).collect(),
            });
        } else if restorations.is_empty() {
            notice::note("the ledger has no outputs yet");
        }
        let mut exit = Exit::Success;
        for restoration in &restorations {
            if let Err(error) = &restoration.result {
                exit = exit.max(error.kind().into());
            }
        }
        Ok(exit)
    }
}

impl RestoredPathOutput {
    fn of(restoration: &Restoration) -> Self {
        Self { outcome: word(restoration), path: restoration.path.clone(), stage: restoration.stage.clone() }
    }
}

/// Tells the user what became of one output. With `json`, only what goes to stderr is printed here.
fn show(restoration: &Restoration, json: bool) {
    let path = &restoration.path;
    if !json {
        terminal::verdict(tone(restoration), word(restoration), WIDTH, path);
    }
    match &restoration.result {
        Ok(Restored::Copied { set_aside: Some(kept) }) => {
            notice::note(format_args!("what stood at {path} is now at {}", kept.display()));
        }
        Ok(Restored::Copied { set_aside: None } | Restored::Already) => {}
        Err(error) => notice::error(&error.clone().at(path)),
    }
}

fn word(restoration: &Restoration) -> &'static str {
    match restoration.result {
        Ok(Restored::Already) => "up-to-date",
        Ok(Restored::Copied { .. }) => "restored",
        Err(_) => "failed",
    }
}

fn tone(restoration: &Restoration) -> Tone {
    match restoration.result {
        Ok(Restored::Already) => Tone::Neutral,
        Ok(Restored::Copied { .. }) => Tone::Good,
        Err(_) => Tone::Bad,
    }
}

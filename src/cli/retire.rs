//! `stagelog retire`, which takes recorded stages out of status, replay and snapshots.

use schemars::JsonSchema;
use serde::Serialize;

use super::{CommonOptions, common, exit::Exit, terminal};
use crate::{base::error::Result, pipeline};

/// Take recorded stages out of status, replay and snapshots
///
/// Their history stays, and recording one again brings it back. A pipeline's stage retires when it
/// leaves its file.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog retire experiment")]
pub struct RetireArgs {
    /// The stages
    #[arg(value_name = "STAGE", required = true)]
    stages: Vec<String>,
}

/// What `stagelog retire --json` prints.
#[derive(Serialize, JsonSchema)]
pub struct RetireOutput {
    /// The names of the stages, as they were given.
    retired: Vec<String>,
}

impl RetireArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let ledger = common.open()?;
        let project = common::project(None, ledger.folder())?;
        pipeline::retire(&common.writer(&ledger)?, &project, &self.stages)?;
        if common.json {
            terminal::json(&RetireOutput { retired: self.stages });
        } else {
            terminal::line(format_args!("retired {}", self.stages.join(", ")));
        }
        Ok(Exit::Success)
    }
}

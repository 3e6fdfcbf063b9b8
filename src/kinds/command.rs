//! A stage that runs the user's own command.

use serde::{Deserialize, Serialize};

use crate::{
    base::{error::Result, settings::Invalid},
    stage::{Context, Need, Outputs, Stage, Traits, command_line::Run},
};

pub const KIND: &str = "command";

/// Whether a spec is that of a command, and not of a built-in stage.
pub fn is(spec: &ledger_schema::body::Spec) -> bool {
    spec.kind == KIND
}

/// Runs a command.
#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Command {
    /// A script for `/bin/sh -ec`, or a list of a program and its arguments.
    pub run: Run,
}

impl Stage for Command {
    fn run(&self, context: &mut Context<'_>) -> Result<()> {
        context.run(&self.run.argv())
    }

    fn traits(&self) -> Traits {
        Traits { outputs: Outputs::Any, image: Need::Optional, starts_programs: true, ..Traits::default() }
    }

    fn validate(&self) -> Result<(), Invalid> {
        Invalid::unless(!self.run.is_empty(), "run", "the command is empty")
    }

    fn command(&self) -> Option<&Run> {
        Some(&self.run)
    }
}

//! `command`: a stage that runs the user's own command.

use ledger_schema::body::Spec;
use serde::{Deserialize, Serialize};

use super::invalid;
use crate::{
    base::{error::Result, settings::Invalid},
    stage::{Context, Declaration, ImageUse, Kind, Outputs, command_line::CommandLine},
};

/// The name of this kind in a spec.
pub const KIND: &str = "command";

/// Says whether a spec is that of a command, and not of a built-in stage.
pub fn is(spec: &Spec) -> bool {
    spec.kind == KIND
}

/// Runs a command.
#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Command")]
pub struct CommandKind {
    /// A script for `/bin/sh -ec`, or a list of a program and its arguments.
    pub run: CommandLine,
}

impl Kind for CommandKind {
    fn declaration(&self) -> Declaration<'_> {
        Declaration {
            command: Some(&self.run),
            outputs: Outputs::Any,
            image: ImageUse::Optional,
            starts_programs: true,
            ..Declaration::default()
        }
    }

    fn validate(&self) -> Result<(), Invalid> {
        if self.run.is_empty() {
            return Err(invalid("run", "the command is empty"));
        }
        Ok(())
    }

    fn run(&self, context: &mut Context<'_>) -> Result<()> {
        context.run(&self.run.argv())
    }
}

//! `command`: a stage that runs the user's own command.

use ledger_schema::body::Spec;
use serde::{Deserialize, Serialize};

use super::invalid;
use crate::{
    base::{error::Result, settings::Invalid},
    stage::{self, Context, Declaration, ImageUse, Kind, Outputs, command_line::CommandLine},
};

/// The name of this kind in a spec.
pub const KIND: &str = stage::COMMAND;

/// Says whether a spec is that of a command, and not of a built-in stage.
pub fn is(spec: &Spec) -> bool {
    spec.kind == KIND
}

/// Runs a command.
#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(try_from = "CommandSettings")]
#[schemars(rename = "Command")]
pub struct CommandKind {
    pub run: CommandLine,
}

/// Runs a command.
#[derive(Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
struct CommandSettings {
    /// A script for the shell, or a list of a program and its arguments.
    run: CommandLine,
    /// The shell for a script: `sh`, which is the default, or `bash` with `pipefail`.
    shell: Option<ScriptShell>,
}

#[derive(Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
enum ScriptShell {
    Sh,
    Bash,
}

/// The key `shell` only spells a command more briefly, so a spec has the whole command and no such key.
impl TryFrom<CommandSettings> for CommandKind {
    type Error = &'static str;

    fn try_from(settings: CommandSettings) -> Result<Self, Self::Error> {
        let run = match (settings.run, settings.shell) {
            (CommandLine::Script(script), Some(ScriptShell::Bash)) if !script.trim().is_empty() => {
                CommandLine::Argv(["bash", "-eo", "pipefail", "-c", &script].map(str::to_owned).into())
            }
            (CommandLine::Argv(_), Some(_)) => {
                return Err("`run` is a list, which no shell reads, so it has no `shell`");
            }
            (run, _) => run,
        };
        Ok(Self { run })
    }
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

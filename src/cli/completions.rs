//! `stagelog completions`: prints the script with which a shell completes stagelog's commands.

use clap::CommandFactory as _;

use super::{exit::Exit, terminal};
use crate::base::error::Result;

/// Print the script with which a shell completes stagelog's commands
#[derive(clap::Args)]
#[command(after_help = "Examples:
  stagelog completions bash > ~/.stagelog.bash && echo '. ~/.stagelog.bash' >> ~/.bashrc
  stagelog completions fish | source")]
pub struct CompletionsArgs {
    /// The shell
    shell: clap_complete::Shell,
}

impl CompletionsArgs {
    pub fn execute(self) -> Result<Exit> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut without_hidden_parts(), "stagelog", &mut script);
        terminal::raw(&script);
        Ok(Exit::Success)
    }
}

/// Describes the command line without its hidden commands and options, which the generators would offer too.
fn without_hidden_parts() -> clap::Command {
    let all = super::Cli::command();
    let arguments = all.get_arguments().filter(|argument| !argument.is_hide_set());
    let commands = all.get_subcommands().filter(|command| !command.is_hide_set());
    clap::Command::new("stagelog")
        .version(env!("CARGO_PKG_VERSION"))
        .args(arguments.cloned())
        .subcommands(commands.cloned())
}

use clap::CommandFactory as _;

use super::terminal;
use crate::base::error::{Exit, Result};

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
        // The generators would offer hidden commands too.
        let all = super::Cli::command();
        let shown = clap::Command::new("stagelog")
            .version(env!("CARGO_PKG_VERSION"))
            .args(all.get_arguments().filter(|argument| !argument.is_hide_set()).cloned());
        let mut shown =
            shown.subcommands(all.get_subcommands().filter(|command| !command.is_hide_set()).cloned());
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut shown, "stagelog", &mut script);
        terminal::raw(&script);
        Ok(Exit::Success)
    }
}

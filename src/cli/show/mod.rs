//! `stagelog show`.

mod describe;

use std::io::{self, BufRead, BufReader, IsTerminal as _, Read as _};

use schemars::JsonSchema;
use serde::Serialize;
use stagelog_replay::Logged;

pub use self::describe::describe_profile;
use super::{CommonOptions, log::LogOutput, terminal};
use crate::{
    base::{
        error::{Doing as _, Result},
        json::sorted,
        text,
    },
    cli::exit::Exit,
    store::ledger::Ledger,
    views::events,
};

/// A log is printed in pieces of about this size, so that a long one needs little memory.
const PIECE_BYTES: u64 = 1 << 20;

/// Show one event, or a stage's latest run
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  stagelog show train\n  stagelog show train --stderr\n  stagelog show 12"
)]
pub struct ShowArgs {
    /// An event's index, or a stage's name [default: the last event]
    #[arg(value_name = "INDEX|STAGE")]
    subject: Option<String>,
    /// The stage's run whose id starts so, instead of its latest
    #[arg(long, value_name = "ID")]
    run: Option<String>,
    /// Print only what the stage wrote to stdout
    #[arg(long, conflicts_with = "stderr")]
    stdout: bool,
    /// Print only what the stage wrote to stderr
    #[arg(long)]
    stderr: bool,
}

/// What `stagelog show STAGE --json` prints. One event is printed as `stagelog log --json` prints it.
#[derive(Serialize, JsonSchema)]
pub struct ShowStageOutput<'a> {
    /// The events of the stage's run, and then the last profile that was attached to it.
    #[serde(serialize_with = "sorted")]
    events: Vec<LogOutput<'a>>,
    /// The stage's name.
    name: &'a str,
}

impl ShowArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let ledger = common.open()?;
        match self.subject.as_deref() {
            None => self.show_event(&ledger, None, common.json)?,
            Some(subject) => match subject.parse() {
                Ok(index) => self.show_event(&ledger, Some(index), common.json)?,
                Err(_) => self.show_stage(&ledger, subject, common.json)?,
            },
        }
        Ok(Exit::Success)
    }

    fn show_event(&self, ledger: &Ledger, index: Option<u64>, json: bool) -> Result<()> {
        let event = events::by_index(ledger, index)?;
        if self.stdout || self.stderr {
            return self.print_log(ledger, &[event]);
        }
        if json {
            terminal::json(&LogOutput::from(&event));
        } else {
            let value = serde_json::to_value(LogOutput::from(&event)).expect("an event is JSON");
            terminal::raw(text::clean(&format!("{value:#}\n")).as_bytes());
        }
        Ok(())
    }

    fn show_stage(&self, ledger: &Ledger, name: &str, json: bool) -> Result<()> {
        let stage_events = events::of_stage(ledger, name, self.run.as_deref())?;
        if self.stdout || self.stderr {
            return self.print_log(ledger, &stage_events);
        }
        if json {
            terminal::json(&ShowStageOutput {
                events: stage_events.iter().map(LogOutput::from).collect(),
                name,
            });
        } else {
            for logged in events::without_earlier_starts(&stage_events) {
                describe::describe(logged);
            }
        }
        Ok(())
    }

    /// Prints the chosen log of the last of `candidates` that ended a stage.
    fn print_log(&self, ledger: &Ledger, candidates: &[Logged]) -> Result<()> {
        let evidence = events::last_evidence(candidates)?;
        let log = if self.stdout { evidence.stdout } else { evidence.stderr };
        let Some(log) = log else { return Ok(()) };
        let mut reader = BufReader::new(ledger.objects().open(&log)?);
        let is_terminal = io::stdout().is_terminal();
        loop {
            let piece = read_piece(&mut reader).doing("read", "the log")?;
            if piece.is_empty() {
                return Ok(());
            }
            // A terminal would obey the control characters in a log. A pipe or a file gets the exact bytes.
            if is_terminal {
                terminal::raw(text::clean(&String::from_utf8_lossy(&piece)).as_bytes());
            } else {
                terminal::raw(&piece);
            }
        }
    }
}

/// Reads the next piece of a log. It goes on to the end of its last line, so that no character is cut in two.
fn read_piece(log: &mut impl BufRead) -> io::Result<Vec<u8>> {
    let mut piece = Vec::new();
    log.by_ref().take(PIECE_BYTES).read_to_end(&mut piece)?;
    log.by_ref().take(PIECE_BYTES).read_until(b'\n', &mut piece)?;
    Ok(piece)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_piece_of_a_log_ends_with_a_whole_line() {
        let first_line = "a".repeat(PIECE_BYTES as usize - 1) + "é\n";
        let mut log = io::Cursor::new(first_line.clone() + "rest");
        assert_eq!(read_piece(&mut log).unwrap(), first_line.as_bytes());
        assert_eq!(read_piece(&mut log).unwrap(), b"rest");
        assert!(read_piece(&mut log).unwrap().is_empty());
    }
}

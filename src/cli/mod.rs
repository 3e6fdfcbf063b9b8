//! The command line. Each command has a file, which parses, calls and prints.

mod anchors;
mod append;
mod attest;
mod audited;
mod bench;
mod checkpoint;
mod completions;
mod diff;
mod diff_runs;
mod doctor;
mod export;
mod gc;
mod handoff;
pub mod hints;
mod import;
mod init;
mod internal;
mod key;
mod log;
mod man;
mod models;
mod notices;
mod profile;
mod prove;
mod push;
mod record;
mod repair;
mod replay;
mod report;
mod reproductions;
mod restore;
mod retire;
mod run;
mod schema;
mod scribe;
mod serve;
mod setting;
mod show;
mod snapshot;
mod status;
mod store;
mod terminal;
mod venue;
mod verdicts;
mod verify;
mod why;
mod witness;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

#[cfg(any(test, feature = "fuzz"))]
pub use self::append::parse_statement;
use self::setting::Setting;
use crate::base::{
    error::{Error, Exit, Result},
    notice,
    os::signals,
};

const AFTER_HELP: &str = "\
Examples:
  stagelog record sort --out sorted.txt -- sort -o sorted.txt names.txt
  stagelog replay

Exit codes:
  0  all that was asked holds
  1  a stage failed, an output diverged, or a benchmark or snapshot differs
  2  bad usage or bad input
  3  it could not be done here
  4  the ledger is damaged, untrusted or breaks its rules";

/// A signed, append-only ledger for pipelines, which proves that a result can be made again.
#[derive(Parser)]
#[command(version, after_help = AFTER_HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    setting: Setting,
}

#[derive(Subcommand)]
enum Command {
    Init(init::Init),
    Record(Box<record::Record>),
    Run(run::Run),
    Append(append::Append),
    Status(status::Status),
    Log(log::Log),
    Show(show::Show),
    Why(why::Why),
    Diff(diff::Diff),
    Models(models::Models),
    Restore(restore::Restore),
    Retire(retire::Retire),
    Verify(verify::Verify),
    Replay(Box<replay::Replay>),
    Reproductions(reproductions::Reproductions),
    Report(report::Report),
    Export(export::Export),
    Import(import::Import),
    Prove(prove::Prove),
    Attest(attest::Attest),
    #[command(subcommand)]
    Witness(witness::Witness),
    Serve(serve::Serve),
    Push(push::Push),
    Store(store::Store),
    #[command(subcommand)]
    Snapshot(snapshot::Snapshot),
    #[command(subcommand)]
    Handoff(handoff::Handoff),
    #[command(subcommand)]
    Bench(bench::Bench),
    Profile(Box<profile::Profile>),
    Checkpoint(checkpoint::Checkpoint),
    #[command(subcommand)]
    Key(key::Key),
    Repair(repair::Repair),
    Gc(gc::Gc),
    Doctor(doctor::Doctor),
    Schema(schema::Schema),
    Completions(completions::Completions),
    Man(man::Man),
    #[command(subcommand, hide = true)]
    Internal(internal::Internal),
}

impl Command {
    /// The others check or administer the ledger itself.
    fn works_on_spool(&self) -> bool {
        use Command::*;
        let appends = matches!(
            self,
            Record(_) | Run(_) | Append(_) | Retire(_) | Replay(_) | Handoff(_) | Bench(_) | Profile(_)
        );
        appends || matches!(self, Status(_) | Log(_) | Show(_) | Models(_) | Restore(_))
    }
}

/// Is the `stagelog` command. Its process must be no other program, since it starts itself again.
pub fn main() -> ExitCode {
    notice::listen(&notices::Stderr);
    let Cli { command, mut setting } = match Cli::try_parse() {
        Ok(cli) => cli,
        // Every other code of `record` may be its command's own.
        Err(error) if error.use_stderr() && is_meant("record") => {
            let _ = error.print();
            return record::OWN_FAILURE.into();
        }
        Err(error) => {
            if error.use_stderr() && is_meant("bench") {
                bench::clear_report_of_misuse();
            }
            error.exit()
        }
    };
    let unused_spool = setting.spool.take_if(|_| !command.works_on_spool());
    // A job may well have the variable set for all its commands.
    let is_typed =
        unused_spool.is_some() && unused_spool != std::env::var_os("STAGELOG_SPOOL").map(Into::into);
    let exit = match command {
        Command::Push(push) => code(push.execute(&setting, unused_spool)),
        _ if is_typed => {
            Err(Error::bad_input("this command works on the ledger itself").old_hint("leave out --spool"))
        }
        Command::Record(record) => Ok(record.execute(&setting)),
        Command::Init(init) => code(init.execute(&setting)),
        Command::Run(run) => code(run.execute(&setting)),
        Command::Append(append) => code(append.execute(&setting)),
        Command::Status(status) => code(status.execute(&setting)),
        Command::Log(log) => code(log.execute(&setting)),
        Command::Show(show) => code(show.execute(&setting)),
        Command::Why(why) => code(why.execute(&setting)),
        Command::Diff(diff) => code(diff.execute(&setting)),
        Command::Models(models) => code(models.execute(&setting)),
        Command::Doctor(doctor) => code(doctor.execute(&setting)),
        Command::Restore(restore) => code(restore.execute(&setting)),
        Command::Retire(retire) => code(retire.execute(&setting)),
        Command::Verify(verify) => code(verify.execute(&setting)),
        Command::Replay(replay) => code(replay.execute(&setting)),
        Command::Reproductions(reproductions) => code(reproductions.execute(&setting)),
        Command::Report(report) => code(report.execute(&setting)),
        Command::Export(export) => code(export.execute(&setting)),
        Command::Import(import) => code(import.execute(&setting)),
        Command::Prove(prove) => code(prove.execute(&setting)),
        Command::Attest(attest) => code(attest.execute(&setting)),
        Command::Serve(serve) => code(serve.execute(&setting)),
        Command::Store(store) => code(store.execute(&setting)),
        Command::Witness(witness) => code(witness.execute(&setting)),
        Command::Snapshot(snapshot) => code(snapshot.execute(&setting)),
        Command::Checkpoint(checkpoint) => code(checkpoint.execute(&setting)),
        Command::Handoff(handoff) => code(handoff.execute(&setting)),
        Command::Bench(bench) => code(bench.execute(&setting)),
        Command::Profile(profile) => code(profile.execute(&setting)),
        Command::Key(key) => code(key.execute(&setting)),
        Command::Repair(repair) => code(repair.execute(&setting)),
        Command::Gc(gc) => code(gc.execute(&setting)),
        Command::Schema(schema) => code(schema.execute(&setting)),
        Command::Completions(completions) => code(completions.execute()),
        Command::Man(man) => code(man.execute(&setting)),
        Command::Internal(internal) => code(internal.execute()),
    };
    let exit = exit.unwrap_or_else(|error| {
        notice::error(&error);
        error.exit.code()
    });
    signals::honour_typed_interrupt();
    exit.into()
}

fn code(exit: Result<Exit>) -> Result<u8> {
    exit.map(Exit::code)
}

/// Whether arguments that do not parse were meant for this command.
fn is_meant(command: &str) -> bool {
    let lenient = <Cli as clap::CommandFactory>::command().ignore_errors(true).try_get_matches();
    lenient.is_ok_and(|matches| matches.subcommand_name() == Some(command))
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory as _;

    use super::*;

    /// Holds each `stagelog …` in a line of shell against the parser. Returns their number.
    fn parse_calls(line: &str) -> usize {
        let words =
            shlex::split(&line.replace("; ", " && ")).unwrap_or_else(|| panic!("{line} is not shell"));
        let calls = words.split(|word| ["&&", "||", "|", ">", ">>", "&"].contains(&word.as_str()));
        let calls = calls.filter(|call| call.first().is_some_and(|program| program == "stagelog"));
        // A value may name a file that is not here.
        let refusal = |call: &[String]| {
            Cli::try_parse_from(call).err().filter(|error| !error.to_string().contains("no such file"))
        };
        calls.inspect(|call| assert_eq!(refusal(call).map(|error| error.to_string()), None, "{line}")).count()
    }

    #[test]
    fn each_command_has_an_example_that_parses() {
        let mut commands = vec![Cli::command()];
        while let Some(command) = commands.pop() {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            let calls: usize = help.replace("\\\n", "").lines().map(parse_calls).sum();
            assert!(calls > 0, "{} has no example", command.get_name());
            commands.extend(command.get_subcommands().filter(|command| !command.is_hide_set()).cloned());
        }
    }

    /// The guides are also run, by `tests/cli/manual.rs`.
    #[test]
    fn each_command_in_the_docs_parses() {
        let pages = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/docs")).unwrap();
        let texts = pages.filter_map(|page| std::fs::read_to_string(page.unwrap().path()).ok());
        let text = texts.collect::<String>().replace("\\\n", "");
        let scripts =
            text.split("```sh\n").skip(1).flat_map(|rest| rest.split("```").next().unwrap().lines());
        let typed = text.lines().filter_map(|line| line.strip_prefix("$ "));
        assert!(scripts.chain(typed).map(parse_calls).sum::<usize>() > 50);
    }
}

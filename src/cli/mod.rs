//! The command line. Each command has a file, which parses, calls and prints.

mod anchors;
mod append;
mod attest;
mod bench;
mod checkpoint;
mod common;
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
mod placement;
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
mod show;
mod snapshot;
mod status;
mod store;
mod terminal;
mod verdicts;
mod verify;
mod why;
mod witness;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

#[cfg(any(test, feature = "fuzz"))]
pub use self::append::parse_statement;
use self::common::CommonOptions;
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
    common: CommonOptions,
}

#[derive(Subcommand)]
enum Command {
    Init(init::InitArgs),
    Record(Box<record::RecordArgs>),
    Run(run::RunArgs),
    Append(append::AppendArgs),
    Status(status::StatusArgs),
    Log(log::LogArgs),
    Show(show::ShowArgs),
    Why(why::WhyArgs),
    Diff(diff::DiffArgs),
    Models(models::ModelsArgs),
    Restore(restore::RestoreArgs),
    Retire(retire::RetireArgs),
    Verify(verify::VerifyArgs),
    Replay(Box<replay::ReplayArgs>),
    Reproductions(reproductions::ReproductionsArgs),
    Report(report::ReportArgs),
    Export(export::ExportArgs),
    Import(import::ImportArgs),
    Prove(prove::ProveArgs),
    Attest(attest::AttestArgs),
    #[command(subcommand)]
    Witness(witness::WitnessArgs),
    Serve(serve::ServeArgs),
    Push(push::PushArgs),
    Store(store::StoreArgs),
    #[command(subcommand)]
    Snapshot(snapshot::SnapshotArgs),
    #[command(subcommand)]
    Handoff(handoff::HandoffArgs),
    #[command(subcommand)]
    Bench(bench::BenchArgs),
    Profile(Box<profile::ProfileArgs>),
    Checkpoint(checkpoint::CheckpointArgs),
    #[command(subcommand)]
    Key(key::KeyArgs),
    Repair(repair::RepairArgs),
    Gc(gc::GcArgs),
    Doctor(doctor::DoctorArgs),
    Schema(schema::SchemaArgs),
    Completions(completions::CompletionsArgs),
    Man(man::ManArgs),
    #[command(subcommand, hide = true)]
    Internal(internal::InternalArgs),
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
    let Cli { command, mut common } = match Cli::try_parse() {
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
    let unused_spool = common.spool.take_if(|_| !command.works_on_spool());
    // A job may well have the variable set for all its commands.
    let is_typed =
        unused_spool.is_some() && unused_spool != std::env::var_os("STAGELOG_SPOOL").map(Into::into);
    let exit = match command {
        Command::Push(push) => code(push.execute(&common, unused_spool)),
        _ if is_typed => {
            Err(Error::bad_input("this command works on the ledger itself").old_hint("leave out --spool"))
        }
        Command::Record(record) => Ok(record.execute(&common)),
        Command::Init(init) => code(init.execute(&common)),
        Command::Run(run) => code(run.execute(&common)),
        Command::Append(append) => code(append.execute(&common)),
        Command::Status(status) => code(status.execute(&common)),
        Command::Log(log) => code(log.execute(&common)),
        Command::Show(show) => code(show.execute(&common)),
        Command::Why(why) => code(why.execute(&common)),
        Command::Diff(diff) => code(diff.execute(&common)),
        Command::Models(models) => code(models.execute(&common)),
        Command::Doctor(doctor) => code(doctor.execute(&common)),
        Command::Restore(restore) => code(restore.execute(&common)),
        Command::Retire(retire) => code(retire.execute(&common)),
        Command::Verify(verify) => code(verify.execute(&common)),
        Command::Replay(replay) => code(replay.execute(&common)),
        Command::Reproductions(reproductions) => code(reproductions.execute(&common)),
        Command::Report(report) => code(report.execute(&common)),
        Command::Export(export) => code(export.execute(&common)),
        Command::Import(import) => code(import.execute(&common)),
        Command::Prove(prove) => code(prove.execute(&common)),
        Command::Attest(attest) => code(attest.execute(&common)),
        Command::Serve(serve) => code(serve.execute(&common)),
        Command::Store(store) => code(store.execute(&common)),
        Command::Witness(witness) => code(witness.execute(&common)),
        Command::Snapshot(snapshot) => code(snapshot.execute(&common)),
        Command::Checkpoint(checkpoint) => code(checkpoint.execute(&common)),
        Command::Handoff(handoff) => code(handoff.execute(&common)),
        Command::Bench(bench) => code(bench.execute(&common)),
        Command::Profile(profile) => code(profile.execute(&common)),
        Command::Key(key) => code(key.execute(&common)),
        Command::Repair(repair) => code(repair.execute(&common)),
        Command::Gc(gc) => code(gc.execute(&common)),
        Command::Schema(schema) => code(schema.execute(&common)),
        Command::Completions(completions) => code(completions.execute()),
        Command::Man(man) => code(man.execute(&common)),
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

//! The command line. Each command has a file, which parses, calls and prints.

mod anchors;
mod append;
mod attest;
mod bench;
mod checkpoint;
mod ci_flags;
mod common;
mod completions;
mod diff;
mod diff_runs;
mod doctor;
mod env;
mod exit;
mod export;
mod gc;
mod graph;
mod handoff;
mod hints;
mod import;
mod init;
mod internal;
mod key;
mod log;
mod man;
mod models;
mod notices;
mod outputs;
mod pack;
mod pasted;
mod pin;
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
mod runs;
mod schema;
mod serve;
mod set_aside;
mod show;
mod snapshot;
mod status;
mod store;
mod terminal;
mod verdicts;
mod verify;
mod why;
mod witness;

use std::{path::Path, process::ExitCode};

use clap::{
    CommandFactory as _, Parser, Subcommand,
    error::{ContextKind, ContextValue, ErrorKind as ClapErrorKind},
};

use self::{common::CommonOptions, exit::Exit};
use crate::base::{
    error::{ErrorKind, Fact, Hint, Result},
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

/// Commands of DVC's, each with the one that does its work here.
const DVC_COMMANDS: [(&str, &str); 6] = [
    ("repro", "run"),
    ("dag", "graph"),
    ("exp", "runs"),
    ("metrics", "runs"),
    ("params", "runs"),
    ("checkout", "restore"),
];

/// A signed, append-only ledger for pipelines, which proves that a result can be made again.
#[derive(Parser)]
#[command(version, after_help = AFTER_HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    common: CommonOptions,
}

// To set up the flags of all commands would take a fifth of a short command's time, so only the typed one's are.
#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    Init(init::InitArgs),
    Record(Box<record::RecordArgs>),
    Run(run::RunArgs),
    Append(append::AppendArgs),
    Status(status::StatusArgs),
    Graph(graph::GraphArgs),
    Runs(runs::RunsArgs),
    Log(log::LogArgs),
    Show(show::ShowArgs),
    #[command(subcommand)]
    Env(env::EnvArgs),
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
    Pack(pack::PackArgs),
    Pin(pin::PinArgs),
    Doctor(doctor::DoctorArgs),
    Schema(schema::SchemaArgs),
    Completions(completions::CompletionsArgs),
    Man(man::ManArgs),
    #[command(subcommand, hide = true)]
    Internal(internal::InternalArgs),
}

impl Command {
    /// Whether the command can sign into a spool, or read one. The others check or administer the ledger itself.
    fn works_on_spool(&self) -> bool {
        use Command::*;
        let appends = matches!(
            self,
            Record(_) | Run(_) | Append(_) | Retire(_) | Replay(_) | Handoff(_) | Bench(_) | Profile(_)
        );
        let reads = matches!(self, Status(_) | Log(_) | Show(_) | Env(_) | Models(_) | Restore(_));
        appends || reads
    }

    /// Runs the command, and returns its exit code.
    fn execute(self, mut common: CommonOptions) -> Result<u8> {
        // Any other command must not see the spool, or it would take the spool's events for the ledger's.
        let unused_spool = if self.works_on_spool() { None } else { common.spool.take() };
        let common = &common;
        let exit = match self {
            Self::Push(push) => push.execute(common, unused_spool),
            _ if unused_spool.as_deref().is_some_and(was_typed) => Err(SpoolNotUsed.into()),
            // The code of `record` is usually that of the command which it ran.
            Self::Record(record) => return Ok(record.execute(common)),
            Self::Init(init) => init.execute(common),
            Self::Run(run) => run.execute(common),
            Self::Append(append) => append.execute(common),
            Self::Status(status) => status.execute(common),
            Self::Graph(graph) => graph.execute(common),
            Self::Runs(runs) => runs.execute(common),
            Self::Log(log) => log.execute(common),
            Self::Show(show) => show.execute(common),
            Self::Env(env) => env.execute(common),
            Self::Why(why) => why.execute(common),
            Self::Diff(diff) => diff.execute(common),
            Self::Models(models) => models.execute(common),
            Self::Doctor(doctor) => doctor.execute(common),
            Self::Restore(restore) => restore.execute(common),
            Self::Retire(retire) => retire.execute(common),
            Self::Verify(verify) => verify.execute(common),
            Self::Replay(replay) => replay.execute(common),
            Self::Reproductions(reproductions) => reproductions.execute(common),
            Self::Report(report) => report.execute(common),
            Self::Export(export) => export.execute(common),
            Self::Import(import) => import.execute(common),
            Self::Prove(prove) => prove.execute(common),
            Self::Attest(attest) => attest.execute(common),
            Self::Serve(serve) => serve.execute(common),
            Self::Store(store) => store.execute(common),
            Self::Witness(witness) => witness.execute(common),
            Self::Snapshot(snapshot) => snapshot.execute(common),
            Self::Checkpoint(checkpoint) => checkpoint.execute(common),
            Self::Handoff(handoff) => handoff.execute(common),
            Self::Bench(bench) => bench.execute(common),
            Self::Profile(profile) => profile.execute(common),
            Self::Key(key) => key.execute(common),
            Self::Repair(repair) => repair.execute(common),
            Self::Gc(gc) => gc.execute(common),
            Self::Pack(pack) => pack.execute(common),
            Self::Pin(pin) => pin.execute(common),
            Self::Schema(schema) => schema.execute(common),
            Self::Completions(completions) => completions.execute(),
            Self::Man(man) => man.execute(common),
            Self::Internal(internal) => internal.execute(),
        };
        Ok(exit?.code())
    }
}

/// Whether a spool came from `--spool`. A job may well have the variable set for all its commands, so that is no mistake.
fn was_typed(spool: &Path) -> bool {
    std::env::var_os("STAGELOG_SPOOL").is_none_or(|variable| Path::new(&variable) != spool)
}

#[derive(Debug, thiserror::Error)]
#[error("this command works on the ledger itself")]
struct SpoolNotUsed;

impl Fact for SpoolNotUsed {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

impl Hint for SpoolNotUsed {
    fn hint(&self) -> Option<String> {
        Some("leave out --spool".into())
    }
}

/// Runs the `stagelog` command. No other program may call this function, because stagelog starts its own executable
/// again for some of its work.
pub fn main() -> ExitCode {
    notice::listen(&notices::Stderr);
    // Every stage waits for such a start, so it does not set up the parser of all commands.
    let is_internal = std::env::args_os().nth(1).is_some_and(|command| command == "internal");
    let result = if is_internal {
        internal::InternalCall::parse_from(std::env::args_os().skip(1)).command.execute().map(Exit::code)
    } else {
        match Cli::try_parse() {
            Ok(Cli { command, common }) => command.execute(common),
            Err(error) => return refuse_arguments(error),
        }
    };
    let code = match result {
        Ok(code) => code,
        Err(error) => {
            notice::error(&error);
            Exit::from(error.kind()).code()
        }
    };
    signals::honour_typed_interrupt();
    code.into()
}

/// Ends a call whose arguments clap did not take. That includes `--help` and `--version`, which are no mistakes.
fn refuse_arguments(mut error: clap::Error) -> ExitCode {
    if matches!(
        error.kind(),
        ClapErrorKind::DisplayHelp | ClapErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
    ) {
        // The help lists the summary of each command, which only a command that is set up has.
        error = whole_parser().try_get_matches().err().unwrap_or(error);
    }
    // The nearest spelling of a command of DVC's may do something else altogether.
    let typed = error.get(ContextKind::InvalidSubcommand).map(ToString::to_string);
    if let Some((_, ours)) = DVC_COMMANDS.iter().find(|(theirs, _)| typed.as_deref() == Some(theirs)) {
        error.insert(ContextKind::SuggestedSubcommand, ContextValue::Strings(vec![(*ours).to_owned()]));
    }
    let is_mistake = error.use_stderr();
    if is_mistake && is_meant("record") {
        // clap would exit with 2, which the recorded command could have given too.
        let _ = error.print();
        return record::OWN_FAILURE.into();
    }
    if is_mistake && is_meant("bench") {
        bench::clear_report_of_misuse();
    }
    error.exit()
}

/// Returns the parser with all its commands set up.
fn whole_parser() -> clap::Command {
    let mut parser = Cli::command();
    parser.build();
    parser
}

/// Whether arguments that do not parse were meant for this command.
fn is_meant(command: &str) -> bool {
    let lenient = Cli::command().ignore_errors(true).try_get_matches();
    lenient.is_ok_and(|matches| matches.subcommand_name() == Some(command))
}

#[cfg(test)]
mod tests {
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
        let mut commands = vec![whole_parser()];
        while let Some(command) = commands.pop() {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            let calls: usize = help.replace("\\\n", "").lines().map(parse_calls).sum();
            assert!(calls > 0, "{} has no example", command.get_name());
            let shown = command.get_subcommands().filter(|command| !command.is_hide_set());
            commands.extend(shown.filter(|command| command.get_name() != "help").cloned());
        }
    }

    /// The guides are also run, by `tests/cli/manual.rs`.
    #[test]
    fn each_command_in_the_docs_parses() {
        let pages = walkdir::WalkDir::new(concat!(env!("CARGO_MANIFEST_DIR"), "/docs"))
            .into_iter()
            .map(|page| page.unwrap().into_path());
        let texts = pages
            .filter(|page| page.extension() == Some("md".as_ref()))
            .map(|page| std::fs::read_to_string(page).unwrap());
        let text = texts.collect::<String>().replace("\\\n", "");
        let scripts =
            text.split("```sh\n").skip(1).flat_map(|rest| rest.split("```").next().unwrap().lines());
        let typed = text.lines().filter_map(|line| line.strip_prefix("$ "));
        assert!(scripts.chain(typed).map(parse_calls).sum::<usize>() > 50);
    }
}

//! `stagelog record`, which runs one command as a stage and exits as that command did.

use std::{
    io::IsTerminal as _, num::NonZeroU32, os::unix::process::ExitStatusExt as _, path::Path,
    process::ExitStatus, time::Duration,
};

use ledger_schema::{
    StageName,
    body::{Background, Cause, Gpus, Resources},
};

use super::{CommonOptions, common, terminal};
use crate::{
    base::{
        error::{ErrorKind, Fact, Hint, Result},
        notice,
        os::{files, signals},
        project::{Project, working_folder},
        quantity, text,
    },
    host::environment::gpu::Device,
    pipeline::{self, CommandStage, OutputDefinition, StageDefinition, contract::Wording},
    stage::{Failure, Job, RecordedRun, RunOptions, Workspace},
};

/// The exit code if stagelog itself fails, and not the command. `env` and `timeout` use the same.
pub const OWN_FAILURE: u8 = 125;
/// The exit code if the command ran out of time. `timeout` uses the same.
const TIMED_OUT: u8 = 124;

/// Run a command, and record what it read and wrote
///
/// Project files that the command names count as inputs, unless they are declared as outputs. The
/// command keeps its streams, signals and exit code. If recording fails, the exit code is 125.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  stagelog record train --in data --out model.pt -- python train.py\n  stagelog record train --trace --compare rtol=1e-5 -- python train.py"
)]
pub struct RecordArgs {
    /// The stage's name
    name: StageName,
    /// A file or folder that it reads
    #[arg(long = "in", value_name = "PATH")]
    inputs: Vec<String>,
    /// A file or folder that it writes
    #[arg(long = "out", value_name = "PATH")]
    outputs: Vec<String>,
    /// What a replay must give, for all outputs or for one: bytes (the default), content, limits such as
    /// rtol=1e-5,atol=1e-8,ulp=4, or observed
    #[arg(long, value_name = "[PATH=]CONTRACT")]
    compare: Vec<String>,
    /// A JSON value or a column that is no part of the content, such as /run/started; * stands for any key or index
    #[arg(long, value_name = "[PATH=]POINTER")]
    volatile: Vec<String>,
    /// Find the project files that it reads and writes, and say what the declarations miss
    #[arg(long, conflicts_with = "image")]
    trace: bool,
    /// Sign a digest of the weights after each step of a PyTorch training, or after each EVERYth
    #[arg(long, value_name = "EVERY", num_args = 0..=1, require_equals = true, default_missing_value = "1")]
    steps: Option<NonZeroU32>,
    /// Run PyTorch under exact arithmetic, which gives the same bits on any CPU or GPU
    #[arg(long)]
    exact: bool,
    /// Pin threads, vector instructions, hash seed, time zone, locale and umask. With --steps or --exact, seed
    /// generators too
    #[arg(long)]
    deterministic: bool,
    /// A pattern for what does not count as part of a folder, for all folders or for one
    #[arg(long, value_name = "[PATH=]GLOB")]
    exclude: Vec<String>,
    /// An output that the command may start from; what lies at any other is set aside first
    #[arg(long, value_name = "PATH")]
    persist: Vec<String>,
    /// Start clean, even if an unfinished run of the same command has left something to resume from
    #[arg(long)]
    force: bool,
    /// Fail on a failure inside a pipe or in the background, which otherwise draws a warning
    #[arg(long)]
    strict: bool,
    /// What becomes of processes that outlive the command [default: they are waited for while they work]
    #[arg(long, value_name = "WHAT")]
    background: Option<BackgroundFlag>,
    /// A variable to record, and to set in a replay
    #[arg(long = "env", value_name = "NAME[=VALUE]")]
    variables: Vec<String>,
    /// A variable to pass on, and to keep out of the ledger
    #[arg(long = "secret", value_name = "NAME")]
    secrets: Vec<String>,
    /// End the command after this long, such as 90s or 2h
    #[arg(long, value_name = "DURATION", value_parser = quantity::parse_timeout)]
    timeout: Option<Duration>,
    /// Hash inputs and outputs, but keep no copies
    #[arg(long)]
    no_store: bool,
    /// Run it in this image: that of a stage, or a reference that the Docker engine has
    #[arg(long, value_name = "STAGE|REF")]
    image: Option<String>,

    /// The container's memory, such as 2GiB
    #[arg(long, value_name = "SIZE", requires = "image", value_parser = quantity::parse_memory)]
    memory: Option<u64>,

    /// The container's processor time, in cores
    #[arg(long, value_name = "N", requires = "image", value_parser = quantity::parse_cpus)]
    cpus: Option<f64>,

    /// How many GPUs it gets
    #[arg(long, value_name = "N|all", value_parser = quantity::parse_gpus)]
    gpus: Option<Gpus>,

    /// The first GPU that it gets. With --exact, cpu runs it on the CPU even where it says "cuda"
    #[arg(long, value_name = "cpu|cuda:N")]
    device: Option<Device>,

    /// Give the container a network
    #[arg(long, requires = "image")]
    network: bool,

    /// Run it only if this stage has locked a protocol, and that has not changed
    #[arg(long, value_name = "STAGE")]
    lock: Option<StageName>,
    /// The program and its arguments
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum BackgroundFlag {
    /// Wait for them, even while they are idle
    Wait,
    /// End them at once
    Stop,
}

impl From<BackgroundFlag> for Background {
    fn from(flag: BackgroundFlag) -> Self {
        match flag {
            BackgroundFlag::Wait => Self::Wait,
            BackgroundFlag::Stop => Self::Stop,
        }
    }
}

/// A flag that does nothing would mislead.
#[derive(Debug, thiserror::Error)]
#[error("--device {device} needs {needs}")]
struct IdleDevice {
    device: Device,
    needs: &'static str,
}

impl Fact for IdleDevice {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

impl Hint for IdleDevice {
    fn hint(&self) -> Option<String> {
        None
    }
}

impl RecordArgs {
    pub fn execute(self, common: &CommonOptions) -> u8 {
        let failure = match self.record(common) {
            Ok(RecordedRun::Ran(_) | RecordedRun::Reused(_)) => return 0,
            Ok(RecordedRun::Failed(failure)) => *failure,
            Err(error) => Failure::from(error),
        };
        // A command that fails has said why, on a stream that is its own. Only a hint is worth adding to that.
        if commands_exit_code(&failure).is_none() || failure.error.hint().is_some() {
            notice::error(&failure.error);
        }
        exit_code(&failure)
    }

    fn record(self, common: &CommonOptions) -> Result<RecordedRun> {
        let ledger_folder = common.ledger_folder(None)?;
        let project = find_project(common, &ledger_folder)?;
        let forced = if self.force { vec![self.name.clone()] } else { Vec::new() };
        let run_options = RunOptions { forced, device: self.device, ..RunOptions::default() };
        match self.device {
            Some(device @ Device::Cpu) if !self.exact => {
                return Err(IdleDevice { device, needs: "--exact" }.into());
            }
            Some(device @ Device::Cuda(_)) if self.gpus.is_none() && !self.exact => {
                return Err(IdleDevice { device, needs: "--gpus or --exact" }.into());
            }
            _ => {}
        }
        // The flags are checked first, so that a mistake in them makes no ledger.
        let job = self.into_stage().into_job(&project)?;
        let ledger = common.open_or_create(&ledger_folder)?;
        let writer = common.writer(&ledger)?;
        let workspace = Workspace::live(&project, &ledger);

        signals::watch()?;
        let recorded = pipeline::record_command(
            &job,
            &pipeline::recorder(&writer, &workspace, &run_options),
            terminal::pass_on,
        )?;
        if !matches!(recorded, RecordedRun::Failed(_)) {
            confirm(&job);
        }
        Ok(recorded)
    }

    fn into_stage(self) -> CommandStage {
        let output = |path| OutputDefinition { path, wording: Wording::default(), persist: false };
        let resources = Resources::builder()
            .maybe_memory_bytes(self.memory)
            .maybe_cpus(self.cpus)
            .maybe_gpus(self.gpus)
            .network(self.network)
            .build();
        let definition = StageDefinition {
            inputs: self.inputs,
            outputs: self.outputs.into_iter().map(output).collect(),
            exclude: self.exclude,
            path_excludes: Vec::new(),
            variables: self.variables,
            secrets: self.secrets,
            image: self.image,
            lock: self.lock,
            resources,
            timeout: self.timeout,
            no_store: self.no_store,
            deterministic: self.deterministic,
            strict: self.strict,
            steps: self.steps.map(Into::into),
            exact: self.exact,
            background: self.background.map(Background::from),
        };
        CommandStage {
            name: self.name,
            argv: self.command,
            definition,
            compare: self.compare,
            volatile: self.volatile,
            persist: self.persist,
            trace: self.trace,
        }
    }
}

fn find_project(common: &CommonOptions, ledger_folder: &Path) -> Result<Project> {
    // With a server, there is no .stagelog to mark the project, so the nearest pipeline file does.
    if common.server().is_some()
        && let Some(file) = common::pipeline_file(None)?
    {
        return Project::around(files::parent(&file), ledger_folder);
    }
    Project::around(&working_folder()?, ledger_folder)
}

/// Tells a user at a terminal what was recorded. A trace has already told them more than that.
fn confirm(job: &Job) {
    if std::io::stderr().is_terminal() && job.trace.is_none() {
        let inputs = text::count(job.spec.inputs.len(), "input");
        let outputs = text::count(job.spec.outputs.len(), "output");
        notice::note(format_args!("recorded {} with {inputs} and {outputs}", job.name));
    }
}

fn exit_code(failure: &Failure) -> u8 {
    if failure.cause == Cause::TimedOut {
        return TIMED_OUT;
    }
    if let Some(code) = commands_exit_code(failure) {
        return code;
    }
    match signals::stopped_by() {
        Some(signal) => exit_code_of_signal(signal),
        None => OWN_FAILURE,
    }
}

/// Returns the code that a shell would report for the command, if its end is the reason for the failure.
fn commands_exit_code(failure: &Failure) -> Option<u8> {
    let status: ExitStatus = failure.status?;
    match status.code() {
        Some(code) => Some(code as u8),
        None => status.signal().map(exit_code_of_signal),
    }
}

fn exit_code_of_signal(signal: i32) -> u8 {
    128 + signal as u8
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stage::StageInputError;

    #[test]
    fn the_exit_code_is_the_commands_own_unless_it_timed_out_or_never_ran() {
        let code = |cause, wait_status: Option<i32>| {
            let error = StageInputError::NoImage.into();
            exit_code(&Failure { error, cause, status: wait_status.map(ExitStatus::from_raw) })
        };
        assert_eq!(code(Cause::Failed, Some(3 << 8)), 3);
        assert_eq!(code(Cause::Failed, Some(libc::SIGKILL)), 137);
        assert_eq!(code(Cause::TimedOut, Some(libc::SIGKILL)), 124);
        assert_eq!(code(Cause::Unavailable, None), 125);
    }
}

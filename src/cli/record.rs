use std::{io::IsTerminal as _, os::unix::process::ExitStatusExt as _, time::Duration};

use ledger_schema::{
    StageName,
    body::{Cause, Contract, Gpus, Resources},
};

use super::Setting;
use crate::{
    error::{Error, Result},
    executor::{Failure, Job, Recorded, Recorder, Wishes, Workspace},
    os::signals,
    pipeline::{self, Declaration, quantity},
    project::{Project, working_folder},
    runners::Echo,
    stages::{
        Stage as _,
        command::{self, Command, Run},
    },
    terminal,
};

/// As `env` and `timeout` have them.
pub const OWN_FAILURE: u8 = 125;
const TIMED_OUT: u8 = 124;

/// Run a command, and record what it read and wrote
///
/// Project files that the command names count as inputs, unless they are declared as outputs. The
/// command keeps its streams, signals and exit code. If recording fails, the exit code is 125.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog record train --in data --out model.pt -- python train.py")]
pub struct Record {
    /// The stage's name
    name: StageName,
    /// A file or folder that it reads
    #[arg(long = "in", value_name = "PATH")]
    inputs: Vec<String>,
    /// A file or folder that it writes
    #[arg(long = "out", value_name = "PATH")]
    outputs: Vec<String>,
    /// What a replay must give, for all outputs or for one: bytes (the default) or observed
    #[arg(long, value_name = "[PATH=]CONTRACT")]
    compare: Vec<String>,
    /// A pattern for what does not count as part of a folder
    #[arg(long, value_name = "GLOB")]
    exclude: Vec<String>,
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

impl Record {
    pub fn execute(self, setting: &Setting) -> u8 {
        let failure = match self.record(setting) {
            Ok(None) => return 0,
            Ok(Some(failure)) => failure,
            Err(error) => Box::new(error.into()),
        };
        let signalled = |signal: i32| 128 + signal as u8;
        let own = failure
            .status
            .and_then(|status| status.code().map(|code| code as u8).or(status.signal().map(signalled)));
        // A command that fails has said why, on a stream that is its own. We may know a cure.
        if own.is_none() || failure.error.hint.is_some() {
            terminal::error(&failure.error);
        }
        match failure.cause {
            Cause::TimedOut => TIMED_OUT,
            _ => own.or(signals::stopped_by().map(signalled)).unwrap_or(OWN_FAILURE),
        }
    }

    fn record(self, setting: &Setting) -> Result<Option<Box<Failure>>> {
        let folder = setting.ledger_folder(None)?;
        let project = Project::around(&working_folder()?, &folder)?;
        let job = self.into_job(&project)?;
        let ledger = setting.open_or_create(&folder)?;
        let recorder = Recorder {
            writer: &setting.writer(&ledger)?,
            workspace: &Workspace::live(&project, &ledger),
            wishes: &Wishes::default(),
        };

        signals::watch()?;
        if let Recorded::Failed(failure) = recorder.record(&job, &recorder.claim(&job)?, Echo::Streams)? {
            return Ok(Some(failure));
        }
        if std::io::stderr().is_terminal() {
            let (inputs, outputs) = (
                terminal::count(job.spec.inputs.len(), "input"),
                terminal::count(job.spec.outputs.len(), "output"),
            );
            terminal::note(format_args!("recorded {} with {inputs} and {outputs}", job.name));
        }
        Ok(None)
    }

    fn into_job(self, project: &Project) -> Result<Job> {
        let folder = project.name_of(&working_folder()?)?;
        let mut outputs: Vec<_> = self.outputs.into_iter().map(|path| (path, Contract::Bytes)).collect();
        for given in &self.compare {
            let (path, contract) = given
                .rsplit_once('=')
                .map_or((None, given.as_str()), |(path, contract)| (Some(path), contract));
            let contract = pipeline::parse_contract(contract).map_err(Error::bad_input)?;
            let mut meant = outputs
                .iter_mut()
                .filter(|(output, _)| path.is_none_or(|path| folder.join(path) == folder.join(output)))
                .peekable();
            meant.peek().ok_or_else(|| {
                Error::bad_input(format!("--compare {given} applies to no output"))
                    .hint("declare it with --out")
            })?;
            meant.for_each(|(_, compare)| *compare = contract);
        }
        let command = Command { run: Run::Argv(self.command) };
        command.validate()?;
        let resources = Resources::builder()
            .maybe_memory_bytes(self.memory)
            .maybe_cpus(self.cpus)
            .maybe_gpus(self.gpus)
            .network(self.network)
            .build();
        let Self { name, inputs, exclude, variables, secrets, image, lock, timeout, no_store, .. } = self;
        let declaration = Declaration {
            inputs,
            outputs,
            exclude,
            variables,
            secrets,
            image,
            lock,
            resources,
            timeout,
            no_store,
        };
        declaration.check(command::KIND, &command.traits())?;
        let mut spec = declaration.into_spec(command::KIND, &command, project, folder)?;

        let named = command.undeclared_paths(&spec, project)?;
        let guessed_folders: Vec<_> =
            named.iter().filter(|path| project.locate(path).is_dir()).cloned().collect();
        if !guessed_folders.is_empty() {
            // Python writes these beside its sources, and the user has had no say here.
            spec.exclude.push("__pycache__".to_owned());
        }
        spec.inputs.extend(named);
        Ok(Job { guessed_folders, ..Job::new(name, spec, Box::new(command)) })
    }
}

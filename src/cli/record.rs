use std::{io::IsTerminal as _, os::unix::process::ExitStatusExt as _, time::Duration};

use ledger_schema::{
    StageName, StagePath,
    body::{Cause, Contract, Gpus, Resources, Trace},
};

use super::CommonOptions;
use crate::{
    base::{
        error::{Error, Result},
        notice,
        os::{files, signals},
        project::{Project, working_folder},
        quantity, text,
    },
    host::{
        environment::pins,
        runners::{Echo, trace},
    },
    kinds,
    kinds::{command, command::Command},
    pipeline::{StageDefinition, contract, contract::Wording},
    stage::{Failure, Job, Kind as _, Recorded, Recorder, RunOptions, Workspace, command_line::CommandLine},
};

/// As `env` and `timeout` have them.
pub const OWN_FAILURE: u8 = 125;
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
    /// A JSON value that is no part of the content, such as /run/started; * stands for any key or index
    #[arg(long, value_name = "[PATH=]POINTER")]
    volatile: Vec<String>,
    /// Find the project files that it reads and writes, and say what the declarations miss
    #[arg(long, conflicts_with = "image")]
    trace: bool,
    /// Pin threads, vector instructions, hash seed, time zone, locale and umask. Generators need their own seeds
    #[arg(long)]
    deterministic: bool,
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

impl RecordArgs {
    pub fn execute(self, common: &CommonOptions) -> u8 {
        let failure = match self.record(common) {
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
            notice::error(&failure.error);
        }
        match failure.cause {
            Cause::TimedOut => TIMED_OUT,
            _ => own.or(signals::stopped_by().map(signalled)).unwrap_or(OWN_FAILURE),
        }
    }

    fn record(self, common: &CommonOptions) -> Result<Option<Box<Failure>>> {
        let folder = common.ledger_folder(None)?;
        // With a server, there is no .stagelog to mark the project.
        let file = common.server().map(|_| super::common::pipeline_file(None)).transpose()?.flatten();
        let project = Project::around(
            &file.map_or(working_folder()?, |file| files::parent(&file).to_owned()),
            &folder,
        )?;
        let job = self.into_job(&project)?;
        warn_of_redirection(&job, &project);
        let ledger = common.open_or_create(&folder)?;
        let recorder = Recorder {
            read_spec: kinds::recorded,
            writer: &common.writer(&ledger)?,
            workspace: &Workspace::live(&project, &ledger),
            run_options: &RunOptions::default(),
        };

        signals::watch()?;
        if let Recorded::Failed(failure) = recorder.record(&job, &recorder.claim(&job)?, Echo::Streams)? {
            return Ok(Some(failure));
        }
        if std::io::stderr().is_terminal() && job.trace.is_none() {
            let (inputs, outputs) =
                (text::count(job.spec.inputs.len(), "input"), text::count(job.spec.outputs.len(), "output"));
            notice::note(format_args!("recorded {} with {inputs} and {outputs}", job.name));
        }
        Ok(None)
    }

    fn into_job(self, project: &Project) -> Result<Job> {
        let folder = project.name_of(&working_folder()?)?;
        let (general, outputs) = self.wordings(&folder)?;
        let trace = self.trace.then(|| {
            trace::check_allowed()?;
            let compare = general.contract(Contract::Bytes).map_err(Error::bad_input)?;
            if compare == Contract::Behaviour {
                return Err(Error::bad_input("a command cannot be compared by behaviour; an engine can"));
            }
            Ok(Trace::builder().compare(compare).volatile(general.volatile).build())
        });
        let (trace, umask) = (trace.transpose()?, self.deterministic.then_some(pins::UMASK));
        let command = Command { run: CommandLine::Argv(self.command) };
        command.validate()?;
        let resources = Resources::builder()
            .maybe_memory_bytes(self.memory)
            .maybe_cpus(self.cpus)
            .maybe_gpus(self.gpus)
            .network(self.network)
            .build();
        let Self {
            name,
            inputs,
            exclude,
            variables,
            secrets,
            image,
            lock,
            timeout,
            no_store,
            deterministic,
            ..
        } = self;
        let declaration = StageDefinition {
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
            deterministic,
        };
        declaration.check(command::KIND, &command.declaration())?;
        let mut spec = declaration.into_spec(command::KIND, &command, project, folder)?;

        let named =
            if trace.is_some() { Vec::new() } else { command.run.undeclared_paths(&spec, project)? };
        let guessed_folders: Vec<_> =
            named.iter().filter(|path| project.locate(path).is_dir()).cloned().collect();
        if !guessed_folders.is_empty() || trace.is_some() {
            // Python writes these beside its sources, and the user has had no say here.
            spec.exclude.push("__pycache__".to_owned());
        }
        spec.inputs.extend(named);
        Ok(Job { guessed_folders, trace, umask, ..Job::new(name, spec, Box::new(command)) })
    }

    /// What `--compare` and `--volatile` say of all outputs, and of each declared one.
    fn wordings(&self, folder: &StagePath) -> Result<(Wording, Vec<(String, Wording)>)> {
        let (mut general, mut own) = (Wording::default(), vec![Wording::default(); self.outputs.len()]);
        let flags = self
            .compare
            .iter()
            .map(|given| ("compare", given))
            .chain(self.volatile.iter().map(|given| ("volatile", given)));
        for (flag, given) in flags {
            // Limits and paths may hold an equals sign too.
            let mut splits = given.match_indices('=').map(|(at, _)| (&given[..at], &given[at + 1..]));
            let output =
                |path| self.outputs.iter().position(|output| folder.join(path) == folder.join(output));
            let (meant, text) = match splits.find_map(|(path, text)| Some((output(path)?, text))) {
                Some((position, text)) => (Some(position), text),
                None => (None, given.as_str()),
            };
            let names_path = meant.is_none()
                && given
                    .split_once('=')
                    .is_some_and(|(_, rest)| rest.starts_with('/') || contract::parse_contract(rest).is_ok());
            if names_path || (self.outputs.is_empty() && !self.trace) {
                return Err(Error::bad_input(format!("--{flag} {given} applies to no output"))
                    .old_hint("declare it with --out"));
            }
            let wording = meant.map_or(&mut general, |position| &mut own[position]);
            if flag == "volatile" {
                wording.volatile.push(contract::parse_pointer(text).map_err(Error::bad_input)?);
                continue;
            }
            wording.compare = Some(contract::parse_contract(text).map_err(Error::bad_input)?);
            // The later flag wins.
            own.iter_mut().filter(|_| meant.is_none()).for_each(|wording| wording.compare = None);
        }
        let outputs = self
            .outputs
            .iter()
            .cloned()
            .zip(own.into_iter().map(|wording| wording.under(&general)))
            .collect();
        Ok((general, outputs))
    }
}

/// In `stagelog record … -- sort a > b`, the shell's `>` is no part of the command.
fn warn_of_redirection(job: &Job, project: &Project) {
    let is_stdout = |path: &&StagePath| files::is_same(&project.locate(path), "/proc/self/fd/1".as_ref());
    if let Some(path) = job.spec.outputs.iter().map(|output| &output.path).find(is_stdout) {
        notice::warn(format_args!(
            "your shell sends stdout to {path}, which a replay will not do; record sh -c '… > {path}' instead"
        ));
    }
}

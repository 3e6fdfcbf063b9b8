//! A command that is recorded by itself, as `stagelog record` does: a stage that flags define, with no file.

use ledger_schema::{
    StageName, StagePath,
    body::{Contract, Trace},
};

use super::{
    OutputDefinition, StageDefinition,
    contract::{self, Wording},
};
use crate::{
    base::{
        error::{ErrorKind, Fact, Result},
        notice,
        os::files,
        project::{Project, working_folder},
    },
    host::{
        environment::pins,
        runners::{Echo, Passthrough, trace},
    },
    kinds::command::{self, CommandKind},
    stage::{Job, Kind as _, RecordedRun, Recorder, command_line::CommandLine},
};

#[derive(Debug, thiserror::Error)]
pub enum CommandStageError {
    #[error("--{flag} {given} applies to no output")]
    NoSuchOutput { flag: &'static str, given: String },
    #[error("a command cannot be compared by behaviour; an engine can")]
    ComparedByBehaviour,
}

impl Fact for CommandStageError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

/// A command, and what the user's flags say about it.
pub struct CommandStage {
    pub name: StageName,
    pub argv: Vec<String>,
    /// The wording of each output in it is still empty. `compare` and `volatile` give that.
    pub definition: StageDefinition,
    /// Each is `CONTRACT` for all outputs, or `PATH=CONTRACT` for one.
    pub compare: Vec<String>,
    /// Each is `POINTER` for all outputs, or `PATH=POINTER` for one.
    pub volatile: Vec<String>,
    /// The outputs that the command may start from.
    pub persist: Vec<String>,
    /// A trace is to find what the command reads and writes.
    pub trace: bool,
}

/// The value of a `--compare` or `--volatile`, split into the output that it is about and the rest.
struct OutputFlag<'a> {
    /// The position of the output. `None` means all outputs.
    output: Option<usize>,
    text: &'a str,
}

impl CommandStage {
    /// Returns the job that runs the command in the working folder.
    pub fn into_job(mut self, project: &Project) -> Result<Job> {
        let folder = project.name_of(&working_folder()?)?;
        let general = self.apply_wordings(&folder)?;
        self.split_excludes(&folder);
        self.apply_persist(&folder)?;
        let mut trace = None;
        if self.trace {
            trace::check_allowed()?;
            trace = Some(trace_terms(&general)?);
        }
        let umask = self.definition.deterministic.then_some(pins::UMASK);

        let command = CommandKind { run: CommandLine::Argv(self.argv) };
        command.validate()?;
        self.definition.check(command::KIND, &command.declaration())?;
        let mut spec = self.definition.into_spec(command::KIND, &command, project, folder)?;

        // Without a trace, the files that the command names are the best guess at what else it reads.
        let guessed = if self.trace { Vec::new() } else { command.run.undeclared_paths(&spec, project)? };
        let guessed_folders: Vec<_> =
            guessed.iter().filter(|path| project.locate(path).is_dir()).cloned().collect();
        if self.trace || !guessed_folders.is_empty() {
            // Python writes these beside its sources, and the user has had no say here.
            spec.exclude.push("__pycache__".to_owned());
        }
        spec.inputs.extend(guessed);

        let job = Job { guessed_folders, trace, umask, ..Job::new(self.name, spec, Box::new(command)) };
        warn_of_redirection(&job, project);
        Ok(job)
    }

    /// Turns each exclude of the form `PATH=PATTERN`, where that path is declared, into one for that path alone.
    fn split_excludes(&mut self, folder: &StagePath) {
        let definition = &mut self.definition;
        let outputs = definition.outputs.iter().map(|output| &output.path);
        let declared: Vec<_> =
            definition.inputs.iter().chain(outputs).map(|path| folder.join(path)).collect();
        for given in std::mem::take(&mut definition.exclude) {
            // Paths and patterns may hold an equals sign too, so each one is tried.
            let mut splits = given.match_indices('=').map(|(at, _)| (&given[..at], &given[at + 1..]));
            match splits.find(|(path, _)| declared.contains(&folder.join(path))) {
                Some((path, pattern)) => definition.path_excludes.push((path.to_owned(), pattern.to_owned())),
                None => definition.exclude.push(given),
            }
        }
    }

    fn apply_persist(&mut self, folder: &StagePath) -> Result<()> {
        for given in &self.persist {
            let mut outputs = self.definition.outputs.iter_mut();
            let Some(output) = outputs.find(|output| folder.join(&output.path) == folder.join(given)) else {
                return Err(CommandStageError::NoSuchOutput { flag: "persist", given: given.clone() }.into());
            };
            output.persist = true;
        }
        Ok(())
    }

    /// Gives each declared output its wording, and returns the wording for all outputs.
    fn apply_wordings(&mut self, folder: &StagePath) -> Result<Wording> {
        let mut general = Wording::default();
        for given in &self.compare {
            let flag = self.split_flag("compare", given, folder)?;
            let contract = contract::parse_contract(flag.text)?;
            if let Some(position) = flag.output {
                self.definition.outputs[position].wording.compare = Some(contract);
                continue;
            }
            general.compare = Some(contract);
            // The later flag wins, also over one that named an output.
            for output in &mut self.definition.outputs {
                output.wording.compare = None;
            }
        }
        for given in &self.volatile {
            let flag = self.split_flag("volatile", given, folder)?;
            let pointer = contract::parse_pointer(flag.text)?;
            match flag.output {
                Some(position) => self.definition.outputs[position].wording.volatile.push(pointer),
                None => general.volatile.push(pointer),
            }
        }
        for output in &mut self.definition.outputs {
            output.wording = output.wording.clone().under(&general);
        }
        Ok(general)
    }

    /// Finds the output that the value `given` of a flag is about, and refuses a value that is about none.
    fn split_flag<'a>(
        &self,
        flag: &'static str,
        given: &'a str,
        folder: &StagePath,
    ) -> Result<OutputFlag<'a>> {
        let outputs = &self.definition.outputs;
        // Limits and paths may hold an equals sign too, so each one is tried.
        for (at, _) in given.match_indices('=') {
            let path = folder.join(&given[..at]);
            let is_meant = |output: &OutputDefinition| folder.join(&output.path) == path;
            if let Some(position) = outputs.iter().position(is_meant) {
                return Ok(OutputFlag { output: Some(position), text: &given[at + 1..] });
            }
        }
        // If a pointer or a contract follows the equals sign, what stands before it was meant as a path.
        let names_other_path = given
            .split_once('=')
            .is_some_and(|(_, rest)| rest.starts_with('/') || contract::parse_contract(rest).is_ok());
        let will_have_outputs = self.trace || !outputs.is_empty();
        if names_other_path || !will_have_outputs {
            return Err(CommandStageError::NoSuchOutput { flag, given: given.to_owned() }.into());
        }
        Ok(OutputFlag { output: None, text: given })
    }
}

/// Returns how the outputs that a trace finds will be compared.
pub(super) fn trace_terms(general: &Wording) -> Result<Trace> {
    let compare = general.contract(Contract::Bytes)?;
    if compare == Contract::Behaviour {
        return Err(CommandStageError::ComparedByBehaviour.into());
    }
    Ok(Trace::builder().compare(compare).volatile(general.volatile.clone()).build())
}

/// Warns if an output is this process's stdout. In `stagelog record … -- sort a > b`, the shell's `>` is no part
/// of the command.
fn warn_of_redirection(job: &Job, project: &Project) {
    let is_stdout = |path: &&StagePath| files::is_same(&project.locate(path), "/proc/self/fd/1".as_ref());
    if let Some(path) = job.spec.outputs.iter().map(|output| &output.path).find(is_stdout) {
        notice::warn(format_args!(
            "your shell sends stdout to {path}, which a replay will not do; record sh -c '… > {path}' instead"
        ));
    }
}

/// Runs the job of a [`CommandStage`] and records it. The command has this process's stdin, and its output
/// goes to `pass_on`.
pub fn record_command(job: &Job, recorder: &Recorder<'_>, pass_on: Passthrough) -> Result<RecordedRun> {
    let reservation = recorder.reserve(job)?;
    recorder.record(job, &reservation, Echo::Streams(pass_on))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the contract that these `--compare` flags give to each of the outputs.
    fn contracts(outputs: &[&str], compare: &[&str]) -> Result<Vec<Option<Contract>>> {
        let output = |&path: &&str| OutputDefinition {
            path: path.to_owned(),
            wording: Wording::default(),
            persist: false,
        };
        let mut stage = CommandStage {
            persist: Vec::new(),
            name: "test".parse()?,
            argv: Vec::new(),
            definition: StageDefinition {
                outputs: outputs.iter().map(output).collect(),
                ..Default::default()
            },
            compare: compare.iter().map(|&flag| flag.to_owned()).collect(),
            volatile: Vec::new(),
            trace: false,
        };
        stage.apply_wordings(&StagePath::project())?;
        Ok(stage.definition.outputs.iter().map(|output| output.wording.compare).collect())
    }

    #[test]
    fn the_later_flag_wins() {
        let outputs = ["a", "b"];
        let own_last = contracts(&outputs, &["content", "./a=observed"]).unwrap();
        assert_eq!(own_last, [Some(Contract::Observed), Some(Contract::Content)]);
        assert_eq!(contracts(&outputs, &["a=observed", "content"]).unwrap(), [Some(Contract::Content); 2]);
    }

    #[test]
    fn a_path_and_its_limits_may_both_hold_an_equals_sign() {
        let tolerance = contract::parse_contract("ulp=2").ok();
        assert_eq!(contracts(&["seed=1", "b"], &["seed=1=ulp=2"]).unwrap(), [tolerance, None]);
    }

    #[test]
    fn a_flag_about_no_output_is_refused() {
        for error in
            [contracts(&["a"], &["b=content"]).unwrap_err(), contracts(&[], &["content"]).unwrap_err()]
        {
            assert!(matches!(error.fact(), Some(CommandStageError::NoSuchOutput { .. })));
        }
    }
}

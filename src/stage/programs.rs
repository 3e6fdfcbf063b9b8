//! Starts programs for a stage. They share its logs, and its one timeout.

use std::{
    collections::BTreeMap,
    io,
    os::{fd::AsFd as _, unix::process::ExitStatusExt as _},
    path::Path,
    process::ExitStatus,
    time::Duration,
};

use ledger_schema::body::{Background, Gpus};

use super::{
    Context, HiddenFailure, MaskedError, StageProgramError, logs,
    shell_watch::{ScriptPlace, ShellWatch},
};
use crate::{
    base::{
        error::{Error, Result},
        notice,
        os::signals,
    },
    host::{
        environment::gpu,
        runners::{
            Echo, Usage,
            local::{self, Ending, Invocation, StragglerPolicy, StragglerTrouble},
            namespace::Mount,
            worker::{Task, WorkerCall},
        },
    },
};

/// A shell exits with this code if it finds a program and cannot run it.
pub(super) const EXIT_CANNOT_RUN: u8 = 126;
/// A shell exits with this code if it cannot find a program.
pub(super) const EXIT_NOT_FOUND: u8 = 127;

/// The variables to set for a program. `None` unsets one.
type VariableChanges = BTreeMap<String, Option<String>>;

struct EndedProgram {
    status: ExitStatus,
    usage: Usage,
    troubles: Vec<StragglerTrouble>,
}

/// What came of a worker that was started. It has used time and memory even if its task failed.
struct WorkerReply<T> {
    answer: Result<T>,
    usage: Usage,
}

impl Context<'_> {
    /// Runs a program with its arguments in the stage's folder, and in the stage's image if it has one. What it
    /// prints goes into the stage's logs. Anything but a clean exit is an error, and the failures that a shell
    /// script's exit code hides are reported.
    pub fn run(&mut self, argv: &[String]) -> Result<()> {
        let place =
            if self.execution.setup.image.is_some() { ScriptPlace::Container } else { ScriptPlace::Host };
        // A replay is judged by its outputs, and may be sealed off from the report.
        if place == ScriptPlace::Host && !self.execution.is_recorded() {
            self.run_with(argv, Vec::new())?;
            return Ok(());
        }
        let watch = ShellWatch::of(argv, place, self.spec().background, || self.scratch())?;
        let troubles = self.run_with(&watch.argv, Vec::from_iter(watch.mount()))?;
        if watch.is_blind {
            self.warn(HiddenFailure::PipesUnchecked);
        }
        let mut has_named_a_job = false;
        for failure in watch.failures(logs::mention_broken_pipe(&self.logs))? {
            has_named_a_job |= matches!(failure, HiddenFailure::InJob { .. });
            self.fail_if_strict(failure)?;
        }
        for trouble in troubles {
            // The script knows the command that has failed, where the keeper knows only a process.
            let is_told_already = has_named_a_job && matches!(trouble, StragglerTrouble::Failed { .. });
            if !is_told_already {
                self.judge_stragglers(trouble)?;
            }
        }
        Ok(())
    }

    /// Returns what went wrong with the processes that the program left. `mounts` are what a container sees besides
    /// the stage's files.
    fn run_with(&mut self, argv: &[String], mounts: Vec<Mount>) -> Result<Vec<StragglerTrouble>> {
        let exact_gpus = self.execution.job.exact_gpus(self.run_options().device);
        let gpus = match &exact_gpus {
            Some(request) => self.find_gpus(request)?,
            None => self.gpus_or(0)?,
        };
        if self.execution.setup.image.is_some() {
            self.run_contained(argv, mounts, &gpus)?;
            return Ok(Vec::new());
        }
        let mut variables = self.spec().variables.clone();
        if exact_gpus.is_some() {
            // The device of an exact stage is no part of its result, so `--device` overrides even the spec.
            variables.remove("CUDA_VISIBLE_DEVICES");
            variables.remove("CUDA_DEVICE_ORDER");
        }
        if self.spec().resources.gpus.is_some() || exact_gpus.is_some() {
            // The command sees only the GPUs that it asked for, unless the user has set these variables.
            let ids: Vec<_> = gpus.iter().map(|gpu| gpu.id.as_str()).collect();
            variables.entry("CUDA_VISIBLE_DEVICES".to_owned()).or_insert(Some(ids.join(",")));
            variables.entry("CUDA_DEVICE_ORDER".to_owned()).or_insert(Some("PCI_BUS_ID".to_owned()));
        }
        let ended = self.spawn(argv, &self.locate(&self.spec().folder), &variables)?;
        self.add_usage(ended.usage);
        self.check_running()?;
        self.check_exit(ended.status)?;
        Ok(ended.troubles)
    }

    fn straggler_policy(&self) -> StragglerPolicy {
        let spec = self.spec();
        match spec.background {
            Some(Background::Stop) => StragglerPolicy::Stop,
            Some(Background::Wait) => StragglerPolicy::Wait,
            // A stage with no outputs signs no file, and may be meant to start a service for later stages.
            _ if spec.outputs.is_empty() && self.launch.trace.is_none() && !spec.strict => {
                StragglerPolicy::WaitThenLeave
            }
            _ => StragglerPolicy::WaitWhileBusy,
        }
    }

    fn judge_stragglers(&mut self, trouble: StragglerTrouble) -> Result<()> {
        let failure = match trouble {
            StragglerTrouble::Failed { process, status } => HiddenFailure::InBackground { process, status },
            StragglerTrouble::LeftRunning { processes } => HiddenFailure::LeftRunning { processes },
            StragglerTrouble::EndedIdle { processes, are_services } => {
                let failure = HiddenFailure::Unfinished { processes };
                // A service is idle because nobody asks it for anything. Any other process may have been about to
                // write an output.
                if !are_services && self.execution.is_recorded() {
                    return Err(failure.into());
                }
                failure
            }
        };
        self.fail_if_strict(failure)
    }

    fn fail_if_strict(&mut self, failure: HiddenFailure) -> Result<()> {
        // A replay is judged by its outputs.
        if self.spec().strict && self.execution.is_recorded() {
            return Err(failure.into());
        }
        self.warn(failure);
        Ok(())
    }

    /// Shows something that does not fail the stage, and has it signed with the stage's success.
    fn warn(&mut self, failure: HiddenFailure) {
        if self.execution.is_recorded() {
            let masked = Error::from(MaskedError::new(failure.into(), &self.execution.secrets));
            self.warnings.push(masked.to_string());
            notice::tolerated(&masked.at(format_args!("stage {}", self.stage())));
        }
    }

    /// Returns the GPUs that the spec asks for, or `count` of them if it does not say. It fails if this host
    /// lacks one.
    pub fn gpus_or(&self, count: u32) -> Result<Vec<gpu::Visible>> {
        let request = self.spec().resources.gpus.clone().unwrap_or(Gpus::Count(count));
        self.find_gpus(&request)
    }

    fn find_gpus(&self, request: &Gpus) -> Result<Vec<gpu::Visible>> {
        gpu::numbers(request, self.run_options().device).into_iter().map(gpu::find).collect()
    }

    /// Has a worker process do a task in the Docker engine, and returns its answer. The worker's own time and
    /// memory are not recorded, since the engine does the work.
    pub fn delegate<T: Task>(&mut self, task: &T) -> Result<T::Answer> {
        // With an empty usage noted, the executor does not record that of this process in its place.
        self.add_usage(Usage::default());
        self.call_worker(task, &VariableChanges::new())?.answer
    }

    /// Has a worker process do a task itself, and returns its answer. Use this for a library that may crash or
    /// hang. The worker gets `variables`, and the stage's own override them.
    pub fn delegate_with<T: Task>(
        &mut self,
        task: &T,
        variables: Vec<(String, String)>,
    ) -> Result<T::Answer> {
        let mut variables: VariableChanges =
            variables.into_iter().map(|(name, value)| (name, Some(value))).collect();
        variables.extend(self.spec().variables.clone());
        let reply = self.call_worker(task, &variables)?;
        self.add_usage(reply.usage);
        reply.answer
    }

    /// Calls `work`, and returns its result with what the programs that it started have printed: their stdout
    /// and then their stderr, with secrets masked.
    pub fn logged<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> Result<(T, Vec<u8>)> {
        let mark = self.logs.mark();
        let result = work(self);
        let printed = logs::since(&self.logs, mark, &self.execution.secrets)?;
        Ok((result, printed))
    }

    /// Fails if a program has run into the stage's timeout, or this process was asked to stop. A kind that
    /// goes on after a failed program calls this first, to tell such an end from the program's own failure.
    pub fn check_running(&self) -> Result<()> {
        if self.timed_out
            && let Some(timeout_ms) = self.spec().timeout_ms
        {
            return Err(StageProgramError::TimedOut { timeout_ms }.into());
        }
        // A command that failed is reported by how it ended, even if a signal to this process was the reason.
        if self.failed_status.is_some() {
            return Ok(());
        }
        signals::check()
    }

    fn call_worker<T: Task>(
        &mut self,
        task: &T,
        variables: &VariableChanges,
    ) -> Result<WorkerReply<T::Answer>> {
        let call = WorkerCall::new(task)?;
        // The worker starts in `/`, because an empty entry in LD_LIBRARY_PATH means the working folder, which
        // in a replay has someone else's files.
        let ended = self.spawn(&call.argv::<T>(), Path::new("/"), variables)?;
        // A worker is not the user's command, so its exit status is not the stage's.
        self.failed_status = None;
        let answer = self.worker_answer::<T>(call, ended.status);
        Ok(WorkerReply { answer, usage: ended.usage })
    }

    fn worker_answer<T: Task>(&self, call: WorkerCall, status: ExitStatus) -> Result<T::Answer> {
        self.check_running()?;
        match call.answer::<T>() {
            Some(answer) => answer,
            None => Err(StageProgramError::WorkerCrashed { task: T::NAME, status }.into()),
        }
    }

    /// Runs a program on this host, for at most the time that the stage has left.
    fn spawn(&mut self, argv: &[String], folder: &Path, variables: &VariableChanges) -> Result<EndedProgram> {
        let execution = self.execution;
        let show_masked;
        let echo = match self.echo {
            Echo::Lines(show) => {
                show_masked = move |line: &str| show(&execution.secrets.masked(line));
                Echo::Lines(&show_masked)
            }
            Echo::Streams(pass_on) => Echo::Streams(pass_on),
        };
        let time_left =
            self.spec().timeout_ms.map(|ms| Duration::from_millis(ms).saturating_sub(self.began.elapsed()));
        let invocation = Invocation {
            argv,
            folder,
            variables,
            timeout: time_left,
            launch: self.launch,
            echo,
            scratch: execution.objects.scratch(),
            stragglers: self.straggler_policy(),
            reservation: self.recording().map(|recording| recording.reservation.as_fd()),
            listing: execution.listing.as_ref(),
        };

        let (reaped, troubles) = match local::run(&invocation, &mut self.logs)? {
            Ending::Ended(reaped, troubles) => (reaped, troubles),
            Ending::TimedOut(reaped) => {
                self.timed_out = true;
                (reaped, Vec::new())
            }
            Ending::Unstarted(source) => {
                let is_missing = source.kind() == io::ErrorKind::NotFound;
                let code = if is_missing { EXIT_NOT_FOUND } else { EXIT_CANNOT_RUN };
                self.failed_status = Some(exited_with(code));
                return Err(StageProgramError::CannotStart { program: argv[0].clone(), source }.into());
            }
        };
        // After a timeout, the status only shows that the program was killed.
        let has_failed = !reaped.status.success() && !self.timed_out;
        self.failed_status = has_failed.then_some(reaped.status);
        let usage = Usage { cpu_ms: Some(reaped.cpu_ms), peak_memory_bytes: Some(reaped.peak_memory_bytes) };
        Ok(EndedProgram { status: reaped.status, usage, troubles })
    }

    /// Counts what one more program used. Programs run one after another, so times add up and memory does not.
    pub(super) fn add_usage(&mut self, more: Usage) {
        let usage = self.usage.get_or_insert_default();
        if let Some(more_ms) = more.cpu_ms {
            usage.cpu_ms = Some(usage.cpu_ms.unwrap_or(0).saturating_add(more_ms));
        }
        usage.peak_memory_bytes = usage.peak_memory_bytes.max(more.peak_memory_bytes);
    }

    /// Notes how a command ended, and fails unless it succeeded.
    pub(super) fn check_exit(&mut self, status: ExitStatus) -> Result<()> {
        if status.success() {
            self.failed_status = None;
            return Ok(());
        }
        self.failed_status = Some(status);
        Err(StageProgramError::Failed { status }.into())
    }
}

/// Returns the status of a program that exited with `code`.
pub(super) fn exited_with(code: u8) -> ExitStatus {
    // A wait status has the exit code in its second byte.
    ExitStatus::from_raw(i32::from(code) << 8)
}

//! Starts programs for a stage. They share its logs, and its one timeout.

use std::{
    collections::BTreeMap, io, os::unix::process::ExitStatusExt as _, path::Path, process::ExitStatus,
    time::Duration,
};

use ledger_schema::body::Gpus;

use super::{Context, logs};
use crate::{
    base::{
        error::{Error, Result},
        os::signals,
        text,
    },
    host::{
        environment::gpu,
        runners::{
            Echo, Usage, local,
            local::{Ending, Invocation},
            worker::{Task, WorkerCall},
        },
    },
};

impl Context<'_> {
    /// Runs a command in the stage's folder, and in its image if it has one. Anything but a clean exit
    /// is an error.
    pub fn run(&mut self, argv: &[String]) -> Result<()> {
        let gpus = self.gpus_or(0)?;
        if self.execution.setup.image.is_some() {
            return self.run_contained(argv, &gpus);
        }
        let mut variables = self.spec().variables.clone();
        if self.spec().resources.gpus.is_some() {
            let ids: Vec<_> = gpus.iter().map(|gpu| gpu.id.as_str()).collect();
            variables.entry("CUDA_VISIBLE_DEVICES".to_owned()).or_insert(Some(ids.join(",")));
            variables.entry("CUDA_DEVICE_ORDER".to_owned()).or_insert(Some("PCI_BUS_ID".to_owned()));
        }
        let (status, usage) = self.spawn(argv, &self.locate(&self.spec().folder), &variables)?;
        self.account(usage);
        self.check_running()?;
        self.judge_exit(status)
    }

    /// The GPUs that the spec asks for, or else `count` of them.
    pub fn gpus_or(&self, count: u32) -> Result<Vec<gpu::Visible>> {
        let request = self.spec().resources.gpus.clone().unwrap_or(Gpus::Count(count));
        gpu::numbers(&request, self.run_options().device).into_iter().map(gpu::find).collect()
    }

    /// Has a worker do a task in the Docker engine, where what it uses is not the worker's.
    pub fn delegate<T: Task>(&mut self, task: &T) -> Result<T::Answer> {
        self.account(Usage::default());
        self.call(task, &BTreeMap::new())?.0
    }

    /// Has a worker do a task itself, with these variables and the stage's.
    pub fn delegate_with<T: Task>(
        &mut self,
        task: &T,
        variables: Vec<(String, String)>,
    ) -> Result<T::Answer> {
        let variables = variables.into_iter().map(|(name, value)| (name, Some(value)));
        let (answer, usage) = self.call(task, &variables.chain(self.spec().variables.clone()).collect())?;
        self.account(usage);
        answer
    }

    /// Gives what `work` printed too: its stdout and then its stderr, with secrets masked.
    pub fn logged<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> Result<(T, Vec<u8>)> {
        let mark = self.logs.mark();
        let result = work(self);
        Ok((result, logs::since(&self.logs, mark, &self.execution.secrets)?))
    }

    /// Fails once the stage's time is up, or we are asked to stop.
    pub fn check_running(&self) -> Result<()> {
        let limit = self.spec().timeout_ms.filter(|_| self.timed_out).map(text::duration);
        limit.map_or(Ok(()), |limit| {
            Err(Error::failed(format!("the stage ran past its timeout of {limit}")))
        })?;
        if self.status.is_some() { Ok(()) } else { signals::check() }
    }

    fn call<T: Task>(
        &mut self,
        task: &T,
        variables: &BTreeMap<String, Option<String>>,
    ) -> Result<(Result<T::Answer>, Usage)> {
        let call = WorkerCall::new(task)?;
        // An empty entry in LD_LIBRARY_PATH means the working folder, which in a replay has another's files.
        let (status, usage) = self.spawn(&call.argv::<T>(), Path::new("/"), variables)?;
        self.status = None;
        let crashed =
            || Err(Error::failed(format!("the worker for the task `{}` {}", T::NAME, ending(status))));
        Ok((self.check_running().and_then(|()| call.answer::<T>().unwrap_or_else(crashed)), usage))
    }

    fn spawn(
        &mut self,
        argv: &[String],
        folder: &Path,
        variables: &BTreeMap<String, Option<String>>,
    ) -> Result<(ExitStatus, Usage)> {
        let execution = self.execution;
        let masked;
        let echo = match self.echo {
            Echo::Lines(show) => {
                masked = move |line: &str| show(&execution.secrets.masked(line));
                Echo::Lines(&masked)
            }
            streams => streams,
        };
        let timeout =
            self.spec().timeout_ms.map(|ms| Duration::from_millis(ms).saturating_sub(self.began.elapsed()));

        let invocation = Invocation {
            argv,
            folder,
            variables,
            timeout,
            launch: self.launch,
            echo,
            scratch: execution.objects.scratch(),
        };
        let ending = local::run(&invocation, &mut self.logs)?;
        self.timed_out |= matches!(ending, Ending::TimedOut(_));
        match ending {
            Ending::Ended(reaped) | Ending::TimedOut(reaped) => {
                self.status = Some(reaped.status).filter(|status| !status.success() && !self.timed_out);
                Ok((
                    reaped.status,
                    Usage { cpu_ms: Some(reaped.cpu_ms), peak_memory_bytes: Some(reaped.peak_memory_bytes) },
                ))
            }
            Ending::Unstarted(error) => {
                self.status = Some(ExitStatus::from_raw(
                    if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 } << 8,
                ));
                Err(Error::unavailable(format!("cannot run {}: {error}", argv[0])).old_hint(
                    match argv[0].contains(' ') {
                        true => "to use a shell's syntax, wrap the command in sh -c '…'",
                        false => "check its name, its mode and PATH",
                    },
                ))
            }
        }
    }

    pub(super) fn account(&mut self, more: Usage) {
        let usage = self.usage.get_or_insert_default();
        usage.cpu_ms = [usage.cpu_ms, more.cpu_ms].into_iter().flatten().reduce(u64::saturating_add);
        usage.peak_memory_bytes = usage.peak_memory_bytes.max(more.peak_memory_bytes);
    }

    pub(super) fn judge_exit(&mut self, status: ExitStatus) -> Result<()> {
        self.status = Some(status).filter(|status| !status.success());
        if status.success() { Ok(()) } else { Err(Error::failed(format!("the command {}", ending(status)))) }
    }
}

fn ending(status: ExitStatus) -> String {
    match status.code() {
        Some(code) => format!("exited with code {code}"),
        None => format!("was ended by {}", signals::name(status.signal().unwrap_or_default())),
    }
}

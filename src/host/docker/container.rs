//! Runs a command in a container, from a worker.
//!
//! Invariant: the container does not outlive the worker, be the stage timed out, interrupted or killed.
//! If the worker itself is killed, the next one removes it.

use std::{cell::Cell, io, time::Duration};

use bollard::{
    container::LogOutput,
    errors::Error as BollardError,
    models::{
        self, ContainerCreateBody, DeviceRequest, HostConfig, HostConfigLogConfig, MountType, SystemInfo,
    },
    query_parameters::{AttachContainerOptions, KillContainerOptions, StatsOptions},
};
use futures_util::{Stream, StreamExt as _};
use ledger_schema::body::{ImageResolved, Resources};
use serde::{Deserialize, Serialize};

use super::{Container, DockerError, Engine, LABEL, orphans, refused, stopped};
use crate::{
    base::error::Result,
    host::runners::{
        ChannelPlace, Usage,
        namespace::Mount,
        worker::{Task, WorkerStreams},
    },
};

/// How long a container has to end by itself after a signal. The worker's own time is not much longer.
const GRACE: Duration = Duration::from_secs(2);

/// The task of running one command in a new container.
#[derive(Serialize, Deserialize)]
pub struct Run {
    pub image: ImageResolved,
    pub argv: Vec<String>,
    /// The working folder, in the container.
    pub folder: String,
    pub mounts: Vec<Mount>,
    /// Variables to set, each as `NAME=VALUE`.
    pub variables: Vec<String>,
    /// The names of secret variables. Their values come from the worker's environment, so that they are in no file.
    pub secrets: Vec<String>,
    pub resources: Resources,
    /// The ids of the GPUs that the container may use.
    pub gpus: Vec<String>,
    /// The command's channel, as the container sees it. It must be among the mounts.
    pub channel: Option<ChannelPlace>,
}

/// How a container's command ended.
#[derive(Serialize, Deserialize)]
pub struct Exited {
    pub code: u8,
    pub out_of_memory: bool,
    /// The engine samples the usage each second, so that of a short run is unknown.
    pub usage: Usage,
}

impl Task for Run {
    const NAME: &str = "container";
    type Answer = Exited;

    fn perform(self, streams: WorkerStreams<'_>) -> Result<Exited> {
        let engine = Engine::connect_to_work()?;
        let container = engine.create_container(self.configuration(&engine)?)?;
        match engine.runtime.block_on(container.run(streams)) {
            Err(source) if !self.gpus.is_empty() => Err(DockerError::WithGpus { source }.into()),
            result => result,
        }
    }
}

impl Run {
    fn configuration(&self, engine: &Engine) -> Result<ContainerCreateBody> {
        let info = engine.runtime.block_on(engine.docker.info()).map_err(refused)?;
        if self.resources.memory_bytes.is_some() && info.memory_limit == Some(false) {
            return Err(DockerError::CannotLimitMemory.into());
        }
        let account = ContainerAccount::of_caller(&info);
        let image = engine.id_of(&self.image)?;
        let mut environment = self.environment();
        if let Some(channel) = &self.channel {
            let all = [engine.variables_of(image)?, environment.clone()].concat();
            let python_path = all.iter().rev().find_map(|variable| variable.strip_prefix("PYTHONPATH="));
            for (name, value) in channel.variables(python_path.map(AsRef::as_ref)) {
                environment.push(format!("{}={}", name.display(), value.display()));
            }
        }
        Ok(ContainerCreateBody {
            image: Some(image.to_string()),
            entrypoint: Some(self.argv.clone()),
            working_dir: Some(self.folder.clone()),
            env: Some(environment),
            user: Some(format!("{}:{}", account.user, account.group)),
            hostname: Some(LABEL.to_owned()),
            labels: Some(orphans::labels()),
            host_config: Some(self.host_configuration(&info, &account)),
            ..Default::default()
        })
    }

    /// Returns the container's variables. Of two with one name, the later counts.
    fn environment(&self) -> Vec<String> {
        let mut environment = vec!["HOME=/tmp".to_owned()];
        environment.extend_from_slice(&self.variables);
        for name in &self.secrets {
            if let Ok(value) = std::env::var(name) {
                environment.push(format!("{name}={value}"));
            }
        }
        // An image may ask for every GPU, and an engine may be set up to grant that.
        if self.gpus.is_empty() {
            environment.push("NVIDIA_VISIBLE_DEVICES=void".to_owned());
        }
        environment
    }

    fn host_configuration(&self, info: &SystemInfo, account: &ContainerAccount) -> HostConfig {
        let memory_bytes = self.resources.memory_bytes.map(u64::cast_signed);
        let mut host = HostConfig {
            mounts: Some(self.mounts.iter().map(bind_mount).collect()),
            memory: memory_bytes,
            // This limit is on memory and swap together, so the container gets no swap.
            memory_swap: memory_bytes,
            // Shared memory may take half of all memory, as on a host. The default of 64 MiB is too little for
            // data loaders.
            shm_size: info.mem_total.map(|bytes| bytes / 2),
            group_add: Some(account.other_groups.clone()),
            security_opt: Some(vec!["no-new-privileges".to_owned()]),
            // As process 1, a command would ignore signals.
            init: Some(true),
            // The engine's copy of the logs would not have secrets masked.
            log_config: Some(HostConfigLogConfig { typ: Some("none".to_owned()), config: None }),
            ..Default::default()
        };
        if !self.resources.network {
            host.network_mode = Some("none".to_owned());
        }
        if let Some(mut cpus) = self.resources.cpus {
            // The engine refuses a limit of more processors than it has.
            if let Some(cores) = info.ncpu {
                cpus = cpus.min(cores as f64);
            }
            host.nano_cpus = Some((cpus * 1e9) as i64);
        }
        if !self.gpus.is_empty() {
            host.device_requests = Some(vec![DeviceRequest {
                device_ids: Some(self.gpus.clone()),
                capabilities: Some(vec![vec!["gpu".to_owned()]]),
                ..Default::default()
            }]);
        }
        host
    }
}

fn bind_mount(mount: &Mount) -> models::Mount {
    models::Mount {
        typ: Some(MountType::BIND),
        source: Some(mount.source.to_string_lossy().into()),
        target: Some(mount.target.to_string_lossy().into()),
        read_only: Some(mount.read_only),
        ..Default::default()
    }
}

/// The ids under which a container's command runs.
struct ContainerAccount {
    user: u32,
    group: u32,
    other_groups: Vec<String>,
}

impl ContainerAccount {
    /// Returns the ids that make the files which the command writes belong to the caller.
    fn of_caller(info: &SystemInfo) -> Self {
        let is_rootless = info.security_options.iter().flatten().any(|option| option.contains("rootless"));
        // A rootless engine's root is the caller.
        if is_rootless {
            return Self { user: 0, group: 0, other_groups: Vec::new() };
        }
        let groups = rustix::process::getgroups().unwrap_or_default();
        Self {
            user: rustix::process::geteuid().as_raw(),
            group: rustix::process::getegid().as_raw(),
            other_groups: groups.iter().map(|group| group.as_raw().to_string()).collect(),
        }
    }
}

impl Container<'_> {
    /// Starts the container, and passes its output on until it ends or we must stop.
    async fn run(&self, streams: WorkerStreams<'_>) -> Result<Exited> {
        let docker = &self.engine.docker;
        // Attaching comes before starting, so that no output is missed.
        let options =
            AttachContainerOptions { stream: true, stdout: true, stderr: true, ..Default::default() };
        let output = docker.attach_container(&self.id, Some(options)).await.map_err(refused)?.output;
        docker.start_container(&self.id, None).await.map_err(refused)?;

        let usage = Cell::default();
        tokio::select! {
            relayed = self.relay_to_end(output, streams) => relayed?,
            () = self.stop_on_signal() => return Err(DockerError::ContainerStopped.into()),
            () = self.sample_forever(&usage) => {}
        }

        let inspected = docker.inspect_container(&self.id, None).await.map_err(refused)?;
        let state = inspected.state.unwrap_or_default();
        let code = state.exit_code.ok_or(DockerError::NoExitCode)?;
        Ok(Exited {
            code: u8::try_from(code).unwrap_or(u8::MAX),
            out_of_memory: state.oom_killed == Some(true),
            usage: usage.get(),
        })
    }

    /// Copies the container's output to `streams`, and then waits for the container to end.
    async fn relay_to_end(
        &self,
        mut output: impl Stream<Item = Result<LogOutput, BollardError>> + Unpin,
        mut streams: WorkerStreams<'_>,
    ) -> Result<()> {
        while let Some(chunk) = output.next().await {
            // If our parent is gone, writing fails, and the container must still be seen to its end.
            let _ = relay(chunk.map_err(refused)?, &mut streams);
        }
        match self.engine.docker.wait_container(&self.id, None).next().await {
            // bollard reports an exit code other than 0 as an error.
            Some(Ok(_) | Err(BollardError::DockerContainerWaitError { .. })) | None => Ok(()),
            Some(Err(error)) => Err(refused(error)),
        }
    }

    /// Waits for a signal to stop, passes it on to the container, and gives that a moment to end by itself.
    async fn stop_on_signal(&self) {
        let signal = stopped().await.to_string();
        let _ = self.engine.docker.kill_container(&self.id, Some(KillContainerOptions { signal })).await;
        tokio::time::sleep(GRACE).await;
    }

    /// Keeps `usage` at the most that the engine has reported. It never returns, so that the end of the samples is
    /// not taken for the end of the container.
    async fn sample_forever(&self, usage: &Cell<Usage>) {
        let options = StatsOptions { stream: true, one_shot: false };
        let mut samples = self.engine.docker.stats(&self.id, Some(options));
        while let Some(Ok(sample)) = samples.next().await {
            let mut most = usage.get();
            if let Some(memory) = sample.memory_stats {
                most.peak_memory_bytes = most.peak_memory_bytes.max(memory.max_usage).max(memory.usage);
            }
            // A sample of zero means that the engine has measured nothing.
            if let Some(cpu_ns) = sample.cpu_stats.and_then(|cpu| cpu.cpu_usage?.total_usage)
                && cpu_ns > 0
            {
                most.cpu_ms = most.cpu_ms.max(Some(cpu_ns / 1_000_000));
            }
            usage.set(most);
        }
        std::future::pending().await
    }
}

fn relay(chunk: LogOutput, streams: &mut WorkerStreams<'_>) -> io::Result<()> {
    if let LogOutput::StdErr { message } = &chunk {
        return streams.stderr.write_all(message);
    }
    streams.stdout.write_all(chunk.as_ref())?;
    streams.stdout.flush()
}

//! Runs a command in a container, from a worker.
//!
//! Invariant: the container does not outlive the worker, be the stage timed out, interrupted or killed.
//! If the worker itself is killed, the next one removes it.

use std::{
    cell::Cell,
    io::{self, Write as _},
    time::Duration,
};

use bollard::{
    container::LogOutput,
    errors::Error as DockerError,
    models::{self, ContainerCreateBody, DeviceRequest, HostConfig, HostConfigLogConfig, MountType},
    query_parameters::{AttachContainerOptions, KillContainerOptions, StatsOptions},
};
use futures_util::StreamExt as _;
use ledger_schema::body::{ImageResolved, Resources};
use serde::{Deserialize, Serialize};

use super::{Container, Engine, LABEL, orphans, refused, stopped};
use crate::{
    base::error::{Error, Result},
    host::runners::{Usage, namespace::Mount, worker::Task},
};

/// How long a container has to end by itself after a signal. The worker's own time is not much longer.
const GRACE: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
pub struct Run {
    pub image: ImageResolved,
    pub argv: Vec<String>,
    pub folder: String,
    pub mounts: Vec<Mount>,
    /// Each is `NAME=VALUE`.
    pub variables: Vec<String>,
    /// Their values come from the worker's environment, so that they are in no file.
    pub secrets: Vec<String>,
    pub resources: Resources,
    pub gpus: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Exited {
    pub code: u8,
    pub out_of_memory: bool,
    /// The engine samples it each second, so a short run has none.
    pub usage: Usage,
}

impl Task for Run {
    const NAME: &str = "container";
    type Answer = Exited;

    fn perform(self) -> Result<Exited> {
        let engine = Engine::connect_to_work()?;
        let wants_gpus = !self.gpus.is_empty();
        let configuration = self.configuration(&engine)?;
        let created =
            engine.runtime.block_on(engine.docker.create_container(None, configuration)).map_err(refused)?;
        let container = Container { engine: &engine, id: created.id };
        engine.runtime.block_on(container.attend()).map_err(|error| match wants_gpus {
            true => error.old_hint("a container gets GPUs only through the NVIDIA Container Toolkit"),
            false => error,
        })
    }
}

impl Run {
    fn configuration(self, engine: &Engine) -> Result<ContainerCreateBody> {
        let info = engine.runtime.block_on(engine.docker.info()).map_err(refused)?;
        let Resources { memory_bytes, cpus, network, .. } = self.resources;
        if memory_bytes.is_some() && info.memory_limit == Some(false) {
            return Err(Error::unavailable("this Docker engine cannot limit memory")
                .old_hint("enable the memory cgroup"));
        }
        // A rootless engine's root is the caller.
        let is_rootless = info.security_options.iter().flatten().any(|option| option.contains("rootless"));
        let ids = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let (user, group) = if is_rootless { (0, 0) } else { ids };
        let groups = rustix::process::getgroups().unwrap_or_default().into_iter().filter(|_| !is_rootless);

        let bind = |Mount { source, target, read_only }| models::Mount {
            typ: Some(MountType::BIND),
            source: Some(source.to_string_lossy().into()),
            target: Some(target.to_string_lossy().into()),
            read_only: Some(read_only),
            ..Default::default()
        };
        // An image may ask for every GPU, and an engine be set up to grant that.
        let no_gpus = self.gpus.is_empty().then(|| "NVIDIA_VISIBLE_DEVICES=void".to_owned());
        let gpus = (!self.gpus.is_empty()).then(|| DeviceRequest {
            device_ids: Some(self.gpus),
            capabilities: Some(vec![vec!["gpu".to_owned()]]),
            ..Default::default()
        });
        let memory = memory_bytes.map(u64::cast_signed);
        let host = HostConfig {
            mounts: Some(self.mounts.into_iter().map(bind).collect()),
            network_mode: (!network).then(|| "none".to_owned()),
            memory,
            memory_swap: memory,
            // As on a host. The default of 64 MiB is too little for data loaders.
            shm_size: info.mem_total.map(|bytes| bytes / 2),
            nano_cpus: cpus.map(|cpus| (cpus.min(info.ncpu.map_or(cpus, |cores| cores as f64)) * 1e9) as i64),
            device_requests: gpus.map(|request| vec![request]),
            group_add: Some(groups.map(|group| group.as_raw().to_string()).collect()),
            security_opt: Some(vec!["no-new-privileges".to_owned()]),
            // As process 1, a command would ignore signals.
            init: Some(true),
            // The engine's copy of the logs would not have secrets masked.
            log_config: Some(HostConfigLogConfig { typ: Some("none".to_owned()), config: None }),
            ..Default::default()
        };
        let secrets =
            self.secrets.iter().filter_map(|name| Some(format!("{name}={}", std::env::var(name).ok()?)));
        Ok(ContainerCreateBody {
            image: Some(engine.id_of(&self.image)?.to_string()),
            entrypoint: Some(self.argv),
            working_dir: Some(self.folder),
            env: Some(
                ["HOME=/tmp".to_owned()]
                    .into_iter()
                    .chain(self.variables)
                    .chain(secrets)
                    .chain(no_gpus)
                    .collect(),
            ),
            user: Some(format!("{user}:{group}")),
            hostname: Some(LABEL.to_owned()),
            labels: Some(orphans::labels()),
            host_config: Some(host),
            ..Default::default()
        })
    }
}

impl Container<'_> {
    /// Starts the container, and passes its output on until it ends or we must stop.
    async fn attend(&self) -> Result<Exited> {
        let (docker, id) = (&self.engine.docker, self.id.as_str());
        let streams =
            AttachContainerOptions { stream: true, stdout: true, stderr: true, ..Default::default() };
        let mut output = docker.attach_container(id, Some(streams)).await.map_err(refused)?.output;
        docker.start_container(id, None).await.map_err(refused)?;

        let relay = async {
            while let Some(chunk) = output.next().await {
                // If our parent is gone, the container must still be seen to its end.
                let _ = match chunk.map_err(refused)? {
                    LogOutput::StdErr { message } => io::stderr().write_all(&message),
                    other => io::stdout().write_all(other.as_ref()).and_then(|()| io::stdout().flush()),
                };
            }
            match docker.wait_container(id, None).next().await {
                Some(Ok(_) | Err(DockerError::DockerContainerWaitError { .. })) | None => Ok(()),
                Some(Err(error)) => Err(refused(error)),
            }
        };
        let stop = async {
            let signal = stopped().await.to_string();
            let _ = docker.kill_container(id, Some(KillContainerOptions { signal })).await;
            tokio::time::sleep(GRACE).await;
        };
        let usage = Cell::default();
        tokio::select! {
            relayed = relay => relayed?,
            () = stop => return Err(Error::failed("the container was stopped")),
            () = self.sample(&usage) => {}
        }
        let state = docker.inspect_container(id, None).await.map_err(refused)?.state.unwrap_or_default();
        let code =
            state.exit_code.ok_or_else(|| Error::unavailable("the Docker engine gave no exit code"))?;
        Ok(Exited {
            code: u8::try_from(code).unwrap_or(u8::MAX),
            out_of_memory: state.oom_killed == Some(true),
            usage: usage.get(),
        })
    }

    /// Never ends.
    async fn sample(&self, usage: &Cell<Usage>) {
        let mut samples =
            self.engine.docker.stats(&self.id, Some(StatsOptions { stream: true, one_shot: false }));
        while let Some(Ok(sample)) = samples.next().await {
            let memory = sample.memory_stats.and_then(|memory| memory.max_usage.max(memory.usage));
            let cpu_ns = sample.cpu_stats.and_then(|cpu| cpu.cpu_usage?.total_usage).filter(|&ns| ns > 0);
            let Usage { cpu_ms, peak_memory_bytes } = usage.get();
            usage.set(Usage {
                cpu_ms: cpu_ms.max(cpu_ns.map(|ns| ns / 1_000_000)),
                peak_memory_bytes: peak_memory_bytes.max(memory),
            });
        }
        std::future::pending().await
    }
}

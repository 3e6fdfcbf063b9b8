//! The Docker engine, through bollard.
//!
//! Invariant: nothing is pulled, and nothing runs by a tag. A tag is resolved once, and from then on
//! the image goes by its id.

pub mod archive;
mod build;
mod config_digests;
mod container;
pub mod dockerfile;
mod endpoint;
mod error;
mod images;
mod listing;
mod orphans;
mod reference;

use std::time::Duration;

use bollard::{Docker, models::ContainerCreateBody, query_parameters::RemoveContainerOptions};
use rustix::process::Signal;
use tokio::runtime::Runtime;

use self::error::refused;
pub use self::{build::Build, container::Run, error::DockerError, listing::Listing};
use crate::base::{error::Result, os::signals};

/// Marks our containers, for `docker ps --filter label=stagelog`.
const LABEL: &str = "stagelog";

/// The umask of every container. The engine has no setting for it.
pub const UMASK: u32 = 0o022;

/// Stands in for no timeout at all. The stage's own timeout must be the only one.
const FOREVER: Duration = Duration::from_secs(1 << 30);

/// A connection to the Docker engine, whose calls block.
pub struct Engine {
    docker: Docker,
    runtime: Runtime,
    pub version: String,
}

impl Engine {
    /// Finds the engine that the command `docker` would use.
    pub fn connect() -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .map_err(DockerError::NoRuntime)?;
        let unreachable = |cause| DockerError::Unreachable { cause };
        let docker = Docker::connect_with_host(&endpoint::find()?).map_err(unreachable)?;
        let versions = runtime.block_on(docker.version()).map_err(unreachable)?;
        Ok(Self {
            docker: docker.with_timeout(FOREVER),
            runtime,
            version: versions.version.unwrap_or_default(),
        })
    }

    /// Connects a worker process to the engine.
    fn connect_to_work() -> Result<Self> {
        // With a signal that it can catch, the worker outlives a killed parent for just long enough to remove its
        // container.
        signals::watch()?;
        rustix::process::set_parent_process_death_signal(Some(Signal::TERM))
            .map_err(DockerError::NoParentDeathSignal)?;
        let engine = Self::connect()?;
        engine.remove_orphans();
        Ok(engine)
    }

    fn create_container(&self, configuration: ContainerCreateBody) -> Result<Container<'_>> {
        let created =
            self.runtime.block_on(self.docker.create_container(None, configuration)).map_err(refused)?;
        Ok(Container { engine: self, id: created.id })
    }

    /// Kills a container, and removes it with its volumes. It is no error if it has gone already.
    fn remove_container(&self, id: &str) {
        let options = RemoveContainerOptions { force: true, v: true, ..Default::default() };
        let _ = self.runtime.block_on(self.docker.remove_container(id, Some(options)));
    }
}

/// A container, which is killed and removed when this is dropped.
struct Container<'a> {
    engine: &'a Engine,
    id: String,
}

impl Drop for Container<'_> {
    fn drop(&mut self) {
        self.engine.remove_container(&self.id);
    }
}

/// Waits until this process is asked to stop, and returns the signal that asked.
async fn stopped() -> i32 {
    loop {
        if let Some(signal) = signals::stopped_by() {
            return signal;
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

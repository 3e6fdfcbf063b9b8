//! Removes the containers of workers that were killed outright, as Slurm and systemd do in the end.

use std::{collections::HashMap, fs};

use bollard::query_parameters::ListContainersOptions;

use super::{Container, Engine, LABEL};
use crate::{base::os::process, host::environment};

const WORKER: &str = "stagelog.worker";

/// Says whose a container is.
pub fn labels() -> HashMap<String, String> {
    let worker = process::identity(&std::process::id().to_string()).unwrap_or_default();
    [(LABEL.to_owned(), owner()), (WORKER.to_owned(), worker)].into()
}

/// Processes with one owner can see whether each other is alive.
fn owner() -> String {
    let namespace = fs::read_link("/proc/self/ns/pid").unwrap_or_default();
    format!("{} {} {}", environment::host(), namespace.display(), rustix::process::geteuid().as_raw())
}

impl Engine {
    pub(super) fn remove_orphans(&self) {
        let filters = [("label".to_owned(), vec![format!("{LABEL}={}", owner())])].into();
        let ours = self.docker.list_containers(Some(ListContainersOptions {
            all: true,
            filters: Some(filters),
            ..Default::default()
        }));
        for container in self.runtime.block_on(ours).unwrap_or_default() {
            let worker = container.labels.and_then(|mut labels| labels.remove(WORKER)).unwrap_or_default();
            if worker.split_once(' ').is_some_and(|(pid, _)| process::identity(pid).as_ref() != Some(&worker))
            {
                drop(container.id.map(|id| Container { engine: self, id }));
            }
        }
    }
}

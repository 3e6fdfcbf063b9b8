//! Removes the containers of workers that were killed outright, as Slurm and systemd do in the end.

use std::{collections::HashMap, fs};

use bollard::query_parameters::ListContainersOptions;

use super::{Engine, LABEL};
use crate::{base::os::process, host::environment};

/// The label that holds the identity of the worker process that made a container.
const WORKER_LABEL: &str = "stagelog.worker";

/// Returns the labels that mark a container as this process's.
pub fn labels() -> HashMap<String, String> {
    let worker = process::identity(&std::process::id().to_string()).unwrap_or_default();
    HashMap::from([(LABEL.to_owned(), owner()), (WORKER_LABEL.to_owned(), worker)])
}

/// Names this host, process namespace and user. Processes that share those can see whether each other is alive.
fn owner() -> String {
    let namespace = fs::read_link("/proc/self/ns/pid").unwrap_or_default();
    format!("{} {} {}", environment::host(), namespace.display(), rustix::process::geteuid().as_raw())
}

/// Says whether the process with this identity is known to have ended.
fn has_ended(worker: &str) -> bool {
    let Some((pid, _start_time)) = worker.split_once(' ') else { return false };
    process::identity(pid).as_deref() != Some(worker)
}

impl Engine {
    pub(super) fn remove_orphans(&self) {
        let filters = HashMap::from([("label".to_owned(), vec![format!("{LABEL}={}", owner())])]);
        let options = ListContainersOptions { all: true, filters: Some(filters), ..Default::default() };
        let ours = self.runtime.block_on(self.docker.list_containers(Some(options))).unwrap_or_default();
        for container in ours {
            let labels = container.labels.unwrap_or_default();
            if let Some(worker) = labels.get(WORKER_LABEL)
                && has_ended(worker)
                && let Some(id) = container.id
            {
                self.remove_container(&id);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worker_has_ended_only_if_its_id_is_free_or_reused() {
        assert!(!has_ended(&labels()[WORKER_LABEL]));
        assert!(has_ended(&format!("{} another-start", std::process::id())));
        assert!(!has_ended(""));
    }
}

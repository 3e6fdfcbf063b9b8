//! What a batch asks of Slurm.

use std::num::NonZeroUsize;

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Request {
    options: Vec<String>,
    /// The jobs that must succeed first, and those that must only end.
    pub after_success: Vec<u64>,
    pub after_end: Vec<u64>,
}

impl Request {
    /// Asks for resources by options of `sbatch`.
    pub fn with_options(options: Vec<String>) -> Self {
        Self { options, ..Self::default() }
    }

    pub fn array_of(mut self, tasks: usize, at_once: Option<NonZeroUsize>) -> Self {
        let limit = at_once.map(|tasks| format!("%{tasks}")).unwrap_or_default();
        self.options.push(format!("--array=0-{}{limit}", tasks - 1));
        self
    }

    pub fn profiled(mut self, is_profiled: bool) -> Self {
        self.options.extend(is_profiled.then(|| "--profile=task".to_owned()));
        self
    }

    pub(super) fn options(&self) -> Vec<String> {
        let conditions = [("afterok", &self.after_success), ("afterany", &self.after_end)];
        let conditions: Vec<_> = conditions
            .iter()
            .flat_map(|(how, jobs)| jobs.iter().map(move |job| format!("{how}:{job}")))
            .collect();
        let waits = (!conditions.is_empty()).then(|| {
            [format!("--dependency={}", conditions.join(",")), "--kill-on-invalid-dep=yes".to_owned()]
        });
        self.options.iter().cloned().chain(waits.into_iter().flatten()).collect()
    }
}

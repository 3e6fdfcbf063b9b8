//! What a submission asks of Slurm.

use std::num::NonZeroUsize;

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct SlurmRequest {
    options: Vec<String>,
    /// The jobs that must succeed before this one starts.
    pub after_success: Vec<u64>,
    /// The jobs that must end, in any way, before this one starts.
    pub after_end: Vec<u64>,
}

impl SlurmRequest {
    /// Asks for resources by options of `sbatch`.
    pub fn with_options(options: Vec<String>) -> Self {
        Self { options, ..Self::default() }
    }

    /// Makes the job an array of this many tasks, of which at most `at_once` run at a time.
    pub fn array_of(mut self, tasks: usize, at_once: Option<NonZeroUsize>) -> Self {
        let last_task = tasks - 1;
        self.options.push(match at_once {
            Some(limit) => format!("--array=0-{last_task}%{limit}"),
            None => format!("--array=0-{last_task}"),
        });
        self
    }

    /// Asks Slurm to gather a profile of the job, if `is_profiled`.
    pub fn profiled(mut self, is_profiled: bool) -> Self {
        if is_profiled {
            self.options.push("--profile=task".to_owned());
        }
        self
    }

    /// Spells the whole request as options of `sbatch`.
    pub(super) fn options(&self) -> Vec<String> {
        let mut conditions = Vec::new();
        conditions.extend(self.after_success.iter().map(|job| format!("afterok:{job}")));
        conditions.extend(self.after_end.iter().map(|job| format!("afterany:{job}")));

        let mut options = self.options.clone();
        if !conditions.is_empty() {
            options.push(format!("--dependency={}", conditions.join(",")));
            // Without this, a job whose dependency has failed would wait for ever.
            options.push("--kill-on-invalid-dep=yes".to_owned());
        }
        options
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_array_counts_from_zero() {
        assert_eq!(SlurmRequest::default().array_of(3, None).options(), ["--array=0-2"]);
        assert_eq!(SlurmRequest::default().array_of(3, NonZeroUsize::new(2)).options(), ["--array=0-2%2"]);
    }

    #[test]
    fn a_job_with_dependencies_dies_if_they_fail() {
        let request =
            SlurmRequest { after_success: vec![1, 2], after_end: vec![3], ..SlurmRequest::default() };
        assert_eq!(
            request.options(),
            ["--dependency=afterok:1,afterok:2,afterany:3", "--kill-on-invalid-dep=yes"]
        );
    }
}

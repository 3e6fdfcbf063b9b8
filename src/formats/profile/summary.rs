//! Sums up a profile for the run of a stage that it is of: the totals of each step, and curves to plot.

use std::collections::BTreeMap;

use ledger_schema::{
    ObjectRef, ObjectType, RunId, StageName,
    body::{ProfileAttached, SlurmJob, StepTotals},
};

use super::{ELAPSED, JobProfile, JobSteps, ProfileError, TASKS, flaws::is_junk, query::LocatedTable};
use crate::base::error::Result;

/// A run of a stage under Slurm, to which a profile can be attached.
pub struct Subject {
    pub stage: StageName,
    pub run: RunId,
    pub job: u64,
    /// The step of the job, if the stage ran under `srun`.
    pub step: Option<String>,
}

impl Subject {
    /// Finds the latest of a stage's `runs`, which come oldest first. With a `job`, it finds the latest in that
    /// job. The run may be one that failed.
    pub fn find(
        stage: &StageName,
        job: Option<u64>,
        mut runs: Vec<(RunId, Option<SlurmJob>)>,
    ) -> Result<Self> {
        let Some(job) = job else {
            // An older run must not stand in for the latest, since the user would take its profile for that one's.
            let latest = runs.pop().and_then(|(run, slurm)| Self::under_slurm(stage, run, slurm));
            return latest.ok_or_else(|| ProfileError::NotUnderSlurm { stage: stage.clone() }.into());
        };
        for (run, slurm) in runs.into_iter().rev() {
            if let Some(subject) = Self::under_slurm(stage, run, slurm)
                && subject.job == job
            {
                return Ok(subject);
            }
        }
        Err(ProfileError::NoRunInJob { stage: stage.clone(), job }.into())
    }

    /// Returns `None` if the run was not in a job of Slurm's.
    fn under_slurm(stage: &StageName, run: RunId, slurm: Option<SlurmJob>) -> Option<Self> {
        let slurm = slurm?;
        let job = slurm.job_id.parse().ok()?;
        Some(Self { stage: stage.clone(), run, job, step: slurm.step_id })
    }

    /// Builds the event that attaches some steps of a profile to this run. `merged` is the profile's file.
    pub fn attach(&self, profile: &JobProfile, merged: &[u8], steps: &JobSteps) -> Result<ProfileAttached> {
        profile.check_has(steps)?;
        let wanted = profile.steps.keys().filter(|step| steps.covers(step));
        let attached = ProfileAttached::builder()
            .stage(self.stage.clone())
            .run(self.run)
            .job(self.job)
            .merged(ObjectRef::of(ObjectType::File, merged))
            .steps(wanted.map(|step| profile.step_totals(step)).collect());
        Ok(attached.build())
    }
}

impl JobProfile {
    /// Returns a name and a curve for each node of each wanted step. A point is a time in seconds, and the sum of
    /// `item` over the node's tasks at that time. An item that is always zero, or has junk, gives no curves.
    pub fn curves(
        &self,
        item: &str,
        is_wanted_step: impl Fn(&str) -> bool,
    ) -> Vec<(String, Vec<(f64, f64)>)> {
        let mut sums_by_node = BTreeMap::<String, BTreeMap<u64, f64>>::new();
        for task in self.tables(TASKS, is_wanted_step) {
            if task.table.values(item).any(|value| is_junk(item, value)) {
                return Vec::new();
            }
            let sums = sums_by_node.entry(format!("{}, step {}", task.node, task.step)).or_default();
            for (second, value) in values_by_second(&task, item) {
                *sums.entry(second).or_default() += value;
            }
        }
        let is_always_zero = sums_by_node.values().flat_map(BTreeMap::values).all(|&sum| sum == 0.0);
        if is_always_zero {
            return Vec::new();
        }

        let mut curves = Vec::new();
        for (name, sums) in sums_by_node {
            let points = sums.into_iter().map(|(second, sum)| (second as f64, sum)).collect();
            curves.push((name, points));
        }
        curves
    }

    fn step_totals(&self, step: &str) -> StepTotals {
        let tasks = self.tables(TASKS, |other| other == step);
        StepTotals::builder()
            .step(step)
            .nodes(self.steps[step].len() as u64)
            .tasks(tasks.len() as u64)
            .elapsed_seconds(largest(&tasks, ELAPSED))
            .cpu_seconds(sum(&tasks, "CPUTime"))
            .peak_rss_kib(largest(&tasks, "RSS"))
            .read_mib(sum(&tasks, "ReadMB"))
            .written_mib(sum(&tasks, "WriteMB"))
            .build()
    }
}

/// Returns an item's value at each second that has a sample. Of two samples in one second, the later counts.
fn values_by_second(task: &LocatedTable<'_>, item: &str) -> BTreeMap<u64, f64> {
    let mut values = BTreeMap::new();
    for (elapsed, value) in task.table.values(ELAPSED).zip(task.table.values(item)) {
        values.insert(elapsed.to_f64() as u64, value.to_f64());
    }
    values
}

/// Returns the values of a column in all the tasks. An event is JSON, so those that are not finite are left out.
fn finite_values(tasks: &[LocatedTable<'_>], column: &str) -> impl Iterator<Item = f64> {
    let values = tasks.iter().flat_map(move |task| task.table.values(column));
    values.map(|value| value.to_f64()).filter(|value| value.is_finite())
}

fn largest(tasks: &[LocatedTable<'_>], column: &str) -> f64 {
    finite_values(tasks, column).fold(0.0, f64::max)
}

fn sum(tasks: &[LocatedTable<'_>], column: &str) -> f64 {
    let mut sum = 0.0;
    for value in finite_values(tasks, column) {
        // The sum must stay finite too.
        sum = f64::clamp(sum + value, f64::MIN, f64::MAX);
    }
    sum
}

#[cfg(test)]
mod tests {
    use crate::formats::profile::testing::two_nodes;

    #[test]
    fn a_steps_totals_cover_all_its_tasks() {
        let totals = two_nodes().step_totals("0");
        assert_eq!(totals.tasks, 2);
        assert_eq!(totals.elapsed_seconds, 10.0);
        assert_eq!(totals.peak_rss_kib, 4.0);
        assert_eq!(totals.cpu_seconds, 0.0);
    }

    #[test]
    fn each_node_has_a_curve_of_an_item_that_was_sampled() {
        let curves = two_nodes().curves("RSS", |_| true);
        assert_eq!(curves.len(), 2);
        assert_eq!(curves[0], ("a, step 0".to_owned(), vec![(0.0, 1.0), (10.0, 4.0)]));
        assert!(two_nodes().curves("ReadMB", |_| true).is_empty());
    }
}

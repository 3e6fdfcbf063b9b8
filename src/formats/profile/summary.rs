//! Ties a profile to the run of a stage that it is of.

use std::collections::BTreeMap;

use ledger_schema::{
    ObjectRef, ObjectType, RunId, StageName,
    body::{ProfileAttached, SlurmJob, StepTotals},
};

use super::{ELAPSED, JobSteps, Profile, TASKS, number::Number};
use crate::base::error::{Error, Result};

/// A run of a stage, under Slurm.
pub struct Subject {
    pub stage: StageName,
    pub run: RunId,
    pub job: u64,
    /// If it ran under `srun`.
    pub step: Option<String>,
}

impl Subject {
    /// The stage's latest run, in `job` if that is given. It may have failed.
    pub fn find(stage: &StageName, job: Option<u64>, runs: Vec<(RunId, Option<SlurmJob>)>) -> Result<Self> {
        let mut subjects = runs
            .into_iter()
            .rev()
            .take(if job.is_some() { usize::MAX } else { 1 })
            .filter_map(|(run, slurm)| {
                let slurm = slurm?;
                Some(Self { stage: stage.clone(), run, job: slurm.job_id.parse().ok()?, step: slurm.step_id })
            });
        subjects.find(|subject| job.is_none_or(|job| job == subject.job)).ok_or_else(|| {
            let message = match job {
                Some(job) => format!("the stage {stage} has no run in Slurm job {job}"),
                None => format!("the latest run of {stage} was not under Slurm"),
            };
            Error::bad_input(message).old_hint(format!(
                "`stagelog show {stage}` gives its job; in a new job, `stagelog run --force` runs it again"
            ))
        })
    }

    /// `merged` is the profile's file.
    pub fn attach(&self, profile: &Profile, merged: &[u8], steps: &JobSteps) -> Result<ProfileAttached> {
        profile.check_has(steps)?;
        let attached = ProfileAttached::builder()
            .stage(self.stage.clone())
            .run(self.run)
            .job(self.job)
            .merged(ObjectRef::of(ObjectType::File, merged))
            .steps(
                profile
                    .0
                    .keys()
                    .filter(|step| steps.covers(step))
                    .map(|step| profile.step_totals(step))
                    .collect(),
            );
        Ok(attached.build())
    }
}

impl Profile {
    /// For each node of each wanted step: seconds, and the sum of an item over the node's tasks. One that is
    /// always zero, or has junk, gives none.
    pub fn curves(&self, item: &str, is_wanted: impl Fn(&str) -> bool) -> Vec<(String, Vec<(f64, f64)>)> {
        let mut nodes = BTreeMap::<_, BTreeMap<u64, f64>>::new();
        for task in self.tables(TASKS).filter(|task| is_wanted(task.step)) {
            if task.table.values(item).any(|value| super::query::is_junk(item, value)) {
                return Vec::new();
            }
            let sums = nodes.entry(format!("{}, step {}", task.node, task.step)).or_default();
            // Of two samples in one second, the later counts.
            let seconds = task.table.values(ELAPSED).map(|elapsed| elapsed.to_f64() as u64);
            let samples: BTreeMap<_, _> = seconds.zip(task.table.values(item).map(Number::to_f64)).collect();
            samples.into_iter().for_each(|(second, value)| *sums.entry(second).or_default() += value);
        }
        let is_flat = nodes.values().flat_map(BTreeMap::values).all(|&value| value == 0.0);
        let curve = |(name, sums): (_, BTreeMap<_, _>)| {
            (name, sums.into_iter().map(|(second, sum)| (second as f64, sum)).collect())
        };
        nodes.into_iter().filter(|_| !is_flat).map(curve).collect()
    }

    fn step_totals(&self, step: &str) -> StepTotals {
        let tasks: Vec<_> = self.tables(TASKS).filter(|located| located.step == step).collect();
        let values = |column| {
            tasks
                .iter()
                .flat_map(move |task| task.table.values(column))
                .map(Number::to_f64)
                .filter(|value| value.is_finite())
        };
        let sum =
            |column| values(column).fold(0.0, |sum: f64, value| (sum + value).clamp(f64::MIN, f64::MAX));
        StepTotals::builder()
            .step(step)
            .nodes(self.0[step].len() as u64)
            .tasks(tasks.len() as u64)
            .elapsed_seconds(values(ELAPSED).fold(0.0, f64::max))
            .cpu_seconds(sum("CPUTime"))
            .peak_rss_kib(values("RSS").fold(0.0, f64::max))
            .read_mib(sum("ReadMB"))
            .written_mib(sum("WriteMB"))
            .build()
    }
}

//! Finds what a reader of a profile should know before trusting it: nodes with no samples, and junk in the
//! columns for GPUs.

use super::{JobProfile, JobSteps, NodeProfile, TASKS, number::ProfileNumber};
use crate::base::{
    notice,
    text::{count, some_of},
};

/// A column about GPUs, and the largest value that real ones could give it.
struct GpuColumn {
    name: &'static str,
    most: f64,
}

const GPU_COLUMNS: [GpuColumn; 2] = [
    // This is 16 TiB.
    GpuColumn { name: "GPUMemMB", most: (1 << 24) as f64 },
    // This is 64 cards at full load.
    GpuColumn { name: "GPUUtilization", most: 6400.0 },
];

/// Whether `column` is about GPUs, and no GPU could give it this value.
pub(super) fn is_junk(column: &str, value: ProfileNumber) -> bool {
    let Some(gpu_column) = GPU_COLUMNS.iter().find(|known| known.name == column) else { return false };
    let value = value.to_f64();
    let is_plausible = value == 0.0 || (1e-6..=gpu_column.most).contains(&value);
    !is_plausible
}

impl JobProfile {
    /// Warns the user of each flaw in these steps.
    pub fn warn_of_flaws(&self, steps: &JobSteps) {
        let unsampled = self.unsampled_nodes(steps);
        if !unsampled.is_empty() {
            notice::warn(format_args!(
                "there are no samples of {}: it ended too soon, or had not ended",
                some_of(&unsampled, 4)
            ));
        }
        for GpuColumn { name, .. } in GPU_COLUMNS {
            let junk = self.count_junk(name, steps);
            if junk > 0 {
                notice::warn(format_args!(
                    "{name} has {} that no GPU gives: Slurm leaves junk there unless it accounts for GPUs",
                    count(junk, "value")
                ));
            }
        }
    }

    fn unsampled_nodes(&self, steps: &JobSteps) -> Vec<String> {
        let mut unsampled = Vec::new();
        for (step, nodes) in &self.steps {
            for (name, node) in nodes {
                if steps.covers(step) && !node.has_samples() {
                    unsampled.push(format!("step {step} on {name}"));
                }
            }
        }
        unsampled
    }

    fn count_junk(&self, column: &str, steps: &JobSteps) -> usize {
        let mut junk = 0;
        for task in self.tables(TASKS, |step| steps.covers(step)) {
            junk += task.table.values(column).filter(|&value| is_junk(column, value)).count();
        }
        junk
    }
}

impl NodeProfile {
    fn has_samples(&self) -> bool {
        let mut tables = self.series.values().flat_map(|tables| tables.values());
        tables.any(|table| table.rows() > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::profile::testing::{node, two_nodes};

    #[test]
    fn only_a_column_about_gpus_has_junk() {
        for (value, is_impossible) in
            [(0.0, false), (250.0, false), (1e9, true), (1e-300, true), (f64::NAN, true)]
        {
            assert_eq!(is_junk("GPUUtilization", ProfileNumber::Float(value)), is_impossible, "{value}");
            assert!(!is_junk("CPUUtilization", ProfileNumber::Float(value)));
        }
    }

    #[test]
    fn a_node_with_no_samples_is_named_if_its_step_is_wanted() {
        let mut profile = two_nodes();
        profile.insert("1".into(), "a".into(), node(&[]));
        assert_eq!(profile.unsampled_nodes(&JobSteps::default()), ["step 1 on a"]);
        assert!(profile.unsampled_nodes(&"42.0".parse().unwrap()).is_empty());
    }
}

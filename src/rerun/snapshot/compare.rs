//! Decides whether a project is as its snapshot says.

use serde_json::Value;
use stagelog_replay::{
    history::Success,
    snapshot::{self, Difference},
};

use super::{OutdatedStage, SnapshotError, UncheckedOutput};
use crate::base::error::Result;

/// A projection, as a snapshot has it.
pub struct StoredProjection {
    pub name: String,
    pub version: u32,
    pub value: Value,
}

impl StoredProjection {
    /// Returns the places in which the same projection of `runs` differs from this one.
    pub fn differences(&self, runs: &[Success]) -> Result<Vec<Difference>> {
        match snapshot::project(&self.name, self.version, runs) {
            Some(present) => Ok(snapshot::diff(&self.value, &present)),
            None => {
                Err(SnapshotError::UnknownProjection { name: self.name.clone(), version: self.version }
                    .into())
            }
        }
    }
}

/// How one file of a snapshot differs from the ledger.
pub struct ProjectionComparison {
    pub file_name: String,
    pub differences: Vec<Difference>,
}

/// How a project differs from its snapshot.
pub struct SnapshotComparison<'a> {
    pub projections: Vec<ProjectionComparison>,
    pub outdated: &'a [OutdatedStage],
    pub unchecked: Vec<UncheckedOutput>,
    /// What a pass rests on that is no rounding, and which contracts leave nothing to compare.
    pub warnings: Vec<String>,
}

impl<'a> SnapshotComparison<'a> {
    /// Compares each projection in turn. `on_projection` is given each result at once, so that a report can keep
    /// it even if a later projection is refused.
    pub(super) fn of(
        stored: &[StoredProjection],
        runs: &[Success],
        outdated: &'a [OutdatedStage],
        mut on_projection: impl FnMut(&ProjectionComparison),
    ) -> Result<Self> {
        let mut projections = Vec::new();
        for projection in stored {
            let comparison = ProjectionComparison {
                file_name: format!("{}.json", projection.name),
                differences: projection.differences(runs)?,
            };
            on_projection(&comparison);
            projections.push(comparison);
        }
        Ok(Self { projections, outdated, unchecked: Vec::new(), warnings: Vec::new() })
    }

    /// Returns why the check fails, or `None` if it passes.
    pub fn failure(&self) -> Option<SnapshotError> {
        // The ledger may match the snapshot only because a stage has not been run again.
        if !self.outdated.is_empty() {
            return Some(SnapshotError::Stale);
        }
        match self.projections.iter().map(|projection| projection.differences.len()).sum() {
            0 => None,
            places => Some(SnapshotError::Differs { places }),
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::{
        pipeline::StageStanding,
        rerun::{
            fixtures::{file, success},
            snapshot::SnapshotSubject,
        },
    };

    pub fn projections_of(runs: &[Success]) -> Vec<StoredProjection> {
        let project = |&(name, version): &(&str, u32)| StoredProjection {
            name: name.to_owned(),
            version,
            value: snapshot::project(name, version, runs).unwrap(),
        };
        snapshot::PROJECTIONS.iter().map(project).collect()
    }

    fn subject(output: &str) -> SnapshotSubject {
        SnapshotSubject { runs: vec![success("train", 1, &[], &[file("out", output)])], outdated: Vec::new() }
    }

    fn failure(subject_now: &SnapshotSubject) -> Option<SnapshotError> {
        let stored = projections_of(&subject("1").runs);
        SnapshotComparison::of(&stored, &subject_now.runs, &subject_now.outdated, |_| {}).unwrap().failure()
    }

    #[test]
    fn only_equal_projections_pass() {
        assert!(failure(&subject("1")).is_none());
        assert!(matches!(failure(&subject("2")), Some(SnapshotError::Differs { places: 1.. })));
    }

    #[test]
    fn a_stage_that_is_not_up_to_date_fails_equal_projections() {
        let mut subject = subject("1");
        subject
            .outdated
            .push(OutdatedStage { name: "train".parse().unwrap(), standing: StageStanding::Running });
        assert!(matches!(failure(&subject), Some(SnapshotError::Stale)));
    }

    #[test]
    fn a_projection_from_a_later_release_is_refused() {
        let later = StoredProjection { name: "stages".into(), version: u32::MAX, value: Value::Null };
        let error = later.differences(&[]).unwrap_err();
        assert!(matches!(error.fact(), Some(SnapshotError::UnknownProjection { .. })));
    }
}

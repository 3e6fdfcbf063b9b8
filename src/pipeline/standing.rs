//! How a stage stands against its last run.

use ledger_schema::StageName;
use stagelog_replay::freshness::Reason;

use super::{Pipeline, PipelineStep};
use crate::base::text;

/// How a stage stands against its last run.
pub enum StageStanding {
    UpToDate,
    Running,
    Stale(Vec<Reason>),
    /// Nothing is wrong with the stage yet, but these stages, which it needs, will run.
    Waiting(Vec<StageName>),
    /// The stage will not run, although it would for these reasons.
    Frozen(Vec<Reason>),
}

impl StageStanding {
    /// Returns the word for this standing in reports.
    pub fn word(&self) -> &'static str {
        match self {
            Self::UpToDate => "up-to-date",
            Self::Running => "running",
            Self::Stale(_) => "stale",
            Self::Waiting(_) => "waiting",
            Self::Frozen(_) => "frozen",
        }
    }

    /// Says in words why the stage would run, or may.
    pub fn reasons(&self) -> Vec<String> {
        match self {
            Self::UpToDate | Self::Running => Vec::new(),
            Self::Stale(reasons) | Self::Frozen(reasons) => reasons.iter().map(Reason::to_string).collect(),
            Self::Waiting(needs) => {
                vec![format!("it reruns if its inputs change when {} reruns", text::some_of(needs, 5))]
            }
        }
    }

    /// Whether the stage's last run is of its present spec and files.
    pub fn is_up_to_date(&self) -> bool {
        match self {
            Self::UpToDate => true,
            Self::Frozen(reasons) => reasons.is_empty(),
            Self::Running | Self::Stale(_) | Self::Waiting(_) => false,
        }
    }

    pub(super) fn keeps_its_outputs(&self) -> bool {
        matches!(self, Self::UpToDate | Self::Frozen(_))
    }
}

/// Returns the standings of stages that have no ledger yet.
pub(super) fn never_ran(pipelines: &[Pipeline]) -> Vec<(StageName, StageStanding)> {
    let mut standings = Vec::new();
    for pipeline in pipelines {
        for PipelineStep { job, .. } in &pipeline.steps {
            let reasons = vec![Reason::NeverRan];
            let is_held = pipeline.is_held(job, None);
            let standing =
                if is_held { StageStanding::Frozen(reasons) } else { StageStanding::Stale(reasons) };
            standings.push((job.name.clone(), standing));
        }
    }
    standings
}

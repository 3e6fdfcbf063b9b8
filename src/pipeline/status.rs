//! Says which stages would run, and why, without running any.

use ledger_schema::{StageName, body::Spec};
use stagelog_replay::{
    freshness::{self, Reason},
    history::{Stage, State},
};

use super::Pipeline;
use crate::{error::Result, executor::Workspace, ledger::Ledger, terminal};

pub enum Standing {
    UpToDate,
    Running,
    Stale(Vec<Reason>),
    /// Nothing is wrong with it yet, but these stages, which it needs, will run.
    Waiting(Vec<StageName>),
}

impl Standing {
    pub fn word(&self) -> &'static str {
        match self {
            Self::UpToDate => "up-to-date",
            Self::Running => "running",
            Self::Stale(_) => "stale",
            Self::Waiting(_) => "waiting",
        }
    }

    pub fn reasons(&self) -> Vec<String> {
        match self {
            Self::UpToDate | Self::Running => Vec::new(),
            Self::Stale(reasons) => reasons.iter().map(Reason::to_string).collect(),
            Self::Waiting(needs) => {
                vec![format!("it reruns if its inputs change when {} reruns", terminal::some_of(needs, 5))]
            }
        }
    }

    pub fn is_up_to_date(&self) -> bool {
        matches!(self, Self::UpToDate)
    }
}

/// Checks a stage's spec, inputs and outputs against its last run, rehashing every file.
pub(super) fn reasons(
    spec: &Spec,
    stage: Option<&Stage>,
    workspace: &Workspace,
    ledger: &Ledger,
) -> Result<Vec<Reason>> {
    freshness::reasons(spec, stage, |recorded| workspace.changes(spec, recorded, ledger.objects()))
}

/// The standing of each stage of `pipelines`, and then of the others in `history`.
pub fn survey(
    pipelines: &[Pipeline],
    history: &[Stage],
    workspace: &Workspace,
    ledger: &Ledger,
) -> Result<Vec<(StageName, Standing)>> {
    let standing = |spec: Option<&Spec>, stage: Option<&Stage>| -> Result<Standing> {
        if stage
            .is_some_and(|stage| stage.attempt.state == State::Started && ledger.is_alive(stage.attempt.run))
        {
            return Ok(Standing::Running);
        }
        let reasons = match spec {
            Some(spec) => reasons(spec, stage, workspace, ledger)?,
            None => Vec::from_iter(freshness::unfinished(stage)),
        };
        Ok(if reasons.is_empty() { Standing::UpToDate } else { Standing::Stale(reasons) })
    };
    let mut standings: Vec<(StageName, Standing)> = Vec::new();
    for pipeline in pipelines {
        let first = standings.len();
        for step in &pipeline.steps {
            let own =
                standing(Some(&step.job.spec), history.iter().find(|stage| stage.name == step.job.name))?;
            let needs = step.needs.iter().map(|&need| &standings[first + need]);
            let pending: Vec<_> =
                needs.filter(|(_, need)| !need.is_up_to_date()).map(|(name, _)| name.clone()).collect();
            let standing =
                if own.is_up_to_date() && !pending.is_empty() { Standing::Waiting(pending) } else { own };
            standings.push((step.job.name.clone(), standing));
        }
    }
    // Of two files with one stage, the first counts.
    let mut listed = std::collections::BTreeSet::new();
    standings.retain(|(name, _)| listed.insert(name.clone()));
    for stage in history.iter().filter(|stage| !stage.retired) {
        let is_covered = |pipeline: &Pipeline| {
            stage.pipeline.as_ref() == Some(&pipeline.path)
                || pipeline.names().any(|name| *name == stage.name)
        };
        if !pipelines.iter().any(is_covered) {
            standings.push((
                stage.name.clone(),
                standing(stage.success.as_ref().map(|success| success.spec()), Some(stage))?,
            ));
        }
    }
    Ok(standings)
}

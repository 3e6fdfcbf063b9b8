//! Says which stages would run, and why, without running any.

use std::collections::{BTreeMap, BTreeSet};

use ledger_schema::{StageName, body::Spec};
use stagelog_replay::{
    compare::ADDED,
    freshness::{self, Reason},
    history::{Stage, State, Success},
};

use super::Pipeline;
use crate::{
    base::{error::Result, text},
    stage,
    stage::{Job, RunOptions, Workspace},
    store::ledger::Ledger,
};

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
                vec![format!("it reruns if its inputs change when {} reruns", text::some_of(needs, 5))]
            }
        }
    }

    pub fn is_up_to_date(&self) -> bool {
        matches!(self, Self::UpToDate)
    }
}

/// Holds stages against their last runs.
pub struct Inspector<'a> {
    pub workspace: &'a Workspace,
    pub ledger: &'a Ledger,
    pub run_options: &'a RunOptions,
}

impl Inspector<'_> {
    /// What cannot even be checked is left for the run to fail on, so that the failure is recorded.
    pub(super) fn is_fresh(&self, job: &Job, stage: Option<&Stage>) -> bool {
        !self.run_options.forced.contains(&job.name)
            && self.reasons(job, stage).is_ok_and(|reasons| reasons.is_empty())
    }

    /// All reasons to run a job. Every file is rehashed.
    fn reasons(&self, job: &Job, stage: Option<&Stage>) -> Result<Vec<Reason>> {
        let reasons = self.changes(&job.spec, stage)?;
        let Some(last) = stage.and_then(|stage| stage.success.as_ref()).filter(|_| reasons.is_empty()) else {
            return Ok(reasons);
        };
        let own = match job.declaration().recheck {
            Some(hook) => hook.recheck(last, self.workspace, self.run_options),
            None => Ok(Vec::new()),
        };
        let own = own.unwrap_or_else(|error| vec![format!("it cannot be checked: {error}")]);
        Ok(self
            .new_image(last)?
            .into_iter()
            .chain(self.new_matches(job, last))
            .chain(own)
            .map(Reason::Other)
            .collect())
    }

    fn changes(&self, spec: &Spec, stage: Option<&Stage>) -> Result<Vec<Reason>> {
        let reasons = freshness::reasons(spec, stage, |recorded| {
            self.workspace.changes(spec, recorded, self.ledger.objects())
        })?;
        let may_run =
            self.ledger.is_indirect() && stage.is_some_and(|stage| stage.attempt.state == State::Started);
        let word = |reason| match reason {
            Reason::Interrupted if may_run => {
                Reason::Other("it is running on another host, or was interrupted".to_owned())
            }
            reason => reason,
        };
        Ok(reasons.into_iter().map(word).collect())
    }

    fn new_matches(&self, job: &Job, last: &Success) -> Vec<String> {
        let known: BTreeSet<_> = last.started.inputs.iter().map(|input| &input.path).collect();
        match job.find_inputs(self.workspace, false) {
            Ok(paths) => paths
                .iter()
                .filter(|path| !known.contains(path))
                .map(|path| format!("input {path} {ADDED}"))
                .collect(),
            Err(error) => vec![error.message],
        }
    }

    fn new_image(&self, last: &Success) -> Result<Option<String>> {
        let Some((name, then)) = last.spec().image.as_ref().zip(last.started.image.as_ref()) else {
            return Ok(None);
        };
        let now = stage::pinned_image(name, self.ledger)?.filter(|now| now.id != then.id);
        Ok(now.map(|now| format!("its image changed from {:.12} to {:.12}", then.id.0, now.id.0)))
    }

    /// With no job, the stage is one that `record` ran, or one whose pipeline file is gone.
    fn standing(&self, job: Option<&Job>, stage: Option<&Stage>) -> Result<Standing> {
        if stage.is_some_and(|stage| {
            stage.attempt.state == State::Started && self.ledger.is_alive(stage.attempt.run)
        }) {
            return Ok(Standing::Running);
        }
        let reasons = match (job, stage.and_then(|stage| stage.success.as_ref())) {
            (Some(job), _) => self.reasons(job, stage)?,
            (None, Some(last)) => self.changes(last.spec(), stage)?,
            (None, None) => Vec::from_iter(freshness::unfinished(stage)),
        };
        Ok(if reasons.is_empty() { Standing::UpToDate } else { Standing::Stale(reasons) })
    }

    /// The standing of each stage of `pipelines`, and then of the others in `history`.
    pub fn survey(&self, pipelines: &[Pipeline], history: &[Stage]) -> Result<Vec<(StageName, Standing)>> {
        let mut standings: Vec<(StageName, Standing)> = Vec::new();
        let by_name: BTreeMap<_, _> = history.iter().map(|stage| (&stage.name, stage)).collect();
        for pipeline in pipelines {
            let first = standings.len();
            for step in &pipeline.steps {
                let own = self.standing(Some(&step.job), by_name.get(&step.job.name).copied())?;
                let needs = step.needs.iter().map(|&need| &standings[first + need]);
                let pending: Vec<_> =
                    needs.filter(|(_, need)| !need.is_up_to_date()).map(|(name, _)| name.clone()).collect();
                let standing =
                    if own.is_up_to_date() && !pending.is_empty() { Standing::Waiting(pending) } else { own };
                standings.push((step.job.name.clone(), standing));
            }
        }
        // Of two files with one stage, the first counts.
        let mut listed = BTreeSet::new();
        standings.retain(|(name, _)| listed.insert(name.clone()));
        for stage in history.iter().filter(|stage| !stage.retired) {
            let is_its = |pipeline: &Pipeline| stage.pipeline.as_ref() == Some(&pipeline.path);
            if !listed.contains(&stage.name) && !pipelines.iter().any(is_its) {
                standings.push((stage.name.clone(), self.standing(None, Some(stage))?));
            }
        }
        Ok(standings)
    }
}

//! What a kind of stage is given to judge its own rerun by, and what it answers.

use ledger_schema::{
    Body,
    body::{OutputVerdict, Verdict},
};
use stagelog_replay::{history::Success, plan};

use super::Job;
use crate::{
    base::error::Result,
    stage::RunOptions,
    store::objects::{Objects, Scan},
};

/// A rerun that succeeded, beside the run that it repeats.
pub struct Rerun<'a> {
    pub recorded: &'a Success,
    /// Holds what the recorded run stored.
    pub objects: &'a Objects,
    /// Holds what the rerun stored.
    pub evidence: &'a Objects,
    pub reports: &'a [Body],
    pub scans: &'a [Scan],
    pub run_options: &'a RunOptions,
    /// By their bytes or their content.
    pub outputs: Vec<OutputVerdict>,
    /// It read what other reruns wrote, so its reports may rightly differ.
    pub is_fed: bool,
}

pub struct Judgement {
    pub verdict: Verdict,
    pub outputs: Vec<OutputVerdict>,
    pub reason: Option<String>,
    /// What may explain the verdict, or cure it.
    pub clues: Vec<String>,
}

impl Judgement {
    pub fn of(verdict: Verdict) -> Self {
        Self { verdict, outputs: Vec::new(), reason: None, clues: Vec::new() }
    }

    pub fn diverged(reason: impl ToString) -> Self {
        Self { reason: Some(reason.to_string()), ..Self::of(Verdict::Diverged) }
    }
}

impl Rerun<'_> {
    /// Projections are made of what a stage reports, so that must repeat too.
    pub fn misreport(&self) -> Option<Judgement> {
        plan::misreport(&self.recorded.reports, self.reports)
            .filter(|_| !self.is_fed)
            .map(Judgement::diverged)
    }

    /// For a stage whose outputs and reports all repeat exactly.
    pub fn exactly(self) -> Judgement {
        // With no outputs, its reports are its result.
        let has_only_reports = self.outputs.is_empty() && !self.reports.is_empty();
        let weakest = if has_only_reports { Verdict::Identical } else { plan::weakest(&self.outputs) };
        let judgement = self.misreport().filter(|_| weakest.passes()).unwrap_or(Judgement::of(weakest));
        Judgement { outputs: self.outputs, ..judgement }
    }
}

impl Job {
    /// Says whether a rerun gave what was recorded: by the kind's own rule if it has one, and otherwise exactly.
    pub fn judge(&self, rerun: Rerun<'_>) -> Result<Judgement> {
        match self.declaration().judge {
            Some(hook) => hook.judge(rerun),
            None => Ok(rerun.exactly()),
        }
    }
}

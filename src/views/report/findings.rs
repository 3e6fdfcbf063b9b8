//! Gathers what the page shows, in one pass over the log.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use ledger_schema::{
    Body, KeyId, StageName, Time,
    body::{ProfileAttached, Verdict},
};
use serde::{Deserialize, Serialize};
use stagelog_replay::{
    Logged,
    benchmarks::{self, Compared},
    history::{self, State},
    lineage::Step,
    protocol::Review,
    reproductions::Reproduction,
};

use super::{
    experiments::Experiments,
    headline::{self, Headline},
};
use crate::{
    audit::policy::{self, Policy, PolicyEvidence, PolicyResult},
    audit::{
        ancestry::{RunArchive, RunCollector},
        target::AuditTarget,
        verify::{Audit, Checks},
    },
    base::{error::Result, text},
    rerun,
    stage::{outside, signed_doubts, values::SignedValues},
    store::{objects::Objects, temporary_list::TemporaryList},
    views::present::{PresentFiles, PresentRun},
    views::tone::Tone,
};

const LONGEST_SUMMARY_CHARS: usize = 160;

/// All that the page shows. Unless the audit has passed, nothing else in it may be believed.
pub struct Findings {
    pub audit: Audit,
    /// Each rule of the auditor's policy, if there is one, and its result.
    pub policy: Vec<PolicyResult>,
    /// The stages that have succeeded and are not retired, each after those that it read from.
    pub(super) stages: Vec<ReportedStage>,
    pub(super) experiments: Experiments,
    /// What a reader should know although the audit passed.
    pub(super) caveats: Vec<String>,
    /// Those of the caveats that say where the project has other files than the page shows.
    pub other_versions: Vec<String>,
    /// The comparisons, ordered by their benchmark's name and then by age.
    pub(super) benchmarks: Vec<Compared>,
    /// The latest profile of each stage.
    pub(super) profiles: BTreeMap<StageName, ProfileAttached>,
    pub(super) events: TemporaryList<EventRow>,
}

pub(super) struct ReportedStage {
    /// The stage's latest success.
    pub step: Step,
    /// The positions of the stages that it read from, all of which are lower than its own.
    pub parents: BTreeSet<usize>,
    /// The replays of that success, the oldest first.
    pub reproductions: Vec<Reproduction>,
}

impl ReportedStage {
    /// Returns the verdict that the page shows, or `None` if nobody has replayed the stage.
    pub fn verdict(&self) -> Option<Verdict> {
        let verdicts: Vec<_> = self.reproductions.iter().map(|one| one.replayed.verdict).collect();
        headline::stage_verdict(&verdicts)
    }

    /// Returns a caveat if a replay that passed has borrowed, and none has passed without.
    fn rests_on_borrowing(&self) -> Option<String> {
        let passes =
            self.reproductions.iter().map(|one| &one.replayed).filter(|replayed| replayed.verdict.passes());
        if passes.clone().any(|replayed| replayed.sealed == Some(true)) {
            return None;
        }
        let borrower = passes.rev().find(|replayed| !replayed.borrowed.is_empty())?;
        let things = outside::describe(&borrower.borrowed);
        Some(format!("the replay of {} borrowed from outside the record: {things}", self.step.run.name))
    }

    /// Shows a replay as `not-replayable` if it was signed as `diverged`, although its own log shows that its host
    /// lacked a package. A stage that no later replay has passed is left as it was signed.
    fn correct_false_divergences(&mut self, objects: &Objects) {
        let Some(last_pass) = self.reproductions.iter().rposition(|one| one.replayed.verdict.passes()) else {
            return;
        };
        for Reproduction { replayed, .. } in &mut self.reproductions[..last_pass] {
            if let Some(package) = rerun::package_that_was_lacking(&self.step.run, replayed, objects) {
                replayed.verdict = Verdict::NotReplayable;
                replayed.reason = Some(format!(
                    "it was signed as diverged, but its log shows that its host lacked the package {package}"
                ));
            }
        }
    }
}

/// One row of the table of events.
#[derive(Serialize, Deserialize)]
pub(super) struct EventRow {
    pub time: Time,
    pub kind: String,
    pub stage: String,
    pub signer: KeyId,
    pub summary: String,
}

impl EventRow {
    fn of(logged: &Logged, summary: &str) -> Self {
        let event = logged.event();
        let remark = if event.asserted { " (asserted)" } else { "" };
        Self {
            time: event.time,
            kind: format!("{}{remark}", event.kind),
            stage: event.stage.as_ref().map(StageName::to_string).unwrap_or_default(),
            signer: event.keyid,
            summary: summary.chars().take(LONGEST_SUMMARY_CHARS).collect(),
        }
    }
}

impl Findings {
    /// Audits a ledger. `summary` sums up an event for the table of events. `present` has the files of the ledger's
    /// project, if that is at hand.
    pub fn gather(
        target: &AuditTarget,
        checks: &Checks,
        policy: Option<&Policy>,
        summary: fn(&Logged) -> String,
        present: Option<&PresentFiles<'_>>,
    ) -> Result<Self> {
        let mut runs = RunCollector::default();
        let mut review = Review::default();
        let mut values = SignedValues::for_audit(checks.objects);
        let mut profiles = BTreeMap::new();
        let mut events = TemporaryList::default();
        let mut evidence = PolicyEvidence::default();
        let mut audit = target.verify(checks, |logged| {
            if policy.is_some() {
                evidence.note(logged)?;
            }
            runs.note(logged)?;
            review.note(logged);
            values.note(logged)?;
            if let Some(Body::ProfileAttached(profile)) = logged.witnessed() {
                profiles.insert(profile.stage.clone(), ProfileAttached::clone(profile));
            }
            events.push(&EventRow::of(logged, &summary(logged)))?;
            Ok(())
        })?;
        values.report(checks.objects.then(|| target.objects()), &mut audit)?;
        audit
            .unchecked
            .push("whether the stages give their outputs today: the verdicts are their signers' word".into());

        let runs = runs.finish(target.objects());
        let mut current = history::stages(runs.history())?;
        current.retain(|stage| !stage.retired);
        let mut experiments = Experiments::among(&runs)?;
        if audit.problems.is_empty() {
            experiments.plot_curves(&runs)?;
        }
        let mut stages = reported_stages(&current, &runs)?;
        for stage in &mut stages {
            stage.correct_false_divergences(target.objects());
        }
        let mut other_versions = Vec::new();
        match present {
            // The paths in a ledger that failed its audit are not followed.
            Some(present) if audit.problems.is_empty() => {
                other_versions
                    .extend(stages.iter().filter_map(|stage| other_version(stage, &stages, &runs, present)));
            }
            Some(_) | None => {
                audit.unchecked.push("whether any project's files are those that are named here".into())
            }
        }
        let mut caveats = caveats(&review, &current);
        caveats.extend(stages.iter().flat_map(|stage| signed_doubts(&stage.step.run)));
        caveats.extend(stages.iter().filter_map(ReportedStage::rests_on_borrowing));
        caveats.extend(other_versions.iter().cloned());
        let policy = match policy {
            Some(policy) => evidence.judge(policy, &audit, target.objects())?,
            None => Vec::new(),
        };
        Ok(Self {
            audit,
            policy,
            stages,
            experiments,
            caveats,
            other_versions,
            benchmarks: benchmarks::all(runs.history())?,
            profiles,
            events,
        })
    }

    /// Returns the verdict of each stage.
    pub(super) fn verdicts(&self) -> Vec<Option<Verdict>> {
        self.stages.iter().map(ReportedStage::verdict).collect()
    }

    pub fn headline(&self) -> Headline {
        if let Some(breach) = policy::breach(&self.policy) {
            Headline { tone: Tone::Bad, text: format!("The ledger is whole, but {breach}") }
        } else if self.audit.problems.is_empty() {
            Headline::of_whole_ledger(&self.verdicts(), !self.caveats.is_empty())
        } else {
            Headline::of_failed_audit()
        }
    }
}

/// Returns the latest success of each of the `current` stages, in the order of the log.
fn reported_stages(current: &[history::Stage], runs: &RunArchive) -> Result<Vec<ReportedStage>> {
    let latest_indices: BTreeSet<_> =
        current.iter().filter_map(|stage| Some(stage.success.as_ref()?.index)).collect();
    let mut search = runs.parent_search()?;
    let mut positions = HashMap::new();
    let mut stages = Vec::new();
    for index in latest_indices {
        let step = runs.step(index)?;
        // A parent that has been rerun since this step has no position yet, and so gets no edge.
        let mut parents = BTreeSet::new();
        for parent in search.of_step(&step.run, step.began)?.writers {
            if let Some(&position) = positions.get(&runs.step(parent)?.run.name) {
                parents.insert(position);
            }
        }
        positions.insert(step.run.name.clone(), stages.len());
        let mut reproductions = runs.replays_of_work(runs.work_of(index)?)?;
        for own in reproductions.iter_mut().filter(|reproduction| reproduction.signer == step.run.signer) {
            // Whatever the event says, its signer is no auditor of their own run.
            if let Some(sample) = own.replayed.steps.as_mut().and_then(|steps| steps.sample.as_mut()) {
                sample.by_auditor = false;
            }
        }
        stages.push(ReportedStage { step, parents, reproductions });
    }
    Ok(stages)
}

/// Says so if the project has other outputs of a stage than those of its latest run, which the page shows.
fn other_version(
    stage: &ReportedStage,
    stages: &[ReportedStage],
    runs: &RunArchive,
    present: &PresentFiles<'_>,
) -> Option<String> {
    let run = &stage.step.run;
    let shown = format!("the page shows the latest run of {}, {:.8}", run.name, run.run);
    match present.run_of_stage(runs, &stage.step) {
        // An output that is not in the project at all misleads nobody.
        Ok(PresentRun::Latest { .. }) => None,
        Ok(PresentRun::Earlier(step)) => {
            let earlier = &step.run;
            Some(format!(
                "{shown}, but the project has the outputs of its earlier run {:.8} (event {})",
                earlier.run, earlier.index
            ))
        }
        Ok(PresentRun::Unrecorded { mut changed }) => {
            // Where a later stage has written to the same path, the page shows that stage's version too.
            let later_stages = stages.iter().filter(|later| later.step.run.index > run.index);
            for output in later_stages.flat_map(|later| &later.step.run.finished.outputs) {
                changed.retain(|path| path != output.path.as_str());
            }
            if changed.is_empty() {
                return None;
            }
            Some(format!("{shown}, but the project has another {}", text::some_of(&changed, 5)))
        }
        Err(error) => Some(format!("{shown}, and the project's files were not checked against it: {error}")),
    }
}

/// Lists what the review flagged, then the stages whose latest run did not succeed, then the loosened contracts.
fn caveats(review: &Review, current: &[history::Stage]) -> Vec<String> {
    let mut caveats: Vec<_> = review.flags.iter().map(|flag| flag.message.clone()).collect();
    for history::Stage { name, attempt, .. } in current {
        match &attempt.state {
            State::Failed(_, message) => caveats.push(format!("the latest run of {name} failed: {message}")),
            State::Started => {
                caveats.push(format!("the latest run of {name} has not ended, or was interrupted"))
            }
            State::Finished => {}
        }
    }
    for stage in current {
        caveats.extend(stage.loosened().iter().map(ToString::to_string));
    }
    caveats
}

//! What the page shows, gathered in one pass over the log.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use ledger_schema::{
    Body, KeyId, StageName, Time,
    body::{ProfileAttached, Verdict},
};
use stagelog_replay::{
    Logged, MemoryStore,
    benchmarks::{self, Compared},
    history::{self, State},
    lineage::{Step, Successes},
    protocol::Review,
    reproductions::Reproduction,
};

use crate::{
    audit::{
        target::AuditTarget,
        verify::{Audit, Checks},
    },
    base::{error::Result, text::count},
    views::tone::Tone,
};

const LONGEST_SUMMARY_CHARS: usize = 160;

pub struct Findings {
    pub audit: Audit,
    pub(super) review: Review,
    /// Each that is not retired and has succeeded, after those that it read from.
    pub(super) stages: Vec<Stage>,
    pub(super) caveats: Vec<String>,
    pub(super) benchmarks: Vec<Compared>,
    /// The latest of each stage.
    pub(super) profiles: BTreeMap<StageName, ProfileAttached>,
    pub(super) events: Vec<Row>,
}

pub(super) struct Stage {
    /// Its latest success.
    pub step: Step,
    /// Positions among the stages.
    pub parents: BTreeSet<usize>,
    /// Of that run, the oldest first.
    pub reproductions: Vec<Reproduction>,
}

pub(super) struct Row {
    pub time: Time,
    pub kind: String,
    pub stage: String,
    pub signer: KeyId,
    pub summary: String,
}

impl Stage {
    /// The weakest of all that were reached. A host that could not rerun it has shown nothing against it.
    pub fn verdict(&self) -> Option<Verdict> {
        let verdicts = self.reproductions.iter().map(|one| one.replayed.verdict);
        verdicts.clone().filter(|&verdict| verdict != Verdict::NotReplayable).max().or(verdicts.max())
    }
}

impl Findings {
    pub fn gather(source: &AuditTarget, checks: &Checks, summary: fn(&Logged) -> String) -> Result<Self> {
        let (mut store, mut successes, mut review) =
            (MemoryStore::default(), Successes::default(), Review::default());
        let (mut events, mut profiles, mut replays) =
            (Vec::new(), BTreeMap::new(), HashMap::<_, Vec<_>>::new());
        let mut audit = source.verify(checks, |logged| {
            let event = logged.event();
            history::fold(&mut store, logged).and_then(|()| successes.note(&store, logged))?;
            review.note(logged);
            if let Some(one) = Reproduction::of(logged).filter(|one| one.replayed.of.ledger == event.ledger) {
                replays.entry((one.stage.clone(), one.replayed.of.index)).or_default().push(one);
            }
            if let Some(Body::ProfileAttached(profile)) = logged.witnessed() {
                profiles.insert(profile.stage.clone(), (**profile).clone());
            }
            events.push(Row {
                time: event.time,
                kind: format!("{}{}", event.kind, if event.asserted { " (asserted)" } else { "" }),
                stage: event.stage.as_ref().map(StageName::to_string).unwrap_or_default(),
                signer: event.keyid,
                summary: summary(logged).chars().take(LONGEST_SUMMARY_CHARS).collect(),
            });
            Ok(())
        })?;
        audit
            .unchecked
            .push("whether the stages give their outputs today: the verdicts are their signers' word".into());

        let mut current = history::stages(&store)?;
        current.retain(|stage| !stage.retired);
        let lineage = successes.link(|tree| source.objects().manifest(tree).ok());
        let latest: BTreeSet<_> =
            current.iter().filter_map(|stage| Some(stage.success.as_ref()?.index)).collect();
        let steps: Vec<_> = lineage.steps().iter().filter(|step| latest.contains(&step.run.index)).collect();
        let positions: HashMap<_, _> = steps.iter().map(|step| &step.run.name).zip(0..).collect();
        let stage = |(at, step): (usize, &&Step)| {
            let parents = lineage
                .parents(step)
                .into_iter()
                .filter_map(|parent| positions.get(&lineage.steps()[parent].run.name));
            Stage {
                step: (*step).clone(),
                parents: parents.copied().filter(|&parent| parent < at).collect(),
                reproductions: replays.remove(&(step.run.name.clone(), step.run.index)).unwrap_or_default(),
            }
        };
        let stages = steps.iter().enumerate().map(stage).collect();

        let unfinished = current.iter().filter_map(|stage| match &stage.attempt.state {
            State::Failed(_, message) => Some(format!("the latest run of {} failed: {message}", stage.name)),
            State::Started => {
                Some(format!("the latest run of {} has not ended, or was interrupted", stage.name))
            }
            State::Finished => None,
        });
        let caveats = unfinished
            .chain(current.iter().flat_map(history::Stage::loosened).map(|change| change.to_string()))
            .collect();
        Ok(Self { audit, review, stages, caveats, benchmarks: benchmarks::all(&store)?, profiles, events })
    }

    /// The overall verdict.
    pub fn headline(&self) -> (Tone, String) {
        let with = |is: &dyn Fn(Option<Verdict>) -> bool| {
            self.stages.iter().filter(|stage| is(stage.verdict())).count()
        };
        let (diverged, open) = (
            with(&|verdict| verdict == Some(Verdict::Diverged)),
            with(&|verdict| !verdict.is_some_and(Verdict::passes)),
        );
        let all = count(self.stages.len(), "stage");
        match with(&|verdict| verdict.is_some_and(|verdict| verdict < Verdict::Observed)) {
            _ if !self.audit.problems.is_empty() => (Tone::Bad, "The ledger failed verification".to_owned()),
            _ if diverged > 0 => {
                (Tone::Bad, format!("The ledger is whole, but {diverged} of {all} diverged"))
            }
            0 => (Tone::Doubtful, "The ledger is whole, but no stage has been reproduced".to_owned()),
            _ if open > 0 => {
                (Tone::Doubtful, format!("The ledger is whole, but {open} of {all} had no replay"))
            }
            _ if !(self.review.flags.is_empty() && self.caveats.is_empty()) => (
                Tone::Doubtful,
                "The ledger is whole and every stage passed its replay, with caveats".to_owned(),
            ),
            _ => (Tone::Good, "The ledger is whole, and every stage passed its replay".to_owned()),
        }
    }
}

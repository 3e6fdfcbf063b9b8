//! The result of replaying a stage: the event to be signed, and what a report says beyond it.

use ledger_schema::{
    Body, LedgerId, StageName, StagePath,
    body::{
        Environment, Evidence, ExactReplay, OutputVerdict, PreflightChecked, Recorded, StageReplayed,
        StepsChecked, Verdict,
    },
};
use serde::{Deserialize, Serialize};
use stagelog_replay::{history::Success, plan};

use super::{PythonUsed, ReplayConclusion, Variation, borrowing::Borrowing, chain::FedOutput};
use crate::{
    base::{
        error::{Error, ErrorKind},
        os::signals,
    },
    host::{environment::Contrast, slurm},
};

/// The result of replaying one stage. A Slurm job answers with it.
#[derive(Serialize, Deserialize)]
pub struct Replayed {
    pub event: StageReplayed,
    /// What was measured of this host, if the stage has requirements.
    pub preflight: Option<PreflightChecked>,
    pub explanation: Explanation,
    /// Whether one of the ledger's own objects was damaged.
    pub found_damage: bool,
    /// Whether the stage was not replayed for want of a GPU, and the user accepts that.
    pub lacks_gpu: bool,
}

/// What a report says beyond the event. None of it is signed.
#[derive(Default, Serialize, Deserialize)]
pub struct Explanation {
    /// The error that kept the stage from being replayed. Its hint is shown as a clue.
    #[serde(skip)]
    pub obstacle: Option<Error>,
    /// What may explain the verdict, or cure it.
    pub clues: Vec<String>,
    /// What the rerun has not tested, although its verdict seems to cover it.
    // A Slurm job of an earlier release answers without this field.
    #[serde(default)]
    pub untested: Vec<String>,
    /// The rerun failed by itself, and not because it was stopped.
    #[serde(default)]
    pub has_crashed: bool,
    /// The last lines that a failed rerun printed.
    pub last_lines: Vec<String>,
    /// How this host differs from the recorded one.
    pub contrasts: Vec<Contrast>,
    /// The Python that the rerun was given.
    #[serde(default)]
    pub python: Option<PythonUsed>,
    /// What the experiments of `--vary` showed.
    pub variation: Option<Variation>,
    /// The experiments were interrupted, or have failed. The verdict stands, but the replay has not done all that it
    /// was asked to.
    #[serde(default)]
    pub has_unfinished_experiments: bool,
    /// What the rerun took from outside the record, if there was a rerun.
    #[serde(default)]
    pub borrowing: Option<Borrowing>,
    /// The Slurm job that replayed the stage.
    pub job: Option<slurm::SlurmJobReport>,
}

impl Replayed {
    /// Returns this result in the form in which a Slurm job sends it to its submitter.
    pub fn relayed(mut self) -> Self {
        if let Some(obstacle) = self.explanation.obstacle.take() {
            self.explanation.clues.extend(obstacle.relayed().hint);
        }
        self
    }

    /// Returns the bodies of the events that go into the ledger.
    fn into_bodies(mut self, run: &Success) -> Vec<Body> {
        // Details and suggested contracts quote the outputs, which for these stages must stay out of the ledger.
        if run.spec().no_store || !run.spec().secrets.is_empty() {
            for output in &mut self.event.outputs {
                output.details.clear();
            }
            for cause in &mut self.event.causes {
                cause.contract = None;
            }
        }
        let mut bodies = Vec::new();
        if let Some(preflight) = self.preflight {
            bodies.push(preflight.into());
        }
        bodies.push(self.event.into());
        bodies
    }
}

/// The runs of a replay, each with its result.
pub struct ReplayedRuns<'a> {
    runs: &'a [Success],
    results: Vec<Replayed>,
}

impl<'a> ReplayedRuns<'a> {
    /// `results` has one result for each of `runs`, in the same order.
    pub(super) fn new(runs: &'a [Success], results: Vec<Replayed>) -> Self {
        Self { runs, results }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&'a Success, &Replayed)> {
        self.runs.iter().zip(&self.results)
    }

    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    /// Adds up the results. [`ReplayConclusion::of`] explains the arguments.
    pub fn conclusion(&self, unchanged: usize, allow_empty: bool) -> ReplayConclusion {
        ReplayConclusion::of(&self.results, unchanged, allow_empty)
    }

    /// Returns the bodies of all events to be signed, each with the stage that it is about.
    pub(super) fn into_events(self) -> Vec<(StageName, Body)> {
        let mut events = Vec::new();
        for (run, result) in self.runs.iter().zip(self.results) {
            // That the user has stopped a replay says nothing of the stage, and must not hide an earlier verdict.
            let has_found_nothing =
                result.event.verdict == Verdict::NotReplayable && result.event.steps.is_none();
            if has_found_nothing && signals::stopped_by().is_some() {
                continue;
            }
            for body in result.into_bodies(run) {
                events.push((run.name.clone(), body));
            }
        }
        events
    }
}

/// What has been found out about one stage, while its replay is under way.
pub(super) struct RerunFindings {
    pub verdict: Verdict,
    pub outputs: Vec<OutputVerdict>,
    /// Why the stage diverged or could not be replayed, where its outputs do not tell.
    pub reason: Option<String>,
    pub environment: Option<Environment>,
    pub evidence: Option<Evidence>,
    /// The inputs that came from earlier reruns of a chain, and not from the record.
    pub fed: Vec<StagePath>,
    /// The outputs that a chain hands to later stages. This is `None` if no rerun succeeded.
    pub chained_outputs: Option<Vec<FedOutput>>,
    /// What was found of the steps, if those were watched.
    pub steps: Option<StepsChecked>,
    /// The devices of the record and of the rerun, if the stage is exact.
    pub exact: Option<ExactReplay>,
    pub explanation: Explanation,
}

impl RerunFindings {
    /// Returns the findings for a stage that no rerun judged, in which every output has `verdict`.
    pub fn unjudged(run: &Success, verdict: Verdict) -> Self {
        let outputs = unjudged_outputs(run, verdict);
        Self {
            verdict: plan::weakest(&outputs),
            outputs,
            reason: None,
            environment: None,
            evidence: None,
            fed: Vec::new(),
            chained_outputs: None,
            steps: None,
            exact: None,
            explanation: Explanation::default(),
        }
    }

    pub fn not_replayable(run: &Success, why: Error) -> Self {
        let mut findings = Self::unjudged(run, Verdict::NotReplayable);
        findings.reason = Some(why.to_string());
        findings.explanation.obstacle = Some(why);
        findings
    }

    pub fn add_reason(&mut self, more: String) {
        self.reason = Some(match &self.reason {
            Some(reason) => format!("{reason}; {more}"),
            None => more,
        });
    }

    pub fn into_replayed(self, ledger: LedgerId, run: &Success) -> Replayed {
        let causes = match &self.explanation.variation {
            Some(variation) => variation.causes.iter().map(|cause| cause.sensitivity.clone()).collect(),
            None => Vec::new(),
        };
        let borrowing = self.explanation.borrowing.as_ref();
        let event = StageReplayed::builder()
            .of(Recorded::builder().ledger(ledger).run(run.run).index(run.index).build())
            .verdict(self.verdict)
            .maybe_reason(self.reason)
            .outputs(self.outputs)
            .maybe_environment(self.environment)
            .maybe_evidence(self.evidence)
            .fed(self.fed)
            .causes(causes)
            .maybe_steps(self.steps)
            .maybe_exact(self.exact)
            .maybe_sealed(borrowing.and_then(Borrowing::is_sealed))
            .borrowed(borrowing.map(|borrowing| borrowing.borrowed.clone()).unwrap_or_default())
            .build();
        // Damage of any sort counts, whichever layer found it.
        let found_damage =
            self.explanation.obstacle.as_ref().is_some_and(|why| why.kind() == ErrorKind::Damaged);
        Replayed { event, preflight: None, explanation: self.explanation, found_damage, lacks_gpu: false }
    }
}

/// Gives every recorded output the same verdict.
pub(super) fn unjudged_outputs(run: &Success, verdict: Verdict) -> Vec<OutputVerdict> {
    run.finished.outputs.iter().map(|output| plan::unjudged(output, verdict)).collect()
}

#[cfg(test)]
mod tests {
    use ledger_schema::body::Sensitivity;

    use super::*;
    use crate::{
        base::error::Relayed,
        rerun::{
            RerunError,
            fixtures::{file, replayed, success},
        },
    };

    fn not_replayed(run: &Success, why: impl Into<Error>) -> Replayed {
        RerunFindings::not_replayable(run, why.into()).into_replayed([1; 16].into(), run)
    }

    #[test]
    fn an_error_makes_the_stage_and_every_output_not_replayable() {
        let result = not_replayed(&success("train", 1, &[], &[file("out", "1")]), RerunError::NoImage);
        assert_eq!(result.event.verdict, Verdict::NotReplayable);
        assert_eq!(result.event.outputs[0].verdict, Verdict::NotReplayable);
        assert_eq!(result.event.reason.unwrap(), "it was recorded without an image");
        assert!(!result.found_damage && !result.lacks_gpu);
    }

    #[test]
    fn damage_is_noted_and_a_stage_without_outputs_does_not_pass() {
        let damage = Relayed { kind: ErrorKind::Damaged, message: "a bit has flipped".into(), hint: None };
        let result = not_replayed(&success("train", 1, &[], &[]), damage);
        assert!(result.found_damage);
        assert_eq!(result.event.verdict, Verdict::NotReplayable);
    }

    #[test]
    fn a_job_sends_the_hint_of_its_obstacle_as_a_clue() {
        let result = not_replayed(&success("train", 1, &[], &[]), RerunError::NoOutputs).relayed();
        assert_eq!(result.explanation.clues, ["declare what it writes"]);
        assert!(result.explanation.obstacle.is_none());
    }

    #[test]
    fn nothing_quotes_the_outputs_of_a_private_stage_in_the_ledger() {
        let signed_contract = |run: &Success| {
            let mut result = replayed(Verdict::Diverged);
            let cause = Sensitivity::builder().cause("clock").evidence("").verdict(Verdict::Diverged);
            result.event.causes.push(cause.contract("volatile = [\"/time\"]").build());
            let Some(Body::StageReplayed(event)) = result.into_bodies(run).pop() else {
                panic!("no verdict")
            };
            event.causes[0].contract.clone()
        };
        let public = success("train", 1, &[], &[]);
        assert!(signed_contract(&public).is_some());
        let mut unstored = public.clone();
        unstored.started.spec.no_store = true;
        assert_eq!(signed_contract(&unstored), None);
        let mut secretive = public;
        secretive.started.spec.secrets.push("TOKEN".into());
        assert_eq!(signed_contract(&secretive), None);
    }
}

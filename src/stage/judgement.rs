//! What a kind of stage is given to judge its own rerun by, and what it answers.

use ledger_schema::{
    Body,
    body::{OutputVerdict, StepsRecorded, Verdict},
};
use stagelog_replay::{history::Success, plan};

use super::{Job, RunOptions};
use crate::{
    base::error::Result,
    store::objects::{Objects, Scan},
};

/// A rerun that succeeded, beside the run that it repeats.
pub struct Rerun<'a> {
    pub recorded: &'a Success,
    /// The store that holds what the recorded run stored.
    pub objects: &'a Objects,
    /// The store that holds what the rerun stored.
    pub evidence: &'a Objects,
    /// The events that the rerun emitted.
    pub reports: &'a [Body],
    /// The outputs of the rerun.
    pub scans: &'a [Scan],
    pub run_options: &'a RunOptions,
    /// How each output compares with the recorded one, by its bytes or its content.
    pub outputs: Vec<OutputVerdict>,
    /// The rerun read what other reruns wrote, so its reports may rightly differ.
    pub is_fed: bool,
}

/// The verdict on a rerun, with its grounds.
pub struct Judgement {
    pub verdict: Verdict,
    pub outputs: Vec<OutputVerdict>,
    /// Why the stage has its verdict, where the outputs do not show that.
    pub reason: Option<String>,
    /// What may explain the verdict, or cure it.
    pub clues: Vec<String>,
}

impl Judgement {
    /// Returns a bare verdict.
    pub fn of(verdict: Verdict) -> Self {
        Self { verdict, outputs: Vec::new(), reason: None, clues: Vec::new() }
    }

    /// Returns the verdict that the rerun diverged, for this reason.
    pub fn diverged(reason: impl ToString) -> Self {
        Self { reason: Some(reason.to_string()), ..Self::of(Verdict::Diverged) }
    }
}

impl Rerun<'_> {
    /// Returns a divergence if the rerun did not repeat the recorded events. Projections are made of those, so
    /// they must repeat as the outputs must.
    pub fn misreport(&self) -> Option<Judgement> {
        if self.is_fed {
            return None;
        }
        // Steps are compared one by one. How they fall into events depends on the clock.
        let mut recorded = self.recorded.reports.clone();
        recorded.retain(|report| report.kind != StepsRecorded::KIND);
        plan::misreport(&recorded, self.reports).map(Judgement::diverged)
    }

    /// Judges a stage whose outputs must keep their contracts, and whose events must repeat exactly.
    pub fn exactly(self) -> Judgement {
        // A stage with no outputs has its reports as its result. With neither, a rerun shows nothing.
        let has_only_reports = self.outputs.is_empty() && !self.reports.is_empty();
        let verdict = if has_only_reports { Verdict::Identical } else { plan::weakest(&self.outputs) };
        // Where an output has failed already, that is the finding, and the reports add nothing.
        if verdict.passes()
            && let Some(misreport) = self.misreport()
        {
            return Judgement { outputs: self.outputs, ..misreport };
        }
        Judgement { outputs: self.outputs, ..Judgement::of(verdict) }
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

#[cfg(test)]
mod tests {
    use ledger_schema::{
        Digest,
        body::{ProtocolChanged, StageRetired},
    };

    use super::*;
    use crate::stage::{
        Context, Declaration, Kind, StageInputError,
        hooks::Judge,
        testing::{self, path, spec, success},
    };

    /// What a test says of a rerun. By default it has no outputs, and neither run has reports.
    #[derive(Default)]
    struct RerunSketch {
        outputs: Vec<Verdict>,
        recorded_reports: Vec<Body>,
        reports: Vec<Body>,
        is_fed: bool,
    }

    impl RerunSketch {
        /// The recorded run reported the number 1, and the rerun reports `number`.
        fn reporting(number: u64, outputs: &[Verdict]) -> Self {
            Self {
                outputs: outputs.to_vec(),
                recorded_reports: vec![report(1)],
                reports: vec![report(number)],
                is_fed: false,
            }
        }

        fn judged_by(&self, job: &Job) -> Result<Judgement> {
            let output = |&verdict: &Verdict| {
                OutputVerdict::builder()
                    .path(path("out"))
                    .verdict(verdict)
                    .recorded(Digest::of("out"))
                    .build()
            };
            let objects = Objects::lockless("/nonexistent".as_ref());
            job.judge(Rerun {
                recorded: &success(spec(&[], &[]), Vec::new(), &self.recorded_reports),
                objects: &objects,
                evidence: &objects,
                reports: &self.reports,
                scans: &[],
                run_options: &RunOptions::default(),
                outputs: self.outputs.iter().map(output).collect(),
                is_fed: self.is_fed,
            })
        }

        fn judged(&self) -> Judgement {
            self.judged_by(&testing::job(spec(&[], &[]))).unwrap()
        }
    }

    fn report(number: u64) -> Body {
        ProtocolChanged::builder().lock(number).changes(Vec::new()).build().into()
    }

    fn output_verdicts(judgement: &Judgement) -> Vec<Verdict> {
        judgement.outputs.iter().map(|output| output.verdict).collect()
    }

    #[test]
    fn the_weakest_output_decides_although_the_reports_repeat() {
        for weakest in
            [Verdict::Identical, Verdict::WithinTolerance, Verdict::NotReplayable, Verdict::Diverged]
        {
            let outputs = [Verdict::Identical, weakest, Verdict::Identical];
            let judgement = RerunSketch::reporting(1, &outputs).judged();
            assert_eq!(judgement.verdict, weakest);
            assert_eq!(output_verdicts(&judgement), outputs);
            assert_eq!(judgement.reason, None);
        }
    }

    #[test]
    fn outputs_alone_decide_for_a_stage_without_reports() {
        for verdict in [Verdict::SameContent, Verdict::Diverged] {
            assert_eq!(
                RerunSketch { outputs: vec![verdict], ..Default::default() }.judged().verdict,
                verdict
            );
        }
    }

    #[test]
    fn a_changed_report_diverges_although_the_outputs_pass() {
        for passing in [Verdict::Identical, Verdict::SameContent, Verdict::Observed] {
            let judgement = RerunSketch::reporting(2, &[passing]).judged();
            assert_eq!(judgement.verdict, Verdict::Diverged);
            assert_eq!(output_verdicts(&judgement), [passing]);
            assert_eq!(
                judgement.reason.unwrap(),
                "the recorded protocol.changed has 1 as lock, but the rerun has 2"
            );
        }
    }

    #[test]
    fn a_report_that_is_missing_or_of_another_kind_diverges() {
        for reports in [Vec::new(), vec![StageRetired::default().into()]] {
            let judgement =
                RerunSketch { reports, ..RerunSketch::reporting(1, &[Verdict::Identical]) }.judged();
            assert_eq!(judgement.verdict, Verdict::Diverged);
            assert_eq!(judgement.reason.unwrap(), "the rerun did not report protocol.changed");
        }
    }

    #[test]
    fn a_failed_output_is_not_blamed_on_the_reports() {
        for failing in [Verdict::NotReplayable, Verdict::Diverged] {
            let judgement = RerunSketch::reporting(2, &[failing]).judged();
            assert_eq!(judgement.verdict, failing);
            assert_eq!(judgement.reason, None);
        }
    }

    #[test]
    fn without_outputs_the_reports_are_the_result() {
        assert_eq!(RerunSketch::reporting(1, &[]).judged().verdict, Verdict::Identical);
        assert_eq!(RerunSketch::reporting(2, &[]).judged().verdict, Verdict::Diverged);
    }

    #[test]
    fn a_rerun_with_nothing_to_compare_does_not_pass() {
        assert_eq!(RerunSketch::default().judged().verdict, Verdict::NotReplayable);
        let silent = RerunSketch { reports: Vec::new(), ..RerunSketch::reporting(1, &[]) };
        assert_eq!(silent.judged().verdict, Verdict::NotReplayable);
    }

    #[test]
    fn a_fed_rerun_is_excused_its_reports_but_not_its_outputs() {
        for verdict in [Verdict::WithinTolerance, Verdict::Diverged] {
            let fed = RerunSketch { is_fed: true, ..RerunSketch::reporting(2, &[verdict]) };
            assert_eq!(fed.judged().verdict, verdict);
        }
    }

    /// A kind that rejects every rerun, or cannot judge at all.
    #[derive(serde::Serialize)]
    struct StrictKind {
        can_judge: bool,
    }

    impl Kind for StrictKind {
        fn declaration(&self) -> Declaration<'_> {
            Declaration { judge: Some(self), ..Declaration::default() }
        }

        fn run(&self, _: &mut Context<'_>) -> Result<()> {
            Ok(())
        }
    }

    impl Judge for StrictKind {
        fn judge(&self, _: Rerun<'_>) -> Result<Judgement> {
            if self.can_judge {
                Ok(Judgement::diverged("too slow"))
            } else {
                Err(StageInputError::NoImage.into())
            }
        }
    }

    #[test]
    fn a_kind_with_its_own_rule_can_reject_an_identical_rerun() {
        let identical = RerunSketch::reporting(1, &[Verdict::Identical]);
        let job =
            |can_judge| Job::new("test".parse().unwrap(), spec(&[], &[]), Box::new(StrictKind { can_judge }));

        let judgement = identical.judged_by(&job(true)).unwrap();
        assert_eq!(judgement.verdict, Verdict::Diverged);
        assert_eq!(judgement.reason.unwrap(), "too slow");
        assert!(identical.judged_by(&job(false)).is_err());
    }
}

//! Gives a stage its verdict, from how its rerun ended and from the verdicts of its outputs.

use ledger_schema::body::Verdict;
use stagelog_replay::history::Success;

use super::{
    Replayer, exact,
    replayed::{Explanation, RerunFindings, unjudged_outputs},
    trial::Trial,
    untested,
};
use crate::{
    base::error::Result,
    host::environment,
    stage::{
        Job, Judgement, Rerun,
        values::{self, SignedValueError, SignedValues},
    },
};

impl Replayer<'_> {
    /// `is_fed` says that the rerun read what earlier reruns of a chain wrote.
    pub(super) fn judge(
        &self,
        run: &Success,
        job: &Job,
        trial: &Trial<'_>,
        is_fed: bool,
    ) -> Result<RerunFindings> {
        let mut explanation = Explanation::default();
        let mut judgement = match &trial.outcome.result {
            // The rerun was ended before it came to its outputs, so only its steps can tell.
            _ if trial.steps.was_stopped => Judgement {
                outputs: unjudged_outputs(run, Verdict::NotReplayable),
                ..Judgement::of(Verdict::NotReplayable)
            },
            Ok(products) => {
                let judged = self.judge_outputs(run, &trial.outputs())?;
                explanation.clues = judged.iter().flat_map(|output| output.clues.clone()).collect();
                explanation.clues.extend(exact::clues_about_devices(run, trial, &judged));
                explanation.untested = untested::of_trial(run, trial, &judged)?;
                job.judge(Rerun {
                    recorded: run,
                    objects: self.objects,
                    evidence: self.evidence,
                    reports: &trial.outcome.reports,
                    scans: &products.outputs,
                    run_options: self.run_options,
                    outputs: judged.into_iter().map(|output| output.verdict).collect(),
                    is_fed,
                })?
            }
            Err(failure) => {
                explanation.has_crashed = true;
                explanation.last_lines = trial.last_lines.clone();
                Judgement {
                    outputs: unjudged_outputs(run, Verdict::Diverged),
                    ..Judgement::diverged(format_args!("the rerun failed: {}", failure.error))
                }
            }
        };

        if judgement.verdict.passes()
            && let Err(false_value) = self.check_signed_values(run, trial, judgement.verdict)
        {
            judgement = Judgement { outputs: judgement.outputs, ..Judgement::diverged(false_value) };
        }
        if judgement.verdict == Verdict::SameBehaviour {
            forget_byte_differences(&mut judgement, &mut explanation);
        }
        explanation.clues.extend(judgement.clues);
        if matches!(judgement.verdict, Verdict::Diverged | Verdict::WithinTolerance)
            || trial.steps.difference.is_some()
        {
            let recorded = (&run.started.environment, run.started.image.as_ref());
            let present = (&trial.environment, self.image(run));
            explanation.contrasts = environment::contrasts(recorded, present);
            if exact::is_exact_twice(run, trial) {
                explanation.contrasts.retain(|contrast| !contrast.is_of_hardware());
            }
        }

        Ok(RerunFindings {
            verdict: judgement.verdict,
            outputs: judgement.outputs,
            reason: judgement.reason,
            environment: Some(trial.environment.clone()),
            evidence: Some(trial.outcome.evidence.clone()),
            fed: Vec::new(),
            chained_outputs: None,
            steps: None,
            exact: None,
            explanation,
        })
    }

    /// Holds a run's parameters and metrics against its stored files. A rerun that gave the same bytes can stand in for
    /// outputs that were not stored.
    fn check_signed_values(
        &self,
        run: &Success,
        trial: &Trial<'_>,
        verdict: Verdict,
    ) -> Result<(), SignedValueError> {
        SignedValues::check_run(run, self.objects)?;
        match &trial.outcome.result {
            Ok(products) if verdict == Verdict::Identical => {
                let mut pairs = products.outputs.iter().zip(&run.finished.outputs);
                // An observed output may differ even then.
                if pairs.all(|(now, then)| now.artifact.is_same_as(then)) {
                    values::compare_metrics(&run.finished.metrics, &products.metrics)?;
                }
                Ok(())
            }
            _ => Ok(()),
        }
    }
}

/// Two engines that behave alike may differ in any of their bytes, so what a comparison found means nothing.
fn forget_byte_differences(judgement: &mut Judgement, explanation: &mut Explanation) {
    for output in &mut judgement.outputs {
        output.details.clear();
        output.distance = None;
    }
    explanation.clues.clear();
}

//! The JSON that a replay prints.

use ledger_schema::{
    RunId, StageName, StagePath,
    body::{
        Borrowed, ExactReplay, OutputVerdict, PartingOperator, SpanChecked, SpanSample, StepsChecked, Verdict,
    },
};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;
use stagelog_replay::history::Success;

use super::clues;
use crate::{
    base::json::sorted,
    host::slurm,
    rerun::{PythonUsed, ReplayConclusion, ReplayEnding, Replayed, ReplayedRuns, Variation},
    views::contrast::ContrastOutput,
};

/// What `stagelog replay --json` prints.
#[derive(Serialize, JsonSchema)]
pub struct ReplayOutput<'a> {
    /// How many stages `--accept-no-gpu` excused.
    accepted: usize,
    /// What the replay does not show, although a reader might think that it does.
    caveats: &'a [String],
    /// Whether the replay passed.
    ok: bool,
    /// The result for each stage.
    stages: Vec<ReplayedStageOutput<'a>>,
    /// How many stages `--changed-since` left out.
    unchanged: usize,
}

/// The result of replaying one stage.
#[derive(Serialize, JsonSchema)]
struct ReplayedStageOutput<'a> {
    /// Whether `--accept-no-gpu` excused the stage.
    accepted: bool,
    /// What the rerun took from outside the record.
    borrowed: &'a [Borrowed],
    /// What may explain the verdict, or cure it.
    clues: Vec<String>,
    /// How this host differs from the recorded one, if the verdict is `diverged` or `within-tolerance`.
    environment: Vec<ContrastOutput>,
    /// Where exact arithmetic computed. It is absent unless the stage is exact, and there was a rerun.
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "sorted")]
    exact: Option<&'a ExactReplay>,
    /// The inputs that came from earlier reruns, under `--chain`.
    fed: &'a [StagePath],
    /// The Slurm job that replayed the stage: its `id`, and its `job_failure` or null.
    #[serde(serialize_with = "sorted")]
    #[schemars(with = "Option<serde_json::Map<String, Value>>")]
    job: Option<&'a slurm::SlurmJobReport>,
    /// The stage's name.
    name: &'a StageName,
    /// What a rerun that did not pass had sought outside the record, under `--sealed`.
    needed: &'a [Borrowed],
    /// The verdict of each output.
    #[serde(serialize_with = "sorted")]
    outputs: &'a [OutputVerdict],
    /// The Python that the rerun was given, or null.
    python: Option<&'a PythonUsed>,
    /// Why the stage diverged or could not be replayed, where its outputs do not tell.
    reason: Option<&'a str>,
    /// The recorded run that was replayed.
    run: RunId,
    /// Whether the rerun took nothing from outside the record. It is null if there was no rerun, or if this host
    /// cannot tell.
    sealed: Option<bool>,
    /// What was found of the steps. It is absent unless those were watched, and there was a rerun.
    #[serde(skip_serializing_if = "Option::is_none")]
    steps: Option<StepsOutput<'a>>,
    /// What the experiments of `--vary` showed.
    #[serde(serialize_with = "sorted")]
    vary: Option<&'a Variation>,
    /// The stage's verdict.
    verdict: Verdict,
}

/// What a replay found of a run's steps.
#[derive(Serialize, JsonSchema)]
struct StepsOutput<'a> {
    /// How many steps were compared, counting the first that differs.
    checked: u64,
    /// For a spot check, whether the first state follows from the inputs, and the outputs from the last.
    ends: Option<Verdict>,
    /// The first step after which the rerun's state was not the recorded one, or null.
    first_diverging: Option<u64>,
    /// The operator at which two runs parted, or null.
    #[serde(serialize_with = "sorted")]
    operator: Option<&'a PartingOperator>,
    /// The rank in which that step differed, if the run had several.
    rank: Option<u32>,
    /// How many steps the run had.
    recorded: u64,
    /// How the spans were drawn, if they were.
    #[serde(serialize_with = "sorted")]
    sample: Option<&'a SpanSample>,
    /// For a spot check, each span that was chosen.
    #[serde(serialize_with = "sorted")]
    spans: &'a [SpanChecked],
    /// The first of the tensors and generators that differed in that step.
    tensors: &'a [String],
}

impl<'a> StepsOutput<'a> {
    fn of(steps: &'a StepsChecked) -> Self {
        Self {
            checked: steps.checked,
            ends: steps.ends,
            first_diverging: steps.first_diverging,
            operator: steps.operator.as_ref(),
            rank: steps.rank,
            recorded: steps.recorded,
            sample: steps.sample.as_ref(),
            spans: &steps.spans,
            tensors: &steps.tensors,
        }
    }
}

impl<'a> ReplayOutput<'a> {
    pub(super) fn of(
        replayed: &'a ReplayedRuns<'a>,
        conclusion: &ReplayConclusion,
        caveats: &'a [String],
    ) -> Self {
        Self {
            accepted: conclusion.excused,
            caveats,
            ok: conclusion.ending == ReplayEnding::Passed,
            stages: replayed.iter().map(|(run, result)| ReplayedStageOutput::of(run, result)).collect(),
            unchanged: conclusion.unchanged,
        }
    }
}

impl<'a> ReplayedStageOutput<'a> {
    fn of(run: &'a Success, result: &'a Replayed) -> Self {
        let Replayed { event, explanation, .. } = result;
        let mut clues = clues(result);
        for contrast in &explanation.contrasts {
            clues.push(format!("the environment differs in {contrast}"));
        }
        Self {
            accepted: result.lacks_gpu,
            borrowed: &event.borrowed,
            clues,
            needed: explanation.borrowing.as_ref().map_or(&[], |borrowing| &borrowing.denied),
            sealed: event.sealed,
            environment: explanation.contrasts.iter().map(ContrastOutput::from).collect(),
            exact: event.exact.as_ref(),
            fed: &event.fed,
            job: explanation.job.as_ref(),
            name: &run.name,
            outputs: &event.outputs,
            python: explanation.python.as_ref(),
            reason: event.reason.as_deref(),
            run: run.run,
            steps: event.steps.as_ref().map(StepsOutput::of),
            vary: explanation.variation.as_ref(),
            verdict: event.verdict,
        }
    }
}

//! Turns the results of a replay into cases for `--junit` and `--summary`.

use ledger_schema::body::OutputVerdict;
use stagelog_replay::history::Success;

use super::clues;
use crate::{
    base::text,
    rerun::{ReplayConclusion, Replayed, ReplayedRuns, StageEnding},
    views::{
        ci::{Case, Status},
        exact, sealing, steps,
    },
};

pub fn cases(replayed: &ReplayedRuns<'_>, conclusion: &ReplayConclusion, caveats: &[String]) -> Vec<Case> {
    let mut cases: Vec<_> = replayed.iter().map(|(run, result)| stage_case(run, result)).collect();
    if conclusion.unchanged > 0 {
        let stages = text::count(conclusion.unchanged, "stage");
        cases.push(Case::new(stages, Status::Skipped, "unchanged since the snapshot"));
    }
    for caveat in caveats {
        cases.push(Case::new(caveat, Status::Skipped, "caveat"));
    }
    cases
}

fn stage_case(run: &Success, result: &Replayed) -> Case {
    let status = match result.ending() {
        StageEnding::Passed => Status::Passed,
        StageEnding::Excused => Status::Skipped,
        StageEnding::Failed => Status::Failed,
    };
    Case::new(&run.name, status, result.event.verdict)
        .with(&result.event.reason)
        .with(result.event.outputs.iter().flat_map(differences))
        .with(result.breaking_causes().map(|cause| format!("{}: {}", cause.cause, cause.evidence)))
        .with(exact::devices(&result.event))
        .with(steps::details(&result.event, run))
        .with(sealing::word(&result.event))
        .with(sealing::details(&result.event))
        .with(clues(result))
}

/// Says where inside an output the bytes differ, or if that is not known, which of its files changed.
fn differences(output: &OutputVerdict) -> Vec<String> {
    let has_other_bytes = output.replayed.is_some_and(|digest| digest != output.recorded);
    if !has_other_bytes {
        Vec::new()
    } else if output.details.is_empty() {
        output.differences.clone()
    } else {
        output.details.iter().map(|detail| format!("{}: {detail}", output.path)).collect()
    }
}

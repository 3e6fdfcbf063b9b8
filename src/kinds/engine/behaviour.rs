//! Judges a rebuilt engine: by its bytes, or else by its signature and its outputs for the probes.

use ledger_schema::{
    Body,
    body::{Check, Contract, EngineChecked, HardlinkReused, Recipe, Verdict},
};
use stagelog_replay::history::Success;

use super::{
    EngineCheckError, EngineKind, RecordedEngine,
    candidate::{self, CONFIG, PROFILE},
    checks::CandidateChecks,
    tf32,
    tolerance::ProbeTolerance,
};
use crate::{
    base::error::Result,
    formats::tensors::TensorFile,
    stage::{Context, Judgement, Rerun},
    store::objects::Scan,
};

/// In a replay, runs the recorded engine beside the rebuilt one, because its recorded outputs are only a claim.
pub fn try_recorded_engine(
    checks: &CandidateChecks<'_>,
    recipe: &Recipe,
    context: &mut Context<'_>,
) -> Result<()> {
    let Some((run, objects)) = context.replayed() else { return Ok(()) };
    let Ok(rebuilt) = &checks.observed else { return Ok(()) };
    let differs = RecordedEngine::of(run).is_some_and(|recorded| recorded.hash != checks.engine);
    if !differs || !is_judged_by_behaviour(run) || !can_run_recorded_engine(run, recipe) {
        return Ok(());
    }

    let scratch = context.scratch()?;
    let folder = scratch.path().join("recorded");
    let candidate = &run.finished.outputs[0];
    objects.check_out(candidate, &folder)?;
    // A link would have the host load, or a container mount, a live file.
    if objects.describe(candidate)?.links().next().is_some() {
        return Err(EngineCheckError::RecordedHoldsLink.into());
    }

    let builder = checks.builder;
    let recorded = builder
        .infer(&folder, &builder.probes.largest, context)
        .map_err(|error| error.at("the recorded engine"))?;
    let problems = builder.settings.tolerance().compare(&recorded.results, &rebuilt.largest.results).problems;
    if !problems.is_empty() {
        return Err(EngineCheckError::BehavesOtherwise { problems }.into());
    }
    Ok(())
}

fn is_judged_by_behaviour(run: &Success) -> bool {
    run.spec().outputs[0].compare == Contract::Behaviour
}

/// Says whether the recorded engine was kept, and is for the class of device that rebuilt it.
fn can_run_recorded_engine(run: &Success, rebuilt: &Recipe) -> bool {
    let Some(recorded) = RecordedEngine::of(run) else { return false };
    !run.spec().no_store && recorded.candidate.recipe.device == rebuilt.device
}

/// What a replay has found out about a rebuilt engine.
#[derive(Default)]
struct RebuildFindings {
    /// The reasons why the replay diverges.
    problems: Vec<String>,
    /// Remarks that explain the verdict, whichever it is.
    clues: Vec<String>,
}

pub fn judge(settings: &EngineKind, mut rerun: Rerun<'_>) -> Result<Judgement> {
    let run = rerun.recorded;
    let (Some(old_smoke), Some(new_smoke), Some(engine)) =
        (recorded_smoke_run(run), smoke_run_in(rerun.reports), RecordedEngine::of(run))
    else {
        return Ok(Judgement::diverged("the recorded run reported no checked engine"));
    };
    let old_folder = rerun.objects.describe(&run.finished.outputs[0])?;
    if !events_fit_run(&engine, &old_smoke, run, &old_folder) {
        return Ok(Judgement::diverged(
            "the recorded events name another engine or model than their run had",
        ));
    }

    let mut findings = RebuildFindings::default();
    findings.note_reuse(run);
    if tf32::was_left_on(&engine.candidate.recipe) {
        findings.clues.push(format!("{}, and so was the new one", tf32::LEFT_ON));
    }
    let by_bytes = rerun.outputs[0].verdict;
    if by_bytes == Verdict::Identical && new_smoke.engine != engine.hash {
        findings.problems.push("the recorded events name another engine than their folder holds".to_owned());
    } else if by_bytes == Verdict::Diverged && is_judged_by_behaviour(run) {
        findings.note_if_recorded_engine_was_not_run(&rerun);
        findings.compare_signatures(&old_folder, &rerun.scans[0]);
        findings.compare_smoke_runs(&old_smoke, new_smoke, &rerun, settings.tolerance())?;
        if findings.problems.is_empty() {
            rerun.outputs[0].verdict = Verdict::SameBehaviour;
        }
    }

    let judgement = if findings.problems.is_empty() {
        Judgement::of(rerun.outputs[0].verdict)
    } else {
        Judgement::diverged(findings.problems.join("; "))
    };
    Ok(Judgement { outputs: rerun.outputs, clues: findings.clues, ..judgement })
}

fn recorded_smoke_run(run: &Success) -> Option<EngineChecked> {
    run.reported::<EngineChecked>(EngineChecked::KIND).find(|checked| checked.check == Check::Smoke)
}

fn smoke_run_in(reports: &[Body]) -> Option<&EngineChecked> {
    reports.iter().find_map(|report| match report {
        Body::EngineChecked(checked) if checked.check == Check::Smoke => Some(&**checked),
        _ => None,
    })
}

/// Says whether the recorded events describe the folder that their run wrote and the model that it read.
fn events_fit_run(engine: &RecordedEngine, smoke: &EngineChecked, run: &Success, folder: &Scan) -> bool {
    let candidate = &engine.candidate;
    candidate::holds(folder, &candidate.files)
        && candidate::engine_hash(&candidate.files) == engine.hash
        && smoke.engine == engine.hash
        && smoke.folder == run.finished.outputs[0].digest
        && candidate.recipe.model == run.started.inputs[0].digest
}

impl RebuildFindings {
    fn note_reuse(&mut self, run: &Success) {
        let Some(HardlinkReused { from, origin, .. }) = run.reported(HardlinkReused::KIND).next() else {
            return;
        };
        self.clues.push(match origin {
            Some(index) => {
                format!(
                    "it reused {from}, which goes back to event {index}, and was built again by that recipe"
                )
            }
            None => format!("it adopted {from}, and was held against a new build"),
        });
    }

    fn note_if_recorded_engine_was_not_run(&mut self, rerun: &Rerun<'_>) {
        let rebuilt = rerun.reports.iter().find_map(|report| match report {
            Body::EngineBuilt(built) => built.candidate.as_ref(),
            _ => None,
        });
        let was_run = rebuilt.is_some_and(|rebuilt| can_run_recorded_engine(rerun.recorded, &rebuilt.recipe));
        if !was_run {
            self.clues.push(
                "the recorded engine cannot be run here, so its recorded outputs stood for it".to_owned(),
            );
        }
    }

    fn compare_signatures(&mut self, old_folder: &Scan, new_folder: &Scan) {
        for name in [PROFILE, CONFIG] {
            if old_folder.file(name) != new_folder.file(name) {
                self.problems.push(format!("its signature differs, in {name}"));
            }
        }
    }

    fn compare_smoke_runs(
        &mut self,
        old: &EngineChecked,
        new: &EngineChecked,
        rerun: &Rerun<'_>,
        tolerance: ProbeTolerance,
    ) -> Result<()> {
        if old.probes != new.probes {
            self.problems.push("the recorded smoke run had other probes".to_owned());
            return Ok(());
        }
        let Some(old_results) = &old.results else {
            return Err(EngineCheckError::NothingToCompare.into());
        };
        let Some(new_results) = &new.results else {
            self.problems.push("the rebuilt engine gave no outputs for the probes".to_owned());
            return Ok(());
        };

        let old_bytes = rerun.objects.read(old_results)?;
        let new_bytes = rerun.evidence.read(new_results)?;
        let old_outputs = TensorFile::from_bytes(&old_bytes)?;
        // A difference that has been found already stands, whatever the outputs could have told.
        if self.problems.is_empty() && !tolerance.tells_from_zeros(&old_outputs) {
            return Err(EngineCheckError::NothingToCompare.into());
        }
        let deviation = tolerance.compare(&old_outputs, &TensorFile::from_bytes(&new_bytes)?);
        self.problems.extend(deviation.problems);
        let largest = deviation.largest_difference;
        if largest > 0.0 {
            self.clues
                .push(format!("its outputs for the probes differ from the recorded ones by up to {largest}"));
        }
        Ok(())
    }
}

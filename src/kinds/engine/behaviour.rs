//! Judges a rebuilt engine: by its bytes, or else by its signature and its outputs for the probes.

use ledger_schema::{
    Body,
    body::{Check, Contract, EngineChecked, HardlinkReused, Recipe, Verdict},
};
use stagelog_replay::history::Success;

use super::{
    Engine,
    candidate::{self, CONFIG, PROFILE},
    checks::{self, Checks},
    recorded_candidate,
};
use crate::{
    base::error::{Error, Result},
    formats::tensors::TensorFile,
    stage::{Context, Judgement, Rerun},
};

/// In a replay, runs the recorded engine beside the rebuilt one. Its recorded outputs are only a claim.
pub fn try_recorded_engine(checks: &Checks<'_>, recipe: &Recipe, context: &mut Context<'_>) -> Result<()> {
    let (Some((run, objects)), Ok(rebuilt)) = (context.replayed(), &checks.observed) else { return Ok(()) };
    let differs = recorded_candidate(run).is_some_and(|(engine, _)| engine != checks.engine);
    if !differs || run.spec().outputs[0].compare != Contract::Behaviour || !can_try(run, recipe) {
        return Ok(());
    }
    let (builder, scratch) = (checks.builder, context.scratch()?);
    let folder = scratch.path().join("recorded");
    objects.check_out(&run.finished.outputs[0], &folder)?;
    // A link would have the host load, or a container mount, a live file.
    if objects.describe(&run.finished.outputs[0])?.links().next().is_some() {
        return Err(Error::failed("the recorded candidate holds a link"));
    }
    let recorded = builder
        .infer(&folder, &builder.probes.tensors, context)
        .map_err(|error| error.at("the recorded engine"))?;
    let (misses, _) =
        checks::compare(&recorded.results, &rebuilt.largest.results, builder.engine.tolerance());
    if misses.is_empty() {
        return Ok(());
    }
    Err(Error::failed(format!(
        "the rebuilt engine does not behave as the recorded one: {}",
        misses.join("; ")
    )))
}

/// Whether the recorded engine was kept, and is for the class of device that rebuilt it.
fn can_try(run: &Success, rebuilt: &Recipe) -> bool {
    !run.spec().no_store
        && recorded_candidate(run).is_some_and(|(_, candidate)| candidate.recipe.device == rebuilt.device)
}

pub fn judge(engine: &Engine, mut rerun: Rerun<'_>) -> Result<Judgement> {
    let smoke = |checked: &EngineChecked| checked.check == Check::Smoke;
    let then = rerun.recorded.reported(EngineChecked::KIND).find(smoke);
    let now = rerun.reports.iter().find_map(|report| match report {
        Body::EngineChecked(checked) if smoke(checked) => Some(checked),
        _ => None,
    });
    let (Some(then), Some(now), Some((hash, candidate))) = (then, now, recorded_candidate(rerun.recorded))
    else {
        return Ok(Judgement::diverged("the recorded run reported no checked engine"));
    };
    let recorded = &rerun.recorded.finished.outputs[0];
    let old = rerun.objects.describe(recorded)?;
    let holds_engine = candidate.files.iter().all(|(name, &digest)| old.file(name) == Some(digest));
    let claimed =
        (then.engine, candidate::engine_hash(&candidate.files), then.folder, candidate.recipe.model);
    if !holds_engine || claimed != (hash, hash, recorded.digest, rerun.recorded.started.inputs[0].digest) {
        return Ok(Judgement::diverged(
            "the recorded events name another engine or model than their run had",
        ));
    }

    let mut clues = Vec::new();
    if let Some(HardlinkReused { from, origin, .. }) = rerun.recorded.reported(HardlinkReused::KIND).next() {
        clues.push(match origin {
            Some(index) => format!(
                "it reused {from}, which goes back to event {index}, and was built again by that recipe"
            ),
            None => format!("it adopted {from}, and was held against a new build"),
        });
    }
    let mut problems = Vec::new();
    if rerun.outputs[0].verdict == Verdict::Identical && now.engine != hash {
        problems.push("the recorded events name another engine than their folder holds".to_owned());
    } else if rerun.outputs[0].verdict == Verdict::Diverged
        && rerun.recorded.spec().outputs[0].compare == Contract::Behaviour
    {
        let new = &rerun.scans[0];
        let rebuilt = rerun.reports.iter().find_map(|report| match report {
            Body::EngineBuilt(built) => built.candidate.as_ref(),
            _ => None,
        });
        if !rebuilt.is_some_and(|rebuilt| can_try(rerun.recorded, &rebuilt.recipe)) {
            clues.push(
                "the recorded engine cannot be run here, so its recorded outputs stood for it".to_owned(),
            );
        }
        let changed = [PROFILE, CONFIG].into_iter().filter(|name| old.file(name) != new.file(name));
        problems.extend(changed.map(|name| format!("its signature differs, in {name}")));
        match (then.results, now.results) {
            _ if then.probes != now.probes => {
                problems.push("the recorded smoke run had other probes".to_owned())
            }
            (Some(old), Some(new)) => {
                let [old, new] = [rerun.objects.read(&old)?, rerun.evidence.read(&new)?]
                    .map(|bytes| TensorFile::from_bytes(&bytes));
                let (misses, largest) = checks::compare(&old?, &new?, engine.tolerance());
                problems.extend(misses);
                clues.extend((largest > 0.0).then(|| {
                    format!("its outputs for the probes differ from the recorded ones by up to {largest}")
                }));
            }
            (Some(_), None) => problems.push("the rebuilt engine gave no outputs for the probes".to_owned()),
            (None, _) => {
                return Err(Error::unavailable(
                    "the bytes differ, and the recorded engine gave no outputs to compare",
                )
                .old_hint("only the stage's own commands have vouched for it"));
            }
        }
        rerun.outputs[0].verdict =
            if problems.is_empty() { Verdict::SameBehaviour } else { Verdict::Diverged };
    }
    let reason = (!problems.is_empty()).then(|| problems.join("; "));
    let verdict = if reason.is_some() { Verdict::Diverged } else { rerun.outputs[0].verdict };
    Ok(Judgement { verdict, outputs: rerun.outputs, reason, clues })
}

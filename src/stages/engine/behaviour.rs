//! Judges a rebuilt engine: by its bytes, or else by its signature and its outputs for the probes.

use ledger_schema::{
    Body,
    body::{Check, Contract, EngineChecked, HardlinkReused, Verdict},
};

use super::{
    Engine,
    candidate::{CONFIG, PROFILE},
    checks, recorded_candidate,
};
use crate::{
    data::tensors::TensorFile,
    error::Result,
    stages::{Judgement, Rerun},
};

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
    if (then.engine, candidate.digest, candidate.recipe.model)
        != (hash, recorded.digest, rerun.recorded.started.inputs[0].digest)
    {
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
        let (old, new) = (rerun.objects.describe(recorded)?, &rerun.scans[0]);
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
                clues.push(format!(
                    "its outputs for the probes differ from the recorded ones by {largest} at most"
                ));
            }
            (Some(_), None) => problems.push("the rebuilt engine gave no outputs for the probes".to_owned()),
            (None, _) => clues.push(
                "no outputs were recorded for the probes, so only its own checks vouch for it".to_owned(),
            ),
        }
        rerun.outputs[0].verdict =
            if problems.is_empty() { Verdict::SameBehaviour } else { Verdict::Diverged };
    }
    let reason = (!problems.is_empty()).then(|| problems.join("; "));
    let verdict = if reason.is_some() { Verdict::Diverged } else { rerun.outputs[0].verdict };
    Ok(Judgement { verdict, outputs: rerun.outputs, reason, clues })
}

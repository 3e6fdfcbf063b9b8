//! Finds which of the Python packages that differ from the recorded ones change a stage's outputs.
//!
//! `package_suspects` prepares the ways to undo their changes, and this file bisects among those.

use super::{
    FoundCause, Variation,
    bisection::{smallest_sufficient, without_bystanders},
    control::{ControlGroup, FactorFinding},
    lab::{Lab, Sample},
    package_suspects::{PackageSuspect, PackageSuspects},
};
use crate::{
    base::{error::Result, text},
    rerun::RerunError,
};

const CAUSE: &str = "package";

/// Adds to `found` what the packages have to do with the rerun `replayed`, which diverged.
pub fn seek(lab: &Lab<'_>, replayed: &Sample, found: &mut Variation) -> Result<()> {
    let Some(python) = lab.trials.python else { return Ok(()) };
    let Some(chosen) = &python.chosen else { return Ok(()) };
    let suspects = PackageSuspects::gather(lab, python, chosen)?;
    for fault in &suspects.faults {
        found.skip(CAUSE, fault);
    }
    if suspects.all.is_empty() {
        return Ok(());
    }
    let all: Vec<_> = suspects.all.iter().collect();
    let restored = match lab.sample(&suspects.undoing(&all)) {
        // A script that names its conda environment by its path cannot be led to a copy.
        Err(error) if matches!(error.fact(), Some(RerunError::InputNamesLivePaths { .. })) => {
            found.skip(CAUSE, &error.to_string());
            return Ok(());
        }
        sample => sample?,
    };
    let unchanged = suspects.undoing(&[]);
    let reference = lab.sample(&unchanged)?;
    // Experiments in a copy say nothing of the environment, unless the copy has the same fault.
    if suspects.conda.is_some() && reference.has_failed() != replayed.has_failed() {
        found.leave_open(CAUSE, "the rerun ends otherwise in a copy of its conda environment; try --rebuild");
        return Ok(());
    }
    let present = ControlGroup::around(lab, unchanged, reference)?;

    // If the recorded packages do not bring the record back, something else differs too. Any effect then counts.
    let is_cured = passes(lab, &restored)?;
    if !is_cured && restored.has_failed() && !present.reference.has_failed() {
        found.leave_open(CAUSE, "the rerun fails with the recorded packages in this Python; try --rebuild");
        return Ok(());
    }
    if present.effect_of(&restored)?.is_empty() {
        if present.is_all_hidden_by(&present.background()) {
            found.leave_open(CAUSE, "the output also changes by itself");
        } else if !found.not_varied.iter().any(|unvaried| unvaried.factor == CAUSE) {
            found.no_effect.push(CAUSE.to_owned());
        }
        return Ok(());
    }
    let mut suffices = |undone: &[&PackageSuspect<'_>]| {
        let sample = lab.sample(&suspects.undoing(undone))?;
        if is_cured {
            return passes(lab, &sample);
        }
        Ok(sample.has_failed() == restored.has_failed() && !present.effect_of(&sample)?.is_empty())
    };
    let culprits = smallest_sufficient(&[], &all, &mut suffices)?;
    let mut fails = |undone: &[&PackageSuspect<'_>]| Ok(lab.sample(&suspects.undoing(undone))?.has_failed());
    let culprits = without_bystanders(culprits, &mut suffices, &mut fails)?;
    for culprit in &culprits {
        confirm(lab, &suspects, culprit, &culprits, found)?;
    }
    Ok(())
}

/// Says whether a sample keeps the contracts of all outputs.
fn passes(lab: &Lab<'_>, sample: &Sample) -> Result<bool> {
    let Ok(outputs) = &sample.outputs else { return Ok(false) };
    let judged = lab.trials.replayer.judge_outputs(lab.trials.run, outputs)?;
    Ok(judged.iter().all(|output| output.verdict.verdict.passes()))
}

/// Tests one culprit against controls in which only the other `culprits` are undone.
fn confirm(
    lab: &Lab<'_>,
    suspects: &PackageSuspects<'_>,
    culprit: &PackageSuspect<'_>,
    culprits: &[&PackageSuspect<'_>],
    found: &mut Variation,
) -> Result<()> {
    let mut others = culprits.to_vec();
    others.retain(|other| !std::ptr::eq(*other, culprit));
    let untreated = suspects.undoing(&others);
    let reference = lab.sample(&untreated)?;
    let mut control = ControlGroup::around(lab, untreated, reference)?;
    let treated = suspects.undoing(culprits);
    let sample = lab.sample(&treated)?;
    let name = &culprit.change.name;
    let FactorFinding::Confirmed(confirmed) = control.examine(&treated, &sample)? else {
        found.leave_open(CAUSE, &format!("{name} seemed to matter, but that could not be told from chance"));
        return Ok(());
    };

    let mut when = format!("{}; with that undone", culprit.change);
    if !others.is_empty() {
        let names: Vec<_> = others.iter().map(|other| &other.change.name).collect();
        when += &format!(", and {} as recorded too", text::some_of(&names, 5));
    }
    let mut cause = FoundCause::of_effect(lab, CAUSE, &when, &confirmed.effect)?;
    let is_cured = passes(lab, &sample)?;
    if is_cured {
        if control.reference.has_failed() {
            cause.sensitivity.evidence = format!("{when}, the rerun no longer fails");
        }
        cause.sensitivity.evidence += ", and the replay passes";
    }
    cause.sensitivity.name = Some(name.clone());
    cause.sensitivity.pin = Some(culprit.pin.clone());
    cause.pin_tried = is_cured;
    cause.pair = Some([treated, control.conditions]);
    cause.confirming_reruns = Some(confirmed.reruns);
    found.causes.push(cause);
    Ok(())
}

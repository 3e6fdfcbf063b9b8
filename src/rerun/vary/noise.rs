//! Finds the cause of noise, which is what differs between two runs with nothing changed and the clock held.

use super::{
    FoundCause, Variation, contracts,
    control::{ConfirmedEffect, ControlGroup, FactorFinding},
    effect::Effect,
    factors::{self, THREADS},
};
use crate::{base::error::Result, rerun::trial::Conditions};

const RANDOMNESS: &str = "randomness";
const WITH_NOTHING_CHANGED: &str = "between two runs with nothing changed";
const SEED_GENERATORS: &str = "seed every generator";
const LOOK_FOR_CHANCE: &str =
    "look for a seed from a process id, a race, an address, or state outside the project";
/// How many runs with fixed random numbers must agree, beyond the first two, for seeding to be suggested.
const FURTHER_SEEDED_RUNS: usize = 4;
/// One of this many runs without fixed random numbers must then differ from those.
const MOST_UNSEEDED_RUNS: usize = 12;

/// Noise that goes away with one thread.
pub struct ThreadRace<'a> {
    pub cause: FoundCause,
    /// The runs with one thread.
    pub quiet: ControlGroup<'a>,
}

/// Tests whether some of the control's noise goes away under `one_thread`.
pub fn find_race<'a>(control: &ControlGroup<'a>, one_thread: Conditions) -> Result<Option<ThreadRace<'a>>> {
    let mut quiet = control.under(one_thread)?;
    let Some(confirmed) = confirm_cure(control, &mut quiet)? else { return Ok(None) };

    let lab = control.lab;
    let mut cause = FoundCause::of_effect(lab, THREADS, WITH_NOTHING_CHANGED, &confirmed.effect)?;
    cause.sensitivity.evidence += "; with one thread on one core, it repeats";
    cause.confirming_reruns = Some(confirmed.reruns);
    cause.pair = Some([quiet.conditions.clone(), control.conditions.clone()]);
    let remedy = factors::threads_remedy();
    cause.sensitivity.pin = Some(remedy.by_hand.to_owned());
    for setting in remedy.settings {
        // No setting keeps a stage to one core, so each is tried with all of them.
        if setting.removes(&confirmed.effect, control, &control.conditions, false)? {
            cause.sensitivity.pin = Some(setting.text);
            cause.pin_tried = true;
            break;
        }
    }
    cause.suggest(lab, contracts::looser_outputs(&quiet, &confirmed.effect, &confirmed.samples, false)?);
    Ok(Some(ThreadRace { cause, quiet }))
}

/// Returns the part of the noise of `noisy` that the runs of `quiet` have not shown.
pub fn cured_noise(noisy: &ControlGroup<'_>, quiet: &ControlGroup<'_>) -> Effect {
    if quiet.reference.has_failed() {
        return Effect::default();
    }
    noisy.unexplained_noise().beyond(&quiet.noise)
}

/// Tests whether noise that `noisy` has is really absent from `quiet`. Here the noisy runs are the treated ones.
fn confirm_cure(noisy: &ControlGroup<'_>, quiet: &mut ControlGroup<'_>) -> Result<Option<ConfirmedEffect>> {
    loop {
        let suspected = cured_noise(noisy, quiet);
        if suspected.is_empty() {
            return Ok(None);
        }
        match quiet.test(&noisy.conditions, suspected.clone(), |difference| difference.within(&suspected))? {
            FactorFinding::Confirmed(confirmed) => return Ok(Some(confirmed)),
            // A quiet run has shown some of the noise after all, and the rest is tested again.
            FactorFinding::Noise
                if cured_noise(noisy, quiet).changes().count() < suspected.changes().count() => {}
            _ => return Ok(None),
        }
    }
}

/// Reports the control's noise: as randomness as far as the clock is ruled out, and otherwise as not established.
pub fn report(control: &ControlGroup<'_>, found: &mut Variation) -> Result<()> {
    let noise = control.unexplained_noise();
    if noise.is_empty() {
        return Ok(());
    }
    let lab = control.lab;
    let mut random = noise.within(&control.clockless_noise);
    let mut is_cured_by_seed = false;
    if let Some(conditions) = with_fixed_entropy(&control.conditions) {
        let mut seeded = control.under(conditions)?;
        if noise.beyond(&random).is_empty() {
            is_cured_by_seed = try_seeding(control, &mut seeded, &random)?;
        } else if confirm_cure(control, &mut seeded)?.is_some() {
            // The runs were told different times, but this much of the noise goes with the random numbers.
            let cured = cured_noise(control, &seeded);
            random.extend(&cured);
            is_cured_by_seed = random.beyond(&cured).is_empty();
        }
    }

    if !random.is_empty() {
        let mut cause = FoundCause::of_effect(lab, RANDOMNESS, WITH_NOTHING_CHANGED, &random)?;
        cause.sensitivity.pin =
            Some(if is_cured_by_seed { SEED_GENERATORS } else { LOOK_FOR_CHANCE }.to_owned());
        cause.pin_tried = is_cured_by_seed;
        cause.suggest(lab, contracts::looser_outputs(control, &random, &control.noisy_samples, false)?);
        found.causes.push(cause);
    }
    let doubtful = noise.beyond(&random);
    if !doubtful.is_empty() {
        let why = "that may be randomness, or the clock, which could not be held";
        let mut cause = FoundCause::not_established(lab, WITH_NOTHING_CHANGED, &doubtful, why)?;
        cause.suggest(lab, contracts::looser_outputs(control, &doubtful, &control.noisy_samples, false)?);
        found.causes.push(cause);
    }
    Ok(())
}

/// Says whether fixed random numbers end all of the noise `random`. `seeded` has the runs with such numbers.
fn try_seeding(control: &ControlGroup<'_>, seeded: &mut ControlGroup<'_>, random: &Effect) -> Result<bool> {
    let is_quiet = |seeded: &ControlGroup<'_>| random.beyond(&cured_noise(control, seeded)).is_empty();
    for _ in 0..FURTHER_SEEDED_RUNS {
        if !is_quiet(seeded) {
            return Ok(false);
        }
        seeded.repeat()?;
    }
    if !is_quiet(seeded) {
        return Ok(false);
    }
    // The noise may have ended by itself, as when a cache has filled. So it must come back without the seed.
    for _ in 0..MOST_UNSEEDED_RUNS {
        let unseeded = control.lab.sample(&control.conditions)?;
        if !seeded.whole_difference(&unseeded)?.within(random).is_empty() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Returns conditions under which the system gives the same random numbers in each run, if that can be had.
fn with_fixed_entropy(conditions: &Conditions) -> Option<Conditions> {
    let mut seeded = conditions.clone();
    seeded.pretence.as_mut()?.fixed_entropy = true;
    Some(seeded)
}

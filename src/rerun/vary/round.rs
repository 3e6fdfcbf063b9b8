//! Tries every factor against one control, and sorts it by what that showed.

use super::{
    FoundCause, Locales, Variation,
    clock::{self, CLOCK},
    control::{ControlGroup, FactorFinding},
    effect::Effect,
    factors::{self, FactorCatalogue, FactorVariant, RerunFactor, THREADS},
    lab::Sample,
    remedies::{PinSetting, Remedy},
    surroundings::CPU_COUNT,
};
use crate::base::error::Result;

pub const HIDDEN_BY_NOISE: &str = "the output does not repeat, which hides all else";
const HIDDEN_BY_CLOCK: &str = "the output changes with the clock, which hides all else";
const PARTLY_HIDDEN: &str = "no effect was seen, but what changes by itself may hide one";

/// What every round of one stage has in common.
pub struct FactorRound<'a> {
    pub locales: &'a Locales,
    /// The rerun of the replay itself.
    pub replayed: &'a Sample,
    pub has_diverged: bool,
    /// Why the control has no pretence, if it has none.
    pub why_no_pretence: &'static str,
}

impl FactorRound<'_> {
    pub fn catalogue<'c>(&self, control: &'c ControlGroup<'_>) -> FactorCatalogue<'c> {
        FactorCatalogue {
            trials: control.lab.trials,
            base: &control.conditions,
            why_no_pretence: self.why_no_pretence,
        }
    }

    /// Tries each factor that `found` does not blame yet, and adds it there.
    pub fn run(&self, control: &mut ControlGroup<'_>, found: &mut Variation) -> Result<()> {
        // The clock comes first, because no other factor may be blamed for what it changes.
        if control.conditions.pretence.is_some() {
            clock::try_clock(control, found)?;
        } else if control.lab.is_command() {
            found.skip(CLOCK, self.why_no_pretence);
        }

        let is_unexplained = self.has_diverged && !found.has_breaking_cause();
        let seed_is_suspect = factors::has_loose_seed(control.lab.trials.run)
            && (is_unexplained || !control.effect_of(self.replayed)?.is_empty());
        for factor in self.catalogue(control).all(self.locales, seed_is_suspect)? {
            match factor {
                RerunFactor::Pinned { name } => found.pinned.push(name.to_owned()),
                RerunFactor::Unchangeable { name, reason } => found.skip(name, reason),
                RerunFactor::Free { name, .. } if found.blames(name) => {}
                RerunFactor::Free { name, variants, remedy } => {
                    try_variants(control, found, name, &variants, &remedy)?
                }
            }
        }

        // A factor is cleared only if an effect that breaks a contract would have shown wherever it lay.
        let outputs = control.lab.outputs();
        if !control.background().verdict(outputs).passes() {
            for name in std::mem::take(&mut found.no_effect) {
                found.leave_open(&name, PARTLY_HIDDEN);
            }
        }
        Ok(())
    }
}

/// Tries the variants of one factor until one has an effect.
fn try_variants(
    control: &mut ControlGroup<'_>,
    found: &mut Variation,
    name: &str,
    variants: &[FactorVariant],
    remedy: &Remedy,
) -> Result<()> {
    let mut obstacle = None;
    for variant in variants {
        if let Some(reason) = why_all_is_hidden(control) {
            found.skip(name, reason);
            return Ok(());
        }
        let sample = control.lab.sample(&variant.conditions)?;
        if sample.has_timed_out {
            obstacle = Some(format!("it does not end in time {}", variant.words));
            continue;
        }
        if variant.may_fail && sample.has_failed() {
            obstacle = Some(format!("it fails {}", variant.words));
            continue;
        }
        if name == CPU_COUNT && found.blames(THREADS) && acts_through_threads(control, variant, &sample)? {
            obstacle = Some("it sets the number of threads, which is blamed already".to_owned());
            continue;
        }
        match control.examine(&variant.conditions, &sample)? {
            FactorFinding::NoEffect => {}
            FactorFinding::Noise => {
                found.leave_open(name, "what changed with it also changes by itself");
                return Ok(());
            }
            FactorFinding::TooRare(effect) => {
                return report_rare_effect(control, found, name, variant, &effect);
            }
            FactorFinding::Confirmed(confirmed) => {
                found.causes.push(FoundCause::of_factor(control, name, variant, &confirmed, remedy)?);
                return Ok(());
            }
        }
    }
    match obstacle {
        Some(reason) => found.skip(name, &reason),
        None => found.no_effect.push(name.to_owned()),
    }
    Ok(())
}

fn why_all_is_hidden(control: &ControlGroup<'_>) -> Option<&'static str> {
    if control.is_all_hidden_by(&control.clockwork) {
        Some(HIDDEN_BY_CLOCK)
    } else if control.is_all_hidden_by(&control.background()) {
        Some(HIDDEN_BY_NOISE)
    } else {
        None
    }
}

/// Says whether the count of cores has an effect only because numeric libraries start a thread for each.
fn acts_through_threads(
    control: &ControlGroup<'_>,
    variant: &FactorVariant,
    sample: &Sample,
) -> Result<bool> {
    let effect = control.effect_of(sample)?;
    // `OMP_NUM_THREADS` is left out, because `nproc` gives its value as the count of cores.
    let one_thread = PinSetting::variables(&[
        ("MKL_NUM_THREADS", "1"),
        ("OPENBLAS_NUM_THREADS", "1"),
        ("RAYON_NUM_THREADS", "1"),
    ]);
    Ok(!effect.is_empty() && one_thread.removes(&effect, control, &variant.conditions, true)?)
}

/// Reports an effect that was seen with a factor changed, but too seldom to blame the factor.
pub fn report_rare_effect(
    control: &ControlGroup<'_>,
    found: &mut Variation,
    name: &str,
    variant: &FactorVariant,
    effect: &Effect,
) -> Result<()> {
    let why = "that came too seldom to be told from chance";
    found.causes.push(FoundCause::not_established(control.lab, &variant.words, effect, why)?);
    found.leave_open(name, "its effect came too seldom to be told from chance");
    Ok(())
}

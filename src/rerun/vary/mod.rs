//! Finds out what changes a stage's outputs, by changing one thing at a time.
//!
//! `search` holds still all that changes by itself, which gives a `control`. A `round` then tries the `clock` and the
//! other `factors` against that control, and `noise` explains what differs even so. `remedies`, `contracts` and
//! `exact` try the cures.
//!
//! Invariant: a factor is blamed only if it passes a test against controls in random order, and the chance that any
//! innocent factor passes is below the stated error rate. `significance` derives that.
//!
//! Invariant: no experiment changes a verdict. Some use live files, which a verdict must not.

mod bisection;
mod borrowed;
mod clock;
mod contracts;
mod control;
mod effect;
mod exact;
mod factors;
mod findings;
mod lab;
mod locales;
mod narrowing;
mod noise;
mod package_suspects;
mod packages;
mod remedies;
mod round;
mod search;
mod significance;
mod surroundings;
mod undeclared;

use ledger_schema::body::Contract;

pub use self::{
    exact::ExactTried,
    findings::{FoundCause, UnvariedFactor, Variation},
    narrowing::narrow,
    significance::ErrorRate,
};
use self::{lab::Lab, locales::Locales};
use super::trial::{self, Trial, Trials};
use crate::base::error::Result;

/// What the experiments on all stages of a replay share.
pub struct VarySettings {
    error_rate: ErrorRate,
    locales: Locales,
}

impl VarySettings {
    pub fn new(error_rate: ErrorRate) -> Self {
        Self { error_rate, locales: Locales::default() }
    }
}

/// The rerun of the replay itself, which is the first sample of the experiments.
pub struct FirstRerun<'a> {
    pub trial: Trial<'a>,
    pub has_diverged: bool,
}

pub fn experiment(trials: &Trials<'_>, settings: &VarySettings, first: FirstRerun<'_>) -> Result<Variation> {
    let error_rate = settings.error_rate.as_fraction();
    let outputs = &trials.run.spec().outputs;
    let has_compared_output =
        outputs.iter().any(|output| output.compare == Contract::Bytes || output.compare.looks_inside());
    if !has_compared_output || trial::job(trials.run)?.declaration().makes_links {
        let mut nothing = Variation { error_rate, ..Variation::default() };
        nothing.skip("anything", "it computes no output that is compared by bytes or content");
        return Ok(nothing);
    }

    let lab = Lab::new(trials, settings.error_rate);
    let borrowed = first.trial.borrowing.borrowed.clone();
    let replayed = lab.keep(first.trial)?;
    let mut found = Variation::default();
    if !replayed.has_failed() {
        borrowed::seek(&lab, &borrowed, &mut found)?;
    }
    let mut found = search::run(&lab, &settings.locales, &replayed, first.has_diverged, found)?;
    exact::try_on_causes(&lab, &mut found)?;
    Ok(Variation {
        error_rate,
        unexplained: first.has_diverged && !found.has_breaking_cause(),
        unreached: lab.unreached(),
        reruns: lab.reruns(),
        ..found
    })
}

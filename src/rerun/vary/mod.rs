//! Finds out what changes a stage's outputs, by changing one thing at a time.
//!
//! Invariant: a factor is blamed only if its effect repeats, and the control then gives what it gave before.
//! That way chance and clocks are never taken for it.
//!
//! Invariant: no experiment changes a verdict. Some use live files, which a verdict must not.

mod factors;
mod lab;
mod locales;
mod search;
mod undeclared;

use ledger_schema::body::{Contract, Sensitivity, Verdict};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use locales::Locales;

use self::{lab::Lab, search::CauseSearch};
use super::trial::{self, Trial, Trials};
use crate::base::error::Result;

/// What the experiments on one stage showed.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct Variation {
    /// What was found to change the outputs.
    pub causes: Vec<FoundCause>,
    /// The factors that changed nothing.
    pub no_effect: Vec<String>,
    /// The factors that the stage's spec fixes.
    pub pinned: Vec<String>,
    /// The factors that could not be tried.
    pub not_varied: Vec<UnvariedFactor>,
    /// Whether the replay diverged and no cause was found.
    pub unexplained: bool,
    /// How many times the stage was rerun, counting the replay itself.
    pub reruns: u32,
}

/// Something that changes a stage's outputs.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct FoundCause {
    /// The part that is signed with the verdict.
    #[serde(flatten)]
    pub sensitivity: Sensitivity,
    /// The gravest difference that it made. This quotes the output, and is not signed.
    pub difference: Option<String>,
}

/// A factor that no experiment could try.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct UnvariedFactor {
    /// The factor's name, or `anything`.
    pub factor: String,
    /// Why it could not be tried.
    pub reason: String,
}

/// The rerun of the replay itself, which is the first sample of the experiments.
pub struct FirstRerun<'a> {
    pub trial: Trial<'a>,
    pub has_diverged: bool,
    /// Whether every difference that broke a contract looks like a date or a time.
    pub looks_like_clock: bool,
}

const CLOCK: &str = "clock";
const PIN_CLOCK: &str = "leave the time out, or take it from SOURCE_DATE_EPOCH; use gzip -n and tar --mtime";

pub fn experiment(trials: &Trials<'_>, locales: &Locales, first: FirstRerun<'_>) -> Result<Variation> {
    let outputs = &trials.run.spec().outputs;
    let has_compared_output =
        outputs.iter().any(|output| output.compare == Contract::Bytes || output.compare.looks_inside());
    if !has_compared_output || trial::job(trials.run)?.declaration().makes_links {
        let mut nothing = Variation::default();
        nothing.skip("anything", "it computes no output that is compared by bytes or content");
        return Ok(nothing);
    }

    let lab = Lab::new(trials);
    let first_sample = lab.keep(first.trial)?;
    let mut found = CauseSearch::run(&lab, locales, first_sample, first.has_diverged)?;
    found.reruns = lab.reruns();

    let has_breaking_cause = found.causes.iter().any(|cause| !cause.sensitivity.verdict.passes());
    if first.has_diverged && !has_breaking_cause {
        if first.looks_like_clock {
            // A date changes too slowly for two reruns to differ in it.
            let evidence = "it repeats now, but differs from the record in what look like dates";
            found.causes.push(FoundCause::of_divergence(CLOCK, evidence, PIN_CLOCK));
        } else {
            found.unexplained = true;
        }
    }
    Ok(found)
}

impl Variation {
    fn skip(&mut self, factor: &str, reason: &str) {
        self.not_varied.push(UnvariedFactor { factor: factor.to_owned(), reason: reason.to_owned() });
    }

    fn blames(&self, name: &str) -> bool {
        self.causes.iter().any(|cause| cause.sensitivity.cause == name)
    }
}

impl FoundCause {
    /// Returns a cause that breaks the contract, and of which there is no difference to quote.
    fn of_divergence(name: &str, evidence: &str, pin: &str) -> Self {
        let sensitivity =
            Sensitivity::builder().cause(name).evidence(evidence).verdict(Verdict::Diverged).pin(pin).build();
        Self { sensitivity, difference: None }
    }
}

//! Finds out what changes a stage's outputs, by changing one thing at a time.
//!
//! Invariant: a factor is blamed only if its effect repeats, and the control then gives what it gave before.
//! Chance and clocks are so never taken for it.
//!
//! Invariant: no experiment changes a verdict. Some use live files, which a verdict must not.

mod factors;
mod lab;
mod locales;
mod undeclared;

use ledger_schema::body::{Contract, Sensitivity, Verdict};
use serde::{Deserialize, Serialize};

pub use locales::Locales;

use self::{
    factors::{Factor, Variant},
    lab::{Effect, Lab, Sample},
};
use super::trial::{Conditions, Trial, Trials};
use crate::{
    base::error::Result,
    host::environment::{pins, pins::HASH_SEED},
};

/// What the experiments on one stage showed.
#[derive(Default, Serialize, Deserialize)]
pub struct Variation {
    pub causes: Vec<Cause>,
    /// The factors that changed nothing.
    pub no_effect: Vec<String>,
    /// Those that the stage's spec fixes.
    pub pinned: Vec<String>,
    pub not_varied: Vec<Unvaried>,
    /// The replay diverged, and no cause was found.
    pub unexplained: bool,
    pub reruns: u32,
}

#[derive(Serialize, Deserialize)]
pub struct Cause {
    #[serde(flatten)]
    pub sensitivity: Sensitivity,
    /// The gravest difference that it made. This quotes the output, and is not signed.
    pub difference: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Unvaried {
    pub factor: String,
    pub reason: String,
}

/// The replay itself, which is the first sample.
pub struct First<'a> {
    pub trial: Trial<'a>,
    pub has_diverged: bool,
    pub looks_like_clock: bool,
}

const SEED_IT: &str = "seed every generator; if all are, look for a race, a clock or a temporary name";
const FREEZE_IT: &str = "leave the time out, or take it from SOURCE_DATE_EPOCH; use gzip -n and tar --mtime";

pub fn experiment(trials: &Trials<'_>, locales: &Locales, first: First<'_>) -> Result<Variation> {
    let mut search = Search { lab: Lab::new(trials), found: Variation::default() };
    let outputs = &trials.run.spec().outputs;
    let is_watched =
        outputs.iter().any(|output| output.compare == Contract::Bytes || output.compare.looks_inside());
    if !is_watched || trials.job()?.declaration().makes_links {
        search.skip("anything", "it computes no output that is compared by bytes or content");
        return Ok(search.found);
    }
    let sample = search.lab.keep(first.trial)?;
    search.run(sample, locales, first.has_diverged)?;
    let Search { lab, mut found } = search;
    if first.has_diverged && found.causes.iter().all(|cause| cause.sensitivity.verdict.passes()) {
        if first.looks_like_clock {
            let evidence = "it repeats now, but differs from the record in what look like dates";
            found.causes.push(Cause::bare("clock", evidence, FREEZE_IT));
        } else {
            found.unexplained = true;
        }
    }
    Ok(Variation { reruns: lab.reruns(), ..found })
}

struct Search<'a> {
    lab: Lab<'a>,
    found: Variation,
}

impl Search<'_> {
    fn run(&mut self, first: Sample, locales: &Locales, has_diverged: bool) -> Result<()> {
        let mut base = Conditions::default();
        let mut pair = [first, self.lab.sample_later(&Conditions { traced: has_diverged, ..base.clone() })?];
        if has_diverged && let Some((supplied, cause)) = undeclared::seek(&self.lab, &pair)? {
            self.found.causes.push(cause);
            base = supplied;
            pair = [self.lab.sample(&base)?, self.lab.sample_later(&base)?];
        }
        if pair.iter().all(Sample::has_failed) {
            self.skip("anything", "the rerun fails");
            return Ok(());
        }
        let unchanged = self.lab.effect(&pair[0], &pair[1], &[])?;

        // Python draws a new hash seed for each process, which would hide all else.
        let has_loose_seed = factors::has_loose_seed(self.lab.trials);
        if has_loose_seed {
            base.variables.extend(pins::set([(HASH_SEED, "0")]));
            let seeded = self.lab.sample(&base)?;
            let is_steady = unchanged.is_none() && self.lab.effect(&pair[0], &seeded, &[])?.is_none();
            let [_, second] = pair;
            pair = [seeded, if is_steady { second } else { self.lab.sample_later(&base)? }];
        }
        let [control, twin] = pair;
        let floors = self.lab.floors(&control, &twin)?;
        let noise = self.lab.effect(&control, &twin, &[])?;
        if let Some(noise) = &noise {
            self.blame_noise(noise, &base, &control)?;
        }

        let is_hidden = floors.iter().all(|&floor| floor == Verdict::Diverged);
        let seed_is_suspect = has_loose_seed && (unchanged.is_some() || !self.lab.is_as_recorded(&control));
        for factor in factors::all(self.lab.trials, locales, &base, seed_is_suspect)? {
            match factor {
                Factor::Pinned(name) => self.found.pinned.push(name.to_owned()),
                Factor::Fixed(name, reason) => self.skip(name, &reason),
                Factor::Free { name, .. }
                    if self.found.causes.iter().any(|cause| cause.sensitivity.cause == name) => {}
                Factor::Free { name, .. } if is_hidden => {
                    self.skip(name, "the output does not repeat, which hides all else")
                }
                Factor::Free { name, variants, pin } => {
                    self.vary(name, &variants, pin, (&base, &control), &floors)?
                }
            }
        }
        let has_cause = self.found.causes.iter().any(|cause| cause.sensitivity.cause != undeclared::CAUSE);
        if let Some(effect) = unchanged.filter(|_| !has_cause) {
            self.blame_chance(&effect, "two runs with nothing changed");
        }
        Ok(())
    }

    fn blame_noise(&mut self, noise: &Effect, base: &Conditions, control: &Sample) -> Result<()> {
        if !noise.is_clockwork
            && let Some(alone) = factors::single_threaded(self.lab.trials, base)
        {
            // Three that agree, where two did not, are no chance.
            let [a, b] = [self.lab.sample(&alone)?, self.lab.sample_later(&alone)?];
            if self.lab.effect(&a, &b, &[])?.is_none()
                && self.lab.effect(&a, &self.lab.sample(&alone)?, &[])?.is_none()
                && self.lab.effect(control, &self.lab.sample(base)?, &[])?.is_some()
            {
                let evidence = format!(
                    "between two runs with nothing changed, {}; with one thread, it repeats",
                    noise.words()
                );
                self.found.causes.push(noise.cause(factors::THREADS, evidence, factors::PIN_THREADS));
                return Ok(());
            }
        }
        self.blame_chance(noise, "two runs with nothing changed");
        Ok(())
    }

    fn blame_chance(&mut self, effect: &Effect, runs: &str) {
        let (name, pin) = if effect.is_clockwork { ("clock", FREEZE_IT) } else { ("randomness", SEED_IT) };
        if self.found.causes.iter().all(|cause| cause.sensitivity.cause != name) {
            self.found.causes.push(effect.cause(name, format!("between {runs}, {}", effect.words()), pin));
        }
    }

    fn vary(
        &mut self,
        name: &'static str,
        variants: &[Variant],
        pin: &str,
        (base, control): (&Conditions, &Sample),
        floors: &[Verdict],
    ) -> Result<()> {
        for Variant { words, conditions, may_fail } in variants {
            let sample = self.lab.sample(conditions)?;
            if *may_fail && sample.has_failed() {
                self.skip(name, &format!("it fails {words}"));
                return Ok(());
            }
            let Some(effect) = self.lab.effect(control, &sample, floors)? else { continue };
            let drift = match self.lab.effect(&sample, &self.lab.sample(conditions)?, floors)? {
                None => self.lab.effect(control, &self.lab.sample(base)?, floors)?,
                drift => drift,
            };
            if let Some(drift) = drift {
                self.blame_chance(&drift, "two later runs with nothing changed");
                self.skip(name, "the output does not repeat, which hides all else");
                return Ok(());
            }
            let restores = self.lab.is_as_recorded(&sample) && !self.lab.is_as_recorded(control);
            let evidence = format!(
                "{words}, {}{}",
                effect.words(),
                if restores { ", and is then as recorded" } else { "" }
            );
            self.found.causes.push(effect.cause(name, evidence, pin));
            return Ok(());
        }
        self.found.no_effect.push(name.to_owned());
        Ok(())
    }

    fn skip(&mut self, factor: &str, reason: &str) {
        self.found.not_varied.push(Unvaried { factor: factor.to_owned(), reason: reason.to_owned() });
    }
}

impl Cause {
    fn bare(name: &str, evidence: &str, pin: &str) -> Self {
        Self {
            sensitivity: Sensitivity::builder()
                .cause(name)
                .evidence(evidence)
                .verdict(Verdict::Diverged)
                .pin(pin)
                .build(),
            difference: None,
        }
    }
}

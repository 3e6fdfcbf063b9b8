//! The order of the experiments, and what each outcome is taken to show.

use ledger_schema::body::Verdict;

use super::{
    CLOCK, Locales, PIN_CLOCK, Variation,
    factors::{self, FactorVariant, RerunFactor},
    lab::{Effect, Lab, Sample, Twins},
    undeclared,
};
use crate::{
    base::error::Result,
    host::environment::{pins, pins::HASH_SEED},
    rerun::trial::Conditions,
};

const PIN_RANDOMNESS: &str = "seed every generator; if all are, look for a race, a clock or a temporary name";
const HIDDEN_BY_NOISE: &str = "the output does not repeat, which hides all else";

pub struct CauseSearch<'a> {
    lab: &'a Lab<'a>,
    /// The conditions that every experiment starts from.
    base: Conditions,
    found: Variation,
}

/// A sample under the base conditions, with which each experiment is compared.
struct ControlSample {
    sample: Sample,
    /// For each output, how far two samples are apart when nothing is changed. Only more than that is an effect.
    noise_floors: Vec<Verdict>,
}

impl<'a> CauseSearch<'a> {
    /// Runs all experiments. `first` is the sample of the replay itself.
    pub fn run(lab: &'a Lab<'a>, locales: &Locales, first: Sample, has_diverged: bool) -> Result<Variation> {
        let mut search = Self { lab, base: Conditions::default(), found: Variation::default() };
        let mut twins = search.repeat_with_all_inputs(first, has_diverged)?;
        if twins.have_both_failed() {
            search.found.skip("anything", "the rerun fails");
            return Ok(search.found);
        }
        let noise_as_recorded = lab.effect(&twins.first, &twins.second)?;

        // Python draws a new hash seed for each process, which would hide all else.
        let has_loose_seed = factors::has_loose_seed(lab.trials.run);
        if has_loose_seed {
            twins = search.fix_hash_seed(twins, noise_as_recorded.is_some())?;
        }
        let noise_floors = lab.noise_floors(&twins)?;
        if let Some(noise) = lab.effect(&twins.first, &twins.second)? {
            search.blame_noise(&noise, &twins.first)?;
        }

        let control = ControlSample { sample: twins.first, noise_floors };
        let seed_is_suspect =
            has_loose_seed && (noise_as_recorded.is_some() || !lab.is_as_recorded(&control.sample));
        for factor in factors::all(lab.trials, locales, &search.base, seed_is_suspect)? {
            search.try_factor(factor, &control)?;
        }

        // A missing input cannot explain why two reruns differed from each other.
        let explains_noise =
            search.found.causes.iter().any(|cause| cause.sensitivity.cause != undeclared::CAUSE);
        if let Some(noise) = noise_as_recorded
            && !explains_noise
        {
            search.blame_chance(&noise, "two runs with nothing changed");
        }
        Ok(search.found)
    }

    /// Repeats the replay. If it diverged for want of undeclared inputs, those join the base conditions, and both
    /// samples are taken again with them.
    fn repeat_with_all_inputs(&mut self, first: Sample, has_diverged: bool) -> Result<Twins> {
        let second = self.lab.sample_later(&Conditions { traced: has_diverged, ..Conditions::default() })?;
        let twins = Twins { first, second };
        if has_diverged && let Some(missing) = undeclared::seek(self.lab, &twins)? {
            self.found.causes.push(missing.cause);
            self.base = missing.cure;
            return self.lab.twins(&self.base);
        }
        Ok(twins)
    }

    /// Adds a fixed hash seed to the base conditions, and returns twins that stand for the new conditions.
    fn fix_hash_seed(&mut self, unseeded: Twins, did_differ: bool) -> Result<Twins> {
        self.base.variables.extend(pins::set([(HASH_SEED, "0")]));
        let seeded = self.lab.sample(&self.base)?;
        // If all three samples agree, one of the earlier ones will do, and saves a rerun.
        let all_agree = !did_differ && self.lab.agree(&unseeded.first, &seeded)?;
        let second = if all_agree { unseeded.second } else { self.lab.sample_later(&self.base)? };
        Ok(Twins { first: seeded, second })
    }

    /// Finds a cause for a difference between two runs with nothing changed: threads, or else a clock or chance.
    fn blame_noise(&mut self, noise: &Effect, control: &Sample) -> Result<()> {
        if !noise.looks_like_clock && self.one_thread_cures_noise(control)? {
            let evidence = format!(
                "between two runs with nothing changed, {}; with one thread, it repeats",
                noise.words()
            );
            self.found.causes.push(noise.cause(factors::THREADS, evidence, factors::PIN_THREADS));
        } else {
            self.blame_chance(noise, "two runs with nothing changed");
        }
        Ok(())
    }

    /// Says whether three runs on one thread agree, while a further one on many threads differs again. That is
    /// too much for chance.
    fn one_thread_cures_noise(&self, control: &Sample) -> Result<bool> {
        let lab = self.lab;
        let Some(one_thread) = factors::single_threaded(lab.trials, &self.base) else { return Ok(false) };
        let twins = lab.twins(&one_thread)?;
        if !lab.agree(&twins.first, &twins.second)? {
            return Ok(false);
        }
        let third = lab.sample(&one_thread)?;
        if !lab.agree(&twins.first, &third)? {
            return Ok(false);
        }
        let many_threads = lab.sample(&self.base)?;
        Ok(!lab.agree(control, &many_threads)?)
    }

    /// Blames a clock or randomness, unless that has been blamed already. `runs` names the runs that differed.
    fn blame_chance(&mut self, effect: &Effect, runs: &str) {
        let (name, pin) =
            if effect.looks_like_clock { (CLOCK, PIN_CLOCK) } else { ("randomness", PIN_RANDOMNESS) };
        if !self.found.blames(name) {
            self.found.causes.push(effect.cause(name, format!("between {runs}, {}", effect.words()), pin));
        }
    }

    fn try_factor(&mut self, factor: RerunFactor, control: &ControlSample) -> Result<()> {
        match factor {
            RerunFactor::Pinned { name } => self.found.pinned.push(name.to_owned()),
            RerunFactor::Unchangeable { name, reason } => self.found.skip(name, reason),
            // The search for the cause of noise may have blamed the threads already.
            RerunFactor::Free { name, .. } if self.found.blames(name) => {}
            RerunFactor::Free { name, variants, pin } => {
                if control.noise_floors.iter().all(|&floor| floor == Verdict::Diverged) {
                    self.found.skip(name, HIDDEN_BY_NOISE);
                } else {
                    self.try_variants(name, &variants, pin, control)?;
                }
            }
        }
        Ok(())
    }

    /// Tries the variants of one factor until one has an effect.
    fn try_variants(
        &mut self,
        name: &str,
        variants: &[FactorVariant],
        pin: &str,
        control: &ControlSample,
    ) -> Result<()> {
        for FactorVariant { words, conditions, may_fail } in variants {
            let sample = self.lab.sample(conditions)?;
            if *may_fail && sample.has_failed() {
                self.found.skip(name, &format!("it fails {words}"));
                return Ok(());
            }
            let Some(effect) = self.lab.effect_above(&control.noise_floors, &control.sample, &sample)? else {
                continue;
            };
            if let Some(drift) = self.find_drift(conditions, &sample, control)? {
                self.blame_chance(&drift, "two later runs with nothing changed");
                self.found.skip(name, HIDDEN_BY_NOISE);
                return Ok(());
            }
            let mut evidence = format!("{words}, {}", effect.words());
            if self.lab.is_as_recorded(&sample) && !self.lab.is_as_recorded(&control.sample) {
                evidence.push_str(", and is then as recorded");
            }
            self.found.causes.push(effect.cause(name, evidence, pin));
            return Ok(());
        }
        self.found.no_effect.push(name.to_owned());
        Ok(())
    }

    /// Repeats an experiment, and then the control. Returns how either differs from its earlier sample.
    fn find_drift(
        &self,
        conditions: &Conditions,
        sample: &Sample,
        control: &ControlSample,
    ) -> Result<Option<Effect>> {
        let sample_again = self.lab.sample(conditions)?;
        if let Some(drift) = self.lab.effect_above(&control.noise_floors, sample, &sample_again)? {
            return Ok(Some(drift));
        }
        let control_again = self.lab.sample(&self.base)?;
        self.lab.effect_above(&control.noise_floors, &control.sample, &control_again)
    }
}

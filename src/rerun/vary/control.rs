//! The control: the reruns with nothing changed, against which each factor is tested.

use ledger_schema::body::{Contract, Verdict};

use super::{
    effect::{Effect, OutputSpot},
    lab::{Lab, Sample},
    significance::{TestArm, TestOutcome},
};
use crate::{base::error::Result, rerun::trial::Conditions};

/// This many samples that differ are kept, to try a contract on. Outputs may be large.
const MOST_KEPT_SAMPLES: usize = 4;
/// A test that ends because a control has shown new noise is begun again, up to this many times in all.
const MOST_ATTEMPTS: usize = 3;

/// What is known of the reruns under one set of conditions.
pub struct ControlGroup<'a> {
    pub lab: &'a Lab<'a>,
    pub conditions: Conditions,
    /// Every other sample is compared with this one.
    pub reference: Sample,
    /// All that has differed between two runs of the group. No factor is blamed for a change there.
    pub noise: Effect,
    /// The part of the noise that was seen between two runs which were told just the same times.
    pub clockless_noise: Effect,
    /// Some of the runs that showed noise.
    pub noisy_samples: Vec<Sample>,
    /// All that the clock changes. No other factor is blamed for a change there, because any factor may make a
    /// program read the clock once more, and so move a clock that ticks in steps.
    pub clockwork: Effect,
}

/// What the test of one variant showed.
pub enum FactorFinding {
    NoEffect,
    Confirmed(ConfirmedEffect),
    /// What seemed to be an effect also happens with nothing changed.
    Noise,
    /// This effect was seen, but too seldom to be told from chance.
    TooRare(Effect),
}

pub struct ConfirmedEffect {
    pub effect: Effect,
    /// Some of the treated runs that differed.
    pub samples: Vec<Sample>,
    /// How many reruns the test took.
    pub reruns: u32,
    /// Whether every treated run differed.
    pub is_steady: bool,
}

impl<'a> ControlGroup<'a> {
    /// Makes a group of `reference`, which was taken under `conditions`, and of one more run.
    pub fn around(lab: &'a Lab<'a>, conditions: Conditions, reference: Sample) -> Result<Self> {
        // Two runs within one tick of a real clock would not show that the output has the time in it.
        if reference.clock_readings.is_none() {
            lab.await_clock_tick();
        }
        let mut group = Self {
            lab,
            conditions,
            reference,
            noise: Effect::default(),
            clockless_noise: Effect::default(),
            noisy_samples: Vec::new(),
            clockwork: Effect::default(),
        };
        group.repeat()?;
        Ok(group)
    }

    /// Makes a group of two runs under other conditions. What is known of the clock holds for it too.
    pub fn under(&self, conditions: Conditions) -> Result<Self> {
        let reference = self.lab.sample(&conditions)?;
        let group = Self::around(self.lab, conditions, reference)?;
        Ok(Self { clockwork: self.clockwork.clone(), ..group })
    }

    /// Adds a run to the group. Returns all in which it differs from the reference.
    pub fn repeat(&mut self) -> Result<Effect> {
        let sample = self.lab.sample(&self.conditions)?;
        let difference = self.whole_difference(&sample)?;
        self.noise.extend(&difference);
        if sample.clock_readings.is_some() && sample.clock_readings == self.reference.clock_readings {
            self.clockless_noise.extend(&difference);
        }
        if !difference.is_empty() && self.noisy_samples.len() < MOST_KEPT_SAMPLES {
            self.noisy_samples.push(sample);
        }
        Ok(difference)
    }

    /// Returns all in which a sample differs from the reference, noise included.
    pub fn whole_difference(&self, sample: &Sample) -> Result<Effect> {
        Effect::between(self.lab.outputs(), &self.reference, sample)
    }

    /// Returns the changes that no factor can be blamed for: the noise, and the work of the clock.
    pub fn background(&self) -> Effect {
        let mut background = self.noise.clone();
        background.extend(&self.clockwork);
        background
    }

    /// Returns how a sample differs from the reference, apart from the background.
    pub fn effect_of(&self, sample: &Sample) -> Result<Effect> {
        Ok(self.whole_difference(sample)?.beyond(&self.background()))
    }

    /// Returns the noise that does not come from reading the clock more or less often.
    pub fn unexplained_noise(&self) -> Effect {
        let mut noise = self.noise.beyond(&self.clockwork);
        noise.extend(&self.clockless_noise);
        noise
    }

    /// Says whether any change in any output would be a part of `background`.
    pub fn is_all_hidden_by(&self, background: &Effect) -> bool {
        self.lab.outputs().iter().enumerate().all(|(position, declared)| {
            declared.compare == Contract::Observed
                || background.covers(&OutputSpot::whole(position), Verdict::Diverged)
        })
    }

    /// Finds out whether the conditions `treated` change the outputs. `first` is a sample that was taken under them.
    /// That sample only raises the suspicion, and does not count in the test.
    pub fn examine(&mut self, treated: &Conditions, first: &Sample) -> Result<FactorFinding> {
        let mut suspected = self.effect_of(first)?;
        if suspected.is_empty() {
            return Ok(FactorFinding::NoEffect);
        }
        for _ in 0..MOST_ATTEMPTS {
            let background = self.background();
            match self.test(treated, suspected.clone(), |difference| difference.beyond(&background))? {
                // The new noise may lie beside a true effect.
                FactorFinding::Noise => suspected = suspected.beyond(&self.background()),
                finding => return Ok(finding),
            }
            if suspected.is_empty() {
                break;
            }
        }
        Ok(FactorFinding::Noise)
    }

    /// Tests whether the conditions `treated` have the `suspected` effect. `telling` picks the changes that count out
    /// of a run's whole difference, in the same way for treated runs and for controls.
    pub fn test(
        &mut self,
        treated: &Conditions,
        suspected: Effect,
        telling: impl Fn(&Effect) -> Effect,
    ) -> Result<FactorFinding> {
        let lab = self.lab;
        let mut effect = suspected;
        let mut samples = Vec::new();
        let outcome = lab.tests.test(|arm| {
            if arm == TestArm::Control {
                return Ok(!telling(&self.repeat()?).is_empty());
            }
            let sample = lab.sample(treated)?;
            let seen = telling(&self.whole_difference(&sample)?);
            if seen.is_empty() {
                return Ok(false);
            }
            // A spot that stays as it was in some treated runs may be noise that no control has shown yet.
            let seen_each_time = effect.within(&seen);
            if !seen_each_time.is_empty() {
                effect = seen_each_time;
            }
            if samples.len() < MOST_KEPT_SAMPLES {
                samples.push(sample);
            }
            Ok(true)
        })?;
        Ok(match outcome {
            TestOutcome::Confirmed { reruns, is_steady } => {
                // The coin may have chosen only controls, and a contract needs a sample to be tried on.
                if samples.is_empty() {
                    samples.push(lab.sample(treated)?);
                }
                FactorFinding::Confirmed(ConfirmedEffect { effect, samples, reruns, is_steady })
            }
            TestOutcome::ControlDiffered => FactorFinding::Noise,
            TestOutcome::TooRare => FactorFinding::TooRare(effect),
        })
    }
}

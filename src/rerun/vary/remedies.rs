//! Tries the settings that could pin a cause.
//!
//! Invariant: a setting is suggested only after it was seen to work. A change to the user's program cannot be tried,
//! and is marked so.

use super::{control::ControlGroup, effect::Effect, lab::Lab};
use crate::{
    base::error::Result,
    host::environment::pins::{self, Pins},
    rerun::trial::Conditions,
};

/// How often a setting must work against an effect that comes and goes.
const REPEATS_OF_UNSTEADY_EFFECT: usize = 6;

/// The ways in which the user might deal with one cause.
pub struct Remedy {
    /// These are tried in turn.
    pub settings: Vec<PinSetting>,
    /// What to change in the program, if no setting works.
    pub by_hand: &'static str,
    /// Whether a value that this cause changes only describes the run, and so may be called volatile.
    pub allows_volatile: bool,
}

impl Remedy {
    pub fn by_hand(advice: &'static str) -> Self {
        Self { settings: Vec::new(), by_hand: advice, allows_volatile: false }
    }

    pub fn or(self, settings: Vec<PinSetting>) -> Self {
        Self { settings, ..self }
    }

    pub fn or_volatile(self) -> Self {
        Self { allows_volatile: true, ..self }
    }
}

/// Keys of a stage that fix a factor.
pub struct PinSetting {
    /// The keys, as the user would write them.
    pub text: String,
    variables: Pins,
    umask: Option<u32>,
    /// Whether the variables are only defaults, which the stage's own `env` overrides.
    is_preset: bool,
}

impl PinSetting {
    pub fn variables(pairs: &[(&str, &str)]) -> Self {
        let mut assignments = Vec::new();
        for (name, value) in pairs {
            let is_number = value.parse::<u64>().is_ok();
            assignments.push(if is_number {
                format!("{name} = {value}")
            } else {
                format!("{name} = {value:?}")
            });
        }
        let text = format!("env = {{ {} }}", assignments.join(", "));
        Self { text, variables: pins::set(pairs.iter().copied()), umask: None, is_preset: false }
    }

    /// Returns the variable from which many tools take the time in place of the clock's.
    pub fn source_date() -> Self {
        Self::variables(&[("SOURCE_DATE_EPOCH", "315532800")])
    }

    pub fn umask() -> Self {
        let text = format!("umask = \"{:03o}\"", pins::UMASK);
        Self { text, variables: Pins::new(), umask: Some(pins::UMASK), is_preset: false }
    }

    pub fn deterministic() -> Self {
        let text = "deterministic = true".to_owned();
        Self { text, variables: pins::preset(), umask: Some(pins::UMASK), is_preset: true }
    }

    /// Returns the conditions that a stage with this setting would have where one without it has `conditions`.
    fn applied_to(&self, lab: &Lab<'_>, conditions: &Conditions) -> Conditions {
        let mut pinned = conditions.clone();
        for (name, value) in &self.variables {
            let is_overridden = self.is_preset && lab.trials.run.spec().variables.contains_key(name);
            if !is_overridden {
                pinned.variables.insert(name.clone(), value.clone());
            }
        }
        if self.umask.is_some() {
            pinned.umask = self.umask;
        }
        pinned
    }

    /// Says whether, with this setting, the stage succeeds and gives the same under the control's conditions as under
    /// `treated`. Changes that lie outside `effect` are not held against the setting.
    pub fn removes(
        &self,
        effect: &Effect,
        control: &ControlGroup<'_>,
        treated: &Conditions,
        is_steady: bool,
    ) -> Result<bool> {
        let lab = control.lab;
        let reference = lab.sample(&self.applied_to(lab, &control.conditions))?;
        if reference.has_failed() {
            return Ok(false);
        }
        let repeats = if is_steady { 1 } else { REPEATS_OF_UNSTEADY_EFFECT };
        for _ in 0..repeats {
            let sample = lab.sample(&self.applied_to(lab, treated))?;
            let difference = Effect::between(lab.outputs(), &reference, &sample)?;
            // The setting fails if a change is left in a spot of the effect, or if a new one comes in its place.
            if !difference.within(effect).is_empty() || !difference.beyond(&control.background()).is_empty() {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

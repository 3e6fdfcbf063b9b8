//! What the experiments on one stage showed, in the form in which it is reported.

use ledger_schema::body::{Output, Sensitivity, Verdict};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    contracts,
    control::{ConfirmedEffect, ControlGroup},
    effect::Effect,
    exact::ExactTried,
    factors::FactorVariant,
    lab::Lab,
    remedies::Remedy,
};
use crate::{base::error::Result, rerun::trial::Conditions, store::objects::Secrets};

/// This stands in place of a cause's name where reruns were seen to differ, and no experiment showed why.
const NOT_ESTABLISHED: &str = "not-established";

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
    /// The factors that were tried, and could be neither blamed nor cleared.
    pub not_established: Vec<UnvariedFactor>,
    /// The programs that may have seen the real clock, host or listings in spite of the experiments, and why.
    pub unreached: Vec<String>,
    /// The greatest chance that any innocent factor is among the causes.
    pub error_rate: f64,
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
    /// How many reruns, treated ones and controls in random order, confirmed it. It is null if it needed no such test.
    pub confirming_reruns: Option<u32>,
    /// Whether the pin was seen to work. If not, it is advice on what to change by hand.
    pub pin_tried: bool,
    /// What came of trying exact arithmetic against it. It is absent if that was not tried.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exact: Option<ExactTried>,
    /// The changes that it was found to make.
    #[serde(skip)]
    pub(super) effect: Effect,
    /// The stage's outputs under the suggested contract.
    #[serde(skip)]
    pub(super) looser_outputs: Option<Vec<Output>>,
    /// Two sets of conditions that differ just in this cause.
    #[serde(skip)]
    pub(super) pair: Option<[Conditions; 2]>,
}

/// A factor about which the experiments say nothing.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct UnvariedFactor {
    /// The factor's name, or `anything`.
    pub factor: String,
    /// Why nothing can be said.
    pub reason: String,
}

impl Variation {
    pub(super) fn skip(&mut self, factor: &str, reason: &str) {
        self.not_varied.push(UnvariedFactor { factor: factor.to_owned(), reason: reason.to_owned() });
    }

    pub(super) fn leave_open(&mut self, factor: &str, reason: &str) {
        self.not_established.push(UnvariedFactor { factor: factor.to_owned(), reason: reason.to_owned() });
    }

    pub(super) fn blames(&self, name: &str) -> bool {
        self.causes.iter().any(|cause| cause.sensitivity.cause == name)
    }

    /// Says whether a cause has been found that could explain a divergence.
    pub(super) fn has_breaking_cause(&self) -> bool {
        self.causes.iter().any(|cause| cause.is_established() && !cause.sensitivity.verdict.passes())
    }
}

impl FoundCause {
    /// Says whether this names a cause. Otherwise it only tells that reruns differed.
    pub fn is_established(&self) -> bool {
        self.sensitivity.cause != NOT_ESTABLISHED
    }

    /// Returns a cause that breaks the contract, and of which there is no difference to quote.
    pub(super) fn of_divergence(name: &str, evidence: &str, pin: &str) -> Self {
        Self::of(
            Sensitivity::builder().cause(name).evidence(evidence).verdict(Verdict::Diverged).pin(pin).build(),
        )
    }

    fn of(sensitivity: Sensitivity) -> Self {
        Self {
            sensitivity,
            difference: None,
            confirming_reruns: None,
            pin_tried: false,
            exact: None,
            effect: Effect::default(),
            looser_outputs: None,
            pair: None,
        }
    }

    /// Returns the cause `name` as the reason for an effect that was seen `when`, with no remedy yet.
    pub(super) fn of_effect(lab: &Lab<'_>, name: &str, when: &str, effect: &Effect) -> Result<Self> {
        let outputs = lab.outputs();
        let evidence = format!("{when}, {}", effect.words(outputs));
        let sensitivity =
            Sensitivity::builder().cause(name).evidence(evidence).verdict(effect.verdict(outputs));
        let mut cause = Self { effect: effect.clone(), ..Self::of(sensitivity.build()) };
        if let Some((_, change)) = effect.gravest(outputs)
            && let Some(difference) = &change.difference
        {
            let secrets = Secrets::from_environment(&lab.trials.run.spec().secrets, None)?;
            cause.difference = Some(secrets.masked(&difference.to_string()));
        }
        Ok(cause)
    }

    /// Reports an effect whose cause is unknown. It fails the replay like any other that breaks a contract.
    pub(super) fn not_established(lab: &Lab<'_>, when: &str, effect: &Effect, why: &str) -> Result<Self> {
        let mut cause = Self::of_effect(lab, NOT_ESTABLISHED, when, effect)?;
        cause.sensitivity.evidence += &format!("; {why}");
        Ok(cause)
    }

    /// Blames the factor `name` for the confirmed effect of one of its variants, and tries each part of the remedy.
    pub(super) fn of_factor(
        control: &ControlGroup<'_>,
        name: &str,
        variant: &FactorVariant,
        confirmed: &ConfirmedEffect,
        remedy: &Remedy,
    ) -> Result<Self> {
        let lab = control.lab;
        let ConfirmedEffect { effect, samples, reruns, is_steady } = confirmed;
        let mut cause = Self::of_effect(lab, name, &variant.words, effect)?;
        cause.confirming_reruns = Some(*reruns);
        cause.pair = Some([control.conditions.clone(), variant.conditions.clone()]);
        if !is_steady {
            cause.sensitivity.evidence += " in some runs";
        } else if samples.iter().all(|sample| lab.is_as_recorded(sample))
            && !lab.is_as_recorded(&control.reference)
        {
            cause.sensitivity.evidence += ", and is then as recorded";
        }

        cause.sensitivity.pin = Some(remedy.by_hand.to_owned());
        for setting in &remedy.settings {
            if setting.removes(effect, control, &variant.conditions, *is_steady)? {
                cause.sensitivity.pin = Some(setting.text.clone());
                cause.pin_tried = true;
                break;
            }
        }
        cause.suggest(lab, contracts::looser_outputs(control, effect, samples, remedy.allows_volatile)?);
        Ok(cause)
    }

    /// Suggests the contracts of `looser_outputs`, or with `None`, no change of contract.
    pub(super) fn suggest(&mut self, lab: &Lab<'_>, looser_outputs: Option<Vec<Output>>) {
        self.sensitivity.contract =
            looser_outputs.as_ref().map(|looser| contracts::toml_line(lab.outputs(), looser));
        self.looser_outputs = looser_outputs;
    }
}

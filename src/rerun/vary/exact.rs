//! Tries whether exact arithmetic would take away a cause that lies in the hardware.

use ledger_schema::body::Verdict;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Variation,
    effect::Effect,
    factors::{DEVICE, INSTRUCTIONS, THREADS},
    lab::Lab,
    surroundings::CPU_COUNT,
};
use crate::{
    base::{error::Result, os::signals},
    rerun::trial::Conditions,
    store::objects::Secrets,
};

/// The causes that exact arithmetic may take away.
const CAUSES: [&str; 4] = [THREADS, INSTRUCTIONS, CPU_COUNT, DEVICE];

/// What came of two reruns under exact arithmetic, one with a cause and one without it.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(tag = "outcome", rename_all = "kebab-case")]
pub enum ExactTried {
    /// They gave the same.
    Agrees,
    /// They gave the same content, in other bytes.
    AgreesInContent,
    /// They still differed.
    Differs,
    /// The arithmetic does not cover the program.
    Refused {
        /// This names the operator, and the program's line.
        reason: String,
    },
    /// One of them failed, or could not be made.
    Failed {
        /// Why it did.
        reason: String,
    },
}

/// Tries exact arithmetic on each cause of that sort which breaks a contract.
pub fn try_on_causes(lab: &Lab<'_>, found: &mut Variation) -> Result<()> {
    let run = lab.trials.run;
    // The packages of an image are not recorded, so only a rerun can tell whether it has torch.
    let may_use_torch = run.started.environment.packages.contains_key("torch")
        || run.spec().steps.is_some()
        || run.started.image.is_some();
    if !lab.is_command() || !may_use_torch || run.spec().exact.is_some() {
        return Ok(());
    }
    let secrets = Secrets::from_environment(&run.spec().secrets, None)?;
    for cause in &mut found.causes {
        let sensitivity = &cause.sensitivity;
        if sensitivity.verdict.passes() || !CAUSES.contains(&sensitivity.cause.as_str()) {
            continue;
        }
        let Some(pair) = &cause.pair else { continue };
        cause.exact = match try_pair(lab, pair, &cause.effect) {
            Ok(tried) => tried,
            // This is only advice, so its failure must not cost what the experiments have found.
            Err(error) => {
                signals::check()?;
                Some(ExactTried::Failed { reason: secrets.masked(&error.to_string()) })
            }
        };
    }
    Ok(())
}

/// Returns `None` if nothing computes under exact arithmetic, as in a program without torch.
fn try_pair(lab: &Lab<'_>, pair: &[Conditions; 2], effect: &Effect) -> Result<Option<ExactTried>> {
    let mut samples = Vec::new();
    for conditions in pair {
        let sample = lab.sample(&Conditions { exact: true, ..conditions.clone() })?;
        if let Some(reason) = &sample.exact.refusal {
            return Ok(Some(ExactTried::Refused { reason: reason.clone() }));
        }
        if let Err(error) = &sample.outputs {
            return Ok(Some(ExactTried::Failed { reason: error.to_string() }));
        }
        if !sample.exact.has_computed() {
            return Ok(None);
        }
        samples.push(sample);
    }

    // What differs outside the cause's effect has other causes, which are reported by themselves.
    let left = Effect::between(lab.outputs(), &samples[0], &samples[1])?.within(effect);
    Ok(Some(if left.is_empty() {
        ExactTried::Agrees
    } else if left.changes().all(|(_, change)| change.verdict <= Verdict::SameContent) {
        ExactTried::AgreesInContent
    } else {
        ExactTried::Differs
    }))
}

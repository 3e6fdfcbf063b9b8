//! Narrows the first diverging step down to an operator. The record lists only the operators of step 0, so this needs
//! two reruns that part from each other.

use ledger_schema::body::PartingOperator;

use super::Variation;
use crate::{
    base::error::Result,
    rerun::{
        steps::{StepFindings, StepTask, parting_operator},
        trial::{Conditions, Trials},
    },
};

/// Tries two plain reruns, and then a pair for each cause that was found. Returns the operator, and how the reruns
/// that parted there differed.
pub fn narrow(
    trials: &Trials<'_>,
    variation: &Variation,
    step: u64,
) -> Result<Option<(PartingOperator, String)>> {
    let plain = [Conditions::default(), Conditions::default()];
    if let Some(operator) = parting_of(trials, &plain, step)? {
        return Ok(Some((operator, "with nothing changed".to_owned())));
    }
    for cause in &variation.causes {
        if let Some(pair) = &cause.pair
            && let Some(operator) = parting_of(trials, pair, step)?
        {
            return Ok(Some((operator, format!("that differ in {}", cause.sensitivity.cause))));
        }
    }
    Ok(None)
}

fn parting_of(trials: &Trials<'_>, pair: &[Conditions; 2], mut step: u64) -> Result<Option<PartingOperator>> {
    // The two may part before the step at which the record did. They are then probed again at that earlier one.
    for _ in 0..2 {
        let first = probe(trials, &pair[0], step)?;
        let second = probe(trials, &pair[1], step)?;
        match first_difference(&first, &second) {
            None => return Ok(None),
            Some(earlier) if earlier < step => step = earlier,
            Some(_) => {
                let ranks = first.probed.values().zip(second.probed.values());
                let found = ranks.filter_map(|((_, one), (_, other))| parting_operator(step, one, other));
                return Ok(found.min_by_key(|operator| !operator.inputs_equal));
            }
        }
    }
    Ok(None)
}

fn probe(trials: &Trials<'_>, conditions: &Conditions, step: u64) -> Result<StepFindings> {
    (trials.show)(&format!("listing the operators of step {step}"));
    let trial = trials.run(&Conditions { steps: StepTask::Probe { step }, ..conditions.clone() })?;
    Ok(trial.steps)
}

fn first_difference(first: &StepFindings, second: &StepFindings) -> Option<u64> {
    let mut earliest = Vec::new();
    for ((one, _), (other, _)) in first.probed.values().zip(second.probed.values()) {
        let differing = one.iter().zip(other).find(|(one, other)| one.digests.state != other.digests.state);
        earliest.extend(differing.map(|(one, _)| one.number()));
    }
    earliest.into_iter().min()
}

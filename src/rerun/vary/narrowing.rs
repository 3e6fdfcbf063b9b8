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

/// What pairs of reruns have shown.
pub struct Narrowed {
    pub operator: Option<PartingOperator>,
    /// Which pair parted there, or why there is no operator.
    pub clue: String,
}

/// How two reruns went, up to some step.
enum PairEnding {
    Agreed,
    /// They parted. The operator is unknown if they have no lists.
    Parted(Option<PartingOperator>),
    /// One of them did not come to the step.
    Failed,
}

/// Tries two plain reruns, and then a pair for each cause that was found.
pub fn narrow(trials: &Trials<'_>, variation: &Variation, step: u64) -> Result<Narrowed> {
    let plain = [Conditions::default(), Conditions::default()];
    let mut pairs = vec![(&plain, "with nothing changed".to_owned())];
    for cause in &variation.causes {
        if let Some(pair) = &cause.pair {
            pairs.push((pair, format!("that differ in {}", cause.sensitivity.cause)));
        }
    }

    let mut clue =
        format!("no two reruns part from each other by step {step}, so the recorded run did something else");
    for (pair, how) in pairs {
        match try_pair(trials, pair, step)? {
            PairEnding::Parted(Some(operator)) => {
                let clue = format!("the operator is that at which two reruns {how} part from each other");
                return Ok(Narrowed { operator: Some(operator), clue });
            }
            PairEnding::Parted(None) => {
                clue = format!("two reruns {how} part from each other, but in no listed operator")
            }
            PairEnding::Failed => {
                clue = format!("the operator was not found, because a rerun did not come to step {step}")
            }
            PairEnding::Agreed => {}
        }
    }
    Ok(Narrowed { operator: None, clue })
}

fn try_pair(trials: &Trials<'_>, pair: &[Conditions; 2], mut step: u64) -> Result<PairEnding> {
    // The two may part before the step at which the record did. They are then probed again at that earlier one.
    for _ in 0..2 {
        let (Some(first), Some(second)) = (probe(trials, &pair[0], step)?, probe(trials, &pair[1], step)?)
        else {
            return Ok(PairEnding::Failed);
        };
        match first_difference(&first, &second) {
            None => return Ok(PairEnding::Agreed),
            Some(earlier) if earlier < step => step = earlier,
            Some(_) => {
                let ranks = first.probed.values().zip(second.probed.values());
                let found = ranks.filter_map(|((_, one), (_, other))| parting_operator(step, one, other));
                return Ok(PairEnding::Parted(found.min_by_key(|operator| !operator.inputs_equal)));
            }
        }
    }
    Ok(PairEnding::Parted(None))
}

/// Reruns up to `step`. Returns `None` if the rerun ended before.
fn probe(trials: &Trials<'_>, conditions: &Conditions, step: u64) -> Result<Option<StepFindings>> {
    (trials.show)(&format!("listing the operators of step {step}"));
    let found = trials.run(&Conditions { steps: StepTask::Probe { step }, ..conditions.clone() })?.steps;
    let has_arrived =
        found.probed.values().any(|(steps, _)| steps.last().is_some_and(|last| last.number() == step));
    Ok(if has_arrived { Some(found) } else { None })
}

fn first_difference(first: &StepFindings, second: &StepFindings) -> Option<u64> {
    let mut earliest = Vec::new();
    for ((one, _), (other, _)) in first.probed.values().zip(second.probed.values()) {
        let differing = one.iter().zip(other).find(|(one, other)| one.digests.state != other.digests.state);
        earliest.extend(differing.map(|(one, _)| one.number()));
    }
    earliest.into_iter().min()
}

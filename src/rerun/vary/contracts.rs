//! Finds the strictest contracts that allow the effect of a cause.
//!
//! Invariant: a contract is suggested only after reruns that show the effect have passed under it, and it makes no
//! value volatile that the cause was not seen to change.

use std::collections::BTreeSet;

use ledger_schema::body::{Contract, Output, Verdict};

use super::{
    control::ControlGroup,
    effect::{self, Effect, OutputSpot},
    lab::{Lab, Sample},
};
use crate::{
    base::error::Result,
    formats::diff::{self, FileComparison, Terms, advice, version},
    rerun::{RerunError, trial::PlacedScan},
};

/// A contract with more volatile values than this would leave too little to compare.
const MOST_VOLATILE_VALUES: usize = 16;

/// Returns the stage's outputs with the strictest contracts that allow `effect`, or `None` if no sensible ones do.
/// Each of `samples` shows the effect, and is compared with the control's reference under those contracts.
pub fn looser_outputs(
    control: &ControlGroup<'_>,
    effect: &Effect,
    samples: &[Sample],
    allows_volatile: bool,
) -> Result<Option<Vec<Output>>> {
    let mut outputs = control.lab.outputs().to_vec();
    if effect.covers(&OutputSpot::Success, Verdict::Diverged) || effect.verdict(&outputs).passes() {
        return Ok(None);
    }
    for position in 0..outputs.len() {
        let on_output = effect.filtered(|spot, _| spot.output() == Some(position));
        if on_output.verdict(&outputs).passes() {
            continue;
        }
        let Ok(reference) = &control.reference.outputs else { return Ok(None) };
        let declared = &outputs[position];
        let mut comparisons = Vec::new();
        for sample in samples {
            if let Ok(written) = &sample.outputs {
                comparisons.extend(effect::compare(declared, &reference[position], &written[position])?);
            }
        }

        let mut candidates = candidates(declared, &comparisons);
        if allows_volatile {
            // A tolerance would take two times for one number that was rounded in two ways.
            candidates.retain(|candidate| candidate.compare == Contract::Content);
            candidates.extend(with_volatile_values(
                declared,
                &reference[position],
                &on_output,
                &comparisons,
            )?);
        }
        let mut has_passed = false;
        for candidate in candidates {
            outputs[position] = candidate;
            has_passed = allows(&outputs, &on_output, &control.reference, samples)?;
            if has_passed {
                break;
            }
        }
        if !has_passed {
            return Ok(None);
        }
    }
    Ok(Some(outputs))
}

/// Returns the contracts that may allow what the comparisons show in one output: `content`, and then tolerances.
fn candidates(declared: &Output, comparisons: &[FileComparison]) -> Vec<Output> {
    let mut contracts = Vec::new();
    if declared.compare == Contract::Bytes {
        contracts.push(Contract::Content);
    }
    for comparison in comparisons {
        if let Some(tolerance) = advice::covering_tolerance(comparison)
            && !contracts.contains(&Contract::Tolerance(tolerance))
        {
            contracts.push(Contract::Tolerance(tolerance));
        }
    }
    let mut candidates = Vec::new();
    for contract in contracts {
        let mut candidate = declared.clone();
        candidate.compare = contract;
        candidates.push(candidate);
    }
    candidates
}

/// Returns an output in which the values that `effect` changes are volatile, unless it changes more than values.
/// `written` is one version of the output, and `comparisons` are of that one with others.
fn with_volatile_values(
    declared: &Output,
    written: &PlacedScan,
    effect: &Effect,
    comparisons: &[FileComparison],
) -> Result<Option<Output>> {
    let mut patterns = BTreeSet::new();
    for (spot, change) in effect.changes() {
        if change.verdict == Verdict::Diverged {
            match spot {
                OutputSpot::Part { pointer, .. } if !pointer.is_empty() => patterns.insert(pointer.clone()),
                _ => return Ok(None),
            };
        }
    }
    let mut pointers = Vec::new();
    for pattern in patterns {
        pointers.extend(narrowed(pattern, written, comparisons)?);
    }
    if pointers.len() > MOST_VOLATILE_VALUES {
        return Ok(None);
    }

    let mut output = declared.clone();
    output.volatile.extend(pointers);
    if output.compare == Contract::Bytes {
        output.compare = Contract::Content;
    }
    Ok(Some(output))
}

/// Returns `pattern` if all values that it matches have changed, and otherwise the pointers of those that have. In
/// `[loss, time]`, the pattern `/*` would hide the loss too.
fn narrowed(pattern: String, written: &PlacedScan, comparisons: &[FileComparison]) -> Result<Vec<String>> {
    let mut changed = BTreeSet::new();
    for difference in comparisons.iter().flat_map(|comparison| &comparison.differences) {
        if effect::pattern_in(&difference.place) == pattern {
            changed.insert(effect::pointer_in(&difference.place).to_owned());
        }
    }
    let changed = Vec::from_iter(changed);
    let whole = vec![pattern];
    if changed == whole {
        return Ok(whole);
    }
    let content_without = |volatile| {
        let terms = Terms { volatile, ..Terms::new(Contract::Content) };
        diff::content_digest(&written.side(), written.path().as_str(), terms)
    };
    if content_without(&whole)? == content_without(&changed)? { Ok(whole) } else { Ok(changed) }
}

/// Says whether, under the contracts of `outputs`, no sample breaks a contract in the spots of `effect`.
fn allows(outputs: &[Output], effect: &Effect, reference: &Sample, samples: &[Sample]) -> Result<bool> {
    for sample in samples {
        let left = Effect::between(outputs, reference, sample)?.within(effect);
        if !left.verdict(outputs).passes() {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Says whether the replay's own rerun passes against the record under the contracts of `outputs`.
pub fn lets_replay_pass(lab: &Lab<'_>, outputs: &[Output], replayed: &Sample) -> Result<bool> {
    let Ok(written) = &replayed.outputs else { return Ok(false) };
    let mut run = lab.trials.run.clone();
    // A changed contract leads to a new record, which has the newest version of the content digest.
    for (position, recorded) in run.finished.outputs.iter_mut().enumerate() {
        if outputs[position] != run.started.spec.outputs[position]
            && recorded.content_version != version::NEWEST
        {
            recorded.content = None;
            recorded.content_version = version::NEWEST;
        }
    }
    run.started.spec.outputs = outputs.to_vec();
    let judged = match lab.trials.replayer.judge_outputs(&run, written) {
        Ok(judged) => judged,
        // A tolerance cannot be tried without the recorded bytes, which a stage need not have stored.
        Err(error) if matches!(error.fact(), Some(RerunError::Incomparable { .. })) => return Ok(false),
        Err(error) => return Err(error),
    };
    Ok(judged.iter().all(|output| output.verdict.verdict.passes()))
}

/// Returns the line of TOML that turns the contracts of `declared` into those of `looser`.
pub fn toml_line(declared: &[Output], looser: &[Output]) -> String {
    if let ([old], [new]) = (declared, looser) {
        return changed_key(old, new);
    }
    // A key of the stage would loosen all of its outputs.
    let mut tables = Vec::new();
    for (old, new) in declared.iter().zip(looser) {
        if old != new {
            let path = advice::toml_string(new.path.as_str());
            tables.push(format!("{{ path = {path}, {} }}", changed_key(old, new)));
        }
    }
    format!("out = [{}] # merge this into its other outputs and keys", tables.join(", "))
}

/// Returns the one key that makes `new` of `old`.
fn changed_key(old: &Output, new: &Output) -> String {
    if new.volatile != old.volatile {
        return advice::volatile_key(&new.volatile);
    }
    match new.compare {
        Contract::Tolerance(tolerance) => format!("compare = {tolerance}"),
        named => format!("compare = \"{named}\""),
    }
}

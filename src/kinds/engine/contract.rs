//! The built-in contract check: an engine's names, types and shapes must be those of its profile.

use super::{builder::Observed, candidate::ServingProfile};
use crate::formats::{
    signature::{ANY, Port, Signature},
    tensors::TensorFile,
};

/// Returns one sentence for each way in which the engine breaks its profile.
pub fn problems(profile: &ServingProfile, observed: &Observed) -> Vec<String> {
    let promised = &profile.signature;
    let declared = &observed.largest.signature;
    let mut problems = port_problems("input", &promised.inputs, &declared.inputs, profile.batched);
    problems.extend(port_problems("output", &promised.outputs, &declared.outputs, profile.batched));

    // Each step is taken only if those before it pass, because it would repeat their problems.
    if problems.is_empty() {
        let largest = Signature::of(&TensorFile::default(), &observed.largest.results);
        problems = result_problems(profile, profile.batch.get(), &largest.outputs);
    }
    if problems.is_empty() {
        problems = result_problems(profile, 1, &observed.smallest.outputs);
    }
    problems
}

/// Holds the inputs or the outputs that an engine declares against those of its profile.
fn port_problems(side: &str, promised: &[Port], declared: &[Port], is_batched: bool) -> Vec<String> {
    let mut problems = Vec::new();
    for port in declared {
        if Port::find(promised, &port.name).is_none() {
            problems.push(format!("it has an {side} {} that its profile lacks", port.name));
        }
    }
    for port in promised {
        let Some(built) = Port::find(declared, &port.name) else {
            problems.push(format!("it lacks the {side} {}", port.name));
            continue;
        };
        // Triton can batch only along an axis that the engine leaves open.
        if !built.fits(port) || (is_batched && built.dims[0] != ANY) {
            problems.push(format!("its {side} {} is {built}, where its profile has {port}", port.name));
        }
    }
    problems
}

/// Holds the outputs that an engine really gave for one batch against those of its profile.
fn result_problems(profile: &ServingProfile, batch: u32, results: &[Port]) -> Vec<String> {
    let mut problems = Vec::new();
    for port in &profile.signature.outputs {
        let mut at_batch = port.clone();
        if profile.batched {
            at_batch.dims[0] = batch.into();
        }
        let found = match Port::find(results, &port.name) {
            Some(found) if found.fits(&at_batch) => continue,
            Some(found) => found.to_string(),
            None => "nothing".to_owned(),
        };
        problems.push(format!(
            "at batch {batch}, it gives {found} as {}, where its profile has {at_batch}",
            port.name
        ));
    }
    problems
}

#[cfg(test)]
mod tests {
    use safetensors::Dtype;

    use super::*;

    fn port(name: &str, dims: &[i64]) -> Vec<Port> {
        vec![Port { name: name.to_owned(), dtype: Dtype::F32, dims: dims.to_vec() }]
    }

    #[test]
    fn a_renamed_port_is_both_extra_and_lacking() {
        assert_eq!(
            port_problems("input", &port("x", &[3]), &port("z", &[3]), false),
            ["it has an input z that its profile lacks", "it lacks the input x"]
        );
    }

    #[test]
    fn a_batched_engine_must_leave_its_first_axis_open() {
        let promised = port("x", &[ANY, 3]);
        let fixed = port("x", &[8, 3]);
        assert!(port_problems("input", &promised, &fixed, false).is_empty());
        assert_eq!(port_problems("input", &promised, &fixed, true).len(), 1);
    }
}

//! Finds the operator at which two runs of one step part.

use ledger_schema::body::{PartingCause, PartingOperator};
use serde::Deserialize;

/// One operator of a step, as `python/stagelog/_operators.py` notes it.
#[derive(Deserialize)]
struct OperatorNote {
    name: String,
    module: Option<String>,
    line: Option<String>,
    backward: bool,
    /// It draws from a generator.
    random: bool,
    /// An optimizer called it.
    updates: bool,
    inputs: Vec<OperatorInput>,
    /// A digest of the arguments that are no tensors.
    settings: String,
    outputs: String,
}

#[derive(Deserialize)]
struct OperatorInput {
    digest: String,
    /// The position of the operator that last wrote this tensor, if one in the list did.
    writer: Option<usize>,
}

/// Compares two JSON lists of the operators of `step`, and describes the second's. Returns `None` if they agree, or
/// if one cannot be read.
pub fn parting_operator(step: u64, first: &[u8], second: &[u8]) -> Option<PartingOperator> {
    let first: Vec<OperatorNote> = serde_json::from_slice(first).ok()?;
    let second: Vec<OperatorNote> = serde_json::from_slice(second).ok()?;
    let pairs: Vec<_> = first.iter().zip(&second).take_while(|(one, other)| one.name == other.name).collect();
    let differs: Vec<_> = pairs.iter().map(|(one, other)| one.outputs != other.outputs).collect();

    let are_aligned = pairs.len() == first.len() && pairs.len() == second.len();
    let on_path = if are_aligned { earliest_on_path_to_update(&pairs, &differs) } else { None };
    let Some(position) = on_path.or(differs.iter().position(|&differs| differs)) else {
        // The longer list has the call that the other lacks.
        let longer = if first.len() > second.len() { &first } else { &second };
        return Some(describe(step, longer.get(pairs.len())?, false, PartingCause::Program));
    };

    let (one, other) = pairs[position];
    let inputs_equal = one.settings == other.settings
        && one.inputs.iter().map(|input| &input.digest).eq(other.inputs.iter().map(|input| &input.digest));
    let cause = match (inputs_equal, other.random) {
        (false, _) => PartingCause::Data,
        (true, true) => PartingCause::Seed,
        (true, false) => PartingCause::Kernel,
    };
    Some(describe(step, other, inputs_equal, cause))
}

/// Follows differing values back from the optimizer's updates. That passes over differences which lead nowhere, such
/// as random weights that a checkpoint has overwritten.
fn earliest_on_path_to_update(pairs: &[(&OperatorNote, &OperatorNote)], differs: &[bool]) -> Option<usize> {
    let mut is_on_path: Vec<_> =
        pairs.iter().zip(differs).map(|((_, other), &differs)| differs && other.updates).collect();
    let mut earliest = None;
    for (position, (one, other)) in pairs.iter().enumerate().rev() {
        if !is_on_path[position] {
            continue;
        }
        earliest = Some(position);
        for (ours, theirs) in one.inputs.iter().zip(&other.inputs) {
            if ours.digest != theirs.digest
                && let Some(writer) = theirs.writer
                && writer < position
                && differs[writer]
            {
                is_on_path[writer] = true;
            }
        }
    }
    earliest
}

fn describe(step: u64, note: &OperatorNote, inputs_equal: bool, cause: PartingCause) -> PartingOperator {
    PartingOperator::builder()
        .step(step)
        .name(&note.name)
        .maybe_module(note.module.clone())
        .maybe_line(note.line.clone())
        .backward(note.backward)
        .inputs_equal(inputs_equal)
        .cause(cause)
        .build()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// An operator with one input, which is a digest and the position of its writer.
    fn note(name: &str, input: (&str, Option<usize>), outputs: &str) -> Value {
        json!({
            "name": name, "module": null, "line": null, "backward": false, "settings": "", "outputs": outputs,
            "random": name == "rand", "updates": name == "update", "inputs": [{"digest": input.0, "writer": input.1}],
        })
    }

    fn parting(first: &[Value], second: &[Value]) -> Option<(String, PartingCause)> {
        let found =
            parting_operator(0, json!(first).to_string().as_bytes(), json!(second).to_string().as_bytes())?;
        Some((found.name, found.cause))
    }

    #[test]
    fn equal_inputs_tell_a_kernel_or_a_seed_from_data() {
        for (name, input, cause) in [
            ("sum", "a", PartingCause::Kernel),
            ("rand", "a", PartingCause::Seed),
            ("rand", "b", PartingCause::Data),
        ] {
            let found = parting(&[note(name, ("a", None), "1")], &[note(name, (input, None), "2")]);
            assert_eq!(found, Some((name.to_owned(), cause)));
        }
        assert_eq!(parting(&[note("sum", ("a", None), "1")], &[note("sum", ("a", None), "1")]), None);
    }

    #[test]
    fn a_difference_that_leads_to_no_update_is_passed_over() {
        let run = |unused: &str, sum: &str| {
            [
                note("rand", ("", None), unused),
                note("sum", ("a", None), sum),
                note("update", (sum, Some(1)), sum),
            ]
        };
        assert_eq!(parting(&run("1", "3"), &run("2", "4")), Some(("sum".into(), PartingCause::Kernel)));
    }

    #[test]
    fn an_operator_that_only_one_run_has_is_named() {
        let plain = [note("update", ("a", None), "1")];
        let planted = [note("nextafter", ("a", None), "b"), note("update", ("b", Some(0)), "2")];
        for found in [parting(&plain, &planted), parting(&planted, &plain)] {
            assert_eq!(found, Some(("nextafter".into(), PartingCause::Program)));
        }
    }
}

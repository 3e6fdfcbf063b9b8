//! Decides whether a stage's last run still stands for it, and says why not.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use ledger_schema::{
    Artifact,
    body::{Cause, Spec},
};
use serde_json::{Map, Value};

use crate::{
    compare::Change,
    history::{Stage, State, Success},
};

/// A reason to run a stage.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Reason {
    /// The log has no run of it.
    NeverRan,
    /// Its last run was stopped or killed.
    Interrupted,
    /// Its last run failed, with this message.
    Failed(String),
    /// The setting with this name is not what the last run had.
    Setting(String),
    /// An input is not what the last run read.
    Input(Change),
    /// An output is not what the last run wrote.
    Output(Change),
    /// Something else that the last run used or made, such as an image, is not as it was.
    Other(String),
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NeverRan => f.write_str("it has never run"),
            Self::Interrupted => f.write_str("its last run was interrupted"),
            Self::Failed(message) => write!(f, "its last run failed: {message}"),
            Self::Setting(name) => write!(f, "its spec changed: {name}"),
            Self::Input(change) => write!(f, "input {change}"),
            Self::Output(change) => write!(f, "output {change}"),
            Self::Other(what) => f.write_str(what),
        }
    }
}

/// Returns all reasons to run a stage whose spec is now `spec`. With none, the stage is up to date.
///
/// `changes` compares a recorded input or output with what is at its path now. That is the costly
/// part, so it is asked only if the history and the spec leave the question open.
pub fn reasons<E>(
    spec: &Spec,
    stage: Option<&Stage>,
    mut changes: impl FnMut(&Artifact) -> Result<Vec<Change>, E>,
) -> Result<Vec<Reason>, E> {
    if let Some(reason) = unfinished(stage) {
        return Ok(vec![reason]);
    }
    let Some(success) = stage.and_then(|stage| stage.success.as_ref()) else {
        return Ok(vec![Reason::NeverRan]);
    };
    let mut reasons: Vec<_> =
        changed_settings(success.spec(), spec).into_iter().map(Reason::Setting).collect();
    if !reasons.is_empty() {
        return Ok(reasons);
    }
    // A file that the stage edits in place is now its output.
    for input in whole_inputs(success).filter(|input| !is_rewritten(spec, input)) {
        reasons.extend(changes(input)?.into_iter().map(Reason::Input));
    }
    for output in &success.finished.outputs {
        reasons.extend(changes(output)?.into_iter().map(Reason::Output));
    }
    reasons.dedup();
    Ok(reasons)
}

/// The reason to run a stage whose last run, if it had one, did not finish.
pub fn unfinished(stage: Option<&Stage>) -> Option<Reason> {
    match stage.map(|stage| &stage.attempt.state) {
        None => Some(Reason::NeverRan),
        Some(State::Started | State::Failed(Cause::Interrupted, _)) => Some(Reason::Interrupted),
        Some(State::Failed(_, message)) => Some(Reason::Failed(message.clone())),
        Some(State::Finished) => None,
    }
}

/// Returns the inputs of a run that count by their bytes. A parameter file counts only by the values in the spec.
pub fn whole_inputs(run: &Success) -> impl Iterator<Item = &Artifact> {
    run.started.inputs.iter().filter(|input| !run.spec().reads_only_keys_of(&input.path))
}

/// Whether an input is also declared as an output, or lies in one.
pub fn is_rewritten(spec: &Spec, input: &Artifact) -> bool {
    spec.outputs.iter().any(|output| output.path.contains(&input.path))
}

/// Names the settings that differ: first parameters, with their values, then the settings that every stage has, then
/// variables, and then those of the kind.
pub fn changed_settings(old: &Spec, new: &Spec) -> Vec<String> {
    let mut names = changed_parameters(old, new);
    names.extend(changed_keys(&common_settings(old), &common_settings(new)));
    names.extend(changed_keys(&variables(old), &variables(new)));
    names.extend(changed_keys(&old.params, &new.params));
    names
}

fn changed_parameters(old: &Spec, new: &Spec) -> Vec<String> {
    let mut values: BTreeMap<_, [Option<String>; 2]> = BTreeMap::new();
    for (side, spec) in [old, new].into_iter().enumerate() {
        for parameter in &spec.parameters {
            values.entry((&parameter.key, &parameter.file)).or_default()[side] = Some(parameter.spelled());
        }
    }
    let mut changes = Vec::new();
    for ((key, _), sides) in values {
        match sides {
            [Some(old), Some(new)] if old != new => {
                changes.push(format!("parameter {key}, from {old} to {new}"))
            }
            [None, Some(new)] => changes.push(format!("parameter {key} was added, as {new}")),
            [Some(_), None] => changes.push(format!("parameter {key} was removed")),
            _ => {}
        }
    }
    changes
}

/// Returns the fields of a spec by way of JSON, so that a field which is added later cannot be forgotten here.
fn common_settings(spec: &Spec) -> Map<String, Value> {
    let Ok(Value::Object(mut settings)) = serde_json::to_value(spec) else {
        unreachable!("a spec is an object")
    };
    settings.remove("params");
    settings.remove("parameters");
    settings.remove("variables");
    settings
}

fn variables(spec: &Spec) -> Map<String, Value> {
    let mut variables = Map::new();
    for (name, value) in &spec.variables {
        let value = match (name.as_str(), value.as_deref()) {
            // Both hold NumPy to its baseline, and `deterministic` has been recorded with each.
            ("NPY_ENABLE_CPU_FEATURES", Some("SSE2")) => Some(","),
            (_, value) => value,
        };
        variables.insert(format!("${name}"), value.into());
    }
    variables
}

fn changed_keys(old: &Map<String, Value>, new: &Map<String, Value>) -> Vec<String> {
    let keys: BTreeSet<&String> = old.keys().chain(new.keys()).collect();
    keys.into_iter().filter(|&key| old.get(key) != new.get(key)).cloned().collect()
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use super::*;
    use crate::{
        compare,
        testing::{Log, file, started},
    };

    fn said(log: &Log, spec: &Spec, files: &[(&str, &str)]) -> Vec<String> {
        let changes = |old: &Artifact| {
            let now = files.iter().find(|(path, _)| *path == old.path.as_str()).map(file);
            Ok::<_, Infallible>(compare::changes(old, now.as_ref(), |_| None))
        };
        let Ok(reasons) = reasons(spec, log.stages().first(), changes);
        reasons.iter().map(Reason::to_string).collect()
    }

    #[test]
    fn each_kind_of_change_is_a_reason() {
        let mut spec = started(&["in"], &["out"]).spec;
        let mut log = Log::new();
        let files = [("in", "in"), ("out", "1")];
        assert_eq!(said(&log, &spec, &files), ["it has never run"]);

        log.succeed("a", &["in"], &[("out", "1")]);
        assert_eq!(said(&log, &spec, &files), [""; 0]);
        assert_eq!(said(&log, &spec, &[("in", "new")]), ["input in changed", "output out is missing"]);

        spec.params.insert("windows".into(), 4.into());
        spec.variables.insert("SEED".into(), None);
        assert_eq!(said(&log, &spec, &files), ["its spec changed: $SEED", "its spec changed: windows"]);

        log.witness("a", started(&["in"], &["out"]));
        assert_eq!(said(&log, &spec, &files), ["its last run was interrupted"]);
    }
}

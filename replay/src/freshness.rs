//! Decides whether a stage's last run still stands for it, and says why not.

use std::{collections::BTreeSet, fmt};

use ledger_schema::{
    Artifact,
    body::{Cause, Spec},
};
use serde_json::{Map, Value};

use crate::{
    compare::Change,
    history::{Stage, State},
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

/// All reasons to run a stage whose spec is now `spec`. None means that it is up to date.
///
/// `changes` holds a recorded input or output against what is at its path now. That is the costly
/// part, so it is asked only if the history and the spec leave the question open.
pub fn reasons<E>(
    spec: &Spec,
    stage: Option<&Stage>,
    mut changes: impl FnMut(&Artifact) -> Result<Vec<Change>, E>,
) -> Result<Vec<Reason>, E> {
    let success = match (unfinished(stage), stage.and_then(|stage| stage.success.as_ref())) {
        (None, Some(success)) => success,
        (reason, _) => return Ok(vec![reason.unwrap_or(Reason::NeverRan)]),
    };
    let mut reasons: Vec<_> = changed_settings(success.spec(), spec).map(Reason::Setting).collect();
    if !reasons.is_empty() {
        return Ok(reasons);
    }
    // A file that the stage edits in place is now its output.
    for input in success.started.inputs.iter().filter(|input| !is_rewritten(spec, input)) {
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

/// Whether an input is also declared as an output, or lies in one.
pub fn is_rewritten(spec: &Spec, input: &Artifact) -> bool {
    spec.outputs.iter().any(|output| output.path.contains(&input.path))
}

/// Names the settings that differ. Those of the kind, and variables, are named one by one.
pub(crate) fn changed_settings(old: &Spec, new: &Spec) -> impl Iterator<Item = String> {
    let settings = |spec: &Spec| {
        let Ok(Value::Object(mut settings)) = serde_json::to_value(spec) else {
            unreachable!("a spec is an object")
        };
        settings.retain(|name, _| name != "params" && name != "variables");
        let variables = spec.variables.iter().map(|(name, value)| (format!("${name}"), value.clone().into()));
        [settings, variables.collect(), spec.params.clone()]
    };
    let changed = |(old, new): (Map<_, _>, Map<_, _>)| {
        let names: BTreeSet<_> = old.keys().chain(new.keys()).cloned().collect();
        names.into_iter().filter(move |name| old.get(name) != new.get(name))
    };
    settings(old).into_iter().zip(settings(new)).flat_map(changed)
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
        let (mut log, files) = (Log::new(), [("in", "in"), ("out", "1")]);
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

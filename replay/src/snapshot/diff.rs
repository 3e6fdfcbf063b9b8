//! Says where two values of a projection differ.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::Value;

/// One place where a projection is not as its snapshot has it.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Difference {
    /// The keys and positions that lead there. The first is a stage's name.
    pub path: Vec<String>,
    /// What the snapshot has there, if anything.
    pub snapshot: Option<Value>,
    /// What the ledger has there, if anything.
    pub ledger: Option<Value>,
}

impl Difference {
    /// Says that the snapshot and the ledger have these values at `path`.
    pub fn new(path: Vec<String>, snapshot: Option<Value>, ledger: Option<Value>) -> Self {
        Self { path, snapshot, ledger }
    }
}

/// Lists the innermost places at which the two differ.
pub fn diff(snapshot: &Value, ledger: &Value) -> Vec<Difference> {
    let mut differences = Vec::new();
    descend(Vec::new(), Some(snapshot), Some(ledger), &mut differences);
    differences
}

fn descend(path: Vec<String>, snapshot: Option<&Value>, ledger: Option<&Value>, found: &mut Vec<Difference>) {
    let below = |step: String| [path.as_slice(), &[step]].concat();
    match (snapshot, ledger) {
        _ if snapshot == ledger => {}
        (Some(Value::Object(old)), Some(Value::Object(new))) => {
            for key in old.keys().chain(new.keys()).collect::<BTreeSet<_>>() {
                descend(below(key.clone()), old.get(key), new.get(key), found);
            }
        }
        // Lists of unequal length are easier to read whole than shifted item by item.
        (Some(Value::Array(old)), Some(Value::Array(new))) if old.len() == new.len() => {
            for (at, (old, new)) in old.iter().zip(new).enumerate() {
                // An item that has the same name on both sides is easier to find by that name than by its position.
                let step = match old.get("name") {
                    Some(Value::String(name)) if old.get("name") == new.get("name") => name.clone(),
                    _ => at.to_string(),
                };
                descend(below(step), Some(old), Some(new), found);
            }
        }
        _ => found.push(Difference { path, snapshot: snapshot.cloned(), ledger: ledger.cloned() }),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn differences_are_named_at_their_innermost_place() {
        let old = json!({"a": {"members": [{"name": "x", "size": 1}], "shape": [1]}, "gone": 1, "same": 1});
        let new = json!({"a": {"members": [{"name": "x", "size": 2}], "shape": [1, 2]}, "same": 1});
        let found: Vec<_> = diff(&old, &new).into_iter().map(|at| (at.path.join("/"), at.ledger)).collect();
        let expected =
            [("a/members/x/size", Some(json!(2))), ("a/shape", Some(json!([1, 2]))), ("gone", None)];
        assert_eq!(found, expected.map(|(path, value)| (path.to_owned(), value)));
    }
}

//! The stored form of some steps' digests.

use std::sync::Arc;

use ledger_schema::{Digest, ObjectRef};
use serde::{Deserialize, Serialize};

use super::StepError;
use crate::{base::error::Result, store::objects::Objects};

/// Each part of a state has a tag of this many hexadecimal digits.
const TAG_DIGITS: usize = 4;

/// What the tags of a step stand for, in their order.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct StepNames {
    /// The weights, the optimizer's state, and the other values that a loop names.
    pub parts: Vec<String>,
    pub generators: Vec<String>,
}

/// The state after one step.
#[derive(Clone, Serialize, Deserialize)]
pub struct StepDigests {
    pub number: u64,
    /// The digest of all but the global generators.
    pub state: Digest,
    pub generators: Digest,
    /// The start of each part's own digest. Tags name what differs, and never decide whether anything does.
    pub tags: String,
    /// The loss is shown, and is not compared.
    pub loss: Option<f64>,
}

#[derive(Clone)]
pub struct SeenStep {
    pub digests: StepDigests,
    pub names: Arc<StepNames>,
}

impl SeenStep {
    pub fn number(&self) -> u64 {
        self.digests.number
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        self.digests.state == other.digests.state && self.digests.generators == other.digests.generators
    }

    /// Names the parts and generators that have other tags in `other`, or that only one of the two has.
    pub fn differences(&self, other: &Self) -> Vec<String> {
        let ours = self.tagged();
        let theirs = other.tagged();
        let mut differing = Vec::new();
        for (one, another) in [(&ours, &theirs), (&theirs, &ours)] {
            let known: std::collections::HashSet<_> = another.iter().collect();
            for part @ (name, _) in one {
                if !known.contains(part) && !differing.contains(name) {
                    differing.push(name.clone());
                }
            }
        }
        differing
    }

    fn tagged(&self) -> Vec<(String, &[u8])> {
        let generators = self.names.generators.iter().map(|library| format!("the {library} generator"));
        let names = self.names.parts.iter().cloned().chain(generators);
        names.zip(self.digests.tags.as_bytes().chunks(TAG_DIGITS)).collect()
    }
}

/// Optimizers that take turns have different names at each step, so a step only points to its names.
#[derive(Default, Serialize, Deserialize)]
struct StepChunk {
    names: Vec<StepNames>,
    /// Each step, after the position of its names.
    steps: Vec<(usize, StepDigests)>,
}

pub(super) fn encode(steps: &[SeenStep]) -> String {
    let mut chunk = StepChunk::default();
    let mut latest: Option<(&Arc<StepNames>, usize)> = None;
    for step in steps {
        let position = match latest {
            Some((names, position)) if Arc::ptr_eq(names, &step.names) => position,
            _ => position_of(&step.names, &mut chunk.names),
        };
        latest = Some((&step.names, position));
        chunk.steps.push((position, step.digests.clone()));
    }
    serde_json::to_string(&chunk).expect("a chunk is plain JSON")
}

/// Returns the position of `names` among the `known`, and adds them if they are new.
fn position_of(names: &StepNames, known: &mut Vec<StepNames>) -> usize {
    if let Some(position) = known.iter().position(|other| other == names) {
        return position;
    }
    known.push(names.clone());
    known.len() - 1
}

pub fn read_chunk(object: &ObjectRef, objects: &Objects) -> Result<Vec<SeenStep>> {
    let bytes = objects.read(object).map_err(|error| error.at("the digests of its steps"))?;
    let chunk: StepChunk = serde_json::from_slice(&bytes).map_err(|source| StepError::BadChunk { source })?;
    let names: Vec<_> = chunk.names.into_iter().map(Arc::new).collect();
    let mut steps = Vec::new();
    for (position, digests) in chunk.steps {
        steps.push(SeenStep { digests, names: names.get(position).cloned().unwrap_or_default() });
    }
    Ok(steps)
}

#[cfg(test)]
mod tests {
    use ledger_schema::ObjectType;

    use super::*;

    fn step(parts: &[&str], tags: &str) -> SeenStep {
        let parts = parts.iter().map(|&name| name.to_owned()).collect();
        let state = Digest::of(tags);
        SeenStep {
            digests: StepDigests { number: 0, state, generators: state, tags: tags.into(), loss: None },
            names: Arc::new(StepNames { parts, generators: vec!["torch".into()] }),
        }
    }

    #[test]
    fn tags_name_what_has_changed_come_or_gone() {
        let recorded = step(&["a", "b", "c"], "0000111122223333");
        let rerun = step(&["a", "b", "d"], "0000ffff2222ffff");
        assert_eq!(recorded.differences(&rerun), ["b", "c", "the torch generator", "d"]);
    }

    #[test]
    fn names_that_take_turns_are_stored_once() {
        let steps = [step(&["first"], "0"), step(&["second"], "1"), step(&["first"], "2")];
        let text = encode(&steps);
        assert_eq!(text.matches("first").count(), 1);

        let folder = tempfile::tempdir().unwrap();
        let objects = Objects::of(folder.path());
        objects.store_all([text.as_bytes()]).unwrap();
        let read = read_chunk(&ObjectRef::of(ObjectType::File, text.as_bytes()), &objects).unwrap();
        assert!(read.iter().map(|step| &step.names.parts[0]).eq(["first", "second", "first"]));
    }
}

//! Compares a state that a rerun has kept with the recorded one.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{BufReader, Read as _},
    path::Path,
};

use ledger_schema::{
    Artifact, ObjectRef, StagePath,
    body::{Contract, DifferenceKind, KeptState, Verdict},
};
use serde::Deserialize;
use stagelog_replay::history::Success;

use crate::{
    base::{
        error::{ErrorKind, Result},
        hashing,
    },
    formats::diff::{self, Side, Terms},
    stage::{sides, steps::StateFiles},
    store::objects::{Objects, Scan, Scanner, Selection},
};

/// Names what differs between the two. The list is empty only if nothing does.
pub fn differences(
    recorded: &KeptState,
    rerun: &StateFiles,
    run: &Success,
    objects: &Objects,
) -> Result<Vec<String>> {
    let mut differing = Vec::new();
    let values = rerun.values()?;
    if hashing::hash_file(&values)? != recorded.values {
        let recorded_values = objects.checked_file(&recorded.values)?;
        // The digests have decided. These only find the names, if they can read the recorded file.
        differing.extend(other_tensors(recorded.values, &values, objects).unwrap_or_default());
        differing.extend(other_plain_parts(&recorded_values, &values).unwrap_or_default());
        if differing.is_empty() {
            differing.push("its values".to_owned());
        }
    }

    let spec = run.spec();
    let selection = Selection::of_spec(spec)?;
    for (position, (output, finished)) in spec.outputs.iter().zip(&run.finished.outputs).enumerate() {
        if output.compare == Contract::Observed {
            continue;
        }
        let terms = Terms::recorded(output, finished);
        let place = rerun.output(position)?;
        let kept = recorded.outputs.iter().find(|kept| kept.path == output.path);
        let scan = Scanner::new(&selection).scan(&output.path, &place)?;
        match (kept, scan) {
            (None, None) => {}
            (Some(kept), Some(scan)) if kept.is_same_as(&scan.artifact) => {}
            (Some(kept), Some(scan))
                if has_same_content(terms, kept, &sides::scanned(&scan, &place), objects)? => {}
            (Some(kept), Some(scan)) if scan.manifest.is_some() => {
                differing.push(output.path.to_string());
                differing
                    .extend(Scan::changes(kept, Some(&scan), objects).into_iter().map(|change| change.path));
            }
            _ => differing.push(output.path.to_string()),
        }
    }
    differing.dedup();
    Ok(differing)
}

fn other_tensors(recorded: ObjectRef, rerun: &Path, objects: &Objects) -> Result<Vec<String>> {
    let stored = sides::stored(&Artifact::new(StagePath::project(), recorded), objects)?;
    let terms = Terms::new(Contract::Content);
    let comparison = diff::compare(&stored, &Side::at(rerun, None), "state.safetensors", terms)?;
    let of_content =
        comparison.differences.into_iter().filter(|found| found.kind != DifferenceKind::Packaging);
    Ok(of_content.map(|found| found.place).collect())
}

/// Names the parts of a state that differ in something besides their tensors.
fn other_plain_parts(recorded: &Path, rerun: &Path) -> Option<Vec<String>> {
    let recorded = plain_parts(recorded)?;
    let mut parts = plain_parts(rerun)?;
    parts.retain(|name, json| recorded.get(name) != Some(json));
    Some(parts.into_keys().collect())
}

/// Returns the metadata of a safetensors file, in which the hook keeps all that is no tensor.
fn plain_parts(file: &Path) -> Option<BTreeMap<String, String>> {
    #[derive(Deserialize)]
    struct StateHeader {
        #[serde(rename = "__metadata__")]
        parts: BTreeMap<String, String>,
    }
    let mut reader = BufReader::new(File::open(file).ok()?);
    let mut length = [0; 8];
    reader.read_exact(&mut length).ok()?;
    let header: StateHeader = serde_json::from_reader(reader.take(u64::from_le_bytes(length))).ok()?;
    Some(header.parts)
}

/// An output whose contract looks inside may differ in its packaging. It gets no tolerance here, because the next span
/// starts from the recorded bytes, and small steps would add up.
fn has_same_content(terms: Terms<'_>, kept: &Artifact, rerun: &Side, objects: &Objects) -> Result<bool> {
    if !terms.contract.looks_inside() {
        return Ok(false);
    }
    let terms = Terms { contract: Contract::Content, ..terms };
    match diff::compare(&sides::stored(kept, objects)?, rerun, kept.path.as_str(), terms) {
        Ok(comparison) => Ok(comparison.verdict <= Verdict::SameContent),
        Err(error) if error.kind() == ErrorKind::BadInput => Ok(false),
        Err(error) => Err(error),
    }
}

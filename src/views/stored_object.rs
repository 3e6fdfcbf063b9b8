//! Finds the stored object that the user named by the start of its digest, and a name under which it was recorded.

use std::collections::HashSet;

use ledger_schema::{Artifact, ObjectRef, ObjectType, manifest::Node};

use super::ViewError;
use crate::{
    audit::{ancestry, audited, verify::Checks},
    base::error::Result,
    formats::diff,
    store::{
        ledger::Ledger,
        objects::{DigestPrefix, Objects},
    },
};

/// A file or folder, as a run has recorded it.
struct RecordedObject {
    name: String,
    object: ObjectRef,
}

/// Returns the object whose digest starts with `prefix`, which the user `typed`. With it comes a recorded name that
/// tells its format, or an empty name if none does.
pub fn find(ledger: &Ledger, typed: &str, prefix: &DigestPrefix) -> Result<(ObjectRef, String)> {
    let objects = ledger.objects();
    if let Err(error) = objects.by_prefix(prefix) {
        if ledger.locked(|locked| locked.run(typed)).is_ok() {
            return Err(ViewError::OperandIsRun { source: error }.into());
        }
        if !objects.is_cache() {
            return Err(error);
        }
    }

    let mut recorded = Vec::new();
    for artifact in artifacts_with(ledger, prefix)? {
        recorded.extend(matching_parts(&artifact, prefix, objects));
    }
    // A server, a bucket or an export is not listed, so what has this start is fetched from there first.
    let mut candidates: HashSet<ObjectRef> = recorded.iter().map(|found| found.object).collect();
    if candidates.is_empty() && objects.by_prefix(prefix).is_err() {
        candidates = mentioned_objects(ledger, prefix)?;
    }
    for candidate in candidates {
        objects.is_present(&candidate)?;
    }
    let object = objects.by_prefix(prefix)?;
    for found in recorded {
        if found.object.digest == object.digest && diff::names_format(&found.name) {
            return Ok((object, found.name));
        }
    }
    Ok((object, String::new()))
}

/// Returns inputs and outputs that are or hold a digest with this start, those of the oldest run first.
fn artifacts_with(ledger: &Ledger, prefix: &DigestPrefix) -> Result<Vec<Artifact>> {
    // Whatever keeps the index from answering is reported by the audit below, if it matters.
    if let Ok(Some(artifacts)) = ancestry::artifacts_with(ledger, prefix) {
        return Ok(artifacts);
    }
    let (_, runs) = audited::runs(ledger, None)?;
    let mut seen = HashSet::new();
    let mut artifacts = Vec::new();
    for step in runs.steps() {
        let run = step?.run;
        for artifact in run.finished.outputs.iter().chain(run.ingredients()) {
            let matches = runs.parts(artifact).any(|(_, digest)| prefix.starts(&digest));
            if matches && seen.insert((artifact.path.clone(), artifact.digest)) {
                artifacts.push(artifact.clone());
            }
        }
    }
    Ok(artifacts)
}

/// Returns the objects with this start that any event refers to. That finds a log, or a file of a run that failed.
fn mentioned_objects(ledger: &Ledger, prefix: &DigestPrefix) -> Result<HashSet<ObjectRef>> {
    let mut matching = HashSet::new();
    for mention in ledger.audited_inventory(&Checks::default())?.mentions() {
        let object = mention?.object;
        if prefix.starts(&object.digest) {
            matching.insert(object);
        }
    }
    Ok(matching)
}

/// Returns the artifact itself and each file in it, as far as their digests start with `prefix`.
fn matching_parts(artifact: &Artifact, prefix: &DigestPrefix, objects: &Objects) -> Vec<RecordedObject> {
    let mut parts = Vec::new();
    if prefix.starts(&artifact.digest) {
        parts.push(RecordedObject { name: artifact.path.to_string(), object: artifact.object() });
    }
    if artifact.r#type == ObjectType::Tree
        && let Ok(manifest) = objects.manifest(&artifact.object())
    {
        for (name, node) in manifest {
            if let Node::File { digest, size, .. } = node
                && prefix.starts(&digest)
            {
                let object = ObjectRef { r#type: ObjectType::File, digest, size };
                parts.push(RecordedObject { name: name.to_string(), object });
            }
        }
    }
    parts
}

//! Gives the outputs of a ledger the content digests that a snapshot can be compared with.
//!
//! Invariant: a check reads each output by the version that the snapshot holds, whichever version the run has signed.

use ledger_schema::{ContentVersion, StageName, body::Contract, body::Output};
use serde_json::Value;
use stagelog_replay::history::Success;

use super::{OutputFiles, references::SnapshotReferences};
use crate::{
    base::error::{ErrorKind, Result},
    formats::diff::{self, Terms},
    rerun::outputs::recorded_side,
};

/// Returns `runs` as they would be if they had read their outputs by the snapshot's versions. `stages` is the
/// snapshot's projection of that name, if it lists one.
pub fn as_in_snapshot(
    runs: &[Success],
    stages: Option<&Value>,
    references: &SnapshotReferences,
    files: OutputFiles<'_>,
) -> Result<Vec<Success>> {
    let mut reread = runs.to_vec();
    for (run, copy) in runs.iter().zip(&mut reread) {
        for (declared, written) in run.spec().outputs.iter().zip(&mut copy.finished.outputs) {
            let Some(version) = held_version(&run.name, declared, stages, references) else { continue };
            if version == written.content_version {
                continue;
            }
            let path = &declared.path;
            let terms = Terms { version, ..declared.into() };
            let side =
                recorded_side(run, written, files.objects, files.live).map_err(|error| error.at(path))?;
            written.content_version = version;
            written.content = match diff::content_digest(&side, path.as_str(), terms) {
                Ok(digest) => Some(digest),
                // A run signs no digest for a file that passes a limit of the readers.
                Err(error) if error.kind() == ErrorKind::BadInput => None,
                Err(error) => return Err(error.at(path)),
            };
        }
    }
    Ok(reread)
}

/// Returns the version that a snapshot holds for an output, or `None` if it holds nothing of that output's content.
fn held_version(
    stage: &StageName,
    declared: &Output,
    stages: Option<&Value>,
    references: &SnapshotReferences,
) -> Option<ContentVersion> {
    if !declared.compare.looks_inside() {
        return None;
    }
    if let Some((_, reference)) = references.find(stage, &declared.path) {
        return Some(reference.artifact.content_version);
    }
    let projected = &stages?[stage.as_str()]["outputs"][declared.path.as_str()];
    if declared.compare != Contract::Content || projected["compare"] != "content" {
        return None;
    }
    match projected.get("content_version") {
        Some(version) => serde_json::from_value(version.clone()).ok(),
        None => Some(ContentVersion::default()),
    }
}

//! Writes and reads the files of a snapshot.

use std::{collections::BTreeMap, path::Path};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;
use stagelog_replay::{history::Success, snapshot};

use super::{
    SnapshotError,
    compare::StoredProjection,
    references::{self, SnapshotReferences},
};
use crate::{
    base::{
        error::{Doing as _, Result},
        notice,
        os::{files, files::Durability},
    },
    store::objects::Objects,
};

const INDEX: &str = "projections.json";
/// Every file of references has this text, even one that a merge has left with conflicts.
const REFERENCES_MARK: &str = "\"stagelog_references\"";
const INPUT_DIGESTS: &str = "input-digests.json";

/// Says which projections a snapshot has, each with its version.
#[derive(Serialize, Deserialize)]
// Serde names the type in its message about a file that holds something else.
#[serde(expecting = "struct Index")]
struct SnapshotIndex {
    projections: BTreeMap<String, u32>,
}

/// Writes a snapshot of `runs`. Returns the names of its files, in the order in which they were written.
pub fn write(folder: &Path, runs: &[Success], objects: &Objects) -> Result<Vec<String>> {
    if runs.is_empty() {
        return Err(SnapshotError::NoSuccess.into());
    }
    let projections =
        snapshot::PROJECTIONS.iter().map(|&(name, version)| (name.to_owned(), version)).collect();
    let index = SnapshotIndex { projections };
    check_overwrites_only_a_snapshot(folder, &index)?;
    let references = SnapshotReferences::take(runs, objects)?;
    files::create_folder(folder)?;

    let mut written = Vec::new();
    let mut write_file = |name: &str, value: &Value| -> Result<()> {
        files::replace(&folder.join(name), snapshot::render(value).as_bytes(), Durability::Cached)?;
        written.push(name.to_owned());
        Ok(())
    };
    for &(name, version) in snapshot::PROJECTIONS {
        if let Some(value) = snapshot::project(name, version, runs) {
            write_file(&format!("{name}.json"), &value)?;
        }
    }
    write_file(INPUT_DIGESTS, &snapshot::input_digests(runs))?;
    // The index does not list the references, so that earlier releases can still check the projections.
    if references.is_empty() {
        let file = folder.join(references::FILE);
        files::if_present(std::fs::remove_file(&file)).doing("remove", &file)?;
    } else {
        write_file(references::FILE, &serde_json::to_value(references).expect("references are plain JSON"))?;
    }
    write_file(INDEX, &serde_json::to_value(index).expect("an index is plain JSON"))?;
    Ok(written)
}

/// In a folder that has no index, a file with the name of a projection is one of the user's own.
fn check_overwrites_only_a_snapshot(folder: &Path, index: &SnapshotIndex) -> Result<()> {
    // The snapshots of earlier releases had no references, so an index does not show that this file is ours.
    let file = folder.join(references::FILE);
    if file.exists() && !files::read_long_text(&file)?.contains(REFERENCES_MARK) {
        return Err(SnapshotError::InTheWay { file }.into());
    }
    if folder.join(INDEX).exists() {
        return Ok(());
    }
    for name in index.projections.keys() {
        let file = folder.join(format!("{name}.json"));
        if file.exists() {
            return Err(SnapshotError::InTheWay { file }.into());
        }
    }
    Ok(())
}

/// Reads the projections that a snapshot lists.
pub fn read_projections(folder: &Path) -> Result<Vec<StoredProjection>> {
    let index = folder.join(INDEX);
    let SnapshotIndex { projections } = read_json(&index)?;
    if projections.is_empty() {
        return Err(SnapshotError::NoProjections { index }.into());
    }
    let mut stored = Vec::new();
    for (name, version) in projections {
        // A projection from a later release is refused by its name when it is compared, and need not be readable.
        let is_known = snapshot::project(&name, version, &[]).is_some();
        let value = if is_known { read_json(&folder.join(format!("{name}.json")))? } else { Value::Null };
        stored.push(StoredProjection { name, version, value });
    }
    Ok(stored)
}

/// Reads the digests of each stage's inputs. Returns `Value::Null` for a snapshot that has none.
pub fn read_input_digests(folder: &Path) -> Result<Value> {
    let file = folder.join(INPUT_DIGESTS);
    if !file.exists() {
        notice::note(format_args!(
            "the snapshot has no {INPUT_DIGESTS}, so it vouches for no stage; write it again"
        ));
        return Ok(Value::Null);
    }
    read_json(&file)
}

/// Reads the references of a snapshot. One that an earlier release wrote has none.
pub fn read_references(folder: &Path) -> Result<SnapshotReferences> {
    let file = folder.join(references::FILE);
    if !file.exists() || !files::read_long_text(&file)?.contains(REFERENCES_MARK) {
        return Ok(SnapshotReferences::default());
    }
    let references: SnapshotReferences = read_json(&file)?;
    references.check(&file)?;
    Ok(references)
}

fn read_json<T: DeserializeOwned>(file: &Path) -> Result<T> {
    let text = files::read_long_text(file).map_err(|source| SnapshotError::Unreadable { source })?;
    serde_json::from_str(&text)
        .map_err(|source| SnapshotError::Malformed { file: file.to_owned(), source }.into())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::rerun::fixtures::{file, success};

    fn write(folder: &Path, runs: &[Success]) -> Result<Vec<String>> {
        super::write(folder, runs, &Objects::of(folder))
    }

    #[test]
    fn a_snapshot_reads_back_with_no_differences() {
        let folder = tempfile::tempdir().unwrap();
        let runs = [success("train", 1, &[], &[file("out", "1")])];
        assert_eq!(write(folder.path(), &runs).unwrap().last().unwrap(), INDEX);
        for projection in read_projections(folder.path()).unwrap() {
            assert_eq!(projection.differences(&runs).unwrap(), []);
        }
        write(folder.path(), &runs).expect("a snapshot may replace a snapshot");
    }

    #[test]
    fn a_file_of_the_user_is_not_overwritten() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("stages.json"), "mine").unwrap();
        let error = write(folder.path(), &[success("train", 1, &[], &[])]).unwrap_err();
        assert!(matches!(error.fact(), Some(SnapshotError::InTheWay { .. })));
    }

    #[test]
    fn an_empty_snapshot_is_neither_written_nor_read() {
        let folder = tempfile::tempdir().unwrap();
        assert!(matches!(write(folder.path(), &[]).unwrap_err().fact(), Some(SnapshotError::NoSuccess)));
        fs::write(folder.path().join(INDEX), r#"{"projections":{}}"#).unwrap();
        let Err(error) = read_projections(folder.path()) else { panic!("an empty index was accepted") };
        assert!(matches!(error.fact(), Some(SnapshotError::NoProjections { .. })));
    }
}

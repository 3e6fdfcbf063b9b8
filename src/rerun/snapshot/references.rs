//! The references of a snapshot: what one run wrote to each output whose bytes may vary.
//!
//! No digest can say whether two numbers are near each other, so a reference has a copy of the output if that is
//! small. The references are no projection, since two sound runs may give different ones.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use base64::{Engine as _, prelude::BASE64_STANDARD};
use ledger_schema::{
    Artifact, Digest, ObjectRef, ObjectType, StageName, StagePath,
    body::Contract,
    manifest::{self, Manifest, Node},
};
use serde::{Deserialize, Serialize};
use stagelog_replay::{
    history::Success,
    snapshot::{self, Coverage, CoveredOutput},
};
use tempfile::TempDir;

use super::SnapshotError;
use crate::{
    base::{
        error::{Doing as _, Result},
        notice,
        os::files,
    },
    formats::diff::StoredFiles,
    store::objects::Objects,
};

pub const FILE: &str = "references.json";
const VERSION: u32 = 1;
/// The copies of one output's files have at most this many bytes, so that a snapshot stays fit for git.
const MOST_COPIED_BYTES: u64 = 1 << 20;
/// The copies of all outputs have at most this many bytes.
const MOST_COPIED_BYTES_IN_ALL: u64 = 32 << 20;

/// The content of the file of references.
#[derive(Serialize, Deserialize)]
pub struct SnapshotReferences {
    #[serde(rename = "stagelog_references")]
    version: u32,
    stages: BTreeMap<StageName, StageReferences>,
}

#[derive(Serialize, Deserialize)]
pub struct StageReferences {
    /// The digest of each input that the run read, in the order of its spec.
    pub inputs: Vec<Digest>,
    pub outputs: Vec<OutputReference>,
}

#[derive(Serialize, Deserialize)]
pub struct OutputReference {
    #[serde(flatten)]
    pub artifact: Artifact,
    /// The copies of its files, by their paths. Under the path of a folder is that folder's manifest.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    copies: BTreeMap<String, CopiedFile>,
}

/// The bytes of a file, in a form that survives git's conversion of line endings.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum CopiedFile {
    /// Text, with the ending of each line, so that the diff of a commit shows which values changed.
    Lines(Vec<String>),
    Base64(String),
}

impl CopiedFile {
    fn of(bytes: &[u8]) -> Self {
        match str::from_utf8(bytes) {
            Ok(text) if !text.contains('\0') => {
                Self::Lines(text.split_inclusive('\n').map(str::to_owned).collect())
            }
            _ => Self::Base64(BASE64_STANDARD.encode(bytes)),
        }
    }

    /// Returns `None` for a copy that is no base64.
    fn bytes(&self) -> Option<Vec<u8>> {
        match self {
            Self::Lines(lines) => Some(lines.concat().into_bytes()),
            Self::Base64(text) => BASE64_STANDARD.decode(text).ok(),
        }
    }
}

impl Default for SnapshotReferences {
    fn default() -> Self {
        Self { version: VERSION, stages: BTreeMap::new() }
    }
}

impl SnapshotReferences {
    /// Takes a reference of each output of `runs` that has no digest in a projection, and can be compared.
    pub fn take(runs: &[Success], objects: &Objects) -> Result<Self> {
        let mut outputs = snapshot::coverage(runs);
        outputs.retain(|output| output.coverage == Coverage::Reference);
        // If room runs out, the order in which the stages finished must not decide which outputs are copied.
        outputs.sort_by_key(|output| &output.run.name);

        let mut references = Self::default();
        let mut room_bytes = MOST_COPIED_BYTES_IN_ALL;
        for output in outputs {
            let mut artifact = output.written.clone();
            // A link's text may be a path of this machine.
            artifact.link = None;
            let reference =
                OutputReference { artifact, copies: copies_of(&output, objects, &mut room_bytes)? };
            let inputs = output.run.started.inputs.iter().map(|input| input.digest).collect();
            let stage = references.stages.entry(output.run.name.clone());
            stage.or_insert(StageReferences { inputs, outputs: Vec::new() }).outputs.push(reference);
        }
        Ok(references)
    }

    /// Refuses references that this build cannot read, or whose copies were edited. They were read from `file`.
    pub fn check(&self, file: &Path) -> Result<()> {
        if self.version != VERSION {
            return Err(SnapshotError::UnknownProjection {
                name: "references".to_owned(),
                version: self.version,
            }
            .into());
        }
        for output in self.stages.values().flat_map(|stage| &stage.outputs) {
            if !output.has_sound_copies() {
                let output = output.artifact.path.clone();
                return Err(SnapshotError::AlteredCopy { file: file.to_owned(), output }.into());
            }
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.stages.is_empty()
    }

    pub fn find(&self, stage: &StageName, path: &StagePath) -> Option<(&StageReferences, &OutputReference)> {
        let stage = self.stages.get(stage)?;
        let output = stage.outputs.iter().find(|output| output.artifact.path == *path)?;
        Some((stage, output))
    }
}

/// Copies as many of an output's files as there is room for, the smallest first. It warns if a check will need more.
fn copies_of(
    output: &CoveredOutput<'_>,
    objects: &Objects,
    room_in_all: &mut u64,
) -> Result<BTreeMap<String, CopiedFile>> {
    let CoveredOutput { run, declared, written, .. } = output;
    let mut copies = BTreeMap::new();
    // Under any other contract, digests decide. A copy would only put more of the project into git.
    let needs_copy = matches!(declared.compare, Contract::Tolerance(_))
        || (declared.compare.looks_inside() && written.content.is_none());
    if !needs_copy {
        return Ok(copies);
    }
    let warn = |why| {
        notice::warn(format_args!(
            "the snapshot has no whole copy of {}, {why}; a check without this ledger can only tell whether it is equal",
            written.path
        ));
    };
    if run.spec().no_store || !run.spec().secrets.is_empty() {
        warn("because its stage keeps no copies or has secrets");
        return Ok(copies);
    }

    if !objects.has_whole(&written.object()) {
        warn("because the store lacks it");
        return Ok(copies);
    }

    let mut parts = Vec::new();
    if written.r#type == ObjectType::Tree {
        parts = files_of(&written.path, &objects.manifest(&written.object())?);
        parts.sort_by_key(|(_, object)| object.size);
    }
    // Without its manifest, the copies of a folder's files are of no use.
    parts.insert(0, (written.path.to_string(), written.object()));
    let mut room_bytes = MOST_COPIED_BYTES.min(*room_in_all);
    for (path, object) in parts {
        if object.size > room_bytes {
            warn("because it is too large");
            break;
        }
        room_bytes -= object.size;
        *room_in_all -= object.size;
        copies.insert(path, CopiedFile::of(&objects.read(&object)?));
    }
    Ok(copies)
}

/// Returns the path and the object of each regular file in a folder.
fn files_of(folder: &StagePath, manifest: &Manifest) -> Vec<(String, ObjectRef)> {
    let mut files = Vec::new();
    for (name, node) in manifest {
        if let Node::File { digest, size, .. } = *node {
            files.push((format!("{folder}/{name}"), ObjectRef { r#type: ObjectType::File, digest, size }));
        }
    }
    files
}

impl OutputReference {
    /// Says whether each copy has the digest that the reference, or the manifest among the copies, gives it.
    fn has_sound_copies(&self) -> bool {
        let path = &self.artifact.path;
        let mut expected = BTreeMap::from([(path.to_string(), self.artifact.object())]);
        if let Some(manifest) = self.copied_manifest() {
            expected.extend(files_of(path, &manifest));
        }
        self.copies.iter().all(|(path, copy)| match (expected.get(path), copy.bytes()) {
            (Some(object), Some(bytes)) => object.digest == Digest::of(bytes),
            _ => false,
        })
    }

    fn copied_manifest(&self) -> Option<Manifest> {
        if self.artifact.r#type != ObjectType::Tree {
            return None;
        }
        manifest::decode(&self.copies.get(self.artifact.path.as_str())?.bytes()?).ok()
    }

    /// Returns what the referenced folder held, from the copy or else from the store. A file has no manifest.
    pub fn manifest(&self, objects: &Objects) -> Result<Option<Manifest>> {
        match self.copied_manifest() {
            Some(manifest) => Ok(Some(manifest)),
            None => Ok(objects.describe(&self.artifact)?.manifest),
        }
    }

    /// Makes the copies readable as files. What has no copy is sought in `objects`.
    pub fn unpack(&self, objects: &Objects) -> Result<ReferenceFiles> {
        let folder = files::temporary_in(&std::env::temp_dir())?;
        for bytes in self.copies.values().filter_map(CopiedFile::bytes) {
            let path = folder.path().join(Digest::of(&bytes).to_string());
            fs::write(&path, bytes).doing("write", &path)?;
        }
        Ok(ReferenceFiles { folder, objects: objects.clone() })
    }
}

/// The files of one reference: its copies under their digests, and behind those, the ledger's store.
pub struct ReferenceFiles {
    folder: TempDir,
    objects: Objects,
}

impl StoredFiles for ReferenceFiles {
    fn checked_path(&self, object: &ObjectRef) -> Result<PathBuf> {
        let copy = self.folder.path().join(object.digest.to_string());
        if copy.exists() { Ok(copy) } else { self.objects.checked_path(object) }
    }
}

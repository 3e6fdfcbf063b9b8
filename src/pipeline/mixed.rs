//! Finds the files of which the stages of one run have read different versions.
//!
//! Each stage checks that its inputs stay as they are while it runs. But a file that is edited between two stages
//! passes both checks, and the run's results are then of no one state of the project.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    path::Path,
};

use ledger_schema::{Artifact, Digest, ObjectRef, StageName, StagePath};
use schemars::JsonSchema;
use serde::Serialize;
use stagelog_replay::{freshness, history::Success};

use crate::{base::project::plain_path, store::objects::Objects};

/// A file that was changed between two stages that both read it.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
pub struct MixedVersions {
    /// The file's path.
    pub path: String,
    /// The stage that read the older version.
    pub earlier: StageName,
    /// The stage that read the newer version.
    pub later: StageName,
}

impl fmt::Display for MixedVersions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { path, earlier, later } = self;
        write!(f, "this run mixed two versions of {path}: it changed after {earlier} and before {later}")
    }
}

/// An input of a run.
#[derive(Clone, Copy)]
struct ReadInput<'a> {
    run: &'a Success,
    artifact: &'a Artifact,
}

/// Compares what the `runs` have read. Each is the success that stands for one stage after a run of the pipeline.
pub(super) fn find(runs: &[Success], objects: &Objects) -> Vec<MixedVersions> {
    // Many stages may read one version of a path, and one of them can stand for all.
    let mut versions: BTreeMap<&Path, BTreeMap<Digest, ReadInput<'_>>> = BTreeMap::new();
    for run in runs {
        for artifact in freshness::whole_inputs(run) {
            let of_path = versions.entry(plain_path(&artifact.path)).or_default();
            of_path.entry(artifact.digest).or_insert(ReadInput { run, artifact });
        }
    }

    let mut contents = FolderContents { objects, known: BTreeMap::new() };
    let mut mixed = BTreeSet::new();
    for (path, inner_versions) in &versions {
        let outer_inputs =
            path.ancestors().filter_map(|above| versions.get(above)).flat_map(BTreeMap::values);
        for outer in outer_inputs {
            for inner in inner_versions.values().filter(|inner| inner.run.index != outer.run.index) {
                let (earlier, later) =
                    if inner.run.index < outer.run.index { (inner, outer) } else { (outer, inner) };
                for path in contents.differences(inner, outer) {
                    if !was_written_since(&path, earlier.run, runs) {
                        mixed.insert(MixedVersions {
                            path,
                            earlier: earlier.run.name.clone(),
                            later: later.run.name.clone(),
                        });
                    }
                }
            }
        }
    }
    mixed.into_iter().collect()
}

/// Says whether `reader` or a later stage wrote a file. A change that the pipeline makes itself is meant.
fn was_written_since(path: &str, reader: &Success, runs: &[Success]) -> bool {
    let mut outputs =
        runs.iter().filter(|run| run.index >= reader.index).flat_map(|run| &run.finished.outputs);
    outputs.any(|output| Path::new(path).starts_with(output.path.as_str()))
}

/// Lists the files of inputs, and reads each manifest only once.
struct FolderContents<'a> {
    objects: &'a Objects,
    known: BTreeMap<(StagePath, Digest), BTreeMap<String, ObjectRef>>,
}

impl FolderContents<'_> {
    /// Returns the files that both inputs have, with other bytes. A file that only one has may just be excluded
    /// from the other, unless both are the same folder and exclude the same.
    fn differences(&mut self, inner: &ReadInput<'_>, outer: &ReadInput<'_>) -> Vec<String> {
        self.load(inner.artifact);
        self.load(outer.artifact);
        let files_of =
            |input: &ReadInput<'_>| &self.known[&(input.artifact.path.clone(), input.artifact.digest)];
        let inner_files = files_of(inner);
        let outer_files = files_of(outer);
        let inner_spec = inner.run.spec();
        let outer_spec = outer.run.spec();
        let must_list_the_same = inner.artifact.path == outer.artifact.path
            && inner_spec.kind == outer_spec.kind
            && inner_spec.exclude == outer_spec.exclude
            && inner_spec.path_excludes == outer_spec.path_excludes;

        let mut different = Vec::new();
        for (path, object) in inner_files {
            let is_different = match outer_files.get(path) {
                Some(other) => other != object,
                None => must_list_the_same && !is_output_of(path, outer.run),
            };
            if is_different {
                different.push(path.clone());
            }
        }
        different
    }

    fn load(&mut self, artifact: &Artifact) {
        self.known.entry((artifact.path.clone(), artifact.digest)).or_insert_with(|| {
            // A manifest that cannot be read leaves nothing to compare, and is for `verify` to report.
            let Ok(scan) = self.objects.describe(artifact) else { return BTreeMap::new() };
            scan.files(plain_path(&artifact.path))
                .map(|(object, path)| (path.display().to_string(), object))
                .collect()
        });
    }
}

/// A stage's own outputs are no part of its input folders.
fn is_output_of(path: &str, run: &Success) -> bool {
    run.spec().outputs.iter().any(|output| Path::new(path).starts_with(output.path.as_str()))
}

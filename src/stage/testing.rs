//! Builds small projects, jobs and recorded runs for the unit tests of this layer, with no ledger.

use std::{fs, path::PathBuf};

use ledger_schema::{
    Artifact, Body, StagePath,
    body::{Evidence, Output, Spec, StageFinished, StageStarted},
};
use serde::Serialize;
use serde_json::json;
use stagelog_replay::history::Success;
use tempfile::TempDir;

use super::{Context, Declaration, Job, Kind, Workspace};
pub use crate::store::ledger::testing::environment;
use crate::{
    base::{error::Result, project::Project},
    store::objects::{Objects, Scanner, Selection},
};

/// A kind that declares only the defaults, and does nothing.
#[derive(Serialize)]
struct IdleKind;

impl Kind for IdleKind {
    fn declaration(&self) -> Declaration<'_> {
        Declaration::default()
    }

    fn run(&self, _: &mut Context<'_>) -> Result<()> {
        Ok(())
    }
}

pub fn path(text: &str) -> StagePath {
    text.parse().unwrap()
}

pub fn spec(inputs: &[&str], outputs: &[&str]) -> Spec {
    Spec::builder()
        .kind("test")
        .params(Default::default())
        .inputs(inputs.iter().copied().map(path).collect())
        .outputs(outputs.iter().map(|output| Output::builder().path(path(output)).build()).collect())
        .build()
}

pub fn job(spec: Spec) -> Job {
    Job::new("test".parse().unwrap(), spec, Box::new(IdleKind))
}

/// Returns a run of the stage `test` that gave these outputs and events.
pub fn success(spec: Spec, outputs: Vec<Artifact>, reports: &[Body]) -> Success {
    let environment = environment();
    let reports: Vec<_> = reports.iter().map(|body| json!({ "kind": body.kind(), "body": body })).collect();
    // Only the crate that defines `Success` can build one field by field.
    let success = json!({
        "name": "test",
        "run": "0".repeat(32),
        "signer": "0".repeat(64),
        "index": 1,
        "started": StageStarted::builder().spec(spec).inputs(Vec::new()).environment(environment).build(),
        "reports": reports,
        "finished": StageFinished::builder().outputs(outputs).evidence(Evidence::builder().wall_ms(1).build()).build(),
    });
    serde_json::from_value(success).unwrap()
}

/// An empty project with a store and a shelf beside it, all in a temporary folder.
pub struct TestProject {
    pub project: Project,
    pub workspace: Workspace,
    pub objects: Objects,
    _folder: TempDir,
}

impl TestProject {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let top = folder.path().canonicalize().unwrap();
        for name in ["project", "ledger/objects", "ledger/tmp"] {
            fs::create_dir_all(top.join(name)).unwrap();
        }
        let project = Project::at(top.join("project")).unwrap();
        let workspace = Workspace::mirror("/".as_ref(), project.path().clone(), top.join("aside"));
        Self { project, workspace, objects: Objects::lockless(&top.join("ledger")), _folder: folder }
    }

    pub fn place(&self, name: &str) -> PathBuf {
        self.workspace.locate(&path(name))
    }

    pub fn write(&self, name: &str, text: &str) {
        let place = self.place(name);
        fs::create_dir_all(place.parent().unwrap()).unwrap();
        fs::write(place, text).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.place(name)).unwrap()
    }

    pub fn store(&self, text: &str) {
        self.objects.store_all([text.as_bytes()]).unwrap();
    }

    /// Hashes a file or folder, and stores nothing.
    pub fn artifact(&self, name: &str) -> Artifact {
        Scanner::new(&Selection::default()).scan(&path(name), &self.place(name)).unwrap().unwrap().artifact
    }

    /// Returns the text of each file that was set aside.
    pub fn shelved(&self) -> Vec<String> {
        let entries = self.workspace.shelf().entries();
        entries.iter().map(|entry| fs::read_to_string(&entry.kept_at).unwrap()).collect()
    }
}

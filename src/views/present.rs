//! Finds out which of the recorded versions of a path is in the project now.
//!
//! A `restore` or a switch of branches can put the files of any earlier run there, so the latest run says nothing of
//! that. Only hashing does.

use std::cell::RefCell;

use ledger_schema::{Artifact, StagePath, body::Spec};
use stagelog_replay::{history::Success, lineage::Step};

use crate::{
    audit::ancestry::RunArchive,
    base::{error::Result, hashing, os::files},
    stage::Workspace,
    store::objects::{ObjectError, Scanner},
};

/// How what stands at a path relates to one recorded version of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    Same,
    Other,
    Absent,
}

/// Which run of a stage has its products in the project.
pub enum PresentRun {
    /// The latest run has, except that the products at these paths are not there at all.
    Latest { absent: Vec<String> },
    /// This earlier run has.
    Earlier(Box<Step>),
    /// No run has. At these paths, something else stands than the latest run made.
    Unrecorded { changed: Vec<String> },
}

/// How the products of one run stand in the project, by their paths.
#[derive(Default)]
pub struct ProductPaths {
    pub same: Vec<String>,
    pub changed: Vec<String>,
    pub absent: Vec<String>,
}

/// What stood at a path, as a stage with this spec sees it.
struct RememberedScan {
    spec: Spec,
    path: StagePath,
    artifact: Option<Artifact>,
}

/// The files of a project. A folder is hashed only once for all the runs that choose its files alike.
pub struct PresentFiles<'a> {
    workspace: &'a Workspace,
    scans: RefCell<Vec<RememberedScan>>,
}

impl<'a> PresentFiles<'a> {
    pub fn of(workspace: &'a Workspace) -> Self {
        Self { workspace, scans: RefCell::default() }
    }

    pub fn workspace(&self) -> &Workspace {
        self.workspace
    }

    /// Says whether an input or output of `run` is there as it was recorded.
    pub fn presence(&self, run: &Success, recorded: &Artifact) -> Result<Presence> {
        if !files::occupied(&self.workspace.locate(&recorded.path)) {
            return Ok(Presence::Absent);
        }
        match self.scan(run.spec(), &recorded.path)? {
            Some(present) if present.is_same_as(recorded) => Ok(Presence::Same),
            Some(_) | None => Ok(Presence::Other),
        }
    }

    /// Returns what stands at `path`, or `None` if no stage could record that, as with a link that leads nowhere.
    fn scan(&self, spec: &Spec, path: &StagePath) -> Result<Option<Artifact>> {
        // Runs often differ in their command and variables, which do not choose the files of a folder.
        let mut spec = spec.clone();
        spec.params.clear();
        spec.parameters.clear();
        spec.variables.clear();
        if let Some(known) =
            self.scans.borrow().iter().find(|known| known.path == *path && known.spec == spec)
        {
            return Ok(known.artifact.clone());
        }

        let is_output = spec.outputs.iter().any(|output| output.path == *path);
        let selection = if is_output {
            self.workspace.output_selection(&spec)?
        } else {
            self.workspace.input_selection(&spec)?
        };
        let artifact = match Scanner::new(&selection).scan(path, &self.workspace.locate(path)) {
            Ok(scan) => scan.map(|scan| scan.artifact),
            Err(error) if matches!(error.fact(), Some(ObjectError::SpecialFile { .. })) => None,
            Err(error) => return Err(error),
        };
        self.scans.borrow_mut().push(RememberedScan { spec, path: path.clone(), artifact: artifact.clone() });
        Ok(artifact)
    }

    /// Says whether a link of the project leads elsewhere than the one that was recorded at its path. The two may
    /// still lead to the same bytes.
    pub fn links_elsewhere(&self, recorded: &Artifact) -> bool {
        let Some(recorded_target) = &recorded.link else { return false };
        let Ok(target) = self.workspace.locate(&recorded.path).read_link() else { return false };
        recorded_target.parse().is_ok_and(|name| files::os_path(&name) != target)
    }

    /// Sorts the outputs and the installed files of a run by whether they are there.
    pub fn products(&self, step: &Step) -> Result<ProductPaths> {
        let mut paths = ProductPaths::default();
        for output in &step.run.finished.outputs {
            paths.add(output.path.to_string(), self.presence(&step.run, output)?);
        }
        for (folder, install) in step.installs() {
            for (name, digest) in install.files {
                let path = format!("{folder}/{name}");
                let place = self.workspace.locate(&path.parse()?);
                let presence = if !files::occupied(&place) {
                    Presence::Absent
                } else if place.is_file() && hashing::hash_file(&place)?.digest == digest {
                    Presence::Same
                } else {
                    Presence::Other
                };
                paths.add(path, presence);
            }
        }
        Ok(paths)
    }

    /// Finds the run whose products are there, among the runs of the stage whose latest success is `latest`.
    pub fn run_of_stage(&self, runs: &RunArchive, latest: &Step) -> Result<PresentRun> {
        let ProductPaths { changed, absent, .. } = self.products(latest)?;
        if changed.is_empty() {
            return Ok(PresentRun::Latest { absent });
        }
        let explains_the_changes = |step: &Step| {
            let earlier = self.products(step)?;
            // A run that wrote to other paths may have left its files too, but does not explain these.
            Ok(earlier.changed.is_empty() && changed.iter().all(|path| earlier.same.contains(path)))
        };
        match runs.find_last_of_stage(&latest.run.name, explains_the_changes)? {
            Some(earlier) => Ok(PresentRun::Earlier(Box::new(earlier))),
            None => Ok(PresentRun::Unrecorded { changed }),
        }
    }
}

impl ProductPaths {
    fn add(&mut self, path: String, presence: Presence) {
        match presence {
            Presence::Same => self.same.push(path),
            Presence::Other => self.changed.push(path),
            Presence::Absent => self.absent.push(path),
        }
    }
}

//! Where a stage's files are: in the project itself, or in a replay's copy of it.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use ledger_schema::{Artifact, StagePath, body::Spec};
use stagelog_replay::compare::Change;

use crate::{
    base::{
        error::{Doing as _, Error, Result},
        os::files,
        project::Project,
    },
    store::{
        ledger::Ledger,
        objects::{Objects, Scan, Scanner, Selection},
    },
};

pub struct Workspace {
    /// What stands for `/`.
    base: PathBuf,
    /// The project's absolute path, below `base`.
    project: StagePath,
    root: PathBuf,
    /// No part of any folder, whatever its name.
    ledger: Vec<PathBuf>,
    shelf: PathBuf,
}

impl Workspace {
    /// The user's own files.
    pub fn live(project: &Project, ledger: &Ledger) -> Self {
        let mut workspace = Self::mirror(Path::new("/"), project.path().clone(), ledger.shelf());
        workspace.ledger =
            [ledger.folder(), ledger.own_folder()].into_iter().flat_map(Path::canonicalize).collect();
        workspace
    }

    /// The user's files, while someone else's ledger is replayed. Nothing is written there.
    pub fn beside(project: &Project) -> Self {
        Self::mirror(Path::new("/"), project.path().clone(), PathBuf::new())
    }

    /// A copy of part of a file system under `base`, in which the project had the path `project`.
    /// Inputs outside the project keep their places relative to it.
    pub fn mirror(base: &Path, project: StagePath, shelf: PathBuf) -> Self {
        let mut workspace =
            Self { base: base.to_owned(), project, root: PathBuf::new(), ledger: Vec::new(), shelf };
        workspace.root = workspace.locate(&StagePath::project());
        workspace
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Where something that is in an output's way is put.
    pub fn shelf(&self) -> &Path {
        &self.shelf
    }

    /// The absolute path that `path` stands for.
    pub fn absolute(&self, path: &StagePath) -> StagePath {
        self.project.join(path.as_str()).expect("a path joins")
    }

    /// How `path` is recorded: from the project, if it lies in it.
    pub fn name(&self, path: &StagePath) -> StagePath {
        self.project
            .path_to(&self.absolute(path))
            .and_then(|inside| inside.parse().ok())
            .unwrap_or_else(|| path.clone())
    }

    /// Where `path` is. No `..` can lead above the base.
    pub fn locate(&self, path: &StagePath) -> PathBuf {
        self.base.join(self.absolute(path).as_str().trim_start_matches('/'))
    }

    /// In a mirror, keeps an output that is a link from leading to a live file.
    pub fn confine(&self, output: &StagePath) -> Result<()> {
        let place = self.locate(output);
        if let Ok(target) = place.read_link()
            && !target.starts_with(&self.base)
            && let Ok(copy) = target.strip_prefix("/").map(|below| self.base.join(below))
            && copy.exists()
            && files::link_above(&self.base, &place).is_none()
        {
            fs::remove_file(&place).and_then(|()| symlink(copy, &place)).doing("link", &place)?;
        }
        match place.canonicalize() {
            Ok(real) if !real.starts_with(&self.base) => Err(Error::unavailable(format!(
                "the output {output} is a link to {}, a live file",
                real.display()
            ))
            .old_hint("declare the link's target as an input")),
            _ => Ok(()),
        }
    }

    pub fn output_selection(&self, spec: &Spec) -> Result<Selection> {
        Ok(Selection::excluding(&spec.exclude)?.skipping(self.ledger.clone()))
    }

    /// A stage may write into a folder that it reads. Its outputs are then no part of that input.
    pub fn input_selection(&self, spec: &Spec) -> Result<Selection> {
        let outputs = spec.outputs.iter().map(|output| self.locate(&output.path));
        Ok(self
            .output_selection(spec)?
            .skipping(outputs)
            .skipping_virtualenvs()
            .obeying_dockerignore(spec.dockerignore))
    }

    /// How a recorded input or output of a stage differs from what is at its path now.
    pub fn changes(&self, spec: &Spec, recorded: &Artifact, objects: &Objects) -> Result<Vec<Change>> {
        let is_output = spec.outputs.iter().any(|output| output.path == recorded.path);
        let selection = if is_output { self.output_selection(spec) } else { self.input_selection(spec) }?;
        let now = Scanner::new(&selection).scan(&recorded.path, &self.locate(&recorded.path))?;
        Ok(Scan::changes(recorded, now.as_ref(), objects))
    }
}

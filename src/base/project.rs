//! The project: the folder from which all recorded paths start.

use std::path::{Path, PathBuf};

use ledger_schema::StagePath;

use crate::base::{
    error::{Doing as _, ErrorKind, Fact, Result},
    os::files::{self, OWN_PREFIX},
};

/// Why a path cannot be recorded.
#[derive(Debug, thiserror::Error)]
pub enum ProjectPathError {
    #[error("the path {} is not UTF-8", path.display())]
    NotUtf8 { path: PathBuf },
    #[error("the output {path} lies in the ledger")]
    OutputInLedger { path: String },
    #[error("the whole project cannot be an output")]
    OutputIsProject,
    #[error("the output {path} is outside the project, {project}")]
    OutputOutside { path: String, project: StagePath },
}

impl Fact for ProjectPathError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

/// Translates between the paths of this machine and those that a ledger records.
#[derive(Clone, Debug)]
pub struct Project {
    /// The project's folder, as an absolute path with no links.
    root: PathBuf,
    /// The same folder, in the form that is recorded.
    recorded_root: StagePath,
}

impl Project {
    /// Returns the project of work that is done in `folder`. That is the folder above the ledger's `.stagelog`,
    /// if `folder` lies in it. With a ledger that is kept elsewhere, `folder` itself is the project.
    pub fn around(folder: &Path, ledger: &Path) -> Result<Self> {
        let folder = folder.canonicalize().doing("find", folder)?;
        match folder_above(ledger) {
            Some(root) if folder.starts_with(&root) => Self::at(root),
            _ => Self::at(folder),
        }
    }

    /// Returns the project that a ledger describes, wherever the user stands. A ledger that is kept outside any
    /// project is taken to describe the working folder.
    pub fn of(ledger: &Path) -> Result<Self> {
        match folder_above(ledger) {
            Some(root) => Self::at(root),
            None => Self::at(working_folder()?),
        }
    }

    /// Returns the project at `root`, which must be absolute and have no links.
    pub fn at(root: PathBuf) -> Result<Self> {
        let recorded_root = as_text(&root)?.parse()?;
        Ok(Self { root, recorded_root })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Returns the root, in the form that is recorded.
    pub fn path(&self) -> &StagePath {
        &self.recorded_root
    }

    /// Says where a recorded path is on this machine.
    pub fn locate(&self, path: &StagePath) -> PathBuf {
        let absolute = self.recorded_root.join(path.as_str()).expect("a path joins");
        PathBuf::from(absolute.as_str())
    }

    /// Says how to record `path`, as typed in `folder`. What lies in the project is named from its root.
    pub fn name(&self, folder: &StagePath, path: &str) -> Result<StagePath> {
        let joined = folder.join(path)?;
        if joined.is_inside() {
            return Ok(joined);
        }
        // The project may be reached through a link, as a home folder on a cluster often is.
        let place = self.locate(&joined);
        let Some(root) = place.ancestors().find(|above| self.is_root(above)) else { return Ok(joined) };
        let inside = place.strip_prefix(root).expect("a path starts with each of its ancestors");
        Ok(StagePath::project().join(&format!("./{}", as_text(inside)?))?)
    }

    fn is_root(&self, folder: &Path) -> bool {
        folder.canonicalize().is_ok_and(|real| real == self.root)
    }

    /// Says how to record a file or folder that exists.
    pub fn name_of(&self, path: &Path) -> Result<StagePath> {
        let real = if path.is_dir() {
            path.canonicalize().doing("find", path)?
        } else {
            // Only the folder is resolved, so a file that is a link keeps its own name.
            let folder = files::parent(path);
            let mut real = folder.canonicalize().doing("find", folder)?;
            if let Some(name) = path.file_name() {
                real.push(name);
            }
            real
        };
        self.name(&StagePath::project(), as_text(&real)?)
    }

    /// Does what [`Self::name`] does, for an output. An output must lie in the project, because a replay could
    /// not keep one that lies outside from overwriting the user's files.
    pub fn name_output(&self, folder: &StagePath, path: &str) -> Result<StagePath> {
        let name = self.name(folder, path)?;
        let Some(from_root) = StagePath::project().path_to(&name) else {
            if name.is_inside() {
                return Err(ProjectPathError::OutputIsProject.into());
            }
            let project = self.recorded_root.clone();
            return Err(ProjectPathError::OutputOutside { path: path.to_owned(), project }.into());
        };
        if from_root.split('/').next() == Some(OWN_PREFIX) {
            return Err(ProjectPathError::OutputInLedger { path: path.to_owned() }.into());
        }
        Ok(name)
    }
}

/// Returns the folder that holds a ledger named `.stagelog`. A ledger of any other name belongs to no folder.
fn folder_above(ledger: &Path) -> Option<PathBuf> {
    if !ledger.ends_with(OWN_PREFIX) {
        return None;
    }
    files::parent(ledger).canonicalize().ok()
}

/// Returns a recorded path in the form in which the project's own folder is empty, and so is the last ancestor of
/// all that lies in it.
pub fn plain_path(path: &StagePath) -> &Path {
    if *path == StagePath::project() { Path::new("") } else { Path::new(path.as_str()) }
}

pub fn working_folder() -> Result<PathBuf> {
    std::env::current_dir().doing("find", ".")
}

fn as_text(path: &Path) -> Result<&str> {
    match path.to_str() {
        Some(text) => Ok(text),
        None => Err(ProjectPathError::NotUtf8 { path: path.to_owned() }.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_through_a_link_to_the_project_is_named_from_its_root() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().canonicalize().unwrap().join("project");
        let link = folder.path().join("link");
        std::fs::create_dir(&root).unwrap();
        std::os::unix::fs::symlink(&root, &link).unwrap();

        let project = Project::at(root).unwrap();
        let name = project.name(&StagePath::project(), link.join("data.csv").to_str().unwrap()).unwrap();
        assert_eq!(name, StagePath::project().join("data.csv").unwrap());
    }

    #[test]
    fn an_output_must_lie_in_the_project_and_not_in_the_ledger() {
        let folder = tempfile::tempdir().unwrap();
        let project = Project::at(folder.path().canonicalize().unwrap()).unwrap();
        let name = |path| project.name_output(&StagePath::project(), path);

        assert!(name("results/a.txt").is_ok());
        assert!(matches!(
            name(".stagelog/a").unwrap_err().fact(),
            Some(ProjectPathError::OutputInLedger { .. })
        ));
        assert!(matches!(name(".").unwrap_err().fact(), Some(ProjectPathError::OutputIsProject)));
        assert!(matches!(name("../a").unwrap_err().fact(), Some(ProjectPathError::OutputOutside { .. })));
    }
}

//! The project: the folder from which all recorded paths start.

use std::path::{Path, PathBuf};

use ledger_schema::StagePath;

use crate::base::{
    error::{Doing as _, Error, Result},
    os::{files, files::OWN_PREFIX},
};

#[derive(Clone, Debug)]
pub struct Project {
    /// Absolute, with no links.
    root: PathBuf,
    name: StagePath,
}

impl Project {
    /// The project of work done in `folder`: the folder above `.stagelog`, if that holds it.
    /// A ledger that is kept elsewhere leaves `folder` as the project.
    pub fn around(folder: &Path, ledger: &Path) -> Result<Self> {
        let folder = folder.canonicalize().doing("find", folder)?;
        Self::at(home_of(ledger).filter(|home| folder.starts_with(home)).unwrap_or(folder))
    }

    /// The project that a ledger describes, wherever the user stands.
    pub fn of(ledger: &Path) -> Result<Self> {
        Self::at(home_of(ledger).map_or_else(working_folder, Ok)?)
    }

    pub fn at(root: PathBuf) -> Result<Self> {
        Ok(Self { name: text(&root)?.parse()?, root })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The root, in the form that is recorded.
    pub fn path(&self) -> &StagePath {
        &self.name
    }

    /// Where a recorded path is on this machine.
    pub fn locate(&self, path: &StagePath) -> PathBuf {
        self.name.join(path.as_str()).expect("a path joins").as_str().into()
    }

    /// How to record `path`, as typed in `folder`. What lies in the project is named from its root.
    pub fn name(&self, folder: &StagePath, path: &str) -> Result<StagePath> {
        let joined = folder.join(path)?;
        if joined.is_inside() {
            return Ok(joined);
        }
        // The project may be reached through a link, as a home folder on a cluster often is.
        let place = self.locate(&joined);
        let root = place.ancestors().find(|above| above.canonicalize().is_ok_and(|real| real == self.root));
        match root.and_then(|root| place.strip_prefix(root).ok()) {
            Some(inside) => Ok(StagePath::project().join(&format!("./{}", text(inside)?))?),
            None => Ok(joined),
        }
    }

    /// How to record a file or folder that exists.
    pub fn name_of(&self, path: &Path) -> Result<StagePath> {
        let folder = if path.is_dir() { path } else { files::parent(path) };
        let mut real = folder.canonicalize().doing("find", folder)?;
        real.extend(path.file_name().filter(|_| !path.is_dir()));
        self.name(&StagePath::project(), text(&real)?)
    }

    /// Like [`Self::name`], for an output. A replay could not keep one outside off the user's files.
    pub fn name_output(&self, folder: &StagePath, path: &str) -> Result<StagePath> {
        let name = self.name(folder, path)?;
        match StagePath::project().path_to(&name) {
            Some(inside) if inside.split('/').next() == Some(OWN_PREFIX) => {
                Err(Error::bad_input(format!("the output {path} lies in the ledger")).old_hint("write it elsewhere"))
            }
            Some(_) => Ok(name),
            None if name.is_inside() => Err(Error::bad_input("the whole project cannot be an output")
                .old_hint("name the files or folders that the stage writes")),
            None => Err(Error::bad_input(format!("the output {path} is outside the project, {}", self.name))
                .old_hint("link its folder into the project, as with `ln -s /scratch/results results`, and name it there")),
        }
    }
}

fn home_of(ledger: &Path) -> Option<PathBuf> {
    ledger.ends_with(OWN_PREFIX).then(|| files::parent(ledger).canonicalize().ok())?
}

pub fn working_folder() -> Result<PathBuf> {
    std::env::current_dir().doing("find", ".")
}

fn text(path: &Path) -> Result<&str> {
    let not_text =
        || Error::bad_input(format!("the path {} is not UTF-8", path.display())).old_hint("rename it");
    path.to_str().ok_or_else(not_text)
}

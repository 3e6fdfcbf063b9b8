//! Makes an output a symbolic link to a data set that stays where it is.

use std::path::{Path, PathBuf};

use ledger_schema::StagePath;

use crate::{
    base::{
        error::{Doing as _, Error, Result},
        os::files,
    },
    stage::Input,
};

/// Writes at `staged` the link that will stand at `place`, as the output `path`.
pub fn make(data: &Input<'_>, path: &StagePath, place: &Path, staged: &Path) -> Result<()> {
    let real = data.place.canonicalize().doing("find", &data.place)?;
    let folder = files::parent(place).canonicalize().doing("find", place)?;
    if real.starts_with(folder.join(place.file_name().unwrap_or_default())) {
        return Err(Error::bad_input(format!("{path} is the data set itself, so it cannot be a link to it"))
            .old_hint("choose another `out`"));
    }
    // Inside the project a link is relative, so that the project can move.
    let up: PathBuf = path.as_str().split('/').skip(1).map(|_| "..").collect();
    let relative = up.join(data.scan.artifact.path.as_str());
    let holds = data.scan.artifact.path.is_inside() && files::is_same(&folder.join(&relative), &real);
    std::os::unix::fs::symlink(if holds { relative } else { real }, staged).doing("link", place)
}

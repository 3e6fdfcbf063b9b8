//! Makes an output a symbolic link to a data set that stays where it is.

use std::{
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use ledger_schema::StagePath;

use super::AcquireError;
use crate::{
    base::{
        error::{Doing as _, Result},
        os::files,
    },
    stage::Input,
};

/// Writes at `staged` the link that will stand at `place`, as the output `path`.
pub fn make(data: &Input<'_>, path: &StagePath, place: &Path, staged: &Path) -> Result<()> {
    let real_data = data.place.canonicalize().doing("find", &data.place)?;
    let link_folder = files::parent(place).canonicalize().doing("find", place)?;
    let real_link = link_folder.join(place.file_name().unwrap_or_default());
    if real_data.starts_with(real_link) {
        return Err(AcquireError::LinkToItself { path: path.clone() }.into());
    }

    // Inside the project a link is relative, so that the project can move. If a folder on the way is itself a
    // link, the relative path may lead elsewhere, so it is tried first.
    let data_path = &data.scan.artifact.path;
    let relative = relative_target(path, data_path);
    let can_be_relative = data_path.is_inside() && files::is_same(&link_folder.join(&relative), &real_data);
    let target = if can_be_relative { relative } else { real_data };
    symlink(target, staged).doing("link", place)
}

/// Returns the way from the folder of `link` up to the project's root, and from there down to `data`.
fn relative_target(link: &StagePath, data: &StagePath) -> PathBuf {
    let depth = link.as_str().matches('/').count();
    Path::new(&"../".repeat(depth)).join(data.as_str())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_relative_link_climbs_one_level_for_each_folder_above_it() {
        let target = |link: &str| relative_target(&link.parse().unwrap(), &"raw/d.zip".parse().unwrap());
        assert_eq!(target("d.zip").as_os_str(), "raw/d.zip");
        assert_eq!(target("a/b/d.zip").as_os_str(), "../../raw/d.zip");
    }
}

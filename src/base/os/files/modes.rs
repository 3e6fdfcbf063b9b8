//! Gives new files the permissions that they would have had under another umask.
//!
//! A umask belongs to the whole process, so it cannot be changed for one stage among several.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{MetadataExt as _, PermissionsExt as _},
    path::Path,
};

use super::{create_folder, occupied};
use crate::base::error::{Doing as _, Result};

const OWNER_MAY_EXECUTE: u32 = 0o100;
const ALL_MAY_LIST_AND_ENTER: u32 = 0o555;
/// A shared folder hands its group down by this bit.
const SET_GROUP_ID: u32 = 0o2000;

/// Creates a folder and any that are missing above it, as if under `umask`.
pub fn create_folder_under(path: &Path, umask: u32) -> Result<()> {
    let outermost_new = path.ancestors().take_while(|folder| !occupied(folder)).last();
    create_folder(path)?;
    if let Some(folder) = outermost_new {
        set_modes(folder, umask)?;
    }
    Ok(())
}

/// Gives a new file or folder, and all in it, the modes that are usual under `umask`.
pub fn set_modes(path: &Path, umask: u32) -> Result<()> {
    change_modes(path, |_, widest| widest & !umask)
}

/// Does what [`set_modes`] does, for what was made under the umask `from`. A mode that is not the usual one under
/// `from` was chosen by its maker, so it is only narrowed.
pub fn rebase_modes(path: &Path, from: u32, umask: u32) -> Result<()> {
    change_modes(path, |mode, widest| {
        let is_usual = mode == (widest & !from);
        if is_usual { widest & !umask } else { mode & !umask }
    })
}

/// Sets the mode of `path` and all in it. `new_mode` is given the present mode, and the widest that such a file
/// gets when it is made: 0o777 for a folder or a program, and 0o666 for data.
fn change_modes(path: &Path, new_mode: impl Fn(u32, u32) -> u32) -> Result<()> {
    for entry in walkdir::WalkDir::new(path).follow_root_links(false) {
        let entry = entry.doing("read", path)?;
        let metadata = entry.metadata().doing("read", entry.path())?;
        // A file that has another name too is not new, and keeps its mode.
        let is_new_file = metadata.is_file() && metadata.nlink() == 1;
        if !metadata.is_dir() && !is_new_file {
            continue;
        }

        let widest = if metadata.mode() & OWNER_MAY_EXECUTE != 0 { 0o777 } else { 0o666 };
        let mut mode = new_mode(metadata.mode() & 0o777, widest);
        if metadata.is_dir() {
            mode |= metadata.mode() & SET_GROUP_ID;
        }
        set_mode(entry.path(), mode)?;
    }
    Ok(())
}

/// Lets everyone list and enter a folder.
pub fn make_searchable(folder: &Path) -> Result<()> {
    let mode = fs::metadata(folder).doing("read", folder)?.mode() & 0o7777;
    // Only a folder's owner may set its mode, so one that is open already is left alone.
    if mode & ALL_MAY_LIST_AND_ENTER == ALL_MAY_LIST_AND_ENTER {
        return Ok(());
    }
    set_mode(folder, mode | ALL_MAY_LIST_AND_ENTER)
}

fn set_mode(path: &Path, mode: u32) -> Result<()> {
    fs::set_permissions(path, Permissions::from_mode(mode)).doing("set the mode of", path)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mode_of(path: &Path) -> u32 {
        fs::metadata(path).unwrap().mode() & 0o777
    }

    #[test]
    fn a_usual_mode_follows_the_umask_and_a_chosen_one_only_narrows() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        fs::write(&path, "").unwrap();
        for (before, after) in [(0o644, 0o660), (0o755, 0o770), (0o600, 0o600), (0o444, 0o440)] {
            set_mode(&path, before).unwrap();
            rebase_modes(&path, 0o022, 0o007).unwrap();
            assert_eq!(mode_of(&path), after, "{before:o}");
        }
    }

    #[test]
    fn what_was_there_before_keeps_its_mode() {
        let folder = tempfile::tempdir().unwrap();
        set_mode(folder.path(), 0o755).unwrap();
        create_folder_under(&folder.path().join("a/b"), 0o077).unwrap();
        assert_eq!(mode_of(folder.path()), 0o755);
        assert_eq!(mode_of(&folder.path().join("a")), 0o700);

        let linked = folder.path().join("linked");
        fs::write(&linked, "").unwrap();
        set_mode(&linked, 0o644).unwrap();
        fs::hard_link(&linked, folder.path().join("a/other name")).unwrap();
        set_modes(&folder.path().join("a"), 0o077).unwrap();
        assert_eq!(mode_of(&linked), 0o644);
    }
}

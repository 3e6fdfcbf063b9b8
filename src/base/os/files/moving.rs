//! Moves and removes files and folders, also those that a stage has made read-only.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::{ffi::OsStrExt as _, fs::MetadataExt as _, fs::PermissionsExt as _},
    path::Path,
};

use ledger_schema::Digest;
use rustix::io::Errno;
use tempfile::TempDir;

use super::{OWN_PREFIX, create_folder, parent};
use crate::base::error::{Doing as _, Result};

const OWNER_MAY_DO_ALL: u32 = 0o700;

/// Renames a file or folder. A read-only folder that stands in the way of that is writable for a moment.
pub fn move_to(from: &Path, to: &Path) -> io::Result<()> {
    match fs::rename(from, to) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
        done => return done,
    }
    // A folder that moves must be writable itself, because its entry `..` changes.
    let own_mode = open_up(from);
    let folder_modes = [parent(from), parent(to)].map(|folder| (folder, open_up(folder)));
    let moved = fs::rename(from, to);
    put_mode_back(if moved.is_ok() { to } else { from }, own_mode);
    for (folder, mode) in folder_modes {
        put_mode_back(folder, mode);
    }
    moved
}

/// Gives a folder's owner all rights to it. Returns the mode that it had, if that has changed.
fn open_up(folder: &Path) -> Option<u32> {
    let metadata = folder.symlink_metadata().ok()?;
    let mode = metadata.mode();
    if !metadata.is_dir() || mode & OWNER_MAY_DO_ALL == OWNER_MAY_DO_ALL {
        return None;
    }
    fs::set_permissions(folder, Permissions::from_mode(mode | OWNER_MAY_DO_ALL)).ok()?;
    Some(mode)
}

fn put_mode_back(folder: &Path, mode: Option<u32>) {
    if let Some(mode) = mode {
        // The mode was changed a moment ago, so nothing is likely to refuse this.
        let _ = fs::set_permissions(folder, Permissions::from_mode(mode));
    }
}

/// Removes a file or folder that nothing needs. What cannot be removed stays.
pub fn remove(path: &Path) {
    if fs::remove_file(path).is_ok() {
        return;
    }
    if fs::remove_dir_all(path).is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied) {
        open_up_all(path);
        let _ = fs::remove_dir_all(path);
    }
}

fn open_up_all(folder: &Path) {
    if folder.is_symlink() {
        return;
    }
    open_up(folder);
    let Ok(entries) = fs::read_dir(folder) else { return };
    for entry in entries.flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            open_up_all(&entry.path());
        }
    }
}

/// Says whether a rename can lead from one folder into another. Equal devices do not show that, since no rename
/// leaves its mount.
pub fn can_rename(from_folder: &Path, to_folder: &Path) -> bool {
    // No file has this name. The kernel compares the mounts before it looks for one, so nothing moves.
    let absent = format!("{OWN_PREFIX}-absent");
    from_folder.is_dir()
        && to_folder.is_dir()
        && rustix::fs::rename(from_folder.join(&absent), to_folder.join(&absent)) != Err(Errno::XDEV)
}

/// Returns a folder in which to make something that will then be renamed to `place`. That is `scratch` if it
/// can be, so that a kill leaves nothing in the project. The caller must be the only writer of `place`.
pub fn staging_for(place: &Path, scratch: Option<TempDir>) -> Result<TempDir> {
    let folder = parent(place);
    create_folder(folder)?;
    // A folder of this name is that of a killed process.
    let name = format!("{OWN_PREFIX}-{:.12}", Digest::of(place.as_os_str().as_bytes()));
    remove(&folder.join(&name));

    if let Some(scratch) = scratch
        && can_rename(scratch.path(), folder)
        && Inheritance::of(scratch.path()) == Inheritance::of(folder)
    {
        return Ok(scratch);
    }
    tempfile::Builder::new().prefix(&name).rand_bytes(0).tempdir_in(folder).doing("write in", folder)
}

/// What a folder hands down to the files that are made in it. A file that is moved there gets none of that.
#[derive(PartialEq)]
struct Inheritance {
    group: Option<u32>,
    default_acl: Vec<u8>,
}

impl Inheritance {
    fn of(folder: &Path) -> Self {
        const SET_GROUP_ID: u32 = 0o2000;
        let group = match folder.metadata() {
            Ok(metadata) if metadata.mode() & SET_GROUP_ID != 0 => Some(metadata.gid()),
            _ => None,
        };
        let mut default_acl = vec![0; 1 << 16];
        let length = rustix::fs::getxattr(folder, "system.posix_acl_default", &mut default_acl[..]);
        default_acl.truncate(length.unwrap_or(0));
        Self { group, default_acl }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::os::files::temporary_in;

    #[test]
    fn an_output_is_staged_in_the_scratch_folder_unless_its_folder_hands_down_a_group() {
        let top = tempfile::tempdir().unwrap();
        let scratch = || Some(temporary_in(&top.path().join("scratch")).unwrap());
        let place = top.path().join("project/model");
        assert!(staging_for(&place, scratch()).unwrap().path().starts_with(top.path().join("scratch")));

        fs::set_permissions(parent(&place), Permissions::from_mode(0o2775)).unwrap();
        let killed = staging_for(&place, scratch()).unwrap().keep();
        assert_eq!(parent(&killed), parent(&place));
        drop(staging_for(&place, scratch()).unwrap());
        assert!(!killed.exists());
    }

    #[test]
    fn no_rename_leads_to_another_file_system() {
        let top = tempfile::tempdir().unwrap();
        assert!(can_rename(top.path(), top.path()));
        assert!(!can_rename(top.path(), Path::new("/proc")));
    }
}

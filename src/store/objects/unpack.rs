//! Makes a file or folder from its description.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt as _, symlink},
    path::Path,
};

use ledger_schema::{
    ObjectRef,
    manifest::{Node, RawName},
};
use rayon::prelude::*;

use super::{ObjectError, Scan, file_object};
use crate::base::{
    error::{Doing as _, Result},
    hashing,
    os::{self, files, files::os_path},
};

/// Copies what `scan` describes from `from` to `to`. Fails if a file has changed since the scan.
pub fn copy_scanned(scan: &Scan, from: &Path, to: &Path) -> Result<()> {
    unpack(scan, to, |object, name, to| {
        let original = match name {
            Some(name) => from.join(os_path(name)),
            None => from.to_owned(),
        };
        if !hashing::copy_checked(&original, to, object)? {
            return Err(ObjectError::ChangedSinceHashed { path: original }.into());
        }
        Ok(())
    })
}

/// Makes what `scan` describes at `to`. `write_file` writes the content of one file to a path. It is told the
/// file's name in the folder, if it is in one.
pub(super) fn unpack(
    scan: &Scan,
    to: &Path,
    write_file: impl Fn(&ObjectRef, Option<&RawName>, &Path) -> Result<()> + Sync,
) -> Result<()> {
    let Some(manifest) = &scan.manifest else {
        write_file(&scan.artifact.object(), None, to)?;
        return set_mode(to, scan.artifact.executable);
    };

    // Parents come first in a manifest.
    files::create_folder(to)?;
    for (name, node) in manifest {
        if *node == Node::Folder {
            files::create_folder(&to.join(os_path(name)))?;
        }
    }
    // Some file systems list a folder in the order in which its entries were made. So the files are written in
    // parallel under other names, and then get their own in the order of the manifest.
    let unplaced = files::temporary_in(to)?;
    let mut file_entries = Vec::new();
    for (name, node) in manifest {
        if let Some(object) = file_object(node) {
            let path = unplaced.path().join(file_entries.len().to_string());
            file_entries.push((name, node, object, path));
        }
    }
    file_entries.par_iter().try_for_each(|(name, node, object, path)| {
        write_file(object, Some(name), path)?;
        set_mode(path, matches!(node, Node::File { executable: true, .. }))
    })?;
    for (name, _, _, path) in &file_entries {
        let place = to.join(os_path(name));
        fs::rename(path, &place).doing("write", &place)?;
    }
    unplaced.close().doing("write in", to)?;
    // Links are made last, so that no write goes through one.
    for (name, node) in manifest {
        if let Node::Link { target } = node {
            let link = to.join(os_path(name));
            symlink(os_path(target), &link).doing("make the link", &link)?;
        }
    }
    Ok(())
}

/// Gives a file the mode that a new one would get. The store's own copies are read-only.
fn set_mode(path: &Path, is_executable: bool) -> Result<()> {
    let mode = if is_executable { 0o777 } else { 0o666 };
    fs::set_permissions(path, Permissions::from_mode(mode & !os::umask())).doing("set the mode of", path)
}

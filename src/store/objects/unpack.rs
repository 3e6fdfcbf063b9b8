//! Makes a file or folder from its description.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt as _,
    path::Path,
};

use ledger_schema::{
    ObjectRef,
    manifest::{Node, RawName},
};
use rayon::prelude::*;

use super::Scan;
use crate::base::{
    error::{Doing as _, Error, Result},
    hashing,
    os::{files, files::os_path},
};

/// Copies what `scan` describes from `from` to `to`, if its files still have their digests.
pub fn copy_scanned(scan: &Scan, from: &Path, to: &Path) -> Result<()> {
    unpack(scan, to, |object, name, to| {
        let from = name.map_or_else(|| from.to_owned(), |name| from.join(os_path(name)));
        let changed = || Error::unavailable(format!("{} has changed since it was hashed", from.display()));
        if hashing::copy_checked(&from, to, object)? { Ok(()) } else { Err(changed()) }
    })
}

/// `fetch` writes one file's content. It is told the file's name in the folder, if it is in one.
pub(super) fn unpack(
    scan: &Scan,
    to: &Path,
    fetch: impl Fn(&ObjectRef, Option<&RawName>, &Path) -> Result<()> + Sync,
) -> Result<()> {
    let place = |object: &ObjectRef, executable: bool, name, to: &Path| {
        fetch(object, name, to)?;
        let mode = if executable { 0o777 } else { 0o666 } & !crate::base::os::umask();
        fs::set_permissions(to, Permissions::from_mode(mode)).doing("set the mode of", to)
    };
    let Some(manifest) = &scan.manifest else {
        return place(&scan.artifact.object(), scan.artifact.executable, None, to);
    };
    files::create_folder(to)?;
    // Parents come first in a manifest, and links are made last, so no write goes through one.
    for (name, _) in manifest.iter().filter(|(_, node)| **node == Node::Folder) {
        files::create_folder(&to.join(os_path(name)))?;
    }
    manifest.par_iter().try_for_each(|(name, node)| {
        super::file(node).map_or(Ok(()), |(object, executable)| {
            place(&object, executable, Some(name), &to.join(os_path(name)))
        })
    })?;
    for (name, node) in manifest {
        if let Node::Link { target } = node {
            let link = to.join(os_path(name));
            std::os::unix::fs::symlink(os_path(target), &link).doing("make the link", &link)?;
        }
    }
    Ok(())
}

//! Creates, replaces, moves and syncs files.
//!
//! A file's content and its name reach the disk separately: syncing a file keeps its content through a power cut,
//! and syncing its folder keeps its name. So a file is replaced in this order: write a draft, sync the draft,
//! rename it, sync the folder.

use std::{
    ffi::OsString,
    fs::{self, File, Permissions},
    io::{self, Read as _, Write as _},
    os::unix::fs::{MetadataExt as _, PermissionsExt as _},
    path::{Path, PathBuf},
};

use rustix::{fs::Access, io::Errno};
use tempfile::{NamedTempFile, TempDir};

use super::{
    NamedFileError, OWN_PREFIX, if_present, is_replaceable, occupied, parent, paths::names_a_descriptor,
};
use crate::base::{
    error::{Doing as _, Result},
    notice, os,
};

/// Whether a write must survive a power cut.
#[derive(Clone, Copy, PartialEq)]
pub enum Durability {
    /// The write is on disk when it returns.
    Synced,
    /// The write survives the death of this process, but a power cut may lose it or leave the file empty.
    Cached,
}

/// Makes a file's content, or a folder's list of names, durable.
pub fn sync(path: &Path) -> Result<()> {
    let file = File::open(path).doing("sync", path)?;
    file.sync_all().doing("sync", path)
}

/// Syncs a file or folder, and all in it.
pub fn sync_tree(path: &Path) -> Result<()> {
    for entry in walkdir::WalkDir::new(path) {
        let entry = entry.doing("read", path)?;
        sync(entry.path())?;
    }
    Ok(())
}

/// Makes everything durable on the file system that holds `file`. It reports the writes that have failed since
/// `file` was opened, so open that before writing.
pub fn sync_file_system(file: &File) -> io::Result<()> {
    rustix::io::retry_on_intr(|| rustix::fs::syncfs(file))?;
    Ok(())
}

/// Syncs a folder and then each folder above it. Any of them may be new, and a new folder is lost in a power cut,
/// with all in it, unless the folder that names it is synced too.
pub fn sync_upward(folder: &Path) -> Result<()> {
    // The names that must last are in the real folders, and not in those that hold links to them.
    let folder = folder.canonicalize().doing("find", folder)?;
    let own_device = device_of(&folder);
    for above in folder.ancestors() {
        // A folder on another file system lies above the mount point, so it was there before we came.
        if let Some(device) = device_of(above)
            && let Some(own_device) = own_device
            && device != own_device
        {
            continue;
        }
        // We have made nothing in a folder that we may not write, and cannot open one that we may not read.
        if rustix::fs::access(above, Access::READ_OK | Access::WRITE_OK) == Err(Errno::ACCESS) {
            continue;
        }
        sync(above)?;
    }
    Ok(())
}

fn device_of(path: &Path) -> Option<u64> {
    let metadata = fs::metadata(path).ok()?;
    Some(metadata.dev())
}

/// Creates a folder and any that are missing above it. It syncs nothing: [`sync_upward`] does that.
pub fn create_folder(path: &Path) -> Result<()> {
    fs::create_dir_all(path).doing("create the folder", path)
}

/// Creates a new folder in `folder`, which is removed with all in it when the result is dropped.
pub fn temporary_in(folder: &Path) -> Result<TempDir> {
    create_folder(folder)?;
    let prefix = format!("{OWN_PREFIX}-");
    tempfile::Builder::new().prefix(&prefix).tempdir_in(folder).doing("write in", folder)
}

/// Creates a file that can be renamed to `path`, and that is removed if it is dropped before that.
pub fn draft_of(path: &Path) -> Result<NamedTempFile> {
    // A temporary file would be private to its owner. With this mode, the umask decides, as for any other file.
    let usual_mode = Permissions::from_mode(0o666);
    // The draft lies beside `path`, because a rename cannot leave its file system.
    let folder = parent(path);
    tempfile::Builder::new()
        .prefix(OWN_PREFIX)
        .permissions(usual_mode)
        .tempfile_in(folder)
        .doing("write", path)
}

/// Replaces a file in one step: a reader finds all of the old content or all of the new.
pub fn replace(path: &Path, bytes: &[u8], durability: Durability) -> Result<()> {
    // The bytes go into a draft, so that the old file stays whole if the write fails or we are killed.
    let mut draft = draft_of(path)?;
    draft.write_all(bytes).doing("write", path)?;

    // The content is synced before the rename. Otherwise the rename could reach the disk first, and a power cut
    // would leave the name on an empty or partial file, with the old one gone.
    if durability == Durability::Synced {
        draft.as_file().sync_data().doing("write", path)?;
    }

    // The rename is the one step at which the new file takes the old one's place.
    draft.persist(path).doing("write", path)?;

    // The rename is a change to the folder, so a power cut can undo it until the folder is synced.
    if durability == Durability::Synced {
        sync(parent(path))?;
    }
    Ok(())
}

/// Writes an output that the user named, whole or not at all, and makes its folders.
pub fn save(path: &Path, bytes: &[u8]) -> Result<()> {
    // A pipe, a device or `/dev/stdout` must be written to, since a rename would put a file in its place. The
    // write appends, because `/dev/stdout` may lead to a log that holds other output.
    let is_written_through = match if_present(path.metadata()).doing("write", path)? {
        Some(found) => !found.is_file() || names_a_descriptor(path),
        // A link that leads nowhere is written through too.
        None => occupied(path),
    };
    if is_written_through {
        let mut stream = File::options().create(true).append(true).open(path).doing("write", path)?;
        return stream.write_all(bytes).doing("write", path);
    }
    let folder = parent(path);
    if !folder.is_dir() {
        create_folder(folder)?;
        sync_upward(folder)?;
    }
    // If the path is a link, the file that it leads to is replaced, and the link stays.
    let real = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    replace(&real, bytes, Durability::Synced)
}

/// Refuses to have an output replace a file that does not begin with `start`, as such outputs do. Its name is
/// more likely a slip of the user's.
pub fn check_spares(path: &Path, start: &str) -> Result<()> {
    if !is_replaceable(path) {
        return Ok(());
    }
    let file = File::open(path).doing("read", path)?;
    let mut head = Vec::new();
    file.take(start.len() as u64).read_to_end(&mut head).doing("read", path)?;
    // A file that is empty, or ends within `start`, may be an output that was cut short.
    if !start.as_bytes().starts_with(&head) {
        return Err(NamedFileError::WouldOverwrite { path: path.to_owned() }.into());
    }
    Ok(())
}

/// Returns the name of a file or folder with the present time added. A very long name is cut to make room.
pub fn dated_name(path: &Path) -> OsString {
    const LONGEST_STEM_BYTES: usize = 160;
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let stem = &name[..name.floor_char_boundary(LONGEST_STEM_BYTES)];
    format!("{stem}.{}", os::now().to_string().replace(':', "")).into()
}

/// Moves something that is in the way into the folder `shelf`, with the time added to its name, and returns where
/// it went. It is only ever renamed, so it is whole under one name or the other. Nothing is synced.
pub fn set_aside(path: &Path, shelf: &Path) -> Result<PathBuf> {
    let mut name = dated_name(path);
    // Two outputs may have one name and move in one instant, and the second rename would replace the first.
    while occupied(&shelf.join(&name)) {
        name.push("+");
    }

    let shelved = shelf.join(&name);
    if fs::create_dir_all(shelf).is_ok() && fs::rename(path, &shelved).is_ok() {
        return Ok(shelved);
    }
    // The shelf may be on another file system, where no rename can reach. The new name then goes beside the old.
    let beside = path.with_file_name(name);
    fs::rename(path, &beside).doing("move", path)?;
    Ok(beside)
}

/// Does what [`set_aside`] does, for something of the user's, and tells them where it went.
pub fn shelve(path: &Path, shelf: &Path) -> Result<()> {
    let shelved = set_aside(path, shelf)?;
    notice::warn(format_args!("what stood at {} is now at {}", path.display(), shelved.display()));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replacement_leaves_no_draft_whether_or_not_it_works() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("file");
        let blocked = folder.path().join("blocked");
        fs::write(&file, "old").unwrap();
        fs::create_dir(&blocked).unwrap();

        replace(&file, b"new", Durability::Synced).unwrap();
        assert!(replace(&blocked, b"new", Durability::Synced).is_err());
        assert_eq!(fs::read(&file).unwrap(), b"new");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
    }

    #[test]
    fn saving_through_a_link_keeps_the_link() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("new/folders/file");
        let link = folder.path().join("link");
        save(&file, b"old").unwrap();
        std::os::unix::fs::symlink(&file, &link).unwrap();

        save(&link, b"new").unwrap();
        assert!(link.is_symlink());
        assert_eq!(fs::read(&file).unwrap(), b"new");
    }

    #[test]
    fn only_a_file_that_starts_like_the_output_may_be_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("report");
        assert!(check_spares(&path, "<html").is_ok());
        for (content, may_go) in [("", true), ("<ht", true), ("<html>", true), ("my notes", false)] {
            fs::write(&path, content).unwrap();
            assert_eq!(check_spares(&path, "<html").is_ok(), may_go, "{content}");
        }
    }

    #[test]
    fn two_files_of_one_name_both_stay_on_the_shelf() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("output");
        let shelf = folder.path().join("shelf");
        fs::write(&path, "first").unwrap();
        let first = set_aside(&path, &shelf).unwrap();
        fs::write(&path, "second").unwrap();
        let second = set_aside(&path, &shelf).unwrap();

        assert!(!path.exists());
        assert_eq!(fs::read(first).unwrap(), b"first");
        assert_eq!(fs::read(second).unwrap(), b"second");
    }
}

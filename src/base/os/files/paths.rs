//! Answers questions about a path and what stands there. Nothing here changes a file.

use std::{
    ffi::OsStr,
    fs, io,
    os::unix::ffi::OsStrExt as _,
    path::{Path, PathBuf},
};

use ledger_schema::manifest::RawName;

/// Returns the folder that holds `path`. For a bare name that is `.`, which unlike an empty path can be opened.
pub fn parent(path: &Path) -> &Path {
    match path.parent() {
        Some(parent) if !parent.as_os_str().is_empty() => parent,
        _ => Path::new("."),
    }
}

/// Returns the path that a name in a folder's manifest stands for. It need not be UTF-8.
pub fn os_path(name: &RawName) -> &Path {
    Path::new(OsStr::from_bytes(name.as_bytes()))
}

/// Says whether a place is named `.stagelog` or `.stagelog-…`, as ledgers and stagelog's temporary files are.
pub fn has_own_name(place: &Path) -> bool {
    let name = place.file_name().unwrap_or_default().as_bytes();
    name.strip_prefix(super::OWN_PREFIX.as_bytes())
        .is_some_and(|rest| rest.is_empty() || rest.starts_with(b"-"))
}

/// Resolves the links in the folders above an absolute path, as far as those exist. A link at the path itself stays.
pub fn real_place(place: &Path) -> PathBuf {
    for folder in place.ancestors().skip(1) {
        if let Ok(real) = folder.canonicalize() {
            return real.join(place.strip_prefix(folder).expect("it lies below"));
        }
    }
    place.to_owned()
}

/// Returns the place that a link leads to, even if nothing is there. Any other place only has its links resolved.
pub fn behind_link(place: &Path) -> PathBuf {
    if let Ok(target) = place.canonicalize() {
        return target;
    }
    match place.read_link() {
        Ok(text) => real_place(&parent(place).join(text)),
        Err(_) => real_place(place),
    }
}

/// Returns the paths of a folder's entries, in no order. A folder that cannot be read has none.
pub fn entries_of(folder: &Path) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(folder) else { return Vec::new() };
    entries.flatten().map(|entry| entry.path()).collect()
}

/// Whether anything stands at `path`, even a dangling link.
pub fn occupied(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// Whether a path leads to a regular file by that file's name, so that a rename can replace it.
pub fn is_replaceable(path: &Path) -> bool {
    path.is_file() && !names_a_descriptor(path)
}

/// Whether a path is one such as `/dev/stdout`. It may lead to a regular file, but through a descriptor that is open on it.
pub(super) fn names_a_descriptor(path: &Path) -> bool {
    const DESCRIPTORS: [&str; 3] = ["/dev/std", "/dev/fd/", "/proc/"];
    let text = path.to_string_lossy();
    DESCRIPTORS.iter().any(|start| text.starts_with(start))
}

/// Whether two paths lead to one file that exists.
pub fn is_same(one: &Path, other: &Path) -> bool {
    let Ok(one) = one.canonicalize() else { return false };
    let Ok(other) = other.canonicalize() else { return false };
    one == other
}

/// Whether `path` is a folder with nothing in it.
pub fn is_empty_folder(path: &Path) -> bool {
    fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_none())
}

/// Whether `path` is a folder with something in it.
pub fn has_entries(path: &Path) -> bool {
    fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_some())
}

/// Returns the outermost of the folders between `root` and `path` that is a link.
pub fn link_above<'a>(root: &Path, path: &'a Path) -> Option<&'a Path> {
    let between = path.ancestors().skip(1).take_while(|folder| *folder != root);
    between.filter(|folder| folder.is_symlink()).last()
}

/// Like [`link_above`], but `place` itself may be the link.
pub fn link_at_or_above(root: &Path, place: &Path) -> Option<PathBuf> {
    // What lies above any child of `place` is `place` and what lies above that.
    let child = place.join("any");
    link_above(root, &child).map(Path::to_owned)
}

/// Turns the error that a file is not there into `None`. Any other error stays one.
pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_bare_name_lies_in_the_working_folder() {
        assert_eq!(parent(Path::new("a")), Path::new("."));
        assert_eq!(parent(Path::new("a/b")), Path::new("a"));
    }

    #[test]
    fn a_dangling_link_occupies_its_place_but_is_no_file() {
        let folder = tempfile::tempdir().unwrap();
        let link = folder.path().join("link");
        symlink("nowhere", &link).unwrap();
        assert!(occupied(&link));
        assert!(!is_replaceable(&link));
        assert!(!is_same(&link, &link));
    }

    #[test]
    fn the_outermost_link_above_a_path_is_found() {
        let root = tempfile::tempdir().unwrap();
        let link = root.path().join("link");
        symlink(".", &link).unwrap();
        assert_eq!(link_above(root.path(), &link.join("link/file")), Some(link.as_path()));
        assert_eq!(link_above(root.path(), &link), None);
    }

    #[test]
    fn a_refusal_is_not_taken_for_absence() {
        assert!(if_present::<()>(Err(io::ErrorKind::NotFound.into())).unwrap().is_none());
        assert!(if_present::<()>(Err(io::ErrorKind::PermissionDenied.into())).is_err());
    }
}

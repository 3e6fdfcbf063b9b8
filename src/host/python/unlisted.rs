//! Finds the code in a folder of packages that no package lists: `.pth` files, and modules that were copied there.

use std::{
    collections::{BTreeMap, HashSet},
    ffi::OsString,
    fs,
    os::unix::ffi::OsStrExt as _,
    path::{Path, PathBuf},
};

use ledger_schema::body::{LockedPackage, OriginKind, PackageOrigin};
use rayon::prelude::*;
use walkdir::{DirEntry, WalkDir};

use super::{
    FoundPackage,
    digests::{PackageFile, PackageFiles},
    interpreter::is_site,
    origin,
};
use crate::base::os::files::entries_of;

/// uv and virtualenv put these into every environment that they make.
const OF_THE_ENVIRONMENT: &[&str] = &["_virtualenv.pth", "_virtualenv.py"];

/// Returns the code in `site` that is not `owned`, with one entry for each file or folder at the top.
pub fn code(site: &Path, owned: &HashSet<OsString>) -> Vec<FoundPackage> {
    let places: Vec<_> = entries_of(site).par_iter().flat_map(|top| unowned_code(top, owned)).collect();
    let mut by_top: BTreeMap<String, Vec<PackageFile>> = BTreeMap::new();
    for place in places {
        let name =
            place.strip_prefix(site).expect("the walk began in the site").to_string_lossy().into_owned();
        let top = name.split('/').next().unwrap_or_default();
        if !OF_THE_ENVIRONMENT.contains(&top) {
            by_top.entry(top.to_owned()).or_default().push(PackageFile::new(&name, place));
        }
    }

    let mut found = Vec::new();
    for (name, mut files) in by_top {
        files.sort_by(|one, other| one.name.cmp(&other.name));
        let mut origin = PackageOrigin::builder().kind(OriginKind::Unlisted).build();
        if name.ends_with(".pth") && !runs_code(&site.join(&name)) {
            origin.kind = OriginKind::PathFile;
            origin.import_paths = origin::import_paths(&site.join(&name));
            // The packages of another site are locked one by one.
            origin.import_paths.retain(|path| !is_site(Path::new(path)));
        }
        let package = LockedPackage::builder().name(name).version("").origin(origin).build();
        found.push(FoundPackage { package, files: PackageFiles::of(files) });
    }
    found
}

/// Returns the files at or below `top` that Python could import or run at its start. Other files that no package lists
/// are what programs have cached there.
fn unowned_code(top: &Path, owned: &HashSet<OsString>) -> Vec<PathBuf> {
    let may_hold_code = |entry: &DirEntry| {
        let path = entry.path().as_os_str().as_bytes();
        !path.ends_with(b"/__pycache__") && !path.ends_with(b".dist-info")
    };
    let mut places = Vec::new();
    for entry in WalkDir::new(top).into_iter().filter_entry(may_hold_code).flatten() {
        let path = entry.path().as_os_str();
        let bytes = path.as_bytes();
        let is_code = bytes.ends_with(b".py") || bytes.ends_with(b".so") || bytes.ends_with(b".egg");
        let is_path_file = entry.depth() == 0 && bytes.ends_with(b".pth");
        if (is_code || is_path_file) && !entry.file_type().is_dir() && !owned.contains(path) {
            places.push(entry.into_path());
        }
    }
    places
}

/// Says whether Python executes a line of a `.pth` file.
fn runs_code(path_file: &Path) -> bool {
    let text = fs::read(path_file).unwrap_or_default();
    String::from_utf8_lossy(&text).lines().any(origin::is_import)
}

/// Returns the other folders of packages that the `.pth` files of `site` put on the import path.
pub fn linked_sites(site: &Path) -> Vec<PathBuf> {
    let mut path_files = entries_of(site);
    path_files.retain(|file| file.extension().is_some_and(|extension| extension == "pth"));
    path_files.sort();
    let folders = path_files.iter().flat_map(|file| origin::import_paths(file)).map(PathBuf::from);
    folders.filter(|folder| is_site(folder)).collect()
}

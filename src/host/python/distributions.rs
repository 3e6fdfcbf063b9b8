//! Lists the packages that pip, uv and setuptools have installed in a folder, with their files.

use std::{
    collections::HashSet,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
};

use ledger_schema::body::{LockedPackage, OriginKind};
use rayon::prelude::*;
use walkdir::WalkDir;

use super::{
    FoundPackage,
    digests::{PackageFile, PackageFiles, is_bytecode},
    origin,
};
use crate::{
    base::os::files::entries_of,
    host::environment::python::{self, InstalledPackage},
};

/// Returns the packages in `site`, apart from those whose metadata are among the `owned` files of a conda package.
pub fn packages(site: &Path, owned: &HashSet<OsString>) -> Vec<FoundPackage> {
    let mut entries = entries_of(site);
    entries.sort();
    entries.retain(|entry| {
        let metadata = [entry.clone(), entry.join("METADATA"), entry.join("PKG-INFO")];
        !metadata.iter().any(|file| owned.contains(file.as_os_str()))
    });
    entries.par_iter().filter_map(|entry| described_by(entry, site)).collect()
}

/// Reads a folder such as `foo-1.0.dist-info`. Any other entry of `site` gives `None`.
fn described_by(description: &Path, site: &Path) -> Option<FoundPackage> {
    let InstalledPackage { name, version } = InstalledPackage::described_by(description)?;
    let listed = match fs::read(description.join("RECORD")) {
        Ok(record) => python::paths_in_record(&record),
        // Debian's packages and those of `setup.py install` come without a list.
        Err(_) => paths_of_modules(&name, description, site),
    };
    let files = counted_files(listed, description, site);
    let mut origin = origin::of_distribution(description);
    if origin.kind == OriginKind::Editable {
        origin.import_paths = files.files.iter().flat_map(|file| origin::import_paths(&file.place)).collect();
    }
    let package = LockedPackage::builder().name(name).version(version).origin(origin).build();
    Some(FoundPackage { package, files })
}

/// Returns the files of the top-level modules that a package names, or else of the module with its own name.
fn paths_of_modules(name: &str, description: &Path, site: &Path) -> Vec<String> {
    let modules =
        fs::read_to_string(description.join("top_level.txt")).unwrap_or_else(|_| name.replace('-', "_"));
    let mut paths = Vec::new();
    for module in modules.lines().filter(|module| !module.is_empty() && !module.contains(['/', '.'])) {
        for top in [site.join(module), site.join(format!("{module}.py"))] {
            for entry in WalkDir::new(top).into_iter().flatten().filter(|entry| !entry.file_type().is_dir()) {
                let inside = entry.path().strip_prefix(site).expect("the walk began in the site");
                paths.push(inside.to_string_lossy().into_owned());
            }
        }
    }
    paths
}

/// Keeps those of the `listed` paths that are the same whichever installer ran, and wherever.
fn counted_files(listed: Vec<String>, description: &Path, site: &Path) -> PackageFiles {
    let metadata_folder = format!("{}/", description.file_name().unwrap_or_default().to_string_lossy());
    let entry_points = fs::read_to_string(description.join("entry_points.txt")).unwrap_or_default();
    let mut files = PackageFiles::default();
    for path in listed {
        if is_bytecode(&path) {
            continue;
        }
        let place: PathBuf = site.join(&path);
        // Scripts, headers and data lie outside the site, at a depth that depends on the kind of environment.
        let name = path.trim_start_matches("../");
        if let Some(metadata) = name.strip_prefix(&metadata_folder) {
            if metadata == "entry_points.txt" {
                files.files.push(PackageFile::new(metadata, place));
            }
        } else if name.strip_prefix("bin/").is_some_and(|script| is_launcher(script, &entry_points)) {
            files.ignored.push(place);
        } else if name.starts_with("include/") {
            // Each installer has its own folder for headers.
            let header = name.rsplit('/').next().unwrap_or(name);
            files.files.push(PackageFile::new(format!("include/{header}"), place));
        } else {
            files.files.push(PackageFile::new(name, place));
        }
    }
    files
}

/// Says whether an installer wrote a script for an entry point. pip adds some with a version, such as `pip3.12`.
fn is_launcher(script: &str, entry_points: &str) -> bool {
    let unversioned = script.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
    let mut names = entry_points.lines().filter_map(|line| line.split_once('=')).map(|(name, _)| name.trim());
    names.any(|name| name == script || name == unversioned)
}

//! Lists the packages of a conda environment, with their files.

use std::{
    fs,
    path::{Path, PathBuf},
};

use ledger_schema::{
    Digest,
    body::{LockedPackage, OriginKind, PackageOrigin},
};
use rayon::prelude::*;
use serde::Deserialize;

use super::{
    FoundPackage,
    digests::{PackageFile, PackageFiles, is_bytecode},
    origin,
};
use crate::base::os::files::entries_of;

/// What `conda-meta` has about one package.
#[derive(Deserialize)]
struct CondaRecord {
    name: String,
    version: String,
    url: Option<String>,
    sha256: Option<String>,
    #[serde(default)]
    files: Vec<String>,
    #[serde(default)]
    paths_data: CondaPaths,
}

#[derive(Default, Deserialize)]
struct CondaPaths {
    paths: Vec<CondaPath>,
}

#[derive(Deserialize)]
struct CondaPath {
    #[serde(rename = "_path")]
    path: String,
    path_type: Option<String>,
    /// The digest of the file in the package.
    sha256: Option<String>,
    /// Its digest once the environment's prefix was written into it.
    sha256_in_prefix: Option<String>,
}

/// Returns the conda packages at `prefix`. Any other environment has none.
pub fn packages(prefix: &Path) -> Vec<FoundPackage> {
    record_files(prefix).par_iter().filter_map(|file| Some(package_of(read_record(file)?, prefix))).collect()
}

/// Returns the conda package of this name, if there is one at `prefix`.
pub fn package(name: &str, prefix: &Path) -> Option<FoundPackage> {
    let mut files = record_files(prefix);
    files.retain(|file| file.file_name().unwrap_or_default().to_string_lossy().starts_with(name));
    let record = files.iter().filter_map(|file| read_record(file)).find(|record| record.name == name)?;
    Some(package_of(record, prefix))
}

/// Returns the files at `prefix` into which conda has written the path of their environment.
pub fn files_with_prefix(prefix: &Path) -> Vec<PathBuf> {
    let mut places = Vec::new();
    for record in record_files(prefix).iter().filter_map(|file| read_record(file)) {
        for path in record.paths_data.paths {
            if path.sha256_in_prefix.is_some() && path.sha256 != path.sha256_in_prefix {
                places.push(prefix.join(path.path));
            }
        }
    }
    places
}

fn record_files(prefix: &Path) -> Vec<PathBuf> {
    let mut files = entries_of(&prefix.join("conda-meta"));
    files.retain(|file| file.extension().is_some_and(|extension| extension == "json"));
    files
}

/// The Python code of a package whose record cannot be read is locked as that of pip, or as unlisted code.
fn read_record(file: &Path) -> Option<CondaRecord> {
    serde_json::from_slice(&fs::read(file).ok()?).ok()
}

fn package_of(record: CondaRecord, prefix: &Path) -> FoundPackage {
    let mut files = PackageFiles { keeps_links: true, ..PackageFiles::default() };
    let mut launchers = Vec::new();
    for path in &record.paths_data.paths {
        if path.path_type.as_deref() == Some("unix_python_entry_point") {
            launchers.push(path.path.as_str());
        } else if path.sha256 != path.sha256_in_prefix
            && let Some(installed) = parse_digest(path.sha256_in_prefix.as_deref())
            && let Some(original) = parse_digest(path.sha256.as_deref())
        {
            files.originals.push((installed, original));
        }
    }
    for name in &record.files {
        if is_bytecode(name) {
            continue;
        }
        if launchers.contains(&name.as_str()) || name.contains(".dist-info/") {
            files.ignored.push(prefix.join(name));
        } else {
            files.files.push(PackageFile::new(name, prefix.join(name)));
        }
    }
    let origin = PackageOrigin::builder()
        .kind(OriginKind::Conda)
        .maybe_url(record.url.as_deref().and_then(origin::without_credentials))
        .maybe_sha256(record.sha256)
        .build();
    let package = LockedPackage::builder().name(record.name).version(record.version).origin(origin).build();
    FoundPackage { package, files }
}

fn parse_digest(hexadecimal: Option<&str>) -> Option<Digest> {
    hexadecimal?.parse().ok()
}

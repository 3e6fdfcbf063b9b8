//! Lists the packages of a conda environment, with their files.

use std::{fs, path::Path};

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
    let mut records = entries_of(&prefix.join("conda-meta"));
    records.retain(|file| file.extension().is_some_and(|extension| extension == "json"));
    records.par_iter().filter_map(|file| package_of(file, prefix)).collect()
}

fn package_of(file: &Path, prefix: &Path) -> Option<FoundPackage> {
    // The Python code of a package whose record cannot be read is locked as that of pip, or as unlisted code.
    let record: CondaRecord = serde_json::from_slice(&fs::read(file).ok()?).ok()?;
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
    Some(FoundPackage { package, files })
}

fn parse_digest(hexadecimal: Option<&str>) -> Option<Digest> {
    hexadecimal?.parse().ok()
}

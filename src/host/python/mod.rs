//! Locks Python environments, compares their locks, and builds them again.
//!
//! Invariant: taking a lock starts no program. The environment may be one that the user has not agreed to run.
//!
//! `interpreter` finds an environment. `distributions`, `conda` and `unlisted` list what is in it, and `digests` hashes
//! that. `rebuild` makes an environment from a lock, with the programs in `installers`, and `conda_copy` mixes two.

pub mod changes;
mod conda;
pub mod conda_copy;
mod digests;
mod distributions;
mod error;
pub mod installers;
mod interpreter;
mod origin;
pub mod rebuild;
pub mod standard;
mod unlisted;

use std::{
    collections::{BTreeSet, HashSet},
    path::{Path, PathBuf},
};

use ledger_schema::{
    Digest,
    body::{LockedPackage, OriginKind, PythonLock},
};
use rayon::prelude::*;

use self::digests::{DigestCache, PackageFile, PackageFiles};
pub use self::{
    digests::Hashing,
    error::PythonError,
    interpreter::{Interpreter, is_uv, minor_version},
};
use crate::base::os;

/// A package whose files are not hashed yet.
struct FoundPackage {
    package: LockedPackage,
    files: PackageFiles,
}

/// Locks the packages that `interpreter` finds in the folders `sites`.
pub fn lock(interpreter: &Interpreter, sites: &[PathBuf], hashing: Hashing) -> PythonLock {
    let cache = DigestCache::open(&interpreter.prefix, hashing);
    let packages = hash_packages(find_packages(conda::packages(&interpreter.prefix), sites), &cache);
    let executable = interpreter.executable();
    let executable_files = PackageFiles::of(vec![PackageFile::new("python", executable.clone())]);
    let executable_digest = cache.digest(&executable_files);
    cache.save();
    PythonLock::builder()
        .maybe_version(interpreter.version())
        .executable(executable.to_string_lossy())
        .executable_digest(executable_digest)
        .packages(packages)
        .build()
}

/// Locks the packages in a folder that belongs to no environment. It reads every file.
fn lock_folder(site: &Path) -> Vec<LockedPackage> {
    let cache = DigestCache::open(site, Hashing::Afresh);
    hash_packages(find_packages(Vec::new(), &[site.to_owned()]), &cache)
}

/// Returns the conda packages, and all in `sites` that is no part of them.
fn find_packages(mut found: Vec<FoundPackage>, sites: &[PathBuf]) -> Vec<FoundPackage> {
    let mut owned = HashSet::new();
    for conda_package in &found {
        owned.extend(conda_package.files.places());
    }
    let mut names = BTreeSet::new();
    for site in sites {
        let mut of_site = distributions::packages(site, &owned);
        for package in &of_site {
            owned.extend(package.files.places());
        }
        of_site.extend(unlisted::code(site, &owned));
        // Of two packages with one name, the first on the path is the one that is imported.
        of_site.retain(|found| names.insert((found.package.name.clone(), found.package.version.is_empty())));
        found.extend(of_site);
    }
    found
}

fn hash_packages(found: Vec<FoundPackage>, cache: &DigestCache) -> Vec<LockedPackage> {
    let hash = |FoundPackage { mut package, files }: FoundPackage| {
        if !is_source_pointer(&package) {
            package.files = Some(cache.digest(&files));
        }
        package
    };
    let mut packages: Vec<_> = found.into_par_iter().map(hash).collect();
    packages.sort_by(|one, other| (&one.name, one.origin.kind).cmp(&(&other.name, other.origin.kind)));
    packages
}

/// Returns a digest that two locks share if they have the same Python version and the same code, wherever it is.
pub fn fingerprint(lock: &PythonLock) -> Digest {
    let packages: Vec<_> =
        lock.packages.iter().map(|package| (&package.name, &package.version, package.files)).collect();
    Digest::of(serde_json::to_vec(&(&lock.version, packages)).expect("a lock is JSON"))
}

/// Reads a stored lock. It may be a stranger's, and its names and versions will become paths and arguments.
pub fn parse_lock(bytes: &[u8]) -> Result<PythonLock, PythonError> {
    let lock: PythonLock =
        serde_json::from_slice(bytes).map_err(|error| PythonError::BadLock { why: error.to_string() })?;
    let is_plain = |text: &str| !text.starts_with('-') && !text.contains(['/', '\n', '\0']);
    for package in &lock.packages {
        if !is_plain(&package.name) || !is_plain(&package.version) {
            return Err(PythonError::BadLock { why: format!("{:?} is no package", label(package)) });
        }
    }
    Ok(lock)
}

/// Says whether a package only points to source folders. Those are inputs of a stage, and no part of its environment.
pub fn is_source_pointer(package: &LockedPackage) -> bool {
    matches!(package.origin.kind, OriginKind::Editable | OriginKind::PathFile)
}

/// Says whether a package is one that `venv` puts into an environment unasked, and that uv leaves out.
pub fn is_seed(name: &str) -> bool {
    ["pip", "setuptools", "wheel"].contains(&name)
}

/// Names a package with its version, as in `numpy 2.1.0`.
pub fn label(package: &LockedPackage) -> String {
    format!("{} {}", package.name, package.version).trim_end().to_owned()
}

/// Returns the folder of the digests of known environments, and of the environments that were built. The
/// digests of known images lie there too.
pub(super) fn cache_folder() -> Option<PathBuf> {
    if let Some(folder) = os::variable("STAGELOG_CACHE") {
        return std::path::absolute(folder).ok();
    }
    let caches = match os::variable("XDG_CACHE_HOME") {
        Some(caches) => PathBuf::from(caches),
        None => std::env::home_dir()?.join(".cache"),
    };
    std::path::absolute(caches.join("stagelog")).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_whose_names_could_be_paths_or_flags_is_refused() {
        let parse = |name: &str| {
            let package = serde_json::json!({"name": name, "version": "1", "origin": {"kind": "index"}});
            let lock = serde_json::json!({"executable": "p", "executable_digest": Digest::of(""), "packages": [package]});
            parse_lock(lock.to_string().as_bytes())
        };
        assert!(parse("numpy").is_ok());
        assert!(parse("../up").is_err());
        assert!(parse("--index-url=x").is_err());
    }
}

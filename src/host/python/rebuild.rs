//! Builds the environment that a lock describes, and checks it against the lock.
//!
//! Invariant: an environment is handed out only after every file of its packages was read and found to be as locked.
//! That holds for one from the cache too, and no remembered digest takes part.
//!
//! Checked by `a_cached_environment_that_was_changed_is_built_again` in `tests/cli/env.rs`.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    path::{Path, PathBuf},
    sync::Mutex,
};

use ledger_schema::{
    Digest,
    body::{LockedPackage, OriginKind, PythonLock},
};

use super::{
    Hashing, Interpreter, PythonError,
    changes::{self, PackageChange},
    installers::{PackageSource, UnavailablePackage},
    is_seed, is_source_pointer, label,
};
use crate::base::{
    error::{Doing as _, Result},
    notice::Activity,
    os::files,
};

/// Builds environments. Each is built or checked once, however many stages ran in it.
pub struct EnvironmentBuilder {
    pub source: PackageSource,
    built: Mutex<BTreeMap<Digest, Result<Interpreter>>>,
}

impl EnvironmentBuilder {
    pub fn new(source: PackageSource) -> Self {
        Self { source, built: Mutex::default() }
    }

    /// Returns the Python of an environment that has the packages of `lock`. This runs code that the lock names.
    pub fn environment(&self, lock: &PythonLock) -> Result<Interpreter> {
        let key = super::fingerprint(lock);
        let mut built = self.built.lock().unwrap();
        built.entry(key).or_insert_with(|| self.check_or_build(lock, key)).clone()
    }

    fn check_or_build(&self, lock: &PythonLock, key: Digest) -> Result<Interpreter> {
        let folder = super::cache_folder().ok_or(PythonError::NoCacheFolder)?.join("environments");
        files::create_folder(&folder)?;
        // conda can write only so long a prefix into a binary, so the name is short.
        let prefix = folder.canonicalize().doing("find", &folder)?.join(format!("{key:.16}"));
        let guard = prefix.with_extension("lock");
        let turn = File::create(&guard).doing("create", &guard)?;
        turn.lock().doing("lock", &guard)?;

        let _activity = Activity::start("building the recorded environment");
        // An environment has its own path written into it, so it is built in place. This mark tells that it is whole.
        let mark = prefix.join("stagelog-built");
        if mark.exists()
            && let Some(cached) = Interpreter::in_prefix(&prefix)
            && faults(lock, &cached, &[]).is_empty()
        {
            return Ok(cached);
        }
        files::remove(&prefix);
        let (python, unavailable) = self.build(lock, &prefix)?;
        let faults = faults(lock, &python, &unavailable);
        if !faults.is_empty() {
            return Err(PythonError::NotAsLocked { faults, built: prefix }.into());
        }
        fs::write(&mark, "").doing("write", &mark)?;
        Ok(python)
    }

    fn build(&self, lock: &PythonLock, prefix: &Path) -> Result<(Interpreter, Vec<UnavailablePackage>)> {
        if lock.packages.iter().any(|package| package.origin.kind == OriginKind::Conda) {
            self.source.create_conda(lock, prefix)?;
        } else {
            self.source.create_virtualenv(lock, prefix)?;
        }
        let python = Interpreter::in_prefix(prefix)
            .ok_or_else(|| PythonError::NotAPython { path: prefix.to_owned() })?;

        let wanted = lock.packages.iter().filter(|package| {
            // Unlisted code may come back by itself, where a conda package's script writes it.
            !is_source_pointer(package)
                && !matches!(package.origin.kind, OriginKind::Conda | OriginKind::Unlisted)
        });
        let (seeds, others): (Vec<_>, Vec<_>) = wanted.partition(|package| is_seed(&package.name));
        let mut unavailable = self.source.install(&others, &python, None)?;
        unavailable.extend(self.source.install(&seeds, &python, None)?);
        for package in lock.packages.iter().filter(|package| package.origin.kind == OriginKind::Editable) {
            write_metadata(package, &python)?;
        }
        Ok((python, unavailable))
    }

    /// Installs one locked package into a folder of its own, for `python` to import. Returns what is wrong if that
    /// fails. `is_same_python` says that `python` takes the same wheels as the recorded one did.
    pub fn package(
        &self,
        package: &LockedPackage,
        python: &Interpreter,
        folder: &Path,
        is_same_python: bool,
    ) -> Result<Option<String>> {
        // An index may have a stranger's package under a private name. Only the user's own wheels may go unchecked.
        let has_own_wheels = self.source.wheels.is_some();
        if package.files.is_none() && !has_own_wheels {
            return Ok(Some(format!("the record has no digest of {}; pass --wheels", label(package))));
        }
        if let Some(unavailable) = self.source.install(&[package], python, Some(folder))?.pop() {
            return Ok(Some(unavailable.fault));
        }
        if has_own_wheels && (package.files.is_none() || !is_same_python) {
            return Ok(None);
        }
        if super::lock_folder(folder).iter().any(|installed| installed.files == package.files) {
            return Ok(None);
        }
        Ok(Some(format!("{} can be had only with other files", label(package))))
    }
}

/// Lets an editable package find its own version. Its sources are a stage's inputs, which a replay puts on the path.
fn write_metadata(package: &LockedPackage, python: &Interpreter) -> Result<()> {
    let LockedPackage { name, version, .. } = package;
    let Some(site) = own_sites(python).into_iter().next() else { return Ok(()) };
    let folder = site.join(format!("{}-{version}.dist-info", name.replace('-', "_")));
    files::create_folder(&folder)?;
    let metadata = format!("Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n");
    // The sources are at another place in each replay, so the URL leads to none.
    let origin = r#"{"url": "file:.", "dir_info": {"editable": true}}"#;
    for (file, text) in [("METADATA", metadata.as_str()), ("RECORD", ""), ("direct_url.json", origin)] {
        fs::write(folder.join(file), text).doing("write", &folder)?;
    }
    Ok(())
}

/// Returns the folders of packages inside a built environment. A conda environment would also see the user's own, but
/// a replay turns those off.
fn own_sites(python: &Interpreter) -> Vec<PathBuf> {
    let mut sites = python.own_sites();
    sites.retain(|site| site.starts_with(&python.prefix));
    sites
}

/// Reads the whole environment of `python`, and says in what it is not as locked.
fn faults(lock: &PythonLock, python: &Interpreter, unavailable: &[UnavailablePackage]) -> Vec<String> {
    let present = super::lock(python, &own_sites(python), Hashing::Afresh);
    let mut faults = Vec::new();
    for change in changes::between_locks(lock, &present) {
        if is_harmless(&change, lock) {
            continue;
        }
        match unavailable.iter().find(|package| package.name == change.name) {
            Some(package) => faults.push(package.fault.clone()),
            None => faults.push(change.to_string()),
        }
    }
    faults
}

/// Says whether a built environment may differ from its lock in this way.
fn is_harmless(change: &PackageChange, lock: &PythonLock) -> bool {
    let is_pointer =
        lock.packages.iter().any(|package| package.name == change.name && is_source_pointer(package));
    // Distributions patch the seeds, and a folder of wheels seldom has them. The replay's report lists the difference.
    let is_recorded_seed = is_seed(&change.name) && change.recorded.is_some();
    is_recorded_seed || (is_pointer && change.present.is_none())
}

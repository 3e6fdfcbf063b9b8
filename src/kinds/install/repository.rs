//! Changes a Triton model repository.
//!
//! Invariant: the server never sees part of a version. A new model appears whole, by one rename. For a model that
//! is there, the version appears by one rename, and then its configuration by another.

use std::{
    fs::{self, DirEntry, File},
    path::{Path, PathBuf},
};

use ledger_schema::{Digest, body::EngineInstalled};
use rustix::fs::{CWD, RenameFlags};

use super::InstallError;
use crate::{
    base::{
        error::{Doing as _, Result},
        notice,
        os::files,
    },
    kinds::{
        digest_at,
        engine::{
            candidate::{CONFIG, EngineFiles},
            triton,
        },
    },
    stage::Context,
};

/// The server runs as another user, so what is installed gets this umask, whatever ours is.
const READABLE_UMASK: u32 = 0o022;

pub struct Installer<'a> {
    pub installed: &'a EngineInstalled,
    /// The text of `config.pbtxt`.
    pub config: &'a str,
    /// The installs that the ledger has. What stagelog installed, it may replace.
    pub earlier: &'a [EngineInstalled],
    pub context: &'a Context<'a>,
}

impl Installer<'_> {
    /// Installs the engine of `candidate`. Returns the higher version that Triton will serve instead, if there is one.
    pub fn install(&self, candidate: &Path, repository: &Path) -> Result<Option<u64>> {
        let EngineInstalled { name, version, .. } = self.installed;
        // Triton would refuse to load the model. A replay serves nothing, so it writes what was recorded.
        if self.context.recording().is_some() && triton::repeats_optimization(self.config) {
            return Err(InstallError::OverridesChecked.into());
        }
        files::create_folder_under(repository, READABLE_UMASK)?;
        // Two versions of one model share its configuration, so installs take turns. A file system that has no
        // locks is no reason to refuse.
        let lock = File::open(repository).doing("open", repository)?;
        let _ = lock.lock();

        let staging = RepositoryStaging::new(repository)?;
        let new_model = staging.folder.join(name);
        self.write_model(candidate, &new_model, repository)?;

        let model = repository.join(name);
        if !files::occupied(&model) {
            fs::rename(&new_model, &model).doing("write", &model)?;
            files::sync_upward(repository)?;
            return Ok(None);
        }

        let version_folder = model.join(version.to_string());
        self.make_room_for_version(&version_folder)?;
        swap_in(&new_model.join(version.to_string()), &version_folder)?;
        let served_instead = higher_version(&model, *version);
        self.replace_config(&new_model.join(CONFIG), &model.join(CONFIG), served_instead)?;
        files::make_searchable(&model)?;
        files::sync(&model)?;
        Ok(served_instead)
    }

    /// Writes a whole model with this one version into `folder`, and syncs it. Errors name `repository`, because the
    /// user does not know the staging folder.
    fn write_model(&self, candidate: &Path, folder: &Path, repository: &Path) -> Result<()> {
        let version_folder = folder.join(self.installed.version.to_string());
        files::create_folder(&version_folder)?;
        for (name, &digest) in &self.installed.files {
            // The file is copied and not linked, so that no edit to a candidate can reach what is served.
            let copy = version_folder.join(name);
            reflink_copy::reflink_or_copy(candidate.join(name), &copy).doing("write in", repository)?;
            if digest_at(&copy)? != Some(digest) {
                return Err(InstallError::ChangedMeanwhile { name: name.clone() }.into());
            }
        }
        fs::write(folder.join(CONFIG), self.config).doing("write in", repository)?;
        files::set_modes(folder, READABLE_UMASK)?;
        files::sync_tree(folder)
    }

    /// Refuses a version folder that stagelog did not install, or sets it aside if the user has asked for that.
    fn make_room_for_version(&self, place: &Path) -> Result<()> {
        let mut found = EngineFiles::new();
        for entry in readable_entries(place) {
            // What is not a regular file gets a digest that no engine has.
            let digest = digest_at(&entry.path())?.unwrap_or(Digest::of(""));
            found.insert(entry.file_name().to_string_lossy().into_owned(), digest);
        }
        let is_ours = place.is_dir() && self.known_installs().any(|known| is_part_of(&found, known));
        if is_ours || !files::occupied(place) {
            return Ok(());
        }
        if self.context.run_options().set_aside {
            return self.context.set_aside(place);
        }

        let mut names = Vec::new();
        for (name, digest) in found {
            let was_installed = self.earlier.iter().any(|known| known.files.get(&name) == Some(&digest));
            if !was_installed {
                names.push(name);
            }
        }
        Err(InstallError::ForeignVersion { place: place.to_owned(), names }.into())
    }

    /// Moves the `new` configuration to `place`. All versions of a model share that file, and Triton serves the
    /// highest. So if there is a `higher_version` than ours, a configuration that differs stays as it is.
    fn replace_config(&self, new: &Path, place: &Path, higher_version: Option<u64>) -> Result<()> {
        let found = digest_at(place)?;
        let our_digest = self.installed.config;
        if higher_version.is_some() && found != Some(our_digest) {
            notice::warn(format_args!("{} is left to the version that is served", place.display()));
            return Ok(());
        }
        // A configuration that no install wrote holds someone's own work.
        if let Some(found) = found
            && !self.known_installs().any(|known| known.config == found)
        {
            self.context.keep_copy(place)?;
        }
        fs::rename(new, place).doing("write", place)
    }

    /// Returns the earlier installs and this one, which a killed run may have begun without recording it.
    fn known_installs(&self) -> impl Iterator<Item = &EngineInstalled> {
        self.earlier.iter().chain([self.installed])
    }
}

fn is_part_of(found: &EngineFiles, install: &EngineInstalled) -> bool {
    found.iter().all(|(name, digest)| install.files.get(name) == Some(digest))
}

/// Puts the folder `new` at `place`. What stood there ends in the staging folder.
fn swap_in(new: &Path, place: &Path) -> Result<()> {
    if rustix::fs::renameat_with(CWD, new, CWD, place, RenameFlags::EXCHANGE).is_ok() {
        return Ok(());
    }
    // Nothing is there, or the file system cannot swap, as NFS cannot.
    files::if_present(fs::rename(place, new.with_extension("old"))).doing("write", place)?;
    fs::rename(new, place).doing("write", place)
}

/// A folder from which a rename reaches the repository. It is removed when this value is dropped.
struct RepositoryStaging {
    folder: PathBuf,
}

impl RepositoryStaging {
    /// The caller has the repository's lock, so a folder that already has the name is that of a killed run.
    fn new(repository: &Path) -> Result<Self> {
        let real = repository.canonicalize().doing("find", repository)?;
        let name = format!("{}-{:.12}", files::OWN_PREFIX, Digest::of(real.as_os_str().as_encoded_bytes()));

        let inside = real.join(&name);
        let beside = real.with_file_name(&name);
        files::remove(&inside);
        files::remove(&beside);
        files::create_folder(&inside)?;
        // Triton takes every folder in a repository for a model, so a place beside it is better. If the rename out
        // of the repository works, so will the one back into it.
        let folder = if fs::rename(&inside, &beside).is_ok() { beside } else { inside };
        Ok(Self { folder })
    }
}

impl Drop for RepositoryStaging {
    fn drop(&mut self) {
        files::remove(&self.folder);
    }
}

/// Returns the version of `model` that Triton serves, if it is higher than `version`.
pub fn higher_version(model: &Path, version: u64) -> Option<u64> {
    let served = readable_entries(model).iter().filter_map(version_number).max()?;
    if served > version { Some(served) } else { None }
}

/// Triton takes a folder for a version if its name is a number that does not start with 0.
fn version_number(entry: &DirEntry) -> Option<u64> {
    let name = entry.file_name().into_string().ok()?;
    if !entry.path().is_dir() || name.starts_with(['0', '+']) {
        return None;
    }
    name.parse().ok()
}

/// Lists a folder. One that is absent or cannot be read counts as empty.
fn readable_entries(folder: &Path) -> Vec<DirEntry> {
    match fs::read_dir(folder) {
        Ok(entries) => entries.flatten().collect(),
        Err(_) => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_folder_with_a_plain_number_is_a_version() {
        let model = tempfile::tempdir().unwrap();
        for name in ["2", "10", "011", "+12", "old"] {
            fs::create_dir(model.path().join(name)).unwrap();
        }
        fs::write(model.path().join("13"), "").unwrap();
        assert_eq!(higher_version(model.path(), 2), Some(10));
        assert_eq!(higher_version(model.path(), 10), None);
    }

    #[test]
    fn a_version_is_put_in_place_whether_or_not_one_is_there() {
        let root = tempfile::tempdir().unwrap();
        let place = root.path().join("served");
        for name in ["first", "second"] {
            let new = root.path().join(name);
            fs::create_dir(&new).unwrap();
            fs::write(new.join("model.plan"), name).unwrap();
            swap_in(&new, &place).unwrap();
            assert_eq!(fs::read_to_string(place.join("model.plan")).unwrap(), name);
        }
    }
}

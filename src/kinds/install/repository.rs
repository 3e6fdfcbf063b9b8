//! Changes a Triton model repository.
//!
//! Invariant: the server never sees part of a version. A new model appears whole, by one rename. For a
//! model that is there, the version appears by one rename, and then its configuration by another.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use ledger_schema::{Digest, body::EngineInstalled};
use rustix::fs::{CWD, RenameFlags};

use crate::{
    base::{
        error::{Doing as _, Error, Result},
        hashing, notice,
        os::files,
        text,
    },
    kinds::engine::candidate::{CONFIG, Files},
    stage::Context,
};

/// The server runs as another user, whatever our umask is.
const READABLE: u32 = 0o022;

pub struct Installer<'a> {
    pub installed: &'a EngineInstalled,
    pub config: &'a str,
    /// What was installed by stagelog may be replaced by it.
    pub earlier: &'a [EngineInstalled],
    pub context: &'a Context<'a>,
}

impl Installer<'_> {
    /// Returns the higher version that Triton will serve instead, if there is one.
    pub fn install(&self, candidate: &Path, repository: &Path) -> Result<Option<u64>> {
        let EngineInstalled { name, version, files, .. } = self.installed;
        files::create_folder_under(repository, READABLE)?;
        // Two versions of one model share its configuration.
        let lock = File::open(repository).doing("open", repository)?;
        let _ = lock.lock();

        let staging = Staging::for_repository(repository)?;
        let (new, model) = (staging.0.join(name), repository.join(name));
        let (new_version, place) = (new.join(version.to_string()), model.join(version.to_string()));
        files::create_folder(&new_version)?;
        for (name, &digest) in files {
            // A copy, so that no edit to a candidate can reach what is served.
            reflink_copy::reflink_or_copy(candidate.join(name), new_version.join(name))
                .doing("write in", repository)?;
            if digest_of(&new_version.join(name))? != Some(digest) {
                return Err(Error::failed(format!("{name} changed while it was being installed")));
            }
        }
        fs::write(new.join(CONFIG), self.config).doing("write in", repository)?;
        files::set_modes(&new, READABLE)?;
        files::sync_tree(&new)?;

        if !files::occupied(&model) {
            fs::rename(&new, &model).doing("write", &model)?;
            return files::sync_upward(repository).map(|()| None);
        }

        self.replace_version(&new_version, &place)?;
        let shadow = higher_version(&model, *version);
        self.replace_config(&new.join(CONFIG), &model.join(CONFIG), shadow)?;
        files::make_searchable(&model)?;
        files::sync(&model).map(|()| shadow)
    }

    fn replace_version(&self, new: &Path, place: &Path) -> Result<()> {
        let found = fs::read_dir(place).into_iter().flatten().flatten().map(|entry| {
            Ok((
                entry.file_name().to_string_lossy().into_owned(),
                digest_of(&entry.path())?.unwrap_or(Digest::of("")),
            ))
        });
        let found: Files = found.collect::<Result<_>>()?;
        let is_ours = self
            .earlier
            .iter()
            .chain([self.installed])
            .any(|known| found.iter().all(|(name, digest)| known.files.get(name) == Some(digest)));
        if files::occupied(place) && !(is_ours && place.is_dir()) {
            if !self.context.run_options().set_aside {
                let is_known = |(name, digest): &(&String, &Digest)| {
                    self.earlier.iter().any(|known| known.files.get(*name) == Some(digest))
                };
                let foreign: Vec<_> =
                    found.iter().filter(|file| !is_known(file)).map(|(name, _)| name).collect();
                return Err(Error::bad_input(format!(
                    "{} holds what stagelog did not install: {}",
                    place.display(),
                    text::some_of(&foreign, 5)
                ))
                .old_hint(
                    "choose another `version`, or move it out of the way with `stagelog run --set-aside`",
                ));
            }
            self.context.set_aside(place)?;
        }
        let swapped = rustix::fs::renameat_with(CWD, new, CWD, place, RenameFlags::EXCHANGE);
        // Nothing is there, or the file system cannot swap, as NFS cannot.
        let by_steps = || {
            files::if_present(fs::rename(place, new.with_extension("old")))
                .and_then(|_| fs::rename(new, place))
        };
        swapped.map_err(io::Error::from).or_else(|_| by_steps()).doing("write", place)
    }

    fn replace_config(&self, new: &Path, place: &Path, shadow: Option<u64>) -> Result<()> {
        let found = digest_of(place)?;
        if shadow.is_some() && found != Some(self.installed.config) {
            notice::warn(format_args!("{} is left to the version that is served", place.display()));
            return Ok(());
        }
        if found.is_some_and(|found| {
            self.earlier.iter().chain([self.installed]).all(|known| known.config != found)
        }) {
            self.context.keep_copy(place)?;
        }
        fs::rename(new, place).doing("write", place)
    }
}

/// A folder from which a rename reaches the repository. It goes when dropped.
struct Staging(PathBuf);

impl Staging {
    /// The caller has the repository's lock, so a folder of this name is that of a killed run.
    fn for_repository(repository: &Path) -> Result<Self> {
        let real = repository.canonicalize().doing("find", repository)?;
        let name = format!("{}-{:.12}", files::OWN_PREFIX, Digest::of(real.as_os_str().as_encoded_bytes()));
        let (inside, beside) = (real.join(&name), real.with_file_name(&name));
        files::remove(&inside);
        files::remove(&beside);
        files::create_folder(&inside)?;
        // Triton takes every folder in a repository for a model.
        Ok(Self(if fs::rename(&inside, &beside).is_ok() { beside } else { inside }))
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        files::remove(&self.0);
    }
}

/// Triton serves the highest version whose folder's name is a number that does not start with 0.
pub fn higher_version(model: &Path, version: u64) -> Option<u64> {
    let folders = fs::read_dir(model).into_iter().flatten().flatten().filter(|entry| entry.path().is_dir());
    let names = folders
        .filter_map(|entry| entry.file_name().into_string().ok())
        .filter(|name| !name.starts_with(['0', '+']));
    names.filter_map(|name| name.parse().ok()).max().filter(|&highest| highest > version)
}

pub fn digest_of(file: &Path) -> Result<Option<Digest>> {
    file.is_file().then(|| Ok(hashing::hash_file(file)?.digest)).transpose()
}

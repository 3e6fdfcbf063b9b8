//! Which entries of a folder count, and finding them.

use std::{
    collections::{BTreeMap, HashSet},
    fs::{self, Metadata},
    io,
    os::unix::ffi::OsStrExt as _,
    path::{Path, PathBuf},
};

use globset::{GlobBuilder, GlobSet};
use ledger_schema::{StagePath, manifest::RawName};
use rayon::prelude::*;

use super::DockerIgnore;
use crate::base::{
    error::{Doing as _, Error, Result},
    os::{
        files,
        files::{OWN_PREFIX, Stamp, os_path},
    },
};

/// The stamps of all that a path holds. The empty name is the path itself.
pub type Stamps = BTreeMap<RawName, Stamp>;

/// An entry of a folder: its name there, its place, and what it is.
pub(super) type Found = (RawName, PathBuf, Metadata);

/// Which entries of a folder count.
#[derive(Clone, Default)]
pub struct Selection {
    exclude: GlobSet,
    skipped: Vec<PathBuf>,
    skips_virtualenvs: bool,
    obeys_dockerignore: bool,
}

impl Selection {
    /// Leaves out what matches a pattern: at any depth for one with no slash, and otherwise from
    /// the declared folder or from the project.
    pub fn excluding(patterns: &[String]) -> Result<Self> {
        let mut exclude = GlobSet::builder();
        for pattern in patterns.iter().map(|pattern| pattern.trim_end_matches('/')) {
            let anchored = if pattern.contains('/') {
                pattern.trim_start_matches("./").to_owned()
            } else {
                format!("**/{pattern}")
            };
            let glob = GlobBuilder::new(&anchored).literal_separator(true).build();
            exclude.add(glob.map_err(|error| {
                Error::bad_input(format!("the pattern {pattern:?} is malformed: {}", error.kind()))
            })?);
        }
        Ok(Self { exclude: exclude.build().map_err(Error::bad_input)?, ..Self::default() })
    }

    /// Also leaves out these places.
    pub fn skipping(mut self, places: impl IntoIterator<Item = PathBuf>) -> Self {
        self.skipped.extend(places);
        self
    }

    /// Also leaves out virtualenvs, which are environment.
    pub fn skipping_virtualenvs(self) -> Self {
        Self { skips_virtualenvs: true, ..self }
    }

    pub fn obeying_dockerignore(self, obeys: bool) -> Self {
        Self { obeys_dockerignore: obeys, ..self }
    }

    pub fn excludes(&self, path: &Path) -> bool {
        path.ancestors().any(|above| self.exclude.is_match(above))
    }

    /// Whether something is left out wherever it is declared: for being ours, or environment.
    pub(super) fn skips(&self, place: &Path) -> bool {
        self.skips_entry(place, place.is_dir())
    }

    fn skips_entry(&self, place: &Path, is_folder: bool) -> bool {
        let name = place.file_name().unwrap_or_default().as_bytes().strip_prefix(OWN_PREFIX.as_bytes());
        matches!(name, Some([] | [b'-', ..]))
            || self.skipped.iter().any(|skipped| skipped == place)
            || (self.skips_virtualenvs && is_folder && place.join("pyvenv.cfg").exists())
    }

    /// Lists what counts below the folder `path`, which is at `place`, a level at a time.
    pub(super) fn walk(&self, path: &StagePath, place: &Path) -> Result<Vec<Found>> {
        let ignore = if self.obeys_dockerignore { DockerIgnore::of(place)? } else { DockerIgnore::default() };
        let is_hidden = |name: &RawName| self.obeys_dockerignore && ignore.hides(os_path(name));
        let is_excluded = |below: &Path| {
            !self.exclude.is_empty()
                && (self.exclude.is_match(below)
                    || self.exclude.is_match(Path::new(path.as_str()).join(below)))
        };
        let start = place.join("").as_os_str().len();
        let describe = |entry: fs::DirEntry| {
            let place = entry.path();
            let name = RawName::from(&place.as_os_str().as_bytes()[start..]);
            let is_folder = entry.file_type().doing("read", &place)?.is_dir();
            let is_left_out = self.skips_entry(&place, is_folder)
                || is_excluded(os_path(&name))
                || (is_hidden(&name) && !(is_folder && ignore.has_exceptions()));
            let metadata = (!is_left_out).then(|| entry.metadata()).transpose().doing("read", &place)?;
            Ok(metadata.map(|metadata| (name, place, metadata)))
        };
        let list = |folder: &PathBuf| {
            let entries = fs::read_dir(folder)
                .and_then(Iterator::collect::<io::Result<Vec<_>>>)
                .doing("read", folder)?;
            let described = entries.into_par_iter().with_min_len(1024).map(describe);
            described.filter_map(Result::transpose).collect::<Result<Vec<_>>>()
        };
        let (mut found, mut level) = (Vec::<Found>::new(), vec![place.to_owned()]);
        while !level.is_empty() {
            let above = found.len();
            found.extend(level.par_iter().map(list).collect::<Result<Vec<_>>>()?.into_iter().flatten());
            let folders = found[above..].iter().filter(|(.., metadata)| metadata.is_dir());
            level = folders.map(|(_, place, _)| place.clone()).collect();
        }
        if ignore.has_exceptions() {
            // A hidden folder stays only for the sake of an exception in it.
            let shown = found.iter().filter(|(name, ..)| !is_hidden(name));
            let needed: HashSet<_> =
                shown.flat_map(|(_, place, _)| place.ancestors().map(Path::to_owned)).collect();
            found.retain(|(_, place, _)| needed.contains(place));
        }
        Ok(found)
    }

    /// Stamps the files and links at `place` without reading them, and the place itself.
    pub fn stamps(&self, path: &StagePath, place: &Path) -> Result<Stamps> {
        let Some(own) = files::if_present(fs::symlink_metadata(place)).doing("read", place)? else {
            return Ok(Stamps::new());
        };
        let target = fs::metadata(place).unwrap_or_else(|_| own.clone());
        let entries = if target.is_dir() { self.walk(path, place)? } else { Vec::new() };
        let files = entries.into_iter().filter(|(.., metadata)| !metadata.is_dir());
        let stamps = files.map(|(name, _, metadata)| (name, Stamp::of(&metadata)));
        Ok(stamps.chain([(RawName::from(&b""[..]), Stamp::of(&target))]).collect())
    }
}

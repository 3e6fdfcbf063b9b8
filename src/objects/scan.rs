//! Finds out what stands at a declared path. Every byte is hashed, as it is.
//!
//! Invariant: no digest outlives the process. A file whose size and times look unchanged is still
//! read once by each command.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fs::{self, Metadata},
    os::unix::{ffi::OsStrExt as _, fs::PermissionsExt as _},
    path::{Path, PathBuf},
    sync::{LazyLock, Mutex},
};

use globset::{GlobBuilder, GlobSet};
use ledger_schema::{
    Artifact, Digest, ObjectRef, ObjectType, StagePath,
    manifest::{self, Manifest, Node, RawName},
};
use rayon::prelude::*;
use stagelog_replay::compare::{self, Change};
use walkdir::WalkDir;

use super::{Batch, DockerIgnore, Objects, Secrets, hash_file};
use crate::{
    error::{Doing as _, Error, Result},
    os::files::{self, OWN_PREFIX, Stamp},
};

/// Saves a second read of a file that one stage writes and the next reads, or that is checked
/// again after its stage.
static HASHED: LazyLock<Mutex<HashMap<Stamp, ObjectRef>>> = LazyLock::new(Mutex::default);

/// The stamps of all that a path holds. The empty name is the path itself.
pub type Stamps = BTreeMap<RawName, Stamp>;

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

    /// Lists what counts below the folder `path`, which is at `place`.
    fn walk(&self, path: &StagePath, place: &Path) -> Result<Vec<(RawName, PathBuf, Metadata)>> {
        let below =
            |entry: &walkdir::DirEntry| entry.path().strip_prefix(place).expect("it lies below").to_owned();
        let ignore = if self.obeys_dockerignore { DockerIgnore::of(place)? } else { DockerIgnore::default() };
        let is_hidden = |entry: &walkdir::DirEntry| self.obeys_dockerignore && ignore.hides(&below(entry));
        let counts = |entry: &walkdir::DirEntry| {
            let excluded = |below: PathBuf| {
                self.exclude.is_match(&below) || self.exclude.is_match(Path::new(path.as_str()).join(&below))
            };
            !(self.skips_entry(entry.path(), entry.file_type().is_dir())
                || (!self.exclude.is_empty() && excluded(below(entry)))
                || (is_hidden(entry) && !(entry.file_type().is_dir() && ignore.has_exceptions())))
        };
        let entries = WalkDir::new(place).min_depth(1).into_iter().filter_entry(counts);
        let mut entries = entries.collect::<Result<Vec<_>, _>>().doing("read", place)?;
        if ignore.has_exceptions() {
            // A hidden folder stays only for the sake of an exception in it.
            let shown = entries.iter().filter(|entry| !is_hidden(entry));
            let needed: HashSet<_> =
                shown.flat_map(|entry| entry.path().ancestors().map(Path::to_owned)).collect();
            entries.retain(|entry| needed.contains(entry.path()));
        }
        let describe = |entry: walkdir::DirEntry| {
            let metadata = entry.metadata().doing("read", entry.path())?;
            Ok((below(&entry).as_os_str().as_bytes().into(), entry.into_path(), metadata))
        };
        entries.into_par_iter().map(describe).collect()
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

/// What stood at a path.
#[derive(Clone, Debug)]
pub struct Scan {
    pub artifact: Artifact,
    /// For a folder.
    pub manifest: Option<Manifest>,
}

impl Scan {
    /// The digest of a file in a folder.
    pub fn file(&self, name: &str) -> Option<Digest> {
        super::file(self.manifest.as_ref()?.get(&name.as_bytes().into())?).map(|(object, _)| object.digest)
    }

    /// The file, or each one in the folder, with its path if the whole is at `place`.
    pub fn files(&self, place: &Path) -> impl Iterator<Item = (ObjectRef, PathBuf)> {
        let entries = self.manifest.iter().flatten();
        let inner =
            entries.filter_map(|(name, node)| Some((super::file(node)?.0, place.join(super::os_path(name)))));
        inner.chain(self.manifest.is_none().then(|| (self.artifact.object(), place.to_owned())))
    }

    /// The name and text of each link in a folder.
    pub fn links(&self) -> impl Iterator<Item = (&RawName, &RawName)> {
        let entries = self.manifest.iter().flatten();
        entries.filter_map(
            |(name, node)| if let Node::Link { target } = node { Some((name, target)) } else { None },
        )
    }

    /// How `now` differs from what was recorded.
    pub fn changes(recorded: &Artifact, now: Option<&Self>, objects: &Objects) -> Vec<Change> {
        compare::changes(recorded, now.map(|now| &now.artifact), |object| match now {
            Some(now) if now.artifact.object() == *object => now.manifest.clone(),
            _ => objects.manifest(object).ok(),
        })
    }
}

/// Hashes paths, and stores what it finds if asked to.
#[derive(Clone, Copy)]
pub struct Scanner<'a> {
    pub selection: &'a Selection,
    pub secrets: Option<&'a Secrets>,
    /// Gets the manifests of folders.
    pub manifests: Option<&'a Batch<'a>>,
    /// Gets the content of files.
    pub contents: Option<&'a Batch<'a>>,
}

impl<'a> Scanner<'a> {
    /// A scanner that only looks.
    pub fn new(selection: &'a Selection) -> Self {
        Self { selection, secrets: None, manifests: None, contents: None }
    }

    /// Hashes `path`, which is at `place`. `None` if nothing is there.
    pub fn scan(&self, path: &StagePath, place: &Path) -> Result<Option<Scan>> {
        let Some(metadata) = files::if_present(fs::metadata(place)).doing("read", place)? else {
            return Ok(None);
        };
        let (object, manifest) = if metadata.is_dir() {
            let entries = self.selection.walk(path, place)?.into_par_iter();
            let manifest = entries
                .map(|(name, place, metadata)| Ok((name, self.node(&place, &metadata)?)))
                .collect::<Result<_>>()?;
            let bytes = manifest::encode(&manifest);
            let stored = self.manifests.map(|batch| batch.put_bytes(ObjectType::Tree, &bytes)).transpose()?;
            (stored.unwrap_or_else(|| ObjectRef::of(ObjectType::Tree, &bytes)), Some(manifest))
        } else {
            (self.file(place, &metadata)?, None)
        };
        let mut artifact = Artifact::new(path.clone(), object);
        artifact.executable = is_executable(&metadata);
        artifact.link = fs::read_link(place).ok().map(|target| raw(&target).to_string());
        Ok(Some(Scan { artifact, manifest }))
    }

    fn node(&self, place: &Path, metadata: &Metadata) -> Result<Node> {
        if metadata.is_dir() {
            return Ok(Node::Folder);
        }
        if metadata.is_symlink() {
            return Ok(Node::Link { target: raw(&fs::read_link(place).doing("read", place)?) });
        }
        let ObjectRef { digest, size, .. } = self.file(place, metadata)?;
        Ok(Node::File { digest, size, executable: is_executable(metadata) })
    }

    fn file(&self, place: &Path, metadata: &Metadata) -> Result<ObjectRef> {
        if !metadata.is_file() {
            return Err(Error::bad_input(format!(
                "{} is a pipe, socket or device, which cannot be recorded",
                place.display()
            ))
            .hint("save its content to a file, or exclude it"));
        }
        let stamp = Stamp::of(metadata);
        self.secrets.map_or(Ok(()), |secrets| secrets.guard(place, &stamp))?;
        let known = HASHED.lock().unwrap().get(&stamp).copied();
        let settled = stamp.settles_in().is_zero();
        let object = known.map_or_else(|| hash_file(place), Ok)?;
        if known.is_none() && settled {
            HASHED.lock().unwrap().insert(stamp, object);
        }
        self.contents.map_or(Ok(()), |batch| batch.put_file(place, &object))?;
        Ok(object)
    }
}

fn is_executable(metadata: &Metadata) -> bool {
    metadata.is_file() && metadata.permissions().mode() & 0o100 != 0
}

fn raw(path: &Path) -> RawName {
    path.as_os_str().as_bytes().into()
}

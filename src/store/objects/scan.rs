//! Finds out what stands at a declared path. Every byte is hashed, as it is.
//!
//! Invariant: no digest outlives the process. A file whose size and times look unchanged is still
//! read once by each command.

use std::{
    collections::HashMap,
    fs::{self, Metadata},
    os::unix::{ffi::OsStrExt as _, fs::PermissionsExt as _},
    path::{Path, PathBuf},
    sync::{LazyLock, Mutex},
};

use ledger_schema::{
    Artifact, Digest, ObjectRef, ObjectType, StagePath,
    manifest::{self, Manifest, Node, RawName},
};
use rayon::prelude::*;
use stagelog_replay::compare::{self, Change};

use super::{Batch, Objects, Secrets, Selection, selection::Found};
use crate::base::{
    error::{Doing as _, Error, Result},
    hashing::hash_file,
    os::{
        files,
        files::{Stamp, os_path},
    },
};

/// Saves a second read of a file that one stage writes and the next reads, or that is checked
/// again after its stage.
static HASHED: LazyLock<Mutex<HashMap<Stamp, ObjectRef>>> = LazyLock::new(Mutex::default);

/// What stood at a path.
#[derive(Clone, Debug)]
pub struct Scan {
    pub artifact: Artifact,
    /// For a folder.
    pub manifest: Option<Manifest>,
    /// Of a folder and all in it, unless a write could have left one as it was.
    pub(super) stamps: Option<Vec<Stamp>>,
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
            entries.filter_map(|(name, node)| Some((super::file(node)?.0, place.join(os_path(name)))));
        inner.chain(self.manifest.is_none().then(|| (self.artifact.object(), place.to_owned())))
    }

    /// The name and text of each link in a folder.
    pub fn links(&self) -> impl Iterator<Item = (&RawName, &RawName)> {
        let entries = self.manifest.iter().flatten();
        entries.filter_map(
            |(name, node)| if let Node::Link { target } = node { Some((name, target)) } else { None },
        )
    }

    /// Whether nothing has touched this folder since, which is quicker to tell than what it holds.
    pub fn is_untouched(&self, selection: &Selection, place: &Path) -> bool {
        let now = || stamps_of(place, &selection.walk(&self.artifact.path, place).ok()?);
        self.stamps.is_some() && self.stamps == now()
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
        let mut stamps = None;
        let (object, manifest) = if metadata.is_dir() {
            let entries = self.selection.walk(path, place)?;
            stamps =
                stamps_of(place, &entries).filter(|all| all.iter().all(|stamp| stamp.settles_in().is_zero()));
            HASHED.lock().unwrap().reserve(entries.len());
            let nodes = entries
                .into_par_iter()
                .map(|(name, place, metadata)| Ok((name, self.node(&place, &metadata)?)));
            let mut nodes = nodes.collect::<Result<Vec<_>>>()?;
            // From sorted entries, the map is built with no searching.
            nodes.par_sort_unstable_by(|a, b| a.0.cmp(&b.0));
            let manifest = Manifest::from_iter(nodes);
            let bytes = manifest::encode(&manifest);
            let stored = self.manifests.map(|batch| batch.put_bytes(ObjectType::Tree, &bytes)).transpose()?;
            (stored.unwrap_or_else(|| ObjectRef::of(ObjectType::Tree, &bytes)), Some(manifest))
        } else {
            (self.file(place, &metadata)?, None)
        };
        let mut artifact = Artifact::new(path.clone(), object);
        artifact.executable = is_executable(&metadata);
        artifact.link = fs::read_link(place).ok().map(|target| raw(&target).to_string());
        Ok(Some(Scan { artifact, manifest, stamps }))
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
            .old_hint("save its content to a file, or exclude it"));
        }
        let stamp = Stamp::of(metadata);
        self.secrets.map_or(Ok(()), |secrets| secrets.guard(place, &stamp))?;
        let known = HASHED.lock().unwrap().get(&stamp).copied();
        let settled = stamp.settles_in().is_zero();
        let stored = self.contents.filter(|_| known.is_none()).map(|batch| batch.put_if_new(place, metadata));
        let object = known.or(stored.transpose()?.flatten()).map_or_else(|| hash_file(place), Ok)?;
        if known.is_none() && settled {
            HASHED.lock().unwrap().insert(stamp, object);
        }
        self.contents.map_or(Ok(()), |batch| batch.put_file(place, &object))?;
        Ok(object)
    }
}

/// A change of any name in a folder changes that folder's stamp.
fn stamps_of(place: &Path, entries: &[Found]) -> Option<Vec<Stamp>> {
    let own = [place.symlink_metadata().ok()?, place.metadata().ok()?];
    Some(own.iter().chain(entries.iter().map(|(.., metadata)| metadata)).map(Stamp::of).collect())
}

fn is_executable(metadata: &Metadata) -> bool {
    metadata.is_file() && metadata.permissions().mode() & 0o100 != 0
}

fn raw(path: &Path) -> RawName {
    path.as_os_str().as_bytes().into()
}

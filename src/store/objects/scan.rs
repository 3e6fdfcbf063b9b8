//! Finds out what stands at a declared path. Every byte is hashed, as it is.
//!
//! Invariant: a scan that does not [trust](StatCacheUse::Trust) a stat cache gives only digests of bytes that this
//! process has read.

use std::{
    collections::HashMap,
    fs::{self, File, Metadata},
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

use super::{
    Batch, ObjectError, Objects, Secrets, Selection, StatCacheUse, file_object, is_in_python_cache,
    selection::SelectedEntry,
};
use crate::base::{
    error::{Doing as _, Result},
    hashing::hash_stream,
    os::{
        files,
        files::{Stamp, os_path},
    },
};

/// The files that this process has hashed. This saves a second read of a file that one stage writes and the next
/// reads, or that is checked again after its stage.
static HASHED: LazyLock<Mutex<HashMap<Stamp, ObjectRef>>> = LazyLock::new(Mutex::default);

/// What stood at a path when it was hashed.
#[derive(Clone, Debug)]
pub struct Scan {
    pub artifact: Artifact,
    /// What the folder holds, or `None` for a file.
    pub manifest: Option<Manifest>,
    /// The metadata of a folder and all in it, as seen during the scan, which is used to skip a second hash. It is
    /// `None` if a file was modified so recently that another write might not change its timestamp.
    pub(super) stamps: Option<Vec<Stamp>>,
}

impl Scan {
    /// Hashes all that is at `place`, to find out whether it has another copy. Returns `None` if nothing is there, or
    /// if it holds something that no scan covers, such as another ledger.
    pub fn of_everything(path: &StagePath, place: &Path) -> Result<Option<Self>> {
        let mut entries = walkdir::WalkDir::new(place).min_depth(1).into_iter().flatten();
        if entries.any(|entry| files::has_own_name(entry.path())) {
            return Ok(None);
        }
        Scanner::new(&Selection::default()).scan(path, place)
    }

    /// Returns the digest of a file in the scanned folder.
    pub fn file(&self, name: &str) -> Option<Digest> {
        let node = self.manifest.as_ref()?.get(&name.as_bytes().into())?;
        Some(file_object(node)?.digest)
    }

    /// Returns the scanned file, or each file in the scanned folder, with the path that it has if the whole is at
    /// `place`.
    pub fn files(&self, place: &Path) -> impl Iterator<Item = (ObjectRef, PathBuf)> {
        let single_file = match self.manifest {
            Some(_) => None,
            None => Some((self.artifact.object(), place.to_owned())),
        };
        let files_in_folder =
            self.entries().filter_map(|(name, node)| Some((file_object(node)?, place.join(os_path(name)))));
        files_in_folder.chain(single_file)
    }

    /// Returns the name and the target of each link in the scanned folder.
    pub fn links(&self) -> impl Iterator<Item = (&RawName, &RawName)> {
        self.entries().filter_map(|(name, node)| match node {
            Node::Link { target } => Some((name, target)),
            _ => None,
        })
    }

    /// Returns what the scanned folder holds. A file has no entries.
    fn entries(&self) -> impl Iterator<Item = (&RawName, &Node)> {
        self.manifest.iter().flatten()
    }

    /// Returns true only if nothing has touched the folder since the scan. That is quicker to tell than what it
    /// holds.
    pub fn is_untouched(&self, selection: &Selection, place: &Path) -> bool {
        if self.stamps.is_none() {
            return false;
        }
        let Ok(entries) = selection.walk(&self.artifact.path, place) else { return false };
        self.stamps == stamps_of(place, &entries)
    }

    /// Says how `now` differs from what was recorded.
    pub fn changes(recorded: &Artifact, now: Option<&Self>, objects: &Objects) -> Vec<Change> {
        // The manifest of what is there now may not have been stored.
        let manifest_of = |object: &ObjectRef| match now {
            Some(now) if now.artifact.object() == *object => now.manifest.clone(),
            _ => objects.manifest(object).ok(),
        };
        compare::changes(recorded, now.map(|now| &now.artifact), manifest_of)
    }

    /// Does what [`Self::changes`] does, but passes over Python's caches of bytecode inside a folder. Any program
    /// that imports from the folder writes those.
    pub fn changes_besides_caches(recorded: &Artifact, now: Option<&Self>, objects: &Objects) -> Vec<Change> {
        let mut changes = Self::changes(recorded, now, objects);
        changes.retain(|change| {
            let inside = change.path.strip_prefix(recorded.path.as_str()).unwrap_or_default();
            !is_in_python_cache(Path::new(inside))
        });
        changes
    }
}

/// Hashes paths, and stores what it finds if asked to.
#[derive(Clone, Copy)]
pub struct Scanner<'a> {
    pub selection: &'a Selection,
    /// A file that holds one of these secrets is refused.
    pub secrets: Option<&'a Secrets>,
    /// The batch that gets the manifests of folders.
    pub manifests: Option<&'a Batch<'a>>,
    /// The batch that gets the content of files.
    pub contents: Option<&'a Batch<'a>>,
    pub stat_cache: StatCacheUse<'a>,
}

impl<'a> Scanner<'a> {
    /// Returns a scanner that stores nothing.
    pub fn new(selection: &'a Selection) -> Self {
        Self { selection, secrets: None, manifests: None, contents: None, stat_cache: StatCacheUse::None }
    }

    /// Hashes the declared `path`, which is at `place` on this host. Returns `None` if nothing is there.
    pub fn scan(&self, path: &StagePath, place: &Path) -> Result<Option<Scan>> {
        let Some(metadata) = files::if_present(fs::metadata(place)).doing("read", place)? else {
            return Ok(None);
        };
        let mut scan = if metadata.is_dir() {
            self.scan_folder(path, place)?
        } else {
            let object = self.scan_file(place, &metadata)?;
            Scan { artifact: Artifact::new(path.clone(), object), manifest: None, stamps: None }
        };
        scan.artifact.executable = is_executable(&metadata);
        scan.artifact.link = fs::read_link(place).ok().map(|target| raw_name(&target).to_string());
        Ok(Some(scan))
    }

    fn scan_folder(&self, path: &StagePath, place: &Path) -> Result<Scan> {
        let entries = self.selection.walk(path, place)?;
        let stamps = stamps_of(place, &entries).filter(|stamps| stamps.iter().all(is_settled));
        HASHED.lock().unwrap().reserve(entries.len());

        let mut nodes = entries
            .into_par_iter()
            .map(|entry| Ok((entry.name, self.scan_entry(&entry.place, &entry.metadata)?)))
            .collect::<Result<Vec<_>>>()?;
        // From sorted entries, the map is built with no searching.
        nodes.par_sort_unstable_by(|(left, _), (right, _)| left.cmp(right));
        let manifest = Manifest::from_iter(nodes);

        let bytes = manifest::encode(&manifest);
        let object = match self.manifests {
            Some(batch) => batch.put_bytes(ObjectType::Tree, &bytes)?,
            None => ObjectRef::of(ObjectType::Tree, &bytes),
        };
        Ok(Scan { artifact: Artifact::new(path.clone(), object), manifest: Some(manifest), stamps })
    }

    fn scan_entry(&self, place: &Path, metadata: &Metadata) -> Result<Node> {
        if metadata.is_dir() {
            return Ok(Node::Folder);
        }
        if metadata.is_symlink() {
            let target = fs::read_link(place).doing("read", place)?;
            return Ok(Node::Link { target: raw_name(&target) });
        }
        let ObjectRef { digest, size, .. } = self.scan_file(place, metadata)?;
        Ok(Node::File { digest, size, executable: is_executable(metadata) })
    }

    fn scan_file(&self, place: &Path, metadata: &Metadata) -> Result<ObjectRef> {
        if !metadata.is_file() {
            return Err(ObjectError::SpecialFile { path: place.to_owned() }.into());
        }
        let stamp = Stamp::of(metadata);
        if let Some(cover) = self.selection.cover_of(&stamp) {
            return self.scan_file(cover, &fs::metadata(cover).doing("read", cover)?);
        }
        if let StatCacheUse::Trust(cache) = self.stat_cache
            && let Some(object) = cache.get(&stamp)
        {
            return Ok(object);
        }
        if let Some(secrets) = self.secrets {
            secrets.guard(place, &stamp)?;
        }
        let known = HASHED.lock().unwrap().get(&stamp).copied();
        let object = match known {
            Some(object) => object,
            None => self.hash_and_remember(place, metadata, stamp)?,
        };
        if let Some(batch) = self.contents {
            batch.put_file(place, &object)?;
        }
        Ok(object)
    }

    fn hash_and_remember(&self, place: &Path, metadata: &Metadata, stamp: Stamp) -> Result<ObjectRef> {
        let file = File::open(place).doing("read", place)?;
        // These are asked before the file is read, so that a write during the read is sure to change the stamp.
        let stat_cache = match self.stat_cache {
            StatCacheUse::Feed(cache) | StatCacheUse::Trust(cache) if cache.prepare(&file, place, &stamp) => {
                Some(cache)
            }
            _ => None,
        };
        let was_settled = is_settled(&stamp);
        let stored = match self.contents {
            Some(batch) => batch.put_if_new(place, metadata)?,
            None => None,
        };
        let object = match stored {
            Some(object) => object,
            None => hash_stream(file).doing("read", place)?,
        };
        if was_settled {
            HASHED.lock().unwrap().insert(stamp, object);
        }
        if let Some(cache) = stat_cache {
            cache.insert(stamp, &object);
        }
        Ok(object)
    }
}

/// Says whether a file's last write is so long ago that the next one must change its stamp.
fn is_settled(stamp: &Stamp) -> bool {
    stamp.settles_in().is_zero()
}

/// Returns the stamps of a folder and its entries. Names need no stamps of their own, since a change of any name in
/// a folder changes that folder's stamp.
fn stamps_of(place: &Path, entries: &[SelectedEntry]) -> Option<Vec<Stamp>> {
    // The place may be a link, and then both the link and the folder that it leads to count.
    let mut stamps = vec![Stamp::of(&place.symlink_metadata().ok()?), Stamp::of(&place.metadata().ok()?)];
    stamps.extend(entries.iter().map(|entry| Stamp::of(&entry.metadata)));
    Some(stamps)
}

fn is_executable(metadata: &Metadata) -> bool {
    metadata.is_file() && metadata.permissions().mode() & 0o100 != 0
}

fn raw_name(path: &Path) -> RawName {
    path.as_os_str().as_bytes().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_that_is_stored_and_checked_out_has_the_same_digest() {
        let root = tempfile::tempdir().unwrap();
        let original = root.path().join("original");
        fs::create_dir_all(original.join("inner/empty")).unwrap();
        fs::write(original.join("inner/file"), "content").unwrap();
        std::os::unix::fs::symlink("inner/file", original.join("link")).unwrap();

        let objects = Objects::of(&root.path().join("ledger"));
        let batch = objects.batch();
        let selection = Selection::default();
        let storing = Scanner { manifests: Some(&batch), contents: Some(&batch), ..Scanner::new(&selection) };
        let scan = storing.scan(&StagePath::project(), &original).unwrap().unwrap();
        batch.commit().unwrap();
        assert_eq!(scan.file("inner/file"), Some(Digest::of("content")));
        assert_eq!(scan.links().count(), 1);

        let copy = root.path().join("copy");
        objects.check_out(&scan.artifact, &copy).unwrap();
        let again = Scanner::new(&selection).scan(&StagePath::project(), &copy).unwrap().unwrap();
        assert_eq!(again.artifact.digest, scan.artifact.digest);
    }
}

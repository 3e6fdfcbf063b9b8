//! The object store, which keeps files and the manifests of folders under their SHA-256 digests.
//!
//! Invariant: a name in the store never holds other bytes than it says. Objects are checked on
//! their way in and out, and are copies or reflinks, never hardlinks that an edit could reach.

mod batch;
mod cache;
mod dockerignore;
mod error;
mod holds;
mod packed;
mod patterns;
mod prefix;
mod read;
mod scan;
mod secrets;
mod selection;
mod stat_cache;
mod unpack;

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, OnceLock},
};

use ledger_schema::{Digest, ObjectRef, ObjectType, manifest::Node};
use tempfile::TempDir;
use walkdir::WalkDir;

pub use batch::Batch;
pub use cache::Home;
pub use dockerignore::DockerIgnore;
pub use error::{FilePatternError, ObjectError, SecretError};
pub use holds::is_abandoned;
pub use packed::SHORTEST_PACKED_BYTES;
pub use patterns::Pattern;
pub use prefix::DigestPrefix;
pub use scan::{Scan, Scanner};
pub use secrets::{SERVER_TOKEN, Secrets};
pub use selection::{Selection, Stamps, is_in_python_cache};
pub use stat_cache::{StatCache, StatCacheUse};
pub use unpack::copy_scanned;

use super::temporary_map::TemporaryMap;
use crate::base::{
    error::{Doing as _, Result},
    os::files,
};

/// To look at one stored object takes about a tenth of the time that it takes to hash this many bytes.
const HASHED_BYTES_PER_LOOK: u64 = 32 << 10;

/// Says when and why `gc` dropped an object, if it did.
pub type Obituaries = Arc<dyn Fn(&Digest) -> Option<String> + Send + Sync>;

/// Writes what another store has under an object's name to a new file, without checking it. Returns false if that
/// store has nothing under the name.
pub type ObjectSupplier = Arc<dyn Fn(&ObjectRef, &mut File) -> Result<bool> + Send + Sync>;

/// Says whether another store has an object, without fetching it.
pub type PresenceCheck = Arc<dyn Fn(&ObjectRef) -> Result<bool> + Send + Sync>;

/// A folder of objects. It may be the cache of another store: a bucket, a server or an export.
#[derive(Clone)]
pub struct Objects {
    folder: PathBuf,
    /// The folder for unfinished work. It is on the same file system, so that a finished object can be renamed
    /// into place.
    scratch: PathBuf,
    /// This process's own folder in `scratch`, which is made when it is first needed.
    process_folder: Arc<Mutex<Option<holds::ProcessFolder>>>,
    /// The folder for the packed objects that must be read by a path. It too is made when it is first needed.
    unpacked_folder: Arc<Mutex<Option<TempDir>>>,
    /// The lock that keeps `pack` from removing the plain files whose paths this process has given out.
    plain_files_lock: Arc<OnceLock<Option<File>>>,
    obituaries: Obituaries,
    /// The supplier is asked for each object that is not in the folder yet.
    supplier: Option<ObjectSupplier>,
    /// Asks the store that this one is a cache of.
    backing: Option<PresenceCheck>,
    /// The bucket in which the objects live, if they do.
    home: Option<Arc<Home>>,
    /// This is false for a store that `gc` never runs on.
    takes_locks: bool,
}

impl Objects {
    /// Returns the store in a ledger's folder.
    pub fn of(ledger: &Path) -> Self {
        Self {
            folder: ledger.join("objects"),
            scratch: ledger.join("tmp"),
            process_folder: Arc::default(),
            unpacked_folder: Arc::default(),
            plain_files_lock: Arc::default(),
            obituaries: Arc::new(|_| None),
            supplier: None,
            backing: None,
            home: None,
            takes_locks: true,
        }
    }

    /// Returns a store that `gc` never sees, and that therefore works on a file system with no locks.
    pub fn lockless(folder: &Path) -> Self {
        Self { takes_locks: false, ..Self::of(folder) }
    }

    /// Makes this store take what it lacks from `other`.
    pub fn on_top_of(self, other: Self) -> Self {
        let backing = other.clone();
        let supply = move |object: &ObjectRef, file: &mut File| {
            if !other.is_present(object)? {
                return Ok(false);
            }
            io::copy(&mut other.open(object)?, file).doing("copy", other.path(&object.digest))?;
            Ok(true)
        };
        self.supplied_by(Arc::new(supply)).backed_by(Arc::new(move |object| backing.try_has(object)))
    }

    /// Keeps unfinished work and locks below `folder`, for a store that is only read and in which nothing may be made.
    pub fn with_scratch_in(self, folder: &Path) -> Self {
        Self { scratch: folder.join("tmp"), ..self }
    }

    pub fn with_obituaries(self, obituaries: Obituaries) -> Self {
        Self { obituaries, ..self }
    }

    pub fn supplied_by(self, supplier: ObjectSupplier) -> Self {
        Self { supplier: Some(supplier), ..self }
    }

    pub fn backed_by(self, backing: PresenceCheck) -> Self {
        Self { backing: Some(backing), ..self }
    }

    /// Returns a folder for temporary files with no name, and for work that a later run may take up.
    pub fn scratch(&self) -> &Path {
        &self.scratch
    }

    /// Returns the folder of the plain files.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Returns the path at which an object's plain file is, or would be. A packed object has none.
    pub fn path(&self, digest: &Digest) -> PathBuf {
        self.folder.join(name(digest))
    }

    /// Says whether the store has a file with the object's name and length. Its bytes are not read.
    pub fn try_has(&self, object: &ObjectRef) -> Result<bool> {
        // To ask the backing store spares a download.
        if let Some(backing_has) = &self.backing
            && !self.path(&object.digest).exists()
        {
            return backing_has(object);
        }
        match self.look_up(object)? {
            Some(found) => Ok(found.len() == object.size),
            None => self.has_all_pieces(object),
        }
    }

    /// Does what [`Self::try_has`] does, and answers no if the store cannot be looked at. That is for a caller
    /// to whom a wrong no costs only work or a nicety.
    pub fn has(&self, object: &ObjectRef) -> bool {
        self.try_has(object).unwrap_or(false)
    }

    /// Says whether the store that this one is a cache of surely has an object.
    fn is_backed(&self, object: &ObjectRef) -> bool {
        match &self.backing {
            Some(backing_has) => backing_has(object).unwrap_or(false),
            None => false,
        }
    }

    /// Says whether the store has an object and, if that is a folder, all its files.
    pub fn has_whole(&self, object: &ObjectRef) -> bool {
        self.parts(object).is_ok_and(|parts| parts.iter().all(|part| self.has(part)))
    }

    /// Says whether the store has an object, or had it until `gc` ran.
    pub fn has_had(&self, object: &ObjectRef) -> bool {
        self.has(object) || (self.obituaries)(&object.digest).is_some()
    }

    /// Says whether anything stands under the object's name, sound or not. A cache fetches the object to find out.
    pub fn is_present(&self, object: &ObjectRef) -> Result<bool> {
        Ok(self.look_up(object)?.is_some() || self.is_packed(object))
    }

    /// Returns the length of every object in the folder or the bucket, by its digest.
    pub fn list(&self) -> Result<TemporaryMap<Digest, u64>> {
        let mut lengths = TemporaryMap::default();
        let in_bucket = match self.home() {
            Some(home) => home.list()?,
            None => Vec::new(),
        };
        for (digest, bytes) in in_bucket.into_iter().chain(self.list_packed()?) {
            lengths.insert(&digest, &bytes)?;
        }
        visit_named_files(&self.folder, |digest, bytes| lengths.insert(&digest, &bytes))?;
        Ok(lengths)
    }

    /// Drops objects for good, from the folder and from the bucket. The caller has the store to itself.
    pub fn remove(&self, digests: &[Digest]) -> Result<()> {
        let freed_pieces = self.piece_files_of(digests);
        for digest in digests {
            let path = self.path(digest);
            files::if_present(fs::remove_file(&path)).doing("remove", &path)?;
            let recipe = self.recipe_path(digest);
            if files::if_present(fs::remove_file(&recipe)).doing("remove", &recipe)?.is_some() {
                // A recipe that came back after a power cut would stand for pieces that are gone.
                files::sync(files::parent(&recipe))?;
            }
        }
        if let Some(home) = self.home() {
            home.remove(digests)?;
        }
        self.remove_unlisted_pieces(&freed_pieces)
    }

    /// Returns the digest and length of every plain file in the folder.
    fn list_folder(&self) -> Result<Vec<(Digest, u64)>> {
        list_named_files(&self.folder)
    }

    /// Returns false only if the store surely has no object of this length. The search gives up once it has cost
    /// a tenth of the time that it would take to hash `bytes`.
    fn may_have_length(&self, bytes: u64) -> bool {
        if self.supplier.is_some() {
            return true;
        }
        let most_looks = bytes / HASHED_BYTES_PER_LOOK;
        for (looks, entry) in (0..).zip(walk_named_files(&self.folder)) {
            if looks > most_looks {
                return true;
            }
            let metadata = entry.and_then(|entry| entry.metadata());
            if metadata.is_ok_and(|metadata| metadata.len() == bytes) {
                return true;
            }
        }
        false
    }

    /// Returns the metadata of an object's file. If the folder lacks it, the supplier is asked for it first.
    fn look_up(&self, object: &ObjectRef) -> Result<Option<fs::Metadata>> {
        let path = self.path(&object.digest);
        self.note_use(&path);
        if let Some(supply) = &self.supplier
            && !path.exists()
            && !self.is_packed(object)
        {
            files::create_folder(files::parent(&path))?;
            let mut draft = files::draft_of(&self.folder.join("any"))?;
            if supply(object, draft.as_file_mut())? {
                draft.persist(&path).doing("write", &path)?;
            }
            self.trim()?;
        }
        files::if_present(fs::metadata(&path)).doing("read", &path)
    }
}

/// Walks over the files that are named by their digests, which lie one level below `folder`.
fn walk_named_files(folder: &Path) -> WalkDir {
    WalkDir::new(folder).min_depth(2).max_depth(2)
}

/// Returns the digest and length of each of those files. Files with other names are passed over.
fn list_named_files(folder: &Path) -> Result<Vec<(Digest, u64)>> {
    let mut listed = Vec::new();
    visit_named_files(folder, |digest, bytes| {
        listed.push((digest, bytes));
        Ok(())
    })?;
    Ok(listed)
}

/// Shows `visit` what [`list_named_files`] returns, one file at a time.
fn visit_named_files(folder: &Path, mut visit: impl FnMut(Digest, u64) -> Result<()>) -> Result<()> {
    // A folder that cannot be looked at must not pass for an empty one, or `gc` would remove what its files need.
    if files::if_present(folder.symlink_metadata()).doing("read", folder)?.is_none() {
        return Ok(());
    }
    for entry in walk_named_files(folder).sort_by_file_name() {
        let entry = entry.doing("read", folder)?;
        let name = entry.path().strip_prefix(folder).expect("it lies below");
        // `pack` may remove a plain file at any moment.
        if let Some(digest) = digest_named(&name.to_string_lossy())
            && let Some(metadata) =
                files::if_present(entry.path().symlink_metadata()).doing("read", entry.path())?
        {
            visit(digest, metadata.len())?;
        }
    }
    Ok(())
}

/// Returns the path of an object below the folder `objects`.
pub fn name(digest: &Digest) -> String {
    let hex = digest.to_string();
    format!("{}/{}", &hex[..2], &hex[2..])
}

/// Returns the path of an object from the top of an export or a bucket.
pub fn path_from_top(digest: &Digest) -> String {
    format!("objects/{}", name(digest))
}

/// Undoes [`name`]. Returns `None` for a path that is no object's.
fn digest_named(name: &str) -> Option<Digest> {
    name.replace('/', "").parse().ok()
}

/// Returns the object that holds the content of a manifest's entry, if that entry is a file.
fn file_object(node: &Node) -> Option<ObjectRef> {
    let Node::File { digest, size, .. } = *node else { return None };
    Some(ObjectRef { r#type: ObjectType::File, digest, size })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_gives_back_its_digest_and_a_stray_file_gives_none() {
        let digest = Digest::of("content");
        assert_eq!(digest_named(&name(&digest)), Some(digest));
        assert_eq!(digest_named("ab/notes.txt"), None);
    }

    #[test]
    fn a_backing_store_that_does_not_answer_is_not_taken_to_lack_an_object() {
        let folder = tempfile::tempdir().unwrap();
        let unreachable = |_: &ObjectRef| Err(io::Error::other("no route")).doing("ask", "the server");
        let cache = Objects::of(folder.path()).backed_by(Arc::new(unreachable));
        let object = ObjectRef::of(ObjectType::File, b"content");
        assert!(cache.try_has(&object).is_err());
        assert!(!cache.has(&object));
    }

    #[test]
    fn a_store_on_top_of_another_copies_an_object_only_when_it_is_read() {
        let folder = tempfile::tempdir().unwrap();
        let lower = Objects::of(&folder.path().join("lower"));
        lower.store_all([&b"content"[..]]).unwrap();
        let upper = Objects::of(&folder.path().join("upper")).on_top_of(lower);
        let object = ObjectRef::of(ObjectType::File, b"content");

        assert!(upper.has(&object));
        assert!(!upper.path(&object.digest).exists());
        assert_eq!(upper.read(&object).unwrap(), b"content");
        assert!(upper.list().unwrap().iter().map(Result::unwrap).eq([(object.digest, 7)]));
        assert!(!upper.has(&ObjectRef::of(ObjectType::File, b"other")));
    }
}

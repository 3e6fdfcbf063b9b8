//! The object store: files and folder manifests, by SHA-256.
//!
//! Invariant: a name in the store never holds other bytes than it says. Objects are checked on
//! their way in and out, and are copies or reflinks, never hardlinks that an edit could reach.

mod batch;
mod cache;
mod dockerignore;
mod holds;
mod patterns;
mod prefix;
mod scan;
mod secrets;
mod selection;
mod unpack;

use std::{
    collections::BTreeMap,
    fs::{self, File},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use ledger_schema::{
    Artifact, Digest, ObjectRef, ObjectType,
    manifest::{self, Manifest, ManifestError, Node},
};
use rayon::prelude::*;

pub use batch::Batch;
pub use cache::Home;
pub use dockerignore::DockerIgnore;
pub use holds::is_abandoned;
pub use patterns::Pattern;
pub use prefix::DigestPrefix;
pub use scan::{Scan, Scanner};
pub use secrets::{SERVER_TOKEN, Secrets};
pub use selection::{Selection, Stamps};
pub use unpack::copy_scanned;

use crate::base::{
    error::{Doing as _, Error, Result},
    hashing::{copy_checked, hash_file},
    os::files,
};

const MEND: &str = "`stagelog repair --objects` takes it from the project if it is still there; or use a backup, or an export that has it";

/// Says when and why an object was dropped, if it was.
pub type Obituaries = Arc<dyn Fn(&Digest) -> Option<String> + Send + Sync>;

/// Writes what another store has under an object's name to a new file, unchecked. False if it has nothing.
pub type Supplier = Arc<dyn Fn(&ObjectRef, &mut File) -> Result<bool> + Send + Sync>;

/// Says whether another store has an object, without fetching it.
pub type Backing = Arc<dyn Fn(&ObjectRef) -> bool + Send + Sync>;

#[derive(Clone)]
pub struct Objects {
    folder: PathBuf,
    /// On the same file system, so that a finished object can be renamed into place.
    scratch: PathBuf,
    den: Arc<Mutex<Option<holds::Den>>>,
    obituaries: Obituaries,
    /// Asked for each object that is not here yet.
    supplier: Option<Supplier>,
    backing: Option<Backing>,
    home: Option<Arc<Home>>,
    /// False where nothing is ever collected.
    takes_locks: bool,
}

impl Objects {
    /// The store in a ledger's folder.
    pub fn of(ledger: &Path) -> Self {
        let (folder, scratch) = (ledger.join("objects"), ledger.join("tmp"));
        Self {
            folder,
            scratch,
            den: Arc::default(),
            obituaries: Arc::new(|_| None),
            supplier: None,
            backing: None,
            home: None,
            takes_locks: true,
        }
    }

    /// A store that `gc` never sees, and that so works on a file system with no locks.
    pub fn lockless(folder: &Path) -> Self {
        Self { takes_locks: false, ..Self::of(folder) }
    }

    /// Takes what it lacks from `other`.
    pub fn on_top_of(self, other: Self) -> Self {
        let keeper = other.clone();
        let supply = move |object: &ObjectRef, file: &mut File| {
            let copy =
                || std::io::copy(&mut other.open(object)?, file).doing("copy", other.path(&object.digest));
            other.is_present(object)?.then(copy).transpose().map(|copied| copied.is_some())
        };
        self.supplied_by(Arc::new(supply)).backed_by(Arc::new(move |object| keeper.has(object)))
    }

    pub fn with_obituaries(self, obituaries: Obituaries) -> Self {
        Self { obituaries, ..self }
    }

    pub fn supplied_by(self, supplier: Supplier) -> Self {
        Self { supplier: Some(supplier), ..self }
    }

    pub fn backed_by(self, backing: Backing) -> Self {
        Self { backing: Some(backing), ..self }
    }

    /// A place for temporary files with no name, and for work that a later run may take up.
    pub fn scratch(&self) -> &Path {
        &self.scratch
    }

    pub fn path(&self, digest: &Digest) -> PathBuf {
        self.folder.join(name(digest))
    }

    pub fn has(&self, object: &ObjectRef) -> bool {
        if let Some(has) = self.backing.as_ref().filter(|_| !self.path(&object.digest).exists()) {
            return has(object);
        }
        self.look_up(object).is_ok_and(|found| found.is_some_and(|found| found.len() == object.size))
    }

    /// Like [`Self::has`], and for a folder, also all its files.
    pub fn has_whole(&self, object: &ObjectRef) -> bool {
        self.parts(object).is_ok_and(|parts| parts.iter().all(|part| self.has(part)))
    }

    /// Whether the store has an object, or had it until `gc` ran.
    pub fn has_had(&self, object: &ObjectRef) -> bool {
        self.has(object) || (self.obituaries)(&object.digest).is_some()
    }

    /// The object, and for a folder, each of its files.
    pub fn parts(&self, object: &ObjectRef) -> Result<Vec<ObjectRef>> {
        let manifest = (object.r#type == ObjectType::Tree).then(|| self.manifest(object)).transpose()?;
        let files = manifest.iter().flat_map(Manifest::values).filter_map(file).map(|(file, _)| file);
        Ok(files.chain([*object]).collect())
    }

    /// The digest and length of all that is stored.
    pub fn list(&self) -> Result<Vec<(Digest, u64)>> {
        let afar = self.home().map(Home::list).transpose()?.unwrap_or_default();
        Ok(Vec::from_iter(afar.into_iter().chain(self.list_folder()?).collect::<BTreeMap<_, _>>()))
    }

    /// Drops objects for good.
    pub fn remove(&self, digests: &[Digest]) -> Result<()> {
        for path in digests.iter().map(|digest| self.path(digest)) {
            files::if_present(fs::remove_file(&path)).doing("remove", &path)?;
        }
        self.home().map_or(Ok(()), |home| home.remove(digests))
    }

    fn list_folder(&self) -> Result<Vec<(Digest, u64)>> {
        let mut objects = Vec::new();
        for entry in walkdir::WalkDir::new(&self.folder).min_depth(2).max_depth(2).sort_by_file_name() {
            let entry = entry.doing("read", &self.folder)?;
            let name = entry.path().strip_prefix(&self.folder).expect("it lies below").to_string_lossy();
            if let Ok(digest) = name.replace('/', "").parse() {
                objects.push((digest, entry.metadata().doing("read", entry.path())?.len()));
            }
        }
        Ok(objects)
    }

    /// It gives up on a store with so many objects that to list them would cost a tenth of hashing `bytes`.
    fn may_have_length(&self, bytes: u64) -> bool {
        let entries = walkdir::WalkDir::new(&self.folder).min_depth(2).max_depth(2).into_iter();
        let may_be_it = |(seen, entry): (u64, walkdir::Result<walkdir::DirEntry>)| {
            seen > bytes >> 15
                || entry.and_then(|entry| entry.metadata()).is_ok_and(|found| found.len() == bytes)
        };
        self.supplier.is_some() || (0..).zip(entries).any(may_be_it)
    }

    fn look_up(&self, object: &ObjectRef) -> Result<Option<fs::Metadata>> {
        let path = self.path(&object.digest);
        let look = || files::if_present(fs::metadata(&path)).doing("read", &path);
        self.note_use(&path);
        let Some(supply) = self.supplier.as_ref().filter(|_| !path.exists()) else { return look() };
        files::create_folder(files::parent(&path))?;
        let mut copy = files::draft_of(&self.folder.join("any"))?;
        supply(object, copy.as_file_mut())?.then(|| copy.persist(&path).doing("write", &path)).transpose()?;
        self.trim().and_then(|()| look())
    }

    /// Gives `read` the file of an object. It must check the digest, and gives `None` if that is wrong.
    fn with_file<T>(&self, object: &ObjectRef, read: impl Fn(&Path) -> Result<Option<T>>) -> Result<T> {
        let path = self.path(&object.digest);
        let attempt = || match self.look_up(object)? {
            Some(found) if found.is_file() && found.len() == object.size => read(&path),
            Some(_) => Ok(None),
            None => Err(self.absence(&object.digest)),
        };
        let is_only_a_copy = || self.backing.as_ref().is_some_and(|has| has(object));
        match attempt()? {
            None if is_only_a_copy() && fs::remove_file(&path).is_ok() => attempt()?,
            read => read,
        }
        .ok_or_else(|| damaged(object))
    }

    fn absence(&self, digest: &Digest) -> Error {
        match (self.obituaries)(digest) {
            Some(why) => Error::unavailable(format!("object {digest} {why}")).old_hint("run the stage again"),
            None => Error::unavailable(format!("object {digest} is not in the store")).old_hint(MEND),
        }
    }

    /// Opens a file's object, once it is rehashed.
    pub fn open(&self, object: &ObjectRef) -> Result<File> {
        self.with_file(object, |path| {
            (hash_file(path)?.digest == object.digest)
                .then(|| File::open(path).doing("read", path))
                .transpose()
        })
    }

    /// Rehashes an object where it lives, and not in a cache.
    pub fn audit(&self, object: &ObjectRef) -> Result<()> {
        match self.home() {
            Some(home) if home.fetch(object, std::io::sink())? => Ok(()),
            Some(_) => Err(self.absence(&object.digest)),
            None => self.open(object).map(drop),
        }
    }

    /// Whether anything stands under the object's name, sound or not.
    pub fn is_present(&self, object: &ObjectRef) -> Result<bool> {
        Ok(self.look_up(object)?.is_some())
    }

    /// Copies one object, and not the files of a folder, to a new file.
    pub fn copy_out(&self, object: &ObjectRef, to: &Path) -> Result<()> {
        let object = ObjectRef { r#type: ObjectType::File, ..*object };
        self.with_file(&object, |path| {
            let is_sound = copy_checked(path, to, &object)?;
            (!is_sound).then(|| files::remove(to));
            Ok(is_sound.then_some(()))
        })
    }

    /// Reads a whole object into memory.
    pub fn read(&self, object: &ObjectRef) -> Result<Vec<u8>> {
        self.with_file(object, |path| {
            let bytes = File::open(path).and_then(|file| files::read_up_to(file, files::LONGEST_DATA_BYTES));
            Ok(Some(bytes.doing("read", path)?).filter(|bytes| Digest::of(bytes) == object.digest))
        })
    }

    pub fn manifest(&self, object: &ObjectRef) -> Result<Manifest> {
        manifest::decode(&self.read(object)?).map_err(|error| match error {
            ManifestError::Newer(_) => Error::unavailable(error).old_hint("upgrade stagelog"),
            _ => Error::damaged(error).at(format_args!("object {}", object.digest)),
        })
    }

    /// Rehashes an object, and every file of a folder.
    pub fn check(&self, object: &ObjectRef) -> Result<()> {
        self.parts(object)?.par_iter().try_for_each(|part| self.open(part).map(drop))
    }

    /// What a recorded artifact holds.
    pub fn describe(&self, artifact: &Artifact) -> Result<Scan> {
        let manifest =
            (artifact.r#type == ObjectType::Tree).then(|| self.manifest(&artifact.object())).transpose()?;
        Ok(Scan { artifact: artifact.clone(), manifest, stamps: None })
    }

    /// Makes a recorded file or folder at `to`, where nothing is yet.
    pub fn check_out(&self, artifact: &Artifact, to: &Path) -> Result<()> {
        unpack::unpack(&self.describe(artifact)?, to, |object, _, to| self.copy_out(object, to))
    }
}

/// Where an object lies below the folder `objects`.
pub fn name(digest: &Digest) -> String {
    let hex = digest.to_string();
    format!("{}/{}", &hex[..2], &hex[2..])
}

/// A manifest's name as a path of this system.

fn file(node: &Node) -> Option<(ObjectRef, bool)> {
    let Node::File { digest, size, executable } = *node else { return None };
    Some((ObjectRef { r#type: ObjectType::File, digest, size }, executable))
}

fn damaged(object: &ObjectRef) -> Error {
    Error::damaged(format!("object {} does not match its digest", object.digest)).old_hint(MEND)
}

//! Adding objects. Many are written first and then synced together.

use std::{
    collections::{BTreeSet, HashMap},
    fs::{self, File, Metadata, Permissions},
    io::Read,
    os::unix::fs::PermissionsExt as _,
    path::{Path, PathBuf},
    sync::Mutex,
};

use ledger_schema::{Digest, ObjectRef, ObjectType};
use tempfile::TempDir;

use super::{ObjectError, Objects, holds::StoreLock};
use crate::base::{
    error::{Doing as _, Result},
    hashing,
    os::{self, files, files::Stamp},
};

/// Past this many files, one sync of the whole file system is quicker than one of each.
const SYNC_EACH_UP_TO: usize = 32;
/// A file of this length is hashed and copied by several cores at once.
const LARGE_BYTES: u64 = 32 << 20;
/// Objects up to this length go to a bucket many at a time, which is quicker than to ask whether it has each.
const UPLOADED_UNASKED_BYTES: u64 = 1 << 20;

/// Objects on their way into the store. Unless the batch is committed, they leave no trace.
pub struct Batch<'a> {
    objects: &'a Objects,
    stored_copies: StoredCopies,
    state: Mutex<BatchState>,
}

/// What a batch makes of an object that the store seems to have.
#[derive(Clone, Copy)]
enum StoredCopies {
    Believed,
    Hashed,
    Replaced,
}

#[derive(Default)]
struct BatchState {
    /// The lock is held from the first object on, so that `gc` drops none that the store was found to have.
    lock: Option<StoreLock>,
    /// The folder in which new objects wait for the commit, under numbers for names.
    staging: Option<TempDir>,
    names_given: u64,
    /// The file in `staging` of each object, or `None` if the store has that object already.
    staged: HashMap<Digest, Option<PathBuf>>,
}

impl Objects {
    pub fn batch(&self) -> Batch<'_> {
        Batch { objects: self, stored_copies: StoredCopies::Believed, state: Mutex::default() }
    }

    /// Starts a batch that hashes the store's copy of an object, and replaces it if it is damaged.
    pub fn checking_batch(&self) -> Batch<'_> {
        Batch { stored_copies: StoredCopies::Hashed, ..self.batch() }
    }

    /// Starts a batch that replaces damaged objects.
    pub fn mending_batch(&self) -> Batch<'_> {
        Batch { stored_copies: StoredCopies::Replaced, ..self.batch() }
    }

    /// Stores these files durably, in one batch.
    pub fn store_all<'b>(&self, files: impl IntoIterator<Item = &'b [u8]>) -> Result<()> {
        let batch = self.batch();
        for bytes in files {
            batch.put_bytes(ObjectType::File, bytes)?;
        }
        batch.commit()
    }
}

impl Batch<'_> {
    /// Adds a file that was hashed a moment ago. Fails if it has changed since.
    pub fn put_file(&self, path: &Path, object: &ObjectRef) -> Result<()> {
        self.put(object, |staged| {
            let is_unchanged = if object.size >= LARGE_BYTES {
                hashing::copy_large(path, staged)? == *object
            } else {
                hashing::copy_checked(path, staged, object)?
            };
            if !is_unchanged {
                return Err(ObjectError::ChangedWhileStored { path: path.to_owned() }.into());
            }
            Ok(())
        })
    }

    /// Hashes and adds a large file in one pass, if the store surely lacks it. Otherwise this returns `None`, and
    /// the caller hashes the file first, since its digest may spare the copy.
    pub fn put_if_new(&self, path: &Path, metadata: &Metadata) -> Result<Option<ObjectRef>> {
        if metadata.len() < LARGE_BYTES || self.objects.may_have_length(metadata.len()) {
            return Ok(None);
        }
        let written = self.new_staging_path()?;
        let object = hashing::copy_large(path, &written)?;
        // There is no earlier digest to hold the copy against, so the file's times must show that it is whole.
        let after = Stamp::of(&fs::metadata(path).doing("read", path)?);
        if after.was_written_since(&Stamp::of(metadata)) {
            return Err(ObjectError::ChangedWhileStored { path: path.to_owned() }.into());
        }
        self.put_written(&object, &written)?;
        Ok(Some(object))
    }

    /// Adds an object of another store.
    pub fn put_from(&self, other: &Objects, object: &ObjectRef) -> Result<()> {
        self.put(object, |staged| other.copy_out(object, staged))
    }

    pub fn put_bytes(&self, r#type: ObjectType, bytes: &[u8]) -> Result<ObjectRef> {
        let object = ObjectRef::of(r#type, bytes);
        self.put(&object, |staged| fs::write(staged, bytes).doing("write", staged))?;
        Ok(object)
    }

    /// Adds whatever `reader` gives.
    pub fn put_stream(&self, reader: impl Read) -> Result<ObjectRef> {
        let written = self.new_staging_path()?;
        let file = File::create_new(&written).doing("write", &written)?;
        let object = hashing::pump(reader, file).doing("write", &written)?;
        self.put_written(&object, &written)?;
        Ok(object)
    }

    /// Puts the objects into the store. When this returns, they survive a power cut, and `gc` spares them for as
    /// long as this process lives.
    pub fn commit(self) -> Result<()> {
        // The state owns the lock and the staging folder, which both last until this function ends.
        let state = self.state.into_inner().unwrap();
        if state.lock.is_none() {
            // No object was added.
            return Ok(());
        }
        self.objects.hold(state.staged.keys())?;
        if let Some(home) = self.objects.home() {
            let new = state.staged.iter().filter_map(|(digest, path)| Some((digest, path.as_deref()?)));
            home.upload(new)?;
        }

        // Content is synced before names, since a name must never come to stand for bytes that were lost.
        sync_all(state.staged.values().flatten().collect())?;
        let mut folders = BTreeSet::new();
        for (digest, staged) in &state.staged {
            let path = self.objects.path(digest);
            let folder = files::parent(&path);
            // The folder of an object that the store had is synced too: another process may have put the object
            // there, and not yet synced its name.
            if folders.insert(folder.to_owned()) {
                files::create_folder(folder)?;
            }
            if let Some(staged) = staged {
                fs::rename(staged, &path).doing("write", &path)?;
            }
        }
        sync_all(folders.iter().chain([&self.objects.folder]).collect())?;
        self.objects.trim()
    }

    /// Adds an object that had to be written to the staging folder before its digest was known.
    fn put_written(&self, object: &ObjectRef, written: &Path) -> Result<()> {
        self.put(object, |staged| fs::rename(written, staged).doing("write", staged))
    }

    /// Adds an object. `write` is called to make its file only if neither the batch nor the store has it.
    fn put(&self, object: &ObjectRef, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        if self.lock_store_and_find(object)? {
            return Ok(());
        }
        let mut staged = None;
        if !self.is_stored(object) {
            let path = self.new_staging_path()?;
            write(&path)?;
            let read_only = Permissions::from_mode(0o444 & !os::umask());
            fs::set_permissions(&path, read_only).doing("protect", &path)?;
            staged = Some(path);
        }
        // Another thread may have added the same object meanwhile. Either copy will do.
        self.state.lock().unwrap().staged.entry(object.digest).or_insert(staged);
        Ok(())
    }

    /// Takes the store's lock unless the batch has it, and says whether the object is in the batch already.
    fn lock_store_and_find(&self, object: &ObjectRef) -> Result<bool> {
        let mut state = self.state.lock().unwrap();
        if state.lock.is_none() {
            state.lock = Some(self.objects.share()?);
        }
        Ok(state.staged.contains_key(&object.digest))
    }

    /// Says whether the store's own copy of an object can be relied on, so that none need be written.
    fn is_stored(&self, object: &ObjectRef) -> bool {
        // A spool keeps its own copy, since `gc` may drop the ledger's before the push.
        let is_spool = !self.objects.takes_locks;
        let is_quicker_to_upload = self.objects.home().is_some() && object.size <= UPLOADED_UNASKED_BYTES;
        let must_be_in_folder = is_spool || is_quicker_to_upload;
        if must_be_in_folder && !self.objects.path(&object.digest).exists() {
            return false;
        }
        match self.stored_copies {
            StoredCopies::Believed => self.objects.has(object),
            StoredCopies::Hashed => self.objects.has(object) && self.objects.is_sound_if_here(object),
            StoredCopies::Replaced => false,
        }
    }

    fn new_staging_path(&self) -> Result<PathBuf> {
        let mut state = self.state.lock().unwrap();
        if state.staging.is_none() {
            state.staging = Some(self.objects.temporary()?);
        }
        state.names_given += 1;
        let staging = state.staging.as_ref().expect("it was made");
        Ok(staging.path().join(state.names_given.to_string()))
    }
}

/// Syncs files or folders that all lie on one file system.
pub(super) fn sync_all(paths: Vec<&PathBuf>) -> Result<()> {
    if paths.len() > SYNC_EACH_UP_TO {
        let any = File::open(paths[0]).doing("sync", paths[0])?;
        return files::sync_file_system(&any).doing("sync", paths[0]);
    }
    for path in paths {
        files::sync(path)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_object_is_in_the_store_only_after_the_commit() {
        let folder = tempfile::tempdir().unwrap();
        let objects = Objects::of(folder.path());
        let batch = objects.batch();
        let object = batch.put_stream(&b"content"[..]).unwrap();
        assert!(!objects.has(&object));
        batch.commit().unwrap();
        assert_eq!(objects.read(&object).unwrap(), b"content");
    }

    #[test]
    fn a_file_that_changed_after_it_was_hashed_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("file");
        fs::write(&file, "CONTENT").unwrap();
        let objects = Objects::of(folder.path());
        let error =
            objects.batch().put_file(&file, &ObjectRef::of(ObjectType::File, b"content")).unwrap_err();
        assert!(matches!(error.fact(), Some(ObjectError::ChangedWhileStored { .. })));
    }
}

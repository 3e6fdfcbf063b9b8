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

use super::{Objects, holds::StoreLock};
use crate::base::{
    error::{Doing as _, Error, Result},
    hashing,
    os::{files, files::Stamp},
};

/// Past this many files, one sync of the whole file system is quicker than one of each.
const SYNC_EACH_UP_TO: usize = 32;
const LARGE_BYTES: u64 = 32 << 20;

/// Objects on their way into the store. Unless committed, they leave no trace.
pub struct Batch<'a> {
    objects: &'a Objects,
    /// It writes even what the store seems to have.
    mends: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// From the first object on, so that `gc` takes none that the store was found to have.
    lock: Option<StoreLock>,
    staging: Option<TempDir>,
    names_given: u64,
    /// `None` for an object that the store has already.
    staged: HashMap<Digest, Option<PathBuf>>,
}

impl Objects {
    pub fn batch(&self) -> Batch<'_> {
        Batch { objects: self, mends: false, state: Mutex::default() }
    }

    /// A batch for objects that are damaged.
    pub fn mending_batch(&self) -> Batch<'_> {
        Batch { mends: true, ..self.batch() }
    }

    /// Stores these files durably, in one batch.
    pub fn store_all<'b>(&self, files: impl IntoIterator<Item = &'b [u8]>) -> Result<()> {
        let batch = self.batch();
        files.into_iter().try_for_each(|bytes| batch.put_bytes(ObjectType::File, bytes).map(drop))?;
        batch.commit()
    }
}

impl Batch<'_> {
    /// Adds a file that was hashed a moment ago.
    pub fn put_file(&self, path: &Path, object: &ObjectRef) -> Result<()> {
        let copy = |staged: &Path| match object.size {
            LARGE_BYTES.. => Ok(hashing::copy_large(path, staged)? == *object),
            _ => hashing::copy_checked(path, staged, object),
        };
        self.put(object, |staged| copy(staged)?.then_some(()).ok_or_else(|| changed(path)))
    }

    /// Hashes and adds a large file in one pass, if the store surely lacks it. Otherwise its digest may spare the copy.
    pub fn put_if_new(&self, path: &Path, metadata: &Metadata) -> Result<Option<ObjectRef>> {
        if metadata.len() < LARGE_BYTES || self.objects.may_have_length(metadata.len()) {
            return Ok(None);
        }
        let written = self.new_name()?;
        let object = hashing::copy_large(path, &written)?;
        let (before, after) = (Stamp::of(metadata), Stamp::of(&fs::metadata(path).doing("read", path)?));
        if after.was_written_since(&before) {
            return Err(changed(path));
        }
        self.put(&object, |staged| fs::rename(&written, staged).doing("write", staged)).map(|()| Some(object))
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
        let written = self.new_name()?;
        let object = File::create_new(&written)
            .and_then(|file| hashing::pump(reader, file))
            .doing("write", &written)?;
        self.put(&object, |staged| fs::rename(&written, staged).doing("write", staged))?;
        Ok(object)
    }

    fn put(&self, object: &ObjectRef, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let mut staged = None;
        if self.is_new(object)? && !self.is_stored(object) {
            let path = staged.insert(self.new_name()?);
            write(path)?;
            let read_only = Permissions::from_mode(0o444 & !crate::base::os::umask());
            fs::set_permissions(&*path, read_only).doing("protect", &*path)?;
        }
        self.state.lock().unwrap().staged.entry(object.digest).or_insert(staged);
        Ok(())
    }

    fn is_stored(&self, object: &ObjectRef) -> bool {
        // A spool keeps its own copy, since `gc` may drop the ledger's before the push. And small ones go to a bucket many at
        // a time, which is quicker than to ask for each.
        let is_worth_asking =
            self.objects.takes_locks && (self.objects.home().is_none() || object.size > 1 << 20);
        !self.mends
            && (is_worth_asking || self.objects.path(&object.digest).exists())
            && self.objects.has(object)
    }

    fn is_new(&self, object: &ObjectRef) -> Result<bool> {
        let state = &mut *self.state.lock().unwrap();
        if state.lock.is_none() {
            state.lock = Some(self.objects.share()?);
        }
        Ok(!state.staged.contains_key(&object.digest))
    }

    fn new_name(&self) -> Result<PathBuf> {
        let state = &mut *self.state.lock().unwrap();
        let staging = match &mut state.staging {
            Some(staging) => staging,
            none => none.insert(self.objects.temporary()?),
        };
        state.names_given += 1;
        Ok(staging.path().join(state.names_given.to_string()))
    }

    /// Puts the objects into the store. When this returns, they survive a power cut, and `gc` while we live.
    pub fn commit(self) -> Result<()> {
        let State { staged, staging: _kept_until_renamed, lock: Some(_lock), .. } =
            self.state.into_inner().unwrap()
        else {
            return Ok(());
        };
        self.objects.hold(staged.keys())?;
        let new = staged.iter().filter_map(|(digest, path)| Some((digest, path.as_deref()?)));
        self.objects.home().map_or(Ok(()), |home| home.upload(new))?;
        // Content before names: a name must never come to stand for bytes that were lost.
        sync_all(staged.values().flatten().collect())?;
        let mut folders = BTreeSet::new();
        for (digest, staged) in &staged {
            let path = self.objects.path(digest);
            // Another process may have put an object there, and not yet synced its name.
            if folders.insert(files::parent(&path).to_owned()) {
                files::create_folder(files::parent(&path))?;
            }
            staged.as_ref().map_or(Ok(()), |staged| fs::rename(staged, &path).doing("write", &path))?;
        }
        sync_all(folders.iter().chain([&self.objects.folder]).collect())?;
        self.objects.trim()
    }
}

fn changed(path: &Path) -> Error {
    Error::failed(format!("{} changed while it was being stored", path.display()))
        .old_hint("wait until nothing writes to it, and try again")
}

fn sync_all(paths: Vec<&PathBuf>) -> Result<()> {
    if paths.len() <= SYNC_EACH_UP_TO {
        return paths.into_iter().try_for_each(|path| files::sync(path));
    }
    File::open(paths[0]).and_then(|file| files::sync_file_system(&file)).doing("sync", paths[0])
}

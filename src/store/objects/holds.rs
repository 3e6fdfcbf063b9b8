//! Keeps `gc` off the objects that running processes have stored, and not yet named in an event.
//!
//! A process lists them in the file `held` of a scratch folder of its own, and has that file locked for as long
//! as it lives. A batch shares a lock on the store from its first object until it has listed them. `gc` takes
//! that lock alone, so it meets each object in a list or in the log.
//!
//! Invariant: the store's lock is taken before the ledger's, and never after.

use std::{
    collections::HashSet,
    fs::{self, File, TryLockError},
    io::{self, Write as _},
    path::{Path, PathBuf},
    time::Duration,
};

use ledger_schema::Digest;
use tempfile::TempDir;
use walkdir::WalkDir;

use super::Objects;
use crate::base::{
    error::{Doing as _, Result},
    os::files,
};

/// The file in which a process lists its objects, as 32 bytes for each digest.
const HELD: &str = "held";
/// A folder that has no `held` file and has lain untouched for this long was left by a killed process, or holds a
/// download that was given up.
pub(super) const ABANDONED_AFTER: Duration = Duration::from_secs(7 * 86_400);

/// This process's own folder in the store's scratch folder.
#[derive(Debug)]
pub(super) struct ProcessFolder {
    held: File,
    folder: TempDir,
}

/// A lock on the store, which lasts until this value is dropped.
pub struct StoreLock {
    _file: File,
}

/// What other processes have in the store's scratch folder.
#[derive(Default)]
pub struct Holds {
    /// Whether any process that has a folder there is alive.
    pub has_holders: bool,
    /// The objects that living processes have listed.
    pub objects: HashSet<Digest>,
    /// The folders that dead processes have left.
    pub litter: Vec<PathBuf>,
}

impl Holds {
    /// Notes what one entry of the scratch folder stands for.
    fn add(&mut self, folder: PathBuf) -> Result<()> {
        let held = folder.join(HELD);
        let Some(file) = files::if_present(File::open(&held)).doing("read", &held)? else {
            if folder.is_dir() && is_abandoned(&folder) {
                self.litter.push(folder);
            }
            return Ok(());
        };
        match file.try_lock_shared() {
            // The kernel has freed the lock, so its process has ended.
            Ok(()) => self.litter.push(folder),
            Err(TryLockError::WouldBlock) => {
                // The process may end, and remove its folder, at any moment.
                let listed = files::if_present(fs::read(&held)).doing("read", &held)?.unwrap_or_default();
                let (digests, _unfinished) = listed.as_chunks::<32>();
                self.has_holders = true;
                self.objects.extend(digests.iter().copied().map(Digest::from));
            }
            Err(TryLockError::Error(error)) => return Err(error).doing("lock", &held),
        }
        Ok(())
    }
}

impl Objects {
    /// Waits for a running `gc` to end, and keeps the next one from starting.
    pub fn share(&self) -> Result<StoreLock> {
        self.lock(File::lock_shared)
    }

    /// Waits until no process is adding objects, keeps all from doing so, and returns what they hold.
    pub fn monopolise(&self) -> Result<(StoreLock, Holds)> {
        let lock = self.lock(File::lock)?;
        let mut holds = Holds::default();
        for entry in fs::read_dir(&self.scratch).doing("read", &self.scratch)? {
            holds.add(entry.doing("read", &self.scratch)?.path())?;
        }
        Ok((lock, holds))
    }

    /// Makes a folder for large temporary files. If this process is killed, `gc` removes it.
    pub fn temporary(&self) -> Result<TempDir> {
        self.in_process_folder(|own| files::temporary_in(own.folder.path()))
    }

    /// Keeps `gc` off these objects for as long as this process lives.
    pub(super) fn hold<'a>(&self, objects: impl Iterator<Item = &'a Digest>) -> Result<()> {
        let listed: Vec<u8> = objects.flat_map(Digest::as_bytes).copied().collect();
        self.in_process_folder(|own| (&own.held).write_all(&listed).doing("write in", own.folder.path()))
    }

    fn lock(&self, take_lock: fn(&File) -> io::Result<()>) -> Result<StoreLock> {
        files::create_folder(&self.scratch)?;
        let path = self.scratch.join("lock");
        let file = File::options().read(true).append(true).create(true).open(&path).doing("open", &path)?;
        if self.takes_locks {
            take_lock(&file).doing("take the lock", &path)?;
        }
        Ok(StoreLock { _file: file })
    }

    fn in_process_folder<T>(&self, work: impl FnOnce(&ProcessFolder) -> Result<T>) -> Result<T> {
        let mut own = self.process_folder.lock().unwrap();
        if own.is_none() {
            *own = Some(self.create_process_folder()?);
        }
        work(own.as_ref().expect("it was made"))
    }

    fn create_process_folder(&self) -> Result<ProcessFolder> {
        // Until its file is locked, the folder would look to `gc` like a dead process's.
        let _no_gc = self.share()?;
        let folder = files::temporary_in(&self.scratch)?;
        let path = folder.path().join(HELD);
        let held = File::create_new(&path).doing("write", &path)?;
        if self.takes_locks {
            held.lock().doing("lock", &path)?;
        }
        Ok(ProcessFolder { held, folder })
    }
}

/// Says whether nothing at or below `path` was written for a long time. What cannot be read counts as recent.
pub fn is_abandoned(path: &Path) -> bool {
    WalkDir::new(path).into_iter().all(|entry| age(entry).is_some_and(|age| age > ABANDONED_AFTER))
}

fn age(entry: walkdir::Result<walkdir::DirEntry>) -> Option<Duration> {
    let metadata = entry.ok()?.metadata().ok()?;
    metadata.modified().ok()?.elapsed().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gc_sees_the_objects_of_a_living_process_and_the_folder_of_a_dead_one() {
        let folder = tempfile::tempdir().unwrap();
        let living = Objects::of(folder.path());
        living.store_all([&b"content"[..]]).unwrap();
        let dead = living.scratch().join("dead");
        fs::create_dir(&dead).unwrap();
        fs::write(dead.join(HELD), Digest::of("other").as_bytes()).unwrap();
        fs::create_dir(living.scratch().join("recent download")).unwrap();

        let (_lock, holds) = Objects::of(folder.path()).monopolise().unwrap();
        assert!(holds.has_holders);
        assert_eq!(holds.objects, HashSet::from([Digest::of("content")]));
        assert_eq!(holds.litter, [dead]);
    }
}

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
    io::Write as _,
    path::PathBuf,
    time::Duration,
};

use ledger_schema::Digest;
use tempfile::TempDir;

use super::Objects;
use crate::base::{
    error::{Doing as _, Result},
    os::files,
};

const HELD: &str = "held";
/// What has no `held` file and has lain this long is a killed process's, or a download that was given up.
const ABANDONED_AFTER: Duration = Duration::from_secs(7 * 86_400);

/// This process's scratch folder.
#[derive(Debug)]
pub(super) struct Den {
    held: File,
    folder: TempDir,
}

/// A lock on the store, until it is dropped.
pub struct StoreLock {
    _file: File,
}

/// What other processes have in the store's scratch folder.
#[derive(Default)]
pub struct Holds {
    pub has_holders: bool,
    pub objects: HashSet<Digest>,
    /// What dead ones left.
    pub litter: Vec<PathBuf>,
}

impl Objects {
    /// Waits for a `gc` to end, and keeps the next from starting.
    pub fn share(&self) -> Result<StoreLock> {
        self.lock(File::lock_shared)
    }

    /// Waits until no process is adding objects, and keeps all from it.
    pub fn monopolise(&self) -> Result<(StoreLock, Holds)> {
        let (lock, mut holds) = (self.lock(File::lock)?, Holds::default());
        for entry in fs::read_dir(&self.scratch).doing("read", &self.scratch)? {
            let folder = entry.doing("read", &self.scratch)?.path();
            let held = folder.join(HELD);
            match files::if_present(File::open(&held))
                .doing("read", &held)?
                .map(|file| file.try_lock_shared())
            {
                Some(Err(TryLockError::WouldBlock)) => {
                    let listed = files::if_present(fs::read(&held)).doing("read", &held)?.unwrap_or_default();
                    holds.has_holders = true;
                    holds.objects.extend(listed.as_chunks().0.iter().map(|&digest| Digest::from(digest)));
                }
                Some(Err(TryLockError::Error(error))) => return Err(error).doing("lock", &held),
                Some(Ok(())) => holds.litter.push(folder),
                None => holds.litter.extend((folder.is_dir() && is_abandoned(&folder)).then_some(folder)),
            }
        }
        Ok((lock, holds))
    }

    fn lock(&self, take: fn(&File) -> std::io::Result<()>) -> Result<StoreLock> {
        files::create_folder(&self.scratch)?;
        let path = self.scratch.join("lock");
        let file = File::options().read(true).append(true).create(true).open(&path).doing("open", &path)?;
        self.takes_locks.then(|| take(&file)).transpose().doing("take the lock", &path)?;
        Ok(StoreLock { _file: file })
    }

    /// A folder for large temporary files. If this process is killed, `gc` removes it.
    pub fn temporary(&self) -> Result<TempDir> {
        self.in_den(|den| files::temporary_in(den.folder.path()))
    }

    pub(super) fn hold<'a>(&self, objects: impl Iterator<Item = &'a Digest>) -> Result<()> {
        let listed: Vec<u8> = objects.flat_map(Digest::as_bytes).copied().collect();
        self.in_den(|den| (&den.held).write_all(&listed).doing("write in", den.folder.path()))
    }

    fn in_den<T>(&self, work: impl FnOnce(&Den) -> Result<T>) -> Result<T> {
        let mut den = self.den.lock().unwrap();
        if den.is_none() {
            // Until its file is locked, the folder would look like a dead process's.
            let (_lock, folder) = (self.share()?, files::temporary_in(&self.scratch)?);
            let path = folder.path().join(HELD);
            let held = File::create_new(&path).doing("write", &path)?;
            self.takes_locks.then(|| held.lock()).transpose().doing("lock", &path)?;
            *den = Some(Den { held, folder });
        }
        work(den.as_ref().expect("it was made"))
    }
}

/// Whether nothing at `path` was written for a long time.
pub fn is_abandoned(path: &std::path::Path) -> bool {
    let age = |entry: walkdir::DirEntry| entry.metadata().ok()?.modified().ok()?.elapsed().ok();
    walkdir::WalkDir::new(path).into_iter().all(|entry| entry.ok().and_then(age) > Some(ABANDONED_AFTER))
}

//! Keeps `pack` from removing a plain file that another process has checked, and will open by its path.
//!
//! Such readers share a lock on the folder of objects, which even those who cannot write there can take. `pack` takes
//! it alone for each removal.

use std::{
    fs::{self, File, TryLockError},
    path::Path,
    time::Duration,
};

use crate::{
    base::{
        error::{Doing as _, Result},
        notice,
        os::signals,
    },
    store::objects::Objects,
};

const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// A wait for readers is announced after this many attempts.
const SILENT_ATTEMPTS: u64 = 20;

impl Objects {
    /// Keeps all plain files where they are, for as long as this value or a clone of it lives.
    pub(in crate::store::objects) fn keep_plain_files(&self) {
        self.plain_files_lock.get_or_init(|| {
            // Where there is no such folder, or it cannot be locked, `pack` removes nothing either.
            let folder = File::open(&self.folder).ok()?;
            folder.lock_shared().ok()?;
            Some(folder)
        });
    }

    /// Waits until no reader needs the plain files, and removes one. It polls, so that a signal can end the wait.
    pub(super) fn remove_plain_file(&self, path: &Path) -> Result<()> {
        let folder = File::open(&self.folder).doing("open", &self.folder)?;
        let mut attempts = 0;
        loop {
            match folder.try_lock() {
                Ok(()) => return fs::remove_file(path).doing("remove", path),
                Err(TryLockError::Error(error)) => return Err(error).doing("lock", &self.folder),
                Err(TryLockError::WouldBlock) => {}
            }
            signals::check()?;
            if attempts == SILENT_ATTEMPTS {
                notice::note("waiting for a diff, a replay or an export that reads the plain files");
            }
            attempts += 1;
            std::thread::sleep(RETRY_PAUSE);
        }
    }
}

//! A sled folder, which is opened only once it is needed, and is abandoned at its first failure.

use std::{
    cell::{Cell, OnceCell},
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use ledger_schema::{Digest, Hasher};
use walkdir::WalkDir;

use super::{error::SledError, guard, write_back::CachedValue};
use crate::base::error::{Doing as _, Error, Result};

/// How many entries a sled leaf has. A leaf is read and written whole.
const FANOUT: usize = 128;
/// sled keeps what it is given in memory, whatever its cache's size, so it is closed after this much.
const MOST_WRITTEN_BYTES: usize = 96 << 20;
/// How often, and how far apart, sled is opened again while its own lock is taken.
const OPEN_RETRIES: u32 = 400;
const OPEN_RETRY_PAUSE: Duration = Duration::from_millis(5);

pub struct SledDatabase {
    path: PathBuf,
    /// What [`metadata`] must give before the folder is first opened.
    expected_metadata: Option<Digest>,
    db: OnceCell<sled::Db<FANOUT>>,
    was_opened: Cell<bool>,
    /// How much sled has been given since it was last closed.
    written_bytes: usize,
    has_failed: Cell<bool>,
}

/// Hashes sled's metadata files, or returns `None` if one cannot be read. A disk can change bytes and leave a
/// file's times as they were. sled checks its other files itself, but can hang on these.
pub fn metadata(folder: &Path) -> Option<Digest> {
    let mut hasher = Hasher::default();
    for entry in WalkDir::new(folder.join("metadata")).sort_by_file_name().into_iter().flatten() {
        if !entry.path().is_dir() {
            hasher.update(&fs::read(entry.path()).ok()?);
        }
    }
    Some(hasher.finish())
}

impl SledDatabase {
    /// sled may panic or hang on a folder that it did not itself close, so `path` must be new, sealed or expendable.
    pub fn at(path: &Path, expected_metadata: Option<Digest>) -> Self {
        Self {
            path: path.to_owned(),
            expected_metadata,
            db: OnceCell::new(),
            was_opened: Cell::new(false),
            written_bytes: 0,
            has_failed: Cell::new(false),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        self.guarded("read", |db| Ok(db.get(key)?.map(|value| value.to_vec())))
    }

    /// Shows `visit` each key that starts with `prefix`, and its value, in order, until it returns false.
    pub fn scan(&self, prefix: &[u8], mut visit: impl FnMut(&[u8], &[u8]) -> bool) -> Result<()> {
        self.guarded("read", |db| {
            for pair in db.scan_prefix(prefix) {
                let (key, value) = pair?;
                if !visit(&key, &value) {
                    break;
                }
            }
            Ok(())
        })
    }

    /// Has sled put these writes on disk. A crash may leave any part of them, and then leaves the seal broken.
    pub fn save(&mut self, writes: Vec<(Vec<u8>, CachedValue)>) -> Result<()> {
        if self.written_bytes > MOST_WRITTEN_BYTES {
            self.close()?;
        }
        for (key, value) in &writes {
            self.written_bytes += key.len() + value.length();
        }
        self.guarded("write", |db| {
            for (key, value) in writes {
                match value {
                    CachedValue::SetFirst(_) if db.contains_key(&key)? => {}
                    CachedValue::Saved(bytes) | CachedValue::Set(bytes) | CachedValue::SetFirst(bytes) => {
                        db.insert(key, bytes)?;
                    }
                    CachedValue::Removed => {
                        db.remove(key)?;
                    }
                }
            }
            db.flush()?;
            Ok(())
        })
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed.get()
    }

    /// Abandons this database, because it lacks something that it must have. Returns `loss` as an error.
    pub fn abandon(&self, loss: SledError) -> Error {
        self.has_failed.set(true);
        loss.into()
    }

    /// Closes sled, and returns whether it was ever open, which changes its files. Fails if sled has ever failed.
    pub fn close(&mut self) -> Result<bool> {
        self.written_bytes = 0;
        if let Some(db) = self.db.take() {
            if self.has_failed() {
                // A sled that has failed would hang as it is dropped.
                std::mem::forget(db);
            } else {
                let closed = guard::call_on_own_thread(move || {
                    drop(db);
                    Ok(())
                });
                self.has_failed.set(closed.is_err());
            }
        }
        if self.has_failed() {
            return Err(SledError::NotClosed { folder: self.path.clone() }.into());
        }
        Ok(self.was_opened.get())
    }

    /// Makes a call to sled, and abandons it if that fails in any way.
    fn guarded<T>(&self, verb: &str, call: impl FnOnce(&sled::Db<FANOUT>) -> io::Result<T>) -> Result<T> {
        let result = self.opened().and_then(|db| guard::call(|| call(db)));
        if result.is_err() {
            self.has_failed.set(true);
        }
        result.doing(verb, &self.path).map_err(|source| SledError::CallFailed { source }.into())
    }

    fn opened(&self) -> io::Result<&sled::Db<FANOUT>> {
        if self.has_failed() {
            return Err(guard::failure());
        }
        if let Some(db) = self.db.get() {
            return Ok(db);
        }
        // Once this process has opened sled, the metadata is its own work, and differs from the seal's.
        if !self.was_opened.get()
            && let Some(expected) = self.expected_metadata
            && metadata(&self.path) != Some(expected)
        {
            return Err(io::Error::other("its metadata has changed"));
        }
        let db = open(&self.path)?;
        self.was_opened.set(true);
        Ok(self.db.get_or_init(|| db))
    }
}

fn open(path: &Path) -> io::Result<sled::Db<FANOUT>> {
    let config = sled::Config::new()
        .path(path)
        .flush_every_ms(None)
        .cache_capacity_bytes(32 << 20)
        .zstd_compression_level(1);
    let mut retries = 0;
    loop {
        let config = config.clone();
        match guard::call_on_own_thread(move || config.open()) {
            // A child that is being started holds a copy of sled's lock until it execs.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock && retries < OPEN_RETRIES => {
                retries += 1;
                std::thread::sleep(OPEN_RETRY_PAUSE);
            }
            opened => return opened,
        }
    }
}

impl Drop for SledDatabase {
    fn drop(&mut self) {
        // Whoever needs to know of a failure has called `close` already.
        let _ = self.close();
    }
}

//! A sled folder, which is opened only once it is needed, and is abandoned at its first failure.

use std::{
    cell::{Cell, OnceCell},
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use ledger_schema::{Digest, Hasher};
use walkdir::WalkDir;

use super::{front::Slot, guard};
use crate::base::error::{Doing as _, Error, Result};

/// Entries in a sled leaf, which is read and written whole.
const FANOUT: usize = 128;
/// sled keeps what it is given in memory, whatever its cache's size, so it is closed after this much.
const MOST_WRITTEN_BYTES: usize = 96 << 20;
const AGAIN: &str = "try again: the next command rebuilds the sled log from the journal";

pub struct Database {
    path: PathBuf,
    /// What [`metadata`] must give before the folder is opened.
    expected: Option<Digest>,
    db: OnceCell<sled::Db<FANOUT>>,
    was_open: Cell<bool>,
    written_bytes: usize,
    failed: Cell<bool>,
}

/// A disk can change bytes and leave a file's stamp. sled checks its other files, but can hang on these.
pub fn metadata(folder: &Path) -> Option<Digest> {
    let mut hasher = Hasher::default();
    for entry in WalkDir::new(folder.join("metadata")).sort_by_file_name() {
        if let Some(file) = entry.ok().map(|entry| entry.into_path()).filter(|path| !path.is_dir()) {
            hasher.update(&fs::read(file).ok()?);
        }
    }
    Some(hasher.finish())
}

impl Database {
    /// sled may panic or hang on a folder that it did not itself close, so this is only for new, sealed or
    /// expendable ones.
    pub fn at(path: &Path, expected: Option<Digest>) -> Self {
        let (db, was_open, written_bytes, failed) = Default::default();
        Self { path: path.to_owned(), expected, db, was_open, written_bytes, failed }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        self.guarded("read", |db| Ok(db.get(key)?.map(|value| value.to_vec())))
    }

    /// Shows `visit` each key that starts with `prefix`, in order, until it gives false.
    pub fn scan(&self, prefix: &[u8], mut visit: impl FnMut(&[u8], &[u8]) -> bool) -> Result<()> {
        self.guarded("read", |db| {
            let mut pairs = db.scan_prefix(prefix);
            while pairs.next().transpose()?.is_some_and(|(key, value)| visit(&key, &value)) {}
            Ok(())
        })
    }

    /// Has sled put these on disk. A crash may leave any part of them, and the seal broken.
    pub fn save(&mut self, writes: Vec<(Vec<u8>, Slot)>) -> Result<()> {
        if self.written_bytes > MOST_WRITTEN_BYTES {
            self.close()?;
        }
        self.written_bytes +=
            writes.iter().map(|(key, slot)| key.len() + slot.value().map_or(0, <[u8]>::len)).sum::<usize>();
        self.guarded("write", |db| {
            for (key, slot) in writes {
                match slot {
                    Slot::SetFirst(_) if db.contains_key(&key)? => None,
                    Slot::Saved(value) | Slot::Set(value) | Slot::SetFirst(value) => db.insert(key, value)?,
                    Slot::Removed => db.remove(key)?,
                };
            }
            db.flush().map(drop)
        })
    }

    pub fn has_failed(&self) -> bool {
        self.failed.get()
    }

    /// For what should be there, and is not.
    pub fn lost(&self, what: impl std::fmt::Display) -> Error {
        self.failed.set(true);
        Error::damaged(format!("the sled log has lost {what}")).old_hint(AGAIN)
    }

    /// Says whether it was open, which changes its files. Fails if sled has failed at any time.
    pub fn close(&mut self) -> Result<bool> {
        self.written_bytes = 0;
        match self.db.take() {
            // It would hang as it is dropped.
            Some(db) if self.has_failed() => std::mem::forget(db),
            Some(db) => {
                let close = move || {
                    drop(db);
                    Ok(())
                };
                self.failed.set(guard::apart(close).is_err());
            }
            None => {}
        }
        let failure = || Error::unavailable(format!("cannot write {}", self.path.display())).old_hint(AGAIN);
        if self.has_failed() { Err(failure()) } else { Ok(self.was_open.get()) }
    }

    fn guarded<T>(&self, verb: &str, call: impl FnOnce(&sled::Db<FANOUT>) -> io::Result<T>) -> Result<T> {
        let result = self.opened().and_then(|db| guard::call(|| call(db)));
        self.failed.update(|failed| failed || result.is_err());
        result
            .doing(verb, &self.path)
            .map_err(|error| Error { hint: error.hint.or(Some(AGAIN.into())), ..error })
    }

    fn opened(&self) -> io::Result<&sled::Db<FANOUT>> {
        match self.db.get() {
            _ if self.has_failed() => return Err(guard::failure()),
            Some(db) => return Ok(db),
            None if !self.was_open.get()
                && self.expected.is_some()
                && self.expected != metadata(&self.path) =>
            {
                return Err(io::Error::other("its metadata has changed"));
            }
            None => {}
        }
        let config = sled::Config::new()
            .path(&self.path)
            .flush_every_ms(None)
            .cache_capacity_bytes(32 << 20)
            .zstd_compression_level(1);
        let open = |config: sled::Config| guard::apart(move || config.open());
        let mut opened = open(config.clone());
        // A child that is being started holds a copy of sled's lock until it execs.
        for _ in 0..400 {
            if !opened.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
                break;
            }
            std::thread::sleep(Duration::from_millis(5));
            opened = open(config.clone());
        }
        opened.map(|db| self.db.get_or_init(|| db)).inspect(|_| self.was_open.set(true))
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        let _ = self.close();
    }
}

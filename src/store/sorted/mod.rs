//! An ordered map of bytes that may be larger than memory. It holds what is worked out from a log: a ledger's index,
//! and the state of an audit.
//!
//! New writes wait in memory, and then become a sorted file. Small files are merged into larger ones, so a map has
//! only a few, and a look-up reads a few blocks of each. The file `contents` lists those that count.
//!
//! An embedded database would not do here. This map costs the same to open at any size, notices every damaged byte,
//! is whole after a kill at any point, and can be read with no lock while another process writes it.
//!
//! Invariant: a sorted file is never changed, and is removed only once `contents` no longer lists it.

mod block;
mod file;
mod json;
mod merge;
mod scratch;
mod state;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use ledger_schema::Digest;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use self::file::{SortedFile, SortedFileWriter, SortedRoot};
pub use self::scratch::ScratchFolder;
use super::checksummed;
use crate::base::{
    error::{Doing as _, Error, ErrorKind, Fact, Result},
    os::{
        self, files,
        files::{Durability, Stamp},
    },
};

const CONTENTS: &str = "contents";
const EXTENSION: &str = "sorted";
/// A new file takes in each file before it that is at most this many times as long as itself.
const MERGE_RATIO: u64 = 2;
/// Roughly what a write takes in memory besides its own bytes.
const WRITE_OVERHEAD_BYTES: usize = 100;
/// How much may wait in memory.
const MOST_UNSAVED_BYTES: usize = 32 << 20;

/// The new value of each key. A key that was removed has none.
type Writes = BTreeMap<Vec<u8>, Option<Vec<u8>>>;

#[derive(Debug, thiserror::Error)]
#[error("{} is damaged", path.display())]
pub struct GarbledSortedFile {
    path: PathBuf,
}

impl Fact for GarbledSortedFile {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Unavailable
    }
}

/// The content of the file `contents`. The header is the owner's, and says what the map has been worked out from.
#[derive(Serialize, Deserialize)]
struct SortedContents<H> {
    header: H,
    /// The oldest comes first.
    files: Vec<ListedSortedFile>,
}

#[derive(Clone, Serialize, Deserialize)]
struct ListedSortedFile {
    /// The file's name is made of this random id.
    id: Digest,
    root: SortedRoot,
    stamp: Stamp,
}

pub struct SortedMap {
    /// The folder for new files. It is made when it is first needed.
    folder: PathBuf,
    /// The writes that can still be taken back.
    pending: Writes,
    /// The committed writes that no file has yet.
    unsaved: Writes,
    unsaved_bytes: usize,
    /// The oldest comes first.
    files: Vec<SortedFile>,
    /// The files that this process has written, and that `contents` does not list.
    unlisted: Vec<PathBuf>,
    /// What `contents` listed when this process last read or wrote it.
    listed: Vec<ListedSortedFile>,
    failure: OnceLock<Error>,
}

impl SortedMap {
    pub fn empty(folder: &Path) -> Self {
        Self {
            folder: folder.to_owned(),
            pending: Writes::new(),
            unsaved: Writes::new(),
            unsaved_bytes: 0,
            files: Vec::new(),
            unlisted: Vec::new(),
            listed: Vec::new(),
            failure: OnceLock::new(),
        }
    }

    /// Opens the map that was last saved in `folder`, and returns it with its header. Returns `None` if there is no
    /// whole one with such a header.
    pub fn open<H: DeserializeOwned>(folder: &Path) -> Option<(Self, H)> {
        let contents: SortedContents<H> = checksummed::read(&folder.join(CONTENTS))?;
        let mut map = Self::empty(folder);
        for listed in &contents.files {
            map.files.push(SortedFile::open(path_of(folder, &listed.id), listed.root).ok()?);
        }
        map.listed = contents.files;
        Some((map, contents.header))
    }

    /// Says whether the files are the very ones that were saved, and have not been touched. Nobody can choose the
    /// inode and the times of a file, so a map that came with a copied or unpacked folder does not pass.
    pub fn was_made_here(&self) -> bool {
        let is_untouched = |listed: &ListedSortedFile| {
            let metadata = fs::metadata(path_of(&self.folder, &listed.id));
            metadata.is_ok_and(|metadata| Stamp::of(&metadata).is_same_on_any_host(&listed.stamp))
        };
        !self.listed.is_empty() && self.listed.iter().all(is_untouched)
    }

    /// Says whether `contents` still lists the files that it did when this process last read or wrote it.
    pub fn is_current(&self) -> bool {
        let contents =
            checksummed::read::<SortedContents<serde::de::IgnoredAny>>(&self.folder.join(CONTENTS));
        let ids = |files: &[ListedSortedFile]| files.iter().map(|listed| listed.id).collect::<Vec<_>>();
        contents.is_some_and(|contents| ids(&contents.files) == ids(&self.listed))
    }

    /// Makes the map that was saved in `folder` count as absent.
    pub fn discard(folder: &Path) {
        files::remove(&folder.join(CONTENTS));
    }

    /// Has all new files go to another folder. What lies in the present one is only read from here on.
    pub fn continue_in(&mut self, folder: &Path) {
        folder.clone_into(&mut self.folder);
    }

    /// Returns the first failure to read or write. After one, the map must not be used again.
    pub fn failure(&self) -> Option<&Error> {
        self.failure.get()
    }

    /// Notes that the map is unfit for use, and returns `error`.
    pub fn fail(&self, error: Error) -> Error {
        self.failure.get_or_init(|| error.clone());
        error
    }

    /// Returns the error for a map that lacks what its owner has put there.
    pub fn garbled(&self) -> Error {
        self.fail(GarbledSortedFile { path: self.folder.clone() }.into())
    }

    pub fn value(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        match self.pending.get(key).or_else(|| self.unsaved.get(key)) {
            Some(value) => Ok(value.clone()),
            None => value_in(&self.files, key).map_err(|error| self.fail(error)),
        }
    }

    /// Shows `visit` each key that starts with `prefix`, with its value, in order, until it returns false. The keys
    /// that go on with less than `from` are left out.
    pub fn walk(
        &self,
        prefix: &[u8],
        from: &[u8],
        mut visit: impl FnMut(&[u8], Vec<u8>) -> bool,
    ) -> Result<()> {
        let start = [prefix, from].concat();
        let walked =
            merge::walk(&[&self.pending, &self.unsaved], &self.files, prefix, &start, |key, value| {
                Ok(value.is_none_or(|value| visit(key, value)))
            });
        walked.map_err(|error| self.fail(error))
    }

    /// Returns the values of the keys that start with `prefix`, in the order of those keys.
    pub fn values(&self, prefix: &[u8]) -> Result<Vec<Vec<u8>>> {
        let mut values = Vec::new();
        self.walk(prefix, &[], |_, value| {
            values.push(value);
            true
        })?;
        Ok(values)
    }

    /// Sets the value at `key`, or removes it. The write is pending until it is committed.
    pub fn write(&mut self, key: Vec<u8>, value: Option<Vec<u8>>) {
        self.pending.insert(key, value);
    }

    /// Takes back the pending writes.
    pub fn rewind(&mut self) {
        self.pending.clear();
    }

    /// Keeps the pending writes, in memory.
    pub fn commit(&mut self) {
        let size = |value: &Option<Vec<u8>>| value.as_ref().map_or(0, Vec::len);
        for (key, value) in std::mem::take(&mut self.pending) {
            let overhead = key.len() + WRITE_OVERHEAD_BYTES;
            self.unsaved_bytes += overhead + size(&value);
            if let Some(old) = self.unsaved.insert(key, value) {
                self.unsaved_bytes -= overhead + size(&old);
            }
        }
    }

    /// Keeps the pending writes, and frees the memory that the committed ones take if that is much.
    pub fn commit_and_spill_if_full(&mut self) -> Result<()> {
        self.commit();
        if self.is_full() { self.spill() } else { Ok(()) }
    }

    /// Says whether the committed writes take so much memory that it is time for [`Self::spill`].
    pub fn is_full(&self) -> bool {
        self.unsaved_bytes > MOST_UNSAVED_BYTES
    }

    /// Moves the committed writes from memory into a file. No other process sees them until the map is saved.
    pub fn spill(&mut self) -> Result<()> {
        let mut bytes = self.unsaved_bytes as u64;
        let mut kept_files = self.files.len();
        while kept_files > 0 && self.files[kept_files - 1].root.file_bytes() <= MERGE_RATIO * bytes {
            kept_files -= 1;
            bytes += self.files[kept_files].root.file_bytes();
        }
        let merged = self.merge_from(kept_files).map_err(|error| self.fail(error))?;
        for old in self.files.split_off(kept_files) {
            if self.unlisted.contains(&old.path) {
                self.unlisted.retain(|path| *path != old.path);
                files::remove(&old.path);
            }
        }
        self.files.push(merged);
        self.unsaved.clear();
        self.unsaved_bytes = 0;
        Ok(())
    }

    /// Writes one file with the committed writes, and with all that the files from the position `first` on hold.
    fn merge_from(&mut self, first: usize) -> Result<SortedFile> {
        let path = self.new_path()?;
        let (older, merged) = self.files.split_at(first);
        let mut writer = SortedFileWriter::create(&path)?;
        merge::walk(&[&self.unsaved], merged, &[], &[], |key, value| {
            // A removal is worth a record only while an older file still has the key.
            if value.is_some() || value_in(older, key)?.is_some() {
                writer.add(key, value)?;
            }
            Ok(true)
        })?;
        let root = writer.finish()?;
        SortedFile::open(path, root)
    }

    fn new_path(&mut self) -> Result<PathBuf> {
        files::create_folder(&self.folder)?;
        let path = path_of(&self.folder, &Digest::from(os::random()));
        self.unlisted.push(path.clone());
        Ok(path)
    }

    /// Has the folder hold all that is committed, under `header`, and nothing else. No other process may be writing
    /// there. A crash leaves the old map or the new one.
    pub fn save(&mut self, header: &impl Serialize, durability: Durability) -> Result<()> {
        debug_assert!(self.pending.is_empty(), "pending writes are committed or taken back first");
        self.spill()?;
        self.list_files(header, durability).map_err(|error| self.fail(error))?;
        self.unlisted.retain(|path| files::parent(path) != self.folder);
        // What is not listed was merged away, or was left by a process that was killed.
        for path in files::entries_of(&self.folder) {
            let is_sorted_file = path.extension().is_some_and(|extension| extension == EXTENSION);
            if files::has_own_name(&path)
                || (is_sorted_file && !self.files.iter().any(|file| file.path == path))
            {
                files::remove(&path);
            }
        }
        Ok(())
    }

    fn list_files(&mut self, header: &impl Serialize, durability: Durability) -> Result<()> {
        let mut listed = Vec::new();
        for position in 0..self.files.len() {
            if files::parent(&self.files[position].path) != self.folder {
                let copy = self.new_path()?;
                let foreign = &self.files[position];
                reflink_copy::reflink_or_copy(&foreign.path, &copy).doing("copy", &foreign.path)?;
                self.files[position] = SortedFile::open(copy, foreign.root)?;
            }
            let SortedFile { path, root, file, .. } = &self.files[position];
            if durability == Durability::Synced && self.unlisted.contains(path) {
                file.sync_data().doing("sync", path)?;
            }
            let id = path.file_stem().unwrap_or_default().to_string_lossy().parse()?;
            listed.push(ListedSortedFile {
                id,
                root: *root,
                stamp: Stamp::of(&file.metadata().doing("read", path)?),
            });
        }
        let contents = SortedContents { header, files: listed };
        checksummed::write(&self.folder.join(CONTENTS), &contents, durability)?;
        self.listed = contents.files;
        Ok(())
    }
}

impl Drop for SortedMap {
    fn drop(&mut self) {
        for path in &self.unlisted {
            files::remove(path);
        }
    }
}

fn path_of(folder: &Path, id: &Digest) -> PathBuf {
    folder.join(format!("{id}.{EXTENSION}"))
}

/// Returns the value that the newest of `files` which has the key gives it.
fn value_in(files: &[SortedFile], key: &[u8]) -> Result<Option<Vec<u8>>> {
    for file in files.iter().rev() {
        let cursor = file.seek(key)?;
        if cursor.key() == Some(key) {
            return cursor.value();
        }
    }
    Ok(None)
}

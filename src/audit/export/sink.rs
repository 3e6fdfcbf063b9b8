//! The places to which an export can be written: a folder, a zip file or a bucket.

use std::{
    collections::HashSet,
    fmt::Display,
    fs::{self, File},
    io::{self, BufWriter, Write as _},
    path::{Path, PathBuf},
};

use ledger_schema::{ObjectRef, tiles::Tile};
use rayon::prelude::*;
use tempfile::NamedTempFile;
use zip::{CompressionMethod, ZipWriter, write::SimpleFileOptions};

use super::{CHECKPOINT, Export, ExportWriteError, TILES};
use crate::{
    base::{
        error::{Doing as _, Result},
        os::{files, files::Durability},
    },
    store::{
        bucket::Bucket,
        ledger::{BUCKET_OWNER, SignedCheckpoint},
        objects,
        objects::Objects,
        temporary_map::TemporarySet,
    },
};

/// A user who names a file with one of these extensions does not expect a folder.
const OTHER_ARCHIVES: [&str; 6] = ["tar", "gz", "tgz", "xz", "zst", "7z"];
/// Longer objects are mostly weights, which do not shrink, so a zip file stores them as they are.
const LONGEST_DEFLATED_BYTES: u64 = 16 << 20;
/// From this length on, a member of a zip file is written in the ZIP64 format.
const ZIP64_BYTES: u64 = 1 << 31;
/// Shorter objects go to a bucket in groups, and others one at a time.
const GROUPED_BELOW_BYTES: u64 = 1 << 20;
const MOST_OBJECTS_IN_GROUP: usize = 256;

/// A place to which an export is being written.
pub trait Sink {
    /// Returns the checkpoint of the export that is there already, if there is one.
    fn checkpoint(&self) -> Result<Option<SignedCheckpoint>>;

    /// Returns those of `tiles` that are there already, and that will still be once the export is finished.
    fn present_among(&self, tiles: Vec<Tile>) -> Result<HashSet<Tile>>;

    /// Writes one file, under its path from the top of the export.
    fn put(&mut self, name: &str, bytes: &[u8]) -> Result<()>;

    /// Writes the objects that are not there yet, and returns how many bytes those have.
    fn put_objects(&mut self, store: &Objects, objects: &TemporarySet<ObjectRef>) -> Result<u64>;

    /// Makes all files durable, and then publishes the checkpoint. The partial forms of the `filled` tiles may be
    /// removed.
    fn finish(self: Box<Self>, checkpoint: &str, filled: &[Tile]) -> Result<()>;
}

/// Opens the kind of sink that the name `to` stands for.
pub fn open(to: &Path) -> Result<Box<dyn Sink>> {
    if let Some(url) = to.to_str()
        && Bucket::is_named_by(url)
    {
        return Ok(Box::new(Bucket::at(url)?));
    }
    if to.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("zip")) {
        return Ok(Box::new(ZipSink::open(to)?));
    }
    check_folder(to.to_owned())?;
    Ok(Box::new(FolderSink::open(to)?))
}

/// Refuses a path that was not meant as a folder, or at which an export would get mixed up with other files.
fn check_folder(to: PathBuf) -> Result<(), ExportWriteError> {
    let extension = to.extension().unwrap_or_default();
    if OTHER_ARCHIVES.iter().any(|archive| extension == *archive) {
        return Err(ExportWriteError::UnsupportedArchive { to });
    }
    if to.to_string_lossy().contains("://") {
        return Err(ExportWriteError::UnsupportedUrl { to });
    }
    if to.join(files::OWN_PREFIX).is_dir() {
        return Err(ExportWriteError::IsProject { to });
    }
    // A web site may have other files, as long as none of them has a name that an export needs.
    let uses_our_names = to.join(CHECKPOINT).exists() || to.join("objects").exists();
    let is_export = to.join(TILES).is_dir();
    if to.is_file() || (uses_our_names && !is_export) {
        return Err(ExportWriteError::Occupied { to });
    }
    Ok(())
}

fn parse_old_checkpoint(text: &str, place: impl Display) -> Result<SignedCheckpoint> {
    SignedCheckpoint::parse(text.as_bytes())
        .map_err(|source| ExportWriteError::BadOldCheckpoint { place: place.to_string(), source }.into())
}

struct FolderSink {
    path: PathBuf,
    /// The folder itself, whose lock makes other exports to it wait.
    locked: File,
}

impl FolderSink {
    fn open(path: &Path) -> Result<Self> {
        files::create_folder(&path.join(TILES))?;
        let locked = File::open(path).doing("lock", path)?;
        locked.lock().doing("lock", path)?;
        Ok(Self { path: path.to_owned(), locked })
    }
}

impl Sink for FolderSink {
    fn checkpoint(&self) -> Result<Option<SignedCheckpoint>> {
        let path = self.path.join(CHECKPOINT);
        if !path.exists() {
            return Ok(None);
        }
        parse_old_checkpoint(&files::read_text(&path)?, self.path.display()).map(Some)
    }

    fn present_among(&self, mut tiles: Vec<Tile>) -> Result<HashSet<Tile>> {
        tiles.retain(|tile| self.path.join(tile.to_string()).is_file());
        Ok(HashSet::from_iter(tiles))
    }

    fn put(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        let path = self.path.join(name);
        files::create_folder(files::parent(&path))?;
        // `finish` syncs all files at once.
        files::replace(&path, bytes, Durability::Cached)
    }

    fn put_objects(&mut self, store: &Objects, objects: &TemporarySet<ObjectRef>) -> Result<u64> {
        let exported = Objects::of(&self.path);
        let mut new_bytes = 0;
        for page in objects.key_pages() {
            let mut new = page?;
            new.retain(|object| !exported.has(object));
            // Each folder has one draft, so all its objects must go to one thread.
            let of_each_folder =
                new.par_chunk_by(|left, right| left.digest.as_bytes()[0] == right.digest.as_bytes()[0]);
            of_each_folder.try_for_each(|neighbours| copy_into_one_folder(store, neighbours, &exported))?;
            new_bytes += new.iter().map(|object| object.size).sum::<u64>();
        }
        Ok(new_bytes)
    }

    fn finish(self: Box<Self>, checkpoint: &str, filled: &[Tile]) -> Result<()> {
        files::sync_file_system(&self.locked).doing("sync", &self.path)?;
        files::replace(&self.path.join(CHECKPOINT), checkpoint.as_bytes(), Durability::Synced)?;
        for tile in filled {
            files::remove(&self.path.join(format!("{tile}.p")));
        }
        Ok(())
    }
}

/// Copies objects whose digests start with the same byte into the store `exported`.
fn copy_into_one_folder(store: &Objects, neighbours: &[ObjectRef], exported: &Objects) -> Result<()> {
    let draft = exported.path(&neighbours[0].digest).with_file_name(files::OWN_PREFIX);
    files::create_folder(files::parent(&draft))?;
    // An interrupted export may have left its draft.
    files::remove(&draft);
    for object in neighbours {
        let path = exported.path(&object.digest);
        store.copy_out(object, &draft)?;
        fs::rename(&draft, &path).doing("write", &path)?;
    }
    Ok(())
}

/// Writes a new zip file, which replaces the one at `path` when it is whole.
struct ZipSink {
    path: PathBuf,
    zip: ZipWriter<BufWriter<NamedTempFile>>,
}

impl ZipSink {
    fn open(path: &Path) -> Result<Self> {
        files::create_folder(files::parent(path))?;
        let draft = files::draft_of(path)?;
        Ok(Self { path: path.to_owned(), zip: ZipWriter::new(BufWriter::new(draft)) })
    }
}

impl Sink for ZipSink {
    fn checkpoint(&self) -> Result<Option<SignedCheckpoint>> {
        // An empty file, such as `mktemp` makes, may be replaced.
        let has_content = self.path.metadata().is_ok_and(|file| file.len() > 0);
        if !has_content {
            return Ok(None);
        }
        match Export::open(&self.path.to_string_lossy()).and_then(|export| export.checkpoint()) {
            Ok(checkpoint) => Ok(Some(checkpoint)),
            Err(source) => Err(ExportWriteError::OccupiedZip { source }.into()),
        }
    }

    fn present_among(&self, _tiles: Vec<Tile>) -> Result<HashSet<Tile>> {
        Ok(HashSet::new())
    }

    fn put(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        self.zip.start_file(name, SimpleFileOptions::default()).doing("write", &self.path)?;
        self.zip.write_all(bytes).doing("write", &self.path)
    }

    fn put_objects(&mut self, store: &Objects, objects: &TemporarySet<ObjectRef>) -> Result<u64> {
        let mut new_bytes = 0;
        for object in objects.keys() {
            let object = object?;
            let method = if object.size > LONGEST_DEFLATED_BYTES {
                CompressionMethod::Stored
            } else {
                CompressionMethod::Deflated
            };
            let options = SimpleFileOptions::default()
                .compression_method(method)
                .large_file(object.size >= ZIP64_BYTES);
            self.zip
                .start_file(objects::path_from_top(&object.digest), options)
                .doing("write", &self.path)?;
            new_bytes += io::copy(&mut store.open(&object)?, &mut self.zip).doing("write", &self.path)?;
        }
        Ok(new_bytes)
    }

    fn finish(mut self: Box<Self>, checkpoint: &str, _filled: &[Tile]) -> Result<()> {
        self.put(CHECKPOINT, checkpoint.as_bytes())?;
        let Self { path, zip } = *self;
        let buffered = zip.finish().doing("write", &path)?;
        let draft = buffered.into_inner().doing("write", &path)?;
        draft.as_file().sync_all().doing("write", &path)?;
        draft.persist(&path).doing("write", &path)?;
        Ok(())
    }
}

impl Sink for Bucket {
    fn checkpoint(&self) -> Result<Option<SignedCheckpoint>> {
        // If a ledger keeps its objects under this prefix, its `gc` would drop what the export needs.
        if self.length(BUCKET_OWNER)?.is_some() {
            return Err(ExportWriteError::LedgersOwnBucket { bucket: self.to_string() }.into());
        }
        let Some(text) = self.read_text(CHECKPOINT)? else { return Ok(None) };
        parse_old_checkpoint(&text, self).map(Some)
    }

    fn present_among(&self, mut tiles: Vec<Tile>) -> Result<HashSet<Tile>> {
        let mut names = HashSet::new();
        for (name, _bytes) in self.list(TILES, usize::MAX)? {
            names.insert(format!("{TILES}/{name}"));
        }
        tiles.retain(|tile| names.contains(&tile.to_string()));
        Ok(HashSet::from_iter(tiles))
    }

    fn put(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        self.write(name, bytes.to_vec())
    }

    fn put_objects(&mut self, store: &Objects, objects: &TemporarySet<ObjectRef>) -> Result<u64> {
        let exported: HashSet<_> = self.list("objects", usize::MAX)?.into_iter().collect();
        let mut new_bytes = 0;
        for page in objects.key_pages() {
            let mut new = page?;
            new.retain(|object| !exported.contains(&(objects::name(&object.digest), object.size)));
            // If the store is a cache, it can be relied on to hold only a few objects at a time.
            for neighbours in new.chunk_by(|left, right| left.size.max(right.size) < GROUPED_BELOW_BYTES) {
                for group in neighbours.chunks(MOST_OBJECTS_IN_GROUP) {
                    upload_group(self, store, group)?;
                }
            }
            new_bytes += new.iter().map(|object| object.size).sum::<u64>();
        }
        Ok(new_bytes)
    }

    fn finish(self: Box<Self>, checkpoint: &str, _filled: &[Tile]) -> Result<()> {
        self.write(CHECKPOINT, checkpoint.into())
    }
}

fn upload_group(bucket: &Bucket, store: &Objects, group: &[ObjectRef]) -> Result<()> {
    // What is unpacked for this group goes once it is uploaded.
    let scratch = files::temporary_in(&std::env::temp_dir())?;
    let mut uploads = Vec::new();
    for object in group {
        let mut file = scratch.path().join(object.digest.to_string());
        if store.is_packed(object) {
            store.copy_out(object, &file)?;
        } else {
            file = store.checked_file(object)?;
        }
        uploads.push((objects::path_from_top(&object.digest), file));
    }
    bucket.upload(uploads.iter().map(|(name, path)| (name.clone(), path.as_path())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_may_hold_other_files_unless_they_have_our_names() {
        let site = tempfile::tempdir().unwrap();
        let check = || check_folder(site.path().to_owned());
        fs::write(site.path().join("index.html"), "").unwrap();
        assert!(check().is_ok());
        fs::write(site.path().join(CHECKPOINT), "").unwrap();
        assert!(matches!(check(), Err(ExportWriteError::Occupied { .. })));
        fs::create_dir(site.path().join(TILES)).unwrap();
        assert!(check().is_ok());
        fs::create_dir(site.path().join(files::OWN_PREFIX)).unwrap();
        assert!(matches!(check(), Err(ExportWriteError::IsProject { .. })));
    }

    #[test]
    fn the_name_of_another_archive_is_not_taken_for_a_folder() {
        assert!(matches!(
            check_folder("audit.tar.gz".into()),
            Err(ExportWriteError::UnsupportedArchive { .. })
        ));
    }
}

//! A store whose objects live in a bucket. Its folder is then a cache of them.
//!
//! Invariant: an object is in the bucket before it is in the folder, and leaves the folder only once the bucket has
//! said that it holds it.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::{self, Write},
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime},
};

use ledger_schema::{Digest, Hasher, ObjectRef, ObjectType};

use super::{ObjectError, Objects, digest_named, path_from_top};
use crate::{
    base::{
        error::{Doing as _, Result},
        os::files,
    },
    store::bucket::Bucket,
};

/// An object that was used this recently stays in the cache, since it may be about to be opened. The cache is also
/// trimmed at most once in this time.
const GRACE: Duration = Duration::from_secs(600);

/// The bucket in which a store's objects live.
pub struct Home {
    pub bucket: Bucket,
    /// How much of the objects the store's folder should keep.
    pub cache_bytes: u64,
}

impl Objects {
    /// Makes this store a cache of the objects in a bucket.
    pub fn living_in(self, home: Home) -> Self {
        let home = Arc::new(home);
        let supplier = Arc::clone(&home);
        let backing = Arc::clone(&home);
        Self { home: Some(home), ..self }
            .supplied_by(Arc::new(move |object, file| supplier.download(object, file)))
            .backed_by(Arc::new(move |object| backing.has(&object.digest, object.size)))
    }

    pub fn home(&self) -> Option<&Home> {
        self.home.as_deref()
    }

    /// Returns the length of the object with this digest, wherever it is. Nothing is fetched.
    pub fn length(&self, digest: &Digest) -> Result<Option<u64>> {
        let path = self.path(digest);
        if let Some(metadata) = files::if_present(fs::metadata(&path)).doing("read", &path)? {
            return Ok(Some(metadata.len()));
        }
        if let Some(recipe) = self.recipe(digest)? {
            return Ok(Some(recipe.size()));
        }
        match self.home() {
            Some(home) => home.bucket.length(&path_from_top(digest)),
            None => Ok(None),
        }
    }

    /// Uploads the objects that only the folder has. Returns their number.
    pub fn upload_cached(&self) -> Result<usize> {
        let Some(home) = self.home() else { return Ok(0) };
        let in_bucket: HashSet<_> = home.list()?.into_iter().collect();
        let mut lacking = Vec::new();
        for (digest, size) in self.list_folder()? {
            if !in_bucket.contains(&(digest, size)) {
                // No damaged object is uploaded.
                lacking.push((
                    digest,
                    self.checked_file(&ObjectRef { r#type: ObjectType::File, digest, size })?,
                ));
            }
        }
        home.upload(lacking.iter().map(|(digest, path)| (digest, path.as_path())))?;

        // Only one packed object at a time is unpacked, since all of them may not fit on the disk.
        let mut uploaded = lacking.len();
        for (digest, size) in self.list_packed()? {
            let object = ObjectRef { r#type: ObjectType::File, digest, size };
            if !in_bucket.contains(&(digest, size)) && !self.path(&digest).exists() {
                let folder = self.temporary()?;
                let file = folder.path().join("unpacked");
                self.copy_out(&object, &file)?;
                home.upload([(&digest, file.as_path())].into_iter())?;
                uploaded += 1;
            }
        }
        Ok(uploaded)
    }

    /// Marks an object's file as used just now, which keeps it in the cache for longer.
    pub(super) fn note_use(&self, path: &Path) {
        if self.home().is_some()
            && let Ok(file) = File::open(path)
        {
            // This fails for another user's file, which then merely leaves the cache sooner.
            let _ = file.set_modified(SystemTime::now());
        }
    }

    /// Drops the copies that were used longest ago, until the rest fit the cache. It does nothing if that was done
    /// a short while ago.
    pub(super) fn trim(&self) -> Result<()> {
        let Some(home) = self.home() else { return Ok(()) };
        let last_trim = self.scratch.join("trimmed");
        if idle_time(&last_trim).is_some_and(|idle| idle <= GRACE) {
            return Ok(());
        }
        files::create_folder(&self.scratch)?;
        files::replace(&last_trim, b"", files::Durability::Cached)?;

        let mut cached = self.list_folder()?;
        cached.sort_by_cached_key(|(digest, _)| idle_time(&self.path(digest)));
        let mut total_bytes = 0;
        for (digest, size) in cached {
            total_bytes += size;
            if total_bytes <= home.cache_bytes {
                continue;
            }
            let path = self.path(&digest);
            if idle_time(&path).is_some_and(|idle| idle > GRACE) && home.has(&digest, size)? {
                files::remove(&path);
            }
        }
        Ok(())
    }
}

/// Returns how long ago a file was last modified, if that can be told.
fn idle_time(path: &Path) -> Option<Duration> {
    let modified = fs::metadata(path).ok()?.modified().ok()?;
    modified.elapsed().ok()
}

impl Home {
    /// Writes an object to `to` as it arrives, and fails afterwards if its digest was wrong. Returns false if the
    /// bucket lacks it.
    pub(super) fn fetch(&self, object: &ObjectRef, to: impl Write) -> Result<bool> {
        let mut writer = DigestingWriter { hasher: Hasher::default(), inner: to };
        if self.bucket.read(&path_from_top(&object.digest), object.size, &mut writer)?.is_none() {
            return Ok(false);
        }
        if writer.hasher.finish() != object.digest {
            let bucket = self.bucket.to_string();
            return Err(ObjectError::DamagedInBucket { digest: object.digest, bucket }.into());
        }
        Ok(true)
    }

    /// Fetches an object into a file, and syncs that. Returns false if the bucket lacks it.
    fn download(&self, object: &ObjectRef, file: &File) -> Result<bool> {
        if !self.fetch(object, file)? {
            return Ok(false);
        }
        file.sync_all().doing("store", path_from_top(&object.digest))?;
        Ok(true)
    }

    /// Says whether the bucket has a file of this length under the digest.
    fn has(&self, digest: &Digest, size: u64) -> Result<bool> {
        Ok(self.bucket.length(&path_from_top(digest))? == Some(size))
    }

    /// Stores each file under its digest, which the caller has checked.
    pub fn upload<'a>(&self, objects: impl Iterator<Item = (&'a Digest, &'a Path)>) -> Result<()> {
        self.bucket.upload(objects.map(|(digest, path)| (path_from_top(digest), path)))
    }

    /// Returns the digest and length of every object in the bucket.
    pub(super) fn list(&self) -> Result<Vec<(Digest, u64)>> {
        let files = self.bucket.list("objects", usize::MAX)?;
        Ok(files.into_iter().filter_map(|(name, size)| Some((digest_named(&name)?, size))).collect())
    }

    pub(super) fn remove(&self, digests: &[Digest]) -> Result<()> {
        self.bucket.remove(digests.iter().map(path_from_top))
    }
}

/// Hashes all that is written through it.
struct DigestingWriter<W> {
    hasher: Hasher,
    inner: W,
}

impl<W: Write> Write for DigestingWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.inner.write(bytes)?;
        self.hasher.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

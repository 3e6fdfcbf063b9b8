//! A store whose objects live in a bucket. Its folder is then a cache of them.
//!
//! Invariant: an object is in the bucket before it is in the folder, and leaves the folder only once the bucket has
//! said that it holds it.

use std::{
    fs::{self, File},
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime},
};

use ledger_schema::{Digest, Hasher, ObjectRef};

use super::{Objects, name};
use crate::{
    base::{
        error::{Doing as _, Error, Result},
        os::files,
    },
    store::bucket::Bucket,
};

/// What was used this lately may be about to be opened. The cache is also trimmed no more often.
const GRACE: Duration = Duration::from_secs(600);

/// Where a store's objects live.
pub struct Home {
    pub bucket: Bucket,
    pub cache_bytes: u64,
}

impl Objects {
    pub fn living_in(self, home: Home) -> Self {
        let home = Arc::new(home);
        let (supplier, keeper) = (Arc::clone(&home), Arc::clone(&home));
        let supply = move |object: &ObjectRef, file: &mut File| {
            supplier
                .fetch(object, &*file)?
                .then(|| file.sync_all())
                .transpose()
                .doing("store", key(&object.digest))
        };
        let has = move |object: &ObjectRef| {
            keeper.bucket.length(&key(&object.digest)).ok() == Some(Some(object.size))
        };
        Self { home: Some(home), ..self }
            .supplied_by(Arc::new(move |object, file| supply(object, file).map(|kept| kept.is_some())))
            .backed_by(Arc::new(has))
    }

    pub fn home(&self) -> Option<&Home> {
        self.home.as_deref()
    }

    /// The length of the object with this digest, wherever it is.
    pub fn length(&self, digest: &Digest) -> Result<Option<u64>> {
        let path = self.path(digest);
        match (files::if_present(fs::metadata(&path)).doing("read", &path)?, self.home()) {
            (None, Some(home)) => home.bucket.length(&key(digest)),
            (found, _) => Ok(found.map(|found| found.len())),
        }
    }

    /// Gives the bucket what only the folder has. Returns how many objects that were.
    pub fn upload_cached(&self) -> Result<usize> {
        let Some(home) = self.home() else { return Ok(0) };
        let there: std::collections::HashSet<_> = home.list()?.into_iter().collect();
        let mut lacking = Vec::new();
        for (digest, size) in self.list_folder()?.into_iter().filter(|object| !there.contains(object)) {
            let object = ObjectRef { r#type: ledger_schema::ObjectType::File, digest, size };
            lacking.push(self.open(&object).map(|_| (digest, self.path(&digest)))?);
        }
        home.upload(lacking.iter().map(|(digest, path)| (digest, path.as_path()))).map(|()| lacking.len())
    }

    /// Keeps an object in the cache for longer.
    pub(super) fn note_use(&self, path: &Path) {
        let _not_ours = self.home().map(|_| File::open(path)?.set_modified(SystemTime::now()));
    }

    /// Now and then, drops the copies that were used longest ago, until the rest fit the cache.
    pub(super) fn trim(&self) -> Result<()> {
        let idle = |path: &Path| fs::metadata(path).ok()?.modified().ok()?.elapsed().ok();
        let mark = self.scratch.join("trimmed");
        let Some(home) = self.home().filter(|_| idle(&mark).is_none_or(|idle| idle > GRACE)) else {
            return Ok(());
        };
        files::create_folder(&self.scratch)?;
        files::replace(&mark, b"", files::Durability::Cached)?;
        let mut cached = self.list_folder()?;
        cached.sort_by_cached_key(|(digest, _)| idle(&self.path(digest)));
        let mut bytes = 0;
        for (digest, size) in cached {
            bytes += size;
            let is_spare = bytes > home.cache_bytes && idle(&self.path(&digest)) > Some(GRACE);
            if is_spare && home.bucket.length(&key(&digest))? == Some(size) {
                files::remove(&self.path(&digest));
            }
        }
        Ok(())
    }
}

impl Home {
    /// Passes an object on as it comes, and fails if that was not the object. False if there is none.
    pub(super) fn fetch(&self, object: &ObjectRef, to: impl std::io::Write) -> Result<bool> {
        let mut hashing = Hashing(Hasher::default(), to);
        let is_there = self.bucket.read(&key(&object.digest), object.size, &mut hashing)?.is_some();
        if is_there && hashing.0.finish() != object.digest {
            return Err(Error {
                message: format!("object {} in {} does not match its digest", object.digest, self.bucket),
                ..super::damaged(object)
            });
        }
        Ok(is_there)
    }

    pub fn upload<'a>(&self, objects: impl Iterator<Item = (&'a Digest, &'a Path)>) -> Result<()> {
        self.bucket.upload(objects.map(|(digest, path)| (key(digest), path)))
    }

    pub(super) fn list(&self) -> Result<Vec<(Digest, u64)>> {
        let files = self.bucket.list("objects", usize::MAX)?.into_iter();
        Ok(files.filter_map(|(name, size)| Some((name.replace('/', "").parse().ok()?, size))).collect())
    }

    pub(super) fn remove(&self, digests: &[Digest]) -> Result<()> {
        self.bucket.remove(digests.iter().map(key))
    }
}

fn key(digest: &Digest) -> String {
    format!("objects/{}", name(digest))
}

struct Hashing<W>(Hasher, W);

impl<W: std::io::Write> std::io::Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.1.write(bytes).inspect(|&written| self.0.update(&bytes[..written]))
    }

    fn flush(&mut self) -> std::io::Result<()> {
        self.1.flush()
    }
}

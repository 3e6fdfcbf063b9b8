//! The file `store`, which says that a ledger's objects live in a bucket.

use std::{os::unix::fs::MetadataExt as _, path::Path};

use ledger_schema::Digest;
use serde::{Deserialize, Serialize};

use super::{
    JOURNAL, Ledger,
    backend::{self, LedgerBackend},
    error::ObjectHomeError,
    journal::Journal,
    obituaries,
};
use crate::{
    base::{
        error::{Doing as _, Result},
        notice,
        os::{files, files::Durability},
        text,
    },
    store::{
        bucket::Bucket,
        objects::{Home, Objects},
    },
};

const FILE: &str = "store";
const LONGEST_FILE_BYTES: u64 = 1 << 16;
/// The file in a bucket that names the ledger, and the one copy of it that may remove what is there.
pub const BUCKET_OWNER: &str = "ledger";

/// The content of the file `store`.
#[derive(Serialize, Deserialize)]
struct ObjectHomeFile {
    url: String,
    cache_bytes: u64,
}

/// Opens the object store of the ledger in `folder`, with its local files below `cache`.
pub(super) fn open_objects(folder: &Path, cache: &Path) -> Result<Objects> {
    let journal = Journal::at(folder.join(JOURNAL));
    let objects = Objects::of(cache).with_obituaries(obituaries::in_journal(journal));

    let path = folder.join(FILE);
    let read = files::open_regular(&path).and_then(|file| files::read_up_to(file, LONGEST_FILE_BYTES));
    let Some(bytes) = files::if_present(read).doing("read", &path)? else { return Ok(objects) };
    let home = parse_home(&bytes).ok_or(ObjectHomeError::Garbled { path })?;
    Ok(objects.living_in(home))
}

fn parse_home(bytes: &[u8]) -> Option<Home> {
    let file: ObjectHomeFile = serde_json::from_slice(bytes).ok()?;
    Some(Home { bucket: Bucket::at(&file.url).ok()?, cache_bytes: file.cache_bytes })
}

impl Ledger {
    /// Has the objects live in a bucket from here on. Returns how many it had to upload.
    pub fn move_objects(&self, home: Home, takes_over: bool) -> Result<usize> {
        self.check_writable()?;
        let _no_server_or_gc = self.reserve_whole()?;
        let (_no_new_objects, holds) = self.objects.monopolise()?;
        if self.objects.home().is_none() && (holds.has_holders || self.has_running_stage()) {
            return Err(ObjectHomeError::StageRunning.into());
        }
        self.mark_bucket(&home.bucket, takes_over)?;

        let file = ObjectHomeFile { url: home.bucket.to_string(), cache_bytes: home.cache_bytes };
        // The file is written last, so that the ledger never names a bucket that lacks its objects.
        let uploaded = Objects::of(&self.folder).living_in(home).upload_cached()?;
        files::replace(&self.folder.join(FILE), text::json_line(&file).as_bytes(), Durability::Synced)?;
        Ok(uploaded)
    }

    /// Checks that `bucket` is this ledger's or is free, and marks it as this copy's where that is allowed.
    fn mark_bucket(&self, bucket: &Bucket, takes_over: bool) -> Result<()> {
        let own_mark = self.owner_mark()?;
        let url = bucket.to_string();
        let found_mark = bucket.read_text(BUCKET_OWNER)?;

        if let Some(found) = &found_mark {
            if *found == own_mark {
                return Ok(());
            }
            let is_of_same_ledger = found.lines().next() == own_mark.lines().next();
            if is_of_same_ledger && takes_over {
                return bucket.write(BUCKET_OWNER, own_mark.into());
            }
            if is_of_same_ledger {
                notice::note(format_args!(
                    "{url} belongs to another copy of this ledger, so `gc` cannot run here"
                ));
                return Ok(());
            }
        }
        // The local folder is only a cache of the old bucket, so the new one must be a full copy, mark included.
        if self.objects.home().is_some_and(|old| old.bucket.to_string() != url) {
            return Err(ObjectHomeError::Elsewhere { url }.into());
        }
        if found_mark.is_none() && bucket.list("", 1)?.is_empty() {
            return bucket.write(BUCKET_OWNER, own_mark.into());
        }
        Err(ObjectHomeError::BucketInUse { url }.into())
    }

    /// Returns whether the ledger's bucket, if it has one, is this very folder's. Fails if it cannot be reached.
    pub fn owns_its_objects(&self) -> Result<bool> {
        let Some(home) = self.objects.home() else { return Ok(true) };
        Ok(home.bucket.read_text(BUCKET_OWNER)? == Some(self.owner_mark()?))
    }

    /// Returns two lines: the ledger's id, and a digest of where this copy lies. A copy or a restored backup has
    /// the same id, but knows nothing of later events, and would take their objects for litter.
    fn owner_mark(&self) -> Result<String> {
        let place = self.folder.canonicalize().doing("find", &self.folder)?;
        let inode = place.join(JOURNAL).metadata().doing("read", &place)?.ino();
        let this_copy = Digest::of(format!("{inode} {}", place.display()));
        Ok(format!("{}\n{this_copy}\n", self.rules()?.ledger()))
    }

    /// Has what is fetched from the bucket go to a temporary folder. This is for someone else's ledger, fresh from
    /// [`Self::open`], of which not even the cache may be written.
    pub fn with_cache_elsewhere(mut self) -> Result<Self> {
        if self.objects.home().is_some() {
            let cache = backend::temporary_cache()?;
            self.objects = open_objects(&self.folder, cache.path())?;
            self.backend = LedgerBackend::ReadOnly { cache };
        }
        Ok(self)
    }
}

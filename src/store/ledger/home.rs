//! The file `store`, which says that a ledger's objects live in a bucket.

use std::{os::unix::fs::MetadataExt as _, path::Path};

use ledger_schema::Digest;
use serde::{Deserialize, Serialize};

use super::{Ledger, collect, journal::Journal};
use crate::{
    base::{
        error::{Doing as _, Error, Result},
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
/// In the bucket: the ledger's id, and which of its copies may remove what is there.
pub const BUCKET_OWNER: &str = "ledger";

#[derive(Serialize, Deserialize)]
struct Settings {
    url: String,
    cache_bytes: u64,
}

/// The store of the ledger in `folder`, with its files below `cache`.
pub(super) fn objects_of(folder: &Path, cache: &Path) -> Result<Objects> {
    let objects =
        Objects::of(cache).with_obituaries(collect::obituaries(Journal::at(folder.join("journal"))));
    let path = folder.join(FILE);
    let read = files::open_regular(&path).and_then(|file| files::read_up_to(file, 1 << 16));
    let Some(bytes) = files::if_present(read).doing("read", &path)? else { return Ok(objects) };
    let home = serde_json::from_slice(&bytes)
        .ok()
        .and_then(|Settings { url, cache_bytes }| Some(Home { bucket: Bucket::at(&url).ok()?, cache_bytes }));
    home.map(|home| objects.living_in(home)).ok_or_else(|| {
        Error::damaged(format!("{} does not say where the objects are", path.display()))
            .old_hint("remove it, and name their bucket again with `stagelog store`")
    })
}

impl Ledger {
    /// Has the objects live in a bucket from now on. Returns how many it had to upload.
    pub fn move_objects(&self, home: Home, takes_over: bool) -> Result<usize> {
        self.check_writable()?;
        let (_sole, (_no_new_objects, holds)) = (self.claim_whole()?, self.objects.monopolise()?);
        if self.objects.home().is_none() && (holds.has_holders || self.has_running_stage()) {
            return Err(Error::unavailable("a stage is running, and would store its files only here")
                .old_hint("wait until it ends"));
        }
        let (mark, url) = (self.mark()?, home.bucket.to_string());
        match home.bucket.read_text(BUCKET_OWNER)? {
            Some(found) if found == mark => {}
            Some(found) if found.lines().next() == mark.lines().next() => match takes_over {
                true => home.bucket.write(BUCKET_OWNER, mark.into())?,
                false => notice::note(format_args!(
                    "{url} belongs to another copy of this ledger, so `gc` cannot run here"
                )),
            },
            _ if self.objects.home().is_some_and(|old| old.bucket.to_string() != url) => {
                return Err(Error::bad_input(format!("the objects are in another place than {url}"))
                    .old_hint("copy all that is there to the new one first, as with `aws s3 sync`"));
            }
            None if home.bucket.list("", 1)?.is_empty() => home.bucket.write(BUCKET_OWNER, mark.into())?,
            _ => {
                return Err(Error::bad_input(format!("{url} holds files that are not this ledger's"))
                    .old_hint("name a prefix of its own"));
            }
        }
        let settings = text::json_line(&Settings { url, cache_bytes: home.cache_bytes });
        let uploaded = Objects::of(&self.folder).living_in(home).upload_cached()?;
        files::replace(&self.folder.join(FILE), settings.as_bytes(), Durability::Synced).map(|()| uploaded)
    }

    /// Whether its bucket, if it has one, is this very folder's. Fails if that cannot be reached.
    pub fn owns_its_objects(&self) -> Result<bool> {
        let Some(home) = self.objects.home() else { return Ok(true) };
        Ok(home.bucket.read_text(BUCKET_OWNER)? == Some(self.mark()?))
    }

    /// A copy or a restored backup has the same id. It knows nothing of later events, and would take their objects for litter.
    fn mark(&self) -> Result<String> {
        let place = self.folder.canonicalize().doing("find", &self.folder)?;
        let inode = place.join("journal").metadata().doing("read", &place)?.ino();
        Ok(format!("{}\n{}\n", self.rules()?.ledger(), Digest::of(format!("{inode} {}", place.display()))))
    }

    /// For someone else's folder, of which not even the cache is written.
    pub fn with_cache_elsewhere(mut self) -> Result<Self> {
        if self.objects.home().is_some() {
            let cache = self.stand_in.insert(files::temporary_in(&std::env::temp_dir())?);
            self.objects = objects_of(&self.folder, cache.path())?;
        }
        Ok(self)
    }
}

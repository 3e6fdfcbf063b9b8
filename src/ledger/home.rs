//! The file `store`, which says that a ledger's objects live in a bucket.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::Ledger;
use crate::{
    bucket::Bucket,
    error::{Doing as _, Error, Result},
    objects::{Home, Objects},
    os::files::{self, Durability},
};

const FILE: &str = "store";
/// In the bucket, with the id of the ledger whose `gc` may remove what is there.
pub const BUCKET_OWNER: &str = "ledger";

#[derive(Serialize, Deserialize)]
struct Settings {
    url: String,
    cache_bytes: u64,
}

/// The store of the ledger in `folder`.
pub(super) fn objects_of(folder: &Path) -> Result<Objects> {
    let (objects, path) = (Objects::of(folder), folder.join(FILE));
    let read = files::open_regular(&path).and_then(|file| files::read_up_to(file, 1 << 16));
    let Some(bytes) = files::if_present(read).doing("read", &path)? else { return Ok(objects) };
    let home = serde_json::from_slice(&bytes)
        .ok()
        .and_then(|Settings { url, cache_bytes }| Some(Home { bucket: Bucket::at(&url).ok()?, cache_bytes }));
    home.map(|home| objects.living_in(home)).ok_or_else(|| {
        Error::damaged(format!("{} does not say where the objects are", path.display()))
            .hint("remove it, and name their bucket again with `stagelog store`")
    })
}

impl Ledger {
    /// Has the objects live in a bucket from now on. Returns how many it had to upload.
    pub fn move_objects(&self, home: Home) -> Result<usize> {
        self.check_writable()?;
        let (_sole, _no_new_objects) = (self.claim_whole()?, self.objects.monopolise()?);
        let (id, url) = (self.rules()?.ledger().to_string(), home.bucket.to_string());
        match home.bucket.read_text(BUCKET_OWNER)? {
            Some(owner) if owner.trim() == id => {}
            _ if self.objects.home().is_some_and(|old| old.bucket.to_string() != url) => {
                return Err(Error::bad_input(format!("the objects are in another place than {url}"))
                    .hint("copy all that is there to the new one first, as with `aws s3 sync`"));
            }
            None if home.bucket.list("", 1)?.is_empty() => {
                home.bucket.write(BUCKET_OWNER, format!("{id}\n").into())?
            }
            _ => {
                return Err(Error::bad_input(format!("{url} holds files that are not this ledger's"))
                    .hint("name a prefix of its own"));
            }
        }
        let settings = crate::terminal::json_line(&Settings { url, cache_bytes: home.cache_bytes });
        let uploaded = Objects::of(&self.folder).living_in(home).upload_cached()?;
        files::replace(&self.folder.join(FILE), settings.as_bytes(), Durability::Synced).map(|()| uploaded)
    }
}

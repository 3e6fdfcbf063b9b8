//! Learns the digest of an image's configuration from containerd's store, which does not tell it.
//!
//! That digest is the only one that an image keeps when `docker save` and `docker load` move it between the two kinds
//! of store. To learn it, the whole image must be exported. So each answer is kept in the user's cache, where it cannot
//! grow stale: an id in that store is the digest of a manifest, which names the configuration.

use std::{fs, path::PathBuf};

use ledger_schema::body::{ImageResolved, OciDigest};

use super::{Engine, archive};
use crate::{
    base::{
        error::Result,
        notice,
        os::files::{self, Durability},
    },
    host::python,
};

impl Engine {
    /// Returns the digest of the configuration of an image that this engine has.
    pub(super) fn config_digest_of(&self, image: &ImageResolved) -> Result<OciDigest> {
        if let Some(digest) = image.config_digest.or_else(|| recall(image.id)) {
            return Ok(digest);
        }
        notice::note(format_args!(
            "reading {} once in full, to learn the digest of its configuration",
            image.reference
        ));
        let tar = self.reader_of(self.docker.export_image(&image.id.to_string()));
        let digest = archive::config_digest_in(tar, image.platform.as_deref())
            .map_err(|error| error.at(format_args!("the export of {}", image.reference)))?;
        remember(image.id, digest);
        Ok(digest)
    }
}

/// Returns the ids of the images that have been found to have this configuration. The engine may have lost any of them.
pub(super) fn known_ids(config: OciDigest) -> Vec<OciDigest> {
    let Some(folder) = folder() else { return Vec::new() };
    let mut ids = Vec::new();
    for file in files::entries_of(&folder) {
        if let Ok(digest) = file.file_name().unwrap_or_default().to_string_lossy().parse()
            && recall(OciDigest(digest)) == Some(config)
        {
            ids.push(OciDigest(digest));
        }
    }
    ids
}

fn recall(id: OciDigest) -> Option<OciDigest> {
    fs::read_to_string(folder()?.join(id.0.to_string())).ok()?.parse().ok()
}

/// A cache that cannot be written only costs another export.
fn remember(id: OciDigest, config: OciDigest) {
    let Some(folder) = folder() else { return };
    if files::create_folder(&folder).is_ok() {
        let _ =
            files::replace(&folder.join(id.0.to_string()), config.to_string().as_bytes(), Durability::Cached);
    }
}

/// One id may stand for an image for each platform, and hosts of several platforms may share a home folder.
fn folder() -> Option<PathBuf> {
    Some(python::cache_folder()?.join("images").join(std::env::consts::ARCH))
}

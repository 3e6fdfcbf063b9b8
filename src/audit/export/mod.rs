//! A ledger as static files: a C2SP tlog-tiles log, with `objects` beside it.
//!
//! Invariant: nothing that an export holds is believed. Each entry, hash and object is held against the
//! checkpoint, and each read has a limit on its length.

mod audit;
mod import;
mod since;
mod sink;
mod site;
mod tiles;
mod web;
mod write;

use std::{path::Path, sync::Arc};

use tempfile::TempDir;

pub use write::{Cargo, write};

use self::site::Site;
use crate::{
    base::{
        error::{Error, Result},
        os::files,
    },
    store::{
        ledger,
        ledger::{LONGEST_NOTE_BYTES, SignedCheckpoint},
        objects,
        objects::Objects,
    },
};

const CHECKPOINT: &str = "checkpoint";

pub struct Export {
    site: Arc<Site>,
    /// As it was when the export was opened.
    checkpoint: Vec<u8>,
    objects: Objects,
    /// Holds the objects that were fetched.
    _cache: TempDir,
}

impl Export {
    /// Whether a path is meant as an export, whole or not.
    pub fn is_at(path: &Path) -> bool {
        // A project may have a folder of that name.
        path.is_file()
            || (path.join("tile").is_dir()
                && (path.join(CHECKPOINT).is_file() || !path.join(files::OWN_PREFIX).is_dir()))
    }

    /// `place` is a folder, a zip file, a URL or a place in S3.
    pub fn open(place: &str) -> Result<Self> {
        let (site, cache) = (Arc::new(Site::open(place)?), files::temporary_in(&std::env::temp_dir())?);
        let checkpoint = site.get(CHECKPOINT, LONGEST_NOTE_BYTES)?.ok_or_else(|| match *site {
            Site::Folder(_) => Error::damaged("the checkpoint is missing")
                .old_hint("ask the export's owner for a whole copy"),
            _ => Error::bad_input(format!("there is no export at {place}: it has no checkpoint"))
                .old_hint("name the folder that `stagelog export` wrote"),
        })?;
        let remote = Arc::clone(&site);
        let objects = match &*site {
            Site::Folder(folder) => Objects::of(folder),
            _ => Objects::of(cache.path()).supplied_by(Arc::new(move |object, file| {
                remote.copy(&format!("objects/{}", objects::name(&object.digest)), object.size, file)
            })),
        };
        Ok(Self { site, checkpoint, objects, _cache: cache })
    }

    pub fn objects(&self) -> &Objects {
        &self.objects
    }

    fn claim(&self) -> Result<SignedCheckpoint> {
        SignedCheckpoint::parse(&self.checkpoint).map_err(ledger::invalid_checkpoint)
    }
}

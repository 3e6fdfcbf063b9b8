//! A ledger as static files: a C2SP tlog-tiles log, with `objects` beside it.
//!
//! Invariant: nothing that an export holds is believed. Each entry, hash and object is held against the
//! checkpoint, and each read has a limit on its length.

mod audit;
mod choice;
mod error;
mod import;
mod since;
mod sink;
mod site;
#[cfg(test)]
mod tests;
mod tiles;
mod web;
mod write;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use tempfile::TempDir;

pub use choice::ExportedObjects;
pub use error::{ExportReadError, ExportWriteError};
pub use write::write;

use self::{site::Site, tiles::Tiles};
use crate::{
    audit::verify::Checks,
    base::{error::Result, os::files},
    store::{
        ledger,
        ledger::{ExportView, LONGEST_NOTE_BYTES, Ledger, SignedCheckpoint, damage},
        objects,
        objects::Objects,
    },
};

/// The name of the checkpoint's file in an export.
const CHECKPOINT: &str = "checkpoint";
/// The name of the folder that holds an export's entries and hashes.
const TILES: &str = "tile";

/// An export that is open for reading. Nothing about it has been checked.
pub struct Export {
    /// The export's place, as the user named it.
    place: String,
    site: Arc<Site>,
    /// The checkpoint's file, as it was when the export was opened.
    checkpoint_bytes: Vec<u8>,
    objects: Objects,
    /// This folder holds the objects that were fetched, and all else that reading has to write.
    cache: TempDir,
}

impl Export {
    /// Says whether a path is meant as an export, whole or not.
    pub fn is_at(path: &Path) -> bool {
        if path.is_file() {
            return true;
        }
        // A project may happen to have a folder named `tile`, so in a project that alone is not enough.
        path.join(TILES).is_dir()
            && (path.join(CHECKPOINT).is_file() || !path.join(files::OWN_PREFIX).is_dir())
    }

    /// Opens the export in a folder, in a zip file, at a URL or in S3.
    pub fn open(place: &str) -> Result<Self> {
        let site = Arc::new(Site::open(place)?);
        let cache = files::temporary_in(&std::env::temp_dir())?;
        let Some(checkpoint_bytes) = site.get(CHECKPOINT, LONGEST_NOTE_BYTES)? else {
            let error = match *site {
                Site::Folder(_) => ExportReadError::MissingCheckpoint,
                _ => ExportReadError::NoExport { place: place.to_owned() },
            };
            return Err(error.into());
        };
        let objects = if let Site::Folder(folder) = &*site {
            Objects::of(folder).with_scratch_in(cache.path())
        } else {
            let site = Arc::clone(&site);
            Objects::of(cache.path()).supplied_by(Arc::new(move |object, file| {
                site.copy(&objects::path_from_top(&object.digest), object.size, file)
            }))
        };
        Ok(Self { place: place.to_owned(), site, checkpoint_bytes, objects, cache })
    }

    /// Audits the export, and opens it as a ledger that is only read. Its log is copied to a temporary folder, and
    /// its objects are read from the export. A file of the user's that is in the way goes to the folder `shelf`.
    pub fn into_ledger(self, shelf: PathBuf) -> Result<Ledger> {
        let (_keyring, checkpoint) = self.verify(&Checks::default(), |_| Ok(()))?.into_parts()?;
        let folder = self.cache.path().join("ledger");
        Ledger::assemble(&folder, self.lines_under(&checkpoint), &checkpoint.note, |_| Ok(()))?;
        let view = ExportView { place: self.place, shelf, cache: self.cache };
        Ok(Ledger::of_export(folder, self.objects, view))
    }

    /// Fetches the entries again after an audit. A server could answer otherwise the second time, so they are held
    /// against the checkpoint again.
    fn lines_under(&self, checkpoint: &SignedCheckpoint) -> impl Iterator<Item = Result<Vec<u8>>> {
        let lines = Tiles::of(&self.site, checkpoint.head).lines(0).map(|line| Ok(line?.bytes));
        damage::giving(checkpoint.head, lines)
    }

    pub fn objects(&self) -> &Objects {
        &self.objects
    }

    /// Parses the checkpoint. Its signatures are not checked.
    fn checkpoint(&self) -> Result<SignedCheckpoint> {
        SignedCheckpoint::parse(&self.checkpoint_bytes).map_err(ledger::invalid_checkpoint)
    }
}

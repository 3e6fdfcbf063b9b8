//! Presents a stage's inputs and outputs to the comparison of files, which knows of no store.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use ledger_schema::{Artifact, ObjectRef, ObjectType};

use crate::{
    base::error::Result,
    formats::diff::{Side, StoredFiles},
    store::objects::{Objects, Scan},
};

/// Returns the file or folder that a scan found at `place`.
pub fn scanned(scan: &Scan, place: &Path) -> Side {
    Side::at(place, scan.manifest.clone())
}

/// Returns a recorded file or folder, as the store has it. Each object is rehashed before it is read.
pub fn stored(artifact: &Artifact, objects: &Objects) -> Result<Side> {
    let manifest = objects.describe(artifact)?.manifest;
    Ok(Side::in_store(Arc::new(objects.clone()), artifact.object(), manifest))
}

impl StoredFiles for Objects {
    fn checked_path(&self, object: &ObjectRef) -> Result<PathBuf> {
        if object.r#type == ObjectType::Tree {
            self.check(object)?;
        }
        self.checked_file(object)
    }
}

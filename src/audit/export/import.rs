//! Makes a working ledger of an export.
//!
//! Invariant: an import reads whatever an export writes. An export leaves out the files of older runs, those that
//! `gc` dropped and those that were never stored, so an absent object is counted and stops nothing. But an object
//! that cannot be fetched or read is never taken for an absent one.

use std::{collections::HashSet, path::Path};

use ledger_schema::{ObjectRef, ObjectType};
use rayon::prelude::*;

use super::{Export, ExportReadError};
use crate::{
    audit::verify::Checks,
    base::error::Result,
    store::{
        ledger::{Inventory, Ledger},
        objects::{ObjectError, Objects},
    },
};

/// What an import has brought.
pub struct Imported {
    pub events: u64,
    pub objects: usize,
    /// The number of objects that events refer to, and that the export lacks.
    pub absent: usize,
}

/// The objects that the events of an export refer to.
#[derive(Default)]
struct WantedObjects {
    all: HashSet<ObjectRef>,
    /// The files that the export must have, because it has listed them for a replay.
    promised: HashSet<ObjectRef>,
}

impl Export {
    /// Makes a ledger in `folder`. Nothing is left there unless the export passes `checks` and its objects are sound.
    pub fn import(&self, folder: &Path, checks: &Checks) -> Result<Imported> {
        if Ledger::exists(folder) {
            return Err(ExportReadError::LedgerInTheWay { folder: folder.to_owned() }.into());
        }
        let mut inventory = Inventory::default();
        let audit = self.verify(checks, |logged| {
            inventory.note(logged);
            Ok(())
        })?;
        let (_keyring, checkpoint) = audit.into_parts()?;

        let wanted = self.wanted_objects(&inventory)?;
        let present = self.present_among(&wanted)?;
        // Each file is hashed once, as it is copied.
        let copy_objects = |store: &Objects| {
            let batch = store.batch();
            present.par_iter().try_for_each(|object| batch.put_from(&self.objects, object))?;
            batch.commit()
        };
        let was_made =
            Ledger::assemble(folder, self.lines_under(&checkpoint), &checkpoint.note, copy_objects)?;
        if !was_made {
            return Err(ExportReadError::LedgerInTheWay { folder: folder.to_owned() }.into());
        }
        let absent = wanted.all.len() - present.len();
        Ok(Imported { events: checkpoint.head.size, objects: present.len(), absent })
    }

    /// Returns every object that an event refers to, with the files of each folder whose manifest is there.
    fn wanted_objects(&self, inventory: &Inventory) -> Result<WantedObjects> {
        let promising = promising_manifests(inventory)?;
        let mut wanted = WantedObjects::default();
        let mut expanded = HashSet::new();
        for mention in &inventory.mentions {
            let object = mention.object;
            wanted.all.insert(object);
            let is_stored_folder = mention.whole && object.r#type == ObjectType::Tree;
            // Many events may name one folder, whose manifest is read only once.
            if !is_stored_folder || !expanded.insert(object) {
                continue;
            }
            // An export may leave out a manifest, and then the folder's files are unknown.
            if !self.objects.is_present(&object)? {
                continue;
            }
            let parts = self.objects.parts(&object)?;
            if promising.contains(&object) {
                wanted.promised.extend(&parts);
            }
            wanted.all.extend(parts);
        }
        Ok(wanted)
    }

    /// Fetches objects on all cores, and returns those that the export has. It fails if a promised one is absent.
    fn present_among(&self, wanted: &WantedObjects) -> Result<Vec<ObjectRef>> {
        wanted
            .all
            .par_iter()
            .filter_map(|object| match self.objects.is_present(object) {
                Ok(true) => Some(Ok(*object)),
                Ok(false) if wanted.promised.contains(object) => {
                    Some(Err(ObjectError::Missing { digest: object.digest }.into()))
                }
                Ok(false) => None,
                Err(error) => Some(Err(error)),
            })
            .collect()
    }
}

/// Returns the manifests that an export holds only together with their files: those of the folders that a replay
/// needs, and that no other event names.
///
/// For any other event, such as one of an older run, an export takes the manifest alone. That manifest stays if the
/// export is later brought up to date without objects, even if a newer run has written the same folder again.
fn promising_manifests(inventory: &Inventory) -> Result<HashSet<ObjectRef>> {
    let needed_events: HashSet<u64> = inventory.kept(1, None)?.map(|mention| mention.index).collect();
    let mut with_files = HashSet::new();
    let mut alone = HashSet::new();
    for mention in &inventory.mentions {
        if mention.whole && needed_events.contains(&mention.index) {
            with_files.insert(mention.object);
        } else {
            alone.insert(mention.object);
        }
    }
    Ok(&with_files - &alone)
}

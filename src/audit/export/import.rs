//! Makes a working ledger of an export.
//!
//! Invariant: an import reads whatever an export writes. An export leaves out the files of older runs, those that
//! `gc` dropped and those that were never stored, so an absent object is counted and stops nothing. But an object
//! that cannot be fetched or read is never taken for an absent one.

use std::path::Path;

use ledger_schema::{ObjectRef, ObjectType};
use rayon::prelude::*;

use super::{Export, ExportReadError};
use crate::{
    audit::verify::{Checks, error::VerifyError, objects},
    base::error::Result,
    store::{
        ledger::{Inventory, Ledger},
        objects::{ObjectError, Objects},
        temporary_map::TemporarySet,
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
    all: TemporarySet<ObjectRef>,
    /// The files that the export must have, because it has listed them for a replay.
    promised: TemporarySet<ObjectRef>,
}

/// The objects that an export has of those that its events refer to.
#[derive(Default)]
struct PresentObjects {
    objects: TemporarySet<ObjectRef>,
    present_count: usize,
    absent_count: usize,
}

impl Export {
    /// Makes a ledger in `folder`. Nothing is left there unless the export passes `checks` and its objects are sound.
    pub fn import(&self, folder: &Path, checks: &Checks) -> Result<Imported> {
        self.make_ledger(folder, checks).map_err(|error| {
            // No ledger was made that `repair` could mend.
            if objects::is_repairable(&error) {
                VerifyError::NotOursToRepair { source: error }.into()
            } else {
                error
            }
        })
    }

    fn make_ledger(&self, folder: &Path, checks: &Checks) -> Result<Imported> {
        if Ledger::exists(folder) {
            return Err(ExportReadError::LedgerInTheWay { folder: folder.to_owned() }.into());
        }
        let mut inventory = Inventory::default();
        let audit = self.verify(checks, |logged| inventory.note(logged))?;
        let (_keyring, checkpoint) = audit.into_parts()?;

        let found = self.present_among(&self.wanted_objects(&inventory)?)?;
        // Each file is hashed once, as it is copied.
        let copy_objects = |store: &Objects| {
            for page in found.objects.key_pages() {
                let batch = store.batch();
                page?.par_iter().try_for_each(|object| batch.put_from(&self.objects, object))?;
                batch.commit()?;
            }
            Ok(())
        };
        let was_made =
            Ledger::assemble(folder, self.lines_under(&checkpoint), &checkpoint.note, copy_objects)?;
        if !was_made {
            return Err(ExportReadError::LedgerInTheWay { folder: folder.to_owned() }.into());
        }
        Ok(Imported {
            events: checkpoint.head.size,
            objects: found.present_count,
            absent: found.absent_count,
        })
    }

    /// Returns every object that an event refers to, with the files of each folder whose manifest is there.
    fn wanted_objects(&self, inventory: &Inventory) -> Result<WantedObjects> {
        let for_replay = inventory.needed_for_replay()?;
        let mut wanted = WantedObjects::default();
        let mut whole_folders = TemporarySet::default();
        // An export may have the manifest of these folders without their files. It takes a manifest alone for an event
        // that no replay needs, such as one of an older run. That manifest stays if the export is later brought up to
        // date without objects, even if a newer run has written the same folder again.
        let mut may_lack_files = TemporarySet::default();
        for mention in inventory.mentions() {
            let mention = mention?;
            wanted.all.add(&mention.object)?;
            if mention.object.r#type != ObjectType::Tree {
                continue;
            }
            if mention.whole {
                whole_folders.add(&mention.object)?;
            }
            let needs_files = mention.whole && for_replay.contains(&mention);
            if !needs_files {
                may_lack_files.add(&mention.object)?;
            }
        }

        for folder in whole_folders.keys() {
            let folder = folder?;
            // An export may leave out a manifest, and then the folder's files are unknown.
            if !self.objects.is_present(&folder)? {
                continue;
            }
            let promises_files = !may_lack_files.contains(&folder)?;
            for part in self.objects.parts(&folder)? {
                wanted.all.add(&part)?;
                if promises_files {
                    wanted.promised.add(&part)?;
                }
            }
        }
        Ok(wanted)
    }

    /// Fetches objects on all cores, and returns those that the export has. It fails if a promised one is absent.
    fn present_among(&self, wanted: &WantedObjects) -> Result<PresentObjects> {
        let mut found = PresentObjects::default();
        for page in wanted.all.key_pages() {
            let page = page?;
            let answers = page.par_iter().map(|object| self.objects.is_present(object));
            let answers: Vec<bool> = answers.collect::<Result<_>>()?;
            for (object, is_present) in page.iter().zip(answers) {
                if is_present {
                    found.objects.add(object)?;
                    found.present_count += 1;
                } else if wanted.promised.contains(object)? {
                    return Err(ObjectError::Missing { digest: object.digest }.into());
                } else {
                    found.absent_count += 1;
                }
            }
        }
        Ok(found)
    }
}

//! Makes a working ledger of an export.

use std::{collections::HashSet, path::Path};

use ledger_schema::{ObjectRef, ObjectType};
use rayon::prelude::*;

use super::{Export, ExportReadError, tiles::Tiles};
use crate::{
    audit::verify::Checks,
    base::error::{ErrorKind, Result},
    store::{
        ledger::{Inventory, Ledger, damage},
        objects::Objects,
    },
};

/// What an import has brought.
pub struct Imported {
    pub events: u64,
    pub objects: usize,
    /// The number of objects that events refer to, and that the export lacks.
    pub absent: usize,
}

impl Export {
    /// Makes a ledger in `folder`. Nothing is written unless the export passes `checks`.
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

        let wanted = self.mentioned_objects(&inventory)?;
        let present = self.present_among(&wanted)?;
        present.par_iter().try_for_each(|object| self.objects.audit(object))?;
        self.check_needed_folders(&inventory)?;
        let copy_objects = |store: &Objects| {
            let batch = store.batch();
            present.par_iter().try_for_each(|object| batch.put_from(&self.objects, object))?;
            batch.commit()
        };

        // The entries are fetched a second time, and a server could answer otherwise then. So they are held against
        // the checkpoint again.
        let lines = Tiles::of(&self.site, checkpoint.head).lines(0).map(|line| Ok(line?.bytes));
        let lines = damage::giving(checkpoint.head, lines);
        let was_made = Ledger::assemble(folder, lines, &checkpoint.note, copy_objects)?;
        if !was_made {
            return Err(ExportReadError::LedgerInTheWay { folder: folder.to_owned() }.into());
        }
        let absent = wanted.len() - present.len();
        Ok(Imported { events: checkpoint.head.size, objects: present.len(), absent })
    }

    /// Returns every object that an event refers to, with the files of those that are folders.
    fn mentioned_objects(&self, inventory: &Inventory) -> Result<HashSet<ObjectRef>> {
        let mut objects = HashSet::new();
        let mut expanded = HashSet::new();
        for mention in &inventory.mentions {
            objects.insert(mention.object);
            // Many events may name one folder, whose manifest is read only once.
            if !mention.whole || !expanded.insert(mention.object) {
                continue;
            }
            match self.objects.parts(&mention.object) {
                Ok(parts) => objects.extend(parts),
                // Damage of any sort stops the import.
                Err(error) if error.kind() == ErrorKind::Damaged => return Err(error),
                // An export may leave out a manifest, and then the folder's files are unknown.
                Err(_) => {}
            }
        }
        Ok(objects)
    }

    /// Refuses an export that has the manifest of a folder which a replay needs, but lacks one of its files.
    ///
    /// Of any other folder, such as the output of an older run, an honest export has only the manifest.
    fn check_needed_folders(&self, inventory: &Inventory) -> Result<()> {
        let mut checked = HashSet::new();
        for mention in inventory.kept(1, None)? {
            let is_whole_folder = mention.whole && mention.object.r#type == ObjectType::Tree;
            if is_whole_folder
                && checked.insert(mention.object)
                && self.objects.is_present(&mention.object)?
            {
                self.objects.check(&mention.object)?;
            }
        }
        Ok(())
    }

    /// Fetches objects on all cores, and returns those that the export has.
    fn present_among(&self, wanted: &HashSet<ObjectRef>) -> Result<Vec<ObjectRef>> {
        wanted
            .par_iter()
            .filter_map(|object| match self.objects.is_present(object) {
                Ok(true) => Some(Ok(*object)),
                Ok(false) => None,
                Err(error) => Some(Err(error)),
            })
            .collect()
    }
}

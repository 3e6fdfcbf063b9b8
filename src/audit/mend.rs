//! Puts lost and damaged objects back from the project's files.

use std::collections::{BTreeSet, HashSet};

use ledger_schema::{ObjectRef, ObjectType, StagePath, manifest};

use super::verify::{Checks, objects::survey};
use crate::{
    base::{
        error::{Error, Result},
        os::files,
        project::Project,
    },
    store::{
        ledger::{Ledger, inventory::Inventory},
        objects::{Scanner, Selection},
    },
};

impl Ledger {
    /// Adds a line to `done` for each thing done, and returns what is still wrong.
    pub fn repair_objects(&self, project: &Project, done: &mut Vec<String>) -> Result<Vec<Error>> {
        let mut inventory = Inventory::default();
        let audit = self.verify(&Checks::default(), |logged| {
            inventory.note(logged);
            Ok(())
        })?;
        audit.passed()?;
        // A manifest that comes back may show that files are missing too.
        loop {
            let faults = survey(&inventory, self.objects()).faults;
            for fault in &faults {
                self.shelve_object(&fault.object, done)?;
            }
            let mut wanted: HashSet<_> = faults.iter().map(|fault| fault.object).collect();
            self.refill_from_cache(&mut wanted, done)?;
            let mentions = faults.iter().flat_map(|fault| &fault.mentions);
            for path in mentions.filter_map(|mention| mention.path.as_ref()).collect::<BTreeSet<_>>() {
                self.refill(path, project, &mut wanted, done)?;
            }
            if wanted.len() == faults.len() {
                let hint = "no file of the project has its bytes; copy it from a backup, or run the stage with --force";
                return Ok(survey(&inventory, self.objects())
                    .faults
                    .iter()
                    .map(|fault| fault.explained().old_hint(hint))
                    .collect());
            }
        }
    }

    /// Moves what stands under an object's name aside, unless it has that digest.
    pub(super) fn shelve_object(&self, object: &ObjectRef, done: &mut Vec<String>) -> Result<()> {
        let path = self.objects().path(&object.digest);
        let is_sound = || {
            path.is_file()
                && crate::base::hashing::hash_file(&path).is_ok_and(|found| found.digest == object.digest)
        };
        if files::occupied(&path) && !is_sound() {
            let kept = files::set_aside(&path, &self.shelf())?;
            done.push(format!("kept the damaged object {:.12} at {}", object.digest, kept.display()));
        }
        Ok(())
    }

    /// Of a bucket's objects, the folder may have sound copies.
    fn refill_from_cache(&self, wanted: &mut HashSet<ObjectRef>, done: &mut Vec<String>) -> Result<()> {
        let Some(home) = self.objects().home() else { return Ok(()) };
        for object in wanted.extract_if(|object| self.objects().path(&object.digest).exists()) {
            home.upload([(&object.digest, &*self.objects().path(&object.digest))].into_iter())?;
            done.push(format!("restored object {:.12} from the cache", object.digest));
        }
        Ok(())
    }

    fn refill(
        &self,
        path: &StagePath,
        project: &Project,
        wanted: &mut HashSet<ObjectRef>,
        done: &mut Vec<String>,
    ) -> Result<()> {
        let (place, batch) = (project.locate(path), self.objects().mending_batch());
        let Ok(Some(scan)) = Scanner::new(&Selection::default()).scan(path, &place) else { return Ok(()) };
        for (object, file) in scan.files(&place).filter(|(object, _)| wanted.remove(object)) {
            batch.put_file(&file, &object)?;
            done.push(format!("restored object {:.12} from {}", object.digest, file.display()));
        }
        if let Some(entries) = scan.manifest.as_ref().filter(|_| wanted.remove(&scan.artifact.object())) {
            batch.put_bytes(ObjectType::Tree, &manifest::encode(entries))?;
            done.push(format!("restored the manifest of {path}"));
        }
        batch.commit()
    }
}

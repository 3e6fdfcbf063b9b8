//! Puts lost and damaged objects back from the project's files, and from what was set aside.

use std::collections::{BTreeSet, HashSet};

use ledger_schema::{ObjectRef, ObjectType, StagePath, manifest};
use walkdir::WalkDir;

use super::{
    repair::{RepairAction, RepairError},
    verify::{
        Checks,
        objects::{ObjectFault, survey},
    },
};
use crate::{
    base::{
        error::{Error, Result},
        hashing,
        os::files,
        project::Project,
    },
    store::{
        ledger::Ledger,
        objects::{Scanner, Selection},
    },
};

impl Ledger {
    /// Restores the objects that it can, adds each thing that it does to `done`, and returns what is still wrong.
    pub fn repair_objects(&self, project: &Project, done: &mut Vec<RepairAction>) -> Result<Vec<Error>> {
        let inventory = self.audited_inventory(&Checks::default())?;
        // A manifest that comes back may show that files are missing too, so this goes on while it helps.
        loop {
            let faults = survey(&inventory, self.objects())?.faults;
            let restored = self.restore_objects(&faults, project, done)?;
            if restored == 0 {
                break;
            }
        }
        // The damaged objects have been shelved since the last survey, and so are reported as missing.
        let faults = survey(&inventory, self.objects())?.faults;
        Ok(faults.iter().map(|fault| RepairError::ObjectLost { source: fault.explained() }.into()).collect())
    }

    /// Returns how many of the faulty objects it could restore.
    fn restore_objects(
        &self,
        faults: &[ObjectFault],
        project: &Project,
        done: &mut Vec<RepairAction>,
    ) -> Result<usize> {
        for fault in faults {
            self.shelve_object(&fault.object, done)?;
        }
        let mut wanted: HashSet<_> = faults.iter().map(|fault| fault.object).collect();
        self.restore_from_cache(&mut wanted, done)?;

        let paths: BTreeSet<_> = faults.iter().flat_map(|fault| &fault.referrers.paths).collect();
        for path in paths {
            self.restore_from_project(path, project, &mut wanted, done)?;
        }
        self.restore_from_shelf(&mut wanted, done)?;
        Ok(faults.len() - wanted.len())
    }

    /// Stores whichever of the `wanted` objects are among the files that were set aside, and takes them off that list.
    fn restore_from_shelf(
        &self,
        wanted: &mut HashSet<ObjectRef>,
        done: &mut Vec<RepairAction>,
    ) -> Result<()> {
        let lengths: HashSet<u64> = wanted.iter().map(|object| object.size).collect();
        let batch = self.objects().mending_batch();
        // What cannot be read has nothing to give.
        for entry in WalkDir::new(self.shelf()).into_iter().flatten() {
            let may_be_wanted =
                entry.metadata().is_ok_and(|found| found.is_file() && lengths.contains(&found.len()));
            if may_be_wanted
                && let Ok(object) = hashing::hash_file(entry.path())
                && wanted.remove(&object)
            {
                batch.put_file(entry.path(), &object)?;
                done.push(RepairAction::RestoredFromFile { digest: object.digest, file: entry.into_path() });
            }
        }
        batch.commit()
    }

    /// Moves what stands under an object's name aside, unless it has that digest.
    pub(super) fn shelve_object(&self, object: &ObjectRef, done: &mut Vec<RepairAction>) -> Result<()> {
        let path = self.objects().path(&object.digest);
        if !files::occupied(&path) {
            return Ok(());
        }
        let is_sound =
            path.is_file() && hashing::hash_file(&path).is_ok_and(|found| found.digest == object.digest);
        if !is_sound {
            let kept = files::set_aside(&path, &self.shelf())?;
            done.push(RepairAction::ShelvedObject { digest: object.digest, kept });
        }
        Ok(())
    }

    /// Uploads the objects that a bucket has lost and that the local cache still has. The damaged copies in the
    /// cache must have been shelved.
    fn restore_from_cache(
        &self,
        wanted: &mut HashSet<ObjectRef>,
        done: &mut Vec<RepairAction>,
    ) -> Result<()> {
        let Some(home) = self.objects().home() else { return Ok(()) };
        for object in wanted.extract_if(|object| self.objects().path(&object.digest).exists()) {
            let cached = self.objects().path(&object.digest);
            home.upload([(&object.digest, cached.as_path())].into_iter())?;
            done.push(RepairAction::RestoredFromCache { digest: object.digest });
        }
        Ok(())
    }

    /// Stores whichever of the `wanted` objects the project has at `path`, and takes them off that list.
    fn restore_from_project(
        &self,
        path: &StagePath,
        project: &Project,
        wanted: &mut HashSet<ObjectRef>,
        done: &mut Vec<RepairAction>,
    ) -> Result<()> {
        let place = project.locate(path);
        let batch = self.objects().mending_batch();
        // A path that is gone or unreadable has nothing to give, and another path still may.
        let Ok(Some(scan)) = Scanner::new(&Selection::default()).scan(path, &place) else { return Ok(()) };
        for (object, file) in scan.files(&place) {
            if wanted.remove(&object) {
                batch.put_file(&file, &object)?;
                done.push(RepairAction::RestoredFromFile { digest: object.digest, file });
            }
        }
        if let Some(entries) = &scan.manifest
            && wanted.remove(&scan.artifact.object())
        {
            batch.put_bytes(ObjectType::Tree, &manifest::encode(entries))?;
            done.push(RepairAction::RestoredManifest { path: path.clone() });
        }
        batch.commit()
    }
}

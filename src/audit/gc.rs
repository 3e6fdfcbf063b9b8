//! Drops the objects that no event needs any more, once an audit has shown which those are.
//!
//! Invariant: an object goes only after the event that says so is durable. So no crash leaves one missing without a
//! word.
//!
//! Invariant: a folder's manifest stays while any event refers to it. Lineage needs it, and it is small.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fs,
    path::{Path, PathBuf},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use ledger_schema::{
    Digest, Draft, ObjectRef, ObjectType, StageName, StagePath, Time, body::ObjectsCollected,
};

use super::{room::LedgerRoom, verify::Checks};
use crate::{
    base::{
        error::{ErrorKind, Fact, Result},
        os::{files, files::OWN_PREFIX},
    },
    store::{
        ledger::{Inventory, Ledger, Retention, Writer},
        objects::{self, Scan},
        shelf::{Shelf, ShelfEntry},
        temporary_map::{TemporaryMap, TemporarySet},
    },
};

/// So many digests fit into an entry.
const OBJECTS_PER_EVENT: usize = 800;

#[derive(Debug, thiserror::Error)]
pub enum GcError {
    #[error("the bucket belongs to another copy of this ledger, which may need what this one would drop")]
    BucketOfAnotherCopy,
}

impl Fact for GcError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Unavailable
    }
}

/// What `gc` has dropped and kept, or would.
pub struct Collection {
    pub dropped: Vec<DroppedObject>,
    pub kept: ObjectTally,
    /// Those of the kept objects that only the age of their events keeps. They are counted only if nothing is dropped.
    pub kept_for_age: ObjectTally,
    /// The files and folders that killed processes left.
    pub litter: Vec<PathBuf>,
    /// What was set aside, and has all its bytes among the kept objects.
    pub cleared: Vec<ShelfEntry>,
    /// What was set aside, and may be the only copy.
    pub still_set_aside: Vec<ShelfEntry>,
}

pub struct DroppedObject {
    pub digest: Digest,
    pub bytes: u64,
    /// The stages of which an older run cannot be replayed or restored without it.
    pub stages: BTreeSet<StageName>,
}

/// A number of objects, and their total length.
#[derive(Clone, Copy, Default)]
pub struct ObjectTally {
    pub objects: usize,
    pub bytes: u64,
}

impl ObjectTally {
    pub(super) fn add(&mut self, bytes: u64) {
        self.objects += 1;
        self.bytes += bytes;
    }
}

impl Collection {
    pub fn dropped_in_all(&self) -> ObjectTally {
        ObjectTally {
            objects: self.dropped.len(),
            bytes: self.dropped.iter().map(|object| object.bytes).sum(),
        }
    }

    /// Counts the dropped objects of each stage. One that several stages used counts for each.
    pub fn dropped_by_stage(&self) -> BTreeMap<&StageName, ObjectTally> {
        let mut tallies = BTreeMap::<_, ObjectTally>::new();
        for object in &self.dropped {
            for stage in &object.stages {
                tallies.entry(stage).or_default().add(object.bytes);
            }
        }
        tallies
    }
}

impl Ledger {
    /// Drops the objects that `rule` does not keep. With no writer, it only says what would go.
    /// It also returns what takes the room afterwards.
    pub fn collect(&self, rule: Retention, writer: Option<&Writer<'_>>) -> Result<(Collection, LedgerRoom)> {
        self.check_local()?;
        // Both are held to the end, so that nobody comes to need an object between its choice and its removal.
        let (_no_new_objects, holds) = self.objects().monopolise()?;
        let _no_server = match writer {
            Some(_) => Some(self.reserve_whole()?),
            None => None,
        };
        if !self.owns_its_objects()? {
            return Err(GcError::BucketOfAnotherCopy.into());
        }
        if let Some(writer) = writer {
            // A dead writer's last events may refer to objects, and count once they are recovered.
            writer.recover()?;
        }
        // After a rollback, the objects of the lost events would look unused. The seal shows one.
        let inventory = self.audited_inventory(&Checks { seal: true, ..Checks::default() })?;
        let needed = self.needed_objects(&inventory, rule)?;

        let mut kept = ObjectTally::default();
        let mut needed_lengths = TemporaryMap::default();
        let mut dropped = Vec::new();
        for stored in self.objects().list()?.iter() {
            let (digest, bytes) = stored?;
            if needed.contains(&digest)? {
                kept.add(bytes);
                needed_lengths.insert(&digest, &bytes)?;
            } else if holds.objects.contains(&digest) {
                // A running stage holds objects that no event refers to yet.
                kept.add(bytes);
            } else {
                dropped.push(DroppedObject { digest, bytes, stages: BTreeSet::new() });
            }
        }
        let mut kept_for_age = ObjectTally::default();
        if !dropped.is_empty() {
            self.note_stages(&mut dropped, &inventory)?;
        } else if !rule.within.is_zero() {
            kept_for_age = self.kept_only_for_age(&needed_lengths, &inventory, rule)?;
        }
        let mut litter = holds.litter;
        litter.extend(self.abandoned_drafts());

        let (cleared, still_set_aside) =
            self.set_aside().into_iter().partition(|entry| self.keeps_copy_of(entry, &needed));

        // This may need room in `TMPDIR`, so it must fail, if at all, before anything is dropped.
        let stages = self.room_of_stages(&inventory, needed_lengths)?;
        let collection = Collection { dropped, kept, kept_for_age, litter, cleared, still_set_aside };
        if let Some(writer) = writer {
            self.carry_out(&collection, rule, writer)?;
        }
        Ok((collection, self.room(stages)?))
    }

    /// Returns every manifest, and all objects of the pinned runs and of the events that `rule` keeps.
    fn needed_objects(&self, inventory: &Inventory, rule: Retention) -> Result<TemporarySet<Digest>> {
        let kept_mentions = inventory.kept(rule.runs, start_of_last(rule.within))?;
        let mut needed = TemporarySet::default();
        let mut kept_folders = TemporarySet::default();
        for mention in inventory.mentions() {
            let mention = mention?;
            let is_kept = kept_mentions.contains(&mention) || inventory.pinned.contains(&mention.run);
            if is_kept || mention.object.r#type == ObjectType::Tree {
                needed.add(&mention.object.digest)?;
            }
            if is_kept && mention.is_of_whole_folder() {
                kept_folders.add(&mention.object)?;
            }
        }
        for folder in kept_folders.keys() {
            let parts = match self.objects().parts(&folder?) {
                Ok(parts) => parts,
                // Whether a manifest is out of reach or damaged, nothing says which files are still needed.
                Err(error) if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Damaged) => {
                    return Err(error.at("nothing was dropped"));
                }
                Err(error) => return Err(error),
            };
            for part in parts {
                needed.add(&part.digest)?;
            }
        }
        Ok(needed)
    }

    /// Counts those of the `needed` objects, each with its length, that `rule` would not keep if they were older.
    fn kept_only_for_age(
        &self,
        needed: &TemporaryMap<Digest, u64>,
        inventory: &Inventory,
        rule: Retention,
    ) -> Result<ObjectTally> {
        let needed_at_any_age =
            self.needed_objects(inventory, Retention { within: Duration::ZERO, ..rule })?;
        let mut tally = ObjectTally::default();
        for object in needed.iter() {
            let (digest, bytes) = object?;
            if !needed_at_any_age.contains(&digest)? {
                tally.add(bytes);
            }
        }
        Ok(tally)
    }

    /// Says whether the store has a sound copy of all that was set aside as `entry`, and keeps it as `needed`.
    fn keeps_copy_of(&self, entry: &ShelfEntry, needed: &TemporarySet<Digest>) -> bool {
        // If the set cannot be read, the entry stays.
        let is_needed = |digest: &Digest| needed.contains(digest).unwrap_or(false);
        // A scan would describe a link's target, and not the link.
        if entry.kept_at.is_symlink() {
            return false;
        }
        let Ok(Some(scan)) = Scan::of_everything(&StagePath::project(), &entry.kept_at) else { return false };
        // Only a stored manifest has a copy of the links in a folder.
        if scan.links().next().is_some() && !is_needed(&scan.artifact.digest) {
            return false;
        }
        let mut files = scan.files(Path::new("")).filter(|(_, name)| !objects::is_in_python_cache(name));
        files.all(|(file, _)| is_needed(&file.digest) && self.objects().audit(&file).is_ok())
    }

    /// Notes in each dropped object the stages that used it.
    fn note_stages(&self, dropped: &mut [DroppedObject], inventory: &Inventory) -> Result<()> {
        let mut stages_of_dropped: HashMap<_, _> =
            dropped.iter_mut().map(|object| (object.digest, &mut object.stages)).collect();
        // A stage mostly refers to the same folders run after run, and each manifest is read only once.
        let mut stages_of_folder = TemporaryMap::<ObjectRef, BTreeSet<StageName>>::default();
        for mention in inventory.mentions() {
            let mention = mention?;
            let Some(stage) = mention.stage.clone() else { continue };
            if mention.is_of_whole_folder() {
                let mut stages = stages_of_folder.get(&mention.object)?.unwrap_or_default();
                if stages.insert(stage) {
                    stages_of_folder.insert(&mention.object, &stages)?;
                }
            } else if let Some(stages) = stages_of_dropped.get_mut(&mention.object.digest) {
                stages.insert(stage);
            }
        }
        for entry in stages_of_folder.iter() {
            let (folder, users) = entry?;
            for part in self.objects().parts(&folder).unwrap_or_default() {
                if let Some(stages) = stages_of_dropped.get_mut(&part.digest) {
                    stages.extend(users.iter().cloned());
                }
            }
        }
        Ok(())
    }

    /// Returns the files that were to replace the checkpoint or the seal when their process was killed.
    fn abandoned_drafts(&self) -> Vec<PathBuf> {
        let Ok(listing) = fs::read_dir(self.folder()) else { return Vec::new() };
        let drafts =
            listing.flatten().filter(|entry| entry.file_name().to_string_lossy().starts_with(OWN_PREFIX));
        drafts.map(|entry| entry.path()).filter(|path| objects::is_abandoned(path)).collect()
    }

    fn carry_out(&self, collection: &Collection, rule: Retention, writer: &Writer<'_>) -> Result<()> {
        // The events come first. A crash after them leaves objects that the next `gc` drops again.
        let drafts = collection.dropped.chunks(OBJECTS_PER_EVENT).map(|objects| announcement(objects, rule));
        writer.append(drafts.collect())?;

        let digests: Vec<_> = collection.dropped.iter().map(|object| object.digest).collect();
        self.objects().remove(&digests)?;
        for path in &collection.litter {
            files::remove(path);
        }
        let shelf = Shelf::at(self.shelf());
        for entry in &collection.cleared {
            shelf.discard(&entry.kept_at);
        }
        Ok(())
    }
}

/// Returns the time that lies `span` back, or `None` for a span of zero, which keeps nothing for its age.
fn start_of_last(span: Duration) -> Option<Time> {
    if span.is_zero() {
        return None;
    }
    let start = SystemTime::now().checked_sub(span).unwrap_or(UNIX_EPOCH).max(UNIX_EPOCH);
    start.try_into().ok()
}

/// Drafts the event which says that `objects` were dropped under `rule`.
fn announcement(objects: &[DroppedObject], rule: Retention) -> Draft {
    let body = ObjectsCollected::builder()
        .objects(objects.iter().map(|object| object.digest).collect())
        .bytes(objects.iter().map(|object| object.bytes).sum())
        .keep_runs(rule.runs)
        .keep_within_ms(rule.within.as_millis() as u64)
        .build();
    Draft::witnessed(&body.into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::ledger::testing::{self, TestLedger};

    const RULE: Retention = Retention { runs: 1, within: Duration::ZERO };

    #[test]
    fn an_unused_object_goes_with_an_event_and_a_dry_run_drops_nothing() {
        let test = TestLedger::with_events(1);
        let used = test.store(b"used");
        let unused = test.store(b"not used");
        test.refer_to(used);

        let (planned, _) = test.ledger.collect(RULE, None).unwrap();
        assert_eq!(planned.dropped.iter().map(|object| object.digest).collect::<Vec<_>>(), [unused.digest]);
        assert_eq!((planned.kept.objects, planned.kept.bytes), (1, 4));
        assert!(test.ledger.objects().has(&unused));

        test.ledger.collect(RULE, Some(&test.writer())).unwrap();
        assert!(test.ledger.objects().has(&used) && !test.ledger.objects().has(&unused));
        assert!(test.lines()[2].contains(ObjectsCollected::KIND));
    }

    #[test]
    fn nothing_is_chosen_from_a_ledger_that_was_rolled_back() {
        let test = TestLedger::with_events(2);
        let old_lines = test.lines();
        test.append(testing::drafts(1));
        test.rewrite_and_sign(&old_lines);
        assert_eq!(test.ledger.collect(RULE, None).err().unwrap().kind(), ErrorKind::Damaged);
    }
}

//! Chooses which objects to pack, and which checkpoint each is stored against. Only the log knows their order.

use std::collections::{HashMap, HashSet};

use ledger_schema::{Digest, ObjectRef, ObjectType, StageName, manifest::Node};

use super::{gc::ObjectTally, verify::Checks};
use crate::{
    base::{
        error::{Error, ErrorKind, Fact, Result},
        notice::Activity,
        os::signals,
    },
    store::{
        ledger::{Inventory, Ledger, inventory::Mention},
        objects::{Objects, SHORTEST_PACKED_BYTES},
        temporary_map::TemporarySet,
    },
};

#[derive(Debug, thiserror::Error)]
pub enum PackError {
    #[error("this ledger's objects live in a bucket, where they stay whole")]
    InBucket,
}

impl Fact for PackError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

/// What `pack` has done, or would.
#[derive(Default)]
pub struct Packing {
    pub packed: ObjectTally,
    /// By how much the recipes and pieces have grown.
    pub added_bytes: u64,
    /// Why each other object that was due could not be packed. Its plain file stays.
    pub failures: Vec<Error>,
}

/// A large file, as the log first has it.
struct LargeFile {
    object: ObjectRef,
    stage: Option<StageName>,
    /// A kept state and a log have no path.
    path: Option<String>,
}

impl LargeFile {
    /// The checkpoints of one training have one stage, and paths that differ only in their numbers.
    fn series(&self) -> (Option<&StageName>, String) {
        (
            self.stage.as_ref(),
            self.path.as_deref().unwrap_or_default().replace(|c: char| c.is_ascii_digit(), ""),
        )
    }
}

impl Ledger {
    /// Packs each large file of tensors, and each other large file of whose path the store has several versions.
    pub fn pack(&self, dry_run: bool) -> Result<Packing> {
        self.check_local()?;
        self.check_writable()?;
        let objects = self.objects();
        if objects.home().is_some() {
            return Err(PackError::InBucket.into());
        }
        let _no_other_packing = objects.lock_for_packing()?;
        let _no_gc = objects.share()?;
        let inventory = self.audited_inventory(&Checks::default())?;
        let large_files = large_files(&inventory, objects)?;
        let mut versions = HashMap::<_, usize>::new();
        for path in large_files.iter().filter_map(|file| file.path.as_ref()) {
            *versions.entry(path).or_default() += 1;
        }

        let activity = Activity::start("packing");
        let bytes_before = objects.packed_bytes()?;
        let mut packing = Packing::default();
        let mut latest_of_series = HashMap::<_, Digest>::new();
        for file in &large_files {
            let object = &file.object;
            let has_other_versions = file.path.as_ref().is_some_and(|path| versions[path] > 1);
            if !objects.is_packed(object) {
                if !has_other_versions && !objects.has_tensors(object) {
                    continue;
                }
                activity.say(file.path.as_deref().unwrap_or("a kept state"));
                if !dry_run && let Err(error) = objects.pack(object, latest_of_series.get(&file.series())) {
                    signals::check()?;
                    // After a full disk, the next object would fail too.
                    if error.kind() != ErrorKind::Damaged {
                        return Err(error);
                    }
                    packing.failures.push(error);
                    continue;
                }
                packing.packed.add(object.size);
            }
            latest_of_series.insert(file.series(), object.digest);
        }
        packing.added_bytes = objects.packed_bytes()?.saturating_sub(bytes_before);
        Ok(packing)
    }
}

/// Returns the large files that the store has, each once, in the order in which they were made.
fn large_files(inventory: &Inventory, objects: &Objects) -> Result<Vec<LargeFile>> {
    let mut seen_folders = TemporarySet::default();
    // The rest stays in memory, since it is only about large files.
    let mut seen_files = HashSet::new();
    let mut bodies = HashSet::new();
    let mut large = Vec::new();
    for mention in inventory.mentions() {
        let mention = mention?;
        if !mention.whole {
            continue;
        }
        if mention.object.r#type == ObjectType::Tree {
            if seen_folders.contains(&mention.object)? {
                continue;
            }
            seen_folders.add(&mention.object)?;
        }
        for (path, object) in files_of(&mention, objects) {
            if object.size < SHORTEST_PACKED_BYTES {
                continue;
            }
            if mention.is_body {
                bodies.insert(object.digest);
            } else if seen_files.insert(object.digest) && objects.has(&object) {
                large.push(LargeFile { object, stage: mention.stage.clone(), path });
            }
        }
    }
    // A body belongs to the log, and a repair must find it whole.
    large.retain(|file| !bodies.contains(&file.object.digest));
    Ok(large)
}

/// Returns the file that is mentioned, or those of the folder that is. A manifest that cannot be read has none.
fn files_of(mention: &Mention, objects: &Objects) -> Vec<(Option<String>, ObjectRef)> {
    let path = mention.path.as_ref().map(ToString::to_string);
    if mention.object.r#type == ObjectType::File {
        return vec![(path, mention.object)];
    }
    let folder = path.unwrap_or_default();
    let mut files = Vec::new();
    for (name, node) in objects.manifest(&mention.object).unwrap_or_default() {
        if let Node::File { digest, size, .. } = node {
            files.push((format!("{folder}/{name}"), ObjectRef { r#type: ObjectType::File, digest, size }));
        }
    }
    // Among paths that differ only in a number, this puts `step-900` before `step-1000`.
    files.sort_by(|(left, _), (right, _)| (left.len(), left).cmp(&(right.len(), right)));
    files.into_iter().map(|(path, object)| (Some(path), object)).collect()
}

//! Finds out what takes the room in a ledger's folder.

use std::{cmp::Reverse, collections::BTreeMap, path::Path};

use ledger_schema::{Digest, StageName};
use schemars::JsonSchema;
use serde::Serialize;
use walkdir::WalkDir;

use crate::{
    base::error::Result,
    store::{
        ledger::{Inventory, Ledger},
        temporary_map::TemporaryMap,
    },
};

/// What takes the room in a ledger's folder. Each figure is in bytes.
#[derive(Serialize, JsonSchema)]
pub struct LedgerRoom {
    /// The journal.
    pub journal: u64,
    /// All that no other figure counts, which is mostly the index and the sled log.
    pub other: u64,
    /// The recipes and pieces of the packed objects.
    pub packed: u64,
    /// The total length of the objects that those stand for.
    pub packed_length: u64,
    /// The objects that are plain files.
    pub plain: u64,
    /// What was set aside.
    pub set_aside: u64,
    /// The stages whose kept objects are longest come first. An object counts for the first stage that had it.
    pub stages: Vec<StageRoom>,
}

/// The kept objects of one stage.
#[derive(Serialize, JsonSchema)]
pub struct StageRoom {
    /// Their total length in bytes, whether or not they are packed.
    pub length: u64,
    /// The stage's name.
    pub name: StageName,
}

impl Ledger {
    /// Shares the kept objects out among the stages. `uncounted` has the length of each of those objects.
    pub(super) fn room_of_stages(
        &self,
        inventory: &Inventory,
        mut uncounted: TemporaryMap<Digest, u64>,
    ) -> Result<Vec<StageRoom>> {
        let objects = self.objects();
        let mut lengths = BTreeMap::<StageName, u64>::new();
        for mention in inventory.mentions() {
            let mention = mention?;
            let Some(stage) = mention.stage else { continue };
            if !mention.whole || !uncounted.contains(&mention.object.digest)? {
                continue;
            }
            let length = lengths.entry(stage).or_default();
            for part in objects.parts(&mention.object).unwrap_or_else(|_| vec![mention.object]) {
                *length += uncounted.take(&part.digest)?.unwrap_or(0);
            }
        }
        let mut stages: Vec<_> =
            lengths.into_iter().map(|(name, length)| StageRoom { length, name }).collect();
        stages.sort_by_key(|stage| Reverse(stage.length));
        Ok(stages)
    }

    /// Measures the folder as it is.
    pub(super) fn room(&self, stages: Vec<StageRoom>) -> Result<LedgerRoom> {
        let objects = self.objects();
        let journal = bytes_below(self.journal().folder());
        let plain = bytes_below(objects.folder());
        let packed = objects.packed_bytes()?;
        let set_aside = bytes_below(&self.shelf());
        Ok(LedgerRoom {
            journal,
            other: bytes_below(self.folder()).saturating_sub(journal + plain + packed + set_aside),
            packed,
            packed_length: objects.list_packed()?.iter().map(|(_, length)| length).sum(),
            plain,
            set_aside,
            stages,
        })
    }
}

/// Returns the total length of the files in a folder. What cannot be read counts for nothing.
fn bytes_below(folder: &Path) -> u64 {
    let files = WalkDir::new(folder).into_iter().flatten().filter(|entry| entry.file_type().is_file());
    files.filter_map(|file| file.metadata().ok()).map(|metadata| metadata.len()).sum()
}

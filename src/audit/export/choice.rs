//! Chooses the objects that go into an export.

use ledger_schema::{ObjectRef, ObjectType};

use crate::{
    base::error::Result,
    store::{
        ledger::Inventory,
        objects::Objects,
        temporary_map::{TemporaryMap, TemporarySet},
    },
};

/// Which objects go along. Those that hold the bodies of events always do.
#[derive(Clone, Copy, PartialEq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
pub enum ExportedObjects {
    /// Those of each stage's latest success, and of the pinned runs
    Replay,
    /// All that the store still has
    All,
    /// No files of the project, no listings and no logs
    None,
}

/// The objects that go along, and how many more should.
pub struct ChosenObjects {
    /// A manifest is among these as a file, since a file may have the same bytes.
    pub objects: TemporarySet<ObjectRef>,
    /// The number of objects that were asked for, and that the store lacks although `gc` has not dropped them.
    pub lost: usize,
}

pub fn choose_objects(
    inventory: &Inventory,
    store: &Objects,
    which: ExportedObjects,
) -> Result<ChosenObjects> {
    let mut chosen = ChosenObjects { objects: TemporarySet::default(), lost: 0 };
    add_required_objects(&mut chosen.objects, inventory, store, which)?;
    if which != ExportedObjects::None {
        add_older_objects(&mut chosen, inventory, store, which)?;
    }
    Ok(chosen)
}

fn as_file(object: ObjectRef) -> ObjectRef {
    ObjectRef { r#type: ObjectType::File, ..object }
}

/// Adds the objects without which the export fails.
fn add_required_objects(
    chosen: &mut TemporarySet<ObjectRef>,
    inventory: &Inventory,
    store: &Objects,
    which: ExportedObjects,
) -> Result<()> {
    let for_replay = inventory.needed_for_replay()?;
    // Many events may name one folder, whose manifest is read only once.
    let mut folders = TemporarySet::default();
    for mention in inventory.mentions() {
        let mention = mention?;
        let is_required =
            if which == ExportedObjects::None { mention.is_body } else { for_replay.contains(&mention) };
        if !is_required {
            continue;
        }
        chosen.add(&as_file(mention.object))?;
        if mention.is_of_whole_folder() {
            folders.add(&mention.object)?;
        }
    }
    for folder in folders.keys() {
        for part in store.parts(&folder?)? {
            chosen.add(&as_file(part))?;
        }
    }
    Ok(())
}

/// Adds the objects of older runs that the store still has, and counts those that it has lost.
fn add_older_objects(
    chosen: &mut ChosenObjects,
    inventory: &Inventory,
    store: &Objects,
    which: ExportedObjects,
) -> Result<()> {
    // Each object has the index of the last event that asks for it.
    let mut wanted = TemporaryMap::<ObjectRef, u64>::default();
    let mut folders = TemporaryMap::<ObjectRef, u64>::default();
    for mention in inventory.mentions() {
        let mention = mention?;
        let takes_files = which == ExportedObjects::All || inventory.pinned.contains(&mention.run);
        // Lineage needs the manifest of every folder.
        if takes_files || mention.object.r#type == ObjectType::Tree {
            wanted.insert(&mention.object, &mention.index)?;
        }
        if takes_files && mention.is_of_whole_folder() {
            folders.insert(&mention.object, &mention.index)?;
        }
    }
    for entry in folders.iter() {
        let (folder, last_event) = entry?;
        // A ledger that was imported may lack a manifest. One that it has must be readable.
        if store.try_has(&folder)? {
            for part in store.parts(&folder)? {
                wanted.raise(&part, last_event)?;
            }
        }
    }
    for entry in wanted.iter() {
        let (object, last_event) = entry?;
        if store.try_has(&object)? {
            chosen.objects.add(&as_file(object))?;
        } else if !inventory.was_dropped_since(&object.digest, last_event)? {
            chosen.lost += 1;
        }
    }
    Ok(())
}

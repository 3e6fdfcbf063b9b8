//! Chooses the objects that go into an export.

use ledger_schema::{ObjectRef, ObjectType};

use crate::{
    base::error::Result,
    store::{ledger::Inventory, objects::Objects, temporary_map::TemporarySet},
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

/// Returns the objects that go along. A manifest is among them as a file, since a file may have the same bytes.
pub fn choose_objects(
    inventory: &Inventory,
    store: &Objects,
    which: ExportedObjects,
) -> Result<TemporarySet<ObjectRef>> {
    let mut chosen = TemporarySet::default();
    add_required_objects(&mut chosen, inventory, store, which)?;
    if which != ExportedObjects::None {
        add_optional_objects(&mut chosen, inventory, store, which)?;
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

/// Adds the objects that go along only because the store still has them.
fn add_optional_objects(
    chosen: &mut TemporarySet<ObjectRef>,
    inventory: &Inventory,
    store: &Objects,
    which: ExportedObjects,
) -> Result<()> {
    let mut wanted = TemporarySet::default();
    let mut folders = TemporarySet::default();
    for mention in inventory.mentions() {
        let mention = mention?;
        let takes_files = which == ExportedObjects::All || inventory.pinned.contains(&mention.run);
        // Lineage needs the manifest of every folder.
        if takes_files || mention.object.r#type == ObjectType::Tree {
            wanted.add(&mention.object)?;
        }
        if takes_files && mention.is_of_whole_folder() {
            folders.add(&mention.object)?;
        }
    }
    for folder in folders.keys() {
        let folder = folder?;
        // A ledger that was imported may lack a manifest. One that it has must be readable.
        if store.has(&folder) {
            for part in store.parts(&folder)? {
                wanted.add(&part)?;
            }
        }
    }
    for object in wanted.keys() {
        let object = object?;
        if store.has(&object) {
            chosen.add(&as_file(object))?;
        }
    }
    Ok(())
}

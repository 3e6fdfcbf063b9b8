//! Writes an export, or brings one up to date.
//!
//! Invariant: a reader never meets a checkpoint whose files are not there. They are synced first, and no file
//! that an earlier checkpoint needs is changed.

use std::{collections::HashSet, ops::Range, path::Path};

use ledger_schema::{
    MAX_ENTRY_BYTES, ObjectRef, ObjectType, PrivateKey,
    merkle::{LeafHash, Tree, TreeHead},
    tiles::{self, Tile},
};

use super::{
    ExportWriteError,
    sink::{self, Sink},
    tiles::hashes_in,
};
use crate::{
    audit::{verify::Checks, witness::Cosigned},
    base::error::Result,
    store::{
        ledger::{Inventory, Keyring, Ledger, SignedCheckpoint, damage},
        objects::Objects,
    },
};

/// The lengths that the file of a private key may have.
const PEM_BYTES: Range<u64> = 110..200;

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

/// What an export holds once it is written, and how much of that is new.
pub struct WrittenExport {
    pub events: u64,
    pub new_events: u64,
    pub objects: usize,
    pub new_bytes: u64,
    /// The names of the witnesses that cosigned its checkpoint just now.
    pub witnesses: Vec<String>,
}

/// A ledger that has passed the audit before an export.
struct ExportSource {
    keyring: Keyring,
    checkpoint: SignedCheckpoint,
    inventory: Inventory,
}

/// Exports a ledger to a folder, a `.zip` file or a place in S3. `cosign` may add signatures to the checkpoint, and
/// is called once nothing speaks against the export.
pub fn write(
    ledger: &Ledger,
    to: &Path,
    which: ExportedObjects,
    cosign: impl FnOnce(SignedCheckpoint) -> Result<Cosigned>,
) -> Result<WrittenExport> {
    let store = ledger.objects();
    let _no_gc = if ledger.is_writable() { Some(store.share()?) } else { None };
    let mut sink = sink::open(to)?;
    let old = sink.checkpoint()?;
    let source = audit_source(ledger, old.as_ref(), to)?;

    let objects = choose_objects(&source.inventory, store, which)?;
    check_for_private_keys(&objects, store, &source.keyring)?;
    let Cosigned { checkpoint, witnesses } = cosign(source.checkpoint)?;
    let new_bytes = sink.put_objects(store, &objects)?;

    let size = checkpoint.head.size;
    let old_size = old.as_ref().map_or(0, |old| old.head.size);
    let kept_size = if sink.starts_empty() { 0 } else { old_size };
    write_log(ledger, &mut *sink, kept_size, checkpoint.head)?;
    sink.finish(&text_to_publish(&checkpoint, old.as_ref()), &filled_tiles(old_size, size))?;
    Ok(WrittenExport {
        events: size,
        new_events: size - old_size,
        objects: objects.len(),
        new_bytes,
        witnesses,
    })
}

/// Audits the ledger, which must also extend the checkpoint `old` of the export at `to`.
fn audit_source(ledger: &Ledger, old: Option<&SignedCheckpoint>, to: &Path) -> Result<ExportSource> {
    let mut inventory = Inventory::default();
    let checks = Checks { seal: true, since: old.cloned(), ..Checks::default() };
    let audit = ledger.verify(&checks, |logged| {
        inventory.note(logged);
        Ok(())
    })?;
    let problem = match audit.into_parts() {
        Ok((keyring, checkpoint)) => return Ok(ExportSource { keyring, checkpoint, inventory }),
        Err(problem) => problem,
    };
    // If the ledger is sound by itself, the trouble is the export that is there already.
    if old.is_some() && ledger.verify(&Checks::default(), |_| Ok(()))?.problems.is_empty() {
        return Err(ExportWriteError::OtherLog { to: to.to_owned() }.into());
    }
    Err(problem)
}

/// Returns the objects that go along, in the order of their digests.
fn choose_objects(inventory: &Inventory, store: &Objects, which: ExportedObjects) -> Result<Vec<ObjectRef>> {
    let mut chosen = required_objects(inventory, store, which)?;
    chosen.extend(optional_objects(inventory, store, which)?);
    let mut chosen = Vec::from_iter(chosen);
    chosen.sort_by_key(|object| object.digest);
    // A file may have the same bytes as a manifest.
    chosen.dedup_by_key(|object| object.digest);
    Ok(chosen)
}

/// Returns the objects without which the export fails.
fn required_objects(
    inventory: &Inventory,
    store: &Objects,
    which: ExportedObjects,
) -> Result<HashSet<ObjectRef>> {
    let mut required = HashSet::new();
    let mut expanded = HashSet::new();
    for mention in inventory.kept(1, None)? {
        if which == ExportedObjects::None && !mention.is_body {
            continue;
        }
        required.insert(mention.object);
        // Many events may name one folder, whose manifest is read only once.
        if mention.whole && expanded.insert(mention.object) {
            required.extend(store.parts(&mention.object)?);
        }
    }
    Ok(required)
}

/// Returns the objects that go along only because the store still has them.
fn optional_objects(
    inventory: &Inventory,
    store: &Objects,
    which: ExportedObjects,
) -> Result<HashSet<ObjectRef>> {
    let mut optional = HashSet::new();
    if which == ExportedObjects::None {
        return Ok(optional);
    }
    let mut expanded = HashSet::new();
    for mention in &inventory.mentions {
        let object = mention.object;
        let takes_files = which == ExportedObjects::All || inventory.pinned.contains(&mention.run);
        if takes_files && mention.whole {
            // A ledger that was imported may lack a manifest. One that it has must be readable.
            if expanded.insert(object) && store.has(&object) {
                optional.extend(store.parts(&object)?);
            }
        } else if object.r#type == ObjectType::Tree {
            // Lineage needs the manifest of every folder.
            optional.insert(object);
        }
    }
    optional.retain(|object| store.has(object));
    Ok(optional)
}

/// Refuses to publish the private key of any member. A stage refuses its own signer's key as a file, but cannot
/// know a colleague's.
fn check_for_private_keys(objects: &[ObjectRef], store: &Objects, keyring: &Keyring) -> Result<()> {
    for object in objects.iter().filter(|object| PEM_BYTES.contains(&object.size)) {
        let bytes = store.read(object)?;
        if let Some(key) = PrivateKey::from_pem(String::from_utf8_lossy(&bytes).trim())
            && let Some(member) = keyring.member(key.public().id())
        {
            return Err(
                ExportWriteError::StoredPrivateKey { member: member.name, object: object.digest }.into()
            );
        }
    }
    Ok(())
}

/// Writes the bundles and tiles that the log has gained since it had `old_size` events.
fn write_log(ledger: &Ledger, sink: &mut dyn Sink, old_size: u64, head: TreeHead) -> Result<()> {
    let mut lines = ledger.lines()?;
    let mut tree = Tree::default();
    for bundle in Tile::bundles(0, head.size) {
        let mut bytes = Vec::new();
        for line in lines.by_ref().take(bundle.indices().count()) {
            let line = line?.bytes;
            tree.push(LeafHash::of(&line));
            // A bundle cannot hold a longer line. Such a line is damage, which the root will show.
            tiles::add_entry(&mut bytes, &line[..line.len().min(MAX_ENTRY_BYTES)]);
        }
        if bundle.indices().end > old_size {
            sink.put(&bundle.to_string(), &bytes)?;
        }
    }
    // The journal has been read a second time, and may have changed since its audit.
    if tree.head() != head {
        return Err(damage::mismatch(tree.size(), head));
    }
    for tile in Tile::hashes(old_size, head.size) {
        let bytes: Vec<u8> = hashes_in(tile, &tree).iter().flat_map(|hash| *hash.as_bytes()).collect();
        sink.put(&tile.to_string(), &bytes)?;
    }
    Ok(())
}

/// Returns the text of the new checkpoint, unless the old one is the same with further signatures. Those are
/// cosignatures that still hold.
fn text_to_publish(new: &SignedCheckpoint, old: Option<&SignedCheckpoint>) -> String {
    let new_text = new.note.to_string();
    if let Some(old) = old
        && old.head.size == new.head.size
        && old.note.to_string().starts_with(&new_text)
    {
        return old.note.to_string();
    }
    new_text
}

/// Returns the bundles and tiles that became full as the log grew from `old_size` to `size`.
fn filled_tiles(old_size: u64, size: u64) -> Vec<Tile> {
    let written = Tile::bundles(old_size, size).chain(Tile::hashes(old_size, size));
    written.filter(|tile| *tile == tile.full()).collect()
}

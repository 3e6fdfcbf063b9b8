//! Writes an export, or brings one up to date.
//!
//! Invariant: a reader never meets a checkpoint whose files are not there. They are synced first, and no file
//! that an earlier checkpoint needs is changed.

use std::{collections::HashSet, ops::Range, path::Path};

use ledger_schema::{
    MAX_ENTRY_BYTES, ObjectRef, PrivateKey,
    merkle::{Frontier, LeafHash, TreeHead},
    tiles::{self, Tile},
};

use super::{
    ExportWriteError,
    choice::{ExportedObjects, choose_objects},
    sink::{self, Sink},
    tiles::hashes_in,
};
use crate::{
    audit::{
        verify::{AuditState, Checks},
        witness::Cosigned,
    },
    base::error::Result,
    store::{
        ledger::{Inventory, Keyring, Ledger, SignedCheckpoint, damage},
        objects::Objects,
    },
};

/// The lengths that the file of a private key may have.
const PEM_BYTES: Range<u64> = 110..200;

/// What an export holds once it is written, and how much of that is new.
pub struct WrittenExport {
    pub events: u64,
    pub new_events: u64,
    pub objects: usize,
    /// The number of objects that were asked for, and that the store lacks although `gc` has not dropped them.
    pub lost_objects: usize,
    pub new_bytes: u64,
    /// The names of the witnesses that cosigned its checkpoint just now.
    pub witnesses: Vec<String>,
}

/// A ledger that has passed the audit before an export.
struct ExportSource {
    keyring: Keyring,
    checkpoint: SignedCheckpoint,
    inventory: Inventory,
    /// This has the Merkle tree.
    state: AuditState,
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

    let chosen = choose_objects(&source.inventory, store, which)?;
    let mut number_of_objects = 0;
    for object in chosen.objects.keys() {
        check_is_no_private_key(&object?, store, &source.keyring)?;
        number_of_objects += 1;
    }
    let Cosigned { checkpoint, witnesses } = cosign(source.checkpoint)?;
    let new_bytes = sink.put_objects(store, &chosen.objects)?;

    let size = checkpoint.head.size;
    let old_size = old.as_ref().map_or(0, |old| old.head.size);
    // Only a tile under the old checkpoint can be kept. An interrupted export of another log may have left any other.
    let old_tiles = Tile::bundles(0, old_size).chain(Tile::hashes(0, old_size));
    let kept = sink.present_among(old_tiles.collect())?;
    write_bundles(ledger, &mut *sink, &kept, checkpoint.head)?;
    for tile in Tile::hashes(0, size).filter(|tile| !kept.contains(tile)) {
        let bytes: Vec<u8> =
            hashes_in(tile, &source.state)?.iter().flat_map(|hash| *hash.as_bytes()).collect();
        sink.put(&tile.to_string(), &bytes)?;
    }
    sink.finish(&text_to_publish(&checkpoint, old.as_ref()), &filled_tiles(old_size, size))?;
    Ok(WrittenExport {
        events: size,
        new_events: size - old_size,
        objects: number_of_objects,
        lost_objects: chosen.lost,
        new_bytes,
        witnesses,
    })
}

/// Audits the ledger, which must also extend the checkpoint `old` of the export at `to`.
fn audit_source(ledger: &Ledger, old: Option<&SignedCheckpoint>, to: &Path) -> Result<ExportSource> {
    let mut inventory = Inventory::default();
    let checks = Checks { seal: true, since: old.cloned(), ..Checks::default() };
    let mut state = AuditState::fresh();
    let audit = ledger.verify_from(&mut state, &checks, |logged| inventory.note(logged))?;
    let problem = match audit.into_parts() {
        Ok((keyring, checkpoint)) => return Ok(ExportSource { keyring, checkpoint, inventory, state }),
        Err(problem) => problem,
    };
    // If the ledger is sound by itself, the trouble is the export that is there already.
    if old.is_some() && ledger.verify(&Checks::default(), |_| Ok(()))?.problems.is_empty() {
        return Err(ExportWriteError::OtherLog { to: to.to_owned() }.into());
    }
    Err(problem)
}

/// Refuses to publish the private key of any member. A stage refuses its own signer's key as a file, but cannot
/// know a colleague's.
fn check_is_no_private_key(object: &ObjectRef, store: &Objects, keyring: &Keyring) -> Result<()> {
    if !PEM_BYTES.contains(&object.size) {
        return Ok(());
    }
    let bytes = store.read(object)?;
    if let Some(key) = PrivateKey::from_pem(String::from_utf8_lossy(&bytes).trim())
        && let Some(member) = keyring.member(key.public().id())
    {
        return Err(ExportWriteError::StoredPrivateKey { member: member.name, object: object.digest }.into());
    }
    Ok(())
}

/// Writes the bundles of the log, apart from those that are `kept`.
fn write_bundles(ledger: &Ledger, sink: &mut dyn Sink, kept: &HashSet<Tile>, head: TreeHead) -> Result<()> {
    let mut lines = ledger.lines()?;
    let mut tree = Frontier::default();
    for bundle in Tile::bundles(0, head.size) {
        let mut bytes = Vec::new();
        for line in lines.by_ref().take(bundle.indices().count()) {
            let line = line?.bytes;
            tree.push(LeafHash::of(&line), |_, _| {});
            // A bundle cannot hold a longer line. Such a line is damage, which the root will show.
            tiles::add_entry(&mut bytes, &line[..line.len().min(MAX_ENTRY_BYTES)]);
        }
        if !kept.contains(&bundle) {
            sink.put(&bundle.to_string(), &bytes)?;
        }
    }
    // The journal has been read a second time, and may have changed since its audit.
    if tree.head() != head {
        return Err(damage::mismatch(tree.size(), head));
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

//! Writes an export, or brings one up to date.
//!
//! Invariant: a reader never meets a checkpoint whose files are not there. They are synced first, and no file
//! that an earlier checkpoint needs is changed.

use std::{collections::HashSet, path::Path};

use ledger_schema::{
    ObjectRef, ObjectType, PrivateKey,
    merkle::{LeafHash, Nodes as _, Tree},
    tiles::{self, Tile},
};

use super::sink::{self, Sink};
use crate::{
    audit::verify::Checks,
    base::error::{Error, Result},
    store::{
        ledger::{Inventory, Keyring, Ledger, SignedCheckpoint, damage},
        objects::Objects,
    },
};

/// The lengths that the file of a private key may have.
const PEM_BYTES: std::ops::Range<u64> = 110..200;

/// Which objects go along. Those that hold the bodies of events always do.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Cargo {
    /// Those of each stage's latest success
    Replay,
    /// All that the store still has
    All,
    /// No files of the project, no listings and no logs
    None,
}

pub struct Written {
    pub checkpoint: SignedCheckpoint,
    pub new_events: u64,
    pub objects: usize,
    pub new_bytes: u64,
}

/// `to` is a folder, a `.zip` file or a place in S3. `endorse` may add signatures to the checkpoint.
pub fn write(
    ledger: &Ledger,
    to: &Path,
    cargo: Cargo,
    endorse: impl FnOnce(SignedCheckpoint) -> Result<SignedCheckpoint>,
) -> Result<Written> {
    let _no_collection = ledger.is_writable().then(|| ledger.objects().share()).transpose()?;
    let (mut sink, mut inventory) = (sink::open(to)?, Inventory::default());
    let old = sink.checkpoint()?;
    let audit = ledger.verify(&Checks { seal: true, since: old.clone(), ..Checks::default() }, |logged| {
        inventory.note(logged);
        Ok(())
    })?;
    let (keyring, checkpoint) = match audit.into_parts() {
        Ok(parts) => parts,
        Err(_) if old.is_some() && ledger.verify(&Checks::default(), |_| Ok(()))?.problems.is_empty() => {
            return Err(Error::damaged(format!(
                "{} holds a log that this ledger does not extend",
                to.display()
            ))
            .old_hint("it is another ledger's, or this one was rolled back; export to a new place"));
        }
        Err(error) => return Err(error),
    };

    let objects = chosen(&inventory, ledger.objects(), cargo)?;
    check_for_keys(&objects, ledger.objects(), &keyring)?;
    let checkpoint = endorse(checkpoint)?;
    let new_bytes = sink.put_objects(ledger.objects(), &objects)?;
    let (old_size, size) = (old.as_ref().map_or(0, |old| old.head.size), checkpoint.head.size);
    let first = if sink.starts_empty() { 0 } else { old_size };
    write_log(ledger, &mut *sink, first, &checkpoint)?;
    // Its cosignatures still hold.
    let checkpoint = old
        .filter(|old| old_size == size && old.note.to_string().starts_with(&checkpoint.note.to_string()))
        .unwrap_or(checkpoint);
    let written = Tile::bundles(old_size, size).chain(Tile::hashes(old_size, size));
    sink.finish(&checkpoint.note.to_string(), &Vec::from_iter(written.filter(|tile| *tile == tile.full())))?;
    Ok(Written { new_events: size - old_size, checkpoint, objects: objects.len(), new_bytes })
}

fn chosen(inventory: &Inventory, store: &Objects, cargo: Cargo) -> Result<Vec<ObjectRef>> {
    let needed = inventory.kept(1, None)?.filter(|mention| cargo != Cargo::None || mention.is_body);
    let mut chosen = HashSet::new();
    for (object, whole) in needed.map(|mention| (mention.object, mention.whole)).collect::<HashSet<_>>() {
        chosen.extend(if whole { store.parts(&object)? } else { vec![object] });
    }
    for mention in inventory.mentions.iter().filter(|_| cargo != Cargo::None) {
        let parts = match (cargo, mention.object.r#type) {
            (Cargo::All, _) if mention.whole => store.parts(&mention.object).unwrap_or_default(),
            // Lineage needs the listing of every folder.
            (_, ObjectType::Tree) => vec![mention.object],
            _ => Vec::new(),
        };
        chosen.extend(parts.into_iter().filter(|part| store.has(part)));
    }
    let mut chosen = Vec::from_iter(chosen);
    chosen.sort_by_key(|object| object.digest);
    chosen.dedup_by_key(|object| object.digest);
    Ok(chosen)
}

/// A stage refuses its signer's key as a file, but cannot know a colleague's.
fn check_for_keys(objects: &[ObjectRef], store: &Objects, keyring: &Keyring) -> Result<()> {
    for object in objects.iter().filter(|object| PEM_BYTES.contains(&object.size)) {
        let key = PrivateKey::from_pem(String::from_utf8_lossy(&store.read(object)?).trim());
        if let Some(member) = key.and_then(|key| keyring.member(key.public().id())) {
            return Err(Error::bad_input(format!("a stage has stored the private key of {}", member.name)).old_hint(format!(
                "`stagelog why {:.12}` names it; rotate the key, move the file, record that stage again, and leave out `--objects all`",
                object.digest
            )));
        }
    }
    Ok(())
}

fn write_log(
    ledger: &Ledger,
    sink: &mut dyn Sink,
    old_size: u64,
    checkpoint: &SignedCheckpoint,
) -> Result<()> {
    let (mut lines, mut tree, size) = (ledger.lines()?, Tree::default(), checkpoint.head.size);
    for bundle in Tile::bundles(0, size) {
        let mut bytes = Vec::new();
        for line in lines.by_ref().take(bundle.indices().count()) {
            let line = line?.bytes;
            tree.push(LeafHash::of(&line));
            tiles::add_entry(&mut bytes, &line[..line.len().min(ledger_schema::MAX_ENTRY_BYTES)]);
        }
        if bundle.indices().end > old_size {
            sink.put(&bundle.to_string(), &bytes)?;
        }
    }
    if tree.head() != checkpoint.head {
        return Err(damage::mismatch(tree.size(), checkpoint.head));
    }
    Tile::hashes(old_size, size).try_for_each(|tile| {
        let hashes = tile.nodes().flat_map(|node| tree.node(node)).flat_map(|hash| *hash.as_bytes());
        sink.put(&tile.to_string(), &hashes.collect::<Vec<_>>())
    })
}

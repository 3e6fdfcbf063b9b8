//! Reads the entries and hashes of a tiled log. A bundle is a file of entries, and a tile is a file of hashes.

use std::{
    cell::RefCell,
    collections::{HashMap, hash_map},
    iter,
    sync::Arc,
};

use ledger_schema::{
    Entry, MAX_ENTRY_BYTES,
    merkle::{self, LeafHash, NodeHash, Nodes, Position, Tree, TreeHead},
    tiles::{Tile, WIDTH},
};
use rayon::prelude::*;

use super::{ExportReadError, site::Site};
use crate::{
    audit::verify::AuditState,
    base::error::{Error, Result},
    store::ledger::{Keyring, Line, SignedCheckpoint, damage},
};

const BUNDLES_AT_ONCE: usize = 4;
/// In a bundle, two bytes with its length stand before each entry.
const LONGEST_BUNDLE_BYTES: u64 = WIDTH * (MAX_ENTRY_BYTES as u64 + 2);
const LONGEST_TILE_BYTES: u64 = WIDTH * 32;

/// The log that a checkpoint claims. What it returns is unproved, unless a method says otherwise.
pub struct Tiles<'a> {
    site: &'a Site,
    head: TreeHead,
    /// The tiles that have been fetched for proofs.
    cache: RefCell<HashMap<Tile, Vec<NodeHash>>>,
}

impl<'a> Tiles<'a> {
    pub fn of(site: &'a Site, head: TreeHead) -> Self {
        Self { site, head, cache: RefCell::default() }
    }

    /// Returns the size and root that the checkpoint claims.
    pub fn head(&self) -> TreeHead {
        self.head
    }

    /// Returns the entries from the index `first` on. A bundle that cannot be read gives one error.
    pub fn lines(&self, first: u64) -> impl Iterator<Item = Result<Line>> + use<'a> {
        let site = self.site;
        let mut bundles = Tile::bundles(first, self.head.size);
        let fetch_next_few = move || {
            let few: Vec<Tile> = bundles.by_ref().take(BUNDLES_AT_ONCE).collect();
            if few.is_empty() {
                return None;
            }
            Some(few.into_par_iter().map(|bundle| lines_from(site, bundle, first)).collect::<Vec<_>>())
        };
        iter::from_fn(fetch_next_few).flatten().flatten()
    }

    /// Returns the log's keys, of which one is shown to have signed `checkpoint`.
    pub fn keyring(&self, checkpoint: &SignedCheckpoint) -> Result<Keyring> {
        Keyring::of(checkpoint, |index| {
            let line = self.proved_line(index)?;
            Entry::parse(&line.bytes).map_err(|error| damage::unreadable(index, &error))
        })
    }

    /// Returns the entry at `index`, which is proved to be under the checkpoint.
    fn proved_line(&self, index: u64) -> Result<Line> {
        let bundle = Tile::bundles(index, self.head.size).next().expect("the index lies in the log");
        let line = fetch_entries(self.site, bundle)?.swap_remove((index % WIDTH) as usize);
        let proof = merkle::prove_inclusion(self, index, self.head.size)?;
        if merkle::verify_inclusion(LeafHash::of(&line.bytes), index, &self.head, &proof).is_err() {
            return Err(ExportReadError::EventNotCovered { index }.into());
        }
        Ok(line)
    }

    /// Says whether the log once had the head `old`. The answer is proved either way.
    pub fn extends(&self, old: &TreeHead) -> Result<bool> {
        if old.size > self.head.size {
            return Ok(false);
        }
        if old.size == 0 {
            return Ok(*old == Tree::default().head());
        }
        // The log's own head at that size is proved first. Tiles that do not fit the checkpoint are damage, and
        // must not be taken for evidence of a fork.
        let own = self.head_at(old.size)?;
        let proof = merkle::prove_consistency(self, old.size, self.head.size)?;
        if merkle::verify_consistency(&own, &self.head, &proof).is_err() {
            return Err(ExportReadError::TilesContradictCheckpoint.into());
        }
        Ok(own == *old)
    }

    /// Holds the tiles that are new since the log had `old_size` events against the tree of the `audited` entries.
    pub fn check_against(&self, old_size: u64, audited: &AuditState) -> Result<()> {
        let site = self.site;
        let tiles: Vec<Tile> = Tile::hashes(old_size, self.head.size).collect();
        tiles.into_par_iter().try_for_each(|tile| {
            if fetch_hashes(site, tile)? != hashes_in(tile, audited)? {
                return Err(ExportReadError::TileContradictsEntries { tile }.into());
            }
            Ok(())
        })
    }
}

impl Nodes for Tiles<'_> {
    type Error = Error;

    fn node(&self, position: Position) -> Result<NodeHash> {
        // Tiles store only every eighth level of the tree. A node in between is computed from those below it.
        let (tile, below) = Tile::holding(position, self.head.size).expect("the node lies in the log");
        let mut cache = self.cache.borrow_mut();
        let hashes = match cache.entry(tile) {
            hash_map::Entry::Occupied(cached) => cached.into_mut(),
            hash_map::Entry::Vacant(slot) => slot.insert(fetch_hashes(self.site, tile)?),
        };
        Ok(root_of(&hashes[below]))
    }
}

/// Returns the hashes that a tile of the `audited` log must hold.
pub fn hashes_in(tile: Tile, audited: &AuditState) -> Result<Vec<NodeHash>> {
    let tree = audited.tree();
    tile.nodes().map(|position| tree.node(position)).collect()
}

/// Returns the root of the subtree over `hashes`, whose number is a power of two.
fn root_of(hashes: &[NodeHash]) -> NodeHash {
    if let [only] = hashes {
        return *only;
    }
    let (left, right) = hashes.split_at(hashes.len() / 2);
    NodeHash::parent(root_of(left), root_of(right))
}

/// Returns those entries of a bundle whose index is `first` or more, or else the one error that it gave.
fn lines_from(site: &Site, bundle: Tile, first: u64) -> Vec<Result<Line>> {
    let skipped = first.saturating_sub(bundle.indices().start) as usize;
    match fetch_entries(site, bundle) {
        Ok(lines) => lines.into_iter().skip(skipped).map(Ok).collect(),
        Err(error) => vec![Err(error)],
    }
}

fn fetch_entries(site: &Site, bundle: Tile) -> Result<Vec<Line>> {
    let bytes = fetch(site, bundle, LONGEST_BUNDLE_BYTES)?;
    let entries = bundle.read_entries(&bytes).ok_or(ExportReadError::MalformedBundle { bundle })?;
    let file = Arc::<str>::from(bundle.to_string());
    let numbered = entries.into_iter().zip(1..);
    Ok(numbered.map(|(entry, number)| Line::whole(entry.to_vec(), Arc::clone(&file), number)).collect())
}

fn fetch_hashes(site: &Site, tile: Tile) -> Result<Vec<NodeHash>> {
    let bytes = fetch(site, tile, LONGEST_TILE_BYTES)?;
    Ok(tile.read_hashes(&bytes).ok_or(ExportReadError::MalformedTile { tile })?)
}

fn fetch(site: &Site, tile: Tile, most_bytes: u64) -> Result<Vec<u8>> {
    if let Some(bytes) = site.get(&tile.to_string(), most_bytes)? {
        return Ok(bytes);
    }
    // The log may have grown since its checkpoint was read, and have replaced a partial file by the full one.
    if tile != tile.full()
        && let Some(bytes) = site.get(&tile.full().to_string(), most_bytes)?
    {
        return Ok(bytes);
    }
    Err(ExportReadError::MissingTile { tile }.into())
}

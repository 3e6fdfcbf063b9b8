//! Reads the entries and hashes of a tiled log.

use std::{
    cell::RefCell,
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
};

use ledger_schema::{
    MAX_ENTRY_BYTES,
    merkle::{self, LeafHash, NodeHash, Nodes, Position, Tree, TreeHead},
    tiles::{Tile, WIDTH},
};
use rayon::prelude::*;

use super::site::Site;
use crate::{
    base::error::{Error, Result},
    store::ledger::{Keyring, Line, SignedCheckpoint, damage},
};

/// How many files are asked for at once.
const AHEAD: usize = 4;

/// The log that a checkpoint claims. What it gives is unproved, unless a method says otherwise.
pub struct Tiles<'a> {
    site: &'a Site,
    head: TreeHead,
    read: RefCell<HashMap<Tile, Vec<NodeHash>>>,
}

impl<'a> Tiles<'a> {
    pub fn of(site: &'a Site, head: TreeHead) -> Self {
        Self { site, head, read: RefCell::default() }
    }

    /// The entries from `first` on.
    pub fn lines(&self, first: u64) -> impl Iterator<Item = Result<Line>> + use<'a> {
        let (site, mut bundles) = (self.site, Tile::bundles(first, self.head.size));
        let groups = std::iter::from_fn(move || {
            let group: Vec<_> = bundles.by_ref().take(AHEAD).collect();
            (!group.is_empty())
                .then(|| group.into_par_iter().map(|bundle| entries(site, bundle)).collect::<Vec<_>>())
        });
        let lines = groups.flatten().flat_map(|bundle| match bundle {
            Ok(lines) => lines.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        });
        // An error must not be among those that are skipped.
        lines
            .enumerate()
            .filter(move |(at, line)| line.is_err() || *at as u64 >= first % WIDTH)
            .map(|(_, line)| line)
    }

    /// The log's keys, of which one must have signed `claim`.
    pub fn keyring(&self, claim: &SignedCheckpoint) -> Result<Keyring> {
        Keyring::of(claim, |index| {
            ledger_schema::Entry::parse(&self.proved_line(index)?.bytes)
                .map_err(|error| damage::unreadable(index, &error))
        })
    }

    /// The entry at `index`, proved to be under the checkpoint.
    fn proved_line(&self, index: u64) -> Result<Line> {
        let bundle = Tile::bundles(index, self.head.size).next().expect("the index lies in the log");
        let line = entries(self.site, bundle)?.swap_remove((index % WIDTH) as usize);
        let proof = merkle::prove_inclusion(self, index, self.head.size)?;
        let proved = merkle::verify_inclusion(LeafHash::of(&line.bytes), index, &self.head, &proof);
        proved
            .map_err(|_| damaged(format!("event {index} is not the one that the checkpoint signs")))
            .map(|()| line)
    }

    /// Whether the log once had this head. Tiles that do not fit the checkpoint are an error, and show no fork.
    pub fn extends(&self, old: &TreeHead) -> Result<bool> {
        if old.size == 0 || old.size > self.head.size {
            return Ok(*old == Tree::default().head());
        }
        let (own, proof) =
            (self.head_at(old.size)?, merkle::prove_consistency(self, old.size, self.head.size)?);
        merkle::verify_consistency(&own, &self.head, &proof)
            .map_err(|_| damaged("the tiles do not match the checkpoint"))?;
        Ok(own == *old)
    }

    /// Holds every tile of hashes against the tree of the entries.
    pub fn check_against(&self, tree: &Tree) -> Result<()> {
        let site = self.site;
        Tile::hashes(0, self.head.size).collect::<Vec<_>>().into_par_iter().try_for_each(|tile| {
            let is_same =
                tile.nodes().map(|node| tree.node(node)).eq(hashes(site, tile)?.into_iter().map(Ok));
            if is_same {
                Ok(())
            } else {
                Err(damaged(format!("{tile} does not hold the hashes of the entries")))
            }
        })
    }
}

impl Nodes for Tiles<'_> {
    type Error = Error;

    fn node(&self, position: Position) -> Result<NodeHash> {
        let (tile, below) = Tile::holding(position, self.head.size).expect("the node lies in the log");
        let mut read = self.read.borrow_mut();
        let hashes = match read.entry(tile) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert(hashes(self.site, tile)?),
        };
        Ok(root(&hashes[below]))
    }
}

fn root(hashes: &[NodeHash]) -> NodeHash {
    match hashes.split_at(hashes.len() / 2) {
        ([], [only]) => *only,
        (left, right) => NodeHash::parent(root(left), root(right)),
    }
}

fn entries(site: &Site, bundle: Tile) -> Result<Vec<Line>> {
    let (bytes, name) =
        (fetch(site, bundle, WIDTH * (MAX_ENTRY_BYTES as u64 + 2))?, Arc::<str>::from(bundle.to_string()));
    let entries =
        bundle.read_entries(&bytes).ok_or_else(|| damaged(format!("{bundle} is not a whole bundle")))?;
    Ok(entries
        .into_iter()
        .zip(1..)
        .map(|(entry, number)| Line::whole(entry.to_vec(), name.clone(), number))
        .collect())
}

fn hashes(site: &Site, tile: Tile) -> Result<Vec<NodeHash>> {
    tile.read_hashes(&fetch(site, tile, WIDTH * 32)?)
        .ok_or_else(|| damaged(format!("{tile} is not a whole tile")))
}

/// The log may have grown, and replaced a partial tile by the full one.
fn fetch(site: &Site, tile: Tile, most_bytes: u64) -> Result<Vec<u8>> {
    let bytes = match site.get(&tile.to_string(), most_bytes)? {
        None if tile != tile.full() => site.get(&tile.full().to_string(), most_bytes)?,
        bytes => bytes,
    };
    bytes.ok_or_else(|| damaged(format!("{tile} is missing")))
}

fn damaged(message: impl ToString) -> Error {
    Error::damaged(message).old_hint("keep this copy as evidence, and ask its owner for a sound one")
}

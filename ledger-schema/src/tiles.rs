//! A log as static files, as c2sp.org/tlog-tiles specifies them.

use std::{fmt, ops::Range};

use crate::merkle::{NodeHash, Position};

/// How many hashes a full tile holds, and how many entries a full bundle.
pub const WIDTH: u64 = 256;
/// How many levels of the Merkle tree one level of tiles spans.
const HEIGHT: u32 = WIDTH.ilog2();
/// How many levels of tiles the largest log has.
const LEVELS: u32 = u64::BITS / HEIGHT;

/// One file of hashes or entries. It is shown as its path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    /// The level among the tiles, where 0 holds the leaves. It is `None` for a bundle of entries.
    level: Option<u32>,
    /// The position in that level, from the left.
    index: u64,
    /// How many hashes or entries the tile holds. Only the last tile of a level may have fewer than [`WIDTH`].
    width: u64,
}

impl Tile {
    /// The bundles that hold the entries from `first` on, in a log of `size`.
    pub fn bundles(first: u64, size: u64) -> impl Iterator<Item = Self> {
        Self::row(None, first, size)
    }

    /// The tiles of hashes that a log of `size` has, and that it did not have at `old`.
    pub fn hashes(old: u64, size: u64) -> impl Iterator<Item = Self> {
        (0..LEVELS).flat_map(move |level| {
            let old_length = old >> (HEIGHT * level);
            let length = size >> (HEIGHT * level);
            Self::row(Some(level), old_length, length)
        })
    }

    /// Returns the tile that has this path, such as `tile/0/x001/234.p/17`.
    pub fn parse(path: &str) -> Option<Self> {
        let (place, width) = match path.split_once(".p/") {
            Some((place, width)) => (place, width.parse().ok()?),
            None => (path, WIDTH),
        };
        let (level, index) = place.strip_prefix("tile/")?.split_once('/')?;
        let level = match level {
            "entries" => None,
            number => Some(number.parse().ok()?),
        };
        let index = index.replace(['x', '/'], "").parse().ok()?;

        // These bounds keep the arithmetic of the other methods from overflowing.
        if level.is_some_and(|level| level >= LEVELS)
            || index >= u64::MAX / WIDTH
            || !(1..=WIDTH).contains(&width)
        {
            return None;
        }
        // The reading above is lenient, so a path counts only if it is the one that this tile has.
        let tile = Self { level, index, width };
        if tile.to_string() == path { Some(tile) } else { None }
    }

    /// Whether it holds entries, and not hashes.
    pub fn is_bundle(self) -> bool {
        self.level.is_none()
    }

    /// Whether a log of `size` has all that it holds.
    pub fn lies_in(self, size: u64) -> bool {
        self.indices().end <= size >> (HEIGHT * self.level.unwrap_or(0))
    }

    /// Returns the tiles of one level that hold its items from `first` up to `length`.
    fn row(level: Option<u32>, first: u64, length: u64) -> impl Iterator<Item = Self> {
        let end = if first < length { length.div_ceil(WIDTH) } else { 0 };
        (first / WIDTH..end).map(move |index| Self { level, index, width: WIDTH.min(length - index * WIDTH) })
    }

    /// Returns the tile from which a node of a log of `size` can be computed, and the range of that tile's hashes which
    /// lie below the node. Returns `None` if the log has no such node.
    pub fn holding(node: Position, size: u64) -> Option<(Self, Range<usize>)> {
        // Tiles store only every eighth level of the tree. A node above that level covers `span` of the stored hashes.
        let level = node.level / HEIGHT;
        let span = 1 << (node.level % HEIGHT);
        let first = node.index.checked_mul(span)?;
        let length = size.checked_shr(HEIGHT * level)?;

        let tile = Self::row(Some(level), first, length).next()?;
        if length - first < span {
            return None;
        }
        let start = (first % WIDTH) as usize;
        Some((tile, start..start + span as usize))
    }

    /// The indices of a bundle's entries, or of a tile's nodes in their level.
    pub fn indices(self) -> Range<u64> {
        self.index * WIDTH..self.index * WIDTH + self.width
    }

    /// The nodes whose hashes it holds.
    pub fn nodes(self) -> impl Iterator<Item = Position> {
        self.indices().map(move |index| Position { level: HEIGHT * self.level.unwrap_or(0), index })
    }

    /// The same tile once it is full. A log may then drop the partial ones.
    pub fn full(self) -> Self {
        Self { width: WIDTH, ..self }
    }

    /// Reads the hashes of this tile from its bytes, or from those of the same tile once it is full.
    pub fn read_hashes(self, bytes: &[u8]) -> Option<Vec<NodeHash>> {
        let (hashes, rest) = bytes.as_chunks();
        if !rest.is_empty() || !self.may_have(hashes.len()) {
            return None;
        }
        Some(hashes[..self.width as usize].iter().copied().map(NodeHash::from).collect())
    }

    /// Reads the entries of this bundle from its bytes, or from those of the same bundle once it is full.
    pub fn read_entries(self, mut bytes: &[u8]) -> Option<Vec<&[u8]>> {
        let mut entries = Vec::new();
        while let Some((length, rest)) = bytes.split_first_chunk() {
            let (entry, rest) = rest.split_at_checked(u16::from_be_bytes(*length).into())?;
            entries.push(entry);
            bytes = rest;
        }
        if !bytes.is_empty() || !self.may_have(entries.len()) {
            return None;
        }
        entries.truncate(self.width as usize);
        Some(entries)
    }

    /// Whether a file of `count` items can stand for this tile: it is either this tile, or the full one.
    fn may_have(self, count: usize) -> bool {
        count as u64 == self.width || count as u64 == WIDTH
    }
}

impl fmt::Display for Tile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.level {
            Some(level) => write!(f, "tile/{level}/")?,
            None => f.write_str("tile/entries/")?,
        }
        // The index is written in groups of three digits. Each but the last is a folder, and starts with `x`.
        let folders = self.index.max(1).ilog10() / 3;
        for group in (1..=folders).rev() {
            write!(f, "x{:03}/", self.index / 1000_u64.pow(group) % 1000)?;
        }
        write!(f, "{:03}", self.index % 1000)?;
        if self.width < WIDTH {
            write!(f, ".p/{}", self.width)?;
        }
        Ok(())
    }
}

/// Adds an entry to a bundle.
///
/// # Panics
/// If it is longer than [`crate::MAX_ENTRY_BYTES`].
pub fn add_entry(bundle: &mut Vec<u8>, entry: &[u8]) {
    bundle.extend(u16::try_from(entry.len()).expect("an entry's length fits 16 bits").to_be_bytes());
    bundle.extend(entry);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_specifications_examples_hold() {
        let partial =
            Tile::hashes(0, 70_000).filter(|tile| *tile != tile.full()).map(|tile| tile.to_string());
        assert_eq!(Vec::from_iter(partial), ["tile/0/273.p/112", "tile/1/001.p/17", "tile/2/000.p/1"]);
        assert_eq!(Tile::hashes(0, 70_000).count(), 273 + 1 + 1 + 1 + 1);
        assert_eq!(
            Vec::from_iter(Tile::hashes(0, 256).map(|tile| tile.to_string())),
            ["tile/0/000", "tile/1/000.p/1"]
        );
        let far = Tile::bundles(1_234_067 * WIDTH, u64::MAX).next().unwrap();
        assert_eq!(far.to_string(), "tile/entries/x001/x234/067");
    }

    #[test]
    fn a_tile_has_one_path() {
        for tile in Tile::hashes(0, 300_000).chain(Tile::bundles(0, 300_000)) {
            assert_eq!(Tile::parse(&tile.to_string()), Some(tile));
            assert!(tile.lies_in(300_000));
        }
        for path in
            ["tile/0/0", "tile/0/x000/001", "tile/8/000", "tile/0/000.p/0", "tile/0/000.p/256", "tile/00/000"]
        {
            assert_eq!(Tile::parse(path), None);
        }
    }

    #[test]
    fn a_bundle_with_bytes_missing_or_to_spare_is_refused() {
        let tile = Tile::bundles(0, 2).next().unwrap();
        let mut bundle = Vec::new();
        add_entry(&mut bundle, b"one");
        add_entry(&mut bundle, b"two");
        assert_eq!(tile.read_entries(&bundle), Some(vec![&b"one"[..], b"two"]));
        for length in 0..bundle.len() {
            assert_eq!(tile.read_entries(&bundle[..length]), None);
        }
        assert_eq!(tile.read_entries(&[&bundle[..], &[0, 0]].concat()), None);
    }
}

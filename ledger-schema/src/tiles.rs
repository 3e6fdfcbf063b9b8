//! A log as static files, as c2sp.org/tlog-tiles specifies them.

use std::{fmt, ops::Range};

use crate::merkle::{NodeHash, Position};

/// How many hashes a full tile holds, and how many entries a full bundle.
pub const WIDTH: u64 = 256;
const HEIGHT: u32 = WIDTH.ilog2();

/// One file of hashes or entries. It is shown as its path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    /// `None` for a bundle of entries.
    level: Option<u32>,
    index: u64,
    width: u64,
}

impl Tile {
    /// The bundles that hold the entries from `first` on, in a log of `size`.
    pub fn bundles(first: u64, size: u64) -> impl Iterator<Item = Self> {
        Self::row(None, first, size)
    }

    /// The tiles of hashes that a log of `size` has, and that it did not have at `old`.
    pub fn hashes(old: u64, size: u64) -> impl Iterator<Item = Self> {
        (0..u64::BITS / HEIGHT)
            .flat_map(move |level| Self::row(Some(level), old >> (HEIGHT * level), size >> (HEIGHT * level)))
    }

    /// The tile that has this path.
    pub fn parse(path: &str) -> Option<Self> {
        let (place, width) = path
            .split_once(".p/")
            .map_or(Some((path, WIDTH)), |(place, width)| Some((place, width.parse().ok()?)))?;
        let (level, index) = place.strip_prefix("tile/")?.split_once('/')?;
        let level = if level == "entries" {
            None
        } else {
            Some(level.parse().ok().filter(|&level| level < u64::BITS / HEIGHT)?)
        };
        let index = index.replace(['x', '/'], "").parse().ok().filter(|&index| index < u64::MAX / WIDTH)?;
        Some(Self { level, index, width })
            .filter(|tile| (1..=WIDTH).contains(&width) && tile.to_string() == path)
    }

    /// Whether it holds entries, and not hashes.
    pub fn is_bundle(self) -> bool {
        self.level.is_none()
    }

    /// Whether a log of `size` has all that it holds.
    pub fn lies_in(self, size: u64) -> bool {
        self.indices().end <= size >> (HEIGHT * self.level.unwrap_or(0))
    }

    fn row(level: Option<u32>, first: u64, length: u64) -> impl Iterator<Item = Self> {
        let end = if first < length { length.div_ceil(WIDTH) } else { 0 };
        (first / WIDTH..end).map(move |index| Self { level, index, width: WIDTH.min(length - index * WIDTH) })
    }

    /// The tile from which a node of a log of `size` follows, and which of its hashes lie below that node.
    /// `None` if the log has no such node.
    pub fn holding(node: Position, size: u64) -> Option<(Self, Range<usize>)> {
        let (level, span) = (node.level / HEIGHT, 1 << (node.level % HEIGHT));
        let (first, length) = (node.index.checked_mul(span)?, size.checked_shr(HEIGHT * level)?);
        let tile = Self::row(Some(level), first, length).next().filter(|_| length - first >= span)?;
        Some((tile, (first % WIDTH) as usize..(first % WIDTH + span) as usize))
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

    /// Reads the hashes of this tile from its bytes, or from those of a wider one.
    pub fn read_hashes(self, bytes: &[u8]) -> Option<Vec<NodeHash>> {
        let (hashes, []) = bytes.as_chunks() else { return None };
        let is_whole = [self.width, WIDTH].contains(&(hashes.len() as u64));
        is_whole.then(|| hashes[..self.width as usize].iter().copied().map(NodeHash::from).collect())
    }

    /// Reads the entries of this bundle from its bytes, or from those of a wider one.
    pub fn read_entries(self, mut bytes: &[u8]) -> Option<Vec<&[u8]>> {
        let mut entries = Vec::new();
        while let Some((length, rest)) = bytes.split_first_chunk() {
            let entry;
            (entry, bytes) = rest.split_at_checked(u16::from_be_bytes(*length).into())?;
            entries.push(entry);
        }
        let is_whole = bytes.is_empty() && [self.width, WIDTH].contains(&(entries.len() as u64));
        entries.truncate(self.width as usize);
        is_whole.then_some(entries)
    }
}

impl fmt::Display for Tile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tile/{}/", self.level.map_or("entries".to_owned(), |level| level.to_string()))?;
        for group in (1..=self.index.max(1).ilog10() / 3).rev() {
            write!(f, "x{:03}/", self.index / 1000_u64.pow(group) % 1000)?;
        }
        write!(f, "{:03}", self.index % 1000)?;
        if self.width < WIDTH { write!(f, ".p/{}", self.width) } else { Ok(()) }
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
            assert_eq!(Tile::parse(&tile.to_string()), Some(tile).filter(|tile| tile.lies_in(300_000)));
        }
        for path in
            ["tile/0/0", "tile/0/x000/001", "tile/8/000", "tile/0/000.p/0", "tile/0/000.p/256", "tile/00/000"]
        {
            assert_eq!(Tile::parse(path), None);
        }
    }

    #[test]
    fn a_bundle_with_bytes_missing_or_to_spare_is_refused() {
        let (tile, mut bundle) = (Tile::bundles(0, 2).next().unwrap(), Vec::new());
        [b"one", b"two"].iter().for_each(|entry| add_entry(&mut bundle, *entry));
        assert_eq!(tile.read_entries(&bundle), Some(vec![&b"one"[..], b"two"]));
        (0..bundle.len()).for_each(|length| assert_eq!(tile.read_entries(&bundle[..length]), None));
        assert_eq!(tile.read_entries(&[&bundle[..], &[0, 0]].concat()), None);
    }
}

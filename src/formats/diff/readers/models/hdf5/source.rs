//! Gives the library the bytes of an HDF5 file, and watches them for soft and external links.
//!
//! The library lists only hard links, and has no way to ask for the others. But it must read a link's message in order
//! to pass over it. So all that it reads, apart from the values of datasets, is searched for such a message. Bytes
//! that only look like one cost no more than a comparison by bytes.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use hdf5_pure::{FormatError, Source};

use crate::formats::{blob::Blob, diff::readers::library::LibrarySource};

#[derive(Clone)]
pub struct Hdf5Source {
    pub library: LibrarySource,
    is_reading_values: Arc<AtomicBool>,
    has_met_link: Arc<AtomicBool>,
}

impl Hdf5Source {
    pub fn of(blob: &Blob) -> Self {
        Self {
            library: LibrarySource::of(blob),
            is_reading_values: Arc::default(),
            has_met_link: Arc::default(),
        }
    }

    pub fn has_met_link(&self) -> bool {
        self.has_met_link.load(Ordering::Relaxed)
    }

    pub fn reading_values<T>(&self, read: impl FnOnce() -> T) -> T {
        self.is_reading_values.store(true, Ordering::Relaxed);
        let values = read();
        self.is_reading_values.store(false, Ordering::Relaxed);
        values
    }
}

impl Source for Hdf5Source {
    fn len(&self) -> u64 {
        self.library.blob.len()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<(), FormatError> {
        self.library.read_at(offset, buffer).map_err(|error| FormatError::Source(error.to_string()))?;
        if !self.is_reading_values.load(Ordering::Relaxed)
            && memchr::memchr_iter(LINK_VERSION, buffer).any(|start| starts_link(&buffer[start..]).is_some())
        {
            self.has_met_link.store(true, Ordering::Relaxed);
        }
        Ok(())
    }
}

const LINK_VERSION: u8 = 1;

/// Returns `Some` if the bytes start as the message of a link that is not hard. The HDF5 specification has that
/// message in section IV.A.2.g.
fn starts_link(bytes: &[u8]) -> Option<()> {
    const HAS_CREATION_ORDER: u8 = 0x04;
    const HAS_TYPE: u8 = 0x08;
    const HAS_CHARACTER_SET: u8 = 0x10;

    // The type is 1 for a soft link, and 64 for an external one.
    let [LINK_VERSION, flags @ 0..0x20, 1 | 64, rest @ ..] = bytes else { return None };
    let order_bytes = if flags & HAS_CREATION_ORDER == 0 { 0 } else { 8 };
    let character_set_bytes = usize::from(flags & HAS_CHARACTER_SET != 0);
    let rest = rest.get(order_bytes + character_set_bytes..)?;

    let (length, rest) = rest.split_at_checked(1 << (flags & 3))?;
    let name_bytes = length.iter().rev().fold(0_usize, |sum, &byte| sum << 8 | usize::from(byte));
    let (name, rest) = rest.split_at_checked(name_bytes)?;
    let (length, rest) = rest.split_first_chunk()?;
    let target = rest.get(..u16::from_le_bytes(*length).into())?;
    let is_link = flags & HAS_TYPE != 0 && !name.is_empty() && !name.contains(&0) && !target.is_empty();
    is_link.then_some(())
}

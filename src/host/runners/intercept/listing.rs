//! Changes the order in which a folder's entries are listed.

use std::{fs, io, mem::offset_of, ops::Range};

use serde::{Deserialize, Serialize};

use super::memory::TracedMemory;
use crate::host::runners::ptrace::StoppedCall;

/// Where an entry has the position from which a listing goes on after it, its own length, and its name.
const NEXT_POSITION: Range<usize> = offset_of!(libc::dirent64, d_off)..LENGTH;
const LENGTH: usize = offset_of!(libc::dirent64, d_reclen);
const NAME: usize = offset_of!(libc::dirent64, d_name);

/// The kernel lists these folders in one order on every host.
const KERNEL_FOLDERS: [&str; 3] = ["/dev", "/proc", "/sys"];

/// An order by name. A large folder is listed in batches of some hundred entries, each of which is sorted by itself.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum ListingOrder {
    Ascending,
    Descending,
}

impl ListingOrder {
    /// Sorts the `length` bytes of entries that a `getdents64` call has returned.
    pub(super) fn apply(self, call: &StoppedCall, length: usize, memory: &TracedMemory) -> io::Result<()> {
        let folder = fs::read_link(format!("/proc/{}/fd/{}", call.thread, call.arguments[0] as i32))?;
        if KERNEL_FOLDERS.iter().any(|kernel_folder| folder.starts_with(kernel_folder)) {
            return Ok(());
        }
        let address = call.arguments[1];
        memory.write(address, &self.sorted(&memory.read(address, length)?))
    }

    fn sorted(self, batch: &[u8]) -> Vec<u8> {
        let listed = entries_of(batch);
        let mut entries = listed.clone();
        entries.sort_by_key(|entry| entry[NAME..].split(|&byte| byte == 0).next());
        if let Self::Descending = self {
            entries.reverse();
        }
        let mut sorted = Vec::new();
        for (entry, displaced) in entries.into_iter().zip(listed) {
            // The positions stay where they were, so that the last one still leads to the next batch.
            let mut entry = entry.to_vec();
            entry[NEXT_POSITION].copy_from_slice(&displaced[NEXT_POSITION]);
            sorted.extend(entry);
        }
        sorted
    }
}

fn entries_of(mut batch: &[u8]) -> Vec<&[u8]> {
    let mut entries = Vec::new();
    while batch.len() > NAME {
        let length = usize::from(u16::from_ne_bytes([batch[LENGTH], batch[LENGTH + 1]]));
        let (entry, rest) = batch.split_at(length.clamp(NAME, batch.len()));
        entries.push(entry);
        batch = rest;
    }
    entries
}

#[cfg(test)]
mod tests {
    use super::*;

    fn batch(names: [&str; 3]) -> Vec<u8> {
        let mut batch = Vec::new();
        for (position, name) in (1_u64..).zip(names) {
            let length = (NAME + name.len() + 1).next_multiple_of(8);
            let mut entry = vec![0; length];
            entry[NEXT_POSITION].copy_from_slice(&position.to_ne_bytes());
            entry[LENGTH..LENGTH + 2].copy_from_slice(&(length as u16).to_ne_bytes());
            entry[NAME..NAME + name.len()].copy_from_slice(name.as_bytes());
            batch.extend(entry);
        }
        batch
    }

    #[test]
    fn entries_of_any_length_are_sorted_and_their_positions_stay() {
        let listed = batch(["b", "a-long-name", "c"]);
        assert_eq!(ListingOrder::Ascending.sorted(&listed), batch(["a-long-name", "b", "c"]));
        assert_eq!(ListingOrder::Descending.sorted(&listed), batch(["c", "b", "a-long-name"]));
    }
}

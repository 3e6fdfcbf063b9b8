//! A list that may be larger than memory, and that lasts only as long as the process needs it.
//!
//! Each item is JSON, with its length before and after it. So the list can be read from either end.

use std::{fs::File, io, marker::PhantomData, ops::Range, os::unix::fs::FileExt as _};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::base::error::{Doing as _, Result};

/// When the latest items take more than this, they move into a file in `TMPDIR`.
const MOST_BYTES_IN_MEMORY: usize = 4 << 20;
const LENGTH_BYTES: u64 = size_of::<u64>() as u64;

pub struct TemporaryList<T> {
    /// The file with the older items, once there are any.
    file: Option<File>,
    file_bytes: u64,
    /// The items that follow those in the file.
    latest: Vec<u8>,
    item: PhantomData<T>,
}

/// Where an item starts in its list.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ItemOffset(u64);

impl<T> Default for TemporaryList<T> {
    fn default() -> Self {
        Self { file: None, file_bytes: 0, latest: Vec::new(), item: PhantomData }
    }
}

impl<T: Serialize + DeserializeOwned> TemporaryList<T> {
    pub fn push(&mut self, item: &T) -> Result<ItemOffset> {
        let offset = ItemOffset(self.length_bytes());
        let json = serde_json::to_vec(item).expect("an item is plain JSON");
        let length = (json.len() as u64).to_le_bytes();
        for part in [&length[..], &json, &length] {
            self.latest.extend_from_slice(part);
        }
        if self.latest.len() > MOST_BYTES_IN_MEMORY {
            self.move_to_file().doing("write in", std::env::temp_dir())?;
        }
        Ok(offset)
    }

    fn move_to_file(&mut self) -> io::Result<()> {
        let file = match &self.file {
            Some(file) => file,
            None => self.file.insert(tempfile::tempfile()?),
        };
        file.write_all_at(&self.latest, self.file_bytes)?;
        self.file_bytes += self.latest.len() as u64;
        self.latest = Vec::new();
        Ok(())
    }

    fn length_bytes(&self) -> u64 {
        self.file_bytes + self.latest.len() as u64
    }

    #[cfg(feature = "cli")]
    pub fn get(&self, offset: ItemOffset) -> Result<T> {
        let mut rest = offset.0..self.length_bytes();
        self.take_first(&mut rest).doing("read", std::env::temp_dir())
    }

    /// Returns the items in the order in which they were added. A failure is the last item.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Result<T>> {
        TemporaryItems { list: self, unread: 0..self.length_bytes() }
    }

    /// Reads the first item in the bytes `unread`, and takes it out of that range.
    fn take_first(&self, unread: &mut Range<u64>) -> io::Result<T> {
        let length = self.length_at(unread.start)?;
        let start = unread.start + LENGTH_BYTES;
        unread.start = start + length + LENGTH_BYTES;
        self.item_at(start, length)
    }

    /// Reads the last item in the bytes `unread`, and takes it out of that range.
    fn take_last(&self, unread: &mut Range<u64>) -> io::Result<T> {
        let end = unread.end - LENGTH_BYTES;
        let length = self.length_at(end)?;
        unread.end = end - length - LENGTH_BYTES;
        self.item_at(end - length, length)
    }

    fn length_at(&self, start: u64) -> io::Result<u64> {
        let mut length = [0; LENGTH_BYTES as usize];
        self.read_at(start, &mut length)?;
        Ok(u64::from_le_bytes(length))
    }

    fn item_at(&self, start: u64, length: u64) -> io::Result<T> {
        let mut json = vec![0; length as usize];
        self.read_at(start, &mut json)?;
        Ok(serde_json::from_slice(&json)?)
    }

    /// No item lies partly in the file and partly in memory.
    fn read_at(&self, start: u64, bytes: &mut [u8]) -> io::Result<()> {
        if let Some(file) = &self.file
            && start < self.file_bytes
        {
            return file.read_exact_at(bytes, start);
        }
        let start_in_memory = (start - self.file_bytes) as usize;
        bytes.copy_from_slice(&self.latest[start_in_memory..][..bytes.len()]);
        Ok(())
    }
}

struct TemporaryItems<'a, T> {
    list: &'a TemporaryList<T>,
    unread: Range<u64>,
}

impl<T> TemporaryItems<'_, T> {
    fn end_after_failure(&mut self, item: io::Result<T>) -> Result<T> {
        item.or_else(|error| {
            self.unread = 0..0;
            Err(error).doing("read", std::env::temp_dir())
        })
    }
}

impl<T: Serialize + DeserializeOwned> Iterator for TemporaryItems<'_, T> {
    type Item = Result<T>;

    fn next(&mut self) -> Option<Result<T>> {
        if self.unread.is_empty() {
            return None;
        }
        let item = self.list.take_first(&mut self.unread);
        Some(self.end_after_failure(item))
    }
}

impl<T: Serialize + DeserializeOwned> DoubleEndedIterator for TemporaryItems<'_, T> {
    fn next_back(&mut self) -> Option<Result<T>> {
        if self.unread.is_empty() {
            return None;
        }
        let item = self.list.take_last(&mut self.unread);
        Some(self.end_after_failure(item))
    }
}

#[cfg(all(test, feature = "cli"))]
mod tests {
    use super::*;

    #[test]
    fn items_come_back_from_either_end_and_by_offset_after_the_list_has_left_memory() {
        let items = ["a".to_owned(), "b".repeat(MOST_BYTES_IN_MEMORY), String::new(), "d".to_owned()];
        let mut list = TemporaryList::default();
        let mut offsets = Vec::new();
        for item in &items {
            offsets.push(list.push(item).unwrap());
            assert_eq!(list.get(offsets[0]).unwrap(), "a");
        }
        assert!(list.file.is_some() && !list.latest.is_empty());
        assert!(list.iter().map(Result::unwrap).eq(items.clone()));
        assert!(list.iter().rev().map(Result::unwrap).eq(items.clone().into_iter().rev()));
        assert_eq!(list.get(offsets[3]).unwrap(), "d");
    }
}

//! A list that may be larger than memory, and that lasts only as long as the process needs it.
//!
//! Each item is JSON, with its length before and after it. So the list can be read from either end.

use std::{
    io::{self, Read as _, Seek as _, SeekFrom, Write as _},
    marker::PhantomData,
    ops::Range,
    sync::Mutex,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tempfile::SpooledTempFile;

use crate::base::error::{Doing as _, Result};

/// A longer list moves into a file in `TMPDIR`.
const MOST_BYTES_IN_MEMORY: usize = 4 << 20;
const LENGTH_BYTES: u64 = size_of::<u64>() as u64;

pub struct TemporaryList<T> {
    file: Mutex<SpooledTempFile>,
    length_bytes: u64,
    item: PhantomData<T>,
}

/// Where an item starts in its list.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ItemOffset(u64);

impl<T> Default for TemporaryList<T> {
    fn default() -> Self {
        let file = Mutex::new(SpooledTempFile::new(MOST_BYTES_IN_MEMORY));
        Self { file, length_bytes: 0, item: PhantomData }
    }
}

impl<T: Serialize + DeserializeOwned> TemporaryList<T> {
    pub fn push(&mut self, item: &T) -> Result<ItemOffset> {
        let json = serde_json::to_vec(item).expect("an item is plain JSON");
        let length = (json.len() as u64).to_le_bytes();
        let record = [&length[..], &json, &length].concat();

        let start = self.length_bytes;
        let file = self.file.get_mut().unwrap();
        let written = file.seek(SeekFrom::Start(start)).and_then(|_| file.write_all(&record));
        written.doing("write in", std::env::temp_dir())?;
        self.length_bytes += record.len() as u64;
        Ok(ItemOffset(start))
    }

    pub fn get(&self, offset: ItemOffset) -> Result<T> {
        let mut rest = offset.0..self.length_bytes;
        self.take_first(&mut rest).doing("read", std::env::temp_dir())
    }

    /// Returns the items in the order in which they were added. A failure is the last item.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Result<T>> {
        TemporaryItems { list: self, unread: 0..self.length_bytes }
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

    fn read_at(&self, start: u64, bytes: &mut [u8]) -> io::Result<()> {
        let mut file = self.file.lock().unwrap();
        file.seek(SeekFrom::Start(start))?;
        file.read_exact(bytes)
    }
}

struct TemporaryItems<'a, T> {
    list: &'a TemporaryList<T>,
    unread: Range<u64>,
}

impl<T> TemporaryItems<'_, T> {
    fn end_after_failure(&mut self, item: io::Result<T>) -> Result<T> {
        if item.is_err() {
            self.unread = 0..0;
        }
        item.doing("read", std::env::temp_dir())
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_come_back_from_either_end_and_by_offset_after_the_list_has_left_memory() {
        let items = ["a".to_owned(), "b".repeat(MOST_BYTES_IN_MEMORY), String::new(), "d".to_owned()];
        let mut list = TemporaryList::default();
        let mut offsets = Vec::new();
        for item in &items {
            offsets.push(list.push(item).unwrap());
            // A reading in between must not move the place of the next write.
            assert_eq!(list.get(offsets[0]).unwrap(), "a");
        }
        assert!(list.file.lock().unwrap().is_rolled());
        assert!(list.iter().map(Result::unwrap).eq(items.clone()));
        assert!(list.iter().rev().map(Result::unwrap).eq(items.clone().into_iter().rev()));
        assert_eq!(list.get(offsets[3]).unwrap(), "d");
    }
}

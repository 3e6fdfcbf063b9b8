//! A map that may be larger than memory, and that lasts only as long as the process needs it.

use std::{iter, marker::PhantomData};

use ledger_schema::{Digest, ObjectRef, ObjectType};
use serde::{Serialize, de::DeserializeOwned};

use super::sorted::{ScratchFolder, SortedMap};
use crate::base::error::Result;

/// How many entries are read at a time. That is enough to keep all cores busy.
const PAGE_ENTRIES: usize = 1 << 16;

/// A key of a [`TemporaryMap`]. Keys are in the order of their bytes.
pub trait MapKey: Sized {
    fn to_key_bytes(&self) -> Vec<u8>;
    fn from_key_bytes(bytes: &[u8]) -> Option<Self>;
}

impl MapKey for Digest {
    fn to_key_bytes(&self) -> Vec<u8> {
        self.as_bytes().to_vec()
    }

    fn from_key_bytes(bytes: &[u8]) -> Option<Self> {
        <[u8; 32]>::try_from(bytes).ok().map(Self::from)
    }
}

/// The digest comes first, so objects are in the order of their digests.
impl MapKey for ObjectRef {
    fn to_key_bytes(&self) -> Vec<u8> {
        let is_tree = u8::from(self.r#type == ObjectType::Tree);
        [self.digest.as_bytes().as_slice(), &self.size.to_be_bytes(), &[is_tree]].concat()
    }

    fn from_key_bytes(bytes: &[u8]) -> Option<Self> {
        let (digest, rest) = bytes.split_first_chunk::<32>()?;
        let (size, is_tree) = rest.split_first_chunk::<8>()?;
        let r#type = if is_tree == [1] { ObjectType::Tree } else { ObjectType::File };
        Some(Self { r#type, digest: Digest::from(*digest), size: u64::from_be_bytes(*size) })
    }
}

/// A small map stays in memory. A large one moves into sorted files in `TMPDIR`.
pub struct TemporaryMap<K, V> {
    map: SortedMap,
    /// This comes after the map, so that it is removed after the map's files.
    _scratch: ScratchFolder,
    entry: PhantomData<(K, V)>,
}

pub type TemporarySet<K> = TemporaryMap<K, ()>;

impl<K, V> Default for TemporaryMap<K, V> {
    fn default() -> Self {
        let scratch = ScratchFolder::with_random_name();
        Self { map: SortedMap::empty(scratch.path()), _scratch: scratch, entry: PhantomData }
    }
}

impl<K: MapKey, V: Serialize + DeserializeOwned> TemporaryMap<K, V> {
    /// Sets the value at `key`, in place of any that it had.
    pub fn insert(&mut self, key: &K, value: &V) -> Result<()> {
        self.map.write_json(key.to_key_bytes(), value);
        self.map.commit_and_spill_if_full()
    }

    pub fn get(&self, key: &K) -> Result<Option<V>> {
        self.map.read_json(&key.to_key_bytes())
    }

    pub fn contains(&self, key: &K) -> Result<bool> {
        Ok(self.map.value(&key.to_key_bytes())?.is_some())
    }

    /// Removes the value at `key`, and returns it.
    pub fn take(&mut self, key: &K) -> Result<Option<V>> {
        let value = self.get(key)?;
        if value.is_some() {
            self.map.write(key.to_key_bytes(), None);
            self.map.commit_and_spill_if_full()?;
        }
        Ok(value)
    }

    /// Returns the entries in the order of their keys, many at a time. A failure is the last item.
    pub fn pages(&self) -> impl Iterator<Item = Result<Vec<(K, V)>>> {
        let mut next_start = Some(Vec::new());
        iter::from_fn(move || {
            let page = match self.page_from(&next_start.take()?) {
                Ok(page) => page,
                Err(error) => return Some(Err(error)),
            };
            let (last_key, _) = page.last()?;
            // With a zero at its end, a key sorts straight after itself.
            next_start = Some([last_key.to_key_bytes(), vec![0]].concat());
            Some(Ok(page))
        })
    }

    /// Returns the entries in the order of their keys. A failure is the last item.
    pub fn iter(&self) -> impl Iterator<Item = Result<(K, V)>> {
        self.pages().flat_map(|page| match page {
            Ok(entries) => entries.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        })
    }

    pub fn keys(&self) -> impl Iterator<Item = Result<K>> {
        self.iter().map(|entry| Ok(entry?.0))
    }

    fn page_from(&self, start: &[u8]) -> Result<Vec<(K, V)>> {
        let mut page = Vec::new();
        self.map.walk(&[], start, |key, value| {
            page.push(K::from_key_bytes(key).zip(serde_json::from_slice(&value).ok()));
            page.len() < PAGE_ENTRIES
        })?;
        page.into_iter().collect::<Option<_>>().ok_or_else(|| self.map.garbled())
    }
}

impl<K: MapKey> TemporaryMap<K, u64> {
    /// Sets the number at `key`, unless that has a higher one already.
    pub fn raise(&mut self, key: &K, number: u64) -> Result<()> {
        if self.get(key)?.is_none_or(|known| known < number) {
            self.insert(key, &number)?;
        }
        Ok(())
    }
}

impl<K: MapKey> TemporarySet<K> {
    pub fn add(&mut self, key: &K) -> Result<()> {
        self.insert(key, &())
    }

    /// Returns the keys in their order, many at a time. A failure is the last item.
    pub fn key_pages(&self) -> impl Iterator<Item = Result<Vec<K>>> {
        self.pages().map(|page| Ok(page?.into_iter().map(|(key, ())| key).collect()))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn entries_come_back_in_order_across_pages_after_the_map_has_left_memory() {
        let mut map = TemporaryMap::<Digest, usize>::default();
        let mut expected = BTreeMap::new();
        for number in 0..PAGE_ENTRIES + 3 {
            let key = Digest::of(number.to_string());
            map.insert(&key, &number).unwrap();
            expected.insert(key, number);
        }
        map.map.spill().unwrap();
        map.insert(&Digest::of("1"), &0).unwrap();
        expected.insert(Digest::of("1"), 0);
        assert_eq!(map.take(&Digest::of("2")).unwrap(), expected.remove(&Digest::of("2")));

        assert!(!map.contains(&Digest::of("2")).unwrap());
        assert_eq!(map.pages().map(|page| page.unwrap().len()).collect::<Vec<_>>(), [PAGE_ENTRIES, 2]);
        assert!(map.iter().map(Result::unwrap).eq(expected));
    }

    #[test]
    fn objects_with_one_digest_differ_by_type_and_by_length() {
        let file = ObjectRef::of(ObjectType::File, b"bytes");
        let objects = [file, ObjectRef { r#type: ObjectType::Tree, ..file }, ObjectRef { size: 256, ..file }];
        let mut set = TemporarySet::default();
        for object in objects.iter().chain(&objects) {
            set.add(object).unwrap();
        }
        assert!(set.keys().map(Result::unwrap).eq(objects));
        assert!(set.contains(&file).unwrap());
    }
}

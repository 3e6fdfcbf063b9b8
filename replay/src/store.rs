//! Where folds keep their state.
//!
//! A fold takes the events one by one, and keeps what it needs of each. An audit folds the whole log
//! afresh. That would be too slow for an append, which folds just its own events into state that the ledger has kept.
//! Both go through [`Store`], and so run the very same code.

use std::{collections::BTreeMap, marker::PhantomData};

use serde::{Serialize, de::DeserializeOwned};

/// An ordered map of bytes. Its content is a cache: folding the log again gives it back.
pub trait Store {
    /// The value at `key`.
    fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>, StoreError>;
    /// The values of all keys that start with `prefix`, in the keys' order.
    fn scan(&self, prefix: &[u8]) -> Result<Vec<Vec<u8>>, StoreError>;
    /// Sets the value at `key`, or removes it.
    fn set(&mut self, key: Vec<u8>, value: Option<Vec<u8>>);

    /// Sets the value at `key`, unless it has one. A store for which a look-up is costly may put that off.
    fn set_first(&mut self, key: Vec<u8>, value: Vec<u8>) -> Result<(), StoreError> {
        if self.get(&key)?.is_none() {
            self.set(key, Some(value));
        }
        Ok(())
    }
}

/// A store that cannot be read, or that holds what no fold put there.
#[derive(Debug, thiserror::Error)]
#[error("the cached projections are unreadable: {0}")]
pub struct StoreError(String);

impl StoreError {
    /// Wraps the store's own error.
    pub fn new(cause: impl ToString) -> Self {
        Self(cause.to_string())
    }
}

/// A store in memory.
#[derive(Debug, Default)]
pub struct MemoryStore(BTreeMap<Vec<u8>, Vec<u8>>);

impl Store for MemoryStore {
    fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>, StoreError> {
        Ok(self.0.get(key).cloned())
    }

    fn scan(&self, prefix: &[u8]) -> Result<Vec<Vec<u8>>, StoreError> {
        let matching = self.0.range(prefix.to_vec()..).take_while(|(key, _)| key.starts_with(prefix));
        Ok(matching.map(|(_, value)| value.clone()).collect())
    }

    fn set(&mut self, key: Vec<u8>, value: Option<Vec<u8>>) {
        match value {
            Some(value) => self.0.insert(key, value),
            None => self.0.remove(&key),
        };
    }
}

/// The first byte of each table's keys, in one place so that no two tables share one. The order is stored, so a
/// new table goes last.
#[derive(Clone, Copy)]
pub(crate) enum Space {
    Chains,
    Promises,
    Pending,
    Stages,
    Pipelines,
    EngineRecords,
    Models,
    Origins,
    Adoptions,
    Installs,
    Locks,
    FirstMentions,
    Rejected,
    Downloads,
    Benchmarks,
    Members,
    KeyEvents,
    Results,
    ResultsByWork,
    LatestResults,
    PendingReports,
    StagesByPipeline,
    StagesByOutput,
    Successes,
}

impl Space {
    pub(crate) fn key(self, parts: &[&[u8]]) -> Vec<u8> {
        let mut key = Vec::with_capacity(64);
        key.push(self as u8);
        for part in parts {
            key.extend_from_slice(part);
        }
        key
    }
}

/// A part of a store whose values have one type.
pub(crate) struct Table<V>(Space, PhantomData<V>);

impl<V: Serialize + DeserializeOwned> Table<V> {
    pub(crate) const fn new(space: Space) -> Self {
        Self(space, PhantomData)
    }

    pub(crate) fn get(&self, store: &impl Store, key: &[&[u8]]) -> Result<Option<V>, StoreError> {
        store.get(&self.0.key(key))?.as_deref().map(Self::decode).transpose()
    }

    pub(crate) fn all(&self, store: &impl Store) -> Result<Vec<V>, StoreError> {
        self.starting(store, &[])
    }

    /// Returns the values whose keys start with `prefix`, in the order of their keys.
    pub(crate) fn starting(&self, store: &impl Store, prefix: &[&[u8]]) -> Result<Vec<V>, StoreError> {
        store.scan(&self.0.key(prefix))?.iter().map(|bytes| Self::decode(bytes)).collect()
    }

    pub(crate) fn put(&self, store: &mut impl Store, key: &[&[u8]], value: &V) {
        store.set(self.0.key(key), Some(Self::encode(value)));
    }

    /// Sets the value at `key`, unless it has one.
    pub(crate) fn put_first(
        &self,
        store: &mut impl Store,
        key: &[&[u8]],
        value: &V,
    ) -> Result<(), StoreError> {
        store.set_first(self.0.key(key), Self::encode(value))
    }

    pub(crate) fn has(&self, store: &impl Store, key: &[&[u8]]) -> Result<bool, StoreError> {
        Ok(store.get(&self.0.key(key))?.is_some())
    }

    pub(crate) fn remove(&self, store: &mut impl Store, key: &[&[u8]]) {
        store.set(self.0.key(key), None);
    }

    /// Removes the value at `key`, and returns it.
    pub(crate) fn take(&self, store: &mut impl Store, key: &[&[u8]]) -> Result<Option<V>, StoreError> {
        let value = self.get(store, key)?;
        if value.is_some() {
            store.set(self.0.key(key), None);
        }
        Ok(value)
    }

    fn encode(value: &V) -> Vec<u8> {
        serde_json::to_vec(value).expect("state is plain JSON")
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<V, StoreError> {
        serde_json::from_slice(bytes).map_err(StoreError::new)
    }
}

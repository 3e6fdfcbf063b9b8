//! The part of a sorted map in which the rules and the projections keep their state.

use stagelog_replay::{Store, StoreError};

use super::SortedMap;

/// The first byte of every key of that part. The map's owner gives its own keys other ones.
const STATE: u8 = b's';

fn state_key(key: &[u8]) -> Vec<u8> {
    [&[STATE], key].concat()
}

impl Store for SortedMap {
    fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>, StoreError> {
        self.value(&state_key(key)).map_err(StoreError::new)
    }

    fn scan(&self, prefix: &[u8]) -> Result<Vec<Vec<u8>>, StoreError> {
        self.values(&state_key(prefix)).map_err(StoreError::new)
    }

    fn set(&mut self, key: Vec<u8>, value: Option<Vec<u8>>) {
        self.write(state_key(&key), value);
    }
}

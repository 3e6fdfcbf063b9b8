//! Values of a map that are JSON.

use serde::{Serialize, de::DeserializeOwned};

use super::SortedMap;
use crate::base::error::Result;

impl SortedMap {
    pub fn read_json<T: DeserializeOwned>(&self, key: &[u8]) -> Result<Option<T>> {
        let Some(bytes) = self.value(key)? else { return Ok(None) };
        serde_json::from_slice(&bytes).map(Some).map_err(|_| self.garbled())
    }

    pub fn write_json(&mut self, key: Vec<u8>, value: &impl Serialize) {
        self.write(key, Some(serde_json::to_vec(value).expect("it is plain JSON")));
    }
}

//! Small files of caches: a line of JSON, and then the SHA-256 of that line.

use std::path::Path;

use ledger_schema::Digest;
use serde::{Serialize, de::DeserializeOwned};

use crate::base::{
    error::Result,
    os::{files, files::Durability},
};

/// Returns `None` if the file is missing or garbled, or holds another type.
pub fn read<T: DeserializeOwned>(path: &Path) -> Option<T> {
    let file = files::open_regular(path).ok()?;
    let bytes = files::read_up_to(file, files::LONGEST_DATA_BYTES).ok()?;
    let (json, checksum) = str::from_utf8(&bytes).ok()?.trim_end().split_once('\n')?;
    if checksum.parse() != Ok(Digest::of(json)) {
        return None;
    }
    serde_json::from_str(json).ok()
}

/// Replaces the file in one step.
pub fn write(path: &Path, value: &impl Serialize, durability: Durability) -> Result<()> {
    let json = serde_json::to_string(value).expect("a cache is plain JSON");
    files::replace(path, format!("{json}\n{}\n", Digest::of(&json)).as_bytes(), durability)
}

/// Returns the CRC-32 of some bytes. That shows any flipped bit, and costs far less than a SHA-256.
pub fn crc(bytes: &[u8]) -> u32 {
    let mut crc = flate2::Crc::new();
    crc.update(bytes);
    crc.sum()
}

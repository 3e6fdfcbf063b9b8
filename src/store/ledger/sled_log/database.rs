//! The keys of sled, and the calls to it. Only a child process makes those calls.
//!
//! | Key | Value |
//! |---|---|
//! | `e` index | the entry's line |
//! | `b` index | its body, if that is detached |

use std::{io, mem::ManuallyDrop, path::Path};

use crate::{
    base::error::Result,
    store::{
        ledger::{event, window},
        objects::Objects,
    },
};

pub const ENTRY: u8 = b'e';
pub const BODY: u8 = b'b';

/// How many entries a sled leaf has. A leaf is read and written whole.
const FANOUT: usize = 128;

#[derive(prost::Message)]
pub struct SledRecord {
    #[prost(bytes, tag = "1")]
    pub key: Vec<u8>,
    #[prost(bytes, tag = "3")]
    pub value: Vec<u8>,
}

/// Numbers are big-endian, so that keys sort as their numbers do.
pub fn key(sort: u8, index: u64) -> Vec<u8> {
    [[sort].as_slice(), &index.to_be_bytes()].concat()
}

/// Returns what sled keeps of the line at `index`.
pub fn records_of(index: u64, line: Vec<u8>, objects: &Objects) -> Result<Vec<SledRecord>> {
    let mut records = Vec::new();
    if window::may_be_detached(&line) {
        let logged = event::read(index, &line, objects)?;
        if logged.event().detached {
            records.push(SledRecord { key: key(BODY, index), value: logged.body_json().into() });
        }
    }
    records.push(SledRecord { key: key(ENTRY, index), value: line });
    Ok(records)
}

/// Says whether sled has ever been opened in `folder`.
pub fn exists(folder: &Path) -> bool {
    folder.join("metadata").exists()
}

/// A sled that has failed would hang as it is dropped, so only [`close`] does that.
pub type OpenSled = ManuallyDrop<sled::Db<FANOUT>>;

pub fn open(folder: &Path) -> io::Result<OpenSled> {
    let config = sled::Config::new()
        .path(folder)
        .flush_every_ms(None)
        .cache_capacity_bytes(32 << 20)
        .zstd_compression_level(1);
    Ok(ManuallyDrop::new(config.open()?))
}

/// Makes all that sled was given durable, and closes it.
pub fn close(sled: OpenSled) -> io::Result<()> {
    sled.flush()?;
    drop(ManuallyDrop::into_inner(sled));
    Ok(())
}

/// Shows `visit` each key of one sort with its value, in order. `folder` is a copy, so sled need not tidy it.
pub fn scan(
    folder: &Path,
    sort: u8,
    mut visit: impl FnMut(&[u8], &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let sled = open(folder)?;
    let mut last_key = None;
    for pair in sled.scan_prefix([sort]) {
        let (key, value) = pair?;
        // A sound sled never goes back. If this one does, the scan might never end.
        if last_key.is_some_and(|last_key| key <= last_key) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        visit(&key, &value)?;
        last_key = Some(key);
    }
    Ok(())
}

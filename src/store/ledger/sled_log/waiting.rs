//! The file `waiting`, which holds the records that sled has yet to get.
//!
//! Each is a protobuf message, with its length before it and its CRC-32 after it. The file is not synced, and is
//! written anew from the journal after a crash.

use std::{
    fs::{self, File},
    io::Write as _,
    path::Path,
};

use ledger_schema::Digest;
use prost::Message as _;

use super::database::SledRecord;
use crate::{
    base::{
        error::{Doing as _, Result},
        os::{files, files::Durability},
    },
    store::checksummed::crc,
};

const FILE: &str = "waiting";
/// The ledgers of an earlier release have this file instead.
const EARLIER_FILE: &str = "front";

/// That file is this message, followed by its SHA-256.
#[derive(prost::Message)]
struct EarlierWaitingFile {
    #[prost(message, repeated, tag = "5")]
    records: Vec<SledRecord>,
}

pub fn encode(record: &SledRecord, records: &mut Vec<u8>) {
    let bytes = record.encode_length_delimited_to_vec();
    records.extend(&bytes);
    records.extend(crc(&bytes).to_le_bytes());
}

pub fn length(folder: &Path) -> u64 {
    fs::metadata(folder.join(FILE)).map_or(0, |file| file.len())
}

pub fn append(folder: &Path, records: &[u8]) -> Result<()> {
    let path = folder.join(FILE);
    File::options()
        .append(true)
        .open(&path)
        .and_then(|mut file| file.write_all(records))
        .doing("write", &path)
}

pub fn replace(folder: &Path, records: &[u8]) -> Result<()> {
    files::create_folder(folder)?;
    files::replace(&folder.join(FILE), records, Durability::Cached)?;
    files::remove(&folder.join(EARLIER_FILE));
    Ok(())
}

/// Returns the records in their order, up to the first that is damaged.
pub fn read(folder: &Path) -> Vec<SledRecord> {
    let content = |name| {
        let file = files::open_regular(&folder.join(name));
        file.and_then(|file| files::read_up_to(file, files::LONGEST_DATA_BYTES)).unwrap_or_default()
    };
    let mut records = Vec::new();
    if let Some((message, checksum)) = content(EARLIER_FILE).split_last_chunk()
        && Digest::of(message).as_bytes() == checksum
    {
        records = EarlierWaitingFile::decode(message).unwrap_or_default().records;
    }
    let bytes = content(FILE);
    let mut rest = bytes.as_slice();
    while let Some(record) = next_record(&mut rest) {
        records.push(record);
    }
    records
}

fn next_record(rest: &mut &[u8]) -> Option<SledRecord> {
    let from_start = *rest;
    let record = SledRecord::decode_length_delimited(&mut *rest).ok()?;
    let bytes = &from_start[..from_start.len() - rest.len()];
    let checksum = rest.split_off(..4)?;
    if checksum == crc(bytes).to_le_bytes() { Some(record) } else { None }
}

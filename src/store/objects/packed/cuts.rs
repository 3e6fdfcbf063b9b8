//! Decides where to cut a file of tensors, so that the same part of the same tensor is a piece in each checkpoint.
//!
//! A wrong cut costs only room, so nothing here need be sure that a file is well formed.

use std::{collections::BTreeMap, fs::File, io::BufReader, os::unix::fs::FileExt as _};

use serde::Deserialize;
use zip::{CompressionMethod, ZipArchive};

use super::piece::LONGEST_PIECE_BYTES;
use crate::store::checksummed::crc;

/// A shorter tensor shares its piece with its neighbours.
const SHORTEST_OWN_BYTES: u64 = 64 << 10;
/// The safetensors format allows no longer header.
const LONGEST_HEADER_BYTES: u64 = 100_000_000;

pub struct TensorCut {
    pub size: u32,
    pub slot: u32,
}

/// Some bytes of a file that have a name.
struct NamedBytes {
    start: u64,
    end: u64,
    name: String,
}

/// Returns the pieces of a safetensors file, a `.npy` file, or a zip of uncompressed tensors, as `torch.save` and
/// `numpy.savez` write. Returns `None` for any other file.
pub fn of_tensors(file: &File, size: u64) -> Option<Vec<TensorCut>> {
    let mut start = [0; 9];
    file.read_exact_at(&mut start, 0).ok()?;
    let mut tensors = match start {
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => Vec::new(),
        [b'P', b'K', 3, 4, ..] => in_zip(file)?,
        [length @ .., b'{'] => in_safetensors(file, u64::from_le_bytes(length))?,
        _ => return None,
    };
    tensors.sort_by_key(|tensor| tensor.start);

    let mut cuts = Vec::new();
    let mut position = 0;
    for NamedBytes { start, end, name } in tensors {
        let is_long = end.saturating_sub(start) >= SHORTEST_OWN_BYTES;
        // The header's length varies, so even a short one is cut off. The numbers after it then keep their places.
        if (is_long || start == 0) && position <= start && start <= end && end <= size {
            cut_evenly(&format!("before {name}"), start - position, &mut cuts);
            cut_evenly(&name, end - start, &mut cuts);
            position = end;
        }
    }
    cut_evenly("the end", size - position, &mut cuts);
    Some(cuts)
}

fn cut_evenly(name: &str, bytes: u64, cuts: &mut Vec<TensorCut>) {
    for offset in (0..bytes).step_by(LONGEST_PIECE_BYTES as usize) {
        let size = (bytes - offset).min(LONGEST_PIECE_BYTES.into()) as u32;
        cuts.push(TensorCut { size, slot: crc(format!("{offset} {name}").as_bytes()) });
    }
}

fn in_safetensors(file: &File, header_bytes: u64) -> Option<Vec<NamedBytes>> {
    #[derive(Deserialize)]
    struct TensorOffsets {
        data_offsets: Option<(u64, u64)>,
    }
    if header_bytes > LONGEST_HEADER_BYTES {
        return None;
    }
    let mut header = vec![0; header_bytes as usize];
    file.read_exact_at(&mut header, 8).ok()?;
    let entries: BTreeMap<String, TensorOffsets> = serde_json::from_slice(&header).ok()?;

    let data_start = 8 + header_bytes;
    let mut tensors = vec![NamedBytes { start: 0, end: data_start, name: "the header".to_owned() }];
    for (name, entry) in entries {
        if let Some((start, end)) = entry.data_offsets {
            tensors.push(NamedBytes {
                start: data_start.checked_add(start)?,
                end: data_start.checked_add(end)?,
                name,
            });
        }
    }
    Some(tensors)
}

fn in_zip(file: &File) -> Option<Vec<NamedBytes>> {
    let mut archive = ZipArchive::new(BufReader::new(file)).ok()?;
    let mut tensors = Vec::new();
    for position in 0..archive.len() {
        let member = archive.by_index_raw(position).ok()?;
        let whole_name = String::from_utf8_lossy(member.name_raw());
        // torch names the archive's one folder after the file, and that name differs between checkpoints.
        let name = whole_name.split_once('/').map_or(&*whole_name, |(_, inside)| inside);
        let is_tensor = name.ends_with(".npy")
            || name.strip_prefix("data/").is_some_and(|key| key.parse::<u64>().is_ok());
        if is_tensor && member.compression() == CompressionMethod::Stored {
            let start = member.data_start()?;
            tensors.push(NamedBytes { start, end: start.checked_add(member.size())?, name: name.to_owned() });
        }
    }
    if tensors.is_empty() { None } else { Some(tensors) }
}

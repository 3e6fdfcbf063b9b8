//! Safetensors files. Their metadata is packaging.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::formats::diff::{
    blob::{Blob, LazyBlob},
    document::{Body, Document, Node, Packaging},
    dtype::Dtype,
    fault::{Fault, OrMalformed as _, Reading, ensure},
    tensor::Tensor,
};

/// The format's own limit.
const LONGEST_HEADER_BYTES: u64 = 100_000_000;

#[derive(Deserialize)]
struct Listed {
    dtype: String,
    shape: Vec<u64>,
    data_offsets: (u64, u64),
}

fn header_length(head: &[u8]) -> u64 {
    head.first_chunk().copied().map_or(0, u64::from_le_bytes)
}

pub fn fits(blob: &Blob, head: &[u8]) -> bool {
    header_length(head) <= LONGEST_HEADER_BYTES.min(blob.len())
}

pub fn open(blob: &Blob) -> Reading<Document> {
    let length = header_length(&blob.head(8)?);
    let header = blob.slice(8, length)?.head(length)?;
    let data = blob.slice(8 + length, blob.len() - 8 - length)?;
    let mut header: BTreeMap<String, &RawValue> =
        serde_json::from_slice(&header).map_err(Fault::malformed)?;

    let mut packaging = Packaging::default();
    let metadata = header.remove("__metadata__").map_or("null", RawValue::get);
    let metadata: Option<BTreeMap<String, String>> =
        serde_json::from_str(metadata).map_err(Fault::malformed)?;
    let metadata = metadata.unwrap_or_default();
    packaging.note("metadata keys", "", format_args!("{:?}", metadata.keys()));
    metadata.iter().for_each(|(key, value)| packaging.note("metadata", key, value));

    let (mut tensors, mut places) = (BTreeMap::new(), Vec::new());
    for (name, listed) in header {
        let Listed { dtype, mut shape, data_offsets: (start, end) } =
            serde_json::from_str(listed.get()).map_err(Fault::malformed)?;
        let length = end.checked_sub(start).or_malformed("a tensor ends before it starts")?;
        let name_here = dtype.to_ascii_lowercase();
        let dtype = Dtype::named(&name_here).unwrap_or_else(|| {
            // Some have several elements in a byte.
            let given = std::mem::replace(&mut shape, vec![length]);
            Dtype::opaque(format!("{name_here}{given:?} as bytes"), 1)
        });
        let tensor = Tensor::new(dtype, shape, None, LazyBlob::Slice(data.slice(start, length)?), 0)?;
        ensure(tensor.end_bytes() == Some(length), "a tensor's shape does not fit its data")?;
        places.push((start, end, name.clone()));
        tensors.insert(name, Node::Tensor(tensor.into()));
    }
    places.sort();
    let end = places.iter().try_fold(0, |reached, &(start, end, _)| (start == reached).then_some(end));
    ensure(end == Some(data.len()), "its tensors do not fill it")?;
    packaging.order = places.into_iter().map(|(.., name)| name).collect();
    Ok(Document::new("safetensors", Body::Tensors(Node::Map(tensors)), packaging))
}

//! Opens safetensors files. Their metadata, and the order of their tensors, are packaging.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::formats::{
    blob::Blob,
    diff::{
        document::{ContentBody, ContentDocument, ContentFields, ContentNode},
        element::ElementType,
        packaging::Packaging,
        tensor::TensorView,
    },
    fault::{Malformed, ReadResult, ensure},
    tensors::{LENGTH_BYTES, LONGEST_HEADER_BYTES},
};

/// What the header says of one tensor. A message about a bad entry quotes the `expecting` text.
#[derive(Deserialize)]
#[serde(expecting = "struct Listed")]
struct SafetensorsEntry {
    dtype: String,
    shape: Vec<u64>,
    data_offsets: (u64, u64),
}

/// Where a tensor lies in the data. The earliest sorts first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct TensorExtent {
    start: u64,
    end: u64,
    name: String,
}

/// Whether a file starts with a possible length of a header, and then with a JSON object.
pub fn may_start(head: &[u8], file_bytes: u64) -> bool {
    head.get(LENGTH_BYTES as usize) == Some(&b'{')
        && header_length(head) <= LONGEST_HEADER_BYTES.min(file_bytes)
}

fn header_length(head: &[u8]) -> u64 {
    head.first_chunk().copied().map_or(0, u64::from_le_bytes)
}

pub fn open(blob: &Blob) -> ReadResult<ContentDocument> {
    let header_bytes = header_length(&blob.head(LENGTH_BYTES)?);
    let header = blob.slice(LENGTH_BYTES, header_bytes)?.head(header_bytes)?;
    let data_start = LENGTH_BYTES + header_bytes;
    let data = blob.slice(data_start, blob.len() - data_start)?;
    let mut header: BTreeMap<String, &RawValue> =
        serde_json::from_slice(&header).map_err(Malformed::SafetensorsHeader)?;

    let mut packaging = Packaging::default();
    note_metadata(header.remove("__metadata__"), &mut packaging)?;
    let mut tensors = ContentFields::new();
    let mut extents = Vec::new();
    for (name, entry) in header {
        let entry: SafetensorsEntry =
            serde_json::from_str(entry.get()).map_err(Malformed::SafetensorsHeader)?;
        let (start, end) = entry.data_offsets;
        let length = end.checked_sub(start).ok_or(Malformed::BackwardOffsets)?;
        tensors.insert(name.clone(), entry.into_tensor(data.slice(start, length)?)?.into());
        extents.push(TensorExtent { start, end, name });
    }

    // A byte that belongs to no tensor would be neither content nor packaging.
    extents.sort();
    let mut reached = 0;
    for extent in extents {
        ensure(extent.start == reached, Malformed::UnfilledByTensors)?;
        reached = extent.end;
        packaging.order.push(extent.name);
    }
    ensure(reached == data.len(), Malformed::UnfilledByTensors)?;
    Ok(ContentDocument::new("safetensors", ContentBody::Tensors(ContentNode::Map(tensors)), packaging))
}

fn note_metadata(json: Option<&RawValue>, packaging: &mut Packaging) -> ReadResult<()> {
    let json = json.map_or("null", RawValue::get);
    let metadata: Option<BTreeMap<String, String>> =
        serde_json::from_str(json).map_err(Malformed::SafetensorsHeader)?;
    let metadata = metadata.unwrap_or_default();
    packaging.note("metadata keys", "", format_args!("{:?}", metadata.keys()));
    for (key, value) in &metadata {
        packaging.note("metadata", key, value);
    }
    Ok(())
}

impl SafetensorsEntry {
    fn into_tensor(self, data: Blob) -> ReadResult<TensorView> {
        let name = self.dtype.to_ascii_lowercase();
        if let Some(element_type) = ElementType::named(&name) {
            return TensorView::filling(element_type, self.shape, data);
        }
        // Some other types have several elements in a byte, so they are all compared byte by byte.
        let bytes = ElementType::opaque(format!("{name}{:?} as bytes", self.shape), 1);
        TensorView::filling(bytes, vec![data.len()], data)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn opened(header: &str, data_bytes: usize) -> ReadResult<ContentDocument> {
        let length = (header.len() as u64).to_le_bytes();
        open(&Blob::of([&length, header.as_bytes(), &vec![0; data_bytes]].concat()))
    }

    #[test]
    fn the_tensors_must_be_all_of_the_data() {
        let header = r#"{"w": {"dtype": "F4", "shape": [4], "data_offsets": [0, 2]}}"#;
        assert_eq!(opened(header, 2).unwrap().packaging.order, ["w"]);
        assert_eq!(opened(header, 3).err().unwrap().to_string(), "its tensors do not fill it");
        assert_eq!(opened(header, 1).err().unwrap().to_string(), "it is cut short");
    }
}

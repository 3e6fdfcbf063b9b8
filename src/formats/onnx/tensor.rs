//! Decodes a tensor of a model, and says where its values are: in the model, or in a file beside it.

use std::{
    collections::BTreeMap,
    path::{Component, Path},
};

use super::{
    schema::{entry, tensor},
    wire::{self, WireField, WireValue},
};
use crate::formats::{
    blob::Blob,
    fault::{Malformed, ReadResult},
};

/// This is one more axis than a tensor may have, so that a longer shape is refused without being read whole.
const MOST_PACKED_DIMS: usize = 65;

/// What the fields of a `TensorProto` say. Its values are not read.
#[derive(Default)]
pub struct OnnxTensor {
    pub shape: Vec<u64>,
    /// The number of its element type.
    pub data_type: u64,
    pub name: Option<Blob>,
    /// Whether `data_location` says that the values are in another file.
    pub is_marked_external: bool,
    /// Whether there was a lone number that says nothing else, and so is taken for a value.
    pub has_unpacked_values: bool,
    external_data: BTreeMap<String, String>,
    /// All fields of bytes that say nothing else, and so are taken for values.
    value_fields: Vec<WireField>,
}

/// How a tensor keeps its values.
pub enum TensorValues<'a> {
    /// They are in a file beside the model.
    External { file: &'a str },
    /// The tensor has no values.
    Absent,
    /// They are little-endian elements.
    Raw(&'a Blob),
    /// They are packed varints.
    Varints(&'a Blob),
    /// They are strings, or they are in several places.
    Other,
}

impl OnnxTensor {
    /// Takes in the next field of the message.
    pub fn add(&mut self, field: WireField) -> ReadResult<()> {
        use WireValue::{Bytes, Fixed, Varint};

        match (field.number, &field.value) {
            (tensor::DIMS, Varint(length) | Fixed(length)) => self.shape.push(*length),
            (tensor::DIMS, Bytes(packed)) => {
                for length in wire::varints(packed).take(MOST_PACKED_DIMS) {
                    self.shape.push(length?);
                }
            }
            (tensor::DATA_TYPE, Varint(number) | Fixed(number)) => self.data_type = *number,
            (tensor::NAME, Bytes(name)) => self.name = Some(name.clone()),
            (tensor::DATA_LOCATION, Varint(location)) => self.is_marked_external = *location != 0,
            (tensor::EXTERNAL_DATA, Bytes(pair)) => {
                let key = wire::name_in(pair, entry::KEY)?;
                let value = wire::name_in(pair, entry::VALUE)?;
                self.external_data.insert(key, value);
            }
            (tensor::NAME | tensor::DOC_STRING | tensor::DATA_LOCATION | tensor::METADATA_PROPS, _) => {}
            (_, Bytes(_)) => self.value_fields.push(field),
            (_, Varint(_) | Fixed(_)) => self.has_unpacked_values = true,
        }
        Ok(())
    }

    /// Returns the path of the file that the tensor names for its values, from the model's folder.
    pub fn external_file(&self) -> Option<&str> {
        self.external_data.get("location").map(String::as_str)
    }

    /// Returns where in the external file the values start.
    pub fn external_offset(&self) -> ReadResult<u64> {
        match self.external_data.get("offset") {
            Some(offset) => offset.parse().map_err(|_| Malformed::BadOffset.into()),
            None => Ok(0),
        }
    }

    pub fn values(&self) -> TensorValues<'_> {
        match (self.value_fields.as_slice(), self.external_file()) {
            ([], Some(file)) => TensorValues::External { file },
            ([], None) => TensorValues::Absent,
            ([WireField { number, value: WireValue::Bytes(bytes) }], None) => match *number {
                tensor::RAW_DATA | tensor::FLOAT_DATA | tensor::DOUBLE_DATA => TensorValues::Raw(bytes),
                tensor::INT32_DATA | tensor::INT64_DATA | tensor::UINT64_DATA => TensorValues::Varints(bytes),
                _ => TensorValues::Other,
            },
            _ => TensorValues::Other,
        }
    }
}

/// Whether the path of an external file stays inside the model's folder. A model must not make us read elsewhere.
pub fn is_inside_folder(file: &str) -> bool {
    Path::new(file).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

#[cfg(test)]
mod tests {
    use super::{wire::encode, *};

    fn decoded(fields: &[Vec<u8>]) -> OnnxTensor {
        let mut found = OnnxTensor::default();
        for field in wire::fields(&Blob::of(fields.concat())) {
            found.add(field.unwrap()).unwrap();
        }
        found
    }

    fn external(key: &str, value: &str) -> Vec<u8> {
        encode::message(
            tensor::EXTERNAL_DATA,
            &[encode::bytes(entry::KEY, key), encode::bytes(entry::VALUE, value)],
        )
    }

    #[test]
    fn external_values_have_a_file_and_a_numeric_offset() {
        let found = decoded(&[external("location", "w.bin"), external("offset", "64")]);
        assert!(matches!(found.values(), TensorValues::External { file: "w.bin" }));
        assert_eq!(found.external_offset().unwrap(), 64);
        assert!(decoded(&[external("offset", "x")]).external_offset().is_err());
    }

    #[test]
    fn values_in_two_places_are_neither_raw_nor_external() {
        let found = decoded(&[external("location", "w.bin"), encode::bytes(tensor::RAW_DATA, [0; 4])]);
        assert!(matches!(found.values(), TensorValues::Other));
    }

    #[test]
    fn weights_may_not_lie_above_the_model() {
        assert!(is_inside_folder("./weights/a..b"));
        assert!(!is_inside_folder("weights/../../a"));
        assert!(!is_inside_folder("/a"));
    }
}

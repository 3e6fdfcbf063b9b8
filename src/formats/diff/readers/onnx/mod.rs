//! Opens ONNX models. The graph, the weights and the model's metadata, which holds class labels, are content.
//! Producers, comments, inferred shapes and the names, metadata and order of nodes are packaging.
//!
//! [`crate::formats::onnx`] decodes the file. This module makes a document of what it finds.

mod roles;
mod weights;

use std::{collections::BTreeMap, path::Path};

pub use self::weights::{describe_weights, with_weights};
use self::{roles::FieldRole, weights::ExternalTensor};
use crate::formats::{
    blob::Blob,
    diff::{
        document::{self, ContentBody, ContentDocument, ContentFields, ContentNode, DEEPEST_VALUE},
        element::ElementType,
        lazy_blob::LazyBlob,
        numbers::ParsedNumber,
        packaging::Packaging,
        tensor::TensorView,
    },
    fault::{Malformed, ReadResult, ensure},
    onnx::{
        schema::{self, OnnxMessage},
        tensor::{OnnxTensor, TensorValues},
        wire::{self, WireField, WireValue},
    },
};

/// A model starts with this byte, which is the key of its field `ir_version`.
const FIRST_BYTE: u8 = 0x08;
const MOST_FIELDS: u32 = 4_000_000;
/// Each message may add two levels to the tree: its own map, and a list or a map around it.
const DEEPEST_MESSAGE: usize = DEEPEST_VALUE / 2;
/// Longer text is spelled by its digest if it is content, and is cut if it is packaging.
const LONGEST_TEXT_BYTES: u64 = 1024;

/// Whether a file starts with a likely `ir_version`.
pub fn may_start(head: &[u8]) -> bool {
    matches!(head, [FIRST_BYTE, 1..0x40, ..])
}

/// Opens a model by itself. Of a tensor in another file, only the description is content.
pub fn open(blob: &Blob) -> ReadResult<ContentDocument> {
    GraphReader::default().model(blob)
}

#[derive(Default)]
struct GraphReader<'a> {
    /// The folder in which to find external weights, if their values are to be content.
    folder: Option<&'a Path>,
    packaging: Packaging,
    /// The external tensors that have been met, if there is no `folder`.
    externals: Vec<ExternalTensor>,
    fields_read: u32,
}

/// The fields of one message, while it is being read.
#[derive(Default)]
struct MessageFields {
    /// The values of each field whose order is content.
    lists: BTreeMap<String, Vec<ContentNode>>,
    /// The messages of each [`FieldRole::Keyed`] field, by their keys.
    keyed: BTreeMap<&'static str, ContentFields>,
    /// The text of each field that is packaging.
    notes: BTreeMap<&'static str, String>,
}

impl GraphReader<'_> {
    fn model(&mut self, blob: &Blob) -> ReadResult<ContentDocument> {
        let fields = self.fields(OnnxMessage::Model, blob, "", 0)?;
        ensure(fields.contains_key("graph") && fields.contains_key("opset"), Malformed::IncompleteModel)?;
        let body = ContentBody::Graph(ContentNode::Map(fields));
        Ok(ContentDocument::new("ONNX", body, std::mem::take(&mut self.packaging)))
    }

    fn count_field(&mut self) -> ReadResult<()> {
        self.fields_read += 1;
        ensure(self.fields_read <= MOST_FIELDS, Malformed::TooManyFields)
    }

    /// Reads a message. Reports of its packaging will call it `subject`.
    fn message(
        &mut self,
        message: OnnxMessage,
        blob: &Blob,
        subject: &str,
        depth: usize,
    ) -> ReadResult<ContentNode> {
        ensure(depth < DEEPEST_MESSAGE, Malformed::TooDeep)?;
        if message == OnnxMessage::Tensor {
            return self.tensor(blob);
        }
        Ok(ContentNode::Map(self.fields(message, blob, subject, depth)?))
    }

    fn fields(
        &mut self,
        message: OnnxMessage,
        blob: &Blob,
        subject: &str,
        depth: usize,
    ) -> ReadResult<ContentFields> {
        let mut found = MessageFields::default();
        for field in wire::fields(blob) {
            let field = field?;
            self.count_field()?;
            self.add_field(message, &field, depth, &mut found)?;
        }
        for (name, text) in found.notes {
            self.packaging.note(name, subject, text);
        }
        let mut fields = ContentFields::new();
        for (name, mut nodes) in found.lists {
            let node = if nodes.len() == 1 { nodes.remove(0) } else { ContentNode::List(nodes) };
            fields.insert(name, node);
        }
        for (name, messages) in found.keyed {
            document::insert(&mut fields, name.to_owned(), ContentNode::Map(messages));
        }
        Ok(fields)
    }

    fn add_field(
        &mut self,
        outer: OnnxMessage,
        field: &WireField,
        depth: usize,
        found: &mut MessageFields,
    ) -> ReadResult<()> {
        let Some((name, role)) = roles::of(outer, field.number) else {
            found.list(&format!("field {}", field.number)).push(plain_value(&field.value)?);
            return Ok(());
        };
        match (role, &field.value) {
            (FieldRole::Packaging, value) => {
                found.notes.entry(name).or_default().push_str(&note_text(value)?)
            }
            (FieldRole::Keyed { message, key }, WireValue::Bytes(bytes)) => {
                let key = wire::name_in(bytes, key)?;
                let node = self.message(message, bytes, &key, depth + 1)?;
                document::insert(found.keyed.entry(name).or_default(), key, node);
            }
            (FieldRole::Inner(message), WireValue::Bytes(bytes)) => {
                found.list(name).push(self.message(message, bytes, name, depth + 1)?);
            }
            (FieldRole::Float, WireValue::Fixed(bits) | WireValue::Varint(bits)) => {
                let value = f32::from_bits(*bits as u32);
                found.list(name).push(ContentNode::Number(ParsedNumber::Float(value.into())));
            }
            (FieldRole::Integer, WireValue::Bytes(packed)) => {
                let list = found.list(name);
                for number in wire::varints(packed) {
                    self.count_field()?;
                    list.push(integer(number?));
                }
            }
            (_, value) => found.list(name).push(plain_value(value)?),
        }
        Ok(())
    }

    fn tensor(&mut self, blob: &Blob) -> ReadResult<ContentNode> {
        let mut tensor = OnnxTensor::default();
        for field in wire::fields(blob) {
            self.count_field()?;
            tensor.add(field?)?;
            ensure(!tensor.has_unpacked_values, Malformed::UnpackedValues)?;
        }
        let element_type = schema::element_name(tensor.data_type).and_then(|name| ElementType::named(&name));
        let Some(element_type) = element_type else { return opaque_tensor(&tensor, blob) };
        let data = match tensor.values() {
            TensorValues::Absent => blob.slice(0, 0)?,
            TensorValues::Raw(bytes) => bytes.clone(),
            TensorValues::Varints(packed) => blob.unpack(wire::unpacked(packed, element_type.size))?,
            TensorValues::Other => return opaque_tensor(&tensor, blob),
            TensorValues::External { file } => {
                return self.external_tensor(ExternalTensor {
                    name: wire::name_in(blob, schema::tensor::NAME)?,
                    offset: tensor.external_offset()?,
                    file: file.to_owned(),
                    element_type,
                    shape: tensor.shape.clone(),
                });
            }
        };
        Ok(TensorView::filling(element_type, tensor.shape, data)?.into())
    }

    fn external_tensor(&mut self, external: ExternalTensor) -> ReadResult<ContentNode> {
        if let Some(folder) = self.folder {
            let storage = LazyBlob::Path(folder.join(&external.file));
            return Ok(external.view(storage)?.into());
        }
        let ExternalTensor { element_type, shape, offset, file, .. } = &external;
        let description = format!("{}{shape:?} at {offset} of {file}", element_type.name);
        self.externals.push(external);
        Ok(ContentNode::Atom(description))
    }
}

impl MessageFields {
    fn list(&mut self, name: &str) -> &mut Vec<ContentNode> {
        self.lists.entry(name.to_owned()).or_default()
    }
}

/// Spells a tensor whose values we cannot read, such as strings or types of less than a byte, by its digest.
fn opaque_tensor(tensor: &OnnxTensor, blob: &Blob) -> ReadResult<ContentNode> {
    Ok(ContentNode::Atom(format!(
        "type {}{:?} with the SHA-256 {}",
        tensor.data_type,
        tensor.shape,
        blob.digest()?
    )))
}

/// Makes an atom of an integer, and not a number. An axis or a version is a choice, which no tolerance should cover.
fn integer(bits: u64) -> ContentNode {
    ContentNode::Atom(bits.cast_signed().to_string())
}

/// Reads a value as an integer, as text or as bytes.
fn plain_value(value: &WireValue) -> ReadResult<ContentNode> {
    let blob = match value {
        WireValue::Varint(bits) | WireValue::Fixed(bits) => return Ok(integer(*bits)),
        WireValue::Bytes(blob) => blob,
    };
    if blob.len() > LONGEST_TEXT_BYTES {
        return Ok(ContentNode::long_bytes(blob.len(), blob.digest()?));
    }
    let bytes = blob.head(LONGEST_TEXT_BYTES)?;
    match str::from_utf8(&bytes) {
        Ok(text) => Ok(ContentNode::text(text)),
        Err(_) => Ok(ContentNode::bytes(&bytes)),
    }
}

/// Spells a value that is packaging.
fn note_text(value: &WireValue) -> ReadResult<String> {
    match value {
        WireValue::Varint(bits) | WireValue::Fixed(bits) => Ok(bits.to_string()),
        WireValue::Bytes(blob) => Ok(String::from_utf8_lossy(&blob.head(LONGEST_TEXT_BYTES)?).into_owned()),
    }
}

#[cfg(test)]
mod tests {
    use ledger_schema::body::Verdict;

    use super::*;
    use crate::formats::{
        diff::compare_bytes,
        onnx::{
            schema::{graph, model, node, tensor},
            wire::encode::{bytes, integer, message},
        },
    };

    fn encoded(graph_fields: &[Vec<u8>]) -> Vec<u8> {
        [
            integer(model::IR_VERSION, 8),
            message(model::GRAPH, graph_fields),
            message(model::OPSET_IMPORT, &[]),
        ]
        .concat()
    }

    fn operation(name: &str, op_type: &str, output: &str) -> Vec<u8> {
        message(
            graph::NODE,
            &[bytes(node::NAME, name), bytes(node::OP_TYPE, op_type), bytes(node::OUTPUT, output)],
        )
    }

    /// Encodes a weight that is one 64-bit integer.
    fn weight(values: Vec<u8>) -> Vec<u8> {
        message(graph::INITIALIZER, &[integer(tensor::DIMS, 1), integer(tensor::DATA_TYPE, 7), values])
    }

    #[test]
    fn the_names_and_order_of_nodes_are_packaging_but_their_operators_are_not() {
        let original = encoded(&[operation("a", "Relu", "x"), operation("b", "Abs", "y")]);
        let shuffled = encoded(&[operation("c", "Abs", "y"), operation("d", "Relu", "x")]);
        let altered = encoded(&[operation("a", "Relu", "x"), operation("b", "Neg", "y")]);
        assert_eq!(compare_bytes("m", original.clone(), shuffled).verdict, Verdict::SameContent);
        assert_eq!(compare_bytes("m", original, altered).verdict, Verdict::Diverged);
    }

    #[test]
    fn raw_and_packed_values_are_the_same_content_and_unpacked_ones_are_refused() {
        let raw = encoded(&[weight(bytes(tensor::RAW_DATA, 5_i64.to_le_bytes()))]);
        let packed = encoded(&[weight(bytes(tensor::INT64_DATA, [5]))]);
        assert_eq!(compare_bytes("m", raw, packed).verdict, Verdict::SameContent);

        let unpacked = encoded(&[weight(integer(tensor::INT64_DATA, 5))]);
        assert_eq!(open(&Blob::of(unpacked)).err().unwrap().to_string(), "a tensor's values are not packed");
    }
}

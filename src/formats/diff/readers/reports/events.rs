//! Reads TensorBoard's event files one event at a time. The wall time of an event and the name of the writer are
//! packaging. A summary's value lies at the pointer `/TAG/STEP`.
//!
//! The numbers of the fields are those of `event.proto`, `summary.proto` and `tensor.proto`. A field that this reader
//! does not know is content.

use std::io::{BufReader, Read as _};

use crate::formats::{
    blob::Blob,
    diff::{
        Terms,
        document::{self, ContentBody, ContentDocument, ContentFields, ContentNode, TreeRoom},
        element::ElementType,
        numbers::ParsedNumber,
        packaging::Packaging,
        pointer,
        readers::{
            SniffedFile,
            json::{JsonContent, ValueStream},
        },
        tensor::TensorView,
    },
    fault::{Malformed, ReadResult, ensure},
    onnx::wire::{self, WireField, WireValue},
};

/// A record starts with its length and a checksum of that, and ends with a checksum of its bytes.
const RECORD_HEADER_BYTES: usize = 12;
const CHECKSUM_BYTES: u64 = 4;
const LONGEST_EVENT_BYTES: u64 = 256 << 20;

/// Whether a file starts with a record that names the version of the events.
pub fn may_start(file: SniffedFile<'_>) -> bool {
    let Some((header, rest)) = file.head.split_first_chunk() else { return false };
    let Some(length) = record_length(header) else { return false };
    let first_event = &rest[..rest.len().min(length as usize)];
    memchr::memmem::find(first_event, b"brain.Event:").is_some()
}

pub fn open(file: SniffedFile<'_>) -> ReadResult<ContentDocument> {
    // Every event is read once here, so that a damaged file can still be compared as bytes.
    let mut events = EventReader::of(file.blob, Terms { volatile: &[], ..file.terms });
    while events.next_value()?.is_some() {}
    Ok(ContentDocument::new("TensorBoard", ContentBody::Events(file.blob.clone()), Packaging::default()))
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

fn record_length(header: &[u8; RECORD_HEADER_BYTES]) -> Option<u64> {
    let (length, sum) = header.split_first_chunk()?;
    (checksum(length) == sum).then_some(u64::from_le_bytes(*length))
}

pub struct EventReader<'a> {
    reader: BufReader<Blob>,
    left_bytes: u64,
    terms: Terms<'a>,
}

impl<'a> EventReader<'a> {
    pub fn of(blob: &Blob, terms: Terms<'a>) -> Self {
        Self { reader: blob.reader(), left_bytes: blob.len(), terms }
    }

    fn take(&mut self, length: u64) -> ReadResult<Vec<u8>> {
        self.left_bytes = self.left_bytes.checked_sub(length).ok_or(Malformed::CutShort)?;
        let mut bytes = vec![0; length as usize];
        self.reader.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    fn next_record(&mut self) -> ReadResult<Blob> {
        let damaged = || Malformed::Unsupported("an event that does not match its checksum");
        let header = self.take(RECORD_HEADER_BYTES as u64)?;
        let length = header.first_chunk().and_then(record_length).ok_or_else(damaged)?;
        ensure(length <= LONGEST_EVENT_BYTES, Malformed::Unsupported("an event of more than 256 MiB"))?;
        let event = self.take(length)?;
        ensure(self.take(CHECKSUM_BYTES)? == checksum(&event), damaged())?;
        self.reader.get_ref().unpack(event.as_slice())
    }
}

impl ValueStream for EventReader<'_> {
    fn next_value(&mut self) -> ReadResult<Option<JsonContent>> {
        if self.left_bytes == 0 {
            return Ok(None);
        }
        let event = self.next_record()?;
        let mut root = EventTreeBuilder { room: TreeRoom::default() }.event(&event)?;
        let mut volatile_values = Packaging::default();
        pointer::set_aside_all(&mut root, self.terms, &mut volatile_values);
        Ok(Some(JsonContent { root, volatile_values }))
    }
}

struct EventTreeBuilder {
    room: TreeRoom,
}

impl EventTreeBuilder {
    fn fields(&mut self, message: &Blob) -> ReadResult<Vec<WireField>> {
        let mut fields = Vec::new();
        for field in wire::valid_fields(message) {
            self.room.spend_on_map()?;
            fields.push(field?);
        }
        Ok(fields)
    }

    fn event(&mut self, event: &Blob) -> ReadResult<ContentNode> {
        let mut step = 0;
        let mut named = Vec::new();
        for field in self.fields(event)? {
            match field.number {
                // These are the wall time and the writer.
                1 | 10 => {}
                2 => step = field.varint()?.cast_signed(),
                5 => {
                    for value in self.fields(field.bytes()?)? {
                        ensure(value.number == 1, Malformed::NotProtobuf)?;
                        named.push(self.summary_value(value.bytes()?)?);
                    }
                }
                3 => named.push(("<version>".to_owned(), plain(&field)?)),
                4 => named.push(("<graph>".to_owned(), self.graph(field.bytes()?)?)),
                number => named.push((format!("<field {number}>"), plain(&field)?)),
            }
        }
        let mut root = ContentFields::new();
        for (name, node) in named {
            document::insert(
                &mut root,
                name,
                ContentNode::Map(ContentFields::from([(step.to_string(), node)])),
            );
        }
        Ok(ContentNode::Map(root))
    }

    /// Reads a `GraphDef`. The attributes of a node are a map, which a writer puts in any order.
    fn graph(&mut self, graph: &Blob) -> ReadResult<ContentNode> {
        let mut items = Vec::new();
        for field in wire::valid_fields(graph) {
            let field = field?;
            self.room.spend_on_map()?;
            let mut parts = ContentFields::new();
            if field.number != 1 {
                parts.insert(format!("graph's field {}", field.number), plain(&field)?);
                items.push(ContentNode::Map(parts));
                continue;
            }
            let mut attributes = Vec::new();
            for part in wire::valid_fields(field.bytes()?) {
                let part = part?;
                self.room.spend_on_value()?;
                match part.number {
                    5 => attributes.push(plain(&part)?),
                    number => document::insert(&mut parts, format!("field {number}"), plain(&part)?),
                }
            }
            attributes.sort_by_key(ContentNode::brief);
            parts.insert("attributes".to_owned(), ContentNode::List(attributes));
            items.push(ContentNode::Map(parts));
        }
        Ok(ContentNode::List(items))
    }

    /// Returns the tag of a value, and the value.
    fn summary_value(&mut self, value: &Blob) -> ReadResult<(String, ContentNode)> {
        let mut tag = String::new();
        let mut parts = ContentFields::new();
        for field in self.fields(value)? {
            let (name, node) = match (field.number, &field.value) {
                (1, WireValue::Bytes(text)) => {
                    tag = String::from_utf8(text.head(text.len())?).map_err(|_| Malformed::NameNotUtf8)?;
                    continue;
                }
                (2, WireValue::Fixed(bits)) => {
                    let bytes = value.unpack(&bits.to_le_bytes()[..4])?;
                    ("scalar".to_owned(), tensor("f32", Vec::new(), bytes)?)
                }
                (4, WireValue::Bytes(image)) => ("image".to_owned(), self.image(image)?),
                (5, WireValue::Bytes(histogram)) => ("histogram".to_owned(), self.histogram(histogram)?),
                (8, WireValue::Bytes(tensor)) => ("tensor".to_owned(), self.tensor(tensor)?),
                (number, _) => (format!("field {number}"), plain(&field)?),
            };
            document::insert(&mut parts, name, node);
        }
        if parts.len() == 1
            && let Some(scalar) = parts.remove("scalar")
        {
            return Ok((tag, scalar));
        }
        Ok((tag, ContentNode::Map(parts)))
    }

    fn image(&mut self, image: &Blob) -> ReadResult<ContentNode> {
        let mut parts = ContentFields::new();
        for field in self.fields(image)? {
            let (name, node) = match (field.number, &field.value) {
                (4, WireValue::Bytes(file)) => {
                    ("file".to_owned(), ContentNode::embedded_file(&file.head(file.len())?, file)?)
                }
                (number, _) => (format!("field {number}"), plain(&field)?),
            };
            document::insert(&mut parts, name, node);
        }
        Ok(ContentNode::Map(parts))
    }

    fn histogram(&mut self, histogram: &Blob) -> ReadResult<ContentNode> {
        const NAMES: [&str; 7] = ["min", "max", "num", "sum", "sum_squares", "bucket_limit", "bucket"];

        let mut parts = ContentFields::new();
        for field in self.fields(histogram)? {
            let name = NAMES.get(field.number as usize - 1).ok_or(Malformed::NotProtobuf)?;
            let node = match field.value {
                WireValue::Fixed(bits) => ContentNode::Number(ParsedNumber::Float(f64::from_bits(bits))),
                WireValue::Bytes(doubles) => flat_tensor("f64", doubles)?,
                WireValue::Varint(_) => return Err(Malformed::NotProtobuf.into()),
            };
            document::insert(&mut parts, (*name).to_owned(), node);
        }
        Ok(ContentNode::Map(parts))
    }

    fn tensor(&mut self, tensor: &Blob) -> ReadResult<ContentNode> {
        let mut type_name = None;
        let mut parts = ContentFields::new();
        for field in self.fields(tensor)? {
            let (name, node) = match (field.number, &field.value, type_name) {
                (1, WireValue::Varint(number), _) => {
                    type_name = tensor_type(*number);
                    ("type", plain(&field)?)
                }
                (2, ..) => ("shape", plain(&field)?),
                (4, WireValue::Bytes(bytes), Some(type_name)) => {
                    ("values", flat_tensor(type_name, bytes.clone())?)
                }
                (5, WireValue::Bytes(floats), _) => ("values", flat_tensor("f32", floats.clone())?),
                (6, WireValue::Bytes(doubles), _) => ("values", flat_tensor("f64", doubles.clone())?),
                (8, WireValue::Bytes(string), _) => ("text", self.string(string)?),
                (number, ..) => (&*format!("field {number}"), plain(&field)?),
            };
            document::insert(&mut parts, name.to_owned(), node);
        }
        Ok(ContentNode::Map(parts))
    }

    /// Reads an element of a tensor of strings. TensorFlow keeps both texts and pictures in those.
    fn string(&mut self, string: &Blob) -> ReadResult<ContentNode> {
        let bytes = string.head(string.len())?;
        let Ok(text) = str::from_utf8(&bytes) else { return ContentNode::embedded_file(&bytes, string) };
        let mut lines = Vec::new();
        for line in text.split('\n') {
            self.room.spend_on_value()?;
            lines.push(ContentNode::line(line));
        }
        Ok(ContentNode::List(lines))
    }
}

/// Returns the name of the type that has this number in `types.proto`.
fn tensor_type(number: u64) -> Option<&'static str> {
    match number {
        1 => Some("f32"),
        2 => Some("f64"),
        3 => Some("i32"),
        4 => Some("u8"),
        9 => Some("i64"),
        14 => Some("bf16"),
        19 => Some("f16"),
        _ => None,
    }
}

fn tensor(type_name: &str, shape: Vec<u64>, data: Blob) -> ReadResult<ContentNode> {
    let element_type = ElementType::named(type_name).ok_or(Malformed::UnusableTensor)?;
    Ok(TensorView::filling(element_type, shape, data)?.into())
}

fn flat_tensor(type_name: &str, data: Blob) -> ReadResult<ContentNode> {
    let element_bytes = ElementType::named(type_name).ok_or(Malformed::UnusableTensor)?.size as u64;
    tensor(type_name, vec![data.len() / element_bytes], data)
}

/// Spells a field whose value is equal or not.
fn plain(field: &WireField) -> ReadResult<ContentNode> {
    match &field.value {
        WireValue::Varint(number) => Ok(ContentNode::Atom(number.to_string())),
        WireValue::Fixed(bits) => Ok(ContentNode::Atom(format!("{bits:#x}"))),
        WireValue::Bytes(bytes) => Ok(ContentNode::bytes(&bytes.head(bytes.len())?)),
    }
}

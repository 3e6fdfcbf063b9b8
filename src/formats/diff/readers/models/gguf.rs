//! Opens GGUF files, of versions 2 and 3. The tensors and the metadata are content, since the metadata holds the
//! architecture and the vocabulary. Their order and alignment are packaging.

use crate::formats::{
    blob::Blob,
    diff::{
        document::{self, ContentDocument, ContentFields, ContentNode, DEEPEST_VALUE},
        element::ElementType,
        lazy_blob::LazyBlob,
        numbers::ParsedNumber,
        packaging::Packaging,
        readers::{SniffedFile, binary::BinaryReader},
        tensor::{MOST_AXES, TensorView},
    },
    fault::{Malformed, ReadResult, ensure},
};

const ALIGNMENT_KEY: &str = "general.alignment";
const DEFAULT_ALIGNMENT: u64 = 32;
const STRING: u64 = 8;
const ARRAY: u64 = 9;

/// The types of the metadata's values, by their numbers. A string and an array have no name here.
const VALUE_TYPES: [&str; 13] =
    ["u8", "i8", "u16", "i16", "u32", "i32", "f32", "bool", "", "", "u64", "i64", "f64"];

/// The types of tensors: each one's number and name, and how many elements lie in a block of how many bytes.
#[rustfmt::skip]
const TENSOR_TYPES: &[(u64, &str, u64, usize)] = &[
    (0, "f32", 1, 4), (1, "f16", 1, 2), (28, "f64", 1, 8), (30, "bf16", 1, 2),
    (24, "i8", 1, 1), (25, "i16", 1, 2), (26, "i32", 1, 4), (27, "i64", 1, 8),
    (2, "Q4_0", 32, 18), (3, "Q4_1", 32, 20), (6, "Q5_0", 32, 22), (7, "Q5_1", 32, 24), (8, "Q8_0", 32, 34),
    (10, "Q2_K", 256, 84), (11, "Q3_K", 256, 110), (12, "Q4_K", 256, 144), (13, "Q5_K", 256, 176),
    (14, "Q6_K", 256, 210), (15, "Q8_K", 256, 292),
    (16, "IQ2_XXS", 256, 66), (17, "IQ2_XS", 256, 74), (18, "IQ3_XXS", 256, 98), (19, "IQ1_S", 256, 50),
    (20, "IQ4_NL", 32, 18), (21, "IQ3_S", 256, 110), (22, "IQ2_S", 256, 82), (23, "IQ4_XS", 256, 136),
    (29, "IQ1_M", 256, 56), (34, "TQ1_0", 256, 54), (35, "TQ2_0", 256, 66),
    (39, "MXFP4", 32, 17), (40, "NVFP4", 64, 36), (41, "Q1_0", 128, 18),
];

struct GgufTensor {
    name: String,
    element_type: ElementType,
    shape: Vec<u64>,
    /// Where it starts, counted from the start of the tensors' data.
    offset: u64,
}

pub fn may_start(file: SniffedFile<'_>) -> bool {
    matches!(file.head, [b'G', b'G', b'U', b'F', 2 | 3, 0, 0, 0, ..])
}

pub fn open(file: SniffedFile<'_>) -> ReadResult<ContentDocument> {
    let mut reader = BinaryReader::new(file.blob, false);
    let mut packaging = Packaging::default();
    reader.bytes(4)?;
    packaging.note("version", "", reader.unsigned(4)?);
    let tensor_count = reader.unsigned(8)?;
    let key_count = reader.unsigned(8)?;

    let mut metadata = ContentFields::new();
    for _ in 0..key_count {
        let key = name(&mut reader)?;
        let value_type = reader.unsigned(4)?;
        document::insert(&mut metadata, key, value(&mut reader, value_type, 0)?);
    }
    let alignment = match metadata.remove(ALIGNMENT_KEY) {
        None => DEFAULT_ALIGNMENT,
        Some(ContentNode::Number(ParsedNumber::Integer(bytes @ 1..=0xffff_ffff))) => bytes as u64,
        Some(_) => return Err(Malformed::Unsupported("an unusable alignment").into()),
    };
    packaging.note("alignment", "", alignment);

    let mut listed = Vec::new();
    for _ in 0..tensor_count {
        listed.push(listed_tensor(&mut reader)?);
    }
    let tensors = place_tensors(file.blob, reader.position, alignment, listed, &mut packaging)?;
    let root = ContentFields::from([
        ("metadata".to_owned(), ContentNode::Map(metadata)),
        ("tensors".to_owned(), ContentNode::Map(tensors)),
    ]);
    Ok(ContentDocument::of_values("GGUF", ContentNode::Map(root), file.terms, packaging))
}

fn name(reader: &mut BinaryReader) -> ReadResult<String> {
    let length = reader.unsigned(8)?;
    reader.name(length)
}

fn number_type(value_type: u64) -> ReadResult<&'static str> {
    let name = VALUE_TYPES.get(value_type as usize);
    Ok(name.ok_or(Malformed::Unsupported("a value of an unknown type"))?)
}

fn value(reader: &mut BinaryReader, value_type: u64, depth: usize) -> ReadResult<ContentNode> {
    ensure(depth <= DEEPEST_VALUE, Malformed::TooDeep)?;
    reader.room.spend_on_value()?;
    if value_type == STRING {
        let length = reader.unsigned(8)?;
        return reader.text(length);
    }
    if value_type != ARRAY {
        return reader.number(number_type(value_type)?);
    }
    let item_type = reader.unsigned(4)?;
    let count = reader.unsigned(8)?;
    if item_type != STRING && item_type != ARRAY {
        return reader.tensor(number_type(item_type)?, vec![count]);
    }
    let mut items = Vec::new();
    for _ in 0..count {
        items.push(value(reader, item_type, depth + 1)?);
    }
    Ok(ContentNode::List(items))
}

fn listed_tensor(reader: &mut BinaryReader) -> ReadResult<GgufTensor> {
    reader.room.spend_on_tensor()?;
    let name = name(reader)?;
    let axes = reader.unsigned(4)?;
    ensure(axes <= MOST_AXES as u64, Malformed::UnusableTensor)?;
    let mut shape = Vec::new();
    for _ in 0..axes {
        // GGUF lists the fastest axis first, and NumPy lists it last.
        shape.insert(0, reader.unsigned(8)?);
    }
    let number = reader.unsigned(4)?;
    let known = TENSOR_TYPES.iter().find(|known| known.0 == number);
    let &(_, type_name, block_elements, block_bytes) = known.ok_or(Malformed::UnusableTensor)?;

    // A quantized tensor is compared block by block, and a block is equal or not.
    let element_type = match ElementType::named(type_name) {
        Some(element_type) => element_type,
        None => {
            let last_axis = shape.last_mut().ok_or(Malformed::ShapeMisfit)?;
            ensure(*last_axis % block_elements == 0, Malformed::ShapeMisfit)?;
            *last_axis /= block_elements;
            ElementType::opaque(format!("{type_name} blocks"), block_bytes)
        }
    };
    Ok(GgufTensor { name, element_type, shape, offset: reader.unsigned(8)? })
}

/// Finds the tensors after the header. Only the padding that aligns them may lie between them.
fn place_tensors(
    blob: &Blob,
    header_end: u64,
    alignment: u64,
    mut listed: Vec<GgufTensor>,
    packaging: &mut Packaging,
) -> ReadResult<ContentFields> {
    listed.sort_by_key(|tensor| tensor.offset);
    let data_start = header_end.next_multiple_of(alignment);
    let mut reached = header_end;
    let mut tensors = ContentFields::new();
    for GgufTensor { name, element_type, shape, offset } in listed {
        let start = data_start.saturating_add(offset);
        ensure(start == reached.next_multiple_of(alignment), Malformed::UnfilledByTensors)?;
        let tensor = TensorView::new(element_type, shape, None, LazyBlob::Slice(blob.clone()), start)?;
        reached = tensor.end_bytes().ok_or(Malformed::ShapeOverflow)?;
        packaging.order.push(name.clone());
        document::insert(&mut tensors, name, tensor.into());
    }
    ensure(blob.len() <= reached.next_multiple_of(alignment), Malformed::TrailingBytes)?;
    Ok(tensors)
}

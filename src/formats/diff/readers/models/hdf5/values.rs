//! Turns the datasets and attributes of an HDF5 file into tensors and values.

use hdf5_pure::{
    AttrValue, Dataset, Datatype, DatatypeByteOrder, EnumMember, FloatingPointLayout, Layout,
    VlenStringReadOptions,
};

use super::source::Hdf5Source;
use crate::formats::{
    blob::Blob,
    diff::{
        document::{self, ContentFields, ContentNode, TreeRoom},
        element::ElementType,
        numbers::ParsedNumber,
        readers::{library::refusal, records},
        tensor::TensorView,
    },
    fault::{Malformed, ReadResult, ensure},
};

pub const UNKNOWN_ATTRIBUTE: Malformed =
    Malformed::Unsupported("an attribute that is no integer, float, double or text");
const UNKNOWN_DATASET: Malformed = Malformed::Unsupported("a dataset of references or of ragged lists");
/// A dataset in chunks is unpacked about this much at a time.
const WINDOW_BYTES: u64 = 16 << 20;
/// The library holds a whole row and a whole chunk in memory, so neither may be larger than this.
const LARGEST_HELD_BYTES: u64 = 256 << 20;

/// The library puts U+FFFD in place of bytes that are not UTF-8, which would make unlike texts equal.
pub fn checked_text(text: &str) -> ReadResult<&str> {
    ensure(!text.contains(char::REPLACEMENT_CHARACTER), Malformed::Unsupported("a text that is not UTF-8"))?;
    Ok(text)
}

fn text_node(text: &str, room: &mut TreeRoom) -> ReadResult<ContentNode> {
    room.spend_on_value()?;
    room.spend(text.len())?;
    Ok(ContentNode::text(checked_text(text)?))
}

pub fn of_attribute(value: &AttrValue, datatype: &Datatype, room: &mut TreeRoom) -> ReadResult<ContentNode> {
    let mut items = Vec::new();
    if let Some(texts) = value.as_strings() {
        for text in texts {
            items.push(text_node(text, room)?);
        }
    } else {
        let numbers: Vec<_> = if let Datatype::FloatingPoint { size, .. } = datatype {
            // A wider float would lose bits on its way to a double.
            ensure(*size <= 8, UNKNOWN_ATTRIBUTE)?;
            value.to_f64s().ok_or(UNKNOWN_ATTRIBUTE)?.into_iter().map(ParsedNumber::Float).collect()
        } else if let Some(integers) = value.to_i64s() {
            integers.into_iter().map(|integer| ParsedNumber::Integer(integer.into())).collect()
        } else {
            let integers = value.to_u64s().ok_or(UNKNOWN_ATTRIBUTE)?;
            integers.into_iter().map(|integer| ParsedNumber::Integer(integer.into())).collect()
        };
        for number in numbers {
            room.spend_on_value()?;
            items.push(ContentNode::Number(number));
        }
    }
    let values = if items.len() == 1 { items.remove(0) } else { ContentNode::List(items) };
    match datatype {
        Datatype::Enumeration { members, .. } => with_names(values, members, room),
        _ => Ok(values),
    }
}

/// Puts the values of an enumeration beside the names that they stand for. h5py keeps truth values in one.
fn with_names(values: ContentNode, members: &[EnumMember], room: &mut TreeRoom) -> ReadResult<ContentNode> {
    let mut names = ContentFields::new();
    for member in members {
        room.spend_on_value()?;
        document::insert(
            &mut names,
            checked_text(&member.name)?.to_owned(),
            ContentNode::bytes(&member.value),
        );
    }
    let fields = [("<names>".to_owned(), ContentNode::Map(names)), ("<values>".to_owned(), values)];
    Ok(ContentNode::Map(fields.into()))
}

pub fn of_dataset(dataset: &Dataset, source: &Hdf5Source, room: &mut TreeRoom) -> ReadResult<ContentNode> {
    let shape = dataset.shape().map_err(refusal)?;
    let datatype = dataset.datatype().map_err(refusal)?;
    let element_bytes = dataset.element_size().map_err(refusal)?;
    let bytes_of =
        |lengths: &[u64]| lengths.iter().fold(element_bytes, |bytes, &axis| bytes.saturating_mul(axis));
    let chunk_shape = dataset.chunk_shape().map_err(refusal)?.unwrap_or_default();
    let row_bytes = bytes_of(shape.get(1..).unwrap_or_default());
    let too_large = Malformed::Unsupported("a row or a chunk of more than 256 MiB");
    ensure(bytes_of(&chunk_shape) <= LARGEST_HELD_BYTES, too_large)?;

    if let Datatype::VariableLength { is_string: true, .. } = datatype {
        room.spend(usize::try_from(bytes_of(&shape)).unwrap_or(usize::MAX))?;
        return source.reading_values(|| texts(dataset, &shape, room));
    }
    let file = &source.library.blob;
    let data = match dataset.layout().map_err(refusal)? {
        Layout::Contiguous { address: Some(address), size } => file.slice(address, size)?,
        // The values of such a dataset were never written, or lie in another file.
        Layout::Contiguous { address: None, .. } if bytes_of(&shape) > 0 => {
            return Err(Malformed::Unsupported("a dataset whose values are not in it").into());
        }
        _ => {
            ensure(row_bytes <= LARGEST_HELD_BYTES, Malformed::Unsupported("a row of more than 256 MiB"))?;
            // Whole chunks are read, if they fit, so that none is unpacked twice.
            let chunk_rows =
                chunk_shape.first().copied().unwrap_or(1).min(LARGEST_HELD_BYTES / row_bytes.max(1));
            let window_rows = (WINDOW_BYTES / row_bytes.max(1)).max(1).next_multiple_of(chunk_rows.max(1));
            let rows = if row_bytes == 0 { 0 } else { shape.first().copied().unwrap_or(1) };
            let mut starts = (0..rows).step_by(window_rows as usize);
            file.unpack_pieces(|| match starts.next() {
                Some(start) => source
                    .reading_values(|| dataset.read_raw_rows(start, window_rows))
                    .map(Some)
                    .map_err(refusal),
                None => Ok(None),
            })?
        }
    };
    tensors(&datatype, shape, &data, room)
}

fn texts(dataset: &Dataset, shape: &[u64], room: &mut TreeRoom) -> ReadResult<ContentNode> {
    // Any number of elements may share one long text.
    room.spend(usize::try_from(dataset.vlen_string_payload_size().map_err(refusal)?).unwrap_or(usize::MAX))?;
    let mut items = Vec::new();
    for text in dataset.read_vlen_strings(VlenStringReadOptions::default()).map_err(refusal)? {
        items.push(text_node(&text, room)?);
    }
    if shape.len() == 1 {
        return Ok(ContentNode::List(items));
    }
    let shape = ContentNode::Atom(format!("{shape:?}"));
    let fields = [("<shape>".to_owned(), shape), ("<texts>".to_owned(), ContentNode::List(items))];
    Ok(ContentNode::Map(fields.into()))
}

/// Describes the array that must be all of `data`: as a tensor, or as one tensor for each field of its records.
fn tensors(
    datatype: &Datatype,
    mut shape: Vec<u64>,
    data: &Blob,
    room: &mut TreeRoom,
) -> ReadResult<ContentNode> {
    room.spend_on_tensor()?;
    let mut fields = ContentFields::new();
    match datatype {
        Datatype::Array { base_type, dimensions } => {
            shape.extend(dimensions.iter().map(|&axis| u64::from(axis)));
            return tensors(base_type, shape, data, room);
        }
        Datatype::Compound { size, members } => {
            let mut names = Vec::new();
            for member in members {
                let part =
                    member.byte_offset..member.byte_offset.saturating_add(size_of_type(&member.datatype)?);
                let values = records::part_of_each(data, (*size).into(), part)?;
                let node = tensors(&member.datatype, shape.clone(), &values, room)?;
                names.push(text_node(&member.name, room)?);
                document::insert(&mut fields, member.name.clone(), node);
            }
            // Code may take the fields by their position, so their order is content.
            document::insert(&mut fields, "<fields>".to_owned(), ContentNode::List(names));
        }
        Datatype::Enumeration { base_type, members, .. } => {
            let values = tensors(base_type, shape, data, room)?;
            return with_names(values, members, room);
        }
        _ => {
            let (element_type, byte_order) = element_type(datatype).ok_or(UNKNOWN_DATASET)?;
            ensure(byte_order != DatatypeByteOrder::Vax, UNKNOWN_DATASET)?;
            let mut tensor = TensorView::filling(element_type, shape, data.clone())?;
            tensor.big_endian = byte_order == DatatypeByteOrder::BigEndian;
            return Ok(tensor.into());
        }
    }
    Ok(ContentNode::Map(fields))
}

fn size_of_type(datatype: &Datatype) -> ReadResult<u64> {
    match datatype {
        Datatype::Array { base_type, dimensions } => {
            let item_bytes = size_of_type(base_type)?;
            Ok(dimensions.iter().fold(item_bytes, |bytes, &axis| bytes.saturating_mul(axis.into())))
        }
        Datatype::Compound { size, .. } | Datatype::Enumeration { size, .. } => Ok((*size).into()),
        _ => Ok(element_type(datatype).ok_or(UNKNOWN_DATASET)?.0.size as u64),
    }
}

/// Returns the type of an element that has no parts, and the order of its bytes.
fn element_type(datatype: &Datatype) -> Option<(ElementType, DatatypeByteOrder)> {
    let opaque = |name: String, size: u32| {
        Some((ElementType::opaque(name, size as usize), DatatypeByteOrder::LittleEndian))
    };
    match *datatype {
        Datatype::FixedPoint { size, byte_order, layout } => {
            let uses_all_bits =
                layout.bit_offset == 0 && u64::from(layout.bit_precision) == 8 * u64::from(size);
            let letter = if layout.signed { 'i' } else { 'u' };
            let element_type = ElementType::named(&format!("{letter}{}", layout.bit_precision))?;
            uses_all_bits.then_some((element_type, byte_order))
        }
        Datatype::FloatingPoint { size, byte_order, layout } => {
            let FloatingPointLayout { exponent_size, mantissa_size, exponent_bias, .. } = layout;
            let name = match (size, exponent_size, mantissa_size, exponent_bias) {
                (8, 11, 52, 1023) => "f64",
                (4, 8, 23, 127) => "f32",
                (2, 5, 10, 15) => "f16",
                (2, 8, 7, 127) => "bf16",
                _ => return None,
            };
            Some((ElementType::named(name)?, byte_order))
        }
        Datatype::String { size, .. } => opaque(format!("|S{size}"), size),
        Datatype::BitField { size: 1, .. } => opaque("bits".to_owned(), 1),
        Datatype::Opaque { size, ref tag } => opaque(format!("|V{size} {}", tag.escape_ascii()), size),
        _ => None,
    }
}

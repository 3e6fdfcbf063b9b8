//! Opens NumPy's `.npy` and `.npz` files. The order of an array in memory, and its byte order, are packaging.

use ledger_schema::ContentVersion;

use super::{folder::MemberList, python, records::NumpyType};
use crate::formats::{
    blob::Blob,
    diff::{
        document::{ContentBody, ContentDocument, ContentFields, ContentNode},
        element::ElementType,
        lazy_blob::LazyBlob,
        packaging::Packaging,
        tensor::{self, MOST_AXES, TensorView},
        version::V2,
    },
    fault::{Malformed, ReadFault, ReadResult, ensure},
};

const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy itself reads no header of more than 10,000 bytes.
const LONGEST_HEADER_BYTES: u64 = 16_384;

pub fn may_start(head: &[u8]) -> bool {
    head.starts_with(MAGIC)
}

pub fn open(blob: &Blob, version: ContentVersion) -> ReadResult<ContentDocument> {
    let mut packaging = Packaging::default();
    let array = read_array(LazyBlob::Slice(blob.clone()), "", version, &mut packaging)?;
    Ok(ContentDocument::new("NumPy", ContentBody::Tensors(array), packaging))
}

/// Whether the members of a zip are those of an `.npz` file.
pub fn is_npz(members: &MemberList) -> bool {
    !members.nodes.is_empty() && members.nodes.keys().all(|name| name.ends_with(".npy"))
}

pub fn open_npz(members: MemberList, version: ContentVersion) -> ReadResult<ContentDocument> {
    let mut packaging = members.packaging;
    let mut arrays = ContentFields::new();
    for (file_name, mut node) in members.nodes {
        let name = file_name.strip_suffix(".npy").expect("it is an .npz");
        if let ContentNode::File(member) = &node {
            match read_array(member.source.clone(), name, version, &mut packaging) {
                Ok(array) => node = array,
                // Such a member stays a file, and the others are still read as arrays.
                Err(ReadFault::Malformed(_)) => {}
                Err(stop) => return Err(stop),
            }
        }
        arrays.insert(name.to_owned(), node);
    }
    Ok(ContentDocument::new("npz", ContentBody::Tensors(ContentNode::Map(arrays)), packaging))
}

fn read_array(
    source: LazyBlob,
    name: &str,
    version: ContentVersion,
    packaging: &mut Packaging,
) -> ReadResult<ContentNode> {
    let head = source.head(LONGEST_HEADER_BYTES)?;
    // After the magic come a major and a minor version, and the length of the header.
    let header_range = match *head.strip_prefix(MAGIC).unwrap_or_default() {
        [1, _, low, high, ..] => 10..10 + usize::from(u16::from_le_bytes([low, high])),
        [2 | 3, _, a, b, c, d, ..] => 12..12 + u32::from_le_bytes([a, b, c, d]) as usize,
        _ => return Err(Malformed::NumpyVersion.into()),
    };
    let data_start = header_range.end as u64;
    let header = head.get(header_range).ok_or(Malformed::NumpyHeader)?;
    // NumPy writes a header in Latin-1, unless the file has its third version.
    let header = if version >= V2 && head[MAGIC.len()] < 3 {
        header.iter().map(|&byte| char::from(byte)).collect()
    } else {
        String::from_utf8(header.to_vec()).map_err(|_| Malformed::NumpyHeader)?
    };
    let layout = NumpyLayout::parse(&header).ok_or(Malformed::NumpyHeader)?;
    let memory_order = if layout.is_fortran { "Fortran" } else { "C" };

    if version >= V2 {
        let data = || -> ReadResult<Blob> {
            let file = source.open()?;
            file.slice(data_start, file.len() - data_start)
        };
        if layout.descr.contains("|O") {
            return python::tree(&data()?, version, packaging);
        }
        if let Some(element_type) = NumpyType::parse(&layout.descr)
            && (!element_type.fields.is_empty() || element_type.descr == "<f16")
        {
            packaging.note("memory order", name, memory_order);
            return element_type.array(&layout.shape, layout.is_fortran, &data()?);
        }
    }

    let file_bytes = source.len()?;
    // The size of a string or a record is not read from its description, but found from the length of the data.
    let elements = layout.shape.iter().fold(1_u64, |product, &length| product.saturating_mul(length));
    let opaque_bytes = file_bytes.saturating_sub(data_start).checked_div(elements).unwrap_or(1);
    let array = layout.into_tensor(opaque_bytes, source, data_start)?;
    ensure(array.end_bytes() == Some(file_bytes), Malformed::NumpyLength)?;

    packaging.note("memory order", name, memory_order);
    packaging.note("byte order", name, if array.big_endian { "big-endian" } else { "little-endian" });
    Ok(array.into())
}

/// An array as NumPy describes it.
pub struct NumpyLayout {
    /// The type of its elements, such as `<f4`: the byte order, a letter for the kind, and the size in bytes.
    pub descr: String,
    pub is_fortran: bool,
    pub shape: Vec<u64>,
}

impl NumpyLayout {
    /// Reads the header of a file. That is a Python dict, which NumPy writes with its keys in order.
    fn parse(header: &str) -> Option<Self> {
        let (descr, rest) = header.strip_prefix("{'descr':")?.rsplit_once("'fortran_order':")?;
        let (order, rest) = rest.split_once("'shape':")?;
        let (lengths, _) = rest.trim_start().strip_prefix('(')?.split_once(')')?;
        let mut shape = Vec::new();
        for length in lengths.split(',').map(str::trim).filter(|length| !length.is_empty()) {
            // Python 2 wrote long integers as `3L`.
            shape.push(length.trim_end_matches('L').parse().ok()?);
        }
        Some(Self {
            descr: descr.trim_matches([' ', ',', '\'']).to_owned(),
            is_fortran: order.contains("True"),
            shape,
        })
    }

    /// Describes the array that starts at `offset_bytes` of `source`. If its elements are not numbers, each is taken
    /// to have `opaque_bytes`.
    pub fn into_tensor(
        self,
        opaque_bytes: u64,
        source: LazyBlob,
        offset_bytes: u64,
    ) -> ReadResult<TensorView> {
        ensure(!self.descr.contains("|O"), Malformed::NumpyObjects)?;
        ensure(self.shape.len() <= MOST_AXES, Malformed::NumpyAxes)?;
        let number_type = self.number_type();
        let big_endian = number_type.is_some() && self.descr.starts_with('>');
        let element_type =
            number_type.unwrap_or_else(|| ElementType::opaque(self.descr, opaque_bytes as usize));
        let strides = if self.is_fortran { Some(tensor::column_major(&self.shape)) } else { None };
        let mut tensor = TensorView::new(element_type, self.shape, strides, source, offset_bytes)?;
        tensor.big_endian = big_endian;
        Ok(tensor)
    }

    /// Returns the type of the elements, if they are numbers or truth values.
    fn number_type(&self) -> Option<ElementType> {
        let code = self.descr.get(1..)?;
        if code == "b1" {
            return ElementType::named("bool");
        }
        let (letter, bytes) = code.split_at_checked(1)?;
        let bits = 8 * u32::from(bytes.parse::<u8>().ok()?);
        ElementType::named(&format!("{letter}{bits}"))
    }
}

#[cfg(test)]
mod tests {
    use ledger_schema::body::Verdict;

    use super::*;
    use crate::formats::diff::{compare_bytes, version::V1};

    fn file(descr: &str, fortran: &str, data: &[u8]) -> Vec<u8> {
        let header = format!("{{'descr': '{descr}', 'fortran_order': {fortran}, 'shape': (2, 2L), }}\n");
        [MAGIC, &[1, 0, header.len() as u8, 0], header.as_bytes(), data].concat()
    }

    #[test]
    fn memory_order_and_byte_order_are_packaging() {
        let a = file("<u2", "False", &[1, 0, 2, 0, 3, 0, 4, 0]);
        let b = file(">u2", "True", &[0, 1, 0, 3, 0, 2, 0, 4]);
        assert_eq!(compare_bytes("a", a, b).verdict, Verdict::SameContent);
    }

    #[test]
    fn objects_and_surplus_bytes_are_refused() {
        let refusal = |bytes: Vec<u8>| open(&Blob::of(bytes), V1).err().unwrap().to_string();
        assert_eq!(refusal(file("|O", "False", &[0; 4])), "it holds pickled objects");
        assert_eq!(refusal(file("|u1", "False", &[0; 5])), "its length is not what its header says");
    }
}

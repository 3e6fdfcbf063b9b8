//! NumPy's `.npy` and `.npz`.

use super::folder::Members;
use crate::formats::diff::{
    blob::{Blob, LazyBlob},
    document::{Body, Document, Node, Packaging},
    dtype::Dtype,
    fault::{Fault, OrMalformed as _, Reading, ensure},
    tensor,
    tensor::Tensor,
};

pub const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy itself stops at 10,000.
const LONGEST_HEADER_BYTES: u64 = 16_384;

pub fn open(blob: &Blob) -> Reading<Document> {
    let mut packaging = Packaging::default();
    let array = array(LazyBlob::Slice(blob.clone()), "", &mut packaging)?;
    Ok(Document::new("NumPy", Body::Tensors(array), packaging))
}

pub fn is_npz(members: &Members) -> bool {
    !members.nodes.is_empty() && members.nodes.keys().all(|name| name.ends_with(".npy"))
}

pub fn npz(Members { nodes, mut packaging }: Members) -> Reading<Document> {
    let read = |(name, node): (String, Node)| {
        let name = name.strip_suffix(".npy").expect("it is an .npz").to_owned();
        let Node::File(member) = &node else { return Ok((name, node)) };
        match array(member.source.clone(), &name, &mut packaging) {
            Err(Fault::Malformed(_)) => Ok((name, node)),
            read => Ok((name, read?)),
        }
    };
    let arrays = nodes.into_iter().map(read).collect::<Reading<_>>()?;
    Ok(Document::new("npz", Body::Tensors(Node::Map(arrays)), packaging))
}

fn array(source: LazyBlob, name: &str, packaging: &mut Packaging) -> Reading<Node> {
    let head = source.head(LONGEST_HEADER_BYTES)?;
    let (start, length) = match *head.strip_prefix(MAGIC).unwrap_or_default() {
        [1, _, low, high, ..] => (10, u16::from_le_bytes([low, high]).into()),
        [2 | 3, _, a, b, c, d, ..] => (12, u32::from_le_bytes([a, b, c, d]) as usize),
        _ => return Err(Fault::malformed("its version is unknown")),
    };
    let header = head.get(start..start + length).and_then(|header| str::from_utf8(header).ok());
    let (descr, fortran, shape) = header.and_then(parse_header).or_malformed("its header is unreadable")?;
    let (offset, total) = ((start + length) as u64, source.len()?);
    let elements = shape.iter().fold(1_u64, |product, &length| product.saturating_mul(length));
    let size = total.saturating_sub(offset).checked_div(elements).unwrap_or(1);

    let array = Layout { descr, fortran, shape, size }.tensor(source, offset)?;
    ensure(array.end_bytes() == Some(total), "its length is not what its header says")?;
    packaging.note("memory order", name, if fortran { "Fortran" } else { "C" });
    packaging.note("byte order", name, if array.big_endian { "big-endian" } else { "little-endian" });
    Ok(Node::Tensor(array.into()))
}

/// The header is a Python dict, which NumPy writes with its keys in order.
fn parse_header(header: &str) -> Option<(&str, bool, Vec<u64>)> {
    let (descr, rest) = header.strip_prefix("{'descr':")?.rsplit_once("'fortran_order':")?;
    let (order, rest) = rest.split_once("'shape':")?;
    let lengths = rest.trim_start().strip_prefix('(')?.split_once(')')?.0.split(',').map(str::trim);
    let shape =
        lengths.filter(|length| !length.is_empty()).map(|length| length.trim_end_matches('L').parse().ok());
    Some((descr.trim_matches([' ', ',', '\'']), order.contains("True"), shape.collect::<Option<_>>()?))
}

/// An array as NumPy describes it.
pub struct Layout<'a> {
    /// Such as `<f4`.
    pub descr: &'a str,
    pub fortran: bool,
    pub shape: Vec<u64>,
    /// The bytes of one element, for a type that is not a number.
    pub size: u64,
}

impl Layout<'_> {
    pub fn tensor(self, source: LazyBlob, offset_bytes: u64) -> Reading<Tensor> {
        ensure(!self.descr.contains("|O"), "it holds pickled objects")?;
        let number = match self.descr.get(1..).and_then(|code| code.split_at_checked(1)) {
            Some(("b", "1")) => Dtype::named("bool"),
            Some((letter, bytes)) => bytes
                .parse::<u8>()
                .ok()
                .and_then(|bytes| Dtype::named(&format!("{letter}{}", 8 * u32::from(bytes)))),
            None => None,
        };
        let big_endian = number.is_some() && self.descr.starts_with('>');
        let dtype = number.unwrap_or_else(|| Dtype::opaque(self.descr, self.size as usize));
        ensure(self.shape.len() <= 64, "it has too many axes")?;
        let column_major = || {
            let reversed: Vec<_> = self.shape.iter().rev().copied().collect();
            tensor::row_major(&reversed).into_iter().rev().collect()
        };
        let strides = self.fortran.then(column_major);
        let mut tensor = Tensor::new(dtype, self.shape, strides, source, offset_bytes)?;
        tensor.big_endian = big_endian;
        Ok(tensor)
    }
}

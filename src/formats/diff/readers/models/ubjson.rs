//! Opens Universal Binary JSON (draft 12), in which XGBoost saves a model. An array with one numeric type is a tensor.
//! The widths of single integers and of lengths are packaging.

use crate::formats::{
    blob::Blob,
    diff::{
        document::{self, ContentDocument, ContentFields, ContentNode, DEEPEST_VALUE},
        packaging::Packaging,
        readers::{SniffedFile, binary::BinaryReader},
    },
    fault::{Malformed, ReadResult, ensure},
};

/// XGBoost starts an object so, because it gives the length of each key in eight bytes.
pub const XGBOOST_MAGIC: &[u8] = b"{L\0\0\0\0\0\0\0";
const UNKNOWN_MARKER: Malformed = Malformed::Unsupported("a value of an unknown type");

/// Whether a file starts with an object, and then with the length of a key or with the object's type or count.
pub fn may_start(file: SniffedFile<'_>) -> bool {
    matches!(file.head, [b'{', b'i' | b'U' | b'I' | b'l' | b'L' | b'$' | b'#', ..])
}

pub fn open(file: SniffedFile<'_>) -> ReadResult<ContentDocument> {
    let (root, _) = tree(file.blob)?;
    Ok(ContentDocument::of_values("UBJSON", root, file.terms, Packaging::default()))
}

/// Reads the value that must be all of `blob`. Returns it with the memory that it is reckoned to take.
pub fn tree(blob: &Blob) -> ReadResult<(ContentNode, usize)> {
    let mut reader = UbjsonReader(BinaryReader::new(blob, true));
    let marker = reader.marker()?;
    let root = reader.value(marker, 0)?;
    ensure(reader.0.position == blob.len(), Malformed::TrailingBytes)?;
    Ok((root, reader.0.room.used_bytes))
}

fn number_type(marker: u8) -> Option<&'static str> {
    match marker {
        b'i' => Some("i8"),
        b'U' => Some("u8"),
        b'I' => Some("i16"),
        b'l' => Some("i32"),
        b'L' => Some("i64"),
        b'd' => Some("f32"),
        b'D' => Some("f64"),
        _ => None,
    }
}

/// What an array or an object says of its items before they come.
struct ContainerHeader {
    /// The marker of every item, which the items then lack.
    marker: Option<u8>,
    /// How many items there are. With no count, a bracket ends them.
    count: Option<u64>,
}

struct UbjsonReader(BinaryReader);

impl UbjsonReader {
    fn marker(&mut self) -> ReadResult<u8> {
        Ok(self.0.unsigned(1)? as u8)
    }

    /// Reads `marker` if it comes next.
    fn takes(&mut self, marker: u8) -> ReadResult<bool> {
        let is_next = self.0.peek()? == marker;
        if is_next {
            self.marker()?;
        }
        Ok(is_next)
    }

    fn length(&mut self) -> ReadResult<u64> {
        let length = match self.marker()? {
            b'U' => return self.0.unsigned(1),
            b'i' => self.0.signed(1)?,
            b'I' => self.0.signed(2)?,
            b'l' => self.0.signed(4)?,
            b'L' => self.0.signed(8)?,
            _ => return Err(UNKNOWN_MARKER.into()),
        };
        Ok(u64::try_from(length).map_err(|_| Malformed::Unsupported("a negative length"))?)
    }

    fn value(&mut self, marker: u8, depth: usize) -> ReadResult<ContentNode> {
        ensure(depth <= DEEPEST_VALUE, Malformed::TooDeep)?;
        self.0.room.spend_on_value()?;
        match marker {
            b'Z' => Ok(ContentNode::Atom("null".to_owned())),
            b'T' => Ok(ContentNode::Atom("true".to_owned())),
            b'F' => Ok(ContentNode::Atom("false".to_owned())),
            b'C' => self.0.text(1),
            b'S' => {
                let length = self.length()?;
                self.0.text(length)
            }
            // A number of any precision is compared as it is written.
            b'H' => {
                let length = self.length()?;
                Ok(ContentNode::Atom(format!("the number {}", self.0.bytes(length)?.escape_ascii())))
            }
            b'[' => self.array(depth),
            b'{' => self.object(depth),
            _ => self.0.number(number_type(marker).ok_or(UNKNOWN_MARKER)?),
        }
    }

    fn header(&mut self) -> ReadResult<ContainerHeader> {
        let marker = if self.takes(b'$')? { Some(self.marker()?) } else { None };
        let count = if self.takes(b'#')? { Some(self.length()?) } else { None };
        ensure(marker.is_none() || count.is_some(), Malformed::Unsupported("a type with no count"))?;
        Ok(ContainerHeader { marker, count })
    }

    /// Says whether another item follows the `read` ones. If a `bracket` ends them, that is read.
    fn has_more(&mut self, header: &ContainerHeader, read: u64, bracket: u8) -> ReadResult<bool> {
        match header.count {
            Some(count) => Ok(read < count),
            None => Ok(!self.takes(bracket)?),
        }
    }

    fn item(&mut self, header: &ContainerHeader, depth: usize) -> ReadResult<ContentNode> {
        let marker = match header.marker {
            Some(marker) => marker,
            None => self.marker()?,
        };
        self.value(marker, depth + 1)
    }

    fn array(&mut self, depth: usize) -> ReadResult<ContentNode> {
        let header = self.header()?;
        if let (Some(type_name), Some(count)) = (header.marker.and_then(number_type), header.count) {
            return self.0.tensor(type_name, vec![count]);
        }
        let mut items = Vec::new();
        while self.has_more(&header, items.len() as u64, b']')? {
            items.push(self.item(&header, depth)?);
        }
        Ok(ContentNode::List(items))
    }

    fn object(&mut self, depth: usize) -> ReadResult<ContentNode> {
        self.0.room.spend_on_map()?;
        let header = self.header()?;
        let mut fields = ContentFields::new();
        let mut read = 0;
        while self.has_more(&header, read, b'}')? {
            let length = self.length()?;
            let key = self.0.name(length)?;
            document::insert(&mut fields, key, self.item(&header, depth)?);
            read += 1;
        }
        Ok(ContentNode::Map(fields))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::diff::summaries;

    #[test]
    fn widths_and_counts_are_packaging() {
        let found = summaries("a.ubj", *b"{U\x01a[i\x05T]}", *b"{#U\x01I\0\x01a[#i\x02l\0\0\0\x05T");
        assert_eq!(found, ["|spacing, key order or the spelling of values only"]);
        assert_eq!(summaries("a.ubj", *b"{U\x01ai\xff}", *b"{U\x01aU\xff}").len(), 1);
        assert!(summaries("a.ubj", *b"{U\x01ai\xff}", *b"{U\x01aU\xff}")[0].starts_with("/a|-1 → 255"));
    }

    #[test]
    fn a_few_bytes_cannot_stand_for_endless_values() {
        let refusal = tree(&Blob::of(*b"[$Z#L\x7f\0\0\0\0\0\0\0")).err().unwrap();
        assert_eq!(refusal.to_string(), "it has too many values");
    }
}

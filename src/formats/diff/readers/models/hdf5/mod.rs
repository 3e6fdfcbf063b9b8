//! Opens HDF5 files. Groups, datasets and attributes are content. Chunks, filters, times, byte order and the padding
//! in records are packaging.
//!
//! Invariant: a file with anything that the library would pass over in silence is not opened. It is then compared as
//! bytes.

mod source;
mod values;

use std::collections::HashMap;

use hdf5_pure::{AttrValue, Datatype, File, Group};

use self::source::Hdf5Source;
use crate::formats::{
    diff::{
        document::{self, ContentDocument, ContentFields, ContentNode, DEEPEST_VALUE, TreeRoom},
        packaging::Packaging,
        readers::{SniffedFile, library::refusal},
    },
    fault::{Malformed, ReadResult, ensure},
};

pub const MAGIC: &[u8] = b"\x89HDF\r\n\x1a\n";
/// The name of an attribute gets this before it.
const ATTRIBUTE_MARK: char = '@';
/// No group or dataset takes less of a file than this, with the link to it.
const LEAST_OBJECT_BYTES: u64 = 32;

pub fn open(file: SniffedFile<'_>) -> ReadResult<ContentDocument> {
    let source = Hdf5Source::of(file.blob);
    let mut walker = Hdf5Walker {
        source: source.clone(),
        room: TreeRoom::default(),
        left_visits: file.blob.len() / LEAST_OBJECT_BYTES,
    };
    let root = source.library.call(|| {
        let opened = File::from_source(source.clone()).map_err(refusal)?;
        let end = opened.superblock().eof_address;
        ensure(end <= file.blob.len(), Malformed::CutShort)?;
        ensure(end == file.blob.len(), Malformed::TrailingBytes)?;
        walker.group(&opened.root(), 0)
    });
    // A link may also be the cause of the library's own error.
    ensure(!source.has_met_link(), Malformed::Unsupported("a soft or external link"))?;
    Ok(ContentDocument::of_values("HDF5", root?, file.terms, Packaging::default()))
}

struct Hdf5Walker {
    source: Hdf5Source,
    room: TreeRoom,
    /// Hard links can lead to one object by more ways than could ever be followed.
    left_visits: u64,
}

impl Hdf5Walker {
    fn group(&mut self, group: &Group, depth: usize) -> ReadResult<ContentNode> {
        // A hard link may lead back to a group above it.
        ensure(depth < DEEPEST_VALUE, Malformed::TooDeep)?;
        let values = group.attrs().map_err(refusal)?;
        let mut fields = self.attributes(values, group.attr_datatypes().map_err(refusal)?)?;
        for (name, inner) in group.iter_groups().map_err(refusal)? {
            let node = self.group(&inner, depth + 1)?;
            document::insert(&mut fields, self.member_name(name)?, node);
        }
        for (name, dataset) in group.iter_datasets().map_err(refusal)? {
            let values = dataset.attrs().map_err(refusal)?;
            let mut attributes = self.attributes(values, dataset.attr_datatypes().map_err(refusal)?)?;
            let mut node = values::of_dataset(&dataset, &self.source, &mut self.room)?;
            if !attributes.is_empty() {
                attributes.insert("<data>".to_owned(), node);
                node = ContentNode::Map(attributes);
            }
            document::insert(&mut fields, self.member_name(name)?, node);
        }
        ensure(group.named_datatypes().map_err(refusal)?.is_empty(), Malformed::Unsupported("a named type"))?;
        Ok(ContentNode::Map(fields))
    }

    /// Names a member. One that could be taken for an attribute, or for one of our own names, gets brackets.
    fn member_name(&mut self, name: String) -> ReadResult<String> {
        self.room.spend(values::checked_text(&name)?.len())?;
        if name.starts_with([ATTRIBUTE_MARK, '<', '[']) { Ok(format!("[{name}]")) } else { Ok(name) }
    }

    fn attributes(
        &mut self,
        mut values: HashMap<String, AttrValue>,
        types: HashMap<String, Datatype>,
    ) -> ReadResult<ContentFields> {
        self.left_visits = self.left_visits.checked_sub(1).ok_or(Malformed::TooManyValues)?;
        self.room.spend_on_map()?;
        let mut fields = ContentFields::new();
        for (name, datatype) in types {
            // The library leaves out an attribute that it cannot decode.
            let value = values.remove(&name).ok_or(values::UNKNOWN_ATTRIBUTE)?;
            self.room.spend(values::checked_text(&name)?.len())?;
            let node = values::of_attribute(&value, &datatype, &mut self.room)?;
            fields.insert(format!("{ATTRIBUTE_MARK}{name}"), node);
        }
        Ok(fields)
    }
}

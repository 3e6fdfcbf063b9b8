//! Reads a Python pickle as data.
//!
//! Invariant: nothing is imported and nothing is called. A call in the pickle becomes an item that says
//! what would have been called, and with what.

mod lines;
mod machine;
pub mod numpy_type;
mod source;

use ledger_schema::ContentVersion;

pub use self::source::PickleSource;
use crate::formats::{blob::Blob, fault::ReadResult};

/// An item's place in its pickle. Items may be shared, and may hold themselves.
pub type ItemId = usize;

pub enum PickleItem {
    /// `None`, `True` or `False`.
    Constant(&'static str),
    Integer(i128),
    Float(f64),
    Text(String),
    Bytes(Vec<u8>),
    /// Bytes that were left where they lie in the file.
    LongBytes(Blob),
    /// A list or a tuple.
    Sequence(Vec<ItemId>),
    Set(Vec<ItemId>),
    /// The keys and values of a dict, in turn.
    Dict(Vec<ItemId>),
    /// A class or a function, as `module.name`.
    Global(String),
    /// A reference to something that is kept outside the pickle.
    Persistent(ItemId),
    Call(Box<PickleCall>),
}

/// An object that a call would have made, and what would then have been done to it.
#[derive(Default)]
pub struct PickleCall {
    pub callee: ItemId,
    pub arguments: Vec<ItemId>,
    /// What would have been passed to its `__setstate__`.
    pub states: Vec<ItemId>,
    /// What would have been added to it, as to a list or a set. For joblib's wrapper of an array, it is the array.
    pub appended: Vec<ItemId>,
    /// The keys and values, in turn, that would have been set in it, as in a dict.
    pub entries: Vec<ItemId>,
}

impl PickleCall {
    /// Whether nothing would have been done to the object after the call.
    pub fn is_plain(&self) -> bool {
        self.states.is_empty() && self.appended.is_empty() && self.entries.is_empty()
    }
}

pub struct Pickle {
    pub items: Vec<PickleItem>,
    pub root: ItemId,
    /// The version of the content digest by which it was read.
    pub version: ContentVersion,
}

impl Pickle {
    /// Reads the next pickle of `source`.
    pub fn read(source: &mut PickleSource) -> ReadResult<Self> {
        machine::run(source)
    }

    #[cfg(test)]
    pub fn of(bytes: &[u8]) -> ReadResult<Self> {
        Self::read(&mut PickleSource::of(&Blob::of(bytes), crate::formats::diff::version::NEWEST))
    }

    pub fn is_none(&self, id: ItemId) -> bool {
        matches!(self.items[id], PickleItem::Constant("None"))
    }

    /// Returns the value that a dict has for a key of text.
    pub fn entry(&self, dict: ItemId, key: &str) -> Option<ItemId> {
        let PickleItem::Dict(entries) = &self.items[dict] else { return None };
        let (pairs, _) = entries.as_chunks();
        // Only a small dict is searched, since many items could share a large one.
        if pairs.len() > 1000 {
            return None;
        }
        let [_, value] = pairs.iter().rfind(|&&[name, _]| self.text(name) == Some(key))?;
        Some(*value)
    }

    pub fn sequence(&self, id: ItemId) -> Option<&[ItemId]> {
        match &self.items[id] {
            PickleItem::Sequence(items) => Some(items),
            _ => None,
        }
    }

    /// Returns a string, or the name of a global.
    pub fn text(&self, id: ItemId) -> Option<&str> {
        match &self.items[id] {
            PickleItem::Text(text) | PickleItem::Global(text) => Some(text),
            _ => None,
        }
    }

    /// Returns an integer that is not negative.
    pub fn count(&self, id: ItemId) -> Option<u64> {
        match self.items[id] {
            PickleItem::Integer(number) => number.try_into().ok(),
            _ => None,
        }
    }

    /// Returns a sequence of integers that are not negative.
    pub fn counts(&self, id: ItemId) -> Option<Vec<u64>> {
        self.sequence(id)?.iter().map(|&id| self.count(id)).collect()
    }

    /// Returns a call of a global, with the name of that global.
    pub fn call(&self, id: ItemId) -> Option<(&str, &PickleCall)> {
        let PickleItem::Call(call) = &self.items[id] else { return None };
        let PickleItem::Global(name) = &self.items[call.callee] else { return None };
        Some((name, call))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_is_described_and_the_bytes_after_the_pickle_are_left() {
        let blob = Blob::of(b"\x80\x02cmath\npow\nK\x02M\x00\x01\x86R.rest");
        let mut source = PickleSource::of(&blob, ContentVersion::default());
        let pickle = Pickle::read(&mut source).unwrap();
        let (name, call) = pickle.call(pickle.root).unwrap();
        let arguments: Vec<_> = call.arguments.iter().map(|&id| pickle.count(id).unwrap()).collect();
        assert_eq!(name, "math.pow");
        assert_eq!(arguments, [2, 256]);
        assert_eq!(source.position(), blob.len() - 4);
    }

    #[test]
    fn a_list_may_hold_itself() {
        let pickle = Pickle::of(b"]q\x00h\x00a.").unwrap();
        assert_eq!(pickle.sequence(pickle.root).unwrap(), [pickle.root]);
    }

    #[test]
    fn broken_pickles_are_refused() {
        let refusal = |bytes: &[u8]| Pickle::of(bytes).err().unwrap().to_string();
        assert_eq!(refusal(b"h\x07."), "its pickle is broken");
        assert_eq!(refusal(b"}(Nu."), "its pickle is broken");
        assert_eq!(refusal(b"\xff"), "its pickle has the unknown opcode 0xff");
        assert!(refusal(b"X\xff\xff\xff\xff").contains("cut short"));
    }
}

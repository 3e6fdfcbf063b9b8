//! Reads a pickled `numpy.dtype`, and the description that joblib puts before the bytes of an array.

use super::{ItemId, Pickle, PickleCall, PickleItem};
use crate::formats::diff::{
    readers::records::{NumpyType, RecordField},
    tensor::MOST_AXES,
};

/// NumPy sets this flag in a type that has Python objects in it.
const HAS_OBJECTS: u64 = 1;
/// More fields than this are not told apart.
const MOST_FIELDS: usize = 1000;

/// What joblib's `NumpyArrayWrapper` says of the array that follows it.
pub struct JoblibArray {
    pub class: ItemId,
    pub dtype: ItemId,
    pub shape: Vec<u64>,
    pub is_fortran: bool,
    /// Whether a count of padding bytes, and then those bytes, come before the array.
    pub is_aligned: bool,
}

impl JoblibArray {
    /// Returns `None` unless the item is such a wrapper, with its state and no key that we do not know.
    pub fn of(pickle: &Pickle, id: ItemId) -> Option<Self> {
        let (name, call) = pickle.call(id)?;
        let (true, &[state]) = (name.ends_with("joblib.numpy_pickle.NumpyArrayWrapper"), &call.states[..])
        else {
            return None;
        };
        let PickleItem::Dict(entries) = &pickle.items[state] else { return None };
        let shape = pickle.entry(state, "shape")?;
        if pickle.sequence(shape)?.len() > MOST_AXES {
            return None;
        }
        let alignment = pickle.entry(state, "numpy_array_alignment_bytes");
        let known_entries = 5 + usize::from(alignment.is_some());
        if entries.len() != 2 * known_entries || pickle.entry(state, "allow_mmap").is_none() {
            return None;
        }
        Some(Self {
            class: pickle.entry(state, "subclass")?,
            dtype: pickle.entry(state, "dtype")?,
            shape: pickle.counts(shape)?,
            is_fortran: pickle.text(pickle.entry(state, "order")?)? == "F",
            is_aligned: alignment.is_some_and(|bytes| pickle.count(bytes).is_some()),
        })
    }
}

/// The parts of a pickled `numpy.dtype`.
pub struct PickledType<'a> {
    pickle: &'a Pickle,
    /// The kind and the size, such as `f4`.
    code: &'a str,
    /// A version, the byte order, a subarray, the names of the fields, the fields, the size, the alignment and flags.
    /// A date goes on with its unit.
    state: &'a [ItemId],
}

impl<'a> PickledType<'a> {
    pub fn of(pickle: &'a Pickle, id: ItemId) -> Option<Self> {
        let ("numpy.dtype", PickleCall { arguments, states, .. }) = pickle.call(id)? else { return None };
        let &[state] = &states[..] else { return None };
        let state = pickle.sequence(state).filter(|state| state.len() >= 8)?;
        let code = pickle.text(*arguments.first()?).filter(|code| code.len() <= 24)?;
        Some(Self { pickle, code, state })
    }

    pub fn has_objects(&self) -> bool {
        let flags = match self.pickle.items[self.state[7]] {
            PickleItem::Integer(flags) => flags as u64,
            _ => 0,
        };
        flags & HAS_OBJECTS != 0
    }

    /// Spells the type as an `.npy` file would, but without the fields of a record or the unit of a date.
    pub fn descr(&self) -> Option<String> {
        let byte_order = self.pickle.text(self.state[1]).filter(|order| order.len() == 1)?;
        Some(format!("{byte_order}{}", self.code))
    }

    /// Returns the type if it is no record, and its `descr` says all that there is to say of it.
    fn simple(&self) -> Option<String> {
        let has_no_parts = self.state[2..5].iter().all(|&id| self.pickle.is_none(id));
        if self.state.len() == 8 && has_no_parts && !self.has_objects() { self.descr() } else { None }
    }

    /// Returns the type if it is simple, or a record of simple types.
    pub fn whole(&self) -> Option<NumpyType> {
        if let Some(descr) = self.simple() {
            return Some(NumpyType { descr, fields: Vec::new() });
        }
        let pickle = self.pickle;
        let names = pickle.sequence(self.state[3])?;
        if self.state.len() != 8 || !(1..=MOST_FIELDS).contains(&names.len()) {
            return None;
        }
        let mut fields = Vec::new();
        for &name in names {
            let name = pickle.text(name).filter(|name| name.len() <= 1024)?;
            let &[dtype, offset] = pickle.sequence(pickle.entry(self.state[4], name)?)? else { return None };
            let descr = Self::of(pickle, dtype)?.simple()?;
            fields.push(RecordField {
                name: name.to_owned(),
                descr,
                shape: Vec::new(),
                offset_bytes: pickle.count(offset)?,
            });
        }
        Some(NumpyType { descr: self.descr()?, fields })
    }
}

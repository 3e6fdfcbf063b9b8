//! Recognises the arrays in a pickle, as version 2 of the content digest does: those of every protocol, joblib's, and
//! those of strings and records. Any other array stays an object, whose parts are all compared.

use crate::formats::diff::readers::{
    pickle::{
        ItemId, Pickle, PickleItem,
        numpy_type::{JoblibArray, PickledType},
    },
    records::NumpyType,
};

pub struct DescribedArray {
    pub element_type: NumpyType,
    pub shape: Vec<u64>,
    pub is_fortran: bool,
    /// The item that has its bytes.
    pub data: ItemId,
}

impl DescribedArray {
    pub fn of(pickle: &Pickle, id: ItemId) -> Option<Self> {
        let (name, call) = pickle.call(id)?;
        let described = |dtype, shape, is_fortran, data| {
            Some(Self { element_type: PickledType::of(pickle, dtype)?.whole()?, shape, is_fortran, data })
        };
        // A subclass, such as `numpy.matrix`, computes in its own way, so its name is content.
        let is_plain_class = |class| pickle.text(class) == Some("numpy.ndarray");
        if !call.entries.is_empty() {
            return None;
        }
        if let (Some(array), &[data]) = (JoblibArray::of(pickle, id), &call.appended[..])
            && is_plain_class(array.class)
        {
            return described(array.dtype, array.shape, array.is_fortran, data);
        }

        let function = name.strip_prefix("numpy.")?.rsplit('.').next()?;
        match (function, &call.arguments[..], &call.states[..], &call.appended[..]) {
            ("scalar", &[dtype, data], [], []) => described(dtype, Vec::new(), false, data),
            ("_reconstruct", &[class, _, _], &[state], []) if is_plain_class(class) => {
                let &[_version, shape, dtype, is_fortran, data] = pickle.sequence(state)? else {
                    return None;
                };
                let is_fortran =
                    matches!(pickle.items[is_fortran], PickleItem::Constant("True") | PickleItem::Integer(1));
                described(dtype, pickle.counts(shape)?, is_fortran, data)
            }
            ("_frombuffer", &[data, dtype, shape, order], [], []) => {
                described(dtype, pickle.counts(shape)?, pickle.text(order)? == "F", data)
            }
            _ => None,
        }
    }
}

/// Returns a string of bytes that is in memory, however the protocol spells it.
pub fn short_bytes(pickle: &Pickle, id: ItemId) -> Option<Vec<u8>> {
    if let PickleItem::Bytes(bytes) = &pickle.items[id] {
        return Some(bytes.clone());
    }
    // Before protocol 3, bytes are spelled as text to be encoded in Latin-1.
    let (name, call) = pickle.call(id)?;
    match (name, &call.arguments[..]) {
        _ if !call.is_plain() => None,
        ("__builtin__.bytes", []) => Some(Vec::new()),
        ("_codecs.encode", &[text, encoding]) if pickle.text(encoding) == Some("latin1") => {
            pickle.text(text)?.chars().map(|c| u8::try_from(c).ok()).collect()
        }
        _ => None,
    }
}

//! Recognises NumPy's arrays and scalars of numbers in a pickle. Checkpoints hold them as metrics, and as the state
//! of a random generator.
//!
//! This is how version 1 of the content digest reads them. Later versions have [`super::arrays`].

use crate::formats::diff::readers::{
    npy::NumpyLayout,
    pickle::{ItemId, Pickle, PickleCall, PickleItem},
};

pub struct PickledArray {
    pub layout: NumpyLayout,
    pub bytes: Vec<u8>,
}

impl PickledArray {
    /// Reads a call of NumPy's function `name`. Returns `None` unless that makes an array or a scalar of numbers.
    pub fn of(pickle: &Pickle, name: &str, call: &PickleCall) -> Option<Self> {
        let function = name.rsplit('.').next()?;
        match (function, call.arguments.as_slice(), call.states.as_slice()) {
            ("scalar", &[dtype, data], []) => {
                let layout =
                    NumpyLayout { descr: descr_of(pickle, dtype)?, is_fortran: false, shape: Vec::new() };
                Some(Self { layout, bytes: bytes_of(pickle, data)? })
            }
            ("_reconstruct", _, &[state]) => {
                let &[_version, shape, dtype, is_fortran, data] = pickle.sequence(state)? else {
                    return None;
                };
                let layout = NumpyLayout {
                    descr: descr_of(pickle, dtype)?,
                    is_fortran: matches!(pickle.items[is_fortran], PickleItem::Constant("True")),
                    shape: pickle.counts(shape)?,
                };
                Some(Self { layout, bytes: bytes_of(pickle, data)? })
            }
            _ => None,
        }
    }
}

/// Spells a pickled `numpy.dtype` of numbers as an `.npy` file would, such as `<f4`.
fn descr_of(pickle: &Pickle, dtype: ItemId) -> Option<String> {
    let (_, call) = pickle.call(dtype)?;
    let code = pickle.text(*call.arguments.first()?)?;
    let state = pickle.sequence(*call.states.first()?)?;
    let byte_order = pickle.text(*state.get(1)?)?;
    let is_number = code.len() <= 3 && code.starts_with(['f', 'i', 'u', 'b', 'c']);
    if !is_number || byte_order.len() != 1 {
        return None;
    }
    Some(format!("{byte_order}{code}"))
}

fn bytes_of(pickle: &Pickle, data: ItemId) -> Option<Vec<u8>> {
    if let PickleItem::Bytes(bytes) = &pickle.items[data] {
        return Some(bytes.clone());
    }
    // Protocol 2 has no bytes, and spells them as text to be encoded in Latin-1.
    let ("_codecs.encode", call) = pickle.call(data)? else { return None };
    let latin1 = pickle.text(*call.arguments.first()?)?;
    latin1.chars().map(|c| u8::try_from(c).ok()).collect()
}

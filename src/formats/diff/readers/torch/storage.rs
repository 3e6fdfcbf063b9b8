//! What a PyTorch pickle says of its tensors, and of the storages that hold their bytes.

use crate::formats::diff::{
    element::ElementType,
    readers::pickle::{ItemId, Pickle, PickleItem},
};

/// A reference to a storage, which a pickle has as `("storage", class, key, device, length)`.
pub struct StorageRef<'a> {
    pub class: &'a str,
    pub key: &'a str,
    pub device: &'a str,
}

impl<'a> StorageRef<'a> {
    pub fn of(pickle: &'a Pickle, id: ItemId) -> Option<Self> {
        let PickleItem::Persistent(id) = pickle.items[id] else { return None };
        let &[_, class, key, device, _, ref view @ ..] = pickle.sequence(id)? else { return None };
        // The oldest files may go on to describe a part of the storage. We read only whole ones.
        if !view.iter().all(|&id| matches!(pickle.items[id], PickleItem::Constant("None"))) {
            return None;
        }
        Some(Self { class: pickle.text(class)?, key: pickle.text(key)?, device: pickle.text(device)? })
    }

    pub fn element_bytes(&self) -> u64 {
        match element_type(self.class) {
            Some(element_type) => element_type.value_bytes(),
            // The rest are untyped or quantized, and only one of those has more than a byte.
            None if self.class.contains("QInt32") => 4,
            None => 1,
        }
    }
}

/// A tensor, as the arguments of `_rebuild_tensor` and its later versions describe it.
pub struct PickledTensor<'a> {
    pub storage: StorageRef<'a>,
    pub element_type: ElementType,
    /// Where it starts in the storage, in elements.
    pub offset: u64,
    pub shape: Vec<u64>,
    pub strides: Vec<u64>,
}

impl<'a> PickledTensor<'a> {
    /// Reads a call of the function `name`. Returns `None` unless that makes a tensor that we can read.
    pub fn of(pickle: &'a Pickle, name: &str, arguments: &[ItemId]) -> Option<Self> {
        let &[storage, offset, shape, strides, ref more @ ..] = arguments else { return None };
        // Any further argument marks a view whose values are negated or conjugated.
        let dtype_name = match (name, more) {
            ("torch._utils._rebuild_tensor", []) => None,
            ("torch._utils._rebuild_tensor_v2", [_requires_grad, _hooks]) => None,
            ("torch._utils._rebuild_tensor_v3", [_requires_grad, _hooks, dtype]) => pickle.text(*dtype),
            _ => return None,
        };
        let storage = StorageRef::of(pickle, storage)?;
        Some(Self {
            element_type: element_type(dtype_name.unwrap_or(storage.class))?,
            storage,
            offset: pickle.count(offset)?,
            shape: pickle.counts(shape)?,
            strides: pickle.counts(strides)?,
        })
    }
}

/// Returns the type that a storage class or a `torch.dtype` stands for.
pub fn element_type(qualified_name: &str) -> Option<ElementType> {
    let name = qualified_name.rsplit('.').next()?;
    let ours = match name {
        "DoubleStorage" | "float64" => "f64",
        "FloatStorage" | "float32" => "f32",
        "HalfStorage" | "float16" => "f16",
        "BFloat16Storage" | "bfloat16" => "bf16",
        "LongStorage" | "int64" => "i64",
        "IntStorage" | "int32" => "i32",
        "ShortStorage" | "int16" => "i16",
        "CharStorage" | "int8" => "i8",
        "ByteStorage" | "uint8" => "u8",
        "BoolStorage" | "bool" => "bool",
        "ComplexDoubleStorage" | "complex128" => "c128",
        "ComplexFloatStorage" | "complex64" => "c64",
        "UInt16Storage" | "uint16" => "u16",
        "UInt32Storage" | "uint32" => "u32",
        "UInt64Storage" | "uint64" => "u64",
        _ if name.starts_with("float8") => return Some(ElementType::opaque(name, 1)),
        _ => return None,
    };
    ElementType::named(ours)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_storage_has_a_size_even_if_its_type_is_unknown() {
        let bytes = |class| StorageRef { class, key: "0", device: "cpu" }.element_bytes();
        assert_eq!(bytes("torch.cuda.HalfStorage"), 2);
        assert_eq!(bytes("torch.ComplexFloatStorage"), 8);
        assert_eq!(bytes("torch.QInt32Storage"), 4);
        assert_eq!(bytes("torch.storage.UntypedStorage"), 1);
    }
}

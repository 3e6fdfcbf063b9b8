//! What onnx.proto defines: its messages, the numbers of the fields that we read, and the element types.

use safetensors::Dtype;

/// The element types that both ONNX Runtime and Triton have, by their numbers in ONNX.
pub const DTYPES: [(i32, Dtype); 13] = [
    (1, Dtype::F32),
    (2, Dtype::U8),
    (3, Dtype::I8),
    (4, Dtype::U16),
    (5, Dtype::I16),
    (6, Dtype::I32),
    (7, Dtype::I64),
    (9, Dtype::BOOL),
    (10, Dtype::F16),
    (11, Dtype::F64),
    (12, Dtype::U32),
    (13, Dtype::U64),
    (16, Dtype::BF16),
];

/// Returns the element type with this number, if an engine can take and give it.
pub fn dtype(number: i32) -> Option<Dtype> {
    let (_, dtype) = DTYPES.iter().find(|(known, _)| *known == number)?;
    Some(*dtype)
}

/// Returns the name that a comparison gives to the element type with this number, such as `f32`. Content digests
/// depend on these names. Strings, and types of less than a byte, have none.
pub fn element_name(number: u64) -> Option<String> {
    // Complex numbers can be compared, though no engine takes them.
    const COMPLEX64: i32 = 14;
    const COMPLEX128: i32 = 15;

    match i32::try_from(number).ok()? {
        COMPLEX64 => Some("c64".to_owned()),
        COMPLEX128 => Some("c128".to_owned()),
        other => Some(dtype(other)?.to_string().to_ascii_lowercase()),
    }
}

/// The messages of onnx.proto. The module of the same name has the numbers of each one's fields.
#[derive(Clone, Copy, PartialEq)]
pub enum OnnxMessage {
    Model,
    Graph,
    Function,
    Node,
    Attribute,
    ValueInfo,
    ValueType,
    TensorType,
    Shape,
    Dimension,
    Opset,
    Entry,
    SparseTensor,
    Tensor,
}

/// The fields of `ModelProto`.
pub mod model {
    pub const IR_VERSION: u64 = 1;
    pub const PRODUCER_NAME: u64 = 2;
    pub const PRODUCER_VERSION: u64 = 3;
    pub const DOMAIN: u64 = 4;
    pub const MODEL_VERSION: u64 = 5;
    pub const DOC_STRING: u64 = 6;
    pub const GRAPH: u64 = 7;
    pub const OPSET_IMPORT: u64 = 8;
    pub const METADATA_PROPS: u64 = 14;
    pub const FUNCTIONS: u64 = 25;
}

/// The fields of `GraphProto`.
pub mod graph {
    pub const NODE: u64 = 1;
    pub const NAME: u64 = 2;
    pub const INITIALIZER: u64 = 5;
    pub const DOC_STRING: u64 = 10;
    pub const INPUT: u64 = 11;
    pub const OUTPUT: u64 = 12;
    pub const VALUE_INFO: u64 = 13;
    pub const SPARSE_INITIALIZER: u64 = 15;
    pub const METADATA_PROPS: u64 = 16;
}

/// The fields of `FunctionProto`.
pub mod function {
    pub const NAME: u64 = 1;
    pub const INPUT: u64 = 4;
    pub const OUTPUT: u64 = 5;
    pub const NODE: u64 = 7;
    pub const DOC_STRING: u64 = 8;
    pub const OPSET_IMPORT: u64 = 9;
    pub const DOMAIN: u64 = 10;
    pub const VALUE_INFO: u64 = 12;
    pub const METADATA_PROPS: u64 = 14;
}

/// The fields of `NodeProto`.
pub mod node {
    pub const INPUT: u64 = 1;
    pub const OUTPUT: u64 = 2;
    pub const NAME: u64 = 3;
    pub const OP_TYPE: u64 = 4;
    pub const ATTRIBUTE: u64 = 5;
    pub const DOC_STRING: u64 = 6;
    pub const DOMAIN: u64 = 7;
    pub const METADATA_PROPS: u64 = 9;
}

/// The fields of `AttributeProto`.
pub mod attribute {
    pub const NAME: u64 = 1;
    pub const FLOAT: u64 = 2;
    pub const INT: u64 = 3;
    pub const STRING: u64 = 4;
    pub const TENSOR: u64 = 5;
    pub const GRAPH: u64 = 6;
    pub const FLOATS: u64 = 7;
    pub const INTS: u64 = 8;
    pub const STRINGS: u64 = 9;
    pub const TENSORS: u64 = 10;
    pub const GRAPHS: u64 = 11;
    pub const DOC_STRING: u64 = 13;
    pub const TYPE: u64 = 20;
    pub const SPARSE_TENSOR: u64 = 22;
}

/// The fields of `ValueInfoProto`.
pub mod value_info {
    pub const NAME: u64 = 1;
    pub const TYPE: u64 = 2;
    pub const DOC_STRING: u64 = 3;
    pub const METADATA_PROPS: u64 = 4;
}

/// The fields of `TypeProto`.
pub mod value_type {
    pub const TENSOR_TYPE: u64 = 1;
}

/// The fields of `TypeProto.Tensor`.
pub mod tensor_type {
    pub const ELEM_TYPE: u64 = 1;
    pub const SHAPE: u64 = 2;
}

/// The fields of `TensorShapeProto`.
pub mod shape {
    pub const DIM: u64 = 1;
}

/// The fields of `TensorShapeProto.Dimension`.
pub mod dimension {
    pub const VALUE: u64 = 1;
    pub const PARAM: u64 = 2;
}

/// The fields of `OperatorSetIdProto`.
pub mod opset {
    pub const DOMAIN: u64 = 1;
    pub const VERSION: u64 = 2;
}

/// The fields of `StringStringEntryProto`.
pub mod entry {
    pub const KEY: u64 = 1;
    pub const VALUE: u64 = 2;
}

/// The fields of `SparseTensorProto`.
pub mod sparse_tensor {
    pub const VALUES: u64 = 1;
    pub const INDICES: u64 = 2;
}

/// The fields of `TensorProto`.
pub mod tensor {
    pub const DIMS: u64 = 1;
    pub const DATA_TYPE: u64 = 2;
    pub const FLOAT_DATA: u64 = 4;
    pub const INT32_DATA: u64 = 5;
    pub const INT64_DATA: u64 = 7;
    pub const NAME: u64 = 8;
    pub const RAW_DATA: u64 = 9;
    pub const DOUBLE_DATA: u64 = 10;
    pub const UINT64_DATA: u64 = 11;
    pub const DOC_STRING: u64 = 12;
    pub const EXTERNAL_DATA: u64 = 13;
    pub const DATA_LOCATION: u64 = 14;
    pub const METADATA_PROPS: u64 = 16;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_names_of_element_types_never_change() {
        let names: Vec<_> = (0..=17).map(|number| element_name(number).unwrap_or("-".to_owned())).collect();
        assert_eq!(names.join(" "), "- f32 u8 i8 u16 i16 i32 i64 - bool f16 f64 u32 u64 c64 c128 bf16 -");
        assert_eq!(element_name((1 << 32) + 1), None);
    }
}

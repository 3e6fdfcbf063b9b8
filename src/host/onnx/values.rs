//! Converts tensors and their types between our form and ONNX Runtime's.

use ort::{
    session::Session,
    value::{DynTensor, DynValue, Outlet, TensorElementType},
};
use safetensors::Dtype;

use super::OnnxRuntimeError;
use crate::{
    base::error::Result,
    formats::{signature::Port, tensors::Tensor},
};

/// The types of element that both sides have.
const ELEMENT_TYPES: [(TensorElementType, Dtype); 13] = [
    (TensorElementType::Float32, Dtype::F32),
    (TensorElementType::Uint8, Dtype::U8),
    (TensorElementType::Int8, Dtype::I8),
    (TensorElementType::Uint16, Dtype::U16),
    (TensorElementType::Int16, Dtype::I16),
    (TensorElementType::Int32, Dtype::I32),
    (TensorElementType::Int64, Dtype::I64),
    (TensorElementType::Bool, Dtype::BOOL),
    (TensorElementType::Float16, Dtype::F16),
    (TensorElementType::Float64, Dtype::F64),
    (TensorElementType::Uint32, Dtype::U32),
    (TensorElementType::Uint64, Dtype::U64),
    (TensorElementType::Bfloat16, Dtype::BF16),
];

/// Returns our type for the elements of the value called `name`. `element` is `None` if the value is no tensor.
fn our_type(name: &str, element: Option<TensorElementType>) -> Result<Dtype> {
    for (theirs, ours) in ELEMENT_TYPES {
        if element == Some(theirs) {
            return Ok(ours);
        }
    }
    Err(OnnxRuntimeError::NotNumbers { name: name.to_owned() }.into())
}

fn runtime_type(dtype: Dtype) -> ort::Result<TensorElementType> {
    for (theirs, ours) in ELEMENT_TYPES {
        if dtype == ours {
            return Ok(theirs);
        }
    }
    Err(ort::Error::new("a probe has a type that ONNX lacks"))
}

/// Describes the inputs or the outputs of a loaded model.
pub fn ports(outlets: &[Outlet]) -> Result<Vec<Port>> {
    outlets.iter().map(port).collect()
}

fn port(outlet: &Outlet) -> Result<Port> {
    let dtype = our_type(outlet.name(), outlet.dtype().tensor_type())?;
    let dims = outlet.dtype().tensor_shape().map(|shape| shape.to_vec()).unwrap_or_default();
    Ok(Port { name: outlet.name().to_owned(), dtype, dims })
}

#[expect(unsafe_code, reason = "ort has safe access only for element types that are known when compiling")]
pub fn to_runtime(tensor: &Tensor, session: &Session) -> ort::Result<DynTensor> {
    let element = runtime_type(tensor.dtype())?;
    let mut value = DynTensor::new(session.allocator(), element, tensor.shape().to_vec())?;
    let bytes = tensor.bytes();
    // The pointer to an empty tensor's data may be null.
    if !bytes.is_empty() {
        // SAFETY: the new tensor is in host memory, and has this one's type and shape, so its length.
        unsafe { value.data_ptr_mut().cast::<u8>().copy_from(bytes.as_ptr(), bytes.len()) };
    }
    Ok(value)
}

#[expect(unsafe_code, reason = "ort has safe access only for element types that are known when compiling")]
pub fn from_runtime(name: &str, value: DynValue) -> Result<Tensor> {
    let dtype = our_type(name, value.dtype().tensor_type())?;
    let value: DynTensor =
        value.downcast().map_err(|error| OnnxRuntimeError::UnreadableOutput { cause: error.to_string() })?;
    let shape: Vec<_> = value.shape().iter().map(|&length| length as usize).collect();
    let length_bytes = shape.iter().product::<usize>() * dtype.bitsize() / 8;
    // The pointer to an empty tensor's data may be null.
    if length_bytes == 0 {
        return Tensor::from_bytes(dtype, &shape, Vec::new());
    }
    // SAFETY: `run` gives its outputs in host memory, densely, and `value` outlives the slice.
    let bytes = unsafe { std::slice::from_raw_parts(value.data_ptr().cast::<u8>(), length_bytes) };
    Tensor::from_bytes(dtype, &shape, bytes.to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_tensors_of_numbers_have_a_type() {
        assert_eq!(our_type("x", runtime_type(Dtype::BF16).ok()).unwrap(), Dtype::BF16);
        for element in [Some(TensorElementType::String), None] {
            assert_eq!(our_type("x", element).unwrap_err().to_string(), "x is not a tensor of numbers");
        }
    }
}

//! Tensors that are held in memory, and the safetensors files that stages keep them in.

mod error;
mod file;

use half::{bf16, f16};
use safetensors::Dtype;

pub use self::{error::TensorFileError, file::TensorFile};
use crate::base::error::Result;

/// A safetensors file starts with the length of its header, in this many bytes.
pub(super) const LENGTH_BYTES: u64 = 8;
/// The longest header that the safetensors format allows.
pub(super) const LONGEST_HEADER_BYTES: u64 = 100_000_000;

#[derive(Clone)]
pub struct Tensor {
    dtype: Dtype,
    shape: Vec<usize>,
    /// The elements, in row-major order and little-endian.
    bytes: Vec<u8>,
}

impl Tensor {
    pub fn floats(shape: &[usize], values: impl IntoIterator<Item = f64>) -> Self {
        let bytes = values.into_iter().flat_map(f64::to_le_bytes).collect();
        Self { dtype: Dtype::F64, shape: shape.to_vec(), bytes }
    }

    pub fn integers(shape: &[usize], values: impl IntoIterator<Item = i64>) -> Self {
        let bytes = values.into_iter().flat_map(i64::to_le_bytes).collect();
        Self { dtype: Dtype::I64, shape: shape.to_vec(), bytes }
    }

    pub fn from_bytes(dtype: Dtype, shape: &[usize], bytes: Vec<u8>) -> Result<Self> {
        let bits = shape.iter().try_fold(dtype.bitsize(), |bits, &length| bits.checked_mul(length));
        if bits != Some(bytes.len() * 8) {
            return Err(
                TensorFileError::WrongSize { bytes: bytes.len(), dtype, shape: shape.to_vec() }.into()
            );
        }
        Ok(Self { dtype, shape: shape.to_vec(), bytes })
    }

    /// Rounds each value to `dtype`, which is one of the types that a model may take.
    pub fn cast(dtype: Dtype, shape: &[usize], values: impl IntoIterator<Item = f64>) -> Self {
        let mut bytes = Vec::new();
        for value in values {
            match dtype {
                Dtype::F64 => bytes.extend(value.to_le_bytes()),
                Dtype::F32 => bytes.extend((value as f32).to_le_bytes()),
                Dtype::F16 => bytes.extend(f16::from_f32(value as f32).to_le_bytes()),
                Dtype::BF16 => bytes.extend(bf16::from_f32(value as f32).to_le_bytes()),
                Dtype::BOOL => bytes.push((value != 0.0).into()),
                // The rest are integers, which are the low bytes of an `i64`.
                _ => bytes.extend(&(value as i64).to_le_bytes()[..dtype.bitsize() / 8]),
            }
        }
        Self { dtype, shape: shape.to_vec(), bytes }
    }

    /// Keeps the start of each axis, up to `shape`. No axis of `shape` may be longer than the tensor's own.
    pub fn corner(&self, shape: &[usize]) -> Self {
        let mut bytes = Vec::new();
        for (position, element) in self.elements().enumerate() {
            if self.lies_within(position, shape) {
                bytes.extend_from_slice(element);
            }
        }
        Self { dtype: self.dtype, shape: shape.to_vec(), bytes }
    }

    /// Whether the element at a row-major `position` has an index that `shape` also has.
    fn lies_within(&self, mut position: usize, shape: &[usize]) -> bool {
        for (&length, &kept) in self.shape.iter().zip(shape).rev() {
            if position % length >= kept {
                return false;
            }
            position /= length;
        }
        true
    }

    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    fn elements(&self) -> impl Iterator<Item = &[u8]> {
        self.bytes.chunks(self.dtype.bitsize().div_ceil(8))
    }

    /// Returns each element as the nearest `f64`, and as its exact bytes.
    pub fn values(&self) -> impl Iterator<Item = (f64, &[u8])> {
        self.elements().map(|element| (nearest_f64(self.dtype, element), element))
    }

    pub fn to_integers(&self) -> Result<Vec<i64>> {
        match self.dtype {
            Dtype::I64 => {
                let (elements, _) = self.bytes.as_chunks();
                Ok(elements.iter().map(|&element| i64::from_le_bytes(element)).collect())
            }
            Dtype::I32 => {
                let (elements, _) = self.bytes.as_chunks();
                Ok(elements.iter().map(|&element| i32::from_le_bytes(element).into()).collect())
            }
            Dtype::U8 | Dtype::BOOL => Ok(self.bytes.iter().map(|&byte| byte.into()).collect()),
            dtype => Err(TensorFileError::NotIntegers { dtype }.into()),
        }
    }
}

#[inline]
fn nearest_f64(dtype: Dtype, element: &[u8]) -> f64 {
    let bits = element.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
    match dtype {
        Dtype::F64 => f64::from_bits(bits),
        Dtype::F32 => f32::from_bits(bits as u32).into(),
        Dtype::F16 => f16::from_bits(bits as u16).into(),
        Dtype::BF16 => bf16::from_bits(bits as u16).into(),
        Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64 => {
            // Shifting up and back down extends the sign.
            let unused = 64 - 8 * element.len();
            ((bits << unused).cast_signed() >> unused) as f64
        }
        _ => bits as f64,
    }
}

pub fn is_float(dtype: Dtype) -> bool {
    matches!(dtype, Dtype::F64 | Dtype::F32 | Dtype::F16 | Dtype::BF16)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_corner_keeps_the_start_of_each_axis() {
        let tensor = Tensor::integers(&[2, 2, 3], 0..12);
        assert_eq!(tensor.corner(&[2, 1, 2]).to_integers().unwrap(), [0, 1, 6, 7]);
    }

    #[test]
    fn values_that_a_type_holds_survive_a_cast() {
        for dtype in [Dtype::I8, Dtype::I32, Dtype::F16, Dtype::BF16, Dtype::F32] {
            let tensor = Tensor::cast(dtype, &[2], [-3.0, 100.0]);
            let values: Vec<f64> = tensor.values().map(|(value, _)| value).collect();
            assert_eq!(values, [-3.0, 100.0], "{dtype}");
        }
    }

    #[test]
    fn bytes_must_fill_the_shape_and_floats_are_not_integers() {
        assert!(Tensor::from_bytes(Dtype::F32, &[2], vec![0; 7]).is_err());
        assert!(Tensor::floats(&[1], [1.0]).to_integers().is_err());
    }
}

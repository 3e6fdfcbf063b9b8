//! A tensor where it lies in a file. It is hashed and compared a block at a time, and never loaded whole.

mod blocks;

use ledger_schema::body::Tolerance;
use rayon::prelude::*;

use self::blocks::BlockReader;
use super::{element::ElementType, lazy_blob::LazyBlob, numbers::Tally};
use crate::formats::{
    blob::{Blob, CHUNK_BYTES},
    fault::{Malformed, ReadResult, ensure},
};

/// A block of a strided tensor is gathered from all over its storage, so fewer and larger ones are quicker.
const STRIDED_BLOCK_BYTES: usize = 16 << 20;
pub const MOST_AXES: usize = 64;

#[derive(Clone)]
pub struct TensorView {
    element_type: ElementType,
    shape: Vec<u64>,
    /// For each axis, how many elements of the storage one step passes.
    strides: Vec<u64>,
    storage: LazyBlob,
    offset_bytes: u64,
    pub big_endian: bool,
}

/// How two tensors of one type and shape differ.
#[derive(Default)]
pub struct TensorMismatch {
    pub tally: Tally,
    pub first: Option<ChangedElement>,
}

/// An element as each of two tensors has it.
pub struct ChangedElement {
    /// Its position in row-major order.
    pub position: u64,
    pub left: String,
    pub right: String,
}

impl TensorView {
    /// Describes a tensor, all of which must lie in `storage`. With no strides, it is dense and row-major.
    pub fn new(
        element_type: ElementType,
        mut shape: Vec<u64>,
        mut strides: Option<Vec<u64>>,
        storage: LazyBlob,
        offset_bytes: u64,
    ) -> ReadResult<Self> {
        let fits_in_a_block = (1..=CHUNK_BYTES).contains(&element_type.size);
        ensure(shape.len() <= MOST_AXES && fits_in_a_block, Malformed::UnusableTensor)?;
        // The two parts of a complex number become a last axis.
        if element_type.is_complex() {
            shape.push(2);
            if let Some(strides) = &mut strides {
                for stride in strides.iter_mut() {
                    *stride = stride.saturating_mul(2);
                }
                strides.push(1);
            }
        }
        // An empty axis counts as 1 here, so that the product of any of the other axes is safe too.
        let mut bytes = element_type.size as u64;
        for &length in &shape {
            bytes = bytes.checked_mul(length.max(1)).ok_or(Malformed::ShapeOverflow)?;
        }
        let strides = strides.unwrap_or_else(|| row_major(&shape));
        ensure(strides.len() == shape.len(), Malformed::StridesMisfit)?;

        let tensor = Self { element_type, shape, strides, storage, offset_bytes, big_endian: false };
        let end = tensor.end_bytes().ok_or(Malformed::StridesOverflow)?;
        ensure(end <= tensor.storage.len()?, Malformed::TensorPastData)?;
        Ok(tensor)
    }

    /// Describes a dense, row-major tensor that must be all of `data`.
    pub fn filling(element_type: ElementType, shape: Vec<u64>, data: Blob) -> ReadResult<Self> {
        let length = data.len();
        let tensor = Self::new(element_type, shape, None, LazyBlob::Slice(data), 0)?;
        ensure(tensor.end_bytes() == Some(length), Malformed::ShapeMisfit)?;
        Ok(tensor)
    }

    /// Returns where its last element ends in the storage, or `None` if that overflows.
    pub fn end_bytes(&self) -> Option<u64> {
        if self.elements() == 0 {
            return Some(self.offset_bytes);
        }
        let mut span = 1_u64;
        for (&length, &stride) in self.shape.iter().zip(&self.strides) {
            span = span.checked_add((length - 1).checked_mul(stride)?)?;
        }
        span.checked_mul(self.element_type.size as u64)?.checked_add(self.offset_bytes)
    }

    /// Returns the type and shape, as content digests and reports spell them.
    pub fn signature(&self) -> String {
        let lengths: Vec<_> = self.shape.iter().map(u64::to_string).collect();
        format!("{}[{}]", self.element_type.name, lengths.join(", "))
    }

    /// Whether both tensors have one type and shape.
    pub fn is_like(&self, other: &Self) -> bool {
        self.element_type == other.element_type && self.shape == other.shape
    }

    /// Returns the index, along each axis, of the element at a row-major position.
    pub fn index_of(&self, position: u64) -> Vec<u64> {
        let axes = row_major(&self.shape).into_iter().zip(&self.shape);
        axes.map(|(stride, length)| position / stride % length).collect()
    }

    fn elements(&self) -> u64 {
        self.shape.iter().product()
    }

    /// Whether the elements lie in row-major order with no gaps.
    fn is_dense(&self) -> bool {
        let dense = row_major(&self.shape);
        (0..self.shape.len()).all(|axis| self.shape[axis] <= 1 || self.strides[axis] == dense[axis])
    }

    /// Opens the storage, and charges the file for reading this tensor from it.
    fn open(&self) -> ReadResult<Blob> {
        let blob = match &self.storage {
            // Thousands of tensors may be views of one storage, so none is charged for all of it.
            LazyBlob::Slice(blob) => blob.clone(),
            other => other.open()?,
        };
        blob.charge(self.elements() * self.element_type.size as u64)?;
        Ok(blob)
    }

    /// Calls `each` with all elements in row-major order, little-endian, and with one pattern of bits for NaN.
    pub fn read(&self, mut each: impl FnMut(&[u8])) -> ReadResult<()> {
        let block_bytes = if self.is_dense() { CHUNK_BYTES } else { STRIDED_BLOCK_BYTES };
        let reader = BlockReader::open(self, block_bytes)?;
        let mut block = Vec::new();
        for number in 0..reader.blocks {
            reader.read(number, &mut block)?;
            self.element_type.unify_nans(&mut block);
            each(&block);
        }
        Ok(())
    }

    /// Compares each element with that of `other`, which must be [like](Self::is_like) this tensor.
    pub fn compare(&self, other: &Self, tolerance: Option<Tolerance>) -> ReadResult<TensorMismatch> {
        let are_dense = self.is_dense() && other.is_dense();
        let block_bytes = if are_dense { CHUNK_BYTES } else { STRIDED_BLOCK_BYTES };
        // Large blocks all go to one thread, so that memory does not grow with the cores.
        let least_blocks_per_thread = if are_dense { 16 } else { usize::MAX };
        let left = BlockReader::open(self, block_bytes)?;
        let right = BlockReader::open(other, block_bytes)?;

        let compare_block = |[a, b]: &mut [Vec<u8>; 2], number: usize| -> ReadResult<TensorMismatch> {
            let start = left.read(number, a)?;
            right.read(number, b)?;
            Ok(self.compare_blocks(start, a, b, tolerance))
        };
        let mut found = (0..left.blocks)
            .into_par_iter()
            .with_min_len(least_blocks_per_thread)
            .map_init(Default::default, compare_block)
            .try_reduce(TensorMismatch::default, |earlier, later| Ok(earlier.followed_by(later)))?;
        found.tally.distance.total = self.elements();
        Ok(found)
    }

    /// Compares two blocks whose first elements have the row-major position `start`.
    fn compare_blocks(&self, start: u64, a: &[u8], b: &[u8], tolerance: Option<Tolerance>) -> TensorMismatch {
        let mut found = TensorMismatch::default();
        if let Some(first) = self.element_type.compare(a, b, tolerance, &mut found.tally) {
            let size = self.element_type.size;
            found.first = Some(ChangedElement {
                position: start + first as u64,
                left: self.element_type.show(&a[first * size..][..size]),
                right: self.element_type.show(&b[first * size..][..size]),
            });
        }
        found
    }
}

impl TensorMismatch {
    fn followed_by(mut self, later: Self) -> Self {
        self.tally.add(&later.tally);
        Self { tally: self.tally, first: self.first.or(later.first) }
    }
}

/// Returns the strides of a dense tensor whose last axis varies fastest, as in C.
fn row_major(shape: &[u64]) -> Vec<u64> {
    let mut strides = vec![1_u64; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis].saturating_mul(shape[axis]);
    }
    strides
}

/// Returns the strides of a dense tensor whose first axis varies fastest, as in Fortran.
pub fn column_major(shape: &[u64]) -> Vec<u64> {
    let mut strides = vec![1_u64; shape.len()];
    for axis in 1..shape.len() {
        strides[axis] = strides[axis - 1].saturating_mul(shape[axis - 1]);
    }
    strides
}

#[cfg(test)]
mod tests {
    use super::*;

    fn view(bytes: &[u8], shape: &[u64], strides: Vec<u64>) -> ReadResult<TensorView> {
        let storage = LazyBlob::Slice(Blob::of(bytes));
        TensorView::new(ElementType::named("u8").unwrap(), shape.to_vec(), Some(strides), storage, 0)
    }

    #[test]
    fn tensors_are_compared_by_index_whatever_their_strides() {
        let a = view(&[0, 1, 2, 3, 4, 5], &[2, 3], row_major(&[2, 3])).unwrap();
        let b = view(&[0, 3, 1, 9, 2, 5], &[2, 3], column_major(&[2, 3])).unwrap();
        let found = a.compare(&b, None).unwrap();
        assert_eq!(found.tally.distance.differing, 1);
        assert_eq!(a.index_of(found.first.unwrap().position), [1, 1]);
    }

    #[test]
    fn a_view_that_leaves_its_storage_or_overflows_is_refused() {
        let refusal = |shape: &[u64], strides: &[u64]| {
            view(&[0; 4], shape, strides.to_vec()).err().unwrap().to_string()
        };
        assert_eq!(refusal(&[3], &[2]), "a tensor reaches past its data");
        assert_eq!(refusal(&[3], &[u64::MAX]), "a tensor's strides overflow");
        assert_eq!(refusal(&[0, u64::MAX, 2], &[0, 0, 0]), "a tensor's shape overflows");
        assert_eq!(refusal(&[3], &[]), "a tensor's strides do not fit its shape");
    }
}

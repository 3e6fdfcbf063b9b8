//! Reads a tensor a block at a time in row-major order, whatever its strides.
//!
//! A block is a run of that order: some whole inner axes, and part of one more. Tensors of one type and shape are
//! cut into the same blocks.

use std::cmp::Reverse;

use super::{TensorView, row_major};
use crate::formats::{
    blob::{Blob, CHUNK_BYTES},
    fault::ReadResult,
};

const PAGE_BYTES: u64 = 4096;

pub struct BlockReader<'a> {
    tensor: &'a TensorView,
    storage: Blob,
    /// The shape of a full block. The last block along an axis may be shorter.
    block_shape: Vec<u64>,
    /// The strides that the tensor would have if it were dense, which are also those inside a block.
    dense_strides: Vec<u64>,
    /// How many blocks there are.
    pub blocks: usize,
}

/// An axis of a block. Its strides count elements.
#[derive(Clone, Copy)]
struct BlockAxis {
    length: u64,
    storage_stride: u64,
    block_stride: u64,
}

impl<'a> BlockReader<'a> {
    /// Cuts a tensor into blocks of at most `block_bytes`.
    pub fn open(tensor: &'a TensorView, block_bytes: usize) -> ReadResult<Self> {
        let mut block_shape = vec![0; tensor.shape.len()];
        let mut blocks = 1;
        // From the innermost axis outwards, each takes as much as there is room for.
        let mut room = (block_bytes / tensor.element_type.size) as u64;
        for (axis, &length) in tensor.shape.iter().enumerate().rev() {
            let taken = room.min(length).max(1);
            block_shape[axis] = taken;
            blocks *= length.div_ceil(taken) as usize;
            room /= taken;
        }
        Ok(Self {
            tensor,
            storage: tensor.open()?,
            block_shape,
            dense_strides: row_major(&tensor.shape),
            blocks,
        })
    }

    /// Puts the elements of a block into `into`, little-endian. Returns the row-major position of the first.
    pub fn read(&self, number: usize, into: &mut Vec<u8>) -> ReadResult<u64> {
        let mut position = 0;
        let mut storage_start = 0;
        let mut axes = Vec::new();
        // The block's number has one digit for each axis, and the innermost axis has the lowest.
        let mut digits = number as u64;
        for (axis, &length) in self.tensor.shape.iter().enumerate().rev() {
            let full_length = self.block_shape[axis];
            let blocks_along_axis = length.div_ceil(full_length);
            let first_index = digits % blocks_along_axis * full_length;
            digits /= blocks_along_axis;

            let storage_stride = self.tensor.strides[axis];
            let block_stride = self.dense_strides[axis];
            position += first_index * block_stride;
            storage_start += first_index * storage_stride;
            axes.push(BlockAxis {
                length: full_length.min(length - first_index),
                storage_stride,
                block_stride,
            });
        }

        let size = self.tensor.element_type.size;
        into.resize(elements_in(&axes) as usize * size, 0);
        axes.retain(|axis| axis.length > 1);
        if axes.iter().all(|axis| axis.storage_stride == axis.block_stride) {
            self.read_storage(storage_start, into)?;
        } else {
            axes.sort_by_key(|axis| Reverse(axis.storage_stride));
            self.gather(&axes, storage_start, into)?;
        }
        if self.tensor.big_endian {
            for element in into.chunks_mut(size) {
                element.reverse();
            }
        }
        Ok(position)
    }

    /// Fills `into` from the storage, starting `start` elements after the tensor's first.
    fn read_storage(&self, start: u64, into: &mut [u8]) -> ReadResult<()> {
        let offset = self.tensor.offset_bytes + start * self.tensor.element_type.size as u64;
        Ok(self.storage.read_at(offset, into)?)
    }

    /// Reads elements that lie apart in the storage. `axes` has the widest stride first.
    fn gather(&self, axes: &[BlockAxis], storage_start: u64, into: &mut [u8]) -> ReadResult<()> {
        let size = self.tensor.element_type.size as u64;
        let last_element: u64 = axes.iter().map(|axis| (axis.length - 1) * axis.storage_stride).sum();
        let span_bytes = size * (last_element + 1);
        // One read may cover four times what is wanted, or a page, which costs the same as less would.
        let most_bytes = (4 * size * elements_in(axes)).clamp(PAGE_BYTES, CHUNK_BYTES as u64);
        if span_bytes <= most_bytes || axes.is_empty() {
            let mut window = vec![0; span_bytes as usize];
            self.read_storage(storage_start, &mut window)?;
            copy_elements(&window, axes, size as usize, into);
            return Ok(());
        }

        // One read would waste too much, so the widest axis is halved.
        let widest = axes[0];
        let half = widest.length / 2;
        for indices in [0..half, half..widest.length] {
            let mut part = axes.to_vec();
            part[0].length = indices.end - indices.start;
            if part[0].length == 1 {
                part.remove(0);
            }
            let part_into = &mut into[(indices.start * widest.block_stride * size) as usize..];
            self.gather(&part, storage_start + indices.start * widest.storage_stride, part_into)?;
        }
        Ok(())
    }
}

fn elements_in(axes: &[BlockAxis]) -> u64 {
    axes.iter().map(|axis| axis.length).product()
}

/// Copies elements of `size` bytes from their places in a window of the storage to their places in a block.
fn copy_elements(window: &[u8], axes: &[BlockAxis], size: usize, into: &mut [u8]) {
    let Some((axis, inner)) = axes.split_first() else {
        into[..size].copy_from_slice(&window[..size]);
        return;
    };
    for index in 0..axis.length {
        let from = (index * axis.storage_stride) as usize * size;
        let to = (index * axis.block_stride) as usize * size;
        copy_elements(&window[from..], inner, size, &mut into[to..]);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::formats::diff::{element::ElementType, lazy_blob::LazyBlob};

    proptest! {
        #[test]
        fn blocks_of_any_view_give_its_elements_in_order(
            axes in prop::collection::vec((0..6_u64, 0..3000_u64), 0..4),
            block_bytes in 4..200_usize,
        ) {
            // Each element of the storage holds its own position, and the view starts at the one that holds 7.
            let bytes: Vec<u8> = (0..50_000_u32).flat_map(u32::to_le_bytes).collect();
            let storage = LazyBlob::Slice(Blob::of(bytes));
            let (shape, strides): (Vec<_>, Vec<_>) = axes.iter().copied().unzip();
            let u32s = ElementType::named("u32").unwrap();
            let tensor = TensorView::new(u32s, shape, Some(strides), storage, 28).unwrap();
            let mut expected = vec![7];
            for &(length, stride) in &axes {
                let along_axis = |start: u64| (0..length).map(move |index| start + index * stride);
                expected = expected.into_iter().flat_map(along_axis).collect();
            }

            let reader = BlockReader::open(&tensor, block_bytes).unwrap();
            let mut read = Vec::new();
            for number in 0..reader.blocks {
                let mut block = Vec::new();
                prop_assert_eq!(reader.read(number, &mut block).unwrap(), read.len() as u64);
                read.extend(block.as_chunks().0.iter().map(|&bytes| u64::from(u32::from_le_bytes(bytes))));
            }
            prop_assert_eq!(read, expected);
        }
    }
}

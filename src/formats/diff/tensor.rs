//! A tensor where it lies in a file, read a block at a time in row-major order, whatever its strides.

use std::{cmp::Reverse, fmt};

use ledger_schema::body::Tolerance;
use rayon::prelude::*;

use super::{
    blob::{Blob, CHUNK_BYTES, LazyBlob},
    dtype::Dtype,
    fault::{Fault, OrMalformed as _, Reading, ensure},
    numbers::Tally,
};

/// A block of a strided tensor is gathered from all over its storage, so fewer and larger ones are quicker.
const GATHERED_BYTES: usize = 16 << 20;
const MOST_AXES: usize = 64;
const PAGE_BYTES: u64 = 4096;

#[derive(Clone)]
pub struct Tensor {
    dtype: Dtype,
    shape: Vec<u64>,
    /// In elements.
    strides: Vec<u64>,
    storage: LazyBlob,
    offset_bytes: u64,
    pub big_endian: bool,
}

/// What two tensors of one type and shape differ in.
#[derive(Default)]
pub struct Mismatch {
    pub tally: Tally,
    /// The first such element's position in row-major order, and both values.
    first: Option<(u64, [String; 2])>,
}

/// An axis of a block, with its strides in the storage and in the block.
#[derive(Clone, Copy)]
struct Axis {
    length: u64,
    from: u64,
    to: u64,
}

impl Tensor {
    /// With no strides, it is dense and row-major. All of it must lie in the storage.
    pub fn new(
        dtype: Dtype,
        mut shape: Vec<u64>,
        mut strides: Option<Vec<u64>>,
        storage: LazyBlob,
        offset_bytes: u64,
    ) -> Reading<Self> {
        ensure(
            shape.len() <= MOST_AXES && (1..=CHUNK_BYTES).contains(&dtype.size),
            "a tensor has too many axes, or no usable type",
        )?;
        if dtype.is_complex() {
            shape.push(2);
            strides = strides.map(|strides| {
                strides.into_iter().map(|stride| stride.saturating_mul(2)).chain([1]).collect()
            });
        }
        let bytes =
            shape.iter().try_fold(dtype.size as u64, |bytes, &length| bytes.checked_mul(length.max(1)));
        bytes.or_malformed("a tensor's shape overflows")?;
        let strides = strides.unwrap_or_else(|| row_major(&shape));
        ensure(strides.len() == shape.len(), "a tensor's strides do not fit its shape")?;
        let tensor = Self { dtype, shape, strides, storage, offset_bytes, big_endian: false };
        let end = tensor.end_bytes().or_malformed("a tensor's strides overflow")?;
        ensure(end <= tensor.storage.len()?, "a tensor reaches past its data").map(|()| tensor)
    }

    pub fn start_bytes(&self) -> u64 {
        self.offset_bytes
    }

    /// Where its last element ends in the storage.
    pub fn end_bytes(&self) -> Option<u64> {
        let mut axes = self.shape.iter().zip(&self.strides);
        let span = match self.elements() {
            0 => 0,
            _ => axes.try_fold(1_u64, |span, (length, stride)| {
                span.checked_add((length - 1).checked_mul(*stride)?)
            })?,
        };
        span.checked_mul(self.dtype.size as u64)?.checked_add(self.offset_bytes)
    }

    /// The type and shape, as the content digest spells them.
    pub fn signature(&self) -> String {
        let lengths: Vec<_> = self.shape.iter().map(u64::to_string).collect();
        format!("{}[{}]", self.dtype.name, lengths.join(", "))
    }

    pub fn elements(&self) -> u64 {
        self.shape.iter().product()
    }

    pub fn is_like(&self, other: &Self) -> bool {
        self.dtype == other.dtype && self.shape == other.shape
    }

    fn is_dense(&self) -> bool {
        let mut axes = self.shape.iter().zip(self.strides.iter().zip(row_major(&self.shape)));
        axes.all(|(&length, (&stride, dense))| length <= 1 || stride == dense)
    }

    fn open(&self) -> Reading<Blob> {
        let blob = match &self.storage {
            // Thousands of tensors may be views of one storage.
            LazyBlob::Slice(blob) => blob.clone(),
            other => other.open()?,
        };
        blob.charge(self.elements() * self.dtype.size as u64).map(|()| blob)
    }

    /// Shows `each` all elements in order, little-endian, and with one pattern for NaN.
    pub fn read(&self, mut each: impl FnMut(&[u8])) -> Reading<()> {
        let (blob, mut buffer) = (self.open()?, Vec::new());
        let blocks = Blocks::of(self, if self.is_dense() { CHUNK_BYTES } else { GATHERED_BYTES });
        (0..blocks.count).try_for_each(|number| {
            self.read_block(&blob, &blocks, number, &mut buffer)?;
            self.dtype.unify_nans(&mut buffer);
            each(&buffer);
            Ok(())
        })
    }

    /// `other` must be [like](Self::is_like) it.
    pub fn compare(&self, other: &Self, tolerance: Option<Tolerance>) -> Reading<Mismatch> {
        let (blobs, dense) = ([self.open()?, other.open()?], self.is_dense() && other.is_dense());
        let blocks = Blocks::of(self, if dense { CHUNK_BYTES } else { GATHERED_BYTES });
        let compare = |[a, b]: &mut [Vec<u8>; 2], number: usize| {
            let start = self.read_block(&blobs[0], &blocks, number, a)?;
            other.read_block(&blobs[1], &blocks, number, b)?;
            let mut found = Mismatch::default();
            let show = |at: usize| {
                [&a, &b].map(|block| self.dtype.show(&block[at * self.dtype.size..][..self.dtype.size]))
            };
            found.first =
                self.dtype.compare(a, b, tolerance, &mut found.tally).map(|at| (start + at as u64, show(at)));
            Ok::<_, Fault>(found)
        };
        let merge = |mut earlier: Mismatch, later: Mismatch| {
            earlier.tally.add(&later.tally);
            Ok(Mismatch { first: earlier.first.or(later.first), ..earlier })
        };
        // Large blocks go one at a time, so that memory does not grow with the cores.
        let numbers = (0..blocks.count).into_par_iter().with_min_len(if dense { 16 } else { usize::MAX });
        let mut found = numbers.map_init(Default::default, compare).try_reduce(Mismatch::default, merge)?;
        found.tally.distance.total = self.elements();
        Ok(found)
    }

    /// The index and the values of the first element that differs.
    pub fn first(&self, mismatch: &Mismatch) -> Option<(Vec<u64>, [String; 2])> {
        let (position, values) = mismatch.first.clone()?;
        let index = row_major(&self.shape)
            .into_iter()
            .zip(&self.shape)
            .map(|(stride, length)| position / stride % length);
        Some((index.collect(), values))
    }

    /// Returns the position of the block's first element.
    fn read_block(&self, blob: &Blob, blocks: &Blocks, number: usize, into: &mut Vec<u8>) -> Reading<u64> {
        let dense = row_major(&self.shape);
        let (mut start, mut from, mut axes) = (0, 0, Vec::new());
        let mut outer = number as u64;
        for (axis, (&length, &stride)) in self.shape.iter().zip(&self.strides).enumerate().rev() {
            let step = blocks.shape[axis];
            let index = outer % length.div_ceil(step) * step;
            outer /= length.div_ceil(step);
            (start, from) = (start + index * dense[axis], from + index * stride);
            axes.push(Axis { length: step.min(length - index), from: stride, to: dense[axis] });
        }
        into.resize(axes.iter().map(|axis| axis.length as usize).product::<usize>() * self.dtype.size, 0);
        axes.retain(|axis| axis.length > 1);
        if axes.iter().all(|axis| axis.from == axis.to) {
            blob.read_at(self.offset_bytes + from * self.dtype.size as u64, into)?;
        } else {
            axes.sort_by_key(|axis| Reverse(axis.from));
            self.gather(blob, &axes, from, into)?;
        }
        if self.big_endian {
            into.chunks_mut(self.dtype.size).for_each(<[u8]>::reverse);
        }
        Ok(start)
    }

    /// Halves the widest axis until one read covers the rest without much waste.
    fn gather(&self, blob: &Blob, axes: &[Axis], from: u64, into: &mut [u8]) -> Reading<()> {
        let size = self.dtype.size as u64;
        let span = size * (1 + axes.iter().map(|axis| (axis.length - 1) * axis.from).sum::<u64>());
        let wanted = size * axes.iter().map(|axis| axis.length).product::<u64>();
        match axes {
            [widest, inner @ ..] if span > (4 * wanted).clamp(PAGE_BYTES, CHUNK_BYTES as u64) => {
                let half = widest.length / 2;
                [(0, half), (half, widest.length - half)].into_iter().try_for_each(|(skipped, length)| {
                    let part = (length > 1).then_some(Axis { length, ..*widest });
                    let axes: Vec<_> = part.into_iter().chain(inner.iter().copied()).collect();
                    self.gather(
                        blob,
                        &axes,
                        from + skipped * widest.from,
                        &mut into[(skipped * widest.to * size) as usize..],
                    )
                })
            }
            _ => {
                let mut window = vec![0; span as usize];
                blob.read_at(self.offset_bytes + from * size, &mut window)?;
                scatter(&window, axes, size as usize, into);
                Ok(())
            }
        }
    }
}

impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.signature())
    }
}

fn scatter(window: &[u8], axes: &[Axis], size: usize, into: &mut [u8]) {
    let Some((axis, inner)) = axes.split_first() else {
        return into[..size].copy_from_slice(&window[..size]);
    };
    for index in 0..axis.length {
        let (from, to) = ((index * axis.from) as usize * size, (index * axis.to) as usize * size);
        scatter(&window[from..], inner, size, &mut into[to..]);
    }
}

pub fn row_major(shape: &[u64]) -> Vec<u64> {
    (1..=shape.len())
        .map(|axis| shape[axis..].iter().fold(1, |stride: u64, &length| stride.saturating_mul(length)))
        .collect()
}

/// Cuts a tensor into runs of its row-major order: whole inner axes, and part of one more.
struct Blocks {
    shape: Vec<u64>,
    count: usize,
}

impl Blocks {
    fn of(tensor: &Tensor, most_bytes: usize) -> Self {
        let (mut room, mut count) = ((most_bytes / tensor.dtype.size) as u64, 1);
        let mut shape = tensor.shape.clone();
        for length in shape.iter_mut().rev() {
            let step = room.min(*length).max(1);
            count *= length.div_ceil(step) as usize;
            (room, *length) = (room / step, step);
        }
        Self { shape, count }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn blocks_of_any_view_give_its_elements_in_order(
            axes in prop::collection::vec((0..6_u64, 0..3000_u64), 0..4),
            block_bytes in 4..200_usize,
        ) {
            let storage = LazyBlob::Slice(Blob::of((0..50_000_u32).flat_map(u32::to_le_bytes).collect::<Vec<_>>()));
            let (shape, strides): (Vec<_>, Vec<_>) = axes.iter().copied().unzip();
            let tensor = Tensor::new(Dtype::named("u32").unwrap(), shape, Some(strides), storage, 28).unwrap();
            let expected = axes.iter().fold(vec![7], |starts, &(length, stride)| {
                starts.iter().flat_map(|start| (0..length).map(move |index| start + index * stride)).collect()
            });

            let (blob, blocks, mut read) = (tensor.open().unwrap(), Blocks::of(&tensor, block_bytes), Vec::new());
            for number in 0..blocks.count {
                let mut block = Vec::new();
                prop_assert_eq!(tensor.read_block(&blob, &blocks, number, &mut block).unwrap(), read.len() as u64);
                read.extend(block.as_chunks().0.iter().map(|&bytes| u64::from(u32::from_le_bytes(bytes))));
            }
            prop_assert_eq!(read, expected);
        }
    }
}

//! Memory to read large files into.

use std::ops::{Deref, DerefMut, Range};

const ALIGNMENT: usize = 64;

/// Bytes that start on a cache line.
///
/// A large `Vec` starts 16 bytes into a page. On AMD's Zen 3, the kernel copies a file's pages to such a place at
/// a quarter of its speed.
pub struct Buffer {
    bytes: Vec<u8>,
    /// The aligned part of `bytes`, which is all that is handed out.
    aligned: Range<usize>,
}

impl Buffer {
    pub fn new(length: usize) -> Self {
        let bytes = vec![0; length + ALIGNMENT];
        let address = bytes.as_ptr().addr();
        let start = address.next_multiple_of(ALIGNMENT) - address;
        Self { bytes, aligned: start..start + length }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[self.aligned.clone()]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[self.aligned.clone()]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_aligned_and_as_long_as_asked() {
        for length in [1, 1000, 1 << 20] {
            let buffer = Buffer::new(length);
            assert_eq!(buffer.as_ptr().addr() % ALIGNMENT, 0);
            assert_eq!(buffer.len(), length);
        }
    }
}

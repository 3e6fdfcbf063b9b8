//! Memory to read large files into.

use std::ops::{Deref, DerefMut, Range};

const ALIGNMENT: usize = 64;

/// A large `Vec` starts 16 bytes into a page. On AMD's Zen 3, the kernel copies a file's pages to such a place at a quarter
/// of its speed.
pub struct Buffer {
    bytes: Vec<u8>,
    used: Range<usize>,
}

impl Buffer {
    pub fn new(length: usize) -> Self {
        let bytes = vec![0; length + ALIGNMENT];
        let start = bytes.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        Self { bytes, used: start..start + length }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[self.used.clone()]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[self.used.clone()]
    }
}

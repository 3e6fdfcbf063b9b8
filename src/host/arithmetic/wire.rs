//! What stagelog and its torch worker say to each other. Both programs include this file.
//!
//! The worker is started as `stagelog-torch PROTOCOL DEVICE`. It writes one line, the path of its libtorch,
//! once it has computed on that device. Then each question gets one answer. All are lists of integers:
//!
//! - A question is the bits of some doubles, and then for each the number of its window, rising from 0.
//! - An answer is `[lowest]`, and then equally many digits for each window, the lowest first. The window's sum
//!   is that of `digit[i] × 2^(32 × (lowest + i) − 1074)`.
//!
//! A worker that fails says why on stderr, and ends.

use std::io::{self, Read, Write};

pub const PROTOCOL: &str = "1";
pub const DIGIT_BITS: usize = 32;

/// Writes a list as its length in 32 bits, and then its items in 64 bits each. All are little-endian.
pub fn send(to: &mut impl Write, list: &[i64]) -> io::Result<()> {
    let bytes: Vec<_> = list.iter().flat_map(|item| item.to_le_bytes()).collect();
    to.write_all(&(list.len() as u32).to_le_bytes())?;
    to.write_all(&bytes)?;
    to.flush()
}

/// Reads a list that [`send`] wrote.
pub fn receive(from: &mut impl Read) -> io::Result<Vec<i64>> {
    let mut length = [0; 4];
    from.read_exact(&mut length)?;
    let mut bytes = vec![0; u32::from_le_bytes(length) as usize * 8];
    from.read_exact(&mut bytes)?;
    Ok(bytes.as_chunks().0.iter().map(|&item| i64::from_le_bytes(item)).collect())
}

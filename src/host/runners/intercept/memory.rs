//! Reads and writes the memory of a stopped thread.

use std::{fs::File, io, os::unix::fs::FileExt as _};

use libc::pid_t;

use super::clock::{MICROSECOND, SECOND};

/// The memory of one traced process. Even its read-only pages can be written.
pub struct TracedMemory(File);

impl TracedMemory {
    pub fn of(thread: pid_t) -> io::Result<Self> {
        File::options().read(true).write(true).open(format!("/proc/{thread}/mem")).map(Self)
    }

    pub fn read(&self, address: u64, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.0.read_exact_at(&mut bytes, address)?;
        Ok(bytes)
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all_at(bytes, address)
    }

    /// Reads a C string, or its first `most_bytes` if it is longer.
    pub fn read_string(&self, address: u64, most_bytes: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; most_bytes];
        // The string may lie at the very end of the memory that is mapped.
        let length = self.0.read_at(&mut bytes, address)?;
        bytes.truncate(memchr::memchr(0, &bytes[..length]).unwrap_or(length));
        Ok(bytes)
    }

    pub fn read_word(&self, address: u64) -> io::Result<i64> {
        let mut bytes = [0; 8];
        self.0.read_exact_at(&mut bytes, address)?;
        Ok(i64::from_ne_bytes(bytes))
    }

    pub fn write_word(&self, address: u64, word: i64) -> io::Result<()> {
        self.write(address, &word.to_ne_bytes())
    }

    /// Reads a time in nanoseconds.
    pub fn read_time(&self, address: u64, layout: TimeLayout) -> io::Result<i128> {
        let seconds = i128::from(self.read_word(address)?);
        let fraction = i128::from(self.read_word(address + 8)?);
        Ok(seconds * SECOND + fraction * layout.unit_ns())
    }

    pub fn write_time(&self, address: u64, layout: TimeLayout, time_ns: i128) -> io::Result<()> {
        let seconds = i64::try_from(time_ns / SECOND).unwrap_or(i64::MAX);
        let fraction = (time_ns % SECOND / layout.unit_ns()) as i64;
        self.write(address, &[seconds.to_ne_bytes(), fraction.to_ne_bytes()].concat())
    }
}

/// The C structures that hold a time. Each has a word of seconds, and a word with a fraction of a second.
#[derive(Clone, Copy)]
pub enum TimeLayout {
    Timespec,
    Timeval,
}

impl TimeLayout {
    fn unit_ns(self) -> i128 {
        match self {
            Self::Timespec => 1,
            Self::Timeval => MICROSECOND,
        }
    }
}

//! Hides the vDSO, the code with which a program reads the time without asking the kernel.
//!
//! A program finds the vDSO by one entry of its auxiliary vector. The C libraries and Go all make real system calls
//! if that entry is missing.

use std::io;

use super::memory::TracedMemory;

const WORD_BYTES: u64 = 8;
/// The `prctl` with which a program asks for a second copy of its auxiliary vector.
pub const PR_GET_AUXV: i32 = 0x4155_5856;

/// Hides the vDSO from a program that has just been loaded.
pub fn hide_from_new_program(memory: &TracedMemory, stack_pointer: u64) -> io::Result<()> {
    // The stack has the count of arguments, the arguments, a zero, the variables, a zero, and then the vector.
    let argument_count = memory.read_word(stack_pointer)? as u64;
    let mut address = stack_pointer + (argument_count + 2) * WORD_BYTES;
    while memory.read_word(address)? != 0 {
        address += WORD_BYTES;
    }
    hide_in_vector(memory, address + WORD_BYTES, u64::MAX)
}

/// Blanks the vDSO's entry in the auxiliary vector at `start`, of which at most `most_bytes` are there.
pub fn hide_in_vector(memory: &TracedMemory, start: u64, most_bytes: u64) -> io::Result<()> {
    // Each entry is a key and a value.
    let entry_bytes = 2 * WORD_BYTES;
    for entry in 0..most_bytes / entry_bytes {
        let address = start + entry * entry_bytes;
        match memory.read_word(address)? as u64 {
            libc::AT_NULL => break,
            libc::AT_SYSINFO_EHDR => memory.write_word(address, libc::AT_IGNORE as i64)?,
            _ => {}
        }
    }
    Ok(())
}

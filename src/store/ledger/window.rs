//! Reads a log a window of lines at a time, so that all cores can check their signatures.

use ledger_schema::{Entry, PublicKey, first_forgery};
use rayon::prelude::*;

use super::Line;
use crate::base::{error::Result, os};

/// Lines that are parsed, and whose signatures are checked, side by side.
const WINDOW: usize = 8192;
const WINDOW_BYTES: usize = 16 << 20;
/// Signatures in one batch. The larger it is, the less each costs, so each core gets one.
const SMALLEST_BATCH: usize = 256;

/// A detached body is held in memory with its event, so a window has few.
pub fn next_window(lines: &mut impl Iterator<Item = Result<Line>>) -> Result<Vec<Line>> {
    let (mut window, mut detached, mut bytes) = (Vec::new(), 0, 0);
    let finder = memchr::memmem::Finder::new(r#""detached":true"#);
    while window.len() < WINDOW
        && bytes < WINDOW_BYTES
        && detached < 4
        && let Some(line) = lines.next().transpose()?
    {
        detached += usize::from(finder.find(&line.bytes).is_some());
        bytes += line.bytes.len();
        window.push(line);
    }
    Ok(window)
}

pub fn find_forgery(entries: &[(&Entry, PublicKey)]) -> Option<usize> {
    let size = entries.len().div_ceil(rayon::current_num_threads()).max(SMALLEST_BATCH);
    let batches = entries.par_chunks(size).enumerate();
    batches.filter_map(|(number, batch)| Some(number * size + first_forgery(batch, os::random())?)).min()
}

//! Reads a log a window of lines at a time, so that all cores can parse them and check their signatures.

use std::sync::LazyLock;

use ledger_schema::{Entry, PublicKey, first_forgery};
use memchr::memmem::Finder;
use rayon::prelude::*;

use super::Line;
use crate::base::{error::Result, os};

/// A window ends when it reaches any of these limits.
const MOST_LINES: usize = 8192;
const MOST_BYTES: usize = 16 << 20;
/// A detached body is held in memory with its event, and may be large, so a window has few.
const MOST_DETACHED_BODIES: usize = 4;
/// The least number of signatures that is worth a core of its own.
const SMALLEST_BATCH: usize = 256;

/// Returns false only if the line surely has no detached body. That is far quicker to tell than to parse it.
pub(super) fn may_be_detached(line: &[u8]) -> bool {
    static MARK: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(r#""detached":true"#));
    MARK.find(line).is_some()
}

/// Takes the next window from `lines`. It is empty at the end of the log.
pub fn next_window(lines: &mut impl Iterator<Item = Result<Line>>) -> Result<Vec<Line>> {
    let mut window = Vec::new();
    let mut bytes = 0;
    let mut detached_bodies = 0;
    while window.len() < MOST_LINES && bytes < MOST_BYTES && detached_bodies < MOST_DETACHED_BODIES {
        let Some(line) = lines.next() else { break };
        let line = line?;
        if may_be_detached(&line.bytes) {
            detached_bodies += 1;
        }
        bytes += line.bytes.len();
        window.push(line);
    }
    Ok(window)
}

/// Returns the position of the first entry that is not signed by the key beside it.
pub fn find_forgery(entries: &[(&Entry, PublicKey)]) -> Option<usize> {
    // The larger a batch is, the less each signature costs, so each core gets just one.
    let batch_size = entries.len().div_ceil(rayon::current_num_threads()).max(SMALLEST_BATCH);
    let forgeries = entries.par_chunks(batch_size).enumerate().filter_map(|(number, batch)| {
        let position = first_forgery(batch, os::random())?;
        Some(number * batch_size + position)
    });
    forgeries.min()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the length of the first window of a log that has `count` lines, each of these `bytes`.
    fn first_window(bytes: &[u8], count: usize) -> usize {
        let mut lines =
            (1..=count as u64).map(|number| Ok(Line::whole(bytes.to_vec(), "entries".into(), number)));
        next_window(&mut lines).unwrap().len()
    }

    #[test]
    fn a_window_ends_at_whichever_limit_it_reaches_first() {
        assert_eq!(first_window(b"{}", 3), 3);
        assert_eq!(first_window(b"{}", MOST_LINES + 1), MOST_LINES);
        assert_eq!(first_window(&vec![b' '; MOST_BYTES / 2], 3), 2);
        assert_eq!(first_window(br#"{"detached":true}"#, 10), MOST_DETACHED_BODIES);
    }
}

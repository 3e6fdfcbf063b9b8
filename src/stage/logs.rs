//! Reads and stores what a stage printed, always with its secrets masked.

use std::{
    fs::File,
    io::{self, Seek as _},
    os::unix::fs::FileExt as _,
    path::Path,
};

use ledger_schema::ObjectRef;

use crate::{
    base::error::{Doing as _, Result},
    host::runners::Logs,
    store::objects::{Batch, Secrets},
};

/// The objects that hold a stage's logs. A stream that has no log has none.
pub struct StoredLogs {
    pub stdout: Option<ObjectRef>,
    pub stderr: Option<ObjectRef>,
}

/// Returns what was printed after [`Logs::mark`] gave `mark`: stdout and then stderr, with secrets masked.
pub(super) fn since(logs: &Logs, mark: [u64; 2], secrets: &Secrets) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    for (log, start) in [&logs.stdout, &logs.stderr].into_iter().zip(mark) {
        let Some(mut log) = log.as_ref() else { continue };
        log.seek(io::SeekFrom::Start(start)).doing("read", "a log")?;
        // Reading to the end leaves the file where the next write belongs.
        secrets.mask(log, &mut text).doing("read", "a log")?;
    }
    Ok(text)
}

/// Says whether the end of the stage's stderr speaks of a write to a pipe that nobody reads any more.
pub(super) fn mention_broken_pipe(logs: &Logs) -> bool {
    const SEARCHED_BYTES: u64 = 64 << 10;
    let Some(stderr) = &logs.stderr else { return false };
    let [_, length] = logs.mark();
    let mut tail = vec![0; length.min(SEARCHED_BYTES) as usize];
    if stderr.read_exact_at(&mut tail, length.saturating_sub(SEARCHED_BYTES)).is_err() {
        return false;
    }
    let tail = String::from_utf8_lossy(&tail);
    ["Broken pipe", "EPIPE", "terminated by signal 13"].iter().any(|words| tail.contains(words))
}

/// Adds both logs to `batch`, with secrets masked.
pub fn store_masked(logs: Logs, batch: &Batch<'_>, secrets: &Secrets, scratch: &Path) -> Result<StoredLogs> {
    let store_one = |log: Option<File>| -> Result<Option<ObjectRef>> {
        let Some(log) = log else { return Ok(None) };
        let masked = masked_copy(log, secrets, scratch).doing("write a log in", scratch)?;
        Ok(Some(batch.put_stream(masked)?))
    };
    Ok(StoredLogs { stdout: store_one(logs.stdout)?, stderr: store_one(logs.stderr)? })
}

/// Copies a whole log to a nameless file in `scratch`, which is ready to be read from its start.
fn masked_copy(mut log: File, secrets: &Secrets, scratch: &Path) -> io::Result<File> {
    let mut writer = io::BufWriter::new(tempfile::tempfile_in(scratch)?);
    log.rewind()?;
    secrets.mask(&log, &mut writer)?;
    let mut copy = writer.into_inner()?;
    copy.rewind()?;
    Ok(copy)
}

#[cfg(test)]
mod tests {
    use std::io::Write as _;

    use super::*;

    #[test]
    fn only_what_follows_the_mark_is_read() {
        let mut stdout = tempfile::tempfile().unwrap();
        let mut stderr = tempfile::tempfile().unwrap();
        let logs = Logs { stdout: stdout.try_clone().ok(), stderr: stderr.try_clone().ok() };
        stdout.write_all(b"early ").unwrap();
        let mark = logs.mark();
        stderr.write_all(b"err").unwrap();
        stdout.write_all(b"out ").unwrap();

        assert_eq!(since(&logs, mark, &Secrets::default()).unwrap(), b"out err");
    }
}

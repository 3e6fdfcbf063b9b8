//! Reads and stores what a stage printed, always with its secrets masked.

use std::{
    fs::File,
    io::{self, Seek as _},
    path::Path,
};

use ledger_schema::ObjectRef;

use crate::{
    base::error::{Doing as _, Result},
    host::runners::Logs,
    store::objects::{Batch, Secrets},
};

/// What came after `mark`: stdout and then stderr, with secrets masked.
pub fn since(logs: &Logs, mark: [u64; 2], secrets: &Secrets) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    for (log, start) in [&logs.stdout, &logs.stderr].into_iter().zip(mark) {
        let Some(mut log) = log.as_ref() else { continue };
        // Reading to the end leaves the file where the next write belongs.
        log.seek(io::SeekFrom::Start(start))
            .and_then(|_| secrets.mask(log, &mut text))
            .doing("read", "a log")?;
    }
    Ok(text)
}

/// Adds both logs to `batch`, with secrets masked.
pub fn store(
    logs: Logs,
    batch: &Batch<'_>,
    secrets: &Secrets,
    scratch: &Path,
) -> Result<[Option<ObjectRef>; 2]> {
    let store = |mut log: File| {
        let mut mask = || {
            let mut masked = io::BufWriter::new(tempfile::tempfile_in(scratch)?);
            log.rewind()?;
            secrets.mask(&log, &mut masked)?;
            let mut masked = masked.into_inner()?;
            masked.rewind().map(|()| masked)
        };
        batch.put_stream(mask().doing("write a log in", scratch)?)
    };
    Ok([logs.stdout.map(store).transpose()?, logs.stderr.map(store).transpose()?])
}

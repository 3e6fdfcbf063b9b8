//! A command's stdout and stderr: kept as evidence, and shown as they come.

use std::{
    fs::File,
    io::{Read, Write},
    os::fd::AsFd,
    path::Path,
    sync::OnceLock,
    time::{Duration, Instant},
};

use rustix::event::{PollFd, PollFlags, Timespec};

use crate::base::{
    error::{Doing as _, Result},
    os::files,
};

/// A process that the command left behind may hold its pipes for ever. It is heard for this long.
const LINGER: Duration = Duration::from_secs(1);
const LONGEST_LINE_BYTES: usize = 8192;

/// What becomes of a command's streams, besides being kept.
#[derive(Clone, Copy)]
pub enum Echo<'a> {
    /// It has our stdin, and its output goes to ours byte for byte.
    Streams,
    /// It has no stdin, and each line of either output goes to this function.
    Lines(&'a (dyn Fn(&str) + Sync)),
}

/// What a stage printed. The files have no names, so an unmasked secret never has one either.
#[derive(Default)]
pub struct Logs {
    pub stdout: Option<File>,
    pub stderr: Option<File>,
}

impl Logs {
    /// How long each log is now.
    pub fn mark(&self) -> [u64; 2] {
        [&self.stdout, &self.stderr]
            .map(|log| log.as_ref().and_then(|log| log.metadata().ok()).map_or(0, |log| log.len()))
    }
}

/// Reads one pipe to its end, into `log`. `ended` is set when the command has.
pub(super) fn drain(
    mut pipe: impl Read + AsFd,
    mut ours: impl Write,
    echo: Echo<'_>,
    (log, scratch): (&mut Option<File>, &Path),
    ended: &OnceLock<Instant>,
) -> Result<()> {
    let (mut buffer, mut line) = (vec![0; 1 << 16], Vec::new());
    // Counted from when the end is noticed here, so a slow reader of ours costs no output.
    let mut deadline = None;
    while deadline.is_none_or(|deadline| Instant::now() < deadline) {
        deadline = deadline.or_else(|| ended.get().map(|_| Instant::now() + LINGER));
        let timeout = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
        if !rustix::event::poll(&mut [PollFd::new(&pipe, PollFlags::IN)], Some(&timeout))
            .is_ok_and(|ready| ready > 0)
        {
            continue;
        }
        let chunk = match pipe.read(&mut buffer).doing("read", "the command's output")? {
            0 => break,
            length => &buffer[..length],
        };
        if log.is_none() {
            files::create_folder(scratch)?;
            *log = Some(tempfile::tempfile_in(scratch).doing("write a log in", scratch)?);
        }
        log.iter_mut().try_for_each(|log| log.write_all(chunk)).doing("write a log in", scratch)?;
        match echo {
            // Closing the pipe tells the command that its reader has gone, as it would learn alone.
            Echo::Streams if ours.write_all(chunk).and_then(|()| ours.flush()).is_err() => break,
            Echo::Streams => {}
            Echo::Lines(show) => split_lines(&mut line, chunk, show),
        }
    }
    if let Echo::Lines(show) = echo {
        split_lines(&mut line, b"\n", show);
    }
    Ok(())
}

/// Progress bars end their lines with a carriage return, so that counts too.
fn split_lines(line: &mut Vec<u8>, chunk: &[u8], show: &(dyn Fn(&str) + Sync)) {
    for &byte in chunk {
        let ends = matches!(byte, b'\n' | b'\r');
        line.extend((!ends).then_some(byte));
        if (ends && !line.is_empty()) || line.len() >= LONGEST_LINE_BYTES {
            show(&String::from_utf8_lossy(line));
            line.clear();
        }
    }
}

//! A command's stdout and stderr: kept as evidence, and shown as they come.

use std::{
    fs::File,
    io::{ErrorKind, Read, Write},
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

/// A process that is left running, or that was handed the pipes, may hold them for ever. It is heard for this long.
const LINGER: Duration = Duration::from_secs(1);
/// How long one wait for output lasts, before the end of the command is checked for again.
const POLL_TIMEOUT: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
const LONGEST_LINE_BYTES: usize = 8192;

/// One of the two streams that a command writes.
#[derive(Clone, Copy)]
pub enum OutputStream {
    Stdout,
    Stderr,
}

impl OutputStream {
    fn name(self) -> &'static str {
        match self {
            Self::Stdout => "the command's stdout",
            Self::Stderr => "the command's stderr",
        }
    }
}

/// Hands on a piece of a command's output.
pub type Passthrough = fn(OutputStream, &[u8]) -> std::io::Result<()>;

/// What becomes of a command's streams, besides being kept.
#[derive(Clone, Copy)]
pub enum Echo<'a> {
    /// The command has our stdin, and its output goes to this function byte for byte.
    Streams(Passthrough),
    /// The command has no stdin, and the lines of either output go to this function. It gets as many at a time as
    /// have come, with a newline between each two.
    Lines(&'a (dyn Fn(&str) + Sync)),
}

/// What a stage printed. The files have no names, so an unmasked secret never has one either. A stream that has
/// been silent has no file.
#[derive(Default)]
pub struct Logs {
    pub stdout: Option<File>,
    pub stderr: Option<File>,
}

impl Logs {
    /// Returns the present lengths of the logs of stdout and of stderr.
    pub fn mark(&self) -> [u64; 2] {
        [length(self.stdout.as_ref()), length(self.stderr.as_ref())]
    }
}

fn length(log: Option<&File>) -> u64 {
    let Some(log) = log else { return 0 };
    log.metadata().map_or(0, |metadata| metadata.len())
}

/// Reads the pipes of one command.
pub(super) struct PipeDrain<'a> {
    pub echo: Echo<'a>,
    /// The folder in which logs are made.
    pub scratch: &'a Path,
    /// This is set once the command has ended.
    pub ended: &'a OnceLock<()>,
}

impl PipeDrain<'_> {
    /// Reads one pipe to its end, into `log`. All of it is echoed too.
    pub fn drain(
        &self,
        mut pipe: impl Read + AsFd,
        stream: OutputStream,
        log: &mut Option<File>,
    ) -> Result<()> {
        let mut buffer = vec![0; 1 << 16];
        let mut line = Vec::new();
        let mut deadline = None;
        while deadline.is_none_or(|deadline| Instant::now() < deadline) {
            // The time is counted from when the end is noticed here, so a slow reader of ours costs no output.
            if deadline.is_none() && self.ended.get().is_some() {
                deadline = Some(Instant::now() + LINGER);
            }
            if !becomes_readable(&pipe) {
                continue;
            }
            let length = pipe.read(&mut buffer).doing("read", "the command's output")?;
            if length == 0 {
                break;
            }
            let chunk = &buffer[..length];
            self.keep(chunk, log)?;
            match self.echo {
                Echo::Lines(show) => split_lines(&mut line, chunk, show),
                Echo::Streams(pass_on) => match pass_on(stream, chunk) {
                    Ok(()) => {}
                    // Closing the pipe tells the command that its reader has gone, as it would learn without us.
                    Err(error) if error.kind() == ErrorKind::BrokenPipe => break,
                    // The command's own write has succeeded, so it cannot know that its output is lost.
                    Err(error) => return Err(error).doing("write", stream.name()),
                },
            }
        }
        // The last line may have no end of its own.
        if let Echo::Lines(show) = self.echo {
            split_lines(&mut line, b"\n", show);
        }
        Ok(())
    }

    /// Adds a chunk to a log, which is made at the first chunk.
    fn keep(&self, chunk: &[u8], log: &mut Option<File>) -> Result<()> {
        let file = match log {
            Some(file) => file,
            None => {
                files::create_folder(self.scratch)?;
                log.insert(tempfile::tempfile_in(self.scratch).doing("write a log in", self.scratch)?)
            }
        };
        file.write_all(chunk).doing("write a log in", self.scratch)
    }
}

/// Waits a moment for a pipe to have output, or to be closed.
fn becomes_readable(pipe: &impl AsFd) -> bool {
    let ready = rustix::event::poll(&mut [PollFd::new(pipe, PollFlags::IN)], Some(&POLL_TIMEOUT));
    ready.is_ok_and(|count| count > 0)
}

/// Adds `chunk` to the unfinished `line`, and shows the lines that it completes. Empty lines are not shown.
fn split_lines(line: &mut Vec<u8>, mut chunk: &[u8], show: &(dyn Fn(&str) + Sync)) {
    let mut whole_lines = Vec::with_capacity(chunk.len());
    while !chunk.is_empty() {
        let fitting = &chunk[..chunk.len().min(LONGEST_LINE_BYTES - line.len())];
        // Progress bars end their lines with a carriage return, so that counts too.
        let end = memchr::memchr2(b'\n', b'\r', fitting);
        line.extend_from_slice(&fitting[..end.unwrap_or(fitting.len())]);
        chunk = &chunk[end.map_or(fitting.len(), |end| end + 1)..];
        if (end.is_some() && !line.is_empty()) || line.len() == LONGEST_LINE_BYTES {
            whole_lines.append(line);
            whole_lines.push(b'\n');
        }
    }
    if whole_lines.pop().is_none() {
        return;
    }
    // The strict reading is several times as quick as the lossy one.
    match str::from_utf8(&whole_lines) {
        Ok(text) => show(text),
        Err(_) => show(&String::from_utf8_lossy(&whole_lines)),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    fn lines_of(chunks: &[&[u8]]) -> Vec<String> {
        let shown = Mutex::new(Vec::new());
        let mut line = Vec::new();
        for chunk in chunks {
            split_lines(&mut line, chunk, &|text| {
                shown.lock().unwrap().extend(text.split('\n').map(str::to_owned))
            });
        }
        shown.into_inner().unwrap()
    }

    #[test]
    fn a_line_may_span_chunks_and_end_with_a_carriage_return() {
        assert_eq!(lines_of(&[b"on", b"e\r\n\n50%\rrest"]), ["one", "50%"]);
    }

    #[test]
    fn an_endless_line_is_shown_in_pieces() {
        let lines = lines_of(&[&[b'x'; LONGEST_LINE_BYTES + 1], b"\n"]);
        assert_eq!(lines.iter().map(String::len).collect::<Vec<_>>(), [LONGEST_LINE_BYTES, 1]);
    }
}

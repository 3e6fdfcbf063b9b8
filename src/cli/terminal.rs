//! Prints a command's results on stdout. Notices and errors go to stderr, in `super::notices`.

use std::{fmt::Display, io};

use console::Style;

use super::{exit::Exit, outputs::JsonOutput};
use crate::{
    base::{
        error::{ErrorKind, Fact, Hint},
        notice,
        text::{json_line, one_line},
    },
    host::runners::OutputStream,
    views::tone::Tone,
};

/// Writes bytes to stdout as they are. If that fails, the program ends, since its result cannot be delivered.
pub fn raw(bytes: &[u8]) {
    match write_at_once(io::stdout(), bytes) {
        Ok(()) => {}
        // The reader has seen enough, as `head` does. That needs no message.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => std::process::exit(128 + libc::SIGPIPE),
        Err(error) => {
            notice::error(&StdoutFailed(error).into());
            std::process::exit(Exit::Unavailable.code().into());
        }
    }
}

/// Writes a piece of a recorded command's output to the same stream of this process.
pub fn pass_on(stream: OutputStream, bytes: &[u8]) -> io::Result<()> {
    match stream {
        OutputStream::Stdout => write_at_once(io::stdout(), bytes),
        OutputStream::Stderr => write_at_once(io::stderr(), bytes),
    }
}

fn write_at_once(mut stream: impl io::Write, bytes: &[u8]) -> io::Result<()> {
    stream.write_all(bytes)?;
    stream.flush()
}

#[derive(Debug, thiserror::Error)]
#[error("cannot write to stdout: {0}")]
struct StdoutFailed(io::Error);

impl Fact for StdoutFailed {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Unavailable
    }
}

impl Hint for StdoutFailed {
    fn hint(&self) -> Option<String> {
        None
    }
}

/// Prints a line of data.
pub fn line(text: impl Display) {
    raw(format!("{}\n", one_line(text)).as_bytes());
}

/// Prints a command's result as one line of JSON.
pub fn json(value: &impl JsonOutput) {
    raw(json_line(value).as_bytes());
}

/// Prints a line of data that starts with a coloured word, padded to `width`.
pub fn verdict(tone: Tone, word: impl Display, width: usize, text: impl Display) {
    let style = match tone {
        Tone::Good => Style::new().green(),
        Tone::Neutral => Style::new().dim(),
        Tone::Doubtful => Style::new().yellow(),
        Tone::Bad => Style::new().red(),
    };
    let word = style.apply_to(format!("{:width$}", word.to_string()));
    raw(format!("{word} {}\n", one_line(text)).as_bytes());
}

/// Prints data while spinners are on the screen, without tearing them.
pub fn between_activities(print: impl FnOnce()) {
    super::notices::BARS.suspend(print);
}

//! Prints a command's results on stdout. Notices and errors go to stderr, in `super::notices`.

use std::{
    fmt::Display,
    io::{self, Write as _},
};

use console::Style;

use crate::{
    base::{
        error::{ErrorKind, Exit, Fact, Hint},
        notice,
        text::{json_line, one_line},
    },
    views::tone::Tone,
};

/// Writes bytes to stdout as they are. If that fails, the program ends, since its result cannot be delivered.
pub fn raw(bytes: &[u8]) {
    let mut stdout = io::stdout().lock();
    let written = stdout.write_all(bytes).and_then(|()| stdout.flush());
    drop(stdout);
    match written {
        Ok(()) => {}
        // The reader has seen enough, as `head` does. That needs no message.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => std::process::exit(128 + libc::SIGPIPE),
        Err(error) => {
            notice::error(&StdoutFailed(error).into());
            std::process::exit(Exit::Unavailable.code().into());
        }
    }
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

/// Prints a value as one line of JSON.
pub fn json(value: &impl serde::Serialize) {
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

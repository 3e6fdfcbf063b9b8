//! How work in progress speaks to the user: notes, warnings, and how far it has come.
//!
//! Invariant: nothing below `cli` prints. It calls these functions, which hand each notice to the
//! [`Listener`] that the command line has installed. A program that uses stagelog as a library installs none, so
//! its terminal stays its own. A result is never a notice: it is returned.
//!
//! Checked by `only_the_command_line_prints` in `tests/structure`.

use std::{fmt::Display, sync::OnceLock};

use super::error::Error;

/// Something that the user should hear of while the work goes on.
pub enum Notice<'a> {
    /// Something was done, or is being waited for, that the user may not expect.
    Note(&'a str),
    /// The result may not be what the user wants.
    Warning(&'a str),
    /// As a warning, about something that would be an error under stricter settings, and so may have a cure.
    Tolerated(&'a Error),
    /// One piece of work has failed and the rest goes on, as when a server cannot answer one request.
    Error(&'a Error),
    /// Long work has come this far. An [`Activity`] shows the same, so this is for logs and pipes, where none is drawn.
    Milestone(&'a str),
    /// A stage has printed some lines, with a newline between each two.
    StageLines { stage: &'a str, lines: &'a str },
    /// Another stagelog process, such as a Slurm job, has printed a line for the user.
    Relayed(&'a str),
}

/// Work that takes long enough for its progress to be shown.
pub enum Work<'a> {
    /// Work of unknown length.
    Activity { label: &'a str },
    /// A download, of which an earlier attempt may have fetched a part.
    Download { label: &'a str, done_bytes: u64, total_bytes: Option<u64> },
}

/// Shows notices and progress. Any thread may call it.
pub trait Listener: Send + Sync {
    fn notice(&self, notice: Notice<'_>);

    /// Starts to show some work. The work has ended when the result is dropped.
    fn begin(&self, work: Work<'_>) -> Box<dyn Progress>;
}

/// The display of one piece of [`Work`].
pub trait Progress: Send + Sync {
    /// Shows the latest word from the work.
    fn say(&self, text: &str);

    /// Counts more bytes as done.
    fn advance(&mut self, bytes: u64);
}

static LISTENER: OnceLock<&'static dyn Listener> = OnceLock::new();

/// Sends all later notices of this process to `listener`. Only the first call has an effect.
pub fn listen(listener: &'static dyn Listener) {
    LISTENER.get_or_init(|| listener);
}

fn tell(notice: Notice<'_>) {
    if let Some(listener) = LISTENER.get() {
        listener.notice(notice);
    }
}

fn begin(work: Work<'_>) -> Option<Box<dyn Progress>> {
    let listener = LISTENER.get()?;
    Some(listener.begin(work))
}

pub fn note(text: impl Display) {
    tell(Notice::Note(&text.to_string()));
}

pub fn warn(text: impl Display) {
    tell(Notice::Warning(&text.to_string()));
}

pub fn tolerated(error: &Error) {
    tell(Notice::Tolerated(error));
}

pub fn error(error: &Error) {
    tell(Notice::Error(error));
}

pub fn milestone(text: impl Display) {
    tell(Notice::Milestone(&text.to_string()));
}

pub fn stage_lines(stage: impl Display, lines: &str) {
    tell(Notice::StageLines { stage: &stage.to_string(), lines });
}

pub fn relay(line: &str) {
    tell(Notice::Relayed(line));
}

/// Work of unknown length, which is shown until this value is dropped.
pub struct Activity(Option<Box<dyn Progress>>);

impl Activity {
    pub fn start(label: impl Display) -> Self {
        Self(begin(Work::Activity { label: &label.to_string() }))
    }

    /// Shows the latest word from the work.
    pub fn say(&self, text: &str) {
        if let Some(progress) = &self.0 {
            progress.say(text);
        }
    }
}

/// Counts the bytes of a download, which is shown until this value is dropped.
pub struct Meter(Option<Box<dyn Progress>>);

impl Meter {
    pub fn start(label: impl Display, done_bytes: u64, total_bytes: Option<u64>) -> Self {
        Self(begin(Work::Download { label: &label.to_string(), done_bytes, total_bytes }))
    }

    pub fn advance(&mut self, bytes: u64) {
        if let Some(progress) = &mut self.0 {
            progress.advance(bytes);
        }
    }
}

//! Shows notices, errors and progress on stderr.

use std::{
    fmt::Display,
    io::{self, Write as _},
    sync::LazyLock,
    time::{Duration, Instant},
};

use console::style;
use indicatif::{HumanBytes, MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::pasted;
use crate::base::{
    notice::{self, Listener, Notice, Progress, Work},
    text::{abridged, clean, one_line},
};

/// All spinners and bars. They are drawn only where colour is, which leaves them out of logs and pipes.
pub static BARS: LazyLock<MultiProgress> = LazyLock::new(|| {
    if console::colors_enabled_stderr() {
        MultiProgress::new()
    } else {
        MultiProgress::with_draw_target(ProgressDrawTarget::hidden())
    }
});

/// Where no bar is drawn, a download is reported in a note this often.
const NOTE_EVERY: Duration = Duration::from_secs(10);

/// An error may quote what a user's file holds, and that may have any length.
const LONGEST_ERROR_CHARS: usize = 2000;

/// The command line's listener.
pub struct Stderr;

impl Listener for Stderr {
    fn notice(&self, notice: Notice<'_>) {
        match notice {
            Notice::Note(text) => print_labelled(style("note:").for_stderr().bold(), pasted::completed(text)),
            Notice::Warning(text) => {
                print_labelled(style("warning:").for_stderr().yellow().bold(), pasted::completed(text))
            }
            Notice::Tolerated(error) => {
                print_labelled(style("warning:").for_stderr().yellow().bold(), error);
                print_hint(pasted::hint_of(error));
            }
            Notice::Error(error) => print_error(error, pasted::hint_of(error)),
            Notice::Milestone(text) if BARS.is_hidden() => self.notice(Notice::Note(text)),
            Notice::Milestone(_) => {}
            Notice::StageLines { stage, lines } => print_stage_lines(stage, lines),
            Notice::Relayed(line) => print_line(one_line(line)),
        }
    }

    fn begin(&self, work: Work<'_>) -> Box<dyn Progress> {
        match work {
            Work::Activity { label } => Box::new(Bar::spinner(label)),
            Work::Download { label, done_bytes, total_bytes } => {
                Box::new(Bar::download(label, done_bytes, total_bytes))
            }
        }
    }
}

/// Prints `error:`, and `hint:` if there is one.
pub fn print_error(message: impl Display, hint: Option<String>) {
    let message = abridged(&message.to_string(), LONGEST_ERROR_CHARS);
    print_labelled(style("error:").for_stderr().red().bold(), message);
    print_hint(hint);
}

fn print_hint(hint: Option<String>) {
    if let Some(hint) = hint {
        print_labelled(style("hint:").for_stderr().cyan().bold(), abridged(&hint, LONGEST_ERROR_CHARS));
    }
}

fn print_labelled(label: impl Display, text: impl Display) {
    print_line(format_args!("{label} {}", one_line(text)));
}

/// Prints all lines with one write, since a stage may print millions.
fn print_stage_lines(stage: &str, lines: &str) {
    let label = format!("{} ", style(format!("{} |", one_line(stage))).for_stderr().dim());
    let mut text = String::with_capacity(2 * lines.len());
    for line in clean(lines).split('\n') {
        text.extend([label.as_str(), line, "\n"]);
    }
    // If stderr is gone, there is nowhere left to say so.
    let _ = BARS.suspend(|| io::stderr().write_all(text.as_bytes()));
}

fn print_line(line: impl Display) {
    // If stderr is gone, there is nowhere left to say so.
    let _ = BARS.suspend(|| writeln!(io::stderr(), "{line}"));
}

/// A spinner or a bar, which leaves the screen when it is dropped.
struct Bar {
    bar: ProgressBar,
    last_note: Instant,
}

impl Bar {
    fn new(bar: ProgressBar, template: &str, label: &str) -> Self {
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        let bar = BARS.add(bar.with_style(style).with_prefix(one_line(label)));
        Self { bar, last_note: Instant::now() }
    }

    fn spinner(label: &str) -> Self {
        let template = "{spinner:.cyan} {prefix} {elapsed:.dim} {wide_msg:.dim}";
        let spinner = Self::new(ProgressBar::new_spinner(), template, label);
        if !spinner.bar.is_hidden() {
            spinner.bar.enable_steady_tick(Duration::from_millis(100));
        }
        spinner
    }

    fn download(label: &str, done_bytes: u64, total_bytes: Option<u64>) -> Self {
        let template = match total_bytes {
            Some(_) => "{prefix} {wide_bar:.cyan} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left",
            None => "{prefix} {bytes}, {bytes_per_sec}",
        };
        let mut download = Self::new(ProgressBar::no_length().with_position(done_bytes), template, label);
        if let Some(total_bytes) = total_bytes {
            download.bar.set_length(total_bytes);
        }
        download.note_if_hidden();
        download
    }

    fn note_if_hidden(&mut self) {
        if self.bar.is_hidden() {
            let done = HumanBytes(self.bar.position());
            let of_total = match self.bar.length() {
                Some(total) => format!(" of {}", HumanBytes(total)),
                None => String::new(),
            };
            notice::note(format_args!("downloading {}: {done}{of_total}", self.bar.prefix()));
        }
        self.last_note = Instant::now();
    }
}

impl Progress for Bar {
    fn say(&self, text: &str) {
        self.bar.set_message(one_line(text));
    }

    fn advance(&mut self, bytes: u64) {
        self.bar.inc(bytes);
        if self.last_note.elapsed() >= NOTE_EVERY {
            self.note_if_hidden();
        }
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
        BARS.remove(&self.bar);
    }
}

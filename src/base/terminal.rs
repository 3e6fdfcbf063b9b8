//! Writing for people. Data goes to stdout, and everything else to stderr.
//!
//! Invariant: names and logs are text. All that is printed passes through [`clean`], so none of it
//! can move the cursor, retitle the window or reorder a line.

use std::{
    borrow::Cow,
    fmt::{Display, Write as _},
    io::{self, Write as _},
    sync::LazyLock,
    time::{Duration, Instant},
};

use console::{Style, style};
use indicatif::{HumanBytes, MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};
use ledger_schema::body::Verdict;

use crate::base::error::Error;

static PROGRESS: LazyLock<MultiProgress> = LazyLock::new(|| match console::colors_enabled_stderr() {
    true => MultiProgress::new(),
    false => MultiProgress::with_draw_target(ProgressDrawTarget::hidden()),
});

fn is_unsafe(c: char) -> bool {
    (c.is_control() && c != '\n' && c != '\t')
        || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn spell_out(text: &str, spell: impl Fn(char) -> String) -> Cow<'_, str> {
    if !text.contains(is_unsafe) {
        return text.into();
    }
    text.chars().map(|c| if is_unsafe(c) { spell(c) } else { c.into() }).collect()
}

/// Spells out control and direction characters. Newlines and tabs stay.
pub fn clean(text: &str) -> Cow<'_, str> {
    spell_out(text, |c| c.escape_default().to_string())
}

/// Like [`clean`], for text that must not start a line of its own.
pub fn one_line(text: impl Display) -> String {
    clean(&text.to_string()).replace('\n', "\\n")
}

/// Writes bytes to stdout as they are. A reader that has gone away ends the program quietly.
pub fn raw(bytes: &[u8]) {
    match io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()) {
        Ok(()) => {}
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => std::process::exit(128 + libc::SIGPIPE),
        Err(error) => {
            self::error(&Error::unavailable(format!("cannot write to stdout: {error}")));
            std::process::exit(crate::base::error::Exit::Unavailable.code().into());
        }
    }
}

/// Prints a line of data.
pub fn line(text: impl Display) {
    raw(format!("{}\n", one_line(text)).as_bytes());
}

/// A value as one line of JSON. JSON itself would leave some control characters as they are.
pub fn json_line(value: &impl serde::Serialize) -> String {
    let text = serde_json::to_string(value).expect("reports are plain JSON");
    format!("{}\n", spell_out(&text, |c| format!("\\u{:04x}", u32::from(c))))
}

/// Prints a value as one line of JSON.
pub fn json(value: &impl serde::Serialize) {
    raw(json_line(value).as_bytes());
}

/// How a word in a report should strike the reader.
#[derive(Clone, Copy)]
pub enum Tone {
    Good,
    Neutral,
    Doubtful,
    Bad,
}

impl Tone {
    pub fn of(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Diverged => Self::Bad,
            Verdict::NotReplayable => Self::Doubtful,
            Verdict::Observed => Self::Neutral,
            _ => Self::Good,
        }
    }

    fn style(self) -> Style {
        match self {
            Self::Good => Style::new().green(),
            Self::Neutral => Style::new().dim(),
            Self::Doubtful => Style::new().yellow(),
            Self::Bad => Style::new().red(),
        }
    }
}

/// Prints a line of data that starts with a coloured word, padded to `width`.
pub fn verdict(tone: Tone, word: impl Display, width: usize, text: impl Display) {
    let word = tone.style().apply_to(format!("{:width$}", word.to_string()));
    raw(format!("{word} {}\n", one_line(text)).as_bytes());
}

fn aside(label: impl Display, text: impl Display) {
    // If stderr is gone, there is nowhere left to say so.
    let _ = PROGRESS.suspend(|| writeln!(io::stderr(), "{label} {}", one_line(text)));
}

pub fn note(text: impl Display) {
    aside(style("note:").for_stderr().bold(), text);
}

pub fn warn(text: impl Display) {
    aside(style("warning:").for_stderr().yellow().bold(), text);
}

pub fn error(error: &Error) {
    aside(style("error:").for_stderr().red().bold(), &error.message);
    if let Some(hint) = &error.hint {
        aside(style("hint:").for_stderr().cyan().bold(), hint);
    }
}

/// Shows a line that a stage printed.
pub fn stage_line(stage: impl Display, text: &str) {
    aside(style(format!("{} |", one_line(stage))).for_stderr().dim(), text);
}

/// Shows a line that another stagelog printed.
pub fn relay(text: &str) {
    let _ = PROGRESS.suspend(|| writeln!(io::stderr(), "{}", one_line(text)));
}

/// A spinner for work under way. It shows only where colour does, and goes when dropped.
pub struct Activity(ProgressBar);

impl Activity {
    pub fn start(label: impl Display) -> Self {
        let style = ProgressStyle::with_template("{spinner:.cyan} {prefix} {elapsed:.dim} {wide_msg:.dim}");
        let bar = PROGRESS.add(ProgressBar::new_spinner().with_style(style.expect("the template is valid")));
        bar.set_prefix(one_line(label));
        if !bar.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(100));
        }
        Self(bar)
    }

    /// Shows the latest word from the work.
    pub fn say(&self, text: &str) {
        self.0.set_message(one_line(text));
    }
}

impl Drop for Activity {
    fn drop(&mut self) {
        self.0.finish_and_clear();
        PROGRESS.remove(&self.0);
    }
}

/// Counts the bytes of a transfer: with a bar on a terminal, and elsewhere with a note now and then.
pub struct Meter {
    shown: Activity,
    noted: Instant,
}

impl Meter {
    const NOTE_EVERY: Duration = Duration::from_secs(10);

    pub fn start(label: impl Display, done: u64, total: Option<u64>) -> Self {
        let template = match total {
            Some(_) => "{prefix} {wide_bar:.cyan} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left",
            None => "{prefix} {bytes}, {bytes_per_sec}",
        };
        let bar =
            ProgressBar::no_length().with_style(ProgressStyle::with_template(template).expect("it is valid"));
        let bar = PROGRESS.add(bar.with_prefix(one_line(label)).with_position(done));
        total.inspect(|&total| bar.set_length(total));
        let mut meter = Self { shown: Activity(bar), noted: Instant::now() };
        meter.note();
        meter
    }

    pub fn advance(&mut self, bytes: u64) {
        self.shown.0.inc(bytes);
        if self.noted.elapsed() >= Self::NOTE_EVERY {
            self.note();
        }
    }

    fn note(&mut self) {
        let bar = &self.shown.0;
        if bar.is_hidden() {
            let total = bar.length().map(|total| format!(" of {}", HumanBytes(total))).unwrap_or_default();
            note(format_args!("downloading {}: {}{total}", bar.prefix(), HumanBytes(bar.position())));
        }
        self.noted = Instant::now();
    }
}

/// Prints data without tearing the spinners.
pub fn between_activities(print: impl FnOnce()) {
    PROGRESS.suspend(print);
}

/// `a, b and 3 more`.
pub fn some_of(items: &[impl Display], most: usize) -> String {
    let mut text = items.iter().take(most).map(ToString::to_string).collect::<Vec<_>>().join(", ");
    if items.len() > most {
        let _ = write!(text, " and {} more", items.len() - most);
    }
    text
}

/// `1 event`, `2 events`.
pub fn count(number: impl TryInto<u64> + Display + Copy, noun: &str) -> String {
    format!("{number} {noun}{}", if matches!(number.try_into(), Ok(1)) { "" } else { "s" })
}

/// `12 ms`, `3.4 s`, `2h 5m 1s`.
pub fn duration(ms: u64) -> String {
    match ms {
        ..1000 => format!("{ms} ms"),
        1000..60_000 => format!("{:.1} s", ms as f64 / 1000.0),
        _ => humantime::format_duration(Duration::from_secs(ms / 1000)).to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_are_spelled_out() {
        assert_eq!(clean("a\x1b]0;x\x07\r\u{9b}\u{202e}é\t\n"), "a\\u{1b}]0;x\\u{7}\\r\\u{9b}\\u{202e}é\t\n");
        assert_eq!(one_line("a\nerror: b"), "a\\nerror: b");
        assert_eq!(json_line(&"\x1b\u{9b}\u{202e}é"), "\"\\u001b\\u009b\\u202eé\"\n");
    }
}

//! Appends the events that a user supplies as JSON Lines: statements to be signed, or entries that are signed
//! already.
//!
//! Invariant: if any line is bad, none is appended.

use std::{
    fs::File,
    io::{self, BufRead as _, BufReader, Read, Seek as _, Write as _},
    iter,
    ops::Range,
    path::Path,
};

use ledger_schema::{Draft, DraftError, Entry, EntryError, StageName};
use rayon::prelude::*;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::ledger::Writer;
use crate::base::{
    error::{Doing as _, Error, ErrorKind, Fact, Result},
    os::files,
};

/// The lines of one window are parsed side by side, and their events share one sync.
const WINDOW_LINES: usize = 16_384;
const WINDOW_BYTES: usize = 16 << 20;
const LONGEST_LINE_BYTES: u64 = 32 << 20;

#[derive(Debug, thiserror::Error)]
pub enum StatementError {
    #[error("{input} holds no events")]
    NoEvents { input: String },
    #[error("the line is longer than 32 MiB")]
    LineTooLong,
    #[error("{source}")]
    Unreadable { source: io::Error },
    #[error("it is not a signed entry: {source}")]
    NotAnEntry { source: EntryError },
    #[error("{}", without_line_number(source))]
    NotAStatement { source: serde_json::Error, looks_signed: bool },
    #[error("it starts a JSON array, and not one event")]
    Array,
    #[error("it has {word}, which JSON has no number for")]
    NotFinite { word: &'static str },
    #[error("{source}")]
    UnknownKind { kind: String, source: DraftError },
    /// The body does not fit the schema of its built-in kind.
    #[error("{source}")]
    BadBody { kind: String, source: DraftError },
    /// The kind is reserved for stagelog itself, or the body has no canonical form.
    #[error("{}", without_line_number(source))]
    NotAssertable { source: DraftError },
}

impl Fact for StatementError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

/// The JSON parser sees one line at a time, so its own line number would mislead.
fn without_line_number(cause: &impl ToString) -> String {
    cause.to_string().replace(" at line 1 column ", " at column ")
}

/// One line of what a user states.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with a kind and a body")]
struct StatementLine<'a> {
    kind: String,
    #[serde(borrow)]
    body: &'a RawValue,
    stage: Option<StageName>,
}

/// Signs and appends the statements in `reader`, and returns their indices. `input` names the reader in messages.
pub fn append_statements(writer: &Writer<'_>, reader: impl Read, input: &str) -> Result<Range<u64>> {
    writer.append_groups(checked_statements(reader, input, writer.ledger().objects().scratch())?)
}

/// Appends the signed entries in `reader`, and returns their indices. `input` names the reader in messages.
pub fn append_signed(writer: &Writer<'_>, reader: impl Read, input: &str) -> Result<Range<u64>> {
    let mut entries = Vec::new();
    for window in LineWindows::new(files::decoded(reader), input) {
        entries.extend(parse_window(&window?, input, parse_entry)?);
    }
    if entries.is_empty() {
        return Err(StatementError::NoEvents { input: input.to_owned() }.into());
    }
    writer.deliver(entries)
}

/// Checks every line, and then returns the drafts a window at a time. The input may be larger than memory and
/// cannot be read twice, so all lines past the first window wait in a file in `scratch`, and are parsed again.
fn checked_statements(
    reader: impl Read,
    input: &str,
    scratch: &Path,
) -> Result<impl Iterator<Item = Result<Vec<Draft>>>> {
    let mut first_drafts = Vec::new();
    let mut spill: Option<File> = None;
    for window in LineWindows::new(files::decoded(reader), input) {
        let window = window?;
        let drafts = parse_window(&window, input, parse_statement)?;
        if first_drafts.is_empty() {
            first_drafts = drafts;
            continue;
        }
        if spill.is_none() {
            files::create_folder(scratch)?;
            spill = Some(tempfile::tempfile_in(scratch).doing("write in", scratch)?);
        }
        let text: String = window.into_iter().map(|line| line.text).collect();
        spill.as_mut().expect("it was made").write_all(text.as_bytes()).doing("write in", scratch)?;
    }
    if first_drafts.is_empty() {
        return Err(StatementError::NoEvents { input: input.to_owned() }.into());
    }
    if let Some(file) = &mut spill {
        file.rewind().doing("read", scratch)?;
    }
    let later_windows = spill.into_iter().flat_map(move |file| LineWindows::new(file, input));
    let later_drafts = later_windows.map(move |window| parse_window(&window?, input, parse_statement));
    Ok(iter::once(Ok(first_drafts)).chain(later_drafts))
}

/// Parses the lines of a window on all cores. `parse_line` returns `None` for a blank line.
fn parse_window<T: Send>(
    window: &[InputLine],
    input: &str,
    parse_line: fn(&str) -> Result<Option<T>>,
) -> Result<Vec<T>> {
    // All lines are parsed before any is judged, so that the error is that of the first bad line, whichever thread
    // is quickest.
    let results: Vec<_> = window.par_iter().map(|line| parse_line(line.text.trim())).collect();
    let mut parsed = Vec::with_capacity(window.len());
    for (line, result) in window.iter().zip(results) {
        parsed.extend(result.map_err(|error| error.at(format_args!("{input}:{}", line.number)))?);
    }
    Ok(parsed)
}

fn parse_entry(line: &str) -> Result<Option<Entry>> {
    if line.is_empty() {
        return Ok(None);
    }
    let entry = Entry::parse(line.as_bytes()).map_err(|source| StatementError::NotAnEntry { source })?;
    Ok(Some(entry))
}

/// Reads one statement. Returns `None` for a blank line.
pub fn parse_statement(line: &str) -> Result<Option<Draft>> {
    // Files that are joined with `cat` keep their byte-order marks.
    let line = line.trim_start_matches('\u{feff}');
    if line.is_empty() {
        return Ok(None);
    }
    let StatementLine { kind, body, stage } =
        serde_json::from_str(line).map_err(|source| refusal(line, source))?;
    let mut draft = Draft::asserted(&kind, body.get()).map_err(|source| match source {
        DraftError::UnknownKind(_) => StatementError::UnknownKind { kind, source },
        DraftError::Body(_) => StatementError::BadBody { kind, source },
        _ => StatementError::NotAssertable { source },
    })?;
    if let Some(stage) = stage {
        draft = draft.about(stage);
    }
    Ok(Some(draft))
}

/// Says why a line is no statement, given the parser's error.
fn refusal(line: &str, source: serde_json::Error) -> StatementError {
    if line.starts_with('[') {
        return StatementError::Array;
    }
    // Python writes these words. The parser stops at their first letter, and counts columns from 1.
    let rest = line.get(source.column().saturating_sub(1)..).unwrap_or_default();
    for word in ["NaN", "Infinity"] {
        if source.is_syntax() && rest.starts_with(word) {
            return StatementError::NotFinite { word };
        }
    }
    StatementError::NotAStatement { source, looks_signed: line.starts_with(r#"{"event":"#) }
}

struct InputLine {
    /// Lines are counted from 1.
    number: u64,
    /// The text has its newline, if the input had one.
    text: String,
}

/// Reads lines a window at a time. A line that cannot be read ends the input. Its error comes after the window of
/// the lines before it, so that the user hears of the first fault first.
struct LineWindows<'a, R> {
    reader: BufReader<R>,
    input: &'a str,
    lines_read: u64,
    has_ended: bool,
    /// The error that ended the input, until it is returned.
    failure: Option<Error>,
}

impl<'a, R: Read> LineWindows<'a, R> {
    fn new(reader: R, input: &'a str) -> Self {
        Self { reader: BufReader::new(reader), input, lines_read: 0, has_ended: false, failure: None }
    }

    /// Returns `None` at the end of the input.
    fn read_line(&mut self) -> Result<Option<String>, StatementError> {
        let mut text = String::new();
        let mut limited = self.reader.by_ref().take(LONGEST_LINE_BYTES + 1);
        match limited.read_line(&mut text) {
            Ok(0) => Ok(None),
            Ok(length) if length as u64 > LONGEST_LINE_BYTES => Err(StatementError::LineTooLong),
            Ok(_) => Ok(Some(text)),
            Err(source) => Err(StatementError::Unreadable { source }),
        }
    }
}

impl<R: Read> Iterator for LineWindows<'_, R> {
    type Item = Result<Vec<InputLine>>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut window = Vec::new();
        let mut bytes = 0;
        while !self.has_ended && window.len() < WINDOW_LINES && bytes < WINDOW_BYTES {
            let number = self.lines_read + 1;
            match self.read_line() {
                Ok(Some(text)) => {
                    self.lines_read = number;
                    bytes += text.len();
                    window.push(InputLine { number, text });
                }
                Ok(None) => self.has_ended = true,
                Err(error) => {
                    self.has_ended = true;
                    self.failure = Some(Error::from(error).at(format_args!("{}:{number}", self.input)));
                }
            }
        }
        if window.is_empty() {
            return self.failure.take().map(Err);
        }
        Some(Ok(window))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOOD: &str = "{\"kind\": \"x.noted\", \"body\": 1}\n";

    /// Returns the number of drafts in each window.
    fn window_sizes(bytes: &[u8]) -> Result<Vec<usize>> {
        let scratch = tempfile::tempdir().unwrap();
        checked_statements(bytes, "input", scratch.path())?.map(|drafts| Ok(drafts?.len())).collect()
    }

    #[test]
    fn lines_past_the_first_window_are_checked_first_and_then_read_again() {
        let text = GOOD.repeat(WINDOW_LINES + 2);
        assert_eq!(window_sizes(text.as_bytes()).unwrap(), [WINDOW_LINES, 2]);

        let scratch = tempfile::tempdir().unwrap();
        let text = format!("{text}bad\n");
        let error = checked_statements(text.as_bytes(), "input", scratch.path()).err().unwrap();
        assert_eq!(error.to_string(), "input:16387: expected value at column 1");
    }

    #[test]
    fn a_bad_line_is_reported_before_a_later_one_that_cannot_be_read() {
        let windows: Vec<_> = LineWindows::new(&b"bad\n\xff\nunread\n"[..], "input").collect();
        let [Ok(first), Err(second)] = &windows[..] else { panic!("a window and an error are expected") };
        assert_eq!(first.len(), 1);
        assert!(second.to_string().starts_with("input:2: "));
    }

    #[test]
    fn blank_lines_are_no_events() {
        assert_eq!(window_sizes(format!("\n{GOOD}\n\u{feff}{GOOD}").as_bytes()).unwrap(), [2]);
        assert!(matches!(window_sizes(b"\n \n").unwrap_err().fact(), Some(StatementError::NoEvents { .. })));
    }
}

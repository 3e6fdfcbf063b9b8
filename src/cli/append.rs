use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek as _, Write as _},
    path::{Path, PathBuf},
};

use ledger_schema::{Body, Draft, DraftError, Entry, StageName, body::Role};
use rayon::prelude::*;
use serde::Deserialize;
use serde_json::{json, value::RawValue};

use super::{CommonOptions, terminal};
use crate::base::{
    error::{Doing as _, Error, Exit, Result},
    os::files,
    text,
};

/// Lines that are checked side by side, and whose events share one sync.
const WINDOW: usize = 16_384;
const WINDOW_BYTES: usize = 16 << 20;
const LONGEST_LINE_BYTES: u64 = 32 << 20;

/// Sign and append events that you state yourself
///
/// Each line is {"kind": …, "body": …}, and may have a "stage". Your own kinds start with "x.". A
/// built-in kind must fit its schema. If any line is bad, none is appended. The events are marked
/// as asserted, and never make a stage count as run.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  echo '{\"kind\": \"x.model.approved\", \"body\": {\"version\": 8}}' | stagelog append"
)]
pub struct AppendArgs {
    /// A file of JSON Lines [default: stdin]
    file: Option<PathBuf>,
    /// The lines are entries that an admitted key has signed, such as the verdicts of `replay --verdicts`
    #[arg(long)]
    signed: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with a kind and a body")]
struct Statement<'a> {
    kind: String,
    #[serde(borrow)]
    body: &'a RawValue,
    stage: Option<StageName>,
}

impl AppendArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let ledger = common.open()?;
        let writer = common
            .writer_as(&ledger, if self.signed { Role::ALL } else { &[Role::Operator, Role::Auditor] })?;
        let (reader, name): (Box<dyn Read>, _) = match self.file.filter(|file| file.as_os_str() != "-") {
            Some(file) => (
                Box::new(File::open(&file).doing("read", &file).map_err(Error::into_bad_input)?),
                file.to_string_lossy().into_owned(),
            ),
            None => (Box::new(io::stdin()), "stdin".to_owned()),
        };
        let appended = match self.signed {
            true => {
                let windows =
                    windows(files::decoded(reader), &name).map(|window| parse(&window?, &name, parse_entry));
                writer.deliver(some(windows.collect::<Result<Vec<_>>>()?.concat(), &name)?)?
            }
            false => writer.append_groups(statements(reader, &name, ledger.objects().scratch())?)?,
        };
        let count = appended.end - appended.start;
        if common.json {
            // A server may have put others' events between ours.
            let events =
                if ledger.is_mirror() { ledger.locked(|locked| Ok(locked.size()))? } else { appended.end };
            terminal::json(
                &json!({ "appended": count, "first": appended.start, "events": events, "run": writer.run() }),
            );
        } else {
            terminal::line(format_args!(
                "appended {}, from index {}",
                text::count(count, "event"),
                appended.start
            ));
        }
        Ok(Exit::Success)
    }
}

/// A line, with its number.
type Numbered = (u64, String);

/// Checks every line before it gives any. All past the first window wait in a file in `scratch`, and are read again.
fn statements(
    reader: impl Read,
    name: &str,
    scratch: &Path,
) -> Result<impl Iterator<Item = Result<Vec<Draft>>>> {
    let (mut first, mut rest) = (Vec::new(), None);
    for window in windows(files::decoded(reader), name) {
        let (drafts, window) =
            window.and_then(|window| Ok((parse(&window, name, parse_statement)?, window)))?;
        if first.is_empty() {
            first = drafts;
            continue;
        }
        let file = match &mut rest {
            Some(file) => file,
            none => none.insert(
                files::create_folder(scratch)
                    .and_then(|()| tempfile::tempfile_in(scratch).doing("write in", scratch))?,
            ),
        };
        file.write_all(String::from_iter(window.into_iter().map(|(_, line)| line)).as_bytes())
            .doing("write in", scratch)?;
    }
    rest.as_mut().map(File::rewind).transpose().doing("read", scratch)?;
    let rest = rest.into_iter().flat_map(move |file| windows(file, name));
    Ok([Ok(some(first, name)?)]
        .into_iter()
        .chain(rest.map(move |window| parse(&window?, name, parse_statement))))
}

fn some<T>(events: Vec<T>, name: &str) -> Result<Vec<T>> {
    let none = || Error::bad_input(format!("{name} holds no events")).old_hint(SHAPE);
    Some(events).filter(|events| !events.is_empty()).ok_or_else(none)
}

fn parse<T: Send>(window: &[Numbered], name: &str, parse: fn(&str) -> Result<Option<T>>) -> Result<Vec<T>> {
    let check = |(number, line): &Numbered| {
        parse(line.trim()).map_err(|error| error.at(format_args!("{name}:{number}")))
    };
    // All are parsed before any is judged, so that the error does not depend on the threads.
    window.par_iter().map(check).collect::<Vec<_>>().into_iter().filter_map(Result::transpose).collect()
}

/// A line that cannot be read is an error of its own, after the window of the lines before it.
fn windows(reader: impl Read, name: &str) -> impl Iterator<Item = Result<Vec<Numbered>>> {
    let mut lines = (1_u64..).zip(lines(BufReader::new(reader))).peekable();
    std::iter::from_fn(move || {
        let (mut window, mut bytes) = (Vec::new(), 0);
        while window.len() < WINDOW && bytes < WINDOW_BYTES {
            match lines.next_if(|(_, line)| line.is_ok() || window.is_empty()) {
                Some((number, Ok(line))) => {
                    bytes += line.len();
                    window.push((number, line));
                }
                Some((number, Err(error))) => return Some(Err(error.at(format_args!("{name}:{number}")))),
                None => break,
            }
        }
        (!window.is_empty()).then_some(Ok(window))
    })
}

/// They end with the first that cannot be read.
fn lines(reader: impl BufRead) -> impl Iterator<Item = Result<String>> {
    let mut open = Some(reader);
    std::iter::from_fn(move || {
        let (mut reader, mut line) = (open.take()?, String::new());
        match reader.by_ref().take(LONGEST_LINE_BYTES + 1).read_line(&mut line) {
            Ok(0) => None,
            Ok(length) if length as u64 > LONGEST_LINE_BYTES => {
                Some(Err(Error::bad_input("the line is longer than 32 MiB")
                    .old_hint("record large data as a stage's output, and refer to it by its digest")))
            }
            Ok(_) => {
                open = Some(reader);
                Some(Ok(line))
            }
            Err(error) => Some(Err(Error::bad_input(error).old_hint("save the file as UTF-8"))),
        }
    })
}

const SHAPE: &str = r#"write each event on one line, as {"kind": "x.…", "body": {…}}"#;

fn parse_entry(line: &str) -> Result<Option<Entry>> {
    let refusal = |error| {
        Error::bad_input(format!("it is not a signed entry: {error}"))
            .old_hint("take the file as it was written")
    };
    (!line.is_empty()).then(|| Entry::parse(line.as_bytes()).map_err(refusal)).transpose()
}

/// `None` for a blank line.
pub fn parse_statement(line: &str) -> Result<Option<Draft>> {
    // Files that are joined with `cat` keep their byte-order marks.
    let line = line.trim_start_matches('\u{feff}');
    if line.is_empty() {
        return Ok(None);
    }
    let Statement { kind, body, stage } = serde_json::from_str(line).map_err(|error| {
        refusal(error).old_hint(if line.starts_with(r#"{"event":"#) {
            "it is signed already; pass --signed"
        } else {
            SHAPE
        })
    })?;
    let draft = Draft::asserted(&kind, body.get()).map_err(|error| match error {
        DraftError::UnknownKind(_) => Error::bad_input(error).suggest(&kind, Body::KINDS),
        DraftError::Body(_) => {
            Error::bad_input(error).old_hint(format!("`stagelog schema {kind}` prints it"))
        }
        _ => refusal(error),
    })?;
    Ok(Some(stage.into_iter().fold(draft, Draft::about)))
}

/// The JSON parser sees one line at a time, so its own line number would mislead.
fn refusal(cause: impl ToString) -> Error {
    Error::bad_input(cause.to_string().replace(" at line 1 column ", " at column "))
}

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::PathBuf,
};

use ledger_schema::{Body, Draft, DraftError, Entry, StageName, body::Role};
use rayon::prelude::*;
use serde::Deserialize;
use serde_json::{json, value::RawValue};

use super::Setting;
use crate::{
    error::{Doing as _, Error, Exit, Result},
    os::files,
    terminal,
};

/// Lines that are checked side by side.
const WINDOW: usize = 16_384;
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
pub struct Append {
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

impl Append {
    pub fn execute(self, setting: &Setting) -> Result<Exit> {
        let ledger = setting.open()?;
        let writer = setting
            .writer_as(&ledger, if self.signed { Role::ALL } else { &[Role::Operator, Role::Auditor] })?;
        let (reader, name): (Box<dyn Read>, _) = match self.file.filter(|file| file.as_os_str() != "-") {
            Some(file) => (
                Box::new(File::open(&file).doing("read", &file).map_err(Error::into_bad_input)?),
                file.to_string_lossy().into_owned(),
            ),
            None => (Box::new(io::stdin()), "stdin".to_owned()),
        };
        let appended = match self.signed {
            true => writer.deliver(read(reader, &name, parse_entry)?)?,
            false => writer.append(read(reader, &name, parse_statement)?)?,
        };
        let count = appended.end - appended.start;
        if setting.json {
            // A server may have put others' events between ours.
            let events =
                if ledger.is_mirror() { ledger.locked(|locked| Ok(locked.size()))? } else { appended.end };
            terminal::json(
                &json!({ "appended": count, "first": appended.start, "events": events, "run": writer.run() }),
            );
        } else {
            terminal::line(format_args!(
                "appended {}, from index {}",
                terminal::count(count, "event"),
                appended.start
            ));
        }
        Ok(Exit::Success)
    }
}

fn read<T: Send>(reader: impl Read, name: &str, parse: fn(&str) -> Result<Option<T>>) -> Result<Vec<T>> {
    let mut lines = (1_u64..).zip(lines(BufReader::new(files::decoded(reader)))).peekable();
    let mut drafts = Vec::new();
    while lines.peek().is_some() {
        let window: Vec<_> = lines.by_ref().take(WINDOW).collect();
        let check = |(number, line): (u64, Result<String>)| {
            line.and_then(|line| parse(line.trim()))
                .map_err(|error| error.at(format_args!("{name}:{number}")))
        };
        for checked in window.into_par_iter().map(check).collect::<Vec<_>>() {
            drafts.extend(checked?);
        }
    }
    if drafts.is_empty() {
        return Err(Error::bad_input(format!("{name} holds no events")).hint(SHAPE));
    }
    Ok(drafts)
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
                    .hint("record large data as a stage's output, and refer to it by its digest")))
            }
            Ok(_) => {
                open = Some(reader);
                Some(Ok(line))
            }
            Err(error) => Some(Err(Error::bad_input(error).hint("save the file as UTF-8"))),
        }
    })
}

const SHAPE: &str = r#"write each event on one line, as {"kind": "x.…", "body": {…}}"#;

fn parse_entry(line: &str) -> Result<Option<Entry>> {
    let refusal = |error| {
        Error::bad_input(format!("it is not a signed entry: {error}")).hint("take the file as it was written")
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
        refusal(error).hint(if line.starts_with(r#"{"event":"#) {
            "it is signed already; pass --signed"
        } else {
            SHAPE
        })
    })?;
    let draft = Draft::asserted(&kind, body.get()).map_err(|error| match error {
        DraftError::UnknownKind(_) => Error::bad_input(error).suggest(&kind, Body::KINDS),
        DraftError::Body(_) => Error::bad_input(error).hint(format!("`stagelog schema {kind}` prints it")),
        _ => refusal(error),
    })?;
    Ok(Some(stage.into_iter().fold(draft, Draft::about)))
}

/// The JSON parser sees one line at a time, so its own line number would mislead.
fn refusal(cause: impl ToString) -> Error {
    Error::bad_input(cause.to_string().replace(" at line 1 column ", " at column "))
}

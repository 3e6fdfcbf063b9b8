//! Turns the notes and metrics that a command has left in its channel into events.

use ledger_schema::Draft;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::Channel;
use crate::{
    base::{error::Result, notice},
    store::objects::Secrets,
};

#[derive(Deserialize)]
struct NoteLine {
    kind: NoteKind,
    body: Map<String, Value>,
}

/// A command has no key of its own, and so may not have any other kind of event signed.
#[derive(Deserialize)]
enum NoteKind {
    #[serde(rename = "x.note")]
    Note,
    #[serde(rename = "x.metric")]
    Metric,
}

/// Returns an asserted event for each line since the last call. A bad line is not worth the stage's failure.
pub(super) fn new_drafts(channel: &mut Channel, secrets: &Secrets) -> Result<Vec<Draft>> {
    let mut drafts = Vec::new();
    for line in channel.new_lines("notes.jsonl")? {
        match draft_of(&line, secrets) {
            Ok(draft) => drafts.push(draft),
            Err(why) => notice::warn(format_args!("a note was left out: {}", secrets.masked(&why))),
        }
    }
    Ok(drafts)
}

fn draft_of(line: &[u8], secrets: &Secrets) -> Result<Draft, String> {
    let NoteLine { kind, mut body } = serde_json::from_slice(line).map_err(|error| error.to_string())?;
    for value in body.values_mut() {
        match value {
            Value::String(text) => *text = secrets.masked(text),
            Value::Number(_) => {}
            _ => return Err("it has more than texts and numbers".to_owned()),
        }
    }
    let kind = match kind {
        NoteKind::Note => "x.note",
        NoteKind::Metric => "x.metric",
    };
    Draft::asserted(kind, &Value::Object(body).to_string()).map_err(|error| error.to_string())
}

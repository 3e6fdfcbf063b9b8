//! `stagelog log`.

use ledger_schema::{KeyId, RunId, StageName, Time};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::value::RawValue;
use stagelog_replay::Logged;

use super::{CommonOptions, exit::Exit, terminal};
use crate::{
    base::{error::Result, notice, text},
    store::ledger::Filter,
    views::summary::summary,
};

/// List the events, oldest first
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog log --stage split --kind split.computed --json")]
pub struct LogArgs {
    /// Only the events of the run whose id starts so
    #[arg(long, value_name = "ID")]
    run: Option<String>,
    /// Only the events about this stage
    #[arg(long, value_name = "NAME")]
    stage: Option<String>,
    /// Only the events of this kind
    #[arg(long)]
    kind: Option<String>,
}

/// One event, as `stagelog log --json` prints it on each line.
#[derive(Serialize, JsonSchema)]
pub struct LogOutput<'a> {
    /// The event's position in the log, from 0.
    index: u64,
    /// The event's kind, such as `stage.finished`.
    kind: &'a str,
    /// When the event was signed, by the signer's clock.
    time: Time,
    /// The run that the event belongs to.
    run: RunId,
    /// The stage that the event is about, if any.
    stage: Option<&'a StageName>,
    /// The key that signed the event.
    keyid: KeyId,
    /// Whether the signer merely states this, and stagelog did not witness it.
    asserted: bool,
    /// The event's body, whose fields depend on its kind.
    #[schemars(with = "serde_json::Value")]
    body: &'a RawValue,
}

impl<'a> From<&'a Logged> for LogOutput<'a> {
    fn from(logged: &'a Logged) -> Self {
        let event = logged.event();
        Self {
            index: logged.index(),
            kind: &event.kind,
            time: event.time,
            run: event.run,
            stage: event.stage.as_ref(),
            keyid: event.keyid,
            asserted: event.asserted,
            body: serde_json::from_str(logged.body_json()).expect("a logged body is JSON"),
        }
    }
}

impl LogArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let filter =
            Filter { run: self.run.as_deref(), stage: self.stage.as_deref(), kind: self.kind.as_deref() };
        let mut listed = 0;
        common.open()?.find(&filter, |page| {
            listed += page.len();
            print_page(&page, common.json);
        })?;
        if listed == 0 {
            notice::note("no event matches");
        }
        Ok(Exit::Success)
    }
}

/// Prints many events with one write, since a log may have millions of them.
fn print_page(page: &[Logged], json: bool) {
    let mut lines = String::new();
    for logged in page {
        if json {
            lines.push_str(&text::json_line(&LogOutput::from(logged)));
        } else {
            lines.push_str(&text::one_line(line(logged)));
            lines.push('\n');
        }
    }
    terminal::raw(lines.as_bytes());
}

fn line(logged: &Logged) -> String {
    let event = logged.event();
    let time = event.time.to_string();
    let asserted = if event.asserted { " (asserted)" } else { "" };
    let stage = match &event.stage {
        Some(stage) => format!(" {stage}:"),
        None => String::new(),
    };
    format!(
        "{:>5}  {time:.19}Z  {:.8}  {:<18}{asserted}{stage} {}",
        logged.index(),
        event.run,
        event.kind,
        summary(logged)
    )
}

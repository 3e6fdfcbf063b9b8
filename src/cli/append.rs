//! `stagelog append`: appends events that the user states, or that were signed elsewhere.

use std::{
    fs::File,
    io::{self, Read},
    path::PathBuf,
};

use ledger_schema::{RunId, body::Role};
use schemars::JsonSchema;
use serde::Serialize;

use super::{CommonOptions, exit::Exit, terminal};
use crate::{
    base::{
        error::{Doing as _, Error, Result},
        text,
    },
    store::statements,
};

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

/// What `stagelog append --json` prints.
#[derive(Serialize, JsonSchema)]
pub struct AppendOutput {
    /// The number of events that were appended.
    appended: u64,
    /// The number of events that the log has with them.
    events: u64,
    /// The index of the first event that was appended.
    first: u64,
    /// The id of this command's run, which the events that it signed carry.
    run: RunId,
}

/// The lines to append.
struct AppendInput {
    reader: Box<dyn Read>,
    /// What messages call the input.
    name: String,
}

impl AppendArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let ledger = common.open()?;
        // Any member may deliver what others have signed.
        let roles = if self.signed { Role::ALL } else { &[Role::Operator, Role::Auditor] };
        let writer = common.writer_as(&ledger, roles)?;
        let input = self.open_input()?;
        let indices = if self.signed {
            statements::append_signed(&writer, input.reader, &input.name)?
        } else {
            statements::append_statements(&writer, input.reader, &input.name)?
        };

        let appended = indices.end - indices.start;
        if common.json {
            // A server may have put others' events between ours.
            let events =
                if ledger.is_mirror() { ledger.locked(|locked| Ok(locked.size()))? } else { indices.end };
            terminal::json(&AppendOutput { appended, events, first: indices.start, run: writer.run() });
        } else {
            terminal::line(format_args!(
                "appended {}, from index {}",
                text::count(appended, "event"),
                indices.start
            ));
        }
        Ok(Exit::Success)
    }

    fn open_input(&self) -> Result<AppendInput> {
        match &self.file {
            Some(path) if path.as_os_str() != "-" => {
                let file = File::open(path).doing("read", path).map_err(Error::into_bad_input)?;
                Ok(AppendInput { reader: Box::new(file), name: path.to_string_lossy().into_owned() })
            }
            _ => Ok(AppendInput { reader: Box::new(io::stdin()), name: "stdin".to_owned() }),
        }
    }
}

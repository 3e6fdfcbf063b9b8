use ledger_schema::{Body, body::event_schema};
use serde_json::Value;

use super::{CommonOptions, terminal};
use crate::{
    base::error::{Error, Exit, Result},
    pipeline,
};

/// List the built-in kinds of event, or print the JSON Schema of one
///
/// With --json and no kind, it prints all schemas, by kind.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  stagelog schema split.computed\n  stagelog schema --pipeline > stagelog.schema.json"
)]
pub struct SchemaArgs {
    /// The kind of event
    kind: Option<String>,
    /// Print the JSON Schema of stagelog.toml instead, for editors
    #[arg(long, conflicts_with = "kind")]
    pipeline: bool,
}

impl SchemaArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        match self.kind {
            Some(kind) => {
                let unknown = || {
                    Error::bad_input(format!("{kind:?} is not a built-in kind"))
                        .suggest(&kind, Body::KINDS.iter().chain(&["--pipeline"]))
                };
                terminal::raw(format!("{:#}\n", event_schema(&kind).ok_or_else(unknown)?).as_bytes());
            }
            None if self.pipeline => terminal::raw(format!("{:#}\n", pipeline::schema()).as_bytes()),
            None if common.json => {
                terminal::json(&Body::KINDS.iter().map(|&kind| (kind, event_schema(kind))).collect::<Value>())
            }
            None => Body::KINDS.iter().for_each(terminal::line),
        }
        Ok(Exit::Success)
    }
}

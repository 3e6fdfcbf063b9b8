//! `stagelog schema`: prints the JSON Schemas of events, of the pipeline file and of each command's JSON.

use std::collections::BTreeMap;

use ledger_schema::{Body, body::event_schema};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::{CommonOptions, exit::Exit, hints::closest, outputs, terminal};
use crate::{
    base::error::{ErrorKind, Fact, Hint, Result},
    pipeline,
};

/// List the built-in kinds of event, or print the JSON Schema of one
///
/// With --json and no kind, it prints all schemas, by kind.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  stagelog schema split.computed\n  stagelog schema --pipeline > stagelog.schema.json\n  \
                  stagelog schema --output replay"
)]
pub struct SchemaArgs {
    /// The kind of event
    kind: Option<String>,
    /// Print the JSON Schema of stagelog.toml instead, for editors
    #[arg(long, conflicts_with = "kind")]
    pipeline: bool,
    /// Print the JSON Schema of what a command prints under --json instead. With no name, list the names
    #[arg(long, value_name = "NAME", conflicts_with_all = ["kind", "pipeline"])]
    output: Option<Option<String>>,
}

/// The JSON Schema of each built-in kind of event, by that kind.
#[derive(Serialize, JsonSchema)]
pub struct EventSchemasOutput(BTreeMap<&'static str, Option<Value>>);

impl SchemaArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        if let Some(kind) = self.kind {
            let schema = event_schema(&kind).ok_or(UnknownSchema::Kind { kind })?;
            print_schema(&schema);
        } else if let Some(Some(name)) = self.output {
            let schema = outputs::schema(&name).ok_or(UnknownSchema::Output { name })?;
            print_schema(schema.as_value());
        } else if self.output.is_some() {
            print_names(outputs::NAMES);
        } else if self.pipeline {
            print_schema(&pipeline::schema());
        } else if common.json {
            let schemas = Body::KINDS.iter().map(|&kind| (kind, event_schema(kind))).collect();
            terminal::json(&EventSchemasOutput(schemas));
        } else {
            print_names(Body::KINDS);
        }
        Ok(Exit::Success)
    }
}

fn print_schema(schema: &Value) {
    terminal::raw(format!("{schema:#}\n").as_bytes());
}

fn print_names(names: &[&str]) {
    for name in names {
        terminal::line(name);
    }
}

#[derive(Debug, thiserror::Error)]
enum UnknownSchema {
    #[error("{kind:?} is not a built-in kind")]
    Kind { kind: String },
    #[error("no command's JSON has the name {name:?}")]
    Output { name: String },
}

impl Fact for UnknownSchema {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

impl Hint for UnknownSchema {
    fn hint(&self) -> Option<String> {
        match self {
            Self::Kind { kind } => closest(kind, &[Body::KINDS, &["--pipeline"]].concat()),
            Self::Output { name } => closest(name, outputs::NAMES),
        }
    }
}

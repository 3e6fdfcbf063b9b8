//! `stagelog status`, which says which stages are up to date, and why the others are not.

use std::path::PathBuf;

use ledger_schema::StageName;
use schemars::JsonSchema;
use serde::Serialize;

use super::{CommonOptions, common, exit::Exit, terminal};
use crate::{
    base::{error::Result, notice},
    pipeline,
    views::tone::Tone,
};

/// The width of the first column, in reports that have a line for each stage.
pub const WIDTH: usize = 10;
/// How many of a stage's reasons are printed without `--json`.
const MOST_REASONS: usize = 20;

/// Say which stages are up to date, and why the others would rerun
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog status --json")]
pub struct StatusArgs {
    /// Only these stages
    #[arg(value_name = "STAGE")]
    stages: Vec<String>,
    /// A pipeline file, besides those that were run [default: the nearest stagelog.toml upward]
    #[arg(short, long)]
    file: Option<PathBuf>,
}

/// What `stagelog status --json` prints.
#[derive(Serialize, JsonSchema)]
pub struct StatusOutput {
    /// The stages of each pipeline in its order, and then the other recorded stages.
    stages: Vec<StageStatusOutput>,
}

/// How one stage stands against its last run.
#[derive(Serialize, JsonSchema)]
struct StageStatusOutput {
    /// The stage's name.
    name: StageName,
    /// Why the stage would run, or may.
    reasons: Vec<String>,
    /// One of `up-to-date`, `running`, `stale` and `waiting`.
    state: &'static str,
}

impl StatusArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let file = common::pipeline_file(self.file.as_deref())?;
        let file = file.as_deref();
        let ledger_folder = common.ledger_folder(file)?;
        // A pipeline has a status before its first run. Without one, there must be a ledger to report on.
        let ledger = match file {
            Some(_) => common.find_at(&ledger_folder)?,
            None => Some(common.open_at(&ledger_folder)?),
        };
        let project = common::project(file, &ledger_folder)?;
        let standings = pipeline::status(ledger.as_ref(), &project, &self.stages, |declared| {
            common::pipelines(file, declared, &project)
        })?;

        let mut stages = Vec::new();
        for (name, standing) in standings {
            stages.push(StageStatusOutput { name, reasons: standing.reasons(), state: standing.word() });
        }
        if common.json {
            terminal::json(&StatusOutput { stages });
        } else if stages.is_empty() {
            notice::note("the ledger has no stages yet");
        } else {
            for stage in &stages {
                print(&stage.name, stage.state, &stage.reasons);
            }
        }
        Ok(Exit::Success)
    }
}

/// Prints a stage's line, which starts with `word`, and below it the first of its reasons.
pub fn print(name: &StageName, word: &str, reasons: &[String]) {
    let tone = if word == "up-to-date" { Tone::Neutral } else { Tone::Doubtful };
    terminal::verdict(tone, word, WIDTH, name);
    let indent = " ".repeat(WIDTH + 3);
    for reason in reasons.iter().take(MOST_REASONS) {
        terminal::line(format_args!("{indent}{reason}"));
    }
    if reasons.len() > MOST_REASONS {
        let more = reasons.len() - MOST_REASONS;
        terminal::line(format_args!("{indent}and {more} more, which --json lists"));
    }
}

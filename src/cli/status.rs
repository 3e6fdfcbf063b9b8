use std::path::PathBuf;

use ledger_schema::{StageName, body::PipelineDeclared};
use serde_json::json;
use stagelog_replay::freshness::Reason;

use super::{CommonOptions, common, terminal};
use crate::{
    base::{
        error::{Exit, Result},
        notice,
        project::Project,
    },
    pipeline::{Inspector, Pipeline, Standing},
    stage::{RunOptions, Workspace},
    store::ledger::Ledger,
    views::tone::Tone,
};

/// Of the first column, in reports with a line for each stage.
pub const WIDTH: usize = 10;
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

impl StatusArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let file = common::pipeline_file(self.file.as_deref())?;
        let folder = common.ledger_folder(file.as_deref())?;
        let ledger = if file.is_some() { common.find_at(&folder)? } else { Some(common.open_at(&folder)?) };
        let project = common::project(file.as_deref(), &folder)?;
        let mut standings = standings(ledger.as_ref(), &project, &RunOptions::default(), |declared| {
            common::pipelines(file.as_deref(), declared, &project)
        })?;
        if let Some(unknown) =
            self.stages.iter().find(|&named| standings.iter().all(|(name, _)| name.as_str() != named))
        {
            let known = standings.iter().map(|(name, _)| name.as_str());
            return Err(crate::base::error::Error::bad_input(format!("there is no stage {unknown:?}"))
                .suggest(unknown, known));
        }
        standings.retain(|(name, _)| {
            self.stages.is_empty() || self.stages.iter().any(|named| named == name.as_str())
        });

        if common.json {
            let stages = standings.iter().map(|(name, standing)| json!({ "name": name, "state": standing.word(), "reasons": standing.reasons() }));
            terminal::json(&json!({ "stages": stages.collect::<Vec<_>>() }));
        } else if standings.is_empty() {
            notice::note("the ledger has no stages yet");
        } else {
            standings.iter().for_each(|(name, standing)| print(name, standing.word(), &standing.reasons()));
        }
        Ok(Exit::Success)
    }
}

/// Surveys the pipelines that `load` picks, given those that were run. No ledger need exist.
pub fn standings<P: AsRef<[Pipeline]>>(
    ledger: Option<&Ledger>,
    project: &Project,
    run_options: &RunOptions,
    load: impl FnOnce(&[PipelineDeclared]) -> Result<P>,
) -> Result<Vec<(StageName, Standing)>> {
    let Some(ledger) = ledger else {
        let pipelines = load(&[])?;
        let names = pipelines.as_ref().iter().flat_map(Pipeline::names);
        return Ok(names.map(|name| (name.clone(), Standing::Stale(vec![Reason::NeverRan]))).collect());
    };
    let (declared, history) = ledger.locked(|locked| Ok((locked.pipelines()?, locked.stages()?)))?;
    Inspector { workspace: &Workspace::live(project, ledger), ledger, run_options }
        .survey(load(&declared)?.as_ref(), &history)
}

pub fn print(name: &StageName, word: &str, reasons: &[String]) {
    let tone = if word == "up-to-date" { Tone::Neutral } else { Tone::Doubtful };
    terminal::verdict(tone, word, WIDTH, name);
    reasons
        .iter()
        .take(MOST_REASONS)
        .for_each(|reason| terminal::line(format_args!("{:WIDTH$}   {reason}", "")));
    if reasons.len() > MOST_REASONS {
        terminal::line(format_args!(
            "{:WIDTH$}   and {} more, which --json lists",
            "",
            reasons.len() - MOST_REASONS
        ));
    }
}

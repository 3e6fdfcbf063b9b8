//! `stagelog status`, which says which stages are up to date, and why the others are not.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use ledger_schema::StageName;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;
use stagelog_replay::{history::Stage, steps::RecordedSteps};

use super::{
    CommonOptions, common,
    exit::Exit,
    set_aside::{self, SetAsideOutput},
    terminal,
};
use crate::{
    base::{error::Result, notice, text},
    pipeline::{self, ProjectStatus, StageRemarks},
    stage::Workspace,
    views::{runs, steps, tone::Tone},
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
    /// Read every file, even if its size, times and inode say that it is unchanged
    #[arg(long)]
    rehash: bool,
}

/// What `stagelog status --json` prints.
#[derive(Serialize, JsonSchema)]
pub struct StatusOutput {
    /// The files and folders that were set aside. It is absent if there are none.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    set_aside: Vec<SetAsideOutput>,
    /// The stages of each pipeline in its order, and then the other recorded stages.
    stages: Vec<StageStatusOutput>,
}

/// How one stage stands against its last run.
#[derive(Serialize, JsonSchema)]
struct StageStatusOutput {
    /// How its programs and Python packages differ from those of its last run. It is absent if they do not.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    environment_changes: Vec<String>,
    /// The stage's name.
    name: StageName,
    /// What lies in the stage's folders and is hidden by an exclude. It is absent if nothing is.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    not_checked: Vec<String>,
    /// The values that its parameters have now. It is absent if it has none.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    params: BTreeMap<String, Value>,
    /// Why the stage would run, or may.
    reasons: Vec<String>,
    /// One of `up-to-date`, `running`, `stale`, `waiting` and `frozen`.
    state: &'static str,
    /// The steps of the stage's last success. It is absent unless they were watched.
    #[serde(skip_serializing_if = "Option::is_none")]
    steps: Option<StepStandingOutput>,
    /// What went wrong in the stage's last success without failing it. It is absent if nothing did.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    warnings: Vec<String>,
}

/// The steps of a run, and what all spot checks of it have found together.
#[derive(Serialize, JsonSchema)]
struct StepStandingOutput {
    /// The first step, and the step after the last, of each span that has failed a check.
    failed_spans: Vec<[u64; 2]>,
    /// How many steps can be checked.
    recorded: u64,
    /// How many keys have signed spot checks.
    signers: usize,
    /// How many steps lie in the spans that have passed.
    spot_checked: u64,
    /// How many of those have passed a check by someone other than the run's signer.
    spot_checked_by_others: u64,
    /// The same in words.
    summary: String,
}

impl StepStandingOutput {
    fn of(stage: &Stage) -> Option<Self> {
        let run = stage.success.as_ref()?;
        let checks = &stage.spot_checks;
        Some(Self {
            failed_spans: checks.failed.iter().map(|span| [span.from, span.to]).collect(),
            recorded: RecordedSteps::of(run)?.unwrap_or_default().count(),
            signers: checks.signers.len(),
            spot_checked: checks.passed_steps(),
            spot_checked_by_others: checks.passed_by_others.iter().map(|span| span.steps()).sum(),
            summary: steps::standing(run, checks)?,
        })
    }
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
        let ProjectStatus { standings, mut environment_changes, mut parameters, history } =
            pipeline::status(ledger.as_ref(), &project, &self.stages, self.rehash, |declared| {
                common::pipelines(file, declared, &project)
            })?;

        let mut remarks = BTreeMap::new();
        let mut shelved = Vec::new();
        if let Some(ledger) = &ledger {
            let listed = standings.iter().map(|(name, _)| name).collect();
            remarks = remarks_on(&listed, &history, &Workspace::live(&project, ledger));
            shelved = ledger.set_aside();
        }
        let mut stages = Vec::new();
        for (name, standing) in standings {
            let (StageRemarks { warnings, hidden }, steps) = remarks.remove(&name).unwrap_or_default();
            let reasons = standing.reasons();
            stages.push(StageStatusOutput {
                environment_changes: environment_changes.remove(&name).unwrap_or_default(),
                params: runs::parameter_values(&parameters.remove(&name).unwrap_or_default()),
                name,
                not_checked: hidden,
                reasons,
                state: standing.word(),
                steps,
                warnings,
            });
        }

        if common.json {
            terminal::json(&StatusOutput {
                set_aside: shelved.iter().map(SetAsideOutput::of).collect(),
                stages,
            });
            return Ok(Exit::Success);
        }
        if stages.is_empty() {
            notice::note("the ledger has no stages yet");
        }
        for stage in &stages {
            print(&stage.name, stage.state, &stage.reasons);
            print_remarks(stage);
        }
        set_aside::note(&shelved, &project);
        Ok(Exit::Success)
    }
}

fn remarks_on(
    names: &BTreeSet<&StageName>,
    history: &[Stage],
    workspace: &Workspace,
) -> BTreeMap<StageName, (StageRemarks, Option<StepStandingOutput>)> {
    let mut remarks = BTreeMap::new();
    for stage in history {
        if let Some(last_run) = &stage.success
            && names.contains(&stage.name)
        {
            remarks.insert(
                stage.name.clone(),
                (StageRemarks::of(last_run, workspace), StepStandingOutput::of(stage)),
            );
        }
    }
    remarks
}

fn print_remarks(stage: &StageStatusOutput) {
    let indent = " ".repeat(WIDTH + 3);
    if !stage.params.is_empty() {
        let values = runs::values_in_words(&stage.params);
        terminal::line(format_args!("{indent}with {}", text::abridged(&text::some_of(&values, 8), 400)));
    }
    if !stage.environment_changes.is_empty() {
        let line = format!("its environment changed: {}", text::some_of(&stage.environment_changes, 5));
        // A stage that tracks its environment has this among its reasons.
        if !stage.reasons.contains(&line) {
            terminal::line(format_args!("{indent}{line}"));
        }
    }
    if let Some(steps) = &stage.steps {
        terminal::line(format_args!("{indent}{}", steps.summary));
    }
    for warning in &stage.warnings {
        terminal::line(format_args!("{indent}warning: when it last ran, {warning}"));
    }
    if !stage.not_checked.is_empty() {
        let hidden = text::some_of(&stage.not_checked, 5);
        terminal::line(format_args!("{indent}not checked, because `exclude` hides it: {hidden}"));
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

//! `stagelog snapshot write` and `stagelog snapshot check`.

use std::path::PathBuf;

use ledger_schema::{StageName, StagePath};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;
use stagelog_replay::{history, snapshot::render};

use super::{CommonOptions, ci_flags::Reports, common, exit::Exit, status, terminal};
use crate::{
    audit::audited,
    base::{error::Result, notice, text},
    rerun::{
        snapshot,
        snapshot::{
            OutdatedStage, OutputFiles, ProjectionComparison, SnapshotComparison, SnapshotSubject,
            UncheckedOutput,
        },
    },
    stage::Workspace,
    store::ledger::Ledger,
    views::{
        ci::{Case, Status},
        tone::Tone,
    },
};

/// Write the projections to files for git, or compare them with those files
#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  stagelog run && stagelog snapshot check")]
pub enum SnapshotArgs {
    /// Write the projections, which are the same on every machine
    #[command(after_help = "Example:\n  stagelog snapshot write && git add snapshots")]
    Write(SnapshotPlace),
    /// Fail if the projections differ from the files, or if a stage is stale
    #[command(after_help = "Example:\n  stagelog snapshot check --junit snapshot.xml")]
    Check {
        #[command(flatten)]
        place: SnapshotPlace,
        #[command(flatten)]
        reports: Reports,
    },
}

#[derive(clap::Args)]
pub struct SnapshotPlace {
    /// The snapshot's folder [default: snapshots/ in the project]
    dir: Option<PathBuf>,
    /// A pipeline file, besides those that were run [default: the nearest stagelog.toml upward]
    #[arg(short, long)]
    file: Option<PathBuf>,
}

/// What `stagelog snapshot write --json` prints.
#[derive(Serialize, JsonSchema)]
pub struct SnapshotWriteOutput {
    /// The names of the files that were written.
    files: Vec<String>,
    /// The snapshot's folder.
    folder: String,
}

/// What `stagelog snapshot check --json` prints.
#[derive(Serialize, JsonSchema)]
pub struct SnapshotCheckOutput<'a> {
    /// The places in which the ledger differs from the snapshot.
    differences: Vec<SnapshotDifferenceOutput<'a>>,
    /// The outputs of which the check says nothing.
    not_checked: Vec<UncheckedPathOutput<'a>>,
    /// Whether nothing differs and every stage is up to date.
    ok: bool,
    /// The stages that are not up to date.
    stale: Vec<OutdatedStageOutput<'a>>,
    /// What a pass rests on that is no rounding, and which contracts leave nothing to compare.
    warnings: &'a [String],
}

/// An output of which the check says nothing.
#[derive(Serialize, JsonSchema)]
struct UncheckedPathOutput<'a> {
    /// The output's path.
    path: &'a StagePath,
    /// Why it was not checked.
    reason: &'a str,
    /// The stage that wrote it.
    stage: &'a StageName,
}

/// One place in which the ledger differs from the snapshot.
#[derive(Serialize, JsonSchema)]
struct SnapshotDifferenceOutput<'a> {
    /// The name of the snapshot's file.
    file: &'a str,
    /// The value that the ledger gives, or null if it has none.
    ledger: Option<&'a Value>,
    /// The keys that lead to the value.
    path: &'a [String],
    /// The value that the snapshot has, or null if it has none.
    snapshot: Option<&'a Value>,
}

/// A stage that is not up to date.
#[derive(Serialize, JsonSchema)]
struct OutdatedStageOutput<'a> {
    /// The stage's name.
    name: &'a StageName,
    /// Why it is not up to date.
    reasons: Vec<String>,
}

impl<'a> SnapshotCheckOutput<'a> {
    fn of(comparison: &'a SnapshotComparison<'_>) -> Self {
        let mut differences = Vec::new();
        for projection in &comparison.projections {
            for difference in &projection.differences {
                differences.push(SnapshotDifferenceOutput {
                    file: &projection.file_name,
                    ledger: difference.ledger.as_ref(),
                    path: &difference.path,
                    snapshot: difference.snapshot.as_ref(),
                });
            }
        }
        let stale = comparison
            .outdated
            .iter()
            .map(|stage| OutdatedStageOutput { name: &stage.name, reasons: stage.standing.reasons() })
            .collect();
        let not_checked = comparison
            .unchecked
            .iter()
            .map(|UncheckedOutput { stage, path, reason }| UncheckedPathOutput { path, reason, stage })
            .collect();
        Self {
            differences,
            not_checked,
            ok: comparison.failure().is_none(),
            stale,
            warnings: &comparison.warnings,
        }
    }
}

impl SnapshotArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        match self {
            Self::Write(place) => write(&place.survey(common)?, common.json),
            Self::Check { place, reports } => {
                reports.around("snapshot check", |cases| check(&place.survey(common)?, common.json, cases))
            }
        }
    }
}

/// A project as it is now, and the folder of its snapshot.
struct SurveyedProject {
    folder: PathBuf,
    subject: SnapshotSubject,
    ledger: Ledger,
    live: Workspace,
}

impl SnapshotPlace {
    fn survey(&self, common: &CommonOptions) -> Result<SurveyedProject> {
        let file = common::pipeline_file(self.file.as_deref())?;
        let ledger = common.open_at(&common.ledger_folder(file.as_deref())?)?;
        let project = common::project(file.as_deref(), ledger.folder())?;
        let (_, store) = audited::history(&ledger, None, None)?;
        let pipelines = common::pipelines(file.as_deref(), &history::pipelines(&store)?, &project)?;
        let stages = history::stages(&store)?;
        let live = Workspace::live(&project, &ledger);
        let subject = SnapshotSubject::survey(stages, &pipelines, &live, &ledger)?;
        let folder = self.dir.clone().unwrap_or_else(|| project.root().join("snapshots"));
        Ok(SurveyedProject { folder, subject, ledger, live })
    }
}

fn write(project: &SurveyedProject, json: bool) -> Result<Exit> {
    let SurveyedProject { folder, subject, ledger, .. } = project;
    let files = snapshot::write(folder, &subject.runs, ledger.objects())?;
    if json {
        terminal::json(&SnapshotWriteOutput { files, folder: folder.to_string_lossy().into_owned() });
    } else {
        let stages = text::count(subject.runs.len(), "stage");
        terminal::line(format_args!("wrote {stages} to {}", folder.display()));
    }
    if !subject.outdated.is_empty() {
        let names: Vec<_> = subject.outdated.iter().map(|stage| &stage.name).collect();
        notice::warn(format_args!(
            "a check will fail until these are up to date: {}",
            text::some_of(&names, 10)
        ));
    }
    Ok(Exit::Success)
}

fn check(project: &SurveyedProject, json: bool, cases: &mut Vec<Case>) -> Result<Exit> {
    let SurveyedProject { folder, subject, ledger, live } = project;
    let files = OutputFiles { objects: ledger.objects(), live };
    let comparison = snapshot::check(folder, subject, files, |projection| cases.push(case_of(projection)))?;
    for OutdatedStage { name, standing } in comparison.outdated {
        cases.push(Case::new(name, Status::Failed, standing.word()).with(standing.reasons()));
    }
    for UncheckedOutput { stage, path, reason } in &comparison.unchecked {
        cases.push(Case::new(format!("{stage}: {path}"), Status::Skipped, "not checked").with([reason]));
    }
    for warning in &comparison.warnings {
        notice::warn(warning);
        cases.push(Case::new(warning, Status::Skipped, "caveat"));
    }
    if json {
        terminal::json(&SnapshotCheckOutput::of(&comparison));
    } else {
        print_comparison(&comparison);
    }
    if let Some(failure) = comparison.failure() {
        notice::error(&failure.into());
        return Ok(Exit::Failed);
    }
    if !json {
        let stages = text::count(subject.runs.len(), "stage");
        terminal::verdict(Tone::Good, "ok", 0, format_args!("{stages} as in {}", folder.display()));
    }
    Ok(Exit::Success)
}

fn case_of(projection: &ProjectionComparison) -> Case {
    if projection.differences.is_empty() {
        return Case::new(&projection.file_name, Status::Passed, "equal");
    }
    let shown = |value: &Option<Value>| value.as_ref().map_or("nothing".to_owned(), Value::to_string);
    let details = projection.differences.iter().map(|difference| {
        format!(
            "{}: {} → {}",
            difference.path.join(" > "),
            shown(&difference.snapshot),
            shown(&difference.ledger)
        )
    });
    Case::new(&projection.file_name, Status::Failed, "differs").with(details)
}

fn print_comparison(comparison: &SnapshotComparison<'_>) {
    for OutdatedStage { name, standing } in comparison.outdated {
        status::print(name, standing.word(), &standing.reasons());
    }
    for projection in &comparison.projections {
        for difference in &projection.differences {
            terminal::line(format_args!("{}: {}", projection.file_name, difference.path.join(" > ")));
            print_value(Tone::Bad, "  -", difference.snapshot.as_ref());
            print_value(Tone::Good, "  +", difference.ledger.as_ref());
        }
    }
    for UncheckedOutput { stage, path, reason } in &comparison.unchecked {
        terminal::verdict(Tone::Doubtful, "not checked", 0, format_args!("{path} of {stage}: {reason}"));
    }
}

fn print_value(tone: Tone, sign: &str, value: Option<&Value>) {
    let Some(value) = value else { return };
    for line in render(value).lines() {
        terminal::verdict(tone, sign, 0, line);
    }
}

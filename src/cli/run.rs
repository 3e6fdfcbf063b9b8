//! `stagelog run`, which brings the stages of a pipeline up to date.

use std::{
    io::IsTerminal as _,
    num::NonZeroUsize,
    path::{Path, PathBuf},
};

use ledger_schema::{RunId, StageName};
use schemars::JsonSchema;
use serde::Serialize;

use super::{CommonOptions, common, exit::Exit, status, terminal};
use crate::{
    base::{
        error::{ErrorKind, Fact, Hint, Result},
        notice,
        notice::Activity,
        os::signals,
        text,
    },
    host::{runners::Echo, slurm::JobFailure},
    pipeline,
    pipeline::{
        MixedVersions, Observer, Pipeline, PipelineRun, RunSummary, StageForecast, StageOrder, StageOutcome,
        StageSummary, TriedAssignment,
    },
    stage::{Job, RunOptions, Workspace},
    store::ledger::Ledger,
    views::tone::Tone,
};

/// Run the stages of a pipeline that are not up to date
///
/// A stage is skipped only after its spec, inputs and outputs are checked against its last run.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  stagelog run --jobs 4 split\n  stagelog run --set train.lr=0.01\n  stagelog run --on slurm --sbatch=--account=lab"
)]
pub struct RunArgs {
    /// Run only these stages, and those that they need
    #[arg(value_name = "STAGE")]
    stages: Vec<String>,
    /// The pipeline file [default: the nearest stagelog.toml upward]
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// Run the named stages, or all, even if they are up to date
    #[arg(long)]
    force: bool,
    /// Try a value of a parameter, or values of a sweep's axis, and leave the files as they are
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<TriedAssignment>,
    /// Read every file, even if its size, times and inode say that it is unchanged
    #[arg(long)]
    rehash: bool,
    /// Move a partial candidate, or an installed version that is not stagelog's, out of the way
    #[arg(long)]
    set_aside: bool,

    /// Pin the image that a tag has moved to
    #[arg(long)]
    follow_tags: bool,

    /// Lock a protocol anew that has changed since its lock; `verify` flags that for ever
    #[arg(long)]
    relock: bool,
    /// Say what would run, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// How many stages may run at once [default: 1, or the points of a sweep that fit; on Slurm, any number]
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
    /// Where the stages run
    #[arg(long, value_name = "WHERE", default_value = "local")]
    on: RunLocation,
    #[command(flatten)]
    slurm: super::placement::Slurm,
    #[command(flatten)]
    device: super::placement::DeviceArgs,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum RunLocation {
    /// On this host
    Local,
    /// Each as a job. Ctrl-C cancels them, and a command that is started again picks them up
    Slurm,
}

/// What `stagelog run --json` prints.
#[derive(Serialize, JsonSchema)]
pub struct RunOutput<'a> {
    /// The files that were changed between two stages that both read them. It is absent if there are none.
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    mixed: &'a [MixedVersions],
    /// The id of this run.
    run: RunId,
    /// The stages that were asked for and those that they need, in the pipeline's order.
    stages: Vec<RunStageOutput>,
}

/// How one stage of a run ended.
#[derive(Serialize, JsonSchema)]
struct RunStageOutput {
    /// The stage's Slurm job. It is absent if the stage had none.
    #[serde(skip_serializing_if = "Option::is_none")]
    job: Option<RunJobOutput>,
    /// The stage's name.
    name: StageName,
    /// One of `ran`, `reused`, `up-to-date`, `frozen`, `failed` and `blocked`.
    outcome: &'static str,
    /// Why the stage failed or was blocked. It is empty if the stage succeeded.
    reasons: Vec<String>,
}

/// The Slurm job of a stage.
#[derive(Serialize, JsonSchema)]
struct RunJobOutput {
    /// Slurm's id of the job.
    id: String,
    /// Why the job gave no answer: `node-lost`, `timed-out`, `cancelled`, `preempted`, `out-of-memory` or
    /// `no-answer`. It is null if the job answered.
    #[serde(rename = "mishap")]
    #[schemars(with = "Option<String>")]
    job_failure: Option<JobFailure>,
}

/// What `stagelog run --dry-run --json` prints.
#[derive(Serialize, JsonSchema)]
pub struct DryRunOutput {
    /// Always true.
    dry_run: bool,
    /// The stages that were asked for and those that they need, in the pipeline's order.
    stages: Vec<StageForecast>,
}

#[derive(Debug, thiserror::Error)]
#[error("there is no {} here or above", pipeline::FILE_NAME)]
struct NoPipelineToRun;

impl Fact for NoPipelineToRun {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

impl Hint for NoPipelineToRun {
    fn hint(&self) -> Option<String> {
        Some("write one, or name a pipeline file with -f".into())
    }
}

/// The pipeline to run, and where its ledger is or will be.
pub struct PipelineToRun {
    pub pipeline: Pipeline,
    pub ledger_folder: PathBuf,
}

impl PipelineToRun {
    /// Loads the file that was named, or else the nearest.
    pub fn find(named: Option<&Path>, common: &CommonOptions) -> Result<Self> {
        let file = common::pipeline_file(named)?.ok_or(NoPipelineToRun)?;
        let ledger_folder = common.ledger_folder(Some(&file))?;
        let project = common::project(Some(&file), &ledger_folder)?;
        Ok(Self { pipeline: Pipeline::load(&file, &project)?, ledger_folder })
    }
}

impl RunArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        // A Slurm job is this same command, started again with a ticket.
        let Some(ticket) = common.ticket() else { return self.run(common) };
        // The submitter reports the answer. Slurm goes by the exit code, and so cancels the jobs that need this one.
        match ticket.serve(|order: StageOrder| self.run_as_slurm_job(&order, common)) {
            Ok(outcome) if outcome.succeeded() => Ok(Exit::Success),
            _ => Ok(Exit::Failed),
        }
    }

    fn run(&self, common: &CommonOptions) -> Result<Exit> {
        let on_slurm = self.slurm.check(self.on == RunLocation::Slurm)?;
        let PipelineToRun { pipeline, ledger_folder } = self.load(common)?;
        let selected = pipeline.select(&self.stages)?;
        let device_options = if on_slurm { self.device.unchecked() } else { self.device.run_options()? };
        let run_options = self.run_options(&pipeline, device_options);

        if self.dry_run {
            let ledger = common.find_at(&ledger_folder)?;
            let workspace = match &ledger {
                Some(ledger) => self.workspace(&pipeline, ledger)?,
                None => Workspace::beside(&pipeline.project),
            };
            print_forecast(
                pipeline.forecast(&selected, ledger.as_ref(), &workspace, &run_options)?,
                common.json,
            );
            return Ok(Exit::Success);
        }

        let cluster = if on_slurm { Some(self.slurm.connect(pipeline.project.root())?) } else { None };
        let ledger = common.open_or_create(&ledger_folder)?;
        let writer = common.writer(&ledger)?;
        let workspace = self.workspace(&pipeline, &ledger)?;
        let run = PipelineRun {
            pipeline: &pipeline,
            recorder: pipeline::recorder(&writer, &workspace, &run_options),
            observer: &RunPrinter { prints_outcomes: !common.json },
        };
        signals::watch()?;
        let summary = run.run(&selected, cluster.as_ref(), self.jobs)?;
        workspace.save_stat_cache();

        if common.json {
            let stages = summary.stages.iter().map(RunStageOutput::of).collect();
            terminal::json(&RunOutput { mixed: &summary.mixed, run: writer.run(), stages });
        }
        warn_of_mixed_versions(&summary.mixed);
        if let Some(unmet) = &summary.unmet {
            notice::error(unmet);
        }
        Ok(exit_of(&summary))
    }

    fn run_as_slurm_job(&self, order: &StageOrder, common: &CommonOptions) -> Result<StageOutcome> {
        let PipelineToRun { pipeline, ledger_folder } = self.load(common)?;
        let run_options = self.run_options(&pipeline, self.device.run_options()?);
        let ledger = common.open_at(&ledger_folder)?;
        let writer = common.writer(&ledger)?.in_run(order.run);
        let workspace = self.workspace(&pipeline, &ledger)?;
        let run = PipelineRun {
            pipeline: &pipeline,
            recorder: pipeline::recorder(&writer, &workspace, &run_options),
            observer: &RunPrinter { prints_outcomes: false },
        };
        run.run_order(order)
    }

    fn load(&self, common: &CommonOptions) -> Result<PipelineToRun> {
        let found = PipelineToRun::find(self.file.as_deref(), common)?;
        Ok(PipelineToRun { pipeline: found.pipeline.trying(&self.set)?, ..found })
    }

    fn workspace(&self, pipeline: &Pipeline, ledger: &Ledger) -> Result<Workspace> {
        let mut workspace = Workspace::live(&pipeline.project, ledger).with_stat_cache(ledger, self.rehash);
        pipeline.cover_files(&mut workspace, ledger.objects())?;
        Ok(workspace)
    }

    /// Adds this command's own flags to those about the device.
    fn run_options(&self, pipeline: &Pipeline, device_options: RunOptions) -> RunOptions {
        RunOptions {
            forced: if self.force { pipeline.named(&self.stages) } else { Vec::new() },
            set_aside: self.set_aside,
            follow_tags: self.follow_tags,
            relock: self.relock,
            ..device_options
        }
    }
}

impl RunStageOutput {
    fn of(stage: &StageSummary) -> Self {
        let job = stage
            .slurm_job
            .as_ref()
            .map(|job| RunJobOutput { id: job.id.clone(), job_failure: job.job_failure });
        Self {
            job,
            name: stage.name.clone(),
            outcome: stage.outcome.word(),
            reasons: Vec::from_iter(stage.outcome.reason()),
        }
    }
}

fn warn_of_mixed_versions(mixed: &[MixedVersions]) {
    const MOST_FILES: usize = 5;
    for file in mixed.iter().take(MOST_FILES) {
        notice::warn(file);
    }
    if mixed.len() > MOST_FILES {
        notice::warn(format_args!(
            "the same holds for {} more, which --json lists",
            mixed.len() - MOST_FILES
        ));
    }
    if !mixed.is_empty() {
        notice::note("`stagelog run` reruns the stages that read the older version");
    }
}

/// Returns the gravest exit that any part of a run calls for.
fn exit_of(summary: &RunSummary) -> Exit {
    let mut exit = match &summary.unmet {
        Some(unmet) => Exit::from(unmet.kind()),
        None => Exit::Success,
    };
    for stage in &summary.stages {
        if let StageOutcome::Failed(error) = &stage.outcome {
            exit = exit.max(error.kind().into());
        }
    }
    if signals::stopped_by().is_some() {
        // A run that was stopped has not done all that was asked, although no stage may have failed.
        exit = exit.max(Exit::Failed);
    }
    exit
}

fn print_forecast(stages: Vec<StageForecast>, json: bool) {
    if json {
        terminal::json(&DryRunOutput { dry_run: true, stages });
        return;
    }
    for stage in &stages {
        status::print(&stage.name, stage.outcome.word(), &stage.reasons);
    }
}

/// Shows a run as it goes.
struct RunPrinter {
    /// Each stage gets a line on stdout when it ends.
    prints_outcomes: bool,
}

impl Observer for RunPrinter {
    fn watch(&self, job: &Job, work: &mut dyn FnMut(Echo<'_>) -> StageOutcome) -> StageOutcome {
        let _spinner = if std::io::stderr().is_terminal() { Some(Activity::start(&job.name)) } else { None };
        work(Echo::Lines(&|lines| notice::stage_lines(&job.name, lines)))
    }

    fn ended(&self, name: &StageName, outcome: &StageOutcome) {
        if self.prints_outcomes {
            terminal::between_activities(|| print_outcome(name, outcome));
        }
        if let StageOutcome::Failed(error) = outcome {
            notice::error(&error.clone().at(format_args!("stage {name}")));
        }
    }
}

fn print_outcome(name: &StageName, outcome: &StageOutcome) {
    let print = |tone, text: String| terminal::verdict(tone, outcome.word(), status::WIDTH, text);
    match outcome {
        StageOutcome::Ran(evidence) | StageOutcome::Reused(evidence) => {
            print(Tone::Good, format!("{name} ({})", text::duration(evidence.wall_ms)));
        }
        StageOutcome::UpToDate | StageOutcome::Frozen => print(Tone::Neutral, name.to_string()),
        StageOutcome::Failed(_) => print(Tone::Bad, name.to_string()),
        StageOutcome::Blocked(reason) => print(Tone::Doubtful, format!("{name}: {reason}")),
    }
}

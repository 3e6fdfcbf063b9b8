use std::{io::IsTerminal as _, num::NonZeroUsize, path::PathBuf};

use ledger_schema::StageName;
use serde_json::json;

use super::{CommonOptions, common, status, terminal};
use crate::{
    base::{
        error::{Error, Exit, Result},
        notice,
        notice::Activity,
        os::signals,
        project::Project,
        text,
    },
    host::runners::Echo,
    kinds, pipeline,
    pipeline::{Dispatch, Ended, Observer, Options, Order, Outcome, Pipeline, Standing},
    stage::{Job, Recorder, RunOptions, Workspace},
    views::tone::Tone,
};

/// Run the stages of a pipeline that are not up to date
///
/// A stage is skipped only after its spec, inputs and outputs are checked against its last run.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  stagelog run --jobs 4 split\n  stagelog run --on slurm --sbatch=--account=lab"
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
    /// How many stages may run at once [default: 1, and on Slurm, any number]
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
    /// Where the stages run
    #[arg(long, value_name = "WHERE", default_value = "local")]
    on: Venue,
    #[command(flatten)]
    slurm: super::placement::Slurm,
    #[command(flatten)]
    device: super::placement::Device,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Venue {
    /// On this host
    Local,
    /// Each as a job. Ctrl-C cancels them, and a command that is started again picks them up
    Slurm,
}

impl RunArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let Some(ticket) = common.ticket() else { return self.run(common) };
        let outcome = ticket.serve(|order: Order| {
            let (folder, project, pipeline) = self.load(common)?;
            let (run_options, ledger) =
                (self.run_options(&pipeline, self.device.run_options()?), common.open_at(&folder)?);
            let writer = common.writer(&ledger)?.in_run(order.run);
            let recorder = Recorder {
                writer: &writer,
                workspace: &Workspace::live(&project, &ledger),
                run_options: &run_options,
                read_spec: kinds::recorded,
            };
            pipeline.run_one(&order, &recorder, &Progress { project: &project, json: true })
        });
        // The submitter reports the answer. Slurm goes by the exit code.
        Ok(if outcome.is_ok_and(|outcome| outcome.succeeded()) { Exit::Success } else { Exit::Failed })
    }

    /// With the ledger's folder.
    fn load(&self, common: &CommonOptions) -> Result<(PathBuf, Project, Pipeline)> {
        let file = common::pipeline_file(self.file.as_deref())?.ok_or_else(|| {
            Error::bad_input(format!("there is no {} here or above", pipeline::FILE_NAME))
                .old_hint("write one, or name a pipeline file with -f")
        })?;
        let folder = common.ledger_folder(Some(&file))?;
        let project = common::project(Some(&file), &folder)?;
        Pipeline::load(&file, &project).map(|pipeline| (folder, project, pipeline))
    }

    fn run_options(&self, pipeline: &Pipeline, of_device: RunOptions) -> RunOptions {
        let is_named = |name: &&StageName| {
            self.stages.is_empty() || self.stages.iter().any(|named| named == name.as_str())
        };
        RunOptions {
            forced: pipeline.names().filter(|name| self.force && is_named(name)).cloned().collect(),
            set_aside: self.set_aside,
            follow_tags: self.follow_tags,
            relock: self.relock,
            ..of_device
        }
    }

    fn run(&self, common: &CommonOptions) -> Result<Exit> {
        let on_slurm = self.slurm.check(self.on == Venue::Slurm)?;
        let (folder, project, pipeline) = self.load(common)?;
        let selected = pipeline.select(&self.stages)?;
        let run_options = self.run_options(
            &pipeline,
            if on_slurm { self.device.unchecked() } else { self.device.run_options()? },
        );

        if self.dry_run {
            let standings =
                status::standings(common.find_at(&folder)?.as_ref(), &project, &run_options, |_| {
                    Ok(std::slice::from_ref(&pipeline))
                })?;
            print_plan(&standings, &selected, &run_options, common.json);
            return Ok(Exit::Success);
        }

        let cluster = on_slurm.then(|| self.slurm.connect(project.root())).transpose()?;
        let ledger = common.open_or_create(&folder)?;
        let writer = common.writer(&ledger)?;
        let recorder = Recorder {
            writer: &writer,
            workspace: &Workspace::live(&project, &ledger),
            run_options: &run_options,
            read_spec: kinds::recorded,
        };
        signals::watch()?;
        let observer = &Progress { project: &project, json: common.json };
        let Ended { outcomes, unmet, jobs } = match &cluster {
            Some(cluster) => Dispatch { pipeline: &pipeline, cluster, recorder: &recorder, observer }
                .run(&selected, self.jobs)?,
            None => {
                let options = Options { selected: &selected, jobs: self.jobs.unwrap_or(NonZeroUsize::MIN) };
                pipeline.run(&recorder, &options, observer)?
            }
        };
        if common.json {
            let stage = |(&step, outcome): (&usize, &Outcome)| {
                let (name, reasons) = (&pipeline.steps[step].job.name, Vec::from_iter(reason(outcome)));
                let mut stage = json!({ "name": name, "outcome": outcome.word(), "reasons": reasons });
                jobs.get(name).inspect(|job| stage["job"] = json!(job));
                stage
            };
            terminal::json(
                &json!({ "run": writer.run(), "stages": selected.iter().zip(&outcomes).map(stage).collect::<Vec<_>>() }),
            );
        }
        let exit = |outcome: &Outcome| match outcome {
            Outcome::Failed(error) => error.exit,
            _ if signals::stopped_by().is_some() => Exit::Failed,
            _ => Exit::Success,
        };
        unmet.iter().for_each(notice::error);
        Ok(outcomes.iter().map(exit).chain(unmet.map(|error| error.exit)).max().unwrap_or(Exit::Success))
    }
}

fn reason(outcome: &Outcome) -> Option<&str> {
    match outcome {
        Outcome::Failed(error) => Some(&error.message),
        Outcome::Blocked(why) => Some(why),
        Outcome::Ran(_) | Outcome::Reused(_) | Outcome::UpToDate => None,
    }
}

fn print_plan(standings: &[(StageName, Standing)], selected: &[usize], run_options: &RunOptions, json: bool) {
    let plan = selected.iter().map(|&step| match &standings[step] {
        (name, _) if run_options.forced.contains(name) => {
            (name, "would-run", vec!["it is forced".to_owned()])
        }
        (name, Standing::UpToDate) => (name, "up-to-date", Vec::new()),
        (name, standing @ Standing::Stale(_)) => (name, "would-run", standing.reasons()),
        (name, standing) => (name, "may-run", standing.reasons()),
    });
    if json {
        let stages = plan
            .map(|(name, outcome, reasons)| json!({ "name": name, "outcome": outcome, "reasons": reasons }));
        terminal::json(&json!({ "dry_run": true, "stages": stages.collect::<Vec<_>>() }));
    } else {
        plan.for_each(|(name, outcome, reasons)| status::print(name, outcome, &reasons));
    }
}

struct Progress<'a> {
    project: &'a Project,
    json: bool,
}

impl Observer for Progress<'_> {
    fn watch(&self, job: &Job, work: &mut dyn FnMut(Echo<'_>) -> Outcome) -> Outcome {
        let named = job
            .declaration()
            .command
            .and_then(|command| command.undeclared_paths(&job.spec, self.project).ok());
        let mut named = named.unwrap_or_default();
        named.retain(|folder| !job.spec.outputs.iter().any(|output| folder.contains(&output.path)));
        if !named.is_empty() {
            let (name, named) = (&job.name, text::some_of(&named, 5));
            notice::warn(format_args!(
                "{name} names {named}, which is not in its `in`; a replay will not have it"
            ));
        }
        let _activity = std::io::stderr().is_terminal().then(|| Activity::start(&job.name));
        work(Echo::Lines(&|line| notice::stage_line(&job.name, line)))
    }

    fn ended(&self, name: &StageName, outcome: &Outcome) {
        let (tone, detail) = match outcome {
            Outcome::Ran(evidence) | Outcome::Reused(evidence) => {
                (Tone::Good, format!(" ({})", text::duration(evidence.wall_ms)))
            }
            Outcome::UpToDate => (Tone::Neutral, String::new()),
            Outcome::Failed(_) => (Tone::Bad, String::new()),
            Outcome::Blocked(why) => (Tone::Doubtful, format!(": {why}")),
        };
        if !self.json {
            terminal::between_activities(|| {
                terminal::verdict(tone, outcome.word(), status::WIDTH, format_args!("{name}{detail}"))
            });
        }
        if let Outcome::Failed(error) = outcome {
            notice::error(&error.clone().at(format_args!("stage {name}")));
        }
    }
}

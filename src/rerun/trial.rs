//! One rerun of a stage, as it was recorded or with something changed.

use std::{
    collections::VecDeque,
    fs,
    path::{Path, PathBuf},
    sync::Mutex,
};

use ledger_schema::{
    StagePath,
    body::{Cause, Environment},
};
use stagelog_replay::history::Success;

use super::{Replayer, Venue, isolation::Exposure, mirror::Mirror};
use crate::{
    base::{
        error::{Error, Result},
        os::files,
    },
    formats::diff::Side,
    host::{
        environment::pins::Pins,
        runners::{Echo, trace, trace::Traced},
    },
    kinds,
    stage::{Execution, Job, Outcome, Purpose, RunOptions, RunSetup, sides},
    store::{
        objects,
        objects::{Scan, Secrets},
    },
};

/// How much of a rerun's output is searched for clues, and shown.
const LAST_LINES: usize = 40;

/// The default is as recorded.
#[derive(Clone, Default)]
pub struct Conditions {
    pub variables: Pins,
    pub umask: Option<u32>,
    /// How many threads a built-in stage has. A command with 1 is kept to one core.
    pub threads: Option<usize>,
    pub run_options: Option<RunOptions>,
    /// In a folder of another path and length.
    pub elsewhere: bool,
    /// Beside the recorded inputs, or in their place.
    pub supplies: Vec<Kept>,
    pub traced: bool,
}

/// A file or folder that was hashed, and where it is.
#[derive(Clone)]
pub struct Kept {
    pub scan: Scan,
    pub place: PathBuf,
}

impl Kept {
    pub fn path(&self) -> &StagePath {
        &self.scan.artifact.path
    }

    pub fn side(&self) -> Side {
        sides::scanned(&self.scan, &self.place)
    }

    /// Takes it out of a mirror, to a new place.
    pub fn moved(&self, to: PathBuf) -> Result<Self> {
        if self.place.is_symlink() || fs::rename(&self.place, &to).is_err() {
            objects::copy_scanned(&self.scan, &self.place, &to)?;
        }
        Ok(Self { scan: self.scan.clone(), place: to })
    }
}

/// The reruns of one recorded run.
pub struct Trials<'a> {
    pub replayer: &'a Replayer<'a>,
    pub run: &'a Success,
    pub yard: &'a Path,
    /// Hears each line that a rerun prints.
    pub show: &'a (dyn Fn(&str) + Sync),
}

/// A rerun that has ended. Its folder lasts as long as this.
pub struct Trial<'a> {
    mirror: Mirror<'a>,
    pub outcome: Outcome,
    pub environment: Environment,
    pub last_lines: Vec<String>,
    /// Live paths that it could not see.
    pub covered: Vec<StagePath>,
    pub traced: Traced,
}

impl Trial<'_> {
    /// None if it failed.
    pub fn outputs(&self) -> Vec<Kept> {
        let scans = self.outcome.result.iter().flat_map(|products| &products.outputs);
        scans
            .map(|scan| Kept {
                scan: scan.clone(),
                place: self.mirror.workspace().locate(&scan.artifact.path),
            })
            .collect()
    }
}

pub fn job(run: &Success) -> Result<Job> {
    let mut job = Job::new(run.name.clone(), run.spec().clone(), kinds::recorded(run.spec())?);
    job.requirements = run.started.requirements.clone();
    job.requirements.host = None;
    job.slurm = run.started.slurm.clone();
    Ok(job)
}

impl<'a> Trials<'a> {
    pub fn job(&self) -> Result<Job> {
        job(self.run)
    }

    /// An error says something about this machine, and nothing about the stage.
    pub fn run(&self, conditions: &Conditions) -> Result<Trial<'a>> {
        let Self { replayer, run, .. } = *self;
        let mut job = self.job()?;
        job.spec.variables.extend(conditions.variables.clone());
        let secrets = Secrets::from_environment(&job.spec.secrets, None)?;
        let mirror = Mirror::new(
            run,
            replayer.live,
            self.yard,
            if conditions.elsewhere { "elsewhere" } else { "here" },
        )?;
        let exposure = replayer
            .runs_command_on_host(run)
            .then(|| Exposure::of(run, &mirror, replayer.objects))
            .transpose()?;
        let covered = exposure.as_ref().map_or(&[][..], Exposure::covered).to_vec();
        mirror.fill(replayer.objects, &covered)?;
        conditions.supplies.iter().try_for_each(|supply| mirror.supply(supply))?;
        // A container sees only what is declared.
        let undeclared = conditions
            .supplies
            .iter()
            .map(Kept::path)
            .filter(|path| !run.started.inputs.iter().any(|input| input.path.contains(path)));
        if job.declaration().command.is_some() {
            job.spec.inputs.extend(undeclared.cloned());
        }

        let setup = RunSetup {
            purpose: Purpose::Replay(run, replayer.objects),
            run_options: conditions.run_options.as_ref().unwrap_or(replayer.run_options),
            image: run.started.image.as_ref().filter(|_| replayer.on != Some(Venue::Local)),
            trusted_project: replayer.trusts(run).then(|| replayer.live.root()),
        };
        let execution = Execution::prepare(&job, mirror.workspace(), replayer.evidence, secrets, setup)?;
        self.check_inputs(execution.inputs(), &conditions.supplies)?;
        let mut launch = exposure
            .as_ref()
            .map(|exposure| exposure.launch(execution.inputs(), replayer.threads))
            .transpose()?
            .unwrap_or_default();
        if let Some(exposure) = &exposure {
            (launch.umask, launch.one_core) =
                (conditions.umask.or(launch.umask), conditions.threads == Some(1));
            if conditions.traced && trace::check_allowed().is_ok() {
                let folder = mirror.scratch().join("trace");
                files::create_folder(&folder)?;
                launch.trace = Some(trace::Plan { roots: exposure.roots(), folder });
            }
        }
        let environment = execution.environment(&launch);

        let last_lines = Mutex::new(VecDeque::new());
        let hear = |line: &str| {
            (self.show)(line);
            let mut lines = last_lines.lock().unwrap();
            lines.push_back(line.to_owned());
            if lines.len() > LAST_LINES {
                lines.pop_front();
            }
        };
        let work = || execution.run(&launch, Echo::Lines(&hear));
        let outcome = match conditions.threads.filter(|_| job.declaration().command.is_none()) {
            Some(threads) => rayon::ThreadPoolBuilder::new()
                .num_threads(threads)
                .build()
                .map_err(Error::unavailable)?
                .install(work),
            None => work(),
        };
        if let Err(failure) = &outcome.result {
            // A cluster's node may be shared, and far slower than the host that the timeout was set for.
            let is_slow = failure.cause == Cause::TimedOut && replayer.on == Some(Venue::Slurm);
            if is_slow || matches!(failure.cause, Cause::Unavailable | Cause::Interrupted) {
                return Err(failure.error.clone());
            }
            if let Some(folder) = exposure.iter().flat_map(Exposure::missing_toolchains).next() {
                let message = format!("{}, and the project's {folder} is not here", failure.error);
                return Err(Error::unavailable(message).old_hint("make that environment again"));
            }
        }
        let traced = launch.trace.as_ref().map(trace::Plan::read).transpose()?.unwrap_or_default();
        drop(execution);
        Ok(Trial {
            mirror,
            outcome,
            environment,
            last_lines: last_lines.into_inner().unwrap().into(),
            covered,
            traced,
        })
    }

    fn check_inputs(&self, present: &[Scan], supplies: &[Kept]) -> Result<()> {
        let is_supplied = |path: &StagePath| {
            supplies.iter().any(|supply| supply.path().contains(path) || path.contains(supply.path()))
        };
        let recorded =
            self.run.started.inputs.iter().enumerate().filter(|(_, input)| !is_supplied(&input.path));
        let mut changes = recorded
            .flat_map(|(position, input)| Scan::changes(input, present.get(position), self.replayer.objects));
        changes.next().map_or(Ok(()), |change| {
            Err(Error::unavailable(format!("the recorded inputs cannot be had: {change}")))
        })
    }
}

//! A trial: one rerun of a stage, as it was recorded or with something changed.

use std::{
    collections::{BTreeMap, VecDeque},
    fs,
    path::{Path, PathBuf},
    sync::Mutex,
};

use ledger_schema::{
    StagePath,
    body::{Environment, ExactArithmetic, ExactRun},
};
use stagelog_replay::{history::Success, steps::RecordedSteps};

use super::{
    Replayer, RerunError,
    borrowing::{Allowance, Borrowing},
    decide::failure,
    isolation::{Exposure, Loan},
    mirror::{InputTimes, Mirror},
    python::{CondaMix, StagePython},
    steps::{StepFindings, StepFollower, StepTask},
};
use crate::{
    base::{
        error::Result,
        os::{files, signals},
    },
    formats::diff::Side,
    host::{
        environment::pins::Pins,
        runners::{
            Echo, Launch,
            intercept::{Interception, InterceptionReport, Pretence},
            trace,
            trace::Traced,
        },
    },
    kinds,
    stage::{
        EXACT_VERSION, Execution, Job, Outcome, Purpose, RunOptions, RunSetup, sides,
        steps::{ExactReports, HookOrder},
    },
    store::{
        objects,
        objects::{Scan, Secrets},
    },
};

/// This many of the lines that a rerun printed last are searched for clues.
const LAST_LINES: usize = 40;

/// How a trial differs from the recorded run. By default it does not differ.
#[derive(Clone, Default)]
pub struct Conditions {
    /// These variables are set or unset on top of the spec's.
    pub variables: Pins,
    pub umask: Option<u32>,
    /// How many threads a built-in stage has. A command is told its count by `variables`.
    pub threads: Option<usize>,
    /// Whether a command is kept to one core.
    pub one_core: bool,
    pub run_options: Option<RunOptions>,
    /// Whether the trial takes place in a folder whose path has another name and length.
    pub elsewhere: bool,
    /// These files are put beside the recorded inputs, or in their place.
    pub supplies: Vec<PlacedScan>,
    /// Whether to note which files the command uses, where this host allows that.
    pub traced: bool,
    /// What a command on the host is told in place of the truth. Such a command cannot also be `traced`.
    pub pretence: Option<Pretence>,
    /// The times of the inputs. By default they have the time at which they were copied.
    pub input_times: Option<InputTimes>,
    /// This limit takes the place of the stage's own timeout.
    pub time_limit_ms: Option<u64>,
    /// Python imports from these folders before its own packages.
    pub import_first: Vec<PathBuf>,
    /// The command gets this copy of its conda environment, in place of the environment itself.
    pub conda: Option<CondaMix>,
    /// If this is set, a command on the host is sealed in, and has only this much besides the record.
    pub loan: Option<Loan>,
    pub steps: StepTask,
    /// Whether a command runs under exact arithmetic although its spec does not ask for that.
    pub exact: bool,
}

/// A file or folder that was hashed, and where it is.
#[derive(Clone)]
pub struct PlacedScan {
    pub scan: Scan,
    pub place: PathBuf,
}

impl PlacedScan {
    /// Returns the path by which stages know it.
    pub fn path(&self) -> &StagePath {
        &self.scan.artifact.path
    }

    /// Returns it as one side of a comparison.
    pub fn side(&self) -> Side {
        sides::scanned(&self.scan, &self.place)
    }

    /// Takes it out of a mirror, so that it outlasts the mirror.
    pub fn move_to(&self, place: PathBuf) -> Result<Self> {
        // A link might lead into the mirror, so its target is copied.
        if self.place.is_symlink() || fs::rename(&self.place, &place).is_err() {
            objects::copy_scanned(&self.scan, &self.place, &place)?;
        }
        Ok(Self { scan: self.scan.clone(), place })
    }
}

/// Makes the trials of one recorded run.
pub struct Trials<'a> {
    pub replayer: &'a Replayer<'a>,
    pub run: &'a Success,
    /// The folder that holds the mirrors.
    pub work_folder: &'a Path,
    pub python: Option<&'a StagePython>,
    /// This function is given each line that a rerun prints.
    pub show: &'a (dyn Fn(&str) + Sync),
}

/// A rerun that has ended. Its folder lasts as long as this value.
pub struct Trial<'a> {
    mirror: Mirror<'a>,
    pub outcome: Outcome,
    pub environment: Environment,
    pub last_lines: Vec<String>,
    /// The live paths that the rerun could not see, although a link or an editable install leads there.
    pub hidden: Vec<StagePath>,
    /// The files that the rerun used. This is empty unless it was traced.
    pub traced: Traced,
    /// What the rerun took from outside the record. That is known only if it was traced, or was not on the host.
    pub borrowing: Borrowing,
    /// The trace shows that the rerun used packages of Python.
    pub has_used_packages: bool,
    /// What the tracer saw, if the rerun had a pretence.
    pub interception: Option<InterceptionReport>,
    /// What was seen of the steps. This is empty unless the conditions gave a task for them.
    pub steps: StepFindings,
    /// What exact arithmetic has reported. This is empty unless the rerun was under it.
    pub exact: ExactReports,
    is_placed: bool,
}

impl Trial<'_> {
    /// Returns the folder that stood for the project.
    pub fn root(&self) -> &Path {
        self.mirror.workspace().root()
    }

    /// Says where exact arithmetic has computed, if it has.
    pub fn exact_run(&self) -> Option<ExactRun> {
        self.exact.run(self.is_placed)
    }

    /// Returns the outputs in the order in which the stage declares them. A rerun that failed has none.
    pub fn outputs(&self) -> Vec<PlacedScan> {
        let Ok(products) = &self.outcome.result else { return Vec::new() };
        let workspace = self.mirror.workspace();
        products
            .outputs
            .iter()
            .map(|scan| PlacedScan { scan: scan.clone(), place: workspace.locate(&scan.artifact.path) })
            .collect()
    }
}

/// How a rerun ended, and what its hook has reported.
struct HookedRun {
    outcome: Outcome,
    steps: StepFindings,
    exact: ExactReports,
}

/// Returns the job that does again what `run` did.
pub fn job(run: &Success) -> Result<Job> {
    let mut job = Job::new(run.name.clone(), run.spec().clone(), kinds::recorded(run.spec())?);
    job.requirements = run.started.requirements.clone();
    // A replay may take place on any host that meets the other requirements.
    job.requirements.host = None;
    job.slurm = run.started.slurm.clone();
    job.recorded_exact = run.finished.exact.clone();
    Ok(job)
}

impl<'a> Trials<'a> {
    /// Reruns the stage once.
    ///
    /// An error says something about this machine, and nothing about the stage. A failure of the stage itself is
    /// in the trial's outcome.
    pub fn run(&self, conditions: &Conditions) -> Result<Trial<'a>> {
        let Self { replayer, run, .. } = *self;
        let mut job = self.job_under(conditions)?;
        let python = match &conditions.conda {
            Some(mix) => Some(mix.arrange()?),
            None => self.python,
        };
        let route = python.map(|python| python.route(run, &conditions.import_first)).unwrap_or_default();
        job.spec.variables.retain(|name, _| !route.decides(name));
        let secrets = Secrets::from_environment(&job.spec.secrets, None)?;

        let mirror_name = if conditions.elsewhere { "elsewhere" } else { Mirror::USUAL_NAME };
        let mirror = Mirror::new(run, replayer.live, self.work_folder, mirror_name)?;
        // Only a command on the host can reach live files.
        let mut exposure = None;
        let mut hidden = Vec::new();
        if replayer.runs_command_on_host(run) {
            let found = Exposure::of(run, &mirror, replayer.objects, &route)?;
            hidden = found.indirect_targets().to_vec();
            exposure = Some(found);
        }
        mirror.fill(replayer.objects, &hidden)?;
        for supply in &conditions.supplies {
            mirror.supply(supply)?;
        }

        let run_options = conditions.run_options.as_ref().unwrap_or(replayer.run_options);
        let setup = RunSetup {
            purpose: Purpose::Replay(run, replayer.objects),
            run_options,
            image: replayer.image(run),
            trusted_project: if replayer.trusts(run) { Some(replayer.live.root()) } else { None },
        };
        let execution = Execution::prepare(&job, mirror.workspace(), replayer.evidence, secrets, setup)?;
        self.check_inputs(execution.inputs(), &conditions.supplies)?;
        let mut launch = match &exposure {
            Some(exposure) => self.launch_on_host(exposure, &mirror, execution.inputs(), conditions)?,
            None => Launch::default(),
        };
        let mut environment = execution.environment(&launch);
        if let Some(python) = python {
            python.describe(&mut environment);
        }
        let allowance = exposure
            .as_ref()
            .map(|exposure| self.confine(exposure, &mirror, &mut launch, &environment, conditions));
        // The launch has added folders to the mirror, so the times are set only now.
        if let Some(times) = conditions.input_times {
            mirror.set_times(times)?;
        }

        let tail = OutputTail::default();
        let on_line = |lines: &str| {
            (self.show)(lines.rsplit('\n').next().unwrap_or_default());
            lines.split('\n').for_each(|line| tail.push(line));
        };
        // A command is told its thread count by variables. Only a built-in stage computes in this process.
        let own_threads = if job.declaration().command.is_none() { conditions.threads } else { None };
        let work =
            |launch: &Launch| with_threads(own_threads, || execution.run(launch, Echo::Lines(&on_line)));
        let placement = job.placement(run_options.device);
        let order = HookOrder::of(&job.spec, placement, mirror.workspace(), replayer.image(run).is_some());
        let HookedRun { mut outcome, steps, exact } =
            self.with_channel(&job, order, &mirror, &mut launch, conditions.steps, work)?;
        if let Err(refusal) = exact.check() {
            outcome.result = Err(refusal.into());
        }
        if !steps.was_stopped {
            self.check_host_is_blameless(&outcome, exposure.as_ref())?;
        }

        let traced = match &launch.trace {
            Some(plan) => plan.read()?,
            None => Traced::default(),
        };
        let interception = launch.interception.as_ref().map(Interception::report).transpose()?;
        drop(execution);
        let last_lines = tail.into_lines();
        let borrowing = match &allowance {
            None => Borrowing::of_contained(run, run_options),
            Some(_) if launch.trace.is_none() => Borrowing::unknown("its command could not be traced here"),
            Some(allowance) if self.is_sealed(conditions) => allowance.judge_sealed(&traced, &last_lines),
            Some(allowance) => allowance.judge(&traced),
        };
        let has_used_packages = allowance.is_some_and(|allowance| allowance.has_used_packages(&traced));
        Ok(Trial {
            has_used_packages,
            mirror,
            outcome,
            environment,
            last_lines,
            borrowing,
            hidden,
            traced,
            interception,
            steps,
            exact,
            is_placed: placement.is_some(),
        })
    }

    /// Gives a command its channel, has `work` run it, and follows its steps meanwhile.
    fn with_channel(
        &self,
        job: &Job,
        order: Option<HookOrder>,
        mirror: &Mirror<'_>,
        launch: &mut Launch,
        task: StepTask,
        work: impl FnOnce(&Launch) -> Result<Outcome>,
    ) -> Result<HookedRun> {
        let Self { replayer, run, .. } = *self;
        let mut exact = ExactReports::default();
        if !kinds::command::is(run.spec()) {
            return Ok(HookedRun { outcome: work(launch)?, steps: StepFindings::default(), exact });
        }
        let recorded = match RecordedSteps::of(run) {
            Some(Ok(recorded)) => recorded,
            Some(Err(_)) | None => RecordedSteps::default(),
        };
        let mut channel = task.open_channel(run, &recorded, order, mirror, replayer.objects)?;
        launch.channel = Some(channel.place());
        let mut steps = StepFindings::default();
        let outcome;
        if task == StepTask::Unwatched {
            // The channel itself watches for a process that gets round exact arithmetic.
            outcome = channel.while_looking(|| work(launch), |_| {})?;
        } else {
            let mut follower = StepFollower::new(run, &recorded, task, replayer.objects);
            outcome = channel.while_looking(|| work(launch), |channel| follower.look(channel))?;
            // After Ctrl-C, the steps that came say nothing of those that did not.
            signals::check()?;
            steps = follower.finish(&mut channel, outcome.result.is_ok())?;
        }
        if job.spec.exact.is_some() {
            exact.take(&mut channel, &Secrets::from_environment(&job.spec.secrets, None)?)?;
        }
        Ok(HookedRun { outcome, steps, exact })
    }

    fn is_sealed(&self, conditions: &Conditions) -> bool {
        self.replayer.sealed || conditions.loan.is_some()
    }

    fn job_under(&self, conditions: &Conditions) -> Result<Job> {
        let mut job = job(self.run)?;
        job.spec.variables.extend(conditions.variables.clone());
        if conditions.exact {
            job.spec.exact = Some(ExactArithmetic::builder().version(EXACT_VERSION).build());
        }
        if conditions.time_limit_ms.is_some() {
            job.spec.timeout_ms = conditions.time_limit_ms;
        }
        // A container sees only what is declared, so a command's supplies must be inputs.
        if job.declaration().command.is_some() {
            for supply in &conditions.supplies {
                if !self.run.started.inputs.iter().any(|input| input.path.contains(supply.path())) {
                    job.spec.inputs.push(supply.path().clone());
                }
            }
        }
        Ok(job)
    }

    /// Checks that the mirror has the recorded inputs, except where they were replaced on purpose.
    fn check_inputs(&self, present: &[Scan], supplies: &[PlacedScan]) -> Result<()> {
        // An experiment's supplies stand between the spec's inputs and those that were found for it.
        let by_path: BTreeMap<_, _> = present.iter().map(|scan| (&scan.artifact.path, scan)).collect();
        for (position, input) in self.run.started.inputs.iter().enumerate() {
            let overlaps = |supply: &PlacedScan| {
                supply.path().contains(&input.path) || input.path.contains(supply.path())
            };
            if supplies.iter().any(overlaps) {
                continue;
            }
            let now =
                if supplies.is_empty() { present.get(position) } else { by_path.get(&input.path).copied() };
            let changes = Scan::changes_besides_caches(input, now, self.replayer.objects);
            if let Some(change) = changes.into_iter().next() {
                return Err(RerunError::InputsChanged { change }.into());
            }
        }
        Ok(())
    }

    fn launch_on_host(
        &self,
        exposure: &Exposure<'_>,
        mirror: &Mirror<'_>,
        inputs: &[Scan],
        conditions: &Conditions,
    ) -> Result<Launch> {
        let mut launch = exposure.launch(inputs, self.replayer.threads, self.is_sealed(conditions))?;
        if conditions.umask.is_some() {
            launch.umask = conditions.umask;
        }
        launch.one_core = conditions.one_core;
        if let Some(pretence) = &conditions.pretence {
            let folder = mirror.scratch().join("interception");
            files::create_folder(&folder)?;
            launch.interception = Some(Interception { pretence: pretence.clone(), folder });
        } else if conditions.traced && trace::check_allowed().is_ok() {
            let folder = mirror.scratch().join("trace");
            files::create_folder(&folder)?;
            launch.trace = Some(trace::Plan { roots: exposure.project_roots(), folder });
        }
        Ok(launch)
    }

    /// Keeps the command from changing this host's files, or under a seal from seeing them. Returns what it may use.
    fn confine(
        &self,
        exposure: &Exposure<'_>,
        mirror: &Mirror<'_>,
        launch: &mut Launch,
        environment: &Environment,
        conditions: &Conditions,
    ) -> Allowance {
        let programs: Vec<PathBuf> =
            environment.executables.iter().map(|program| program.path.clone().into()).collect();
        let installations = exposure.installations(launch, &programs);
        if self.is_sealed(conditions) {
            let mut loan = conditions.loan.clone().unwrap_or_default();
            // An experiment with locales builds them in a folder of its own.
            if let Some(Some(locales)) = conditions.variables.get("LOCPATH") {
                loan.files.push(locales.into());
            }
            exposure.seal(launch, &installations, &loan);
        } else {
            exposure.guard(launch);
        }
        let mut recorded_places = exposure.recorded_places();
        recorded_places.push(mirror.scratch().to_owned());
        Allowance { installations, recorded_places, toolchains: exposure.toolchains() }
    }

    /// Returns an error if the rerun failed for a reason that may lie with this host.
    fn check_host_is_blameless(&self, outcome: &Outcome, exposure: Option<&Exposure<'_>>) -> Result<()> {
        let Err(failed) = &outcome.result else { return Ok(()) };
        if failure::is_due_to_host(failed.cause, self.replayer.on) {
            return Err(failed.error.clone());
        }
        if let Some(exposure) = exposure
            && let Some(folder) = exposure.missing_toolchain()
        {
            return Err(RerunError::ToolchainMissing {
                failure: failed.error.clone(),
                folder: folder.clone(),
            }
            .into());
        }
        Ok(())
    }
}

/// Does `work` in a pool with that many threads, or with `None`, in the pool of the whole process.
fn with_threads<T: Send>(threads: Option<usize>, work: impl FnOnce() -> T + Send) -> Result<T> {
    let Some(threads) = threads else { return Ok(work()) };
    let pool =
        rayon::ThreadPoolBuilder::new().num_threads(threads).build().map_err(RerunError::ThreadPool)?;
    Ok(pool.install(work))
}

/// Keeps the last lines that a rerun printed, on either stream.
#[derive(Default)]
struct OutputTail(Mutex<VecDeque<String>>);

impl OutputTail {
    fn push(&self, line: &str) {
        let mut lines = self.0.lock().unwrap();
        lines.push_back(line.to_owned());
        if lines.len() > LAST_LINES {
            lines.pop_front();
        }
    }

    fn into_lines(self) -> Vec<String> {
        self.0.into_inner().unwrap().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_last_lines_are_kept() {
        let tail = OutputTail::default();
        for number in 0..=LAST_LINES {
            tail.push(&number.to_string());
        }
        let lines = tail.into_lines();
        assert_eq!(lines.len(), LAST_LINES);
        assert_eq!(lines[0], "1");
    }

    #[test]
    fn a_built_in_stage_gets_the_threads_that_an_experiment_asks_for() {
        assert_eq!(with_threads(Some(3), rayon::current_num_threads).unwrap(), 3);
    }
}

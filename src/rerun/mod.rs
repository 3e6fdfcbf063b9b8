//! Reruns recorded stages, each in a fresh folder that holds only its recorded inputs.
//!
//! Invariant: a replay does not write to the project or to a declared input, and does not pass on
//! the strength of a live file. A stage that cannot be kept from those is `not-replayable`.
//!
//! A replay goes through these modules in turn: `selection` chooses the runs, `local` or `cluster` hands each to
//! [`Replayer::replay`], `trial` reruns it, `judge` compares what it wrote with the record, and `decide` holds the
//! rules that say what passes.

mod attempt;
mod borrowing;
mod caveats;
mod chain;
mod clues;
mod cluster;
mod decide;
mod error;
mod exact;
#[cfg(test)]
pub mod fixtures;
mod isolation;
mod judge;
mod lacking;
mod local;
mod mirror;
mod outputs;
mod preview;
mod python;
mod replayed;
mod runtime;
mod selection;
mod signed;
pub mod snapshot;
mod steps;
mod trial;
mod untested;
mod vary;
mod working_tree;

use std::{num::NonZeroUsize, sync::Mutex};

use ledger_schema::{
    KeyId, LedgerId,
    body::{Contract, ImageResolved, PreflightChecked, Verdict},
};
use stagelog_replay::{
    history::Success,
    plan::{self, Step},
    steps::RecordedSteps,
};

pub use self::{
    caveats::caveats,
    chain::OutputChain,
    cluster::{ReplayArrays, ReplayOrder},
    decide::conclusion::{ReplayConclusion, ReplayEnding, StageEnding},
    error::RerunError,
    lacking::package_that_was_lacking,
    preview::RerunWay,
    python::{PythonSettings, PythonSource, PythonUsed},
    replayed::{Replayed, ReplayedRuns},
    selection::{ReplaySelection, ReplayWork},
    signed::{append_verdicts, sign_verdicts},
    steps::{RunPart, SpotCheck},
    vary::{ErrorRate, ExactTried, FoundCause, UnvariedFactor, Variation, VarySettings},
    working_tree::WorkingTree,
};
use self::{
    decide::{gpu::GpuNeed, trust},
    replayed::RerunFindings,
};
use crate::{
    base::{
        error::{Error, Result},
        notice,
        os::signals,
    },
    host::{environment::gpu, runners::namespace, slurm::Cluster},
    kinds::command,
    stage::{Job, RunOptions, Workspace},
    store::objects::Objects,
};

/// Replays the runs of one ledger. Several threads may share it.
pub struct Replayer<'a> {
    /// The ledger that recorded the runs.
    pub ledger: LedgerId,
    /// The store that holds the recorded inputs and outputs.
    pub objects: &'a Objects,
    /// The store that receives the logs of reruns.
    pub evidence: &'a Objects,
    /// The user's project as it is today, which reruns must be kept from.
    pub live: &'a Workspace,
    /// The user's keys. A command that any other key signed is someone else's, and runs only if allowed.
    pub own_keys: Vec<KeyId>,
    /// Whether commands that someone else signed may run with the user's rights.
    pub allow_commands: bool,
    /// Whether a stage that needs a GPU is excused if this host has none.
    pub accept_no_gpu: bool,
    /// Whether reruns are kept from all that is outside the record.
    pub sealed: bool,
    /// How many threads commands are told to use.
    pub threads: Option<usize>,
    /// Where commands run. By default they run in their recorded image, if they have one.
    pub on: Option<ReplayOn>,
    pub run_options: &'a RunOptions,
    /// This lock is held by the one stage that may use the GPUs.
    pub gpu_turn: Mutex<()>,
    /// The chain is present if each rerun's outputs are to be fed to the stages that read them.
    pub chain: Option<OutputChain<'a>>,
    /// These settings are present if causes are to be sought by experiment.
    pub vary: Option<VarySettings>,
    pub python: PythonSettings,
    /// If this is set, only parts of each watched run are rerun.
    pub spot_check: Option<SpotCheck>,
    /// Whether a rerun goes on after its first step that differs.
    pub to_end: bool,
}

/// One rerun: of a whole run, or of a part of it.
#[derive(Clone, Copy)]
pub struct ReplayTask<'a> {
    pub run: &'a Success,
    pub part: Option<RunPart>,
}

/// Where recorded commands run.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum ReplayOn {
    /// On this host, whatever image they had
    Local,
    /// Only in their recorded image
    Docker,
    /// As jobs. Ctrl-C cancels them, and a command that is started again picks them up
    Slurm,
}

/// Sets how many threads the built-in stages of this process use. It must be called before any of them runs.
pub fn set_thread_count(threads: NonZeroUsize) -> Result<()> {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads.get());
    pool.build_global().map_err(RerunError::ThreadPool)?;
    Ok(())
}

impl Replayer<'_> {
    /// Replays `runs` on the cluster, or else on this host, with at most `at_once` of them at a time.
    pub fn replay_all<'r>(
        &self,
        runs: &'r [Success],
        cluster: Option<&Cluster>,
        at_once: Option<NonZeroUsize>,
    ) -> Result<(ReplayedRuns<'r>, ReplayArrays)> {
        let mut plans = Vec::new();
        let mut tasks = Vec::new();
        for run in runs {
            let plan = match &self.spot_check {
                Some(check) => check.plan(run, !self.own_keys.contains(&run.signer))?,
                None => None,
            };
            match &plan {
                Some(plan) => tasks.extend(plan.parts().map(|part| ReplayTask { run, part: Some(part) })),
                None => tasks.push(ReplayTask { run, part: None }),
            }
            plans.push(plan);
        }

        let (results, arrays) = self.replay_tasks(&tasks, cluster, at_once)?;
        let mut results = results.into_iter();
        let mut of_runs = Vec::new();
        for (run, plan) in runs.iter().zip(plans) {
            of_runs.push(match plan {
                Some(plan) => plan.add_up(run, &mut results),
                None => results.next().expect("each task has a result"),
            });
        }
        Ok((ReplayedRuns::new(runs, of_runs), arrays))
    }

    fn replay_tasks(
        &self,
        tasks: &[ReplayTask<'_>],
        cluster: Option<&Cluster>,
        at_once: Option<NonZeroUsize>,
    ) -> Result<(Vec<Replayed>, ReplayArrays)> {
        if let Some(cluster) = cluster {
            signals::watch()?;
            return self.replay_on_cluster(cluster, tasks, at_once);
        }
        let has_command_on_host = tasks.iter().any(|task| self.runs_command_on_host(task.run));
        if has_command_on_host && !namespace::is_available() {
            notice::note(
                "this host allows no mount namespace, so absolute paths are mapped only in the commands' own text",
            );
        }
        if has_command_on_host && !self.sealed && !isolation::can_guard() {
            notice::warn("this host cannot keep a rerun from changing your files outside the project");
        }
        signals::watch()?;
        let at_once = at_once.map_or_else(rayon::current_num_threads, NonZeroUsize::get);
        Ok((self.replay_on_this_host(tasks, at_once), ReplayArrays::default()))
    }

    /// Does one task. `show` is given each line that the rerun prints.
    pub fn replay(&self, task: ReplayTask<'_>, show: &(dyn Fn(&str) + Sync)) -> Replayed {
        let run = task.run;
        let gpu_need = self.unmet_gpu_need(run);
        let mut preflight = None;
        let mut python = None;
        let mut replayed = match self.examine(task, gpu_need, &mut preflight, &mut python, show) {
            Ok(findings) => self.conclude(run, findings),
            Err(error) => {
                let lacks_gpu = gpu_need.excuses(&error);
                let error = runtime::with_recorded_version(error, run);
                Replayed { lacks_gpu, ..self.not_replayed(run, error) }
            }
        };
        replayed.preflight = preflight;
        replayed.explanation.python = python;
        replayed
    }

    /// Reruns or rehashes a stage, whichever its outputs call for. An error makes it `not-replayable`.
    ///
    /// What was measured of this host is left in `preflight`, because it is signed even after an error. The Python
    /// that was chosen is left in `python`, because it is reported even then.
    fn examine(
        &self,
        task: ReplayTask<'_>,
        gpu_need: GpuNeed,
        preflight: &mut Option<PreflightChecked>,
        python: &mut Option<PythonUsed>,
        show: &(dyn Fn(&str) + Sync),
    ) -> Result<RerunFindings> {
        let run = task.run;
        let step = step_for(task)?;
        if step == Step::Rehash {
            self.rehash_observed(run)?;
            return Ok(RerunFindings::unjudged(run, Verdict::Observed));
        }
        self.check_exact_device(run)?;
        if gpu_need == GpuNeed::Certain {
            return Err(RerunError::NeedsGpu.into());
        }
        // A built-in stage with no outputs still has its events to compare, but a command has nothing.
        if step == Step::NoOutputs && command::is(run.spec()) {
            return Err(RerunError::NoOutputs.into());
        }
        if self.sealed {
            self.check_can_seal(run)?;
        }
        self.rehash_observed(run)?;
        self.rerun(task, preflight, python, show)
    }

    fn check_can_seal(&self, run: &Success) -> Result<()> {
        if self.runs_command_on_host(run) {
            return isolation::check_can_seal();
        }
        if run.spec().resources.network {
            return Err(RerunError::NotSealed { why: "its container asks for a network".to_owned() }.into());
        }
        Ok(())
    }

    fn not_replayed(&self, run: &Success, why: Error) -> Replayed {
        self.conclude(run, RerunFindings::not_replayable(run, why))
    }

    /// Ends the replay of a run. Every replay ends here, because the later stages of a chain wait for it.
    fn conclude(&self, run: &Success, findings: RerunFindings) -> Replayed {
        if let Some(chain) = &self.chain {
            chain.publish(run, findings.chained_outputs.clone());
        }
        findings.into_replayed(self.ledger, run)
    }

    /// Says how far a stage needs a GPU, if this host has none and the user accepts that.
    fn unmet_gpu_need(&self, run: &Success) -> GpuNeed {
        let Ok(job) = trial::job(run) else { return GpuNeed::None };
        if !self.accept_no_gpu || !gpu::visible().is_empty() {
            GpuNeed::None
        } else if job.placement(self.run_options.device).is_some() {
            // Exact arithmetic has moved it off the GPUs that its spec asks for.
            GpuNeed::None
        } else if job.gpu_request(None).is_some() {
            GpuNeed::Certain
        } else if may_use_gpu(&job, run) {
            GpuNeed::Possible
        } else {
            GpuNeed::None
        }
    }

    /// Checks that the recorded bytes of each `observed` output are still there.
    fn rehash_observed(&self, run: &Success) -> Result<()> {
        for (declared, recorded) in run.spec().outputs.iter().zip(&run.finished.outputs) {
            if declared.compare != Contract::Observed {
                continue;
            }
            if run.spec().no_store {
                mirror::check_live(run, recorded, self.live, self.objects)?;
            } else {
                self.objects.check(&recorded.object()).map_err(|error| error.at(&recorded.path))?;
            }
        }
        Ok(())
    }

    /// Returns the image in which a stage is rerun, if there is one.
    fn image<'r>(&self, run: &'r Success) -> Option<&'r ImageResolved> {
        if self.on == Some(ReplayOn::Local) { None } else { run.started.image.as_ref() }
    }

    fn runs_command_on_host(&self, run: &Success) -> bool {
        command::is(run.spec()) && self.image(run).is_none()
    }

    fn trusts(&self, run: &Success) -> bool {
        self.allow_commands || self.own_keys.contains(&run.signer)
    }

    /// Refuses a stage that cannot run where the user asked, or that is someone else's and could reach what is
    /// the user's.
    fn check_allowed(&self, run: &Success, job: &Job) -> Result<()> {
        let is_on_host = self.runs_command_on_host(run);
        if self.on == Some(ReplayOn::Docker) && is_on_host {
            return Err(RerunError::NoImage.into());
        }
        let declaration = job.declaration();
        if !declaration.starts_programs || self.trusts(run) {
            return Ok(());
        }
        let programs = if is_on_host {
            trust::ProgramPlace::Host
        } else if declaration.command.is_some() {
            trust::ProgramPlace::Container
        } else {
            trust::ProgramPlace::BuiltInWorker
        };
        match trust::risk(run.spec(), programs) {
            Some(risk) => Err(RerunError::Untrusted { risk }.into()),
            None => Ok(()),
        }
    }

    /// Returns the job that reruns a stage, unless the stage is refused.
    fn allowed_job(&self, run: &Success) -> Result<Job> {
        let job = trial::job(run)?;
        self.check_allowed(run, &job)?;
        Ok(job)
    }
}

/// Chooses between a rerun and a rehash. The steps of a training are worth a rerun even if it has no outputs.
fn step_for(task: ReplayTask<'_>) -> Result<Step> {
    let step = plan::step(task.run.spec());
    match RecordedSteps::of(task.run) {
        Some(Err(why)) if task.part.is_some() => Err(RerunError::NoStepsToCheck { why }.into()),
        Some(Ok(steps)) if task.part.is_some() && steps.starting_steps().is_empty() => {
            Err(RerunError::NoKeptStates.into())
        }
        Some(Ok(_)) if task.part.is_some() || step == Step::NoOutputs => Ok(Step::Rerun),
        _ => Ok(step),
    }
}

/// Says whether the recorded run may have followed `--device` to a GPU. That flag is no part of a spec, so the
/// recorded host must tell.
fn may_use_gpu(job: &Job, run: &Success) -> bool {
    job.needs_gpu(Some(gpu::Device::Cuda(0))) && !run.started.environment.gpus.is_empty()
}

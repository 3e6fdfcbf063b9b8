//! Runs the stages of a pipeline, each as soon as all that it needs has succeeded.

use std::{
    collections::BTreeMap,
    num::NonZeroUsize,
    sync::{OnceLock, mpsc},
};

use ledger_schema::{
    Draft, StageName,
    body::{Evidence, Gpus, PipelineDeclared},
};
use stagelog_replay::history::Stage;

use super::{Inspector, Pipeline};
use crate::{
    base::{
        error::{Error, Result},
        notice,
        os::signals,
    },
    host::{environment::gpu, runners::Echo, slurm},
    stage::{Job, Recorded, Recorder, preflight},
};

#[derive(serde::Serialize, serde::Deserialize)]
pub enum Outcome {
    Ran(Evidence),
    Reused(Evidence),
    UpToDate,
    Failed(Error),
    /// It was not tried, for this reason.
    Blocked(String),
}

impl Outcome {
    pub fn word(&self) -> &'static str {
        match self {
            Self::Ran(_) => "ran",
            Self::Reused(_) => "reused",
            Self::UpToDate => "up-to-date",
            Self::Failed(_) => "failed",
            Self::Blocked(_) => "blocked",
        }
    }

    pub fn succeeded(&self) -> bool {
        matches!(self, Self::Ran(_) | Self::Reused(_) | Self::UpToDate)
    }
}

pub struct Ended {
    /// Of each selected step, in their order.
    pub outcomes: Vec<Outcome>,
    /// Why the host does not meet the pipeline's requirements.
    pub unmet: Option<Error>,
    /// Of the stages that went to Slurm.
    pub jobs: BTreeMap<StageName, slurm::Report>,
}

pub struct Options<'a> {
    /// The positions of the steps to consider. They include all that they need.
    pub selected: &'a [usize],

    pub jobs: NonZeroUsize,
}

/// Hears how a run is going.
pub trait Observer: Sync {
    /// Wraps the running of one stage, and gives it somewhere to send the lines that it prints.
    fn watch(&self, job: &Job, work: &mut dyn FnMut(Echo<'_>) -> Outcome) -> Outcome;
    fn ended(&self, name: &StageName, outcome: &Outcome);
}

impl Pipeline {
    /// A failure stops only what needs it.
    pub fn run(
        &self,
        recorder: &Recorder<'_>,
        options: &Options<'_>,
        observer: &impl Observer,
    ) -> Result<Ended> {
        let history = self.declare(recorder)?;
        let mut outcomes: Vec<Option<Outcome>> = self.steps.iter().map(|_| None).collect();
        let (mut waiting, mut running) = (options.selected.to_vec(), 0);
        let gpus: Vec<_> = self.steps.iter().map(|step| step.job.gpus(recorder.run_options.device)).collect();
        let host = OnceLock::new();
        let host_is_fit = || host.get_or_init(|| self.check_host(&gpus.concat(), recorder)).is_ok();
        let (done, results) = mpsc::channel();

        std::thread::scope(|scope| {
            while running > 0 || !waiting.is_empty() {
                let is_ready = |&step: &usize| {
                    let shares_gpu = |&&other: &&usize| {
                        other < step && gpus[other].iter().any(|gpu| gpus[step].contains(gpu))
                    };
                    let mut ahead = self.steps[step].needs.iter().chain(
                        options
                            .selected
                            .iter()
                            .filter(|other| shares_gpu(other) || self.locks_before(**other, step)),
                    );
                    ahead.all(|&other| outcomes[other].is_some())
                };
                let Some(next) = waiting.iter().position(is_ready).filter(|_| running < options.jobs.get())
                else {
                    let (step, outcome): (usize, std::thread::Result<Outcome>) =
                        results.recv().expect("a step is running");
                    let outcome = outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                    observer.ended(&self.steps[step].job.name, &outcome);
                    (outcomes[step], running) = (Some(outcome), running - 1);
                    continue;
                };
                let step = waiting.remove(next);
                let failed = self.steps[step]
                    .needs
                    .iter()
                    .find(|&&need| !outcomes[need].as_ref().is_some_and(Outcome::succeeded));
                let obstacle = failed.map(|&need| format!("it needs {}", self.steps[need].job.name));
                let obstacle = obstacle.or_else(|| signals::check().err().map(|stop| stop.message));

                let (job, done, history) = (&self.steps[step].job, done.clone(), &history);
                let attempt = move || {
                    let known = history.iter().find(|stage| stage.name == job.name);

                    obstacle.map_or_else(
                        || {
                            bring_up_to_date(job, known, host_is_fit, recorder, observer)
                                .unwrap_or_else(Outcome::Failed)
                        },
                        |why| {
                            recorder
                                .withdraw_verdict(job)
                                .map_or_else(Outcome::Failed, |()| Outcome::Blocked(why))
                        },
                    )
                };
                scope.spawn(move || {
                    done.send((step, std::panic::catch_unwind(std::panic::AssertUnwindSafe(attempt)))).ok()
                });
                running += 1;
            }
        });
        Ok(Ended {
            outcomes: outcomes.into_iter().flatten().collect(),
            unmet: host.into_inner().and_then(Result::err),
            jobs: BTreeMap::new(),
        })
    }

    /// Runs one stage unless it is up to date, as a job does. Those that it needs have succeeded.
    pub fn run_one(
        &self,
        order: &super::Order,
        recorder: &Recorder<'_>,
        observer: &impl Observer,
    ) -> Result<Outcome> {
        // Its job has the resources and the dependencies of the stage as it was.
        let job = self.steps.iter().map(|step| &step.job).find(|job| order.is_for(job));
        let job = job.ok_or_else(|| {
            Error::bad_input(format!("it has changed in {} since its job was submitted", self.path))
                .old_hint("run it again")
        })?;
        let (known, host) =
            (recorder.writer.ledger().locked(|locked| locked.stage(&job.name))?, OnceLock::new());
        let host_is_fit =
            || host.get_or_init(|| self.check_host(&job.gpus(recorder.run_options.device), recorder)).is_ok();
        let outcome = bring_up_to_date(job, known.as_ref(), host_is_fit, recorder, observer)?;
        host.into_inner().transpose().map(|_| outcome)
    }

    fn check_host(&self, used: &[u32], recorder: &Recorder<'_>) -> Result<()> {
        let mut gpus = if used.is_empty() {
            gpu::numbers(&Gpus::Count(1), recorder.run_options.device)
        } else {
            used.to_vec()
        };
        gpus.sort_unstable();
        gpus.dedup();
        let Some(checked) =
            preflight::read(&self.requirements, &gpus, |path| recorder.workspace.locate(path))
        else {
            return Ok(());
        };
        recorder.writer.append(vec![Draft::witnessed(&checked.clone().into())])?;
        preflight::judge(&checked).map_err(|error| error.at(&self.path))
    }

    /// Tells the ledger which stages this file has, if that is news. Returns the stages' history.
    pub(super) fn declare(&self, recorder: &Recorder<'_>) -> Result<Vec<Stage>> {
        let mut names: Vec<_> = self.names().cloned().collect();
        names.sort();
        let declared = PipelineDeclared::builder().path(self.path.clone()).stages(names).build();
        let (pipelines, history) =
            recorder.writer.ledger().locked(|locked| Ok((locked.pipelines()?, locked.stages()?)))?;
        let mut is_news = !pipelines.contains(&declared);
        for stage in history.iter().filter(|stage| declared.stages.contains(&stage.name)) {
            let other = stage.pipeline.as_ref().filter(|&file| *file != self.path);
            is_news |= stage.retired || other.is_some();
            let Some(other) = other.filter(|file| !stage.retired && recorder.workspace.locate(file).exists())
            else {
                continue;
            };
            let clash =
                format!("{other} has a stage {} too, and a ledger knows stages by name alone", stage.name);
            // Files in one folder are variants of one pipeline.
            if other.join("..") != self.path.join("..") {
                return Err(Error::bad_input(clash).at(&self.path).old_hint(
                    "rename one of them, or give this folder a ledger of its own with `stagelog init`",
                ));
            }
            notice::warn(format_args!("{clash}; that of {} now stands for it", self.path));
        }
        if is_news {
            recorder.writer.append(vec![Draft::witnessed(&declared.into())])?;
        }
        Ok(history)
    }
}

fn bring_up_to_date(
    job: &Job,
    known: Option<&Stage>,
    host_is_fit: impl Fn() -> bool,
    recorder: &Recorder<'_>,
    observer: &impl Observer,
) -> Result<Outcome> {
    let ledger = recorder.writer.ledger();
    let claims = recorder.claim(job)?;
    let inspector = Inspector { workspace: recorder.workspace, ledger, run_options: recorder.run_options };
    if inspector.is_fresh(job, known) {
        return Ok(Outcome::UpToDate);
    }
    // Another process may have run it since this one started.
    let latest = ledger.locked(|locked| locked.stage(&job.name))?;
    if latest.as_ref().map(|stage| &stage.attempt) != known.map(|stage| &stage.attempt)
        && inspector.is_fresh(job, latest.as_ref())
    {
        return Ok(Outcome::UpToDate);
    }
    if !host_is_fit() {
        return Ok(Outcome::Blocked("the host does not meet the pipeline's requirements".to_owned()));
    }
    Ok(observer.watch(job, &mut |echo| match recorder.record(job, &claims, echo) {
        Ok(Recorded::Ran(evidence)) => Outcome::Ran(evidence),
        Ok(Recorded::Reused(evidence)) => Outcome::Reused(evidence),
        Ok(Recorded::Failed(failure)) => Outcome::Failed(failure.error),
        Err(error) => Outcome::Failed(error),
    }))
}

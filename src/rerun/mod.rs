//! Reruns recorded stages, each in a fresh folder that holds only its recorded inputs.
//!
//! Invariant: a replay does not write to the project or to a declared input, and does not pass on
//! the strength of a live file. What cannot be kept from those is `not-replayable`.

mod chain;
mod changed;
mod clues;
mod cluster;
mod isolation;
mod local;
mod mirror;
mod outputs;
mod scope;
mod signed;
mod trial;
mod vary;

use std::{
    path::Path,
    sync::{Mutex, MutexGuard},
};

use ledger_schema::{
    Body, KeyId, LedgerId, StagePath,
    body::{
        Contract, Environment, Evidence, OutputVerdict, PreflightChecked, Recorded, StageReplayed, Verdict,
    },
};
use serde::{Deserialize, Serialize};
use stagelog_replay::{
    history::Success,
    plan::{self, Step},
};

pub use chain::Chain;
pub use changed::{Stored, changed};
pub use cluster::{Arrays, Order};
pub use scope::caveats;
pub use signed::sign_verdicts;
pub use vary::{Locales, Variation};

use self::{
    chain::Fed,
    mirror::Mirror,
    trial::{Conditions, Trial, Trials},
};
use crate::{
    base::{
        error::{Error, Exit, Result},
        text,
    },
    host::{
        environment,
        environment::{Contrast, gpu::Device},
        slurm,
    },
    kinds::command,
    stage::{Job, Judgement, Rerun, RunOptions, Workspace, preflight},
    store::objects::{Objects, Secrets},
};

pub struct Replayer<'a> {
    pub ledger: LedgerId,
    pub objects: &'a Objects,
    /// Where the logs of reruns go.
    pub evidence: &'a Objects,
    pub live: &'a Workspace,
    /// Commands signed by any other key are someone else's, and run only if allowed.
    pub own_keys: Vec<KeyId>,
    pub allow_commands: bool,
    /// A stage that needs a GPU is excused if this host has none.
    pub accept_no_gpu: bool,
    pub threads: Option<usize>,
    pub on: Option<Venue>,
    pub run_options: &'a RunOptions,
    /// Held by the one stage that may use GPUs.
    pub gpus: Mutex<()>,
    pub chain: Option<Chain<'a>>,
    /// Present if causes are to be sought by experiment.
    pub vary: Option<Locales>,
}

/// Where recorded commands run.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Venue {
    /// On this host, whatever image they had
    Local,
    /// Only in their recorded image
    Docker,
    /// As jobs. Ctrl-C cancels them, and a command that is started again picks them up
    Slurm,
}

#[derive(Serialize, Deserialize)]
pub struct Replayed {
    pub event: StageReplayed,
    pub preflight: Option<PreflightChecked>,
    pub explanation: Explanation,
    /// The ledger's own objects were damaged.
    pub found_damage: bool,
    /// It was not replayed for want of a GPU, and that is accepted.
    pub lacks_gpu: bool,
}

/// What a report says beyond the event.
#[derive(Default, Serialize, Deserialize)]
pub struct Explanation {
    /// What may explain the verdict, or cure it.
    pub clues: Vec<String>,
    /// The last lines that a failed rerun printed.
    pub last_lines: Vec<String>,
    pub contrasts: Vec<Contrast>,
    pub variation: Option<Variation>,
    pub job: Option<slurm::Report>,
}

#[derive(Default)]
struct Findings {
    outputs: Vec<OutputVerdict>,
    /// Unless it is the weakest of the outputs'.
    verdict: Option<Verdict>,
    failure: Option<String>,
    environment: Option<Environment>,
    evidence: Option<Evidence>,
    fed: Vec<StagePath>,
    /// For the stages that read them, in a chain. Absent if the rerun wrote none.
    results: Option<Vec<Fed>>,
    explanation: Explanation,
}

impl Replayed {
    /// What goes into the ledger. Details quote the outputs, which for some stages must stay out of it.
    pub fn into_bodies(mut self, run: &Success) -> impl Iterator<Item = Body> + use<> {
        if run.spec().no_store || !run.spec().secrets.is_empty() {
            self.event.outputs.iter_mut().for_each(|output| output.details.clear());
            self.event.causes.iter_mut().for_each(|cause| cause.contract = None);
        }
        self.preflight.map(Body::from).into_iter().chain([self.event.into()])
    }
}

impl Replayer<'_> {
    /// `show` hears each line that the rerun prints.
    pub fn replay(&self, run: &Success, show: &(dyn Fn(&str) + Sync)) -> Replayed {
        let mut preflight = None;
        let (needs_gpu, may_need_gpu) = self.absent_gpu(run);
        let findings = match plan::step(run.spec()) {
            Step::NoOutputs | Step::Rerun if needs_gpu => {
                Err(Error::unavailable(format!("{} here, and it needs one", environment::gpu::ABSENT)))
            }
            // A built-in stage with none has its events to compare.
            Step::NoOutputs if command::is(run.spec()) => {
                Err(Error::unavailable("it has no outputs to compare").old_hint("declare what it writes"))
            }
            Step::Rehash => self
                .rehash_observed(run)
                .map(|()| Findings { outputs: unjudged(run, Verdict::Observed), ..Findings::default() }),
            Step::NoOutputs | Step::Rerun => {
                self.rehash_observed(run).and_then(|()| self.rerun(run, &mut preflight, show))
            }
        };
        let is_about_gpu = |error: &Error| {
            error.exit == Exit::Unavailable && error.message.starts_with(environment::gpu::ABSENT)
        };
        let lacks_gpu = (needs_gpu || may_need_gpu) && findings.as_ref().is_err_and(is_about_gpu);
        Replayed { preflight, lacks_gpu, ..self.conclude(run, findings) }
    }

    fn not_replayed(&self, run: &Success, why: Error) -> Replayed {
        self.conclude(run, Err(why))
    }

    fn conclude(&self, run: &Success, findings: Result<Findings>) -> Replayed {
        let found_damage = findings.as_ref().is_err_and(|error| error.exit == Exit::Damaged);
        let findings = findings.unwrap_or_else(|error| Findings {
            outputs: unjudged(run, Verdict::NotReplayable),
            failure: Some(error.message),
            explanation: Explanation { clues: Vec::from_iter(error.hint), ..Explanation::default() },
            ..Findings::default()
        });
        self.chain.iter().for_each(|chain| chain.publish(run, findings.results.clone()));
        let causes = findings.explanation.variation.iter().flat_map(|variation| &variation.causes);
        let event = StageReplayed::builder()
            .of(Recorded::builder().ledger(self.ledger).run(run.run).index(run.index).build())
            .verdict(findings.verdict.unwrap_or_else(|| plan::weakest(&findings.outputs)))
            .maybe_reason(findings.failure)
            .outputs(findings.outputs)
            .maybe_environment(findings.environment)
            .maybe_evidence(findings.evidence)
            .fed(findings.fed)
            .causes(causes.map(|cause| cause.sensitivity.clone()).collect());
        Replayed {
            event: event.build(),
            preflight: None,
            explanation: findings.explanation,
            found_damage,
            lacks_gpu: false,
        }
    }

    /// Under `accept_no_gpu` on a host with none: whether the stage asks for one, and whether it may have followed
    /// `--device` to one.
    fn absent_gpu(&self, run: &Success) -> (bool, bool) {
        let job =
            trial::job(run).ok().filter(|_| self.accept_no_gpu && environment::gpu::visible().is_empty());
        job.map_or((false, false), |job| (job.gpu_request(None).is_some(), may_use_gpu(&job, run)))
    }

    /// How a stage would be replayed, and why it would not be.
    pub fn preview(&self, run: &Success) -> (&'static str, Option<String>) {
        let way = match plan::step(run.spec()) {
            Step::Rehash => return ("rehash", None),
            _ if self.runs_command_on_host(run) => "host",
            _ if command::is(run.spec()) => "container",
            _ => "built-in",
        };
        let refusal = trial::job(run).and_then(|job| self.check_allowed(run, &job)).err();
        (way, refusal.map(|error| format!("{error}; {}", error.hint.as_deref().unwrap_or_default())))
    }

    fn rehash_observed(&self, run: &Success) -> Result<()> {
        let outputs = run.spec().outputs.iter().zip(&run.finished.outputs);
        for (_, output) in outputs.filter(|(declared, _)| declared.compare == Contract::Observed) {
            if run.spec().no_store {
                mirror::check_live(run, output, self.live, self.objects)?;
            } else {
                self.objects.check(&output.object()).map_err(|error| error.at(&output.path))?;
            }
        }
        Ok(())
    }

    pub fn runs_command_on_host(&self, run: &Success) -> bool {
        command::is(run.spec()) && (run.started.image.is_none() || self.on == Some(Venue::Local))
    }

    fn trusts(&self, run: &Success) -> bool {
        self.allow_commands || self.own_keys.contains(&run.signer)
    }

    /// What someone else signed runs only where it can reach nothing of the user's.
    fn check_allowed(&self, run: &Success, job: &Job) -> Result<()> {
        if self.on == Some(Venue::Docker) && self.runs_command_on_host(run) {
            return Err(
                Error::unavailable("it was recorded without an image").old_hint("leave out `--on docker`")
            );
        }
        let spec = run.spec();
        let risk = match job.declaration().starts_programs && !self.trusts(run) {
            true if self.runs_command_on_host(run) => "its command",
            true if spec.resources.network => "it asks for a network, and",
            true if !spec.secrets.is_empty() => "it asks for secrets, and",
            // A built-in stage's worker runs on the host, where a variable can make it load any library.
            true if job.declaration().command.is_none() && !spec.variables.is_empty() => {
                "it sets variables, and"
            }
            _ => return Ok(()),
        };
        Err(Error::unavailable(format!("{risk} was signed by someone else's key"))
            .old_hint("read it with --dry-run, and pass --allow-commands to run it with your rights"))
    }

    fn rerun(
        &self,
        run: &Success,
        readings: &mut Option<PreflightChecked>,
        show: &(dyn Fn(&str) + Sync),
    ) -> Result<Findings> {
        let yard = Mirror::yard(run, self.live)?;
        let trials = Trials { replayer: self, run, yard: yard.path(), show };
        let job = trials.job()?;
        self.check_allowed(run, &job)?;
        let secrets = Secrets::from_environment(&run.spec().secrets, None)?;
        let feed = self.chain.as_ref().map(|chain| chain.await_inputs(run)).transpose()?.unwrap_or_default();
        let _turn = self.await_host(run, &job, yard.path(), readings)?;

        let supplies = feed.fed.iter().map(|fed| fed.kept.clone()).collect();
        let conditions = Conditions { supplies, ..Conditions::default() };
        let trial = trials.run(&conditions)?;
        let (mut findings, looks_like_clock) = self.judge(run, &job, &trial, !feed.fed.is_empty())?;
        findings.fed = conditions.supplies.iter().map(|supply| supply.path().clone()).collect();
        findings.explanation.clues.extend(feed.clues(&findings.outputs));
        if self.threads.is_some() && run.spec().variables.contains_key("OMP_NUM_THREADS") {
            findings
                .explanation
                .clues
                .push("its spec pins the thread count, which --threads does not change".to_owned());
        }
        if let Some(chain) = self.chain.as_ref().filter(|_| trial.outcome.result.is_ok()) {
            findings.results = Some(chain.keep(run, &trial.outputs(), &findings.outputs)?);
        }
        let has_diverged = findings.verdict == Some(Verdict::Diverged);
        self.explain(
            &trials,
            conditions,
            vary::First { trial, has_diverged, looks_like_clock },
            &mut findings,
        )?;

        for detail in findings.outputs.iter_mut().flat_map(|output| &mut output.details) {
            let texts = detail.values.iter_mut().flatten().chain([&mut detail.summary]);
            texts.for_each(|text| *text = secrets.masked(text));
        }
        Ok(findings)
    }

    /// Waits for the GPUs if the stage may use them, and checks what it required of its host.
    fn await_host(
        &self,
        run: &Success,
        job: &Job,
        yard: &Path,
        readings: &mut Option<PreflightChecked>,
    ) -> Result<Option<MutexGuard<'_, ()>>> {
        let gpus = job.gpus(self.run_options.device);
        let turn = (may_use_gpu(job, run) || !gpus.is_empty()).then(|| self.gpus.lock().unwrap());
        let locate =
            |path: &StagePath| if path.is_inside() { yard.to_owned() } else { self.live.locate(path) };
        *readings = preflight::read(&job.requirements, &gpus, locate);
        readings.as_ref().map_or(Ok(()), preflight::judge).map(|()| turn)
    }

    /// Adds leads, and causes if they are asked for. This may rerun the stage, and changes no verdict.
    fn explain(
        &self,
        trials: &Trials<'_>,
        conditions: Conditions,
        first: vary::First<'_>,
        findings: &mut Findings,
    ) -> Result<()> {
        let (run, has_diverged) = (trials.run, first.has_diverged);
        let mut undeclared = clues::undeclared(run, self.live, &first.trial);
        if has_diverged {
            findings.explanation.clues.extend(clues::circumstances(run, self.live, &first.trial));
        }
        if let Some(locales) = &self.vary {
            findings.explanation.variation = Some(vary::experiment(trials, locales, first)?);
        } else if first.trial.outcome.result.is_err()
            && undeclared.is_empty()
            && self.runs_command_on_host(run)
            && crate::host::runners::trace::check_allowed().is_ok()
        {
            // It failed without a word of what it missed, so it is watched while it fails again.
            drop(first);
            undeclared =
                clues::undeclared(run, self.live, &trials.run(&Conditions { traced: true, ..conditions })?);
        }
        if has_diverged && !undeclared.is_empty() {
            let missed = text::some_of(&undeclared, 5);
            let missed = format!("it seems to need {missed}, which it did not declare as input");
            findings.failure = Some(
                findings.failure.take().map_or(missed.clone(), |failure| format!("{failure}; {missed}")),
            );
        }
        Ok(())
    }

    /// Also says whether all that broke a contract looks like times.
    fn judge(&self, run: &Success, job: &Job, trial: &Trial<'_>, is_fed: bool) -> Result<(Findings, bool)> {
        let (mut explanation, mut looks_like_clock) = (Explanation::default(), false);
        let Judgement { verdict, mut outputs, reason, clues } = match &trial.outcome.result {
            Ok(products) => {
                let judged = self.judge_outputs(run, &trial.outputs())?;
                let mut broken = judged.iter().filter(|judged| !judged.verdict.verdict.passes());
                looks_like_clock = broken.all(|judged| {
                    judged.comparison.as_ref().is_some_and(crate::formats::diff::advice::is_clockwork)
                });
                explanation.clues = judged.iter().flat_map(|judged| judged.clues.clone()).collect();
                job.judge(Rerun {
                    recorded: run,
                    objects: self.objects,
                    evidence: self.evidence,
                    reports: &trial.outcome.reports,
                    scans: &products.outputs,
                    run_options: self.run_options,
                    outputs: judged.into_iter().map(|judged| judged.verdict).collect(),
                    is_fed,
                })?
            }
            Err(failure) => {
                explanation.last_lines = trial.last_lines.clone();
                Judgement {
                    outputs: unjudged(run, Verdict::Diverged),
                    ..Judgement::diverged(format_args!("the rerun failed: {}", failure.error))
                }
            }
        };
        if verdict == Verdict::SameBehaviour {
            // How the bytes of two engines differ says nothing.
            outputs.iter_mut().for_each(|output| (output.details, output.distance) = Default::default());
            explanation.clues.clear();
        }
        explanation.clues.extend(clues);
        if matches!(verdict, Verdict::Diverged | Verdict::WithinTolerance) {
            let image = run.started.image.as_ref();
            let present = (&trial.environment, image.filter(|_| self.on != Some(Venue::Local)));
            explanation.contrasts = environment::contrasts((&run.started.environment, image), present);
        }
        let findings = Findings {
            outputs,
            verdict: Some(verdict),
            failure: reason,
            environment: Some(trial.environment.clone()),
            evidence: Some(trial.outcome.evidence.clone()),
            explanation,
            ..Findings::default()
        };
        Ok((findings, looks_like_clock))
    }
}

/// A stage that followed `--device` has it only in its events, so the recorded host must tell.
fn may_use_gpu(job: &Job, run: &Success) -> bool {
    job.needs_gpu(Some(Device::Cuda(0))) && !run.started.environment.gpus.is_empty()
}

fn unjudged(run: &Success, verdict: Verdict) -> Vec<OutputVerdict> {
    run.finished.outputs.iter().map(|output| plan::unjudged(output, verdict)).collect()
}

//! Reruns recorded stages, each in a fresh folder that holds only its recorded inputs.
//!
//! Invariant: a replay does not write to the project or to a declared input, and does not pass on
//! the strength of a live file. What cannot be kept from those is `not-replayable`.

mod clues;
mod isolation;
mod mirror;
mod scope;

use std::{collections::VecDeque, sync::Mutex};

use ledger_schema::{
    KeyId, LedgerId, StagePath,
    body::{
        Cause, Contract, Environment, Evidence, OutputVerdict, PreflightChecked, Recorded, StageReplayed,
        Verdict,
    },
};
use stagelog_replay::{
    history::Success,
    plan::{self, Step},
};

pub use scope::caveats;

use self::mirror::Mirror;
use crate::{
    environment::{self, gpu::Device},
    error::{Error, Exit, Result},
    executor::{Execution, Job, Occasion, Outcome, Purpose, Wishes, Workspace, preflight},
    objects::{Objects, Scan, Secrets},
    runners::Echo,
    stages::{self, Judgement, Rerun, command},
    terminal,
};

/// How much of a failed rerun's output is searched for clues, and shown.
const LAST_LINES: usize = 40;

pub struct Replayer<'a> {
    pub ledger: LedgerId,
    pub objects: &'a Objects,
    /// Where the logs of reruns go.
    pub evidence: &'a Objects,
    pub live: &'a Workspace,
    /// Commands signed by any other key are someone else's, and run only if allowed.
    pub own_key: Option<KeyId>,
    pub allow_commands: bool,
    pub threads: Option<usize>,
    pub on: Option<Venue>,
    pub wishes: &'a Wishes,
    /// Held by the one stage that may use GPUs.
    pub gpus: Mutex<()>,
}

/// Where recorded commands run.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Venue {
    /// On this host, whatever image they had
    Local,
    /// Only in their recorded image
    Docker,
}

pub struct Replayed {
    pub event: StageReplayed,
    pub preflight: Option<PreflightChecked>,
    /// What may explain the verdict, or cure it.
    pub clues: Vec<String>,
    /// The last lines that a failed rerun printed.
    pub last_lines: Vec<String>,
    /// The ledger's own objects were damaged.
    pub found_damage: bool,
}

#[derive(Default)]
struct Findings {
    outputs: Vec<OutputVerdict>,
    /// Unless it is the weakest of the outputs'.
    verdict: Option<Verdict>,
    failure: Option<String>,
    environment: Option<Environment>,
    evidence: Option<Evidence>,
    clues: Vec<String>,
    last_lines: Vec<String>,
}

impl Replayer<'_> {
    /// `show` hears each line that the rerun prints.
    pub fn replay(&self, run: &Success, show: &(dyn Fn(&str) + Sync)) -> Replayed {
        let all =
            |verdict| run.finished.outputs.iter().map(|output| plan::unjudged(output, verdict)).collect();
        let mut preflight = None;
        let findings = match plan::step(run.spec()) {
            // A built-in stage with none has its events to compare.
            Step::NoOutputs if run.spec().kind == command::KIND => {
                Err(Error::unavailable("it has no outputs to compare").hint("declare what it writes"))
            }
            Step::Rehash => self
                .rehash_observed(run)
                .map(|()| Findings { outputs: all(Verdict::Observed), ..Findings::default() }),
            Step::NoOutputs | Step::Rerun => {
                self.rehash_observed(run).and_then(|()| self.rerun(run, &mut preflight, show))
            }
        };
        let found_damage = findings.as_ref().is_err_and(|error| error.exit == Exit::Damaged);
        let findings = findings.unwrap_or_else(|error| Findings {
            outputs: all(Verdict::NotReplayable),
            failure: Some(error.message),
            clues: Vec::from_iter(error.hint),
            ..Findings::default()
        });
        let event = StageReplayed::builder()
            .of(Recorded::builder().ledger(self.ledger).run(run.run).index(run.index).build())
            .verdict(findings.verdict.unwrap_or_else(|| plan::weakest(&findings.outputs)))
            .maybe_reason(findings.failure)
            .outputs(findings.outputs)
            .maybe_environment(findings.environment)
            .maybe_evidence(findings.evidence);
        Replayed {
            event: event.build(),
            preflight,
            clues: findings.clues,
            last_lines: findings.last_lines,
            found_damage,
        }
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
        run.spec().kind == command::KIND && (run.started.image.is_none() || self.on == Some(Venue::Local))
    }

    fn trusts(&self, run: &Success) -> bool {
        self.allow_commands || self.own_key == Some(run.signer)
    }

    /// What someone else signed runs only where it can reach nothing of the user's.
    fn check_allowed(&self, run: &Success, job: &Job) -> Result<()> {
        if self.on == Some(Venue::Docker) && self.runs_command_on_host(run) {
            return Err(
                Error::unavailable("it was recorded without an image").hint("leave out `--on docker`")
            );
        }
        let spec = run.spec();
        let risk = match job.stage.traits().starts_programs && !self.trusts(run) {
            true if self.runs_command_on_host(run) => "its command",
            true if spec.resources.network => "it asks for a network, and",
            true if !spec.secrets.is_empty() => "it asks for secrets, and",
            // A built-in stage's worker runs on the host, where a variable can make it load any library.
            true if job.stage.command().is_none() && !spec.variables.is_empty() => "it sets variables, and",
            _ => return Ok(()),
        };
        Err(Error::unavailable(format!("{risk} was signed by someone else's key"))
            .hint("read it with `stagelog show`, and pass --allow-commands to run it with your rights"))
    }

    fn rerun(
        &self,
        run: &Success,
        readings: &mut Option<PreflightChecked>,
        show: &(dyn Fn(&str) + Sync),
    ) -> Result<Findings> {
        let spec = run.spec();
        let mut job = Job::new(run.name.clone(), spec.clone(), stages::recorded(spec)?);
        job.requirements = run.started.requirements.clone();
        job.requirements.host = None;
        self.check_allowed(run, &job)?;
        let secrets = Secrets::from_environment(&spec.secrets, None)?;
        let mirror = Mirror::new(run, self.live)?;

        let gpus = job.gpus(self.wishes.device);
        // A stage that followed `--device` has it only in its events, so the recorded host must tell.
        let may_use_gpu =
            job.stage.gpus(Some(Device::Cuda(0))).is_some() && !run.started.environment.gpus.is_empty();
        let _turn = (may_use_gpu || !gpus.is_empty()).then(|| self.gpus.lock().unwrap());
        let locate =
            |path: &StagePath| if path.is_inside() { mirror.workspace() } else { self.live }.locate(path);
        *readings = preflight::read(&job.requirements, &gpus, locate);
        readings.as_ref().map_or(Ok(()), preflight::judge)?;

        let exposure = self
            .runs_command_on_host(run)
            .then(|| isolation::Exposure::of(run, &mirror, self.objects))
            .transpose()?;
        mirror.fill(self.objects, exposure.as_ref().map_or(&[], isolation::Exposure::covered))?;
        let occasion = Occasion {
            purpose: Purpose::Replay(run, self.objects),
            wishes: self.wishes,
            image: run.started.image.as_ref().filter(|_| self.on != Some(Venue::Local)),
            trusted_project: self.trusts(run).then(|| self.live.root()),
        };
        let execution = Execution::prepare(&job, mirror.workspace(), self.evidence, secrets, occasion)?;
        for (position, recorded) in run.started.inputs.iter().enumerate() {
            if let Some(change) =
                Scan::changes(recorded, execution.inputs().get(position), self.objects).first()
            {
                return Err(Error::unavailable(format!("the recorded inputs cannot be had: {change}")));
            }
        }
        let launch = exposure
            .as_ref()
            .map(|exposure| exposure.launch(execution.inputs(), self.threads))
            .transpose()?
            .unwrap_or_default();
        let environment = execution.environment(&launch);

        let last_lines = Mutex::new(VecDeque::new());
        let hear = |line: &str| {
            show(line);
            let mut lines = last_lines.lock().unwrap();
            lines.push_back(line.to_owned());
            if lines.len() > LAST_LINES {
                lines.pop_front();
            }
        };
        let Outcome { result, evidence, reports, .. } = execution.run(&launch, Echo::Lines(&hear));
        let mut findings = Findings { evidence: Some(evidence), ..Findings::default() };
        match result {
            Ok(products) => {
                let (scans, outputs) = (&products.outputs, self.by_bytes(run, &products.outputs));
                let rerun = Rerun {
                    recorded: run,
                    objects: self.objects,
                    evidence: self.evidence,
                    reports: &reports,
                    scans,
                    wishes: self.wishes,
                    outputs,
                };
                let Judgement { verdict, outputs, reason, clues } = job.stage.judge(rerun)?;
                findings = Findings { verdict: Some(verdict), outputs, failure: reason, clues, ..findings };
            }
            // These say something about this machine, and nothing about the stage.
            Err(failure) if matches!(failure.cause, Cause::Unavailable | Cause::Interrupted) => {
                return Err(failure.error);
            }
            Err(failure) => {
                if let Some(folder) = exposure.iter().flat_map(isolation::Exposure::missing_toolchains).next()
                {
                    return Err(Error::unavailable(format!(
                        "{}, and the project's {folder} is not here",
                        failure.error
                    ))
                    .hint("make that environment again"));
                }
                findings.outputs = run
                    .finished
                    .outputs
                    .iter()
                    .map(|output| plan::unjudged(output, Verdict::Diverged))
                    .collect();
                findings.verdict = Some(Verdict::Diverged);
                findings.failure = Some(format!("the rerun failed: {}", failure.error));
                findings.last_lines = last_lines.lock().unwrap().drain(..).collect();
            }
        }
        if findings.verdict == Some(Verdict::Diverged) {
            let undeclared = clues::undeclared(
                run,
                self.live,
                last_lines.into_inner().unwrap().iter().chain(&findings.last_lines),
            );
            if !undeclared.is_empty() {
                let missed = format!(
                    "it seems to need {}, which it did not declare as input",
                    terminal::some_of(&undeclared, 5)
                );
                findings.failure =
                    Some(findings.failure.map_or(missed.clone(), |failure| format!("{failure}; {missed}")));
            }
            findings.clues.extend(clues::circumstances(
                run,
                &environment::differences(&run.started.environment, &environment),
            ));
            let hidden = exposure.iter().flat_map(|exposure| exposure.covered());
            let hidden = hidden.filter(|door| {
                !run.started.inputs.iter().any(|input| self.live.absolute(&input.path).contains(door))
            });
            findings.clues.extend(hidden.map(|door| {
                format!("{door} was hidden: a link or an editable install leads there, but it is no input")
            }));
        }
        Ok(Findings { environment: Some(environment), ..findings })
    }

    fn by_bytes(&self, run: &Success, replayed: &[Scan]) -> Vec<OutputVerdict> {
        let outputs = run.spec().outputs.iter().zip(&run.finished.outputs).zip(replayed);
        let judge = |((declared, recorded), replayed): ((&ledger_schema::body::Output, _), &Scan)| {
            plan::judge(
                declared.compare,
                recorded,
                Some(&replayed.artifact),
                &Scan::changes(recorded, Some(replayed), self.objects),
            )
        };
        outputs.map(judge).collect()
    }
}

//! The steps of replaying a stage that must be run again: wait for its turn, rerun it, judge it and explain it.

use std::{path::Path, sync::MutexGuard};

use ledger_schema::{
    StagePath,
    body::{OutputVerdict, PreflightChecked, Verdict},
};
use stagelog_replay::history::Success;

use super::{
    ReplayTask, Replayer, RerunError,
    chain::ChainFeed,
    clues, exact, may_use_gpu,
    mirror::Mirror,
    python::{PythonUsed, StagePython, starts_uv},
    replayed::RerunFindings,
    trial::{Conditions, Trial, Trials},
    vary::{self, FirstRerun, Variation, VarySettings},
};
use crate::{
    base::{
        error::{ErrorKind, Result},
        os::signals,
        text,
    },
    host::{python::PythonError, runners::trace},
    stage::{Job, outside, preflight},
    store::objects::Secrets,
};

impl Replayer<'_> {
    /// Reruns a stage and judges it. What was measured of this host is left in `readings`, even after an error.
    pub(super) fn rerun(
        &self,
        task: ReplayTask<'_>,
        readings: &mut Option<PreflightChecked>,
        used_python: &mut Option<PythonUsed>,
        show: &(dyn Fn(&str) + Sync),
    ) -> Result<RerunFindings> {
        let run = task.run;
        let work_folder = Mirror::work_folder(run, self.live)?;
        let job = self.allowed_job(run)?;
        let python = self.choose_python(run, work_folder.path())?;
        *used_python = python.as_ref().and_then(StagePython::used);
        let trials =
            Trials { replayer: self, run, work_folder: work_folder.path(), python: python.as_ref(), show };
        let secrets = Secrets::from_environment(&run.spec().secrets, None)?;
        let feed = match &self.chain {
            Some(chain) => chain.await_inputs(run)?,
            None => ChainFeed::default(),
        };
        let _gpu_turn = self.await_host(run, &job, work_folder.path(), readings)?;

        let supplies = feed.supplies();
        let is_fed = !supplies.is_empty();
        let steps = self.step_task(run, task.part, is_fed);
        let conditions = Conditions { supplies, traced: true, steps, ..Conditions::default() };
        let mut trial = self.first_trial(&trials, &conditions)?;
        if let Some(refusal) = trial.exact.refusal.clone() {
            return Err(RerunError::RefusedInRerun { refusal }.into());
        }
        if exact::is_exact_twice(run, &trial) {
            trial.steps.other_facts.retain(|fact| !exact::is_about_hardware(fact));
        }
        if let Some(python) = &python {
            python.check_was_not_needed(run, &trial)?;
        }
        // Only now does it show that a script starts a Python, of which the record has no lock.
        let lacks_lock = python.is_none() && (trial.has_used_packages || starts_uv(run));
        if lacks_lock && self.python.rebuilds {
            return Err(PythonError::NoLock.into());
        }
        let mut findings = self.judge(run, &job, &trial, is_fed)?;
        if lacks_lock {
            let name = &run.name;
            findings.explanation.untested.push(format!("{name} uses packages of a Python that its record has no lock of, so their versions were not checked"));
        }
        if findings.verdict == Verdict::Diverged {
            self.check_nothing_was_lacking(run, &job, &trial)?;
        }
        findings.weigh_steps(run, steps, &trial.steps, &secrets);
        self.weigh_exact(run, &trial, &mut findings)?;
        self.weigh_borrowing(run, &trial, &secrets, &mut findings);
        findings.fed = conditions.supplies.iter().map(|supply| supply.path().clone()).collect();

        let clues = &mut findings.explanation.clues;
        clues.extend(feed.clues(&findings.outputs));
        if self.threads.is_some() && run.spec().variables.contains_key("OMP_NUM_THREADS") {
            clues.push("its spec pins the thread count, which --threads does not change".to_owned());
        }
        if let Some(chain) = &self.chain
            && trial.outcome.result.is_ok()
        {
            findings.chained_outputs = Some(chain.keep(run, &trial.outputs(), &findings.outputs)?);
        }

        let first = FirstRerun { trial, has_diverged: findings.verdict == Verdict::Diverged };
        self.explain(&trials, first, &mut findings)?;
        mask_details(&mut findings.outputs, &secrets);
        for sentence in findings.explanation.untested.iter_mut().chain(&mut findings.explanation.clues) {
            *sentence = secrets.masked(sentence);
        }
        Ok(findings)
    }

    /// Reruns the stage under a trace. A command that needs the tracer's place for itself gets a rerun without one.
    fn first_trial<'t>(&self, trials: &Trials<'t>, conditions: &Conditions) -> Result<Trial<'t>> {
        let trial = trials.run(conditions)?;
        if !trial.traced.blind.iter().any(|what| what == trace::OWN_TRACER) {
            return Ok(trial);
        }
        // The second rerun has the same folder as the first, which must therefore go.
        drop(trial);
        trials.run(&Conditions { traced: false, ..conditions.clone() })
    }

    /// Notes what the rerun borrowed. Under a seal, one that is not known to have borrowed nothing does not pass.
    fn weigh_borrowing(
        &self,
        run: &Success,
        trial: &Trial<'_>,
        secrets: &Secrets,
        findings: &mut RerunFindings,
    ) {
        let mut borrowing = trial.borrowing.clone();
        for thing in borrowing.borrowed.iter_mut().chain(&mut borrowing.denied) {
            thing.name = secrets.masked(&thing.name);
        }
        if findings.verdict.passes() {
            // It has done without those.
            borrowing.denied.clear();
        }
        if !borrowing.denied.is_empty() {
            findings.add_reason(format!("the seal kept it from {}", outside::describe(&borrowing.denied)));
        }
        if self.sealed && findings.verdict.passes() && borrowing.is_sealed() != Some(true) {
            let why = match &borrowing.unknown_because {
                Some(reason) => reason.clone(),
                None => format!(
                    "it used {}, which is no input and which no installed package lists",
                    outside::describe(&borrowing.borrowed)
                ),
            };
            *findings = RerunFindings::not_replayable(run, RerunError::NotSealed { why }.into());
        }
        findings.explanation.borrowing = Some(borrowing);
    }

    /// Waits for the GPUs if the stage may use them, and checks what it required of its host. The stage has the
    /// GPUs to itself until the result is dropped.
    fn await_host(
        &self,
        run: &Success,
        job: &Job,
        work_folder: &Path,
        readings: &mut Option<PreflightChecked>,
    ) -> Result<Option<MutexGuard<'_, ()>>> {
        let gpus = job.gpus(self.run_options.device);
        let uses_gpu = may_use_gpu(job, run) || !gpus.is_empty();
        let gpu_turn = if uses_gpu { Some(self.gpu_turn.lock().unwrap()) } else { None };

        // A rerun writes the project's files in its work folder, so that is the disk to be measured for them.
        let locate =
            |path: &StagePath| if path.is_inside() { work_folder.to_owned() } else { self.live.locate(path) };
        *readings = preflight::read(&job.requirements, &gpus, locate);
        if let Some(readings) = readings {
            preflight::judge(readings)?;
        }
        Ok(gpu_turn)
    }

    /// Adds clues, and causes if they are asked for. This may rerun the stage, and changes no verdict.
    fn explain(
        &self,
        trials: &Trials<'_>,
        first: FirstRerun<'_>,
        findings: &mut RerunFindings,
    ) -> Result<()> {
        let run = trials.run;
        let has_diverged = first.has_diverged;
        let mut undeclared = clues::named_in_output(run, self.live, &first.trial);
        if first.trial.outcome.result.is_err() && !first.trial.steps.was_stopped && undeclared.is_empty() {
            undeclared = clues::undeclared(run, self.live, &first.trial);
        }
        if has_diverged {
            findings.explanation.clues.extend(clues::circumstances(run, self.live, &first.trial));
        }

        if let Some(settings) = &self.vary {
            match experiment(trials, settings, first, findings) {
                Ok(variation) => findings.explanation.variation = Some(variation),
                // The replay itself had come to its end, so its verdict stands.
                Err(_) if signals::stopped_by().is_some() => {
                    findings.explanation.has_unfinished_experiments = true;
                    findings
                        .explanation
                        .clues
                        .push("its experiments were interrupted, and show nothing".to_owned());
                }
                // Damage to the ledger outweighs every verdict.
                Err(error) if error.kind() == ErrorKind::Damaged => return Err(error),
                Err(error) => {
                    findings.explanation.has_unfinished_experiments = true;
                    findings
                        .explanation
                        .clues
                        .push(format!("its experiments failed, and show nothing: {error}"));
                }
            }
        }

        if has_diverged && !undeclared.is_empty() {
            let files = text::some_of(&undeclared, 5);
            findings.add_reason(format!("it seems to need {files}, which it did not declare as input"));
        }
        Ok(())
    }
}

/// Seeks the causes, and then the operator of the first step that differs.
fn experiment(
    trials: &Trials<'_>,
    settings: &VarySettings,
    first: FirstRerun<'_>,
    findings: &mut RerunFindings,
) -> Result<Variation> {
    let step_to_narrow = first.trial.steps.difference.as_ref().map(|difference| difference.step);
    let variation = vary::experiment(trials, settings, first)?;
    if let Some(step) = step_to_narrow {
        narrow(trials, &variation, step, findings)?;
    }
    Ok(variation)
}

/// Seeks the operator at which reruns part in `step`, unless the record has told it already.
fn narrow(trials: &Trials<'_>, variation: &Variation, step: u64, findings: &mut RerunFindings) -> Result<()> {
    let Some(steps) = findings.steps.as_mut().filter(|steps| steps.operator.is_none()) else { return Ok(()) };
    let narrowed = vary::narrow(trials, variation, step)?;
    steps.operator = narrowed.operator;
    findings.explanation.clues.push(narrowed.clue);
    Ok(())
}

/// Takes the values of secrets out of the details, which quote the outputs.
fn mask_details(outputs: &mut [OutputVerdict], secrets: &Secrets) {
    for detail in outputs.iter_mut().flat_map(|output| &mut output.details) {
        for value in detail.values.iter_mut().flatten() {
            *value = secrets.masked(value);
        }
        detail.summary = secrets.masked(&detail.summary);
    }
}

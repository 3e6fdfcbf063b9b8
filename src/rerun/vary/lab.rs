//! Runs experiments, keeps what they wrote, and compares them.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use ledger_schema::{
    StagePath,
    body::{Contract, Output, Sensitivity, Verdict},
};
use tempfile::TempDir;

use super::Cause;
use crate::{
    base::{
        error::{Exit, Result},
        os::{files, signals},
    },
    formats::{
        diff,
        diff::{Comparison, advice},
    },
    host::runners::trace::Traced,
    rerun::{
        clues,
        trial::{Conditions, Kept, Trial, Trials},
    },
    store::objects::Secrets,
};

/// A zip keeps its times in steps of two seconds.
const TICK: Duration = Duration::from_millis(2100);

pub struct Lab<'a> {
    pub trials: &'a Trials<'a>,
    reruns: Cell<u32>,
    /// When the latest rerun ended, and how long it took.
    latest: Cell<(Instant, Duration)>,
}

/// What one rerun gave.
pub struct Sample {
    outputs: Result<Vec<Kept>, String>,
    pub missed: Vec<StagePath>,
    pub traced: Traced,
    _folder: TempDir,
}

impl Sample {
    pub fn has_failed(&self) -> bool {
        self.outputs.is_err()
    }
}

/// The gravest way in which two samples differ.
pub struct Effect {
    /// Or else one of them failed, with this message.
    output: Result<StagePath, String>,
    /// Under the contract.
    verdict: Verdict,
    difference: Option<String>,
    loosening: Option<String>,
    pub is_clockwork: bool,
}

impl Effect {
    pub fn words(&self) -> String {
        match &self.output {
            Ok(path) if self.verdict.passes() => format!("{path} changes within its contract"),
            Ok(path) => format!("{path} changes"),
            Err(failure) => format!("a rerun fails: {failure}"),
        }
    }

    pub fn cause(&self, name: &str, evidence: String, pin: &str) -> Cause {
        let sensitivity = Sensitivity::builder()
            .cause(name)
            .evidence(evidence)
            .verdict(self.verdict)
            .pin(pin)
            .maybe_contract(self.loosening.clone());
        Cause { sensitivity: sensitivity.build(), difference: self.difference.clone() }
    }
}

impl<'a> Lab<'a> {
    pub fn new(trials: &'a Trials<'a>) -> Self {
        Self { trials, reruns: Cell::new(0), latest: Cell::new((Instant::now(), Duration::ZERO)) }
    }

    pub fn reruns(&self) -> u32 {
        self.reruns.get()
    }

    pub fn sample(&self, conditions: &Conditions) -> Result<Sample> {
        (self.trials.show)(&format!("experiment {}", self.reruns()));
        self.keep(self.trials.run(conditions)?)
    }

    /// A sample for which every clock has moved on since the last.
    pub fn sample_later(&self, conditions: &Conditions) -> Result<Sample> {
        let (ended, took) = self.latest.get();
        if crate::kinds::command::is(self.trials.run.spec()) {
            std::thread::sleep(TICK.saturating_sub(ended.elapsed() + took / 2));
        }
        self.sample(conditions)
    }

    pub fn keep(&self, trial: Trial<'_>) -> Result<Sample> {
        self.reruns.update(|reruns| reruns + 1);
        self.latest.set((Instant::now(), Duration::from_millis(trial.outcome.evidence.wall_ms)));
        let folder = files::temporary_in(self.trials.yard)?;
        let moved = trial
            .outputs()
            .into_iter()
            .enumerate()
            .map(|(at, output)| output.moved(folder.path().join(at.to_string())));
        let moved = moved.collect::<Result<_>>()?;
        let missed = clues::undeclared(self.trials.run, self.trials.replayer.live, &trial);
        let outputs = trial.outcome.result.map(|_| moved).map_err(|failure| failure.error.message);
        Ok(Sample { outputs, missed, traced: trial.traced, _folder: folder })
    }

    /// Whether it has the recorded bytes, or the recorded content where that is the contract.
    pub fn is_as_recorded(&self, sample: &Sample) -> bool {
        let run = self.trials.run;
        let Ok(outputs) = &sample.outputs else { return false };
        run.spec().outputs.iter().zip(&run.finished.outputs).zip(outputs).all(
            |((declared, recorded), Kept { scan, .. })| {
                let has_content = recorded.content.is_some() && recorded.content == scan.artifact.content;
                declared.compare == Contract::Observed || has_content || scan.artifact.is_same_as(recorded)
            },
        )
    }

    /// For each output, how far two runs are apart when nothing is changed. Only more than that is an effect.
    pub fn floors(&self, a: &Sample, b: &Sample) -> Result<Vec<Verdict>> {
        let (Ok(a), Ok(b)) = (&a.outputs, &b.outputs) else { return Ok(vec![Verdict::Diverged]) };
        let outputs = self.trials.run.spec().outputs.iter().zip(a.iter().zip(b));
        outputs
            .map(|(declared, (a, b))| {
                Ok(if declared.compare == Contract::Observed {
                    Verdict::Diverged
                } else {
                    compare(declared, a, b)?.0
                })
            })
            .collect()
    }

    pub fn effect(&self, a: &Sample, b: &Sample, floors: &[Verdict]) -> Result<Option<Effect>> {
        let (a, b) = match (&a.outputs, &b.outputs) {
            (Ok(a), Ok(b)) => (a, b),
            (Err(_), Err(_)) => return Ok(None),
            (Err(failure), _) | (_, Err(failure)) => {
                let (difference, loosening, is_clockwork) = Default::default();
                return Ok(Some(Effect {
                    output: Err(failure.clone()),
                    verdict: Verdict::Diverged,
                    difference,
                    loosening,
                    is_clockwork,
                }));
            }
        };
        let (spec, mut effects) = (self.trials.run.spec(), Vec::new());
        let secrets = Secrets::from_environment(&spec.secrets, None)?;
        for (position, declared) in
            spec.outputs.iter().enumerate().filter(|(_, output)| output.compare != Contract::Observed)
        {
            let (verdict, comparison) = compare(declared, &a[position], &b[position])?;
            // Packaging is no news to one who compares by content.
            let quiet =
                if declared.compare.looks_inside() { Verdict::SameContent } else { Verdict::Identical };
            if verdict > floors.get(position).map_or(quiet, |&floor| floor.max(quiet)) {
                let comparison = comparison.as_ref();
                effects.push(Effect {
                    output: Ok(declared.path.clone()),
                    verdict: if declared.compare.accepts(verdict) { verdict } else { Verdict::Diverged },
                    difference: comparison
                        .and_then(|found| found.differences.first())
                        .map(|first| secrets.masked(&first.to_string())),
                    loosening: comparison.and_then(|found| advice::loosening(found, declared.into())),
                    is_clockwork: comparison.is_some_and(advice::is_clockwork),
                });
            }
        }
        Ok(effects.into_iter().rev().max_by_key(|effect| (effect.verdict, !effect.is_clockwork)))
    }
}

/// The strongest verdict that holds, and why, if that can be said.
fn compare(declared: &Output, a: &Kept, b: &Kept) -> Result<(Verdict, Option<Comparison>)> {
    let (left, right) = (&a.scan.artifact, &b.scan.artifact);
    if left.object() == right.object() {
        return Ok((if left.is_same_as(right) { Verdict::Identical } else { Verdict::Diverged }, None));
    }
    match diff::compare(&a.side(), &b.side(), declared.path.as_str(), declared.into()) {
        Ok(found) => Ok((found.verdict, Some(found))),
        Err(error) if error.exit == Exit::BadInput => signals::check().map(|()| (Verdict::Diverged, None)),
        Err(error) => Err(error),
    }
}

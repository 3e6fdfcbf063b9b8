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

use super::FoundCause;
use crate::{
    base::{
        error::{Error, ErrorKind, Result},
        os::{files, signals},
    },
    formats::{
        diff,
        diff::{FileComparison, advice},
    },
    host::runners::trace::Traced,
    kinds::command,
    rerun::{
        clues,
        trial::{Conditions, PlacedScan, Trial, Trials},
    },
    store::objects::Secrets,
};

/// Every clock moves on in this time. The coarsest is a zip's, which keeps times in steps of two seconds.
const CLOCK_TICK: Duration = Duration::from_millis(2100);

/// Takes samples of one stage.
pub struct Lab<'a> {
    pub trials: &'a Trials<'a>,
    reruns: Cell<u32>,
    /// When the latest rerun ended.
    latest_end: Cell<Instant>,
    /// How long the latest rerun took.
    latest_duration: Cell<Duration>,
}

/// What one rerun gave.
pub struct Sample {
    /// The outputs, or the error with which the stage failed.
    outputs: Result<Vec<PlacedScan>>,
    /// The project's files that the rerun seems to have missed.
    pub missed: Vec<StagePath>,
    pub traced: Traced,
    /// The outputs lie in this folder, which goes with the sample.
    _folder: TempDir,
}

impl Sample {
    pub fn has_failed(&self) -> bool {
        self.outputs.is_err()
    }
}

/// Two samples that were taken under the same conditions.
pub struct Twins {
    pub first: Sample,
    pub second: Sample,
}

impl Twins {
    pub fn have_both_failed(&self) -> bool {
        self.first.has_failed() && self.second.has_failed()
    }
}

/// The gravest way in which two samples differ.
pub struct Effect {
    subject: EffectSubject,
    /// The verdict that the difference gets under the output's contract.
    verdict: Verdict,
    /// The first difference, with secrets masked.
    difference: Option<String>,
    /// The keys of a contract that would allow the difference.
    loosening: Option<String>,
    pub looks_like_clock: bool,
}

enum EffectSubject {
    /// This output differs.
    Output(StagePath),
    /// One of the two reruns failed.
    Failure(Error),
}

impl Effect {
    fn of_failure(failure: &Error) -> Self {
        Self {
            subject: EffectSubject::Failure(failure.clone()),
            verdict: Verdict::Diverged,
            difference: None,
            loosening: None,
            looks_like_clock: false,
        }
    }

    fn on_output(declared: &Output, gap: &OutputGap, secrets: &Secrets) -> Self {
        let mut effect = Self {
            subject: EffectSubject::Output(declared.path.clone()),
            verdict: if declared.compare.accepts(gap.verdict) { gap.verdict } else { Verdict::Diverged },
            difference: None,
            loosening: None,
            looks_like_clock: false,
        };
        if let Some(comparison) = &gap.comparison {
            effect.difference =
                comparison.differences.first().map(|first| secrets.masked(&first.to_string()));
            effect.loosening = advice::loosening(comparison, declared.into());
            effect.looks_like_clock = advice::is_clockwork(comparison);
        }
        effect
    }

    /// Of two effects with one verdict, the one that does not look like a clock is the graver.
    fn is_graver_than(&self, other: &Self) -> bool {
        if self.verdict != other.verdict {
            return self.verdict > other.verdict;
        }
        other.looks_like_clock && !self.looks_like_clock
    }

    pub fn words(&self) -> String {
        match &self.subject {
            EffectSubject::Output(path) if self.verdict.passes() => {
                format!("{path} changes within its contract")
            }
            EffectSubject::Output(path) => format!("{path} changes"),
            EffectSubject::Failure(failure) => format!("a rerun fails: {failure}"),
        }
    }

    /// Returns the cause `name` as the reason for this effect. `pin` says how the user could remove it.
    pub fn cause(&self, name: &str, evidence: String, pin: &str) -> FoundCause {
        let sensitivity = Sensitivity::builder()
            .cause(name)
            .evidence(evidence)
            .verdict(self.verdict)
            .pin(pin)
            .maybe_contract(self.loosening.clone())
            .build();
        FoundCause { sensitivity, difference: self.difference.clone() }
    }
}

impl<'a> Lab<'a> {
    pub fn new(trials: &'a Trials<'a>) -> Self {
        Self {
            trials,
            reruns: Cell::new(0),
            latest_end: Cell::new(Instant::now()),
            latest_duration: Cell::new(Duration::ZERO),
        }
    }

    pub fn reruns(&self) -> u32 {
        self.reruns.get()
    }

    pub fn sample(&self, conditions: &Conditions) -> Result<Sample> {
        (self.trials.show)(&format!("experiment {}", self.reruns()));
        self.keep(self.trials.run(conditions)?)
    }

    /// Takes a sample for which every clock has moved on since the last sample.
    pub fn sample_later(&self, conditions: &Conditions) -> Result<Sample> {
        // Built-in stages put no time into their outputs, so only a command has to wait.
        if command::is(self.trials.run.spec()) {
            let passed = self.latest_end.get().elapsed() + self.latest_duration.get() / 2;
            std::thread::sleep(CLOCK_TICK.saturating_sub(passed));
        }
        self.sample(conditions)
    }

    /// Takes two samples, between which every clock moves on.
    pub fn twins(&self, conditions: &Conditions) -> Result<Twins> {
        let first = self.sample(conditions)?;
        let second = self.sample_later(conditions)?;
        Ok(Twins { first, second })
    }

    /// Turns a trial into a sample. Its mirror is removed, so that the next trial can have the same path.
    pub fn keep(&self, trial: Trial<'_>) -> Result<Sample> {
        self.reruns.set(self.reruns() + 1);
        self.latest_end.set(Instant::now());
        self.latest_duration.set(Duration::from_millis(trial.outcome.evidence.wall_ms));

        let folder = files::temporary_in(self.trials.work_folder)?;
        let mut moved = Vec::new();
        for (position, output) in trial.outputs().iter().enumerate() {
            moved.push(output.move_to(folder.path().join(position.to_string()))?);
        }
        let missed = clues::undeclared(self.trials.run, self.trials.replayer.live, &trial);
        let outputs = match trial.outcome.result {
            Ok(_) => Ok(moved),
            Err(failure) => Err(failure.error),
        };
        Ok(Sample { outputs, missed, traced: trial.traced, _folder: folder })
    }

    /// Says whether a sample has the recorded bytes, or the recorded content where that is the contract.
    pub fn is_as_recorded(&self, sample: &Sample) -> bool {
        let run = self.trials.run;
        let Ok(outputs) = &sample.outputs else { return false };
        for ((declared, recorded), output) in
            run.spec().outputs.iter().zip(&run.finished.outputs).zip(outputs)
        {
            let sampled = &output.scan.artifact;
            let has_content = recorded.content.is_some() && recorded.content == sampled.content;
            if declared.compare != Contract::Observed && !has_content && !sampled.is_same_as(recorded) {
                return false;
            }
        }
        true
    }

    /// Returns how far each output of the twins is apart. `Diverged` means that no effect can be seen in it.
    pub fn noise_floors(&self, twins: &Twins) -> Result<Vec<Verdict>> {
        let (Ok(first), Ok(second)) = (&twins.first.outputs, &twins.second.outputs) else {
            return Ok(vec![Verdict::Diverged]);
        };
        let mut floors = Vec::new();
        for ((declared, a), b) in self.trials.run.spec().outputs.iter().zip(first).zip(second) {
            if declared.compare == Contract::Observed {
                floors.push(Verdict::Diverged);
            } else {
                floors.push(OutputGap::between(declared, a, b)?.verdict);
            }
        }
        Ok(floors)
    }

    pub fn agree(&self, a: &Sample, b: &Sample) -> Result<bool> {
        Ok(self.effect(a, b)?.is_none())
    }

    /// Returns the gravest difference between two samples, if they have one that matters.
    pub fn effect(&self, a: &Sample, b: &Sample) -> Result<Option<Effect>> {
        self.effect_above(&[], a, b)
    }

    /// Like [`Self::effect`], but an output's difference counts only if it is above that output's noise floor.
    pub fn effect_above(&self, noise_floors: &[Verdict], a: &Sample, b: &Sample) -> Result<Option<Effect>> {
        let (a, b) = match (&a.outputs, &b.outputs) {
            (Ok(a), Ok(b)) => (a, b),
            (Err(_), Err(_)) => return Ok(None),
            (Err(failure), Ok(_)) | (Ok(_), Err(failure)) => return Ok(Some(Effect::of_failure(failure))),
        };
        let spec = self.trials.run.spec();
        let secrets = Secrets::from_environment(&spec.secrets, None)?;
        let mut gravest: Option<Effect> = None;
        for (position, declared) in spec.outputs.iter().enumerate() {
            if declared.compare == Contract::Observed {
                continue;
            }
            let gap = OutputGap::between(declared, &a[position], &b[position])?;
            if !is_effect(gap.verdict, declared.compare, noise_floors.get(position).copied()) {
                continue;
            }
            let effect = Effect::on_output(declared, &gap, &secrets);
            if gravest.as_ref().is_none_or(|gravest| effect.is_graver_than(gravest)) {
                gravest = Some(effect);
            }
        }
        Ok(gravest)
    }
}

/// Says whether a difference with this `verdict` is worth blaming on a factor.
fn is_effect(verdict: Verdict, contract: Contract, noise_floor: Option<Verdict>) -> bool {
    // A change of packaging is no news to a user who compares by content.
    let harmless = if contract.looks_inside() { Verdict::SameContent } else { Verdict::Identical };
    verdict > harmless && noise_floor.is_none_or(|floor| verdict > floor)
}

/// How far two versions of one output are apart.
struct OutputGap {
    /// The strongest verdict that holds, whatever the contract.
    verdict: Verdict,
    /// The comparison is absent if the bytes are equal, or could not be read.
    comparison: Option<FileComparison>,
}

impl OutputGap {
    fn between(declared: &Output, a: &PlacedScan, b: &PlacedScan) -> Result<Self> {
        if a.scan.artifact.object() == b.scan.artifact.object() {
            // Equal bytes may still differ in their executable bit.
            let is_same = a.scan.artifact.is_same_as(&b.scan.artifact);
            let verdict = if is_same { Verdict::Identical } else { Verdict::Diverged };
            return Ok(Self { verdict, comparison: None });
        }
        match diff::compare(&a.side(), &b.side(), declared.path.as_str(), declared.into()) {
            Ok(comparison) => Ok(Self { verdict: comparison.verdict, comparison: Some(comparison) }),
            // Whichever format was found malformed, the two outputs differ and nothing more is known.
            Err(error) if error.kind() == ErrorKind::BadInput => {
                signals::check()?;
                Ok(Self { verdict: Verdict::Diverged, comparison: None })
            }
            Err(error) => Err(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use ledger_schema::body::Verdict::{Diverged, Identical, SameContent, WithinTolerance};

    use super::*;

    fn effect(verdict: Verdict, looks_like_clock: bool) -> Effect {
        let subject = EffectSubject::Output("out".parse().unwrap());
        Effect { subject, verdict, difference: None, loosening: None, looks_like_clock }
    }

    #[test]
    fn packaging_is_an_effect_only_where_bytes_are_compared() {
        assert!(is_effect(SameContent, Contract::Bytes, None));
        assert!(!is_effect(SameContent, Contract::Content, None));
        assert!(!is_effect(SameContent, Contract::Content, Some(Identical)));
        assert!(!is_effect(Identical, Contract::Bytes, None));
    }

    #[test]
    fn a_difference_within_the_noise_is_no_effect() {
        assert!(!is_effect(WithinTolerance, Contract::Content, Some(WithinTolerance)));
        assert!(is_effect(Diverged, Contract::Content, Some(WithinTolerance)));
    }

    #[test]
    fn the_verdict_decides_which_effect_is_graver_and_then_the_clock() {
        assert!(effect(Diverged, true).is_graver_than(&effect(WithinTolerance, false)));
        assert!(!effect(WithinTolerance, false).is_graver_than(&effect(Diverged, true)));
        assert!(effect(Diverged, false).is_graver_than(&effect(Diverged, true)));
        assert!(!effect(Diverged, false).is_graver_than(&effect(Diverged, false)));
    }
}

//! Runs experiments, and keeps what they wrote.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    time::{Duration, Instant},
};

use ledger_schema::{
    StagePath,
    body::{Cause, Contract, Output},
};
use tempfile::TempDir;

use super::significance::{ErrorRate, SignificanceTests};
use crate::{
    base::{error::Result, notice, os::files},
    host::runners::trace::Traced,
    kinds::command,
    rerun::{
        clues,
        trial::{Conditions, PlacedScan, Trial, Trials},
    },
    stage::steps::ExactReports,
};

/// Every clock moves on in this time. The coarsest is a zip's, which keeps times in steps of two seconds.
const CLOCK_TICK: Duration = Duration::from_millis(2100);

/// Where no spinner is drawn, the count of experiments is told at most this often.
const MILESTONE_EVERY: Duration = Duration::from_secs(10);

/// Takes samples of one stage.
pub struct Lab<'a> {
    pub trials: &'a Trials<'a>,
    pub tests: SignificanceTests,
    reruns: Cell<u32>,
    /// When the latest rerun ended.
    latest_end: Cell<Instant>,
    latest_milestone: Cell<Option<Instant>>,
    /// What any pretence could not reach, in words.
    unreached: RefCell<BTreeSet<String>>,
}

/// What one rerun gave.
pub struct Sample {
    /// The outputs, or the error with which the stage failed.
    pub outputs: Result<Vec<PlacedScan>>,
    pub has_timed_out: bool,
    pub wall_ms: u64,
    /// The project's files that the rerun seems to have missed.
    pub missed: Vec<StagePath>,
    pub traced: Traced,
    pub exact: ExactReports,
    /// A checksum of all times that the rerun was told. It is `None` if the rerun may have read the real clock.
    pub clock_readings: Option<u64>,
    /// The outputs lie in this folder, which goes with the sample.
    _folder: TempDir,
}

impl Sample {
    pub fn has_failed(&self) -> bool {
        self.outputs.is_err()
    }
}

impl<'a> Lab<'a> {
    pub fn new(trials: &'a Trials<'a>, error_rate: ErrorRate) -> Self {
        Self {
            trials,
            tests: SignificanceTests::new(error_rate),
            reruns: Cell::new(0),
            latest_end: Cell::new(Instant::now()),
            latest_milestone: Cell::new(None),
            unreached: RefCell::default(),
        }
    }

    pub fn reruns(&self) -> u32 {
        self.reruns.get()
    }

    pub fn unreached(&self) -> Vec<String> {
        self.unreached.borrow().iter().cloned().collect()
    }

    /// Returns the outputs that the stage declares.
    pub fn outputs(&self) -> &'a [Output] {
        &self.trials.run.spec().outputs
    }

    pub fn is_command(&self) -> bool {
        command::is(self.trials.run.spec())
    }

    pub fn sample(&self, conditions: &Conditions) -> Result<Sample> {
        (self.trials.show)(&format!("experiment {}", self.reruns()));
        if self.latest_milestone.get().is_none_or(|latest| latest.elapsed() >= MILESTONE_EVERY) {
            notice::milestone(format_args!("varying {}: experiment {}", self.trials.run.name, self.reruns()));
            self.latest_milestone.set(Some(Instant::now()));
        }
        self.keep(self.trials.run(conditions)?)
    }

    /// Waits until every real clock has moved on since the last sample.
    pub fn await_clock_tick(&self) {
        std::thread::sleep(CLOCK_TICK.saturating_sub(self.latest_end.get().elapsed()));
    }

    /// Turns a trial into a sample. Its mirror is removed, so that the next trial can have the same path.
    pub fn keep(&self, trial: Trial<'_>) -> Result<Sample> {
        self.reruns.set(self.reruns() + 1);
        self.latest_end.set(Instant::now());

        let folder = files::temporary_in(self.trials.work_folder)?;
        let mut moved = Vec::new();
        for (position, output) in trial.outputs().iter().enumerate() {
            moved.push(output.move_to(folder.path().join(position.to_string()))?);
        }
        let clock_readings = match &trial.interception {
            Some(report) if report.unreached.is_empty() => Some(report.clock_readings),
            Some(report) => {
                self.unreached.borrow_mut().extend(report.unreached.iter().cloned());
                None
            }
            // A built-in stage puts no time into its outputs.
            None if !self.is_command() => Some(0),
            None => None,
        };
        let missed = clues::undeclared(self.trials.run, self.trials.replayer.live, &trial);
        let has_timed_out =
            trial.outcome.result.as_ref().is_err_and(|failure| failure.cause == Cause::TimedOut);
        let outputs = match trial.outcome.result {
            Ok(_) => Ok(moved),
            Err(failure) => Err(failure.error),
        };
        Ok(Sample {
            outputs,
            has_timed_out,
            wall_ms: trial.outcome.evidence.wall_ms,
            missed,
            traced: trial.traced,
            exact: trial.exact,
            clock_readings,
            _folder: folder,
        })
    }

    /// Says whether a sample has the recorded bytes, or the recorded content where that is the contract.
    pub fn is_as_recorded(&self, sample: &Sample) -> bool {
        let Ok(outputs) = &sample.outputs else { return false };
        for ((declared, recorded), output) in
            self.outputs().iter().zip(&self.trials.run.finished.outputs).zip(outputs)
        {
            let sampled = &output.scan.artifact;
            let has_content = recorded.has_content_digest_of(sampled);
            if declared.compare != Contract::Observed && !has_content && !sampled.is_same_as(recorded) {
                return false;
            }
        }
        true
    }
}

//! Says what exact arithmetic means for the verdict on a rerun.
//!
//! Invariant: a rerun in which anything was refused does not pass, and nor does one that has not computed on the GPU
//! that the user asked for.

use ledger_schema::body::{ExactReplay, ExactRun, Verdict};
use stagelog_replay::history::Success;

use super::{
    Replayer, RerunError,
    outputs::JudgedOutput,
    replayed::RerunFindings,
    trial::{self, Trial},
};
use crate::{
    base::error::Result,
    host::environment::gpu::{self, Device},
};

/// These of the hook's facts about a process make no difference to exact arithmetic.
const FACTS_OF_HARDWARE: [&str; 8] = [
    "threads",
    "cpu kernels",
    "device",
    "deterministic algorithms",
    "cudnn deterministic",
    "cudnn benchmark",
    "tf32 in products",
    "tf32 in convolutions",
];

impl Replayer<'_> {
    /// Refuses to repeat the work of a GPU on a host that has none, unless the user has moved it to the CPU.
    pub(super) fn check_exact_device(&self, run: &Success) -> Result<()> {
        if let Some(recorded) = &run.finished.exact
            && trial::job(run)?.repeats_on_gpu(self.run_options.device)
            && gpu::visible().is_empty()
        {
            return Err(RerunError::RecordedOnGpu { gpu: recorded.device.clone() }.into());
        }
        Ok(())
    }

    /// Names both devices in the findings of an exact stage. An error makes the stage `not-replayable`.
    pub(super) fn weigh_exact(
        &self,
        run: &Success,
        trial: &Trial<'_>,
        findings: &mut RerunFindings,
    ) -> Result<()> {
        if run.spec().exact.is_none() {
            return Ok(());
        }
        let recorded = run.finished.exact.clone();
        let replayed = trial.exact_run();
        // A rerun that has failed may not have come to its first operator, and has a reason of its own.
        if recorded.is_some() && !findings.explanation.has_crashed {
            if let Some(device @ Device::Cuda(_)) = self.run_options.device
                && !replayed.as_ref().is_some_and(ExactRun::is_on_gpu)
            {
                return Err(RerunError::NotOnDevice { device }.into());
            }
            if replayed.is_none() {
                let name = &run.name;
                findings.explanation.untested.push(format!(
                    "nothing computed exactly in the rerun of {name}, although its record did"
                ));
            }
        }
        findings.exact =
            Some(ExactReplay::builder().maybe_recorded(recorded).maybe_replayed(replayed).build());
        Ok(())
    }
}

/// Says whether the record and the rerun have both computed exactly, so that their hardware explains nothing.
pub(super) fn is_exact_twice(run: &Success, trial: &Trial<'_>) -> bool {
    run.finished.exact.is_some() && trial.exact.has_computed()
}

/// Says whether a clue of the form `threads: recorded 1, replayed 4` is about something that exact arithmetic ignores.
pub(super) fn is_about_hardware(other_fact: &str) -> bool {
    other_fact.split_once(':').is_some_and(|(name, _)| FACTS_OF_HARDWARE.contains(&name))
}

/// Returns advice for each output that may differ only because its tensors lived on another device.
pub(super) fn clues_about_devices(run: &Success, trial: &Trial<'_>, judged: &[JudgedOutput]) -> Vec<String> {
    let Some(recorded) = &run.finished.exact else { return Vec::new() };
    let Some(replayed) = trial.exact_run() else { return Vec::new() };
    let has_tensors_on_gpu = |exact: &ExactRun| exact.is_on_gpu() && !exact.placed;
    if has_tensors_on_gpu(recorded) == has_tensors_on_gpu(&replayed) {
        return Vec::new();
    }
    let mut clues = Vec::new();
    for output in judged {
        let has_same_content =
            output.comparison.as_ref().is_some_and(|found| found.verdict == Verdict::SameContent);
        if has_same_content && output.verdict.verdict == Verdict::Diverged {
            clues.push(format!(
                "{} has the recorded content, but torch.save also stores each tensor's device, so a replay \
                 across devices needs compare = \"content\"",
                output.verdict.path
            ));
        }
    }
    clues
}

//! Brings a stage's outputs into a known state before it runs, and deals with what was moved once it has ended.
//!
//! Invariant: a command finds nothing at an output's path but what its `stage.started` names, among its inputs or in
//! `started_from`. Anything else could pass for its work, as an old checkpoint does for a training's.
//!
//! Checked by `tests/cli/clean_start.rs`, and by the model in `tests/reliability/model`.

mod displaced;
mod links;
mod plan;
mod unfinished;

use ledger_schema::{
    RunId,
    body::{Cause, KeptBecause, KeptOutput, Output},
};
use stagelog_replay::history::Success;

pub use self::unfinished::UnfinishedRuns;
use self::{
    displaced::Displaced,
    plan::{OutputPlan, Planner},
    unfinished::{NotedOutput, RunNote},
};
use super::{Execution, FailedFromState, Failure, Recording, StageOutputError};
use crate::{
    base::{
        error::{Error, Result},
        notice,
        os::files,
    },
    store::objects::{Scan, Scanner},
};

/// The state from which one run of a stage starts. If this is dropped before [`Self::succeed`], what was set aside
/// returns to the places that the stage has not written.
pub struct Start {
    /// What the stage finds at its outputs.
    pub kept: Vec<KeptOutput>,
    displaced: Displaced,
    /// Only a command can resume, so only a command's run is noted.
    note: Option<RunNote>,
}

impl Start {
    /// Clears the way for the outputs of `execution`, whose inputs are hashed. `has_kept_state` says that the
    /// store has a state of the training, or the whole result, which takes the place of an unfinished run's files.
    pub fn prepare(
        execution: &mut Execution<'_>,
        recording: &Recording<'_>,
        last_run: Option<&Success>,
        has_kept_state: bool,
    ) -> Result<Self> {
        let job = execution.job;
        let shelf = execution.workspace.shelf().used_by(recording.writer.run());
        let mut start = Self { kept: Vec::new(), displaced: Displaced::onto(shelf), note: None };
        if job.spec.outputs.is_empty() {
            return Ok(start);
        }
        if job.declaration().command.is_none() {
            start.displaced.take_last_outputs(execution, last_run)?;
            return Ok(start);
        }

        let unfinished = UnfinishedRuns::of(recording.writer.ledger());
        let note = unfinished.note_for(execution);
        let mut earlier = note.read();
        // A crash just after a success was signed leaves that run's note. What the run wrote is no unfinished work.
        earlier.take_if(|earlier| last_run.is_some_and(|success| success.run == earlier.run));
        let planner = Planner::new(execution, recording, last_run, earlier.as_ref(), has_kept_state);
        let mut noted = Vec::new();
        for output in &job.spec.outputs {
            let plan = planner.plan(output)?;
            start.displaced.carry_out(&plan, execution, last_run)?;
            if let Some(reason) = plan.kept_because {
                let run = earlier.as_ref().map(|earlier| earlier.run);
                start.keep(output, reason, run, execution)?;
            }
            if let Some(owner) = plan.other_stage.clone() {
                let shared =
                    Error::from(StageOutputError::OfAnotherStage { path: output.path.clone(), owner });
                notice::tolerated(&shared.at(format_args!("stage {}", job.name)));
            }
            noted.push(NotedOutput::of(&plan));
        }

        // The note comes last. Before now, a kill would have left things at the outputs that are not this run's.
        unfinished.forget_unlisted_at(&noted.iter().map(|output| output.place.clone()).collect::<Vec<_>>());
        execution.listing = Some(note.write(recording.writer.run(), execution, noted)?);
        start.note = Some(note);
        Ok(start)
    }

    /// Hashes what stays at an output, for the record.
    fn keep(
        &mut self,
        output: &Output,
        reason: KeptBecause,
        unfinished_run: Option<RunId>,
        execution: &Execution<'_>,
    ) -> Result<()> {
        let path = &output.path;
        let selection = execution.workspace.output_selection(&execution.job.spec)?;
        let batch = execution.objects.batch();
        let mut scanner: Scanner<'_> = execution.scanner(&selection, &batch);
        if !reason.counts_as_input() {
            scanner.contents = None;
        }
        let Some(scan) = scanner.scan(path, &execution.workspace.locate(path))? else { return Ok(()) };
        batch.commit()?;

        let stage = &execution.job.name;
        let mut kept = KeptOutput::builder().artifact(scan.artifact).reason(reason).build();
        match reason {
            KeptBecause::Unfinished => {
                kept.run = unfinished_run;
                notice::note(format_args!("{stage} starts from what its unfinished run left at {path}"));
                // Now is the time to say so, since to start again costs little yet.
                if execution.job.spec.steps.is_some() {
                    notice::warn(format_args!(
                        "no replay can check the steps of this run; to have them checked, stop it and remove {path}"
                    ));
                }
            }
            KeptBecause::BehindLink => {
                notice::warn(format_args!("{stage} starts from what lies behind the link {path}"));
            }
            _ => {}
        }
        self.kept.push(kept);
        Ok(())
    }

    /// Returns the warnings that a success must carry, because its outputs may rest on older files.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for kept in &self.kept {
            let path = &kept.artifact.path;
            match kept.reason {
                KeptBecause::BehindLink => {
                    warnings.push(format!("it started from what lay behind the link {path}"))
                }
                KeptBecause::OtherStage => {
                    warnings.push(format!("it started from another stage's output at {path}"))
                }
                _ => {}
            }
        }
        warnings
    }

    /// Fails if an output is only what this start has left there.
    pub fn check_written(&self) -> Result<()> {
        self.displaced.check_refilled()
    }

    /// Deletes what was set aside and has another copy. Call this only once the `outputs` are durably recorded.
    pub fn succeed(self, outputs: &[Scan]) {
        if let Some(note) = &self.note {
            note.remove();
        }
        self.displaced.discard_spares(outputs);
    }

    /// Notes what a later run may resume from, and adds to the `failure` how the start may have caused it.
    pub fn fail(self, execution: &Execution<'_>, mut failure: Failure) -> Failure {
        let Some(note) = &self.note else { return failure };
        // If the command ran to its end and the stage was refused, its outputs are no work to build on.
        let was_cut_short = failure.status.is_some()
            || matches!(failure.cause, Cause::TimedOut | Cause::Interrupted | Cause::Unavailable);
        let can_resume = was_cut_short && !execution.has_changed_inputs();
        if note.close(execution.listing.as_ref(), can_resume).is_err() {
            note.remove();
        }

        if failure.status.is_none() || failure.cause != Cause::Failed {
            return failure;
        }
        let source = failure.error.clone();
        let named = self.displaced.users_files_named_by(execution);
        if !named.is_empty() {
            failure.error = FailedFromState::Cleared { source, named }.into();
        } else if self.kept.iter().any(|kept| kept.reason == KeptBecause::Unfinished) {
            failure.error = FailedFromState::Resumed { source }.into();
        }
        failure
    }
}

impl NotedOutput {
    fn of(plan: &OutputPlan<'_>) -> Self {
        Self {
            link: files::link_text(&plan.declared_place),
            place: plan.declared_place.clone(),
            had_folder: plan.keeps_folder,
            was_cleared: plan.kept_because != Some(KeptBecause::BehindLink),
        }
    }
}

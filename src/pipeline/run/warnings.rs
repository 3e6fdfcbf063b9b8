//! Tells the user what may spoil the results of a run, and does not stop it.

use std::collections::BTreeSet;

use ledger_schema::StageName;
use stagelog_replay::history::Stage;

use super::PipelineRun;
use crate::{
    base::{error::Result, notice, text},
    pipeline::remarks,
    stage::Job,
};

impl PipelineRun<'_> {
    /// Warns of what points have left behind that their sweep no longer has. A command that reads their folder would
    /// take those files for results of the present values.
    pub(super) fn warn_of_former_points(&self) -> Result<()> {
        let points = self.pipeline.steps.iter().filter(|step| step.is_point);
        let sweeps: BTreeSet<_> = points.filter_map(|step| sweep_of(&step.job.name)).collect();
        let mut history = Vec::new();
        for sweep in sweeps {
            history.extend(self.recorder.writer.ledger().locked(|locked| locked.points_of(sweep))?);
        }
        if history.is_empty() {
            return Ok(());
        }
        let present: BTreeSet<_> = self.pipeline.names().chain(&self.pipeline.resting_stages).collect();
        let written: BTreeSet<_> =
            self.pipeline.steps.iter().flat_map(|step| step.job.written_paths()).collect();
        let mut left = BTreeSet::new();
        for run in history.iter().filter_map(|stage| stage.success.as_ref()) {
            if !present.contains(&run.name) {
                let paths = run.finished.outputs.iter().map(|output| &output.path);
                left.extend(
                    paths.filter(|path| {
                        !written.contains(path) && self.recorder.workspace.locate(path).exists()
                    }),
                );
            }
        }
        if !left.is_empty() {
            notice::warn(format_args!(
                "points that their sweep no longer has have left {}; remove those if a stage reads their folder",
                text::some_of(&Vec::from_iter(left), 5)
            ));
        }
        Ok(())
    }

    pub(super) fn note_hidden_inputs(&self, job: &Job) {
        let hidden = remarks::inputs_hidden_by_general_excludes(&job.spec, self.recorder.workspace);
        if !hidden.is_empty() {
            let hidden = text::some_of(&hidden, 5);
            notice::note(format_args!(
                "{}: not checked, because `exclude` hides it in an input: {hidden}",
                job.name
            ));
        }
    }

    /// Warns if a stage's command names files of the project that the stage does not declare.
    pub(super) fn warn_of_undeclared_inputs(&self, job: &Job) {
        let Some(command) = job.declaration().command else { return };
        // A trace finds and records those files.
        if job.trace.is_some() {
            return;
        }
        // This is only a warning, so an error is left for the stage itself to fail on.
        let Ok(mut named) = command.undeclared_paths(&job.spec, &self.pipeline.project) else { return };
        // A folder that holds an output is likely to be named as a place to write to.
        named.retain(|folder| !job.spec.outputs.iter().any(|output| folder.contains(&output.path)));
        if !named.is_empty() {
            notice::warn(format_args!(
                "{} names {}, which is not in its `in`; a replay will not have it",
                job.name,
                text::some_of(&named, 5)
            ));
        }
    }
}

/// A stage that is skipped keeps the outputs of its last run, so what went wrong in that run still matters.
pub(super) fn repeat_warnings(stage: Option<&Stage>) {
    let Some(last_run) = stage.and_then(|stage| stage.success.as_ref()) else { return };
    for warning in &last_run.finished.warnings {
        notice::warn(format_args!("stage {}: when it last ran, {warning}", last_run.name));
    }
}

fn sweep_of(point: &StageName) -> Option<&str> {
    Some(point.as_str().split_once('@')?.0)
}

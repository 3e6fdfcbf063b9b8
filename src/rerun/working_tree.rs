//! Holds the runs that a replay tests against the working tree.
//!
//! A ledger outlives a switch of branches, and a verdict is about the record alone. So a replay can pass while the
//! files that the user is looking at have never run.

use std::collections::BTreeSet;

use ledger_schema::{Artifact, StageName, StagePath};
use stagelog_replay::{compare::ADDED, freshness, history::Success};

use super::ReplayWork;
use crate::{
    base::{error::Result, os::files, text},
    pipeline::Pipeline,
    stage::{Job, Workspace},
    store::objects::Objects,
};

/// The files that the user has in front of them.
pub struct WorkingTree<'a> {
    pub live: &'a Workspace,
    /// Whether the ledger is this project's own. Someone who replays another's ledger need have none of its files.
    pub is_own: bool,
    /// The project's pipeline files, or why they could not be read.
    pub pipelines: Result<Vec<Pipeline>>,
}

impl WorkingTree<'_> {
    /// Lists the stages that have no run to replay, and the runs that are not of these files.
    pub(super) fn caveats(&self, work: &ReplayWork, objects: &Objects) -> Vec<String> {
        let mut caveats = Vec::new();
        let pipelines = match &self.pipelines {
            Ok(pipelines) => pipelines.as_slice(),
            Err(error) => {
                caveats.push(format!("the runs were not checked against the pipeline file: {error}"));
                &[]
            }
        };
        if work.is_of_all_stages {
            caveats.extend(stages_without_a_run(work, pipelines));
        }
        let runs: Vec<&Success> = work.runs.iter().chain(&work.unchanged).collect();
        for run in &runs {
            caveats.extend(other_definition(run, pipelines));
            caveats.extend(self.other_inputs(run, &runs, pipelines, objects));
        }
        caveats
    }

    fn other_inputs(
        &self,
        run: &Success,
        runs: &[&Success],
        pipelines: &[Pipeline],
        objects: &Objects,
    ) -> Option<String> {
        // What one of the runs wrote is held against the project as that run's output.
        let is_output = |input: &Artifact| {
            let mut outputs = runs.iter().flat_map(|run| &run.finished.outputs);
            outputs.any(|output| output.path.contains(&input.path))
        };
        let mut changes = Vec::new();
        for input in freshness::whole_inputs(run).filter(|input| !is_output(input)) {
            if !self.is_own && !self.has_something_at(&input.path) {
                continue;
            }
            match self.live.changes(run.spec(), input, objects) {
                Ok(found) => changes.extend(found.iter().map(ToString::to_string)),
                Err(error) => changes.push(format!("{} was not checked ({error})", input.path)),
            }
        }
        for step in pipelines.iter().flat_map(|pipeline| &pipeline.steps) {
            if step.job.name == run.name {
                changes.extend(self.added_inputs(&step.job, run));
            }
        }
        if changes.is_empty() {
            return None;
        }
        let changes = text::some_of(&changes, 3);
        Some(format!("the working tree has other inputs than the recorded run of {}: {changes}", run.name))
    }

    /// Names the files that a stage's patterns find here, and that its run did not read.
    fn added_inputs(&self, job: &Job, run: &Success) -> Vec<String> {
        let may_wait = false;
        // Patterns fail if they find nothing. The run's inputs are then missing, which is said of each of them.
        let Ok(found) = job.find_inputs(self.live, may_wait) else { return Vec::new() };
        let known: BTreeSet<_> = run.started.inputs.iter().map(|input| &input.path).collect();
        let added = found.iter().filter(|path| !known.contains(path));
        added.map(|path| format!("{path} {ADDED}")).collect()
    }

    /// Says whether a path leads to a file or folder in the working folder. That folder itself is always there, and
    /// tells nothing.
    fn has_something_at(&self, path: &StagePath) -> bool {
        path.is_inside() && *path != StagePath::project() && files::occupied(&self.live.locate(path))
    }
}

/// Lists the declared stages that have no current run: those of the files that are here, and for any other pipeline
/// file, those that the ledger knows of.
fn stages_without_a_run(work: &ReplayWork, pipelines: &[Pipeline]) -> Vec<String> {
    let mut declared: Vec<&StageName> = pipelines.iter().flat_map(Pipeline::names).collect();
    for recorded in &work.pipelines {
        if pipelines.iter().all(|pipeline| pipeline.path != recorded.path) {
            declared.extend(&recorded.stages);
        }
    }
    declared.sort();
    declared.dedup();

    let mut caveats = Vec::new();
    for name in declared {
        match work.expected_stages.iter().find(|stage| stage.name == *name) {
            None => caveats.push(format!("{name} has never run, so it was not replayed")),
            Some(stage)
                if stage.retired && pipelines.iter().flat_map(Pipeline::names).any(|here| here == name) =>
            {
                caveats.push(format!(
                    "{name} has not run since it came back into its pipeline, so it was not replayed"
                ));
            }
            Some(_) => {}
        }
    }
    caveats
}

/// Says so if a pipeline file asks something else of a stage than its recorded run was asked, or nothing at all.
fn other_definition(run: &Success, pipelines: &[Pipeline]) -> Option<String> {
    let name = &run.name;
    for pipeline in pipelines {
        let Some(step) = pipeline.steps.iter().find(|step| step.job.name == *name) else { continue };
        let mut spec = step.job.spec_as_traced(run);
        // A file may name a variable and leave its value to the shell. A replay's shell need not have that value.
        for (variable, value) in &mut spec.variables {
            if value.is_none() {
                *value = run.spec().variables.get(variable).cloned().flatten();
            }
        }
        let settings = freshness::changed_settings(run.spec(), &spec);
        if settings.is_empty() {
            return None;
        }
        let settings = text::some_of(&settings, 5);
        return Some(format!(
            "the working tree's {} gives {name} other settings than its recorded run had: {settings}",
            pipeline.path
        ));
    }
    let file = run.started.pipeline.as_ref()?;
    if pipelines.iter().any(|pipeline| pipeline.path == *file) {
        return Some(format!("the working tree's {file} has no stage {name}"));
    }
    None
}

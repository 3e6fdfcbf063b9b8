//! Says which stages would run, and why, without running any.

use std::collections::{BTreeMap, BTreeSet};

use ledger_schema::{
    StageName,
    body::{Parameter, PipelineDeclared},
};
use stagelog_replay::history::Stage;

use super::{Inspector, Pipeline, PipelineStep, StageStanding, focus, standing::never_ran};
use crate::{
    base::{
        error::{ErrorKind, Fact, Result},
        names,
        project::Project,
    },
    stage::{RunOptions, Workspace},
    store::ledger::Ledger,
};

#[derive(Debug, thiserror::Error)]
pub enum StatusError {
    #[error("there is no stage {name:?}")]
    UnknownStage { name: String, known: Vec<String> },
}

impl Fact for StatusError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

/// How the stages of a project stand.
pub struct ProjectStatus {
    pub standings: Vec<(StageName, StageStanding)>,
    /// How each of those stages' programs and Python packages differ from those of its last run.
    pub environment_changes: BTreeMap<StageName, Vec<String>>,
    /// The values that each stage of a pipeline has now.
    pub parameters: BTreeMap<StageName, Vec<Parameter>>,
    /// What the ledger says of those stages, and perhaps of others.
    pub history: Vec<Stage>,
}

/// Returns the standing of the stages in `names`, or of all if there are no names. `load` is given the pipelines
/// that the ledger has seen run, and returns those to look at. No ledger need exist. With `rehash`, every file is read.
pub fn status(
    ledger: Option<&Ledger>,
    project: &Project,
    names: &[String],
    rehash: bool,
    load: impl Fn(&[PipelineDeclared]) -> Result<Vec<Pipeline>>,
) -> Result<ProjectStatus> {
    let mut environment_changes = BTreeMap::new();
    let mut history = Vec::new();
    let pipelines;
    let mut standings = match ledger {
        Some(ledger) => {
            pipelines = focus::pipelines_to_survey(names, ledger, load)?;
            let focus = ledger.locked(|locked| focus::stages_to_survey(names, &pipelines, locked))?;
            history = ledger.locked(|locked| match &focus {
                Some(names) => locked.stages_named(names),
                None => locked.stages(),
            })?;
            let workspace = Workspace::live(project, ledger).with_stat_cache(ledger, rehash);
            let inspector = Inspector { workspace: &workspace, ledger, run_options: &RunOptions::default() };
            environment_changes = inspector.environment_changes(&pipelines, &history, names);
            let standings = inspector.survey(&pipelines, &history, focus.as_ref())?;
            workspace.save_stat_cache();
            standings
        }
        None => {
            pipelines = load(&[])?;
            never_ran(&pipelines)
        }
    };

    let mut meant = BTreeSet::new();
    for name in names {
        let listed = || standings.iter().map(|(stage, _)| stage);
        let positions = names::meant_by(name, listed());
        if positions.is_empty() {
            return Err(StatusError::UnknownStage {
                name: name.clone(),
                known: names::choices(listed(), name),
            }
            .into());
        }
        meant.extend(positions.into_iter().map(|position| standings[position].0.clone()));
    }
    standings.retain(|(stage, _)| names.is_empty() || meant.contains(stage));

    let mut parameters = BTreeMap::new();
    for PipelineStep { job, .. } in pipelines.into_iter().flat_map(|pipeline| pipeline.steps) {
        parameters.entry(job.name).or_insert(job.spec.parameters);
    }
    Ok(ProjectStatus { standings, environment_changes, parameters, history })
}

#[cfg(test)]
mod tests {
    use super::*;

    const TWO_STAGES: &str = "stage.a = { run = 'x' }\nstage.b = { run = 'x' }";

    #[test]
    fn only_the_named_stages_are_listed_and_each_must_exist() {
        let project = Pipeline::of_text(TWO_STAGES).unwrap().project;
        let status_of = |name: &str| {
            status(None, &project, &[name.to_owned()], false, |_| Ok(vec![Pipeline::of_text(TWO_STAGES)?]))
        };

        let standings = status_of("b").unwrap().standings;
        assert!(matches!(standings.as_slice(), [(name, StageStanding::Stale(_))] if name.as_str() == "b"));
        assert!(matches!(status_of("c").err().unwrap().fact(), Some(StatusError::UnknownStage { .. })));
    }
}

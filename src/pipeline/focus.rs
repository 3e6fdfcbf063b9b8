//! Finds the few stages that `status` must look at to say how some named ones stand.

use std::collections::BTreeSet;

use ledger_schema::{StageName, body::PipelineDeclared};

use super::Pipeline;
use crate::{
    base::{error::Result, names},
    store::ledger::{Ledger, Locked},
};

/// Loads the nearest pipeline file. The others that the ledger has seen run are loaded too, unless that one has a
/// stage of each name. `load` is given those others.
pub fn pipelines_to_survey(
    typed_names: &[String],
    ledger: &Ledger,
    load: impl Fn(&[PipelineDeclared]) -> Result<Vec<Pipeline>>,
) -> Result<Vec<Pipeline>> {
    if !typed_names.is_empty() {
        let nearest = load(&[])?;
        let is_there =
            |typed: &String| nearest.iter().flat_map(Pipeline::names).any(|name| name.as_str() == typed);
        if typed_names.iter().all(is_there) {
            return Ok(nearest);
        }
    }
    load(&ledger.locked(|locked| locked.pipelines())?)
}

/// Returns the stages that `typed_names` may mean, and all that those need. Returns `None` if every stage must be
/// looked at: because none is named, or to say what a mistyped name could have meant.
pub fn stages_to_survey(
    typed_names: &[String],
    pipelines: &[Pipeline],
    locked: &Locked<'_>,
) -> Result<Option<BTreeSet<StageName>>> {
    if typed_names.is_empty() {
        return Ok(None);
    }
    let mut focus = BTreeSet::new();
    for typed in typed_names {
        let in_files = pipelines.iter().flat_map(Pipeline::names);
        let mut meant: Vec<_> = in_files
            .filter(|name| name.as_str() == typed || names::is_point_of(name, typed))
            .cloned()
            .collect();
        for stage in locked.stages_meant_by(typed)? {
            let is_of_loaded_file =
                pipelines.iter().any(|pipeline| stage.pipeline.as_ref() == Some(&pipeline.path));
            if !stage.retired && !is_of_loaded_file {
                meant.push(stage.name);
            }
        }
        if meant.is_empty() {
            return Ok(None);
        }
        focus.extend(meant);
    }

    // A step needs only earlier ones, so one pass from the last finds them all.
    for pipeline in pipelines {
        for step in pipeline.steps.iter().rev() {
            if focus.contains(&step.job.name) {
                focus.extend(step.needs.iter().map(|&need| pipeline.steps[need].job.name.clone()));
            }
        }
    }
    Ok(Some(focus))
}

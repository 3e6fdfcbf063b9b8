//! What "up to date" does not say of a stage.

use ledger_schema::body::Spec;
use stagelog_replay::history::Success;

use crate::{stage::Workspace, store::objects::Selection};

/// What a user should know about a stage's last run, although it does not make the stage stale.
#[derive(Default)]
pub struct StageRemarks {
    /// What went wrong without failing that run.
    pub warnings: Vec<String>,
    /// What lies in its input and output folders now, and is hidden by an exclude.
    pub hidden: Vec<String>,
}

impl StageRemarks {
    pub fn of(last_run: &Success, workspace: &Workspace) -> Self {
        let spec = last_run.spec();
        let mut hidden = hidden_inputs(spec, workspace);
        if let Ok(selection) = workspace.output_selection(spec) {
            for output in &spec.outputs {
                hidden.extend(selection.hidden(&output.path, &workspace.locate(&output.path)));
            }
        }
        Self { warnings: last_run.finished.warnings.clone(), hidden }
    }
}

/// Lists what is hidden in a stage's inputs by the patterns that apply to all its folders. Such a pattern may have
/// been meant for another folder.
pub(super) fn inputs_hidden_by_general_excludes(spec: &Spec, workspace: &Workspace) -> Vec<String> {
    let mut general = spec.clone();
    general.path_excludes.clear();
    hidden_inputs(&general, workspace)
}

fn hidden_inputs(spec: &Spec, workspace: &Workspace) -> Vec<String> {
    // A pattern that cannot be read fails the stage itself.
    let selection: Selection = workspace.input_selection(spec).unwrap_or_default();
    spec.inputs.iter().flat_map(|input| selection.hidden(input, &workspace.locate(input))).collect()
}

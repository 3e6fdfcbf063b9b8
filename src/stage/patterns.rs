//! Finds the files that the patterns among a stage's inputs match, and refuses a pattern among its outputs.

use std::collections::BTreeSet;

use ledger_schema::StagePath;

use super::{Job, StageOutputError, Workspace};
use crate::{
    base::{error::Result, os::files},
    store::objects::{FilePatternError, Pattern, Selection},
};

/// A pattern in a stage's `in`, split into the folder where the search starts and the rest.
pub struct InputPattern {
    folder: StagePath,
    pattern: Pattern,
}

impl InputPattern {
    /// Says whether a text has anything that a pattern gives a meaning to.
    pub fn is_in(text: &str) -> bool {
        let has_choice =
            text.split_once('{').is_some_and(|(_, rest)| rest.contains(',') && rest.contains('}'));
        text.contains(['*', '?', '[']) || has_choice
    }

    pub fn new(text: &StagePath) -> Result<Self> {
        if text.is_inside() {
            return Ok(Self { folder: StagePath::project(), pattern: Pattern::new(text.as_str())? });
        }
        // Outside the project, the search starts at the last folder that is spelled out.
        let first_wildcard = text.as_str().find(['*', '?', '[', '{']).unwrap_or(text.as_str().len());
        let start = text.as_str()[..first_wildcard].rfind('/').map_or(0, |slash| slash + 1);
        let (folder, rest) = text.as_str().split_at(start);
        Ok(Self { folder: StagePath::project().join(folder)?, pattern: Pattern::new(rest)? })
    }

    /// Says whether `output` matches, or is surely a folder in which matches are sought.
    pub fn needs(&self, output: &StagePath) -> bool {
        self.folder.path_to(output).is_some_and(|below| self.pattern.may_need(below))
    }

    /// Says whether a match could lie in `output`, if that is a folder.
    pub fn may_lie_in(&self, output: &StagePath) -> bool {
        self.folder.path_to(output).is_some_and(|below| self.pattern.may_lie_in(below))
    }
}

impl Job {
    /// Returns the files that one of the spec's patterns matches. It fails if there are none.
    pub fn matches_of(&self, text: &StagePath, workspace: &Workspace) -> Result<BTreeSet<StagePath>> {
        // An earlier stage may have made a file of this very name since the pipeline was read.
        if files::occupied(&workspace.locate(text)) {
            return Ok(BTreeSet::from([text.clone()]));
        }
        let InputPattern { folder, pattern } = InputPattern::new(text)?;
        let own_excludes = self.spec.path_excludes.get(text).map(Vec::as_slice).unwrap_or_default();
        let own_selection = Selection::excluding(own_excludes)?;
        let mut paths = BTreeSet::new();
        for path in pattern.find(&workspace.locate(&folder), &workspace.input_selection(&self.spec)?)? {
            if !own_selection.excludes(path.as_ref()) {
                paths.insert(folder.join(&path)?);
            }
        }
        if paths.is_empty() {
            return Err(FilePatternError::NoMatch { pattern: text.to_string() }.into());
        }
        Ok(paths)
    }

    /// Refuses an output with a star, unless that is meant as a part of its name: the file is there already, or the
    /// command has the name in quotes or as an argument of its own.
    pub(super) fn check_outputs_are_no_patterns(&self, workspace: &Workspace) -> Result<()> {
        let Some(command) = self.declaration().command else { return Ok(()) };
        let argv = command.argv();
        for path in self.spec.outputs.iter().map(|output| &output.path) {
            let typed = self.spec.folder.path_to(path).unwrap_or(path.as_str());
            if !typed.contains('*') || files::occupied(&workspace.locate(path)) {
                continue;
            }
            let is_spelled_out = |word: &String| {
                word == typed
                    || ['\'', '"'].iter().any(|quote| word.contains(&format!("{quote}{typed}{quote}")))
            };
            if !argv.iter().any(is_spelled_out) {
                return Err(StageOutputError::IsPattern { path: path.clone() }.into());
            }
        }
        Ok(())
    }
}

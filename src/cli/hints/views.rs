//! Hints for the errors of the layer `views`.

use super::closest;
use crate::{base::error::Hint, views::ViewError};

impl Hint for ViewError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::NoSuchEvent { last, .. } => return Some(format!("the last is {last}")),
            Self::NoSuchStage { name, known }
            | Self::NoSuchValue { name, known }
            | Self::NeverSucceeded { name, known } => {
                return closest(name, known);
            }
            Self::NoSuccessInRun { name, known, .. } => {
                return closest(name, known).or_else(|| Some("`stagelog runs` lists the runs".into()));
            }
            Self::NeverRecorded { path, known, .. } => return closest(path.as_str(), known),
            Self::NoLogs => "name a stage that has ended",
            Self::KeyIsNoMember { .. } => "name one that does with --key; `stagelog key list` shows them",
            Self::RunWithoutSuccess { .. } => {
                "`stagelog log --kind stage.finished` lists the runs that can be compared"
            }
            Self::SpecialOperand { .. } => "name a file, a folder or a pipe",
            Self::NoSuchOperand { .. } => "name one, or give at least 6 digits of a stored object's digest",
            Self::OperandIsRun { .. } => "that is the id of a run; pass --runs",
            Self::OperandWasDropped { source } => return source.hint(),
            Self::StageNotInRun { .. } | Self::NothingToAttest { .. } | Self::UnreadableOperand { .. } => {
                return None;
            }
        };
        Some(hint.into())
    }
}

//! Hints for the errors in an auditor's policy.

use super::closest;
use crate::{audit::policy::PolicyFileError, base::error::Hint};

impl Hint for PolicyFileError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::NoRule => Some("add a table such as [stage.train], with `signers` or `replays`".into()),
            Self::UnknownKey { name, known } => closest(name, known),
            Self::MissingFile { .. } => Some("the paths under [files] start from the working folder".into()),
            Self::Syntax { .. } | Self::StageRule { .. } | Self::WitnessRule { .. } => None,
        }
    }
}

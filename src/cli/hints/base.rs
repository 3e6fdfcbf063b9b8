//! Hints for the errors of the layer `base`.

use crate::base::{
    error::Hint,
    os::{files::NamedFileError, signals::SignalError},
    project::ProjectPathError,
    quantity::QuantityError,
    settings::Invalid,
};

impl Hint for Invalid {
    fn hint(&self) -> Option<String> {
        None
    }
}

impl Hint for NamedFileError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::WouldOverwrite { .. } => "name another file, or remove that one",
            Self::NotText { .. } => "save it as UTF-8",
        };
        Some(hint.into())
    }
}

impl Hint for ProjectPathError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::NotUtf8 { .. } => "rename it",
            Self::OutputInLedger { .. } => "write it elsewhere",
            Self::OutputIsProject => "name the files or folders that the stage writes",
            Self::OutputOutside { .. } => {
                "link its folder into the project, as with `ln -s /scratch/results results`, and name it there"
            }
        };
        Some(hint.into())
    }
}

impl Hint for SignalError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::CannotCatch { .. } | Self::Interrupted { .. } => None,
        }
    }
}

impl Hint for QuantityError {
    fn hint(&self) -> Option<String> {
        // clap shows these errors too, and it shows no hint. So each message says itself what to write.
        None
    }
}

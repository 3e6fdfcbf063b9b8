//! Hints for the errors of the layer `kinds`. Those that any kind may return are here, and each family of kinds has
//! a file.

mod data;
mod engine;
mod handoff;
mod image;

use crate::{
    base::error::Hint,
    kinds::{PinMismatch, UnrunnableSpec},
};

impl Hint for UnrunnableSpec {
    fn hint(&self) -> Option<String> {
        match self {
            Self::UnknownSetting { .. }
            | Self::UnknownKind { .. }
            | Self::UnknownArithmetic { .. }
            | Self::UnreadableSettings { .. }
            | Self::InvalidSetting { .. }
            | Self::NotOneOutput { .. } => Some("upgrade stagelog".into()),
        }
    }
}

impl Hint for PinMismatch {
    fn hint(&self) -> Option<String> {
        Some("fetch it again; change `sha256` only if you mean to use other data".into())
    }
}

//! Turns a spec from the ledger back into a kind with its settings.

use ledger_schema::body::Spec;

use super::build;
use crate::{
    base::{
        error::{ErrorKind, Fact, Result},
        settings::Invalid,
    },
    stage::{EXACT_VERSION, Kind, Outputs},
};

/// A recorded spec that this build does not understand. A later release may have written it.
#[derive(Debug, thiserror::Error)]
pub enum UnrunnableSpec {
    #[error("this build cannot run its spec: the setting {setting:?} is unknown")]
    UnknownSetting { setting: String },
    #[error("this build cannot run its spec: the kind {kind:?} is unknown")]
    UnknownKind { kind: String },
    #[error(
        "this build cannot run its spec: it has version {EXACT_VERSION} of exact arithmetic, and not version {version}"
    )]
    UnknownArithmetic { version: u32 },
    #[error("this build cannot run its spec: {source}")]
    UnreadableSettings { source: serde_json::Error },
    #[error("this build cannot run its spec: {}", invalid.message)]
    InvalidSetting { invalid: Invalid },
    #[error("this build cannot run its spec: the kind {kind} has one output")]
    NotOneOutput { kind: String },
}

impl Fact for UnrunnableSpec {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Unavailable
    }
}

/// Returns the kind, with its settings, that a recorded spec describes.
pub fn recorded(spec: &Spec) -> Result<Box<dyn Kind>> {
    let mut unknown_settings = spec.unknown.keys().chain(spec.resources.unknown.keys());
    if let Some(setting) = unknown_settings.next() {
        return Err(UnrunnableSpec::UnknownSetting { setting: setting.clone() }.into());
    }
    if let Some(exact) = &spec.exact
        && exact.version != EXACT_VERSION
    {
        return Err(UnrunnableSpec::UnknownArithmetic { version: exact.version }.into());
    }
    let Some(built) = build(&spec.kind, &spec.params) else {
        return Err(UnrunnableSpec::UnknownKind { kind: spec.kind.clone() }.into());
    };
    let kind = built.map_err(|source| UnrunnableSpec::UnreadableSettings { source })?;
    kind.validate().map_err(|invalid| UnrunnableSpec::InvalidSetting { invalid })?;

    let has_one_output = matches!(kind.declaration().outputs, Outputs::One | Outputs::Candidate);
    if has_one_output && spec.outputs.len() != 1 {
        return Err(UnrunnableSpec::NotOneOutput { kind: spec.kind.clone() }.into());
    }
    Ok(kind)
}

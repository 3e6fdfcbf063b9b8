//! Tells a replay that finds no ONNX Runtime which one the record was made with.

use ledger_schema::body::{Candidate, EngineBuilt, EngineResumed, HardlinkReused};
use serde::Deserialize;
use stagelog_replay::history::Success;

use super::RerunError;
use crate::{
    base::error::Error,
    host::onnx::{self, OnnxRuntimeError, Provider},
};

/// The part that all events about an engine's origin share.
#[derive(Deserialize)]
struct CandidateEvent {
    candidate: Candidate,
}

/// Adds the recorded version to an error that says ONNX Runtime is absent. Any other error stays as it is.
pub fn with_recorded_version(error: Error, run: &Success) -> Error {
    if !matches!(error.fact(), Some(OnnxRuntimeError::NotInstalled | OnnxRuntimeError::NotAtNamedPath { .. }))
    {
        return error;
    }
    for kind in [EngineBuilt::KIND, HardlinkReused::KIND, EngineResumed::KIND] {
        let Some(origin) = run.reported::<CandidateEvent>(kind).next() else { continue };
        let recipe = origin.candidate.recipe;
        if let Some(version) = recipe.toolchain.keys().find_map(|name| onnx::version_in(name)) {
            let is_for_gpu = recipe.provider != Provider::Cpu.name();
            return RerunError::RuntimeMissing { source: error, version: version.to_owned(), is_for_gpu }
                .into();
        }
    }
    error
}

//! What comes of running a stage.

use std::{collections::BTreeMap, process::ExitStatus};

use ledger_schema::{
    Body, StagePath,
    body::{Cause, Evidence},
};

use crate::{
    base::{
        error::{Error, ErrorKind},
        os::signals,
    },
    store::objects::Scan,
};

/// The end of one run of a stage, whether or not it succeeded.
pub struct Outcome {
    pub result: Result<Products, Failure>,
    /// The events that the stage emitted. A failed check may have a result worth keeping too.
    pub reports: Vec<Body>,
    pub evidence: Evidence,
    /// The stage took an earlier result instead of doing its work.
    pub reused: bool,
}

/// What a successful run left at its outputs.
pub struct Products {
    pub outputs: Vec<Scan>,
    /// The files in output folders that were there before the run, and that it did not touch.
    pub leftovers: Vec<String>,
    /// The outputs that are links which the run has made.
    pub made_links: Vec<StagePath>,
    /// The outputs that are links through which the run has written.
    pub followed_links: Vec<StagePath>,
    /// What went wrong without failing the stage.
    pub warnings: Vec<String>,
    /// The values in the outputs that the spec names as its metrics.
    pub metrics: BTreeMap<String, serde_json::Value>,
}

/// Why a stage did not succeed.
#[derive(Clone, Debug)]
pub struct Failure {
    pub error: Error,
    pub cause: Cause,
    /// How the stage's command ended, if that is the reason.
    pub status: Option<ExitStatus>,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        // Once this process is asked to stop, any other error is likely to be a result of that.
        if let Err(interruption) = signals::check() {
            return Self { error: interruption, cause: Cause::Interrupted, status: None };
        }
        // The ledger records only the class of an error: whether the user, the host or the stage is at fault.
        let cause = match error.kind() {
            ErrorKind::BadInput => Cause::BadInput,
            ErrorKind::Unavailable => Cause::Unavailable,
            ErrorKind::Failed | ErrorKind::Damaged => Cause::Failed,
        };
        Self { error, cause, status: None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stage::{StageInputError, StageProgramError};

    #[test]
    fn the_cause_follows_the_kind_of_the_error() {
        let cause = |error: Error| Failure::from(error).cause;
        assert_eq!(cause(StageInputError::NotInSpec.into()), Cause::BadInput);
        assert_eq!(cause(StageInputError::NoImage.into()), Cause::Unavailable);
        assert_eq!(cause(StageProgramError::OutOfMemory.into()), Cause::Failed);
    }
}

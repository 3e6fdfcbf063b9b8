//! How a run of a pipeline, and each of its stages, has ended.

use ledger_schema::{StageName, body::Evidence};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{
    base::error::{Error, Relayed},
    host::slurm,
    pipeline::MixedVersions,
};

/// How one stage of a run ended. A Slurm job sends this to the command that submitted it.
#[derive(Serialize, Deserialize)]
pub enum StageOutcome {
    Ran(Evidence),
    Reused(Evidence),
    UpToDate,
    /// The stage is frozen, so its outputs stand whether or not it is up to date.
    Frozen,
    Failed(#[serde(serialize_with = "send_error", deserialize_with = "receive_error")] Error),
    /// The stage was not tried, for this reason.
    Blocked(String),
}

fn send_error<S: Serializer>(error: &Error, serializer: S) -> Result<S::Ok, S::Error> {
    error.relayed().serialize(serializer)
}

fn receive_error<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Error, D::Error> {
    Ok(Relayed::deserialize(deserializer)?.into())
}

impl StageOutcome {
    /// Returns the word for this outcome in reports.
    pub fn word(&self) -> &'static str {
        match self {
            Self::Ran(_) => "ran",
            Self::Reused(_) => "reused",
            Self::UpToDate => "up-to-date",
            Self::Frozen => "frozen",
            Self::Failed(_) => "failed",
            Self::Blocked(_) => "blocked",
        }
    }

    pub fn succeeded(&self) -> bool {
        matches!(self, Self::Ran(_) | Self::Reused(_) | Self::UpToDate | Self::Frozen)
    }

    /// Returns why the stage did not succeed.
    pub fn reason(&self) -> Option<String> {
        match self {
            Self::Failed(error) => Some(error.to_string()),
            Self::Blocked(reason) => Some(reason.clone()),
            Self::Ran(_) | Self::Reused(_) | Self::UpToDate | Self::Frozen => None,
        }
    }
}

/// How a run of a pipeline ended.
pub struct RunSummary {
    /// The selected stages, in the pipeline's order.
    pub stages: Vec<StageSummary>,
    /// Why the host does not meet the pipeline's requirements.
    pub unmet: Option<Error>,
    /// The files that were changed between two of the stages.
    pub mixed: Vec<MixedVersions>,
}

pub struct StageSummary {
    pub name: StageName,
    pub outcome: StageOutcome,
    /// The stage's job, if it went to Slurm.
    pub slurm_job: Option<slurm::SlurmJobReport>,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{base::error::ErrorKind, pipeline::PipelineRunError};

    #[test]
    fn a_failure_reaches_the_submitter_with_its_kind_and_hint() {
        let error = Error::from(PipelineRunError::EarlierJobAtWork { job_id: 7 });
        let sent = serde_json::to_value(StageOutcome::Failed(error.clone())).unwrap();
        assert_eq!(sent["Failed"]["exit"], "Unavailable");

        let Ok(StageOutcome::Failed(received)) = serde_json::from_value(sent) else {
            panic!("it is no failure")
        };
        assert_eq!(received.kind(), ErrorKind::Unavailable);
        assert_eq!(received.to_string(), error.to_string());
        assert_eq!(received.relayed().hint.unwrap(), "wait for that, or run `scancel 7`");
    }
}

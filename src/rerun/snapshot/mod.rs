//! Snapshots: the projections of a ledger as files for git, and comparing a ledger with those files.

mod changed;
mod compare;
mod folder;

use std::path::{Path, PathBuf};

use ledger_schema::StageName;
use stagelog_replay::history::{self, Success};

pub use self::{
    compare::{ProjectionComparison, SnapshotComparison},
    folder::write,
};
use crate::{
    base::{
        error::{Error, ErrorKind, Fact, Result},
        text,
    },
    pipeline::{Inspector, Pipeline, StageStanding},
    stage::{RunOptions, Workspace},
    store::ledger::Ledger,
};

#[derive(Debug, thiserror::Error)]
pub enum SnapshotError {
    #[error("no stage has succeeded, so a snapshot would hold nothing")]
    NoSuccess,
    #[error("{} is in the way, and is no part of a snapshot", file.display())]
    InTheWay { file: PathBuf },
    #[error("{source}")]
    Unreadable { source: Error },
    #[error("{}: {source}", file.display())]
    Malformed { file: PathBuf, source: serde_json::Error },
    #[error("{} lists no projections", index.display())]
    NoProjections { index: PathBuf },
    #[error("this build has no projection {name:?} of version {version}")]
    UnknownProjection { name: String, version: u32 },
    #[error("not every stage is up to date")]
    Stale,
    #[error("the ledger (+) differs from the snapshot (-) in {}", text::count(*places, "place"))]
    Differs { places: usize },
}

impl Fact for SnapshotError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::NoSuccess | Self::InTheWay { .. } | Self::Malformed { .. } | Self::NoProjections { .. } => {
                ErrorKind::BadInput
            }
            Self::Unreadable { source } => source.kind(),
            Self::UnknownProjection { .. } => ErrorKind::Unavailable,
            Self::Stale | Self::Differs { .. } => ErrorKind::Failed,
        }
    }
}

/// The present state of a project, of which a snapshot is written or with which one is compared.
pub struct SnapshotSubject {
    /// The latest success of each current stage.
    pub runs: Vec<Success>,
    pub outdated: Vec<OutdatedStage>,
}

/// A current stage that is not up to date.
pub struct OutdatedStage {
    pub name: StageName,
    pub standing: StageStanding,
}

impl SnapshotSubject {
    /// `stages` must come from an audit of `ledger`, and not from its cache.
    pub fn survey(
        mut stages: Vec<history::Stage>,
        pipelines: &[Pipeline],
        live: &Workspace,
        ledger: &Ledger,
    ) -> Result<Self> {
        // A recorded command that never succeeded is no part of the result, and cannot be stale.
        stages.retain(|stage| stage.success.is_some() || stage.pipeline.is_some());
        let inspector = Inspector { workspace: live, ledger, run_options: &RunOptions::default() };
        let standings = inspector.survey(pipelines, &stages)?;

        // A stage that has left its pipeline file since the last run has no standing, and is left out too.
        stages.retain(|stage| standings.iter().any(|(name, _)| *name == stage.name));
        let runs = stages.into_iter().filter_map(|stage| stage.success).collect();

        let mut outdated = Vec::new();
        for (name, standing) in standings {
            if !standing.is_up_to_date() {
                outdated.push(OutdatedStage { name, standing });
            }
        }
        Ok(Self { runs, outdated })
    }
}

/// Compares a project with the snapshot in `snapshot_folder`. `on_projection` is given the result for each file
/// as soon as it is known.
pub fn check<'a>(
    snapshot_folder: &Path,
    subject: &'a SnapshotSubject,
    on_projection: impl FnMut(&ProjectionComparison),
) -> Result<SnapshotComparison<'a>> {
    SnapshotComparison::of(&folder::read_projections(snapshot_folder)?, subject, on_projection)
}

/// Returns the runs that the snapshot in `snapshot_folder` does not vouch for.
pub(super) fn changed_since(snapshot_folder: &Path, runs: Vec<Success>) -> Result<Vec<Success>> {
    let projections = folder::read_projections(snapshot_folder)?;
    let input_digests = folder::read_input_digests(snapshot_folder)?;
    changed::not_vouched_for(runs, &projections, &input_digests)
}

//! Snapshots: the projections of a ledger as files for git, and comparing a ledger with those files.

mod changed;
mod compare;
mod folder;
mod outputs;
mod references;
mod versions;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use ledger_schema::{StageName, StagePath};
use stagelog_replay::history::{self, Success};

pub use self::{
    compare::{ProjectionComparison, SnapshotComparison},
    folder::write,
    outputs::{OutputFiles, UncheckedOutput},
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
    #[error("{}: the copy of {output} does not match its digest", file.display())]
    AlteredCopy { file: PathBuf, output: StagePath },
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
            Self::NoSuccess
            | Self::InTheWay { .. }
            | Self::Malformed { .. }
            | Self::AlteredCopy { .. }
            | Self::NoProjections { .. } => ErrorKind::BadInput,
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
        let standings = inspector.survey(pipelines, &stages, None)?;

        // A stage that has left its pipeline file since the last run has no standing, and is left out too.
        let standing_names: BTreeSet<_> = standings.iter().map(|(name, _)| name).collect();
        stages.retain(|stage| standing_names.contains(&stage.name));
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
    files: OutputFiles<'_>,
    mut on_projection: impl FnMut(&ProjectionComparison),
) -> Result<SnapshotComparison<'a>> {
    let stored = folder::read_projections(snapshot_folder)?;
    let references = folder::read_references(snapshot_folder)?;
    let stages = stored.iter().find(|projection| projection.name == "stages").map(|stages| &stages.value);
    let runs = versions::as_in_snapshot(&subject.runs, stages, &references, files)?;
    let mut comparison = SnapshotComparison::of(&stored, &runs, &subject.outdated, &mut on_projection)?;

    let found = files.check(&runs, stages, &references)?;
    if !references.is_empty() {
        let of_references =
            ProjectionComparison { file_name: references::FILE.to_owned(), differences: found.differences };
        on_projection(&of_references);
        comparison.projections.push(of_references);
    }
    comparison.unchecked = found.unchecked;
    comparison.warnings = found.warnings;
    Ok(comparison)
}

/// Returns the runs that the snapshot in `snapshot_folder` does not vouch for.
pub(super) fn changed_since(snapshot_folder: &Path, runs: Vec<Success>) -> Result<Vec<Success>> {
    let projections = folder::read_projections(snapshot_folder)?;
    let input_digests = folder::read_input_digests(snapshot_folder)?;
    changed::not_vouched_for(runs, &projections, &input_digests)
}

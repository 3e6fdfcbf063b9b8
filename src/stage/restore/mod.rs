//! Brings the files of recorded runs back, into the project or into another folder.
//!
//! Invariant: nothing of the user's is deleted or overwritten. What stands in a file's way is set aside, and only
//! once a whole copy is ready to take its place.
//!
//! Invariant: whatever a ledger says, nothing is written outside the destination, except through a link that the
//! user has made. An auditor restores from ledgers that they have no reason to trust.
//!
//! Checked by `tests/cli/restore.rs`.

mod destination;
mod merge;
mod placing;
mod spares;
mod wanted;

use std::path::{Path, PathBuf};

use ledger_schema::{PublicKey, RunId, StageName, StagePath};
use stagelog_replay::history::{self, Stage, Success};

pub use self::wanted::FileRole;
use self::{destination::RestoreDestination, placing::Restorer, wanted::WantedFile};
use super::start::UnfinishedRuns;
use crate::{
    audit::audited,
    base::{
        error::{ErrorKind, Fact, Result},
        os::{self, files},
        project::{Project, working_folder},
    },
    store::{
        ledger::{Ledger, Locked, Reservation, StageUse},
        shelf::ShelfEntry,
    },
};

#[derive(Debug, thiserror::Error)]
pub enum RestoreError {
    #[error("the stage {stage} has no outputs")]
    NoOutputs { stage: String },
    #[error("no recorded output belongs to {subject:?}")]
    UnknownSubject { subject: String, known: Vec<String> },
    /// The subject names a retired stage, or one of its files. `run` is that stage's last success.
    #[error("the stage {stage} is retired")]
    Retired { stage: StageName, run: RunId },
    #[error("{subject} was recorded only as an input")]
    OnlyAnInput { subject: String },
    #[error("it lies behind {}, a link in a recorded folder", link.display())]
    BehindRecordedLink { link: PathBuf },
    #[error("it is not as it was recorded, and lies outside the project")]
    OutsideProject,
    #[error("it lies in a folder that belongs to git or to stagelog")]
    OffLimits,
    #[error("it was recorded without a copy, and nothing that was set aside has its bytes")]
    NotStored,
}

impl Fact for RestoreError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::NoOutputs { .. }
            | Self::UnknownSubject { .. }
            | Self::Retired { .. }
            | Self::OnlyAnInput { .. }
            | Self::BehindRecordedLink { .. }
            | Self::OffLimits => ErrorKind::BadInput,
            Self::NotStored | Self::OutsideProject => ErrorKind::Unavailable,
        }
    }
}

/// What to restore, and where.
pub struct RestoreRequest<'a> {
    /// Names of stages, or paths from the working folder. With none, all stages are meant.
    pub subjects: &'a [String],
    /// The start of the id of the run that is meant. The default is each stage's latest.
    pub run: Option<&'a str>,
    /// The stages' inputs are restored too.
    pub with_inputs: bool,
    /// The folder that stands for the project. The default is the project itself.
    pub into: Option<&'a Path>,
    /// The key that must have founded the ledger.
    pub founder: Option<PublicKey>,
}

/// What became of one recorded file or folder.
pub struct Restoration {
    pub stage: StageName,
    pub path: StagePath,
    pub role: FileRole,
    /// Where it is, or belongs, on this host.
    pub place: PathBuf,
    pub result: Result<Restored>,
}

pub enum Restored {
    /// It was there as it is recorded.
    Already,
    /// It was put in place. If something stood in its way, that is at `set_aside`.
    Placed { set_aside: Option<PathBuf> },
}

pub struct RestoreSummary {
    pub restorations: Vec<Restoration>,
    /// What had been set aside from the same places before, and still is.
    pub earlier_set_aside: Vec<ShelfEntry>,
}

/// Restores what `request` means, and shows each file or folder to `on_each` as soon as it is done. One that
/// cannot be restored does not stop the others.
pub fn restore(
    ledger: &Ledger,
    project: &Project,
    request: &RestoreRequest<'_>,
    mut on_each: impl FnMut(&Restoration),
) -> Result<RestoreSummary> {
    let SuccessfulRuns { current: runs, retired } = successful_runs(ledger, request)?;
    let here = project.name_of(&working_folder()?)?;
    let asked_for = match wanted::select(&runs, request.subjects, request.with_inputs, project, &here) {
        Ok(asked_for) => asked_for,
        Err(error) => {
            let error = wanted::blame_retirement(error, &retired, request.with_inputs, project, &here);
            return Err(match request.run {
                Some(run) => error.at(format_args!("run {run}")),
                None => error,
            });
        }
    };
    let wanted = wanted::in_order(&asked_for, ledger.objects());
    let destination = RestoreDestination::new(ledger, project, request.into)?;
    let restorer = Restorer {
        destination: &destination,
        objects: ledger.objects(),
        runs: &runs,
        wanted_paths: wanted.iter().map(WantedFile::plain_path).collect(),
    };
    let shelved_before = destination.shelf().entries();

    let mut restorations = Vec::new();
    for file in &wanted {
        let place = destination.place_of(file);
        let result =
            reserve(ledger, file, &place, &destination).and_then(|_reservation| restorer.restore(file));
        let restoration = Restoration {
            stage: file.run.name.clone(),
            path: file.artifact.path.clone(),
            role: file.role,
            place,
            result,
        };
        on_each(&restoration);
        restorations.push(restoration);
    }

    let is_related = |entry: &ShelfEntry| restorations.iter().any(|one| entry.overlaps(&one.place));
    let earlier_set_aside = shelved_before
        .into_iter()
        .filter(|entry| is_related(entry) && files::occupied(&entry.kept_at))
        .collect();
    Ok(RestoreSummary { restorations, earlier_set_aside })
}

/// The last success of each stage.
#[derive(Default)]
struct SuccessfulRuns {
    current: Vec<Success>,
    /// Those of the retired stages are not restored. They only explain a refusal.
    retired: Vec<Success>,
}

/// Returns the last successes in the whole ledger, or in the run that is asked for.
fn successful_runs(ledger: &Ledger, request: &RestoreRequest<'_>) -> Result<SuccessfulRuns> {
    let run = match request.run {
        Some(start) => Some(ledger.locked(|locked| locked.run(start))?),
        None => None,
    };
    let stages = if run.is_some() || request.founder.is_some() {
        let (_, store) = audited::history(ledger, run, request.founder)?;
        history::stages(&store)?
    } else {
        ledger.locked(|locked| stages_that_matter(request.subjects, locked))?
    };
    let mut runs = SuccessfulRuns::default();
    for stage in stages {
        if stage.retired {
            runs.retired.extend(stage.success);
        } else {
            runs.current.extend(stage.success);
        }
    }
    Ok(runs)
}

/// If each subject names stages that have results, returns those, and the stages whose folders their files may lie
/// in. Otherwise it returns all stages.
fn stages_that_matter(subjects: &[String], locked: &Locked<'_>) -> Result<Vec<Stage>> {
    let mut runs = Vec::new();
    for subject in subjects {
        let meant = audited::successes(locked.stages_meant_by(subject)?, &[])?;
        if meant.is_empty() {
            return locked.stages();
        }
        runs.extend(meant);
    }
    if runs.is_empty() {
        return locked.stages();
    }
    let around = locked.writers_around(wanted::files_of(&runs).map(|file| file.path()))?;
    locked.stages_named(around.iter().chain(runs.iter().map(|run| &run.name)))
}

/// Waits until no stage uses `place`, and keeps it so. Stages run only in a project whose ledger can be written.
fn reserve(
    ledger: &Ledger,
    file: &WantedFile<'_>,
    place: &Path,
    destination: &RestoreDestination,
) -> Result<Option<Reservation>> {
    if !destination.is_project() || ledger.check_writable().is_err() {
        return Ok(None);
    }
    let usage = StageUse {
        name: &file.run.name,
        outputs: Vec::new(),
        written: vec![files::real_place(place)],
        read: Vec::new(),
        is_fed_by_pipe: false,
    };
    let reservation = ledger.reserve(RunId::from(os::random()), &usage)?;
    // What is restored must not pass for the work of a run that was cut short there.
    UnfinishedRuns::of(ledger).forget_unlisted_at(&[place.to_owned()]);
    Ok(Some(reservation))
}

//! Brings recorded outputs back from the store into the project.
//!
//! Invariant: nothing of the user's is deleted or overwritten. What stands in an output's way is set aside, and
//! only once a whole copy of the output is ready beside it.

use std::{
    fs,
    path::{Path, PathBuf},
};

use ledger_schema::{Artifact, StageName, StagePath};
use stagelog_replay::history::{self, Success};

use super::Workspace;
use crate::{
    audit::audited,
    base::{
        error::{Doing as _, ErrorKind, Fact, Result},
        os::files,
        project::{Project, working_folder},
    },
    store::{ledger::Ledger, objects::Objects},
};

#[derive(Debug, thiserror::Error)]
pub enum RestoreError {
    #[error("the stage {stage} has no outputs")]
    NoOutputs { stage: String },
    #[error("no recorded output belongs to {subject:?}")]
    UnknownSubject { subject: String, known: Vec<String> },
    #[error("it lies behind {}, a link in a recorded folder", link.display())]
    BehindRecordedLink { link: PathBuf },
    #[error("it was recorded without a copy")]
    NotStored,
}

impl Fact for RestoreError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::NoOutputs { .. } | Self::UnknownSubject { .. } | Self::BehindRecordedLink { .. } => {
                ErrorKind::BadInput
            }
            Self::NotStored => ErrorKind::Unavailable,
        }
    }
}

/// Which outputs to restore.
pub struct RestoreRequest<'a> {
    /// Names of stages, or paths from the working folder. With none, all outputs are meant.
    pub subjects: &'a [String],
    /// The start of the id of the run whose outputs are meant. The default is each stage's latest.
    pub run: Option<&'a str>,
}

/// What became of one output.
pub struct Restoration {
    pub stage: StageName,
    pub path: StagePath,
    pub result: Result<Restored>,
}

pub enum Restored {
    /// The output was there as it is recorded.
    Already,
    /// The output was copied from the store. If something stood in its way, that is at `set_aside`.
    Copied { set_aside: Option<PathBuf> },
}

/// An output, with the run that wrote it.
#[derive(Clone, Copy)]
struct OutputOfRun<'a> {
    run: &'a Success,
    artifact: &'a Artifact,
}

/// Restores the outputs that `request` means, and shows each to `on_each` as soon as it is done. One that cannot
/// be restored does not stop the others.
pub fn restore(
    ledger: &Ledger,
    project: &Project,
    request: &RestoreRequest<'_>,
    mut on_each: impl FnMut(&Restoration),
) -> Result<Vec<Restoration>> {
    let runs = successful_runs(ledger, request.run)?;
    let here = project.name_of(&working_folder()?)?;
    let wanted = select(&runs, request.subjects, project, &here)?;

    let workspace = Workspace::live(project, ledger);
    let mut restorations = Vec::new();
    for output in wanted {
        let restoration = Restoration {
            stage: output.run.name.clone(),
            path: output.artifact.path.clone(),
            result: restore_one(output, &runs, &workspace, ledger.objects()),
        };
        on_each(&restoration);
        restorations.push(restoration);
    }
    Ok(restorations)
}

/// Returns the last success of each stage: in the whole ledger, or in the run whose id starts with `run`.
fn successful_runs(ledger: &Ledger, run: Option<&str>) -> Result<Vec<Success>> {
    let stages = match run {
        Some(start) => {
            let run = ledger.locked(|locked| locked.run(start))?;
            let (_, store) = audited::history(ledger, Some(run), None)?;
            history::stages(&store)?
        }
        None => ledger.locked(|locked| locked.stages())?,
    };
    audited::successes(stages, &[])
}

fn outputs_of(runs: &[Success]) -> impl Iterator<Item = OutputOfRun<'_>> {
    runs.iter().flat_map(|run| run.finished.outputs.iter().map(move |artifact| OutputOfRun { run, artifact }))
}

/// Returns the outputs that the subjects mean, as they were typed in the folder `here`. Each must mean one.
fn select<'a>(
    runs: &'a [Success],
    subjects: &[String],
    project: &Project,
    here: &StagePath,
) -> Result<Vec<OutputOfRun<'a>>> {
    let is_stage = |subject: &str| runs.iter().any(|run| run.name.as_str() == subject);
    let means = |subject: &str, output: OutputOfRun<'_>| {
        // A word that names both a stage and a path means the stage.
        if is_stage(subject) {
            return output.run.name.as_str() == subject;
        }
        let Ok(path) = project.name(here, subject) else { return false };
        path.contains(&output.artifact.path) || output.artifact.path.contains(&path)
    };

    for subject in subjects {
        if outputs_of(runs).any(|output| means(subject, output)) {
            continue;
        }
        if is_stage(subject) {
            return Err(RestoreError::NoOutputs { stage: subject.clone() }.into());
        }
        let known = outputs_of(runs)
            .flat_map(|output| [output.run.name.to_string(), output.artifact.path.to_string()])
            .collect();
        return Err(RestoreError::UnknownSubject { subject: subject.clone(), known }.into());
    }

    let meant: Vec<_> = outputs_of(runs)
        .filter(|&output| subjects.is_empty() || subjects.iter().any(|subject| means(subject, output)))
        .collect();
    // Where two stages wrote one path, the later one counts.
    let is_superseded = |output: &OutputOfRun<'_>| {
        meant
            .iter()
            .any(|other| other.artifact.path == output.artifact.path && other.run.index > output.run.index)
    };
    Ok(meant.iter().filter(|output| !is_superseded(output)).copied().collect())
}

fn restore_one(
    output: OutputOfRun<'_>,
    runs: &[Success],
    workspace: &Workspace,
    objects: &Objects,
) -> Result<Restored> {
    let spec = output.run.spec();
    if workspace.changes(spec, output.artifact, objects)?.is_empty() {
        return Ok(Restored::Already);
    }
    let place = workspace.locate(&output.artifact.path);
    check_not_behind_recorded_link(&place, runs, workspace)?;

    // The copy is made first, so that a missing or damaged object leaves the user's file where it is. It is made
    // beside the output's place, so that one rename can put it there.
    let staging = files::temporary_in(files::parent(&place))?;
    let copy = staging.path().join("output");
    if let Err(error) = objects.check_out(output.artifact, &copy) {
        // For a stage that stores nothing, any kind of absence has this one explanation.
        if spec.no_store && error.kind() == ErrorKind::Unavailable {
            return Err(RestoreError::NotStored.into());
        }
        return Err(error);
    }

    // What is there differs from the record, so it may be the user's only copy.
    let set_aside =
        if files::occupied(&place) { Some(files::set_aside(&place, workspace.shelf())?) } else { None };
    fs::rename(&copy, &place).doing("write", &place)?;
    Ok(Restored::Copied { set_aside })
}

/// Refuses to write through a link that lies in a recorded folder. The user's own links may lead anywhere, but
/// one that came from the ledger could lead to any file of theirs.
fn check_not_behind_recorded_link(place: &Path, runs: &[Success], workspace: &Workspace) -> Result<()> {
    for link in place.ancestors().skip(1).filter(|above| above.is_symlink()) {
        let folder = files::parent(link);
        if outputs_of(runs).any(|output| folder.starts_with(workspace.locate(&output.artifact.path))) {
            return Err(RestoreError::BehindRecordedLink { link: link.to_owned() }.into());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;
    use crate::stage::testing::{TestProject, spec, success};

    /// Writes a file, and returns a run that has it as its output.
    fn run_that_wrote(project: &TestProject, name: &str) -> Success {
        project.write(name, "recorded");
        success(spec(&[], &[name]), vec![project.artifact(name)], &[])
    }

    fn restore_first(project: &TestProject, runs: &[Success]) -> Result<Restored> {
        restore_one(outputs_of(runs).next().unwrap(), runs, &project.workspace, &project.objects)
    }

    #[test]
    fn an_edited_file_is_set_aside() {
        let project = TestProject::new();
        let runs = [run_that_wrote(&project, "out")];
        project.store("recorded");
        assert!(matches!(restore_first(&project, &runs), Ok(Restored::Already)));

        project.write("out", "edited");
        assert!(matches!(restore_first(&project, &runs), Ok(Restored::Copied { set_aside: Some(_) })));
        assert_eq!(project.read("out"), "recorded");
        assert_eq!(project.shelved(), ["edited"]);
    }

    #[test]
    fn nothing_is_moved_if_the_store_lacks_the_output() {
        let project = TestProject::new();
        let mut run = run_that_wrote(&project, "out");
        run.started.spec.no_store = true;
        project.write("out", "edited");

        let error = restore_first(&project, &[run]).err().unwrap();
        assert!(matches!(error.fact(), Some(RestoreError::NotStored)));
        assert_eq!(project.read("out"), "edited");
    }

    #[test]
    fn only_a_link_in_a_recorded_folder_is_refused() {
        let project = TestProject::new();
        project.write("folder/file", "");
        let runs = [success(spec(&[], &["folder"]), vec![project.artifact("folder")], &[])];
        let elsewhere = tempfile::tempdir().unwrap();
        symlink(elsewhere.path(), project.place("folder/link")).unwrap();
        symlink(elsewhere.path(), project.place("own")).unwrap();

        let check = |name| check_not_behind_recorded_link(&project.place(name), &runs, &project.workspace);
        assert!(check("folder/link/out").is_err());
        assert!(check("own/out").is_ok());
    }

    #[test]
    fn the_later_of_two_writers_counts_unless_the_earlier_is_named() {
        let project = TestProject::new();
        let earlier = run_that_wrote(&project, "out");
        let mut later = earlier.clone();
        later.name = "later".parse().unwrap();
        later.index += 1;
        let runs = [earlier, later];
        let stages_for = |subject: &str| -> Result<Vec<String>> {
            let outputs = select(&runs, &[subject.to_owned()], &project.project, &StagePath::project())?;
            Ok(outputs.iter().map(|output| output.run.name.to_string()).collect())
        };

        assert_eq!(stages_for("out").unwrap(), ["later"]);
        assert_eq!(stages_for("test").unwrap(), ["test"]);
        assert!(matches!(stages_for("other").unwrap_err().fact(), Some(RestoreError::UnknownSubject { .. })));
    }
}

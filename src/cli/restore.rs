use std::{fs, path::PathBuf};

use ledger_schema::{Artifact, StagePath};
use serde_json::json;
use stagelog_replay::history::Success;

use super::{CommonOptions, common, status::WIDTH, terminal};
use crate::{
    audit::audited,
    base::{
        error::{Doing as _, Error, Exit, Result},
        notice,
        os::files,
        project::working_folder,
    },
    stage::Workspace,
    store::ledger::Ledger,
    views::tone::Tone,
};

/// Bring recorded outputs back from the store
///
/// Whatever stands in an output's way is kept in the ledger's `aside` folder.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog restore model.pt")]
pub struct RestoreArgs {
    /// Stages, or paths of outputs [default: all]
    #[arg(value_name = "STAGE|PATH")]
    subjects: Vec<String>,
    /// Take the outputs of the run whose id starts so, instead of the latest
    #[arg(long, value_name = "ID")]
    run: Option<String>,
}

enum Restored {
    Already,
    /// With where the thing in its way went.
    Now(Option<PathBuf>),
}

impl RestoreArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let ledger = common.open()?;
        let project = common::project(common::pipeline_file(None)?.as_deref(), ledger.folder())?;
        let stages = match &self.run {
            Some(start) => {
                let run = ledger.locked(|locked| locked.run(start))?;
                stagelog_replay::history::stages(&audited::history(&ledger, Some(run), None)?.1)?
            }
            None => ledger.locked(|locked| locked.stages())?,
        };
        let runs = audited::successes(stages, &[])?;
        let all: Vec<_> = runs
            .iter()
            .flat_map(|run| run.finished.outputs.iter().map(move |output| (run, output)))
            .collect();

        let here = project.name_of(&working_folder()?)?;
        let is_meant = |subject: &String, (run, output): &(&Success, &Artifact)| {
            let overlaps = |path: StagePath| path.contains(&output.path) || output.path.contains(&path);
            let is_stage = runs.iter().any(|run| run.name.as_str() == subject);
            if is_stage {
                run.name.as_str() == subject
            } else {
                project.name(&here, subject).is_ok_and(overlaps)
            }
        };
        if let Some(subject) =
            self.subjects.iter().find(|subject| !all.iter().any(|output| is_meant(subject, output)))
        {
            if runs.iter().any(|run| run.name.as_str() == subject) {
                return Err(Error::bad_input(format!("the stage {subject} has no outputs"))
                    .old_hint("`stagelog run` does its work again"));
            }
            let known = all.iter().flat_map(|(run, output)| [run.name.as_str(), output.path.as_str()]);
            return Err(Error::bad_input(format!("no recorded output belongs to {subject:?}"))
                .suggest(subject, known));
        }
        let mut wanted = all.clone();
        wanted.retain(|output| {
            self.subjects.is_empty() || self.subjects.iter().any(|subject| is_meant(subject, output))
        });
        // Where two stages wrote one path, the later one counts.
        let is_last = |(run, output): &&(&Success, &Artifact)| {
            !wanted.iter().any(|(later, same)| same.path == output.path && later.index > run.index)
        };

        let workspace = Workspace::live(&project, &ledger);
        let (mut exit, mut report) = (Exit::Success, Vec::new());
        for (run, output) in wanted.iter().filter(is_last) {
            let restored = restore(run, output, &all, &workspace, &ledger);
            let (tone, word) = match &restored {
                Ok(Restored::Already) => (Tone::Neutral, "up-to-date"),
                Ok(Restored::Now(_)) => (Tone::Good, "restored"),
                Err(_) => (Tone::Bad, "failed"),
            };
            if !common.json {
                terminal::verdict(tone, word, WIDTH, &output.path);
            }
            match restored {
                Ok(Restored::Now(Some(kept))) => {
                    notice::note(format_args!("what stood at {} is now at {}", output.path, kept.display()))
                }
                Ok(_) => {}
                Err(error) => {
                    exit = exit.max(error.exit);
                    notice::error(&error.at(&output.path));
                }
            }
            report.push(json!({ "stage": run.name, "path": output.path, "outcome": word }));
        }
        if common.json {
            terminal::json(&json!({ "outputs": report }));
        } else if report.is_empty() {
            notice::note("the ledger has no outputs yet");
        }
        Ok(exit)
    }
}

fn restore(
    run: &Success,
    output: &Artifact,
    all: &[(&Success, &Artifact)],
    workspace: &Workspace,
    ledger: &Ledger,
) -> Result<Restored> {
    if workspace.changes(run.spec(), output, ledger.objects())?.is_empty() {
        return Ok(Restored::Already);
    }
    let place = workspace.locate(&output.path);
    // The user's own links may lead anywhere. One that came from the ledger must not.
    let is_recorded = |link: &std::path::Path| {
        all.iter().any(|(_, other)| files::parent(link).starts_with(workspace.locate(&other.path)))
    };
    if let Some(link) = place.ancestors().skip(1).find(|above| above.is_symlink() && is_recorded(above)) {
        return Err(Error::bad_input(format!(
            "it lies behind {}, a link in a recorded folder",
            link.display()
        )));
    }
    let staging = files::temporary_in(files::parent(&place))?;
    let copy = staging.path().join("output");
    ledger.objects().check_out(output, &copy).map_err(|error| match error.exit {
        Exit::Unavailable if run.spec().no_store => {
            Error::unavailable("it was recorded without a copy").old_hint("run the stage again")
        }
        _ => error,
    })?;
    let kept = files::occupied(&place).then(|| files::set_aside(&place, workspace.shelf())).transpose()?;
    fs::rename(&copy, &place).doing("write", &place)?;
    Ok(Restored::Now(kept))
}

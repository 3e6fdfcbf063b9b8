//! `stagelog restore`, which brings the files of recorded runs back.

use std::path::PathBuf;

use ledger_schema::{StageName, StagePath};
use schemars::JsonSchema;
use serde::Serialize;

use super::{
    CommonOptions, common,
    exit::Exit,
    set_aside::{self, SetAsideOutput},
    status::WIDTH,
    terminal,
};
use crate::{
    base::{error::Result, notice, project::Project},
    pipeline::Reversion,
    stage::{
        Workspace, restore,
        restore::{FileRole, Restoration, RestoreRequest, RestoreSummary, Restored},
    },
    store::{keys, ledger::Ledger},
    views::tone::Tone,
};

/// Bring back the outputs of recorded runs, and their scripts and inputs if you ask
///
/// Whatever stands in the way is kept in the ledger's `aside` folder. Nothing is run. With --run, a
/// stage that has parameters or uses the run cache also gets that run's values back, and is up to date.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  stagelog restore model.pt\n  stagelog restore train --run 3f2a9c1e\n  stagelog restore --ledger site --inputs --into audit"
)]
pub struct RestoreArgs {
    /// Stages, or recorded paths [default: all]
    #[arg(value_name = "STAGE|PATH")]
    subjects: Vec<String>,
    /// Take the files of the run whose id starts so, instead of the latest
    #[arg(long, value_name = "ID")]
    run: Option<String>,
    /// Also restore what the stages read, their scripts included
    #[arg(long)]
    inputs: bool,
    /// Write into this folder, and leave the project as it is
    #[arg(long, value_name = "DIR")]
    into: Option<PathBuf>,
    /// The key that must have founded the ledger, or a file that holds it
    #[arg(long, value_name = "KEY")]
    trust: Option<String>,
}

/// What `stagelog restore --json` prints.
#[derive(Serialize, JsonSchema)]
pub struct RestoreOutput {
    /// The stages whose restored runs have become their latest. It is absent if there are none.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    current: Vec<StageName>,
    /// The inputs that were asked for, apart from those that are among the outputs.
    inputs: Vec<RestoredPathOutput>,
    /// The outputs that were asked for.
    outputs: Vec<RestoredPathOutput>,
    /// What had been set aside from the same places before, and still is.
    set_aside: Vec<SetAsideOutput>,
}

/// What became of one input or output.
#[derive(Serialize, JsonSchema)]
struct RestoredPathOutput {
    /// Where that is now which stood in its way. It is absent if nothing did.
    #[serde(skip_serializing_if = "Option::is_none")]
    moved_to: Option<String>,
    /// One of `restored`, `up-to-date` and `failed`.
    outcome: &'static str,
    /// Its recorded path, from the project's folder.
    path: StagePath,
    /// The stage that read or wrote it.
    stage: StageName,
}

impl RestoreArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let ledger = common.open()?;
        let project = common::project(common::pipeline_file(None)?.as_deref(), ledger.folder())?;
        let request = RestoreRequest {
            subjects: &self.subjects,
            run: self.run.as_deref(),
            with_inputs: self.inputs,
            into: self.into.as_deref(),
            founder: self.trust.as_deref().map(keys::trusted).transpose()?,
        };
        let summary =
            restore::restore(&ledger, &project, &request, |restoration| self.show(restoration, common.json))?;
        let has_restored_all = summary.restorations.iter().all(|restoration| restoration.result.is_ok());
        let current =
            if has_restored_all { self.make_current(&ledger, &project, common)? } else { Vec::new() };

        if common.json {
            terminal::json(&RestoreOutput::of(&summary, current));
        } else if summary.restorations.is_empty() {
            notice::note("the ledger has no outputs yet");
        } else {
            for stage in &current {
                terminal::verdict(Tone::Good, "current", WIDTH, stage);
            }
            set_aside::note(&summary.earlier_set_aside, &project);
        }
        let mut exit = Exit::Success;
        for restoration in &summary.restorations {
            if let Err(error) = &restoration.result {
                exit = exit.max(error.kind().into());
            }
        }
        Ok(exit)
    }

    /// Makes the run that was restored into the project the latest of its stages, and returns those.
    fn make_current(
        &self,
        ledger: &Ledger,
        project: &Project,
        common: &CommonOptions,
    ) -> Result<Vec<StageName>> {
        let Some(start) = &self.run else { return Ok(Vec::new()) };
        if self.into.is_some() || ledger.check_writable().is_err() {
            return Ok(Vec::new());
        }
        let run = ledger.locked(|locked| locked.run(start))?;
        let Some(reversion) = Reversion::of(ledger, project, run, &self.subjects)? else {
            return Ok(Vec::new());
        };
        match common.writer(ledger) {
            Ok(writer) => reversion.carry_out(&writer, &Workspace::live(project, ledger)),
            Err(error) => {
                notice::warn(format_args!("the files are back, but the run is not current: {error}"));
                Ok(Vec::new())
            }
        }
    }

    /// Tells the user what became of one file. With `json`, only what goes to stderr is printed here.
    fn show(&self, restoration: &Restoration, json: bool) {
        let path = &restoration.path;
        if !json {
            terminal::verdict(tone(restoration), word(restoration), WIDTH, path);
        }
        if let Err(error) = &restoration.result {
            notice::error(&error.clone().at(path));
            return;
        }
        if let Some(kept_at) = moved_to(restoration) {
            notice::note(format_args!("what stood at {path} is now at {kept_at}"));
        }
        if self.into.is_some() && !path.is_inside() {
            notice::note(format_args!(
                "{path} lay outside the project, and is at {}",
                restoration.place.display()
            ));
        }
    }
}

impl RestoreOutput {
    fn of(summary: &RestoreSummary, current: Vec<StageName>) -> Self {
        let mut inputs = Vec::new();
        let mut outputs = Vec::new();
        for restoration in &summary.restorations {
            let restored = RestoredPathOutput {
                moved_to: moved_to(restoration),
                outcome: word(restoration),
                path: restoration.path.clone(),
                stage: restoration.stage.clone(),
            };
            match restoration.role {
                FileRole::Input => inputs.push(restored),
                FileRole::Output => outputs.push(restored),
            }
        }
        Self {
            current,
            inputs,
            outputs,
            set_aside: summary.earlier_set_aside.iter().map(SetAsideOutput::of).collect(),
        }
    }
}

fn moved_to(restoration: &Restoration) -> Option<String> {
    match &restoration.result {
        Ok(Restored::Placed { set_aside: Some(kept_at) }) => Some(kept_at.display().to_string()),
        _ => None,
    }
}

fn word(restoration: &Restoration) -> &'static str {
    match restoration.result {
        Ok(Restored::Already) => "up-to-date",
        Ok(Restored::Placed { .. }) => "restored",
        Err(_) => "failed",
    }
}

fn tone(restoration: &Restoration) -> Tone {
    match restoration.result {
        Ok(Restored::Already) => Tone::Neutral,
        Ok(Restored::Placed { .. }) => Tone::Good,
        Err(_) => Tone::Bad,
    }
}

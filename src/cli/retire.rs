use ledger_schema::{Draft, body::StageRetired};

use super::{CommonOptions, common, terminal};
use crate::{
    audit::audited,
    base::error::{Error, Exit, Result},
};

/// Take recorded stages out of status, replay and snapshots
///
/// Their history stays, and recording one again brings it back. A pipeline's stage retires when it
/// leaves its file.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog retire experiment")]
pub struct RetireArgs {
    /// The stages
    #[arg(value_name = "STAGE", required = true)]
    stages: Vec<String>,
}

impl RetireArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let ledger = common.open()?;
        let (known, project) =
            (ledger.locked(|locked| locked.stages())?, common::project(None, ledger.folder())?);
        let draft = |name: &String| {
            let stage = known.iter().find(|stage| stage.name.as_str() == name);
            let stage = stage.ok_or_else(|| audited::unknown_stage(name, &known))?;
            match stage.pipeline.as_ref().filter(|file| project.locate(file).exists()) {
                Some(file) => Err(Error::bad_input(format!("{name} is a stage of {file}"))
                    .old_hint("remove it from that file, and run the pipeline")),
                None => Ok(Draft::witnessed(&StageRetired::default().into()).about(stage.name.clone())),
            }
        };
        common.writer(&ledger)?.append(self.stages.iter().map(draft).collect::<Result<_>>()?)?;
        if common.json {
            terminal::json(&serde_json::json!({ "retired": self.stages }));
        } else {
            terminal::line(format_args!("retired {}", self.stages.join(", ")));
        }
        Ok(Exit::Success)
    }
}

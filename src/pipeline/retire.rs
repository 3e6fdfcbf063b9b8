//! Takes stages that no pipeline file declares out of status, replay and snapshots.

use ledger_schema::{Draft, StagePath, body::StageRetired};
use stagelog_replay::history::Stage;

use crate::{
    audit::audited,
    base::{
        error::{ErrorKind, Fact, Result},
        project::Project,
    },
    store::ledger::{Locked, Writer},
};

#[derive(Debug, thiserror::Error)]
pub enum RetireError {
    #[error("{stage} is a stage of {file}")]
    InPipeline { stage: String, file: StagePath },
}

impl Fact for RetireError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

/// Retires the named stages, or none of them if one cannot be retired.
pub fn retire(writer: &Writer<'_>, project: &Project, names: &[String]) -> Result<()> {
    let mut drafts = Vec::new();
    for name in names {
        let stage = writer.ledger().locked(|locked| stage_named(locked, name))?;
        // The next run of its pipeline would bring the stage back.
        if let Some(file) = &stage.pipeline
            && project.locate(file).exists()
        {
            return Err(RetireError::InPipeline { stage: name.clone(), file: file.clone() }.into());
        }
        drafts.push(Draft::witnessed(&StageRetired::default().into()).about(stage.name.clone()));
    }
    writer.append(drafts)?;
    Ok(())
}

fn stage_named(locked: &Locked<'_>, name: &str) -> Result<Stage> {
    if let Ok(name) = name.parse()
        && let Some(stage) = locked.stage(&name)?
    {
        return Ok(stage);
    }
    Err(audited::unknown_stage(name, &locked.stages()?))
}

//! Signs which stages a pipeline file has, before any of them runs.

use ledger_schema::{Draft, StageName, StagePath, body::PipelineDeclared};
use stagelog_replay::history::Stage;

use super::PipelineRun;
use crate::{
    base::{
        error::{Error, Result},
        notice, os,
    },
    pipeline::PipelineRunError,
    stage::StageInputError,
    store::objects::Secrets,
};

impl PipelineRun<'_> {
    /// Tells the ledger which stages this file has, if that is news. Returns the history of those stages.
    pub(super) fn declare(&self) -> Result<Vec<Stage>> {
        let path = &self.pipeline.path;
        self.check_names_hold_no_secret()?;
        let mut names: Vec<_> = self.pipeline.names().chain(&self.pipeline.resting_stages).cloned().collect();
        names.sort();
        names.dedup();
        let declared = PipelineDeclared::builder().path(path.clone()).stages(names).build();
        let writer = self.recorder.writer;
        let (pipelines, history) = writer
            .ledger()
            .locked(|locked| Ok((locked.pipelines()?, locked.stages_named(&declared.stages)?)))?;

        let mut is_news = !pipelines.contains(&declared);
        for stage in &history {
            if stage.retired {
                is_news = true;
            } else if let Some(other_file) = &stage.pipeline
                && other_file != path
            {
                self.check_takeover(&stage.name, other_file)?;
                is_news = true;
            }
        }
        if is_news {
            writer.append(vec![Draft::witnessed(&declared.into())])?;
        }
        Ok(history)
    }

    /// The name of a point has its values in it, and is signed before its spec is looked at.
    fn check_names_hold_no_secret(&self) -> Result<()> {
        for job in self.pipeline.steps.iter().filter(|step| step.is_point).map(|step| &step.job) {
            let mut names = job.spec.secrets.clone();
            names.retain(|name| os::variable(name).is_some());
            if let Ok(Some(name)) =
                Secrets::from_environment(&names, None)?.find_in(job.name.as_str().as_bytes())
            {
                return Err(StageInputError::SecretInSpec { name: name.to_owned() }.into());
            }
        }
        Ok(())
    }

    /// Checks that this pipeline may take the name of a stage that the ledger knows from another file.
    fn check_takeover(&self, name: &StageName, other_file: &StagePath) -> Result<()> {
        // A file that is gone was moved or renamed, and has no claim.
        if !self.recorder.workspace.locate(other_file).exists() {
            return Ok(());
        }
        let path = &self.pipeline.path;
        let clash = PipelineRunError::NameTaken { other_file: other_file.clone(), name: name.clone() };
        // Files in one folder are variants of one pipeline.
        if other_file.join("..") != path.join("..") {
            return Err(Error::from(clash).at(path));
        }
        notice::warn(format_args!("{clash}; that of {path} now stands for it"));
        Ok(())
    }
}

//! What a stage may ask of the history while it is being recorded, and its way into the ledger.

use ledger_schema::{Body, Draft, StageName, body::EngineInstalled};
use stagelog_replay::{
    history::Success,
    models::{self, Model},
};

use crate::{error::Result, ledger::Writer};

pub struct Recording<'a> {
    pub(super) writer: &'a Writer<'a>,
    pub(super) stage: &'a StageName,
}

impl Recording<'_> {
    pub(super) fn append(&self, bodies: Vec<Body>) -> Result<()> {
        let drafts = bodies.iter().map(|body| Draft::witnessed(body).about(self.stage.clone()));
        self.writer.append(drafts.collect()).map(drop)
    }

    pub(super) fn last_run(&self) -> Result<Option<Success>> {
        Ok(self.writer.ledger().locked(|locked| locked.stage(self.stage))?.and_then(|stage| stage.success))
    }

    pub fn models(&self) -> Result<Vec<Model>> {
        self.writer.ledger().locked(|locked| Ok(models::models(locked.state())?))
    }

    pub fn installs(&self) -> Result<Vec<EngineInstalled>> {
        self.writer.ledger().locked(|locked| Ok(models::installs(locked.state())?))
    }
}

//! What a stage may ask of the history while it is being recorded, and its way into the ledger.

use ledger_schema::{
    Body, Digest, Draft, Entry, ObjectRef, RunId, StageName,
    body::{EngineInstalled, SlurmJob, StageStarted},
    manifest::{Manifest, Node},
};
use stagelog_replay::{
    benchmarks::{self, Compared},
    contracts,
    history::Success,
    models::{self, Model},
    protocol::{self, Lock, Standing},
};

use crate::{
    base::error::Result,
    store::{
        ledger::{Locked, Writer},
        objects::Objects,
    },
};

pub struct Recording<'a> {
    pub(super) writer: &'a Writer<'a>,
    pub(super) stage: &'a StageName,
}

impl Recording<'_> {
    pub(super) fn append(&self, bodies: Vec<Body>) -> Result<()> {
        self.writer.append(bodies.iter().map(|body| self.draft(body)).collect()).map(drop)
    }

    fn draft(&self, body: &Body) -> Draft {
        Draft::witnessed(body).about(self.stage.clone())
    }

    /// Appends an event at once, and gives it as it was signed.
    pub fn sign(&self, body: impl Into<Body>) -> Result<Entry> {
        let index = self.writer.append(vec![self.draft(&body.into())])?.start;
        self.writer.ledger().locked(|locked| Ok(locked.event(index)?.entry().clone()))
    }

    /// Appends what `report` makes of a source's standing. No other event can come between the two.
    pub fn report_source(&self, source: Digest, report: impl FnOnce(Standing) -> Body) -> Result<()> {
        let derive = |locked: &Locked<'_>| {
            let standing = protocol::standing(locked.state(), self.writer.run(), self.stage, source)?;
            Ok(vec![self.draft(&report(standing))])
        };
        self.writer.append_derived(derive).map(drop)
    }

    /// The event that locked the protocol under which this stage's download began.
    pub fn download_lock(&self) -> Result<Option<u64>> {
        self.writer
            .ledger()
            .locked(|locked| Ok(protocol::download_lock(locked.state(), self.writer.run(), self.stage)?))
    }

    /// The locks that stand, and the stage's last success.
    pub(super) fn circumstances(&self) -> Result<(Vec<Lock>, Option<Success>)> {
        self.writer.ledger().locked(|locked| {
            Ok((protocol::locks(locked.state())?, locked.stage(self.stage)?.and_then(|stage| stage.success)))
        })
    }

    /// Appends the start of a run, after an event for each contract that is weaker than in `last`.
    pub(super) fn announce(&self, started: &StageStarted, last: Option<&Success>) -> Result<()> {
        let loosened = last
            .map(|last| contracts::loosened(&last.spec().outputs, &started.spec.outputs))
            .unwrap_or_default();

        loosened.iter().for_each(crate::base::notice::warn);
        self.append(loosened.into_iter().map(Body::from).chain([started.clone().into()]).collect())
    }

    /// Whether a file is or was in the store, or is in a folder that a stage last read or wrote without storing it.
    pub fn has_had(&self, file: &ObjectRef) -> Result<bool> {
        let objects = self.objects();
        let unstored = self
            .last_runs()?
            .filter(|run| run.spec().no_store)
            .flat_map(|run| [run.started.inputs, run.finished.outputs].concat());
        let mut nodes = unstored
            .filter_map(|folder| objects.describe(&folder).ok()?.manifest)
            .flat_map(Manifest::into_values);
        Ok(objects.has_had(file)
            || nodes.any(|node| matches!(node, Node::File { digest, .. } if digest == file.digest)))
    }

    /// The last success of every stage.
    pub(super) fn last_runs(&self) -> Result<impl Iterator<Item = Success>> {
        Ok(self
            .writer
            .ledger()
            .locked(|locked| locked.stages())?
            .into_iter()
            .filter_map(|stage| stage.success))
    }

    pub(super) fn last_run(&self) -> Result<Option<Success>> {
        self.last_run_of(self.stage)
    }

    pub(super) fn last_run_of(&self, name: &StageName) -> Result<Option<Success>> {
        Ok(self.writer.ledger().locked(|locked| locked.stage(name))?.and_then(|stage| stage.success))
    }

    pub fn objects(&self) -> &Objects {
        self.writer.ledger().objects()
    }

    pub fn benchmark(&self, name: &str) -> Result<Vec<Compared>> {
        self.writer.ledger().locked(|locked| Ok(benchmarks::history(locked.state(), name)?))
    }

    pub fn slurm_jobs(&self, stage: &StageName) -> Result<Vec<(RunId, Option<SlurmJob>)>> {
        self.writer.ledger().slurm_jobs(stage)
    }

    pub fn models(&self) -> Result<Vec<Model>> {
        let (mut models, size) = self
            .writer
            .ledger()
            .locked(|locked| Ok((models::models(locked.state())?, locked.signed_size())))?;
        // A reuse names its origin by index, which an event in a spool does not have yet.
        models.retain(|model| model.origin < size);
        Ok(models)
    }

    pub fn installs(&self) -> Result<Vec<EngineInstalled>> {
        self.writer.ledger().locked(|locked| Ok(models::installs(locked.state())?))
    }
}

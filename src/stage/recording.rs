//! What a stage may ask of the history while it is being recorded, and its way into the ledger.

use ledger_schema::{
    Artifact, Body, Digest, Draft, Entry, ObjectRef, RunId, StageName,
    body::{EngineInstalled, SlurmJob, Spec, StageStarted, StepsRecorded},
    manifest::Node,
};
use stagelog_replay::{
    benchmarks::{self, Compared},
    contracts,
    history::Success,
    models::{self, Model},
    protocol::{self, Lock, Standing},
};

use super::Job;
use crate::{
    base::{error::Result, notice},
    store::{
        ledger::{Filter, Ledger, Locked, Reservation, Writer},
        objects::Objects,
    },
};

/// The ledger, as one run of one stage sees it.
pub struct Recording<'a> {
    pub(super) writer: &'a Writer<'a>,
    pub(super) stage: &'a StageName,
    pub(super) reservation: &'a Reservation,
}

/// What the ledger says just before a stage starts.
pub(super) struct StartingPoint {
    pub locks: Vec<Lock>,
    /// The stage's last success.
    pub last_run: Option<Success>,
}

impl Recording<'_> {
    fn ledger(&self) -> &Ledger {
        self.writer.ledger()
    }

    fn draft(&self, body: &Body) -> Draft {
        Draft::witnessed(body).about(self.stage.clone())
    }

    /// Appends events about this stage, side by side.
    pub(super) fn append(&self, bodies: Vec<Body>) -> Result<()> {
        self.writer.append(bodies.iter().map(|body| self.draft(body)).collect())?;
        Ok(())
    }

    /// Appends the start of a run, after an event for each contract that is weaker than in `last_run`. `steps` are
    /// those that were taken before this start, and count as this run's.
    pub(super) fn announce(
        &self,
        started: &StageStarted,
        last_run: Option<&Success>,
        steps: Vec<StepsRecorded>,
    ) -> Result<()> {
        let mut bodies = Vec::new();
        if let Some(last_run) = last_run {
            for loosened in contracts::loosened(&last_run.spec().outputs, &started.spec.outputs) {
                notice::warn(&loosened);
                bodies.push(loosened.into());
            }
        }
        bodies.push(started.clone().into());
        bodies.extend(steps.into_iter().map(Body::from));
        self.append(bodies)
    }

    /// Returns the steps that this run has signed since its latest start.
    pub(super) fn own_steps(&self, spec: &Spec) -> Result<Vec<StepsRecorded>> {
        let mut steps = Vec::new();
        if spec.steps.is_none() {
            return Ok(steps);
        }
        let run = self.writer.run().to_string();
        self.ledger().find(
            &Filter { run: Some(&run), stage: Some(self.stage.as_str()), kind: None },
            |page| {
                for logged in page {
                    match logged.witnessed() {
                        Some(Body::StageStarted(_)) => steps.clear(),
                        Some(Body::StepsRecorded(recorded)) => steps.push(StepsRecorded::clone(recorded)),
                        _ => {}
                    }
                }
            },
        )?;
        Ok(steps)
    }

    /// Appends an event at once, and returns it as it was signed.
    pub fn sign(&self, body: impl Into<Body>) -> Result<Entry> {
        let index = self.writer.append(vec![self.draft(&body.into())])?.start;
        self.ledger().locked(|locked| Ok(locked.event(index)?.entry().clone()))
    }

    /// Appends what `report` makes of a source's standing. No other event can come between the two.
    pub fn report_source(&self, source: Digest, report: impl FnOnce(Standing) -> Body) -> Result<()> {
        self.writer.append_derived(|locked: &Locked<'_>| {
            let standing = protocol::standing(locked.state(), self.writer.run(), self.stage, source)?;
            Ok(vec![self.draft(&report(standing))])
        })?;
        Ok(())
    }

    /// Returns the index of the event that locked the protocol under which this stage's download began.
    pub fn download_lock(&self) -> Result<Option<u64>> {
        self.ledger()
            .locked(|locked| Ok(protocol::download_lock(locked.state(), self.writer.run(), self.stage)?))
    }

    pub(super) fn starting_point(&self) -> Result<StartingPoint> {
        self.ledger().locked(|locked| {
            let locks = protocol::locks(locked.state())?;
            let last_run = locked.stage(self.stage)?.and_then(|stage| stage.success);
            Ok(StartingPoint { locks, last_run })
        })
    }

    /// Returns the last success of every stage.
    pub(super) fn last_runs(&self) -> Result<Vec<Success>> {
        let stages = self.ledger().locked(|locked| locked.stages())?;
        Ok(stages.into_iter().filter_map(|stage| stage.success).collect())
    }

    /// Returns the last success of each current stage whose outputs may overlap those of `job`. The stages of one
    /// pipeline file cannot, so what their older runs say is out of date.
    pub(super) fn runs_beside(&self, job: &Job) -> Result<Vec<Success>> {
        let paths = job.spec.outputs.iter().map(|output| &output.path);
        let mut stages = self.ledger().locked(|locked| {
            let mut names = locked.writers_around(paths)?;
            names.remove(&job.name);
            locked.stages_named(&names)
        })?;
        stages.retain(|stage| {
            let is_of_same_file = job.pipeline.is_some() && stage.pipeline == job.pipeline;
            !stage.retired && !is_of_same_file
        });
        Ok(stages.into_iter().filter_map(|stage| stage.success).collect())
    }

    /// Returns the last success of one stage.
    pub(super) fn last_run_of(&self, name: &StageName) -> Result<Option<Success>> {
        let stage = self.ledger().locked(|locked| locked.stage(name))?;
        Ok(stage.and_then(|stage| stage.success))
    }

    /// Returns the ledger's store.
    pub fn objects(&self) -> &Objects {
        self.ledger().objects()
    }

    /// Says whether a file is or was in the store, or is in a folder that a stage last read or wrote without
    /// storing it.
    pub fn has_had(&self, file: &ObjectRef) -> Result<bool> {
        let runs = self.last_runs()?;
        if self.objects().has_had(file) {
            return Ok(true);
        }
        for run in runs.iter().filter(|run| run.spec().no_store) {
            let mut artifacts = run.started.inputs.iter().chain(&run.finished.outputs);
            if artifacts.any(|artifact| self.manifest_lists(artifact, file.digest)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Says whether `folder` is a folder whose stored manifest has a file with this digest.
    fn manifest_lists(&self, folder: &Artifact, wanted: Digest) -> bool {
        let Ok(scan) = self.objects().describe(folder) else { return false };
        let Some(manifest) = scan.manifest else { return false };
        manifest.into_values().any(|node| matches!(node, Node::File { digest, .. } if digest == wanted))
    }

    /// Returns the comparisons of the benchmark of this name, the oldest first.
    pub fn benchmark(&self, name: &str) -> Result<Vec<Compared>> {
        self.ledger().locked(|locked| Ok(benchmarks::history(locked.state(), name)?))
    }

    /// Returns each run of a stage, the oldest first, with the Slurm job that it was part of.
    pub fn slurm_jobs(&self, stage: &StageName) -> Result<Vec<(RunId, Option<SlurmJob>)>> {
        self.ledger().slurm_jobs(stage)
    }

    /// Returns the built models that a stage may reuse.
    pub fn models(&self) -> Result<Vec<Model>> {
        self.ledger().locked(|locked| {
            let mut models = models::models(locked.state())?;
            // A reuse names its origin by index, which an event in a spool does not have yet.
            models.retain(|model| model.origin < locked.signed_size());
            Ok(models)
        })
    }

    /// Returns the latest install of each version of an engine.
    pub fn installs(&self) -> Result<Vec<EngineInstalled>> {
        self.ledger().locked(|locked| Ok(models::installs(locked.state())?))
    }
}

//! The run cache: gives a stage the outputs of an earlier run that did the same work, in place of running its command.
//!
//! Invariant: the cache is the ledger itself. A hit is a signed success of a key that is not revoked, found by the
//! digests of inputs that were just read, and each byte of it is rehashed on its way out of the store.
//!
//! Checked by `tests/cli/run_cache.rs`. `verify` holds each reuse to the rule in `replay/src/rules/results.rs`.

use std::path::PathBuf;

use ledger_schema::{
    Body,
    body::{ReusedRun, StageFinished, StageRule, StageStarted, StepsRecorded},
    canonical,
};
use stagelog_replay::{MemoryStore, history, history::Success, reuse, rules::UnmetRule};
use tempfile::TempDir;

use super::{EnvironmentDrift, Execution, Failure, Products, Recording};
use crate::{
    base::{
        error::{Error, ErrorKind, Fact, Result},
        notice,
        os::signals,
    },
    host::runners::{Echo, Launch},
    store::ledger::Filter,
};

#[derive(Debug, thiserror::Error)]
pub enum RunCacheError {
    #[error("the run {:.8} cannot be reused", origin.run)]
    NotReusable { origin: ReusedRun },
    #[error("the store lacks what the run has recorded besides its outputs")]
    LostEvidence,
    #[error("the outputs that came from the store are not those of the run {:.8}", origin.run)]
    OtherOutputs { origin: ReusedRun },
}

impl Fact for RunCacheError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::NotReusable { .. } | Self::LostEvidence => ErrorKind::Unavailable,
            Self::OtherOutputs { .. } => ErrorKind::Failed,
        }
    }
}

/// An earlier run of the same work, with checked copies of its outputs.
pub(super) struct CachedRun {
    origin: Success,
    /// Each output is in this folder, under the number of its position.
    copies: TempDir,
}

impl CachedRun {
    /// Returns the latest run that this one may reuse. It fails if the user has asked for a certain run, and that
    /// cannot be had.
    pub fn find(execution: &Execution<'_>, recording: &Recording<'_>) -> Result<Option<Self>> {
        let job = execution.job;
        let run_options = execution.setup.run_options;
        let wanted = run_options.origins.get(&job.name);
        // What a traced command reads is known only once it has run.
        let may_reuse = job.uses_cache && job.trace.is_none() && !run_options.forced.contains(&job.name);
        if !may_reuse && wanted.is_none() {
            return Ok(None);
        }

        for name in candidates(execution, recording)? {
            if wanted.is_some_and(|wanted| *wanted != name) {
                continue;
            }
            let Some(origin) = load(&name, recording)? else { continue };
            if job.tracks_environment && wanted.is_none() {
                let mut drift = EnvironmentDrift::new(execution.workspace, execution.objects);
                if !drift.of(Some(job), &origin).is_empty() {
                    continue;
                }
            }
            match Self::check_out(origin, execution) {
                Ok(cached) => {
                    warn_if_diverged(&name, recording)?;
                    return Ok(Some(cached));
                }
                Err(error) => {
                    signals::check()?;
                    notice::warn(format_args!("{} cannot reuse the run {:.8}: {error}", job.name, name.run));
                }
            }
        }
        match wanted {
            Some(origin) => Err(RunCacheError::NotReusable { origin: origin.clone() }.into()),
            None => Ok(None),
        }
    }

    fn check_out(origin: Success, execution: &Execution<'_>) -> Result<Self> {
        let objects = execution.objects;
        let cached = Self { origin, copies: objects.temporary()? };
        for (position, output) in cached.origin.finished.outputs.iter().enumerate() {
            objects.check_out(output, &cached.copy_of(position))?;
        }
        // The new record refers to these too, so they must be there.
        let mut bodies = vec![Body::from(cached.origin.started.clone())];
        bodies.extend(cached.steps().into_iter().map(Body::from));
        if !bodies.iter().flat_map(Body::attachments).all(|object| objects.has_whole(&object)) {
            return Err(RunCacheError::LostEvidence.into());
        }
        Ok(cached)
    }

    fn copy_of(&self, position: usize) -> PathBuf {
        self.copies.path().join(position.to_string())
    }

    /// Returns the steps of the origin's training, which a replay of the reuse is held to as well.
    pub fn steps(&self) -> Vec<StepsRecorded> {
        self.origin.reported(StepsRecorded::KIND).collect()
    }

    /// Gives a start the surroundings in which the work was done. A replay must set those up, and not this host's.
    pub fn lend_surroundings(&self, started: &mut StageStarted) {
        let original = &self.origin.started;
        started.environment.clone_from(&original.environment);
        started.folders.clone_from(&original.folders);
        started.pinned_umask = original.pinned_umask;
    }

    /// Puts the outputs in their places, and returns them with the event that says where they came from.
    pub fn place(&self, execution: &Execution<'_>) -> Result<(Products, StageFinished), Failure> {
        let outcome = execution.run_instead(&Launch::default(), Echo::Lines(&|_| {}), |context| {
            for (position, output) in context.spec().outputs.iter().enumerate() {
                let staged = context.stage_output(&output.path)?;
                context.move_out(&self.copy_of(position), &staged)?;
            }
            Ok(())
        });
        let products = outcome.result?;
        let origin = reuse::origin(&self.origin);
        let original = &self.origin.finished;
        let outputs: Vec<_> = products.outputs.iter().map(|output| output.artifact.clone()).collect();
        let are_the_same = outputs.iter().zip(&original.outputs).all(|(now, then)| now.is_same_as(then));
        if !are_the_same || products.metrics != original.metrics || !products.leftovers.is_empty() {
            return Err(Error::from(RunCacheError::OtherOutputs { origin }).into());
        }

        let mut evidence = outcome.evidence;
        evidence.peak_memory_bytes = None;
        evidence.stdout = original.evidence.stdout.filter(|log| execution.objects.has(log));
        evidence.stderr = original.evidence.stderr.filter(|log| execution.objects.has(log));
        for warning in &original.warnings {
            notice::warn(format_args!("stage {}: in the run that it reuses, {warning}", execution.job.name));
        }
        let finished = StageFinished::builder()
            .outputs(outputs)
            .followed_links(products.followed_links.clone())
            .warnings(original.warnings.clone())
            .maybe_exact(original.exact.clone())
            .metrics(original.metrics.clone())
            .reused(origin)
            .evidence(evidence)
            .build();
        Ok((products, finished))
    }
}

fn warn_if_diverged(origin: &ReusedRun, recording: &Recording<'_>) -> Result<()> {
    let replayed = StageRule::builder().stage(origin.stage.clone()).replayed(true).build();
    let ledger = recording.writer.ledger();
    let unmet =
        ledger.locked(|locked| Ok(locked.rules().unmet_rule(locked.state(), &replayed, origin.run)?))?;
    if let Some(diverged @ UnmetRule::Diverged(_)) = unmet {
        notice::warn(format_args!(
            "the run {:.8} of {} is reused, although {diverged}",
            origin.run, origin.stage
        ));
    }
    Ok(())
}

fn candidates(execution: &Execution<'_>, recording: &Recording<'_>) -> Result<Vec<ReusedRun>> {
    let inputs = execution.inputs().iter().map(|input| &input.artifact);
    let Some(work) = reuse::work(&execution.job.spec, inputs, execution.setup.image) else {
        return Ok(Vec::new());
    };
    let ledger = recording.writer.ledger();
    // A colleague may have done the work a moment ago.
    ledger.catch_up()?;
    ledger.locked(|locked| Ok(locked.rules().reusable_runs(locked.state(), work)?))
}

/// Reads the record of a run. Returns `None` if a later release has written fields into it that this one would drop.
fn load(name: &ReusedRun, recording: &Recording<'_>) -> Result<Option<Success>> {
    let run = name.run.to_string();
    let filter = Filter { run: Some(&run), stage: Some(name.stage.as_str()), kind: None };
    let mut events = Vec::new();
    recording.writer.ledger().find(&filter, |page| events.extend(page))?;

    let mut store = MemoryStore::default();
    for logged in &events {
        if let Some(body @ (Body::StageStarted(_) | Body::StageFinished(_))) = logged.witnessed()
            && canonical::to_string(body) != logged.body_json()
        {
            return Ok(None);
        }
        history::fold(&mut store, logged)?;
    }
    Ok(history::stage(&store, &name.stage)?.and_then(|stage| stage.success))
}

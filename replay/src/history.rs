//! The projection that all others start from: what became of each stage.

use ledger_schema::{
    Artifact, Body, Event, KeyId, RunId, StageName, StagePath,
    body::{
        Cause, ContractLoosened, ImageBuilt, ImageResolved, Output, PipelineDeclared, Spec, StageFinished,
        StageStarted,
    },
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    Logged, Store, StoreError, contracts,
    steps::SpotChecks,
    store::{Space, Table},
};

/// The version of the state that the folds keep. Raise it whenever a fold changes what it keeps, so that a store
/// which an older build filled is rebuilt.
pub const STATE_VERSION: u32 = 10;

/// All that the log says about a stage now.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stage {
    /// Its name.
    pub name: StageName,
    /// The pipeline file that it belongs to, if any.
    pub pipeline: Option<StagePath>,
    /// That file has since dropped it, or a user has retired it.
    pub retired: bool,
    /// Its latest run, however that went.
    pub attempt: Attempt,
    /// Its latest successful run. A later failure leaves this standing.
    pub success: Option<Success>,
    /// What the spot checks of that run have found together.
    #[serde(default)]
    pub spot_checks: SpotChecks,
    /// The outputs of that run, under the terms that they had before any loosening.
    #[serde(default)]
    strictest: Vec<Output>,
}

impl Stage {
    fn new(name: &StageName, attempt: Attempt) -> Self {
        Self {
            name: name.clone(),
            pipeline: None,
            retired: false,
            attempt,
            success: None,
            spot_checks: SpotChecks::default(),
            strictest: Vec::new(),
        }
    }

    /// Returns each output of which the latest success promised less than an earlier one did. This is worked out from the
    /// signed specs, so leaving out a `contract.loosened` event hides nothing.
    pub fn loosened(&self) -> Vec<ContractLoosened> {
        match &self.success {
            Some(run) => contracts::loosened(&self.strictest, &run.spec().outputs),
            None => Vec::new(),
        }
    }
}

/// How far one run of a stage got.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Attempt {
    /// The run.
    pub run: RunId,
    /// The index of its last event.
    pub index: u64,
    /// What that event said.
    pub state: State,
}

/// The last that was heard of a run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum State {
    /// It is still running, or was killed before it could say more.
    Started,
    /// It failed, with this message.
    Failed(Cause, String),
    /// It succeeded.
    Finished,
}

/// A successful run of a stage: all that a replay needs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Success {
    /// The stage.
    pub name: StageName,
    /// The run.
    pub run: RunId,
    /// The key that signed it.
    pub signer: KeyId,
    /// The index of its `stage.finished` event.
    pub index: u64,
    /// What it was asked, and given.
    pub started: StageStarted,
    /// What it reported on the way.
    pub reports: Vec<Report>,
    /// What it gave.
    pub finished: StageFinished,
}

impl Success {
    /// What the stage was asked to do.
    pub fn spec(&self) -> &Spec {
        &self.started.spec
    }

    /// What the stage built on: its inputs, and then what it was allowed to find at its outputs.
    pub fn ingredients(&self) -> impl Iterator<Item = &Artifact> {
        let kept = self.started.started_from.iter().filter(|kept| kept.reason.counts_as_input());
        self.started.inputs.iter().chain(kept.map(|kept| &kept.artifact))
    }

    /// The bodies of the events of one kind that it emitted.
    pub fn reported<T: DeserializeOwned>(&self, kind: &str) -> impl DoubleEndedIterator<Item = T> {
        let reports = self.reports.iter().filter(move |report| report.kind == kind);
        reports.filter_map(|report| T::deserialize(&report.body).ok())
    }

    /// Returns the image that the stage resolved or built, for later stages to run in.
    pub fn image(&self) -> Option<ImageResolved> {
        if let Some(ImageBuilt { tag, id, config_digest, .. }) = self.reported(ImageBuilt::KIND).next_back() {
            return Some(
                ImageResolved::builder().reference(tag).id(id).maybe_config_digest(config_digest).build(),
            );
        }
        self.reported(ImageResolved::KIND).next_back()
    }
}

/// An event that a stage emitted while it ran, such as `split.computed`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// The event's kind.
    pub kind: String,
    /// Its body.
    pub body: serde_json::Value,
}

/// A run of a stage that has started, and has neither finished nor failed.
#[derive(Serialize, Deserialize)]
struct Pending {
    started: StageStarted,
    reports: Vec<Report>,
}

/// Each pending run, by its run's id and its stage's name.
const PENDING: Table<Pending> = Table::new(Space::Pending);
/// Each stage, by its name.
const STAGES: Table<Stage> = Table::new(Space::Stages);
/// The latest declaration of each pipeline file with the index of its event, by the file's path.
const PIPELINES: Table<(u64, PipelineDeclared)> = Table::new(Space::Pipelines);

fn pending_key<'a>(event: &'a Event, name: &'a StageName) -> [&'a [u8]; 2] {
    [event.run.as_bytes(), name.as_str().as_bytes()]
}

/// Folds the next event into every projection. The event must have passed the rules.
pub fn fold(store: &mut impl Store, logged: &Logged) -> Result<(), StoreError> {
    crate::models::fold(store, logged)?;
    crate::benchmarks::fold(store, logged);

    let Some(body) = logged.witnessed() else { return Ok(()) };
    if let Body::PipelineDeclared(pipeline) = body {
        return declare(store, logged.index(), pipeline);
    }
    match &logged.event().stage {
        Some(name) => fold_stage_event(store, logged, name, body),
        None => Ok(()),
    }
}

fn fold_stage_event(
    store: &mut impl Store,
    logged: &Logged,
    name: &StageName,
    body: &Body,
) -> Result<(), StoreError> {
    let event = logged.event();
    let key = pending_key(event, name);
    // Only a start or a report leaves the run pending. Those two put it back.
    let pending = PENDING.take(store, &key)?;
    let attempt = |state| Attempt { run: event.run, index: logged.index(), state };
    let mut stage = match stage(store, name)? {
        Some(stage) => stage,
        None => Stage::new(name, attempt(State::Started)),
    };

    match body {
        Body::StageStarted(started) => {
            PENDING.put(store, &key, &Pending { started: (**started).clone(), reports: Vec::new() });
            stage.attempt = attempt(State::Started);
            stage.pipeline = started.pipeline.clone();
            stage.retired = false;
        }
        Body::StageFinished(finished) => {
            let Some(Pending { started, reports }) = pending else { return Ok(()) };
            stage.attempt = attempt(State::Finished);
            contracts::keep_strictest(&mut stage.strictest, &started.spec.outputs);
            stage.spot_checks = SpotChecks::default();
            stage.success = Some(Success {
                name: name.clone(),
                run: event.run,
                signer: event.keyid,
                index: logged.index(),
                started,
                reports,
                finished: (**finished).clone(),
            });
        }
        Body::StageFailed(failed) => {
            stage.attempt = attempt(State::Failed(failed.cause, failed.message.clone()))
        }
        Body::StageRetired(_) => stage.retired = true,
        Body::StageReplayed(replayed) if pending.is_none() => {
            let (Some(run), Some(checked)) = (&stage.success, &replayed.steps) else { return Ok(()) };
            if replayed.of.ledger != event.ledger || replayed.of.index != run.index {
                return Ok(());
            }
            stage.spot_checks.add(run, event.keyid, checked);
        }
        // This event comes before a start, and is no report of the stage's work.
        Body::ContractLoosened(_) => return Ok(()),
        // Any other event of a running stage is one of its reports.
        _ => {
            if let Some(mut pending) = pending {
                let body = serde_json::from_str(logged.body_json()).map_err(StoreError::new)?;
                pending.reports.push(Report { kind: event.kind.clone(), body });
                PENDING.put(store, &key, &pending);
            }
            return Ok(());
        }
    }
    STAGES.put(store, &[name.as_str().as_bytes()], &stage);
    Ok(())
}

/// Notes which stages a pipeline file has now. A stage that the file once had and no longer lists is retired.
fn declare(store: &mut impl Store, index: u64, pipeline: &PipelineDeclared) -> Result<(), StoreError> {
    PIPELINES.put(store, &[pipeline.path.as_str().as_bytes()], &(index, pipeline.clone()));
    for mut stage in STAGES.all(store)? {
        let is_listed = pipeline.stages.contains(&stage.name);
        let was_listed = stage.pipeline.as_ref() == Some(&pipeline.path);
        if is_listed || was_listed {
            stage.pipeline = Some(pipeline.path.clone());
            stage.retired = !is_listed;
            STAGES.put(store, &[stage.name.as_str().as_bytes()], &stage);
        }
    }
    Ok(())
}

/// Returns the image of the running stage that an event is about.
pub(crate) fn image_in_use(store: &impl Store, event: &Event) -> Result<Option<ImageResolved>, StoreError> {
    let Some(name) = &event.stage else { return Ok(None) };
    let pending = PENDING.get(store, &pending_key(event, name))?;
    Ok(pending.and_then(|pending| pending.started.image))
}

/// Returns the stage with this name, if any event has been about it.
pub fn stage(store: &impl Store, name: &StageName) -> Result<Option<Stage>, StoreError> {
    STAGES.get(store, &[name.as_str().as_bytes()])
}

/// Every stage, retired or not, in the order in which they last ran.
pub fn stages(store: &impl Store) -> Result<Vec<Stage>, StoreError> {
    let mut stages = STAGES.all(store)?;
    stages.sort_by_key(|stage| stage.attempt.index);
    Ok(stages)
}

/// Every pipeline file that was run, as it was last declared. The latest comes first.
pub fn pipelines(store: &impl Store) -> Result<Vec<PipelineDeclared>, StoreError> {
    let mut pipelines = PIPELINES.all(store)?;
    pipelines.sort_by_key(|(index, _)| std::cmp::Reverse(*index));
    Ok(pipelines.into_iter().map(|(_, pipeline)| pipeline).collect())
}

#[cfg(test)]
mod tests {
    use ledger_schema::{Digest, Draft, body::StageFailed};

    use super::*;
    use crate::testing::{Log, finished, started};

    fn declared(stages: &[&str]) -> Draft {
        let stages = stages.iter().map(|name| name.parse().unwrap()).collect();
        Draft::witnessed(
            &PipelineDeclared::builder().path("p.toml".parse().unwrap()).stages(stages).build().into(),
        )
    }

    #[test]
    fn a_failure_leaves_the_last_success_standing() {
        let mut log = Log::new();
        log.succeed("a", &[], &[("out", "1")]).new_chain().witness("a", started(&[], &["out"]));
        assert_eq!(log.stages()[0].attempt.state, State::Started);

        log.witness("a", StageFailed::builder().cause(Cause::Failed).message("no").build());
        let stage = log.stages().remove(0);
        assert_eq!(stage.attempt.state, State::Failed(Cause::Failed, "no".into()));
        assert_eq!(stage.success.unwrap().finished.outputs[0].digest, Digest::of("1"));
    }

    #[test]
    fn an_assertion_changes_no_stage() {
        let mut log = Log::new();
        let before = log.succeed("a", &[], &[("out", "1")]).stages();
        for body in [Body::from(started(&[], &["out"])), finished(&[("out", "2")]).into()] {
            let draft = Draft::asserted(body.kind(), &serde_json::to_string(&body).unwrap()).unwrap();
            log.push(draft.about("a".parse().unwrap()));
        }
        assert_eq!(log.stages(), before);
    }

    #[test]
    fn a_stage_that_its_pipeline_drops_is_retired_until_it_returns() {
        let names = |log: &Log| {
            log.stages()
                .iter()
                .filter(|stage| !stage.retired)
                .map(|stage| stage.name.to_string())
                .collect::<Vec<_>>()
        };
        let mut log = Log::new();
        log.succeed("a", &[], &[]).succeed("by hand", &[], &[]).push(declared(&["a"]));
        assert_eq!(names(log.push(declared(&[]))), ["by hand"]);
        assert_eq!(names(log.push(declared(&["a"]))), ["a", "by hand"]);
    }
}

//! The projection that all others start from: what became of each stage.

use std::collections::BTreeSet;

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
    running::{PendingRun, RunningStage},
    steps::SpotChecks,
    store::{Space, Table},
};

/// The version of the state that the folds keep. Raise it whenever a fold changes what it keeps, so that a store
/// which an older build filled is rebuilt.
pub const STATE_VERSION: u32 = 11;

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

/// A stage without its latest success, which may be long, and which most events need neither read nor write.
#[derive(Serialize, Deserialize)]
struct StageHead {
    stage: Stage,
    /// The paths of that success's outputs.
    outputs: BTreeSet<StagePath>,
}

/// Each stage, by its name.
const STAGES: Table<StageHead> = Table::new(Space::Stages);
/// The latest success of each stage, by its name.
const SUCCESSES: Table<Success> = Table::new(Space::Successes);
/// The latest declaration of each pipeline file with the index of its event, by the file's path.
const PIPELINES: Table<(u64, PipelineDeclared)> = Table::new(Space::Pipelines);
/// The name of each stage that belongs to a pipeline file, by that file's path and then the name.
const BY_PIPELINE: Table<StageName> = Table::new(Space::StagesByPipeline);
/// The name of each stage, by the path of each output of its latest success and then the name.
const BY_OUTPUT: Table<StageName> = Table::new(Space::StagesByOutput);

/// No path has a NUL, so one ends the path in these keys.
fn path_key<'a>(path: &'a StagePath, name: &'a StageName) -> [&'a [u8]; 3] {
    [path.as_str().as_bytes(), b"\0", name.as_str().as_bytes()]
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
    let running = RunningStage { run: event.run, name };
    let is_report = match body {
        Body::StageStarted(_)
        | Body::StageFinished(_)
        | Body::StageFailed(_)
        | Body::StageRetired(_)
        | Body::ContractLoosened(_) => false,
        Body::StageReplayed(_) => running.has_started(store)?,
        _ => true,
    };
    if is_report {
        return running.add_report(store, logged);
    }

    // Only a start or a report leaves the run pending.
    let pending = running.take(store)?;
    let attempt = |state| Attempt { run: event.run, index: logged.index(), state };
    let key = [name.as_str().as_bytes()];
    let StageHead { mut stage, mut outputs } = match STAGES.get(store, &key)? {
        Some(head) => head,
        None => StageHead { stage: Stage::new(name, attempt(State::Started)), outputs: BTreeSet::new() },
    };
    match body {
        Body::StageStarted(started) => {
            running.start(store, started);
            stage.attempt = attempt(State::Started);
            stage.retired = false;
            move_to_pipeline(store, &mut stage, started.pipeline.as_ref());
        }
        Body::StageFinished(finished) => {
            let Some(PendingRun { started, reports }) = pending else { return Ok(()) };
            stage.attempt = attempt(State::Finished);
            contracts::keep_strictest(&mut stage.strictest, &started.spec.outputs);
            stage.spot_checks = SpotChecks::default();
            let new_outputs = finished.outputs.iter().map(|output| output.path.clone()).collect();
            refile_by_output(store, name, &outputs, &new_outputs);
            outputs = new_outputs;
            let success = Success {
                name: name.clone(),
                run: event.run,
                signer: event.keyid,
                index: logged.index(),
                started,
                reports,
                finished: (**finished).clone(),
            };
            SUCCESSES.put(store, &key, &success);
        }
        Body::StageFailed(failed) => {
            stage.attempt = attempt(State::Failed(failed.cause, failed.message.clone()))
        }
        // The inventory of objects folds only the sorts of event that change this. A new sort must be named there too.
        Body::StageRetired(_) => stage.retired = true,
        Body::StageReplayed(replayed) => {
            let Some(checked) = &replayed.steps else { return Ok(()) };
            let Some(run) = SUCCESSES.get(store, &key)? else { return Ok(()) };
            if replayed.of.ledger != event.ledger || replayed.of.index != run.index {
                return Ok(());
            }
            stage.spot_checks.add(&run, event.keyid, checked);
        }
        // A loosened contract is signed before a start, and changes nothing by itself.
        _ => return Ok(()),
    }
    STAGES.put(store, &key, &StageHead { stage, outputs });
    Ok(())
}

fn move_to_pipeline(store: &mut impl Store, stage: &mut Stage, pipeline: Option<&StagePath>) {
    if stage.pipeline.as_ref() == pipeline {
        return;
    }
    if let Some(old) = &stage.pipeline {
        BY_PIPELINE.remove(store, &path_key(old, &stage.name));
    }
    if let Some(new) = pipeline {
        BY_PIPELINE.put(store, &path_key(new, &stage.name), &stage.name);
    }
    stage.pipeline = pipeline.cloned();
}

/// Files a stage under the `new` paths of its outputs, in place of the `old` ones.
fn refile_by_output(
    store: &mut impl Store,
    name: &StageName,
    old: &BTreeSet<StagePath>,
    new: &BTreeSet<StagePath>,
) {
    for path in old.difference(new) {
        BY_OUTPUT.remove(store, &path_key(path, name));
    }
    for path in new.difference(old) {
        BY_OUTPUT.put(store, &path_key(path, name), name);
    }
}

/// Notes which stages a pipeline file has now. A stage that the file once had and no longer lists is retired.
fn declare(store: &mut impl Store, index: u64, pipeline: &PipelineDeclared) -> Result<(), StoreError> {
    let path = &pipeline.path;
    PIPELINES.put(store, &[path.as_str().as_bytes()], &(index, pipeline.clone()));
    let listed: BTreeSet<_> = pipeline.stages.iter().cloned().collect();
    let earlier = BTreeSet::from_iter(BY_PIPELINE.starting(store, &[path.as_str().as_bytes(), b"\0"])?);
    for name in listed.union(&earlier) {
        let key = [name.as_str().as_bytes()];
        let Some(mut head) = STAGES.get(store, &key)? else { continue };
        let is_retired = !listed.contains(name);
        if head.stage.retired != is_retired || !earlier.contains(name) {
            head.stage.retired = is_retired;
            move_to_pipeline(store, &mut head.stage, Some(path));
            STAGES.put(store, &key, &head);
        }
    }
    Ok(())
}

/// Returns the image of the running stage that an event is about.
pub(crate) fn image_in_use(store: &impl Store, event: &Event) -> Result<Option<ImageResolved>, StoreError> {
    let Some(name) = &event.stage else { return Ok(None) };
    let started = RunningStage { run: event.run, name }.started(store)?;
    Ok(started.and_then(|started| started.image))
}

/// Returns the names of the stages whose latest success has an output at, inside or around `path`. That must lie
/// in the project.
pub fn writers_around(store: &impl Store, path: &StagePath) -> Result<BTreeSet<StageName>, StoreError> {
    if *path == StagePath::project() {
        return Ok(BTreeSet::from_iter(BY_OUTPUT.all(store)?));
    }
    let text = path.as_str();
    let mut names = BTreeSet::from_iter(BY_OUTPUT.starting(store, &[text.as_bytes(), b"/"])?);
    let project = StagePath::project();
    let folders_above = text.match_indices('/').map(|(slash, _)| &text[..slash]);
    for place in folders_above.chain([text, project.as_str()]) {
        names.extend(BY_OUTPUT.starting(store, &[place.as_bytes(), b"\0"])?);
    }
    Ok(names)
}

/// Returns the stages whose names begin with `start`, in the order of their names.
pub fn stages_starting(store: &impl Store, start: &str) -> Result<Vec<Stage>, StoreError> {
    let heads = STAGES.starting(store, &[start.as_bytes()])?;
    heads.into_iter().map(|head| with_success(store, head)).collect()
}

fn with_success(store: &impl Store, head: StageHead) -> Result<Stage, StoreError> {
    let success = SUCCESSES.get(store, &[head.stage.name.as_str().as_bytes()])?;
    Ok(Stage { success, ..head.stage })
}

/// Returns the stage with this name, if any event has been about it.
pub fn stage(store: &impl Store, name: &StageName) -> Result<Option<Stage>, StoreError> {
    let head = STAGES.get(store, &[name.as_str().as_bytes()])?;
    head.map(|head| with_success(store, head)).transpose()
}

/// Every stage, retired or not, in the order in which they last ran.
pub fn stages(store: &impl Store) -> Result<Vec<Stage>, StoreError> {
    let mut stages = stages_starting(store, "")?;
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

    #[test]
    fn a_stage_is_found_by_the_outputs_of_its_latest_success_alone() {
        let mut log = Log::new();
        log.succeed("folder", &[], &[("d", "1")]).succeed("file", &[], &[("d/e/f", "1")]);
        log.succeed("neighbour", &[], &[("d2", "1")]).succeed("moved", &[], &[("d/old", "1")]);
        log.succeed("moved", &[], &[("elsewhere", "1")]);
        let store = log.check().unwrap();
        let around = |path: &str| {
            let names = writers_around(&store, &path.parse().unwrap()).unwrap();
            names.iter().map(ToString::to_string).collect::<Vec<_>>()
        };
        assert_eq!(around("d"), ["file", "folder"]);
        assert_eq!(around("d/e"), ["file", "folder"]);
        assert_eq!(around("d/old"), ["folder"]);
        assert_eq!(around("elsewhere/inside"), ["moved"]);
        assert_eq!(around(".").len(), 4);
        assert!(around("e").is_empty());
    }
}

//! Which objects the events refer to, and which of those a retention rule keeps.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use ledger_schema::{
    Artifact, Body, Digest, ObjectRef, ObjectType, RunId, StageName, StagePath, Time, body::StageStarted,
};
use serde::{Deserialize, Serialize};
use stagelog_replay::{Logged, MemoryStore, history};

use crate::{
    base::error::Result,
    store::{temporary_list::TemporaryList, temporary_map::TemporaryMap},
};

/// An event's reference to an object.
#[derive(Serialize, Deserialize)]
pub struct Mention {
    pub object: ObjectRef,
    /// Whether all of the object was stored. This is false for a folder of which only the manifest was.
    pub whole: bool,
    /// The index of the event.
    pub index: u64,
    pub stage: Option<StageName>,
    /// Where the project had the object, if it is an input or an output.
    pub path: Option<StagePath>,
    /// Whether the object is the event's own body.
    pub is_body: bool,
    pub run: RunId,
    time: Time,
    /// Whether no rule drops the object, because it belongs to the log or later runs are held against it.
    is_lasting: bool,
}

impl Mention {
    fn new(logged: &Logged, object: ObjectRef) -> Self {
        let event = logged.event();
        Self {
            object,
            whole: true,
            index: logged.index(),
            stage: event.stage.clone(),
            path: None,
            is_body: false,
            run: event.run,
            time: event.time,
            is_lasting: false,
        }
    }

    /// Says whether the object is a folder that was stored with its files.
    pub fn is_of_whole_folder(&self) -> bool {
        self.whole && self.object.r#type == ObjectType::Tree
    }

    /// Names what needs the object: its stage, or failing that, its event.
    pub fn user(&self) -> String {
        match &self.stage {
            Some(stage) => stage.to_string(),
            None => format!("event {}", self.index),
        }
    }
}

/// What `gc` keeps.
#[derive(Clone, Copy)]
pub struct Retention {
    /// It keeps the objects of this many of the latest successes of each stage that is not retired.
    pub runs: u32,
    /// It keeps all that events this recent refer to.
    pub within: Duration,
}

/// A retention rule, as it applies to one log.
pub struct KeptMentions {
    /// The runs whose objects are kept, by their stage.
    latest_successes: BTreeMap<StageName, BTreeSet<RunId>>,
    since: Option<Time>,
}

impl KeptMentions {
    /// Says whether a mention keeps its object.
    pub fn contains(&self, mention: &Mention) -> bool {
        if mention.is_lasting || self.since.is_some_and(|since| mention.time >= since) {
            return true;
        }
        let kept_runs = mention.stage.as_ref().and_then(|stage| self.latest_successes.get(stage));
        kept_runs.is_some_and(|runs| runs.contains(&mention.run))
    }
}

/// A fold over the events that gathers their references to objects. What grows with the log is kept in `TMPDIR`.
#[derive(Default)]
pub struct Inventory {
    mentions: TemporaryList<Mention>,
    /// The runs that are pinned against `gc`.
    pub pinned: BTreeSet<RunId>,
    /// This tells which stages are retired. It has none of their reports.
    history: MemoryStore,
    /// The running stages that keep no copies of their files, each with its run.
    unstored: BTreeSet<(RunId, Option<StageName>)>,
    /// The stage and the run of each success, the oldest first.
    successes: TemporaryList<(StageName, RunId)>,
    /// The last event that dropped each object.
    dropped: TemporaryMap<Digest, u64>,
}

impl Inventory {
    /// Takes the next event.
    pub fn note(&mut self, logged: &Logged) -> Result<()> {
        let event = logged.event();
        if let Some(Ok(body)) = event.detached_body() {
            self.mentions.push(&Mention { is_lasting: true, is_body: true, ..Mention::new(logged, body) })?;
        }

        // What a user merely asserts keeps no objects, and drops none.
        let Some(body) = logged.witnessed() else { return Ok(()) };
        if bears_on_retirement(body) {
            history::fold(&mut self.history, logged)?;
        }
        match (body, &event.stage) {
            (Body::StageStarted(started), _) => self.note_start(logged, started)?,
            (Body::StageFinished(finished), Some(stage)) => {
                self.successes.push(&(stage.clone(), event.run))?;
                let was_unstored = self.unstored.remove(&(event.run, Some(stage.clone())));
                for output in &finished.outputs {
                    self.note_artifact(logged, output, !was_unstored)?;
                }
            }
            (Body::ObjectsCollected(collected), _) => {
                for digest in &collected.objects {
                    self.dropped.insert(digest, &logged.index())?;
                }
            }
            (Body::RunPinned(pinned), _) => {
                self.pinned.insert(pinned.run);
            }
            (Body::RunUnpinned(unpinned), _) => {
                self.pinned.remove(&unpinned.run);
            }
            _ => {}
        }
        let is_lasting = matches!(body, Body::BenchmarkCompared(_) | Body::SpoolAdopted(_));
        for object in body.attachments() {
            self.mentions.push(&Mention { is_lasting, ..Mention::new(logged, object) })?;
        }
        Ok(())
    }

    fn note_start(&mut self, logged: &Logged, started: &StageStarted) -> Result<()> {
        let stores_files = !started.spec.no_store;
        for input in &started.inputs {
            self.note_artifact(logged, input, stores_files)?;
        }
        if !stores_files {
            self.unstored.insert((logged.event().run, logged.event().stage.clone()));
            // A replay needs a parameter file as the run saw it, so even such a stage stores that.
            let parameter_files = started.spec.parameter_files();
            for input in started.inputs.iter().filter(|input| parameter_files.contains(&input.path)) {
                self.note_artifact(logged, input, true)?;
            }
        }
        for kept in &started.started_from {
            self.note_artifact(logged, &kept.artifact, stores_files && kept.reason.counts_as_input())?;
        }
        Ok(())
    }

    fn note_artifact(&mut self, logged: &Logged, artifact: &Artifact, is_stored: bool) -> Result<()> {
        // Even a stage that keeps no copies stores the manifests of its folders.
        if is_stored || artifact.r#type == ObjectType::Tree {
            let path = Some(artifact.path.clone());
            self.mentions.push(&Mention {
                whole: is_stored,
                path,
                ..Mention::new(logged, artifact.object())
            })?;
        }
        Ok(())
    }

    /// Reads all mentions, the oldest first.
    pub fn mentions(&self) -> impl Iterator<Item = Result<Mention>> {
        self.mentions.iter()
    }

    /// Returns whether `gc` dropped an object after the event `index`.
    pub fn was_dropped_since(&self, digest: &Digest, index: u64) -> Result<bool> {
        Ok(self.dropped.get(digest)?.is_some_and(|dropped| dropped > index))
    }

    /// Returns the mentions that a replay of each stage's latest success needs.
    pub fn needed_for_replay(&self) -> Result<KeptMentions> {
        self.kept(1, None)
    }

    /// Returns the mentions that keep their objects: the lasting ones, those of the last `runs` successes of each
    /// stage that is not retired, and all from the time `since` on.
    pub fn kept(&self, runs: u32, since: Option<Time>) -> Result<KeptMentions> {
        let mut successes_left = BTreeMap::new();
        for stage in history::stages(&self.history)? {
            if !stage.retired {
                successes_left.insert(stage.name, runs);
            }
        }
        let mut latest_successes = BTreeMap::<_, BTreeSet<_>>::new();
        for success in self.successes.iter().rev() {
            let (stage, run) = success?;
            if let Some(left) = successes_left.get_mut(&stage)
                && *left > 0
            {
                *left -= 1;
                latest_successes.entry(stage).or_default().insert(run);
            }
        }
        Ok(KeptMentions { latest_successes, since })
    }
}

/// Says whether an event starts, ends or retires a stage. A run's reports may be very many, and do none of that.
///
/// These are the events at which [`history::fold`] changes whether a stage is retired, or lets go of a run.
fn bears_on_retirement(body: &Body) -> bool {
    matches!(
        body,
        Body::StageStarted(_)
            | Body::StageFinished(_)
            | Body::StageFailed(_)
            | Body::StageRetired(_)
            | Body::PipelineDeclared(_)
    )
}

//! Which objects the events refer to, and which of those a retention rule keeps.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Duration,
};

use ledger_schema::{Artifact, Body, Digest, ObjectRef, ObjectType, RunId, StageName, StagePath, Time};
use stagelog_replay::{Logged, MemoryStore, history};

use crate::base::error::Result;

/// An event's reference to an object.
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

/// A fold over the events that gathers their references to objects.
#[derive(Default)]
pub struct Inventory {
    pub mentions: Vec<Mention>,
    /// The runs that are pinned against `gc`.
    pub pinned: BTreeSet<RunId>,
    history: MemoryStore,
    /// The running stages that keep no copies of their files, each with its run.
    unstored: BTreeSet<(RunId, Option<StageName>)>,
    /// The runs in which each stage succeeded, the oldest first.
    successes: BTreeMap<StageName, Vec<RunId>>,
    /// The last event that dropped each object.
    dropped: HashMap<Digest, u64>,
}

impl Inventory {
    /// Takes the next event.
    pub fn note(&mut self, logged: &Logged) {
        history::fold(&mut self.history, logged).expect("memory does not fail");
        let event = logged.event();
        if let Some(Ok(body)) = event.detached_body() {
            self.mentions.push(Mention { is_lasting: true, is_body: true, ..Mention::new(logged, body) });
        }

        // What a user merely asserts keeps no objects, and drops none.
        let Some(body) = logged.witnessed() else { return };
        match (body, &event.stage) {
            (Body::StageStarted(started), stage) => {
                if started.spec.no_store {
                    self.unstored.insert((event.run, stage.clone()));
                }
                self.note_artifacts(logged, &started.inputs, !started.spec.no_store);
                if started.spec.no_store {
                    // A replay needs a parameter file as the run saw it, so even such a stage stores that.
                    let parameter_files = started.spec.parameter_files();
                    for input in started.inputs.iter().filter(|input| parameter_files.contains(&input.path)) {
                        self.note_artifacts(logged, std::slice::from_ref(input), true);
                    }
                }
                for kept in &started.started_from {
                    let is_stored = kept.reason.counts_as_input() && !started.spec.no_store;
                    self.note_artifacts(logged, std::slice::from_ref(&kept.artifact), is_stored);
                }
            }
            (Body::StageFinished(finished), Some(stage)) => {
                self.successes.entry(stage.clone()).or_default().push(event.run);
                let was_unstored = self.unstored.remove(&(event.run, Some(stage.clone())));
                self.note_artifacts(logged, &finished.outputs, !was_unstored);
            }
            (Body::ObjectsCollected(collected), _) => {
                for &digest in &collected.objects {
                    self.dropped.insert(digest, logged.index());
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
            self.mentions.push(Mention { is_lasting, ..Mention::new(logged, object) });
        }
    }

    fn note_artifacts(&mut self, logged: &Logged, artifacts: &[Artifact], are_stored: bool) {
        for artifact in artifacts {
            // Even a stage that keeps no copies stores the manifests of its folders.
            if are_stored || artifact.r#type == ObjectType::Tree {
                let path = Some(artifact.path.clone());
                self.mentions.push(Mention {
                    whole: are_stored,
                    path,
                    ..Mention::new(logged, artifact.object())
                });
            }
        }
    }

    /// Returns whether `gc` dropped an object after the event `index`.
    pub fn was_dropped_since(&self, digest: &Digest, index: u64) -> bool {
        self.dropped.get(digest).is_some_and(|&dropped| dropped > index)
    }

    /// Returns the mentions of the runs that are pinned.
    pub fn pinned_mentions(&self) -> impl Iterator<Item = &Mention> {
        self.mentions.iter().filter(|mention| self.pinned.contains(&mention.run))
    }

    /// Returns the mentions that keep their objects: the lasting ones, those of the last `runs` successes of each
    /// stage that is not retired, and all from the time `since` on.
    pub fn kept(&self, runs: u32, since: Option<Time>) -> Result<impl Iterator<Item = &Mention>> {
        let mut latest_successes = BTreeSet::new();
        for stage in history::stages(&self.history)? {
            if !stage.retired
                && let Some((name, successes)) = self.successes.get_key_value(&stage.name)
            {
                for &run in successes.iter().rev().take(runs as usize) {
                    latest_successes.insert((Some(name), run));
                }
            }
        }
        Ok(self.mentions.iter().filter(move |mention| {
            mention.is_lasting
                || since.is_some_and(|since| mention.time >= since)
                || latest_successes.contains(&(mention.stage.as_ref(), mention.run))
        }))
    }
}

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
    /// False for a folder of which only the manifest is stored.
    pub whole: bool,
    pub index: u64,
    pub stage: Option<StageName>,
    /// Where the project had it, if it is an input or an output.
    pub path: Option<StagePath>,
    run: RunId,
    time: Time,
    /// It belongs to the log, or later runs are held against it.
    lasting: bool,
    /// It is the event's own body.
    pub is_body: bool,
}

impl Mention {
    /// Its stage, or failing that, its event.
    pub fn user(&self) -> String {
        self.stage.as_ref().map_or_else(|| format!("event {}", self.index), StageName::to_string)
    }
}

/// What `gc` keeps.
#[derive(Clone, Copy)]
pub struct Retention {
    /// The latest successes of each stage that is not retired.
    pub runs: u32,
    /// All that events this recent refer to.
    pub within: Duration,
}

#[derive(Default)]
pub struct Inventory {
    pub mentions: Vec<Mention>,
    history: MemoryStore,
    /// The running stages that keep no copies.
    unstored: BTreeSet<(RunId, Option<StageName>)>,
    successes: BTreeMap<StageName, Vec<RunId>>,
    /// The last event that dropped each object.
    dropped: HashMap<Digest, u64>,
}

impl Inventory {
    pub fn note(&mut self, logged: &Logged) {
        history::fold(&mut self.history, logged).expect("memory does not fail");
        let event = logged.event();
        let mention = |object| Mention {
            object,
            whole: true,
            index: logged.index(),
            stage: event.stage.clone(),
            path: None,
            run: event.run,
            time: event.time,
            lasting: false,
            is_body: false,
        };
        let detached = event.detached_body().and_then(Result::ok);
        self.mentions.extend(detached.map(|body| Mention { lasting: true, is_body: true, ..mention(body) }));
        let Some(body) = logged.witnessed() else { return };

        let key = (event.run, event.stage.clone());
        let (artifacts, whole): (&[Artifact], bool) = match (body, &event.stage) {
            (Body::StageStarted(started), _) => {
                self.unstored.extend(started.spec.no_store.then_some(key));
                (&started.inputs, !started.spec.no_store)
            }
            (Body::StageFinished(finished), Some(stage)) => {
                self.successes.entry(stage.clone()).or_default().push(event.run);
                (&finished.outputs, !self.unstored.remove(&key))
            }
            (Body::ObjectsCollected(collected), _) => {
                self.dropped.extend(collected.objects.iter().map(|&digest| (digest, logged.index())));
                (&[], true)
            }
            _ => (&[], true),
        };
        let stored = artifacts.iter().filter(|artifact| whole || artifact.r#type == ObjectType::Tree);
        self.mentions.extend(stored.map(|artifact| Mention {
            whole,
            path: Some(artifact.path.clone()),
            ..mention(artifact.object())
        }));
        let lasting = matches!(body, Body::BenchmarkCompared(_) | Body::SpoolAdopted(_));
        self.mentions
            .extend(body.attachments().into_iter().map(|object| Mention { lasting, ..mention(object) }));
    }

    /// Whether `gc` dropped an object after the event `index`.
    pub fn was_dropped_since(&self, digest: &Digest, index: u64) -> bool {
        self.dropped.get(digest).is_some_and(|&dropped| dropped > index)
    }

    /// The mentions that keep their objects: those of the last `runs` successes of each stage that is not
    /// retired, and all from `since` on.
    pub fn kept(&self, runs: u32, since: Option<Time>) -> Result<impl Iterator<Item = &Mention>> {
        let current = history::stages(&self.history)?.into_iter().filter(|stage| !stage.retired);
        let stages = current.filter_map(|stage| self.successes.get_key_value(&stage.name));
        let latest: BTreeSet<_> = stages
            .flat_map(|(stage, all)| all.iter().rev().take(runs as usize).map(move |&run| (Some(stage), run)))
            .collect();
        Ok(self.mentions.iter().filter(move |mention| {
            mention.lasting
                || since.is_some_and(|since| mention.time >= since)
                || latest.contains(&(mention.stage.as_ref(), mention.run))
        }))
    }
}

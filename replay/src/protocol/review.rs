//! What an auditor should know of a valid ledger's locks and sources.
//!
//! To change a protocol breaks no rule: studies are amended, and the log must be able to say so.

use std::collections::{BTreeMap, BTreeSet};

use ledger_schema::{
    Artifact, Body, Digest, StageName,
    body::{Phase, ProtocolLocked},
};
use serde::Serialize;

use super::Lock;
use crate::Logged;

/// A fold over the events of a ledger that passes the rules.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Review {
    /// Each source, as it was first acquired at its path.
    pub sources: Vec<Source>,
    /// Each change to a locked protocol, where the log first shows it.
    pub flags: Vec<Flag>,
    locks: BTreeMap<StageName, Lock>,
    /// The stage of each event that locked something.
    lockers: BTreeMap<u64, StageName>,
    acquired: BTreeSet<(String, Digest)>,
    flagged: BTreeSet<(u64, String)>,
}

/// A data set, and its phase.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Source {
    /// Its `source.acquired` event.
    pub index: u64,
    /// Where it went.
    pub path: String,
    /// Its digest.
    pub sha256: Digest,
    /// Whether it could have shaped the protocol.
    pub phase: Phase,
    /// The event that locked the protocol which it confirms.
    pub lock: Option<u64>,
}

/// A protocol that changed after its lock.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Flag {
    /// The event that shows the change.
    pub index: u64,
    /// The event that locked the protocol.
    pub lock: u64,
    /// For people.
    pub message: String,
}

impl Review {
    /// Takes the next event.
    pub fn note(&mut self, logged: &Logged) {
        let (index, Some(stage)) = (logged.index(), &logged.event().stage) else { return };
        match logged.witnessed() {
            Some(Body::ProtocolLocked(locked)) => self.lock(index, stage, locked),
            Some(Body::ProtocolChanged(changed)) => self.find(index, stage, changed.lock, &changed.changes),
            Some(Body::StageStarted(started)) => self.meet(index, stage, &started.inputs),
            Some(Body::StageFinished(finished)) => self.meet(index, stage, &finished.outputs),
            Some(Body::SourceAcquired(source))
                if self.acquired.insert((source.path.clone(), source.sha256)) =>
            {
                let (path, phase) = (source.path.clone(), source.phase.unwrap_or(Phase::OpenedDevelopment));
                self.sources.push(Source { index, path, sha256: source.sha256, phase, lock: source.lock });
            }
            _ => {}
        }
    }

    fn lock(&mut self, index: u64, name: &StageName, locked: &ProtocolLocked) {
        if let Some(old) = self.locks.get(name) {
            let changes = old.changes(&locked.files);
            if changes.is_empty() {
                return;
            }
            let what = format!("the stage {name} locked it anew: {}", changes.join(", "));
            self.flag(index, old.index, &what);
        }
        self.lockers.insert(index, name.clone());
        self.locks.insert(name.clone(), Lock { name: name.clone(), index, files: locked.files.clone() });
    }

    fn meet(&mut self, index: u64, stage: &StageName, files: &[Artifact]) {
        let changes = |lock: &Lock| {
            let differs =
                |file: &&Artifact| lock.files.get(&file.path).is_some_and(|&locked| locked != file.digest);
            (lock.index, files.iter().filter(differs).map(|file| format!("{} changed", file.path)).collect())
        };
        // What a lock's own stage reads, it goes on to lock.
        let found: Vec<(_, Vec<_>)> =
            self.locks.values().filter(|lock| lock.name != *stage).map(changes).collect();
        found.iter().for_each(|(lock, changes)| self.find(index, stage, *lock, changes));
    }

    fn find(&mut self, index: u64, stage: &StageName, lock: u64, changes: &[String]) {
        let news: Vec<_> =
            changes.iter().filter(|&change| self.flagged.insert((lock, change.clone()))).cloned().collect();
        if !news.is_empty() {
            self.flag(index, lock, &format!("the stage {stage} showed that {}", news.join(", ")));
        }
    }

    fn flag(&mut self, index: u64, lock: u64, what: &str) {
        let mut message = format!("the protocol that event {lock} locked changed: in event {index}, {what}");
        let confirms = |source: &&Source| {
            source.lock.is_some_and(|own| self.lockers.get(&own) == self.lockers.get(&lock))
        };
        if let Some(source) = self.sources.iter().find(confirms) {
            message += &format!("; {} had been downloaded by then", source.path);
        }
        self.flags.push(Flag { index, lock, message });
    }
}

//! What an auditor should know of a valid ledger's locks and sources.
//!
//! To change a protocol breaks no rule: studies are amended, and the log must be able to say so.

use std::collections::{BTreeMap, BTreeSet};

use ledger_schema::{
    Artifact, Body, Digest, StageName,
    body::{Phase, ProtocolLocked, SourceAcquired},
};
use serde::{Deserialize, Serialize};

use super::Lock;
use crate::Logged;

/// A fold over the events of a ledger that passes the rules.
#[derive(Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Review {
    /// Each source, as it was first acquired at its path.
    pub sources: Vec<Source>,
    /// Each change to a locked protocol, where the log first shows it.
    pub flags: Vec<Flag>,
    /// Each lock as it stands, by its name.
    locks: BTreeMap<StageName, Lock>,
    /// The name of every lock that there has been, by the index of the event that locked it.
    lock_names: BTreeMap<u64, StageName>,
    /// The path and digest of each source in `sources`.
    acquired: BTreeSet<(String, Digest)>,
    /// Each change that has been flagged, with the index of its lock, so that none is flagged twice.
    flagged: BTreeSet<(u64, String)>,
}

/// A data set, and its phase.
#[derive(Clone, Debug, Serialize, Deserialize)]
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
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Flag {
    /// The event that shows the change.
    pub index: u64,
    /// The event that locked the protocol.
    pub lock: u64,
    /// What changed, in words for people.
    pub message: String,
}

impl Review {
    /// Takes the next event.
    pub fn note(&mut self, logged: &Logged) {
        let Some(stage) = &logged.event().stage else { return };
        let index = logged.index();
        match logged.witnessed() {
            Some(Body::ProtocolLocked(locked)) => self.note_lock(index, stage, locked),
            Some(Body::ProtocolChanged(changed)) => {
                self.flag_new_changes(index, stage, changed.lock, &changed.changes)
            }
            Some(Body::StageStarted(started)) => self.compare_with_locks(index, stage, &started.inputs),
            Some(Body::StageFinished(finished)) => self.compare_with_locks(index, stage, &finished.outputs),
            Some(Body::SourceAcquired(source)) => self.note_source(index, source),
            _ => {}
        }
    }

    fn note_source(&mut self, index: u64, source: &SourceAcquired) {
        let is_new = self.acquired.insert((source.path.clone(), source.sha256));
        if is_new {
            self.sources.push(Source {
                index,
                path: source.path.clone(),
                sha256: source.sha256,
                phase: source.phase.unwrap_or(Phase::OpenedDevelopment),
                lock: source.lock,
            });
        }
    }

    fn note_lock(&mut self, index: u64, name: &StageName, locked: &ProtocolLocked) {
        if let Some(old) = self.locks.get(name) {
            let changes = old.changes(&locked.files);
            if changes.is_empty() {
                return;
            }
            let what = format!("the stage {name} locked it anew: {}", changes.join(", "));
            self.flag(index, old.index, &what);
        }
        self.lock_names.insert(index, name.clone());
        self.locks.insert(name.clone(), Lock { name: name.clone(), index, files: locked.files.clone() });
    }

    /// Flags each locked file that a stage read or wrote with other bytes than the locked ones.
    fn compare_with_locks(&mut self, index: u64, stage: &StageName, files: &[Artifact]) {
        let mut changes_by_lock = Vec::new();
        for lock in self.locks.values() {
            // What a lock's own stage reads, it goes on to lock. That event is flagged instead.
            if lock.name == *stage {
                continue;
            }
            let mut changes = Vec::new();
            for file in files {
                if lock.files.get(&file.path).is_some_and(|&locked| locked != file.digest) {
                    changes.push(format!("{} changed", file.path));
                }
            }
            changes_by_lock.push((lock.index, changes));
        }
        for (lock, changes) in changes_by_lock {
            self.flag_new_changes(index, stage, lock, &changes);
        }
    }

    fn flag_new_changes(&mut self, index: u64, stage: &StageName, lock: u64, changes: &[String]) {
        let mut new_changes = Vec::new();
        for change in changes {
            if self.flagged.insert((lock, change.clone())) {
                new_changes.push(change.as_str());
            }
        }
        if !new_changes.is_empty() {
            self.flag(index, lock, &format!("the stage {stage} showed that {}", new_changes.join(", ")));
        }
    }

    fn flag(&mut self, index: u64, lock: u64, what: &str) {
        let mut message = format!("the protocol that event {lock} locked changed: in event {index}, {what}");

        // A change matters most if it came after the data. Data under any earlier version of this lock counts too.
        let name = self.lock_names.get(&lock);
        let is_under_this_lock =
            |source: &&Source| source.lock.is_some_and(|own| self.lock_names.get(&own) == name);
        if let Some(source) = self.sources.iter().find(is_under_this_lock) {
            message += &format!("; {} had been downloaded by then", source.path);
        }
        self.flags.push(Flag { index, lock, message });
    }
}

#[cfg(test)]
mod tests {
    use ledger_schema::body::ProtocolChanged;

    use super::*;
    use crate::testing::{Log, confirming, finished, lock, started};

    fn review(log: &Log) -> Review {
        let mut review = Review::default();
        for index in 0..log.entries.len() {
            review.note(&log.logged(index));
        }
        review
    }

    fn flags(log: &Log) -> Vec<String> {
        review(log).flags.into_iter().map(|flag| flag.message).collect()
    }

    #[test]
    fn a_protocol_that_stands_still_is_not_flagged() {
        // The content of an input is its path, so this is the locked file.
        let mut log = Log::new();
        log.witness("p", lock("plan")).succeed("a", &["plan"], &[("out", "1")]).witness("p", lock("plan"));
        assert_eq!(flags(&log), [""; 0]);
    }

    #[test]
    fn a_locked_file_that_a_stage_reads_writes_or_reports_as_changed_is_flagged_once() {
        let reported = ProtocolChanged::builder().lock(1).changes(vec!["plan changed".to_owned()]).build();
        let read: Body = started(&["plan"], &[]).into();
        for sign in [read, finished(&[("plan", "2")]).into(), reported.into()] {
            let mut log = Log::new();
            log.witness("p", lock("1")).witness("a", sign.clone()).witness("b", sign);
            assert_eq!(
                flags(&log),
                [
                    "the protocol that event 1 locked changed: in event 2, the stage a showed that plan changed"
                ]
            );
        }
    }

    #[test]
    fn an_amendment_says_whether_the_data_of_that_lock_was_there() {
        let mut log = Log::new();
        log.witness("p", lock("1")).witness("a", confirming(1)).witness("a", confirming(1));
        log.witness("p", started(&["plan"], &[])).witness("p", lock("2"));
        log.witness("other", lock("2")).witness("other", lock("3"));
        assert_eq!(
            flags(&log),
            [
                "the protocol that event 1 locked changed: in event 5, the stage p locked it anew: plan changed; \
 data had been downloaded by then",
                "the protocol that event 6 locked changed: in event 7, the stage other locked it anew: plan changed",
            ]
        );
        let sources: Vec<u64> = review(&log).sources.iter().map(|source| source.index).collect();
        assert_eq!(sources, [2]);
    }
}

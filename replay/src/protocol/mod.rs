//! Locks, and the phase of a source: was the protocol fixed before anyone could look at the data?
//!
//! Invariant: a phase is derived, never declared. A stage and the rules both get it from [`standing`].
//!
//! A signer's clock proves nothing, so "before" means this: the checkpoint that a stage's chain names as seen
//! covers the lock. Nobody can name a root before its events exist.

mod review;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use ledger_schema::{Body, Digest, RunId, StageName, StagePath, body::Spec};
use serde::{Deserialize, Serialize};

pub use self::review::{Flag, Review, Source};
use crate::{
    Logged, Store, StoreError,
    store::{Space, Table},
};

/// A protocol, as its stage last locked it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Lock {
    /// The stage.
    pub name: StageName,
    /// The event that locked these files. Locking the same ones again does not move it.
    pub index: u64,
    /// Their digests.
    pub files: BTreeMap<StagePath, Digest>,
}

impl Lock {
    /// How `files` differ from the locked ones, for people.
    pub fn changes(&self, files: &BTreeMap<StagePath, Digest>) -> Vec<String> {
        let change = |path| match (self.files.get(path), files.get(path)) {
            (locked, now) if locked == now => None,
            (None, _) => Some(format!("{path} was added")),
            (_, None) => Some(format!("{path} was removed")),
            _ => Some(format!("{path} changed")),
        };
        BTreeSet::from_iter(self.files.keys().chain(files.keys())).into_iter().filter_map(change).collect()
    }
}

/// Why a source has its phase.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Standing {
    /// It confirms the protocol that this event locked. All others mean `opened_development`.
    Confirms(u64),
    /// It was on the host already.
    NotDownloaded,
    /// Its host had seen no lock when its stage began.
    NoLock,
    /// This event has its digest.
    Met(u64),
}

impl fmt::Display for Standing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Confirms(lock) => write!(f, "it was first downloaded after the lock of event {lock}"),
            Self::NotDownloaded => f.write_str("it was not downloaded"),
            Self::NoLock => f.write_str("its host had seen no lock"),
            Self::Met(index) => write!(f, "the ledger met its bytes in event {index}"),
        }
    }
}

/// For each running download, the lock that its host had seen.
const BEGINNINGS: Table<Option<u64>> = Table::new(Space::Beginnings);
const LOCKS: Table<Lock> = Table::new(Space::Locks);
/// The first event that has a digest.
const MET: Table<u64> = Table::new(Space::Met);

/// The first download of a digest that was thrown away. After a lock, that is only a mistyped pin.
const REJECTED: Table<u64> = Table::new(Space::Rejected);

/// Whether a spec is that of a download.
pub fn downloads(spec: &Spec) -> bool {
    spec.kind == "acquire" && spec.params.contains_key("url")
}

/// Every lock, by name.
pub fn locks(store: &impl Store) -> Result<Vec<Lock>, StoreError> {
    LOCKS.all(store)
}

/// The lock that a stage stands under, if the first `seen` events hold one: that which it requires, or else
/// the latest.
pub(crate) fn seen_lock(store: &impl Store, spec: &Spec, seen: u64) -> Result<Option<u64>, StoreError> {
    let fits = |lock: &Lock| lock.index < seen && spec.lock.as_ref().is_none_or(|name| *name == lock.name);
    Ok(locks(store)?.into_iter().filter(fits).map(|lock| lock.index).max())
}

/// The lock that a running download began under, if any.
pub fn download_lock(store: &impl Store, run: RunId, stage: &StageName) -> Result<Option<u64>, StoreError> {
    Ok(BEGINNINGS.get(store, &key(&run, stage))?.flatten())
}

/// How the source stands that a running stage is about to report.
pub fn standing(
    store: &impl Store,
    run: RunId,
    stage: &StageName,
    source: Digest,
) -> Result<Standing, StoreError> {
    Ok(match (BEGINNINGS.get(store, &key(&run, stage))?, MET.get(store, &[source.as_bytes()])?) {
        (None, _) => Standing::NotDownloaded,
        (Some(None), _) => Standing::NoLock,
        (_, Some(index)) => Standing::Met(index),
        (Some(Some(lock)), None) => {
            let rejected = REJECTED.get(store, &[source.as_bytes()])?;
            rejected.filter(|&index| index < lock).map_or(Standing::Confirms(lock), Standing::Met)
        }
    })
}

fn key<'a>(run: &'a RunId, stage: &'a StageName) -> [&'a [u8]; 2] {
    [run.as_bytes(), stage.as_str().as_bytes()]
}

/// Folds an event that has passed the rules. `seen` is the size of the checkpoint that its chain names.
pub(crate) fn fold(store: &mut impl Store, logged: &Logged, seen: u64) -> Result<(), StoreError> {
    let (Some(stage), Some(body)) = (&logged.event().stage, logged.witnessed()) else { return Ok(()) };
    let running = key(&logged.event().run, stage);
    if matches!(body, Body::StageStarted(_) | Body::StageFinished(_) | Body::StageFailed(_)) {
        BEGINNINGS.take(store, &running)?;
    }
    let met: Vec<_> = match body {
        Body::StageStarted(started) => {
            if downloads(&started.spec) {
                BEGINNINGS.put(store, &running, &seen_lock(store, &started.spec, seen)?);
            }
            started.inputs.iter().map(|input| input.digest).collect()
        }
        Body::StageFinished(finished) => finished.outputs.iter().map(|output| output.digest).collect(),
        Body::StageReplayed(replayed) => {
            replayed.outputs.iter().filter_map(|output| output.replayed).collect()
        }
        Body::SourceAcquired(source) => vec![source.sha256],
        Body::SourceRejected(source) => {
            return REJECTED.put_first(store, &[source.sha256.as_bytes()], &logged.index());
        }
        Body::ProtocolLocked(locked) => {
            let name = [stage.as_str().as_bytes()];
            if LOCKS.get(store, &name)?.is_none_or(|lock| lock.files != locked.files) {
                LOCKS.put(
                    store,
                    &name,
                    &Lock { name: stage.clone(), index: logged.index(), files: locked.files.clone() },
                );
            }
            locked.files.values().copied().collect()
        }
        _ => Vec::new(),
    };
    met.into_iter().try_for_each(|digest| MET.put_first(store, &[digest.as_bytes()], &logged.index()))
}

#[cfg(test)]
mod tests {
    use ledger_schema::body::{Phase, ProtocolLocked, SourceAcquired, StageStarted};

    use super::*;
    use crate::{
        rules::Violation,
        testing::{Log, started},
    };

    fn lock(text: &str) -> ProtocolLocked {
        ProtocolLocked::builder().files([("plan".parse().unwrap(), Digest::of(text))].into()).build()
    }

    fn download(lock: Option<&str>) -> StageStarted {
        let mut started = started(&[], &["data"]);
        (started.spec.kind, started.spec.lock) =
            ("acquire".to_owned(), lock.map(|name| name.parse().unwrap()));
        started.spec.params.insert("url".to_owned(), "https://example.org".into());
        started
    }

    fn confirming(lock: u64) -> SourceAcquired {
        let source = SourceAcquired::builder().path("data").sha256(Digest::of("data")).size(4);
        source.phase(Phase::LockedConfirmation).lock(lock).build()
    }

    fn refusal(log: &Log) -> Option<Standing> {
        match log.check().err()? {
            (_, Violation::UnearnedPhase(standing)) => Some(standing),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn a_lock_that_comes_while_a_download_runs_is_too_late() {
        let mut log = Log::new();
        log.witness("a", download(None)).witness("p", lock("1")).new_chain().witness("b", download(None));
        assert_eq!(
            standing(
                &log.check().unwrap(),
                log.entries[1].event().run,
                &"a".parse().unwrap(),
                Digest::of("data")
            )
            .unwrap(),
            Standing::NoLock
        );
    }

    #[test]
    fn of_two_downloads_side_by_side_only_the_first_to_end_confirms() {
        let mut log = Log::new();
        log.witness("p", lock("1")).new_chain().witness("a", download(None)).witness("b", download(None));
        assert_eq!(refusal(log.witness("b", confirming(1))), None);
        assert_eq!(refusal(log.witness("a", confirming(1))), Some(Standing::Met(4)));
    }

    #[test]
    fn the_lock_is_the_required_one_or_the_latest_and_only_other_files_move_it() {
        for (required, again, index) in [(Some("p"), "1", 1), (None, "1", 2), (Some("p"), "2", 3)] {
            let mut log = Log::new();
            log.witness("p", lock("1")).witness("q", lock("1")).witness("p", lock(again));
            log.new_chain().witness("a", download(required)).witness("a", confirming(0));
            assert_eq!(refusal(&log), Some(Standing::Confirms(index)));
        }
    }
}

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
    /// Says, for people, how `files` differ from the locked ones.
    pub fn changes(&self, files: &BTreeMap<StagePath, Digest>) -> Vec<String> {
        let paths: BTreeSet<&StagePath> = self.files.keys().chain(files.keys()).collect();
        let mut changes = Vec::new();
        for path in paths {
            match (self.files.get(path), files.get(path)) {
                (locked, now) if locked == now => {}
                (None, _) => changes.push(format!("{path} was added")),
                (_, None) => changes.push(format!("{path} was removed")),
                _ => changes.push(format!("{path} changed")),
            }
        }
        changes
    }
}

/// Why a source has its phase.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Standing {
    /// The source confirms the protocol that the event with this index locked. Every other variant means the phase
    /// `opened_development`.
    Confirms(u64),
    /// The source was on the host already.
    NotDownloaded,
    /// Its host had seen no lock when its stage began.
    NoLock,
    /// The earlier event with this index has the source's digest.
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

/// For each running download, by its run and stage: the index of the lock that its host had seen, if any.
const DOWNLOADS: Table<Option<u64>> = Table::new(Space::Downloads);
/// Each lock, by its name.
const LOCKS: Table<Lock> = Table::new(Space::Locks);
/// For each digest, the index of the first event that has it as an input, an output, a source or a locked file.
const FIRST_MENTIONS: Table<u64> = Table::new(Space::FirstMentions);
/// For each digest, the index of the first event that downloaded those bytes and threw them away.
const REJECTED: Table<u64> = Table::new(Space::Rejected);

/// Whether a spec is that of a download.
pub fn downloads(spec: &Spec) -> bool {
    spec.kind == "acquire" && spec.params.contains_key("url")
}

/// Every lock, by name.
pub fn locks(store: &impl Store) -> Result<Vec<Lock>, StoreError> {
    LOCKS.all(store)
}

/// Returns the index of the lock that a stage stands under, among the first `seen_size` events. That is the lock which
/// the stage requires, or if it requires none, the latest.
pub(crate) fn seen_lock(store: &impl Store, spec: &Spec, seen_size: u64) -> Result<Option<u64>, StoreError> {
    let mut locks = locks(store)?;
    locks.retain(|lock| lock.index < seen_size);
    if let Some(required) = &spec.lock {
        locks.retain(|lock| lock.name == *required);
    }
    Ok(locks.iter().map(|lock| lock.index).max())
}

/// Returns the index of the lock that a running download began under, if any.
pub fn download_lock(store: &impl Store, run: RunId, stage: &StageName) -> Result<Option<u64>, StoreError> {
    Ok(DOWNLOADS.get(store, &download_key(&run, stage))?.flatten())
}

/// Says whether the source that a running stage is about to report confirms a protocol, and if not, why not.
pub fn standing(
    store: &impl Store,
    run: RunId,
    stage: &StageName,
    source: Digest,
) -> Result<Standing, StoreError> {
    let lock = match DOWNLOADS.get(store, &download_key(&run, stage))? {
        None => return Ok(Standing::NotDownloaded),
        Some(None) => return Ok(Standing::NoLock),
        Some(Some(lock)) => lock,
    };
    if let Some(index) = FIRST_MENTIONS.get(store, &[source.as_bytes()])? {
        return Ok(Standing::Met(index));
    }
    // Bytes that were thrown away before the lock could have been looked at. After the lock, that is only a mistyped pin.
    if let Some(index) = REJECTED.get(store, &[source.as_bytes()])?
        && index < lock
    {
        return Ok(Standing::Met(index));
    }
    Ok(Standing::Confirms(lock))
}

fn download_key<'a>(run: &'a RunId, stage: &'a StageName) -> [&'a [u8]; 2] {
    [run.as_bytes(), stage.as_str().as_bytes()]
}

/// Folds an event that has passed the rules. `seen_size` is the size of the checkpoint that its chain names.
pub(crate) fn fold(store: &mut impl Store, logged: &Logged, seen_size: u64) -> Result<(), StoreError> {
    let Some(stage) = &logged.event().stage else { return Ok(()) };
    let Some(body) = logged.witnessed() else { return Ok(()) };
    let download = download_key(&logged.event().run, stage);
    match body {
        Body::StageStarted(started) if downloads(&started.spec) => {
            DOWNLOADS.put(store, &download, &seen_lock(store, &started.spec, seen_size)?);
        }
        Body::StageStarted(_) | Body::StageFinished(_) | Body::StageFailed(_) => {
            DOWNLOADS.take(store, &download)?;
        }
        Body::SourceRejected(source) => {
            REJECTED.put_first(store, &[source.sha256.as_bytes()], &logged.index())?
        }
        Body::ProtocolLocked(locked) => {
            let key = [stage.as_str().as_bytes()];
            // Locking the same files again must not move the lock past a download that it came before.
            let is_unchanged = LOCKS.get(store, &key)?.is_some_and(|lock| lock.files == locked.files);
            if !is_unchanged {
                let lock = Lock { name: stage.clone(), index: logged.index(), files: locked.files.clone() };
                LOCKS.put(store, &key, &lock);
            }
        }
        _ => {}
    }
    for digest in mentioned_digests(body) {
        FIRST_MENTIONS.put_first(store, &[digest.as_bytes()], &logged.index())?;
    }
    Ok(())
}

/// Returns the digests of the files that the event's signer must have had.
fn mentioned_digests(body: &Body) -> Vec<Digest> {
    match body {
        Body::StageStarted(started) => started.inputs.iter().map(|input| input.digest).collect(),
        Body::StageFinished(finished) => finished.outputs.iter().map(|output| output.digest).collect(),
        Body::StageReplayed(replayed) => {
            replayed.outputs.iter().filter_map(|output| output.replayed).collect()
        }
        Body::SourceAcquired(source) => vec![source.sha256],
        Body::ProtocolLocked(locked) => locked.files.values().copied().collect(),
        _ => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use ledger_schema::body::{ProtocolLocked, SourceRejected};

    use super::*;
    use crate::{
        rules::Violation,
        testing::{Log, confirming, download, failed, finished, lock, replayed, started},
    };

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

    #[test]
    fn a_change_of_a_protocol_names_each_file_and_what_became_of_it() {
        let files = |pairs: &[(&str, &str)]| {
            pairs.iter().map(|(path, content)| (path.parse().unwrap(), Digest::of(content))).collect()
        };
        let lock = Lock {
            name: "p".parse().unwrap(),
            index: 1,
            files: files(&[("a", "1"), ("b", "2"), ("same", "3")]),
        };
        assert_eq!(
            lock.changes(&files(&[("b", "9"), ("c", "1"), ("same", "3")])),
            ["a was removed", "b changed", "c was added"]
        );
        assert!(lock.changes(&lock.files).is_empty());
    }

    #[test]
    fn only_an_acquire_with_a_url_can_confirm() {
        let mut copy = download(None);
        copy.spec.params.clear();
        let mut command = download(None);
        command.spec.kind = "command".to_owned();
        for start in [copy, command] {
            let mut log = Log::new();
            log.witness("p", lock("1")).new_chain().witness("a", start).witness("a", confirming(1));
            assert_eq!(refusal(&log), Some(Standing::NotDownloaded));
            assert!(log.refusal().ends_with("it was not downloaded"));
        }
    }

    #[test]
    fn a_lock_that_directly_follows_the_seen_checkpoint_was_not_seen() {
        // This chain begins after a checkpoint of one event, and the lock has the index 1.
        let mut log = Log::new();
        log.new_chain().witness("p", lock("1")).witness("a", download(None)).witness("a", confirming(1));
        assert_eq!(refusal(&log), Some(Standing::NoLock));
    }

    #[test]
    fn a_download_stands_under_its_lock_only_while_it_runs() {
        let mut log = Log::new();
        log.witness("p", lock("1")).witness("p", lock("2")).new_chain().witness("a", download(None));
        let run = log.entries[3].event().run;
        let lock_of_a = |log: &Log| download_lock(&log.check().unwrap(), run, &"a".parse().unwrap()).unwrap();
        assert_eq!(lock_of_a(&log), Some(2));
        assert_eq!(lock_of_a(log.witness("a", failed())), None);
    }

    #[test]
    fn bytes_that_any_earlier_event_had_confirm_nothing() {
        let as_protocol =
            ProtocolLocked::builder().files([("notes".parse().unwrap(), Digest::of("data"))].into()).build();
        let as_input: Body = started(&["data"], &[]).into();
        for mention in
            [as_input, finished(&[("out", "data")]).into(), replayed("data").into(), as_protocol.into()]
        {
            let mut log = Log::new();
            log.witness("p", lock("1")).witness("b", started(&[], &["out"])).witness("b", mention);
            log.new_chain().witness("a", download(Some("p"))).witness("a", confirming(1));
            assert_eq!(refusal(&log), Some(Standing::Met(3)));
        }
    }

    #[test]
    fn a_download_that_was_thrown_away_counts_only_before_the_lock() {
        let rejected =
            || SourceRejected::builder().url("https://example.org").sha256(Digest::of("data")).build();
        let mut before = Log::new();
        before.witness("a", rejected()).witness("p", lock("1"));
        before.new_chain().witness("a", download(None)).witness("a", confirming(2));
        assert_eq!(refusal(&before), Some(Standing::Met(1)));

        let mut after = Log::new();
        after.witness("p", lock("1")).witness("a", rejected());
        after.new_chain().witness("a", download(None)).witness("a", confirming(1));
        assert_eq!(refusal(&after), None);
    }
}

//! What makes a sequence of entries a valid ledger.
//!
//! Invariant: `append` and `verify` both call [`Rules::check`], so no command can write what an
//! audit would refuse.
//!
//! Invariant: a new rule applies only to a new kind or a new field. It must never condemn an event
//! that was valid when it was written.

mod engines;
mod keys;

use ledger_schema::{
    Body, ChainId, Digest, Event, KeyId, LedgerId, PublicKey, StageName, StagePath, VerifierKey,
    body::{BodyError, Check, Phase, Role, SourceAcquired, StageFinished, StageStarted},
    merkle::TreeHead,
};
use serde::{Deserialize, Serialize};

pub use keys::Member;

use crate::{
    Logged, Store, StoreError,
    protocol::{self, Standing},
    store::{Space, Table},
};

/// Why an event may not stand where it does. Each message follows the words "event N".
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Violation {
    #[error("should create the ledger, signed by the key that it names")]
    NoFounding,
    #[error("creates the ledger a second time")]
    SecondFounding,
    #[error("belongs to another ledger, {0}")]
    OtherLedger(LedgerId),
    #[error("is signed by key {0:.16}, which this ledger has not admitted")]
    NotAdmitted(KeyId),
    #[error("is signed by key {0:.16}, which event {1} rotated or revoked")]
    Ended(KeyId, u64),
    #[error("is signed by key {0:.16}, which lacks the role {1}")]
    LacksRole(KeyId, Role),
    #[error("{0}")]
    BadKeyChange(&'static str),
    #[error(
        "is number {found} of its chain where number {expected} belongs: events were dropped, repeated or swapped"
    )]
    OutOfSequence { expected: u64, found: u64 },
    #[error("does not follow from the previous event of its chain")]
    BrokenChain,
    #[error("must name a checkpoint if it is the first of its chain, and only then")]
    MisplacedCheckpoint,
    #[error(
        "was signed after a checkpoint of {0} events that the log before it does not match: events were dropped, changed or swapped"
    )]
    UnknownCheckpoint(u64),
    #[error("is malformed: {0}")]
    BadBody(#[from] BodyError),
    #[error("is malformed: its detached body is not a reference to canonical JSON")]
    BadReference,
    #[error("keeps its body in object {0}, which is missing or damaged")]
    LostBody(Digest),
    #[error("has the critical kind {0:?}, which this build does not know")]
    UnknownCritical(String),
    #[error("is asserted, and so cannot be critical")]
    AssertedCritical,
    #[error("names no stage")]
    NoStage,
    #[error("finishes a stage that its signer did not start")]
    NotStarted,
    #[error("lists other files than its stage's spec declares")]
    Undeclared,
    #[error("declares {0}, which is not inside the project, as an output or a working folder")]
    Outside(StagePath),
    #[error("reuses engine {0:.16}, which was neither adopted, nor built with a passed contract check")]
    UnfoundedReuse(Digest),
    #[error("takes engine {0:.16} from event {1}, which neither adopted it nor built it by the same recipe")]
    WrongOrigin(Digest, u64),
    #[error("installs engine {0:.16}, which has not passed a {1}")]
    UncheckedInstall(Digest, Check),
    #[error("starts a stage that requires the lock {0}, which its host had not seen")]
    Unlocked(StageName),
    #[error("gives a source a phase or a lock that the log does not bear out: {0}")]
    UnearnedPhase(Standing),
    #[error("finishes its stage with another source than it reported")]
    SwappedSource,
    #[error("could not be checked: {0}")]
    Store(#[from] StoreError),
}

/// The rules of one ledger, as its first event sets them up.
#[derive(Clone, Debug)]
pub struct Rules {
    ledger: LedgerId,
    founder: VerifierKey,
    founder_id: KeyId,
    decoded: keys::Decoded,
}

impl Rules {
    /// Reads event 0. That event must still pass [`Rules::check`], like any other.
    pub fn founded_by(first: &Logged) -> Result<Self, Violation> {
        let Some(Body::LedgerCreated(created)) = first.witnessed() else { return Err(Violation::NoFounding) };
        let founder =
            VerifierKey::new(&created.origin, created.founder).map_err(|_| Violation::NoFounding)?;
        Ok(Self {
            ledger: created.id,
            founder,
            founder_id: created.founder.id(),
            decoded: keys::Decoded::default(),
        })
    }

    /// The ledger's id.
    pub fn ledger(&self) -> LedgerId {
        self.ledger
    }

    /// The founder's key, named after the ledger's origin. All trust follows from it.
    pub fn founder(&self) -> &VerifierKey {
        &self.founder
    }

    /// The key with this id, if event 0 admits it. [`Rules::member`] knows what later events made of the keys.
    pub fn admitted(&self, key: KeyId) -> Option<PublicKey> {
        (key == self.founder_id).then(|| self.founder.key())
    }

    /// Whether any event has this chain.
    pub fn knows_chain(&self, store: &impl Store, chain: ChainId) -> Result<bool, StoreError> {
        Ok(store.get(&Space::Chains.key(&[chain.as_bytes()]))?.is_some())
    }

    /// Tells `store` that no event has this chain, which spares it a look-up. The id must just have been drawn.
    pub fn expect_chain(&self, store: &mut impl Store, chain: ChainId) {
        store.set(Space::Chains.key(&[chain.as_bytes()]), None);
    }

    /// Checks the next event against all before it, and folds it into `store`. After an error,
    /// `store` must be thrown away.
    ///
    /// `had_head` says whether the log before this event once had the given head. The signature
    /// is left to the caller, who can check many at once: it must be by the key returned.
    pub fn check(
        &self,
        store: &mut impl Store,
        logged: &Logged,
        had_head: impl FnOnce(&TreeHead) -> bool,
    ) -> Result<PublicKey, Violation> {
        let event = logged.event();
        let key = self.check_signer(store, logged)?;
        let seen = extend_chain(store, logged)?;
        if let Some(seen) = event.seen.filter(|seen| !had_head(seen)) {
            return Err(Violation::UnknownCheckpoint(seen.size));
        }
        if event.critical && event.asserted {
            return Err(Violation::AssertedCritical);
        }
        match logged.witnessed() {
            Some(Body::LedgerCreated(_)) if logged.index() > 0 => return Err(Violation::SecondFounding),
            Some(Body::StageStarted(started)) => start(store, event, started, seen)?,
            Some(Body::SourceAcquired(source)) => acquire(store, event, source)?,
            Some(Body::StageFinished(finished)) => finish(store, event, finished)?,
            // A stage may fail before it starts, as when an input is missing.
            Some(Body::StageFailed(_)) => drop(PROMISES.take(store, &stage_key(event)?)?),
            None if event.critical => return Err(Violation::UnknownCritical(event.kind.clone())),
            Some(body) => engines::check(store, logged.index(), body)?,
            None => {}
        }
        protocol::fold(store, logged, seen)?;
        Ok(key)
    }
}

/// Returns the size of the checkpoint that the chain's first event names.
///
/// A chain's state is its length, that size, and what its next event must repeat. There is one for every
/// process that ever appended, so it is packed by hand.
fn extend_chain(store: &mut impl Store, logged: &Logged) -> Result<u64, Violation> {
    fn unpack(state: &[u8]) -> Option<(u64, u64, &[u8])> {
        let (length, rest) = state.split_first_chunk()?;
        let (seen, link) = rest.split_first_chunk()?;
        Some((u64::from_be_bytes(*length), u64::from_be_bytes(*seen), link))
    }

    let event = logged.event();
    let link =
        |prev: Digest| [prev.as_bytes().as_slice(), event.keyid.as_bytes(), event.run.as_bytes()].concat();
    let key = Space::Chains.key(&[event.chain.as_bytes()]);
    let state = store.get(&key)?;
    let state = state.as_deref().and_then(unpack);

    let expected = state.map_or(0, |(length, ..)| length);
    if event.seq != expected {
        return Err(Violation::OutOfSequence { expected, found: event.seq });
    }
    if event.prev.map(link).as_deref() != state.map(|(.., link)| link) {
        return Err(Violation::BrokenChain);
    }
    let seen = match (state, event.seen) {
        (None, Some(head)) => head.size,
        (Some((_, seen, _)), None) => seen,
        _ => return Err(Violation::MisplacedCheckpoint),
    };
    let numbers = [expected + 1, seen].map(u64::to_be_bytes);
    store.set(key, Some([numbers.as_flattened(), &link(logged.entry().event_digest())].concat()));
    Ok(seen)
}

/// What a running stage has committed itself to.
#[derive(Serialize, Deserialize)]
struct Promise {
    signer: KeyId,
    outputs: Vec<StagePath>,
    /// The source that it has called a confirmation.
    confirmation: Option<Digest>,
}

const PROMISES: Table<Promise> = Table::new(Space::Promises);

fn stage_key(event: &Event) -> Result<[&[u8]; 2], Violation> {
    let stage = event.stage.as_ref().ok_or(Violation::NoStage)?;
    Ok([event.run.as_bytes(), stage.as_str().as_bytes()])
}

fn start(store: &mut impl Store, event: &Event, started: &StageStarted, seen: u64) -> Result<(), Violation> {
    let spec = &started.spec;
    if !started.inputs.iter().take(spec.inputs.len()).map(|input| &input.path).eq(&spec.inputs) {
        return Err(Violation::Undeclared);
    }
    let outputs: Vec<_> = spec.outputs.iter().map(|output| output.path.clone()).collect();
    let below_project = |path: &&StagePath| StagePath::project().path_to(path).is_some();
    let folders = started.folders.iter().chain(&started.environment.toolchains);
    let stray = outputs.iter().chain(folders).find(|path| !below_project(path));
    if let Some(path) = stray.or(Some(&spec.folder).filter(|folder| !folder.is_inside())) {
        return Err(Violation::Outside(path.clone()));
    }
    if let Some(name) = &spec.lock
        && protocol::seen_lock(store, spec, seen)?.is_none()
    {
        return Err(Violation::Unlocked(name.clone()));
    }
    PROMISES.put(store, &stage_key(event)?, &Promise { signer: event.keyid, outputs, confirmation: None });
    Ok(())
}

/// A host may know more than the log, such as that it had the bytes already. So the weaker phase needs no proof.
fn acquire(store: &mut impl Store, event: &Event, source: &SourceAcquired) -> Result<(), Violation> {
    let confirms = source.phase == Some(Phase::LockedConfirmation);
    if !confirms && source.lock.is_none() {
        return Ok(());
    }
    let stage = event.stage.as_ref().ok_or(Violation::NoStage)?;
    let standing = protocol::standing(store, event.run, stage, source.sha256)?;
    if !confirms || source.lock.map(Standing::Confirms) != Some(standing) {
        return Err(Violation::UnearnedPhase(standing));
    }
    let promise = open_promise(store, event)?;
    if promise.confirmation.is_some() {
        return Err(Violation::SwappedSource);
    }
    PROMISES.put(store, &stage_key(event)?, &Promise { confirmation: Some(source.sha256), ..promise });
    Ok(())
}

fn open_promise(store: &mut impl Store, event: &Event) -> Result<Promise, Violation> {
    let promise = PROMISES.take(store, &stage_key(event)?)?;
    promise.filter(|promise| promise.signer == event.keyid).ok_or(Violation::NotStarted)
}

fn finish(store: &mut impl Store, event: &Event, finished: &StageFinished) -> Result<(), Violation> {
    let promise = open_promise(store, event)?;
    if promise
        .confirmation
        .is_some_and(|source| finished.outputs.iter().any(|output| output.digest != source))
    {
        return Err(Violation::SwappedSource);
    }
    let kept = finished.outputs.iter().map(|output| &output.path).eq(&promise.outputs);
    if kept { Ok(()) } else { Err(Violation::Undeclared) }
}

#[cfg(test)]
mod tests {
    use ledger_schema::{Draft, PrivateKey};
    use serde_json::json;

    use super::*;
    use crate::testing::{Log, finished, note, started};

    fn refusal(log: &Log) -> String {
        let (index, violation) = log.check().expect_err("the log breaks a rule");
        format!("event {index} {violation}")
    }

    fn busy_log() -> Log {
        let mut log = Log::new();
        log.new_chain().succeed("a", &["in"], &[("out", "1")]);
        log.new_chain().push(note()).push(note());
        log
    }

    #[test]
    fn no_event_can_be_dropped_repeated_or_swapped_inside_a_log() {
        let length = busy_log().entries.len();
        busy_log().check().unwrap();
        for at in 0..length - 1 {
            let edits: [&dyn Fn(&mut Log); 3] = [
                &|log| drop(log.entries.remove(at)),
                &|log| log.entries.insert(at, log.entries[at + 1].clone()),
                &|log| log.entries.swap(at, at + 1),
            ];
            for edit in edits {
                let mut log = busy_log();
                edit(&mut log);
                assert_eq!(log.check().unwrap_err().0, at as u64);
            }
        }
    }

    #[test]
    fn a_stranger_cannot_sign() {
        let mut log = Log::new();
        log.key = PrivateKey::from_seed([2; 32]);
        assert!(refusal(log.new_chain().push(note())).contains("which this ledger has not admitted"));
    }

    #[test]
    fn even_the_founder_cannot_sign_nonsense() {
        let zeros = "0".repeat(32);
        for (field, value, expected) in [
            ("ledger", json!(zeros), "belongs to another ledger"),
            ("run", json!(zeros), "does not follow from"),
            ("prev", json!(Digest::of("other")), "does not follow from"),
            ("seen", json!({"size": 0, "root": Digest::of("")}), "must name a checkpoint"),
            ("critical", json!(true), "cannot be critical"),
            ("detached", json!(true), "its detached body"),
            ("kind", json!("split.computed"), "does not fit the schema"),
        ] {
            let mut log = Log::new();
            log.push(note()).rewrite_last(|event| event[field] = value);
            assert!(refusal(&log).contains(expected), "{field}: {}", refusal(&log));
        }
    }

    #[test]
    fn unknown_kinds_are_kept_unless_critical() {
        let mut log = Log::new();
        log.push(note()).rewrite_last(|event| {
            event["kind"] = json!("key.melted");
            event["asserted"] = json!(false);
        });
        log.check().unwrap();
        log.rewrite_last(|event| event["critical"] = json!(true));
        assert!(matches!(log.check(), Err((1, Violation::UnknownCritical(_)))));
    }

    #[test]
    fn a_stage_finishes_once_and_as_it_promised() {
        let finish = || finished(&[("out", "1")]);
        assert!(refusal(Log::new().witness("a", finish())).contains("did not start"));
        assert!(
            refusal(Log::new().succeed("a", &[], &[("out", "1")]).witness("a", finish())).contains("event 3")
        );
        let mut log = Log::new();
        log.witness("a", started(&[], &["other"])).witness("a", finish());
        assert!(refusal(&log).contains("other files"));
        for outside in ["../out", "/etc/passwd", "."] {
            assert!(refusal(Log::new().witness("a", started(&[], &[outside]))).contains("not inside"));
        }
    }

    #[test]
    fn an_assertion_neither_breaks_nor_satisfies_a_rule() {
        let asserted = |body: Body| {
            let draft = Draft::asserted(body.kind(), &serde_json::to_string(&body).unwrap()).unwrap();
            draft.about("a".parse().unwrap())
        };
        let mut log = Log::new();
        log.push(asserted(finished(&[]).into())).push(asserted(started(&[], &[]).into()));
        log.check().unwrap();
        assert!(refusal(log.witness("a", finished(&[]))).contains("did not start"));
    }
}

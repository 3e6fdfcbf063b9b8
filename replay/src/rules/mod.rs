//! What makes a sequence of entries a valid ledger.
//!
//! Invariant: `append` and `verify` both call [`Rules::check`], so no command can write what an
//! audit would refuse.
//!
//! Invariant: a new rule applies only to a new kind or a new field. It must never condemn an event
//! that was valid when it was written.

mod chains;
mod engines;
mod keys;
mod results;
mod stages;
mod violation;

use ledger_schema::{Body, ChainId, KeyId, LedgerId, PublicKey, VerifierKey, merkle::TreeHead};

pub use keys::Member;
pub use results::UnmetRule;
pub use violation::Violation;

use crate::{Logged, Store, StoreError, protocol, store::Space};

/// The rules of one ledger, as its first event sets them up.
#[derive(Clone, Debug)]
pub struct Rules {
    ledger: LedgerId,
    founder: VerifierKey,
    founder_id: KeyId,
    member_cache: keys::MemberCache,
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
            member_cache: keys::MemberCache::default(),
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
        if key == self.founder_id { Some(self.founder.key()) } else { None }
    }

    /// Whether any event has this chain.
    pub fn knows_chain(&self, store: &impl Store, chain: ChainId) -> Result<bool, StoreError> {
        Ok(store.get(&Space::Chains.key(&[chain.as_bytes()]))?.is_some())
    }

    /// Tells `store` that no event has this chain, which spares it a costly look-up later. That is safe only for an
    /// id that was just drawn at random.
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
        let seen_size = chains::extend(store, logged)?;
        if let Some(seen) = &event.seen
            && !had_head(seen)
        {
            return Err(Violation::UnknownCheckpoint(seen.size));
        }
        if event.critical && event.asserted {
            return Err(Violation::AssertedCritical);
        }
        match logged.witnessed() {
            Some(Body::LedgerCreated(_)) if logged.index() > 0 => return Err(Violation::SecondFounding),
            Some(Body::StageStarted(started)) => stages::start(store, event, started, seen_size)?,
            Some(Body::SourceAcquired(source)) => stages::acquire(store, event, source)?,
            Some(Body::StageFinished(finished)) => {
                let started = stages::finish(store, event, finished)?;
                self.note_result(store, logged, started, finished)?;
            }
            Some(Body::StageReplayed(replayed)) => results::note_replay(store, logged, replayed)?,
            Some(Body::StageFailed(_)) => stages::fail(store, event)?,
            Some(body) => engines::check(store, logged.index(), body)?,
            // A later release marks an event as critical if passing over it would make a verifier wrong.
            None if event.critical => return Err(Violation::UnknownCritical(event.kind.clone())),
            None => {}
        }
        protocol::fold(store, logged, seen_size)?;
        Ok(key)
    }
}

#[cfg(test)]
mod tests {
    use ledger_schema::{Digest, Draft, PrivateKey};
    use serde_json::json;

    use super::*;
    use crate::testing::{Log, finished, note, started};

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
        assert!(log.new_chain().push(note()).refusal().contains("which this ledger has not admitted"));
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
            assert!(log.refusal().contains(expected), "{field}: {}", log.refusal());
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
        assert!(Log::new().witness("a", finish()).refusal().contains("did not start"));
        assert!(
            Log::new()
                .succeed("a", &[], &[("out", "1")])
                .witness("a", finish())
                .refusal()
                .contains("event 3")
        );
        let mut log = Log::new();
        log.witness("a", started(&[], &["other"])).witness("a", finish());
        assert!(log.refusal().contains("other files"));
        for outside in ["../out", "/etc/passwd", "."] {
            assert!(Log::new().witness("a", started(&[], &[outside])).refusal().contains("not inside"));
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
        assert!(log.witness("a", finished(&[])).refusal().contains("did not start"));
    }

    #[test]
    fn a_ledger_is_founded_once() {
        let mut log = Log::new();
        let founding = log.logged(0).body().unwrap().clone();
        assert_eq!(
            log.push(Draft::witnessed(&founding)).refusal(),
            "event 1 creates the ledger a second time"
        );
    }

    #[test]
    fn event_0_admits_the_founder_alone() {
        let log = Log::new();
        assert_eq!(log.rules().admitted(log.key.public().id()), Some(log.key.public()));
        assert_eq!(log.rules().admitted([7; 32].into()), None);
    }

    #[test]
    fn a_chain_is_known_once_an_event_has_it() {
        let log = Log::new();
        let store = log.check().unwrap();
        assert!(log.rules().knows_chain(&store, log.entries[0].event().chain).unwrap());
        assert!(!log.rules().knows_chain(&store, [7; 16].into()).unwrap());
    }

    #[test]
    fn a_chain_starts_at_0_with_a_checkpoint_of_this_log_and_no_predecessor() {
        for (field, value, expected) in [
            ("seq", json!(1), "where number 0 belongs"),
            ("prev", json!(Digest::of("other")), "does not follow from"),
            ("seen", json!(null), "must name a checkpoint"),
            ("seen", json!({"size": 1, "root": Digest::of("other")}), "does not match"),
        ] {
            let mut log = Log::new();
            log.new_chain().push(note()).rewrite_last(|event| event[field] = value);
            assert!(log.refusal().contains(expected), "{field}: {}", log.refusal());
        }
    }
}

//! Which keys count, for what, and from where to where in the log.
//!
//! Invariant: a key's standing goes by log position and never by time, which its holder could backdate.
//!
//! Invariant: no key is admitted twice, and some key always has the role `admin`, and some the role `log`.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
};

use ledger_schema::{
    Body, Checkpoint, KeyId, Note, NoteError, PublicKey, VerifierKey, body::Role, merkle::TreeHead,
};
use serde::{Deserialize, Serialize};

use super::{Rules, Violation};
use crate::{
    Logged, MemoryStore, Store, StoreError,
    store::{Space, Table},
};

/// A key that a ledger has admitted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Member {
    /// The key.
    pub key: PublicKey,
    /// Whose it is, by the word of the admin who added it.
    pub name: String,
    /// What it may do.
    pub roles: BTreeSet<Role>,
    /// The event that admitted it.
    pub admitted: u64,
    /// The event that rotated or revoked it.
    pub ended: Option<u64>,
    /// The key that it was rotated to.
    pub successor: Option<KeyId>,
}

impl Member {
    fn new(key: PublicKey, name: &str, roles: BTreeSet<Role>, admitted: u64) -> Self {
        Self { key, name: name.to_owned(), roles, admitted, ended: None, successor: None }
    }

    /// Whether this key may sign the event at `index`, or the checkpoint of that size.
    pub fn counts_at(&self, index: u64) -> bool {
        // A key counts from the event after its admission. Only the founder signs its own.
        let has_begun = self.admitted < index || self.admitted == 0;
        // A key may still sign the event that ends it, as it does when it rotates itself.
        let has_ended = self.ended.is_some_and(|ended| ended < index);
        has_begun && !has_ended
    }

    /// Whether this key has the role, and has not ended.
    pub fn is(&self, role: Role) -> bool {
        self.ended.is_none() && self.roles.contains(&role)
    }
}

const MEMBERS: Table<Member> = Table::new(Space::Members);
/// The index of each event that changed the keys.
const KEY_EVENTS: Table<u64> = Table::new(Space::KeyEvents);

/// Each member as it was last read from the store. Every event needs its signer, and decoding a key costs half as
/// much as checking a signature, so it is worth doing only once.
pub(super) type MemberCache = Arc<Mutex<BTreeMap<KeyId, CachedMember>>>;

#[derive(Debug)]
pub(super) struct CachedMember {
    /// The bytes that `member` was decoded from. The entry is stale once the store has others.
    stored: Vec<u8>,
    member: Member,
}

impl Rules {
    /// The key with this id, if it was ever admitted.
    pub fn member(&self, store: &impl Store, key: KeyId) -> Result<Option<Member>, StoreError> {
        let Some(stored) = store.get(&Space::Members.key(&[key.as_bytes()]))? else {
            // The founder gets into the store only when an event ends that key.
            return Ok(if key == self.founder_id { Some(self.founding_member()) } else { None });
        };
        let mut cache = self.member_cache.lock().unwrap();
        if let Some(cached) = cache.get(&key)
            && cached.stored == stored
        {
            return Ok(Some(cached.member.clone()));
        }
        let member = Table::<Member>::decode(&stored)?;
        cache.insert(key, CachedMember { stored, member: member.clone() });
        Ok(Some(member))
    }

    /// Every key that was ever admitted, the oldest first.
    pub fn members(&self, store: &impl Store) -> Result<Vec<Member>, StoreError> {
        let mut members = MEMBERS.all(store)?;
        let has_founder = members.iter().any(|member| member.admitted == 0);
        if !has_founder {
            members.push(self.founding_member());
        }
        members.sort_by_key(|member| member.admitted);
        Ok(members)
    }

    /// The indices of the events that changed the keys.
    pub fn key_events(&self, store: &impl Store) -> Result<Vec<u64>, StoreError> {
        KEY_EVENTS.all(store)
    }

    /// Returns what `store` holds of the keys, and nothing else of it.
    pub fn keys_in(&self, store: &impl Store) -> Result<MemoryStore, StoreError> {
        let mut keys = MemoryStore::default();
        for member in MEMBERS.all(store)? {
            put_member(&mut keys, &member);
        }
        for index in self.key_events(store)? {
            KEY_EVENTS.put(&mut keys, &[&index.to_be_bytes()], &index);
        }
        Ok(keys)
    }

    fn founding_member(&self) -> Member {
        Member::new(self.founder.key(), "founder", Role::ALL.iter().copied().collect(), 0)
    }

    /// Checks that the signer may sign this event where it stands, and folds a key event into `store`. This is the
    /// part of [`Rules::check`] that needs only the earlier key events.
    ///
    /// The caller must still check that the signature is by the key that this returns.
    pub fn check_signer(&self, store: &mut impl Store, logged: &Logged) -> Result<PublicKey, Violation> {
        let event = logged.event();
        if event.ledger != self.ledger {
            return Err(Violation::OtherLedger(event.ledger));
        }
        let signer = self.signer_at(store, event.keyid, logged.index())?;
        let roles = roles_that_may_sign(logged);
        if !roles.iter().any(|role| signer.roles.contains(role)) {
            return Err(Violation::LacksRole(event.keyid, roles[0]));
        }

        if let Some(body) = logged.witnessed()
            && let Some(previous) = body.previous_key_event()
        {
            // An older verifier would pass over a key event that is not critical, and so accept a revoked key. And a
            // proof carries the key events alone, so each must be whole and name the one before it.
            let last_key_event = self.key_events(store)?.pop().unwrap_or(0);
            if !event.critical || event.detached || previous != last_key_event {
                return Err(Violation::BadKeyChange(
                    "is not critical, or does not name the key event before it",
                ));
            }
            self.change_keys(store, logged.index(), body)?;
        }
        Ok(signer.key)
    }

    /// Returns the member with this key, if that key counts for the event at `index`.
    fn signer_at(&self, store: &impl Store, key: KeyId, index: u64) -> Result<Member, Violation> {
        let Some(member) = self.member(store, key)? else { return Err(Violation::NotAdmitted(key)) };
        if member.counts_at(index) {
            return Ok(member);
        }
        // `store` may hold later key events, so a member that has ended may not even have been admitted yet.
        match member.ended {
            Some(ended) if member.admitted <= index => Err(Violation::Ended(key, ended)),
            _ => Err(Violation::NotAdmitted(key)),
        }
    }

    /// Applies the key event at `index`.
    fn change_keys(&self, store: &mut impl Store, index: u64, body: &Body) -> Result<(), Violation> {
        match body {
            Body::KeyAdded(added) => {
                self.admit(store, Member::new(added.key, &added.name, added.roles.clone(), index))?;
            }
            Body::KeyRotated(rotated) => {
                let old = self.current_member(store, rotated.from)?;
                self.admit(store, Member::new(rotated.to, &old.name, old.roles.clone(), index))?;
                put_member(store, &Member { ended: Some(index), successor: Some(rotated.to.id()), ..old });
            }
            Body::KeyRevoked(revoked) => {
                let old = self.current_member(store, revoked.keyid)?;
                put_member(store, &Member { ended: Some(index), ..old });
            }
            _ => {}
        }

        // With no admin, the keys could never change again. With no log key, nothing could be appended.
        let members = self.members(store)?;
        for role in [Role::Admin, Role::Log] {
            if !members.iter().any(|member| member.is(role)) {
                return Err(Violation::BadKeyChange(
                    "leaves no key with the role admin, or none with the role log",
                ));
            }
        }
        KEY_EVENTS.put(store, &[&index.to_be_bytes()], &index);
        Ok(())
    }

    fn admit(&self, store: &mut impl Store, new: Member) -> Result<(), Violation> {
        // A key that could come back would have two spans, and a revoked key could be made to count again.
        if new.roles.is_empty() || self.member(store, new.key.id())?.is_some() {
            return Err(Violation::BadKeyChange(
                "admits a key with no role, or one that was admitted before",
            ));
        }
        put_member(store, &new);
        Ok(())
    }

    /// Returns the member whose key an event is about to end.
    fn current_member(&self, store: &impl Store, key: KeyId) -> Result<Member, Violation> {
        match self.member(store, key)? {
            Some(member) if member.ended.is_none() => Ok(member),
            _ => Err(Violation::BadKeyChange("ends a key that was never admitted, or has ended already")),
        }
    }

    /// Returns the head that `note` signs, if the note is a valid checkpoint of this ledger. A key that had the role
    /// `log` at that size must have signed it, and it must name the last key event.
    ///
    /// `store` must hold the key events up to that size, and may hold later ones.
    pub fn open_checkpoint(
        &self,
        store: &impl Store,
        note: &Note,
    ) -> Result<Result<TreeHead, NoteError>, StoreError> {
        let members = self.members(store)?;
        let key_events = self.key_events(store)?;
        Ok(self.check_checkpoint(note, &members, &key_events))
    }

    fn check_checkpoint(
        &self,
        note: &Note,
        members: &[Member],
        key_events: &[u64],
    ) -> Result<TreeHead, NoteError> {
        let head = Checkpoint::claimed(note)?.head;

        let mut is_signed = false;
        for member in members {
            if !member.roles.contains(&Role::Log) || !member.counts_at(head.size) {
                continue;
            }
            // Every log key signs under the ledger's origin, which is the founder's name.
            let key = VerifierKey::new(self.founder.name(), member.key).expect("the founder has that name");
            match Checkpoint::open(note, &key) {
                Ok(_) => is_signed = true,
                Err(NoteError::Unsigned) => {}
                // A bad signature in the name of a log key condemns the note, even if another one holds.
                Err(error) => return Err(error),
            }
        }
        if !is_signed {
            return Err(NoteError::Unsigned);
        }

        // A verifier that reads only the key events finds them from this index. A wrong one could hide a revocation.
        let last_key_event = key_events.iter().copied().rfind(|&index| index < head.size).unwrap_or(0);
        if Checkpoint::claimed_key_event(note) != last_key_event {
            return Err(NoteError::Malformed("it does not name the last event that changed the keys"));
        }
        Ok(head)
    }
}

fn put_member(store: &mut impl Store, member: &Member) {
    MEMBERS.put(store, &[member.key.id().as_bytes()], member);
}

/// Returns the roles of which the event's signer needs any one.
fn roles_that_may_sign(logged: &Logged) -> &'static [Role] {
    let event = logged.event();
    match logged.witnessed() {
        // Any key may replace itself.
        Some(Body::KeyRotated(rotated)) if rotated.from == event.keyid => Role::ALL,
        Some(body) if body.previous_key_event().is_some() => &[Role::Admin],
        Some(Body::SpoolAdopted(_)) => &[Role::Admin],
        Some(Body::StageReplayed(_) | Body::PreflightChecked(_)) => &[Role::Operator, Role::Auditor],
        None if event.asserted => &[Role::Operator, Role::Auditor],
        _ => &[Role::Operator],
    }
}

#[cfg(test)]
mod tests {
    use ledger_schema::{
        Draft, ObjectRef, ObjectType, PrivateKey,
        body::{KeyAdded, KeyRevoked, KeyRotated, SpoolAdopted},
    };

    use super::*;
    use crate::testing::{Log, note, replayed};

    fn key(number: u8) -> PrivateKey {
        PrivateKey::from_seed([number; 32])
    }

    impl Log {
        fn by(&mut self, number: u8) -> &mut Self {
            self.key = key(number);
            self.new_chain()
        }

        fn change<B: Into<Body>>(&mut self, body: impl FnOnce(u64) -> B) -> &mut Self {
            let previous = self.entries.iter().rposition(|entry| entry.event().critical).unwrap();
            self.push(Draft::witnessed(&body(previous as u64).into()))
        }

        fn add(&mut self, number: u8, roles: &[Role]) -> &mut Self {
            let added = KeyAdded::builder()
                .key(key(number).public())
                .name("k")
                .roles(roles.iter().copied().collect());
            self.change(|previous| added.previous(previous).build())
        }

        fn rotate(&mut self, from: u8, to: u8) -> &mut Self {
            let rotated = KeyRotated::builder().from(key(from).public().id()).to(key(to).public());
            self.change(|previous| rotated.previous(previous).build())
        }

        fn revoke(&mut self, number: u8) -> &mut Self {
            self.change(|previous| {
                KeyRevoked::builder().keyid(key(number).public().id()).previous(previous).build()
            })
        }
    }

    #[test]
    fn a_rotated_key_names_its_successor() {
        let mut log = Log::new();
        log.rotate(1, 4);
        let store = log.check().unwrap();

        let old = log.rules().member(&store, key(1).public().id()).unwrap().unwrap();

        assert_eq!(old.ended, Some(1));
        assert_eq!(old.successor, Some(key(4).public().id()));
    }

    #[test]
    fn a_key_counts_in_its_roles_between_its_admission_and_its_end() {
        type Story = fn(&mut Log) -> &mut Log;
        let stories: [(Story, &str); 14] = [
            (|log| log.by(2).succeed("a", &[], &[]).by(1).revoke(2), ""),
            (|log| log.by(3).push(note()).rotate(3, 4).by(4).push(note()), ""),
            (|log| log.rotate(1, 4).by(4).revoke(2), ""),
            (|log| log.by(4).push(note()), "has not admitted"),
            (|log| log.revoke(2).by(2).push(note()), "which event 3 rotated or revoked"),
            (|log| log.rotate(1, 4).push(note()), "which event 3 rotated or revoked"),
            (|log| log.by(3).succeed("a", &[], &[]), "lacks the role operator"),
            (|log| log.by(2).add(4, &[Role::Admin]), "lacks the role admin"),
            (|log| log.by(2).rotate(1, 4), "lacks the role admin"),
            (|log| log.revoke(2).add(2, &[Role::Operator]), "admitted before"),
            (|log| log.revoke(2).rotate(2, 4), "has ended already"),
            (|log| log.add(4, &[]), "no role"),
            (|log| log.add(4, &[Role::Admin]).revoke(1), "none with the role log"),
            (
                |log| log.change(|_| KeyRevoked::builder().keyid(key(2).public().id()).previous(1).build()),
                "the key event before it",
            ),
        ];
        for (number, (story, expected)) in stories.into_iter().enumerate() {
            let mut log = Log::new();
            let refusal = story(log.add(2, &[Role::Operator]).add(3, &[Role::Auditor])).check().err();
            let refusal = refusal.map(|(_, violation)| violation.to_string()).unwrap_or_default();
            assert!(
                refusal.contains(expected) && refusal.is_empty() == expected.is_empty(),
                "{number}: {refusal}"
            );
        }
    }

    #[test]
    fn a_checkpoint_needs_a_key_that_had_the_role_log_at_its_size() {
        let mut log = Log::new();
        log.add(2, &[Role::Operator]).rotate(1, 3).by(3).push(note());
        let rules = log.rules();
        let store = log.check().unwrap();
        let opens = |size, last_key_event, signer| {
            let checkpoint =
                Checkpoint { origin: "test".into(), head: TreeHead { size, root: [0; 32].into() } };
            let note = checkpoint.note(last_key_event).unwrap().sign("test", &key(signer)).unwrap();
            rules.open_checkpoint(&store, &note).unwrap().is_ok()
        };
        assert!(opens(1, 0, 1) && opens(2, 1, 1) && opens(3, 2, 3) && opens(4, 2, 3));
        assert!(!(opens(3, 2, 1) || opens(2, 1, 3) || opens(4, 2, 2) || opens(4, 1, 3) || opens(4, 0, 3)));
    }

    #[test]
    fn an_auditor_signs_verdicts_and_only_an_admin_adopts_a_spool() {
        let mut log = Log::new();
        log.add(2, &[Role::Operator]).add(3, &[Role::Auditor]).by(3).witness("a", replayed("1"));
        assert_eq!(log.refusal(), "");

        let entries = ObjectRef::of(ObjectType::File, b"");
        let adopted = SpoolAdopted::builder()
            .entries(entries)
            .events(0)
            .signers(Vec::new())
            .refusal("no")
            .objects(Vec::new());
        assert!(
            log.by(2)
                .push(Draft::witnessed(&adopted.build().into()))
                .refusal()
                .contains("lacks the role admin")
        );
    }

    #[test]
    fn an_auditor_cannot_sign_an_unknown_kind_as_if_stagelog_had_seen_it() {
        let mut log = Log::new();
        log.add(3, &[Role::Auditor])
            .by(3)
            .push(note())
            .rewrite_last(|event| event["asserted"] = false.into());
        assert!(log.refusal().contains("lacks the role operator"));
    }

    #[test]
    fn a_key_event_that_an_older_verifier_could_pass_over_is_refused() {
        let mut log = Log::new();
        log.add(2, &[Role::Operator]).rewrite_last(|event| event["critical"] = false.into());
        assert!(log.refusal().contains("is not critical"));
    }

    #[test]
    fn a_key_counts_from_the_event_after_its_admission_through_the_one_that_ends_it() {
        let mut log = Log::new();
        log.push(note()).add(2, &[Role::Operator]).by(2).push(note()).by(1).revoke(2);
        let mut store = log.check().unwrap();
        let rules = log.rules();
        let mut answer_at = |index| {
            let moved = Logged::read(index, log.entries[3].clone(), |_| None).unwrap();
            rules.check_signer(&mut store, &moved)
        };
        assert!(matches!(answer_at(1), Err(Violation::NotAdmitted(_))));
        assert!(answer_at(2).is_err());
        assert!(answer_at(3).is_ok() && answer_at(4).is_ok());
        assert!(matches!(answer_at(5), Err(Violation::Ended(_, 4))));
    }

    #[test]
    fn a_forged_signature_of_one_log_key_condemns_a_checkpoint_that_another_signed() {
        let mut log = Log::new();
        log.add(2, &[Role::Log]);
        let checkpoint = |size| {
            Checkpoint { origin: "test".into(), head: TreeHead { size, root: [0; 32].into() } }
                .note(1)
                .unwrap()
        };
        let sound = checkpoint(2).sign("test", &key(1)).unwrap().to_string();
        let of_another_text = checkpoint(3).sign("test", &key(2)).unwrap().to_string();
        let note = format!("{sound}{}\n", of_another_text.lines().last().unwrap()).parse().unwrap();
        assert_eq!(
            log.rules().open_checkpoint(&log.check().unwrap(), &note).unwrap(),
            Err(NoteError::BadSignature)
        );
    }
}

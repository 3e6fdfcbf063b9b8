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
    Logged, Store, StoreError,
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
    /// Whether it may sign the event at `index`, or the checkpoint of that size.
    pub fn counts_at(&self, index: u64) -> bool {
        (self.admitted < index || self.admitted == 0) && self.ended.is_none_or(|ended| index <= ended)
    }

    /// Whether it has a role, and has not ended.
    pub fn is(&self, role: Role) -> bool {
        self.ended.is_none() && self.roles.contains(&role)
    }
}

const MEMBERS: Table<Member> = Table::new(Space::Members);
/// The index of each event that changed the keys.
const KEY_EVENTS: Table<u64> = Table::new(Space::KeyEvents);

/// Each member as it was last read, with its stored bytes. Every event needs its signer, and to decode a key costs half
/// as much as to check a signature.
pub(super) type Decoded = Arc<Mutex<BTreeMap<KeyId, (Vec<u8>, Member)>>>;

impl Rules {
    /// The key with this id, if it was ever admitted.
    pub fn member(&self, store: &impl Store, key: KeyId) -> Result<Option<Member>, StoreError> {
        let Some(stored) = store.get(&Space::Members.key(&[key.as_bytes()]))? else {
            return Ok((key == self.founder_id).then(|| self.founding_member()));
        };
        let mut decoded = self.decoded.lock().unwrap();
        if decoded.get(&key).is_none_or(|(known, _)| *known != stored) {
            let member = Table::<Member>::decode(&stored)?;
            decoded.insert(key, (stored, member));
        }
        Ok(Some(decoded[&key].1.clone()))
    }

    /// Every key that was ever admitted, the oldest first.
    pub fn members(&self, store: &impl Store) -> Result<Vec<Member>, StoreError> {
        let mut members = MEMBERS.all(store)?;
        members.extend(members.iter().all(|member| member.admitted > 0).then(|| self.founding_member()));
        members.sort_by_key(|member| member.admitted);
        Ok(members)
    }

    /// The indices of the events that changed the keys.
    pub fn key_events(&self, store: &impl Store) -> Result<Vec<u64>, StoreError> {
        KEY_EVENTS.all(store)
    }

    fn founding_member(&self) -> Member {
        let (name, roles) = ("founder".to_owned(), Role::ALL.iter().copied().collect());
        Member { key: self.founder.key(), name, roles, admitted: 0, ended: None, successor: None }
    }

    /// The part of [`Rules::check`] that needs only the earlier key events: whether the signer may sign this
    /// event where it stands. A key event is folded into `store`. The signature must be by the key returned.
    pub fn check_signer(&self, store: &mut impl Store, logged: &Logged) -> Result<PublicKey, Violation> {
        let (event, index) = (logged.event(), logged.index());
        if event.ledger != self.ledger {
            return Err(Violation::OtherLedger(event.ledger));
        }
        let signer = self.member(store, event.keyid)?.filter(|signer| signer.admitted <= index);
        let signer = signer.ok_or(Violation::NotAdmitted(event.keyid))?;
        if !signer.counts_at(index) {
            return Err(signer
                .ended
                .map_or(Violation::NotAdmitted(event.keyid), |ended| Violation::Ended(event.keyid, ended)));
        }
        let sufficient: &[Role] = match logged.witnessed() {
            Some(Body::KeyRotated(rotated)) if rotated.from == event.keyid => Role::ALL,
            Some(body) if body.previous_key_event().is_some() => &[Role::Admin],
            Some(Body::SpoolAdopted(_)) => &[Role::Admin],
            Some(Body::StageReplayed(_) | Body::PreflightChecked(_)) => &[Role::Operator, Role::Auditor],
            None if event.asserted => &[Role::Operator, Role::Auditor],
            _ => &[Role::Operator],
        };
        if !sufficient.iter().any(|role| signer.roles.contains(role)) {
            return Err(Violation::LacksRole(event.keyid, sufficient[0]));
        }
        if let Some((body, previous)) =
            logged.witnessed().and_then(|body| Some((body, body.previous_key_event()?)))
        {
            // Were it not critical, an older verifier would pass over it, and accept a revoked key.
            if !event.critical || event.detached || previous != self.key_events(store)?.pop().unwrap_or(0) {
                return Err(Violation::BadKeyChange(
                    "is not critical, or does not name the key event before it",
                ));
            }
            self.change_keys(store, index, body)?;
        }
        Ok(signer.key)
    }

    fn change_keys(&self, store: &mut impl Store, index: u64, body: &Body) -> Result<(), Violation> {
        let current = |key| {
            let member = self.member(store, key)?.filter(|member| member.ended.is_none());
            member.ok_or(Violation::BadKeyChange("ends a key that was never admitted, or has ended already"))
        };
        let admit = |key, name: &String, roles: &BTreeSet<Role>| {
            let (name, roles) = (name.clone(), roles.clone());
            Member { key, name, roles, admitted: index, ended: None, successor: None }
        };
        let (ended, admitted) = match body {
            Body::KeyAdded(added) => (None, Some(admit(added.key, &added.name, &added.roles))),
            Body::KeyRotated(rotated) => {
                let old = current(rotated.from)?;
                let new = admit(rotated.to, &old.name, &old.roles);
                (Some(Member { successor: Some(rotated.to.id()), ..old }), Some(new))
            }
            Body::KeyRevoked(revoked) => (Some(current(revoked.keyid)?), None),
            _ => (None, None),
        };
        if let Some(new) = &admitted
            && (new.roles.is_empty() || self.member(store, new.key.id())?.is_some())
        {
            return Err(Violation::BadKeyChange(
                "admits a key with no role, or one that was admitted before",
            ));
        }
        for member in ended.map(|old| Member { ended: Some(index), ..old }).into_iter().chain(admitted) {
            MEMBERS.put(store, &[member.key.id().as_bytes()], &member);
        }
        let members = self.members(store)?;
        if ![Role::Admin, Role::Log].iter().all(|&role| members.iter().any(|member| member.is(role))) {
            return Err(Violation::BadKeyChange(
                "leaves no key with the role admin, or none with the role log",
            ));
        }
        KEY_EVENTS.put(store, &[&index.to_be_bytes()], &index);
        Ok(())
    }

    /// The head that `note` signs, if a key that had the role `log` at that size did, and it names the last key
    /// event. `store` must hold the key events up to there, and may hold later ones.
    pub fn open_checkpoint(
        &self,
        store: &impl Store,
        note: &Note,
    ) -> Result<Result<TreeHead, NoteError>, StoreError> {
        let (members, key_events) = (self.members(store)?, self.key_events(store)?);
        Ok(Checkpoint::claimed(note).and_then(|Checkpoint { head, .. }| {
            let signers = members
                .iter()
                .filter(|member| member.roles.contains(&Role::Log) && member.counts_at(head.size));
            let mut opened = Err(NoteError::Unsigned);
            for signer in signers {
                let key =
                    VerifierKey::new(self.founder.name(), signer.key).expect("the founder has that name");
                match Checkpoint::open(note, &key) {
                    Err(NoteError::Unsigned) => {}
                    signed => opened = Ok(signed?.head),
                }
            }
            let last = key_events.into_iter().rfind(|&index| index < head.size).unwrap_or(0);
            match opened {
                Ok(_) if Checkpoint::claimed_key_event(note) != last => {
                    Err(NoteError::Malformed("it does not name the last event that changed the keys"))
                }
                opened => opened,
            }
        }))
    }
}

#[cfg(test)]
mod tests {
    use ledger_schema::{
        Draft, PrivateKey,
        body::{KeyAdded, KeyRevoked, KeyRotated},
    };

    use super::*;
    use crate::testing::{Log, note};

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
        let rules = Rules::founded_by(&Logged::read(0, log.entries[0].clone(), |_| None).unwrap()).unwrap();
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
}

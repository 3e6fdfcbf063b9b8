//! A ledger's keys, from its key events alone.

use ledger_schema::{Checkpoint, Entry, KeyId, PrivateKey, PublicKey, body::Role};
use stagelog_replay::{
    Logged, MemoryStore, Store,
    rules::{Member, Rules},
};

use super::{
    SignedCheckpoint,
    damage::{self, LogDamage},
    error::SignerError,
};
use crate::base::error::Result;

/// The rules of a ledger, with a state in memory that holds at least its key events.
pub struct Keyring {
    pub rules: Rules,
    pub store: MemoryStore,
}

impl Keyring {
    /// Follows the key events back from the one that a checkpoint names, and then checks that checkpoint.
    /// `entry` returns the entry at an index, and must have shown that the checkpoint covers it.
    pub fn of(checkpoint: &SignedCheckpoint, entry: impl FnMut(u64) -> Result<Entry>) -> Result<Self> {
        let events = key_events(checkpoint, entry)?;
        let rules = Rules::founded_by(&events[0]).map_err(|violation| damage::broken_rule(0, violation))?;
        let mut keyring = Self { rules, store: MemoryStore::default() };
        for logged in &events {
            keyring.check(logged)?;
        }
        checkpoint.check(&keyring.rules, &keyring.store)?;
        Ok(keyring)
    }

    /// Checks an event's signer and signature, and folds it if it changes the keys.
    pub fn check(&mut self, logged: &Logged) -> Result<()> {
        let key = self.signer(logged)?;
        if logged.entry().is_signed_by(&key) { Ok(()) } else { Err(damage::forged(logged.index())) }
    }

    /// Like [`Self::check`], but the signature is left to the caller. Returns the key that must have made it.
    pub fn signer(&mut self, logged: &Logged) -> Result<PublicKey> {
        let key = self.rules.check_signer(&mut self.store, logged);
        key.map_err(|violation| damage::broken_rule(logged.index(), violation))
    }

    pub fn member(&self, key: KeyId) -> Option<Member> {
        self.rules.member(&self.store, key).expect("memory does not fail")
    }

    pub fn members(&self) -> Vec<Member> {
        self.rules.members(&self.store).expect("memory does not fail")
    }
}

/// Returns event 0 and the key events that lead from it to `checkpoint`, the oldest first. None is checked.
fn key_events(
    checkpoint: &SignedCheckpoint,
    mut entry: impl FnMut(u64) -> Result<Entry>,
) -> Result<Vec<Logged>> {
    let mut events = Vec::new();
    let mut index = Checkpoint::claimed_key_event(&checkpoint.note);
    loop {
        if index >= checkpoint.head.size {
            return Err(LogDamage::NotAKeyEvent { index }.into());
        }
        // A key event never has a detached body, so none is fetched.
        let logged = Logged::read(index, entry(index)?, |_| None)
            .map_err(|violation| damage::broken_rule(index, violation))?;
        let previous = logged.witnessed().and_then(|body| body.previous_key_event());
        events.push(logged);
        match previous {
            // Each step goes back, so the walk ends even in a forged log.
            Some(previous) if previous < index => index = previous,
            _ if index == 0 => break,
            _ => return Err(LogDamage::NotAKeyEvent { index }.into()),
        }
    }
    events.reverse();
    Ok(events)
}

/// Returns those of `keys` that are to sign the checkpoint of `size`, each once. Fails unless one of them has the
/// role `log` at that size.
///
/// A key that had the role at `previous_size` signs once more, so that whoever knows only that key sees it hand
/// over.
pub fn log_keys<'a>(
    rules: &Rules,
    store: &impl Store,
    keys: &[&'a PrivateKey],
    previous_size: u64,
    size: u64,
) -> Result<Vec<&'a PrivateKey>> {
    let mut signers: Vec<&PrivateKey> = Vec::new();
    let mut has_current_signer = false;
    for &key in keys {
        let Some(member) = rules.member(store, key.public().id())? else { continue };
        let is_repeat = signers.iter().any(|signer| signer.public() == key.public());
        if is_repeat || !member.roles.contains(&Role::Log) {
            continue;
        }
        if member.counts_at(size) {
            has_current_signer = true;
            signers.push(key);
        } else if member.counts_at(previous_size) {
            signers.push(key);
        }
    }
    if !has_current_signer {
        return Err(SignerError::NoLogKey.into());
    }
    Ok(signers)
}

#[cfg(test)]
mod tests {
    use ledger_schema::{Draft, body::KeyRevoked};

    use super::*;
    use crate::store::ledger::testing::{self, TestLedger};

    fn keyring_of(test: &TestLedger, checkpoint: &SignedCheckpoint) -> Result<Keyring> {
        let lines = test.lines();
        Keyring::of(checkpoint, |index| Ok(Entry::parse(lines[index as usize].as_bytes()).unwrap()))
    }

    #[test]
    fn a_checkpoint_must_name_a_key_event_that_it_covers() {
        let test = TestLedger::with_events(2);
        let member = test.add_key(1, &[Role::Operator]);
        assert!(keyring_of(&test, &test.checkpoint()).unwrap().member(member.public().id()).is_some());

        for named in [1, 3] {
            let checkpoint = test.sign_checkpoint(test.checkpoint().head, named, &test.founder);
            let error = keyring_of(&test, &checkpoint).err().unwrap();
            assert!(matches!(error.fact(), Some(LogDamage::NotAKeyEvent { index }) if *index == named));
        }
    }

    #[test]
    fn a_forged_key_event_cannot_lead_the_walk_in_a_circle() {
        let test = TestLedger::with_events(4);
        let checkpoint = test.sign_checkpoint(test.checkpoint().head, 2, &test.founder);
        for previous in [2, 3] {
            let revoked =
                KeyRevoked::builder().keyid(testing::key(1).public().id()).previous(previous).build();
            let mut forged = test.sign(&test.founder, vec![Draft::witnessed(&revoked.into())]);

            let result =
                Keyring::of(&checkpoint, |_| Ok(forged.pop().expect("the walk stops at the forgery")));

            assert!(matches!(result.err().unwrap().fact(), Some(LogDamage::NotAKeyEvent { index: 2 })));
        }
    }

    #[test]
    fn a_revoked_log_key_signs_the_handover_but_cannot_sign_alone() {
        let test = TestLedger::with_events(1);
        let old = test.add_key(1, &[Role::Log]);
        test.revoke_key(&old);
        let Keyring { rules, store } = keyring_of(&test, &test.checkpoint()).unwrap();

        let keys = [&old, &test.founder, &test.founder, &testing::key(9)];
        assert_eq!(log_keys(&rules, &store, &keys, 2, 3).unwrap().len(), 2);
        assert_eq!(log_keys(&rules, &store, &keys, 3, 3).unwrap().len(), 1);
        let error = log_keys(&rules, &store, &[&old], 2, 3).unwrap_err();
        assert!(matches!(error.fact(), Some(SignerError::NoLogKey)));
    }
}

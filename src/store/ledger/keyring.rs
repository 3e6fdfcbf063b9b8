//! A ledger's keys, from its key events alone.

use ledger_schema::{Checkpoint, Entry, KeyId, PrivateKey, PublicKey, body::Role};
use stagelog_replay::{
    Logged, MemoryStore, Store,
    rules::{Member, Rules},
};

use super::{SignedCheckpoint, damage};
use crate::base::error::{Error, Result};

pub struct Keyring {
    pub rules: Rules,
    pub store: MemoryStore,
}

impl Keyring {
    /// Follows the key events back from the one that a checkpoint names, and then checks that checkpoint.
    /// `entry` gives the entry at an index, and must have shown that the checkpoint covers it.
    pub fn of(claim: &SignedCheckpoint, mut entry: impl FnMut(u64) -> Result<Entry>) -> Result<Self> {
        let (mut events, mut next) = (Vec::new(), Some(Checkpoint::claimed_key_event(&claim.note)));
        while let Some(index) = next {
            let not_one = || Error::damaged(format!("event {index} is named as a key event, and is none"));
            let logged = (index < claim.head.size).then(|| entry(index)).ok_or_else(not_one)??;
            let logged = Logged::read(index, logged, |_| None)
                .map_err(|violation| damage::broken_rule(index, violation))?;
            next = logged
                .witnessed()
                .and_then(|body| body.previous_key_event())
                .filter(|&previous| previous < index);
            if next.is_none() && index > 0 {
                return Err(not_one());
            }
            events.push(logged);
        }
        let first = events.last().expect("the walk ends at event 0");
        let rules = Rules::founded_by(first).map_err(|violation| damage::broken_rule(0, violation))?;
        let mut keyring = Self { rules, store: MemoryStore::default() };
        events.iter().rev().try_for_each(|logged| keyring.check(logged))?;
        claim.check(&keyring.rules, &keyring.store).map(|_| keyring)
    }

    /// Checks an event's signer and signature, and folds it if it changes the keys.
    pub fn check(&mut self, logged: &Logged) -> Result<()> {
        let key = self.signer(logged)?;
        if logged.entry().is_signed_by(&key) { Ok(()) } else { Err(damage::forged(logged.index())) }
    }

    /// Like [`Self::check`], but the signature is left to the caller.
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

/// Those of `keys` that are to sign the checkpoint of `size`. One that had the role `log` at the size `before`
/// signs once more, so that whoever knows only that key sees it hand over.
pub fn log_keys<'a>(
    rules: &Rules,
    store: &impl Store,
    keys: &[&'a PrivateKey],
    [before, size]: [u64; 2],
) -> Result<Vec<&'a PrivateKey>> {
    let (mut signers, mut is_valid) = (Vec::<&PrivateKey>::new(), false);
    for &key in keys {
        let member =
            rules.member(store, key.public().id())?.filter(|member| member.roles.contains(&Role::Log));
        let Some(member) = member.filter(|_| signers.iter().all(|other| other.public() != key.public()))
        else {
            continue;
        };
        is_valid |= member.counts_at(size);
        signers.extend((member.counts_at(size) || member.counts_at(before)).then_some(key));
    }
    if is_valid {
        return Ok(signers);
    }
    Err(Error::damaged("no key that was given has the role log, which it takes to sign the checkpoint")
        .old_hint(
            "name one that has with --log-key or STAGELOG_LOG_KEY; `stagelog key list` shows the roles",
        ))
}

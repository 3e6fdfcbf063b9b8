//! Signs the events of a run, and appends them.

use std::{ops::Range, sync::Mutex};

use ledger_schema::{Chain, Draft, Entry, ObjectType, PrivateKey, RunId, body::Role, merkle::TreeHead};
use rayon::prelude::*;
use stagelog_replay::rules::Member;

use super::{
    Ledger, Locked, Remote,
    error::{LedgerAppendError, SignerError},
    keyring,
};
use crate::{
    base::{
        error::{ErrorKind, Result},
        os,
    },
    store::keys::Key,
};

/// Fewer signatures than this are not worth handing to another core.
const SMALLEST_SIGNING_BATCH: usize = 64;

/// Appends the events of one run. Threads may share it.
pub struct Writer<'a> {
    ledger: &'a Ledger,
    key: Key,
    log_keys: Vec<Key>,
    run: RunId,
    /// The chain that the next event extends. An append takes it out, and puts it back only if it succeeds. The
    /// events of a failed append may or may not be in the log, so nothing can safely follow them.
    chain: Mutex<Option<Chain>>,
}

impl<'a> Writer<'a> {
    /// Refuses a ledger that cannot be written, and a key that has none of `roles` in it. Of `key` and `log_keys`,
    /// all that have the role `log` sign the checkpoints, and one must.
    pub fn new(ledger: &'a Ledger, key: Key, log_keys: Vec<Key>, roles: &[Role]) -> Result<Self> {
        ledger.check_writable()?;
        let writer = Self { ledger, key, log_keys, run: os::random().into(), chain: Mutex::default() };
        ledger.locked(|locked| writer.check_keys(locked, roles))?;
        Ok(writer)
    }

    fn check_keys(&self, locked: &mut Locked<'_>, roles: &[Role]) -> Result<()> {
        let id = self.key.private.public().id();
        // The event that admits this key may lie in an interrupted append.
        if locked.member(id)?.is_none()
            && let Err(error) = locked.recover(&self.private_keys())
            // Whatever the ledger holds against these keys, the checks below say it better.
            && error.kind() != ErrorKind::Damaged
        {
            return Err(error);
        }
        check_member(locked.member(id)?, &self.key, roles)?;

        // An admin needs no log key yet, because a change of keys may itself admit the one that signs its checkpoint.
        if roles != [Role::Admin] && !self.ledger.is_indirect() {
            let size = locked.index.size();
            keyring::log_keys(&locked.rules, &locked.index, &self.private_keys(), size, size)?;
        }
        Ok(())
    }

    /// Has the events belong to `run`. This is for a process that does part of another's run.
    pub fn in_run(self, run: RunId) -> Self {
        Self { run, ..self }
    }

    /// Returns all keys that might sign a checkpoint.
    fn private_keys(&self) -> Vec<&PrivateKey> {
        [&self.key].into_iter().chain(&self.log_keys).map(|key| &key.private).collect()
    }

    pub fn ledger(&self) -> &'a Ledger {
        self.ledger
    }

    pub fn key(&self) -> &Key {
        &self.key
    }

    pub fn run(&self) -> RunId {
        self.run
    }

    /// Appends the drafts at consecutive indices, and returns those.
    ///
    /// When it returns, they survive a power cut. If it fails, the first of them may be in the log.
    pub fn append(&self, drafts: Vec<Draft>) -> Result<Range<u64>> {
        let drafts = self.store_long_bodies(drafts)?;
        self.sign_and_append(|_| Ok([Ok(drafts)]))
    }

    /// Completes an append that was interrupted, if there is one. Every append does that first, so this appends
    /// nothing.
    pub fn recover(&self) -> Result<()> {
        self.append(Vec::new())?;
        Ok(())
    }

    /// Like [`Self::append`], for more drafts than memory holds. The events of a group share one sync. For a
    /// server, all groups are signed first, and so must fit into memory after all.
    pub fn append_groups(&self, groups: impl Iterator<Item = Result<Vec<Draft>>>) -> Result<Range<u64>> {
        // Bodies are stored under the ledger's lock. `gc` takes the store's lock before that one, so this must too.
        let _store_lock = self.ledger.objects.share()?;
        self.sign_and_append(|_| Ok(groups.map(|drafts| self.store_long_bodies(drafts?))))
    }

    /// Like [`Self::append`], for drafts that depend on what is in the log. `derive` reads the log and makes
    /// the drafts, and no other event can come between what it read and them.
    pub fn append_derived(
        &self,
        derive: impl FnOnce(&Locked<'_>) -> Result<Vec<Draft>>,
    ) -> Result<Range<u64>> {
        // Bodies are stored under the ledger's lock. `gc` takes the store's lock before that one, so this must too.
        let _store_lock = self.ledger.objects.share()?;
        self.sign_and_append(|locked| {
            let drafts = derive(locked)?;
            Ok([self.store_long_bodies(drafts)])
        })
    }

    /// Has the next event start a chain, and so name the latest checkpoint as seen.
    pub fn end_chain(&self) {
        *self.chain.lock().unwrap() = None;
    }

    /// Detaches each body that is too long for an entry, and stores it durably as an object.
    fn store_long_bodies(&self, mut drafts: Vec<Draft>) -> Result<Vec<Draft>> {
        let batch = self.ledger.objects.batch();
        for draft in &mut drafts {
            if let Some(body) = draft.detach() {
                batch.put_bytes(ObjectType::File, &body)?;
            }
        }
        batch.commit()?;
        Ok(drafts)
    }

    /// Does the work of [`Self::deliver`] for a ledger that has no server.
    pub(super) fn deliver_here(&self, entries: Vec<Entry>) -> Result<Range<u64>> {
        self.ledger.locked(|locked| {
            locked.recover(&self.private_keys())?;
            let first = locked.size();
            let checked = locked.with_signers(vec![entries])?.check();
            let mut receipts = locked.admit(checked, &self.private_keys())?;
            receipts.remove(0)?;
            Ok(first..locked.size())
        })
    }

    /// Signs all groups against the server's latest checkpoint, and then sends them.
    pub(super) fn append_through_server<G>(
        &self,
        remote: &Remote,
        groups: impl FnOnce(&Locked<'_>) -> Result<G>,
    ) -> Result<Range<u64>>
    where
        G: IntoIterator<Item = Result<Vec<Draft>>>,
    {
        // This is held throughout, so that the threads of a run send their events in the order of the chain.
        let mut kept_chain = self.chain.lock().unwrap();
        let mut entries = Vec::new();
        let chain = self.ledger.locked(|locked| {
            locked.follow(remote)?;
            let groups = groups(locked)?;
            let mut chain = kept_chain.take().unwrap_or_else(|| self.start_chain(locked));
            for drafts in groups {
                entries.extend(self.sign(&mut chain, locked.signed_head, drafts?)?);
            }
            Ok(chain)
        })?;
        // An upload can take hours, so the mirror's lock is not held over it.
        let first = self.ledger.send(remote, &entries)?.start;
        *kept_chain = Some(chain);
        Ok(first..first + entries.len() as u64)
    }

    /// Signs and appends all groups under one hold of the lock, so that no other event comes between them.
    pub(super) fn append_here<G>(&self, groups: impl FnOnce(&Locked<'_>) -> Result<G>) -> Result<Range<u64>>
    where
        G: IntoIterator<Item = Result<Vec<Draft>>>,
    {
        let mut kept_chain = self.chain.lock().unwrap();
        self.ledger.locked(|locked| {
            // What a dead writer left comes first, so that the drafts are derived from the whole log.
            locked.recover(&self.private_keys())?;
            let groups = groups(locked)?;
            let mut chain = kept_chain.take().unwrap_or_else(|| self.start_chain(locked));
            let first = locked.size();
            if let Err(error) = self.write_groups(locked, &mut chain, groups.into_iter()) {
                return Err(match locked.size() - first {
                    0 => error,
                    done => error.at(format_args!("only the first {done} events were appended")),
                });
            }
            *kept_chain = Some(chain);
            Ok(first..locked.size())
        })
    }

    /// Writes one group while the other cores sign the next.
    fn write_groups(
        &self,
        locked: &mut Locked<'_>,
        chain: &mut Chain,
        mut groups: impl Iterator<Item = Result<Vec<Draft>>>,
    ) -> Result<()> {
        let seen = locked.signed_head;
        let first_group = groups.next().transpose()?.unwrap_or_default();
        let mut signed = self.sign(chain, seen, first_group)?;
        for drafts in groups {
            let drafts = drafts?;
            let mut signed_next = Ok(Vec::new());
            rayon::in_place_scope(|scope| {
                scope.spawn(|_| signed_next = self.sign(chain, seen, drafts));
                locked.append(signed, &self.private_keys())
            })?;
            signed = signed_next?;
        }
        locked.append(signed, &self.private_keys())
    }

    fn start_chain(&self, locked: &mut Locked<'_>) -> Chain {
        let id = os::random().into();
        // No event can have an id that was just drawn. To say so spares the rules a look-up in the index.
        locked.rules.expect_chain(&mut locked.index, id);
        Chain::new(locked.rules.ledger(), self.run, id, self.key.private.public().id())
    }

    /// Links the drafts into `chain` one by one, and then signs them on all cores. `seen` is the latest checkpoint.
    fn sign(&self, chain: &mut Chain, seen: TreeHead, drafts: Vec<Draft>) -> Result<Vec<Entry>> {
        let time = os::now();
        let mut events = Vec::with_capacity(drafts.len());
        for draft in drafts {
            events.push(
                chain.link(draft, time, || seen).map_err(|cause| LedgerAppendError::BadDraft { cause })?,
            );
        }
        let key = &self.key.private;
        Ok(events.into_par_iter().with_min_len(SMALLEST_SIGNING_BATCH).map(|event| event.sign(key)).collect())
    }
}

/// Refuses a key unless it is that of a `member` who still has one of `roles`.
fn check_member(member: Option<Member>, key: &Key, roles: &[Role]) -> Result<(), SignerError> {
    let path = key.path.clone();
    let Some(member) = member else { return Err(SignerError::NotAdmitted { path }) };
    if roles.iter().any(|&role| member.is(role)) {
        return Ok(());
    }
    match member.ended {
        Some(event) if member.successor.is_some() => Err(SignerError::Rotated { path, event }),
        Some(event) => Err(SignerError::Revoked { path, event }),
        None => Err(SignerError::LacksRole { path, role: roles[0] }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        base::error::Error,
        store::ledger::testing::{self, TestLedger},
    };

    fn refusal(test: &TestLedger, key: &PrivateKey) -> Error {
        let key = Key { private: key.clone(), path: "key".into() };
        Writer::new(&test.ledger, key, Vec::new(), &[Role::Operator]).err().unwrap()
    }

    #[test]
    fn a_writer_needs_a_current_key_with_its_role_and_a_log_key() {
        let test = TestLedger::with_events(1);
        let auditor = test.add_key(1, &[Role::Auditor]);
        let operator = test.add_key(2, &[Role::Operator]);
        assert!(matches!(refusal(&test, &testing::key(9)).fact(), Some(SignerError::NotAdmitted { .. })));
        assert!(matches!(refusal(&test, &auditor).fact(), Some(SignerError::LacksRole { .. })));
        assert!(matches!(refusal(&test, &operator).fact(), Some(SignerError::NoLogKey)));
        test.revoke_key(&operator);
        assert!(matches!(refusal(&test, &operator).fact(), Some(SignerError::Revoked { event: 3, .. })));
    }
}

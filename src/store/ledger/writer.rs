//! Signing events and appending them.

use std::{ops::Range, sync::Mutex};

use ledger_schema::{Chain, Draft, Entry, ObjectType, PrivateKey, RunId, body::Role, merkle::TreeHead};
use rayon::prelude::*;
use stagelog_replay::rules::Member;

use super::{Ledger, Locked, keyring};
use crate::{
    base::{
        error::{Error, Exit, Result},
        os,
    },
    store::keys::Key,
};

/// Appends the events of one run. Threads may share it.
pub struct Writer<'a> {
    ledger: &'a Ledger,
    key: Key,
    log_keys: Vec<Key>,
    run: RunId,
    /// Started at the first append, and again after one fails: its events may or may not be in the
    /// log, so nothing can safely follow them.
    chain: Mutex<Option<Chain>>,
}

impl<'a> Writer<'a> {
    /// Refuses a ledger that cannot be written, and a key that has none of `roles` in it. Of `key` and
    /// `log_keys`, all that have the role `log` sign the checkpoints, and one must.
    pub fn new(ledger: &'a Ledger, key: Key, log_keys: Vec<Key>, roles: &[Role]) -> Result<Self> {
        ledger.check_writable()?;
        let writer = Self { ledger, key, log_keys, run: os::random().into(), chain: Mutex::default() };
        ledger.locked(|locked| {
            let id = writer.key.private.public().id();
            if locked.member(id)?.is_none() {
                // The event that admits it may lie in an interrupted append.
                locked
                    .recover(&writer.keys())
                    .or_else(|error| if error.exit == Exit::Damaged { Ok(()) } else { Err(error) })?;
            }
            check_member(locked.member(id)?, &writer.key, roles)?;
            // A change of keys may itself admit the one that signs its checkpoint.
            let size = locked.index.size();
            let signers = (roles != [Role::Admin] && !ledger.is_indirect())
                .then(|| keyring::log_keys(&locked.rules, &locked.index, &writer.keys(), [size; 2]));
            signers.transpose().map(drop)
        })?;
        Ok(writer)
    }

    /// For a process that does part of another's run.
    pub fn in_run(self, run: RunId) -> Self {
        Self { run, ..self }
    }

    fn keys(&self) -> Vec<&PrivateKey> {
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

    /// Appends the drafts side by side, and returns their indices.
    ///
    /// When it returns, they survive a power cut. If it fails, the first of them may be in the log.
    pub fn append(&self, drafts: Vec<Draft>) -> Result<Range<u64>> {
        let drafts = self.detached(drafts)?;
        self.append_locked(|_| Ok([Ok(drafts)]))
    }

    /// Like [`Self::append`], for more than memory holds, unless they go to a server. The events of a group share one sync.
    pub fn append_groups(&self, groups: impl Iterator<Item = Result<Vec<Draft>>>) -> Result<Range<u64>> {
        let _before_the_ledgers_lock = self.ledger.objects.share()?;
        self.append_locked(|_| Ok(groups.map(|drafts| self.detached(drafts?))))
    }

    /// Like [`Self::append`], for drafts that hold only of the log as `derive` is shown it.
    pub fn append_derived(
        &self,
        derive: impl FnOnce(&Locked<'_>) -> Result<Vec<Draft>>,
    ) -> Result<Range<u64>> {
        let _before_the_ledgers_lock = self.ledger.objects.share()?;
        self.append_locked(|locked| Ok([self.detached(derive(locked)?)]))
    }

    /// Appends entries that were signed elsewhere, all or none. Those that the log has are passed over.
    pub fn deliver(&self, entries: Vec<Entry>) -> Result<Range<u64>> {
        if let Some(remote) = &self.ledger.remote {
            return self.ledger.send(remote, &entries);
        }
        self.ledger.locked(|locked| {
            locked.recover(&self.keys())?;
            let (first, checked) = (locked.size(), locked.with_signers(vec![entries])?.check());
            locked.admit(checked, &self.keys())?.remove(0).map(|_| first..locked.size())
        })
    }

    /// The next event starts a chain, and so names the latest checkpoint as seen.
    pub fn end_chain(&self) {
        self.chain.lock().unwrap().take();
    }

    fn detached(&self, mut drafts: Vec<Draft>) -> Result<Vec<Draft>> {
        let batch = self.ledger.objects.batch();
        for body in drafts.iter_mut().filter_map(Draft::detach) {
            batch.put_bytes(ObjectType::File, &body)?;
        }
        batch.commit().map(|()| drafts)
    }

    fn append_locked<G: IntoIterator<Item = Result<Vec<Draft>>>>(
        &self,
        groups: impl FnOnce(&Locked<'_>) -> Result<G>,
    ) -> Result<Range<u64>> {
        let mut slot = self.chain.lock().unwrap();
        if let Some(remote) = &self.ledger.remote {
            // An upload can take hours, so the mirror's lock is not held over it.
            let (chain, entries) = self.ledger.locked(|locked| {
                locked.follow(remote)?;
                let (groups, mut chain, mut entries) =
                    (groups(locked)?, self.take_chain(&mut slot, locked), Vec::new());
                for drafts in groups {
                    entries.extend(self.sign(&mut chain, locked.signed, drafts?)?);
                }
                Ok((chain, entries))
            })?;
            let first = self.ledger.send(remote, &entries)?.start;
            *slot = Some(chain);
            return Ok(first..first + entries.len() as u64);
        }
        self.ledger.locked(|locked| {
            locked.recover(&self.keys())?;
            let (groups, mut chain) = (groups(locked)?, self.take_chain(&mut slot, locked));
            let first = locked.size();
            self.write(locked, &mut chain, groups.into_iter()).map_err(|error| {
                match locked.size() - first {
                    0 => error,
                    done => error.at(format_args!("only the first {done} events were appended")),
                }
            })?;
            *slot = Some(chain);
            Ok(first..locked.size())
        })
    }

    /// One group is written while the other cores sign the next.
    fn write(
        &self,
        locked: &mut Locked<'_>,
        chain: &mut Chain,
        mut groups: impl Iterator<Item = Result<Vec<Draft>>>,
    ) -> Result<()> {
        let seen = locked.signed;
        let mut signed = self.sign(chain, seen, groups.next().transpose()?.unwrap_or_default())?;
        for drafts in groups {
            let (drafts, mut next) = (drafts?, Ok(Vec::new()));
            rayon::in_place_scope(|scope| {
                scope.spawn(|_| next = self.sign(chain, seen, drafts));
                locked.append(signed, &self.keys())
            })?;
            signed = next?;
        }
        locked.append(signed, &self.keys())
    }

    fn take_chain(&self, slot: &mut Option<Chain>, locked: &mut Locked<'_>) -> Chain {
        slot.take().unwrap_or_else(|| {
            let id = os::random().into();
            locked.rules.expect_chain(&mut locked.index, id);
            Chain::new(locked.rules.ledger(), self.run, id, self.key.private.public().id())
        })
    }

    fn sign(&self, chain: &mut Chain, seen: TreeHead, drafts: Vec<Draft>) -> Result<Vec<Entry>> {
        let (time, key) = (os::now(), &self.key.private);
        let events =
            drafts.into_iter().map(|draft| chain.link(draft, time, || seen).map_err(Error::bad_input));
        Ok(events
            .collect::<Result<Vec<_>>>()?
            .into_par_iter()
            .with_min_len(64)
            .map(|event| event.sign(key))
            .collect())
    }
}

fn check_member(member: Option<Member>, key: &Key, roles: &[Role]) -> Result<()> {
    let path = key.path.display();
    Err(match member {
        Some(member) if roles.iter().any(|&role| member.is(role)) => return Ok(()),
        Some(Member { ended: Some(ended), successor, .. }) => {
            let verb = if successor.is_some() { "rotated" } else { "revoked" };
            Error::damaged(format!("the key at {path} was {verb} by event {ended}"))
                .old_hint("name a key that counts with --key or STAGELOG_KEY; `stagelog key list` shows them")
        }
        Some(_) => Error::damaged(format!("the key at {path} lacks the role {}", roles[0]))
            .old_hint("name a key that has it with --key or STAGELOG_KEY; `stagelog key list` shows the roles"),
        None => Error::damaged(format!("this ledger has not admitted the key at {path}")).old_hint(
            "name another with --key or STAGELOG_KEY, have an admin run `stagelog key add`, or start a ledger of your own with --ledger",
        ),
    })
}

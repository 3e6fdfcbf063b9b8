//! Signing events and appending them.

use std::{ops::Range, sync::Mutex};

use ledger_schema::{Chain, Draft, ObjectType, RunId};
use rayon::prelude::*;
use stagelog_replay::rules::Rules;

use super::{Ledger, Locked};
use crate::{
    error::{Error, Result},
    keys::Key,
    os,
};

/// How many events share one sync.
const GROUP: usize = 16_384;

/// Appends the events of one run. Threads may share it.
pub struct Writer<'a> {
    ledger: &'a Ledger,
    key: Key,
    run: RunId,
    /// Started at the first append, and again after one fails: its events may or may not be in the
    /// log, so nothing can safely follow them.
    chain: Mutex<Option<Chain>>,
}

impl<'a> Writer<'a> {
    /// Refuses a ledger that cannot be written, and a key that it has not admitted.
    pub fn new(ledger: &'a Ledger, key: Key) -> Result<Self> {
        ledger.check_writable()?;
        check_admitted(&ledger.rules()?, &key)?;
        Ok(Self { ledger, key, run: os::random().into(), chain: Mutex::default() })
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
    pub fn append(&self, mut drafts: Vec<Draft>) -> Result<Range<u64>> {
        self.detach(&mut drafts)?;
        self.append_locked(|_| Ok(drafts))
    }

    /// Like [`Self::append`], for drafts that hold only of the log as `derive` is shown it.
    pub fn append_derived(
        &self,
        derive: impl FnOnce(&Locked<'_>) -> Result<Vec<Draft>>,
    ) -> Result<Range<u64>> {
        let _before_the_ledgers_lock = self.ledger.objects.share()?;
        self.append_locked(|locked| {
            let mut drafts = derive(locked)?;
            self.detach(&mut drafts).map(|()| drafts)
        })
    }

    /// The next event starts a chain, and so names the latest checkpoint as seen.
    pub fn end_chain(&self) {
        self.chain.lock().unwrap().take();
    }

    fn detach(&self, drafts: &mut [Draft]) -> Result<()> {
        let batch = self.ledger.objects.batch();
        for body in drafts.iter_mut().filter_map(Draft::detach) {
            batch.put_bytes(ObjectType::File, &body)?;
        }
        batch.commit()
    }

    fn append_locked(&self, drafts: impl FnOnce(&Locked<'_>) -> Result<Vec<Draft>>) -> Result<Range<u64>> {
        let mut slot = self.chain.lock().unwrap();
        self.ledger.locked(|locked| {
            locked.recover(&self.key.private)?;
            let mut drafts = drafts(locked)?.into_iter();
            let signer = self.key.private.public().id();
            let new_chain = || Chain::new(locked.rules.ledger(), self.run, os::random().into(), signer);
            let mut chain = slot.take().unwrap_or_else(new_chain);
            let first = locked.size();
            while drafts.len() > 0 {
                self.append_group(locked, &mut chain, drafts.by_ref().take(GROUP))?;
            }
            *slot = Some(chain);
            Ok(first..locked.size())
        })
    }

    fn append_group(
        &self,
        locked: &mut Locked<'_>,
        chain: &mut Chain,
        drafts: impl Iterator<Item = Draft>,
    ) -> Result<()> {
        let (time, key) = (os::now(), &self.key.private);
        let events = drafts.map(|draft| chain.link(draft, time, || locked.head).map_err(Error::bad_input));
        let events = events.collect::<Result<Vec<_>>>()?;
        locked.append(events.into_par_iter().with_min_len(64).map(|event| event.sign(key)).collect(), key)
    }
}

fn check_admitted(rules: &Rules, key: &Key) -> Result<()> {
    rules.admitted(key.private.public().id()).map(drop).ok_or_else(|| {
        Error::damaged(format!("this ledger has not admitted the key at {}", key.path.display())).hint(
            "name its founder's key with --key or STAGELOG_KEY, or start a ledger of your own with --ledger",
        )
    })
}

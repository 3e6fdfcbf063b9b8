//! The ledger while this process has the lock: sled is open, and agrees with the checkpoint.

use std::fs::{self, File};

use ledger_schema::{
    Entry, KeyId, Note, PrivateKey, PublicKey, StageName,
    body::PipelineDeclared,
    merkle::{Nodes, TreeHead},
};
use stagelog_replay::{
    Logged,
    history::{self, Stage},
    rules::{Member, Rules},
};

use super::{Claim, Ledger, checkpoint, index::Index, journal::Offset, keyring, seal::Seal, verify};
use crate::{
    error::{Doing as _, Error, Exit, Result},
    os::files,
    terminal,
};

/// How many events a rebuild holds in memory.
const REBUILD_BATCH: u64 = 16_384;

pub struct Locked<'a> {
    pub(super) ledger: &'a Ledger,
    pub(super) rules: Rules,
    pub(super) index: Index,
    /// What the checkpoint signs, and where in the journal that ends.
    pub(super) head: TreeHead,
    end: Offset,
    /// False once a write has failed half-way. The next command then starts from the journal.
    in_step: bool,
}

impl Ledger {
    /// Waits for the lock, and holds it while `work` runs.
    pub fn locked<T>(&self, work: impl FnOnce(&mut Locked<'_>) -> Result<T>) -> Result<T> {
        let lock = super::lock(self.cache())?;
        let mut locked = Locked::open(self, &lock)?;
        let result = work(&mut locked);
        let Locked { index, head, end, in_step, .. } = locked;
        if index.close().is_err() {
            Seal::spoil(self.cache());
        } else if in_step && let Err(error) = Seal::write(self.cache(), self.journal().folder(), head, end) {
            terminal::warn(format_args!("{error}; the next command will rebuild the sled log"));
        }
        result
    }

    /// Makes a new sled log from the journal, and seals it. The old one goes only once the journal
    /// has proved whole, because until then it may be the only good copy.
    pub(super) fn rebuild(&self, rules: &Rules, claim: &Claim, _lock: &File) -> Result<Offset> {
        let head = claim.head;
        let (fresh, path) = (self.cache().join("log.new"), self.cache().join("log"));
        files::if_present(fs::remove_dir_all(&fresh)).doing("remove", &fresh)?;
        let (mut index, mut end) = (Index::open(&fresh, 0)?, Offset::default());
        for line in self.journal().lines()?.take(head.size as usize) {
            let line = line?;
            if line.is_torn() {
                break;
            }
            let accepted = super::read(index.size(), &line.bytes, &self.objects)
                .and_then(|logged| accept_covered(rules, &mut index, &logged));
            accepted.map_err(|error| error.at(&line.place))?;
            end = line.end();
            if index.size() % REBUILD_BATCH == 0 {
                index.flush()?;
            }
        }
        if index.head() != head {
            return Err(verify::mismatch(index.size(), head));
        }
        claim.check(rules, &index)?;
        index.flush().and_then(|()| index.close())?;
        files::if_present(fs::remove_dir_all(&path))
            .and_then(|_| fs::rename(&fresh, &path))
            .doing("replace", &path)?;
        Seal::write(self.cache(), self.journal().folder(), head, end.clone())?;
        Ok(end)
    }

    /// Refuses a journal that lacks events which this folder is known to have held.
    fn check_holds(&self, known: TreeHead) -> Result<()> {
        let lines = self.journal().lines()?.map(|line| Ok(line?.bytes));
        if super::repair::head_of(lines, known.size)? == known {
            return Ok(());
        }
        Err(verify::lost(known))
    }
}

impl<'a> Locked<'a> {
    fn open(ledger: &'a Ledger, lock: &File) -> Result<Self> {
        let rules = ledger.rules()?;
        let claim = Claim::read(&ledger.folder)?;
        let head = claim.head;
        let (seal, path) = (Seal::read(ledger.cache()), ledger.cache().join("log"));
        let sealed = seal
            .as_ref()
            .filter(|seal| seal.head == head && seal.is_intact(ledger.cache(), ledger.journal().folder()));
        let opened = sealed.and_then(|seal| Some((Index::open(&path, head.size).ok()?, seal.end.clone())));
        let (index, end) = match opened.filter(|(index, _)| index.head() == head) {
            Some(opened) => opened,
            None => {
                // A checkpoint and journal that were rolled back together agree with each other.
                if let Some(seal) = seal.filter(|seal| seal.head != head) {
                    ledger.check_holds(seal.head)?;
                }
                if head.size > REBUILD_BATCH {
                    terminal::note(format_args!("indexing {} events from the journal", head.size));
                }
                let end = ledger.rebuild(&rules, &claim, lock)?;
                (Index::open(&path, head.size)?, end)
            }
        };
        claim.check(&rules, &index)?;
        Ok(Self { ledger, rules, index, head, end, in_step: true })
    }

    pub fn rules(&self) -> &Rules {
        &self.rules
    }

    /// The number of events.
    pub fn size(&self) -> u64 {
        self.head.size
    }

    /// The event at `index`, which must be below [`Self::size`].
    pub fn event(&self, index: u64) -> Result<Logged> {
        super::read(index, &self.index.line(index)?, &self.ledger.objects)
    }

    /// Its line.
    pub fn line(&self, index: u64) -> Result<Vec<u8>> {
        self.index.line(index)
    }

    /// Whether sled has failed, so that the lock must be let go.
    pub fn has_failed(&self) -> bool {
        self.index.has_failed()
    }

    pub fn checkpoint(&self) -> Result<Claim> {
        Claim::read(&self.ledger.folder)
    }

    /// Replaces the checkpoint by one with the same text and more signatures. False if the log has grown since.
    pub fn keep_cosigned(&self, claim: &Claim) -> Result<bool> {
        let is_current = claim.head == self.head;
        is_current
            .then(|| checkpoint::write(&self.ledger.folder, &claim.note))
            .transpose()
            .map(|_| is_current)
    }

    /// For proofs.
    pub fn tree(&self) -> &impl Nodes<Error = Error> {
        &self.index
    }

    pub fn member(&self, key: KeyId) -> Result<Option<Member>> {
        Ok(self.rules.member(&self.index, key)?)
    }

    pub fn members(&self) -> Result<Vec<Member>> {
        Ok(self.rules.members(&self.index)?)
    }

    pub fn key_events(&self) -> Result<Vec<u64>> {
        Ok(self.rules.key_events(&self.index)?)
    }

    /// What the folds have kept.
    pub fn state(&self) -> &impl stagelog_replay::Store {
        &self.index
    }

    pub fn stage(&self, name: &StageName) -> Result<Option<Stage>> {
        Ok(history::stage(&self.index, name)?)
    }

    pub fn stages(&self) -> Result<Vec<Stage>> {
        Ok(history::stages(&self.index)?)
    }

    pub fn pipelines(&self) -> Result<Vec<PipelineDeclared>> {
        Ok(history::pipelines(&self.index)?)
    }

    /// Appends entries that this process has just signed. When it returns, they are durable.
    pub(super) fn append(&mut self, entries: Vec<Entry>, keys: &[&PrivateKey]) -> Result<()> {
        let events = (self.size()..)
            .zip(entries)
            .map(|(index, entry)| super::resolve(index, entry, &self.ledger.objects));
        let events = events.collect::<Result<Vec<_>>>()?;
        for logged in &events {
            self.index.accept(&self.rules, logged).map_err(|error| match self.index.has_failed() {
                true => error,
                false => Error { hint: None, ..error.at("nothing was appended") },
            })?;
        }
        let note = self.sign_head(keys)?;

        self.in_step = false;
        let entries: Vec<_> = events.iter().map(Logged::entry).collect();
        self.end = self.ledger.journal().append(&self.end, self.size(), &entries)?;
        self.publish(&note)
    }

    /// Like [`Self::append`], but a refusal is the inner error, after which more can be appended.
    pub(super) fn offer(&mut self, entries: Vec<Entry>, keys: &[&PrivateKey]) -> Result<Result<()>> {
        if entries.is_empty() {
            return Ok(Ok(()));
        }
        match self.append(entries, keys) {
            Err(refusal) if self.in_step && !self.has_failed() => {
                self.index.rewind(self.size()).map(|()| Err(refusal))
            }
            appended => appended.map(Ok),
        }
    }

    /// Adds the lines that `page` gives from an index on, until they make up `claim`.
    pub(super) fn extend_to(
        &mut self,
        claim: &Claim,
        page: impl Fn(u64) -> Result<Vec<Vec<u8>>>,
    ) -> Result<()> {
        let journal = self.ledger.journal();
        journal.cut(&self.end, &self.ledger.shelf())?;
        loop {
            let (first, mut events) = (self.index.size(), Vec::new());
            for line in (first < claim.head.size).then(|| page(first)).transpose()?.unwrap_or_default() {
                let logged = super::read(self.index.size(), &line, &self.ledger.objects)?;
                accept_covered(&self.rules, &mut self.index, &logged)?;
                events.push(logged);
            }
            let is_whole = self.index.size() >= claim.head.size;
            if is_whole && self.index.head() != claim.head {
                return Err(verify::mismatch(self.index.size(), claim.head));
            }
            is_whole.then(|| claim.check(&self.rules, &self.index)).transpose()?;
            self.in_step = false;
            self.end = journal.append(&self.end, first, &Vec::from_iter(events.iter().map(Logged::entry)))?;
            if is_whole {
                return self.publish(&claim.note);
            }
            self.index.flush()?;
        }
    }

    /// Whether an entry that was signed elsewhere may get in.
    fn is_strictly_signed(&self, logged: &Logged) -> Result<bool> {
        is_signed(&self.rules, &self.index, logged, Entry::is_strictly_signed_by)
    }

    /// Finishes the work of a writer that died: signs the whole, valid entries that it left past the
    /// checkpoint, and sets the rest aside. A mirror follows its server instead.
    pub fn recover(&mut self, keys: &[&PrivateKey]) -> Result<()> {
        if let Some(remote) = &self.ledger.remote {
            return self.follow(remote);
        }
        let journal = self.ledger.journal();
        let mut beyond = journal.lines_from(&self.end)?.peekable();
        if beyond.peek().is_some() {
            journal.sync_from(&self.end)?;
        }
        for line in beyond {
            let line = line?;
            let logged = match super::read(self.index.size(), &line.bytes, &self.ledger.objects) {
                Ok(logged) if !line.is_torn() && self.is_strictly_signed(&logged)? => logged,
                // What a later release wrote, or a failing disk hides, is no torn write.
                Err(error) if error.exit == Exit::Unavailable => return Err(error),
                _ => break,
            };
            // Each is applied alone, so that a refusal drops the writes of that one only.
            let size = self.index.size();
            if let Err(error) = self.index.accept(&self.rules, &logged) {
                if self.index.has_failed() || error.exit == Exit::Unavailable {
                    return Err(error);
                }
                self.index.rewind(size)?;
                break;
            }
            self.in_step = false;
            self.index.apply()?;
            self.end = line.end();
        }
        if let Some(kept) = journal.cut(&self.end, &self.ledger.shelf())? {
            terminal::warn(format_args!(
                "the journal ended in an unfinished write, now at {}",
                kept.display()
            ));
        }
        if let recovered @ 1.. = self.index.size() - self.size() {
            let unsigned = |error: Error| {
                error
                    .at("an interrupted append may have changed the keys")
                    .hint("repeat that `stagelog key` command, or pass its new key as --key or --log-key")
            };
            self.publish(&self.sign_head(keys).map_err(unsigned)?)?;
            terminal::note(format_args!(
                "recovered {} from an interrupted append",
                terminal::count(recovered, "event")
            ));
        }
        Ok(())
    }

    /// A checkpoint of all that has been accepted.
    pub fn sign_head(&self, keys: &[&PrivateKey]) -> Result<Note> {
        let head = self.index.head();
        let signers = keyring::log_keys(&self.rules, &self.index, keys, [self.head.size, head.size])?;
        checkpoint::sign(self.rules.founder().name(), head, self.key_events()?.pop().unwrap_or(0), signers)
    }

    fn publish(&mut self, note: &Note) -> Result<()> {
        checkpoint::write(&self.ledger.folder, note)?;
        self.head = self.index.head();
        self.index.flush()?;
        self.in_step = true;
        Ok(())
    }
}

/// For an event under a checkpoint, which vouches for all signatures but those that decide who may sign it.
fn accept_covered(rules: &Rules, index: &mut Index, logged: &Logged) -> Result<()> {
    let is_forged = logged.event().critical && !is_signed(rules, index, logged, Entry::is_signed_by)?;
    if is_forged { Err(verify::forged(logged.index())) } else { index.accept(rules, logged) }
}

fn is_signed(
    rules: &Rules,
    index: &Index,
    logged: &Logged,
    rule: fn(&Entry, &PublicKey) -> bool,
) -> Result<bool> {
    Ok(rules.member(index, logged.event().keyid)?.is_some_and(|signer| rule(logged.entry(), &signer.key)))
}

//! The ledger while this process has the lock: its index agrees with the checkpoint.

use std::{
    fs::{self, File},
    path::Path,
};

use ledger_schema::{
    Digest, Entry, KeyId, Note, PrivateKey, PublicKey, StageName,
    body::PipelineDeclared,
    merkle::{Nodes, TreeHead},
};
use rayon::prelude::*;
use stagelog_replay::{
    Logged,
    history::{self, Stage},
    rules::{Member, Rules},
};

use super::{
    Ledger, Line, SignedCheckpoint, checkpoint, damage,
    index::{Changed, Index},
    journal::Offset,
    keyring,
    seal::Seal,
    window,
};
use crate::base::{
    error::{Doing as _, Error, Exit, Result},
    notice,
    os::files,
    text,
};

/// A longer rebuild is announced.
const QUICK_REBUILD_EVENTS: u64 = 16_384;

pub struct Locked<'a> {
    pub(super) ledger: &'a Ledger,
    pub(super) rules: Rules,
    pub(super) index: Index,
    /// Of all events.
    pub(super) head: TreeHead,
    /// What the checkpoint signs, which is the same unless there is a spool, and where in the journal that ends.
    pub(super) signed: TreeHead,
    end: Offset,
    /// False once a write has failed half-way. The next command then starts from the journal.
    in_step: bool,
    /// Bytes past the end were set aside.
    was_cut: bool,
}

impl Ledger {
    /// Waits for the lock, and holds it while `work` runs.
    pub fn locked<T>(&self, work: impl FnOnce(&mut Locked<'_>) -> Result<T>) -> Result<T> {
        if let Some(view) = &self.spooled {
            return view.with(self, work);
        }
        let lock = super::lock(self.cache())?;
        let (mut locked, metadata) = Locked::open(self, &lock)?;
        let result = work(&mut locked);
        let Locked { index, head, end, in_step, was_cut, .. } = locked;
        let journal = self.journal();
        let sealed = match index.close() {
            Ok(Changed { sled: false, front: false }) if in_step && !was_cut => Ok(()),
            Ok(changed) if in_step => Seal::write(
                self.cache(),
                journal.folder(),
                head,
                end,
                Some(metadata).filter(|_| !changed.sled),
            ),
            _ => {
                Seal::spoil(self.cache());
                Ok(())
            }
        };
        sealed.unwrap_or_else(|error| {
            notice::warn(format_args!("{error}; the next command will rebuild the sled log"))
        });
        result
    }

    /// Makes a new sled log from the journal, and seals it. The old one goes only once the journal
    /// has proved whole, because until then it may be the only good copy.
    pub fn rebuild(&self, rules: &Rules, claim: &SignedCheckpoint, _lock: &File) -> Result<()> {
        let (fresh, path) = (self.cache().join("log.new"), self.cache().join("log"));
        let (mut index, end) = self.index_into(&fresh, rules, claim)?;
        index.save().and_then(|()| index.close())?;
        files::if_present(fs::remove_dir_all(&path))
            .and_then(|_| fs::rename(&fresh, &path))
            .doing("replace", &path)?;
        Seal::write(self.cache(), self.journal().folder(), claim.head, end, None)
    }

    /// Folds what a checkpoint covers into a new index. Also gives where in the journal that ends.
    pub(super) fn index_into(
        &self,
        folder: &Path,
        rules: &Rules,
        claim: &SignedCheckpoint,
    ) -> Result<(Index, Offset)> {
        let head = claim.head;
        if head.size > QUICK_REBUILD_EVENTS {
            notice::note(format_args!("indexing {} events from the journal", head.size));
        }
        files::if_present(fs::remove_dir_all(folder)).doing("remove", folder)?;
        let (mut index, mut end) = (Index::new(folder), Offset::default());
        let lines = self.journal().lines()?.take(head.size as usize);
        let mut lines = lines.take_while(|line| !line.as_ref().is_ok_and(Line::is_torn));
        while let window @ [.., last] = window::next_window(&mut lines)?.as_slice() {
            let (first, objects) = (index.size(), &self.objects);
            let read = |(at, line): (usize, &Line)| super::read(first + at as u64, &line.bytes, objects);
            for (line, logged) in
                window.iter().zip(window.par_iter().enumerate().map(read).collect::<Vec<_>>())
            {
                logged
                    .and_then(|logged| accept_covered(rules, &mut index, &logged))
                    .map_err(|error| error.at(&line.place))?;
            }
            end = last.end();
            index.commit()?;
        }
        if index.head() != head {
            return Err(damage::mismatch(index.size(), head));
        }
        claim.check(rules, &index).map(|_| (index, end))
    }

    /// Refuses a journal that lacks events which this folder is known to have held.
    fn check_holds(&self, known: TreeHead) -> Result<()> {
        let lines = self.journal().lines()?.map(|line| Ok(line?.bytes));
        if damage::head_of(lines, known.size)? == known {
            return Ok(());
        }
        Err(damage::lost(known))
    }
}

impl<'a> Locked<'a> {
    /// With the digest of sled's metadata.
    fn open(ledger: &'a Ledger, lock: &File) -> Result<(Self, Digest)> {
        let (rules, claim, cache) =
            (ledger.rules()?, SignedCheckpoint::read(&ledger.folder)?, ledger.cache());
        let open = |seal: &Seal| {
            let metadata =
                seal.intact(cache, ledger.journal().folder()).filter(|_| seal.head == claim.head)?;
            let index =
                Index::open(&cache.join("log"), metadata).filter(|index| index.head() == claim.head)?;
            Some((index, seal.end.clone(), metadata))
        };
        let seal = Seal::read(cache);
        let (index, end, metadata) = match seal.as_ref().and_then(open) {
            Some(opened) => opened,
            None => {
                // A checkpoint and journal that were rolled back together agree with each other.
                if let Some(seal) = seal.filter(|seal| seal.head != claim.head) {
                    ledger.check_holds(seal.head)?;
                }
                ledger.rebuild(&rules, &claim, lock)?;
                let unreadable =
                    || Error::unavailable(format!("cannot read the new {}", cache.join("log").display()));
                Seal::read(cache).as_ref().and_then(open).ok_or_else(unreadable)?
            }
        };
        claim.check(&rules, &index)?;
        Ok((Self { end, ..Self::over(ledger, rules, index, claim.head) }, metadata))
    }

    pub(super) fn over(ledger: &'a Ledger, rules: Rules, index: Index, signed: TreeHead) -> Self {
        Self {
            ledger,
            rules,
            head: index.head(),
            index,
            signed,
            end: Offset::default(),
            in_step: true,
            was_cut: false,
        }
    }

    /// The number of events whose indices are final. Those of a spool follow them.
    pub fn signed_size(&self) -> u64 {
        self.signed.size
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

    pub fn checkpoint(&self) -> Result<SignedCheckpoint> {
        SignedCheckpoint::read(&self.ledger.folder)
    }

    /// Replaces the checkpoint by one with the same text and more signatures. False if the log has grown since.
    pub fn keep_cosigned(&self, claim: &SignedCheckpoint) -> Result<bool> {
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
        if entries.is_empty() {
            return Ok(());
        }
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
        let entries: Vec<_> = events.iter().map(Logged::entry).collect();
        if let Some(view) = &self.ledger.spooled {
            view.add(&events)?;
            self.head = self.index.head();
            return self.index.commit();
        }
        let note = self.sign_head(keys)?;

        self.in_step = false;
        self.end = self.ledger.journal().append(&self.end, self.size(), &entries)?;
        self.publish(&note)
    }

    /// Like [`Self::append`], but a refusal is the inner error, after which more can be appended.
    pub(super) fn offer(&mut self, entries: Vec<Entry>, keys: &[&PrivateKey]) -> Result<Result<()>> {
        match self.append(entries, keys) {
            Err(refusal) if self.in_step && !self.has_failed() => {
                self.index.rewind();
                Ok(Err(refusal))
            }
            appended => appended.map(Ok),
        }
    }

    /// Adds the lines that `page` gives from an index on, until they make up `claim`.
    pub(super) fn extend_to(
        &mut self,
        claim: &SignedCheckpoint,
        page: impl Fn(u64) -> Result<Vec<Vec<u8>>>,
    ) -> Result<()> {
        let journal = self.ledger.journal();
        self.was_cut |= journal.cut(&self.end, &self.ledger.shelf())?.is_some();
        loop {
            let (first, mut events) = (self.index.size(), Vec::new());
            for line in (first < claim.head.size).then(|| page(first)).transpose()?.unwrap_or_default() {
                let logged = super::read(self.index.size(), &line, &self.ledger.objects)?;
                accept_covered(&self.rules, &mut self.index, &logged)?;
                events.push(logged);
            }
            let is_whole = self.index.size() >= claim.head.size;
            if is_whole && self.index.head() != claim.head {
                return Err(damage::mismatch(self.index.size(), claim.head));
            }
            is_whole.then(|| claim.check(&self.rules, &self.index)).transpose()?;
            self.in_step = false;
            self.end = journal.append(&self.end, first, &Vec::from_iter(events.iter().map(Logged::entry)))?;
            if is_whole {
                return self.publish(&claim.note);
            }
            self.index.commit()?;
        }
    }

    /// Whether an entry that was signed elsewhere may get in.
    pub(super) fn is_strictly_signed(&self, logged: &Logged) -> Result<bool> {
        is_signed(&self.rules, &self.index, logged, Entry::is_strictly_signed_by)
    }

    /// Finishes the work of a writer that died: signs the whole, valid entries that it left past the
    /// checkpoint, and sets the rest aside. A mirror follows its server instead.
    pub fn recover(&mut self, keys: &[&PrivateKey]) -> Result<()> {
        if let Some(remote) = &self.ledger.remote {
            return self.follow(remote);
        }
        if self.ledger.spooled.is_some() {
            return Ok(());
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
            if let Err(error) = self.index.accept(&self.rules, &logged) {
                if self.index.has_failed() || error.exit == Exit::Unavailable {
                    return Err(error);
                }
                self.index.rewind();
                break;
            }
            self.in_step = false;
            self.index.commit()?;
            self.end = line.end();
        }
        if let Some(kept) = journal.cut(&self.end, &self.ledger.shelf())? {
            self.was_cut = true;
            notice::warn(format_args!("the journal ended in an unfinished write, now at {}", kept.display()));
        }
        if let recovered @ 1.. = self.index.size() - self.size() {
            let unsigned = |error: Error| {
                error
                    .at("an interrupted append may have changed the keys")
                    .old_hint("repeat that `stagelog key` command, or pass its new key as --key or --log-key")
            };
            self.publish(&self.sign_head(keys).map_err(unsigned)?)?;
            notice::note(format_args!(
                "recovered {} from an interrupted append",
                text::count(recovered, "event")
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
        (self.head, self.signed) = (self.index.head(), self.index.head());
        self.index.commit()?;
        self.in_step = true;
        Ok(())
    }
}

/// For an event under a checkpoint, which vouches for all signatures but those that decide who may sign it.
fn accept_covered(rules: &Rules, index: &mut Index, logged: &Logged) -> Result<()> {
    let is_forged = logged.event().critical && !is_signed(rules, index, logged, Entry::is_signed_by)?;
    if is_forged { Err(damage::forged(logged.index())) } else { index.accept(rules, logged) }
}

fn is_signed(
    rules: &Rules,
    index: &Index,
    logged: &Logged,
    rule: fn(&Entry, &PublicKey) -> bool,
) -> Result<bool> {
    Ok(rules.member(index, logged.event().keyid)?.is_some_and(|signer| rule(logged.entry(), &signer.key)))
}

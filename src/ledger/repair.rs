//! Restores each copy of the log from the other.
//!
//! Invariant: a repair never signs away a loss. It keeps only what the checkpoint proves, or what
//! holds every event that this folder is known to have had, and it shelves what it replaces.

use std::{fs, path::Path};

use ledger_schema::{
    ObjectRef, ObjectType,
    merkle::{Frontier, LeafHash, TreeHead},
};

use super::{Checks, Dump, Journal, Ledger, probe::Probe, seal::Seal};
use crate::{
    error::{Doing as _, Error, Exit, Result},
    keys::Key,
    os::files,
    terminal::count,
};

const BACKUP: &str = "nothing was changed; restore the journal and the checkpoint from a backup";

impl Ledger {
    /// Mends what can be proved, and returns a line for each thing done. `key` is asked for only if
    /// a checkpoint must be signed.
    pub fn repair(&self, key: impl FnOnce() -> Result<Key>) -> Result<Vec<String>> {
        let (_store, lock) = (self.objects.share()?, super::lock(&self.folder)?);
        // What a later release wrote is not damaged.
        self.rules().err().filter(|error| error.exit == Exit::Unavailable).map_or(Ok(()), Err)?;
        let sled = self.folder.join("log");
        let mut probe = sled.is_dir().then(|| Probe::start(&sled, Dump::Entries)).transpose()?;
        let sled_is_readable = probe.as_mut().is_some_and(Probe::wait);
        let from_sled = || {
            Ok::<_, Error>(
                probe
                    .as_ref()
                    .filter(|_| sled_is_readable)
                    .map(Probe::lines)
                    .transpose()?
                    .into_iter()
                    .flatten(),
            )
        };
        let from_journal = || {
            Ok::<_, Error>(
                self.journal()
                    .lines()?
                    .map(|line| line.map(|line| if line.is_torn() { Vec::new() } else { line.bytes })),
            )
        };
        // sled may lag, so the journal supplies whatever follows sled's last event.
        let sled_size = from_sled()?.count();
        let merged = || Ok::<_, Error>(from_sled()?.chain(from_journal()?.skip(sled_size)));

        // Event 0 gives the key that the checkpoint must have, so each copy's is tried.
        let firsts = [from_journal()?.next(), from_sled()?.next()].into_iter().flatten().flatten();
        let signed =
            firsts.filter_map(|first| self.checkpoint_under(&self.rules_from(&first).ok()?).ok()).next();
        let signed = signed.map(|(_, head)| head);
        let mut known: Vec<_> =
            signed.into_iter().chain(Seal::read(&self.folder).map(|seal| seal.head)).collect();
        if signed.is_none() && sled_size > 0 {
            known.push(head_of(from_sled()?, u64::MAX)?);
        }
        if known.is_empty() {
            return Err(Error::damaged(
                "with no checkpoint and no sled log, nothing shows that the journal is whole",
            )
            .hint(BACKUP));
        }

        let mut done = Vec::new();
        if !holds(from_journal, &known)? {
            if !holds(merged, &known)? {
                return Err(Error::damaged(
                    "neither the journal nor the sled log holds all the events that were signed",
                )
                .hint(BACKUP));
            }
            let fresh = files::temporary_in(&self.folder)?;
            Journal::at(fresh.path().to_owned())
                .write_new(merged()?.take_while(|line| !line.as_ref().is_ok_and(Vec::is_empty)))?;
            let path = self.journal().folder().to_owned();
            if path.exists() {
                done.push(format!(
                    "kept the damaged journal at {}",
                    files::set_aside(&path, &self.shelf())?.display()
                ));
            }
            fs::rename(fresh.keep(), &path).doing("write", &path)?;
            files::sync(&self.folder)?;
            done.push("restored the journal from the sled log".to_owned());
        }

        if sled_is_readable {
            self.restore_bodies(&sled, &mut done)?;
        }
        let rules = self.rules()?;
        let head = match signed {
            Some(head) => head,
            None => self.sign_again(known[0], key()?, &mut done)?,
        };
        if sled.is_dir() && (!sled_is_readable || !holds(from_journal, &[head_of(from_sled()?, u64::MAX)?])?)
        {
            done.push(format!(
                "kept the damaged sled log at {}",
                files::set_aside(&sled, &self.shelf())?.display()
            ));
        }
        self.rebuild(&rules, head, &lock)?;
        done.push(format!("rebuilt the sled log from the journal's {}", count(head.size, "event")));
        Ok(done)
    }

    /// A body is stored under its own digest, so a wrong one can do no harm.
    fn restore_bodies(&self, sled: &Path, done: &mut Vec<String>) -> Result<()> {
        let mut probe = Probe::start(sled, Dump::Bodies)?;
        probe.wait();
        for body in probe.lines()? {
            let body = body?;
            let object = ObjectRef::of(ObjectType::File, &body);
            if self.objects.check(&object).is_err() {
                self.shelve_object(&object, done)?;
                self.objects.store_all([body.as_slice()])?;
                done.push(format!("restored the event body {:.12} from the sled log", object.digest));
            }
        }
        Ok(())
    }

    /// Replaces a lost checkpoint with one of `head`, if every event's own signature holds.
    fn sign_again(&self, head: TreeHead, key: Key, done: &mut Vec<String>) -> Result<TreeHead> {
        let rules = super::Writer::new(self, key.clone()).and_then(|_| self.rules())?;
        let audit = self.verify(&Checks::default(), |_| Ok(()))?;
        if let Some(problem) = audit.problems.into_iter().find(|problem| problem.index.is_some()) {
            return Err(problem.error.hint(BACKUP));
        }
        let path = self.folder.join("checkpoint");
        if path.exists() {
            done.push(format!(
                "kept the damaged checkpoint at {}",
                files::set_aside(&path, &self.shelf())?.display()
            ));
        }
        super::write_checkpoint(&self.folder, rules.founder().name(), head, &key.private)?;
        done.push(format!("signed a new checkpoint of {}", count(head.size, "event")));
        Ok(head)
    }
}

/// The head of the tree over the first `most` lines.
pub(super) fn head_of(lines: impl Iterator<Item = Result<Vec<u8>>>, most: u64) -> Result<TreeHead> {
    let mut frontier = Frontier::default();
    for (_, line) in (0..most).zip(lines) {
        frontier.push(LeafHash::of(&line?), |_, _| {});
    }
    Ok(frontier.head())
}

/// Whether the log that `lines` reads has had each of `heads`.
fn holds<I: Iterator<Item = Result<Vec<u8>>>>(
    lines: impl Fn() -> Result<I>,
    heads: &[TreeHead],
) -> Result<bool> {
    heads.iter().try_fold(true, |all, head| Ok(all && head_of(lines()?, head.size)? == *head))
}

//! Restores each copy of the log from the other.
//!
//! Invariant: a repair never signs away a loss. It keeps only what the checkpoint proves, or what
//! holds every event that this folder is known to have had, and it shelves what it replaces.

use std::{collections::HashMap, fs, path::Path};

use ledger_schema::{Entry, ObjectRef, ObjectType, merkle::TreeHead};

use super::verify::Checks;
use crate::{
    base::{
        error::{Doing as _, Error, Exit, Result},
        os::files,
        text::count,
    },
    store::{
        keys::Key,
        ledger,
        ledger::{
            Dump, Keyring, Ledger, SignedCheckpoint, checkpoint, damage::head_of, journal::Journal, keyring,
            probe::Probe, seal::Seal,
        },
    },
};

const BACKUP: &str = "nothing was changed; restore the journal and the checkpoint from a backup, or move the ledger aside and `stagelog import` an export";

impl Ledger {
    /// Mends what can be proved, and returns a line for each thing done. `keys` are asked for only if
    /// a checkpoint must be signed.
    pub fn repair(&self, keys: impl FnOnce() -> Result<Vec<Key>>) -> Result<Vec<String>> {
        self.check_local()?;
        let (_store, lock) = (self.objects().share()?, ledger::lock(self.folder())?);
        // What a later release wrote is not damaged.
        self.rules().err().filter(|error| error.exit == Exit::Unavailable).map_or(Ok(()), Err)?;
        let sled = self.folder().join("log");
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

        // The key events decide who may sign the checkpoint, so each copy's are tried.
        let claim = SignedCheckpoint::read(self.folder());
        claim.as_ref().err().filter(|error| error.exit == Exit::Unavailable).cloned().map_or(Ok(()), Err)?;
        let signed = match claim {
            Ok(claim) if is_valid(&claim, from_journal()?)? || is_valid(&claim, from_sled()?)? => Some(claim),
            _ => None,
        };
        let mut known: Vec<_> = signed
            .iter()
            .map(|claim| claim.head)
            .chain(Seal::read(self.folder()).map(|seal| seal.head))
            .collect();
        if signed.is_none() && sled_size > 0 {
            known.push(head_of(from_sled()?, u64::MAX)?);
        }
        if known.is_empty() {
            return Err(Error::damaged(
                "with no checkpoint and no sled log, nothing shows that the journal is whole",
            )
            .old_hint(BACKUP));
        }

        let mut done = Vec::new();
        if !holds(from_journal, &known)? {
            if !holds(merged, &known)? {
                return Err(Error::damaged(
                    "neither the journal nor the sled log holds all the events that were signed",
                )
                .old_hint(BACKUP));
            }
            let fresh = files::temporary_in(self.folder())?;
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
            files::sync(self.folder())?;
            done.push("restored the journal from the sled log".to_owned());
        }

        if sled_is_readable {
            self.restore_bodies(&sled, &mut done)?;
        }
        let rules = self.rules()?;
        let newest = *known.iter().max_by_key(|head| head.size).expect("there is one");
        let claim = signed.map_or_else(|| self.sign_again(newest, &keys()?, &mut done), Ok)?;
        if sled.is_dir() && (!sled_is_readable || !holds(from_journal, &[head_of(from_sled()?, u64::MAX)?])?)
        {
            done.push(format!(
                "kept the damaged sled log at {}",
                files::set_aside(&sled, &self.shelf())?.display()
            ));
        }
        self.rebuild(&rules, &claim, &lock)?;
        done.push(format!("rebuilt the sled log from the journal's {}", count(claim.head.size, "event")));
        Ok(done)
    }

    /// A body is stored under its own digest, so a wrong one can do no harm.
    fn restore_bodies(&self, sled: &Path, done: &mut Vec<String>) -> Result<()> {
        let mut probe = Probe::start(sled, Dump::Bodies)?;
        probe.wait();
        for body in probe.lines()? {
            let body = body?;
            let object = ObjectRef::of(ObjectType::File, &body);
            if self.objects().check(&object).is_err() {
                self.shelve_object(&object, done)?;
                self.objects().store_all([body.as_slice()])?;
                done.push(format!("restored the event body {:.12} from the sled log", object.digest));
            }
        }
        Ok(())
    }

    /// Replaces a lost checkpoint with one of `head`, if every event's own signature holds.
    fn sign_again(&self, head: TreeHead, keys: &[Key], done: &mut Vec<String>) -> Result<SignedCheckpoint> {
        let audit = self.verify(&Checks::default(), |_| Ok(()))?;
        if let Some(problem) = audit.problems.into_iter().find(|problem| problem.index.is_some()) {
            return Err(problem.error.old_hint(BACKUP));
        }
        let Keyring { rules, store } = audit.keyring.expect("a log with no bad event has a founder");
        let keys: Vec<_> = keys.iter().map(|key| &key.private).collect();
        let signers = keyring::log_keys(&rules, &store, &keys, [head.size; 2])?;
        let last_key_event =
            rules.key_events(&store)?.into_iter().rfind(|&index| index < head.size).unwrap_or(0);
        let note = checkpoint::sign(rules.founder().name(), head, last_key_event, signers)?;
        let path = self.folder().join("checkpoint");
        if path.exists() {
            done.push(format!(
                "kept the damaged checkpoint at {}",
                files::set_aside(&path, &self.shelf())?.display()
            ));
        }
        checkpoint::write(self.folder(), &note)?;
        done.push(format!("signed a new checkpoint of {}", count(head.size, "event")));
        Ok(SignedCheckpoint { note, head })
    }
}

/// Whether the key events among `lines` make the checkpoint valid.
fn is_valid(claim: &SignedCheckpoint, lines: impl Iterator<Item = Result<Vec<u8>>>) -> Result<bool> {
    let mut critical = HashMap::new();
    for (index, line) in (0..claim.head.size).zip(lines) {
        let line = Some(line?).filter(|line| memchr::memmem::find(line, br#""critical":true"#).is_some());
        critical.extend(line.and_then(|line| Some((index, Entry::parse(&line).ok()?))));
    }
    Ok(Keyring::of(claim, |index| critical.remove(&index).ok_or_else(|| Error::damaged("it is lost")))
        .is_ok())
}

/// Whether the log that `lines` reads has had each of `heads`.
fn holds<I: Iterator<Item = Result<Vec<u8>>>>(
    lines: impl Fn() -> Result<I>,
    heads: &[TreeHead],
) -> Result<bool> {
    heads.iter().try_fold(true, |all, head| Ok(all && head_of(lines()?, head.size)? == *head))
}

//! Restores each copy of the log from the other.
//!
//! Invariant: a repair never signs away a loss. It keeps only what the checkpoint proves, or what holds every event
//! that this folder is known to have had, and it shelves what it replaces.

mod copies;

use std::{
    fmt, fs,
    path::{Path, PathBuf},
};

use ledger_schema::{Digest, ObjectRef, ObjectType, StagePath, merkle::TreeHead};

use self::copies::{LogCopies, LogCopy};
use super::verify::Checks;
use crate::{
    base::{
        error::{Doing as _, Error, ErrorKind, Fact, Result},
        os::files,
        text::count,
    },
    store::{
        keys::Key,
        ledger,
        ledger::{
            Keyring, Ledger, SignedCheckpoint, checkpoint,
            journal::Journal,
            keyring,
            seal::Seal,
            sled_log::{Dump, Probe},
        },
    },
};

/// Something is beyond repair.
#[derive(Debug, thiserror::Error)]
pub enum RepairError {
    #[error("with no checkpoint and no sled log, nothing shows that the journal is whole")]
    NoProof,
    #[error("neither the journal nor the sled log holds all the events that were signed")]
    EventsLost,
    /// The checkpoint is lost, and a new one would cover a bad event.
    #[error("{source}")]
    BadEvent { source: Error },
    /// An object is missing, and the project has no file with its bytes.
    #[error("{source}")]
    ObjectLost { source: Error },
}

impl Fact for RepairError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::NoProof | Self::EventsLost => ErrorKind::Damaged,
            Self::BadEvent { source } | Self::ObjectLost { source } => source.kind(),
        }
    }
}

/// One thing that a repair has done. `kept` is where the damaged bytes lie.
pub enum RepairAction {
    ShelvedJournal { kept: PathBuf },
    RestoredJournal,
    RestoredBody { digest: Digest },
    ShelvedCheckpoint { kept: PathBuf },
    SignedCheckpoint { events: u64 },
    ShelvedSledLog { kept: PathBuf },
    RebuiltSledLog { events: u64 },
    ShelvedObject { digest: Digest, kept: PathBuf },
    RestoredFromCache { digest: Digest },
    RestoredFromFile { digest: Digest, file: PathBuf },
    RestoredManifest { path: StagePath },
}

impl fmt::Display for RepairAction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ShelvedJournal { kept } => write!(f, "kept the damaged journal at {}", kept.display()),
            Self::RestoredJournal => write!(f, "restored the journal from the sled log"),
            Self::RestoredBody { digest } => {
                write!(f, "restored the event body {digest:.12} from the sled log")
            }
            Self::ShelvedCheckpoint { kept } => {
                write!(f, "kept the damaged checkpoint at {}", kept.display())
            }
            Self::SignedCheckpoint { events } => {
                write!(f, "signed a new checkpoint of {}", count(*events, "event"))
            }
            Self::ShelvedSledLog { kept } => write!(f, "kept the damaged sled log at {}", kept.display()),
            Self::RebuiltSledLog { events } => {
                write!(f, "rebuilt the sled log from the journal's {}", count(*events, "event"))
            }
            Self::ShelvedObject { digest, kept } => {
                write!(f, "kept the damaged object {digest:.12} at {}", kept.display())
            }
            Self::RestoredFromCache { digest } => write!(f, "restored object {digest:.12} from the cache"),
            Self::RestoredFromFile { digest, file } => {
                write!(f, "restored object {digest:.12} from {}", file.display())
            }
            Self::RestoredManifest { path } => write!(f, "restored the manifest of {path}"),
        }
    }
}

impl Ledger {
    /// Mends what can be proved. Each step is added to `done`, so that it is known even if a later one fails. `keys`
    /// are asked for only if a checkpoint must be signed.
    pub fn repair(
        &self,
        keys: impl FnOnce() -> Result<Vec<Key>>,
        done: &mut Vec<RepairAction>,
    ) -> Result<()> {
        self.check_local()?;
        // Bodies may be stored under the ledger's lock, and the store's lock is always taken before that one.
        let _store_lock = self.objects().share()?;
        let lock = ledger::lock(self.folder())?;
        // What a later release wrote, or what this host cannot read now, is not known to be damaged.
        if let Err(error) = self.rules()
            && error.kind() == ErrorKind::Unavailable
        {
            return Err(error);
        }

        // First find out what the log must hold. Nothing is changed until some copy is shown to hold it.
        let sled_folder = self.folder().join(ledger::SLED_LOG);
        let copies = LogCopies::read(self, &sled_folder)?;
        let valid_checkpoint = self.valid_checkpoint(&copies)?;
        let known_heads = self.known_heads(valid_checkpoint.as_ref(), &copies)?;
        let Some(&newest_head) = known_heads.iter().max_by_key(|head| head.size) else {
            return Err(RepairError::NoProof.into());
        };

        if !copies.holds(LogCopy::Journal, &known_heads)? {
            if !copies.holds(LogCopy::Merged, &known_heads)? {
                return Err(RepairError::EventsLost.into());
            }
            self.restore_journal(&copies, done)?;
        }
        // The bodies come before all that reads events, because an event cannot be read without its body.
        if copies.is_sled_log_readable() {
            self.restore_bodies(&sled_folder, done)?;
        }
        let rules = self.rules()?;
        let checkpoint = match valid_checkpoint {
            Some(checkpoint) => checkpoint,
            None => self.sign_again(newest_head, &keys()?, done)?,
        };

        // The rebuild deletes the old sled log, so one that may hold what the journal does not is shelved first.
        if sled_folder.is_dir() {
            let is_redundant = copies.is_sled_log_readable()
                && copies.holds(LogCopy::Journal, &[copies.sled_log_head()?])?;
            if !is_redundant {
                done.push(RepairAction::ShelvedSledLog {
                    kept: files::set_aside(&sled_folder, &self.shelf())?,
                });
            }
        }
        self.rebuild(&rules, &checkpoint, &lock)?;
        done.push(RepairAction::RebuiltSledLog { events: checkpoint.head.size });
        Ok(())
    }

    /// Returns the ledger's checkpoint, unless it is missing or damaged.
    fn valid_checkpoint(&self, copies: &LogCopies) -> Result<Option<SignedCheckpoint>> {
        let checkpoint = match SignedCheckpoint::read(self.folder()) {
            Ok(checkpoint) => checkpoint,
            // A disk that cannot be read now says nothing about the ledger.
            Err(error) if error.kind() == ErrorKind::Unavailable => return Err(error),
            // A damaged checkpoint is what repair is for: go on without it.
            Err(_) => return Ok(None),
        };
        // The key events decide who may sign the checkpoint, and they may be damaged in either copy.
        if copies.validates(LogCopy::Journal, &checkpoint)?
            || copies.validates(LogCopy::SledLog, &checkpoint)?
        {
            return Ok(Some(checkpoint));
        }
        Ok(None)
    }

    /// Returns the heads that this ledger is known to have had. The repaired log must have had them all.
    fn known_heads(
        &self,
        checkpoint: Option<&SignedCheckpoint>,
        copies: &LogCopies,
    ) -> Result<Vec<TreeHead>> {
        let mut heads = Vec::new();
        if let Some(checkpoint) = checkpoint {
            heads.push(checkpoint.head);
        }
        if let Some(seal) = Seal::read(self.folder()) {
            heads.push(seal.head);
        }
        // With a checkpoint, a sled log that disagrees is simply wrong. Without one, it may know of lost events.
        if checkpoint.is_none() && !copies.is_sled_log_empty() {
            heads.push(copies.sled_log_head()?);
        }
        Ok(heads)
    }

    /// Replaces the journal by the merged lines, up to the first that is torn.
    fn restore_journal(&self, copies: &LogCopies, done: &mut Vec<RepairAction>) -> Result<()> {
        // The new journal is durable before the old one moves, so a crash leaves no half of either.
        let fresh = files::temporary_in(self.folder())?;
        let whole_lines =
            copies.lines(LogCopy::Merged)?.take_while(|line| !line.as_ref().is_ok_and(Vec::is_empty));
        Journal::at(fresh.path().to_owned()).write_new(whole_lines)?;

        let path = self.journal().folder().to_owned();
        if path.exists() {
            done.push(RepairAction::ShelvedJournal { kept: files::set_aside(&path, &self.shelf())? });
        }
        fs::rename(fresh.keep(), &path).doing("write", &path)?;
        files::sync(self.folder())?;
        done.push(RepairAction::RestoredJournal);
        Ok(())
    }

    /// Puts back the detached bodies of which the sled log has the only sound copy.
    fn restore_bodies(&self, sled_folder: &Path, done: &mut Vec<RepairAction>) -> Result<()> {
        let mut probe = Probe::start(sled_folder, Dump::Bodies)?;
        // A body is stored under its own digest, so a wrong one can do no harm, and a partial dump is of use too.
        probe.wait();
        for body in probe.lines()? {
            let body = body?;
            let object = ObjectRef::of(ObjectType::File, &body);
            if self.objects().check(&object).is_err() {
                self.shelve_object(&object, done)?;
                self.objects().store_all([body.as_slice()])?;
                done.push(RepairAction::RestoredBody { digest: object.digest });
            }
        }
        Ok(())
    }

    /// Replaces a lost checkpoint with one of `head`, if every event keeps the rules and its own signature holds.
    fn sign_again(
        &self,
        head: TreeHead,
        keys: &[Key],
        done: &mut Vec<RepairAction>,
    ) -> Result<SignedCheckpoint> {
        let audit = self.verify(&Checks::default(), |_| Ok(()))?;
        // The problem with the checkpoint is expected, and has no index. Only that of an event stops the repair.
        if let Some(problem) = audit.problems.into_iter().find(|problem| problem.index.is_some()) {
            return Err(RepairError::BadEvent { source: problem.error }.into());
        }
        let Keyring { rules, store } = audit.keyring.expect("a log with no bad event has a founder");
        let keys: Vec<_> = keys.iter().map(|key| &key.private).collect();
        let signers = keyring::log_keys(&rules, &store, &keys, head.size, head.size)?;
        // The journal may go on past `head`, and key events there do not count.
        let last_key_event =
            rules.key_events(&store)?.into_iter().rfind(|&index| index < head.size).unwrap_or(0);
        let note = checkpoint::sign(rules.founder().name(), head, last_key_event, signers)?;

        let path = self.folder().join(checkpoint::FILE);
        if path.exists() {
            done.push(RepairAction::ShelvedCheckpoint { kept: files::set_aside(&path, &self.shelf())? });
        }
        checkpoint::write(self.folder(), &note)?;
        done.push(RepairAction::SignedCheckpoint { events: head.size });
        Ok(SignedCheckpoint { note, head })
    }
}

/// A sled log is read by starting this program again, which a unit test cannot do. So these ledgers have lost theirs.
#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::ledger::testing::{self, TestLedger};

    fn without(test: &TestLedger, names: &[&str]) {
        for name in names {
            files::remove(&test.ledger.folder().join(name));
        }
    }

    fn repair(test: &TestLedger) -> Result<Vec<RepairAction>> {
        let mut done = Vec::new();
        test.ledger.repair(|| Ok(vec![test.founder_key()]), &mut done)?;
        Ok(done)
    }

    #[test]
    fn a_lost_checkpoint_is_signed_again_at_the_head_of_the_seal() {
        let test = TestLedger::with_events(3);
        let head = test.checkpoint().head;
        without(&test, &["log", "checkpoint"]);
        let done = repair(&test).unwrap();
        assert!(matches!(
            done[..],
            [RepairAction::SignedCheckpoint { events: 3 }, RepairAction::RebuiltSledLog { events: 3 }]
        ));
        assert_eq!(test.checkpoint().head, head);
    }

    #[test]
    fn a_loss_is_never_signed_away() {
        let test = TestLedger::with_events(3);
        test.rewrite(&test.lines()[..2]);
        without(&test, &["log", "checkpoint"]);
        assert!(matches!(repair(&test).err().unwrap().fact(), Some(RepairError::EventsLost)));
        without(&test, &["seal"]);
        assert!(matches!(repair(&test).err().unwrap().fact(), Some(RepairError::NoProof)));
        assert!(!test.ledger.folder().join("checkpoint").exists());
    }

    #[test]
    fn no_checkpoint_is_signed_for_a_journal_with_a_forged_event() {
        let test = TestLedger::with_events(2);
        let forged = testing::tampered(&test.sign(&test.founder, testing::drafts(1))[0]);
        test.add_to_journal(&format!("{}\n", forged.line()));
        without(&test, &["log", "checkpoint"]);
        assert!(matches!(repair(&test).err().unwrap().fact(), Some(RepairError::BadEvent { .. })));
    }
}

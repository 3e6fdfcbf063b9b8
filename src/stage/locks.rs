//! Holds locked protocols against the project's files, before a stage starts.
//!
//! Invariant: a change that is seen here is appended, so that `verify` can flag it from the log alone.

use std::collections::BTreeMap;

use ledger_schema::{Digest, StagePath, body::ProtocolChanged};
use stagelog_replay::protocol::Lock;

use super::{Job, LOCK, ReadSpec, Recording, Workspace};
use crate::{
    base::{
        error::{Error, Result},
        hashing, text,
    },
    store::objects::Scan,
};

pub struct Guard<'a> {
    pub job: &'a Job,
    pub recording: &'a Recording<'a>,
    pub workspace: &'a Workspace,
    pub locks: Vec<Lock>,
    pub read_spec: ReadSpec,
}

impl Guard<'_> {
    /// Refuses a stage whose required lock is absent or broken, and a lock stage that would amend its protocol.
    pub fn admit(&self, relock: bool) -> Result<()> {
        let own = self.locks.iter().find(|lock| lock.name == self.job.name && self.job.spec.kind == LOCK);
        if let Some(lock) = own.filter(|_| !relock) {
            self.check(lock, Some(self.job))?;
        }
        let Some(name) = &self.job.spec.lock else { return Ok(()) };
        let lock = self.locks.iter().find(|lock| lock.name == *name).ok_or_else(|| {
            Error::unavailable(format!("it requires the lock {name}, which the ledger does not have"))
                .old_hint(format!("first run a stage {name} of the kind lock"))
                .suggest(name.as_str(), self.locks.iter().map(|lock| lock.name.as_str()))
        })?;
        self.check_delivered(lock)?;
        let locker = self.recording.last_run_of(name)?.map(|run| {
            Ok::<_, Error>(Job::new(name.clone(), run.spec().clone(), (self.read_spec)(run.spec())?))
        });
        self.check(lock, locker.transpose()?.as_ref())
    }

    /// The log has the digest of an input folder, but not of the locked files in it.
    pub fn watch(&self, inputs: &[Scan]) -> Result<()> {
        for lock in &self.locks {
            let mut files = lock.files.clone();
            for (path, digest) in &mut files {
                let mut found =
                    inputs.iter().filter_map(|input| input.file(input.artifact.path.path_to(path)?));
                *digest = found.next().unwrap_or(*digest);
            }
            self.report(lock, &files)?;
        }
        Ok(())
    }

    /// `locker` has the patterns, which show the files that were added.
    fn check(&self, lock: &Lock, locker: Option<&Job>) -> Result<()> {
        let matches = locker.and_then(|job| job.matches(&job.declaration().patterns, self.workspace).ok());
        let paths = matches.unwrap_or_else(|| lock.files.keys().cloned().collect());
        let hash = |path: StagePath| {
            hashing::hash_file(&self.workspace.locate(&path)).ok().map(|file| (path, file.digest))
        };
        let files = paths.into_iter().filter_map(hash).collect();
        // A file that was not read to its end has not been removed.
        crate::base::os::signals::check()?;
        let changes = self.report(lock, &files)?;
        if changes.is_empty() {
            return Ok(());
        }
        Err(Error::failed(format!(
            "the protocol is not as event {} locked it: {}",
            lock.index,
            text::some_of(&changes, 5)
        ))
        .old_hint(format!(
            "put it back, or amend it on the record with `stagelog run --relock {}`",
            lock.name
        )))
    }

    /// In a spool, a lock has no index yet, and nobody else has seen it.
    fn check_delivered(&self, lock: &Lock) -> Result<()> {
        if lock.index < self.recording.writer.ledger().locked(|locked| Ok(locked.signed_size()))? {
            return Ok(());
        }
        Err(Error::unavailable(format!("the lock {} is still in the spool", lock.name))
            .old_hint("run `stagelog push` first"))
    }

    fn report(&self, lock: &Lock, files: &BTreeMap<StagePath, Digest>) -> Result<Vec<String>> {
        let changes = lock.changes(files);
        if !changes.is_empty() {
            self.check_delivered(lock)?;
            self.recording.append(vec![
                ProtocolChanged::builder().lock(lock.index).changes(changes.clone()).build().into(),
            ])?;
        }
        Ok(changes)
    }
}

//! Compares locked protocols with the project's files, before a stage starts.
//!
//! Invariant: a change that is seen here is appended, so that `verify` can flag it from the log alone.

use std::collections::BTreeMap;

use ledger_schema::{Digest, StageName, StagePath, body::ProtocolChanged};
use stagelog_replay::protocol::Lock;

use super::{Job, LOCK, ProtocolLockError, ReadSpec, Recording, Workspace};
use crate::{
    base::{error::Result, hashing, os::signals},
    store::objects::Scan,
};

/// Checks the ledger's locks on behalf of one run of one job.
pub struct ProtocolGuard<'a> {
    pub job: &'a Job,
    pub recording: &'a Recording<'a>,
    pub workspace: &'a Workspace,
    pub locks: Vec<Lock>,
    pub read_spec: ReadSpec,
}

impl ProtocolGuard<'_> {
    /// Refuses a stage whose required lock is absent or broken. Unless `relock` is set, it also refuses a lock
    /// stage that would amend its own protocol.
    pub fn admit(&self, relock: bool) -> Result<()> {
        if self.job.spec.kind == LOCK
            && !relock
            && let Some(own_lock) = self.lock_named(&self.job.name)
        {
            self.check_unchanged(own_lock, Some(self.job))?;
        }

        let Some(name) = &self.job.spec.lock else { return Ok(()) };
        let Some(lock) = self.lock_named(name) else {
            let known = self.locks.iter().map(|lock| lock.name.to_string()).collect();
            return Err(ProtocolLockError::Absent { name: name.clone(), known }.into());
        };
        self.check_delivered(lock)?;
        let lock_stage = self.last_job_of(name)?;
        self.check_unchanged(lock, lock_stage.as_ref())
    }

    /// Appends an event for each lock of which a file has changed inside one of the input folders. The log has
    /// the digest of such a folder, but not of the locked files in it.
    pub fn report_changes_in(&self, inputs: &[Scan]) -> Result<()> {
        for lock in &self.locks {
            let mut files = lock.files.clone();
            for (path, digest) in &mut files {
                if let Some(scanned) = digest_in_folders(path, inputs) {
                    *digest = scanned;
                }
            }
            self.report_changes(lock, &files)?;
        }
        Ok(())
    }

    fn lock_named(&self, name: &StageName) -> Option<&Lock> {
        self.locks.iter().find(|lock| lock.name == *name)
    }

    /// Returns the stage of this name as it last succeeded.
    fn last_job_of(&self, name: &StageName) -> Result<Option<Job>> {
        let Some(run) = self.recording.last_run_of(name)? else { return Ok(None) };
        let kind = (self.read_spec)(run.spec())?;
        Ok(Some(Job::new(name.clone(), run.spec().clone(), kind)))
    }

    /// Fails if the protocol's files are not as they were locked.
    fn check_unchanged(&self, lock: &Lock, lock_stage: Option<&Job>) -> Result<()> {
        // The patterns of the lock's stage also show the files that were added. Without them, or if one of them
        // matches nothing, the locked files alone are checked.
        let matched =
            lock_stage.and_then(|job| job.matches(&job.declaration().patterns, self.workspace).ok());
        let paths = matched.unwrap_or_else(|| lock.files.keys().cloned().collect());
        let mut files = BTreeMap::new();
        for path in paths {
            // A file that cannot be hashed counts as removed.
            if let Ok(file) = hashing::hash_file(&self.workspace.locate(&path)) {
                files.insert(path, file.digest);
            }
        }
        // A file whose hashing was interrupted has not been removed.
        signals::check()?;

        let changes = self.report_changes(lock, &files)?;
        if changes.is_empty() {
            return Ok(());
        }
        Err(ProtocolLockError::Broken { name: lock.name.clone(), index: lock.index, changes }.into())
    }

    /// Refuses a lock that is still in a spool. It has no index yet, and nobody else has seen it.
    fn check_delivered(&self, lock: &Lock) -> Result<()> {
        let delivered_events = self.recording.writer.ledger().locked(|locked| Ok(locked.signed_size()))?;
        if lock.index < delivered_events {
            return Ok(());
        }
        Err(ProtocolLockError::Undelivered { name: lock.name.clone() }.into())
    }

    /// Returns how `files` differ from the locked ones, and appends that if they do.
    fn report_changes(&self, lock: &Lock, files: &BTreeMap<StagePath, Digest>) -> Result<Vec<String>> {
        let changes = lock.changes(files);
        if !changes.is_empty() {
            self.check_delivered(lock)?;
            let changed = ProtocolChanged::builder().lock(lock.index).changes(changes.clone()).build();
            self.recording.append(vec![changed.into()])?;
        }
        Ok(changes)
    }
}

/// Returns the digest of the file `path` in the first of the scanned folders that holds it.
fn digest_in_folders(path: &StagePath, inputs: &[Scan]) -> Option<Digest> {
    inputs.iter().find_map(|input| {
        let below = input.artifact.path.path_to(path)?;
        input.file(below)
    })
}

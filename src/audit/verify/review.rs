//! Chooses and runs the audit that `stagelog verify` was asked for, together with the review of the protocol.
//!
//! Invariant: an audit that goes on from a kept state can only pass. If it finds anything, or cannot be done, the
//! whole log is audited, and that decides.

use std::{
    fs::File,
    io::Write as _,
    path::{Path, PathBuf},
};

use stagelog_replay::{Logged, protocol::Review};

use super::{Audit, AuditState, Checks, error::VerifyError};
use crate::{
    audit::target::AuditTarget,
    base::{
        error::{Doing as _, Result},
        os::files,
        text::count,
    },
    store::keys,
};

/// How much of a log is to be read.
#[derive(Clone, Copy)]
pub enum AuditExtent<'a> {
    /// Every event is read.
    Everything,
    /// Only the events since the auditor's checkpoint are read, if the auditor has kept the state of that audit too.
    NewEventsByAllRules,
    /// The same. With no such state, and none to be kept, an export's new events are held against the rules that
    /// need no older ones.
    NewEvents,
    /// Only the hashes of a tiled log are checked. `log_key` is its verifier key, or a file that holds that.
    TilesOnly { log_key: &'a str },
}

/// The files of the auditor's checkpoints. The state of an audit lies beside its checkpoint.
#[derive(Clone, Copy, Default)]
pub struct AuditorFiles<'a> {
    /// The file of [`Checks::since`].
    pub since: Option<&'a Path>,
    /// The file to which the new checkpoint will go.
    pub keep: Option<&'a Path>,
}

pub struct ReviewedAudit {
    pub audit: Audit,
    /// What the events say of data sets and protocol locks. It is empty unless all are known and the audit passed.
    pub review: Review,
    /// The state to keep, with the lock of its folder.
    state: Option<(AuditState, File)>,
}

impl ReviewedAudit {
    /// Saves the state for the next audit, if one is to be kept. The audit must have passed.
    pub fn save_state(&mut self) -> Result<()> {
        match &mut self.state {
            Some((state, _lock)) => state.save(&self.review),
            None => Ok(()),
        }
    }
}

/// Audits `target`, and gathers the review of its protocol from the same reading. `visit` is shown each event
/// too, if all are read.
pub fn audit_and_review(
    target: &AuditTarget,
    checks: &Checks,
    extent: AuditExtent<'_>,
    auditor_files: AuditorFiles<'_>,
    visit: impl FnMut(&Logged) -> Result<()>,
) -> Result<ReviewedAudit> {
    let without_review = |audit| ReviewedAudit { audit, review: Review::default(), state: None };
    let mut reviewed = match (target, extent) {
        (AuditTarget::Export(export), AuditExtent::TilesOnly { log_key }) => {
            without_review(export.verify_tiles(&keys::verifier(log_key, "--trust")?, checks)?)
        }
        (_, AuditExtent::TilesOnly { .. }) => return Err(VerifyError::NoTiles.into()),
        _ => audit_events(target, checks, extent, auditor_files, visit)?,
    };
    // What was gathered from a log that failed cannot be believed.
    if !reviewed.audit.problems.is_empty() {
        reviewed.review = Review::default();
    }
    reviewed
        .audit
        .unchecked
        .push("the project's own files; `stagelog status` holds them against the record".into());
    Ok(reviewed)
}

fn audit_events(
    target: &AuditTarget,
    checks: &Checks,
    extent: AuditExtent<'_>,
    auditor_files: AuditorFiles<'_>,
    mut visit: impl FnMut(&Logged) -> Result<()>,
) -> Result<ReviewedAudit> {
    // A checkpoint that goes to a pipe or a device has no place beside it.
    let keep = auditor_files.keep.filter(|path| !files::occupied(path) || files::is_replaceable(path));
    let keep_folder = keep.map(state_folder);
    let lock = keep_folder.as_deref().map(lock_state_folder).transpose()?;
    let prepared = |mut state: AuditState| {
        if let Some(folder) = &keep_folder {
            state.keep_in(folder);
        }
        state
    };

    let may_skip_old_events = !matches!(extent, AuditExtent::Everything) && !checks.objects;
    if may_skip_old_events && let Some(kept) = &checks.since {
        let kept_state =
            auditor_files.since.and_then(|file| AuditState::open(&state_folder(file), kept.head));
        match (kept_state, target, extent) {
            (Some((state, mut review)), _, _) => {
                let mut state = prepared(state);
                if let Some(audit) = audit_new_events(target, checks, &mut state, &mut review) {
                    return Ok(ReviewedAudit { audit, review, state: lock.map(|lock| (state, lock)) });
                }
            }
            (None, AuditTarget::Export(export), AuditExtent::NewEvents) if keep.is_none() => {
                let audit = export.verify_since(kept, checks)?;
                return Ok(ReviewedAudit { audit, review: Review::default(), state: None });
            }
            (None, _, _) => {}
        }
    }

    let mut state = prepared(AuditState::fresh());
    let mut review = Review::default();
    let audit = target.verify_from(&mut state, checks, |logged| {
        review.note(logged);
        visit(logged)
    })?;
    Ok(ReviewedAudit { audit, review, state: lock.map(|lock| (state, lock)) })
}

/// Audits the events that a kept state lacks. Returns `None` unless they pass.
fn audit_new_events(
    target: &AuditTarget,
    checks: &Checks,
    state: &mut AuditState,
    review: &mut Review,
) -> Option<Audit> {
    let old_events = count(state.size(), "event");
    let note = |logged: &Logged| {
        review.note(logged);
        Ok(())
    };
    let mut audit = target.verify_from(state, checks, note).ok()?;
    if !audit.problems.is_empty() {
        return None;
    }
    let unchecked =
        format!("whether the {old_events} that you audited before are still stored whole; pass --full");
    audit.unchecked.insert(0, unchecked);
    audit.unchecked.push("any parameters and metrics; --objects holds them against their files".into());
    Some(audit)
}

fn state_folder(checkpoint_file: &Path) -> PathBuf {
    checkpoint_file.with_added_extension("state")
}

/// Makes the folder of a state, and waits until no other audit is using it.
fn lock_state_folder(folder: &Path) -> Result<File> {
    files::create_folder(folder)?;
    let path = folder.join(".gitignore");
    let mut file =
        File::options().write(true).create(true).truncate(false).open(&path).doing("write", &path)?;
    file.lock().doing("lock", &path)?;
    file.write_all(b"*\n").doing("write", &path)?;
    Ok(file)
}

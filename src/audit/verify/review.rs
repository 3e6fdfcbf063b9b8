//! Chooses and runs the audit that `stagelog verify` was asked for, together with the review of the protocol.

use stagelog_replay::{Logged, protocol::Review};

use super::{Audit, Checks, error::VerifyError};
use crate::{audit::target::AuditTarget, base::error::Result, store::keys};

/// How much of a log is to be read.
#[derive(Clone, Copy)]
pub enum AuditExtent<'a> {
    /// Every event is read.
    Everything,
    /// Of an export, only the events since the auditor's checkpoint are read, if there is one and no objects are to
    /// be checked. A ledger's folder is still read in full.
    NewEvents,
    /// Only the hashes of a tiled log are checked. `log_key` is its verifier key, or a file that holds that.
    TilesOnly { log_key: &'a str },
}

pub struct ReviewedAudit {
    pub audit: Audit,
    /// What the events say of data sets and protocol locks. It is empty unless all were read and the audit passed.
    pub review: Review,
}

/// Audits `target`, and gathers the review of its protocol from the same reading. `visit` is shown each event
/// too, if all are read.
pub fn audit_and_review(
    target: &AuditTarget,
    checks: &Checks,
    extent: AuditExtent<'_>,
    mut visit: impl FnMut(&Logged) -> Result<()>,
) -> Result<ReviewedAudit> {
    let mut review = Review::default();
    let mut audit = match (target, extent, &checks.since) {
        (AuditTarget::Export(export), AuditExtent::TilesOnly { log_key }, _) => {
            export.verify_tiles(&keys::verifier(log_key, "--trust")?, checks)?
        }
        (_, AuditExtent::TilesOnly { .. }, _) => return Err(VerifyError::NoTiles.into()),
        (AuditTarget::Export(export), AuditExtent::NewEvents, Some(kept)) if !checks.objects => {
            export.verify_since(kept, checks)?
        }
        _ => target.verify(checks, |logged| {
            review.note(logged);
            visit(logged)
        })?,
    };
    // What was gathered from a log that failed cannot be believed.
    if !audit.problems.is_empty() {
        review = Review::default();
    }
    audit.unchecked.push("the project's own files; `stagelog status` holds them against the record".into());
    Ok(ReviewedAudit { audit, review })
}

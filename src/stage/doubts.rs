//! Says what a successful run has signed about itself that should temper trust in its outputs.

use ledger_schema::body::KeptBecause;
use stagelog_replay::history::Success;

/// Returns a sentence for each such thing. A replay that passes does not dispel any of them.
pub fn signed_doubts(run: &Success) -> Vec<String> {
    let stage = &run.name;
    let mut doubts: Vec<_> =
        run.finished.warnings.iter().map(|warning| format!("when {stage} ran, {warning}")).collect();
    // A replay does without unfinished work, and so shows that the run did not depend on it.
    for kept in run.started.started_from.iter().filter(|kept| kept.reason == KeptBecause::Persist) {
        let path = &kept.artifact.path;
        doubts
            .push(format!("{stage} started from what lay at {path}; that it can do without was not checked"));
    }
    doubts
}

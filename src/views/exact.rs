//! Says in words where exact arithmetic has computed.

use ledger_schema::body::{ExactRun, StageReplayed};
use stagelog_replay::history::Success;

/// Returns the line below a verdict that names both devices. A stage that is not exact has none.
pub fn devices(replayed: &StageReplayed) -> Option<String> {
    let exact = replayed.exact.as_ref()?;
    let recorded = match &exact.recorded {
        Some(recorded) => format!("recorded on {}", device(recorded)),
        None => "nothing computed exactly in the record".to_owned(),
    };
    let rerun = match &exact.replayed {
        Some(rerun) => format!("replayed on {}", device(rerun)),
        None => "nothing computed exactly in the rerun".to_owned(),
    };
    Some(format!("exact arithmetic: {recorded}, {rerun}"))
}

/// Says what came of a run's request for exact arithmetic, if it made one.
pub fn of_run(run: &Success) -> Option<String> {
    let version = run.spec().exact.as_ref()?.version;
    Some(match &run.finished.exact {
        Some(exact) => format!("version {version}, {}", computed(exact)),
        None => "asked for, but nothing computed under it".to_owned(),
    })
}

/// Says where a run has computed, and who chose that.
pub fn computed(exact: &ExactRun) -> String {
    let placed = if exact.placed { ", placed there by --device" } else { "" };
    format!("on {}{placed}", device(exact))
}

fn device(exact: &ExactRun) -> &str {
    if exact.is_on_gpu() { &exact.device } else { "the CPU" }
}

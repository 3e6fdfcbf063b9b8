//! Projections that are the same on every machine, to be committed and compared.
//!
//! Invariant: two independent runs of one pipeline on the same data give equal projections. So a
//! projection has no time, host, key, absolute path, finishing order or replay result, and no digest
//! of anything that may vary.
//!
//! Invariant: a projection never changes its form. It names each field that it takes from an
//! event, and a new form is a new version, beside the old one.
//!
//! Checked by `machine_and_order_leave_no_trace`.

mod coverage;
mod diff;
mod portable;
mod render;
mod results;
mod variation;

use std::collections::BTreeSet;

use ledger_schema::{
    StageName,
    body::{FeaturesComputed, HandoffFrozen, ProtocolLocked, SourceAcquired, SplitComputed},
};
use serde_json::{Map, Value};

pub use coverage::{Coverage, CoveredOutput, coverage};
pub use diff::{Difference, diff};
pub use render::render;

use crate::history::Success;

/// The projections that a new snapshot has, each with its version.
pub const PROJECTIONS: &[(&str, u32)] = &[
    ("stages", 1),
    ("sources", 1),
    ("features", 1),
    ("splits", 1),
    ("models", 1),
    ("locks", 1),
    ("handoffs", 1),
    ("benchmarks", 1),
];

// Version 1 of each of these projections has these fields of one kind of event.
const SOURCE_FIELDS: &[&str] = &["sha256", "size", "credit", "members"];
const FEATURE_FIELDS: &[&str] = &["records", "features", "tensors", "excluded"];
const LOCK_FIELDS: &[&str] = &["files"];
const HANDOFF_FIELDS: &[&str] =
    &["manifest", "code_archive", "code_files", "payload_files", "payload_bytes", "rebuild_maps"];
const SPLIT_FIELDS: &[&str] = &[
    "dataset",
    "source_records",
    "unseen_records",
    "seen_records",
    "embargoed_records",
    "unseen_observed_bindings",
    "exclusions",
    "primary_eligible",
    "secondary_eligible",
];

/// Computes one projection from the latest success of each stage. Returns `None` if this build does not have that
/// projection in that version.
pub fn project(name: &str, version: u32, runs: &[Success]) -> Option<Value> {
    let varying = variation::stages_with_varying_inputs(runs);
    let inputs_vary = |run: &Success| varying.contains(&run.name);
    let projection = match (name, version) {
        ("stages", 1) => by_stage(runs, |run| Some(results::stage(run, inputs_vary(run)))),
        ("models", 1) => by_stage(runs, |run| results::model(run, inputs_vary(run))),
        ("benchmarks", 1) => by_stage(runs, results::benchmark),
        ("sources", 1) => reported_fields(runs, &varying, SourceAcquired::KIND, SOURCE_FIELDS),
        ("features", 1) => reported_fields(runs, &varying, FeaturesComputed::KIND, FEATURE_FIELDS),
        ("locks", 1) => reported_fields(runs, &varying, ProtocolLocked::KIND, LOCK_FIELDS),
        ("handoffs", 1) => reported_fields(runs, &varying, HandoffFrozen::KIND, HANDOFF_FIELDS),
        ("splits", 1) => reported_fields(runs, &varying, SplitComputed::KIND, SPLIT_FIELDS),
        _ => return None,
    };
    Some(projection)
}

/// Returns the digests of each stage's inputs, in the order of its spec. A stage whose inputs may vary is left out.
///
/// These digests say whether a stage has changed. They are no part of its result.
pub fn input_digests(runs: &[Success]) -> Value {
    let varying = variation::stages_with_varying_inputs(runs);
    by_stage(runs, |run| {
        if varying.contains(&run.name) {
            return None;
        }
        Some(run.started.inputs.iter().map(|input| input.digest.to_string()).collect())
    })
}

/// Returns an object that has, under each stage's name, what `describe` says of that stage, if anything.
fn by_stage(runs: &[Success], describe: impl Fn(&Success) -> Option<Value>) -> Value {
    let mut stages = Map::new();
    for run in runs {
        if let Some(description) = describe(run) {
            stages.insert(run.name.to_string(), description);
        }
    }
    stages.into()
}

/// Returns some fields of the last event of one kind that each stage reported.
fn reported_fields(runs: &[Success], varying: &BTreeSet<&StageName>, kind: &str, fields: &[&str]) -> Value {
    by_stage(runs, |run| {
        // These events describe a stage's files, so they may vary whenever its inputs or outputs may.
        if varying.contains(&run.name) || !variation::varying_outputs(run).is_empty() {
            return None;
        }
        let report = run.reports.iter().rfind(|report| report.kind == kind)?;
        let mut picked = Map::new();
        for &field in fields {
            if let Some(value) = report.body.get(field) {
                picked.insert(field.to_owned(), value.clone());
            }
        }
        Some(picked.into())
    })
}

#[cfg(test)]
mod tests {
    use ledger_schema::{Digest, body::Contract};
    use serde_json::json;

    use super::*;
    use crate::testing::{Log, finished, started};

    fn stages(log: &Log) -> Value {
        let runs: Vec<_> = log.stages().into_iter().filter_map(|stage| stage.success).collect();
        project("stages", 1, &runs).unwrap()
    }

    #[test]
    fn machine_and_order_leave_no_trace() {
        let run_on = |home: &str, order: [&str; 2]| {
            let mut log = Log::new();
            for name in order {
                let mut start = started(&[&format!("{home}/big data/set.bin")], &[name]);
                start.environment.project = format!("{home}/project");
                start.environment.host = home.into();
                let run = format!(
                    "{home}/bin/fit --to={home}/project/{name} '{home}/big data/set.bin' 2>/dev/null"
                );
                start.spec.params.insert("run".into(), run.into());
                log.new_chain().witness(name, start).witness(name, finished(&[(name, "1")]));
            }
            stages(&log)
        };
        let snapshot = run_on("/home/a", ["x", "y"]);
        assert_eq!(snapshot, run_on("/mnt/users/b", ["y", "x"]));
        assert_eq!(snapshot["x"]["params"]["run"], "…/fit --to=./x '…/set.bin' 2>/dev/null");
    }

    #[test]
    fn nothing_downstream_of_a_measurement_shows_a_digest() {
        let mut bench = started(&[], &["results/time", "model"]);
        bench.spec.outputs[0].compare = Contract::Observed;
        let mut log = Log::new();
        log.succeed("mail", &["plot"], &[("mail", "4")]);
        log.witness("bench", bench).witness("bench", finished(&[("results/time", "1"), ("model", "2")]));
        log.succeed("plot", &["results"], &[("plot", "3")]).succeed("pack", &["model"], &[("pack", "5")]);

        let snapshot = stages(&log);
        let output = |stage: &str, path: &str| snapshot[stage]["outputs"][path].clone();
        assert_eq!(output("bench", "results/time"), json!({"compare": "observed"}));
        assert_eq!(output("plot", "plot"), json!({"compare": "bytes"}));
        assert_eq!(output("mail", "mail"), json!({"compare": "bytes"}));
        assert_eq!(output("bench", "model")["sha256"], json!(Digest::of("2")));
        assert_eq!(output("pack", "pack")["sha256"], json!(Digest::of("5")));
    }
}

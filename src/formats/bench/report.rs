//! Writes what programs read of a comparison: the report file, and the line on stdout.
//!
//! Invariant: these bytes are promised, and not one may change. [`python::dump`] sorts the keys of a report, so
//! the order of the fields here does not matter.

use std::{fmt, fs, path::Path};

use ledger_schema::body::{BenchmarkCompared, BenchmarkStatus, Comparison};
use schemars::JsonSchema;
use serde::{Deserialize as _, Serialize};
use serde_json::Value;

use super::{
    measurement::{KeyPart, Measurement},
    python,
};
use crate::base::{
    error::{Doing as _, Result},
    os::files,
};

#[derive(Serialize)]
struct RepeatCheckReport<'a> {
    schema: &'static str,
    threshold: f64,
    maximum_relative_difference: f64,
    status: BenchmarkStatus,
    comparisons: Vec<RepeatCheckPair<'a>>,
}

#[derive(Serialize)]
struct RepeatCheckPair<'a> {
    /// The tensor-parallel size.
    tp: i64,
    batch_spec: &'a str,
    first_mean_s: f64,
    second_mean_s: f64,
    relative_difference: f64,
    pass: bool,
}

#[derive(Serialize)]
struct GeneralBenchReport<'a> {
    schema: &'static str,
    format: Option<&'a str>,
    regression: bool,
    threshold: f64,
    maximum_relative_difference: f64,
    status: BenchmarkStatus,
    comparisons: &'a [Comparison],
}

/// Writes the report of the repeat-check script that this command replaces, which CI jobs read. `rows` are the
/// measurements of one side, in the order of the event's comparisons.
pub(super) fn repeat_check(event: &BenchmarkCompared, rows: &[Measurement]) -> String {
    let mut comparisons = Vec::new();
    for (pair, row) in event.comparisons.iter().zip(rows) {
        let [KeyPart::Number { value: tp, .. }, KeyPart::Text(batch_spec)] = row.key.0.as_slice() else {
            unreachable!("rows have this key")
        };
        comparisons.push(RepeatCheckPair {
            tp: *tp,
            batch_spec,
            first_mean_s: pair.first.value,
            second_mean_s: pair.second.value,
            relative_difference: pair.relative_difference,
            pass: pair.status == BenchmarkStatus::Pass,
        });
    }
    python::dump(&RepeatCheckReport {
        schema: "frontier-code-longctx-repeat-check-v1",
        threshold: event.threshold,
        maximum_relative_difference: event.maximum_relative_difference,
        status: event.status,
        comparisons,
    })
}

/// Writes the report of any comparison that is not a repeat check.
pub(super) fn general(event: &BenchmarkCompared) -> String {
    python::dump(&GeneralBenchReport {
        schema: "stagelog-bench-v1",
        format: event.format.as_deref(),
        regression: event.regression,
        threshold: event.threshold,
        maximum_relative_difference: event.maximum_relative_difference,
        status: event.status,
        comparisons: &event.comparisons,
    })
}

/// The one line that `bench compare` prints on stdout, with or without `--json`.
#[derive(Serialize, JsonSchema)]
pub struct BenchCompareOutput {
    /// The result of the whole comparison.
    status: BenchmarkStatus,
    /// The largest relative difference of any pair.
    max: f64,
}

impl BenchCompareOutput {
    pub fn of(event: &BenchmarkCompared) -> Self {
        Self { status: event.status, max: event.maximum_relative_difference }
    }
}

/// The line is spaced, and its number is spelled, as by Python's `json.dumps`.
impl fmt::Display for BenchCompareOutput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { status, max } = self;
        write!(f, r#"{{"status": "{status}", "max": {}}}"#, python::float(*max))
    }
}

/// Removes the report of an earlier comparison from `output`. Whatever goes wrong later, an earlier PASS must not
/// be taken for this run's. Any other file stays, since it may be a result that was named by mistake.
pub fn remove_stale_report(output: &Path) -> Result<()> {
    // If the output is a link, the link stays, so that the new report goes where it leads.
    let Ok(real) = output.canonicalize() else { return Ok(()) };
    if is_report(output) {
        fs::remove_file(real).doing("remove", output)?;
    }
    Ok(())
}

/// Whether a file holds a verdict, ours or another tool's, and no results.
fn is_report(path: &Path) -> bool {
    if !files::is_replaceable(path) {
        return false;
    }
    let Ok(text) = files::read_long_text(path) else { return false };
    let Ok(json) = serde_json::from_str::<Value>(&text) else { return false };
    let has_verdict = BenchmarkStatus::deserialize(&json["status"]).is_ok();
    has_verdict && json.get("rows").is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_verdict_is_removed_but_no_other_file_is() {
        let folder = tempfile::tempdir().unwrap();
        let output = folder.path().join("report.json");
        remove_stale_report(&output).unwrap();
        for (content, stays) in [
            (r#"{"status": "PASS"}"#, false),
            (r#"{"status": "PASS", "rows": []}"#, true),
            (r#"{"status": "running"}"#, true),
            ("my notes", true),
        ] {
            fs::write(&output, content).unwrap();
            remove_stale_report(&output).unwrap();
            assert_eq!(output.exists(), stays, "{content}");
        }
    }
}

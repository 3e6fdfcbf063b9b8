//! What a comparison writes, for programs and for people.

use std::path::Path;

use ledger_schema::body::{BenchmarkCompared, BenchmarkStatus, Comparison};
use serde::Deserialize as _;
use serde_json::{Value, json};

use super::{
    measurement::{Measurement, Part},
    python,
};
use crate::base::os::files;

/// The report of the script that this command replaces. CI jobs read it, so not a byte may change.
pub(super) fn repeat_check(event: &BenchmarkCompared, rows: &[Measurement]) -> String {
    let comparison = |(pair, row): (&Comparison, &Measurement)| {
        let [Part::Number(_, tp), Part::Text(batch_spec)] = row.key.0.as_slice() else {
            unreachable!("rows have this key")
        };
        json!({
            "tp": tp,
            "batch_spec": batch_spec,
            "first_mean_s": pair.first.value,
            "second_mean_s": pair.second.value,
            "relative_difference": pair.relative_difference,
            "pass": pair.status == BenchmarkStatus::Pass,
        })
    };
    python::dump(&common(
        "frontier-code-longctx-repeat-check-v1",
        event,
        event.comparisons.iter().zip(rows).map(comparison).collect(),
    ))
}

pub(super) fn general(event: &BenchmarkCompared) -> String {
    let mut report = common("stagelog-bench-v1", event, json!(event.comparisons));
    (report["format"], report["regression"]) = (json!(event.format), json!(event.regression));
    python::dump(&report)
}

fn common(schema: &str, event: &BenchmarkCompared, comparisons: Value) -> Value {
    json!({
        "schema": schema,
        "threshold": event.threshold,
        "maximum_relative_difference": event.maximum_relative_difference,
        "status": event.status,
        "comparisons": comparisons,
    })
}

/// Whether a file is a verdict, ours or another's, and no result.
pub fn is_report(path: &Path) -> bool {
    let text =
        files::is_replaceable(path).then(|| files::read_long_text(path).ok()).flatten().unwrap_or_default();
    let json = serde_json::from_str::<Value>(&text).unwrap_or_default();
    json.get("rows").is_none() && BenchmarkStatus::deserialize(&json["status"]).is_ok()
}

/// All that the command prints on stdout.
pub fn status_line(event: &BenchmarkCompared) -> String {
    format!(
        r#"{{"status": "{}", "max": {}}}"#,
        event.status,
        python::float(event.maximum_relative_difference)
    )
}

pub fn describe(pair: &Comparison) -> String {
    let Comparison { key, metric, unit, first, second, .. } = pair;
    let interval = pair
        .interval
        .map(|[low, high]| format!(", {} to {}", percent(low), percent(high)))
        .unwrap_or_default();
    let [first, second] = [first, second].map(|side| quantity(side.value, unit));
    format!("{key} {metric}: {first} → {second} ({}{interval})", percent(pair.relative_difference))
}

pub fn percent(part: f64) -> String {
    format!("{}%", digits(part * 100.0, 3))
}

/// `215 ns`, `84.2 inferences/s`.
pub fn quantity(value: f64, unit: &str) -> String {
    let (factor, unit) = match value.abs() {
        _ if unit != "s" => (1.0, unit),
        1.0.. => (1.0, "s"),
        1e-3.. => (1e3, "ms"),
        1e-6.. => (1e6, "µs"),
        _ => (1e9, "ns"),
    };
    format!("{} {unit}", digits(value * factor, 4)).trim_end().to_owned()
}

/// Rounds to so many significant digits.
fn digits(value: f64, count: usize) -> f64 {
    format!("{value:.0$e}", count - 1).parse().unwrap_or(value)
}

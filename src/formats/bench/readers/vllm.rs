//! Reads the results of vLLM's benchmarks.

use super::row::ResultRow;
use crate::{
    base::error::Result,
    formats::bench::{
        BenchReadError,
        measurement::{KeyPart, Measurement, MeasurementKey},
        statistics::MeasuredValue,
    },
};

/// Reads attention benchmarks that were gathered over several tensor-parallel sizes. The repeat check looks at
/// means alone, so no spread is read.
pub fn repeat_check(rows: &[ResultRow<'_>]) -> Result<Vec<Measurement>> {
    let mut measurements = Vec::new();
    for row in rows {
        row.check_no_failure("error")?;
        // `report::repeat_check` takes this key apart again.
        let key = MeasurementKey(vec![
            KeyPart::Number { label: "tp", value: row.integer("tensor_parallel_size")? },
            KeyPart::Text(row.text("config.batch_spec")?),
        ]);
        let mean = MeasuredValue::alone(row.number("mean_time")?);
        measurements.push(Measurement::new(&row.place, &key, "mean_time", "s", mean));
    }
    Ok(measurements)
}

/// Reads the attention benchmark, in which each row is one backend on one batch.
pub fn attention(rows: &[ResultRow<'_>]) -> Result<Vec<Measurement>> {
    let mut measurements = Vec::new();
    for row in rows {
        row.check_no_failure("error")?;
        let key = MeasurementKey::of([row.text("config.backend")?, row.text("config.batch_spec")?]);
        let mean = MeasuredValue {
            value: row.number("mean_time")?,
            spread: row.spread("std_time", "config.repeats"),
        };
        measurements.push(Measurement::new(&row.place, &key, "mean_time", "s", mean));
        measurements.extend(row.extras(&key, &["min_time", "max_time"], "s"));
        measurements.extend(row.extras(&key, &["throughput_tokens_per_sec"], "tokens/s"));
    }
    Ok(measurements)
}

/// Reads the serving benchmark, in which each row is one model under one load.
pub fn serving(rows: &[ResultRow<'_>]) -> Result<Vec<Measurement>> {
    let mut measurements = Vec::new();
    for row in rows {
        check_all_completed(row)?;
        let key = serving_key(row)?;
        let throughput = MeasuredValue::alone(row.number("output_throughput")?);
        measurements.push(Measurement::new(&row.place, &key, "output_throughput", "tokens/s", throughput));
        measurements.extend(row.extras(&key, &["request_throughput"], "requests/s"));
        measurements.extend(row.extras(&key, &["total_token_throughput"], "tokens/s"));
        measurements.extend(latencies(row, &key));
    }
    Ok(measurements)
}

fn check_all_completed(row: &ResultRow<'_>) -> Result<()> {
    row.check_no_failure("failed")?;
    if let Ok(completed) = row.number("completed")
        && let Ok(sent) = row.number("num_prompts")
        && completed < sent
    {
        return Err(row.refusal(BenchReadError::RequestsFailed { completed, sent }));
    }
    Ok(())
}

fn serving_key(row: &ResultRow<'_>) -> Result<MeasurementKey> {
    let mut parts = vec![row.text("model_id")?];
    for field in ["request_rate", "max_concurrency"] {
        if let Ok(load) = row.number(field) {
            parts.push(format!("{field}={load}"));
        }
    }
    Ok(MeasurementKey::of(parts))
}

/// Reads each field that holds a latency, such as `mean_ttft_ms` or `p99_itl_ms`.
fn latencies(row: &ResultRow<'_>, key: &MeasurementKey) -> Vec<Measurement> {
    let mut measurements = Vec::new();
    for metric in row.field_names() {
        if !metric.ends_with("_ms") || metric.starts_with("std_") {
            continue;
        }
        let Ok(value) = row.number(metric) else { continue };
        let measurement = match metric.strip_prefix("mean_") {
            // A request is one sample of each latency, except of the time between tokens.
            Some(latency) if latency != "itl_ms" => {
                let spread = row.spread(&format!("std_{latency}"), "completed");
                Measurement::new(&row.place, key, metric, "ms", MeasuredValue { value, spread })
            }
            _ => Measurement::new(&row.place, key, metric, "ms", MeasuredValue::alone(value)).usual(false),
        };
        measurements.push(measurement);
    }
    measurements
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_serving_run_counts_only_if_every_request_completed() {
        let mut run = json!({
            "model_id": "m", "request_rate": 4, "num_prompts": 9, "completed": 9, "output_throughput": 100,
            "mean_ttft_ms": 20, "std_ttft_ms": 3, "p99_ttft_ms": 30, "mean_itl_ms": 5,
        });
        let measurements = serving(&ResultRow::list("a.json", &run)).unwrap();
        let usual: Vec<_> = measurements.iter().filter(|one| one.is_usual).map(|one| &one.metric).collect();
        assert_eq!(usual, ["output_throughput", "mean_ttft_ms"]);
        assert_eq!(measurements[0].key.to_string(), "m request_rate=4");

        run["completed"] = 8.into();
        let error = serving(&ResultRow::list("a.json", &run)).err().unwrap();
        assert_eq!(error.to_string(), "a.json: the benchmark failed: 8 of 9 requests completed");
    }
}

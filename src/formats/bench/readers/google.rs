//! Reads the results of Google Benchmark. Each repetition is a row, and further rows sum them up.

use std::collections::BTreeMap;

use super::row::ResultRow;
use crate::{
    base::error::Result,
    formats::bench::{
        BenchReadError,
        measurement::{Measurement, MeasurementKey},
        python,
        statistics::MeasuredValue,
    },
};

/// The parts of a name that start like this say how long it was measured, and not what was measured.
const EFFORT_PREFIXES: [&str; 4] = ["repeats:", "iterations:", "min_time:", "min_warmup_time:"];

/// The rows of one benchmark.
#[derive(Default)]
struct GoogleBenchmark<'a> {
    repetitions: Vec<&'a ResultRow<'a>>,
    /// The rows that sum up the repetitions, by names such as `mean` and `stddev`.
    aggregates: BTreeMap<String, &'a ResultRow<'a>>,
}

pub fn read(rows: &[ResultRow<'_>]) -> Result<Vec<Measurement>> {
    let mut benchmarks = BTreeMap::<String, GoogleBenchmark<'_>>::new();
    for row in rows {
        for field in ["error_message", "error_occurred"] {
            row.check_no_failure(field)?;
        }
        // The `name` of an aggregate has a suffix that its `run_name` lacks, but old versions write only `name`.
        let name = row.text("run_name").or_else(|_| row.text("name"))?;
        if row.get("skipped").is_some_and(python::is_true) {
            let reason = row.text("skip_message").unwrap_or_else(|_| "it gives no reason".to_owned());
            return Err(row.refusal(BenchReadError::Skipped { name, reason }));
        }
        let benchmark = benchmarks.entry(name).or_default();
        if let Ok(aggregate) = row.text("aggregate_name") {
            benchmark.aggregates.insert(aggregate, row);
        } else {
            benchmark.repetitions.push(row);
        }
    }

    let mut measurements = Vec::new();
    for (name, benchmark) in &benchmarks {
        measurements.extend(benchmark.measurements(&key_of(name))?);
    }
    Ok(measurements)
}

fn key_of(name: &str) -> MeasurementKey {
    let is_effort = |part: &str| EFFORT_PREFIXES.iter().any(|prefix| part.starts_with(prefix));
    let parts: Vec<&str> = name.split('/').filter(|part| !is_effort(part)).collect();
    MeasurementKey::of([parts.join("/")])
}

impl GoogleBenchmark<'_> {
    fn measurements(&self, key: &MeasurementKey) -> Result<Vec<Measurement>> {
        // A family's complexity has rows of its own, with no time.
        let Some(row) = self.repetitions.first().or(self.aggregates.get("mean")) else {
            return Ok(Vec::new());
        };
        let time_unit = row.text("time_unit")?;
        let metrics = [
            ("real_time", time_unit.as_str()),
            ("cpu_time", time_unit.as_str()),
            ("items_per_second", "items/s"),
            ("bytes_per_second", "bytes/s"),
        ];

        let mut measurements = Vec::new();
        for (metric, unit) in metrics {
            let is_usual = metric == "real_time";
            if is_usual || row.get(metric).is_some() {
                let mean = self.mean(metric, row)?;
                measurements.push(Measurement::new(&row.place, key, metric, unit, mean).usual(is_usual));
            }
        }
        Ok(measurements)
    }

    /// Takes the mean of the repetitions. A file may have only the aggregates, and `row` is then the one with the
    /// means.
    fn mean(&self, metric: &str, row: &ResultRow<'_>) -> Result<MeasuredValue> {
        if self.repetitions.is_empty() {
            let spread = match self.aggregates.get("stddev") {
                Some(deviations) => deviations.spread(metric, "repetitions"),
                None => None,
            };
            return Ok(MeasuredValue { value: row.number(metric)?, spread });
        }
        let mut samples = Vec::new();
        for repetition in &self.repetitions {
            samples.push(repetition.sample(metric)?);
        }
        Ok(MeasuredValue::mean_of(&samples))
    }
}

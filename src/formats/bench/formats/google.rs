//! Google Benchmark. Each repetition is a row, and more rows sum them up.

use std::collections::BTreeMap;

use super::row::Row;
use crate::{
    base::error::Result,
    formats::bench::{
        measurement::{Key, Measurement},
        statistics,
        statistics::Spread,
    },
};

/// These parts of a name say how long it was measured, not what.
const EFFORT: [&str; 4] = ["repeats:", "iterations:", "min_time:", "min_warmup_time:"];

#[derive(Default)]
struct Benchmark<'a> {
    repetitions: Vec<&'a Row<'a>>,
    aggregates: BTreeMap<String, &'a Row<'a>>,
}

pub fn read(rows: &[Row<'_>]) -> Result<Vec<Measurement>> {
    let mut benchmarks = BTreeMap::<_, Benchmark<'_>>::new();
    for row in rows {
        for field in ["error_message", "error_occurred", "skipped"] {
            row.check_no(field)?;
        }
        let benchmark = benchmarks.entry(row.text("run_name").or_else(|_| row.text("name"))?).or_default();
        match row.text("aggregate_name") {
            Ok(aggregate) => drop(benchmark.aggregates.insert(aggregate, row)),
            Err(_) => benchmark.repetitions.push(row),
        }
    }

    let mut found = Vec::new();
    for (name, benchmark) in &benchmarks {
        let parts = name.split('/').filter(|part| !EFFORT.iter().any(|effort| part.starts_with(effort)));
        let key = Key::of([Vec::from_iter(parts).join("/")]);
        // A family's complexity has rows of its own, with no time.
        let Some(row) = benchmark.repetitions.first().or(benchmark.aggregates.get("mean")) else { continue };
        let time = row.text("time_unit")?;
        for (metric, unit) in [
            ("real_time", &*time),
            ("cpu_time", &time),
            ("items_per_second", "items/s"),
            ("bytes_per_second", "bytes/s"),
        ] {
            let is_usual = metric == "real_time";
            if is_usual || row.get(metric).is_some() {
                found.push(
                    Measurement::new(&row.place, &key, metric, unit, benchmark.mean(metric, row)?)
                        .usual(is_usual),
                );
            }
        }
    }
    Ok(found)
}

impl Benchmark<'_> {
    /// With no repetitions, `row` is their mean.
    fn mean(&self, metric: &str, row: &Row<'_>) -> Result<(f64, Option<Spread>)> {
        if self.repetitions.is_empty() {
            return Ok((
                row.number(metric)?,
                self.aggregates.get("stddev").and_then(|row| row.spread(metric, "repetitions")),
            ));
        }
        Ok(statistics::summarize(
            &self.repetitions.iter().map(|row| row.sample(metric)).collect::<Result<Vec<_>>>()?,
        ))
    }
}

//! criterion.rs. One benchmark is a folder: its name, its estimates and its samples are three files.

use std::{collections::BTreeMap, path::Path};

use serde_json::Value;

use super::row::{Row, check_sample};
use crate::{
    base::error::{Error, Result},
    formats::bench::{
        measurement::{Key, Measurement},
        statistics,
        statistics::Spread,
    },
};

pub const CRITERION_FILES: [&str; 3] = ["benchmark.json", "estimates.json", "sample.json"];
/// The unit of what criterion found between two runs.
pub const CHANGE: &str = "relative change";

/// By folder.
#[derive(Default)]
pub struct Benchmarks(BTreeMap<String, Benchmark>);

#[derive(Default)]
struct Benchmark {
    place: String,
    name: Option<String>,
    estimates: Option<Value>,
    samples: Option<(f64, Option<Spread>)>,
}

impl Benchmarks {
    /// Says whether the file is one of criterion's.
    pub fn take(&mut self, path: &str, json: &Value) -> Result<bool> {
        let row = Row { place: path.to_owned(), value: json };
        let Some(sign) =
            ["full_id", "mean.point_estimate", "iters"].into_iter().find(|field| row.get(field).is_some())
        else {
            return Ok(false);
        };
        let benchmark = self.0.entry(Path::new(path).with_file_name("").display().to_string()).or_default();
        let is_repeat = match sign {
            "full_id" => benchmark.name.replace(row.text(sign)?).is_some(),
            "iters" => benchmark.samples.replace(samples(&row)?).is_some(),
            _ => benchmark.estimates.replace(json.clone()).is_some(),
        };
        if is_repeat {
            return Err(row
                .refusal(format!("it is a duplicate of {}", benchmark.place))
                .old_hint("give each benchmark a folder, as criterion does"));
        }
        benchmark.place = row.place;
        Ok(true)
    }

    pub fn finish(self) -> Result<Vec<Measurement>> {
        let mut found = Vec::new();
        for Benchmark { place, name, estimates, samples } in self.0.into_values() {
            let key = Key::of(name);
            let Some(estimates) = estimates else {
                let absent = || {
                    Error::bad_input("it holds a name, and no measurement")
                        .at(&place)
                        .old_hint("give its whole folder")
                };
                found.push(Measurement::new(&place, &key, "mean", "ns", samples.ok_or_else(absent)?));
                continue;
            };
            let row = Row { place, value: &estimates };
            let unit = if row.get("std_dev").is_some() { "ns" } else { CHANGE };
            for metric in ["mean", "median", "slope"].into_iter().filter(|metric| row.get(metric).is_some()) {
                let error = row
                    .number(&format!("{metric}.standard_error"))
                    .ok()
                    .filter(|error| (0.0..f64::INFINITY).contains(error));
                let sampled = samples.and_then(|(_, spread)| spread).filter(|_| metric == "mean");
                let spread = sampled.or(error.map(|standard_error| Spread { standard_error, samples: None }));
                let estimate = (row.number(&format!("{metric}.point_estimate"))?, spread);
                found
                    .push(Measurement::new(&row.place, &key, metric, unit, estimate).usual(metric == "mean"));
            }
        }
        Ok(found)
    }
}

/// Each sample is the time of many iterations.
fn samples(row: &Row<'_>) -> Result<(f64, Option<Spread>)> {
    let (times, iterations) = (row.numbers("times")?, row.numbers("iters")?);
    if times.len() != iterations.len() {
        return Err(row.refusal("its `times` and `iters` differ in length"));
    }
    let each =
        times.iter().zip(iterations).map(|(time, iterations)| check_sample("a time", time / iterations));
    Ok(statistics::summarize(&each.collect::<Result<Vec<_>>>().map_err(|error| error.at(&row.place))?))
}

//! Reads the results of criterion.rs. One benchmark is a folder, with its name, its estimates and its samples in
//! three files.

use std::{collections::BTreeMap, path::Path};

use serde_json::Value;

use super::row::{ResultRow, check_sample};
use crate::{
    base::error::{Error, Result},
    formats::bench::{
        BenchReadError,
        measurement::{Measurement, MeasurementKey},
        statistics::{MeasuredValue, Spread, is_finite_from_zero},
    },
};

pub const CRITERION_ESTIMATES: &str = "estimates.json";
pub const CRITERION_FILES: [&str; 3] = ["benchmark.json", CRITERION_ESTIMATES, "sample.json"];
/// This unit marks the change that criterion found between two runs. It can be shown, but not compared.
pub const CRITERION_CHANGE_UNIT: &str = "relative change";

/// Collects criterion's files, until all those of each benchmark have been seen.
#[derive(Default)]
pub struct CriterionFiles {
    by_folder: BTreeMap<String, CriterionBenchmark>,
}

#[derive(Default)]
struct CriterionBenchmark {
    /// The path of the file that was added last, for messages.
    place: String,
    name: Option<String>,
    estimates: Option<Value>,
    mean_of_samples: Option<MeasuredValue>,
}

impl CriterionFiles {
    /// Adds a file to the benchmark of its folder. Returns `false`, and adds nothing, if it is not criterion's.
    pub fn add(&mut self, path: &str, json: &Value) -> Result<bool> {
        let row = ResultRow { place: path.to_owned(), value: json };
        let is_name = row.get("full_id").is_some();
        let is_estimates = row.get("mean.point_estimate").is_some();
        let is_samples = row.get("iters").is_some();
        if !is_name && !is_estimates && !is_samples {
            return Ok(false);
        }

        let folder = Path::new(path).with_file_name("").display().to_string();
        let benchmark = self.by_folder.entry(folder).or_default();
        let had_such_a_file = if is_name {
            benchmark.name.replace(row.text("full_id")?).is_some()
        } else if is_estimates {
            benchmark.estimates.replace(json.clone()).is_some()
        } else {
            benchmark.mean_of_samples.replace(mean_of_samples(&row)?).is_some()
        };
        if had_such_a_file {
            return Err(
                row.refusal(BenchReadError::CriterionFileTwice { earlier_place: benchmark.place.clone() })
            );
        }
        benchmark.place = row.place;
        Ok(true)
    }

    pub fn into_measurements(self) -> Result<Vec<Measurement>> {
        let mut measurements = Vec::new();
        for benchmark in self.by_folder.into_values() {
            measurements.extend(benchmark.measurements()?);
        }
        Ok(measurements)
    }
}

impl CriterionBenchmark {
    fn measurements(&self) -> Result<Vec<Measurement>> {
        let key = MeasurementKey::of(self.name.as_deref());
        let Some(estimates) = &self.estimates else {
            return match self.mean_of_samples {
                Some(mean) => Ok(vec![Measurement::new(&self.place, &key, "mean", "ns", mean)]),
                None => Err(Error::from(BenchReadError::CriterionNameAlone).at(&self.place)),
            };
        };

        let row = ResultRow { place: self.place.clone(), value: estimates };
        // The estimates of a change look like those of a run, but have no standard deviation.
        let unit = if row.get("std_dev").is_some() { "ns" } else { CRITERION_CHANGE_UNIT };
        let mut measurements = Vec::new();
        for metric in ["mean", "median", "slope"] {
            if row.get(metric).is_none() {
                continue;
            }
            let value = row.number(&format!("{metric}.point_estimate"))?;
            let measured = MeasuredValue { value, spread: self.spread_of(metric, &row) };
            measurements
                .push(Measurement::new(&self.place, &key, metric, unit, measured).usual(metric == "mean"));
        }
        Ok(measurements)
    }

    fn spread_of(&self, metric: &str, estimates: &ResultRow<'_>) -> Option<Spread> {
        // For the mean, the samples say more than criterion's own error does: they also give their count.
        if metric == "mean"
            && let Some(mean) = self.mean_of_samples
            && mean.spread.is_some()
        {
            return mean.spread;
        }
        match estimates.number(&format!("{metric}.standard_error")) {
            Ok(standard_error) if is_finite_from_zero(standard_error) => {
                Some(Spread { standard_error, samples: None })
            }
            _ => None,
        }
    }
}

/// Returns the mean time of one iteration. Each of criterion's samples is the time of many.
fn mean_of_samples(row: &ResultRow<'_>) -> Result<MeasuredValue> {
    let times = row.numbers("times")?;
    let iterations = row.numbers("iters")?;
    if times.len() != iterations.len() {
        return Err(row.refusal(BenchReadError::CriterionSamplesUneven));
    }
    let mut samples = Vec::new();
    for (time, iterations) in times.iter().zip(iterations) {
        let sample = time / iterations;
        check_sample(&row.place, "a time", sample)?;
        samples.push(sample);
    }
    Ok(MeasuredValue::mean_of(&samples))
}

//! `window-features`: the exact mean of each sensor over equal windows of each cycle.

mod error;
mod labels;

use std::collections::BTreeMap;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

pub use error::WindowError;

use self::labels::CycleLabels;
use super::{check_names, data_set::DataSet, features, invalid, repeated};
use crate::{
    base::{
        error::{Error, Result},
        settings::Invalid,
    },
    formats::{
        table::TableUse,
        tensors::{Tensor, TensorFile},
    },
    host::arithmetic::Means,
    stage::{Context, Declaration, Kind},
};

/// The names that `keep` cannot give to a tensor, because this stage, a split or the file format needs them.
const TAKEN_NAMES: [&str; 5] = ["x", "h", "groups", "masks", "__metadata__"];

/// Takes the exact mean of each sensor over equal windows of each cycle.
#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WindowFeatures {
    /// A zip or a folder.
    source: String,
    /// The table with a row for each cycle.
    labels: String,
    /// One for each of the first columns of the labels.
    factors: Vec<WindowFactor>,
    /// Further columns of the labels, by the name of their tensor.
    #[serde(default)]
    keep: BTreeMap<String, usize>,
    /// The length of a cycle.
    seconds: f64,
    /// The number of equal windows in a cycle.
    windows: usize,
    /// Rows in a group.
    #[serde(default = "one")]
    group_size: usize,
    /// Each has the table NAME.txt.
    sensors: Vec<Sensor>,
}

fn one() -> usize {
    1
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields, expecting = "struct Factor")]
#[schemars(rename = "Factor")]
struct WindowFactor {
    name: String,
    levels: Vec<f64>,
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
struct Sensor {
    name: String,
    #[serde(default)]
    unit: String,
    /// Samples a second.
    rate: f64,
}

impl Sensor {
    fn file(&self) -> String {
        format!("{}.txt", self.name)
    }
}

/// The rows or columns of a table that some values came from, as the output's metadata has them.
#[derive(Serialize)]
struct TableSpan {
    file: String,
    start: usize,
    end: usize,
}

impl Kind for WindowFeatures {
    fn declaration(&self) -> Declaration<'_> {
        Declaration { inputs: vec![&self.source], computes: true, ..Declaration::default() }
    }

    fn validate(&self) -> Result<(), Invalid> {
        if !self.seconds.is_finite() || self.seconds <= 0.0 {
            return Err(invalid("seconds", "`seconds` must be above 0"));
        }
        if self.windows == 0 {
            return Err(invalid("windows", "`windows` must be at least 1"));
        }
        if self.group_size == 0 {
            return Err(invalid("group_size", "`group_size` must be at least 1"));
        }
        check_names("factors", self.factors.iter().map(|factor| &factor.name))?;
        check_names("sensors", self.sensors.iter().map(|sensor| &sensor.name))?;
        for factor in &self.factors {
            factor.validate()?;
        }
        for sensor in &self.sensors {
            self.validate_sensor(sensor)?;
        }
        if let Some(name) = self.keep.keys().find(|name| TAKEN_NAMES.contains(&name.as_str())) {
            return Err(invalid("keep", format!("the name {name} is taken by another tensor")));
        }
        Ok(())
    }

    fn run(&self, context: &mut Context<'_>) -> Result<()> {
        let calculator = context.calculator();
        let data_set = DataSet::open(&context.input(0)?)?;
        let is_replay = context.recording().is_none();
        let CycleLabels { rows, levels, kept } = CycleLabels::read(self, &data_set, is_replay)?;

        // All tables are read before an error is chosen, so that the error does not depend on the threads.
        let results: Vec<Result<Vec<f64>>> = self
            .sensors
            .par_iter()
            .map(|sensor| self.read_means(&data_set, sensor, rows, is_replay, calculator.means()))
            .collect();
        let means_by_sensor = results.into_iter().collect::<Result<Vec<_>>>()?;

        let mut file = TensorFile::default();
        let names = self.describe(&mut file, rows);
        // A row of `x` has the windows of the first sensor, then those of the second, and so on.
        let row_of_x = |row: usize| {
            let windows = row * self.windows..(row + 1) * self.windows;
            means_by_sensor.iter().flat_map(move |means| &means[windows.clone()])
        };
        file.insert("x", Tensor::floats(&[rows, names.len()], (0..rows).flat_map(row_of_x).copied()));
        file.insert("h", Tensor::integers(&[rows, self.factors.len()], levels));
        let groups = (0..rows).map(|row| (row / self.group_size) as i64);
        file.insert("groups", Tensor::integers(&[rows], groups));
        for (name, column) in self.keep.keys().zip(kept) {
            file.insert(name, Tensor::integers(&[rows], column));
        }
        features::finish(context, file, names, Vec::new())
    }
}

impl WindowFeatures {
    /// Returns how many samples of this sensor a cycle has.
    fn columns(&self, sensor: &Sensor) -> usize {
        (self.seconds * sensor.rate).round() as usize
    }

    fn validate_sensor(&self, sensor: &Sensor) -> Result<(), Invalid> {
        let exact = self.seconds * sensor.rate;
        let columns = self.columns(sensor);
        // A product such as 0.1 × 30 misses its whole number by a rounding error.
        let is_whole = columns > 0 && (exact - columns as f64).abs() < 1e-9 * exact;
        if !is_whole || !columns.is_multiple_of(self.windows) {
            let message = format!(
                "{} has {exact} columns (seconds × rate), which do not make {} equal windows",
                sensor.name, self.windows
            );
            return Err(invalid("sensors", message));
        }
        Ok(())
    }

    /// Returns the means of one sensor's windows, row by row.
    fn read_means(
        &self,
        data_set: &DataSet,
        sensor: &Sensor,
        rows: usize,
        is_replay: bool,
        mut means: Means<'_>,
    ) -> Result<Vec<f64>> {
        let table = sensor.file();
        let columns = self.columns(sensor);
        let found_rows = data_set.table(&table, TableUse { is_replay, ..TableUse::default() }, |row| {
            if row.len() != columns {
                return Err(WindowError::WrongSampleCount {
                    found: row.len(),
                    expected: columns,
                    seconds: self.seconds,
                    rate: sensor.rate,
                }
                .into());
            }
            for window in row.chunks(columns / self.windows) {
                means.push(window.iter().copied())?;
            }
            Ok(())
        })?;
        if found_rows != rows {
            let error =
                WindowError::WrongRowCount { found: found_rows, expected: rows, labels: self.labels.clone() };
            return Err(Error::from(error).at(data_set.place(&table)));
        }

        let means = means.finish()?;
        if let Some(position) = means.iter().position(|mean| mean.is_nan()) {
            let error = WindowError::SumTooLarge { row: position / self.windows };
            return Err(Error::from(error).at(data_set.place(&table)));
        }
        Ok(means)
    }

    /// Writes down what each column means and where each value came from. Returns the features' names.
    fn describe(&self, file: &mut TensorFile, rows: usize) -> Vec<String> {
        let start_second = |window: usize| self.seconds * window as f64 / self.windows as f64;
        let mut names = Vec::new();
        let mut units = Vec::new();
        let mut rates = Vec::new();
        let mut source_columns = Vec::new();
        for sensor in &self.sensors {
            let width = self.columns(sensor) / self.windows;
            for window in 0..self.windows {
                names.push(format!(
                    "{}:seconds_{}_{}",
                    sensor.name,
                    start_second(window),
                    start_second(window + 1)
                ));
                units.push(&sensor.unit);
                rates.push(sensor.rate);
                source_columns.push(TableSpan {
                    file: sensor.file(),
                    start: window * width,
                    end: (window + 1) * width,
                });
            }
        }

        file.describe("units", &units);
        file.describe("rates", &rates);
        file.describe("factors", &self.factors);
        file.describe("keep", &self.keep);
        file.describe("source_rows", &TableSpan { file: self.labels.clone(), start: 0, end: rows });
        file.describe("source_columns", &source_columns);
        names
    }
}

impl WindowFactor {
    fn validate(&self) -> Result<(), Invalid> {
        let are_finite = self.levels.iter().all(|level| level.is_finite());
        if self.levels.is_empty() || !are_finite || repeated(&self.levels).is_some() {
            let message = format!("the levels of {} must be finite numbers, each given once", self.name);
            return Err(invalid("factors", message));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn settings(rate: f64) -> WindowFeatures {
        let settings = json!({
            "source": "d.zip", "labels": "profile.txt", "seconds": 3, "windows": 2,
            "factors": [{ "name": "valve", "levels": [1, 2] }],
            "sensors": [{ "name": "PS", "unit": "bar", "rate": rate }],
        });
        serde_json::from_value(settings).unwrap()
    }

    #[test]
    fn the_samples_of_a_cycle_must_make_equal_windows() {
        assert!(settings(2.0).validate().is_ok());
        for rate in [1.0, 2.1, 0.0, -2.0] {
            assert_eq!(settings(rate).validate().unwrap_err().key, "sensors");
        }
    }

    #[test]
    fn the_bytes_of_the_metadata_never_change() {
        let mut file = TensorFile::default();
        assert_eq!(settings(2.0).describe(&mut file, 7), ["PS:seconds_0_1.5", "PS:seconds_1.5_3"]);

        let mut promised = TensorFile::default();
        promised.describe("units", &json!(["bar", "bar"]));
        promised.describe("rates", &json!([2, 2]));
        promised.describe("factors", &json!([{ "name": "valve", "levels": [1, 2] }]));
        promised.describe("keep", &json!({}));
        promised.describe("source_rows", &json!({ "file": "profile.txt", "start": 0, "end": 7 }));
        promised.describe(
            "source_columns",
            &json!([{ "file": "PS.txt", "start": 0, "end": 3 }, { "file": "PS.txt", "start": 3, "end": 6 }]),
        );
        assert_eq!(file.to_bytes(), promised.to_bytes());
    }
}

//! `window-features`: the exact mean of each sensor over equal windows of each cycle.

use std::collections::BTreeMap;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{check_names, features, repeated};
use crate::{
    base::{
        error::{Error, Result},
        settings::Invalid,
        text::count,
    },
    formats::{
        table::Row,
        tensors::{Tensor, TensorFile},
    },
    host::arithmetic::Means,
    kinds::data_set::DataSet,
    stage::{Context, Declaration, Kind},
};

/// Past this, a double no longer tells one integer from the next.
const LARGEST_INTEGER: f64 = (1_u64 << 53) as f64;

/// Takes the exact mean of each sensor over equal windows of each cycle.
#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WindowFeatures {
    /// A zip or a folder.
    source: String,
    /// The table with a row for each cycle.
    labels: String,
    /// One for each of the first columns of the labels.
    factors: Vec<Factor>,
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
#[serde(deny_unknown_fields)]
struct Factor {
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

/// The columns that the labels file gives, row by row.
struct Labels {
    rows: usize,
    levels: Vec<i64>,
    kept: Vec<Vec<i64>>,
}

impl Kind for WindowFeatures {
    fn declaration(&self) -> Declaration<'_> {
        Declaration { inputs: vec![&self.source], computes: true, ..Declaration::default() }
    }

    fn validate(&self) -> Result<(), Invalid> {
        Invalid::unless(
            self.seconds.is_finite() && self.seconds > 0.0,
            "seconds",
            "`seconds` must be above 0",
        )?;
        Invalid::unless(self.windows > 0, "windows", "`windows` must be at least 1")?;
        Invalid::unless(self.group_size > 0, "group_size", "`group_size` must be at least 1")?;
        check_names("factors", &Vec::from_iter(self.factors.iter().map(|factor| &factor.name)))?;
        check_names("sensors", &Vec::from_iter(self.sensors.iter().map(|sensor| &sensor.name)))?;
        for Factor { name, levels } in &self.factors {
            let sound = !levels.is_empty()
                && repeated(levels).is_none()
                && levels.iter().all(|level| level.is_finite());
            Invalid::unless(
                sound,
                "factors",
                format_args!("the levels of {name} must be finite numbers, each given once"),
            )?;
        }
        for sensor in &self.sensors {
            let (exact, columns) = (self.seconds * sensor.rate, self.columns(sensor));
            let divides = columns > 0
                && (exact - columns as f64).abs() < 1e-9 * exact
                && columns.is_multiple_of(self.windows);
            let message = format_args!(
                "{} has {exact} columns (seconds × rate), which do not make {} equal windows",
                sensor.name, self.windows
            );
            Invalid::unless(divides, "sensors", message)?;
        }
        let taken = self
            .keep
            .keys()
            .find(|name| ["x", "h", "groups", "masks", "__metadata__"].contains(&name.as_str()));
        taken.map_or(Ok(()), |name| {
            Invalid::unless(false, "keep", format_args!("the name {name} is taken by another tensor"))
        })
    }

    fn run(&self, context: &mut Context<'_>) -> Result<()> {
        let calculator = context.calculator();
        let source = DataSet::open(&context.input(0)?)?;
        let Labels { rows, levels, kept } = self.read_labels(&source)?;
        // All are read before any is judged, so that the error does not depend on the threads.
        let means: Vec<_> = self
            .sensors
            .par_iter()
            .map(|sensor| self.read_means(&source, sensor, rows, calculator.means()))
            .collect();
        let means = means.into_iter().collect::<Result<Vec<_>>>()?;
        let x = (0..rows)
            .flat_map(|row| means.iter().flat_map(move |means| &means[row * self.windows..][..self.windows]));

        let mut file = TensorFile::default();
        let names = self.describe(&mut file, rows);
        file.insert("x", Tensor::floats(&[rows, names.len()], x.copied()));
        file.insert("h", Tensor::integers(&[rows, self.factors.len()], levels));
        file.insert("groups", Tensor::integers(&[rows], (0..rows).map(|row| (row / self.group_size) as i64)));
        for (name, column) in self.keep.keys().zip(kept) {
            file.insert(name, Tensor::integers(&[rows], column));
        }
        features::finish(context, file, names, Vec::new())
    }
}

impl WindowFeatures {
    fn columns(&self, sensor: &Sensor) -> usize {
        (self.seconds * sensor.rate).round() as usize
    }

    fn read_labels(&self, source: &DataSet) -> Result<Labels> {
        let mut labels = Labels { rows: 0, levels: Vec::new(), kept: vec![Vec::new(); self.keep.len()] };
        let needed =
            self.keep.values().map(|column| column.saturating_add(1)).fold(self.factors.len(), usize::max);
        labels.rows = source.table(&self.labels, |row| {
            if row.len() < needed {
                let message = format!(
                    "the row has {}, but `factors` and `keep` need {needed}",
                    count(row.len(), "column")
                );
                return Err(Error::bad_input(message).old_hint("columns are numbered from 0"));
            }
            for (column, factor) in self.factors.iter().enumerate() {
                labels.levels.push(factor.level_of(row, column)?);
            }
            for ((name, &column), kept) in self.keep.iter().zip(&mut labels.kept) {
                let value = row[column];
                if value.fract() != 0.0 || value.abs() >= LARGEST_INTEGER {
                    return Err(Error::bad_input(format!(
                        "{name} is {value} in column {column}, which is not an integer below 2^53"
                    )));
                }
                kept.push(value as i64);
            }
            Ok(())
        })?;
        Ok(labels)
    }

    /// The means of one sensor, row by row.
    fn read_means(
        &self,
        source: &DataSet,
        sensor: &Sensor,
        rows: usize,
        mut means: Means<'_>,
    ) -> Result<Vec<f64>> {
        let columns = self.columns(sensor);
        let found = source.table(&sensor.file(), |row| {
            if row.len() != columns {
                let (seconds, rate) = (self.seconds, sensor.rate);
                return Err(Error::bad_input(format!(
                    "the row has {}, but {seconds} s at {rate} Hz make {columns}",
                    count(row.len(), "column")
                ))
                .old_hint("check the row, and this sensor's `rate`"));
            }
            row.chunks(columns / self.windows).try_for_each(|window| means.push(window.iter().copied()))
        })?;
        if found != rows {
            return Err(Error::bad_input(format!(
                "it has {}, but {} has {rows}",
                count(found, "row"),
                self.labels
            ))
            .at(source.place(&sensor.file()))
            .old_hint("every file needs one row for each cycle"));
        }
        let means = means.finish()?;
        match means.iter().position(|mean| mean.is_nan()) {
            Some(at) => Err(Error::bad_input(format!(
                "the sum of a window of row {} is too large for a double",
                at / self.windows
            ))
            .at(source.place(&sensor.file()))
            .old_hint("rows of numbers are counted from 0")),
            None => Ok(means),
        }
    }

    /// Writes down what each column means and where each value came from. Returns the features' names.
    fn describe(&self, file: &mut TensorFile, rows: usize) -> Vec<String> {
        let features =
            || self.sensors.iter().flat_map(|sensor| (0..self.windows).map(move |window| (sensor, window)));
        let second = |window: usize| self.seconds * window as f64 / self.windows as f64;
        let name = |(sensor, window): (&Sensor, usize)| {
            format!("{}:seconds_{}_{}", sensor.name, second(window), second(window + 1))
        };
        let origin = |(sensor, window): (&Sensor, usize)| {
            let width = self.columns(sensor) / self.windows;
            json!({ "file": sensor.file(), "start": window * width, "end": (window + 1) * width })
        };

        file.describe("units", &features().map(|(sensor, _)| &sensor.unit).collect::<Vec<_>>());
        file.describe("rates", &features().map(|(sensor, _)| sensor.rate).collect::<Vec<_>>());
        file.describe("factors", &self.factors);
        file.describe("keep", &self.keep);
        file.describe("source_rows", &json!({ "file": self.labels, "start": 0, "end": rows }));
        file.describe("source_columns", &features().map(origin).collect::<Vec<_>>());
        features().map(name).collect()
    }
}

impl Factor {
    fn level_of(&self, row: &Row, column: usize) -> Result<i64> {
        let value = row[column];
        self.levels.iter().position(|&level| level == value).map(|level| level as i64).ok_or_else(|| {
            let levels = crate::base::text::some_of(&self.levels, 20);
            Error::bad_input(format!(
                "{} is {value} in column {column}, which is not one of its levels ({levels})",
                self.name
            ))
            .old_hint("correct the value, or add the level to `factors`")
        })
    }
}

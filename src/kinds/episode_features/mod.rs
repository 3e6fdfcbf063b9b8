//! `episode-features`: for each stretch of a long recording in which no set point changes, where each sensor
//! settled and how far it moved.

mod cutter;
mod error;
mod factor;

use std::fs::File;

use serde::{Deserialize, Serialize};

pub use error::EpisodeError;

use self::{
    cutter::{Cutter, Episode, Episodes},
    factor::SetPointFactor,
};
use super::{check_names, data_set::DataSet, features, invalid};
use crate::{
    base::{
        error::{Doing as _, Error, Result},
        notice,
        settings::Invalid,
    },
    formats::{
        table::{self, TableUse},
        tensors::{Tensor, TensorFile},
    },
    stage::{Context, Declaration, Input, Kind},
};

/// Cuts a time series into episodes of constant set points, and takes exact means.
#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EpisodeFeatures {
    /// A zip, a folder, or the table itself.
    source: String,
    /// The table in a zip or folder that has several files.
    #[serde(skip_serializing_if = "Option::is_none")]
    table: Option<String>,
    /// One for each set point.
    factors: Vec<SetPointFactor>,
    /// A count, or a list of names.
    #[serde(default)]
    sensors: Sensors,
    /// Forbids time to repeat.
    #[serde(default)]
    strict_time: bool,
    /// A shorter episode is excluded.
    #[serde(default = "seconds::<75>")]
    min_seconds: f64,
    /// The length of the early window.
    #[serde(default = "seconds::<20>")]
    early_seconds: f64,
    /// The length of the late window.
    #[serde(default = "seconds::<20>")]
    late_seconds: f64,
}

fn seconds<const N: u8>() -> f64 {
    N.into()
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(untagged, expecting = "`sensors` must be a count below 65,536, or a list of names")]
enum Sensors {
    Count(u16),
    Names(Vec<String>),
}

impl Default for Sensors {
    fn default() -> Self {
        Self::Count(16)
    }
}

impl Sensors {
    fn len(&self) -> usize {
        match self {
            Self::Count(count) => usize::from(*count),
            Self::Names(names) => names.len(),
        }
    }

    fn names(&self) -> Vec<String> {
        match self {
            Self::Count(count) => (0..*count).map(|number| format!("sensor{number}")).collect(),
            Self::Names(names) => names.clone(),
        }
    }
}

impl Kind for EpisodeFeatures {
    fn declaration(&self) -> Declaration<'_> {
        Declaration { inputs: vec![&self.source], computes: true, ..Declaration::default() }
    }

    fn validate(&self) -> Result<(), Invalid> {
        check_names("factors", self.factors.iter().map(|factor| &factor.name))?;
        for factor in &self.factors {
            factor.validate()?;
        }
        match &self.sensors {
            Sensors::Names(names) => check_names("sensors", names)?,
            Sensors::Count(0) => return Err(invalid("sensors", "`sensors` must be at least 1")),
            Sensors::Count(_) => {}
        }
        for (key, seconds) in [("early_seconds", self.early_seconds), ("late_seconds", self.late_seconds)] {
            if !seconds.is_finite() || seconds <= 0.0 {
                return Err(invalid(key, format!("`{key}` must be above 0")));
            }
        }
        if !self.min_seconds.is_finite() || self.min_seconds < 0.0 {
            return Err(invalid("min_seconds", "`min_seconds` must be 0 or more"));
        }
        Ok(())
    }

    fn run(&self, context: &mut Context<'_>) -> Result<()> {
        let mut cutter = Cutter::new(self, context.calculator().means());
        let place = self.read(&context.input(0)?, context.recording().is_none(), &mut cutter)?;
        let Episodes { kept, excluded, means } = cutter.finish().map_err(|error| error.at(&place))?;
        if kept.is_empty() {
            notice::warn(format_args!(
                "no episode of {place} lasts {} s, so there are no records",
                self.min_seconds
            ));
        }

        // Each sensor gives two features: where it settled, and how far it moved.
        let (mean_pairs, _) = means.as_chunks();
        let x: Vec<f64> = mean_pairs.iter().flat_map(|&[early, late]| [late, late - early]).collect();
        let names = self.feature_names();
        if let Some(position) = x.iter().position(|value| !value.is_finite()) {
            let error = EpisodeError::SumTooLarge {
                episode: kept[position / names.len()].number,
                feature: names[position % names.len()].clone(),
            };
            return Err(Error::from(error).at(place));
        }

        let mut file = self.records(&kept);
        file.insert("x", Tensor::floats(&[kept.len(), names.len()], x));
        file.describe("excluded", &excluded);
        features::finish(context, file, names, excluded)
    }
}

impl EpisodeFeatures {
    /// Returns how many values a row has: the time, the set points and the sensors.
    fn columns(&self) -> usize {
        1 + self.factors.len() + self.sensors.len()
    }

    /// Gives all rows of the table to `cutter`. Returns how messages name the table.
    fn read(&self, input: &Input<'_>, is_replay: bool, cutter: &mut Cutter<'_>) -> Result<String> {
        let mut names: Vec<&str> = self.factors.iter().map(|factor| factor.name.as_str()).collect();
        if let Sensors::Names(sensors) = &self.sensors {
            names.extend(sensors.iter().map(String::as_str));
        }
        // The time has the first column.
        let names: Vec<_> = (1..).zip(names).collect();
        let usage = TableUse { names: &names, columns: None, is_replay };

        let is_the_table_itself = self.table.is_none() && !DataSet::fits(input);
        if is_the_table_itself {
            let file = File::open(&input.place).doing("read", &input.place)?;
            let place = input.scan.artifact.path.to_string();
            table::read(file, &place, usage, |row| cutter.push(row))?;
            return Ok(place);
        }

        let data_set = DataSet::open(input)?;
        let name = match &self.table {
            Some(name) => name,
            None => data_set.only_file()?,
        };
        data_set.table(name, usage, |row| cutter.push(row))?;
        Ok(data_set.place(name))
    }

    fn feature_names(&self) -> Vec<String> {
        let early = self.early_seconds;
        let late = self.late_seconds;
        let mut names = Vec::new();
        for sensor in self.sensors.names() {
            names.push(format!("{sensor}:last{late}_mean"));
            names.push(format!("{sensor}:last{late}_minus_first{early}"));
        }
        names
    }

    /// Returns a file with all that is known of each episode, except for its features.
    fn records(&self, episodes: &[Episode]) -> TensorFile {
        let scales: Vec<_> = self.factors.iter().map(SetPointFactor::scale).collect();
        let mut set_points = Vec::new();
        let mut levels = Vec::new();
        for episode in episodes {
            for (&set_point, scale) in episode.set_points.iter().zip(&scales) {
                set_points.push(set_point);
                levels.push(scale.level_of(set_point));
            }
        }
        let numbers = episodes.iter().map(|episode| episode.number.cast_signed());
        let times = episodes.iter().flat_map(|episode| [episode.first_time, episode.last_time]);

        let rows = episodes.len();
        let mut file = TensorFile::default();
        file.insert("h", Tensor::integers(&[rows, scales.len()], levels));
        file.insert("groups", Tensor::integers(&[rows], numbers));
        file.insert("set_points", Tensor::floats(&[rows, scales.len()], set_points));
        file.insert("times", Tensor::floats(&[rows, 2], times));
        file.insert("rows", row_ranges(episodes, |episode| [episode.rows.start, episode.rows.end]));
        file.insert("early_rows", row_ranges(episodes, |episode| [episode.rows.start, episode.early_end]));
        file.insert("late_rows", row_ranges(episodes, |episode| [episode.late_start, episode.rows.end]));
        file.describe("factors", &scales);
        file
    }
}

/// Returns a tensor with the start and the end of one range of rows for each episode.
fn row_ranges(episodes: &[Episode], range: fn(&Episode) -> [u64; 2]) -> Tensor {
    let bounds = episodes.iter().flat_map(range).map(u64::cast_signed);
    Tensor::integers(&[episodes.len(), 2], bounds)
}

//! `episode-features`: for each stretch of a long recording in which no set point changes, where each sensor
//! settled and how far it moved.

mod cutter;

use std::fs::File;

use serde::{Deserialize, Serialize};
use serde_json::json;

use self::cutter::{Cutter, Episode, Episodes};
use super::{check_names, features};
use crate::{
    base::{
        error::{Doing as _, Error, Result},
        notice,
        settings::Invalid,
    },
    formats::{
        table,
        tensors::{Tensor, TensorFile},
    },
    kinds::data_set::DataSet,
    stage::{Context, Declaration, Input, Kind},
};

const DEFAULT_THRESHOLDS: &[f64] = &[0.0, 5.0, 10.0];
const DEFAULT_FRACTIONS: &[f64] = &[0.0, 0.25, 0.5];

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
    factors: Vec<Factor>,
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
#[serde(deny_unknown_fields)]
struct Factor {
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    thresholds: Option<Vec<f64>>,
    /// The thresholds are then fractions of this.
    #[serde(skip_serializing_if = "Option::is_none")]
    maximum: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    fractions: Option<Vec<f64>>,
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

impl Factor {
    fn thresholds(&self) -> Vec<f64> {
        match self.maximum {
            Some(maximum) => self
                .fractions
                .as_deref()
                .unwrap_or(DEFAULT_FRACTIONS)
                .iter()
                .map(|part| part * maximum)
                .collect(),
            None => self.thresholds.as_deref().unwrap_or(DEFAULT_THRESHOLDS).to_vec(),
        }
    }

    fn validate(&self) -> Result<(), Invalid> {
        let (name, thresholds) = (&self.name, self.thresholds());
        let is_clear =
            if self.maximum.is_some() { self.thresholds.is_none() } else { self.fractions.is_none() };
        Invalid::unless(
            is_clear,
            "factors",
            format_args!("{name} takes either `thresholds`, or a `maximum` and its `fractions`"),
        )?;
        let rise = !thresholds.is_empty()
            && thresholds.iter().all(|at| at.is_finite())
            && thresholds.is_sorted_by(|a, b| a < b);
        Invalid::unless(
            rise,
            "factors",
            format_args!("the thresholds of {name} must be finite numbers that rise"),
        )
    }
}

impl Kind for EpisodeFeatures {
    fn declaration(&self) -> Declaration<'_> {
        Declaration { inputs: vec![&self.source], computes: true, ..Declaration::default() }
    }

    fn validate(&self) -> Result<(), Invalid> {
        check_names("factors", &Vec::from_iter(self.factors.iter().map(|factor| &factor.name)))?;
        self.factors.iter().try_for_each(Factor::validate)?;
        match &self.sensors {
            Sensors::Names(names) => check_names("sensors", &Vec::from_iter(names))?,
            Sensors::Count(count) => Invalid::unless(*count > 0, "sensors", "`sensors` must be at least 1")?,
        }
        for (key, seconds) in [("early_seconds", self.early_seconds), ("late_seconds", self.late_seconds)] {
            Invalid::unless(
                seconds.is_finite() && seconds > 0.0,
                key,
                format_args!("`{key}` must be above 0"),
            )?;
        }
        Invalid::unless(
            (0.0..f64::INFINITY).contains(&self.min_seconds),
            "min_seconds",
            "`min_seconds` must be 0 or more",
        )
    }

    fn run(&self, context: &mut Context<'_>) -> Result<()> {
        let mut cutter = Cutter::new(self, context.calculator().means());
        let place = self.read(&context.input(0)?, &mut cutter)?;
        let Episodes { kept, excluded, means } = cutter.finish().map_err(|error| error.at(&place))?;
        if kept.is_empty() {
            notice::warn(format_args!(
                "no episode of {place} lasts {} s, so there are no records",
                self.min_seconds
            ));
        }

        let names = self.feature_names();
        let x: Vec<_> = means.as_chunks().0.iter().flat_map(|[early, late]| [*late, late - early]).collect();
        if let Some(at) = x.iter().position(|value| !value.is_finite()) {
            let (episode, name) = (kept[at / names.len()].number, &names[at % names.len()]);
            return Err(Error::bad_input(format!(
                "in episode {episode}, {name} needs a sum that is too large for a double"
            ))
            .at(place));
        }
        let mut file = self.records(&kept);
        file.insert("x", Tensor::floats(&[kept.len(), names.len()], x));
        file.describe("excluded", &excluded);
        features::finish(context, file, names, excluded)
    }
}

impl EpisodeFeatures {
    fn columns(&self) -> usize {
        1 + self.factors.len() + self.sensors.len()
    }

    /// Returns how messages name the table.
    fn read(&self, input: &Input<'_>, cutter: &mut Cutter<'_>) -> Result<String> {
        if self.table.is_none() && !DataSet::fits(input) {
            let (file, place) =
                (File::open(&input.place).doing("read", &input.place)?, input.scan.artifact.path.to_string());
            return table::read(file, &place, |row| cutter.push(row)).map(|_| place);
        }
        let source = DataSet::open(input)?;
        let name = self.table.as_deref().map_or_else(|| source.only_file(), Ok)?;
        source.table(name, |row| cutter.push(row)).map(|_| source.place(name))
    }

    fn feature_names(&self) -> Vec<String> {
        let (early, late) = (self.early_seconds, self.late_seconds);
        let both =
            |sensor| [format!("{sensor}:last{late}_mean"), format!("{sensor}:last{late}_minus_first{early}")];
        self.sensors.names().into_iter().flat_map(both).collect()
    }

    /// All that is known of each record, but its features.
    fn records(&self, episodes: &[Episode]) -> TensorFile {
        let (mut file, rows, factors) = (TensorFile::default(), episodes.len(), self.factors.len());
        let thresholds: Vec<_> = self.factors.iter().map(Factor::thresholds).collect();
        let set_points = || episodes.iter().flat_map(|episode| episode.set_points.iter().copied());
        let level = |(point, thresholds): (f64, &Vec<f64>)| {
            thresholds.iter().filter(|&&at| point > at).count() as i64
        };
        let ranges = |range: fn(&Episode) -> [u64; 2]| {
            Tensor::integers(&[rows, 2], episodes.iter().flat_map(range).map(u64::cast_signed))
        };

        file.insert(
            "h",
            Tensor::integers(&[rows, factors], set_points().zip(thresholds.iter().cycle()).map(level)),
        );
        file.insert(
            "groups",
            Tensor::integers(&[rows], episodes.iter().map(|episode| episode.number.cast_signed())),
        );
        file.insert("set_points", Tensor::floats(&[rows, factors], set_points()));
        file.insert("times", Tensor::floats(&[rows, 2], episodes.iter().flat_map(|episode| episode.times)));
        file.insert("rows", ranges(|episode| [episode.rows.start, episode.rows.end]));
        file.insert("early_rows", ranges(|episode| [episode.rows.start, episode.early_end]));
        file.insert("late_rows", ranges(|episode| [episode.late_start, episode.rows.end]));

        let describe = |(factor, thresholds): (&Factor, &Vec<f64>)| json!({ "name": factor.name, "thresholds": thresholds, "levels": Vec::from_iter(0..=thresholds.len()) });
        file.describe("factors", &Vec::from_iter(self.factors.iter().zip(&thresholds).map(describe)));
        file
    }
}

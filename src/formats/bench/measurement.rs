//! The measurement, into which the results of every tool are read.

use std::fmt;

use ledger_schema::body::Estimate;

use super::{
    settings::Better,
    statistics::{MeasuredValue, Spread, interval_around},
};

/// Says what was measured, and so tells a measurement from the others of its run.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct MeasurementKey(pub Vec<KeyPart>);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum KeyPart {
    /// A number sorts as a number, and is shown as `label=value`.
    Number {
        label: &'static str,
        value: i64,
    },
    Text(String),
}

impl MeasurementKey {
    pub fn of(texts: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self(texts.into_iter().map(|text| KeyPart::Text(text.into())).collect())
    }
}

impl fmt::Display for MeasurementKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return f.pad("all");
        }
        let parts: Vec<String> = self.0.iter().map(KeyPart::to_string).collect();
        f.pad(&parts.join(" "))
    }
}

impl fmt::Display for KeyPart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number { label, value } => write!(f, "{label}={value}"),
            Self::Text(text) => f.write_str(text),
        }
    }
}

/// One quantity that one run of a benchmark measured.
pub struct Measurement {
    /// The file and the row that the value came from, for messages.
    pub place: String,
    pub key: MeasurementKey,
    pub metric: String,
    pub unit: String,
    /// Which values are better, if that is known.
    pub better: Option<Better>,
    pub value: f64,
    pub spread: Option<Spread>,
    /// Whether the measurement is compared when the user names no metrics.
    pub is_usual: bool,
}

impl Measurement {
    /// Makes a usual measurement. A time is turned into seconds, so that runs in different units compare.
    pub fn new(place: &str, key: &MeasurementKey, metric: &str, unit: &str, measured: MeasuredValue) -> Self {
        let mut measurement = Self {
            place: place.to_owned(),
            key: key.clone(),
            metric: metric.to_owned(),
            unit: unit.to_owned(),
            better: None,
            value: measured.value,
            spread: measured.spread,
            is_usual: true,
        };
        if let Some(per_second) = units_per_second(unit) {
            measurement.unit = "s".to_owned();
            measurement.better = Some(Better::Lower);
            measurement.value /= per_second;
            if let Some(spread) = &mut measurement.spread {
                spread.standard_error /= per_second;
            }
        } else if unit.ends_with("/s") {
            measurement.better = Some(Better::Higher);
        }
        measurement
    }

    /// Sets whether the measurement is compared when the user names no metrics.
    pub fn usual(self, is_usual: bool) -> Self {
        Self { is_usual, ..self }
    }

    /// Returns the key and the metric. Measurements are sorted by these, and paired by them across two runs.
    pub fn identity(&self) -> (&MeasurementKey, &str) {
        (&self.key, &self.metric)
    }

    /// Returns the value in the form that events and reports hold.
    pub fn estimate(&self) -> Estimate {
        Estimate::builder()
            .value(self.value)
            .maybe_samples(self.spread.and_then(|spread| spread.samples))
            .maybe_interval(self.spread.map(|spread| interval_around(self.value, spread.margin())))
            .build()
    }
}

/// Returns `None` for a unit that is not one of time.
fn units_per_second(unit: &str) -> Option<f64> {
    match unit {
        "ns" => Some(1e9),
        // The micro sign and the Greek letter look alike, and tools write both.
        "us" | "µs" | "μs" => Some(1e6),
        "ms" => Some(1e3),
        "s" => Some(1.0),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_and_its_spread_are_turned_into_seconds() {
        let measured = MeasuredValue { value: 500.0, spread: Spread::of(250.0, 4.0) };
        let time = Measurement::new("a.json", &MeasurementKey::of(["sort"]), "mean", "ms", measured);
        assert_eq!(time.unit, "s");
        assert_eq!(time.value, 0.5);
        assert_eq!(time.spread.unwrap().standard_error, 0.125);
    }

    #[test]
    fn the_numbers_in_keys_sort_as_numbers() {
        let key =
            |value| MeasurementKey(vec![KeyPart::Number { label: "tp", value }, KeyPart::Text("q1".into())]);
        assert!(key(2) < key(16));
        assert_eq!(key(2).to_string(), "tp=2 q1");
        assert_eq!(MeasurementKey(Vec::new()).to_string(), "all");
    }
}

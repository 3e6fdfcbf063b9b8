//! The settings of a comparison, which are both the flags of the command and the keys of a stage.

use serde::{Deserialize, Serialize};

use super::statistics::is_finite_from_zero;
use crate::base::settings::{Invalid, one_or_more};

const DEFAULT_THRESHOLD: f64 = 0.05;

#[derive(clap::Args, Clone, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(description = "Compares two runs of a benchmark.")]
#[schemars(rename = "Settings")]
pub struct BenchSettings {
    /// The files or folders of the first run, or of the baseline
    #[arg(long, value_name = "FILE", num_args = 1.., required_unless_present = "baseline")]
    #[serde(default, deserialize_with = "one_or_more")]
    #[schemars(with = "crate::base::settings::Texts")]
    pub first: Vec<String>,
    /// The files or folders of the second run
    #[arg(long, value_name = "FILE", num_args = 1.., required = true)]
    #[serde(deserialize_with = "one_or_more")]
    #[schemars(with = "crate::base::settings::Texts")]
    pub second: Vec<String>,
    /// The largest relative difference that passes
    #[arg(long, value_name = "X", default_value_t = DEFAULT_THRESHOLD, allow_negative_numbers = true)]
    #[serde(default = "default_threshold")]
    pub max_relative_difference: f64,
    /// Fail only if the second run is worse than the first
    #[arg(long)]
    #[serde(default)]
    pub regression: bool,
    /// Look for a regression against the ledger: first, last, last-pass, an event's index or a run's id
    ///
    /// While the benchmark has no history, the first run stands in.
    #[arg(long, value_name = "WHICH")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub baseline: Option<String>,
    /// The benchmark's name in the ledger [default: that of the output, without its extension]
    #[arg(long)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[command(flatten)]
    #[serde(default, rename = "read")]
    pub reading: ResultReading,
}

fn default_threshold() -> f64 {
    DEFAULT_THRESHOLD
}

/// How the files are read.
#[derive(clap::Args, Clone, Default, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "Reading")]
#[command(next_help_heading = "Reading")]
pub struct ResultReading {
    /// A metric of a known format, in place of its usual ones
    #[arg(long = "metric", value_name = "NAME")]
    #[serde(deserialize_with = "one_or_more", skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "crate::base::settings::Texts")]
    pub metrics: Vec<String>,
    /// For any other JSON or CSV: a field or column that tells rows apart, such as config.size
    #[arg(long = "key-field", value_name = "FIELD")]
    #[serde(deserialize_with = "one_or_more", skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "crate::base::settings::Texts")]
    pub key_fields: Vec<String>,
    /// The field or column with the value, or with a list of samples
    #[arg(long, value_name = "FIELD")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value_field: Option<String>,
    /// The field with the list of rows, if a file has several lists
    #[arg(long, value_name = "FIELD")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rows_field: Option<String>,
    /// Rows with one key are samples of one measurement
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub samples: bool,
    /// The value's unit
    #[arg(long)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unit: Option<String>,
    /// Which values are better [default: lower, for a unit of time]
    #[arg(long)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub better: Option<Better>,
    /// A replay takes a row of totals for a result, as the release that made its record may have.
    #[arg(skip)]
    #[serde(skip)]
    pub is_replay: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Better {
    Lower,
    Higher,
}

impl BenchSettings {
    pub fn validate(&self) -> Result<(), Invalid> {
        if !is_finite_from_zero(self.max_relative_difference) {
            return Err(Invalid::new(
                "max_relative_difference",
                "the largest relative difference must be a finite number from 0",
            ));
        }
        if self.first.is_empty() && self.baseline.is_none() {
            return Err(Invalid::new("first", "a comparison needs a `first` or a `baseline`"));
        }
        if self.second.is_empty() {
            return Err(Invalid::new("second", "`second` is empty"));
        }
        self.reading.validate()
    }
}

impl ResultReading {
    pub fn validate(&self) -> Result<(), Invalid> {
        let describes_custom_format = !self.key_fields.is_empty()
            || self.rows_field.is_some()
            || self.samples
            || self.unit.is_some()
            || self.better.is_some();
        if describes_custom_format && self.value_field.is_none() {
            return Err(Invalid::new(
                "read",
                "--key-field, --rows-field, --samples, --unit and --better need a --value-field; a known format needs none",
            ));
        }
        if self.value_field.is_some() && !self.metrics.is_empty() {
            return Err(Invalid::new("read", "give either a metric or a value field"));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn refused_key(settings: Value) -> Option<&'static str> {
        let settings: BenchSettings = serde_json::from_value(settings).unwrap();
        settings.validate().err().map(|invalid| invalid.key)
    }

    #[test]
    fn a_comparison_needs_two_sides_and_a_limit_from_zero() {
        assert_eq!(refused_key(json!({"baseline": "last", "second": "b"})), None);
        assert_eq!(refused_key(json!({"second": "b"})), Some("first"));
        assert_eq!(refused_key(json!({"first": "a", "second": []})), Some("second"));
        let negative = json!({"first": "a", "second": "b", "max_relative_difference": -0.1});
        assert_eq!(refused_key(negative), Some("max_relative_difference"));
    }

    #[test]
    fn a_format_is_either_known_or_described() {
        let refused = |read| refused_key(json!({"first": "a", "second": "b", "read": read}));
        assert_eq!(refused(json!({"value_field": "time", "unit": "ms"})), None);
        assert_eq!(refused(json!({"unit": "ms"})), Some("read"));
        assert_eq!(refused(json!({"value_field": "time", "metrics": "mean"})), Some("read"));
    }
}

//! A set point of a recording, and the thresholds that turn its values into levels.

use serde::{Deserialize, Serialize};

use crate::{base::settings::Invalid, kinds::invalid};

const DEFAULT_THRESHOLDS: &[f64] = &[0.0, 5.0, 10.0];
const DEFAULT_FRACTIONS: &[f64] = &[0.0, 0.25, 0.5];

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields, expecting = "struct Factor")]
#[schemars(rename = "Factor")]
pub struct SetPointFactor {
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    thresholds: Option<Vec<f64>>,
    /// The thresholds are then fractions of this.
    #[serde(skip_serializing_if = "Option::is_none")]
    maximum: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    fractions: Option<Vec<f64>>,
}

/// A factor with its thresholds worked out, as the output's metadata has it.
#[derive(Serialize)]
pub struct LevelScale<'a> {
    name: &'a str,
    thresholds: Vec<f64>,
    levels: Vec<usize>,
}

impl SetPointFactor {
    pub fn scale(&self) -> LevelScale<'_> {
        let thresholds = self.thresholds();
        let levels = (0..=thresholds.len()).collect();
        LevelScale { name: &self.name, thresholds, levels }
    }

    pub fn validate(&self) -> Result<(), Invalid> {
        let name = &self.name;
        let has_both_forms = self.maximum.is_some() && self.thresholds.is_some();
        let lacks_maximum = self.maximum.is_none() && self.fractions.is_some();
        if has_both_forms || lacks_maximum {
            let message = format!("{name} takes either `thresholds`, or a `maximum` and its `fractions`");
            return Err(invalid("factors", message));
        }

        let thresholds = self.thresholds();
        let are_finite = thresholds.iter().all(|threshold| threshold.is_finite());
        let rise = thresholds.is_sorted_by(|a, b| a < b);
        if thresholds.is_empty() || !are_finite || !rise {
            return Err(invalid(
                "factors",
                format!("the thresholds of {name} must be finite numbers that rise"),
            ));
        }
        Ok(())
    }

    fn thresholds(&self) -> Vec<f64> {
        match self.maximum {
            Some(maximum) => {
                let fractions = self.fractions.as_deref().unwrap_or(DEFAULT_FRACTIONS);
                fractions.iter().map(|fraction| fraction * maximum).collect()
            }
            None => self.thresholds.as_deref().unwrap_or(DEFAULT_THRESHOLDS).to_vec(),
        }
    }
}

impl LevelScale<'_> {
    /// Returns the level of a set point, which is the number of thresholds below it.
    pub fn level_of(&self, set_point: f64) -> i64 {
        self.thresholds.iter().filter(|&&threshold| set_point > threshold).count() as i64
    }
}

#[cfg(test)]
mod tests {
    use ledger_schema::canonical;

    use super::*;

    fn factor(settings: &str) -> SetPointFactor {
        toml::from_str(&format!("name = 'gas'\n{settings}")).unwrap()
    }

    #[test]
    fn a_set_point_on_a_threshold_has_the_lower_level() {
        let levels = [0.0, 5.0, 5.1, 11.0].map(|set_point| factor("").scale().level_of(set_point));
        assert_eq!(levels, [0, 1, 2, 3]);
    }

    #[test]
    fn thresholds_are_given_in_one_form_and_rise() {
        assert!(factor("maximum = 8\nfractions = [0.5]").validate().is_ok());
        for settings in
            ["maximum = 8\nthresholds = [1]", "fractions = [1]", "thresholds = [1, 1]", "thresholds = []"]
        {
            assert!(factor(settings).validate().is_err(), "{settings}");
        }
    }

    #[test]
    fn the_bytes_of_the_metadata_never_change() {
        assert_eq!(
            canonical::to_string(&factor("maximum = 10").scale()),
            r#"{"levels":[0,1,2,3],"name":"gas","thresholds":[0,2.5,5]}"#
        );
    }
}

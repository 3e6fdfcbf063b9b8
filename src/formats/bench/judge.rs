//! Pairs the measurements of two runs, and says whether each pair is close enough.

use std::collections::BTreeSet;

use ledger_schema::body::{BenchmarkStatus, Comparison};

use super::{
    BenchJudgeError, BenchReadError, measurement::Measurement, readers::CRITERION_CHANGE_UNIT,
    settings::Better, statistics::interval_around,
};
use crate::base::error::{Error, Result};

/// What a pair of measurements must do to pass.
pub struct PassRule {
    /// The largest relative difference that passes.
    pub threshold: f64,
    /// Whether only a change for the worse counts. Otherwise the two values must agree.
    pub regression: bool,
}

/// How far apart two values are. The relative difference is the distance divided by the scale.
struct ValueGap {
    distance: f64,
    scale: f64,
}

impl PassRule {
    /// Judges each measurement of the first run against its partner in the second. Both lists must be sorted.
    pub fn judge_all(&self, first: &[Measurement], second: &[Measurement]) -> Result<Vec<Comparison>> {
        check_same_measurements(first, second)?;
        first.iter().zip(second).map(|(first, second)| self.judge(first, second)).collect()
    }

    fn judge(&self, first: &Measurement, second: &Measurement) -> Result<Comparison> {
        check_comparable(first)?;
        check_comparable(second)?;
        let ValueGap { distance, scale } = self.gap(first, second)?;
        // JSON has no infinity.
        let difference = (distance / scale).clamp(f64::MIN, f64::MAX);
        let margin = margin_of_difference(first, second).map(|margin| margin / scale);

        let comparison = Comparison::builder()
            .key(first.key.to_string())
            .metric(&first.metric)
            .unit(&first.unit)
            .maybe_higher_is_better(first.better.map(|better| better == Better::Higher))
            .first(first.estimate())
            .second(second.estimate())
            .relative_difference(difference)
            .maybe_interval(margin.map(|margin| self.interval(difference, margin)))
            .status(self.status(difference, margin));
        Ok(comparison.build())
    }

    fn gap(&self, first: &Measurement, second: &Measurement) -> Result<ValueGap> {
        let before = first.value;
        let after = second.value;
        if !self.regression {
            // The promised reports halve the sum. `midpoint` steps in only where that sum would overflow.
            let sum = before + after;
            let scale = if sum.is_finite() { sum / 2.0 } else { before.midpoint(after) };
            return Ok(ValueGap { distance: (before - after).abs(), scale });
        }
        // A regression is measured against the first run, and is negative if the second is better.
        let distance = match first.better {
            Some(Better::Lower) => after - before,
            Some(Better::Higher) => before - after,
            None => return Err(BenchJudgeError::NoDirection { metric: first.metric.clone() }.into()),
        };
        Ok(ValueGap { distance, scale: before })
    }

    /// Returns the ends of the confidence interval of a relative difference.
    fn interval(&self, difference: f64, margin: f64) -> [f64; 2] {
        // Only a regression can be negative.
        let lowest = if self.regression { f64::MIN } else { 0.0 };
        let [low, high] = interval_around(difference, margin);
        [low.max(lowest), high.max(lowest)]
    }

    fn status(&self, difference: f64, margin: Option<f64>) -> BenchmarkStatus {
        if let Some(margin) = margin {
            let [low, high] = self.interval(difference, margin);
            let holds_limit = (low..high).contains(&self.threshold);
            // A narrow interval that holds the limit is a close call, and no fault of the measurement.
            if holds_limit && margin > self.threshold {
                return BenchmarkStatus::Noisy;
            }
        }
        if difference <= self.threshold { BenchmarkStatus::Pass } else { BenchmarkStatus::Fail }
    }
}

/// Returns half the width of the interval of the difference of two values, if either has a spread.
fn margin_of_difference(first: &Measurement, second: &Measurement) -> Option<f64> {
    match (first.spread, second.spread) {
        (Some(first), Some(second)) => Some(first.margin_between(second)),
        // With one spread unknown, the true interval is wider still.
        (Some(known), None) | (None, Some(known)) => Some(known.margin()),
        (None, None) => None,
    }
}

fn check_same_measurements(first: &[Measurement], second: &[Measurement]) -> Result<()> {
    let first_identities = first.iter().map(Measurement::identity);
    let second_identities = second.iter().map(Measurement::identity);
    if first_identities.eq(second_identities) {
        return Ok(());
    }
    let only_first = without_partner(first, second);
    let only_second = without_partner(second, first);
    Err(BenchJudgeError::DifferentMeasurements { only_first, only_second }.into())
}

/// Names each measurement of `side` that `other` lacks.
fn without_partner(side: &[Measurement], other: &[Measurement]) -> Vec<String> {
    let partners: BTreeSet<_> = other.iter().map(Measurement::identity).collect();
    let alone = side.iter().filter(|one| !partners.contains(&one.identity()));
    alone.map(|one| format!("{} {} ({})", one.key, one.metric, one.place)).collect()
}

/// Refuses a value from which no relative difference can be taken.
fn check_comparable(measurement: &Measurement) -> Result<()> {
    let value = measurement.value;
    let fact = if measurement.unit == CRITERION_CHANGE_UNIT {
        BenchReadError::CriterionChange
    } else if !value.is_finite() || value <= 0.0 {
        BenchReadError::NotPositive { field: measurement.metric.clone(), value }
    } else {
        return Ok(());
    };
    Err(Error::from(fact).at(&measurement.place))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::bench::{
        measurement::MeasurementKey,
        statistics::{MeasuredValue, Spread},
    };

    const AGREE: PassRule = PassRule { threshold: 0.05, regression: false };
    const NO_WORSE: PassRule = PassRule { threshold: 0.05, regression: true };

    fn measured(value: f64, unit: &str) -> Measurement {
        Measurement::new("a.json", &MeasurementKey::of(["sort"]), "mean", unit, MeasuredValue::alone(value))
    }

    fn status(rule: &PassRule, first: &Measurement, second: &Measurement) -> BenchmarkStatus {
        rule.judge(first, second).unwrap().status
    }

    #[test]
    fn an_improvement_is_a_disagreement_but_no_regression() {
        assert_eq!(status(&AGREE, &measured(2.0, "s"), &measured(1.0, "s")), BenchmarkStatus::Fail);
        assert_eq!(status(&NO_WORSE, &measured(2.0, "s"), &measured(1.0, "s")), BenchmarkStatus::Pass);
        assert_eq!(
            status(&NO_WORSE, &measured(2.0, "ops/s"), &measured(1.0, "ops/s")),
            BenchmarkStatus::Fail
        );

        let error = NO_WORSE.judge(&measured(2.0, "MB"), &measured(1.0, "MB")).unwrap_err();
        assert!(matches!(error.fact(), Some(BenchJudgeError::NoDirection { .. })));
    }

    #[test]
    fn only_a_wide_interval_that_holds_the_limit_is_noise() {
        let against_one_second = |value, standard_error| {
            let spread = Some(Spread { standard_error, samples: None });
            status(&NO_WORSE, &measured(1.0, "s"), &Measurement { spread, ..measured(value, "s") })
        };
        assert_eq!(against_one_second(1.04, 0.1), BenchmarkStatus::Noisy);
        assert_eq!(against_one_second(1.04, 0.01), BenchmarkStatus::Pass);
        assert_eq!(against_one_second(2.0, 0.1), BenchmarkStatus::Fail);
    }

    #[test]
    fn a_value_must_be_finite_and_positive() {
        for value in [0.0, -1.0, f64::NAN, f64::INFINITY] {
            let error = AGREE.judge(&measured(1.0, "s"), &measured(value, "s")).unwrap_err();
            assert!(matches!(error.fact(), Some(BenchReadError::NotPositive { .. })), "{value}");
        }
    }

    #[test]
    fn a_measurement_with_no_partner_is_named() {
        let error = AGREE.judge_all(&[measured(1.0, "s")], &[]).unwrap_err();
        assert!(
            error.to_string().ends_with("Only on the first: sort mean (a.json). Only on the second: none")
        );
    }
}

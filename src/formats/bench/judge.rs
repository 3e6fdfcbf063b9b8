//! Pairs the measurements of two runs, and says whether each pair is close enough.

use std::collections::BTreeSet;

use ledger_schema::body::{BenchmarkStatus, Comparison, Estimate};

use super::{measurement::Measurement, settings::Better};
use crate::base::{
    error::{Error, Result},
    text,
};

pub struct Rule {
    pub threshold: f64,
    pub regression: bool,
}

/// Both sides must be sorted, and have the same measurements.
pub fn pair<'a>(
    first: &'a [Measurement],
    second: &'a [Measurement],
) -> Result<Vec<(&'a Measurement, &'a Measurement)>> {
    if first.iter().map(Measurement::identity).eq(second.iter().map(Measurement::identity)) {
        return Ok(first.iter().zip(second).collect());
    }
    let only_in = |side: &[Measurement], other: &[Measurement]| {
        let known: BTreeSet<_> = other.iter().map(Measurement::identity).collect();
        let alone = side.iter().filter(|one| !known.contains(&one.identity()));
        let alone: Vec<_> = alone.map(|one| format!("{} {} ({})", one.key, one.metric, one.place)).collect();
        if alone.is_empty() { "none".to_owned() } else { text::some_of(&alone, 100) }
    };
    Err(Error::bad_input(format!(
        "the two sides measure different things. Only on the first: {}. Only on the second: {}",
        only_in(first, second),
        only_in(second, first)
    ))
    .old_hint("give each side the results of the same benchmarks"))
}

impl Rule {
    pub fn judge(&self, first: &Measurement, second: &Measurement) -> Result<Comparison> {
        let (a, b) = (first.positive()?, second.positive()?);
        let (distance, scale) = match (self.regression, first.better) {
            (false, _) if (a + b).is_finite() => ((a - b).abs(), (a + b) / 2.0),
            (false, _) => ((a - b).abs(), a.midpoint(b)),
            (true, Some(Better::Lower)) => (b - a, a),
            (true, Some(Better::Higher)) => (a - b, a),
            (true, None) => {
                return Err(Error::bad_input(format!(
                    "a regression needs to know whether more {} is better",
                    first.metric
                ))
                .old_hint("say so with --better, or a stage's `read.better`"));
            }
        };
        let difference = (distance / scale).clamp(f64::MIN, f64::MAX);
        let margin = match (first.spread, second.spread) {
            (Some(first), Some(second)) => Some(first.margin_between(second) / scale),
            // The true interval is wider still.
            (one, other) => one.or(other).map(|spread| spread.margin() / scale),
        };
        let lowest = if self.regression { f64::MIN } else { 0.0 };
        let interval = margin.map(|margin| around(difference, margin).map(|end| end.max(lowest)));

        // A narrow interval that holds the limit is a close call, and no fault of the measurement.
        let is_undecided = interval.is_some_and(|[low, high]| low <= self.threshold && self.threshold < high);
        let status = match margin {
            Some(margin) if is_undecided && margin > self.threshold => BenchmarkStatus::Noisy,
            _ if difference <= self.threshold => BenchmarkStatus::Pass,
            _ => BenchmarkStatus::Fail,
        };
        let comparison = Comparison::builder()
            .key(first.key.to_string())
            .metric(&first.metric)
            .unit(&first.unit)
            .maybe_higher_is_better(first.better.map(|better| better == Better::Higher))
            .first(first.estimate())
            .second(second.estimate())
            .relative_difference(difference)
            .maybe_interval(interval)
            .status(status);
        Ok(comparison.build())
    }
}

/// JSON has no infinity.
fn around(middle: f64, margin: f64) -> [f64; 2] {
    [(middle - margin).max(f64::MIN), (middle + margin).min(f64::MAX)]
}

impl Measurement {
    fn positive(&self) -> Result<f64> {
        if self.value.is_finite() && self.value > 0.0 && self.unit != super::formats::CHANGE {
            return Ok(self.value);
        }
        let error = match self.unit.as_str() {
            super::formats::CHANGE => Error::bad_input("it holds the change between two runs, and no run")
                .old_hint("give criterion's folder `new`"),
            _ => Error::bad_input(format!(
                "{} is {}, which is not finite and positive",
                self.metric, self.value
            ))
            .old_hint("run that benchmark again"),
        };
        Err(error.at(&self.place))
    }

    pub fn estimate(&self) -> Estimate {
        Estimate::builder()
            .value(self.value)
            .maybe_samples(self.spread.and_then(|spread| spread.samples))
            .maybe_interval(self.spread.map(|spread| around(self.value, spread.margin())))
            .build()
    }
}

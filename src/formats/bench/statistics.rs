//! Computes means and their confidence intervals, at 95%. Samples are taken to be independent.

use crate::base::exact_sum;

/// These are the critical values of Student's t, for 1 to 30 degrees of freedom.
#[rustfmt::skip]
const STUDENT_T: [f64; 30] = [
    12.7062, 4.3027, 3.1824, 2.7764, 2.5706, 2.4469, 2.3646, 2.3060, 2.2622, 2.2281,
    2.2010, 2.1788, 2.1604, 2.1448, 2.1314, 2.1199, 2.1098, 2.1009, 2.0930, 2.0860,
    2.0796, 2.0739, 2.0687, 2.0639, 2.0595, 2.0555, 2.0518, 2.0484, 2.0452, 2.0423,
];

/// A value, and how uncertain it is if that is known.
#[derive(Clone, Copy)]
pub struct MeasuredValue {
    pub value: f64,
    pub spread: Option<Spread>,
}

impl MeasuredValue {
    /// Wraps a value whose spread is not known.
    pub fn alone(value: f64) -> Self {
        Self { value, spread: None }
    }

    /// Takes the mean of some samples, and its spread. The mean is NaN if there are none, or one is not finite.
    pub fn mean_of(samples: &[f64]) -> Self {
        let mean = exact_sum::mean(samples);
        let count = samples.len() as f64;
        let squares: Vec<f64> = samples.iter().map(|sample| (sample - mean) * (sample - mean)).collect();
        let variance = exact_sum::mean(&squares) * count / (count - 1.0);
        Self { value: mean, spread: Spread::of(variance.sqrt(), count) }
    }
}

/// How uncertain a mean is.
#[derive(Clone, Copy)]
pub struct Spread {
    pub standard_error: f64,
    /// How many samples there were. Where a tool gives only the error, they are taken to be many.
    pub samples: Option<u64>,
}

impl Spread {
    /// Makes a spread of a standard deviation and a count of samples. Returns `None` if there are under two
    /// samples, or the deviation is not one that samples could have.
    pub fn of(deviation: f64, samples: f64) -> Option<Self> {
        if samples >= 2.0 && is_finite_from_zero(deviation) {
            Some(Self { standard_error: deviation / samples.sqrt(), samples: Some(samples as u64) })
        } else {
            None
        }
    }

    fn degrees_of_freedom(self) -> f64 {
        match self.samples {
            Some(samples) => (samples - 1) as f64,
            None => f64::INFINITY,
        }
    }

    /// Returns half the width of the mean's interval.
    pub fn margin(self) -> f64 {
        student_t(self.degrees_of_freedom()) * self.standard_error
    }

    /// Returns half the width of the interval of the difference of two means, by Welch's method.
    pub fn margin_between(self, other: Self) -> f64 {
        let own_variance = self.standard_error * self.standard_error;
        let other_variance = other.standard_error * other.standard_error;
        let variance = own_variance + other_variance;
        if variance == 0.0 {
            return 0.0;
        }
        // This is the Welch–Satterthwaite equation, written with shares so that no variance is squared.
        let own_share = own_variance / variance;
        let other_share = other_variance / variance;
        let own_term = own_share * own_share / self.degrees_of_freedom();
        let other_term = other_share * other_share / other.degrees_of_freedom();
        student_t(1.0 / (own_term + other_term)) * variance.sqrt()
    }
}

/// Whether a number is neither negative, nor infinite, nor NaN.
pub fn is_finite_from_zero(number: f64) -> bool {
    (0.0..f64::INFINITY).contains(&number)
}

/// Returns the two ends of an interval. They are kept finite, because JSON has no infinity.
pub fn interval_around(middle: f64, margin: f64) -> [f64; 2] {
    [(middle - margin).max(f64::MIN), (middle + margin).min(f64::MAX)]
}

fn student_t(degrees_of_freedom: f64) -> f64 {
    // Rounding down widens an interval. The small addition keeps a whole number that was computed a hair too low.
    let freedom = (degrees_of_freedom + 1e-9).floor().max(1.0);
    match STUDENT_T.get(freedom as usize - 1) {
        Some(&t) => t,
        // Past the table, this series is good to four decimals.
        None => 1.959_964 + (2.372_27 + (2.8225 + 2.556 / freedom) / freedom) / freedom,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spread_needs_two_samples() {
        assert!(MeasuredValue::mean_of(&[1.0]).spread.is_none());
        let mean = MeasuredValue::mean_of(&[1.0, 3.0]);
        assert_eq!(mean.value, 2.0);
        assert_eq!(mean.spread.unwrap().margin(), 12.7062);
    }

    #[test]
    fn the_series_goes_on_where_the_table_ends() {
        for (freedom, published) in [(31.0, 2.0395), (100.0, 1.9840), (f64::INFINITY, 1.9600)] {
            assert!((student_t(freedom) - published).abs() < 1e-4, "{freedom}");
        }
    }

    #[test]
    fn two_like_spreads_pool_their_degrees_of_freedom() {
        let spread = Spread { standard_error: 1.0, samples: Some(6) };
        assert_eq!(spread.margin_between(spread), student_t(10.0) * 2_f64.sqrt());
        let exact = Spread { standard_error: 0.0, samples: Some(6) };
        assert_eq!(exact.margin_between(exact), 0.0);
    }
}

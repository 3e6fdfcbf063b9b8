//! Confidence intervals, at 95%. Samples are taken to be independent.

use crate::base::exact_sum;

/// Student's t, for 1 to 30 degrees of freedom.
#[rustfmt::skip]
const T: [f64; 30] = [
    12.7062, 4.3027, 3.1824, 2.7764, 2.5706, 2.4469, 2.3646, 2.3060, 2.2622, 2.2281,
    2.2010, 2.1788, 2.1604, 2.1448, 2.1314, 2.1199, 2.1098, 2.1009, 2.0930, 2.0860,
    2.0796, 2.0739, 2.0687, 2.0639, 2.0595, 2.0555, 2.0518, 2.0484, 2.0452, 2.0423,
];

/// How uncertain a mean is.
#[derive(Clone, Copy)]
pub struct Spread {
    pub standard_error: f64,
    /// Absent where a tool gives only the error. They are then taken to be many.
    pub samples: Option<u64>,
}

impl Spread {
    /// `None` where there is nothing to go by.
    pub fn of(deviation: f64, samples: f64) -> Option<Self> {
        let is_known = samples >= 2.0 && (0.0..f64::INFINITY).contains(&deviation);
        is_known.then(|| Self { standard_error: deviation / samples.sqrt(), samples: Some(samples as u64) })
    }

    fn freedom(self) -> f64 {
        self.samples.map_or(f64::INFINITY, |samples| (samples - 1) as f64)
    }

    /// Half the width of the mean's interval.
    pub fn margin(self) -> f64 {
        t(self.freedom()) * self.standard_error
    }

    /// Half the width of the interval of the difference of two means, by Welch's method.
    pub fn margin_between(self, other: Self) -> f64 {
        let [a, b] = [self, other].map(|spread| spread.standard_error * spread.standard_error);
        let (share, rest) = (a / (a + b), b / (a + b));
        let freedom = 1.0 / (share * share / self.freedom() + rest * rest / other.freedom());
        if a + b == 0.0 { 0.0 } else { t(freedom) * (a + b).sqrt() }
    }
}

/// The mean of some samples, and its spread. It is NaN if there are none, or one is not finite.
pub fn summarize(samples: &[f64]) -> (f64, Option<Spread>) {
    let (mean, count) = (exact_sum::mean(samples), samples.len() as f64);
    let squares: Vec<_> = samples.iter().map(|sample| (sample - mean) * (sample - mean)).collect();
    (mean, Spread::of((exact_sum::mean(&squares) * count / (count - 1.0)).sqrt(), count))
}

/// Degrees of freedom are rounded down, which widens an interval. Past the table, a series is good to four decimals.
fn t(freedom: f64) -> f64 {
    let freedom = (freedom + 1e-9).floor().max(1.0);
    T.get(freedom as usize - 1)
        .copied()
        .unwrap_or(1.959_964 + (2.372_27 + (2.8225 + 2.556 / freedom) / freedom) / freedom)
}

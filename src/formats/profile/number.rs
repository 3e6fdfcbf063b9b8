//! The values of a profile, and their totals.

use std::{cmp::Ordering, fmt};

/// The name of a column of totals starts with one of these, in the order of [`SampleTotals::statistics`].
pub const STATISTIC_PREFIXES: [&str; 4] = ["Min_", "Max_", "Sum_", "Avg_"];

/// A cell of a profile, or a sum of cells. Integers stay exact, and are printed with no decimals.
#[derive(Clone, Copy, Debug)]
pub enum ProfileNumber {
    /// A cell has 64 bits. This is wider, so that no sum wraps.
    Integer(u128),
    Float(f64),
}

impl ProfileNumber {
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Integer(integer) => integer as f64,
            Self::Float(float) => float,
        }
    }

    /// Returns the zero of this number's type.
    pub fn zero(self) -> Self {
        match self {
            Self::Integer(_) => Self::Integer(0),
            Self::Float(_) => Self::Float(0.0),
        }
    }

    pub fn is_zero(self) -> bool {
        self == self.zero()
    }

    fn is_nan(self) -> bool {
        self.to_f64().is_nan()
    }

    fn plus(self, other: Self) -> Self {
        match (self, other) {
            (Self::Integer(a), Self::Integer(b)) => Self::Integer(a.saturating_add(b)),
            _ => Self::Float(self.to_f64() + other.to_f64()),
        }
    }
}

impl PartialEq for ProfileNumber {
    fn eq(&self, other: &Self) -> bool {
        self.partial_cmp(other) == Some(Ordering::Equal)
    }
}

impl PartialOrd for ProfileNumber {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        match (self, other) {
            (Self::Integer(a), Self::Integer(b)) => a.partial_cmp(b),
            _ => self.to_f64().partial_cmp(&other.to_f64()),
        }
    }
}

/// Prints a number as C's `%lu` and `%lf` do, since sh5util uses those.
impl fmt::Display for ProfileNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Integer(integer) => write!(f, "{integer}"),
            Self::Float(float) if float.is_nan() && float.is_sign_negative() => f.write_str("-nan"),
            Self::Float(float) if float.is_nan() => f.write_str("nan"),
            Self::Float(float) => write!(f, "{float:.6}"),
        }
    }
}

/// The least or the greatest of some values.
#[derive(Clone, Copy)]
pub struct ExtremeValue {
    pub value: ProfileNumber,
    /// Where among the values it first occurs.
    pub position: usize,
}

/// The statistics of one or more values.
pub struct SampleTotals {
    pub min: ExtremeValue,
    pub max: ExtremeValue,
    pub sum: ProfileNumber,
    pub count: usize,
}

impl SampleTotals {
    /// Returns `None` if there are no values.
    pub fn of(values: impl IntoIterator<Item = ProfileNumber>) -> Option<Self> {
        let mut values = values.into_iter().peekable();
        let first = ExtremeValue { value: *values.peek()?, position: 0 };
        let mut totals = Self { min: first, max: first, sum: first.value.zero(), count: 0 };
        for (position, value) in values.enumerate() {
            if value < totals.min.value {
                totals.min = ExtremeValue { value, position };
            }
            if value > totals.max.value {
                totals.max = ExtremeValue { value, position };
            }
            totals.sum = totals.sum.plus(value);
            totals.count += 1;
        }
        // The sign of a NaN is printed, and which NaN an addition gives depends on the processor.
        if totals.sum.is_nan() {
            totals.sum = ProfileNumber::Float(f64::NAN);
        }
        Some(totals)
    }

    pub fn average(&self) -> ProfileNumber {
        // A division, too, could give a NaN of either sign.
        if self.sum.is_nan() {
            return self.sum;
        }
        ProfileNumber::Float(self.sum.to_f64() / self.count as f64)
    }

    /// Returns the statistics in the order of [`STATISTIC_PREFIXES`].
    pub fn statistics(&self) -> [ProfileNumber; 4] {
        [self.min.value, self.max.value, self.sum, self.average()]
    }
}

#[cfg(test)]
mod tests {
    use super::{ProfileNumber::*, *};

    #[test]
    fn a_sum_of_integers_does_not_wrap() {
        let totals = SampleTotals::of([Integer(u64::MAX.into()), Integer(1)]).unwrap();
        assert_eq!(totals.sum.to_string(), "18446744073709551616");
    }

    #[test]
    fn the_first_of_equal_extremes_counts() {
        let totals = SampleTotals::of([2, 1, 3, 1, 3].map(Integer)).unwrap();
        assert_eq!(totals.min.position, 1);
        assert_eq!(totals.max.position, 2);
        assert_eq!(totals.average().to_string(), "2.000000");
        assert!(SampleTotals::of([]).is_none());
    }

    #[test]
    fn a_cell_keeps_the_sign_of_its_nan_but_a_sum_has_none() {
        assert_eq!(Float(-f64::NAN).to_string(), "-nan");
        let totals = SampleTotals::of([Float(f64::INFINITY), Float(f64::NEG_INFINITY)]).unwrap();
        assert_eq!(totals.statistics().map(|value| value.to_string()), ["-inf", "inf", "nan", "nan"]);
    }
}

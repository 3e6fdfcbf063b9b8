//! The values of a profile, and their totals.

use std::{cmp::Ordering, fmt};

#[derive(Clone, Copy, Debug)]
pub enum Number {
    /// Wide enough that no sum wraps.
    Integer(u128),
    Float(f64),
}

impl Number {
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Integer(integer) => integer as f64,
            Self::Float(float) => float,
        }
    }

    /// The zero of its type.
    pub fn zero(self) -> Self {
        if let Self::Integer(_) = self { Self::Integer(0) } else { Self::Float(0.0) }
    }

    fn plus(self, other: Self) -> Self {
        match (self, other) {
            (Self::Integer(a), Self::Integer(b)) => Self::Integer(a.saturating_add(b)),
            _ => Self::Float(self.to_f64() + other.to_f64()),
        }
    }
}

impl PartialEq for Number {
    fn eq(&self, other: &Self) -> bool {
        self.partial_cmp(other) == Some(Ordering::Equal)
    }
}

impl PartialOrd for Number {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        match (self, other) {
            (Self::Integer(a), Self::Integer(b)) => a.partial_cmp(b),
            _ => self.to_f64().partial_cmp(&other.to_f64()),
        }
    }
}

/// As C's `%lu` and `%lf`.
impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Integer(integer) => write!(f, "{integer}"),
            Self::Float(float) if float.is_nan() => {
                f.write_str(if float.is_sign_negative() { "-nan" } else { "nan" })
            }
            Self::Float(float) => write!(f, "{float:.6}"),
        }
    }
}

pub struct Totals {
    /// Each with the position of the first value that has it.
    pub min: (usize, Number),
    pub max: (usize, Number),
    pub sum: Number,
    pub count: usize,
}

impl Totals {
    /// `None` if there are no values.
    pub fn of(values: impl IntoIterator<Item = Number>) -> Option<Self> {
        let mut values = values.into_iter().enumerate().peekable();
        let first = *values.peek()?;
        let mut totals = Self { min: first, max: first, sum: first.1.zero(), count: 0 };
        for (at, value) in values {
            totals.min = if value < totals.min.1 { (at, value) } else { totals.min };
            totals.max = if value > totals.max.1 { (at, value) } else { totals.max };
            (totals.sum, totals.count) = (totals.sum.plus(value), at + 1);
        }
        // Which NaN an addition gives depends on the processor.
        if totals.sum.to_f64().is_nan() {
            totals.sum = Number::Float(f64::NAN);
        }
        Some(totals)
    }

    pub fn average(&self) -> Number {
        if self.sum.to_f64().is_nan() {
            self.sum
        } else {
            Number::Float(self.sum.to_f64() / self.count as f64)
        }
    }

    /// In the order of [`STATISTICS`].
    pub fn statistics(&self) -> [Number; 4] {
        [self.min.1, self.max.1, self.sum, self.average()]
    }
}

/// What starts the names of the columns of totals.
pub const STATISTICS: [&str; 4] = ["Min_", "Max_", "Sum_", "Avg_"];

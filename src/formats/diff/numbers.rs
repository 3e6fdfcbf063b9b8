//! How far apart numbers are.
//!
//! Every NaN equals every other, since processors disagree on its bits. −0 and +0 are different content,
//! at a distance of zero. A NaN or an infinity has no distance from anything else.

use std::fmt;

use ledger_schema::body::{Distance, Tolerance};

/// Past this, a double no longer holds every integer.
const EXACT: f64 = (1_u64 << 53) as f64;

/// A number in JSON, a pickle, a cell or a line.
#[derive(Clone, Copy)]
pub enum Number {
    Integer(i128),
    Float(f64),
}

impl Number {
    /// `None` for other text, and for a number that neither type holds.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let text = str::from_utf8(text).ok()?;
        let digits = text.trim_start_matches(['-', '+']);
        if text != "-0" && digits.bytes().all(|byte| byte.is_ascii_digit()) {
            return text.parse().ok().map(Self::Integer);
        }
        let value: f64 = text.parse().ok()?;
        (value.is_finite() || digits.starts_with(char::is_alphabetic)).then_some(Self::Float(value))
    }

    /// One spelling for each value: 1.0 is 1.
    pub fn canonical(self) -> String {
        match self {
            Self::Float(value) if value.is_nan() => "NaN".to_owned(),
            Self::Float(value)
                if value.abs() <= EXACT && (value as i64 as f64).to_bits() == value.to_bits() =>
            {
                (value as i64).to_string()
            }
            Self::Float(value) => format!("0x{:016x}", value.to_bits()),
            Self::Integer(value) => value.to_string(),
        }
    }

    pub fn is_same_as(self, other: Self) -> bool {
        match (self, other) {
            (Self::Integer(a), Self::Integer(b)) => a == b,
            (Self::Float(a), Self::Float(b)) if a.to_bits() == b.to_bits() => true,
            _ => self.canonical() == other.canonical(),
        }
    }

    fn float(self) -> f64 {
        match self {
            Self::Integer(value) => value as f64,
            Self::Float(value) => value,
        }
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Integer(value) => value.fmt(f),
            Self::Float(value) => write!(f, "{value:?}"),
        }
    }
}

/// The pairs of numbers that differ.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub distance: Distance,
    /// How many lie outside the tolerance.
    pub beyond: u64,
    pub has_integers: bool,
    /// The largest finite magnitude among them.
    pub scale: f64,
}

impl Tally {
    /// `steps` is their distance in their own type.
    #[inline]
    pub fn floats(&mut self, a: f64, b: f64, steps: u64, tolerance: Option<Tolerance>) {
        if !(a.is_finite() && b.is_finite()) {
            return self.incomparable();
        }
        let is_near = tolerance.is_some_and(|limits| steps <= limits.ulp.into());
        self.distance.max_ulp = Some(larger(self.distance.max_ulp.unwrap_or(0.0), steps as f64));
        self.measure((a - b).abs().min(f64::MAX), larger(a.abs(), b.abs()), is_near, tolerance);
    }

    #[inline]
    pub fn integers(&mut self, a: i128, b: i128, tolerance: Option<Tolerance>) {
        self.has_integers = true;
        self.measure(a.abs_diff(b) as f64, a.unsigned_abs().max(b.unsigned_abs()) as f64, false, tolerance);
    }

    pub fn numbers(&mut self, a: Number, b: Number, tolerance: Option<Tolerance>) {
        match (a, b) {
            (Number::Integer(a), Number::Integer(b)) => self.integers(a, b, tolerance),
            // Two spellings of one value, such as `nan` and `-nan`.
            _ if a.is_same_as(b) => self.measure(0.0, 0.0, false, tolerance),
            _ => {
                let (a, b) = (a.float(), b.float());
                self.floats(a, b, steps(a.to_bits(), b.to_bits(), 64), tolerance);
            }
        }
    }

    pub fn incomparable(&mut self) {
        self.distance.differing += 1;
        self.distance.incomparable += 1;
        self.beyond += 1;
    }

    #[inline]
    fn measure(&mut self, absolute: f64, magnitude: f64, is_near: bool, tolerance: Option<Tolerance>) {
        let passes =
            is_near || tolerance.is_some_and(|limits| absolute <= limits.atol + limits.rtol * magnitude);
        let distance = &mut self.distance;
        distance.differing += 1;
        distance.max_absolute = larger(distance.max_absolute, absolute);
        if absolute > distance.max_relative * magnitude {
            distance.max_relative = absolute / magnitude;
        }
        self.scale = larger(self.scale, magnitude);
        self.beyond += u64::from(!passes);
    }

    pub fn add(&mut self, other: &Self) {
        let (own, more) = (&mut self.distance, other.distance);
        own.differing += more.differing;
        own.total += more.total;
        own.incomparable += more.incomparable;
        own.max_absolute = own.max_absolute.max(more.max_absolute);
        own.max_relative = own.max_relative.max(more.max_relative);
        own.max_ulp = own.max_ulp.into_iter().chain(more.max_ulp).reduce(f64::max);
        self.beyond += other.beyond;
        self.has_integers |= other.has_integers;
        self.scale = self.scale.max(other.scale);
    }
}

/// Quicker than `f64::max`, which must mind NaN.
#[inline]
fn larger(a: f64, b: f64) -> f64 {
    if b > a { b } else { a }
}

/// How many steps lie between two floats of `width` bits. Both zeros are one place.
#[inline]
pub fn steps(a: u64, b: u64, width: u32) -> u64 {
    let sign = 1 << (width - 1);
    let (left, right) = (a & !sign, b & !sign);
    if (a ^ b) & sign == 0 { left.abs_diff(right) } else { left + right }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tally(a: f64, b: f64, tolerance: Tolerance) -> Tally {
        let mut tally = Tally::default();
        tally.numbers(Number::Float(a), Number::Float(b), Some(tolerance));
        tally
    }

    #[test]
    fn zeros_are_no_distance_apart_and_nan_is_beyond_any() {
        let (none, huge) =
            (Tolerance::default(), Tolerance::builder().atol(f64::MAX).rtol(1.0).ulp(u32::MAX).build());
        assert_eq!(tally(-0.0, 0.0, none).beyond, 0);
        assert_eq!(tally(-5e-324, 5e-324, none).distance.max_ulp, Some(2.0));
        assert_eq!(tally(f64::NAN, 1.0, huge).beyond, 1);
        assert_eq!(tally(f64::INFINITY, f64::MAX, huge).beyond, 1);
        assert_eq!(tally(f64::MIN, f64::MAX, none).distance.max_absolute, f64::MAX);
    }

    #[test]
    fn a_value_has_one_spelling_and_unlike_ones_have_two() {
        let spell = |text: &str| Number::parse(text.as_bytes()).map(Number::canonical);
        assert_eq!(spell("1.0"), spell("1"));
        assert_eq!(spell("-0"), spell("-0.0"));
        assert_ne!(spell("-0.0"), spell("0"));
        assert_ne!(spell("9007199254740993"), spell("9007199254740992"));
        assert_eq!([spell("1e400"), spell(&"9".repeat(50)), spell("")], [None, None, None]);
    }
}

//! How far apart numbers are.
//!
//! Every NaN equals every other, since processors disagree on its bits. −0 and +0 are different content,
//! at a distance of zero. A NaN or an infinity has no distance from anything else.

use std::fmt;

use ledger_schema::body::{Distance, Tolerance};

/// Past this, a double does not hold every integer.
const LARGEST_EXACT: f64 = (1_u64 << 53) as f64;

/// A number in JSON, a pickle, a cell or a line.
#[derive(Clone, Copy)]
pub enum ParsedNumber {
    Integer(i128),
    Float(f64),
}

impl ParsedNumber {
    /// Returns `None` for text that is no number, and for a number that neither type holds.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let text = str::from_utf8(text).ok()?;
        let unsigned = text.trim_start_matches(['-', '+']);
        // Only a float can keep the sign of `-0`.
        if text != "-0" && unsigned.bytes().all(|byte| byte.is_ascii_digit()) {
            return text.parse().ok().map(Self::Integer);
        }
        let value: f64 = text.parse().ok()?;
        // The word `inf` is infinite, but `1e400` has only overflowed, and must not equal `2e400`.
        let has_overflowed = !value.is_finite() && !unsigned.starts_with(char::is_alphabetic);
        if has_overflowed { None } else { Some(Self::Float(value)) }
    }

    /// Returns the one spelling that a value has in a content digest. That of 1.0 is `1`.
    pub fn canonical(self) -> String {
        match self {
            Self::Integer(value) => value.to_string(),
            Self::Float(value) if value.is_nan() => "NaN".to_owned(),
            Self::Float(value) if is_exact_integer(value) => (value as i64).to_string(),
            Self::Float(value) => format!("0x{:016x}", value.to_bits()),
        }
    }

    /// Whether two numbers have the same canonical spelling. The common cases are decided without spelling them.
    pub fn is_same_as(self, other: Self) -> bool {
        match (self, other) {
            (Self::Integer(a), Self::Integer(b)) => a == b,
            (Self::Float(a), Self::Float(b)) if a.to_bits() == b.to_bits() => true,
            _ => self.canonical() == other.canonical(),
        }
    }

    fn to_f64(self) -> f64 {
        match self {
            Self::Integer(value) => value as f64,
            Self::Float(value) => value,
        }
    }
}

fn is_exact_integer(value: f64) -> bool {
    // The bits are compared so that −0 does not pass for 0.
    value.abs() <= LARGEST_EXACT && (value as i64 as f64).to_bits() == value.to_bits()
}

impl fmt::Display for ParsedNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Integer(value) => value.fmt(f),
            Self::Float(value) => write!(f, "{value:?}"),
        }
    }
}

/// A summary of the pairs of numbers that differ.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub distance: Distance,
    /// How many pairs lie outside the tolerance.
    pub beyond: u64,
    pub has_integers: bool,
    /// The largest finite magnitude among the pairs.
    pub scale: f64,
}

impl Tally {
    /// Counts two floats that lie `steps` apart in their own type.
    #[inline]
    pub fn floats(&mut self, a: f64, b: f64, steps: u64, tolerance: Option<Tolerance>) {
        if !a.is_finite() || !b.is_finite() {
            self.incomparable();
            return;
        }
        let is_within_ulp = tolerance.is_some_and(|limits| steps <= limits.ulp.into());
        self.distance.max_ulp = Some(larger(self.distance.max_ulp.unwrap_or(0.0), steps as f64));
        // The distance goes into JSON, so it must not overflow to infinity.
        let absolute = (a - b).abs().min(f64::MAX);
        self.measure(absolute, larger(a.abs(), b.abs()), is_within_ulp, tolerance);
    }

    #[inline]
    pub fn integers(&mut self, a: i128, b: i128, tolerance: Option<Tolerance>) {
        self.has_integers = true;
        let magnitude = a.unsigned_abs().max(b.unsigned_abs());
        self.measure(a.abs_diff(b) as f64, magnitude as f64, false, tolerance);
    }

    pub fn numbers(&mut self, a: ParsedNumber, b: ParsedNumber, tolerance: Option<Tolerance>) {
        if let (ParsedNumber::Integer(a), ParsedNumber::Integer(b)) = (a, b) {
            self.integers(a, b, tolerance);
        } else if a.is_same_as(b) {
            // These are two spellings of one value, such as `nan` and `-nan`.
            self.measure(0.0, 0.0, false, tolerance);
        } else {
            let a = a.to_f64();
            let b = b.to_f64();
            self.floats(a, b, steps(a.to_bits(), b.to_bits(), 64), tolerance);
        }
    }

    /// Counts a pair that has no distance, and so lies outside every tolerance.
    pub fn incomparable(&mut self) {
        self.distance.differing += 1;
        self.distance.incomparable += 1;
        self.beyond += 1;
    }

    /// Counts a pair that is `absolute` apart, and whose larger member has `magnitude`.
    #[inline]
    fn measure(&mut self, absolute: f64, magnitude: f64, is_within_ulp: bool, tolerance: Option<Tolerance>) {
        let passes = is_within_ulp
            || tolerance.is_some_and(|limits| absolute <= limits.atol + limits.rtol * magnitude);
        let distance = &mut self.distance;
        distance.differing += 1;
        distance.max_absolute = larger(distance.max_absolute, absolute);
        // Multiplying first saves most divisions, and any division by zero.
        if absolute > distance.max_relative * magnitude {
            distance.max_relative = absolute / magnitude;
        }
        self.scale = larger(self.scale, magnitude);
        self.beyond += u64::from(!passes);
    }

    /// Takes in all that another tally has counted.
    pub fn add(&mut self, other: &Self) {
        let distance = &mut self.distance;
        distance.differing += other.distance.differing;
        distance.total += other.distance.total;
        distance.incomparable += other.distance.incomparable;
        distance.max_absolute = distance.max_absolute.max(other.distance.max_absolute);
        distance.max_relative = distance.max_relative.max(other.distance.max_relative);
        if let Some(ulp) = other.distance.max_ulp {
            distance.max_ulp = Some(ulp.max(distance.max_ulp.unwrap_or(0.0)));
        }
        self.beyond += other.beyond;
        self.has_integers |= other.has_integers;
        self.scale = self.scale.max(other.scale);
    }
}

/// This is quicker than `f64::max`, which must mind NaN.
#[inline]
fn larger(a: f64, b: f64) -> f64 {
    if b > a { b } else { a }
}

/// Returns how many steps lie between two floats, given as `width` bits each. Both zeros are one place.
#[inline]
pub fn steps(a: u64, b: u64, width: u32) -> u64 {
    let sign_bit = 1 << (width - 1);
    // Without its sign, a float's bits count the steps from zero.
    let a_from_zero = a & !sign_bit;
    let b_from_zero = b & !sign_bit;
    let have_same_sign = (a ^ b) & sign_bit == 0;
    if have_same_sign { a_from_zero.abs_diff(b_from_zero) } else { a_from_zero + b_from_zero }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tally(a: f64, b: f64, tolerance: Tolerance) -> Tally {
        let mut tally = Tally::default();
        tally.numbers(ParsedNumber::Float(a), ParsedNumber::Float(b), Some(tolerance));
        tally
    }

    #[test]
    fn zeros_are_no_distance_apart_and_nan_is_beyond_any() {
        let none = Tolerance::default();
        let huge = Tolerance::builder().atol(f64::MAX).rtol(1.0).ulp(u32::MAX).build();
        assert_eq!(tally(-0.0, 0.0, none).beyond, 0);
        assert_eq!(tally(-5e-324, 5e-324, none).distance.max_ulp, Some(2.0));
        assert_eq!(tally(f64::NAN, 1.0, huge).beyond, 1);
        assert_eq!(tally(f64::INFINITY, f64::MAX, huge).beyond, 1);
        assert_eq!(tally(f64::MIN, f64::MAX, none).distance.max_absolute, f64::MAX);
    }

    #[test]
    fn a_value_has_one_spelling_and_unlike_ones_have_two() {
        let spell = |text: &str| ParsedNumber::parse(text.as_bytes()).map(ParsedNumber::canonical);
        assert_eq!(spell("1.0"), spell("1"));
        assert_eq!(spell("-0"), spell("-0.0"));
        assert_ne!(spell("-0.0"), spell("0"));
        assert_ne!(spell("9007199254740993"), spell("9007199254740992"));
        assert_eq!([spell("1e400"), spell(&"9".repeat(50)), spell("")], [None, None, None]);
    }
}

//! Sums with no rounding error: the result is that of Python's `math.fsum`, in any order.
//!
//! Every finite double is a whole multiple of 2^-1074, so a sum of them is an integer of about 2100
//! bits. [`Sum`] keeps that integer, and rounds it once at the end.

/// Each limb carries 32 bits of the integer. Its other bits absorb carries, which are settled late.
pub const LIMB_BITS: usize = 32;
const LIMBS: usize = 70;
/// No limb can overflow in fewer additions than this.
const SETTLE_EVERY: u32 = 1 << 30;

/// The exact sum of the doubles that were added to it.
pub struct Sum {
    /// The digits of the sum in units of 2^-1074, with the least significant first.
    limbs: [i64; LIMBS],
    /// The limbs outside `low..=high` are zero. Real data touches three or four.
    low: usize,
    high: usize,
    /// How many values were added since the carries were last settled.
    additions: u32,
}

impl Default for Sum {
    fn default() -> Self {
        Self { limbs: [0; LIMBS], low: LIMBS, high: 0, additions: 0 }
    }
}

impl Sum {
    /// Adds a value, which must be finite.
    pub fn add(&mut self, value: f64) {
        debug_assert!(value.is_finite());
        let bits = value.to_bits();
        let exponent = ((bits >> 52) & 0x7ff) as usize;
        let fraction = bits & ((1 << 52) - 1);

        // The value is ±significand × 2^(shift − 1074). Only a subnormal has no implied leading 1.
        let significand = if exponent == 0 { fraction } else { fraction | (1 << 52) };
        let shift = exponent.saturating_sub(1);
        if significand == 0 {
            return;
        }

        // A significand has 53 bits, so wherever it starts, it lies within three limbs.
        let first_limb = shift / LIMB_BITS;
        let aligned = u128::from(significand) << (shift % LIMB_BITS);
        let sign = if value < 0.0 { -1 } else { 1 };
        for (part, limb) in self.limbs[first_limb..first_limb + 3].iter_mut().enumerate() {
            let digit = (aligned >> (part * LIMB_BITS)) as u32;
            *limb += sign * i64::from(digit);
        }

        // The range takes in one more limb than was touched, for the carries and the sign.
        self.low = self.low.min(first_limb);
        self.high = self.high.max(first_limb + 3);
        self.additions += 1;
        if self.additions == SETTLE_EVERY {
            self.settle();
        }
    }

    /// Adds a sum that the torch worker computed, as digits that start at the limb `lowest`. Returns `None` if no
    /// sum of doubles has such digits.
    pub fn add_digits(&mut self, lowest: usize, digits: &[i64]) -> Option<()> {
        let end = lowest.checked_add(digits.len())?;
        if end >= LIMBS {
            return None;
        }
        for (limb, digit) in self.limbs[lowest..end].iter_mut().zip(digits) {
            *limb = limb.checked_add(*digit)?;
        }
        self.low = self.low.min(lowest);
        self.high = self.high.max(end);
        self.settle();
        Some(())
    }

    /// Moves carries up, until all limbs but the highest are from 0 to 2^32 − 1.
    fn settle(&mut self) {
        for at in self.low..self.high {
            let carry = self.limbs[at] >> LIMB_BITS;
            self.limbs[at] -= carry << LIMB_BITS;
            self.limbs[at + 1] += carry;
        }
        self.additions = 0;
    }

    /// Rounds the sum to the nearest double, ties to even, and starts again from zero. Returns `None` if the sum
    /// is too large for a double.
    pub fn take(&mut self) -> Option<f64> {
        let is_untouched = self.low > self.high;
        if is_untouched {
            return Some(0.0);
        }

        // Once the carries are settled, the highest limb alone has the sign.
        self.settle();
        let is_negative = self.limbs[self.high] < 0;
        if is_negative {
            for limb in &mut self.limbs[self.low..=self.high] {
                *limb = -*limb;
            }
            self.settle();
        }
        let magnitude = round(&self.limbs[..=self.high], self.low);

        self.limbs[self.low..=self.high].fill(0);
        self.low = LIMBS;
        self.high = 0;

        if !magnitude.is_finite() {
            return None;
        }
        Some(if is_negative { -magnitude } else { magnitude })
    }
}

/// Rounds settled, non-negative limbs to a double. The limbs below `low` must be zero.
fn round(limbs: &[i64], low: usize) -> f64 {
    let Some(top) = limbs.iter().rposition(|&limb| limb != 0) else { return 0.0 };

    // The top three limbs have at least 65 bits, unless they are all that there is.
    let bottom = top.saturating_sub(2);
    let mut leading: u128 = 0;
    for &limb in limbs[bottom..=top].iter().rev() {
        leading = (leading << LIMB_BITS) + limb as u128;
    }
    // The lower limbs can only break a tie, so one bit stands for them all.
    let sticky = limbs[low.min(bottom)..bottom].iter().any(|&limb| limb != 0);

    // This cast is the one rounding. A subnormal result has under 53 bits, so scaling it is exact.
    let rounded = (leading | u128::from(sticky)) as f64;
    // The scale is applied in two halves, because the whole of it may not be a normal double.
    let exponent = (bottom * LIMB_BITS) as i32 - 1074;
    rounded * power_of_two(exponent / 2) * power_of_two(exponent - exponent / 2)
}

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

/// Divides the exact sum by the count. The result is NaN if there are no values, if one is not finite, or if
/// their sum is too large for a double.
pub fn mean(values: &[f64]) -> f64 {
    let mut sum = Sum::default();
    for &value in values {
        if !value.is_finite() {
            return f64::NAN;
        }
        sum.add(value);
    }
    match sum.take() {
        Some(total) => total / values.len() as f64,
        None => f64::NAN,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn sum(values: &[f64]) -> Option<f64> {
        let mut sum = Sum::default();
        for &value in values {
            sum.add(value);
        }
        sum.take()
    }

    #[test]
    fn hard_sums_round_once() {
        let big = 2_f64.powi(53);
        let tiny = f64::from_bits(1);
        for (values, expected) in [
            (vec![], 0.0),
            (vec![-0.0], 0.0),
            (vec![0.1; 10], 1.0),
            (vec![1e100, 1.0, -1e100, 1e-100, 1e50, -1.0, -1e50], 1e-100),
            (vec![big, 1.0], big),
            (vec![big, 1.0, tiny], big + 2.0),
            (vec![big + 2.0, 1.0], big + 4.0),
            (vec![-big - 2.0, -1.0, tiny], -big - 2.0),
            (vec![tiny, tiny, -f64::MIN_POSITIVE], 2.0 * tiny - f64::MIN_POSITIVE),
            (vec![f64::MAX, f64::MAX, -f64::MAX], f64::MAX),
        ] {
            assert_eq!(sum(&values).map(f64::to_bits), Some(expected.to_bits()), "{values:?}");
        }
        assert_eq!(sum(&[f64::MAX, f64::MAX]), None);
    }

    #[test]
    fn only_finite_values_have_a_mean() {
        assert_eq!(mean(&[1e100, 3.0, -1e100]), 1.0);
        for values in [&[][..], &[1.0, f64::INFINITY], &[f64::NAN], &[f64::MAX, f64::MAX]] {
            assert!(mean(values).is_nan(), "{values:?}");
        }
    }

    #[test]
    fn digits_past_the_last_limb_are_refused() {
        assert_eq!(Sum::default().add_digits(LIMBS - 1, &[1]), None);
        assert_eq!(Sum::default().add_digits(usize::MAX, &[1]), None);
    }

    proptest! {
        /// The processor rounds the sum of two correctly, and the noise cancels exactly.
        #[test]
        fn noise_that_cancels_changes_nothing(a: f64, b: f64, noise: Vec<f64>) {
            prop_assume!(noise.iter().chain([&a, &b]).all(|value| value.is_finite()));
            let mut values = noise.clone();
            values.push(a);
            values.extend(noise.iter().map(|value| -value));
            values.push(b);
            let expected = if (a + b).is_finite() { Some(a + b) } else { None };
            prop_assert_eq!(sum(&values), expected);
        }

        /// Scaled integers have an exact sum in 128 bits.
        #[test]
        fn it_equals_integer_arithmetic(terms in prop::collection::vec((-(1_i64 << 53)..1 << 53, 0..60_i32), 0..200), scale in -900..800) {
            let exact: i128 = terms.iter().map(|&(term, shift)| i128::from(term) << shift).sum();
            let values: Vec<_> = terms.iter().map(|&(term, shift)| term as f64 * 2_f64.powi(shift + scale)).collect();
            prop_assert_eq!(sum(&values), Some(exact as f64 * 2_f64.powi(scale)));
        }
    }
}

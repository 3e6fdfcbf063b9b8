//! Sums with no rounding error: the result is that of Python's `math.fsum`, in any order.
//!
//! Every finite double is a whole multiple of 2^-1074, so a sum of them is an integer of about 2100
//! bits. [`Sum`] keeps that integer, and rounds it once at the end.

/// Each limb carries 32 bits of the integer. Its other bits absorb carries, which are settled late.
pub const LIMB_BITS: usize = 32;
const LIMBS: usize = 70;
/// No limb can overflow in fewer additions than this.
const SETTLE_EVERY: u32 = 1 << 30;

pub struct Sum {
    limbs: [i64; LIMBS],
    /// The limbs outside this range are zero. Real data touches three or four.
    low: usize,
    high: usize,
    additions: u32,
}

impl Default for Sum {
    fn default() -> Self {
        Self { limbs: [0; LIMBS], low: LIMBS, high: 0, additions: 0 }
    }
}

impl Sum {
    pub fn add(&mut self, value: f64) {
        debug_assert!(value.is_finite());
        let bits = value.to_bits();
        let (exponent, fraction) = ((bits >> 52 & 0x7ff) as usize, bits & ((1 << 52) - 1));
        // value = ±significand × 2^(shift − 1074)
        let (significand, shift) =
            if exponent == 0 { (fraction, 0) } else { (fraction | 1 << 52, exponent - 1) };
        if significand == 0 {
            return;
        }
        let (first, wide) = (shift / LIMB_BITS, u128::from(significand) << (shift % LIMB_BITS));
        let sign = if value < 0.0 { -1 } else { 1 };
        for (part, limb) in self.limbs[first..first + 3].iter_mut().enumerate() {
            *limb += sign * i64::from((wide >> (part * LIMB_BITS)) as u32);
        }
        // One more limb than was touched, for the carries and the sign.
        (self.low, self.high) = (self.low.min(first), self.high.max(first + 3));
        self.additions += 1;
        if self.additions == SETTLE_EVERY {
            self.settle();
        }
    }

    /// Adds the torch worker's digits of a sum. `None` if no sum of doubles has such digits.
    pub fn add_digits(&mut self, lowest: usize, digits: &[i64]) -> Option<()> {
        let end = lowest.checked_add(digits.len()).filter(|&end| end < LIMBS)?;
        for (limb, digit) in self.limbs[lowest..end].iter_mut().zip(digits) {
            *limb = limb.checked_add(*digit)?;
        }
        (self.low, self.high) = (self.low.min(lowest), self.high.max(end));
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

    /// Rounds the sum to the nearest double, ties to even, and starts again from zero. `None` if it is too large.
    pub fn take(&mut self) -> Option<f64> {
        if self.low > self.high {
            return Some(0.0);
        }
        self.settle();
        let negative = self.limbs[self.high] < 0;
        if negative {
            self.limbs[self.low..=self.high].iter_mut().for_each(|limb| *limb = -*limb);
            self.settle();
        }
        let magnitude = round(&self.limbs[..=self.high], self.low);
        self.limbs[self.low..=self.high].fill(0);
        (self.low, self.high) = (LIMBS, 0);
        Some(if negative { -magnitude } else { magnitude }).filter(|sum| sum.is_finite())
    }
}

/// Rounds settled, non-negative limbs, of which those below `low` are zero.
fn round(limbs: &[i64], low: usize) -> f64 {
    let Some(top) = limbs.iter().rposition(|&limb| limb != 0) else { return 0.0 };
    // The top three limbs have at least 65 bits, unless they are all that there is.
    let bottom = top.saturating_sub(2);
    let leading = limbs[bottom..=top].iter().rev().fold(0, |wide, &limb| (wide << LIMB_BITS) + limb as u128);
    let sticky = limbs[low.min(bottom)..bottom].iter().any(|&limb| limb != 0);
    // This cast is the one rounding. What is subnormal has under 53 bits, so scaling is exact.
    let rounded = (leading | u128::from(sticky)) as f64;
    let power_of_two = |exponent: i32| f64::from_bits(((exponent + 1023) as u64) << 52);
    let exponent = (bottom * LIMB_BITS) as i32 - 1074;
    rounded * power_of_two(exponent / 2) * power_of_two(exponent - exponent / 2)
}

/// The mean, by the native backend. It is NaN where there is none.
pub fn mean(values: &[f64]) -> f64 {
    let mut sum = Sum::default();
    values.iter().filter(|value| value.is_finite()).for_each(|&value| sum.add(value));
    sum.take().filter(|_| values.iter().all(|value| value.is_finite())).unwrap_or(f64::NAN)
        / values.len() as f64
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn sum(values: &[f64]) -> Option<f64> {
        let mut sum = Sum::default();
        values.iter().for_each(|&value| sum.add(value));
        sum.take()
    }

    #[test]
    fn hard_sums_round_once() {
        let (big, tiny) = (2_f64.powi(53), f64::from_bits(1));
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

    proptest! {
        /// The processor rounds the sum of two correctly, and the noise cancels exactly.
        #[test]
        fn noise_that_cancels_changes_nothing(a: f64, b: f64, noise: Vec<f64>) {
            prop_assume!(noise.iter().chain([&a, &b]).all(|value| value.is_finite()));
            let values: Vec<_> = noise.iter().copied().chain([a]).chain(noise.iter().map(|value| -value)).chain([b]).collect();
            prop_assert_eq!(sum(&values), Some(a + b).filter(|sum| sum.is_finite()));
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

//! Compares the outputs of two runs of a model, within a tolerance.

use crate::{
    base::text,
    formats::{
        signature::Port,
        tensors::{self, Tensor, TensorFile},
    },
};

/// A float passes if it is within `atol + rtol × |expected|` of the expected one.
#[derive(Clone, Copy)]
pub struct ProbeTolerance {
    pub rtol: f64,
    pub atol: f64,
}

/// How far some outputs are from the expected ones.
pub struct OutputDeviation {
    /// One sentence for each output that does not pass.
    pub problems: Vec<String>,
    /// The largest finite difference between two values, whether or not it passes.
    pub largest_difference: f64,
}

impl ProbeTolerance {
    /// Holds `found` against `expected`. Integers must be equal. NaN never passes, because it would hide whatever it
    /// came from.
    pub fn compare(self, expected: &TensorFile, found: &TensorFile) -> OutputDeviation {
        let mut deviation = OutputDeviation { problems: Vec::new(), largest_difference: 0.0 };
        for (name, expected) in expected.iter() {
            let port = Port::of(name, expected);
            match found.get(name) {
                Ok(found) if Port::of(name, found) == port => {
                    self.compare_values(name, expected, found, &mut deviation)
                }
                _ => deviation.problems.push(format!("it gives no {name} as {port}")),
            }
        }
        deviation
    }

    /// Says whether a comparison with `expected` can tell anything. It cannot if there is no value, or if zeros would
    /// pass for every value, since zeros are what a buffer holds that was never filled. One telling value in any
    /// output is enough, so another output may lie wholly within the tolerance of zero.
    pub fn tells_from_zeros(self, expected: &TensorFile) -> bool {
        for (_, tensor) in expected.iter() {
            let is_float = tensors::is_float(tensor.dtype());
            for (value, _) in tensor.values() {
                let is_near_zero = value.is_finite() && value.abs() <= self.atol + self.rtol * value.abs();
                let zero_passes = value == 0.0 || (is_float && is_near_zero);
                if !zero_passes {
                    return true;
                }
            }
        }
        false
    }

    fn compare_values(self, name: &str, expected: &Tensor, found: &Tensor, deviation: &mut OutputDeviation) {
        let Self { rtol, atol } = self;
        let is_float = tensors::is_float(expected.dtype());
        let mut misses = 0_usize;
        let mut first_miss = None;
        let pairs = expected.values().zip(found.values());
        for (position, ((want, want_bytes), (got, got_bytes))) in pairs.enumerate() {
            let difference = (want - got).abs();
            if difference.is_finite() {
                deviation.largest_difference = deviation.largest_difference.max(difference);
            }
            let is_close = is_float && difference.is_finite() && difference <= atol + rtol * want.abs();
            // The bytes are compared because a double cannot tell all 64-bit integers apart.
            if is_close || (want_bytes == got_bytes && !got.is_nan()) {
                continue;
            }
            misses += 1;
            if first_miss.is_none() {
                first_miss = Some(format!("value {position} is {got}, not {want}"));
            }
        }
        if let Some(first_miss) = first_miss {
            let count = text::count(misses, "value");
            deviation
                .problems
                .push(format!("{name} is off in {count}: {first_miss} (rtol {rtol}, atol {atol})"));
        }
    }
}

#[cfg(test)]
mod tests {
    use safetensors::Dtype;

    use super::*;

    const TOLERANCE: ProbeTolerance = ProbeTolerance { rtol: 0.01, atol: 0.5 };

    fn outputs(dtype: Dtype, values: &[f64]) -> TensorFile {
        let mut file = TensorFile::default();
        file.insert("y", Tensor::cast(dtype, &[values.len()], values.iter().copied()));
        file
    }

    fn passes(dtype: Dtype, expected: f64, found: f64) -> bool {
        TOLERANCE.compare(&outputs(dtype, &[expected]), &outputs(dtype, &[found])).problems.is_empty()
    }

    #[test]
    fn a_problem_counts_the_misses_and_names_the_first() {
        let deviation =
            TOLERANCE.compare(&outputs(Dtype::F32, &[0., 0., 0.]), &outputs(Dtype::F32, &[0., 1., 3.]));
        assert_eq!(deviation.problems, ["y is off in 2 values: value 1 is 1, not 0 (rtol 0.01, atol 0.5)"]);
        assert_eq!(deviation.largest_difference, 3.0);
    }

    #[test]
    fn floats_have_a_tolerance_and_integers_and_nan_have_none() {
        for dtype in [Dtype::F16, Dtype::BF16, Dtype::F32, Dtype::F64] {
            assert!(passes(dtype, 100.0, 101.5) && !passes(dtype, 100.0, 102.0));
            assert!(passes(dtype, f64::INFINITY, f64::INFINITY) && !passes(dtype, f64::INFINITY, 1.0));
            assert!(!passes(dtype, f64::NAN, f64::NAN) && !passes(dtype, 1.0, f64::NAN));
        }
        assert!(passes(Dtype::I64, -100.0, -100.0) && !passes(Dtype::I64, 100.0, 101.0));
    }

    #[test]
    fn outputs_that_zeros_would_pass_for_tell_nothing() {
        let tells = |dtype, values: &[f64]| TOLERANCE.tells_from_zeros(&outputs(dtype, values));
        assert!(
            tells(Dtype::F32, &[0.0, 0.6])
                && tells(Dtype::F32, &[f64::INFINITY])
                && tells(Dtype::I64, &[1.0])
        );
        assert!(!tells(Dtype::F32, &[0.0, -0.5]) && !tells(Dtype::I64, &[0.0]) && !tells(Dtype::F32, &[]));
        assert!(!TOLERANCE.tells_from_zeros(&TensorFile::default()));
    }
}

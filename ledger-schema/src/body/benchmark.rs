//! Events about measurements.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Digest;

record! {
    /// Two sets of benchmark results were held against each other.
    BenchmarkCompared {
        /// The SHA-256 of each file on the first side.
        pub first: Vec<Digest>,
        /// The SHA-256 of each file on the second side.
        pub second: Vec<Digest>,
        /// The largest relative difference that passes.
        pub threshold: f64,
        /// The largest that was found.
        pub maximum_relative_difference: f64,
        /// The result.
        pub status: BenchmarkStatus,
    }
}

/// The result of comparing benchmarks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
#[non_exhaustive]
pub enum BenchmarkStatus {
    /// Every difference is within the threshold.
    Pass,
    /// At least one is not.
    Fail,
}

//! Events about benchmarks.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Digest, ObjectRef, text::is_default};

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
        /// The benchmark, whose history this continues.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub name: Option<String>,
        /// Only a second side that is worse counts, relative to the first. Otherwise the two must agree.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub regression: bool,
        /// What wrote the files, such as `hyperfine`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub format: Option<String>,
        /// The index of the earlier comparison whose second side is this one's first.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub baseline: Option<u64>,
        /// The files of the first side, as they are stored.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub first_files: Vec<StoredFile>,
        /// Those of the second.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub second_files: Vec<StoredFile>,
        /// Each pair of measurements.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub comparisons: Vec<Comparison>,
        /// The report that was written.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub report: Option<ObjectRef>,
    }
}

record! {
    /// A file that is kept as evidence.
    StoredFile {
        /// Where it was.
        pub path: String,
        /// Its content.
        pub object: ObjectRef,
    }
}

record! {
    /// One quantity, measured twice.
    Comparison {
        /// What was measured.
        pub key: String,
        /// Which quantity of it.
        pub metric: String,
        /// Times are in `s`.
        pub unit: String,
        /// Whether more is better, if that is known.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub higher_is_better: Option<bool>,
        /// On the first side.
        pub first: Estimate,
        /// On the second.
        pub second: Estimate,
        /// The distance over the midpoint. For a regression, how much worse the second is, over the first.
        pub relative_difference: f64,
        /// The 95% confidence interval of that, from the samples that there are.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub interval: Option<[f64; 2]>,
        /// The result.
        pub status: BenchmarkStatus,
    }
}

record! {
    /// A measured value.
    Estimate {
        /// The value, which is the mean if there are samples.
        pub value: f64,
        /// How many samples there are.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub samples: Option<u64>,
        /// The 95% confidence interval of their mean.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub interval: Option<[f64; 2]>,
    }
}

/// The result of comparing benchmarks. They are ordered from the best to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
#[non_exhaustive]
pub enum BenchmarkStatus {
    /// Every difference is within the threshold.
    Pass,
    /// The samples scatter too much to tell.
    Noisy,
    /// A difference is not within it.
    Fail,
}

impl fmt::Display for BenchmarkStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Pass => "PASS",
            Self::Noisy => "NOISY",
            Self::Fail => "FAIL",
        })
    }
}

//! What can go wrong between a comparison of benchmarks and the ledger or the files around it.

use std::path::PathBuf;

use crate::base::error::{ErrorKind, Fact};

#[derive(Debug, thiserror::Error)]
pub enum BenchCompareError {
    #[error("the ledger has no earlier run of the benchmark {name} to be its baseline")]
    NoBaselineYet { name: String },
    #[error("the benchmark's history has no comparison {which:?}")]
    NoSuchComparison { which: String },
    #[error("the ledger has no benchmark {name:?}")]
    NoSuchBenchmark { name: String, known: Vec<String> },
    #[error("{} is both an input and the output", path.display())]
    OutputIsInput { path: PathBuf },
}

impl Fact for BenchCompareError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

//! The projection of benchmarks: every comparison that each one has had.

use ledger_schema::{Body, Digest, RunId, Time, body::BenchmarkCompared};
use serde::{Deserialize, Serialize};

use crate::{
    Logged, Store, StoreError,
    store::{Space, Table},
};

/// One comparison in a benchmark's history.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Compared {
    /// The benchmark.
    pub name: String,
    /// The index of its event.
    pub index: u64,
    /// The run that made it.
    pub run: RunId,
    /// When, by its signer's clock.
    pub time: Time,
    /// What it found.
    pub result: BenchmarkCompared,
}

const BENCHMARKS: Table<Compared> = Table::new(Space::Benchmarks);

pub(crate) fn fold(store: &mut impl Store, logged: &Logged) {
    if let Some(Body::BenchmarkCompared(result)) = logged.witnessed()
        && let Some(name) = &result.name
    {
        let index = logged.index();
        let event = logged.event();
        let compared = Compared {
            name: name.clone(),
            index,
            run: event.run,
            time: event.time,
            result: (**result).clone(),
        };
        // The key starts with the name's digest, so that no benchmark's key is the start of another's.
        BENCHMARKS.put(store, &[Digest::of(name).as_bytes(), &index.to_be_bytes()], &compared);
    }
}

/// The comparisons of one benchmark, the oldest first.
pub fn history(store: &impl Store, name: &str) -> Result<Vec<Compared>, StoreError> {
    BENCHMARKS.starting(store, &[Digest::of(name).as_bytes()])
}

/// The comparisons of every benchmark, by name and then by age.
pub fn all(store: &impl Store) -> Result<Vec<Compared>, StoreError> {
    let mut all = BENCHMARKS.all(store)?;
    all.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(all)
}

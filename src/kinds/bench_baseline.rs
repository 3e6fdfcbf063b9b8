//! Finds the earlier run of a benchmark, in the ledger, that a new run is compared with.

use ledger_schema::{
    Digest,
    body::{BenchmarkStatus, StoredFile},
};
use stagelog_replay::benchmarks::Compared;

use super::bench_compare::BenchCompareError;
use crate::{
    base::{error::Result, notice},
    formats::{bench::BenchSettings, loaded_file::LoadedFile},
    store::objects::Objects,
};

/// A run may be named by the start of its id, if that is at least this long.
const SHORTEST_RUN_PREFIX: usize = 8;

/// The results of an earlier run of a benchmark, which are the first side of a new comparison.
pub struct BenchBaseline {
    /// The index of the comparison that had these files as its second side.
    pub index: u64,
    pub files: Vec<LoadedFile>,
}

impl BenchBaseline {
    /// Finds the baseline that `settings` ask for in the `history` of the benchmark `name`. `second` is the new
    /// run. Returns `None` if the first side that the settings name is to be used instead.
    pub fn find(
        settings: &BenchSettings,
        name: &str,
        history: &[Compared],
        second: &[LoadedFile],
        objects: &Objects,
    ) -> Result<Option<Self>> {
        let Some(which) = &settings.baseline else { return Ok(None) };
        if let Some(compared) = choose(which, history, second)? {
            return Ok(Some(Self::load(compared.index, &compared.result.second_files, objects)?));
        }
        let no_baseline = BenchCompareError::NoBaselineYet { name: name.to_owned() };
        if settings.first.is_empty() {
            return Err(no_baseline.into());
        }
        notice::note(format_args!("{no_baseline}, so the first side stands in"));
        Ok(None)
    }

    /// Reads a baseline's files from the object store.
    pub fn load(index: u64, stored: &[StoredFile], objects: &Objects) -> Result<Self> {
        let mut files = Vec::new();
        for file in stored {
            files.push(LoadedFile { path: file.path.clone(), bytes: objects.read(&file.object)? });
        }
        Ok(Self { index, files })
    }
}

/// Returns the comparison in a benchmark's history that `which` means. A word such as `last` may mean none yet,
/// but an index or a run must be there.
fn choose<'a>(which: &str, history: &'a [Compared], second: &[LoadedFile]) -> Result<Option<&'a Compared>> {
    match which {
        "first" => Ok(history.iter().find(|compared| passed(compared))),
        "last-pass" => Ok(history.iter().rfind(|compared| passed(compared))),
        "last" => {
            // Files that have failed would pass against themselves, if they were compared a second time.
            let digests: Vec<Digest> = second.iter().map(|file| Digest::of(&file.bytes)).collect();
            Ok(history.iter().rfind(|compared| passed(compared) || compared.result.second != digests))
        }
        index_or_run => match find_by_index_or_run(index_or_run, history) {
            Some(compared) => Ok(Some(compared)),
            None => Err(BenchCompareError::NoSuchComparison { which: which.to_owned() }.into()),
        },
    }
}

fn passed(compared: &Compared) -> bool {
    compared.result.status == BenchmarkStatus::Pass
}

fn find_by_index_or_run<'a>(which: &str, history: &'a [Compared]) -> Option<&'a Compared> {
    if let Some(compared) = history.iter().find(|compared| compared.index.to_string() == which) {
        return Some(compared);
    }
    if which.len() < SHORTEST_RUN_PREFIX {
        return None;
    }
    history.iter().rfind(|compared| compared.run.to_string().starts_with(which))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Makes a comparison whose second side was one file with the content `second`.
    fn compared(index: u64, status: &str, second: &str) -> Compared {
        let result = json!({
            "first": [], "second": [Digest::of(second)], "threshold": 0.05,
            "maximum_relative_difference": 0.0, "status": status,
        });
        let run = ledger_schema::RunId::from([1; 16]);
        let time = crate::base::os::now();
        serde_json::from_value(
            json!({"name": "sort", "index": index, "run": run, "time": time, "result": result}),
        )
        .unwrap()
    }

    fn chosen_index(which: &str, second: &str) -> Result<Option<u64>> {
        let history = [
            compared(1, "FAIL", "a"),
            compared(2, "PASS", "b"),
            compared(3, "PASS", "c"),
            compared(4, "FAIL", "d"),
        ];
        let second = [LoadedFile { path: "new.json".into(), bytes: second.into() }];
        Ok(choose(which, &history, &second)?.map(|compared| compared.index))
    }

    #[test]
    fn first_and_last_pass_mean_comparisons_that_passed() {
        assert_eq!(chosen_index("first", "new").unwrap(), Some(2));
        assert_eq!(chosen_index("last-pass", "new").unwrap(), Some(3));
    }

    #[test]
    fn files_that_failed_are_not_their_own_baseline() {
        assert_eq!(chosen_index("last", "new").unwrap(), Some(4));
        assert_eq!(chosen_index("last", "d").unwrap(), Some(3));
    }

    #[test]
    fn an_index_must_be_in_the_history() {
        assert_eq!(chosen_index("1", "new").unwrap(), Some(1));
        let error = chosen_index("9", "new").unwrap_err();
        assert!(matches!(error.fact(), Some(BenchCompareError::NoSuchComparison { .. })));
    }
}
